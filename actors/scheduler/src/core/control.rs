//! Cancel, signal, hold, release, requeue and update.

use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Action, Control, Release, SignalTarget},
    },
    event::Change,
    ids::{JobId, Name, Selector, StepId, StepKey, Token, Uid},
    job::{Exit, Hold, JobState, Outcome},
    orders::Reach,
    step::Stop,
    text::IndexSet,
};
use nix::libc::SIGKILL;

use super::{
    Core,
    matching::{matcher, selected},
};

impl Core {
    /// Returns the named jobs for which it failed.
    pub fn control(
        &mut self,
        uid: Uid,
        groups: &[Name],
        Control { filter, action }: Control,
    ) -> Vec<(Selector, Refusal)> {
        let matches = matcher(&filter);
        if filter.jobs.is_empty() {
            let is_admin = self.is_administrator(uid);
            let live = self.state.jobs.values().filter(|job| !job.state.is_final() && (is_admin || job.uid() == uid));
            let ids: Vec<JobId> = live.filter(|job| matches(job)).map(|job| job.id).collect();
            // A filter means "those that this applies to".
            ids.into_iter().for_each(|id| drop(self.act(uid, groups, id, None, None, &action)));
            return Vec::new();
        }
        let mut failures = Vec::new();
        for selector in &filter.jobs {
            let found: Vec<_> =
                selected(&self.state, selector).map(|(job, tasks)| (job.id, tasks, matches(job))).collect();
            let mut refusal = found.is_empty().then(|| self.job(selector.job).err().unwrap_or(Refusal::UnknownJob));
            let mut succeeded = false;
            for (id, tasks, _) in found.into_iter().filter(|(.., matches)| *matches) {
                match self.act(uid, groups, id, tasks, selector.step, &action) {
                    Ok(()) => succeeded = true,
                    Err(why) => refusal = refusal.filter(|_| why == Refusal::AlreadyEnded).or(Some(why)),
                }
            }
            // Of an array, some tasks will always have ended or not started.
            let is_expected = |why: &Refusal| {
                succeeded && matches!(why, Refusal::AlreadyEnded | Refusal::NotStarted | Refusal::NotPending)
            };
            failures.extend(refusal.filter(|why| !is_expected(why)).map(|why| (selector.clone(), why)));
        }
        failures
    }

    fn act(
        &mut self,
        uid: Uid,
        groups: &[Name],
        id: JobId,
        tasks: Option<IndexSet>,
        step: Option<StepId>,
        action: &Action,
    ) -> Result<(), Refusal> {
        let job = self.job_of(uid, id)?;
        let is_requeue = matches!(action, Action::Requeue { .. });
        if job.state.is_final() && !is_requeue {
            return Err(Refusal::AlreadyEnded);
        }
        let cancelled = Outcome::cancelled_by(uid);
        if let Some(step) = step {
            let key = StepKey { job: id, attempt: job.attempt, step };
            return self.act_on_step(key, action, cancelled);
        }
        let (hold, is_admin) = (job.hold, self.is_administrator(uid));
        match action {
            Action::Cancel => self.cancel(id, tasks, cancelled, false),
            Action::Signal { signal: SIGKILL, target } if *target != SignalTarget::BatchShell => {
                self.cancel(id, tasks, cancelled, true)
            }
            Action::Signal { .. } if job.state == JobState::Pending => return Err(Refusal::NotStarted),
            Action::Signal { signal, target } => self.signal_job(id, *signal, *target),
            Action::Hold { .. } | Action::Release if hold == Some(Hold::Admin) && !is_admin => {
                return Err(Refusal::Denied);
            }
            Action::Hold { by_user } => {
                self.hold(id, tasks, Some(if is_admin && !by_user { Hold::Admin } else { Hold::User }))
            }
            Action::Release => self.hold(id, tasks, None),
            Action::Requeue { hold } => return self.requeue(id, *hold),
            Action::Update(update) => return self.update(id, tasks, update, (!is_admin).then_some(groups)),
        }
        Ok(())
    }

