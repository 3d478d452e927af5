//! The configuration as PBS's objects and their attributes.

use itertools::Itertools;
use muster_schemas::{
    config::{Config, NodeConfig, PartitionConfig, PartitionState, PreemptMode, Quota, Rules, Trait, ValueKind, Whom},
    pbs,
    quota::Measure,
    time::TimeLimit,
};

use super::Kind;
use crate::pbs::attributes::{Object, boolean, kilobytes};

pub const READ_ONLY: [&str; 6] = [
    "server_state",
    "pbs_version",
    "ntype",
    "resources_available.arch",
    "resources_available.host",
    "resources_available.vnode",
];
pub const VALUE_KINDS: [(ValueKind, &str); 5] = [
    (ValueKind::Long, "long"),
    (ValueKind::Size, "size"),
    (ValueKind::Boolean, "boolean"),
    (ValueKind::Text, "string"),
    (ValueKind::Texts, "string_array"),
];
pub const TRAITS: [(Trait, &str); 3] = [
    (Trait::Express, "express_queue"),
    (Trait::OverPartitionQuota, "queue_softlimits"),
    (Trait::OverClusterQuota, "server_softlimits"),
];
pub const METHODS: [(PreemptMode, char); 3] =
    [(PreemptMode::Suspend, 'S'), (PreemptMode::Requeue, 'R'), (PreemptMode::Cancel, 'D')];
pub const WHOM: [(Whom, &str); 4] =
    [(Whom::User, "u"), (Whom::Group, "g"), (Whom::Project, "p"), (Whom::Everybody, "o")];

fn quota_attribute(quota: &Quota) -> String {
    let soft = if quota.is_soft { "_soft" } else { "" };
    match &quota.measure {
        Measure::Submitted => "max_queued".into(),
        Measure::Tres(name) => format!("max_run_res{soft}.{}", pbs::resource_name(name)),
        _ => format!("max_run{soft}"),
    }
}

fn put_rules(object: &mut Object, rules: &Rules, config: &Config) {
    let entry = |quota: &Quota| {
        let name =
            quota.name.as_deref().unwrap_or(if quota.whom == Whom::Everybody { "PBS_ALL" } else { "PBS_GENERIC" });
        let amount = pbs::format_amount(
            &config.site,
            quota.measure.tres().map_or("ncpus", |name| pbs::resource_name(name)),
            quota.amount,
        );
        format!("[{}:{name}={amount}]", WHOM[quota.whom as usize].1)
    };
    for (name, quotas) in rules
        .quotas
        .iter()
        .into_group_map_by(|quota| quota_attribute(quota))
        .into_iter()
        .sorted_by(|left, right| left.0.cmp(&right.0))
    {
        object.put(name, quotas.into_iter().map(entry).join(","));
    }
    for (list, values) in
        [("resources_max", &rules.maximums), ("resources_min", &rules.minimums), ("resources_default", &rules.defaults)]
    {
        values.iter().for_each(|(name, value)| object.put(format!("{list}.{name}"), value));
    }
    object.put("comment", &rules.comment);
}

fn server(config: &Config) -> Object {
    let (site, mut all) = (&config.site, Object::new(&config.settings.cluster_name));
    all.put("server_state", if site.schedules { "Active" } else { "Idle" });
    all.put("scheduling", boolean(site.schedules));
    all.put("default_queue", config.default_partition().map_or("", |queue| &queue.name));
    put_rules(&mut all, &site.rules, config);
    all.put_amounts("resources_available", &site.counted, config);
    all.put("job_history_enable", boolean(site.shows_history));
    all.put("restrict_res_to_release_on_suspend", if site.suspension_frees_only_cpus { "ncpus" } else { "" });
    site.inert.iter().for_each(|(name, value)| all.put(name, value));
    all.put("pbs_version", pbs::VERSION);
    all
}

fn scheduler(config: &Config) -> Object {
    let (site, mut all) = (&config.site, Object::new("default"));
    let level = |traits: &std::collections::BTreeSet<Trait>| {
        traits.iter().map(|own| TRAITS[*own as usize].1).pad_using(1, |_| "normal_jobs").join("+")
    };
    all.put("scheduling", boolean(site.schedules));
    all.put("preemptive_sched", boolean(site.preempts));
    all.put("preempt_queue_prio", site.express_from);
    all.put("preempt_prio", site.levels.iter().map(level).join(", "));
    all.put(
        "preempt_order",
        site.methods
            .iter()
            .filter_map(|mode| METHODS.iter().find(|(known, _)| known == mode))
            .map(|(_, letter)| letter)
            .join(""),
    );
    all.put("preempt_sort", "min_time_since_start");
    all
}

fn queue(queue: &PartitionConfig, config: &Config) -> Object {
    let (mut all, time) = (Object::new(&queue.name), |limit: Option<TimeLimit>| {
        limit.and_then(TimeLimit::seconds).map(pbs::format_duration).unwrap_or_default()
    });
    all.put("queue_type", "Execution");
    all.put("Priority", queue.policy.express_priority.iter().join(""));
    put_rules(&mut all, &queue.policy.rules, config);
    all.put("resources_max.walltime", time(Some(queue.max_time)));
    all.put("resources_default.walltime", time(queue.default_time));
    all.put("enabled", boolean(matches!(queue.state, PartitionState::Up | PartitionState::Down)));
    all.put("started", boolean(matches!(queue.state, PartitionState::Up | PartitionState::Drain)));
    all
}

fn node(node: &NodeConfig, config: &Config) -> Object {
    let mut all = Object::new(&node.name);
    all.put("Mom", node.host());
    all.put("ntype", "PBS");
    all.put("resources_available.arch", "linux");
    all.put("resources_available.host", node.host());
    all.put("resources_available.mem", kilobytes(0));
    all.put("resources_available.ncpus", 0);
    all.put_amounts("resources_available", &node.resources, config);
    let labels = node.labels.iter().filter_map(|label| label.split_once('=')).into_group_map();
    labels
        .into_iter()
        .sorted()
        .for_each(|(name, values)| all.put(format!("resources_available.{name}"), values.join(",")));
    all.put("resources_available.vnode", &node.name);
    all.put("comment", &node.comment);
    all
}

pub fn objects(config: &Config, kind: Kind) -> Vec<Object> {
    match kind {
        Kind::Server => vec![server(config)],
        Kind::Sched => vec![scheduler(config)],
        Kind::Queue => config.partitions.iter().map(|own| queue(own, config)).collect(),
        Kind::Node => config.nodes.iter().map(|own| node(own, config)).collect(),
        Kind::Resource => (config.site.resources.iter())
            .map(|(name, own)| {
                let mut all = Object::new(name);
                all.put("type", VALUE_KINDS[own.kind as usize].1);
                all.put("flag", &own.flags);
                all
            })
            .collect(),
    }
}
