//! What a job asks for, in the one model behind every dialect, and what it is given.

use std::{cell::RefCell, collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    config::NodeConfig,
    constraint::Constraint,
    ids::Name,
    quota::GPU,
    resources::Resources,
    text::{IndexSet, hostlist},
};

/// A list of chunks, and how to place them.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Request {
    pub chunks: Vec<Chunk>,
    /// Nodes that must be among those given.
    pub required: Vec<Name>,
    pub excluded: Vec<Name>,
    /// No other job shares the nodes, and this one gets all their CPUs.
    pub exclusive: bool,
    /// That goes for the other nodes of their hosts too.
    pub whole_hosts: bool,
    /// The job gets all the memory of its nodes.
    pub all_memory: bool,
    /// If it names no memory, it is charged none.
    pub memory_is_optional: bool,
    pub arrangement: Arrangement,
    /// The copies are dealt evenly to the nodes, instead of filling the first.
    pub spread: bool,
    /// Of a range of nodes it takes as few as will do, instead of as many as can be had.
    pub fewest_nodes: bool,
    /// Its CPUs may be given to other such jobs too, where the partition allows that.
    pub oversubscribe: bool,
    /// It shares its nodes only with its owner's jobs.
    pub owner_only: bool,
    /// Its nodes are neighbours in the configuration.
    pub contiguous: bool,
    pub constraint: Constraint,
    /// Tried in place of `constraint` first.
    pub preferred: Constraint,
    /// Its first node is one that has these labels, if it is given any.
    pub leading: Constraint,
    /// What is counted for the whole cluster.
    pub licenses: Resources,
    /// The most leaf switches that it wants, and how many seconds it will wait for so few.
    pub switches: Option<(u32, Option<u32>)>,
}

/// Of the copies of all its chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Arrangement {
    #[default]
    Free,
    /// On one host.
    Together,
    /// Each on a node of its own.
    Apart,
    OnHostsApart,
}

/// Copies of one bundle of resources, each within one node. In Slurm's words a copy is a task.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Chunk {
    /// In all. Unset: `copies_per_node`, or one, on each node.
    pub copies: Option<u32>,
    /// At most, where `copies` is set.
    pub copies_per_node: Option<u32>,
    /// Unset: as few as will do.
    pub nodes: Option<NodeRange>,
    pub each: Resources,
    /// Needed once on each node, however many copies it has.
    pub per_node: Resources,
    pub pooled: Option<Box<Pooled>>,
    /// If there are any, the number of nodes is one of these, which ascend.
    pub node_counts: Vec<u32>,
    /// The one node that will do.
    pub host: Option<Name>,
    pub shape: Shape,
    /// No node could hold a copy, so each is gathered from the nodes of one host.
    pub is_gathered: bool,
    /// See [`NodeConfig::has`].
    pub labels: Vec<Name>,
}

/// Units that a chunk needs so many of in all, with at least one on each of its nodes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pooled {
    pub count: u32,
    /// Its CPUs serve the copies too.
    pub each: Resources,
    /// Zero: the copies are dealt apart from the units.
    pub copies_each: u32,
}

/// What a chunk demands of each node as it is built. Zero demands nothing.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    /// It is given at least these, however few its copies need.
    pub cpus: u32,
    pub tmp_mb: u64,
    pub sockets: u32,
    pub cores_per_socket: u32,
    /// It uses only this many of each core's threads, and the others stay idle.
    pub threads_per_core: u32,
    /// At most.
    pub copies_per_socket: u32,
    pub copies_per_core: u32,
}

/// Of nodes: as many as can be had at once, between these bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeRange {
    pub min: u32,
    pub max: u32,
}

impl Chunk {
    pub fn min_nodes(&self) -> u32 {
        let by_copies = self.copies.zip(self.copies_per_node).map_or(1, |(all, most)| all.div_ceil(most.max(1)));
        self.nodes.map_or(1, |range| range.min).max(by_copies)
    }

    pub fn min_copies(&self) -> u32 {
        self.copies.unwrap_or_else(|| self.min_nodes().saturating_mul(self.copies_per_node.unwrap_or(1)))
    }

    /// Memory that is asked for by the CPU comes with each that it is given, unless it leaves threads idle.
    pub fn memory_of_any_cpu(&self) -> u64 {
        if self.shape.threads_per_core > 0 { 0 } else { self.each.memory_mb / self.cpus_per_copy() }
    }

    pub fn least_on_a_node(&self) -> Resources {
        let max_nodes = self.nodes.map_or(if self.host.is_some() { 1 } else { u32::MAX }, |range| range.max);
        let mut least = self
            .each
            .times(self.copies.map_or(self.copies_per_node.unwrap_or(1), |all| all.div_ceil(max_nodes.max(1))).into());
        least += &self.per_node;
        let max_nodes = max_nodes.min(self.copies.unwrap_or(u32::MAX)).max(1);
        self.with_units(least, self.units().div_ceil(max_nodes))
    }

    pub fn units(&self) -> u32 {
        self.pooled.as_ref().map_or(0, |pooled| pooled.count)
    }

    pub fn with_units(&self, mut amounts: Resources, units: u32) -> Resources {
        if let Some(more) = self.pooled.as_ref().map(|pooled| pooled.each.times(units.into())) {
            amounts.cpus = amounts.cpus.saturating_sub(more.cpus);
            amounts += &more;
        }
        amounts
    }

