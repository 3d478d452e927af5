//! What each directive does to the configuration. A setting without a value unsets.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use muster_schemas::{
    config::{
        Config, CustomResource, NodeConfig, PartitionConfig, PartitionState, Quota, Rules, Site, ValueKind, Whom,
    },
    gres::Item,
    ids::Name,
    pbs::{self, Usage},
    quota::{GPU, Measure},
    time::TimeLimit,
};

use super::{
    describe::{METHODS, TRAITS, VALUE_KINDS, WHOM, objects},
    directive::{Directive, Kind, Setting, Verb},
};

/// These tune a part of PBS that Muster does not have. They are shown back.
const HINTS: &str = "log_events mail_from mailer scheduler_iteration job_history_duration max_concurrent_provision pbs_license_min \
    pbs_license_max pbs_license_linger_time node_fail_requeue resv_enable eligible_time_enable flatuid power_provisioning sched_cycle_length";

fn unsupported(name: &str) -> anyhow::Error {
    anyhow!("the attribute {name} is unknown, read-only, or not supported by Muster")
}

impl Setting {
    fn read<T>(&self, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        self.value
            .as_deref()
            .map(|text| {
                parse(text).with_context(|| format!("Illegal attribute or resource value: {}={text}", self.name))
            })
            .transpose()
    }

    fn switch(&self, default: bool) -> Result<bool> {
        Ok(self.read(pbs::parse_boolean)?.unwrap_or(default))
    }

    /// For what Muster always does.
    fn only(&self, word: &str) -> Result<()> {
        let is_so = self
            .value
            .as_ref()
            .is_none_or(|text| !text.is_empty() && word.to_lowercase().starts_with(&text.to_lowercase()));
        is_so.then_some(()).with_context(|| format!("{} can only be {word} in Muster", self.name))
    }

    fn amount(&self, site: &Site, resource: &str, present: u64) -> Result<u64> {
        let amount = self.value.as_ref().map_or(Ok(0), |text| pbs::amount(site, resource, text))?;
        Ok(self.adds.map_or(amount, |adds| if adds { present + amount } else { present.saturating_sub(amount) }))
    }

    /// In lower case, and the resource after its dot.
    fn parts(&self) -> (String, &str) {
        let (attribute, resource) = self.name.split_once('.').unwrap_or((&self.name, ""));
        (attribute.to_lowercase(), resource)
    }
}

/// `[u:alice=3],[g:PBS_GENERIC=8]`
fn set_quotas(rules: &mut Rules, site: &Site, setting: &Setting, measure: Measure, is_soft: bool) -> Result<()> {
    let resource = Some(setting.parts().1).filter(|name| !name.is_empty()).unwrap_or("ncpus");
    let quota = |entry: &str| {
        let (letter, rest) = entry.trim().strip_prefix('[')?.strip_suffix(']')?.split_once(':')?;
        let (whom, (name, amount)) =
            (WHOM.iter().find(|(_, known)| *known == letter.trim())?.0, rest.split_once('=').unwrap_or((rest, "")));
        let name = name.trim().trim_matches(['"', '\'']);
        ((whom == Whom::Everybody) == (name == "PBS_ALL")).then_some(())?;
        let amount = if setting.adds == Some(false) { 0 } else { pbs::amount(site, resource, amount.trim()).ok()? };
        let name = Some(if name == "_pbs_project_default" { "" } else { name })
            .filter(|name| !name.starts_with("PBS_"))
            .map(Name::from);
        Some(Quota { whom, name, measure: measure.clone(), amount, is_soft })
    };
    let given: Vec<Quota> = setting.read(|list| list.split(',').map(quota).collect())?.unwrap_or_default();
    let is_replaced =
        |old: &Quota| setting.adds.is_none() || given.iter().any(|new| (new.whom, &new.name) == (old.whom, &old.name));
    rules.quotas.retain(|old| (&old.measure, old.is_soft) != (&measure, is_soft) || !is_replaced(old));
    rules.quotas.extend(given.into_iter().filter(|_| setting.adds != Some(false)));
    Ok(())
}

