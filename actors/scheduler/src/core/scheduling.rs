//! Asks policy for a plan, and carries it out.

use muster_schemas::{
    api::scheduler::SignalTarget,
    config::{PreemptBy, PreemptMode},
    event::Change,
    federation::FederationChange,
    ids::JobId,
    job::{Alarm, JobState, Suspension},
    text::IndexSet,
};
use nix::libc::SIGTERM;

use super::Core;
use crate::policy::{self, Plan, Ranking, Start, View};

impl Core {
    pub fn view(&self) -> View<'_> {
        View { state: &self.state, now: self.now, zone: &self.zone }
    }

    pub(super) fn ranking(&self) -> Ranking<'_> {
        Ranking { view: self.view(), standing: &self.standing }
    }

    pub fn refresh_standing(&mut self) {
        self.standing.refresh(View { state: &self.state, now: self.now, zone: &self.zone });
    }

    /// Starts whatever can start, as far as a quick look can tell.
    pub fn schedule(&mut self) {
        self.refresh_standing();
        self.needs_plan |= self.wake.take_if(|wake| *wake <= self.now).is_some();
        while std::mem::take(&mut self.needs_plan) {
            self.pass(policy::QUICK);
        }
    }

    /// Whether there is more to plan on a large cluster, which [`Self::ponder`] does a little at a time.
    pub fn is_pondering(&self) -> bool {
        self.round.is_unfinished
    }

    pub fn ponder(&mut self) {
        self.pass(policy::THOROUGH);
    }

    fn pass(&mut self, effort: u64) {
        let (freed, mut round) = (std::mem::take(&mut self.state.touched.freed), std::mem::take(&mut self.round));
        let Plan { preemptions, resumptions, starts, wake } = policy::plan(self.ranking(), &mut round, &freed, effort);
        (self.round, self.wake) = (round, wake);
        let has_preempted = !preemptions.is_empty();
        preemptions.into_iter().for_each(|(id, mode, by)| self.preempt(id, mode, by));
        resumptions.into_iter().for_each(|id| drop(self.suspend(id, None)));
        let is_awaited =
            |id| self.state.index.dependents.range((id, JobId(0))..).next().is_some_and(|(awaited, _)| *awaited == id);
        let is_news =
            starts.iter().any(|start| is_awaited(start.job) || is_awaited(self.state.jobs[&start.job].family()));
        starts.into_iter().for_each(|start| self.start(start));
        self.give_turns();
        // A start can meet another job's `after` dependency.
        self.needs_plan = has_preempted || is_news;
    }

    fn start(&mut self, Start { job, partition, time_limit, shares, billing, is_backfill }: Start) {
        let record = &self.state.jobs[&job];
        if record.is_copy() {
            return self.record(Change::Federation(FederationChange::Claimed { offer: job, partition, shares }));
        }
        let (priority, first_task) =
            (self.ranking().priority(record), record.array.as_ref().and_then(|part| part.tasks.first()));
        let job = self.isolate(job, first_task.map(IndexSet::one));
        self.record(Change::JobStarted { job, partition, time_limit, shares, priority, billing });
        self.counts.started += 1;
        self.counts.backfilled += u64::from(is_backfill);
        self.run_controller_program(job);
    }

    fn preempt(&mut self, id: JobId, mode: PreemptMode, by: JobId) {
        self.record(Change::JobDisplaced { job: id, by });
        if mode == PreemptMode::Suspend {
            return drop(self.suspend(
                id,
                Some(if self.state.suspension_frees_all() { Suspension::Yielded } else { Suspension::Displaced }),
            ));
        }
        let (job, config) = (&self.state.jobs[&id], &self.state.config);
        let grace_seconds = match config.settings.scheduling.preempt_by {
            Some(PreemptBy::Qos) => self.state.accounts.qos.get(&*job.spec.qos).map(|qos| qos.grace_seconds),
            _ => config.partition_of(job).map(|partition| partition.policy.grace_seconds),
        };
        let is_requeued = mode == PreemptMode::Requeue && job.spec.can_run_again();
        let (until, state) = (
            self.now.plus_seconds(grace_seconds.unwrap_or(0).into()),
            if is_requeued { JobState::Requeued } else { JobState::Preempted },
        );
        self.record(Change::JobPreempted { job: id, until, state });
        if until > self.now {
            self.signal_job(id, SIGTERM, SignalTarget::Steps)
        } else {
            self.ring(id, Alarm::Preemption)
        }
    }

    fn give_turns(&mut self) {
        let scheduling = &self.state.config.settings.scheduling;
        if scheduling.gang {
            let slice = scheduling.time_slice_seconds.into();
            let is_over = self.slice_ends.take_if(|end| *end <= self.now).is_some();
            let (changes, any_waits) = policy::turns(self.view(), is_over);
            changes.into_iter().for_each(|(id, waits)| drop(self.suspend(id, waits.then_some(Suspension::Sliced))));
            self.slice_ends = any_waits.then(|| self.slice_ends.unwrap_or(self.now.plus_seconds(slice)));
            self.wake = self.wake.into_iter().chain(self.slice_ends).min();
        }
    }
}
