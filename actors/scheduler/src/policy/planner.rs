//! One pass over the queue.
//!
//! A job that must wait is promised a start, and those behind it may start only if they leave that possible. A promise
//! is worked out only once a job behind it could start. On a large cluster a pass has a bounded effort, and several
//! passes make up a round, in which each class is looked at once on all nodes; otherwise only on those just freed.

use std::{
    cell::Cell,
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use muster_schemas::{
    accounts::QosFlag,
    config::{PreemptMode, PriorityKind, Sharing},
    ids::{JobId, Name},
    job::{Job, JobSpec, JobState},
    quota::BILLING,
    request::Share,
    time::{Time, TimeLimit},
};

use super::{
    View,
    limits::{Breach, Demand, Ledger},
    partitions,
    placement::{Claim, Placer},
    priority::{Place, Queue, Ranking},
    reasons,
    rooms::Rooms,
    round::{Examined, Round},
    throttle_room,
    timeline::{Promises, Timeline},
};
use crate::state::Rank;

/// In nodes looked at: for a pass that follows an event, and for one that goes on with a round.
pub const QUICK: u64 = 3_000;
pub const THOROUGH: u64 = 60_000;
const FEW: usize = 16;
const DEFAULT_DEPTH: u32 = 64;

#[derive(Debug, Default)]
pub struct Plan {
    /// These come first: who makes way, how, and for whom.
    pub preemptions: Vec<(JobId, PreemptMode, JobId)>,
    pub resumptions: Vec<JobId>,
    pub starts: Vec<Start>,
    /// When the same state could give another plan.
    pub wake: Option<Time>,
}

/// For a record of several array tasks, this starts the first that is left.
#[derive(Debug)]
pub struct Start {
    pub job: JobId,
    pub partition: Name,
    pub time_limit: TimeLimit,
    pub shares: Vec<Share>,
    pub billing: u64,
    pub is_backfill: bool,
}

/// Why a job does not start in a partition.
pub(super) enum Hitch {
    /// No resources would help.
    Barred,
    Limit(Box<Breach>),
    NoRoom,
}

type Candidates = (Arc<[usize]>, usize);

pub(super) struct Planner<'a> {
    pub(super) ranking: Ranking<'a>,
    pub(super) timeline: Timeline<'a>,
    pub(super) ledger: Ledger<'a>,
    pub(super) plan: Plan,
    examined: &'a mut Examined,
    freed: &'a BTreeSet<usize>,
    pub(super) effort: u64,
    is_unfinished: bool,
    /// A job ahead has not found room.
    has_failed: bool,
    /// The jobs that are owed a promise, and how many of them have had theirs.
    waiting: Vec<&'a Job>,
    promised: usize,
    depth: usize,
    /// Without backfill: the nodes that a waiting job could use.
    closed: FixedBitSet,
    /// By partition, thoroughness and CPUs: the nodes that have so many idle, and how many of the first have filled since.
    candidates: HashMap<(&'a str, bool, u64), Candidates>,
    started_of_array: HashMap<JobId, u32>,
    /// The jobs whose victims are on their way out.
    evicting: HashSet<JobId>,
}

/// `freed` are the nodes on which jobs have ended since the last pass.
pub fn plan(ranking: Ranking, round: &mut Round, freed: &BTreeSet<usize>, effort: u64) -> Plan {
    let View { state, .. } = ranking.view;
    let shares_cpus = || {
        state.config.partitions.iter().any(|partition| matches!(partition.sharing, Sharing::Yes(_) | Sharing::Force(_)))
    };
    let is_full = state.index.open.is_clear() && state.index.preempt_by.is_none() && !shares_cpus();
    if state.paused
        || !state.config.site.schedules
        || is_full
        || (state.index.ready.is_empty() && state.index.displaced.is_empty())
    {
        round.is_unfinished = false;
        return Plan::default();
    }
    round.prepare(ranking.view, effort == QUICK);
    let Round { promises, examined, .. } = round;
    let mut planner = Planner::new(ranking, promises, examined, freed, effort);
    planner.walk(None, false);
    let Planner { mut plan, timeline, is_unfinished, .. } = planner;
    (round.work, round.is_unfinished) = (round.work + timeline.work.get(), is_unfinished);
    plan.wake = plan.wake.into_iter().chain(round.is_outdated.then(|| round.began.plus_seconds(1))).min();
    plan
}

impl<'a> Planner<'a> {
    pub(super) fn new(
        ranking: Ranking<'a>,
        promises: &'a mut Promises,
        examined: &'a mut Examined,
        freed: &'a BTreeSet<usize>,
        effort: u64,
    ) -> Self {
        let (view, scheduling) = (ranking.view, &ranking.view.state.config.settings.scheduling);
        let usual = if scheduling.priority == PriorityKind::Muster { 1 } else { DEFAULT_DEPTH };
        Self {
            ranking,
            timeline: Timeline { view, rooms: Rooms::now(view.state), promises, work: Cell::new(0) },
            ledger: Ledger::new(view),
            plan: Plan::default(),
            examined,
            freed,
            effort,
            is_unfinished: false,
            has_failed: false,
            waiting: Vec::new(),
            promised: 0,
            depth: scheduling.reservation_depth.unwrap_or(usual) as usize,
            closed: FixedBitSet::new(),
            candidates: HashMap::new(),
            started_of_array: HashMap::new(),
            evicting: HashSet::new(),
        }
    }

    pub(super) fn wake_at(&mut self, time: Time) {
        self.plan.wake = Some(self.plan.wake.map_or(time, |earlier| earlier.min(time)));
    }

    /// Takes the queue in order, up to the job `until`. To foresee, it makes a promise to every job that waits.
    pub(super) fn walk(&mut self, until: Option<JobId>, foresees: bool) {
        let (state, scheduling) = (self.ranking.view.state, &self.ranking.view.state.config.settings.scheduling);
        let level_of = |job: &&Job| state.config.partition_of(job).map(|own| self.ranking.level(&job.spec, own));
        let mut displaced =
            state.index.displaced.iter().map(|id| &state.jobs[id]).map(|job| (level_of(&job), job)).collect_vec();
        displaced.sort_by_key(|(level, job)| (*level, std::cmp::Reverse(job.id)));
        let (mut queue, mut tested) = (Queue::new(self.ranking), 0);
        self.depth = if foresees { usize::MAX } else { self.depth };
        while let Some((Place { level, rank, .. }, class, spec)) =
            queue.pop().filter(|(place, ..)| Some(place.rank.0.job) != until)
        {
            while let Some((_, job)) = displaced.pop_if(|(its_level, _)| *its_level >= Some(level)) {
                self.resume(job);
            }
            let is_owed = self.waiting.len() < self.depth || !scheduling.backfills;
            let may_take = || level > 0 || partitions(state, spec).any(|partition| partition.sharing != Sharing::No);
            if !is_owed && !may_take() && !self.could_have(rank.0.job, spec) {
                continue;
            }
            let (job, preemptions) = (&state.jobs[&rank.0.job], self.plan.preemptions.len());
            let outcome = self.start_all(job);
            self.has_failed |= outcome.is_err();
            match outcome {
                Ok(()) => queue.advance(class),
                // The next pass knows when the victims will have gone.
                Err(_)
                    if self.plan.preemptions[preemptions..]
                        .iter()
                        .any(|(_, mode, _)| *mode != PreemptMode::Suspend) =>
                {
                    return;
                }
                Err(Hitch::Limit(_) | Hitch::Barred) => {}
                Err(Hitch::NoRoom) if queue.is_empty() && !foresees => break,
                Err(Hitch::NoRoom) if !scheduling.backfills && !foresees => self.close_nodes(job),
                Err(Hitch::NoRoom) => {
                    let asks = !state.accounts.has_flag(&spec.qos, QosFlag::NoReserve);
                    if (is_owed && asks || self.evicting.contains(&job.id)) && !self.is_hopeless(job) {
                        self.waiting.push(job);
                        queue.advance(class);
                    }
                }
            }
            tested += u32::from(!self.waiting.is_empty());
            foresees.then(|| self.keep_promises());
            if scheduling.max_job_test.is_some_and(|most| tested > most)
                || (foresees && self.timeline.work.get() > self.effort)
            {
                break;
            }
        }
        displaced.into_iter().rev().for_each(|(_, job)| self.resume(job));
    }

    /// Whether there are enough idle CPUs where this pass would look for it.
    fn could_have(&mut self, job: JobId, spec: &JobSpec) -> bool {
        let cpus = spec.request.minimum().cpus;
        let (index, rooms) = (&self.ranking.view.state.index, &self.timeline.rooms);
        let on_freed =
            (self.freed.len() <= FEW).then(|| self.freed.iter().map(|node| rooms.idle_cpus(*node)).sum::<u64>());
        cpus <= index.cpus - index.busy_cpus
            && (on_freed.is_none_or(|idle| cpus <= idle) || spec.component.is_some() || self.is_thorough(job))
    }

    /// Whether it must leave its promise to another, because not even the idle cluster has room for it.
    fn is_hopeless(&self, job: &Job) -> bool {
        let state = self.ranking.view.state;
        let is_known = self.timeline.promises.by_job.contains_key(&job.id) || state.index.nodes.len() as u64 > QUICK;
        !is_known
            && partitions(state, &job.spec).all(|partition| reasons::obstacle(state, &job.spec, partition).is_some())
    }

    /// Its CPUs are kept from all that comes after it, whether or not it can have them yet.
    fn resume(&mut self, job: &Job) {
        let state = self.ranking.view.state;
        let depth = partitions(state, &job.spec)
            .map(|partition| Placer::new(state, &job.spec, partition).depth)
            .max()
            .unwrap_or(1);
        let partition = state.config.partition_of(job).filter(|_| job.has_yielded());
        let is_within_limits = |partition| {
            self.ledger
                .breach(
                    &state.rules(&job.spec, partition),
                    &Demand::new(state, &job.spec, partition, &[], job.time_limit),
                )
                .is_none()
        };
        let fits = self.timeline.rooms.can_restore(job, depth);
        match partition.is_none_or(is_within_limits) {
            true if fits => self.plan.resumptions.push(job.id),
            true => {}
            // What it cannot have anyway, others may.
            false => return,
        }
        self.timeline.rooms.set_present(job, !job.has_yielded(), true);
        partition.into_iter().for_each(|_| self.ledger.set_present(job, true));
    }

    fn close_nodes(&mut self, job: &Job) {
        let state = self.ranking.view.state;
        for partition in
            partitions(state, &job.spec).filter(|partition| reasons::obstacle(state, &job.spec, partition).is_none())
        {
            Placer::new(state, &job.spec, partition).wanted_nodes().for_each(|node| self.closed.grow_and_insert(node));
        }
        self.candidates.clear();
    }

    /// Says whether there were any to make.
    pub(super) fn keep_promises(&mut self) -> bool {
        let (View { state, now, .. }, before) = (self.ranking.view, self.promised);
        let scheduling = &state.config.settings.scheduling;
        while let Some(job) = self.waiting.get(self.promised).copied() {
            let can_afford = self.timeline.work.get() + state.index.nodes.len() as u64 <= self.effort;
            let promise = self.timeline.promises.by_job.get_mut(&job.id);
            self.promised += 1;
            match promise {
                Some(promise) if !promise.is_stale || !can_afford => {
                    self.is_unfinished |= promise.is_stale;
                    let all = &mut self.timeline.promises.by_job;
                    job.followers()
                        .chain([job.id])
                        .for_each(|id| all.get_mut(&id).into_iter().for_each(|promise| promise.is_ahead = true));
                    continue;
                }
                None if self.examined.without_start.contains(&job.id) => continue,
                None if !can_afford && self.promised > 1 => {
                    self.is_unfinished = true;
                    continue;
                }
                _ => self.timeline.promises.withdraw(job.id),
            }
            // Each component is promised its own start, which together keep the nodes for the whole.
            for component in state.components(job).skip(1).chain([job]) {
                self.timeline.promises.withdraw(component.id);
                let starts = self.placers(component).into_iter().filter_map(|placer| {
                    let span = self.span(&component.spec, self.time_limit(&component.spec, placer.partition));
                    self.timeline
                        .earliest(&placer.within(&state.rules(&component.spec, placer.partition)), now, span)
                        .map(|(start, claims)| (start, span, claims))
                });
                let is_near =
                    |start: Time| scheduling.window_seconds.is_none_or(|window| start <= now.plus_seconds(window));
                match starts.min_by_key(|(start, ..)| *start).filter(|(start, ..)| is_near(*start)) {
                    Some((start, span, mut claims)) => {
                        for Claim { node, resources, .. } in &mut claims {
                            *resources = state.index.place(*node).room.footprint(std::mem::take(resources));
                        }
                        let is_loose = !self.evicting.contains(&job.id)
                            && scheduling.priority == PriorityKind::Muster
                            && Rank::of(job, now).due.is_some_and(|due| due > now);
                        self.timeline.promises.make(
                            component.id,
                            (start, start.plus_seconds(span.seconds)),
                            claims,
                            is_loose,
                        );
                    }
                    None => _ = self.examined.without_start.insert(job.id),
                }
            }
        }
        self.promised > before
    }

    /// Starts as many of a record's tasks as may run.
    fn start_all(&mut self, job: &'a Job) -> Result<(), Hitch> {
        let state = self.ranking.view.state;
        if state.components(job).any(|component| component.state != JobState::Pending || component.eligible.is_none()) {
            return Ok(());
        }
        self.switches_wanted(job).into_iter().for_each(|(_, until)| self.wake_at(until));
        let tasks = job.multiplicity();
        let started = self.started_of_array.get(&job.family()).copied().unwrap_or(0);
        for _ in 0..tasks.min(throttle_room(state, job).saturating_sub(started)) {
            match job.spec.component {
                Some(_) => self.start_components(job)?,
                None => self.start_one(job, &[]).or_else(|hitch| {
                    self.start_by_preemption(job).ok_or(if self.evicting.contains(&job.id) {
                        Hitch::NoRoom
                    } else {
                        hitch
                    })
                })?,
            }
            if job.array.is_some() {
                *self.started_of_array.entry(job.family()).or_default() += 1;
            }
        }
        Ok(())
    }

    /// They all start, on nodes of their own if possible, or none does.
    fn start_components(&mut self, leader: &'a Job) -> Result<(), Hitch> {
        self.keep_promises();
        let state = self.ranking.view.state;
        let (rooms, ledger, first) = (self.timeline.rooms.clone(), self.ledger.clone(), self.plan.starts.len());
        let outcome = state.components(leader).try_for_each(|component| {
            let taken = self.plan.starts[first..]
                .iter()
                .flat_map(|start| &start.shares)
                .map(|share| state.index.node_numbers[&share.node])
                .collect_vec();
            self.start_one(component, &taken).or_else(|_| self.start_one(component, &[]))
        });
        // The script starts last, and finds them all running.
        self.plan.starts[first..].reverse();
        if outcome.is_err() {
            (self.timeline.rooms, self.ledger) = (rooms, ledger);
            self.plan.starts.truncate(first);
            self.candidates.clear();
        }
        outcome
    }

    /// Whether this pass may take a costly look for it. If not, a later one will.
    pub(super) fn may_examine(&mut self, job: &Job) -> bool {
        let is_due = !self.examined.for_victims.contains(&job.id);
        let can_afford = !self.has_failed || self.timeline.work.get() < self.effort;
        self.is_unfinished |= is_due && !can_afford;
        !self.has_failed || (is_due && can_afford && self.examined.for_victims.insert(job.id))
    }

    /// It is owed a promise, however many others have one.
    pub(super) fn await_victims(&mut self, job: &'a Job) {
        self.evicting.insert(job.id);
    }

    /// Whether this pass looks for its room on all nodes. If that is due and too costly, a later one will.
    fn is_thorough(&mut self, job: JobId) -> bool {
        let (View { state, now, .. }, work) = (self.ranking.view, self.timeline.work.get());
        let is_due = !self.examined.for_room.contains(&job);
        let is_large = state.index.nodes.len() as u64 > QUICK && self.effort == QUICK;
        let must_wait = is_large && self.timeline.promises.by_job.get(&job).is_some_and(|promise| promise.start > now);
        let is_thorough = (!self.has_failed && !must_wait) || (is_due && work < self.effort && !is_large);
        self.is_unfinished |= is_due && !is_thorough;
        is_thorough
    }

    /// The nodes on which it is worth looking for room now.
    fn candidates(&mut self, placer: &Placer<'a>, is_thorough: bool) -> Candidates {
        let (state, rooms) = (self.ranking.view.state, &self.timeline.rooms);
        let members = &state.index.partitions[&placer.partition.name];
        let cpus = placer
            .spec
            .request
            .chunks
            .iter()
            .map(|chunk| if chunk.is_gathered { 1 } else { chunk.each.cpus + chunk.per_node.cpus })
            .min()
            .unwrap_or(0);
        let has_room = |node: &usize| placer.depth > 1 || rooms.idle_cpus(*node) >= cpus;
        let list = |nodes: &mut dyn Iterator<Item = usize>| {
            let own =
                nodes.filter(|node| members.has.contains(*node) && !self.closed.contains(*node) && has_room(node));
            (own.sorted_by_key(|node| state.config.nodes[*node].weight).collect(), 0)
        };
        if placer.depth > 1 {
            return list(&mut members.has.ones());
        }
        let nodes =
            || if is_thorough { list(&mut state.index.open.ones()) } else { list(&mut self.freed.iter().copied()) };
        let (nodes, filled) = self.candidates.entry((&placer.partition.name, is_thorough, cpus)).or_insert_with(nodes);
        *filled += nodes[*filled..].iter().take_while(|node| !has_room(node)).count();
        (nodes.clone(), *filled)
    }

    fn start_one(&mut self, job: &'a Job, apart_from: &[usize]) -> Result<(), Hitch> {
        let (mut hitch, is_thorough) = (Hitch::Barred, job.spec.component.is_some() || self.is_thorough(job.id));
        for placer in self.placers(job) {
            let (all, filled) = self.candidates(&placer, is_thorough);
            let all = &all[filled..];
            let some = (!apart_from.is_empty())
                .then(|| all.iter().copied().filter(|node| !apart_from.contains(node)).collect_vec());
            let placer = placer.among(some.as_deref().unwrap_or(all));
            let mut found = self.find_room(&placer);
            if found.is_ok() && self.keep_promises() {
                found = self.find_room(&placer);
            }
            match found {
                Ok((claims, limit)) => {
                    self.start(job, &placer, claims, limit);
                    return Ok(());
                }
                Err(found) if !matches!(hitch, Hitch::NoRoom) => hitch = found,
                Err(_) => {}
            }
        }
        if is_thorough {
            self.examined.for_room.insert(job.id);
        }
        Err(hitch)
    }

    pub(super) fn start(&mut self, job: &Job, placer: &Placer, claims: Vec<Claim>, time_limit: TimeLimit) {
        let (View { state, now, .. }, partition) = (self.ranking.view, placer.partition);
        let demand = Demand::new(state, &job.spec, partition, &claims, time_limit);
        self.ledger.add(&job.spec, partition, &demand);
        let until = now.plus_seconds(self.span(&job.spec, time_limit).seconds);
        let shares = self.timeline.rooms.occupy(placer, claims, until);
        self.timeline.promises.withdraw(job.id);
        let (billing, is_backfill) = (demand.tracked.get(BILLING), !self.waiting.is_empty());
        // Its reservation may yet be extended.
        let is_cut = job.spec.deadline.is_none() && time_limit == self.time_limit(&job.spec, partition);
        let time_limit = if is_cut { partition.time_limit(job.spec.time_limit) } else { time_limit };
        self.plan.starts.push(Start {
            job: job.id,
            partition: partition.name.clone(),
            time_limit,
            shares,
            billing,
            is_backfill,
        });
    }
}