fn set_rule(rules: &mut Rules, site: &Site, setting: &Setting) -> Result<()> {
    let (attribute, resource) = setting.parts();
    let is_soft = attribute.ends_with("_soft");
    match (attribute.trim_end_matches("_soft"), resource) {
        ("max_run", "") => set_quotas(rules, site, setting, Measure::Running, is_soft)?,
        ("max_run_res", _) => {
            set_quotas(rules, site, setting, Measure::Tres(pbs::tracked_name(site, resource)?), is_soft)?
        }
        _ if is_soft => return Err(unsupported(&setting.name)),
        ("max_queued", "") => set_quotas(rules, site, setting, Measure::Submitted, false)?,
        ("comment", "") => rules.comment = setting.value.clone().unwrap_or_default(),
        (list @ ("resources_default" | "resources_max" | "resources_min"), _) => {
            let values = match list {
                "resources_max" => &mut rules.maximums,
                "resources_min" => &mut rules.minimums,
                _ => &mut rules.defaults,
            };
            if resource.is_empty() && setting.value.is_none() {
                values.clear();
                return Ok(());
            }
            pbs::resource(site, resource)?;
            values.remove(resource);
            values.extend(setting.value.clone().map(|value| (resource.into(), value)));
            // A default or bound that no job could be checked by is refused now.
            let (none, mut any) = (Rules::default(), Default::default());
            pbs::resolve(&mut any, site, [&Rules { defaults: rules.defaults.clone(), ..Rules::default() }, &none])?;
            for (name, most) in rules.maximums.iter().chain(&rules.minimums) {
                pbs::amount(site, name, most)
                    .and_then(|_| if name == "walltime" { Ok(()) } else { pbs::tracked_name(site, name).map(drop) })?;
            }
        }
        _ => return Err(unsupported(&setting.name)),
    }
    Ok(())
}

fn set_server(config: &mut Config, setting: &Setting) -> Result<()> {
    let (site, (attribute, resource)) = (&mut config.site, setting.parts());
    match &*attribute {
        "scheduling" => site.schedules = setting.switch(true)?,
        "job_history_enable" => site.shows_history = setting.switch(true)?,
        "default_queue" => {
            config
                .partitions
                .iter_mut()
                .for_each(|queue| queue.is_default = setting.value.as_deref() == Some(&queue.name));
            ensure!(setting.value.is_none() || config.default_partition().is_some(), Kind::Queue.unknown());
        }
        "resources_available" => {
            ensure!(
                pbs::resource(site, resource)?.1 == Usage::CountedInCluster,
                "the server has only resources with flag=q, and {resource} is none"
            );
            let name = pbs::tracked_name(site, resource)?;
            let amount = setting.amount(site, resource, site.counted.get(&name))?;
            site.counted.set(&name, amount);
        }
        "restrict_res_to_release_on_suspend" => {
            site.suspension_frees_only_cpus = setting.only("ncpus").map(|()| setting.value.is_some())?
        }
        "query_other_jobs" => setting.only("True")?,
        "default_chunk" if resource == "ncpus" => setting.only("1")?,
        "preemptive_sched" => site.preempts = setting.switch(true)?,
        "preempt_queue_prio" => {
            site.express_from = setting.read(|text| text.parse().ok())?.unwrap_or(Site::default().express_from)
        }
        "preempt_sort" => setting.only("min_time_since_start")?,
        "preempt_prio" => {
            let one = |word: &str| TRAITS.iter().find(|(_, known)| *known == word.trim()).map(|(own, _)| *own);
            let level = |words: &str| {
                if words.trim() == "normal_jobs" { Some(BTreeSet::new()) } else { words.split('+').map(one).collect() }
            };
            site.levels = setting.read(|list| list.split(',').map(level).collect())?.unwrap_or(Site::default().levels);
        }
        "preempt_order" => {
            // No job here can be checkpointed, so that way never works.
            let method = |letter: char| METHODS.iter().find(|(_, known)| *known == letter).map(|(mode, _)| *mode);
            site.methods = setting
                .read(|letters| letters.chars().filter(|letter| *letter != 'C').map(method).collect())?
                .unwrap_or(Site::default().methods);
        }
        _ if HINTS.split_whitespace().contains(&&*attribute) => {
            site.inert.remove(&attribute);
            site.inert.extend(setting.value.clone().map(|value| (attribute, value)));
        }
        _ => {
            let mut rules = site.rules.clone();
            set_rule(&mut rules, site, setting)?;
            site.rules = rules;
        }
    }
    Ok(())
}

