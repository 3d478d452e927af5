//! The series of nodes and partitions.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use muster_schemas::{
    api::{metrics::Tally, scheduler::Nodes},
    node::{Condition, NodeView, Outage},
    quota::GPU,
    text::size::MIB,
};

use super::{Exposition, Rows, jobs, labels};

type Test = fn(&NodeView) -> bool;

/// Each with its name for the cluster, and for a partition where that differs.
const STATES: &[(&str, &str, Test)] = &[
    ("alloc", "", |node| Condition::of_load(node) == Condition::Allocated),
    ("mixed", "", |node| Condition::of_load(node) == Condition::Mixed),
    ("idle", "", |node| Condition::of_load(node) == Condition::Idle),
    ("down", "", |node| Condition::of_load(node) == Condition::Down),
    ("unknown", "", |node| Condition::of_load(node) == Condition::Unknown),
    ("completing", "cg", |node| node.is_completing),
    ("drain", "", |node| node.outage() == Some(Outage::Drain)),
    ("drained", "", |node| Condition::of(node) == Condition::Drained),
    ("draining", "", |node| Condition::of(node) == Condition::Draining),
    ("fail", "", |node| node.outage() == Some(Outage::Fail)),
    ("maint", "", |node| matches!(node.reservation, Some((_, true)))),
    ("noresp", "no_resp", |node| !node.status.responding),
    ("resv", "", |node| node.reservation.is_some()),
    ("reboot_req", "reboot_requested", |_| false),
];
/// Slurm's states that no node of Muster's is ever in.
const NEVER: &str = "future blocked cloud dyn_future dyn_normal external invalid_reg planned power_down power_up \
    powered_down powering_up powering_down reboot_issued";

fn idle_cpus(node: &NodeView) -> u64 {
    node.config.resources.cpus.saturating_sub(node.allocated.cpus)
}

fn free_mb(node: &NodeView) -> u64 {
    node.load.map_or(0, |load| load.free_memory_mb)
}

fn write_states(page: &mut Exposition, prefix: &str, groups: &Rows<Vec<&NodeView>>) {
    page.gauges(prefix, "Nodes", groups, Vec::len);
    for (name, of_partition, test) in STATES {
        let shown = if prefix == "slurm_nodes" || of_partition.is_empty() { name } else { of_partition };
        let count = |nodes: &Vec<&NodeView>| nodes.iter().filter(|node| test(node)).count();
        page.gauges(&format!("{prefix}_{shown}"), &format!("Nodes in the state {name}"), groups, count);
    }
    for name in NEVER.split(' ') {
        page.gauges(&format!("{prefix}_{name}"), "Nodes in a state that Muster does not have", groups, |_| 0);
    }
}

pub fn write_nodes(page: &mut Exposition, cluster: &Nodes) {
    let rows = cluster.nodes.iter().map(|node| (labels(&[("node", &node.config.name)]), node)).collect_vec();
    let mut series = |name: &str, help, value: fn(&NodeView) -> u64| {
        page.gauges(&format!("slurm_node_{name}"), help, &rows, |node| value(node));
    };
    series("cpus", "CPUs of the node", |node| node.config.resources.cpus);
    series("cpus_alloc", "CPUs that jobs hold", |node| node.allocated.cpus);
    series("cpus_effective", "CPUs that jobs may hold", |node| node.config.resources.cpus);
    series("cpus_idle", "CPUs that no job holds", idle_cpus);
    series("gpus", "GPUs of the node", |node| node.config.resources.get(GPU));
    series("gpus_alloc", "GPUs that jobs hold", |node| node.allocated.get(GPU));
    series("memory_bytes", "Memory of the node", |node| node.config.resources.memory_mb * MIB);
    series("memory_alloc_bytes", "Memory that jobs hold", |node| node.allocated.memory_mb * MIB);
    series("memory_effective_bytes", "Memory that jobs may hold", |node| node.config.resources.memory_mb * MIB);
    series("memory_free_bytes", "Memory that the node's kernel calls available", |node| free_mb(node) * MIB);
    write_states(page, "slurm_nodes", &[(String::new(), cluster.nodes.iter().collect())]);
}

pub fn write_partitions(page: &mut Exposition, cluster: &Nodes, mut tallies: BTreeMap<String, Tally>) {
    let by_name: HashMap<_, _> = cluster.nodes.iter().map(|node| (&node.config.name, node)).collect();
    let (mut groups, mut rows) = (Vec::new(), Vec::new());
    for partition in &cluster.partitions {
        let labels = labels(&[("partition", &partition.name)]);
        groups
            .push((labels.clone(), partition.nodes.iter().filter_map(|name| by_name.get(name).copied()).collect_vec()));
        rows.push((labels, tallies.remove(&*partition.name).unwrap_or_default()));
    }
    page.gauge("slurm_partitions", "Partitions", groups.len());
    write_states(page, "slurm_partition_nodes", &groups);
    let mut sum = |name: &str, help, value: fn(&NodeView) -> u64| {
        page.gauges(&format!("slurm_partition_{name}"), help, &groups, |nodes| {
            nodes.iter().map(|node| value(node)).sum::<u64>()
        });
    };
    sum("cpus", "CPUs of the partition's nodes", |node| node.config.resources.cpus);
    sum("gpus", "GPUs of the partition's nodes", |node| node.config.resources.get(GPU));
    sum("nodes_cpus_efctv", "CPUs that jobs may hold", |node| node.config.resources.cpus);
    sum("nodes_cpus_idle", "CPUs that no job holds", idle_cpus);
    sum("nodes_cpus_alloc", "CPUs that jobs hold", |node| node.allocated.cpus);
    sum("nodes_mem_alloc", "MiB of memory that jobs hold", |node| node.allocated.memory_mb);
    sum("nodes_mem_avail", "MiB of memory that jobs may hold", |node| node.config.resources.memory_mb);
    sum("nodes_mem_free", "MiB of memory that the kernels call available", free_mb);
    sum("nodes_mem_tot", "MiB of memory of the partition's nodes", |node| node.config.resources.memory_mb);
    jobs::write(page, "slurm_partition", &rows);
    let mut series = |name: &str, help, value: fn(&Tally) -> u64| {
        page.gauges(&format!("slurm_partition_jobs_{name}"), help, &rows, value);
    };
    series("min_job_nodes", "The largest minimum of nodes among pending jobs", |tally| tally.asked_nodes.0.into());
    series("max_job_nodes", "The largest maximum of nodes among pending jobs", |tally| tally.asked_nodes.1.into());
    series("min_job_nodes_nohold", "The largest minimum among those not held", |tally| {
        tally.asked_nodes_unheld.0.into()
    });
    series("max_job_nodes_nohold", "The largest maximum among those not held", |tally| {
        tally.asked_nodes_unheld.1.into()
    });
    series("wait_part_node_limit", "Pending jobs outside the partition's node limits", |tally| tally.past_node_limit);
}
