//! `NodeName=` and `PartitionName=` lines.

use std::collections::HashSet;

use itertools::Itertools;

use super::{
    Memory, NodeConfig, PartitionConfig, PartitionState,
    keys::{default_memory, flag, number},
};
use crate::{
    ids::Name,
    limits,
    resources::Resources,
    subjects,
    text::{Invalid, duration, hostlist},
};

pub(super) type Pairs = Vec<(String, String)>;

/// Hands each pair to `set`, which says whether it knows the key.
fn each_pair<'a>(
    pairs: impl Iterator<Item = &'a (String, String)>,
    mut set: impl FnMut(&str, &str) -> Result<bool, Invalid>,
) -> Result<(), String> {
    for (key, value) in pairs {
        if !set(&key.to_ascii_lowercase(), value).map_err(|error| format!("{key}: {error}"))? {
            return Err(format!("{key}={value} is unknown or not supported"));
        }
    }
    Ok(())
}

fn checked(name: Name) -> Result<Name, String> {
    match subjects::is_valid_name(&name) {
        true => Ok(name),
        false => Err(format!("the name \"{name}\" must be up to 64 letters, digits, '-', '_' or '.'")),
    }
}

pub(super) fn nodes<'a>(
    names: &str,
    pairs: impl Iterator<Item = &'a (String, String)>,
) -> Result<Vec<NodeConfig>, String> {
    let mut node = NodeConfig {
        resources: Resources::new(0, 1),
        cores_per_socket: 1,
        threads_per_core: 1,
        weight: 1,
        ..NodeConfig::default()
    };
    each_pair(pairs, |key, text| {
        let count = || number(text, 1..=limits::NODE_CPUS);
        match key {
            "cpus" | "procs" => node.resources.cpus = count()?.into(),
            "realmemory" => node.resources.memory_mb = number(text, 1..=limits::AMOUNT)?,
            "sockets" | "socketsperboard" => node.sockets = count()?,
            "corespersocket" => node.cores_per_socket = count()?,
            "threadspercore" => node.threads_per_core = count()?,
            "feature" | "features" => node.labels = text.split(',').map(Name::from).collect(),
            "weight" => node.weight = number(text, 0..=u32::MAX)?,
            "tmpdisk" => node.tmp_mb = number(text, 0..=limits::AMOUNT)?,
            "port" => {}
            "boards" => return Ok(text == "1"),
            "state" => return Ok(["unknown", "idle"].contains(&text.to_ascii_lowercase().as_str())),
            // Every node runs on this host.
            "nodehostname" | "nodeaddr" => return Ok(["localhost", "127.0.0.1"].contains(&text)),
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    let per_socket = u64::from(node.cores_per_socket) * u64::from(node.threads_per_core);
    if node.sockets == 0 {
        node.sockets = (node.resources.cpus / per_socket).max(1) as u32;
    }
    if node.resources.cpus == 0 {
        node.resources.cpus = u64::from(node.sockets) * per_socket;
    }
    if node.resources.cpus > limits::NODE_CPUS.into() {
        return Err(format!("a node may have at most {} CPUs", limits::NODE_CPUS));
    }
    let names = hostlist::expand(names).map_err(|error| error.to_string())?;
    if names.is_empty() {
        return Err("NodeName has no name".into());
    }
    names.into_iter().map(|name| Ok(NodeConfig { name: checked(name)?, ..node.clone() })).collect()
}

pub(super) fn empty_partition(name: &str) -> Result<PartitionConfig, String> {
    Ok(PartitionConfig { name: checked(name.into())?, ..PartitionConfig::default() })
}

pub(super) fn partition(
    mut partition: PartitionConfig,
    pairs: &Pairs,
    nodes: &[NodeConfig],
) -> Result<PartitionConfig, String> {
    each_pair(pairs.iter(), |key, text| {
        let is = |word: &str| text.eq_ignore_ascii_case(word);
        match key {
            "nodes" if is("all") => partition.nodes = nodes.iter().map(|node| node.name.clone()).collect(),
            "nodes" => partition.nodes = hostlist::expand(text)?.into_iter().unique().collect(),
            "default" => partition.is_default = flag(text)?,
            "state" => match PartitionState::ALL.into_iter().find(|state| is(state.name())) {
                Some(state) => partition.state = state,
                None => return Ok(false),
            },
            "maxtime" => partition.max_time = duration::parse_limit(text)?,
            "defaulttime" if is("none") => partition.default_time = None,
            "defaulttime" => partition.default_time = Some(duration::parse_limit(text)?),
            "minnodes" => partition.min_nodes = number(text, 0..=u32::MAX)?,
            "maxnodes" if is("unlimited") || is("infinite") => partition.max_nodes = None,
            "maxnodes" => partition.max_nodes = Some(number(text, 0..=u32::MAX)?),
            "defmempercpu" => partition.default_memory = default_memory(text, Memory::PerCpu)?,
            "defmempernode" => partition.default_memory = default_memory(text, Memory::PerNode)?,
            "allowgroups" if is("all") => partition.access.groups.clear(),
            "allowgroups" => partition.access.groups = text.split(',').map(Name::from).collect(),
            "rootonly" => partition.access.root_only = flag(text)?,
            "allowaccounts" | "allowqos" | "allocnodes" => return Ok(is("all")),
            "oversubscribe" | "hidden" | "disablerootjobs" | "exclusiveuser" | "lln" | "reqresv" => {
                return Ok(is("no"));
            }
            "prioritytier" | "priorityjobfactor" => return Ok(text == "1"),
            "preemptmode" => return Ok(is("off")),
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    let known: HashSet<&Name> = nodes.iter().map(|node| &node.name).collect();
    match partition.nodes.iter().find(|name| !known.contains(name)) {
        Some(name) => Err(format!("no NodeName line defines the node {name}")),
        None => Ok(partition),
    }
}
