//! The options that say what a job or step runs on. Each component of a heterogeneous job has its own.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use muster::say;
use muster_schemas::{
    config::Memory,
    constraint::Constraint,
    ids::Name,
    request::{Chunk, NodeRange, Request, Shape},
    resources::Resources,
    step::Distribution,
    text::IndexSet,
};

#[derive(Clone, Default)]
pub struct ResourceOptions {
    pub partitions: Vec<Name>,
    pub nodes: Option<NodeRange>,
    pub node_counts: Vec<u32>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub required: Vec<Name>,
    pub excluded: Vec<Name>,
    pub constraint: Constraint,
    pub preferred: Constraint,
    pub leading: Constraint,
    pub exclusive: bool,
    pub owner_only: bool,
    pub oversubscribe: bool,
    pub overcommit: bool,
    pub contiguous: bool,
    pub shape: Shape,
    pub licenses: Resources,
    pub gres: muster_schemas::gres::Asked,
    pub switches: Option<(u32, Option<u32>)>,
    pub spread: bool,
    pub fewest_nodes: bool,
    pub skipped_nodes: u32,
    /// The components of the job in which a step runs.
    pub groups: Option<IndexSet>,
}

impl ResourceOptions {
    /// Settles counts that are at odds as Slurm does, with its warnings.
    pub(super) fn reconcile(&mut self, command: &str, quiet: bool) -> Result<()> {
        let Shape { sockets, cores_per_socket, threads_per_core, .. } = self.shape;
        if let Some(nodes) =
            self.nodes.filter(|_| self.tasks.or(self.tasks_per_node).is_none() && sockets.max(cores_per_socket) > 0)
        {
            self.tasks = Some(
                [sockets, cores_per_socket, threads_per_core]
                    .into_iter()
                    .fold(nodes.min, |all, each| all.saturating_mul(each.max(1))),
            );
        }
        let Some(tasks) = self.tasks else { return Ok(()) };
        if let Some(range) = self.nodes.as_mut() {
            if range.min > tasks && !quiet {
                say!(
                    "{command}: warning: can't run {tasks} processes on {} nodes, setting nnodes to {tasks}",
                    range.min
                );
            }
            *range = NodeRange { min: range.min.min(tasks), max: range.max.min(tasks) };
            self.node_counts.retain(|count| *count <= tasks);
        }
        match self.nodes.zip(self.tasks_per_node) {
            Some((NodeRange { max, .. }, most)) if tasks.div_ceil(most) > max => {
                bail!("{tasks} tasks do not fit on {max} nodes with --ntasks-per-node={most}")
            }
            _ => Ok(()),
        }
    }

    /// Gives each task the next of the named nodes, as often as they are named.
    pub(super) fn lay_out(&mut self) -> Result<Distribution> {
        let named = std::mem::take(&mut self.required);
        let tasks = *self.tasks.get_or_insert(named.len() as u32) as usize;
        ensure!(!named.is_empty(), "--distribution=arbitrary needs --nodelist or SLURM_HOSTFILE");
        ensure!(tasks <= named.len(), "{tasks} tasks need as many names in the node list, which has {}", named.len());
        (self.nodes, self.tasks_per_node) = (None, None);
        Ok(Distribution::Arbitrary(named[..tasks].into()))
    }

    pub(super) fn request(&self, memory: Option<Memory>, distribution: &Distribution) -> Request {
        let cpus = u64::from(self.cpus_per_task.unwrap_or(1));
        let (per_cpu, per_node) = match memory {
            Some(Memory::PerCpu(megabytes)) => (megabytes, 0),
            Some(Memory::PerNode(megabytes)) => (0, megabytes),
            None => (0, 0),
        };
        let (mut each, mut per_node) =
            (Resources::new(cpus, cpus.saturating_mul(per_cpu)), Resources::new(0, per_node));
        if self.overcommit {
            per_node += &std::mem::take(&mut each);
        }
        let named = self.required.iter().unique().count() as u32;
        let nodes = self.nodes.or((named > 1 && self.tasks.is_none()).then_some(NodeRange { min: named, max: named }));
        let nodes = nodes.or(self.tasks.filter(|_| self.spread).map(|tasks| NodeRange { min: 1, max: tasks }));
        let (copies_per_node, node_counts) = (self.tasks_per_node, self.node_counts.clone());
        let mut chunk = Chunk {
            copies: self.tasks,
            copies_per_node,
            nodes,
            each,
            per_node,
            node_counts,
            host: None,
            shape: self.shape,
            ..Chunk::default()
        };
        self.gres.shape(&mut chunk);
        let chunks = match distribution {
            Distribution::Arbitrary(layout) => (layout.iter().sorted().dedup_with_count())
                .map(|(copies, host)| Chunk { copies: Some(copies as u32), host: Some(host.clone()), ..chunk.clone() })
                .collect(),
            _ => vec![chunk],
        };
        Request {
            chunks,
            required: self.required.clone(),
            excluded: self.excluded.clone(),
            exclusive: self.exclusive,
            all_memory: matches!(memory, Some(Memory::PerNode(0) | Memory::PerCpu(0))),
            spread: self.spread,
            fewest_nodes: self.fewest_nodes,
            oversubscribe: self.oversubscribe,
            owner_only: self.owner_only,
            contiguous: self.contiguous,
            constraint: self.constraint.clone(),
            preferred: self.preferred.clone(),
            leading: self.leading.clone(),
            licenses: self.licenses.clone(),
            switches: self.switches,
            ..Request::default()
        }
    }
}
