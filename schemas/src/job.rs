//! A job: what was submitted, and what has become of it.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use crate::{
    dependency::Dependency,
    ids::{Digest, JobId, Name, StepId, Uid},
    request::{self, Request, Share},
    resources::Resources,
    step::{Profiling, Streams},
    text::{IndexSet, pattern},
    time::{Time, TimeLimit},
};

/// What the submitter decides. Equal submissions share one copy.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    /// The scheduler fills this in from the caller's identity, whatever was sent.
    pub owner: Owner,
    pub request: Request,
    /// It runs in whichever of these has room first.
    pub partitions: Vec<Name>,
    /// Unset: the partition's.
    pub time_limit: Option<TimeLimit>,
    /// The time limit may be lowered to this, to fit the partition or the deadline.
    pub min_time: Option<TimeLimit>,
    /// It must end by then, and is removed once it no longer can.
    pub deadline: Option<Time>,
    pub nice: i32,
    /// Unset: the job is an allocation, which its client fills with steps and gives back.
    pub batch: Option<Batch>,
    /// The allocation is made for its first step, which takes all of it, and ends with that step.
    pub for_one_step: bool,
    pub array: Option<ArraySpec>,
    pub work_dir: String,
    pub submit_dir: String,
    pub submit_host: String,
    pub submit_line: String,
    pub account: String,
    pub comment: String,
    pub wckey: String,
    pub no_requeue: bool,
    /// It goes on when a node other than its first fails.
    pub survives_nodes: bool,
    pub mail: Option<Mail>,
    /// Cancel it, instead of leaving it pending, when its dependency can no longer be met.
    pub cancel_if_hopeless: bool,
    pub warning_signal: Option<WarningSignal>,
    pub profiling: Profiling,
    /// Whether the submitter named a number of CPUs per task, which steps then inherit.
    pub cpus_per_task_given: bool,
}

impl JobSpec {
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
}

/// A signal sent shortly before the time limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WarningSignal {
    pub signal: i32,
    pub lead_seconds: u32,
    /// To the batch shell, instead of the steps.
    pub to_batch: bool,
}

/// The tasks of an array that one record stands for. Only a record of one task ever runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArrayPart {
    pub array: JobId,
    pub tasks: IndexSet,
    /// It is shown as a range, even when one task is left.
    pub is_folded: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum JobState {
    #[default]
    Pending,
    Running,
    Completed,
    Cancelled,
    Failed,
    Timeout,
    NodeFail,
    OutOfMemory,
    Completing,
    /// The end of one attempt, after which the job is pending again.
    Requeued,
    Deadline,
}

impl JobState {
    /// Each state with its name and abbreviation.
    pub const NAMES: [(Self, &str, &str); 11] = [
        (Self::Pending, "PENDING", "PD"),
        (Self::Running, "RUNNING", "R"),
        (Self::Completed, "COMPLETED", "CD"),
        (Self::Cancelled, "CANCELLED", "CA"),
        (Self::Failed, "FAILED", "F"),
        (Self::Timeout, "TIMEOUT", "TO"),
        (Self::NodeFail, "NODE_FAIL", "NF"),
        (Self::OutOfMemory, "OUT_OF_MEMORY", "OOM"),
        (Self::Completing, "COMPLETING", "CG"),
        (Self::Requeued, "REQUEUED", "RQ"),
        (Self::Deadline, "DEADLINE", "DL"),
    ];
    pub const LIVE: [Self; 3] = [Self::Pending, Self::Running, Self::Completing];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    pub fn abbreviation(self) -> &'static str {
        Self::NAMES[self as usize].2
    }

    pub fn from_name(text: &str) -> Option<Self> {
        let is = |name: &str| text.eq_ignore_ascii_case(name);
        Self::NAMES.iter().find(|(_, name, short)| is(name) || is(short)).map(|row| row.0)
    }

    pub fn is_final(self) -> bool {
        !Self::LIVE.contains(&self)
    }

    pub fn holds_resources(self) -> bool {
        matches!(self, Self::Running | Self::Completing)
    }
}

