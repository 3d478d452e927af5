//! A waiting job's priority, and the order in which a pass takes the queue.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, btree_set},
    sync::Arc,
};

use muster_schemas::{
    accounts::Key,
    api::policy::Factors,
    config::{PartitionConfig, PreemptBy, PriorityKind},
    ids::Name,
    job::{Job, JobSpec},
    quota::NODES,
    time::Time,
};

use super::{View, fair_tree, levels, partitions};
use crate::state::{Holder, Rank, Tally};

const BASIC_TOP: f64 = 0xffff_0000u32 as f64;
/// Under `priority/muster`, a job has these points less so many for each doubling of its cost.
const URGENCY_TOP: f64 = 100_000.0;
const URGENCY_PER_DOUBLING: f64 = 1000.0;
/// A job whose patience has run out has these, and one more for each second since.
const OVERDUE: f64 = 1e9;
/// A user whose flood of jobs has lately taken the cluster for this many seconds is half as urgent.
const BUSTLE: f64 = 60.0;

/// What takes a look at every association, and so is worked out only now and then.
#[derive(Default)]
pub struct Standing {
    as_of: Option<(Time, u64)>,
    fair_shares: BTreeMap<Key, f64>,
    top_association: u32,
    top_qos: u32,
    qos_levels: BTreeMap<Name, u32>,
    lowest_level: u32,
    /// What each host last said that it really has free.
    pub free_memory_mb: std::collections::HashMap<Name, u64>,
}

impl Standing {
    pub fn forget(&mut self) {
        self.as_of = None;
    }

    pub fn refresh(&mut self, view: View) {
        let (accounts, scheduling) = (&view.state.accounts, &view.state.config.settings.scheduling);
        let is_current = |(time, version): (Time, u64)| {
            version == accounts.version && view.now < time.plus_seconds(scheduling.calculation_seconds.max(1))
        };
        if !self.as_of.is_some_and(is_current) {
            *self = Self {
                as_of: Some((view.now, accounts.version)),
                fair_shares: if scheduling.weights[2] > 0 { fair_tree::factors(view) } else { BTreeMap::new() },
                top_association: accounts
                    .associations
                    .values()
                    .filter_map(|association| association.priority)
                    .max()
                    .unwrap_or(0),
                top_qos: accounts.qos.values().map(|qos| qos.priority).max().unwrap_or(0),
                qos_levels: accounts.preemption_levels().unwrap_or_default(),
                lowest_level: levels::floor(&view.state.config),
                free_memory_mb: std::mem::take(&mut self.free_memory_mb),
            };
        }
    }
}

#[derive(Clone, Copy)]
pub struct Ranking<'a> {
    pub view: View<'a>,
    pub standing: &'a Standing,
}

