//! Starts, signals and stops steps, and words the orders for that.

use std::collections::BTreeMap;

use itertools::Itertools;
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{StartStep, Started},
    },
    event::Change,
    ids::{JobId, Name, StepId, StepKey, Token, Uid},
    job::{Job, JobState, Jobs, Stage, WholeJob},
    limits,
    orders::{Launch, Order, Reach, Sampling},
    request::{self, Share},
    step::{Series, Step, StepRequest, StepSpec, Stop, World},
};

use super::{Core, submit::check_sizes};
use crate::policy;

impl Core {
    /// Checks a request for a step once, before it may have to wait.
    pub fn check_step(&self, call: &mut StartStep) -> Result<(), Refusal> {
        check_sizes(&[], &call.specs)?;
        call.contexts.iter().try_for_each(|context| check_sizes(context, &()))?;
        if call.specs.is_empty() || !call.specs.iter().map(|(offset, _)| offset).all_unique() {
            return Err(Refusal::Malformed("it must have one step for each component that it names".into()));
        }
        for (_, spec) in &mut call.specs {
            self.check_profiling(&spec.profiling)?;
            self.check_gres(spec.request.gres.as_deref())?;
            self.check_nodes(&mut spec.request.required)?;
            self.check_nodes(&mut spec.request.excluded)?;
            if !is_sound(&spec.request) || spec.command.is_empty() {
                return Err(Refusal::Malformed("it has no command, or a count that is zero or too large".into()));
            }
            spec.mpi.get_or_insert(self.state.config.settings.client.mpi);
            spec.streams.append = spec.streams.append.or(self.state.config.settings.append_output.then_some(true));
        }
        Ok(())
    }

    /// In the order of their ranks.
    pub(super) fn steps_of_token(&self, uid: Uid, token: Token) -> Vec<&Step> {
        let Some(key) = self.state.index.step_tokens.get(&(uid, token)) else { return Vec::new() };
        let job = &self.state.jobs[&key.job];
        let jobs = self.state.components(job).chain(job.spec.component.is_none().then_some(job));
        let steps = jobs.filter_map(|job| self.state.steps.get(&StepKey { job: job.id, ..*key }));
        steps
            .filter(|step| step.token == token)
            .sorted_by_key(|step| step.spec.world.as_ref().map(|world| world.first_rank))
            .collect()
    }

    pub fn start_step(&mut self, uid: Uid, call: &StartStep) -> Result<Started, Refusal> {
        if !self.state.index.step_tokens.contains_key(&(uid, call.token)) {
            let placed = self.place_steps(uid, call)?;
            let all: Vec<Share> =
                placed.iter().filter(|_| placed.len() > 1).flat_map(|(_, _, shares)| shares.clone()).collect();
            let steps =
                placed.iter().map(|(key, spec, shares)| (*key, spec.distribution.clone(), shares.len())).collect_vec();
            let (mut first_rank, mut first_node) = (0, 0);
            for (place, (key, mut spec, shares)) in placed.into_iter().enumerate() {
                let context =
                    self.store(&call.contexts.get(place).or(call.contexts.last()).cloned().unwrap_or_default());
                (spec.context, spec.world) = (
                    context,
                    (!all.is_empty()).then(|| World {
                        first_rank,
                        first_node,
                        shares: all.clone(),
                        steps: steps.clone(),
                    }),
                );
                (first_rank, first_node) =
                    (first_rank + request::task_count(&shares), first_node + shares.len() as u32);
                self.record(Change::StepStarted { key, token: call.token, spec: spec.into(), shares });
            }
        }
        let steps = self.steps_of_token(uid, call.token).into_iter().cloned().collect();
        Ok(Started { steps, defaults: self.state.config.settings.client.clone() })
    }

