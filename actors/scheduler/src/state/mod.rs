//! The cluster's state. [`State::apply`] is the only thing that changes it, live and in replay.

mod apply;
mod dependencies;
mod equipment;
mod failures;
mod federation;
mod feed;
mod habits;
mod holdings;
mod index;
mod queue;
mod room;
mod steps;
mod table;
mod tallies;
mod usage;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use bytes::Bytes;
pub use federation::names;
pub use index::{Index, Tenant, hopelessness, is_ready};
use muster_schemas::{
    accounts::Accounts,
    config::{Config, PartitionConfig},
    ids::{Digest, JobId, Name, StepKey, Token, Uid},
    job::{Component, Exit, Job, JobSpec, JobState, Outcome},
    node::NodeStatus,
    reservation::Reservation,
    step::Step,
    time::Time,
    trigger::Trigger,
};
pub use queue::{Class, Rank};
pub use room::Room;
use serde::{Deserialize, Serialize};
pub use tallies::{Holder, Rule, Tally, holders, qos_of, quotas};
pub use usage::{Payer, WALL};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub epoch: u64,
    pub paused: bool,
    pub last_job: JobId,
    pub config: Arc<Config>,
    /// What `slurm.conf` said when it was last loaded.
    pub file_config: Arc<Config>,
    pub node_status: BTreeMap<Name, NodeStatus>,
    pub hosts: muster_schemas::hosts::Hosts,
    pub federation: federation::Federation,
    pub jobs: table::JobTable,
    /// Ended steps stay as long as their job, so that a repeated request finds the step it made.
    pub steps: BTreeMap<StepKey, Step>,
    pub blobs: BTreeMap<Digest, Bytes>,
    /// Recent submissions, oldest first. They outlast short-lived jobs, for the same reason, and last as
    /// long as an allocation, whose client may yet abandon it by its token.
    receipts: VecDeque<Receipt>,
    pub triggers: BTreeMap<u32, Trigger>,
    pub last_trigger: u32,
    pub accounts: Arc<Accounts>,
    pub usage: usage::Usage,
    pub habits: BTreeMap<Uid, habits::Habit>,
    pub reservations: BTreeMap<Name, Reservation>,
    /// How many have been made, and the name of the last that was set.
    pub last_reservation: (u32, Name),
    /// Of the last change to accounts or reservations, whose request may come again.
    pub last_change: Option<Token>,
    pub crontabs: BTreeMap<Uid, String>,
    pub feed: feed::Feed,
    failures: failures::Failures,
    /// For arrays still in memory, the worst end among the tasks that are not.
    worst_forgotten: BTreeMap<JobId, (JobState, Exit)>,
    #[serde(skip)]
    pub index: Index,
    #[serde(skip)]
    pub touched: Touched,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Receipt {
    at: Time,
    uid: Uid,
    token: Token,
    job: JobId,
}

/// What has changed since this was last taken.
#[derive(Debug, Default)]
pub struct Touched {
    pub jobs: BTreeSet<JobId>,
    pub steps: BTreeSet<StepKey>,
    /// Attempts that ended in a requeue or went to another site, which the jobs no longer show.
    pub requeued: Vec<Job>,
    pub facts: Vec<(Time, muster_schemas::facts::Fact)>,
    /// The nodes on which jobs have stopped since the last plan.
    pub freed: BTreeSet<usize>,
    /// What the core must act on at once. Replay drops it: the events that followed are in the journal too.
    pub consequences: VecDeque<Consequence>,
}

#[derive(Debug)]
pub enum Consequence {
    StepBegan(StepKey),
    /// The outcome of a component of a heterogeneous job is that of the others too.
    ComponentSettled(Component, Outcome, Exit),
    AwaitsController(JobId),
    /// An attempt has ended, and a crontab has more to do about it.
    AttemptEnded(Box<Job>),
}

impl State {
    pub fn suspension_frees_all(&self) -> bool {
        self.index.preempt_by == Some(muster_schemas::config::PreemptBy::Level)
            && !self.config.site.suspension_frees_only_cpus
    }

    pub fn next_job(&self) -> JobId {
        let least = JobId((self.last_job.0 + 1).max(self.config.settings.first_job_id));
        self.federation.own().map_or(least, |own| least.or_next_of(own.number))
    }

    /// The limits that are in force for a job in this partition.
    pub fn rules<'a>(&'a self, spec: &JobSpec, partition: &'a PartitionConfig) -> Vec<Rule<'a>> {
        tallies::rules(&self.accounts, &self.config, spec, partition)
    }

    /// By this site.
    pub fn was_issued(&self, job: JobId) -> bool {
        job <= self.last_job && self.federation.is_own(job)
    }

    /// The records in memory that go by this id: a job, or all of an array.
    pub fn family(&self, id: JobId) -> impl Iterator<Item = &Job> {
        let members = self.index.arrays.get(&id).map(|array| &array.members);
        let alone = members.is_none().then_some(id);
        members.into_iter().flatten().copied().chain(alone).filter_map(|id| self.jobs.get(&id))
    }

    /// All those of a heterogeneous job; of any other, none.
    pub fn components(&self, job: &Job) -> impl Iterator<Item = &Job> + use<'_> {
        job.spec.component.into_iter().flat_map(Component::ids).filter_map(|id| self.jobs.get(&id))
    }

    /// With the site's prolog and epilog.
    pub fn running_work(&self, job: JobId) -> impl Iterator<Item = &Step> {
        self.index.running_steps.range(StepKey::all_of(job)).map(|key| &self.steps[key])
    }

    pub fn running_steps(&self, job: JobId) -> impl Iterator<Item = &Step> {
        self.running_work(job).filter(|step| !step.key.step.is_sites())
    }

    pub fn worst_forgotten(&self, array: JobId) -> Option<(JobState, Exit)> {
        self.worst_forgotten.get(&array).copied()
    }

    pub fn newest_receipt(&self) -> Option<Time> {
        self.receipts.back().map(|receipt| receipt.at)
    }

    pub fn oldest_receipt(&self) -> Option<Time> {
        self.receipts.front().map(|receipt| receipt.at)
    }
}