/// How a job or step ends, decided before its processes are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub state: JobState,
    /// Who cancelled it.
    pub by: Option<Uid>,
}

impl Outcome {
    pub fn cancelled_by(uid: Uid) -> Self {
        Self { state: JobState::Cancelled, by: Some(uid) }
    }
}

impl From<JobState> for Outcome {
    fn from(state: JobState) -> Self {
        Self { state, by: None }
    }
}

/// How a process ended. The order is that of badness: any signal is worse than any code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Exit {
    pub signal: u8,
    pub code: u8,
}

impl Exit {
    /// What Slurm records for a step that the kernel killed for its memory.
    pub const OUT_OF_MEMORY: Self = Self { signal: 125, code: 0 };

    pub fn code(code: u8) -> Self {
        Self { signal: 0, code }
    }

    pub fn signal(signal: i32) -> Self {
        Self { signal: signal as u8, code: 0 }
    }

    pub fn is_success(self) -> bool {
        self == Self::default()
    }

    /// The state of a job whose script or client ended so.
    pub fn job_state(self) -> JobState {
        match self {
            Self::OUT_OF_MEMORY => JobState::OutOfMemory,
            _ if self.is_success() => JobState::Completed,
            _ => JobState::Failed,
        }
    }

    /// As a shell reports it.
    pub fn status(self) -> u8 {
        if self.signal == 0 { self.code } else { self.signal.saturating_add(128) }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.code, self.signal)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hold {
    User,
    /// Only an administrator may release it.
    Admin,
}

/// Why a job waits, or why it ended as it did. The variants are spelt as Slurm prints them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    #[default]
    None,
    Resources,
    Priority,
    Dependency,
    DependencyNeverSatisfied,
    BeginTime,
    JobHeldUser,
    JobHeldAdmin,
    JobArrayTaskLimit,
    PartitionConfig,
    PartitionDown,
    PartitionInactive,
    PartitionNodeLimit,
    PartitionTimeLimit,
    ReqNodeNotAvail,
    NonZeroExitCode,
    RaisedSignal,
    JobLaunchFailure,
    TimeLimit,
    NodeDown,
    DeadLine,
    OutOfMemory,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    /// Travels beside the job, once for all jobs that share it: see [`Jobs`].
    #[serde_with(skip_apply)]
    #[serde(skip, default = "detached_spec")]
    pub spec: Arc<JobSpec>,
    pub array: Option<ArrayPart>,
    /// How often it has been requeued.
    pub attempt: u32,
    pub state: JobState,
    pub outcome: Option<Outcome>,
    /// Set only in replies: the scheduler derives it.
    pub reason: Reason,
    pub hold: Option<Hold>,
    pub dependency: Option<Box<Dependency>>,
    /// Not to start before this. Cleared when the time comes.
    pub begin: Option<Time>,
    pub submitted: Time,
    pub eligible: Option<Time>,
    pub started: Option<Time>,
    pub ended: Option<Time>,
    /// This and `time_limit` are settled when it starts.
    pub partition: Option<Name>,
    pub time_limit: TimeLimit,
    pub shares: Vec<Share>,
    pub steps_started: u32,
    pub warned: bool,
    pub exit: Exit,
    /// The worst exit among its numbered steps.
    pub derived_exit: Exit,
    /// Why its script could not be started.
    pub launch_error: Option<String>,
}

fn detached_spec() -> Arc<JobSpec> {
    static SPEC: LazyLock<Arc<JobSpec>> = LazyLock::new(Arc::default);
    SPEC.clone()
}

impl Job {
    pub fn uid(&self) -> Uid {
        self.spec.owner.uid
    }

    /// The id by which its submitter knows it: that of its array, if it is in one.
    pub fn family(&self) -> JobId {
        self.array.as_ref().map_or(self.id, |part| part.array)
    }

    /// Its array and its index there, if the record is a single task.
    pub fn array_task(&self) -> Option<(JobId, u32)> {
        let part = self.array.as_ref().filter(|part| part.tasks.len() == 1)?;
        Some((part.array, part.tasks.first()?))
    }

