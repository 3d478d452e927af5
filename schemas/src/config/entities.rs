//! `NodeName=` and `PartitionName=` lines.

use std::collections::HashSet;

use itertools::Itertools;

use super::{
    Memory, NodeConfig, PartitionConfig, PartitionState, PreemptMode, Sharing,
    keys::{default_memory, flag, number, overtime},
    scheduling::parse_weights,
};
use crate::{
    ids::Name,
    limits,
    node::Outage,
    resources::Resources,
    subjects,
    text::{Invalid, duration, hostlist},
};

pub(super) type Pairs = Vec<(String, String)>;

/// Hands each pair to `set`, which says whether it knows the key.
pub(super) fn each_pair<'a>(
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
    let (mut outage, mut reason, mut boards) = (None, String::from("Set in slurm.conf"), 1);
    let (mut reserved_cores, mut reserved_mb) = (0, 0);
    each_pair(pairs, |key, text| {
        let count = || number(text, 1..=limits::NODE_CPUS);
        match key {
            "cpus" | "procs" => node.resources.cpus = count()?.into(),
            "realmemory" => node.resources.memory_mb = number(text, 1..=limits::AMOUNT)?,
            "sockets" | "socketsperboard" => node.sockets = count()?,
            "corespersocket" => node.cores_per_socket = count()?,
            "threadspercore" => node.threads_per_core = count()?,
            "tmpdisk" => node.tmp_mb = number(text, 0..=limits::AMOUNT)?,
            "corespeccount" => reserved_cores = number(text, 0..=limits::NODE_CPUS)?,
            "memspeclimit" => reserved_mb = number(text, 0..=limits::AMOUNT)?,
            "port" => {}
            "boards" => boards = count()?,
            "reason" => reason = text.into(),
            "state" => {
                outage = match text.to_ascii_lowercase().as_str() {
                    "unknown" | "idle" => None,
                    "drain" => Some(Outage::Drain),
                    "fail" | "failing" => Some(Outage::Fail),
                    "down" => Some(Outage::Down),
                    _ => return Ok(false),
                }
            }
            "nodehostname" if !node.address.is_empty() => {}
            "nodehostname" | "nodeaddr" => node.address = text.into(),
            _ => return describe(&mut node, key, text),
        }
        Ok(true)
    })?;
    node.outage = outage.map(|outage| (outage, reason));
    node.sockets = node.sockets.saturating_mul(boards);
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
    node.reserved = Resources::new(u64::from(reserved_cores) * node.cpus_in(super::Unit::Core), reserved_mb);
    if node.reserved.cpus >= node.resources.cpus || reserved_mb >= node.resources.memory_mb {
        return Err("CoreSpecCount or MemSpecLimit leaves nothing for jobs".into());
    }
    node.resources -= &node.reserved;
    let names = hostlist::expand(names).map_err(|error| error.to_string())?;
    if names.is_empty() {
        return Err("NodeName has no name".into());
    }
    names.into_iter().map(|name| Ok(NodeConfig { name: checked(name)?, ..node.clone() })).collect()
}

pub(super) fn take_down(all: &mut [NodeConfig], names: &str, pairs: &Pairs) -> Result<(), String> {
    each_pair(pairs.iter(), |key, _| Ok(["state", "reason"].contains(&key)))?;
    for NodeConfig { name, outage, .. } in nodes(names, pairs.iter())? {
        let known = all.iter_mut().find(|node| node.name == name);
        known.ok_or_else(|| format!("no NodeName line above defines the node {name}"))?.outage = outage;
    }
    Ok(())
}

fn names(text: &str) -> Vec<Name> {
    text.split(',').filter(|name| !name.is_empty()).map(Name::from).collect()
}

/// What a command may change too.
fn describe(node: &mut NodeConfig, key: &str, text: &str) -> Result<bool, Invalid> {
    match key {
        "feature" | "features" | "availablefeatures" => node.labels = names(text),
        "gres" => node.declare(super::gres::declared(text)?),
        "weight" => node.weight = number(text, 0..=u32::MAX)?,
        "comment" => node.comment = text.into(),
        "extra" => node.extra = text.into(),
        _ => return Ok(false),
    }
    Ok(true)
}

pub(super) fn describe_node(node: &mut NodeConfig, pairs: &Pairs) -> Result<(), String> {
    each_pair(pairs.iter(), |key, text| describe(node, key, text))
}

