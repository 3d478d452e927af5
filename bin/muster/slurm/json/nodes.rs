//! Nodes, partitions and `sinfo`'s groups.

use itertools::Itertools;
use muster_schemas::{
    SLURM_VERSION,
    config::{Memory, PartitionConfig},
    node::NodeView,
    text::hostlist,
};
use serde_json::{Value, json};

use super::{joined, minutes, number, time, unlimited};
use crate::slurm::fields::{
    Style, gres,
    nodes::{self, Group},
};

pub fn node(node: &NodeView, partitions: &[PartitionConfig], style: &Style) -> Value {
    let NodeView { config, status, allocated, load, .. } = node;
    let (size, machine, drain) =
        (&config.resources, status.inventory.clone().unwrap_or_default(), status.drain.as_ref());
    let member_of: Vec<_> = partitions
        .iter()
        .filter(|partition| partition.nodes.contains(&config.name))
        .map(|partition| &partition.name)
        .collect();
    let shape = json!({
        "name": config.name, "address": config.shown_address(&machine.host), "hostname": machine.host, "architecture": machine.architecture,
        "operating_system": machine.system, "version": SLURM_VERSION, "boards": 1, "sockets": config.sockets,
        "cores": config.cores_per_socket, "threads": config.threads_per_core, "cpus": size.cpus, "effective_cpus": size.cpus,
        "real_memory": size.memory_mb, "temporary_disk": config.tmp_mb, "weight": config.weight, "partitions": member_of,
        "features": config.labels, "active_features": config.labels, "gres": gres::configured(config), "gres_used": gres::used(node),
        "tres": nodes::configured_tres(size, style), "tres_used": nodes::allocated_tres(&node.allocated, style),
    });
    let state = json!({
        "state": nodes::complete_state(node).split('+').collect::<Vec<_>>(), "reason": nodes::reason(node).unwrap_or_default(),
        "reason_changed_at": time(drain.map(|drain| drain.since)), "reason_set_by_user": drain.map_or("", |drain| &drain.user),
        "alloc_cpus": allocated.cpus, "alloc_idle_cpus": size.cpus.saturating_sub(allocated.cpus), "alloc_memory": allocated.memory_mb,
        "cpu_load": load.map_or(0, |load| (load.cpus * 100.0) as u32), "free_mem": number::<u64>(load.map(|load| load.free_memory_mb)),
        "boot_time": time(machine.booted), "slurmd_start_time": time(machine.daemon_started),
        "comment": config.comment, "extra": config.extra, "instance_id": "", "instance_type": "",
    });
    joined([shape, state])
}

pub fn partition(partition: &PartitionConfig, all: &[NodeView], style: &Style) -> Value {
    let (total, access, count) = (nodes::total(partition, all), &partition.access, partition.nodes.len());
    let most = |most: Option<u32>| most.map_or(unlimited(), number::<u32>);
    let memory = |memory| {
        let (per_cpu, per_node) = match memory {
            Some(Memory::PerCpu(amount)) => (Some(amount), None),
            Some(Memory::PerNode(amount)) => (None, Some(amount)),
            None => (None, Some(0)),
        };
        json!({"partition_memory_per_cpu": number::<u64>(per_cpu), "partition_memory_per_node": number::<u64>(per_node)})
    };
    let flags = [
        (partition.is_default, "DEFAULT"),
        (partition.is_hidden, "HIDDEN"),
        (access.root_only, "ROOT_ONLY"),
        (access.no_root_jobs, "NO_ROOT"),
    ];
    let maximums = json!({"cpus_per_node": most(partition.max_cpus_per_node), "nodes": most(partition.max_nodes), "time": minutes(partition.max_time)});
    json!({
        "name": partition.name, "alternate": partition.alternate.as_deref().unwrap_or_default(),
        "nodes": {"allowed_allocation": access.hosts.join(","), "configured": hostlist::sorted(&partition.nodes), "total": count},
        "accounts": {"allowed": access.accounts.join(","), "deny": access.denied_accounts.join(",")},
        "groups": {"allowed": access.groups.join(",")},
        "priority": {"tier": partition.policy.tier, "job_factor": partition.policy.job_factor}, "grace_time": partition.policy.grace_seconds,
        "qos": {"assigned": partition.policy.qos.as_deref().unwrap_or_default(), "allowed": access.qos.join(","), "deny": access.denied_qos.join(",")},
        "tres": {"configured": nodes::partition_tres(&total, count, style)}, "cpus": {"total": total.cpus},
        "defaults": joined([memory(partition.default_memory), json!({"time": partition.default_time.map_or(number::<u64>(None), minutes)})]),
        "maximums": joined([memory(partition.max_memory), maximums]), "minimums": {"nodes": partition.min_nodes},
        "flags": flags.iter().filter(|flag| flag.0).map(|flag| flag.1).collect_vec(),
        "partition": {"exclusive": nodes::exclusiveness(partition), "oversubscribe": partition.sharing.to_string(), "state": [partition.state.name()]},
    })
}

/// Its nodes are alike in all but their load.
pub fn group(group: &Group, all: &[NodeView], style: &Style) -> Option<Value> {
    let first @ NodeView { config, status, .. } = group.nodes.first()?;
    let span = |get: fn(&NodeView) -> u64| group.nodes.iter().map(get).minmax().into_option().unwrap_or_default();
    let range = |get| json!({"minimum": span(get).0, "maximum": span(get).1});
    let tally = |[allocated, idle, other, total]: [u64; 4]| json!({"allocated": allocated, "idle": idle, "other": other, "total": total});
    let (names, free) = (
        group.nodes.iter().map(|node| &node.config.name).collect_vec(),
        span(|node| node.load.map_or(0, |load| load.free_memory_mb)),
    );
    let load = json!({"load": range(|node| node.load.map_or(0, |load| (load.cpus * 100.0) as u64))});
    let cpus = [
        tally(group.tally(|node| (node.allocated.cpus, node.config.resources.cpus))),
        range(|node| node.config.resources.cpus),
        load,
    ];
    let memory = json!({"allocated": span(|node| node.allocated.memory_mb).1, "free": {"minimum": number::<u64>(free.0), "maximum": number::<u64>(free.1)}});
    Some(json!({
        "node": {"state": nodes::complete_state(first).split('+').collect_vec()},
        "nodes": joined([tally(group.node_tally()), json!({"nodes": names, "hostnames": [], "addresses": []})]),
        "cpus": joined(cpus), "memory": joined([range(|node| node.config.resources.memory_mb), memory]),
        "sockets": range(|node| node.config.sockets.into()), "cores": range(|node| node.config.cores_per_socket.into()),
        "threads": range(|node| node.config.threads_per_core.into()), "disk": range(|node| node.config.tmp_mb),
        "weight": range(|node| node.config.weight.into()), "gres": {"total": gres::configured(config), "used": group.nodes.first().map(gres::used)},
        "features": {"total": config.labels.join(","), "active": config.labels.join(",")}, "comment": config.comment, "extra": config.extra,
        "reason": {"description": nodes::reason(first).unwrap_or_default(), "time": status.drain.as_ref().map_or(0, |drain| drain.since.seconds())},
        "reason_set_by_user": status.drain.as_ref().map_or("", |drain| &drain.user),
        "partition": partition(&group.partition, all, style),
    }))
}