    /// `7`, `7_3`, or `7_[4-9%2]` for tasks that have not been split off.
    pub fn display_id(&self) -> String {
        let Some(part) = &self.array else { return self.id.to_string() };
        match (part.is_folded, self.throttle()) {
            (false, _) => format!("{}_{}", part.array, part.tasks),
            (true, None) => format!("{}_[{}]", part.array, part.tasks),
            (true, Some(throttle)) => format!("{}_[{}%{throttle}]", part.array, part.tasks),
        }
    }

    /// Whether the job ends when this step does.
    pub fn ends_with(&self, step: StepId) -> bool {
        step == StepId::Batch || (self.spec.for_one_step && step == StepId::Number(0))
    }

    pub fn throttle(&self) -> Option<u32> {
        self.spec.array.as_ref()?.throttle
    }

    pub fn partition_list(&self) -> String {
        self.partition.as_deref().map_or_else(|| self.spec.partitions.join(","), str::to_owned)
    }

    /// What it holds or held, or else the least that it asks for.
    pub fn resources(&self) -> Resources {
        if self.shares.is_empty() { self.spec.request.minimum() } else { request::total(&self.shares) }
    }

    pub fn node_count(&self) -> u32 {
        if self.shares.is_empty() { self.spec.request.min_nodes() } else { self.shares.len() as u32 }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.time_limit.after(self.started?)
    }

    pub fn run_seconds(&self, now: Time) -> u64 {
        self.started.map_or(0, |start| self.ended.unwrap_or(now).seconds_since(start))
    }

    /// Higher starts first: the order of submission, less `nice`. Zero while held.
    pub fn priority(&self) -> u32 {
        const TOP: i64 = 0xffff_0000;
        let rank = TOP - (self.family().0 % (1 << 31)) as i64 - i64::from(self.spec.nice);
        if self.hold.is_some() { 0 } else { rank.clamp(1, u32::MAX.into()) as u32 }
    }

    /// For the file names of a step's first task on its first node.
    pub fn pattern_values(&self, step: StepId) -> pattern::Values<'_> {
        pattern::Values {
            job: self.id,
            array: self.array_task(),
            step,
            name: &self.spec.name,
            user: &self.spec.owner.user,
            node: self.shares.first().map_or("%N", |share| &share.node),
            node_index: 0,
            task: 0,
            restarts: self.attempt,
        }
    }
}

/// Jobs in transit or on disk, with each shared spec written once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Jobs(pub Vec<Job>);

#[derive(Serialize, Deserialize)]
struct Packed<S, J> {
    specs: Vec<S>,
    /// Each job after the index of its spec.
    jobs: Vec<(usize, J)>,
}

pub fn serialize_jobs<'a, S: Serializer>(
    jobs: impl Iterator<Item = &'a Job>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut specs = Vec::new();
    let mut seen = HashMap::new();
    let mut index = |job: &'a Job| {
        *seen.entry(Arc::as_ptr(&job.spec)).or_insert_with(|| {
            specs.push(&job.spec);
            specs.len() - 1
        })
    };
    let jobs = jobs.map(|job| (index(job), job)).collect();
    Packed { specs, jobs }.serialize(serializer)
}

impl Serialize for Jobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serialize_jobs(self.0.iter(), serializer)
    }
}

impl<'de> Deserialize<'de> for Jobs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Packed::<Arc<JobSpec>, Job> { specs, jobs } = Packed::deserialize(deserializer)?;
        let attach = |(index, job)| match specs.get::<usize>(index) {
            Some(spec) => Ok(Job { spec: spec.clone(), ..job }),
            None => Err(D::Error::custom("a job names a spec that is not there")),
        };
        jobs.into_iter().map(attach).collect::<Result<_, _>>().map(Self)
    }
}

/// One job in transit, with its spec.
#[derive(Clone, Debug, PartialEq)]
pub struct WholeJob(pub Job);

impl Serialize for WholeJob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.0.spec, &self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for WholeJob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (spec, job) = Deserialize::deserialize(deserializer)?;
        Ok(Self(Job { spec, ..job }))
    }
}
