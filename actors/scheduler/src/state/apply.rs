//! What each event does to the state. Nothing here reads a clock or refuses: the checks came before.

use std::{sync::Arc, time::Duration};

use muster_schemas::{
    config::Config,
    event::{Change, Event},
    ids::{JobId, Name, StepKey, Token},
    job::{ArrayPart, Exit, Hold, Job, JobSpec, JobState, Outcome, Stage, Suspension},
    node::NodeStatus,
    text::IndexSet,
    time::Time,
};

use super::{Class, Consequence, Receipt, State, index::blobs_of_job};

const DISPLACEMENTS_KEPT: usize = 256;

impl State {
    /// How much longer than its job a submission is remembered: longer than a client retries.
    pub const RECEIPT_LIFE: Duration = Duration::from_secs(180);

    pub fn apply(&mut self, event: &Event) {
        let at = event.at;
        match &event.change {
            Change::SchedulerStarted { epoch } => {
                (self.epoch, self.paused) = (*epoch, false);
                self.node_status.values_mut().for_each(|status| status.responding = false);
                self.index.nodes.iter_mut().for_each(|node| node.usable = false);
                self.index.open.clear();
            }
            Change::Paused => self.paused = true,
            Change::Configured(file) => {
                self.configure(at, self.config.with_edits(&self.file_config, file).into());
                self.file_config = file.clone();
            }
            Change::Altered(config) => self.configure(at, config.clone()),
            Change::NodeRegistered { node, inventory } => {
                self.change_node(node, |status| {
                    (status.inventory, status.responding) = (Some(inventory.clone()), true)
                });
                let known = self.index.node_numbers.get(node).map(|number| &self.config.nodes[*number]);
                if known.is_some_and(|known| self.equipped(known).is_some()) {
                    self.configure(at, self.config.clone());
                }
            }
            Change::Hosts(change) => self.hosts.apply(at, change),
            Change::Federation(change) => self.apply_federation(at, change),
            Change::NodeSilent { node } => self.change_node(node, |status| status.responding = false),
            Change::NodeDrained { node, drain } => self.change_node(node, |status| status.drain = drain.clone()),
            Change::Stored { digest, bytes } => drop(self.blobs.insert(*digest, bytes.clone())),
            Change::JobSubmitted { job, token, spec, hold } => self.submit(at, *job, *token, spec, *hold),
            Change::ArraySplit { from, tasks, job } => self.split(at, *from, tasks, *job),
            Change::JobHeld { job, hold } => self.change_job(*job, at, |job| job.hold = *hold),
            Change::JobDeferred { job, begin } => self.change_job(*job, at, |job| job.begin = *begin),
            Change::JobDepends { job, dependency } => self.depend(at, *job, dependency),
            Change::JobUpdated { job, spec } => self.update(at, *job, spec),
            Change::JobStarted { job, partition, time_limit, shares, priority, billing } => {
                let overtime = self
                    .config
                    .partition(partition)
                    .and_then(|partition| partition.overtime)
                    .or(self.config.settings.overtime);
                self.change_state(*job, at, |job| {
                    (job.overtime, job.priority, job.billing) = (overtime, *priority, *billing);
                    (job.state, job.started) = (JobState::Running, Some(at));
                    job.array.iter_mut().for_each(|part| part.is_folded = false);
                    (job.partition, job.time_limit, job.shares) =
                        (Some(partition.clone()), *time_limit, shares.clone());
                });
                let stage = if self.config.settings.programs.controller_prolog.is_empty() {
                    Stage::Prolog
                } else {
                    Stage::ControllerProlog
                };
                self.enter_stage(at, *job, stage);
                self.tell_dependents(at, *job);
            }
            Change::ControllerProgramEnded { job } => {
                let is_ending = self.jobs.get(job).is_some_and(|job| job.stage == Stage::ControllerEpilog);
                self.enter_stage(at, *job, if is_ending { Stage::Over } else { Stage::Prolog })
            }
            Change::JobDisplaced { job, by } => {
                for id in [*job, *by] {
                    self.change_job(id, at, |own| {
                        own.displacements.drain(..own.displacements.len().saturating_sub(DISPLACEMENTS_KEPT - 1));
                        own.displacements.push((at, *job, *by));
                    });
                }
            }
            Change::AlarmRang { job, alarm } => self.change_job(*job, at, |job| job.rung.push(*alarm)),
            Change::JobSuspended { job, cause } => self.suspend(at, *job, *cause),
            Change::JobPreempted { job, until, state } => {
                self.change_job(*job, at, |job| job.preempted = Some((at, *until, *state)))
            }
            Change::AccountsEdited { token, edits } => {
                self.last_change = Some(*token);
                self.reprice(at, |state| Arc::make_mut(&mut state.accounts).apply(edits));
                if self.config.has_limits() {
                    self.rebuild_index();
                }
            }
            Change::UsageReset(whose) => self.reset_usage(at, whose),
            Change::ReservationSet { token, reservation } => {
                let is_new = self.reservations.insert(reservation.name.clone(), *reservation.clone()).is_none();
                (self.last_change, self.last_reservation) =
                    (Some(*token), (self.last_reservation.0 + u32::from(is_new), reservation.name.clone()));
                self.index.enter_reservations(self.reservations.values());
            }
            Change::ReservationRemoved { name } => {
                self.reservations.remove(name);
                self.index.enter_reservations(self.reservations.values());
            }
            Change::JobShrank { job, shares } => self.shrink(at, *job, shares),
            Change::JobEnding { job, outcome, exit } => self.settle(at, *job, *outcome, *exit),
            Change::JobRevived { job } => {
                // If it ended in this very batch, accounting has yet to hear of that.
                self.touched.requeued.extend(self.jobs.get(job).filter(|_| self.touched.jobs.contains(job)).cloned());
                self.change_state(*job, at, |job| *job = next_attempt(job, at));
            }
            Change::StepLimited { key, time_limit } => {
                self.change_step(*key, |step| Arc::make_mut(&mut step.spec).time_limit = *time_limit)
            }
            Change::TriggerSet(trigger) => {
                self.last_trigger = self.last_trigger.max(trigger.id);
                self.triggers.insert(trigger.id, trigger.clone());
            }
            Change::TriggerCleared { id } => _ = self.triggers.remove(id),
            Change::CrontabSet { user, text } if text.is_empty() => _ = self.crontabs.remove(user),
            Change::CrontabSet { user, text } => _ = self.crontabs.insert(*user, text.clone()),
            Change::StepStarted { key, token, spec, shares } => {
                self.start_step(at, *key, *token, spec.clone(), shares.clone())
            }
            Change::StepStopping { key, stop } => self.change_step(*key, |step| step.stop = Some(*stop)),
            Change::PartEnded { key, node, end } => self.end_part(at, *key, node, end),
            Change::IdsTaken { highest } => self.last_job = self.last_job.max(*highest),
            Change::Noted => {}
            Change::Forgot { ended_by } => self.forget(at, *ended_by),
        }
    }

