//! Cancel, signal, hold, release, requeue and update.

use std::collections::BTreeSet;

use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Action, Control, Release, SignalTarget},
    },
    event::Change,
    ids::{JobId, Name, Selector, StepId, StepKey, Token, Uid},
    job::{Exit, Hold, JobState, Outcome, Stage, Suspension},
    orders::{Order, Reach},
    step::Stop,
    text::IndexSet,
};
use nix::libc::SIGKILL;

use super::{
    Core,
    matching::{better_informed, matcher, selected},
};

const NOTICE_CHARACTERS: usize = 4096;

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
            let is_admin = self.is_operator(uid) || !filter.accounts.is_empty() || !filter.users.is_empty();
            let live = self.state.jobs.values().filter(|job| !job.state.is_final() && (is_admin || job.uid() == uid));
            let ids: Vec<JobId> = live.filter(|job| matches(job)).map(|job| job.id).collect();
            // A filter means "those that this applies to".
            ids.into_iter().for_each(|id| drop(self.act(uid, groups, id, None, None, &action)));
            return Vec::new();
        }
        let mut failures = Vec::new();
        for selector in &filter.jobs {
            let found: Vec<_> = selected(&self.state, selector)
                .filter(|(job, _)| !job.is_copy())
                .map(|(job, tasks)| (job.id, tasks, matches(job)))
                .collect();
            // An owner has the origin see to all of an array. This site's operators have a say only in what runs here.
            let is_mine = |(id, ..): &(JobId, _, _)| self.state.jobs[id].uid() == uid;
            let origin = better_informed(&self.state, selector)
                .filter(|_| found.iter().all(is_mine) && !filter.is_referred)
                .cloned();
            // A job can be cancelled twice, and this site's part of it even while the origin is silent.
            let acts_here = origin.is_none() || action == Action::Cancel;
            let mut refusal = found.is_empty().then(|| match self.job(selector.job).err() {
                Some(Refusal::Elsewhere(_)) => Refusal::NotStarted,
                other => other.unwrap_or(Refusal::UnknownJob),
            });
            let (mut succeeded, mut referrals) = (false, BTreeSet::from_iter(origin.clone()));
            for (id, tasks, _) in found.into_iter().filter(|(.., matches)| *matches && acts_here) {
                match self.act(uid, groups, id, tasks, selector.step, &action) {
                    Ok(()) => succeeded = true,
                    Err(Refusal::Elsewhere(site)) => succeeded |= referrals.insert(site),
                    Err(why) => refusal = refusal.filter(|_| why == Refusal::AlreadyEnded).or(Some(why)),
                }
            }
            // Of an array, some tasks will always have ended or not started.
            let is_expected = |why: &Refusal| {
                succeeded
                    && matches!(
                        why,
                        Refusal::AlreadyEnded
                            | Refusal::NotStarted
                            | Refusal::NotPending
                            | Refusal::OnlyComponent
                            | Refusal::UnknownJob
                    )
            };
            let refusal = refusal.filter(|why| origin.is_none() && !is_expected(why));
            let referrals = referrals.into_iter().map(Refusal::Elsewhere);
            failures.extend(refusal.into_iter().chain(referrals).map(|why| (selector.clone(), why)));
        }
        failures
    }

    pub(super) fn act(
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
        } else if let Some(origin) = job.origin().filter(|_| job.state.is_final()) {
            // Its next attempt needs a grant.
            return Err(Refusal::Elsewhere(origin.clone()));
        } else if let Some(followed) = self.follow(uid, id, step, action) {
            return followed;
        }
        let job = &self.state.jobs[&id];
        let cancelled = Outcome::cancelled_by(uid);
        if let Some(step) = step {
            let key = StepKey { job: id, attempt: job.attempt, step };
            return self.act_on_step(key, action, cancelled);
        }
        let (hold, is_admin) = (job.hold, self.is_operator(uid));
        match action {
            Action::Cancel if job.state == JobState::Pending && job.leader() != id => {
                return Err(Refusal::OnlyComponent);
            }
            Action::Cancel => self.cancel(id, tasks, cancelled, false),
            Action::Suspend | Action::Yield | Action::Resume if !is_admin => return Err(Refusal::Denied),
            Action::Suspend if job.has_yielded() => return self.suspend(id, Some(Suspension::OrderedToYield)),
            Action::Suspend => return self.suspend(id, Some(Suspension::Ordered)),
            Action::Yield => return self.suspend(id, Some(Suspension::OrderedToYield)),
            Action::Resume if job.has_yielded() => return self.suspend(id, Some(Suspension::Yielded)),
            // Its CPUs are another job's.
            Action::Resume if job.suspension.is_some_and(|cause| cause != Suspension::Ordered) => {
                return Err(Refusal::Disabled);
            }
            Action::Resume => return self.suspend(id, None),
            Action::Notify(_) if job.state == JobState::Pending => return Err(Refusal::NotStarted),
            Action::Notify(text) => self.notify(id, text),
            Action::Signal { signal: SIGKILL, target } if *target != SignalTarget::BatchShell => {
                self.cancel(id, tasks, cancelled, true)
            }
            Action::Signal { .. } if job.state == JobState::Pending => return Err(Refusal::NotStarted),
            Action::Signal { signal, target } => self.signal_job(id, *signal, *target),
            Action::Requeue { hold: Some(Hold::Admin) } if !is_admin => return Err(Refusal::Denied),
            Action::Hold { .. } | Action::Release | Action::Requeue { .. }
                if matches!(hold, Some(Hold::Admin | Hold::SilentNode)) && !is_admin =>
            {
                return Err(Refusal::Denied);
            }
            Action::Hold { by_user } => {
                self.hold(id, tasks, Some(if is_admin && !by_user { Hold::Admin } else { Hold::User }))
            }
            Action::Release => self.hold(id, tasks, None),
            Action::Spare(site) => return self.spare(id, tasks, site),
            Action::Requeue { hold } => return self.requeue(id, *hold),
            // Otherwise one could have another user's job write over that user's files.
            Action::Update(update)
                if update.while_pending.names_files() && job.uid() != uid && !self.is_superuser(uid) =>
            {
                return Err(Refusal::Denied);
            }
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
            Action::Update(update) => {
                let present = self.state.steps[&key].spec.time_limit;
                let time_limit = super::update::new_limit(update, Some(present))?.ok_or(Refusal::UnknownJob)?;
                self.record(Change::StepLimited { key, time_limit });
            }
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
        for key in self.running_keys(id) {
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
            if hold.is_none() {
                self.ask_sites_again(job);
            }
        }
    }

    pub(super) fn suspend(&mut self, id: JobId, cause: Option<Suspension>) -> Result<(), Refusal> {
        let (job, is_suspended) = (&self.state.jobs[&id], cause.is_some());
        match (job.state, is_suspended) {
            (JobState::Pending, _) => return Err(Refusal::NotStarted),
            (JobState::Completing, _) => return Err(Refusal::AlreadyEnded),
            (JobState::Running, false) => return Err(Refusal::NotSuspended),
            (JobState::Running, true) if job.stage != Stage::Work => return Err(Refusal::NotStarted),
            (JobState::Suspended, true) if job.suspension == cause => return Ok(()),
            _ => self.record(Change::JobSuspended { job: id, cause }),
        }
        for key in self.running_keys(id) {
            self.order_step(key, &Order::Freeze { key, is_frozen: is_suspended });
        }
        Ok(())
    }

    /// Through its script, or else its first step.
    fn notify(&mut self, id: JobId, text: &str) {
        let first = self.state.running_steps(id).find(|step| step.key.step.is_users());
        if let Some(step) = first {
            let (key, node) = (step.key, step.running_on.first().cloned());
            self.order(&node, &Order::Notify { key, text: text.chars().take(NOTICE_CHARACTERS).collect() });
        }
    }

    pub(super) fn requeue(&mut self, id: JobId, hold: Option<Hold>) -> Result<(), Refusal> {
        let job = &self.state.jobs[&id];
        let ids: Vec<JobId> = [id].into_iter().chain(job.followers()).collect();
        let is_over = |id| self.state.jobs.get(id).is_some_and(|job| job.state.is_final());
        match job.state {
            _ if job.leader() != id => return Err(Refusal::OnlyComponent),
            _ if job.spec.batch.is_none() => return Err(Refusal::NotBatch),
            _ if !job.spec.may_requeue() => return Err(Refusal::Disabled),
            JobState::Pending if let Some(recurrence) = &job.spec.recurrence => {
                let begin = recurrence.next_after(job.begin.unwrap_or(self.now), &self.zone);
                self.record(Change::JobDeferred { job: id, begin });
            }
            _ if job.started.is_none() => return Err(Refusal::NotStarted),
            JobState::Running | JobState::Suspended
                if ids.iter().all(|id| self.state.jobs.get(id).is_some_and(|job| job.outcome.is_none())) =>
            {
                self.end_job(id, JobState::Requeued.into(), Exit::default(), false)
            }
            _ if ids.iter().all(is_over) => ids.iter().for_each(|job| self.record(Change::JobRevived { job: *job })),
            _ => return Err(Refusal::AlreadyEnded),
        }
        ids.into_iter().filter(|_| hold.is_some()).for_each(|id| self.hold(id, None, hold));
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
            JobState::Running | JobState::Suspended => self.end_job(id, exit.job_state().into(), exit, false),
            _ => {}
        }
        Ok(())
    }

    /// The client that holds this token has died.
    pub fn abandon(&mut self, uid: Uid, token: Token) {
        let outcome = Outcome::cancelled_by(uid);
        for key in self.steps_of_token(uid, token).iter().map(|step| step.key).collect::<Vec<_>>() {
            // It may well have ended already.
            let _ = self.act_on_step(key, &Action::Cancel, outcome);
        }
        let job = self.state.index.job_tokens.get(&(uid, token)).and_then(|id| self.state.jobs.get(id));
        let ids: Vec<JobId> =
            job.into_iter().flat_map(|job| self.state.components(job).chain([job])).map(|job| job.id).collect();
        for id in ids {
            if self.state.jobs[&id].outcome.is_none() {
                self.end_job(id, outcome, Exit::default(), false);
            }
        }
    }
}
