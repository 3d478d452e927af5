//! Fits a request's chunks onto a partition's nodes, given what is free on each.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use itertools::Itertools;
use muster_schemas::{
    config::{NodeConfig, PartitionConfig, Sharing, Unit},
    constraint::Constraint,
    gres::{self, SHARD},
    ids::Name,
    job::JobSpec,
    quota::{Measure, NODES, Scope},
    request::{Arrangement, Chunk, Request, Tenure},
    resources::Resources,
};

use super::{
    choose::{self, Need, Offer},
    pooled::Choice,
};
use crate::state::{Rule, State};

/// What a job would take of one node.
#[derive(Clone, Debug, Default)]
pub struct Claim {
    pub node: usize,
    pub tasks: u32,
    pub resources: Resources,
    pub by_chunk: Vec<u32>,
}

/// A node, and the copies and resources that one chunk has there.
type Part = (usize, u32, Resources);

/// What is free on a node. Nothing, if the job may not use it.
pub type Free<'a> = &'a dyn Fn(usize) -> Option<Resources>;

/// A request, under the rules of one partition.
#[derive(Clone, Copy)]
pub struct Placer<'a> {
    pub state: &'a State,
    pub spec: &'a Arc<JobSpec>,
    request: &'a Request,
    pub partition: &'a PartitionConfig,
    /// In the order in which they are tried.
    pub nodes: &'a [usize],
    exclusive: bool,
    pub tenure: Tenure,
    /// How many jobs may be on one of its CPUs.
    pub depth: u32,
    pub min_nodes: u32,
    pub max_nodes: u32,
    most_cpus_on_a_node: u64,
    pub most_leaves: Option<u32>,
}

impl<'a> Placer<'a> {
    pub fn new(state: &'a State, spec: &'a Arc<JobSpec>, partition: &'a PartitionConfig) -> Self {
        let request = &spec.request;
        let exclusive = request.exclusive || partition.sharing == Sharing::Exclusive;
        let (tenure, depth) = match partition.sharing {
            _ if request.owner_only || partition.owner_only => (Tenure::Private, 1),
            Sharing::Force(depth) => (Tenure::Shared, depth),
            Sharing::Yes(depth) if request.oversubscribe => (Tenure::Shared, depth),
            _ => (Tenure::Own, 1),
        };
        let (nodes, (min_nodes, max_nodes)) =
            (&state.index.partitions[&partition.name].nodes, super::reasons::node_bounds(state, spec, partition));
        Self {
            state,
            spec,
            request,
            partition,
            nodes,
            exclusive,
            tenure,
            depth,
            min_nodes,
            max_nodes,
            most_cpus_on_a_node: u64::MAX,
            most_leaves: None,
        }
    }