    /// For a change that may be one of the job's state, which the feed then tells of.
    pub(super) fn change_state(&mut self, id: JobId, at: Time, change: impl FnOnce(&mut Job)) {
        let before = self.jobs.get(&id).map(|job| job.state);
        self.change_job(id, at, change);
        if let Some(job) = self.jobs.get(&id).filter(|job| Some(job.state) != before && !job.is_copy()) {
            self.feed.add(job, at);
            // One that is pending again is told of when it is given back.
            if !matches!(job.state, JobState::Pending | JobState::Completing | JobState::Requeued) {
                self.federation.post_news(job, None);
            }
        }
    }

    fn configure(&mut self, at: Time, mut config: Arc<Config>) {
        self.equip(&mut config);
        self.reprice(at, |state| state.config = config);
        self.rebuild_index();
        self.node_status.retain(|name, _| self.index.node_numbers.contains_key(name));
    }

    fn change_node(&mut self, name: &Name, change: impl FnOnce(&mut NodeStatus)) {
        change(self.node_status.entry(name.clone()).or_default());
        let config = self.config.clone();
        let served = self.index.served.get(name).into_iter().flatten();
        for number in served.chain(self.index.node_numbers.get(name)).copied().collect::<Vec<_>>() {
            self.index.nodes[number].usable = self.is_usable(&config.nodes[number]);
            self.index.review_openness(number);
        }
    }