fn sharing(text: &str) -> Result<Sharing, Invalid> {
    let (word, jobs) = text.split_once(':').unwrap_or((text, "4"));
    match word.to_ascii_lowercase().as_str() {
        "no" => Ok(Sharing::No),
        "exclusive" => Ok(Sharing::Exclusive),
        "yes" => number(jobs, 1..=32_767).map(Sharing::Yes),
        "force" => number(jobs, 1..=32_767).map(Sharing::Force),
        _ => Err(Invalid::new("value", text)),
    }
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
        let is_unlimited = is("unlimited") || is("infinite");
        let some = |list: &str| if is("all") { Vec::new() } else { names(list) };
        match key {
            "nodes" if is("all") => partition.nodes = nodes.iter().map(|node| node.name.clone()).collect(),
            "nodes+" | "nodes-" | "nodes" if key != "nodes" || text.starts_with(['+', '-']) => {
                for item in crate::text::split_outside_brackets(text) {
                    let named = hostlist::expand(item.trim_start_matches(['+', '-']))?;
                    partition.nodes.retain(|node| !named.contains(node));
                    partition
                        .nodes
                        .extend(named.into_iter().unique().filter(|_| key != "nodes-" && !item.starts_with('-')));
                }
            }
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
            "maxnodes" if is_unlimited => partition.max_nodes = None,
            "maxnodes" => partition.max_nodes = Some(number(text, 0..=u32::MAX)?),
            "defmempercpu" => partition.default_memory = default_memory(text, Memory::PerCpu)?,
            "defmempernode" => partition.default_memory = default_memory(text, Memory::PerNode)?,
            "maxmempercpu" => partition.max_memory = default_memory(text, Memory::PerCpu)?,
            "maxmempernode" => partition.max_memory = default_memory(text, Memory::PerNode)?,
            "defcpupergpu" => partition.per_gpu.cpus = number(text, 0..=limits::NODE_CPUS)?,
            "defmempergpu" => partition.per_gpu.memory_mb = crate::text::size::parse_megabytes(text)?,
            "maxcpuspernode" if is_unlimited => partition.max_cpus_per_node = None,
            "maxcpuspernode" => partition.max_cpus_per_node = Some(number(text, 1..=u32::MAX)?),
            "overtimelimit" if is("none") => partition.overtime = None,
            "overtimelimit" => partition.overtime = Some(overtime(text)?),
            "oversubscribe" | "shared" => partition.sharing = sharing(text)?,
            "exclusiveuser" => partition.owner_only = flag(text)?,
            "exclusive" if is("user") => partition.owner_only = true,
            "exclusive" if is("node") => partition.sharing = Sharing::Exclusive,
            "hidden" => partition.is_hidden = flag(text)?,
            "alternate" => partition.alternate = names(text).pop(),
            "allowgroups" => partition.access.groups = some(text),
            "allowaccounts" => partition.access.accounts = some(&text.to_lowercase()),
            "denyaccounts" => partition.access.denied_accounts = names(&text.to_lowercase()),
            "allowqos" => partition.access.qos = some(&text.to_lowercase()),
            "denyqos" => partition.access.denied_qos = names(&text.to_lowercase()),
            "allocnodes" => partition.access.hosts = hostlist::expand(if is("all") { "" } else { text })?,
            "rootonly" => partition.access.root_only = flag(text)?,
            "disablerootjobs" => partition.access.no_root_jobs = flag(text)?,
            "exclusive" => return Ok(is("no")),
            "lln" => partition.policy.least_loaded = flag(text)?,
            "reqresv" => partition.policy.needs_reservation = flag(text)?,
            "prioritytier" => partition.policy.tier = number(text, 0..=65_533)?,
            "priorityjobfactor" => partition.policy.job_factor = number(text, 0..=65_533)?,
            "priority" => [partition.policy.tier, partition.policy.job_factor] = [number(text, 0..=65_533)?; 2],
            "qos" => partition.policy.qos = names(&text.to_lowercase()).pop(),
            "tresbillingweights" => partition.policy.billing = parse_weights(text)?,
            "preemptmode" => partition.policy.preempt_mode = Some(PreemptMode::parse(text)?.0),
            "gracetime" => partition.policy.grace_seconds = number(text, 0..=u32::MAX)?,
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
