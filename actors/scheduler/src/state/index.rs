//! Look-ups that follow from the state. They are never stored: [`State::rebuild_index`] makes them
//! anew, and [`State::change_job`] keeps them in step.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use fixedbitset::FixedBitSet;
use muster_schemas::{
    accounts::Accounts,
    config::{Config, NodeConfig},
    federation::Abroad,
    ids::{Digest, JobId, Name, StepKey, Token, Uid},
    job::{Alarm, Job, JobSpec, JobState, Occasion, Suspension},
    request::{Share, Tenure},
    reservation::Reservation,
    resources::Resources,
    step::Step,
    time::{Time, YEAR_SECONDS},
};

use super::{Class, Holder, Rank, Room, State, Tally, habits::Backlog, tallies, usage::charge_mark};

/// A node's memory where it is not counted: more than any jobs can ask for.
const BOUNDLESS: u64 = u64::MAX / 2;

#[derive(Debug, Default, PartialEq)]
pub struct Index {
    /// In the order of the configuration's nodes.
    pub nodes: Vec<NodeEntry>,
    pub node_numbers: HashMap<Name, usize>,
    /// The other nodes that a node's daemon serves.
    pub served: HashMap<Name, Vec<usize>>,
    pub partitions: HashMap<Name, Members>,
    /// The cluster's licenses, as if they were one more node.
    pool: NodeEntry,
    pub cpus: u64,
    pub busy_cpus: u64,
    /// The usable nodes that have an idle CPU.
    pub open: FixedBitSet,
    /// The suspended jobs that resume when they can.
    pub displaced: BTreeSet<JobId>,
    pub backlog: Backlog,
    pub preempt_by: Option<muster_schemas::config::PreemptBy>,
    /// Only while limits are enforced, by these rules.
    pub tallies: BTreeMap<Holder, Tally>,
    limits: Option<(Arc<Accounts>, Arc<Config>)>,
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
    /// The jobs that are on offer to other sites, by what they ask of those.
    pub offered: BTreeMap<Class, BTreeSet<JobId>>,
    /// Each throttled array that names other sites, with each of its pending records.
    pub throttled: BTreeSet<(JobId, JobId)>,
    /// Other sites' offers and this one's claims, after the origin. Claims have the highest ids.
    pub copies: BTreeSet<(Name, JobId)>,
    /// The live jobs that are granted to another site or by one, after that site.
    pub shared: BTreeSet<(Name, JobId)>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Members {
    /// In the order in which they are tried.
    pub nodes: Vec<usize>,
    pub has: FixedBitSet,
    pub capacity: Resources,
}

/// A job on a node, as far as it concerns the jobs that come after it.
#[derive(Clone, Debug, PartialEq)]
pub struct Tenant {
    pub spec: Arc<JobSpec>,
    pub partition: Name,
    pub resources: Resources,
    pub tenure: Tenure,
    pub started: Time,
    pub is_leaving: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct NodeEntry {
    pub room: Room,
    pub reservations: Vec<Name>,
    /// Those above it, from its leaf up.
    pub switches: Vec<usize>,
    /// By when each will have gone.
    pub tenants: BTreeMap<(Time, JobId), Tenant>,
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

/// When a job that holds resources will have given them back.
fn departure(job: &Job) -> Time {
    let far = |from: Time| from.plus_seconds(YEAR_SECONDS);
    let end = job
        .deadline()
        .map(|deadline| job.overtime.map_or(Some(deadline), |more| more.after(deadline)).unwrap_or(far(deadline)));
    match (job.state, job.preempted) {
        (JobState::Completing, _) => Time::default(),
        (_, Some((_, until, _))) => end.map_or(until, |end| end.min(until)),
        _ => end.unwrap_or(far(job.pauses.since.or(job.started).unwrap_or_default())),
    }
}

/// It waits for nothing but resources.
pub fn is_ready(job: &Job) -> bool {
    let is_free = || match job.abroad.as_deref() {
        Some(Abroad::Granted { .. } | Abroad::Claim { .. }) => false,
        Some(Abroad::Guest { attempt, .. }) => *attempt == job.attempt,
        _ => true,
    };
    job.state == JobState::Pending && job.hold.is_none() && job.dependency.is_none() && job.begin.is_none() && is_free()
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
        _ if job.granted_to().is_some() || job.is_claim() => None,
        JobState::Pending if hopelessness(job).is_some() => Some(Time::default()),
        JobState::Pending => job.begin.into_iter().chain(job.spec.latest_start()).min(),
        JobState::Running | JobState::Suspended => job.next_alarm().map(|(due, _)| due),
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
        if let Some(site) = job.granted_to().or(job.origin()).filter(|_| !job.state.is_final() && !job.is_copy()) {
            include(&mut self.shared, (site.clone(), job.id), present);
        }
        if is_ready(job) && job.leader() == job.id && job.runs_at_home() {
            let class = Class(job.spec.clone());
            let queue = self.ready.entry(class.clone()).or_default();
            include(queue, Rank::of(job, job.submitted), present);
            if queue.is_empty() {
                self.ready.remove(&class);
            }
        }
        self.enter_abroad(job, present);
        self.backlog.enter(job, present);
        if let Some((accounts, config)) = self.limits.as_ref().filter(|_| !job.state.is_final()) {
            tallies::enter(&mut self.tallies, accounts, config, job, present);
        }
        if let Some(due) = due(job) {
            include(&mut self.job_timers, (due, job.id), present);
        }
        if let Some(ended) = job.ended {
            include(&mut self.ended, (ended, job.id), present);
        }
        if job.state.holds_resources() {
            include(&mut self.holding_resources, job.id, present);
            include(
                &mut self.displaced,
                job.id,
                present && matches!(job.suspension, Some(Suspension::Displaced | Suspension::Yielded)),
            );
            for (number, share) in self.places_of(job).filter(|_| !job.has_yielded()).collect::<Vec<_>>() {
                self.enter_share(number, job, &share, present);
            }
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
                JobState::Pending if job.granted_to().is_some() => &mut array.running,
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

    fn enter_abroad(&mut self, job: &Job, present: bool) {
        if let Some(choice) = &job.spec.choice {
            if job.is_offered() {
                let class = Class(choice.asked.clone());
                include(self.offered.entry(class.clone()).or_default(), job.id, present);
                if self.offered[&class].is_empty() {
                    self.offered.remove(&class);
                }
            }
            if job.throttle().is_some() && is_ready(job) {
                include(&mut self.throttled, (job.family(), job.id), present);
            }
        } else if let Some(origin) = job.origin().filter(|_| job.is_copy()) {
            include(&mut self.copies, (origin.clone(), job.id), present);
            for (number, share) in self.places_of(job).filter(|_| job.is_claim()).collect::<Vec<_>>() {
                self.enter_share(number, job, &share, present);
            }
        }
    }

    pub fn pool_number(&self) -> usize {
        self.nodes.len()
    }

    pub fn place(&self, number: usize) -> &NodeEntry {
        self.nodes.get(number).unwrap_or(&self.pool)
    }

    /// What a started job has of each node, and of the licenses.
    pub fn places_of<'j>(&self, job: &'j Job) -> impl Iterator<Item = (usize, Cow<'j, Share>)> {
        let licenses = Some(&job.spec.request.licenses).filter(|licenses| !licenses.named.is_empty());
        let licenses = licenses.map(|licenses| Share { resources: licenses.clone(), ..Share::default() });
        let nodes =
            job.shares.iter().filter_map(|share| Some((*self.node_numbers.get(&share.node)?, Cow::Borrowed(share))));
        nodes.chain(licenses.map(|share| (self.pool_number(), Cow::Owned(share))))
    }

    fn enter_share(&mut self, number: usize, job: &Job, share: &Share, present: bool) {
        let (node, key) = (self.nodes.get_mut(number).unwrap_or(&mut self.pool), (departure(job), job.id));
        let has_cpus = job.suspension.is_none_or(|cause| cause == Suspension::Sliced);
        if present {
            let cpus = if has_cpus { share.resources.cpus } else { 0 };
            let resources = node.room.footprint(Resources { cpus, ..share.resources.clone() });
            let (spec, partition) = (job.spec.clone(), job.partition.clone().unwrap_or_default());
            node.tenants.insert(
                key,
                Tenant {
                    spec,
                    partition,
                    resources,
                    tenure: share.tenure,
                    started: job.started.unwrap_or_default(),
                    is_leaving: job.is_leaving(),
                },
            );
        } else {
            node.tenants.remove(&key);
        }
        if share.tenure == Tenure::Private {
            node.private_jobs = if present { node.private_jobs + 1 } else { node.private_jobs - 1 };
        }
        let before = node.room.allocated.cpus;
        if has_cpus {
            node.room.enter(share, present)
        } else {
            node.room.enter_all_but_cpus(share, present)
        }
        let after = node.room.allocated.cpus;
        self.busy_cpus = self.busy_cpus + after - before;
        self.review_openness(number);
    }

    pub(super) fn review_openness(&mut self, number: usize) {
        if let Some(node) = self.nodes.get(number) {
            self.open.set(number, node.usable && node.room.idle_cpus() > 0);
        }
    }

    pub(super) fn enter_reservations<'r>(&mut self, reservations: impl Iterator<Item = &'r Reservation>) {
        self.nodes.iter_mut().chain([&mut self.pool]).for_each(|node| node.reservations.clear());
        for Reservation { name, nodes, licenses, .. } in reservations {
            nodes
                .iter()
                .for_each(|node| self.node_mut(node).into_iter().for_each(|node| node.reservations.push(name.clone())));
            self.pool.reservations.extend((!licenses.named.is_empty()).then(|| name.clone()));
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
        let (nodes, scheduling) = (&self.config.nodes, &self.config.settings.scheduling);
        let mut index = Index {
            nodes: nodes.iter().map(|node| self.node_entry(node)).collect(),
            node_numbers: nodes.iter().enumerate().map(|(number, node)| (node.name.clone(), number)).collect(),
            job_tokens: self.receipts.iter().map(|receipt| ((receipt.uid, receipt.token), receipt.job)).collect(),
            pool: NodeEntry {
                room: Room::new(self.config.licenses(), Arc::default()),
                usable: true,
                ..NodeEntry::default()
            },
            cpus: nodes.iter().map(|node| node.resources.cpus).sum(),
            open: FixedBitSet::with_capacity(nodes.len()),
            preempt_by: self.config.preempt_by(),
            limits: self.config.has_limits().then(|| (self.accounts.clone(), self.config.clone())),
            ..Index::default()
        };
        for (number, node) in nodes.iter().enumerate() {
            index.review_openness(number);
            node.host.iter().for_each(|host| index.served.entry(host.clone()).or_default().push(number));
        }
        index.enter_reservations(self.reservations.values());
        for (place, switch) in scheduling.switches.iter().enumerate() {
            switch
                .nodes
                .iter()
                .for_each(|name| index.node_mut(name).into_iter().for_each(|node| node.switches.push(place)));
        }
        for partition in &self.config.partitions {
            let mut numbers: Vec<usize> = partition.nodes.iter().map(|name| index.node_numbers[name]).collect();
            numbers.sort_by_key(|number| (nodes[*number].weight, *number));
            let (has, capacity) =
                (numbers.iter().copied().collect(), numbers.iter().map(|number| &nodes[*number].resources).sum());
            index.partitions.insert(partition.name.clone(), Members { nodes: numbers, has, capacity });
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
            room: Room::new(capacity, node.devices.clone()),
            usable: self.is_usable(node),
            ..NodeEntry::default()
        }
    }

    pub(super) fn is_usable(&self, node: &NodeConfig) -> bool {
        self.node_status.get(node.host()).is_some_and(|status| status.responding)
            && self.node_status.get(&node.name).is_none_or(|status| status.drain.is_none())
    }

    pub(super) fn change_job(&mut self, id: JobId, at: Time, change: impl FnOnce(&mut Job)) {
        let Some(place) = self.jobs.get_mut(&id) else { return };
        let mut job = std::mem::take(place);
        self.index.enter_job(&job, false);
        let (mark, before) = (charge_mark(&job), charge_mark(&job).map(|_| job.clone()));
        change(&mut job);
        self.review_eligibility(&mut job, at);
        if charge_mark(&job) != mark {
            for before in before.iter() {
                self.charge(before, at, false);
                self.touched.freed.extend(self.index.places_of(before).map(|(number, _)| number));
            }
            charge_mark(&job).into_iter().for_each(|_| self.charge(&job, at, true));
        }
        self.index.enter_job(&job, true);
        self.touched.jobs.insert(id);
        if let Some(place) = self.jobs.get_mut(&id) {
            *place = job;
        }
    }

    pub(super) fn review_eligibility(&self, job: &mut Job, at: Time) {
        if job.state == JobState::Pending && is_ready(job) != job.eligible.is_some() {
            job.eligible = is_ready(job).then_some(at);
            job.outlook = job.eligible.filter(|_| job.runs_at_home()).and_then(|_| self.outlook(&job.spec, at));
        }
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
