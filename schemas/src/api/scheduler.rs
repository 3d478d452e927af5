//! Requests to the scheduler. No reply is sent before what it tells of is on disk.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Refusal, calls};
use crate::{
    config::{Alteration, ClientDefaults, Config, Memory, PartitionConfig},
    constraint::Constraint,
    dependency::Dependency,
    ids::{JobId, Name, Selector, StepKey, Token, Uid},
    job::{Exit, Hold, JobSpec, JobState, Jobs, Mail, WholeJob},
    node::NodeView,
    node::Outage,
    request::{NodeRange, Shape, Share},
    step::{Step, StepSpec},
    subjects::Service,
    time::{Time, TimeLimit},
    trigger::Trigger,
};

calls! {
    Ping: "ping" -> Pong;
    Submit: "submit" -> Submitted;
    AwaitJob: "await-job" -> Awaited;
    Release: "release" -> ();
    Abandon: "abandon" -> ();
    StartStep: "start-step" -> Started;
    AwaitStep: "await-step" -> Step;
    Control: "control" -> Vec<(Selector, Refusal)>;
    ListJobs: "jobs" -> Listing;
    GetScript: "script" -> Bytes;
    ListNodes: "nodes" -> Nodes;
    DrainNodes: "drain" -> ();
    Alter: "alter" -> ();
    GetConfig: "config" -> Arc<Config>;
    Reconfigure: "reconfigure" -> ();
    Pause: "pause" -> ();
    Top: "top" -> ();
    Triggers: "triggers" -> Vec<Trigger>;
    Crontab: "crontab" -> String;
    Diagnose: "diagnose" -> Diagnosis;
    Retell: "retell" -> ();
    |_call| Service::Scheduler
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Ping {}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pong {
    pub cluster: String,
    pub host: String,
    /// Who runs the cluster, and so administers it.
    pub administrator: Uid,
    pub next_job: JobId,
    /// The controllers that could not take over, or whose copy of the journal is not kept up.
    #[serde(default)]
    pub absent: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Submit {
    pub token: Token,
    pub spec: JobSpec,
    /// This and `context`, an encoded [`crate::step::Context`], belong to a batch job.
    pub script: Bytes,
    pub context: Bytes,
    pub hold: bool,
    pub begin: Option<Time>,
    pub dependency: Dependency,
    /// Check it and say when it could start, but make no job.
    pub test_only: bool,
    /// The further components of a heterogeneous job.
    pub components: Vec<JobSpec>,
    /// An administrator submits it for this user.
    pub for_user: Option<Uid>,
    /// The sites at which it may run. With none, this one.
    pub clusters: Vec<String>,
    /// The `--cluster-constraint` by which they were chosen, to be shown.
    pub cluster_features: String,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Submitted {
    pub job: JobId,
    pub cluster: String,
    /// Why it can never start as the cluster stands, or why its mail will not be sent.
    pub warnings: Vec<String>,
    /// The answer to a test.
    pub estimate: Option<Estimate>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub start: Time,
    pub partition: Name,
    pub shares: Vec<Share>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Until {
    Now,
    /// It is no longer pending, and its prologs have run.
    Started,
    /// Its outcome is settled.
    Ending,
    /// It has ended; for the id of an array, every task has.
    Ended,
}

/// Answered when the job gets there, however long that takes.
#[derive(Debug, Serialize, Deserialize)]
pub struct AwaitJob {
    pub job: JobId,
    pub until: Until,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Awaited {
    pub cluster: String,
    /// For an ended array, the task that fared worst.
    pub job: WholeJob,
    /// All those of a heterogeneous job.
    pub components: Jobs,
}

/// A client gives back its allocation. Answered once the job has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct Release {
    pub job: JobId,
    pub exit: Exit,
}

/// Ends whatever was made with this token, because its client is gone.
#[derive(Debug, Serialize, Deserialize)]
pub struct Abandon {
    pub token: Token,
}

/// Answered when the step starts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StartStep {
    pub job: JobId,
    pub token: Token,
    /// A step for each component of the job that takes part, after the component's offset. They start together.
    pub specs: Vec<(u32, StepSpec)>,
    /// An encoded [`crate::step::Context`] for each. The last serves any that have none.
    pub contexts: Vec<Bytes>,
    /// Refuse as busy instead of waiting for other steps to end.
    pub immediate: bool,
    pub is_helper: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Started {
    pub steps: Vec<Step>,
    pub defaults: ClientDefaults,
}

/// Answered when the step has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct AwaitStep {
    pub key: StepKey,
}

/// A job matches if it meets every list that is not empty.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub jobs: Vec<Selector>,
    pub users: Vec<Uid>,
    pub names: Vec<String>,
    pub states: Vec<JobState>,
    pub partitions: Vec<String>,
    pub accounts: Vec<String>,
    pub wckeys: Vec<String>,
    pub qos: Vec<String>,
    pub reservations: Vec<String>,
    pub nodes: Vec<Name>,
    /// The jobs' origin has had its turn, so the caller is not sent there.
    pub is_referred: bool,
}

/// Acts on the caller's jobs that match. The reply lists the named jobs that it failed for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Control {
    pub filter: Filter,
    pub action: Action,
}

impl Control {
    pub fn of(one: impl Into<Selector>, action: Action) -> Self {
        Self { filter: Filter { jobs: vec![one.into()], ..Filter::default() }, action }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Cancel,
    Signal {
        signal: i32,
        target: SignalTarget,
    },
    /// `by_user`: the owner may release it even if an administrator holds it.
    Hold {
        by_user: bool,
    },
    Release,
    Requeue {
        hold: Option<Hold>,
    },
    Suspend,
    /// The same, and it gives back everything until it is told to resume and fits again.
    Yield,
    Resume,
    /// Writes this to the job's standard error.
    Notify(String),
    Update(Box<JobUpdate>),
    /// A job that waits for several sites is no longer to run at this one.
    Spare(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SignalTarget {
    Steps,
    BatchShell,
    Everything,
}

/// What is unset stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobUpdate {
    pub name: Option<String>,
    pub comment: Option<String>,
    pub time_limit: Option<TimeLimit>,
    /// Seconds to add to the time limit.
    pub more_time: Option<i64>,
    pub throttle: Option<u32>,
    pub requeue: Option<bool>,
    pub end_time: Option<Time>,
    pub admin_comment: Option<String>,
    pub extra: Option<String>,
    pub wckey: Option<String>,
    pub mail_occasions: Option<Mail>,
    pub mail_address: Option<String>,
    pub priority: Option<u32>,
    /// A running job can only give nodes back.
    pub nodes: Option<NodeRange>,
    pub kept_nodes: Option<Vec<Name>>,
    /// For a job that has a [`crate::pbs::Description`].
    pub resources: crate::config::ResourceList,
    pub pbs_priority: Option<i32>,
    pub while_pending: PendingUpdate,
}

/// What can change only while a job is pending.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PendingUpdate {
    pub account: Option<String>,
    pub qos: Option<String>,
    /// An empty name is none.
    pub reservation: Option<Name>,
    pub licenses: Option<crate::resources::Resources>,
    pub gres: Vec<(crate::gres::Per, crate::gres::Wish)>,
    pub switches: Option<(u32, Option<u32>)>,
    pub partitions: Option<Vec<Name>>,
    pub nice: Option<i32>,
    pub begin: Option<Time>,
    pub dependency: Option<Dependency>,
    pub deadline: Option<Time>,
    pub min_time: Option<TimeLimit>,
    pub work_dir: Option<String>,
    /// Standard input, output and error.
    pub files: [Option<String>; 3],
    pub tasks_per_node: Option<u32>,
    /// What is zero stays as it is.
    pub shape: Shape,
    pub contiguous: Option<bool>,
    pub oversubscribe: Option<bool>,
    pub tasks: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub memory: Option<Memory>,
    pub constraint: Option<Constraint>,
    pub preferred: Option<Constraint>,
    pub required: Option<Vec<Name>>,
    pub excluded: Option<Vec<Name>>,
}

impl PendingUpdate {
    pub fn names_files(&self) -> bool {
        self.work_dir.is_some() || self.files.iter().any(Option::is_some)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListJobs {
    pub filter: Filter,
    pub with_steps: bool,
    /// Those in partitions that are hidden, or closed to the caller, as well.
    pub with_hidden: bool,
    /// Work out when the pending jobs will start.
    pub with_forecast: bool,
    /// The copies of jobs that other sites offer, as well.
    pub with_offers: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Listing {
    pub cluster: String,
    pub jobs: Jobs,
    /// Those that run.
    pub steps: Vec<Step>,
    /// The named ids that were never given to a job.
    pub unknown: Vec<JobId>,
    /// The sites that know more of the named jobs, or have their steps.
    #[serde(default)]
    pub elsewhere: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetScript {
    pub job: JobId,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListNodes {
    /// Leave out the partitions that are hidden, or closed to the caller.
    pub hide: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Nodes {
    pub cluster: String,
    pub nodes: Vec<NodeView>,
    pub partitions: Vec<PartitionConfig>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DrainNodes {
    pub nodes: Vec<Name>,
    /// With its reason. Unset: put them back in service.
    pub outage: Option<(Outage, String)>,
    pub resume_after_seconds: Option<u32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetConfig {}

/// Changes the configuration until that same setting is edited in `slurm.conf`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Alter(pub Alteration);

/// Reads `slurm.conf` again.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reconfigure {
    /// What it says, for a scheduler that may be on another host.
    #[serde(default)]
    pub config: Option<Arc<Config>>,
}

/// Starts no more jobs, ahead of a shutdown. Answered once none runs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pause {
    /// End the running jobs, instead of refusing.
    pub cancel: bool,
}

/// Puts these jobs, in this order, ahead of their owner's others of the same partition and account.
#[derive(Debug, Serialize, Deserialize)]
pub struct Top {
    pub jobs: Vec<JobId>,
}

/// The reply has the triggers that were set, listed or cleared.
#[derive(Debug, Serialize, Deserialize)]
pub enum Triggers {
    Set(Trigger),
    List(TriggerFilter),
    Clear(TriggerFilter),
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TriggerFilter {
    pub id: Option<u32>,
    pub job: Option<JobId>,
    pub user: Option<Uid>,
}

/// The reply is the user's crontab as it was.
#[derive(Debug, Serialize, Deserialize)]
pub struct Crontab {
    pub user: Uid,
    /// A new text and a job for each of its entries, which take the place of the old.
    pub replacement: Option<(String, Vec<Submit>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Diagnose {
    pub reset: bool,
}

/// What this scheduler has done since it started or the counts were reset.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Diagnosis {
    pub cluster: String,
    pub since: Time,
    pub submitted: u64,
    pub started: u64,
    /// Started ahead of a job that waits.
    pub backfilled: u64,
    pub completed: u64,
    pub cancelled: u64,
    pub failed: u64,
    pub pending: u64,
    pub running: u64,
    pub passes: Timings,
    pub last_pass: Time,
    /// This and the next are counted after each pass: the classes of jobs that wait, and what holds or reserves nodes.
    pub classes: Counts,
    pub timeline: Counts,
    pub commits: Timings,
    pub by_verb: BTreeMap<String, Timings>,
    pub by_user: BTreeMap<Uid, Timings>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timings {
    pub count: u64,
    pub total_us: u64,
    pub last_us: u64,
    pub longest_us: u64,
}

impl Timings {
    pub fn add(&mut self, span: Duration) {
        self.last_us = span.as_micros() as u64;
        (self.count, self.total_us) = (self.count + 1, self.total_us + self.last_us);
        self.longest_us = self.longest_us.max(self.last_us);
    }

    pub fn mean_us(&self) -> u64 {
        self.total_us / self.count.max(1)
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub last: u64,
    pub total: u64,
}

impl Counts {
    pub fn add(&mut self, count: usize) {
        (self.last, self.total) = (count as u64, self.total + count as u64);
    }
}

/// Accounting takes in records from elsewhere. No new job gets an id up to theirs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Retell {
    pub highest_id: JobId,
    /// Put all that has not ended into the ledger again.
    pub with_jobs: bool,
}
