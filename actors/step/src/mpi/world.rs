//! The ranks of a step, and the parts that hold them.

use std::path::PathBuf;

use itertools::Itertools;
use muster_schemas::{
    directory::ClusterDir,
    ids::{Name, StepKey},
    request::Share,
    step::{Distribution, Step, deal_ranks},
};
use serde::{Deserialize, Serialize};

/// What a server is told. The keeper holds one for nearly every step, so the ranks are not spelled out.
#[derive(Serialize, Deserialize)]
pub struct Charter {
    pub dir: PathBuf,
    /// The same in all parts, and known only to the step's owner. Libraries name their shared memory after it.
    pub name: String,
    /// What a lone task's programs must say to be served PMI.
    pub password: u32,
    /// A rank that fails does not end the others.
    pub outlives_failures: bool,
    /// One for each component of the job.
    steps: Vec<(StepKey, Distribution, Vec<Share>)>,
    own: usize,
}

impl Charter {
    pub fn of(dir: &ClusterDir, step: &Step, node: usize) -> Self {
        let (steps, first_node) = match &step.spec.world {
            None => (vec![(step.key, step.spec.distribution.clone(), step.shares.clone())], 0),
            Some(world) => {
                let mut shares = world.shares.iter().cloned();
                let steps = world.steps.iter().cloned();
                let steps = steps.map(|(key, order, nodes)| (key, order, shares.by_ref().take(nodes).collect()));
                (steps.collect(), world.first_node as usize)
            }
        };
        let (name, outlives_failures) =
            (format!("muster.{}.{:x}", steps[0].0, step.token.0), step.spec.outlives_failures);
        Self {
            dir: dir.0.clone(),
            name,
            password: fastrand::u32(..i32::MAX as u32),
            outlives_failures,
            steps,
            own: first_node + node,
        }
    }

    pub fn first_key(&self) -> StepKey {
        self.steps[0].0
    }

    /// Unlike a node's name, this differs for two components on one node.
    pub fn own_host(&self) -> String {
        self.hosts().swap_remove(self.own)
    }

    pub fn hosts(&self) -> Vec<String> {
        let mut seen = std::collections::HashSet::new();
        let nodes = self.steps.iter().flat_map(|(.., shares)| shares).map(|share| &share.node).enumerate();
        nodes
            .map(|(place, node)| if seen.insert(node) { node.to_string() } else { format!("{node}-{place}") })
            .collect()
    }

    pub fn world(&self) -> World {
        let (mut parts, mut size) = (Vec::new(), 0);
        for (key, distribution, shares) in &self.steps {
            for (share, ranks) in shares.iter().zip(deal_ranks(distribution, shares, size)) {
                size += ranks.len() as u32;
                parts.push(Part { key: *key, node: share.node.clone(), ranks });
            }
        }
        let mut homes = vec![0; size as usize];
        for (place, part) in parts.iter().enumerate() {
            part.ranks.iter().for_each(|rank| homes[*rank as usize] = place);
        }
        World { name: self.name.clone(), parts, homes, own: self.own }
    }
}

pub struct Part {
    pub key: StepKey,
    pub node: Name,
    pub ranks: Vec<u32>,
}

pub struct World {
    pub name: String,
    pub parts: Vec<Part>,
    /// The part of each rank.
    pub homes: Vec<usize>,
    pub own: usize,
}

impl World {
    pub fn size(&self) -> u32 {
        self.homes.len() as u32
    }

    pub fn own_ranks(&self) -> &[u32] {
        &self.parts[self.own].ranks
    }
}

/// `PMI_process_mapping`: blocks of (first node, nodes, ranks on each), which the reader repeats until it has all ranks.
pub fn process_mapping(homes: &[usize]) -> String {
    // Ranks that are dealt in turn would otherwise overflow the value's room.
    let turn = (1..homes.len()).find(|rank| homes[*rank] == homes[0] && homes[rank - 1] != homes[0]);
    let period = turn.filter(|turn| homes.iter().zip(&homes[*turn..]).all(|(one, other)| one == other));
    let runs = homes[..period.unwrap_or(homes.len())].iter().dedup_with_count();
    let blocks = runs.map(|(ranks, node)| (*node, 1, ranks)).coalesce(|last, next| {
        let goes_on = next.0 == last.0 + last.1 && next.2 == last.2;
        if goes_on { Ok((last.0, last.1 + 1, last.2)) } else { Err((last, next)) }
    });
    format!("(vector,{})", blocks.map(|(first, nodes, ranks)| format!("({first},{nodes},{ranks})")).join(","))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn usual_layouts_take_one_block() {
        assert_eq!(process_mapping(&[0, 0, 1, 1]), "(vector,(0,2,2))");
        assert_eq!(process_mapping(&[0, 1, 2, 0, 1, 2, 0]), "(vector,(0,3,1))");
        assert_eq!(process_mapping(&[0, 0, 1]), "(vector,(0,1,2),(1,1,1))");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_mapping_reads_back(homes in prop::collection::vec(0..3usize, 1..12)) {
            let text = process_mapping(&homes);
            let numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|word| word.parse::<usize>().ok());
            let once = numbers.tuples().flat_map(|(first, nodes, ranks)| {
                (first..first + nodes).flat_map(move |node| std::iter::repeat_n(node, ranks))
            });
            prop_assert_eq!(once.collect_vec().into_iter().cycle().take(homes.len()).collect_vec(), homes);
        }
    }
}
