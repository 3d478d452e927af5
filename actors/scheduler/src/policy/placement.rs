//! Fits a request's chunks onto nodes.

use std::collections::{BTreeMap, HashMap};

use muster_schemas::{
    config::PartitionConfig,
    limits,
    request::{Chunk, Request, Share},
    resources::Resources,
};

use super::choose::{self, Need, Offer};
use crate::state::{Room, State};

/// What is free on the nodes as a plan takes shape.
pub struct Rooms<'a> {
    state: &'a State,
    /// Pretend that no job runs.
    idle: bool,
    changed: HashMap<usize, Room>,
}

/// Whether `-w` names more nodes than the request can take, and so is a pool to choose from.
fn is_pool(request: &Request, chunk: &Chunk) -> bool {
    let most = chunk.nodes.map(|range| range.max).into_iter().chain(chunk.copies).min();
    most.is_some_and(|most| request.required.len() > most as usize)
}

fn suits(state: &State, request: &Request, chunk: &Chunk, number: usize) -> bool {
    let node = &state.config.nodes[number];
    chunk.accepts(node) && request.excluded.binary_search(&node.name).is_err()
}

fn is_required(state: &State, request: &Request, number: usize) -> bool {
    request.required.binary_search(&state.config.nodes[number].name).is_ok()
}

/// The nodes that a waiting request keeps from the jobs behind it.
pub fn wanted_nodes<'a>(
    state: &'a State,
    request: &'a Request,
    partition: &PartitionConfig,
) -> impl Iterator<Item = usize> + 'a {
    let only_required = request.required.len() >= request.min_nodes() as usize;
    state.index.partition_nodes[&partition.name].iter().copied().filter(move |number| {
        (!only_required || is_required(state, request, *number))
            && request.chunks.iter().any(|chunk| suits(state, request, chunk, *number))
    })
}

impl<'a> Rooms<'a> {
    pub fn now(state: &'a State) -> Self {
        Self { state, idle: false, changed: HashMap::new() }
    }

    pub fn when_idle(state: &'a State) -> Self {
        Self { idle: true, ..Self::now(state) }
    }

    fn free(&self, number: usize) -> Resources {
        if let Some(room) = self.changed.get(&number) {
            return room.free.clone();
        }
        let node = &self.state.index.nodes[number];
        let mut free = node.capacity.clone();
        if !self.idle {
            free -= &node.allocated;
        }
        free
    }

    /// Takes what the request needs from the partition's open nodes, or takes nothing.
    pub fn take(
        &mut self,
        request: &Request,
        partition: &PartitionConfig,
        is_open: impl Fn(usize) -> bool,
    ) -> Option<Vec<Share>> {
        let mut held: BTreeMap<usize, (u32, Resources)> = BTreeMap::new();
        for (position, chunk) in request.chunks.iter().enumerate() {
            let room = |number| {
                if is_open(number) { self.copies_that_fit(request, chunk, number, held.get(&number)) } else { 0 }
            };
            for (number, copies) in self.place(request, chunk, position == 0, partition, room)? {
                let (tasks, resources) = held.entry(number).or_default();
                *tasks += copies;
                *resources += &chunk.each.times(copies.into());
                *resources += &chunk.per_node;
                resources.cpus = resources.cpus.max(chunk.shape.cpus.into());
            }
        }
        Some(
            held.into_iter()
                .map(|(number, (tasks, resources))| self.carve(request, number, tasks, resources))
                .collect(),
        )
    }

