//! The latest changes of jobs' states. They are part of the state, so a reader misses none through a restart.

use std::{collections::VecDeque, time::Duration};

use muster_schemas::{api::events::JobEvent, job::Job, time::Time};
use serde::{Deserialize, Serialize};

const MOST_KEPT: usize = 1 << 16;
const LIFE: Duration = Duration::from_secs(600);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Feed {
    pub last: u64,
    kept: VecDeque<JobEvent>,
}

impl Feed {
    pub(super) fn add(&mut self, job: &Job, time: Time) {
        while self.kept.len() >= MOST_KEPT || self.kept.front().is_some_and(|oldest| oldest.time + LIFE < time) {
            self.kept.pop_front();
        }
        self.last += 1;
        self.kept.push_back(JobEvent {
            number: self.last,
            time,
            job: job.id,
            array: job.array.clone(),
            uid: job.uid(),
            state: job.state,
            exit: job.state.is_final().then_some(job.exit),
        });
    }

    /// The events after this one, and whether some of them have been dropped.
    pub fn after(&self, number: u64) -> (impl Iterator<Item = &JobEvent>, bool) {
        let (wanted, kept) = (self.last.saturating_sub(number), self.kept.len() as u64);
        (self.kept.range(kept.saturating_sub(wanted) as usize..), wanted > kept)
    }
}
