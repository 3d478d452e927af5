//! Picks nodes for some copies of one thing, and deals the copies out. Jobs and steps both do this.

/// A node, by whatever number the caller gave it, and a number of copies.
pub type Offer = (usize, u32);

#[derive(Clone, Copy)]
pub struct Need {
    pub copies: u32,
    pub min_nodes: u32,
    /// Nodes are added up to this many, even when fewer would hold the copies.
    pub wanted_nodes: u32,
    pub max_nodes: u32,
}

/// All of `required`, and enough of `others`: the first that will each hold an even part, or else
/// the roomiest. The result is in node order, with each node's room.
pub fn nodes(need: &Need, required: Vec<Offer>, others: impl Iterator<Item = Offer>) -> Option<Vec<Offer>> {
    if required.iter().any(|(_, room)| *room == 0) {
        return None;
    }
    let max_nodes = need.max_nodes.min(need.copies) as usize;
    let wanted = (need.wanted_nodes.max(need.min_nodes).max(1) as usize).min(max_nodes);
    let even_part = need.copies.div_ceil(wanted.max(1) as u32);
    let mut room: u64 = required.iter().map(|(_, room)| u64::from(*room)).sum();
    let mut chosen = required;
    let is_enough = |count: usize, room: u64| count >= wanted && room >= need.copies.into();
    let (mut small, mut others) = (Vec::new(), others.filter(|(_, room)| *room > 0));
    while !is_enough(chosen.len(), room) && chosen.len() < max_nodes {
        match others.next() {
            Some(offer) if offer.1 >= even_part => {
                room += u64::from(offer.1);
                chosen.push(offer);
            }
            Some(offer) => small.push(offer),
            None => break,
        }
    }
    small.sort_by_key(|(_, room)| std::cmp::Reverse(*room));
    for offer in small {
        if is_enough(chosen.len(), room) || chosen.len() >= max_nodes {
            break;
        }
        room += u64::from(offer.1);
        chosen.push(offer);
    }
    chosen.sort_unstable();
    (room >= need.copies.into() && (need.min_nodes as usize..=max_nodes).contains(&chosen.len())).then_some(chosen)
}

/// One copy for each node, and the rest to the first that have room.
pub fn pack(copies: u32, nodes: &mut [Offer]) {
    let mut left = copies - nodes.len() as u32;
    for (_, room) in nodes {
        *room = 1 + left.min(*room - 1);
        left -= *room - 1;
    }
}

/// As evenly as the nodes' room allows; the first get what is left over.
pub fn spread(copies: u32, nodes: &mut [Offer]) {
    let mut smallest_first: Vec<usize> = (0..nodes.len()).rev().collect();
    smallest_first.sort_by_key(|place| nodes[*place].1);
    let mut left = copies;
    for (done, place) in smallest_first.into_iter().enumerate() {
        let fair = left / (nodes.len() - done) as u32;
        nodes[place].1 = nodes[place].1.min(fair);
        left -= nodes[place].1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(copies: u32, min_nodes: u32, max_nodes: u32, rooms: &[u32]) -> Option<Vec<Offer>> {
        let need = Need { copies, min_nodes, wanted_nodes: min_nodes, max_nodes };
        nodes(&need, Vec::new(), rooms.iter().copied().enumerate())
    }

    #[test]
    fn as_few_nodes_as_will_do_are_chosen() {
        assert_eq!(choose(8, 1, 9, &[3, 16, 16]), Some(vec![(1, 16)]));
        assert_eq!(choose(8, 1, 9, &[1, 3, 6]), Some(vec![(1, 3), (2, 6)]));
        assert_eq!(choose(8, 2, 2, &[4, 1, 7]), Some(vec![(0, 4), (2, 7)]));
        assert_eq!(choose(8, 1, 1, &[7, 7]), None);
    }

    #[test]
    fn copies_are_dealt_as_slurm_deals_them() {
        let deal = |how: fn(u32, &mut [Offer]), copies, mut nodes: [Offer; 2]| {
            how(copies, &mut nodes);
            nodes.map(|(_, copies)| copies)
        };
        assert_eq!(deal(pack, 8, [(0, 16), (1, 16)]), [7, 1]);
        assert_eq!(deal(spread, 3, [(0, 16), (1, 16)]), [2, 1]);
        assert_eq!(deal(spread, 8, [(0, 2), (1, 16)]), [2, 6]);
    }
}
