//! Whether a job is within the limits of its association and QOS.

use std::collections::{BTreeMap, HashMap};

use muster_schemas::{
    config::PartitionConfig,
    ids::{JobId, Name},
    job::{Job, JobSpec},
    quota::{BILLING, LICENSE, Limit, Measure, NODES, Scope},
    resources::Resources,
    time::{TimeLimit, YEAR_SECONDS},
};

use super::{View, placement::Claim};
use crate::state::{Holder, Payer, Rule, State, Tally, WALL, holders};

/// What a job would have.
pub struct Demand {
    /// But for its nodes.
    pub tracked: Resources,
    /// Empty until it has been placed.
    nodes: Vec<Name>,
    node_count: u64,
    /// The most on one node.
    densest: Resources,
    minutes: u64,
}

/// What a partition bills for these resources.
pub fn billing(state: &State, partition: &PartitionConfig, resources: &Resources, nodes: u64) -> u64 {
    let weights = &partition.policy.billing;
    if weights.is_empty() {
        return resources.cpus;
    }
    let charge =
        |(name, weight): (&Name, &f64)| weight * if &**name == NODES { nodes } else { resources.get(name) } as f64;
    let (of_cluster, of_nodes): (Vec<_>, Vec<_>) = weights.iter().partition(|(name, _)| name.starts_with(LICENSE));
    let combine = if state.config.settings.scheduling.has_flag("max_tres") { f64::max } else { |sum, more| sum + more };
    (of_nodes.into_iter().map(charge).fold(0.0, combine) + of_cluster.into_iter().map(charge).sum::<f64>()) as u64
}

impl Demand {
    /// The least, if there are no claims yet.
    pub fn new(state: &State, spec: &JobSpec, partition: &PartitionConfig, claims: &[Claim], limit: TimeLimit) -> Self {
        let on_nodes =
            || claims.iter().filter_map(|claim| Some((&state.config.nodes.get(claim.node)?.name, &claim.resources)));
        let nodes: Vec<Name> = on_nodes().map(|(name, _)| name.clone()).collect();
        let node_count = if nodes.is_empty() { spec.request.min_nodes().into() } else { nodes.len() as u64 };
        let mut tracked =
            if nodes.is_empty() { spec.request.minimum() } else { on_nodes().map(|(_, resources)| resources).sum() };
        tracked += &spec.request.licenses;
        tracked.named.insert(BILLING.into(), billing(state, partition, &tracked, node_count));
        let mut densest = Resources::default();
        on_nodes().for_each(|(_, resources)| densest.raise_to(resources));
        if nodes.is_empty() {
            spec.request.chunks.iter().for_each(|chunk| densest.raise_to(&chunk.least_on_a_node()));
        }
        densest.named.insert(BILLING.into(), billing(state, partition, &densest, 1));
        Self { tracked, nodes, node_count, densest, minutes: limit.seconds().unwrap_or(YEAR_SECONDS).div_ceil(60) }
    }

    pub fn amount(&self, name: &str) -> u64 {
        if name == NODES { self.node_count } else { self.tracked.get(name) }
    }
}

/// A limit that a job would pass.
#[derive(Clone, Debug)]
pub struct Breach {
    pub limit: Limit,
    pub holder: Holder,
    pub used: u64,
    pub wanted: u64,
}

/// What the holders have, as a plan takes shape.
#[derive(Clone)]
pub struct Ledger<'a> {
    view: View<'a>,
    /// With the minutes of the jobs that the plan starts.
    changed: BTreeMap<Holder, (Tally, HashMap<Name, u64>)>,
    /// Stand for the jobs that the plan starts, which may be tasks of one record.
    planned: u64,
    /// Pretend that no other job runs.
    is_alone: bool,
}

impl<'a> Ledger<'a> {
    pub fn new(view: View<'a>) -> Self {
        Self { view, changed: BTreeMap::new(), planned: 0, is_alone: false }
    }

    pub fn alone(view: View<'a>) -> Self {
        Self { is_alone: true, ..Self::new(view) }
    }

    pub fn tally(&self, holder: &Holder) -> Option<&Tally> {
        self.changed
            .get(holder)
            .map(|(tally, _)| tally)
            .or(self.view.state.index.tallies.get(holder))
            .filter(|_| !self.is_alone)
    }

