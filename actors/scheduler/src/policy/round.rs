//! The passes in which each waiting class is looked at once.

use std::collections::HashSet;

use itertools::Itertools;
use muster_schemas::{ids::JobId, job::JobState, time::Time};

use super::{View, planner::QUICK, timeline::Promises};

/// What one pass leaves for the next. It can always be thrown away.
#[derive(Debug, Default)]
pub struct Round {
    pub promises: Promises,
    pub(super) examined: Examined,
    pub(super) began: Time,
    pub(super) work: u64,
    pub is_unfinished: bool,
    /// Something has happened since it began.
    pub(super) is_outdated: bool,
}

/// The jobs for which a round has looked on all nodes.
#[derive(Debug, Default)]
pub(super) struct Examined {
    pub(super) for_room: HashSet<JobId>,
    pub(super) for_victims: HashSet<JobId>,
    pub(super) without_start: HashSet<JobId>,
}

impl Round {
    /// Begins a new one, unless this one is costly and either unfinished or recent.
    pub(super) fn prepare(&mut self, view: View, has_news: bool) {
        self.is_outdated |= has_news;
        let is_over = !self.is_unfinished && (self.work <= QUICK || view.now >= self.began.plus_seconds(1));
        let is_void = |id: &&JobId| {
            view.state.jobs.get(id).is_none_or(|job| job.state != JobState::Pending || job.eligible.is_none())
        };
        let promises = &mut self.promises;
        let void = promises.by_job.iter().filter(|(id, promise)| is_void(id) || (is_over && promise.is_stale));
        void.map(|(id, _)| *id).collect_vec().into_iter().for_each(|id| promises.withdraw(id));
        promises
            .by_job
            .values_mut()
            .for_each(|promise| (promise.is_ahead, promise.is_stale) = (false, promise.is_stale || is_over));
        if is_over {
            *self = Self { promises: std::mem::take(promises), began: view.now, ..Self::default() };
        }
    }
}
