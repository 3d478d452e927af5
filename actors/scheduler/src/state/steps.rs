//! What the events of a step do to it and to its job.

use std::sync::{Arc, LazyLock};

use muster_schemas::{
    event::PartEnd,
    ids::{JobId, StepId, StepKey, Token},
    job::{Exit, Job, JobState},
    request::Share,
    step::{Step, StepSpec, Stop},
    time::Time,
};

use super::{State, index::blobs_of_step};

/// The node takes the rest from the job.
static BATCH: LazyLock<Arc<StepSpec>> =
    LazyLock::new(|| Arc::new(StepSpec { name: "batch".into(), ..StepSpec::default() }));

impl State {
    pub(super) fn start_batch_step(&mut self, at: Time, id: JobId) {
        if let Some(job) = self.jobs.get(&id).filter(|job| job.spec.batch.is_some()) {
            let key = StepKey { job: id, attempt: job.attempt, step: StepId::Batch };
            let shares = job.shares.iter().take(1).map(|share| Share { tasks: 1, ..share.clone() }).collect();
            self.start_step(at, key, Token::default(), BATCH.clone(), shares);
        }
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
        };
        if let StepId::Number(number) = key.step {
            job.steps_started = number + 1;
            self.index.step_tokens.insert((job.uid(), token), key);
        }
        self.index.use_blobs(blobs_of_step(&step));
        self.index.enter_step(&step, true);
        self.touched.steps.insert(key);
        self.steps.insert(key, step);
    }

    pub(super) fn stop_step(&mut self, key: StepKey, stop: Stop) {
        if let Some(step) = self.steps.get_mut(&key).filter(|step| step.ended.is_none()) {
            step.stop = Some(stop);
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
        if key.step != StepId::Batch && self.jobs[&key.job].derived_exit < exit {
            self.change_job(key.job, at, |job| job.derived_exit = exit);
        }
        if self.jobs[&key.job].ends_with(key.step) {
            self.change_job(key.job, at, |job| end_main_step(job, exit, end, ended));
        }
        self.finish_if_done(ended, key.job);
    }
}

fn end_main_step(job: &mut Job, exit: Exit, end: &PartEnd, ended: Time) {
    let timed_out = job.outcome.is_some_and(|outcome| outcome.state == JobState::Timeout);
    let was_in_time = timed_out && end.at.is_some() && job.deadline().is_some_and(|deadline| ended < deadline);
    if job.outcome.is_none() || was_in_time {
        let step_ran_out = !exit.is_success() && job.derived_exit == Exit::OUT_OF_MEMORY;
        job.exit = if step_ran_out { Exit::OUT_OF_MEMORY } else { exit };
        job.outcome = Some(job.exit.job_state().into());
    }
    job.state = JobState::Completing;
    job.launch_error = end.launch_error.clone();
}