    fn change(
        &mut self,
        spec: &JobSpec,
        partition: &PartitionConfig,
        change: impl Fn(&mut Tally, &mut HashMap<Name, u64>),
    ) {
        let state = self.view.state;
        for holder in holders(&state.accounts, &state.config, spec, [partition].into_iter()) {
            let present = state.index.tallies.get(&holder);
            let (tally, minutes) =
                self.changed.entry(holder).or_insert_with(|| (present.cloned().unwrap_or_default(), HashMap::new()));
            change(tally, minutes);
        }
    }

    pub fn add(&mut self, spec: &JobSpec, partition: &PartitionConfig, demand: &Demand) {
        self.planned += 1;
        let id = JobId(u64::MAX - self.planned);
        self.change(spec, partition, |tally, minutes| {
            tally.enter_running(id, &demand.tracked, demand.nodes.iter(), true);
            for (name, amount) in demand.tracked.by_name().chain([(NODES, demand.node_count), (WALL, 1)]) {
                *minutes.entry(name.into()).or_default() += amount.saturating_mul(demand.minutes);
            }
        });
    }

    pub fn set_present(&mut self, job: &Job, present: bool) {
        if let Some(partition) = self.view.state.config.partition_of(job) {
            let nodes = || job.shares.iter().map(|share| &share.node);
            self.change(&job.spec, partition, |tally, _| tally.enter_running(job.id, &job.tracked(), nodes(), present));
        }
    }

    /// What the limits of the holder's running jobs still allow.
    fn running_minutes(&self, holder: &Holder, name: &str) -> u64 {
        let running = self
            .tally(holder)
            .into_iter()
            .flat_map(|tally| &tally.running)
            .filter_map(|id| self.view.state.jobs.get(id));
        let planned = self.changed.get(holder).and_then(|(_, minutes)| minutes.get(name).copied());
        running.map(|job| minutes_left(self.view, job, name)).chain(planned).fold(0, u64::saturating_add)
    }

    /// The first of the limits that the job would pass. Those on submissions are not among them.
    pub fn breach(&self, rules: &[Rule], demand: &Demand) -> Option<Breach> {
        let is_safe = self.view.state.config.settings.scheduling.enforces("safe");
        rules.iter().find_map(|rule| {
            let (tally, name) = (self.tally(&rule.holder), rule.measure.tres().map_or(WALL, |name| name));
            let minutes = if name == WALL { 1 } else { demand.amount(name) }.saturating_mul(demand.minutes);
            let (used, wanted) = match (rule.scope, rule.measure) {
                (_, Measure::Submitted) => return None,
                (Scope::JobAtLeast, _) => {
                    return (demand.amount(name) < rule.amount).then(|| rule.breached(0, demand.amount(name)));
                }
                (Scope::Node, _) => (0, demand.densest.get(name)),
                (Scope::Job, Measure::Tres(_)) => (0, demand.amount(name)),
                (Scope::Job, _) => (0, minutes),
                (_, Measure::Running) => (tally.map_or(0, |tally| tally.running.len() as u64), 1),
                (_, Measure::Tres(_)) if name == NODES => {
                    let used = tally.map_or(0, |tally| tally.nodes.len() as u64);
                    let new = demand
                        .nodes
                        .iter()
                        .filter(|node| tally.is_none_or(|tally| !tally.nodes.contains_key(*node)))
                        .count();
                    (used, demand.node_count.saturating_sub(used).max(new as u64))
                }
                (_, Measure::Tres(_)) => (tally.map_or(0, |tally| tally.tracked.get(name)), demand.amount(name)),
                (_, Measure::TresRunMinutes(_)) => (self.running_minutes(&rule.holder, name), minutes),
                _ if is_safe => (
                    used_minutes(self.view, &rule.holder, name)
                        .saturating_add(self.running_minutes(&rule.holder, name)),
                    minutes,
                ),
                _ => (used_minutes(self.view, &rule.holder, name), minutes.min(1)),
            };
            (wanted > 0 && used.saturating_add(wanted) > rule.amount).then(|| rule.breached(used, wanted))
        })
    }