    fn submit(&mut self, at: Time, id: JobId, token: Token, spec: &Arc<JobSpec>, hold: Option<Hold>) {
        if spec.component.is_none_or(|component| component.offset == 0) {
            self.receipts.push_back(Receipt { at, uid: spec.owner.uid, token, job: id });
            self.index.job_tokens.insert((spec.owner.uid, token), id);
        }
        let array =
            spec.array.as_ref().map(|whole| ArrayPart { array: id, tasks: whole.tasks.clone(), is_folded: true });
        // The first of its class is likely to have an equal spec, and a million jobs should not each have their own.
        let equal = self
            .index
            .ready
            .get_key_value(&Class(spec.clone()))
            .map(|(class, _)| &class.0)
            .filter(|other| *other == spec);
        let mut job = Job { id, spec: equal.unwrap_or(spec).clone(), array, hold, submitted: at, ..Job::default() };
        self.review_eligibility(&mut job, at);
        self.feed.add(&job, at);
        self.insert(job);
    }

    fn update(&mut self, at: Time, id: JobId, spec: &Arc<JobSpec>) {
        self.jobs.get(&id).filter(|job| job.is_offered()).into_iter().for_each(|job| self.federation.post_offer(job));
        let mut is_renamed = false;
        self.change_job(id, at, |job| {
            if job.started.is_some() && spec.time_limit != job.spec.time_limit {
                (job.time_limit, job.rung) = (spec.time_limit.unwrap_or(job.time_limit), Vec::new());
            }
            is_renamed = std::mem::replace(&mut job.spec, spec.clone()).name != spec.name;
        });
        if let Some(job) = self.jobs.get(&id).filter(|job| job.is_guest())
            && matches!(job.state, JobState::Running | JobState::Suspended)
        {
            let labels = muster_schemas::federation::Labels { name: spec.name.clone(), comment: spec.comment.clone() };
            self.federation.post_news(job, Some(labels));
        }
        if is_renamed {
            self.review_singletons(at, spec.owner.uid);
        }
    }

    pub(super) fn insert(&mut self, job: Job) {
        if job.origin().is_none() {
            self.last_job = job.id;
        }
        self.index.enter_job(&job, true);
        self.index.use_blobs(blobs_of_job(&job));
        self.touched.jobs.insert(job.id);
        self.jobs.insert(job);
    }

    fn split(&mut self, at: Time, from: JobId, tasks: &IndexSet, id: JobId) {
        let mut split = None;
        self.change_job(from, at, |job| {
            let mut rest = job.array.take();
            rest.iter_mut().for_each(|part| part.tasks.remove_all(tasks));
            let array = rest.as_ref().map(|part| ArrayPart {
                array: part.array,
                tasks: tasks.clone(),
                is_folded: tasks.len() > 1,
            });
            let displacements = std::mem::take(&mut job.displacements);
            split = Some(Job { id, array, displacements, abroad: None, ..job.clone() });
            job.array = rest;
        });
        split.into_iter().for_each(|job| self.insert(job));
    }

    fn suspend(&mut self, at: Time, id: JobId, cause: Option<Suspension>) {
        let is_suspended = cause.is_some();
        self.note_pause(at, id);
        self.change_state(id, at, |job| {
            job.state = if is_suspended { JobState::Suspended } else { JobState::Running };
            job.pauses.set(is_suspended, at);
            job.suspension = cause;
        });
        for key in self.running_steps(id).map(|step| step.key).collect::<Vec<_>>() {
            self.change_step(key, |step| step.pauses.set(is_suspended, at));
            self.touched.steps.insert(key);
        }
    }

    pub(super) fn settle(&mut self, at: Time, id: JobId, outcome: Outcome, exit: Exit) {
        let Some(job) = self.jobs.get(&id) else { return };
        let decides = job.leader() == id || job.started.is_none();
        let component = job.spec.component.filter(|_| decides);
        self.touched
            .consequences
            .extend(component.map(|component| Consequence::ComponentSettled(component, outcome, exit)));
        if job.state == JobState::Suspended {
            self.suspend(at, id, None);
        }
        self.change_state(id, at, |job| {
            (job.outcome, job.exit) = (Some(outcome), exit);
            if job.state == JobState::Running {
                job.state = JobState::Completing;
            }
        });
        self.finish_if_done(at, id);
    }