fn set_queue(queue: &mut PartitionConfig, site: &Site, setting: &Setting) -> Result<()> {
    use PartitionState::*;
    let time = || setting.read(|text| pbs::parse_duration(text).map(TimeLimit::Seconds));
    let (mut is_enabled, mut is_started) = (matches!(queue.state, Up | Down), matches!(queue.state, Up | Drain));
    match &*setting.name.to_lowercase() {
        "queue_type" => setting.only("Execution")?,
        "enabled" => is_enabled = setting.switch(false)?,
        "started" => is_started = setting.switch(false)?,
        "priority" => {
            queue.policy.express_priority =
                setting.read(|text| text.parse().ok().filter(|own| (0..=1023).contains(own)))?;
            queue.policy.tier = 1 + queue.policy.express_priority.unwrap_or(0) as u16;
        }
        "resources_max.walltime" => queue.max_time = time()?.unwrap_or(TimeLimit::Unlimited),
        "resources_default.walltime" => queue.default_time = time()?,
        name => {
            set_rule(&mut queue.policy.rules, site, setting)?;
            queue.max_time = if name == "resources_max" { TimeLimit::Unlimited } else { queue.max_time };
            queue.default_time.take_if(|_| name == "resources_default");
        }
    }
    queue.state = [[Inactive, Drain], [Down, Up]][usize::from(is_enabled)][usize::from(is_started)];
    Ok(())
}

fn set_node(node: &mut NodeConfig, site: &Site, setting: &Setting) -> Result<()> {
    let (attribute, resource) = setting.parts();
    match &*attribute {
        "mom" => ensure!(setting.value.as_deref() == Some(node.host()), "a node's Mom cannot change"),
        "comment" => node.comment = setting.value.clone().unwrap_or_default(),
        "sharing" => setting.only("default_shared")?,
        "state" => {}
        "resources_available" if ["arch", "host", "vnode"].contains(&resource) => {
            return Err(unsupported(&setting.name));
        }
        "resources_available" if resource == pbs::GPUS => {
            let (present, mut declared) = (node.resources.get(GPU), node.equipment.declared.clone());
            let count = setting.amount(site, resource, present)?;
            ensure!(count <= muster_schemas::limits::NODE_DEVICES as u64, "that is too many GPUs");
            if count != present {
                declared.retain(|item| &*item.name != "gpu");
                node.declare([Item::new("gpu", "", count)].into_iter().chain(declared).collect());
            }
        }
        "resources_available" if pbs::resource(site, resource)?.1 == Usage::CountedOnNode => {
            let name = pbs::tracked_name(site, resource)?;
            node.resources.set(&name, setting.amount(site, resource, node.resources.get(&name))?);
            if resource == "ncpus" {
                (node.sockets, node.cores_per_socket, node.threads_per_core) =
                    (1, node.resources.cpus.clamp(1, u32::MAX.into()) as u32, 1);
            }
        }
        "resources_available" => {
            ensure!(
                pbs::resource(site, resource)?.1 == Usage::MatchedOnNode,
                "a node has only resources with flag=h, and {resource} is none"
            );
            let given =
                setting.value.as_ref().map(|value| pbs::labels(site, resource, value)).transpose()?.unwrap_or_default();
            node.labels.retain(|label| {
                !given.contains(label)
                    && (setting.adds.is_some() || label.split_once('=').is_none_or(|(name, _)| name != resource))
            });
            node.labels
                .extend(given.into_iter().filter(|label| setting.adds != Some(false) && !label.starts_with('!')));
        }
        _ => return Err(unsupported(&setting.name)),
    }
    Ok(())
}

fn set_resource(resource: &mut CustomResource, setting: &Setting) -> Result<()> {
    match &*setting.name {
        "type" => {
            resource.kind = setting
                .read(|word| VALUE_KINDS.iter().find(|(_, known)| *known == word))?
                .map_or(ValueKind::Text, |(kind, _)| *kind)
        }
        "flag" => {
            resource.flags = setting
                .read(|flags| flags.chars().all(|flag| "hnq".contains(flag)).then(|| flags.into()))?
                .unwrap_or_default()
        }
        _ => return Err(unsupported(&setting.name)),
    }
    Ok(())
}

fn create(config: &mut Config, Directive { kind, settings, .. }: &Directive, name: Name) -> Result<()> {
    let all_nodes = config.nodes.iter().map(|node| node.name.clone()).collect_vec();
    match kind {
        Kind::Queue => config.partitions.push(PartitionConfig {
            name,
            nodes: all_nodes,
            state: PartitionState::Inactive,
            ..PartitionConfig::default()
        }),
        Kind::Node => {
            let host =
                settings.iter().find(|setting| setting.parts().0 == "mom").and_then(|setting| setting.value.as_deref());
            let host =
                host.and_then(|host| config.nodes.iter().find(|node| node.host.is_none() && *node.name == *host));
            let host = Some(host.context("give Mom=HOST, where HOST is a node of slurm.conf")?.name.clone());
            config
                .partitions
                .iter_mut()
                .filter(|queue| queue.nodes.len() == all_nodes.len())
                .for_each(|queue| queue.nodes.push(name.clone()));
            config.nodes.push(NodeConfig {
                name,
                host,
                sockets: 1,
                cores_per_socket: 1,
                threads_per_core: 1,
                weight: 1,
                ..NodeConfig::default()
            });
        }
        Kind::Resource => {
            let is_plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
            ensure!(
                is_plain
                    && (*name == *pbs::GPUS || pbs::resource(&config.site, &name).is_err())
                    && !["gpu", "shard"].contains(&&*name),
                "the name is built in, or has other characters than letters, digits, '_' and '-'"
            );
            config.site.resources.insert(name, CustomResource { kind: ValueKind::Text, flags: String::new() });
        }
        Kind::Server | Kind::Sched => bail!("there is one, and no other can be made"),
    }
    Ok(())
}

