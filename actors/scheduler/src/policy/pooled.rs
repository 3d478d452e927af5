//! Places a chunk that asks for so many GPUs in all, on nodes that each get at least one of them and one copy.

use std::collections::BTreeSet;

use itertools::Itertools;
use muster_schemas::request::{Chunk, Pooled};

use super::{
    choose::{self, Need, Offer},
    placement::Placer,
};

/// The nodes that it must have, or choose from, and what each has room for.
pub struct Choice<'a> {
    pub required: &'a BTreeSet<usize>,
    pub is_pool: bool,
    pub copies: &'a dyn Fn(usize) -> u32,
    pub units: &'a dyn Fn(usize) -> u32,
}

impl Placer<'_> {
    /// Each node with its copies, and its units.
    pub(super) fn place_pooled(
        &self,
        chunk: &Chunk,
        pooled: &Pooled,
        nodes: Option<(u32, u32)>,
        choice: &Choice,
    ) -> Option<Vec<(Offer, u32)>> {
        let max_nodes = self.max_nodes.min(pooled.count).min(nodes.map_or(u32::MAX, |(_, most)| most));
        let (mut narrowed, offer) = (*self, |node: &usize| (*node, (choice.units)(*node)));
        narrowed.max_nodes = max_nodes;
        let around = |required: &BTreeSet<usize>| {
            let copies = narrowed.place(chunk, nodes, required, choice.is_pool, choice.copies)?;
            let mut units = copies.iter().map(|(node, _)| offer(node)).collect_vec();
            (units.iter().map(|(_, room)| u64::from(*room)).sum::<u64>() >= pooled.count.into()).then_some(())?;
            choose::spread(pooled.count, &mut units);
            Some(copies.into_iter().zip(units.into_iter().map(|(_, units)| units)).collect())
        };
        let min_nodes = chunk.min_nodes().max(self.min_nodes).max(nodes.map_or(0, |(least, _)| least));
        let max_nodes = max_nodes.min(chunk.copies.unwrap_or(u32::MAX));
        let by_units = |least_copies: u32| {
            let others =
                self.others(choice.required, choice.is_pool).filter(|node| (choice.copies)(**node) >= least_copies);
            let need = Need { copies: pooled.count, min_nodes, wanted_nodes: min_nodes, max_nodes };
            let mut units = choose::nodes(&need, choice.required.iter().map(offer).collect(), others.map(offer))?;
            if pooled.copies_each == 0 {
                return around(&units.iter().map(|(node, _)| *node).collect());
            }
            choose::spread(pooled.count, &mut units);
            Some(units.into_iter().map(|(node, units)| ((node, units * pooled.copies_each), units)).collect())
        };
        // The nodes that its copies would take anyway; or else those that have the units, the roomy ones first.
        let even_part = chunk.copies.map_or(1, |copies| copies.div_ceil(max_nodes.max(1)));
        let as_they_fall = (pooled.copies_each == 0).then(|| around(choice.required)).flatten();
        as_they_fall.or_else(|| [even_part, 1].into_iter().dedup().find_map(by_units))
    }
}
