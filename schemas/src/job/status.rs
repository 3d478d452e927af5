//! The states that a job goes through, and the reasons for them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ids::Uid;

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
    Suspended,
    /// Only in replies: it is pending, with [`Hold::SpecialExit`].
    SpecialExit,
    Preempted,
    /// Only in accounting: this attempt has run at another site.
    Revoked,
}

impl JobState {
    /// Each state with its name and abbreviation.
    pub const NAMES: [(Self, &str, &str); 15] = [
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
        (Self::Suspended, "SUSPENDED", "S"),
        (Self::SpecialExit, "SPECIAL_EXIT", "SE"),
        (Self::Preempted, "PREEMPTED", "PR"),
        (Self::Revoked, "REVOKED", "RV"),
    ];
    pub const LIVE: [Self; 5] = [Self::Pending, Self::Running, Self::Completing, Self::Suspended, Self::SpecialExit];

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
        matches!(self, Self::Running | Self::Completing | Self::Suspended)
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
    /// It was requeued for an exit code in `RequeueExitHold`, or by command.
    SpecialExit,
    /// It was requeued because a prolog failed.
    LaunchFailure,
    ReservationDeleted,
    /// It was requeued off a silent node, where its script may still be running.
    SilentNode,
    /// Every site that it names has refused it.
    NoSite,
}

/// Why a job is suspended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Suspension {
    Ordered,
    /// It resumes when its CPUs are free.
    Displaced,
    /// This and the next are like those two, but it has given back everything, and not only its CPUs.
    OrderedToYield,
    Yielded,
    /// It is another job's turn on its CPUs, which it keeps.
    Sliced,
}

/// A moment in a job's time at which the scheduler acts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Alarm {
    /// While it waits: its owner is told that its dependency can no longer be met.
    Hopeless,
    WarningSignal,
    /// Its owner is told that it has used this percentage of its limit.
    TimeUsed(u8),
    TimeLimit,
    /// Its grace time has run out.
    Preemption,
}

/// Why a job waits, or why it ended as it did. The variants are spelt as Slurm prints them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    Prolog,
    Licenses,
    Reservation,
    ReservationDeleted,
    InvalidAccount,
    InvalidQOS,
    ReservedForMaintenance,
    /// The word for a limit of an association or QOS.
    Limit(crate::ids::Name),
    LaunchFailedRequeuedHeld,
    LastAttemptMayStillRun,
    NoSiteTakesIt,
    OutOfMemory,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LaunchFailedRequeuedHeld => f.write_str("launch failed requeued held"),
            Self::ReservedForMaintenance => f.write_str("ReqNodeNotAvail, Reserved for maintenance"),
            Self::Limit(word) => f.write_str(word),
            _ => fmt::Debug::fmt(self, f),
        }
    }
}