    pub fn among<'n>(&self, nodes: &'n [usize]) -> Placer<'n>
    where
        'a: 'n,
    {
        Placer { nodes, ..*self }
    }

    pub fn unshared(&self) -> Self {
        Self { depth: 1, ..*self }
    }

    /// So that a request which leaves these open stays within its limits.
    pub fn within(mut self, rules: &[Rule]) -> Self {
        for rule in rules {
            match (rule.scope, rule.measure) {
                (Scope::JobAtLeast, _) => {}
                (Scope::Node, Measure::Tres(name)) if &**name == "cpu" => self.most_cpus_on_a_node = rule.amount,
                (_, Measure::Tres(name)) if &**name == NODES && rule.scope != Scope::Node => {
                    self.max_nodes = rule.amount.min(self.max_nodes.into()) as u32
                }
                _ => {}
            }
        }
        self
    }

    pub fn is_narrower_than(&self, other: &Self) -> bool {
        self.max_nodes < other.max_nodes || self.most_cpus_on_a_node < other.most_cpus_on_a_node
    }

    fn node(&self, number: usize) -> &'a NodeConfig {
        &self.state.config.nodes[number]
    }

    fn is_among(&self, names: &[Name], number: usize) -> bool {
        !names.is_empty() && names.binary_search(&self.node(number).name).is_ok()
    }

    /// The nodes that it could be given.
    pub fn wanted_nodes(&self) -> impl Iterator<Item = usize> {
        let request = self.request;
        let only_required = request.required.len() >= request.min_nodes() as usize;
        self.nodes.iter().copied().filter(move |number| {
            let node = self.node(*number);
            (!only_required || self.is_among(&request.required, *number))
                && !self.is_among(&request.excluded, *number)
                && request.constraint.each.accept(&node.labels)
                && request.chunks.iter().any(|chunk| chunk.accepts(node))
        })
    }

    /// In node order, but for one that has the first chunk, which leads.
    pub fn fit(&self, free: Free) -> Option<Vec<Claim>> {
        let preferred = Some(&self.request.preferred).filter(|preferred| !preferred.text.is_empty());
        preferred.into_iter().chain([&self.request.constraint]).find_map(|constraint| {
            let anything = constraint.alike.0.is_empty().then_some(&[][..]);
            constraint.alike.0.iter().map(Vec::as_slice).chain(anything).find_map(|common| {
                let suits = |number: &usize| {
                    let labels = &self.node(*number).labels;
                    constraint.each.accept(labels)
                        && common.iter().all(|label| labels.contains(label))
                        && !self.is_among(&self.request.excluded, *number)
                };
                let free = |number| Some(number).filter(suits).and_then(free);
                let mut claims = match self.request.whole_hosts && self.has_vnodes() {
                    true => self.fit_whole_hosts(&free, |free| self.fit_arranged(constraint, free)),
                    false => self.fit_arranged(constraint, &free),
                }?;
                let leads = |claim: &Claim| self.request.leading.each.accept(&self.node(claim.node).labels);
                let first = claims.iter().position(leads).unwrap_or(0);
                claims[..=first].rotate_right(1);
                Some(claims)
            })
        })
    }

    fn fit_arranged(&self, constraint: &Constraint, free: Free) -> Option<Vec<Claim>> {
        let (is_packed, fit_among) = (
            self.request.arrangement == Arrangement::Together && self.request.min_copies() > 1,
            |nodes: &[usize]| self.among(nodes).fit_chunks(constraint, free),
        );
        if is_packed && self.has_vnodes() {
            self.by_host().iter().find_map(|nodes| fit_among(nodes))
        } else if is_packed {
            self.nodes.chunks(1).find_map(fit_among)
        } else if self.request.contiguous {
            self.fit_in_a_row(constraint, free)
        } else {
            self.fit_chunks(constraint, free)
        }
    }

    fn fit_in_a_row(&self, constraint: &Constraint, free: Free) -> Option<Vec<Claim>> {
        let has_room = |number: &usize| self.copies_that_fit(&self.request.chunks[0], *number, free(*number)) > 0;
        let mut open: Vec<usize> = self.nodes.iter().copied().filter(has_room).collect();
        open.sort_unstable();
        open.chunk_by(|left, right| left + 1 == *right).find_map(|row| {
            let mut attempts = row.iter().map_while(|first| {
                let span = *first..=row[row.len() - 1];
                self.fit_chunks(constraint, &|number| free(number).filter(|_| span.contains(&number)))
            });
            attempts.find(|claims| claims.windows(2).all(|pair| pair[0].node + 1 == pair[1].node))
        })
    }

    fn fit_chunks(&self, constraint: &Constraint, free: Free) -> Option<Vec<Claim>> {
        let mut claims: BTreeMap<usize, Claim> = BTreeMap::new();
        let (chunks, mut first) = (&self.request.chunks, None);
        // Those that few nodes suit choose first.
        for (position, chunk) in chunks.iter().enumerate().sorted_by_key(|(_, chunk)| chunk.labels.is_empty()) {
            for _ in 0..if chunk.is_gathered { chunk.min_copies() } else { 1 } {
                let is_led = position == 0 && chunk.host.is_none();
                let parts = match chunk.is_gathered {
                    true => self.gather_copy(chunk, &claims, free),
                    false => self.place_chunk(chunk, is_led.then_some(constraint), &claims, free),
                };
                for (node, copies, resources) in parts? {
                    let claim = claims.entry(node).or_insert(Claim { node, ..Claim::default() });
                    claim.tasks += copies;
                    claim.resources += &resources;
                    if chunks.len() > 1 {
                        claim.by_chunk.resize(chunks.len(), 0);
                        claim.by_chunk[position] += copies;
                        first = first.or(is_led.then_some(node));
                    }
                }
            }
        }
        let first = first.and_then(|node| claims.remove(&node));
        Some(first.into_iter().chain(claims.into_values()).map(|claim| self.widened(claim)).collect())
    }

    fn gather_copy(&self, chunk: &Chunk, claims: &BTreeMap<usize, Claim>, free: Free) -> Option<Vec<Part>> {
        let left = |number| match claims.get(&number) {
            Some(claim) => self.left_beside(claim, free(number)),
            None => free(number).filter(|free| self.has_to_itself(number, free)),
        };
        let is_apart = self.request.arrangement == Arrangement::OnHostsApart;
        let is_open = |host: &usize| !is_apart || claims.keys().all(|node| self.host_of(*node) != *host);
        let parts = self.gather(chunk, self.nodes.iter().map(|node| self.host_of(*node)).filter(is_open), &left)?;
        Some(parts.into_iter().enumerate().map(|(place, (node, part))| (node, u32::from(place == 0), part)).collect())
    }

    /// What a chunk finds on a node of which the job has some already.
    fn left_beside(&self, claim: &Claim, free: Option<Resources>) -> Option<Resources> {
        let mut free =
            free.filter(|_| matches!(self.request.arrangement, Arrangement::Free | Arrangement::Together))?;
        free -= &claim.resources;
        Some(free)
    }

    /// The chunk that has the `constraint` also gets the nodes that the job requires.
    fn place_chunk(
        &self,
        chunk: &Chunk,
        constraint: Option<&Constraint>,
        claims: &BTreeMap<usize, Claim>,
        free: Free,
    ) -> Option<Vec<Part>> {
        let room = |number| match claims.get(&number) {
            Some(claim) => self.copies_beside_own(chunk, number, self.left_beside(claim, free(number))),
            None => self.copies_that_fit(chunk, number, free(number)),
        };
        let is_by_host = self.request.arrangement == Arrangement::OnHostsApart && self.has_vnodes();
        let delegates = is_by_host.then(|| self.one_of_each_host(claims, &room));
        let placer = self.among(delegates.as_deref().unwrap_or(self.nodes));
        let (required, is_pool) =
            constraint.map_or(Some(Default::default()), |constraint| placer.required(chunk, constraint, &room))?;
        let part = |((node, copies), units): (Offer, u32)| (node, copies, self.amounts(chunk, node, copies, units));
        let place = |nodes| match &chunk.pooled {
            Some(pooled) => {
                let units = |number| self.offer(chunk, number, free(number));
                let choice = Choice { required: &required, is_pool, copies: &room, units: &units };
                Some(placer.place_pooled(chunk, pooled, nodes, &choice)?.into_iter().map(part).collect())
            }
            None => Some(
                placer
                    .place(chunk, nodes, &required, is_pool, &room)?
                    .into_iter()
                    .map(|offer| part((offer, 0)))
                    .collect(),
            ),
        };
        match &chunk.node_counts[..] {
            [] => place(chunk.nodes.map(|range| (range.min, range.max))),
            counts => counts.iter().rev().find_map(|count| place(Some((*count, *count)))),
        }
    }

    /// Whether nobody else has any of what it wants all of.
    fn has_to_itself(&self, number: usize, free: &Resources) -> bool {
        let capacity = &self.state.index.nodes[number].room.capacity;
        let wants_memory = self.request.all_memory && self.state.config.settings.count_memory;
        let is_whole = || {
            free.cpus == capacity.cpus
                && self
                    .node(number)
                    .devices
                    .iter()
                    .all(|device| device.whole().named.keys().all(|name| free.get(name) == capacity.get(name)))
        };
        (!self.exclusive || is_whole()) && (!wants_memory || free.memory_mb == capacity.memory_mb)
    }

    /// The nodes that it must have; and whether `-w` names more than it can take, and so is a pool to choose from.
    fn required(
        &self,
        chunk: &Chunk,
        constraint: &Constraint,
        room: &dyn Fn(usize) -> u32,
    ) -> Option<(BTreeSet<usize>, bool)> {
        let named = &self.request.required;
        let most = chunk.nodes.map(|range| range.max).into_iter().chain(chunk.copies).min();
        let is_pool = most.is_some_and(|most| named.len() > most as usize);
        let mut required = BTreeSet::new();
        if !is_pool && !named.is_empty() {
            required.extend(self.nodes.iter().filter(|number| self.is_among(named, **number)));
            (required.len() == named.len()).then_some(())?;
        }
        let mut counted = BTreeSet::new();
        for (labels, count) in &constraint.counted {
            let wanted = counted.len() + *count as usize;
            let mut others = required.iter().chain(self.nodes).filter(|number| {
                labels.accept(&self.node(**number).labels)
                    && room(**number) > 0
                    && (!is_pool || self.is_among(named, **number))
            });
            while counted.len() < wanted {
                counted.insert(*others.next()?);
            }
        }
        required.append(&mut counted);
        Some((required, is_pool))
    }

    pub fn copies_that_fit(&self, chunk: &Chunk, number: usize, free: Option<Resources>) -> u32 {
        self.copies_beside_own(chunk, number, free.filter(|free| self.has_to_itself(number, free)))
    }

    /// The units that fit, if the chunk has any; or else the copies.
    pub fn offer(&self, chunk: &Chunk, number: usize, free: Option<Resources>) -> u32 {
        let Some(pooled) = &chunk.pooled else { return self.copies_that_fit(chunk, number, free) };
        let copies = self.copies_that_fit(chunk, number, free.clone());
        let by_copies = copies.checked_div(pooled.copies_each).unwrap_or(if copies > 0 { u32::MAX } else { 0 });
        let units = self.left_for_copies(chunk, number, free).map_or(0, |(free, _)| pooled.each.copies_in(&free));
        units.min(by_copies.into()) as u32
    }

    /// What the chunk can use of it besides what it needs once, and how many cores that is.
    fn left_for_copies(&self, chunk: &Chunk, number: usize, free: Option<Resources>) -> Option<(Resources, u32)> {
        let (node, shape, settings) = (self.node(number), chunk.shape, &self.state.config.settings);
        let mut free = free.filter(|free| free.cpus > 0 && chunk.accepts(node))?;
        let (unit, threads) = (node.cpus_in(settings.allocation_unit), node.cpus_in(Unit::Core));
        let affordable = free.memory_mb.checked_div(chunk.memory_of_any_cpu()).unwrap_or(u64::MAX);
        free.cpus = free.cpus.min(self.most_cpus_on_a_node).min(affordable) / unit * unit;
        let cores = (free.cpus / threads) as u32;
        (free.cpus >= shape.cpus.into()).then_some(())?;
        if shape.threads_per_core > 0 {
            free.cpus = u64::from(cores) * threads.min(shape.threads_per_core.into());
        }
        chunk.per_node.fits_in(&free).then_some(())?;
        free -= &chunk.per_node;
        chunk.pooled.as_ref().is_none_or(|pooled| pooled.each.fits_in(&free)).then_some((free, cores))
    }

    fn copies_beside_own(&self, chunk: &Chunk, number: usize, free: Option<Resources>) -> u32 {
        let (node, shape, settings) = (self.node(number), chunk.shape, &self.state.config.settings);
        let Some((free, cores)) = self.left_for_copies(chunk, number, free) else { return 0 };
        let densities = [(shape.copies_per_socket, node.sockets), (shape.copies_per_core, cores)];
        let by_shape =
            densities.into_iter().filter(|(each, _)| *each > 0).map(|(each, units)| each.saturating_mul(units));
        let most = chunk.copies_per_node.into_iter().chain(by_shape).fold(settings.max_tasks_per_node, u32::min);
        let copies = chunk.each.copies_in(&free).min(most.into()) as u32;
        // Without a total, the number per node is exact.
        match (chunk.copies, chunk.copies_per_node.unwrap_or(1)) {
            (None, exact) if copies < exact => 0,
            (None, exact) => exact,
            (Some(_), _) => copies,
        }
    }

    /// With the CPUs that it cannot leave to others.
    fn amounts(&self, chunk: &Chunk, number: usize, copies: u32, units: u32) -> Resources {
        let (node, shape) = (self.node(number), chunk.shape);
        let mut amounts = chunk.each.times(copies.into());
        amounts += &chunk.per_node;
        let amounts = chunk.with_units(amounts, units);
        let threads = node.cpus_in(Unit::Core);
        let densities =
            [(amounts.cpus, threads.min(shape.threads_per_core.into())), (copies.into(), shape.copies_per_core.into())];
        let by_cores =
            densities.into_iter().filter(|(_, each)| *each > 0).map(|(all, each)| all.div_ceil(each) * threads);
        let cpus = by_cores.fold(amounts.cpus.max(shape.cpus.into()), u64::max);
        let cpus = cpus.next_multiple_of(node.cpus_in(self.state.config.settings.allocation_unit));
        Resources { cpus, memory_mb: amounts.memory_mb.max(cpus * chunk.memory_of_any_cpu()), ..amounts }
    }

    fn widened(&self, mut claim: Claim) -> Claim {
        let (whole, resources) = (&self.node(claim.node).resources, &mut claim.resources);
        if self.exclusive {
            // Memory that was asked for by the CPU comes with every CPU.
            let per_cpu = self.request.chunks.iter().map(|chunk| chunk.each.memory_mb / chunk.cpus_per_copy()).max();
            resources.cpus = whole.cpus;
            resources.memory_mb = resources.memory_mb.max((per_cpu.unwrap_or(0) * whole.cpus).min(whole.memory_mb));
            let devices = self.node(claim.node).devices.iter().filter(|_| resources.get(SHARD) == 0);
            resources.raise_to(&devices.map(|device| device.whole()).collect_vec().iter().sum());
        }
        // Where all are of one type, limits and billing can know it before the devices are chosen.
        for (name, _) in whole.named.iter().filter(|(name, count)| whole.get(gres::family(name)) == **count) {
            resources.set(name, resources.get(gres::family(name)));
        }
        if self.request.all_memory {
            resources.memory_mb = whole.memory_mb;
        }
        claim
    }

    /// Those that it may have besides the required ones.
    pub(super) fn others(&self, required: &BTreeSet<usize>, is_pool: bool) -> impl Iterator<Item = &usize> {
        self.nodes.iter().filter(move |number| {
            !required.contains(number) && (!is_pool || self.is_among(&self.request.required, **number))
        })
    }

    pub(super) fn place(
        &self,
        chunk: &Chunk,
        nodes: Option<(u32, u32)>,
        required: &BTreeSet<usize>,
        is_pool: bool,
        room: &dyn Fn(usize) -> u32,
    ) -> Option<Vec<Offer>> {
        let offer = |number: &usize| (*number, room(*number));
        let (required, others): (Vec<_>, _) =
            (required.iter().map(offer).collect(), self.others(required, is_pool).map(offer));
        let demanded = self.min_nodes.min(chunk.copies.unwrap_or(u32::MAX));
        let min_nodes =
            chunk.min_nodes().max(required.len() as u32).max(demanded).max(nodes.map_or(0, |(least, _)| least));
        let max_nodes = nodes.map_or(u32::MAX, |(_, most)| most).min(self.max_nodes);
        let wanted_nodes =
            nodes.filter(|_| !self.request.fewest_nodes).map_or(min_nodes, |_| max_nodes.min(self.nodes.len() as u32));
        let Some(copies) = chunk.copies else {
            let need = Need { copies: wanted_nodes.max(min_nodes), min_nodes, wanted_nodes, max_nodes };
            return exactly_each(need, required, others);
        };
        let mut nodes = choose::nodes(&Need { copies, min_nodes, wanted_nodes, max_nodes }, required, others)?;
        let is_even = self.request.spread || self.exclusive || chunk.each.cpus == 0 || chunk.copies_per_node.is_some();
        if is_even {
            choose::spread(copies, &mut nodes)
        } else {
            let rooms = nodes.clone();
            choose::pack(copies, &mut nodes);
            self.fill_units(chunk, &mut nodes, &rooms);
        }
        Some(nodes)
    }

    /// Moves copies to the later nodes, as long as their cores or sockets have CPUs that would stay idle.
    fn fill_units(&self, chunk: &Chunk, nodes: &mut [Offer], rooms: &[Offer]) {
        let is_free = |(node, copies): Offer| {
            self.amounts(chunk, node, copies + 1, 0).cpus == self.amounts(chunk, node, copies, 0).cpus
        };
        let mut giver = 0;
        for taker in (1..nodes.len()).rev() {
            while giver < taker && nodes[taker].1 < rooms[taker].1 && is_free(nodes[taker]) {
                match nodes[giver].1 > nodes[taker].1 + 1 {
                    true => (nodes[giver].1, nodes[taker].1) = (nodes[giver].1 - 1, nodes[taker].1 + 1),
                    false => giver += 1,
                }
            }
        }
    }
}

/// For a chunk that asks for nodes, each of which holds a fixed number of copies.
fn exactly_each(need: Need, mut chosen: Vec<Offer>, others: impl Iterator<Item = Offer>) -> Option<Vec<Offer>> {
    let missing = (need.copies.min(need.max_nodes) as usize).checked_sub(chosen.len())?;
    chosen.iter().all(|(_, copies)| *copies > 0).then_some(())?;
    chosen.extend(others.filter(|(_, copies)| *copies > 0).take(missing));
    (chosen.len() >= need.min_nodes as usize).then_some(chosen)
}
