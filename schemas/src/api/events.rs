//! The feed of jobs' changes of state.

use serde::{Deserialize, Serialize};

use super::calls;
use crate::{
    ids::{JobId, Selector, Uid},
    job::{ArrayPart, Exit, JobState},
    subjects::Service,
    time::Time,
};

calls! {
    AwaitEvents: "events" -> Events;
    |_call| Service::Scheduler
}

/// Answered as soon as there are events that the caller wants and may see, or with none after half a minute.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct AwaitEvents {
    /// The `last` of the reply before, or 0 for all that are kept. Unset: answer at once, with only `last`.
    pub after: Option<u64>,
    /// An event must meet each list that is not empty.
    pub jobs: Vec<Selector>,
    pub users: Vec<Uid>,
    pub states: Vec<JobState>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Events {
    pub events: Vec<JobEvent>,
    /// The number of the last event that was looked at.
    pub last: u64,
    /// Some of those asked for are no longer kept.
    pub has_gap: bool,
}

/// A job has entered a state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobEvent {
    /// Counts from 1 in the life of the cluster.
    pub number: u64,
    pub time: Time,
    pub job: JobId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<ArrayPart>,
    pub uid: Uid,
    pub state: JobState,
    /// Set if it has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit: Option<Exit>,
}

impl JobEvent {
    pub fn is_of(&self, selector: &Selector) -> bool {
        let part = self.array.as_ref().filter(|part| part.array == selector.job);
        match &selector.tasks {
            Some(tasks) => part.is_some_and(|part| !part.tasks.intersection(tasks).is_empty()),
            None => part.is_some() || self.job.0 == selector.job.0.saturating_add(selector.offset.unwrap_or(0).into()),
        }
    }

    pub fn selector(&self) -> Selector {
        let of_array = |part: &ArrayPart| Selector { tasks: Some(part.tasks.clone()), ..part.array.into() };
        self.array.as_ref().map_or(self.job.into(), of_array)
    }
}
