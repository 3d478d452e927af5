//! How long each user's jobs tend to run, and from that how long a job may be passed by shorter ones.

use std::collections::VecDeque;

use muster_schemas::{
    config::PriorityKind,
    job::{Job, JobSpec},
    time::{Time, TimeLimit},
};
use serde::{Deserialize, Serialize};

use super::State;

const REMEMBERED: usize = 16;
/// A run counts this much less for each that came after it, and this much if its size or limit is another.
const RECENCY: f64 = 0.8;
const OTHER_SIZE: f64 = 0.25;
const OTHER_LIMIT: f64 = 0.2;
/// Half the limit counts as this much of a run, and so decides for a new user.
const PRIOR: f64 = 0.3;
const PRIOR_WITHOUT_LIMIT: f64 = 3600.0;
/// Nobody minds a wait for a shorter run more than for one of this length.
const SHORTEST: f64 = 10.0;
const BUSTLE_HALF_LIFE: f64 = 600.0;
/// So that it takes many jobs to make a flood, and not one large one.
const MOST_BUSTLE_OF_A_JOB: f64 = 2.0;

/// A job may be passed for this long, and for so many times as long as the work before it will take.
const PATIENCE_SECONDS: f64 = 6.0 * 3600.0;
const PATIENCE_PER_BACKLOG: f64 = 1.5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Habit {
    /// The CPUs, limit and seconds of the latest runs, newest first.
    runs: VecDeque<(u64, Option<TimeLimit>, u32)>,
    /// The seconds of the whole cluster that a flood of jobs has taken lately, as of then.
    bustle: (f64, Time),
}

pub struct Expectation {
    pub mean_seconds: f64,
    /// The harmonic mean, which is small if the job may well end at once.
    pub brief_seconds: f64,
}

impl Habit {
    pub fn bustle(&self, now: Time) -> f64 {
        self.bustle.0 * (-now.since(self.bustle.1).as_secs_f64() / BUSTLE_HALF_LIFE).exp2()
    }
}

impl State {
    fn predicts(&self) -> bool {
        self.config.settings.scheduling.priority == PriorityKind::Muster
    }

    pub fn expectation(&self, spec: &JobSpec, cpus: u64) -> Expectation {
        let limit = spec.time_limit.and_then(TimeLimit::seconds).map(|seconds| SHORTEST.max(seconds as f64));
        let prior = limit.map_or(PRIOR_WITHOUT_LIMIT, |limit| limit / 2.0);
        let (mut total, mut sum, mut inverse_sum, mut recency) = (PRIOR, PRIOR * prior, PRIOR / prior, 1.0);
        for (its_cpus, its_limit, seconds) in self.habits.get(&spec.owner.uid).into_iter().flat_map(|habit| &habit.runs)
        {
            let likeness = if *its_cpus == cpus { 1.0 } else { OTHER_SIZE }
                * if *its_limit == spec.time_limit { 1.0 } else { OTHER_LIMIT };
            let (weight, seconds) =
                (recency * likeness, SHORTEST.max((*seconds).into()).min(limit.unwrap_or(f64::MAX)));
            (total, sum, inverse_sum, recency) =
                (total + weight, sum + weight * seconds, inverse_sum + weight / seconds, recency * RECENCY);
        }
        Expectation { mean_seconds: SHORTEST.max(sum / total), brief_seconds: SHORTEST.max(total / inverse_sum) }
    }

    pub(super) fn learn(&mut self, spec: &JobSpec, seconds: u64, at: Time) {
        if self.predicts() {
            let habit = self.habits.entry(spec.owner.uid).or_default();
            habit.runs.truncate(REMEMBERED - 1);
            habit.runs.push_front((spec.request.minimum().cpus, spec.time_limit, seconds as u32));
            let taken =
                spec.request.minimum().cpus as f64 * SHORTEST.max(seconds as f64) / self.index.cpus.max(1) as f64;
            habit.bustle = (habit.bustle(at) + taken.min(MOST_BUSTLE_OF_A_JOB), at);
        }
    }

    /// For a job that has just become eligible.
    pub(super) fn outlook(&self, spec: &JobSpec, at: Time) -> Option<(u32, Time)> {
        self.predicts().then(|| {
            let backlog = &self.index.backlog;
            let running = (backlog.running_until - backlog.running_cpus * i128::from(at.seconds())).max(0);
            let backlog_seconds = (backlog.queued + running) as f64 / self.index.cpus.max(1) as f64;
            let most = self.config.settings.scheduling.max_age_seconds;
            let patience = ((PATIENCE_SECONDS + PATIENCE_PER_BACKLOG * backlog_seconds) as u64).min(most).max(1);
            (self.expectation(spec, spec.request.minimum().cpus).mean_seconds as u32, at.plus_seconds(patience))
        })
    }
}

/// The work that the cluster has before it, in seconds of a CPU.
#[derive(Debug, Default, PartialEq)]
pub struct Backlog {
    queued: i128,
    running_cpus: i128,
    /// The sum over those CPUs of the second at which each will be free.
    running_until: i128,
}

impl Backlog {
    pub(super) fn enter(&mut self, job: &Job, present: bool) {
        let Some((expected, _)) = job.outlook.filter(|_| !job.state.is_final()) else { return };
        let cpus = i128::from(job.resources().cpus) * if present { 1 } else { -1 };
        match job.started {
            Some(started) => {
                self.running_cpus += cpus;
                self.running_until +=
                    cpus * i128::from(job.deadline().unwrap_or(started.plus_seconds(expected.into())).seconds());
            }
            None => self.queued += cpus * i128::from(expected) * i128::from(job.multiplicity()),
        }
    }
}