    /// Ends a job whose outcome is settled, once its last step and its epilog have gone.
    pub(super) fn finish_if_done(&mut self, at: Time, id: JobId) {
        let outcome = self.jobs.get(&id).filter(|job| !job.state.is_final()).and_then(|job| job.outcome);
        let Some(outcome) = outcome.filter(|_| self.running_work(id).next().is_none()) else { return };
        let (job, programs) = (&self.jobs[&id], &self.config.settings.programs);
        let epilogs = [(Stage::Epilog, &programs.epilog), (Stage::ControllerEpilog, &programs.controller_epilog)];
        let next = epilogs
            .into_iter()
            .find(|(stage, programs)| job.stage < *stage && !programs.is_empty())
            .map(|(stage, _)| stage);
        if let Some(stage) = next.filter(|_| job.started.is_some()) {
            return self.enter_stage(at, id, stage);
        }
        if job.stage == Stage::ControllerEpilog {
            return;
        } else if job.spec.recurrence.is_some() {
            self.touched.consequences.push_back(Consequence::AttemptEnded(job.clone().into()));
        }
        let run = job.started.map(|_| (job.spec.clone(), job.run_seconds(at)));
        run.into_iter().for_each(|(spec, seconds)| self.learn(&spec, seconds, at));
        let mut attempt = None;
        self.change_state(id, at, |job| (job.state, job.ended, job.dependency) = (outcome.state, Some(at), None));
        if outcome.state == JobState::Requeued {
            self.change_state(id, at, |job| attempt = Some(std::mem::replace(job, next_attempt(job, at))));
        }
        match attempt {
            Some(attempt) => self.touched.requeued.push(attempt),
            None => self.tell_dependents(at, id),
        }
    }

    pub(super) fn remove(&mut self, id: JobId) -> Option<Box<Job>> {
        let job = self.jobs.remove(&id)?;
        self.index.enter_job(&job, false);
        self.release_blobs(blobs_of_job(&job));
        for (_, step) in self.steps.extract_if(StepKey::all_of(id), |_, _| true) {
            self.index.step_tokens.remove(&(job.uid(), step.token));
        }
        if job.is_claim() {
            self.touched.freed.extend(self.index.places_of(&job).map(|(number, _)| number));
        }
        Some(job)
    }

    fn forget(&mut self, at: Time, ended_by: Time) {
        while let Some(&(_, id)) = self.index.ended.first().filter(|(ended, _)| *ended <= ended_by) {
            let Some(job) = self.remove(id) else { break };
            if job.origin().is_none() {
                self.remember_outcome(&job);
            }
        }
        while let Some(receipt) = self.receipts.pop_front_if(|receipt| receipt.at + Self::RECEIPT_LIFE <= ended_by) {
            match self.jobs.get(&receipt.job).filter(|job| job.spec.batch.is_none() && !job.state.is_final()) {
                Some(_) => self.receipts.push_back(Receipt { at, ..receipt }),
                None => _ = self.index.job_tokens.remove(&(receipt.uid, receipt.token)),
            }
        }
    }

    fn remember_outcome(&mut self, job: &Job) {
        let family = job.family();
        if job.state != JobState::Completed {
            self.failures.add_job(job.id);
            job.array.iter().for_each(|part| self.failures.add_tasks(part));
            let worst = self.worst_forgotten.entry(family).or_insert((job.state, job.exit));
            if job.exit > worst.1 {
                *worst = (job.state, job.exit);
            }
        }
        if !self.index.arrays.contains_key(&family) {
            self.worst_forgotten.remove(&family);
        }
    }
}

fn next_attempt(job: &Job, at: Time) -> Job {
    let (spec, array) = (job.spec.clone(), job.array.clone());
    Job {
        id: job.id,
        spec,
        array,
        attempt: job.attempt + 1,
        hold: job.hold,
        submitted: at,
        displacements: job.displacements.clone(),
        abroad: job.abroad.clone().filter(|_| job.is_guest()),
        ..Job::default()
    }
}