    fn place_steps(&self, uid: Uid, call: &StartStep) -> Result<Vec<(StepKey, StepSpec, Vec<Share>)>, Refusal> {
        let named = self.job(call.job)?;
        let jobs = || self.state.components(named).chain([named]);
        let number =
            jobs().map(|job| if call.is_helper { job.helpers_started } else { job.steps_started }).max().unwrap_or(0);
        let step = if call.is_helper { StepId::Helper(number) } else { StepId::Number(number) };
        Refusal::check_limit(
            "The job's number of steps",
            number as usize + 1,
            self.state.config.settings.max_step_count as usize,
        )?;
        let place = |(offset, spec): &(u32, StepSpec)| {
            let job = jobs().find(|job| job.id.0 == named.id.0 + u64::from(*offset));
            let job = job.ok_or_else(|| Refusal::Malformed(format!("job {} has no component {offset}", named.id)))?;
            match (job.state, job.stage) {
                _ if job.uid() != uid => return Err(Refusal::Denied),
                _ if let Some(site) = job.granted_to() => return Err(Refusal::Elsewhere(site.clone())),
                (JobState::Pending, _) => return Err(Refusal::NotStarted),
                (JobState::Running, Stage::Work) => {}
                (JobState::Suspended, _) if call.immediate && !job.spec.for_one_step => return Err(Refusal::Busy),
                (JobState::Running | JobState::Suspended, _) => return Err(Refusal::NotReady),
                _ => return Err(Refusal::AlreadyEnded),
            }
            let mut spec = spec.clone();
            if job.ends_with(step) {
                spec.request = policy::steps::whole_allocation(job, &spec.request);
            } else if let Some(of_job) = &job.spec.gres {
                spec.request.gres = Some(spec.request.gres.unwrap_or_default().within(of_job).into());
            }
            let shares = policy::steps::place(&self.state, &job.on_hosts(), &spec)?;
            Ok((StepKey { job: job.id, attempt: job.attempt, step }, spec, shares))
        };
        call.specs.iter().map(place).collect()
    }

    /// Tells one of a step's nodes, or all, to start it.
    pub(super) fn launch(&mut self, key: StepKey, node: Option<&Name>) {
        let (state, settings) = (&self.state, &self.state.config.settings);
        let (job, step) = (&state.jobs[&key.job], &state.steps[&key]);
        let batch = job.spec.batch.as_ref().filter(|_| key.step == StepId::Batch);
        let context = state.blobs.get(&batch.map_or(step.spec.context, |batch| batch.context));
        let for_tasks = |program: &Option<String>| program.clone().filter(|_| key.step.is_users());
        let (asked, usual) =
            (step.spec.request.gres.as_ref().and_then(|asked| asked.frequency.clone()), &settings.gpu_frequency);
        let has_frequency = (asked.is_some() || usual.is_some()) && matches!(key.step, StepId::Number(_));
        let launch = Launch {
            devices: Default::default(),
            limit_devices: settings.constrains.devices,
            gpu_frequency: has_frequency.then(|| asked.unwrap_or_default().or(usual.clone().unwrap_or_default())),
            job: WholeJob(job.clone()),
            components: Jobs(state.components(job).cloned().collect()),
            step: step.clone(),
            script: batch.map(|batch| state.blobs[&batch.script].clone()),
            context: context.cloned().unwrap_or_default(),
            cluster: settings.cluster_name.clone(),
            node_cpus: 0,
            sampling: if key.step.is_users() { self.sampling(job, step) } else { Sampling::default() },
            limit_memory: settings.count_memory && settings.constrains.memory && !key.step.is_sites(),
            task_prolog: for_tasks(&settings.programs.task_prolog),
            task_epilog: for_tasks(&settings.programs.task_epilog),
            propagated: settings.propagated.clone(),
        };
        let confines = settings.constrains.cores && job.shares.iter().all(|share| share.served_by.is_none());
        // Nodes that are alike share one encoding of it.
        let mut kinds: Vec<(_, Vec<Name>)> = Vec::new();
        for name in step.running_on.iter().filter(|_| node.is_none()).chain(node) {
            let Some(config) = state.index.node_numbers.get(name).map(|number| &state.config.nodes[*number]) else {
                continue;
            };
            let kind = (if confines { config.size().cpus as u32 } else { 0 }, config.devices.clone());
            match kinds.iter_mut().rev().take(8).find(|(known, _)| *known == kind) {
                Some((_, nodes)) => nodes.push(name.clone()),
                None => kinds.push((kind, vec![name.clone()])),
            }
        }
        let count = kinds.len();
        for (((node_cpus, devices), nodes), launch) in kinds.into_iter().zip(std::iter::repeat_n(launch, count)) {
            self.order(&nodes, &Order::Launch(Box::new(Launch { node_cpus, devices, ..launch })));
        }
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

    pub(super) fn running_keys(&self, job: JobId) -> Vec<StepKey> {
        self.state.running_steps(job).map(|step| step.key).collect()
    }

    pub(super) fn order_step(&mut self, key: StepKey, order: &Order) {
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
        self.running_keys(job).into_iter().for_each(|key| self.stop_step(key, stop));
    }
}

fn is_sound(request: &StepRequest) -> bool {
    let counts = [request.tasks, request.tasks_per_node, request.cpus_per_task, request.nodes.map(|range| range.min)];
    counts.into_iter().flatten().all(|count| (1..=limits::TASKS).contains(&count))
        && request.tasks_per_node.is_none_or(|tasks| tasks <= limits::TASKS_PER_NODE)
        && request.nodes.is_none_or(|range| range.min <= range.max)
}
