//! What the jobs under each limit have at present.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use muster_schemas::{
    accounts::{Accounts, Key, Qos, QosFlag},
    config::{Config, PartitionConfig, Quota, Whom},
    ids::{JobId, Name, Uid},
    job::{Job, JobSpec},
    quota::{Measure, Scope},
    resources::Resources,
};

/// Whose jobs are counted together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Association(Key),
    Qos(Name),
    QosUser(Name, Uid),
    QosAccount(Name, String),
    /// In one partition, or in all.
    Quota(Option<Name>, Whom, Name),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    /// Each task of an array counts, pending or running.
    pub submitted: u64,
    pub running: BTreeSet<JobId>,
    pub tracked: Resources,
    /// How many of the jobs are on each.
    pub nodes: BTreeMap<Name, u32>,
}

impl Tally {
    pub fn enter_running<'a>(
        &mut self,
        id: JobId,
        tracked: &Resources,
        nodes: impl Iterator<Item = &'a Name>,
        present: bool,
    ) {
        if present {
            self.running.insert(id);
            self.tracked += tracked;
        } else {
            self.running.remove(&id);
            self.tracked -= tracked;
        }
        for node in nodes {
            match self.nodes.entry(node.clone()).or_default() {
                count if present => *count += 1,
                0 | 1 => _ = self.nodes.remove(node),
                count => *count -= 1,
            }
        }
    }
}

/// A limit that applies to a job.
#[derive(Clone, Debug)]
pub struct Rule<'a> {
    pub scope: Scope,
    pub measure: &'a Measure,
    pub amount: u64,
    /// Where it is set, and whose jobs it counts.
    pub source: Holder,
    pub holder: Holder,
}

/// The job's QOS and its partition's, the one that prevails first.
pub fn qos_of<'a>(
    accounts: &'a Accounts,
    spec: &JobSpec,
    partition: &PartitionConfig,
) -> impl Iterator<Item = (&'a Name, &'a Qos)> + use<'a> {
    let own = accounts.qos.get_key_value(&*spec.qos);
    let other = partition
        .policy
        .qos
        .as_ref()
        .filter(|name| ***name != *spec.qos)
        .and_then(|name| accounts.qos.get_key_value(name));
    let prevails = own.is_some_and(|(_, qos)| qos.flags.contains(&QosFlag::OverPartQOS));
    if prevails { [own, other] } else { [other, own] }.into_iter().flatten()
}

/// Every limit that is set for the job, in Slurm's order of precedence.
fn every_rule<'a>(accounts: &'a Accounts, spec: &JobSpec, partition: &PartitionConfig) -> Vec<Rule<'a>> {
    let mut rules = Vec::new();
    for (name, qos) in qos_of(accounts, spec, partition) {
        rules.extend(qos.limits.iter().map(|((scope, measure), amount)| {
            let holder = match scope {
                Scope::User => Holder::QosUser(name.clone(), spec.owner.uid),
                Scope::Account => Holder::QosAccount(name.clone(), spec.account.clone()),
                _ => Holder::Qos(name.clone()),
            };
            Rule { scope: *scope, measure, amount: *amount, source: Holder::Qos(name.clone()), holder }
        }));
    }
    let Some(own) = accounts.find(&spec.account, &spec.owner.user, &partition.name) else { return rules };
    for (key, association) in accounts.chain(own) {
        rules.extend(association.limits.iter().map(|((scope, measure), amount)| {
            let holder = Holder::Association(if *scope == Scope::Group { key } else { own }.clone());
            Rule { scope: *scope, measure, amount: *amount, source: Holder::Association(key.clone()), holder }
        }));
    }
    rules
}

pub fn quotas<'a>(
    config: &'a Config,
    spec: &JobSpec,
    partition: &'a PartitionConfig,
) -> impl Iterator<Item = (&'a Quota, Holder)> {
    [(Some(&partition.name), &partition.policy.rules), (None, &config.site.rules)].into_iter().flat_map(
        move |(place, rules)| {
            rules
                .quotas_for(spec)
                .map(move |quota| (quota, Holder::Quota(place.cloned(), quota.whom, quota.whom.of(spec).into())))
        },
    )
}

/// The first of each kind is in force; but unless a QOS has one, so is every limit on a group of associations.
pub fn rules<'a>(
    accounts: &'a Accounts,
    config: &'a Config,
    spec: &JobSpec,
    partition: &'a PartitionConfig,
) -> Vec<Rule<'a>> {
    let mut kept: Vec<Rule> = Vec::new();
    let is_enforced = config.settings.scheduling.enforces("limits");
    for rule in is_enforced.then(|| every_rule(accounts, spec, partition)).into_iter().flatten() {
        let overrides = |earlier: &Rule| {
            (earlier.scope, earlier.measure) == (rule.scope, rule.measure)
                && (rule.scope != Scope::Group || matches!(earlier.source, Holder::Qos(_)))
        };
        if !kept.iter().any(overrides) {
            kept.push(rule);
        }
    }
    kept.extend(quotas(config, spec, partition).filter(|(quota, _)| !quota.is_soft).map(|(quota, holder)| Rule {
        scope: Scope::Group,
        measure: &quota.measure,
        amount: quota.amount,
        source: holder.clone(),
        holder,
    }));
    kept
}

/// Those that a job counts for. It counts for a limit that another overrides, too.
pub fn holders<'a>(
    accounts: &Accounts,
    config: &'a Config,
    spec: &JobSpec,
    partitions: impl Iterator<Item = &'a PartitionConfig>,
) -> Vec<Holder> {
    let (mut holders, is_enforced) = (Vec::new(), config.settings.scheduling.enforces("limits"));
    for partition in partitions {
        let rules = is_enforced.then(|| every_rule(accounts, spec, partition)).into_iter().flatten();
        holders.extend(rules.filter(|rule| rule.scope < Scope::Job).map(|rule| rule.holder));
        holders.extend(quotas(config, spec, partition).map(|(_, holder)| holder));
    }
    holders.into_iter().sorted().dedup().collect()
}

pub(super) fn enter(
    tallies: &mut BTreeMap<Holder, Tally>,
    accounts: &Accounts,
    config: &Config,
    job: &Job,
    present: bool,
) {
    let names = job.partition.as_ref().map_or(&job.spec.partitions[..], std::slice::from_ref);
    let tasks = u64::from(job.multiplicity());
    for holder in holders(accounts, config, &job.spec, names.iter().filter_map(|name| config.partition(name))) {
        let tally = tallies.entry(holder.clone()).or_default();
        tally.submitted = if present { tally.submitted + tasks } else { tally.submitted - tasks };
        if job.state.holds_resources() && !job.has_yielded() {
            tally.enter_running(job.id, &job.tracked(), job.shares.iter().map(|share| &share.node), present);
        }
        if tally.submitted == 0 {
            tallies.remove(&holder);
        }
    }
}
