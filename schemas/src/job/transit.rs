//! Jobs with their specs, as they are sent and stored.

use std::{collections::HashMap, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::{Job, JobSpec};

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
