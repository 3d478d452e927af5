//! Requests to accounting. Each is answered as of all that was committed before it.

use serde::{Deserialize, Serialize};

use super::{calls, scheduler::Filter};
use crate::{
    accounting::{JobRecord, Kept},
    ids::JobId,
    subjects::Service,
    time::Time,
};

calls! {
    PingAccounting: "ping" -> ();
    QueryJobs: "jobs" -> Records;
    GetKept: "kept" -> Option<bytes::Bytes>;
    |_call| Service::Accounting
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PingAccounting {}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QueryJobs {
    pub filter: Filter,
    /// Jobs that were eligible or running at some time in the window; with a filter by state,
    /// those that were in that state then.
    pub since: Option<Time>,
    pub until: Option<Time>,
    /// Every attempt of a requeued job, instead of its latest.
    pub all_attempts: bool,
    pub with_steps: bool,
    /// The steps' usage as well.
    pub with_usage: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Records {
    pub cluster: String,
    pub jobs: Vec<JobRecord>,
}

/// For the job's owner and administrators.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetKept {
    pub job: JobId,
    pub kind: Kept,
}
