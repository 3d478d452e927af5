//! The columns of a group of nodes in a partition.

use std::collections::HashSet;

use itertools::Itertools;
pub use muster_schemas::node::Condition;
use muster_schemas::{
    SLURM_VERSION,
    config::{PartitionConfig, PartitionState, Sharing},
    ids::Name,
    node::{NodeView, Outage},
    resources::Resources,
    text::{duration, hostlist},
    time::TimeLimit,
};

use super::{
    Field,
    Kind::{Amount, Summary},
    Style, field, gres, or_null,
};

pub struct Group {
    pub partition: std::rc::Rc<PartitionConfig>,
    pub nodes: Vec<NodeView>,
}

/// `IDLE+DRAIN`
pub fn complete_state(node: &NodeView) -> String {
    let flags = [
        (node.is_completing, "COMPLETING"),
        (node.outage() == Some(Outage::Drain), "DRAIN"),
        (node.outage() == Some(Outage::Fail), "FAIL"),
        (matches!(node.reservation, Some((_, true))), "MAINTENANCE"),
        (node.reservation.is_some(), "RESERVED"),
        (!node.status.responding, "NOT_RESPONDING"),
    ];
    [Condition::of_load(node).name()]
        .into_iter()
        .chain(flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1))
        .join("+")
        .to_uppercase()
}

pub fn partition_tres(total: &Resources, nodes: usize, style: &Style) -> String {
    format!("{},billing={}{}", style.tres(total, nodes as u32), total.cpus, gres::appended(total))
}

pub fn configured_tres(size: &Resources, style: &Style) -> String {
    format!("cpu={0},mem={1},billing={0}{2}", size.cpus, style.megabytes(size.memory_mb), gres::appended(size))
}

pub fn allocated_tres(used: &Resources, style: &Style) -> String {
    let all = || format!("cpu={},mem={}{}", used.cpus, style.megabytes(used.memory_mb), gres::appended(used));
    (used.cpus > 0).then(all).unwrap_or_default()
}

pub fn reason(node: &NodeView) -> Option<&str> {
    node.status.drain.as_ref().map(|drain| &*drain.reason).or((!node.status.responding).then_some("Not responding"))
}

impl Group {
    fn first(&self, get: impl Fn(&NodeView) -> String) -> String {
        self.nodes.first().map_or("n/a".into(), get)
    }

    fn state(&self, is_long: bool) -> String {
        self.first(|node| {
            let (long, short) = Condition::NAMES[Condition::of(node) as usize];
            format!("{}{}", if is_long { long } else { short }, if node.status.responding { "" } else { "*" })
        })
    }

    /// The least, with a `+` if some have more.
    fn least(&self, get: impl Fn(&NodeView) -> u64) -> String {
        let (least, most) = self.nodes.iter().map(get).minmax().into_option().unwrap_or_default();
        format!("{least}{}", if most > least { "+" } else { "" })
    }

    fn span(&self, get: impl Fn(&NodeView) -> Option<f64>, decimals: usize) -> String {
        match self.nodes.iter().filter_map(get).minmax().into_option() {
            None => "N/A".into(),
            Some((least, most)) if least == most => format!("{least:.decimals$}"),
            Some((least, most)) => format!("{least:.decimals$}-{most:.decimals$}"),
        }
    }

    /// Allocated, idle, other and total, where `count` gives a node's busy part and its whole.
    pub fn tally(&self, count: fn(&NodeView) -> (u64, u64)) -> [u64; 4] {
        self.nodes.iter().fold([0; 4], |[allocated, idle, other, total], node| {
            let (busy, all) = count(node);
            let free = all.saturating_sub(busy);
            let is_usable = node.status.responding && node.status.drain.is_none();
            if is_usable {
                [allocated + busy, idle + free, other, total + all]
            } else {
                [allocated + busy, idle, other + free, total + all]
            }
        })
    }

    pub fn node_tally(&self) -> [u64; 4] {
        self.tally(|node| (node.allocated.cpus.min(1), 1))
    }