    fn copies_that_fit(&self, request: &Request, chunk: &Chunk, number: usize, held: Option<&(u32, Resources)>) -> u32 {
        let (mut free, capacity) = (self.free(number), &self.state.index.nodes[number].capacity);
        let is_shared = (request.exclusive && free.cpus < capacity.cpus)
            || (request.all_memory && self.state.config.settings.count_memory && free.memory_mb < capacity.memory_mb);
        held.into_iter().for_each(|(_, held)| free -= held);
        if is_shared
            || free.cpus < chunk.shape.cpus.into()
            || !chunk.per_node.fits_in(&free)
            || !suits(self.state, request, chunk, number)
        {
            return 0;
        }
        free -= &chunk.per_node;
        let by_sockets = Some(chunk.shape.copies_per_socket.saturating_mul(self.state.config.nodes[number].sockets))
            .filter(|most| *most > 0);
        let most = chunk.copies_per_node.into_iter().chain(by_sockets).fold(limits::TASKS_PER_NODE, u32::min);
        let copies = chunk.each.copies_in(&free).min(most.into()) as u32;
        // Without a total, the number per node is exact.
        match (chunk.copies, chunk.copies_per_node.unwrap_or(1)) {
            (Some(_), _) => copies,
            (None, exact) => {
                if copies >= exact {
                    exact
                } else {
                    0
                }
            }
        }
    }

    fn place(
        &self,
        request: &Request,
        chunk: &Chunk,
        is_first: bool,
        partition: &PartitionConfig,
        room: impl Fn(usize) -> u32,
    ) -> Option<Vec<Offer>> {
        let numbers = &self.state.index.partition_nodes[&partition.name];
        let named = |number: &&usize| is_first && is_required(self.state, request, **number);
        let offer = |number: &usize| (*number, room(*number));
        let pool = is_first && is_pool(request, chunk);
        let mut required = Vec::new();
        if is_first && !pool && !request.required.is_empty() {
            required.extend(numbers.iter().filter(named).map(offer));
            (required.len() == request.required.len()).then_some(())?;
        }
        let others = numbers.iter().filter(|number| named(number) == pool).map(offer);
        let min_nodes =
            chunk.min_nodes().max(required.len() as u32).max(partition.min_nodes.min(chunk.copies.unwrap_or(u32::MAX)));
        let max_nodes = chunk.nodes.map_or(u32::MAX, |range| range.max).min(partition.max_nodes.unwrap_or(u32::MAX));
        let wanted_nodes = chunk.nodes.map_or(min_nodes, |_| max_nodes.min(numbers.len() as u32));
        let Some(copies) = chunk.copies else {
            let need = Need { copies: wanted_nodes.max(min_nodes), min_nodes, wanted_nodes, max_nodes };
            return exactly_each(need, required, others);
        };
        let mut nodes = choose::nodes(&Need { copies, min_nodes, wanted_nodes, max_nodes }, required, others)?;
        let deal = if request.spread || request.exclusive || chunk.each.cpus == 0 || chunk.copies_per_node.is_some() {
            choose::spread
        } else {
            choose::pack
        };
        deal(copies, &mut nodes);
        Some(nodes)
    }

    fn carve(&mut self, request: &Request, number: usize, tasks: u32, mut resources: Resources) -> Share {
        let (node, free) = (&self.state.config.nodes[number], self.free(number));
        if request.exclusive {
            // Memory that was asked for by the CPU comes with every CPU.
            let per_cpu =
                request.chunks.iter().map(|chunk| chunk.each.memory_mb / chunk.cpus_per_copy()).max().unwrap_or(0);
            resources.cpus = node.resources.cpus;
            resources.memory_mb = resources.memory_mb.max((per_cpu * resources.cpus).min(node.resources.memory_mb));
        }
        if request.all_memory {
            resources.memory_mb = node.resources.memory_mb;
        }
        let room = self.changed.entry(number).or_insert_with(|| Room { free, ..self.state.index.nodes[number].room() });
        let share = room.carve(&node.name, tasks, resources);
        room.take(&share);
        share
    }
}

/// For a chunk that asks for nodes, each of which holds a fixed number of copies.
fn exactly_each(need: Need, mut chosen: Vec<Offer>, others: impl Iterator<Item = Offer>) -> Option<Vec<Offer>> {
    let missing = (need.copies.min(need.max_nodes) as usize).checked_sub(chosen.len())?;
    chosen.iter().all(|(_, copies)| *copies > 0).then_some(())?;
    chosen.extend(others.filter(|(_, copies)| *copies > 0).take(missing));
    (chosen.len() >= need.min_nodes as usize).then_some(chosen)
}
