//! Which jobs and array tasks failed, among those that have left memory: a job may depend on one that
//! ended long ago.

use std::collections::BTreeMap;

use muster_schemas::{ids::JobId, job::ArrayPart, text::IndexSet};
use serde::{Deserialize, Serialize};

/// The last of each run of numbers, by its first.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Runs(BTreeMap<u64, u64>);

impl Runs {
    fn contains(&self, number: u64) -> bool {
        self.0.range(..=number).next_back().is_some_and(|(_, last)| *last >= number)
    }

    fn insert(&mut self, number: u64) {
        if !self.contains(number) {
            let last = self.0.remove(&(number + 1)).unwrap_or(number);
            match self.0.range_mut(..number).next_back() {
                Some((_, end)) if *end + 1 == number => *end = last,
                _ => _ = self.0.insert(number, last),
            }
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Failures {
    jobs: Runs,
    /// For each array: the tasks that failed alone, and the ranges that were cancelled whole.
    tasks: BTreeMap<JobId, (Runs, Vec<IndexSet>)>,
}

impl Failures {
    pub fn add_job(&mut self, id: JobId) {
        self.jobs.insert(id.0);
    }

    pub fn add_tasks(&mut self, part: &ArrayPart) {
        let (alone, together) = self.tasks.entry(part.array).or_default();
        match part.tasks.first().filter(|_| part.tasks.len() == 1) {
            Some(task) => alone.insert(task.into()),
            None => together.push(part.tasks.clone()),
        }
    }

    /// Without a task, an array has failed if any of its tasks has.
    pub fn has(&self, id: JobId, task: Option<u32>) -> bool {
        match (self.tasks.get(&id), task) {
            (Some((alone, together)), Some(task)) => {
                alone.contains(task.into()) || together.iter().any(|tasks| tasks.contains(task))
            }
            (Some(_), None) => true,
            (None, _) => self.jobs.contains(id.0),
        }
    }
}
