//! Which CPUs and NUMA nodes each task gets.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};
use muster_host::topology::{neighbours, numa_nodes};
use muster_schemas::{
    step::{Binding, CpuBinding, Domain, MemoryNodes, SocketOrder},
    text::IndexSet,
};

pub struct Binder<'a> {
    binding: &'a Binding,
    /// The step's CPUs on this node, by the kernel's numbers, in the order in which tasks get them.
    step_cpus: Vec<u32>,
    cpus_per_task: usize,
    node: &'a str,
}

pub struct Bound {
    pub cpus: Option<IndexSet>,
    pub memory_nodes: Option<(IndexSet, bool)>,
    pub report: String,
    /// `NAME=value` entries, each ended by a NUL byte.
    pub variables: String,
}

pub fn set_of(numbers: impl IntoIterator<Item = u32>) -> IndexSet {
    numbers.into_iter().collect::<BTreeSet<_>>().into_iter().collect()
}

impl<'a> Binder<'a> {
    pub fn new(binding: &'a Binding, step_cpus: &[u32], cpus_per_task: usize, node: &'a str) -> Self {
        let mut step_cpus = step_cpus.to_vec();
        if binding.sockets != SocketOrder::Block {
            let (turn, mut dealt) =
                (if binding.sockets == SocketOrder::Cyclic { cpus_per_task } else { 1 }, HashMap::new());
            step_cpus.sort_by_cached_key(|cpu| {
                let place =
                    dealt.entry(neighbours(*cpu, Domain::Socket).first()).and_modify(|place| *place += 1).or_insert(0);
                *place / turn.max(1)
            });
        }
        Self { binding, step_cpus, cpus_per_task, node }
    }

    pub fn bind(&self, rank: u32, local: usize) -> Result<Bound> {
        let in_turn = |sets: &[IndexSet]| sets.iter().cycle().nth(local).cloned();
        // An overcommitted step may ask for any number of CPUs for each task.
        let count = self.step_cpus.len().max(1);
        let each = self.cpus_per_task.min(count);
        let own = || self.step_cpus.iter().copied().cycle().skip(local * each % count).take(each);
        let cpus = match &self.binding.cpus {
            CpuBinding::None => None,
            CpuBinding::Split => Some(set_of(own())),
            CpuBinding::Whole(domain) => {
                let wide: Vec<IndexSet> = own().map(|cpu| neighbours(cpu, *domain)).collect();
                let near = self.step_cpus.iter().copied().filter(|cpu| wide.iter().any(|set| set.contains(*cpu)));
                Some(set_of(own().chain(near)))
            }
            CpuBinding::Sets(sets) => in_turn(sets),
        };
        let all = set_of(self.step_cpus.iter().copied());
        let used = cpus.as_ref().unwrap_or(&all);
        ensure!(
            !used.is_empty() && used.iter().all(|cpu| all.contains(cpu)),
            "CPU binding outside of job step allocation, allocated CPUs are: {}",
            mask(&all)
        );
        let nodes = match &self.binding.memory {
            MemoryNodes::Any => None,
            MemoryNodes::Local => {
                Some(set_of(numa_nodes().filter(|(_, cpus)| !cpus.intersection(used).is_empty()).map(|(node, _)| node)))
            }
            MemoryNodes::Rank => in_turn(&numa_nodes().map(|(node, _)| IndexSet::one(node)).collect::<Vec<_>>()),
            MemoryNodes::Sets(sets) => in_turn(sets),
        };
        // A kernel without NUMA has one kind of memory, and nothing to choose.
        let nodes = nodes.filter(|_| numa_nodes().next().is_some());
        let mut report = String::new();
        let mut line = |what: &str, set: &IndexSet, is_set: bool| {
            let (kind, verb) = if is_set { ("MASK", " set") } else { ("NONE", "") };
            report +=
                &format!("{what}={kind} - {}, task {rank:2} {local:2} [PID]: mask {}{verb}\n", self.node, mask(set));
        };
        if self.binding.report_cpus {
            line("cpu-bind", used, cpus.is_some());
        }
        if self.binding.report_memory {
            line("mem-bind", nodes.as_ref().unwrap_or(&set_of(numa_nodes().map(|(node, _)| node))), nodes.is_some());
        }
        let mut variables = String::new();
        for (kind, set, is_verbose) in
            [("CPU", &cpus, self.binding.report_cpus), ("MEM", &nodes, self.binding.report_memory)]
        {
            let Some(list) = set.as_ref().map(mask) else { continue };
            let (verbosity, form) =
                (if is_verbose { "verbose" } else { "quiet" }, format!("mask_{}:", kind.to_lowercase()));
            for (name, value) in [("VERBOSE", verbosity), ("TYPE", &form), ("LIST", &list)] {
                variables += &format!("SLURM_{kind}_BIND_{name}={value}\0");
            }
        }
        Ok(Bound { variables, cpus, memory_nodes: nodes.map(|nodes| (nodes, self.binding.prefer_memory)), report })
    }
}

fn mask(set: &IndexSet) -> String {
    let digit = |place: u32| (0..4).filter(|bit| set.contains(place * 4 + bit)).map(|bit| 1 << bit).sum::<u8>();
    (0..=set.last().unwrap_or(0) / 4).rev().fold("0x".into(), |text, place| format!("{text}{:x}", digit(place)))
}
