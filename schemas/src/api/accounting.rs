//! Requests to accounting. Each is answered as of all that was committed before it.

use serde::{Deserialize, Serialize};

use super::{calls, scheduler::Filter};
use crate::{
    accounting::{JobRecord, Kept},
    columns::{self, JOBS, STEPS, Unpacker},
    ids::{JobId, Selector},
    sheet::Damaged,
    subjects::Service,
    time::Time,
};

calls! {
    PingAccounting: "ping" -> ();
    QueryJobs: "jobs" -> Records;
    ListRecords: "records" -> Packed;
    GetHistories: "histories" -> Vec<crate::event::PartHistory>;
    GetKept: "kept" -> Option<bytes::Bytes>;
    |_call| Service::Accounting
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PingAccounting {}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct QueryJobs {
    pub filter: Filter,
    /// Beside the filter's users. Imported jobs may be of users whom this host does not know.
    pub user_names: Vec<String>,
    /// Only so many, of those that ended last.
    pub latest: Option<u32>,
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

/// The same question, for only some of [`columns`], and for answers of any length.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ListRecords {
    pub query: QueryJobs,
    pub jobs: Vec<String>,
    /// With none, no steps are listed.
    pub steps: Vec<String>,
    /// One of [`Packed::parts`].
    pub part: Option<(JobId, JobId)>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Packed {
    pub cluster: String,
    pub cells: bytes::Bytes,
    /// A long answer has no cells. The caller asks for each of these in turn: the first and the last family in it.
    pub parts: Vec<(JobId, JobId)>,
}

impl ListRecords {
    pub fn unpacker(&self) -> Result<Unpacker, Damaged> {
        let (jobs, steps) = (columns::select(JOBS, &self.jobs)?, columns::select(STEPS, &self.steps)?);
        Ok(Unpacker { jobs, steps, spare: Vec::new() })
    }
}

/// What the ended steps of one attempt used over time, on each node.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetHistories {
    pub job: JobId,
    pub attempt: u32,
    pub origin: u64,
}

impl GetHistories {
    pub fn of(job: &JobRecord) -> Self {
        Self { job: job.id, attempt: job.attempt, origin: job.origin }
    }
}

impl QueryJobs {
    /// All that is known of one job.
    pub fn about(job: &Selector) -> Self {
        let filter = Filter { jobs: vec![job.clone()], ..Filter::default() };
        Self { filter, with_steps: true, with_usage: true, ..Self::default() }
    }
}

impl Records {
    /// The one that is meant, of those that [`QueryJobs::about`] finds. An array's id may be none of its tasks'.
    pub fn find(&self, selector: &Selector) -> Option<&JobRecord> {
        let is_exact = selector.tasks.is_some() || selector.offset.is_some();
        self.jobs.iter().find(|job| is_exact || job.id == selector.job).or(self.jobs.first())
    }
}
