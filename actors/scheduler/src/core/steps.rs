//! Starts, signals and stops steps, and words the orders for that.

use std::collections::BTreeMap;

use muster_schemas::{
    api::{Refusal, scheduler::StartStep},
    event::Change,
    ids::{JobId, Name, StepId, StepKey, Uid},
    job::{Job, JobState, WholeJob},
    limits,
    orders::{Launch, Order, Reach, Sampling},
    step::{Series, Step, StepRequest, Stop},
};

use super::{Core, submit::check_sizes};
use crate::policy;

impl Core {
    /// Checks a request for a step once, before it may have to wait.
    pub fn check_step(&self, call: &mut StartStep) -> Result<(), Refusal> {
        check_sizes(&call.context, &call.spec)?;
        self.check_profiling(&call.spec.profiling)?;
        self.check_nodes(&mut call.spec.request.required)?;
        self.check_nodes(&mut call.spec.request.excluded)?;
        match is_sound(&call.spec.request) && !call.spec.command.is_empty() {
            true => Ok(()),
            false => Err(Refusal::Malformed("it has no command, or a count that is zero or too large".into())),
        }
    }

    pub fn start_step(&mut self, uid: Uid, call: &StartStep) -> Result<Step, Refusal> {
        if let Some(key) = self.state.index.step_tokens.get(&(uid, call.token)) {
            return Ok(self.state.steps[key].clone());
        }
        let job = self.job(call.job)?;
        match job.state {
            _ if job.uid() != uid => return Err(Refusal::Denied),
            JobState::Pending => return Err(Refusal::NotStarted),
            JobState::Running => {}
            _ => return Err(Refusal::AlreadyEnded),
        }
        let most = self.state.config.settings.max_step_count as usize;
        Refusal::check_limit("The job's number of steps", job.steps_started as usize + 1, most)?;
        let key = StepKey { job: job.id, attempt: job.attempt, step: StepId::Number(job.steps_started) };
        let mut spec = call.spec.clone();
        if job.ends_with(key.step) {
            spec.request = policy::steps::whole_allocation(job, &spec.request);
        }
        let shares = policy::steps::place(&self.state, job, &spec.request)?;
        spec.context = self.store(&call.context);
        self.record(Change::StepStarted { key, token: call.token, spec: spec.into(), shares });
        self.launch(key, None);
        Ok(self.state.steps[&key].clone())
    }

    /// Tells one of a step's nodes, or all, to start it.
    pub(super) fn launch(&mut self, key: StepKey, node: Option<&Name>) {
        let state = &self.state;
        let (job, step) = (&state.jobs[&key.job], &state.steps[&key]);
        let batch = job.spec.batch.as_ref().filter(|_| key.step == StepId::Batch);
        let cpus = |node| {
            state.index.node_numbers.get(node).map_or(0, |number| state.config.nodes[*number].resources.cpus as u32)
        };
        let launch = Launch {
            job: WholeJob(job.clone()),
            step: step.clone(),
            script: batch.map(|batch| state.blobs[&batch.script].clone()),
            context: state.blobs[&batch.map_or(step.spec.context, |batch| batch.context)].clone(),
            cluster: state.config.settings.cluster_name.clone(),
            node_cpus: step.shares.iter().map(|share| cpus(&share.node)).collect(),
            sampling: self.sampling(job, step),
            limit_memory: state.config.settings.count_memory,
        };
        let nodes: Vec<Name> =
            node.map_or_else(|| step.running_on.iter().cloned().collect(), |node| vec![node.clone()]);
        self.order(&nodes, &Order::Launch(Box::new(launch)));
    }

    fn sampling(&self, job: &Job, step: &Step) -> Sampling {
        let settings = &self.state.config.settings;
        let (of_job, of_step) = (&job.spec.profiling, &step.spec.profiling);
        let mut periods: BTreeMap<Series, u32> = settings.periods.clone();
        periods.extend(of_job.periods.iter().chain(&of_step.periods).copied());
        let task_period = periods.get(&Series::Task).copied().unwrap_or(settings.task_period());
        let series = of_step.series.as_ref().or(of_job.series.as_ref()).unwrap_or(&settings.profile_default);
        let written: BTreeMap<_, _> =
            series.iter().map(|series| (*series, periods.get(series).copied().unwrap_or(task_period))).collect();
        Sampling { task_period, written, directory: self.profile_dir().into() }
    }

    pub(super) fn profile_dir(&self) -> &std::path::Path {
        self.state.config.settings.profile_dir.as_ref().unwrap_or(&self.default_profile_dir)
    }

    fn order_step(&mut self, key: StepKey, order: &Order) {
        let nodes = self.state.steps[&key].running_on.clone();
        self.order(&nodes, order);
    }

    pub(super) fn signal_step(&mut self, key: StepKey, signal: i32, reach: Reach) {
        self.order_step(key, &Order::Signal { key, signal, reach });
    }

    pub(super) fn stop_order(&self, key: StepKey, stop: Stop) -> Order {
        Order::Stop { key, stop, grace_seconds: self.state.config.settings.kill_wait_seconds }
    }

    /// A step that is already stopping keeps its reason, but can be hurried.
    pub(super) fn stop_step(&mut self, key: StepKey, stop: Stop) {
        let stop = match self.state.steps.get(&key).filter(|step| step.ended.is_none()).map(|step| step.stop) {
            Some(None) => stop,
            Some(Some(earlier)) if stop.at_once && !earlier.at_once => Stop { at_once: true, ..earlier },
            _ => return,
        };
        self.record(Change::StepStopping { key, stop });
        self.order_step(key, &self.stop_order(key, stop));
    }

    pub(super) fn stop_steps(&mut self, job: JobId, stop: Stop) {
        let keys: Vec<StepKey> = self.state.running_steps(job).map(|step| step.key).collect();
        keys.into_iter().for_each(|key| self.stop_step(key, stop));
    }
}

fn is_sound(request: &StepRequest) -> bool {
    let counts = [request.tasks, request.tasks_per_node, request.cpus_per_task, request.nodes.map(|range| range.min)];
    counts.into_iter().flatten().all(|count| (1..=limits::TASKS).contains(&count))
        && request.tasks_per_node.is_none_or(|tasks| tasks <= limits::TASKS_PER_NODE)
        && request.nodes.is_none_or(|range| range.min <= range.max)
}
