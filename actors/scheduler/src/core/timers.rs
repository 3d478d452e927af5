//! What happens because time has passed: start times, time limits, and forgetting ended jobs.

use std::time::Duration;

use muster_schemas::{
    api::scheduler::SignalTarget,
    event::Change,
    ids::JobId,
    job::{Alarm, Exit, JobState},
    step::Stop,
    time::Time,
};

use super::Core;
use crate::state::{State, hopelessness};

/// Ended jobs are forgotten this much late, so that many go with one event.
const FORGETTING_SLACK: Duration = Duration::from_secs(1);

impl Core {
    /// When [`Self::run_timers`] next has something to do.
    pub fn next_due(&self) -> Option<Time> {
        let index = &self.state.index;
        let timers = [index.job_timers.first().map(|timer| timer.0), index.step_timers.first().map(|timer| timer.0)];
        timers
            .into_iter()
            .chain([
                self.next_forgetting(),
                self.next_health_check(),
                self.next_trigger_review(),
                self.next_reservation_change(),
                self.wake,
            ])
            .flatten()
            .min()
    }

    fn next_trigger_review(&self) -> Option<Time> {
        (!self.state.triggers.is_empty()).then(|| self.triggers_reviewed.plus_seconds(1))
    }

    /// Zero means that jobs are kept for good.
    fn min_job_age(&self) -> Option<Duration> {
        Some(Duration::from_secs(self.state.config.settings.min_job_age_seconds.into())).filter(|age| !age.is_zero())
    }

    fn next_forgetting(&self) -> Option<Time> {
        // Receipts go along with jobs; only the last few need an event of their own.
        let receipt = self.state.oldest_receipt().map(|at| at + 2 * State::RECEIPT_LIFE);
        let oldest = self.state.index.ended.first().map(|(ended, _)| *ended).into_iter().chain(receipt).min()?;
        Some((oldest + self.min_job_age()? + FORGETTING_SLACK).max(self.forgets_from))
    }

    pub fn run_timers(&mut self) {
        self.check_health_if_due();
        if self.next_reservation_change().is_some_and(|due| due <= self.now) {
            self.review_reservations();
        }
        if self.next_trigger_review().is_some_and(|due| due <= self.now) {
            self.review_triggers();
        }
        while let Some(&(_, id)) = self.state.index.job_timers.first().filter(|(due, _)| *due <= self.now) {
            self.job_is_due(id);
        }
        while let Some(&(_, key)) = self.state.index.step_timers.first().filter(|(due, _)| *due <= self.now) {
            self.stop_step(key, Stop { outcome: JobState::Timeout.into(), at_once: false });
        }
    }

    /// Only between batches: the ledger must still find the jobs that a batch has ended.
    /// Says whether there was anything to forget.
    pub fn forget_old_jobs(&mut self) -> bool {
        let age = self.min_job_age().filter(|_| self.next_forgetting().is_some_and(|due| due <= self.now));
        age.map(|age| self.record(Change::Forgot { ended_by: Time(self.now.0 - age.as_micros() as i64) })).is_some()
    }

    fn job_is_due(&mut self, id: JobId) {
        let job = &self.state.jobs[&id];
        if job.state != JobState::Pending {
            return self.ring(id, job.next_alarm().map_or(Alarm::TimeLimit, |(_, alarm)| alarm));
        }
        match hopelessness(job) {
            Some(Some(alarm)) => self.ring(id, alarm),
            Some(None) => self.end_job(id, JobState::Cancelled.into(), Exit::default(), false),
            None if job.begin.is_some_and(|begin| begin <= self.now) => {
                self.record(Change::JobDeferred { job: id, begin: None })
            }
            None => self.end_job(id, JobState::Deadline.into(), Exit::code(1), false),
        }
    }

    pub(super) fn ring(&mut self, id: JobId, alarm: Alarm) {
        if [Alarm::TimeLimit, Alarm::Preemption].contains(&alarm) {
            let state = self.state.jobs[&id].preempted.map_or(JobState::Timeout, |(.., state)| state);
            return self.end_job(id, state.into(), Exit::default(), false);
        }
        self.record(Change::AlarmRang { job: id, alarm });
        if let Some(warning) = self.state.jobs[&id].spec.warning_signal.filter(|_| alarm == Alarm::WarningSignal) {
            self.signal_job(
                id,
                warning.signal,
                if warning.to_batch { SignalTarget::BatchShell } else { SignalTarget::Steps },
            );
        }
    }
}
