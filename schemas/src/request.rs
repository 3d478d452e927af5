//! What a job asks for, in the one model behind every dialect, and what it is given.

use serde::{Deserialize, Serialize};

use crate::{
    config::NodeConfig,
    ids::Name,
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
    /// The job gets all the memory of its nodes.
    pub all_memory: bool,
    /// The copies are dealt evenly to the nodes, instead of filling the first.
    pub spread: bool,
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
    /// A node must have every label of one of these lists.
    pub labels: Vec<Vec<Name>>,
    pub shape: Shape,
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
    /// Exactly: a core's other threads cannot be left idle.
    pub threads_per_core: u32,
    /// At most.
    pub copies_per_socket: u32,
}

/// As many nodes as can be had at once, between these bounds.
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

    pub fn cpus_per_copy(&self) -> u64 {
        self.each.cpus.max(1)
    }

    pub fn accepts(&self, node: &NodeConfig) -> bool {
        let Shape { tmp_mb, sockets, cores_per_socket, threads_per_core, .. } = self.shape;
        (self.labels.is_empty() || self.labels.iter().any(|all| all.iter().all(|label| node.labels.contains(label))))
            && (node.tmp_mb >= tmp_mb && node.sockets >= sockets && node.cores_per_socket >= cores_per_socket)
            && [0, node.threads_per_core].contains(&threads_per_core)
    }
}

impl Request {
    pub fn min_nodes(&self) -> u32 {
        self.chunks.iter().map(Chunk::min_nodes).max().unwrap_or(1)
    }

    pub fn min_copies(&self) -> u32 {
        self.chunks.iter().map(Chunk::min_copies).fold(0, u32::saturating_add)
    }

    /// The labels that it demands, as `a&b|c`.
    pub fn constraint(&self) -> String {
        self.chunks.iter().flat_map(|chunk| &chunk.labels).map(|all| all.join("&")).collect::<Vec<_>>().join("|")
    }

    /// The least that an allocation for it can hold.
    pub fn minimum(&self) -> Resources {
        let mut total = Resources::default();
        for chunk in &self.chunks {
            total += &chunk.each.times(chunk.min_copies().into());
            total += &chunk.per_node.times(chunk.min_nodes().into());
        }
        total
    }
}

/// What a job or a step holds on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    pub node: Name,
    pub tasks: u32,
    pub resources: Resources,
    pub cpu_ids: IndexSet,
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