    fn size(&self) -> String {
        format!(
            "{}-{}",
            self.partition.min_nodes.max(1),
            self.partition.max_nodes.map_or("infinite".into(), |most| most.to_string())
        )
    }

    fn features(&self) -> String {
        self.first(|node| or_null(&node.config.labels.join(",")))
    }

    fn drained_by(&self) -> String {
        self.first(|node| node.status.drain.as_ref().map_or("Unknown".into(), |drain| drain.user.to_string()))
    }

    fn host(&self) -> String {
        self.first(|node| node.status.inventory.as_ref().map_or("localhost".into(), |inventory| inventory.host.clone()))
    }
}

pub fn listed(names: &[Name], if_none: &str) -> String {
    if names.is_empty() { if_none.into() } else { names.join(",") }
}

pub fn total(partition: &PartitionConfig, nodes: &[NodeView]) -> Resources {
    let members: HashSet<_> = partition.nodes.iter().collect();
    nodes.iter().filter(|node| members.contains(&node.config.name)).map(|node| &node.config.resources).sum()
}

pub fn exclusiveness(partition: &PartitionConfig) -> &'static str {
    match partition.sharing {
        Sharing::Exclusive => "NODE",
        _ if partition.owner_only => "USER",
        _ => "NO",
    }
}

fn limit(limit: TimeLimit) -> String {
    limit.seconds().map_or("infinite".into(), duration::short)
}

fn availability(group: &Group, _: &Style) -> String {
    if group.partition.state == PartitionState::Inactive {
        "inact".into()
    } else {
        group.partition.state.name().to_lowercase()
    }
}

/// The columns by which a node's partitions differ.
pub const OF_PARTITION: &str = "aghlprsBILMPRS";