    fn act_on_step(&mut self, key: StepKey, action: &Action, outcome: Outcome) -> Result<(), Refusal> {
        self.state.steps.get(&key).ok_or(Refusal::UnknownJob)?.ended.map_or(Ok(()), |_| Err(Refusal::AlreadyEnded))?;
        match action {
            // `srun` cancels its step on SIGTERM, which it gets whenever its job is ended.
            Action::Cancel if self.state.steps[&key].stop.is_some() => {}
            Action::Cancel | Action::Signal { signal: SIGKILL, .. } => {
                self.stop_step(key, Stop { outcome, at_once: true })
            }
            Action::Signal { signal, .. } => self.signal_step(key, *signal, Reach::All),
            _ => return Err(Refusal::UnknownJob),
        }
        Ok(())
    }

    fn cancel(&mut self, id: JobId, tasks: Option<IndexSet>, outcome: Outcome, at_once: bool) {
        let id = self.isolate(id, tasks);
        match self.state.jobs[&id].outcome {
            Some(settled) if settled.state != JobState::Requeued => {
                self.stop_steps(id, Stop { outcome: settled, at_once })
            }
            _ => self.end_job(id, outcome, Exit::default(), at_once),
        }
    }

    pub(super) fn signal_job(&mut self, id: JobId, signal: i32, target: SignalTarget) {
        let keys: Vec<StepKey> = self.state.running_steps(id).map(|step| step.key).collect();
        for key in keys {
            match (key.step, target) {
                (StepId::Batch, SignalTarget::BatchShell) => self.signal_step(key, signal, Reach::Leader),
                (_, SignalTarget::Everything) | (StepId::Number(_), SignalTarget::Steps) => {
                    self.signal_step(key, signal, Reach::All)
                }
                _ => {}
            }
        }
    }

    fn hold(&mut self, id: JobId, tasks: Option<IndexSet>, hold: Option<Hold>) {
        if self.state.jobs[&id].hold != hold {
            let job = self.isolate(id, tasks);
            self.record(Change::JobHeld { job, hold });
        }
    }

    fn requeue(&mut self, id: JobId, hold: bool) -> Result<(), Refusal> {
        let job = &self.state.jobs[&id];
        match job.state {
            _ if job.spec.batch.is_none() => return Err(Refusal::NotBatch),
            _ if job.spec.no_requeue => return Err(Refusal::Disabled),
            _ if job.started.is_none() => return Err(Refusal::NotStarted),
            JobState::Running => self.end_job(id, JobState::Requeued.into(), Exit::default(), false),
            JobState::Completing => return Err(Refusal::AlreadyEnded),
            _ => self.record(Change::JobRevived { job: id }),
        }
        if hold {
            self.hold(id, None, Some(Hold::User));
        }
        Ok(())
    }

    /// A client gives back its allocation.
    pub fn release(&mut self, uid: Uid, Release { job: id, exit }: Release) -> Result<(), Refusal> {
        let job = self.job_of(uid, id)?;
        if job.spec.batch.is_some() {
            return Err(Refusal::Denied);
        }
        match job.state {
            JobState::Pending => self.end_job(id, Outcome::cancelled_by(uid), Exit::default(), false),
            JobState::Running => self.end_job(id, exit.job_state().into(), exit, false),
            _ => {}
        }
        Ok(())
    }

    /// The client that holds this token has died.
    pub fn abandon(&mut self, uid: Uid, token: Token) {
        let outcome = Outcome::cancelled_by(uid);
        if let Some(key) = self.state.index.step_tokens.get(&(uid, token)) {
            // It may well have ended already.
            let _ = self.act_on_step(*key, &Action::Cancel, outcome);
        }
        let job = self.state.index.job_tokens.get(&(uid, token)).and_then(|id| self.state.jobs.get(id));
        if let Some(job) = job.filter(|job| job.outcome.is_none()) {
            self.end_job(job.id, outcome, Exit::default(), false);
        }
    }
}
