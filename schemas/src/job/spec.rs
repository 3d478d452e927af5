//! What was submitted.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    ids::{Digest, JobId, Name, Uid},
    request::Request,
    step::{Profiling, Streams},
    text::{IndexSet, cron::Recurrence},
    time::{Time, TimeLimit},
};

/// What the submitter decides. Equal submissions share one copy.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    /// The scheduler fills this in from the caller's identity, whatever was sent.
    pub owner: Owner,
    #[serde(deserialize_with = "Request::read_shared")]
    pub request: std::sync::Arc<Request>,
    /// It runs in whichever of these has room first.
    pub partitions: Vec<Name>,
    /// Unset: the partition's.
    pub time_limit: Option<TimeLimit>,
    /// The time limit may be lowered to this, to fit the partition or the deadline.
    pub min_time: Option<TimeLimit>,
    /// It must end by then, and is removed once it no longer can.
    pub deadline: Option<Time>,
    pub nice: i32,
    /// Set by an administrator, in place of the one that policy gives.
    pub priority: Option<u32>,
    pub component: Option<Component>,
    /// It is pending again after each run, until this next comes.
    pub recurrence: Option<Recurrence>,
    /// Unset: the job is an allocation, which its client fills with steps and gives back.
    pub batch: Option<Batch>,
    /// The allocation is made for its first step, which takes all of it, and ends with that step.
    pub for_one_step: bool,
    pub array: Option<ArraySpec>,
    pub work_dir: String,
    pub submit_dir: String,
    pub submit_host: String,
    pub submit_session: i32,
    pub submit_line: String,
    pub account: String,
    /// This and `billing` are filled in by the scheduler.
    pub qos: String,
    pub billing: u64,
    pub reservation: Option<Name>,
    pub comment: String,
    pub admin_comment: String,
    pub extra: String,
    /// As it was given. The job has the conditions that are still open.
    pub dependency: String,
    pub wckey: String,
    /// Unset: as the site has it, which the scheduler fills in unless that is yes.
    pub requeue: Option<bool>,
    /// It goes on when a node other than its first fails.
    pub survives_nodes: bool,
    pub mail: Option<Mail>,
    /// Cancel it, instead of leaving it pending, when its dependency can no longer be met.
    pub cancel_if_hopeless: Option<bool>,
    pub warning_signal: Option<WarningSignal>,
    pub profiling: Profiling,
    /// Its request and time limit follow from this, if it has one.
    pub pbs: Option<Box<crate::pbs::Description>>,
    /// The amounts are in its request too.
    pub gres: Option<Box<crate::gres::Asked>>,
    /// Whether the submitter named a number of CPUs per task, which steps then inherit.
    pub cpus_per_task_given: bool,
    /// The scheduler fills this in if the job names other sites.
    pub choice: Option<Box<crate::federation::Choice>>,
}

impl JobSpec {
    pub fn may_requeue(&self) -> bool {
        self.requeue != Some(false)
    }

    /// An allocation has no script to start anew.
    pub fn can_run_again(&self) -> bool {
        self.batch.is_some() && self.may_requeue()
    }

    /// The last moment at which it can start and still have its least time before its deadline.
    pub fn latest_start(&self) -> Option<Time> {
        let needed = self.min_time.or(self.time_limit).and_then(TimeLimit::seconds).unwrap_or(0);
        Some(Time(self.deadline?.0.saturating_sub(Time::from_seconds(needed as i64).0)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: Uid,
    pub gid: u32,
    pub user: Name,
    pub group: Name,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// This and `context` are filled in by the scheduler, which stores what they name.
    pub script: Digest,
    pub context: Digest,
    /// Where the script was read from.
    pub path: String,
    /// With an empty script, they are the command.
    pub arguments: Vec<Bytes>,
    pub streams: Streams,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArraySpec {
    pub tasks: IndexSet,
    /// How many may run at once.
    pub throttle: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mail {
    pub occasions: Vec<Occasion>,
    /// Empty: the owner.
    pub address: String,
    /// For every task of an array, instead of once for the whole.
    pub each_task: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Occasion {
    Begin,
    End,
    Fail,
    Requeue,
    TimeLimit,
    /// It has used this percentage of its time limit.
    TimeUsed(u8),
    HopelessDependency,
}

/// A signal sent shortly before the time limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WarningSignal {
    pub signal: i32,
    pub lead_seconds: u32,
    /// To the batch shell, instead of the steps.
    pub to_batch: bool,
}

/// One of the jobs that make up a heterogeneous job. Their ids are consecutive, they start together,
/// and they end with the first, which has the script.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Component {
    pub leader: JobId,
    pub offset: u32,
    pub count: u32,
}

impl Component {
    pub fn ids(self) -> impl Iterator<Item = JobId> {
        (self.leader.0..self.leader.0 + u64::from(self.count)).map(JobId)
    }
}