fn check_unused(config: &Config, resource: &str) -> Result<()> {
    let mut users = [Kind::Server, Kind::Queue, Kind::Node].into_iter().flat_map(|kind| objects(config, kind));
    let user = users.find(|object| {
        object.attributes.iter().any(|(attribute, _)| attribute.split_once('.').is_some_and(|(_, own)| own == resource))
    });
    user.map_or(Ok(()), |user| Err(anyhow!("Resource busy on {}", user.name)))
}

fn delete(config: &mut Config, kind: Kind, name: &str) -> Result<()> {
    match kind {
        Kind::Queue => config.partitions.retain(|queue| *queue.name != *name),
        Kind::Node => {
            config.nodes.retain(|node| *node.name != *name);
            config.partitions.iter_mut().for_each(|queue| queue.nodes.retain(|node| **node != *name));
        }
        _ => {
            check_unused(config, name)?;
            config.site.resources.remove(name);
        }
    }
    Ok(())
}

/// Returns the nodes that are to go offline, or to come back.
pub fn apply(
    config: &mut Config,
    directive @ Directive { verb, kind, names, settings }: &Directive,
) -> Result<Option<(Vec<Name>, bool)>> {
    if !kind.has_names() {
        ensure!(matches!(verb, Verb::Set | Verb::Unset), "the server and the scheduler cannot be created or deleted");
        return settings.iter().try_for_each(|setting| set_server(config, setting)).map(|()| None);
    }
    let known: Vec<Name> = match kind {
        Kind::Queue => config.partitions.iter().map(|queue| queue.name.clone()).collect(),
        Kind::Node => config.nodes.iter().map(|node| node.name.clone()).collect(),
        _ => config.site.resources.keys().cloned().collect(),
    };
    let names: Vec<Name> =
        if names.is_empty() { known.clone() } else { names.iter().map(|name| name.as_str().into()).collect() };
    for name in &names {
        // To create what is there already only sets it, so that what `print` wrote loads into any cluster.
        match (verb, known.contains(name)) {
            (Verb::Create, false) => create(config, directive, name.clone())?,
            (_, false) => return Err(kind.unknown()),
            (Verb::Delete, true) => delete(config, *kind, name)?,
            _ => {}
        }
        let before = config.site.resources.get(name).filter(|_| *kind == Kind::Resource).cloned();
        let unused = before.as_ref().map_or(Ok(()), |_| check_unused(config, name));
        let Config { nodes, partitions, site, .. } = config;
        for setting in settings {
            match kind {
                Kind::Queue => partitions
                    .iter_mut()
                    .filter(|queue| queue.name == *name)
                    .try_for_each(|queue| set_queue(queue, site, setting))?,
                Kind::Node => nodes
                    .iter_mut()
                    .filter(|node| node.name == *name)
                    .try_for_each(|node| set_node(node, site, setting))?,
                _ => {
                    site.resources.get_mut(name).into_iter().try_for_each(|resource| set_resource(resource, setting))?
                }
            }
        }
        if site.resources.get(name) != before.as_ref() {
            unused?;
        }
    }
    let is_countless =
        |own: &CustomResource| own.flags.contains(['n', 'q']) && !matches!(own.kind, ValueKind::Long | ValueKind::Size);
    ensure!(!config.site.resources.values().any(is_countless), "only a long or a size can be used up");
    let state = settings.iter().rfind(|setting| *kind == Kind::Node && setting.parts().0 == "state");
    let is_offline = state.map(|state| {
        state
            .read(|word| ["free", "offline"].iter().position(|known| *known == word))
            .map(|place| place == Some(1) && state.adds != Some(false))
    });
    Ok(is_offline.transpose()?.map(|is_offline| (names, is_offline)))
}
