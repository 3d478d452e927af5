//! Requests to the scheduler. No reply is sent before what it tells of is on disk.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Refusal, calls};
use crate::{
    config::{Alteration, Config, Memory, PartitionConfig},
    dependency::Dependency,
    ids::{JobId, Name, Selector, StepKey, Token, Uid},
    job::{Exit, JobSpec, JobState, Jobs, WholeJob},
    node::NodeView,
    request::{NodeRange, Share},
    step::{Step, StepSpec},
    subjects::Service,
    time::{Time, TimeLimit},
};

calls! {
    Ping: "ping" -> Pong;
    Submit: "submit" -> Submitted;
    AwaitJob: "await-job" -> Awaited;
    Release: "release" -> ();
    Abandon: "abandon" -> ();
    StartStep: "start-step" -> Step;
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
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Submitted {
    pub job: JobId,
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
    /// It is no longer pending.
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
    pub spec: StepSpec,
    /// An encoded [`crate::step::Context`].
    pub context: Bytes,
    /// Refuse as busy instead of waiting for other steps to end.
    pub immediate: bool,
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
    pub nodes: Vec<Name>,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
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
        hold: bool,
    },
    Update(Box<JobUpdate>),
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
    pub while_pending: PendingUpdate,
}

/// What can change only while a job is pending.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PendingUpdate {
    pub account: Option<String>,
    pub partitions: Option<Vec<Name>>,
    pub nice: Option<i32>,
    pub begin: Option<Time>,
    pub dependency: Option<Dependency>,
    pub nodes: Option<NodeRange>,
    pub tasks: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub memory: Option<Memory>,
    pub labels: Option<Vec<Vec<Name>>>,
    pub required: Option<Vec<Name>>,
    pub excluded: Option<Vec<Name>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListJobs {
    pub filter: Filter,
    pub with_steps: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Listing {
    pub jobs: Jobs,
    /// Those that run.
    pub steps: Vec<Step>,
    /// The named ids that were never given to a job.
    pub unknown: Vec<JobId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetScript {
    pub job: JobId,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListNodes {}

#[derive(Debug, Serialize, Deserialize)]
pub struct Nodes {
    pub nodes: Vec<NodeView>,
    pub partitions: Vec<PartitionConfig>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DrainNodes {
    pub nodes: Vec<Name>,
    /// Unset: put them back in service.
    pub reason: Option<String>,
    /// End their jobs as well.
    pub is_down: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetConfig {}

/// Changes the configuration until that same setting is edited in `slurm.conf`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Alter(pub Alteration);

/// Reads `slurm.conf` again.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reconfigure {}

/// Starts no more jobs, ahead of a shutdown. Answered once none runs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pause {
    /// End the running jobs, instead of refusing.
    pub cancel: bool,
}
