//! Long lists of nodes, as they are sent and stored. Each node of a step is told of all the others, so written out in full
//! the launch of a step would grow with the square of its width.

use serde::{Deserialize, Deserializer, Serializer, de::Error as _};

use crate::{ids::Name, request::Share, text::hostlist};

/// A name that begins with this, as no node's does, is a host list.
const MARK: char = '@';
const SHORTEST_FOLDED: usize = 16;

/// A vnode's name may have brackets, and cannot be in a host list.
fn fits(name: &str) -> bool {
    !name.contains(['[', ']'])
}

fn unfold<E: serde::de::Error>(name: &Name) -> Option<Result<Vec<Name>, E>> {
    name.strip_prefix(MARK).map(|list| hostlist::expand(list).map_err(E::custom))
}

/// Neighbours that differ only in their nodes are written as one.
pub mod shares {
    use super::*;

    pub fn serialize<S: Serializer>(shares: &[Share], serializer: S) -> Result<S::Ok, S::Error> {
        if shares.len() < SHORTEST_FOLDED {
            return serializer.collect_seq(shares);
        }
        let are_alike = |one: &Share, next: &Share| {
            fits(&one.node) && fits(&next.node) && *one == Share { node: one.node.clone(), ..next.clone() }
        };
        let fold = |run: &[Share]| match run {
            [share] => share.clone(),
            _ => {
                let list = hostlist::compress(run.iter().map(|share| &share.node));
                Share { node: format!("{MARK}{list}").into(), ..run[0].clone() }
            }
        };
        serializer.collect_seq(shares.chunk_by(are_alike).map(fold).collect::<Vec<_>>())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Share>, D::Error> {
        let runs = Vec::<Share>::deserialize(deserializer)?;
        if !runs.iter().any(|run| run.node.starts_with(MARK)) {
            return Ok(runs);
        }
        let mut shares = Vec::new();
        for run in runs {
            match unfold::<D::Error>(&run.node).transpose()? {
                Some(nodes) => shares.extend(nodes.into_iter().map(|node| Share { node, ..run.clone() })),
                None => shares.push(run),
            }
            if shares.len() > crate::limits::HOSTS {
                return Err(D::Error::custom("it has too many nodes"));
            }
        }
        Ok(shares)
    }
}

pub mod names {
    use std::collections::BTreeSet;

    use super::*;

    pub fn serialize<S: Serializer>(names: &BTreeSet<Name>, serializer: S) -> Result<S::Ok, S::Error> {
        match names.len() >= SHORTEST_FOLDED && names.iter().all(|name| fits(name)) {
            true => serializer.collect_seq([format!("{MARK}{}", hostlist::sorted(names))]),
            false => serializer.collect_seq(names),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<Name>, D::Error> {
        let names = Vec::<Name>::deserialize(deserializer)?;
        Ok(names.first().and_then(unfold::<D::Error>).transpose()?.unwrap_or(names).into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde::Serialize;

    use super::*;
    use crate::codec;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Both(#[serde(with = "shares")] Vec<Share>, #[serde(with = "names")] BTreeSet<Name>);

    fn size(nodes: Vec<Name>, tasks: impl Fn(usize) -> u32) -> usize {
        let share =
            |(place, node): (usize, &Name)| Share { node: node.clone(), tasks: tasks(place), ..Share::default() };
        let both = Both(nodes.iter().enumerate().map(share).collect(), nodes.into_iter().collect());
        let bytes = codec::encode(&both);
        assert_eq!(codec::decode::<Both>(&bytes).unwrap(), both);
        bytes.len()
    }

    #[test]
    fn wide_steps_are_short_and_come_back_as_they_were() {
        let nodes = |list| hostlist::expand(list).unwrap();
        assert!(size(nodes("n[1-10000]"), |place| if place < 7 { 3 } else { 2 }) < 300);
        size(nodes("n[9-11,1,08-10],login,r[1-4]x[1-4],7,n12345678901,a.b-[1-3]"), |place| place as u32 / 5);
        size((0..40).map(|number| format!("n1[{number}]").into()).collect(), |_| 1);
    }
}
