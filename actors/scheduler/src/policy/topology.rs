//! The order in which nodes are offered to a job: by weight, by load, or beneath as low a switch as will do.

use std::{cmp::Reverse, collections::HashMap};

use itertools::Itertools;

use super::placement::{Claim, Free, Placer};

pub fn arrange(placer: &Placer, free: Free) -> Option<Vec<Claim>> {
    let (state, scheduling) = (placer.state, &placer.state.config.settings.scheduling);
    let idle_cpus = |number: &usize| free(*number).map_or(0, |free| free.cpus);
    let by_load = (scheduling.least_loaded || placer.partition.policy.least_loaded).then(|| {
        placer
            .nodes
            .iter()
            .copied()
            .sorted_by_cached_key(|number| (state.config.nodes[*number].weight, Reverse(idle_cpus(number))))
            .collect_vec()
    });
    let placer = placer.among(by_load.as_deref().unwrap_or(placer.nodes));
    let anywhere = placer.fit(free)?;
    if scheduling.switches.is_empty() || anywhere.len() == 1 {
        return Some(anywhere);
    }

    let leaf = |number: &usize| state.index.nodes[*number].switches.first().copied();
    let (mut beneath, mut idle) = (HashMap::<usize, Vec<usize>>::new(), HashMap::<usize, u64>::new());
    for (number, cpus) in placer.nodes.iter().map(|number| (*number, idle_cpus(number))).filter(|(_, cpus)| *cpus > 0) {
        for switch in &state.index.nodes[number].switches {
            beneath.entry(*switch).or_default().push(number);
            *idle.entry(*switch).or_default() += cpus;
        }
    }
    // The fullest that will do, which leaves the emptier ones whole; within it, the emptiest leaves.
    let switches =
        beneath.into_iter().sorted_by_key(|(switch, _)| (scheduling.switches[*switch].level, idle[switch], *switch));
    switches.into_iter().find_map(|(_, mut nodes)| {
        nodes.sort_by_key(|number| leaf(number).map(|leaf| (Reverse(idle[&leaf]), leaf)));
        let claims = placer.among(&nodes).fit(free)?;
        let leaves = claims.iter().map(|claim| leaf(&claim.node)).unique().count() as u32;
        placer.most_leaves.is_none_or(|most| leaves <= most).then_some(claims)
    })
}
