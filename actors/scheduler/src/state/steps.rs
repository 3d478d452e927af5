//! What the events of a step do to it and to its job.

use std::sync::{Arc, LazyLock};

use muster_schemas::{
    errand,
    event::PartEnd,
    ids::{JobId, StepId, StepKey, Token},
    job::{Exit, Hold, JobState, Stage},
    request::Share,
    step::{Step, StepSpec},
    text::IndexSet,
    time::{Pauses, Time, TimeLimit},
};

use super::{Consequence, State, index::blobs_of_step};

/// The node takes the rest from the job.
static BATCH: LazyLock<Arc<StepSpec>> =
    LazyLock::new(|| Arc::new(StepSpec { name: "batch".into(), ..StepSpec::default() }));

impl State {
    /// Starts what the job runs next. It passes over a prolog that the site does not have.
    pub(super) fn enter_stage(&mut self, at: Time, id: JobId, stage: Stage) {
        let config = self.config.clone();
        let programs = &config.settings.programs;
        let stage = if stage == Stage::Prolog && programs.prolog.is_empty() { Stage::Work } else { stage };
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.stage = stage;
        self.touched.jobs.insert(id);
        let of_site = |programs: &[String], timeout_seconds: u32| {
            Arc::new(StepSpec {
                command: errand::in_turn(programs).into_iter().map(Into::into).collect(),
                work_dir: "/".into(),
                time_limit: Some(timeout_seconds.into())
                    .filter(|seconds| *seconds > 0)
                    .map_or(TimeLimit::Unlimited, TimeLimit::Seconds),
                ..StepSpec::default()
            })
        };
        let (step, spec, nodes) = match stage {
            Stage::Prolog => (StepId::Prolog, of_site(&programs.prolog, programs.prolog_seconds), usize::MAX),
            Stage::Epilog => (StepId::Epilog, of_site(&programs.epilog, programs.epilog_seconds), usize::MAX),
            Stage::Work if job.spec.batch.is_some() => (StepId::Batch, BATCH.clone(), 1),
            Stage::ControllerEpilog => return self.touched.consequences.push_back(Consequence::AwaitsController(id)),
            Stage::Over => return self.finish_if_done(at, id),
            Stage::Work | Stage::ControllerProlog => return,
        };
        let key = StepKey { job: id, attempt: job.attempt, step };
        let shares =
            job.on_hosts().shares.iter().take(nodes).map(|share| Share { tasks: 1, ..share.clone() }).collect();
        self.start_step(at, key, Token::default(), spec, shares);
    }

    pub(super) fn start_step(&mut self, at: Time, key: StepKey, token: Token, spec: Arc<StepSpec>, shares: Vec<Share>) {
        let Some(job) = self.jobs.get_mut(&key.job) else { return };
        let running_on = shares.iter().map(|share| share.node.clone()).collect();
        let step = Step {
            key,
            spec,
            token,
            shares,
            started: at,
            ended: None,
            running_on,
            stop: None,
            exit: Exit::default(),
            usage: None,
            pauses: Pauses::default(),
        };
        match key.step {
            StepId::Number(number) => job.steps_started = number + 1,
            StepId::Helper(number) => job.helpers_started = number + 1,
            _ => {}
        }
        if key.step.has_client() {
            self.index.step_tokens.insert((job.uid(), token), key);
        }
        self.touched.consequences.push_back(Consequence::StepBegan(key));
        self.index.use_blobs(blobs_of_step(&step));
        self.index.enter_step(&step, true);
        self.touched.steps.insert(key);
        self.steps.insert(key, step);
    }

    pub(super) fn change_step(&mut self, key: StepKey, change: impl FnOnce(&mut Step)) {
        if let Some(step) = self.steps.get_mut(&key).filter(|step| step.ended.is_none()) {
            self.index.enter_step(step, false);
            change(step);
            self.index.enter_step(step, true);
        }
    }

    pub(super) fn end_part(&mut self, at: Time, key: StepKey, node: &str, end: &PartEnd) {
        let Some(step) = self.steps.get_mut(&key) else { return };
        if let Some(node) = self.index.node_mut(node) {
            node.parts.remove(&key);
        }
        if !step.running_on.remove(node) {
            return;
        }
        step.exit = step.exit.max(end.exit);
        if let Some(usage) = &end.usage {
            step.usage.get_or_insert_default().merge(usage);
        }
        if !step.running_on.is_empty() {
            return;
        }
        // The node's word counts: the report may have waited out an outage.
        let ended = end.at.unwrap_or(at).min(at).max(step.started);
        step.ended = Some(ended);
        let (exit, blobs) = (step.exit, blobs_of_step(step));
        self.index.enter_step(step, false);
        self.release_blobs(blobs);
        self.touched.steps.insert(key);
        let job = &self.jobs[&key.job];
        match key.step {
            StepId::Prolog if job.outcome.is_none() => self.enter_stage(at, key.job, Stage::Work),
            StepId::Number(_) if job.derived_exit < exit => self.change_job(key.job, at, |job| job.derived_exit = exit),
            _ => {}
        }
        if self.jobs[&key.job].ends_with(key.step) {
            self.end_main_step(at, key.job, exit, end, ended);
        }
        self.finish_if_done(ended, key.job);
    }

    fn end_main_step(&mut self, at: Time, id: JobId, exit: Exit, end: &PartEnd, ended: Time) {
        let (config, mut consequence) = (self.config.clone(), None);
        self.change_state(id, at, |job| {
            let timed_out = job.outcome.is_some_and(|outcome| outcome.state == JobState::Timeout);
            let was_in_time = timed_out
                && end.at.is_some()
                && job.deadline().is_some_and(|deadline| ended < deadline && deadline <= at);
            if job.outcome.is_none() || was_in_time {
                let step_ran_out = !exit.is_success() && job.derived_exit == Exit::OUT_OF_MEMORY;
                job.exit = if step_ran_out { Exit::OUT_OF_MEMORY } else { exit };
                let may_requeue = job.spec.can_run_again() && exit.signal == 0;
                let is_among = |codes: &IndexSet| may_requeue && codes.contains(exit.code.into());
                let (is_requeued, is_held) =
                    (is_among(&config.settings.requeue_exits), is_among(&config.settings.hold_exits));
                let own = if is_requeued || is_held { JobState::Requeued } else { job.exit.job_state() };
                let outcome = job.preempted.map_or(own, |(.., state)| state).into();
                (job.outcome, job.hold) = (Some(outcome), job.hold.or(is_held.then_some(Hold::SpecialExit)));
                // The components of `srun`'s own job each end with their own step.
                let component = job.spec.component.filter(|_| job.spec.batch.is_some());
                consequence = component.map(|component| Consequence::ComponentSettled(component, outcome, job.exit));
            }
            job.pauses.set(false, at);
            (job.state, job.suspension, job.launch_error) = (JobState::Completing, None, end.launch_error.clone());
        });
        self.touched.consequences.extend(consequence);
    }
}
