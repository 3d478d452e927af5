//! Programs that the scheduler runs when something happens to a job, a node or the configuration.

use serde::{Deserialize, Serialize};

use crate::{
    ids::{JobId, Name},
    job::Owner,
    time::Time,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Happening {
    JobEnded,
    TimeLimit,
    NodeDown,
    NodeDraining,
    NodeDrained,
    NodeFailing,
    NodeIdle,
    NodeUp,
    NodeResumed,
    Reconfigured,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trigger {
    /// This and `owner` are filled in by the scheduler.
    pub id: u32,
    pub owner: Owner,
    pub on: Vec<Happening>,
    pub job: Option<JobId>,
    /// Empty: the job's nodes, or without a job all.
    pub nodes: Vec<Name>,
    pub offset_seconds: i32,
    pub command: Vec<String>,
    /// It stays set after it has run.
    pub is_permanent: bool,
    /// It has happened: when the program is due, and its last argument.
    pub pulled: Option<(Time, String)>,
}