    /// Zero changes nothing.
    pub fn give_each_gpu(&mut self, cpus: u64, memory_mb: u64) {
        let on_node = self.per_node.get(GPU).saturating_mul(cpus);
        self.shape.cpus = self.shape.cpus.max(on_node.min(u32::MAX.into()) as u32);
        let pooled = self.pooled.as_mut().map(|pooled| (&mut pooled.each, cpus));
        for (bundle, cpus) in [(&mut self.each, cpus), (&mut self.per_node, 0)].into_iter().chain(pooled) {
            let each = Resources::new(cpus, memory_mb).times(bundle.get(GPU));
            bundle.raise_to(&each);
        }
    }

    pub fn cpus_per_copy(&self) -> u64 {
        self.each.cpus.max(1)
    }

    pub fn accepts(&self, node: &NodeConfig) -> bool {
        let Shape { tmp_mb, sockets, cores_per_socket, threads_per_core, .. } = self.shape;
        self.host.as_ref().is_none_or(|host| *host == node.name)
            && (node.tmp_mb >= tmp_mb && node.sockets >= sockets && node.cores_per_socket >= cores_per_socket)
            && node.threads_per_core >= threads_per_core
            && self.labels.iter().all(|label| node.has(label))
    }
}

impl Request {
    /// One copy serves all equal ones, of which a long queue has a great many.
    pub fn shared(self) -> Arc<Self> {
        thread_local! {
            /// With the size at which those that nobody uses are next dropped.
            static KNOWN: RefCell<(BTreeSet<Arc<Request>>, usize)> = RefCell::default();
        }
        KNOWN.with_borrow_mut(|(known, full)| {
            if known.len() > *full {
                known.retain(|request| Arc::strong_count(request) > 1);
                *full = 2 * known.len() + 64;
            }
            let request = known.get(&self).cloned().unwrap_or_else(|| self.into());
            known.insert(request.clone());
            request
        })
    }

    pub(crate) fn read_shared<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Arc<Self>, D::Error> {
        Self::deserialize(deserializer).map(Self::shared)
    }

    pub fn min_nodes(&self) -> u32 {
        let hosts = self.chunks.iter().filter(|chunk| chunk.host.is_some()).count() as u32;
        let counted = self.constraint.counted.iter().map(|(_, count)| *count).fold(0, u32::saturating_add);
        self.chunks.iter().map(Chunk::min_nodes).fold(hosts.max(counted).max(1), u32::max)
    }

    pub fn min_copies(&self) -> u32 {
        self.chunks.iter().map(Chunk::min_copies).fold(0, u32::saturating_add)
    }

    /// The least, with its licenses.
    pub fn totals(&self) -> Resources {
        [&self.minimum(), &self.licenses].into_iter().sum()
    }

    pub fn exclusiveness(&self) -> &'static str {
        match self {
            Self { exclusive: true, .. } => "NODE",
            Self { owner_only: true, .. } => "USER",
            _ => "NO",
        }
    }

    /// The least that an allocation for it can hold.
    pub fn minimum(&self) -> Resources {
        let mut total = Resources::default();
        for chunk in &self.chunks {
            let mut own = chunk.each.times(chunk.min_copies().into());
            own += &chunk.per_node.times(chunk.min_nodes().into());
            let mut own = chunk.with_units(own, chunk.units());
            own.cpus = own.cpus.max(u64::from(chunk.shape.cpus) * u64::from(chunk.min_nodes()));
            own.memory_mb = own.memory_mb.max(own.cpus.saturating_mul(chunk.memory_of_any_cpu()));
            total += &own;
        }
        total
    }
}

/// What a job or a step holds on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub node: Name,
    pub tasks: u32,
    pub resources: Resources,
    pub cpu_ids: IndexSet,
    /// Places in [`NodeConfig::devices`]. With shards among its resources, the GPU here is the one that has those.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub devices: IndexSet,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub tenure: Tenure,
    /// If it leaves threads idle: how many of each core's it uses, and how many there are.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub threads: Option<(u16, u16)>,
    /// The node whose daemon serves this one, if that is another.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub served_by: Option<Name>,
    /// Where there are several chunks, how many of the tasks are of each.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub by_chunk: Vec<u32>,
}

impl Share {
    pub fn host(&self) -> &Name {
        self.served_by.as_ref().unwrap_or(&self.node)
    }

    /// Without the threads that it leaves idle.
    pub fn usable(&self) -> Self {
        let Some((used, all)) = self.threads else { return self.clone() };
        let cpu_ids: IndexSet = self.cpu_ids.iter().filter(|id| id % u32::from(all) < used.into()).collect();
        Self {
            resources: Resources { cpus: cpu_ids.len().into(), ..self.resources.clone() },
            cpu_ids,
            threads: None,
            ..self.clone()
        }
    }
}

/// What a share leaves to other jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tenure {
    /// The rest of the node.
    #[default]
    Own,
    /// Its own CPUs too, if they also share theirs.
    Shared,
    /// The rest of the node, if they have the same owner.
    Private,
}

pub fn node_list(shares: &[Share]) -> String {
    hostlist::compress(shares.iter().map(|share| &share.node))
}

pub fn total(shares: &[Share]) -> Resources {
    shares.iter().map(|share| &share.resources).sum()
}

pub fn task_count(shares: &[Share]) -> u32 {
    shares.iter().map(|share| share.tasks).sum()
}