impl Ranking<'_> {
    /// Those that have no weight are left at zero.
    pub fn factors(&self, spec: &JobSpec, partition: &PartitionConfig, rank: &Rank) -> Factors {
        let (View { state, now, .. }, mut factors) = (self.view, Factors::default());
        let (scheduling, accounts, least) =
            (&state.config.settings.scheduling, &state.accounts, spec.request.minimum());
        let normal = |flag, part: f64, whole: f64| match whole {
            _ if scheduling.has_flag(flag) || scheduling.has_flag("no_normal_all") => part,
            0.0 => 0.0,
            _ => part / whole,
        };
        let association = || accounts.find(&spec.account, &spec.owner.user, &partition.name);
        let since = if scheduling.has_flag("accrue_always") { rank.submitted } else { rank.eligible };
        let factor = |place| match place {
            0 => (now.seconds_since(since) as f64 / scheduling.max_age_seconds.max(1) as f64).min(1.0),
            1 => {
                let own =
                    association().and_then(|key| accounts.chain(key).find_map(|(_, association)| association.priority));
                normal("no_normal_assoc", own.unwrap_or(0).into(), self.standing.top_association.into())
            }
            2 => association().and_then(|key| self.standing.fair_shares.get(key).copied()).unwrap_or(0.0),
            3 => {
                let cpus = least.cpus as f64 / state.index.cpus.max(1) as f64;
                let minutes = partition
                    .time_limit(spec.time_limit)
                    .seconds()
                    .map_or(f64::MAX, |seconds| seconds.div_ceil(60).max(1) as f64);
                let size = match scheduling.has_flag("small_relative_to_time") {
                    true => cpus / minutes,
                    false => (cpus + f64::from(spec.request.min_nodes()) / state.config.nodes.len() as f64) / 2.0,
                };
                if scheduling.favors_small { 1.0 - size } else { size }.clamp(0.0, 1.0)
            }
            4 => {
                let top = state.config.partitions.iter().map(|other| other.policy.job_factor).max().unwrap_or(0);
                normal("no_normal_part", partition.policy.job_factor.into(), top.into())
            }
            _ => normal(
                "no_normal_qos",
                accounts.qos.get(&*spec.qos).map_or(0, |qos| qos.priority).into(),
                self.standing.top_qos.into(),
            ),
        };
        factors.plain = std::array::from_fn(|place| if scheduling.weights[place] > 0 { factor(place) } else { 0.0 });
        for name in scheduling.tres_weights.keys() {
            let members = &state.index.partitions[&partition.name];
            let (own, all) = match &**name {
                NODES => (spec.request.min_nodes().into(), members.nodes.len() as u64),
                _ => (
                    least.get(name) + spec.request.licenses.get(name),
                    members.capacity.get(name) + state.config.licenses().get(name),
                ),
            };
            factors.tres.insert(name.clone(), normal("no_normal_tres", own as f64, all as f64));
        }
        factors.urgency = rank
            .due
            .filter(|_| scheduling.priority == PriorityKind::Muster)
            .map_or(0.0, |due| self.urgency(spec, least.cpus, rank.eligible, due));
        factors
    }

    /// Waiting costs a job in inverse proportion to its run time, and running it costs others its size times its run
    /// time. The job that saves the most for the least goes first.
    fn urgency(&self, spec: &JobSpec, cpus: u64, eligible: Time, due: Time) -> f64 {
        let View { state, now, .. } = self.view;
        if now >= due {
            return OVERDUE + now.since(due).as_secs_f64();
        }
        let (expected, patience_left) =
            (state.expectation(spec, cpus), due.since(now).as_secs_f64() / due.since(eligible).as_secs_f64());
        let bustle = state.habits.get(&spec.owner.uid).map_or(0.0, |habit| habit.bustle(now)) / BUSTLE;
        let cost =
            cpus as f64 * expected.mean_seconds * expected.brief_seconds * patience_left * (1.0 + bustle.powi(8));
        (URGENCY_TOP - URGENCY_PER_DOUBLING * cost.max(1.0).log2()).max(0.0)
    }

    /// Before it is rounded and bounded.
    pub fn score(&self, spec: &JobSpec, partition: &PartitionConfig, rank: &Rank) -> f64 {
        let scheduling = &self.view.state.config.settings.scheduling;
        let own = || match scheduling.priority {
            PriorityKind::Basic => BASIC_TOP - rank.family.count() as f64,
            _ => {
                let Factors { plain, tres, urgency } = self.factors(spec, partition, rank);
                let weighted = plain.iter().zip(scheduling.weights).map(|(factor, weight)| factor * f64::from(weight));
                weighted.chain(tres.iter().map(|(name, factor)| factor * scheduling.tres_weights[name])).sum::<f64>()
                    + urgency
            }
        };
        spec.priority.map_or_else(|| own() - f64::from(spec.nice), f64::from)
    }

    /// In the best of its partitions.
    pub fn best_score(&self, job: &Job) -> f64 {
        let scores = partitions(self.view.state, &job.spec)
            .filter(|partition| job.partition.as_ref().is_none_or(|name| *name == partition.name));
        scores.map(|partition| self.score(&job.spec, partition, &Rank::of(job, self.view.now))).fold(f64::MIN, f64::max)
    }

    /// As users see it: zero while it is held, and fixed once it has started.
    pub fn priority(&self, job: &Job) -> u32 {
        match job.hold {
            _ if job.started.is_some() => job.priority,
            Some(_) => 0,
            None => (self.best_score(job) as u32).max(1),
        }
    }

    /// A job may displace only those of a lower one.
    pub fn level(&self, spec: &JobSpec, partition: &PartitionConfig) -> u32 {
        self.level_by(spec, partition, |holder| self.view.state.index.tallies.get(holder), |_| 0)
    }

    /// The same, with other use than that at present.
    pub fn level_by<'t>(
        &self,
        spec: &JobSpec,
        partition: &PartitionConfig,
        tally: impl Fn(&Holder) -> Option<&'t Tally>,
        relief: impl Fn(&muster_schemas::quota::Measure) -> u64,
    ) -> u32 {
        match self.view.state.index.preempt_by {
            Some(PreemptBy::Level) => levels::level(&self.view.state.config, spec, partition, tally, relief)
                .saturating_sub(self.standing.lowest_level),
            Some(PreemptBy::Tier) => partition.policy.tier.into(),
            Some(PreemptBy::Qos) => self.standing.qos_levels.get(&*spec.qos).copied().unwrap_or(0),
            None => 0,
        }
    }

    pub fn place(&self, spec: &JobSpec, rank: Rank) -> Option<Place> {
        let place = |partition: &PartitionConfig| Place {
            level: self.level(spec, partition),
            has_evicted: !rank.is_ordinary,
            has_reservation: spec.reservation.is_some(),
            tier: partition.policy.tier,
            score: (self.score(spec, partition, &rank) * 1024.0) as i64,
            rank: Reverse(rank),
        };
        partitions(self.view.state, spec).map(place).max()
    }
}

/// The greatest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The room that its victims leave is its own, or a victim with a higher level elsewhere would take it back for ever.
    has_evicted: bool,
    pub level: u32,
    has_reservation: bool,
    tier: u16,
    score: i64,
    pub rank: Reverse<Rank>,
}

/// The ready jobs in order. Only the first of each class is there, until [`Self::advance`] brings the next.
pub struct Queue<'a> {
    ranking: Ranking<'a>,
    classes: Vec<(&'a Arc<JobSpec>, btree_set::Iter<'a, Rank>)>,
    heads: BinaryHeap<(Place, usize)>,
}

impl<'a> Queue<'a> {
    pub fn new(ranking: Ranking<'a>) -> Self {
        let mut classes: Vec<_> =
            ranking.view.state.index.ready.iter().map(|(class, ranks)| (&class.0, ranks.iter())).collect();
        let heads = classes
            .iter_mut()
            .enumerate()
            .filter_map(|(class, (spec, ranks))| Some((ranking.place(spec, *ranks.next()?)?, class)));
        Self { ranking, heads: heads.collect(), classes }
    }

    /// With its class, and a spec that stands for the class.
    pub fn pop(&mut self) -> Option<(Place, usize, &'a Arc<JobSpec>)> {
        self.heads.pop().map(|(place, class)| (place, class, self.classes[class].0))
    }

    pub fn advance(&mut self, class: usize) {
        let (spec, ranks) = &mut self.classes[class];
        self.heads.extend(ranks.next().and_then(|rank| self.ranking.place(spec, *rank)).map(|place| (place, class)));
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }
}
