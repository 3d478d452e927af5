//! Look-ups that follow from the state. They are never stored: [`State::rebuild_index`] makes them
//! anew, and [`State::change_job`] keeps them in step.

use std::{
    cmp::{Ordering, Reverse},
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use muster_schemas::{
    config::NodeConfig,
    ids::{Digest, JobId, Name, StepKey, Token, Uid},
    job::{Alarm, Job, JobSpec, JobState, Occasion},
    request::{Share, Tenure},
    step::Step,
    time::Time,
};

use super::{Room, State};

/// A node's memory where it is not counted: more than any jobs can ask for.
const BOUNDLESS: u64 = u64::MAX / 2;

#[derive(Debug, Default, PartialEq)]
pub struct Index {
    /// In the order of the configuration's nodes.
    pub nodes: Vec<NodeEntry>,
    pub node_numbers: HashMap<Name, usize>,
    /// Each partition's nodes, in the order in which they are tried.
    pub partition_nodes: HashMap<Name, Vec<usize>>,
    /// The pending jobs that wait for nothing but resources.
    pub ready: BTreeMap<Class, BTreeSet<Rank>>,
    pub job_timers: BTreeSet<(Time, JobId)>,
    pub step_timers: BTreeSet<(Time, StepKey)>,
    pub ended: BTreeSet<(Time, JobId)>,
    pub holding_resources: BTreeSet<JobId>,
    pub arrays: HashMap<JobId, ArrayEntry>,
    pub running_steps: BTreeSet<StepKey>,
    pub job_tokens: HashMap<(Uid, Token), JobId>,
    pub step_tokens: HashMap<(Uid, Token), StepKey>,
    pub blob_users: HashMap<Digest, u32>,
    /// Each job that is waited for, with one that waits.
    pub dependents: BTreeSet<(JobId, JobId)>,
    pub singletons: BTreeSet<JobId>,
}

#[derive(Debug, PartialEq)]
pub struct NodeEntry {
    pub room: Room,
    /// Those that have a share of it.
    pub jobs: BTreeSet<JobId>,
    /// How many of these keep it for their owner.
    pub private_jobs: u32,
    /// It may be given new jobs.
    pub usable: bool,
    pub parts: BTreeSet<StepKey>,
}

/// Counts of an array's records in memory.
#[derive(Debug, Default, PartialEq)]
pub struct ArrayEntry {
    pub members: BTreeSet<JobId>,
    pub pending: u32,
    pub running: u32,
    pub failed: u32,
}

/// Jobs that the same nodes would suit. If one cannot start, none behind it can.
#[derive(Clone, Debug)]
pub struct Class(pub Arc<JobSpec>);

impl Ord for Class {
    fn cmp(&self, other: &Self) -> Ordering {
        let (ours, theirs) = (&self.0, &other.0);
        if Arc::ptr_eq(ours, theirs) {
            return Ordering::Equal;
        }
        fn key(spec: &JobSpec) -> impl Ord {
            (&spec.request, &spec.partitions, spec.time_limit, spec.component, spec.owner.uid)
        }
        key(ours).cmp(&key(theirs))
    }
}

impl PartialOrd for Class {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Class {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Class {}

/// A job's place in the queue; lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    priority: Reverse<u32>,
    family: JobId,
    first_task: u32,
    pub job: JobId,
}

impl Rank {
    fn of(job: &Job) -> Self {
        let first_task = job.array.as_ref().and_then(|part| part.tasks.first()).unwrap_or(0);
        Self { priority: Reverse(job.priority()), family: job.family(), first_task, job: job.id }
    }
}

pub(super) fn is_ready(job: &Job) -> bool {
    job.state == JobState::Pending && job.hold.is_none() && job.dependency.is_none() && job.begin.is_none()
}

/// What must be done about a job because its dependency can no longer be met: its owner is told, or it is ended.
pub fn hopelessness(job: &Job) -> Option<Option<Alarm>> {
    job.dependency.as_ref().filter(|wait| wait.is_hopeless())?;
    let wants_mail = job.spec.mail.as_ref().is_some_and(|mail| mail.occasions.contains(&Occasion::HopelessDependency));
    let alarm = (wants_mail && !job.rung.contains(&Alarm::Hopeless)).then_some(Alarm::Hopeless);
    (alarm.is_some() || job.spec.cancel_if_hopeless == Some(true)).then_some(alarm)
}

/// When the scheduler must next look at a job, whatever else happens.
fn due(job: &Job) -> Option<Time> {
    match job.state {
        JobState::Pending if hopelessness(job).is_some() => Some(Time::default()),
        JobState::Pending => job.begin.into_iter().chain(job.spec.latest_start()).min(),
        JobState::Running => job.next_alarm().map(|(due, _)| due),
        _ => None,
    }
}

fn include<T: Ord>(set: &mut BTreeSet<T>, value: T, present: bool) {
    if present {
        set.insert(value);
    } else {
        set.remove(&value);
    }
}

impl Index {
    /// Enters a job as it stands, or takes it out.
    pub(super) fn enter_job(&mut self, job: &Job, present: bool) {
        if is_ready(job) && job.leader() == job.id {
            let class = Class(job.spec.clone());
            let queue = self.ready.entry(class.clone()).or_default();
            include(queue, Rank::of(job), present);
            if queue.is_empty() {
                self.ready.remove(&class);
            }
        }
        if let Some(due) = due(job) {
            include(&mut self.job_timers, (due, job.id), present);
        }
        if let Some(ended) = job.ended {
            include(&mut self.ended, (ended, job.id), present);
        }
        if job.state.holds_resources() {
            include(&mut self.holding_resources, job.id, present);
            job.shares.iter().for_each(|share| self.enter_share(job, share, present));
        }
        if let Some(dependency) = &job.dependency {
            for condition in &dependency.conditions {
                include(&mut self.dependents, (condition.job, job.id), present);
            }
            include(&mut self.singletons, job.id, present && dependency.singleton);
        }
        if let Some(part) = &job.array {
            let array = self.arrays.entry(part.array).or_default();
            include(&mut array.members, job.id, present);
            let count = match job.state {
                JobState::Pending => &mut array.pending,
                state if state.holds_resources() => &mut array.running,
                JobState::Completed => &mut 0,
                _ => &mut array.failed,
            };
            *count = if present { *count + 1 } else { count.saturating_sub(1) };
            if array.members.is_empty() {
                self.arrays.remove(&part.array);
            }
        }
    }

    fn enter_share(&mut self, job: &Job, share: &Share, present: bool) {
        let Some(node) = self.node_mut(&share.node) else { return };
        include(&mut node.jobs, job.id, present);
        if share.tenure == Tenure::Private {
            node.private_jobs = if present { node.private_jobs + 1 } else { node.private_jobs - 1 };
        }
        match job.state {
            JobState::Suspended => node.room.enter_all_but_cpus(share, present),
            _ => node.room.enter(share, present),
        }
    }

    pub(super) fn node_mut(&mut self, name: &str) -> Option<&mut NodeEntry> {
        self.node_numbers.get(name).map(|number| &mut self.nodes[*number])
    }

    /// Enters a step that runs, or takes it out. Its parts leave one by one.
    pub(super) fn enter_step(&mut self, step: &Step, present: bool) {
        include(&mut self.running_steps, step.key, present);
        if let Some(due) = step.deadline() {
            include(&mut self.step_timers, (due, step.key), present && step.stop.is_none());
        }
        for name in step.running_on.iter().filter(|_| present) {
            if let Some(node) = self.node_mut(name) {
                node.parts.insert(step.key);
            }
        }
    }

    pub(super) fn use_blobs(&mut self, digests: impl IntoIterator<Item = Digest>) {
        digests.into_iter().for_each(|digest| *self.blob_users.entry(digest).or_default() += 1);
    }
}

pub(super) fn blobs_of_job(job: &Job) -> impl Iterator<Item = Digest> + use<> {
    job.spec.batch.as_ref().map(|batch| [batch.script, batch.context]).into_iter().flatten()
}

/// A batch step runs its job's script in its job's context.
pub(super) fn blobs_of_step(step: &Step) -> Option<Digest> {
    step.key.step.has_client().then_some(step.spec.context)
}

impl State {
    pub fn rebuild_index(&mut self) {
        self.index = self.fresh_index();
    }

    pub fn fresh_index(&self) -> Index {
        let nodes = &self.config.nodes;
        let mut index = Index {
            nodes: nodes.iter().map(|node| self.node_entry(node)).collect(),
            node_numbers: nodes.iter().enumerate().map(|(number, node)| (node.name.clone(), number)).collect(),
            job_tokens: self.receipts.iter().map(|receipt| ((receipt.uid, receipt.token), receipt.job)).collect(),
            ..Index::default()
        };
        for partition in &self.config.partitions {
            let mut numbers: Vec<usize> = partition.nodes.iter().map(|name| index.node_numbers[name]).collect();
            numbers.sort_by_key(|number| (nodes[*number].weight, *number));
            index.partition_nodes.insert(partition.name.clone(), numbers);
        }
        for job in self.jobs.values() {
            index.enter_job(job, true);
            index.use_blobs(blobs_of_job(job));
        }
        for step in self.steps.values() {
            if let Some(digest) = blobs_of_step(step) {
                index.step_tokens.insert((self.jobs[&step.key.job].uid(), step.token), step.key);
                index.use_blobs(step.ended.is_none().then_some(digest));
            }
            if step.ended.is_none() {
                index.enter_step(step, true);
            }
        }
        index
    }

    fn node_entry(&self, node: &NodeConfig) -> NodeEntry {
        let mut capacity = node.resources.clone();
        if !self.config.settings.count_memory {
            capacity.memory_mb = BOUNDLESS;
        }
        NodeEntry {
            room: Room::empty(capacity),
            jobs: BTreeSet::new(),
            private_jobs: 0,
            usable: self.is_usable(&node.name),
            parts: BTreeSet::new(),
        }
    }

    pub(super) fn is_usable(&self, node: &str) -> bool {
        self.node_status.get(node).is_some_and(|status| status.responding && status.drain.is_none())
    }

    pub(super) fn change_job(&mut self, id: JobId, at: Time, change: impl FnOnce(&mut Job)) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.index.enter_job(job, false);
        change(job);
        if job.state == JobState::Pending {
            job.eligible = is_ready(job).then(|| job.eligible.unwrap_or(at));
        }
        self.index.enter_job(job, true);
        self.touched.jobs.insert(id);
    }

    pub(super) fn release_blobs(&mut self, digests: impl IntoIterator<Item = Digest>) {
        for digest in digests {
            let users = self.index.blob_users.entry(digest).or_insert(1);
            *users -= 1;
            if *users == 0 {
                self.index.blob_users.remove(&digest);
                self.blobs.remove(&digest);
            }
        }
    }
}