    /// The first limit on submissions that so many more jobs would pass.
    pub fn submission_breach(&self, rules: &[Rule], jobs: u64) -> Option<Breach> {
        rules.iter().filter(|rule| *rule.measure == Measure::Submitted).find_map(|rule| {
            let used = self.tally(&rule.holder).map_or(0, |tally| tally.submitted);
            (used + jobs > rule.amount).then(|| rule.breached(used, jobs))
        })
    }
}

impl Rule<'_> {
    fn breached(&self, used: u64, wanted: u64) -> Breach {
        let (is_of_qos, source) = match &self.source {
            Holder::Association(key) => (false, key.to_string()),
            Holder::Quota(place, whom, name) => {
                let place = place.as_ref().map_or("on the server".into(), |queue| format!("in queue {queue}"));
                (false, format!("{} {place}", format!("{} {name}", format!("{whom:?}").to_lowercase()).trim_end()))
            }
            Holder::Qos(name) | Holder::QosUser(name, _) | Holder::QosAccount(name, _) => (true, format!("QOS {name}")),
        };
        let limit = Limit { scope: self.scope, measure: self.measure.clone(), amount: self.amount, is_of_qos, source };
        Breach { limit, holder: self.holder.clone(), used, wanted }
    }
}

/// The first limit that the components of a heterogeneous job pass together.
pub fn joint_breach(view: View, job: &Job) -> Option<Breach> {
    let mut ledger = Ledger::new(view);
    view.state.components(job).find_map(|Job { spec, .. }| {
        let partition = super::partitions(view.state, spec).next()?;
        let demand = Demand::new(view.state, spec, partition, &[], partition.time_limit(spec.time_limit));
        let breach = ledger.breach(&view.state.rules(spec, partition), &demand);
        ledger.add(spec, partition, &demand);
        breach
    })
}

pub fn minutes_left(view: View, job: &Job, name: &str) -> u64 {
    let left = job.time_limit.seconds().unwrap_or(YEAR_SECONDS).saturating_sub(job.run_seconds(view.now));
    let amount = match name {
        WALL => 1,
        NODES => job.shares.len() as u64,
        _ => job.tracked().get(name),
    };
    amount.saturating_mul(left) / 60
}

/// What the holder's jobs have used so far, with decay.
pub fn used_minutes(View { state, now, .. }: View, holder: &Holder, name: &str) -> u64 {
    let books = state.usage.books.iter().filter(|(payer, _)| match (holder, payer) {
        (Holder::Association(association), Payer::User(key)) => state.pays_into(key, association),
        (Holder::Qos(ours), Payer::Qos(theirs)) => ours == theirs,
        _ => false,
    });
    (books.map(|(_, book)| book.used(name, now)).sum::<f64>() / 60.0) as u64
}

/// The running jobs whose group has used up its minutes, unless `safe` has made sure that they may finish.
pub fn overdrawn(view: View) -> Vec<JobId> {
    let (state, scheduling) = (view.state, &view.state.config.settings.scheduling);
    let is_spent = |holder: &Holder| {
        let limits = match holder {
            Holder::Association(key) => state.accounts.associations.get(key).map(|association| &association.limits),
            Holder::Qos(name) => state.accounts.qos.get(name).map(|qos| &qos.limits),
            _ => None,
        };
        limits.into_iter().flatten().any(|((scope, measure), amount)| {
            let is_of_past =
                *scope == Scope::Group && matches!(measure, Measure::TresMinutes(_) | Measure::WallMinutes);
            is_of_past && used_minutes(view, holder, measure.tres().map_or(WALL, |name| name)) >= *amount
        })
    };
    let spent = state
        .index
        .tallies
        .iter()
        .filter(|(holder, tally)| !scheduling.enforces("safe") && !tally.running.is_empty() && is_spent(holder));
    let is_bound = |id: &JobId, holder: &Holder| {
        let job = &state.jobs[id];
        let partition = state.config.partition_of(job);
        let rules = partition.map(|partition| state.rules(&job.spec, partition)).unwrap_or_default();
        rules.iter().any(|rule| {
            rule.holder == *holder
                && matches!(rule.measure, Measure::TresMinutes(_) | Measure::WallMinutes)
                && rule.scope == Scope::Group
        })
    };
    spent.flat_map(|(holder, tally)| tally.running.iter().filter(move |id| is_bound(id, holder)).copied()).collect()
}
