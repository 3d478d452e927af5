//! Which CPUs and NUMA nodes each task gets.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use muster_schemas::{
    step::{Binding, CpuBinding, MemoryNodes},
    text::IndexSet,
};

pub struct Binder<'a> {
    pub binding: &'a Binding,
    /// The step's CPUs on this node, by the kernel's numbers.
    pub step_cpus: &'a [u32],
    pub cpus_per_task: usize,
    pub node: &'a str,
}

pub struct Bound {
    pub cpus: Option<IndexSet>,
    pub memory_nodes: Option<(IndexSet, bool)>,
    pub report: String,
}

pub fn set_of(numbers: impl IntoIterator<Item = u32>) -> IndexSet {
    numbers.into_iter().collect::<BTreeSet<_>>().into_iter().collect()
}

impl Binder<'_> {
    pub fn bind(&self, rank: u32, local: usize) -> Result<Bound> {
        let in_turn = |sets: &[IndexSet]| sets.iter().cycle().nth(local).cloned();
        // An overcommitted step may ask for any number of CPUs for each task.
        let count = self.step_cpus.len().max(1);
        let each = self.cpus_per_task.min(count);
        let cpus = match &self.binding.cpus {
            CpuBinding::None => None,
            CpuBinding::Split => {
                Some(set_of(self.step_cpus.iter().copied().cycle().skip(local * each % count).take(each)))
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
        Ok(Bound { cpus, memory_nodes: nodes.map(|nodes| (nodes, self.binding.prefer_memory)), report })
    }
}

/// Each with its CPUs.
fn numa_nodes() -> impl Iterator<Item = (u32, IndexSet)> {
    let read = |file: &str| -> IndexSet {
        let text = std::fs::read_to_string(format!("/sys/devices/system/node/{file}")).unwrap_or_default();
        text.trim().parse().unwrap_or_default()
    };
    let online: Vec<u32> = read("online").iter().collect();
    online.into_iter().map(move |node| (node, read(&format!("node{node}/cpulist"))))
}

fn mask(set: &IndexSet) -> String {
    let digit = |place: u32| (0..4).filter(|bit| set.contains(place * 4 + bit)).map(|bit| 1 << bit).sum::<u8>();
    (0..=set.last().unwrap_or(0) / 4).rev().fold("0x".into(), |text, place| format!("{text}{:x}", digit(place)))
}
