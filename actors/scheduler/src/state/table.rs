//! The jobs by id. Each is boxed, because a B-tree that grows at its end is half empty.

use std::{collections::BTreeMap, ops::Index};

use muster_schemas::{
    ids::JobId,
    job::{self, Job, Jobs},
};
use serde::{Deserialize, Serialize, Serializer};

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Jobs")]
pub struct JobTable(BTreeMap<JobId, Box<Job>>);

impl JobTable {
    pub fn get(&self, id: &JobId) -> Option<&Job> {
        self.0.get(id).map(Box::as_ref)
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = &Job> + ExactSizeIterator + Clone {
        self.0.values().map(Box::as_ref)
    }

    pub(super) fn get_mut(&mut self, id: &JobId) -> Option<&mut Job> {
        self.0.get_mut(id).map(Box::as_mut)
    }

    pub(super) fn insert(&mut self, job: Job) {
        self.0.insert(job.id, job.into());
    }

    pub(super) fn remove(&mut self, id: &JobId) -> Option<Box<Job>> {
        self.0.remove(id)
    }
}

impl Index<&JobId> for JobTable {
    type Output = Job;

    fn index(&self, id: &JobId) -> &Job {
        &self.0[id]
    }
}

impl From<Jobs> for JobTable {
    fn from(jobs: Jobs) -> Self {
        Self(jobs.0.into_iter().map(|job| (job.id, job.into())).collect())
    }
}

impl Serialize for JobTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        job::serialize_jobs(self.values(), serializer)
    }
}
