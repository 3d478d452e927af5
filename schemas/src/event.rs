//! The journal's contents: everything that ever changes the scheduler's state.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    accounts::Edit,
    api::policy::UsageReset,
    config::Config,
    dependency::Dependency,
    ids::{Digest, JobId, Name, StepKey, Token, Uid},
    job::{Alarm, Exit, Hold, JobSpec, JobState, Jobs, Outcome, Suspension},
    node::{Drain, Inventory},
    request::Share,
    reservation::Reservation,
    step::{Step, StepSpec, Stop},
    text::IndexSet,
    time::{Time, TimeLimit},
    trigger::Trigger,
    usage::{HistoryPoint, StepUsage},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Time,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Every node must report again before it is given work.
    SchedulerStarted {
        epoch: u64,
    },
    /// No job starts until the next scheduler does.
    Paused,
    /// `slurm.conf` says this now. What it said before and has not changed stays as commands left it.
    Configured(Arc<Config>),
    /// A command has made the configuration this.
    Altered(Arc<Config>),
    NodeRegistered {
        node: Name,
        inventory: Inventory,
    },
    Hosts(crate::hosts::HostChange),
    Federation(crate::federation::FederationChange),
    NodeSilent {
        node: Name,
    },
    NodeDrained {
        node: Name,
        drain: Option<Drain>,
    },
    /// A script or context. It is dropped with the last job or step that names it.
    Stored {
        digest: Digest,
        bytes: Bytes,
    },
    JobSubmitted {
        job: JobId,
        token: Token,
        spec: Arc<JobSpec>,
        hold: Option<Hold>,
    },
    /// These tasks of the record `from` get a record of their own.
    ArraySplit {
        from: JobId,
        tasks: IndexSet,
        job: JobId,
    },
    JobHeld {
        job: JobId,
        hold: Option<Hold>,
    },
    JobDeferred {
        job: JobId,
        begin: Option<Time>,
    },
    JobDepends {
        job: JobId,
        dependency: Dependency,
    },
    JobUpdated {
        job: JobId,
        spec: Arc<JobSpec>,
    },
    JobStarted {
        job: JobId,
        partition: Name,
        time_limit: TimeLimit,
        shares: Vec<Share>,
        priority: u32,
        billing: u64,
    },
    /// Only for the record: what becomes of the job is another event.
    JobDisplaced {
        job: JobId,
        by: JobId,
    },
    /// `PrologSlurmctld` has succeeded, or `EpilogSlurmctld` has ended.
    ControllerProgramEnded {
        job: JobId,
    },
    AlarmRang {
        job: JobId,
        alarm: Alarm,
    },
    /// It gives back its CPUs and its clock stops, or it takes them again.
    JobSuspended {
        job: JobId,
        cause: Option<Suspension>,
    },
    /// It must make way by then, and ends in this state.
    JobPreempted {
        job: JobId,
        until: Time,
        state: JobState,
    },
    /// A running job keeps only these.
    JobShrank {
        job: JobId,
        shares: Vec<Share>,
    },
    /// Its outcome is settled. It ends, or is pending again, once no step of it runs.
    JobEnding {
        job: JobId,
        outcome: Outcome,
        exit: Exit,
    },
    /// A job that has ended is pending again.
    JobRevived {
        job: JobId,
    },
    StepStarted {
        key: StepKey,
        token: Token,
        spec: Arc<StepSpec>,
        shares: Vec<Share>,
    },
    StepLimited {
        key: StepKey,
        time_limit: TimeLimit,
    },
    StepStopping {
        key: StepKey,
        stop: Stop,
    },
    PartEnded {
        key: StepKey,
        node: Name,
        end: PartEnd,
    },
    AccountsEdited {
        token: Token,
        edits: Vec<Edit>,
    },
    UsageReset(UsageReset),
    ReservationSet {
        token: Token,
        reservation: Box<Reservation>,
    },
    ReservationRemoved {
        name: Name,
    },
    /// A new trigger, or one that has been pulled or has run.
    TriggerSet(Trigger),
    TriggerCleared {
        id: u32,
    },
    /// An empty text removes it.
    CrontabSet {
        user: Uid,
        text: String,
    },
    /// Imported or restored jobs have the ids up to this.
    IdsTaken {
        highest: JobId,
    },
    /// Changes nothing: the commit is for its ledger.
    Noted,
    /// Jobs that ended this long ago leave memory; accounting has them.
    Forgot {
        ended_by: Time,
    },
}

/// How a step's tasks on one node ended.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PartEnd {
    /// By the node's clock. Unset if it never ran or was lost.
    pub at: Option<Time>,
    pub exit: Exit,
    pub usage: Option<Box<StepUsage>>,
    /// Why a task could not be started.
    pub launch_error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartHistory {
    pub key: StepKey,
    pub node: Name,
    pub points: Vec<HistoryPoint>,
}

/// The records that a batch of events changed, as they stand after it. Accounting stores these,
/// and so needs no copy of the rules by which events change them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    pub jobs: Jobs,
    pub steps: Vec<Step>,
    pub histories: Vec<PartHistory>,
    pub texts: Vec<crate::accounting::KeptText>,
    pub facts: Vec<(Time, crate::facts::Fact)>,
}

/// One commit. A reader that wants half of it passes `IgnoredAny` for the other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Batch<E = Vec<Event>, L = Ledger> {
    pub events: E,
    pub ledger: L,
}
