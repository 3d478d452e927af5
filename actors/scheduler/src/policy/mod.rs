//! Which jobs start, and where. Everything here is a pure function of the state.
//!
//! Jobs start in order of priority. One that has to wait reserves the nodes that it could use, so
//! it cannot starve; the jobs behind it may use the others.

mod choose;
mod placement;
mod reasons;
mod rooms;
pub mod steps;

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap, HashMap},
};

use fixedbitset::FixedBitSet;
use muster_schemas::{
    api::scheduler::Estimate,
    config::PartitionConfig,
    ids::{JobId, Name},
    job::{Job, JobSpec, JobState},
    request::Share,
    time::{Time, TimeLimit},
};
use placement::Placer;
pub use reasons::{Explainer, Obstacle, obstacle};
use rooms::Rooms;

use crate::state::State;

#[derive(Debug, Default)]
pub struct Plan {
    pub starts: Vec<Start>,
    /// The jobs that are next in line, and wait for resources.
    pub blocked: BTreeSet<JobId>,
}

/// For a record of several array tasks, this starts the first that is left.
#[derive(Debug)]
pub struct Start {
    pub job: JobId,
    pub partition: Name,
    pub time_limit: TimeLimit,
    pub shares: Vec<Share>,
}

struct Planner<'a> {
    state: &'a State,
    rooms: Rooms<'a>,
    reserved: FixedBitSet,
    started_of_array: HashMap<JobId, u32>,
    plan: Plan,
}

/// A pass looks at each class of requests until its first job that cannot start.
pub fn plan(state: &State) -> Plan {
    if state.paused || state.index.ready.is_empty() {
        return Plan::default();
    }
    let reserved = FixedBitSet::with_capacity(state.index.nodes.len());
    let mut planner =
        Planner { state, rooms: Rooms::now(state), reserved, started_of_array: HashMap::new(), plan: Plan::default() };
    let mut queues: Vec<_> = state.index.ready.values().map(BTreeSet::iter).collect();
    let mut heads: BinaryHeap<_> =
        queues.iter_mut().enumerate().filter_map(|(class, queue)| Some(Reverse((queue.next()?, class)))).collect();
    while let Some(Reverse((rank, class))) = heads.pop().filter(|_| !planner.reserved.is_full()) {
        if planner.start_all(&state.jobs[&rank.job]) {
            heads.extend(queues[class].next().map(|rank| Reverse((rank, class))));
        }
    }
    planner.plan
}

/// Where a job would run, and when at the latest the jobs that run there now have ended. Those that
/// wait are not counted.
pub fn estimate(state: &State, spec: &JobSpec, now: Time) -> Option<Estimate> {
    const YEAR_SECONDS: u64 = 365 * 86_400;
    let place = |mut rooms: Rooms| {
        let open = partitions(state, spec).filter(|partition| reasons::limit(state, spec, partition).is_none());
        open.into_iter().find_map(|partition| {
            let shares = rooms.take(spec, partition, |node| state.index.nodes[node].usable)?;
            Some(Estimate { start: now, partition: partition.name.clone(), shares })
        })
    };
    place(Rooms::now(state)).or_else(|| {
        let later = place(Rooms::when_idle(state))?;
        let running = state.index.holding_resources.iter().map(|id| &state.jobs[id]);
        let in_the_way = running
            .filter(|job| job.shares.iter().any(|theirs| later.shares.iter().any(|ours| ours.node == theirs.node)));
        let start = in_the_way.map(|job| job.deadline().unwrap_or(now.plus_seconds(YEAR_SECONDS))).fold(now, Time::max);
        Some(Estimate { start, ..later })
    })
}

/// Whether all these could run at once on the idle cluster.
pub fn fit_together<'a>(state: &State, specs: impl IntoIterator<Item = &'a JobSpec>) -> bool {
    let mut rooms = Rooms::when_idle(state);
    specs
        .into_iter()
        .all(|spec| partitions(state, spec).any(|partition| rooms.take(spec, partition, |_| true).is_some()))
}

/// How many more of its array's tasks may run.
fn throttle_room(state: &State, job: &Job) -> u32 {
    let running = state.index.arrays.get(&job.family()).map_or(0, |array| array.running);
    job.throttle().map_or(u32::MAX, |throttle| throttle.saturating_sub(running))
}

fn partitions<'a>(state: &'a State, spec: &'a JobSpec) -> impl Iterator<Item = &'a PartitionConfig> {
    spec.partitions.iter().filter_map(|name| state.config.partition(name))
}

impl Planner<'_> {
    /// Starts as many of a record's tasks as may run, and says whether there was room for them all.
    fn start_all(&mut self, job: &Job) -> bool {
        if self
            .state
            .components(job)
            .any(|component| component.state != JobState::Pending || component.eligible.is_none())
        {
            return true;
        }
        let tasks = job.array.as_ref().map_or(1, |part| part.tasks.len());
        let started = self.started_of_array.get(&job.family()).copied().unwrap_or(0);
        for _ in 0..tasks.min(throttle_room(self.state, job).saturating_sub(started)) {
            if !self.start_one(job) {
                let state = self.state;
                state.components(job).skip(1).chain([job]).for_each(|job| self.reserve_for(job));
                return false;
            }
            if job.array.is_some() {
                *self.started_of_array.entry(job.family()).or_default() += 1;
            }
        }
        true
    }

    /// The components of a heterogeneous job all start, or none does.
    fn start_one(&mut self, job: &Job) -> bool {
        if job.spec.component.is_none() {
            let start = self.place(job, &[]);
            return start.map(|start| self.plan.starts.push(start)).is_some();
        }
        let (state, before, mut starts) = (self.state, self.rooms.clone(), Vec::new());
        for component in state.components(job) {
            match self.place(component, &starts).or_else(|| self.place(component, &[])) {
                Some(start) => starts.push(start),
                None => {
                    self.rooms = before;
                    return false;
                }
            }
        }
        // The script starts last, and finds them all running.
        self.plan.starts.extend(starts.into_iter().rev());
        true
    }

    fn place(&mut self, job: &Job, apart_from: &[Start]) -> Option<Start> {
        let (state, spec) = (self.state, &job.spec);
        let is_taken = |node: usize| {
            apart_from.iter().flat_map(|start| &start.shares).any(|share| share.node == state.config.nodes[node].name)
        };
        partitions(state, spec).filter(|partition| reasons::limit(state, spec, partition).is_none()).find_map(
            |partition| {
                let is_open = |node: usize| state.index.nodes[node].usable && !self.reserved[node] && !is_taken(node);
                let (shares, time_limit) =
                    (self.rooms.take(spec, partition, is_open)?, partition.time_limit(spec.time_limit));
                Some(Start { job: job.id, partition: partition.name.clone(), time_limit, shares })
            },
        )
    }

    fn reserve_for(&mut self, job: &Job) {
        let (state, spec) = (self.state, &job.spec);
        for partition in partitions(state, spec).filter(|partition| obstacle(state, spec, partition).is_none()) {
            for node in Placer::new(state, &spec.request, partition).wanted_nodes() {
                if !self.reserved.put(node) {
                    self.plan.blocked.insert(job.leader());
                }
            }
        }
    }
}