#[rustfmt::skip]
pub static FIELDS: &[Field<Group>] = &[
    field("Available", 'a', "AVAIL", availability),
    field("features_act", 'b', "ACTIVE_FEATURES", |g, _| g.features()),
    field("CPUs", 'c', "CPUS", |g: &Group, _| g.least(|n| n.config.resources.cpus)).kind(Amount),
    field("Disk", 'd', "TMP_DISK", |g: &Group, _| g.least(|n| n.config.tmp_mb)).kind(Amount),
    field("FreeMem", 'e', "FREE_MEM", |g: &Group, _| g.span(|n| Some(n.load?.free_memory_mb as f64), 0)).kind(Amount),
    field("Features", 'f', "AVAIL_FEATURES", |g, _| g.features()),
    field("Groups", 'g', "GROUPS", |g, _| listed(&g.partition.access.groups, "all")),
    field("OverSubscribe", 'h', "OVERSUBSCRIBE", |g, _| g.partition.sharing.to_string()),
    field("Reservation", 'i', "RESERVATION", |g, _| g.nodes.first().and_then(|n| n.reservation.as_ref()).map(|(name, _)| name.to_string()).unwrap_or_default()),
    field("Time", 'l', "TIMELIMIT", |g, _| limit(g.partition.max_time)),
    field("Memory", 'm', "MEMORY", |g: &Group, _| g.least(|n| n.config.resources.memory_mb)).kind(Amount),
    field("NodeHost", 'n', "HOSTNAMES", |g, _| g.first(|n| n.config.name.to_string())),
    field("NodeAddr", 'o', "NODE_ADDR", |g, _| g.host()),
    field("PriorityTier", 'p', "PRIO_TIER", |g, _| g.partition.policy.tier.to_string()),
    field("Root", 'r', "ROOT", |g, _| if g.partition.access.root_only { "yes" } else { "no" }.into()),
    field("Size", 's', "JOB_SIZE", |g, _| g.size()),
    field("StateCompact", 't', "STATE", |g: &Group, _| g.state(false)).ranked(|g, _| -g.nodes.first().map_or(0, |n| Condition::of(n) as i64)),
    field("User", 'u', "USER", |g, _| g.drained_by()),
    field("Version", 'v', "VERSION", |_, _| SLURM_VERSION.into()),
    field("Weight", 'w', "WEIGHT", |g: &Group, _| g.least(|n| n.config.weight.into())).kind(Amount),
    field("SocketCoreThread", 'z', "S:C:T", |g: &Group, _| [g.least(|n| n.config.sockets.into()), g.least(|n| n.config.cores_per_socket.into()), g.least(|n| n.config.threads_per_core.into())].join(":")).kind(Amount),
    field("NodeAI", 'A', "NODES(A/I)", |g: &Group, _| g.node_tally()[..2].iter().join("/")).kind(Summary),
    field("MaxCPUsPerNode", 'B', "MAX_CPUS_PER_NODE", |g, _| g.partition.max_cpus_per_node.map_or("UNLIMITED".into(), |most| most.to_string())),
    field("CPUsState", 'C', "CPUS(A/I/O/T)", |g: &Group, _| g.tally(|n| (n.allocated.cpus, n.config.resources.cpus)).iter().join("/")).kind(Summary),
    field("Nodes", 'D', "NODES", |g: &Group, _| g.nodes.len().to_string()).kind(Summary),
    field("Reason", 'E', "REASON", |g, _| g.first(|n| reason(n).unwrap_or("none").into())),
    field("NodeAIOT", 'F', "NODES(A/I/O/T)", |g: &Group, _| g.node_tally().iter().join("/")).kind(Summary),
    field("Gres", 'G', "GRES", |g, _| g.first(|node| or_null(&gres::configured(&node.config)))),
    field("TimeStamp", 'H', "TIMESTAMP", |g, s| g.first(|n| s.time_or(n.status.drain.as_ref().map(|drain| drain.since), "Unknown"))),
    field("PriorityJobFactor", 'I', "PRIO_JOB_FACTOR", |g, _| g.partition.policy.job_factor.to_string()),
    field("DefaultTime", 'L', "DEFAULTTIME", |g, _| g.partition.default_time.map_or("n/a".into(), limit)),
    field("PreemptMode", 'M', "PREEMPT_MODE", |g, _| g.partition.policy.shown_mode.clone()),
    field("NodeList", 'N', "NODELIST", |g: &Group, _| hostlist::sorted(g.nodes.iter().map(|n| &n.config.name))).kind(Summary),
    field("CPUsLoad", 'O', "CPU_LOAD", |g: &Group, _| g.span(|n| Some(n.load?.cpus.into()), 2)).kind(Amount),
    field("Partition", 'P', "PARTITION", |g, _| format!("{}{}", g.partition.name, if g.partition.is_default { "*" } else { "" })),
    field("PartitionName", 'R', "PARTITION", |g, _| g.partition.name.to_string()),
    field("AllocNodes", 'S', "ALLOCNODES", |g, _| listed(&g.partition.access.hosts, "all")),
    field("StateLong", 'T', "STATE", |g, _| g.state(true)),
    field("UserLong", 'U', "USER", |g, _| g.drained_by()),
    field("Sockets", 'X', "SOCKETS", |g: &Group, _| g.least(|n| n.config.sockets.into())).kind(Amount),
    field("Cores", 'Y', "CORES", |g: &Group, _| g.least(|n| n.config.cores_per_socket.into())).kind(Amount),
    field("Threads", 'Z', "THREADS", |g: &Group, _| g.least(|n| n.config.threads_per_core.into())).kind(Amount),
    field("AllocMem", ' ', "ALLOCMEM", |g, _| g.first(|n| n.allocated.memory_mb.to_string())),
    field("Cluster", 'V', "CLUSTER", |_, s| s.cluster.clone()),
    field("Comment", ' ', "COMMENT", |g, _| g.first(|n| or_null(&n.config.comment))),
    field("Extra", ' ', "EXTRA", |g, _| g.first(|n| or_null(&n.config.extra))),
    field("GresUsed", ' ', "GRES_USED", |g, _| g.first(|node| or_null(&gres::used(node)))),
    field("StateComplete", ' ', "STATE", |g, _| g.first(|n| complete_state(n).to_lowercase())),
];
