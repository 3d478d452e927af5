//! Checks requests, turns them into events and applies those. What must follow the commit, the
//! orders to nodes, is collected beside the events. There is no I/O here, and no clock.

mod accounts;
mod admission;
mod census;
mod control;
mod cron;
mod equipment;
mod events;
mod facts;
mod federation;
mod hosts;
mod mail;
mod matching;
mod nodes;
mod queries;
mod reservations;
mod scheduling;
mod silence;
mod site;
mod steps;
mod submit;
mod timers;
mod triggers;
mod update;

use std::{
    collections::{HashMap, VecDeque},
    path::PathBuf,
    sync::Arc,
};

use bytes::Bytes;
pub use events::Reader;
use jiff::tz::TimeZone;
use muster_schemas::{
    accounts::AdminLevel,
    api::{Refusal, scheduler::Diagnosis},
    codec,
    errand::Errand,
    event::{Batch, Change, Event, Ledger},
    ids::{Digest, Incarnation, JobId, Name, Uid},
    job::{Exit, Job, JobSpec, JobState, Jobs, Outcome, Owner},
    node::Load,
    orders::Order,
    step::Stop,
    text::IndexSet,
    time::Time,
};

use crate::{
    policy::{Round, Standing},
    state::{Consequence, State},
};

/// An encoded [`Order`] and the keeper that it is for.
pub struct Dispatch {
    pub node: Name,
    pub incarnation: Incarnation,
    pub order: Bytes,
}

/// A program for the scheduler to run after the commit.
pub enum Chore {
    Mail(Errand),
    /// This attempt of this job waits for it.
    Awaited(Errand, (JobId, u32, muster_schemas::job::Stage)),
    Other(Errand),
}

#[derive(Clone, Default)]
pub struct Account {
    pub owner: Owner,
    /// The names of all the user's groups.
    pub groups: Arc<[Name]>,
}

pub struct Core {
    pub state: State,
    /// The time of the events that are recorded next.
    pub now: Time,
    /// Who runs the cluster.
    administrator: Uid,
    default_profile_dir: PathBuf,
    events: Vec<Event>,
    /// What it has besides the jobs and steps.
    ledger: Ledger,
    orders: Vec<Dispatch>,
    /// An event has been recorded since the last plan.
    needs_plan: bool,
    /// When time alone calls for the next.
    wake: Option<Time>,
    round: Round,
    standing: Standing,
    slice_ends: Option<Time>,
    reservations_reviewed: Time,
    /// Whose request is being handled.
    pub caller: Account,
    /// The latest distinct submissions, for the next to share.
    recent_specs: VecDeque<Arc<JobSpec>>,
    heard: HashMap<Name, (Time, Load)>,
    /// For how many seconds each node has not been heard.
    silences: HashMap<Name, u32>,
    /// No job or submission is forgotten before this.
    pub forgets_from: Time,
    /// That of crontabs.
    pub zone: TimeZone,
    pub chores: Vec<Chore>,
    pub counts: Diagnosis,
    health_checked: Time,
    /// This and the next two are as of the last look at the triggers.
    triggers_reviewed: Time,
    conditions: triggers::Conditions,
    is_reconfigured: bool,
    outages: facts::Outages,
    links: federation::Links,
}

impl Core {
    pub fn new(state: State, now: Time, administrator: Uid, default_profile_dir: PathBuf) -> Self {
        let mut core = Self {
            state,
            now,
            administrator,
            default_profile_dir,
            events: Vec::new(),
            ledger: Ledger::default(),
            orders: Vec::new(),
            needs_plan: false,
            wake: None,
            round: Round::default(),
            standing: Standing::default(),
            slice_ends: None,
            reservations_reviewed: now,
            caller: Account::default(),
            recent_specs: VecDeque::new(),
            heard: HashMap::new(),
            silences: HashMap::new(),
            forgets_from: Time::default(),
            zone: TimeZone::UTC,
            chores: Vec::new(),
            counts: Diagnosis { since: now, ..Diagnosis::default() },
            health_checked: now,
            triggers_reviewed: now,
            conditions: HashMap::new(),
            is_reconfigured: false,
            outages: facts::Outages::default(),
            links: federation::Links::default(),
        };
        core.record(Change::SchedulerStarted { epoch: core.state.epoch + 1 });
        core.state.index.holding_resources.clone().into_iter().for_each(|id| core.run_controller_program(id));
        core
    }

    fn record(&mut self, change: Change) {
        if matches!(change, Change::Configured(_) | Change::Altered(_) | Change::UsageReset(_)) {
            self.round = Round::default();
            self.standing.forget();
        }
        if let Change::JobDepends { dependency, .. } = &change {
            self.ask_about(dependency);
        }
        let event = Event { at: self.now, change };
        self.state.apply(&event);
        self.note_facts(&event.change);
        self.events.push(event);
        self.needs_plan = true;
        while let Some(consequence) = self.state.touched.consequences.pop_front() {
            match consequence {
                Consequence::StepBegan(key) => self.launch(key, None),
                Consequence::ComponentSettled(component, outcome, exit) => {
                    for id in component.ids() {
                        let job = self.state.jobs.get(&id).filter(|job| job.outcome.is_none());
                        if job.is_some_and(|job| job.started.is_some() || outcome.state != JobState::Requeued) {
                            self.end_job(id, outcome, exit, false);
                        }
                    }
                }
                Consequence::AwaitsController(id) => self.run_controller_program(id),
                Consequence::AttemptEnded(job) => self.recur(&job),
            }
        }
    }

    fn store(&mut self, bytes: &Bytes) -> Digest {
        let digest = Digest::of(bytes);
        if !self.state.blobs.contains_key(&digest) {
            self.record(Change::Stored { digest, bytes: bytes.clone() });
        }
        digest
    }

    fn order<'a>(&mut self, nodes: impl IntoIterator<Item = &'a Name>, order: &Order) {
        let order = codec::encode(order);
        for node in nodes {
            if let Some(inventory) = self.state.node_status.get(node).and_then(|status| status.inventory.as_ref()) {
                self.orders.push(Dispatch {
                    node: node.clone(),
                    incarnation: inventory.incarnation,
                    order: order.clone(),
                });
            }
        }
    }

    /// Root, or whoever runs the cluster.
    fn is_superuser(&self, uid: Uid) -> bool {
        [Uid::ROOT, self.administrator].contains(&uid)
    }

    pub fn check_superuser(&self, uid: Uid) -> Result<(), Refusal> {
        self.is_superuser(uid).then_some(()).ok_or(Refusal::Denied)
    }

    fn is_administrator(&self, uid: Uid) -> bool {
        self.admin_level(uid) == AdminLevel::Administrator
    }

    /// One who manages jobs, accounts and reservations, but not nodes or the configuration.
    fn is_operator(&self, uid: Uid) -> bool {
        self.admin_level(uid) >= AdminLevel::Operator
    }

    fn check_operator(&self, uid: Uid) -> Result<(), Refusal> {
        self.is_operator(uid).then_some(()).ok_or(Refusal::Denied)
    }

    fn may_manage(&self, uid: Uid, job: &Job) -> bool {
        let coordinates = || {
            self.caller.owner.uid == uid
                && self.state.accounts.is_coordinator(&self.caller.owner.user, &job.spec.account)
        };
        job.uid() == uid || self.is_operator(uid) || coordinates()
    }

    fn may_see(&self, uid: Uid, job: &Job) -> bool {
        !self.state.config.settings.private.contains("jobs") || self.may_manage(uid, job)
    }

    pub fn check_administrator(&self, uid: Uid) -> Result<(), Refusal> {
        self.is_administrator(uid).then_some(()).ok_or(Refusal::Denied)
    }

    /// Only root can run programs as somebody else.
    fn check_can_act_as(&self, uid: Uid) -> Result<(), Refusal> {
        [Uid::ROOT, uid].contains(&self.administrator).then_some(()).ok_or(Refusal::Denied)
    }

    fn job(&self, id: JobId) -> Result<&Job, Refusal> {
        self.state.jobs.get(&id).filter(|job| !job.is_copy()).ok_or_else(|| match self.state.federation.origin_of(id) {
            Some(origin) => Refusal::Elsewhere(origin.clone()),
            None if self.state.was_issued(id) => Refusal::AlreadyEnded,
            None => Refusal::UnknownJob,
        })
    }

    /// A job that `uid` owns or administers.
    fn job_of(&self, uid: Uid, id: JobId) -> Result<&Job, Refusal> {
        Some(self.job(id)?).filter(|job| self.may_manage(uid, job)).ok_or(Refusal::Denied)
    }

    /// The id of a record that holds just these tasks of `record`.
    fn isolate(&mut self, record: JobId, tasks: Option<IndexSet>) -> JobId {
        let held = self.state.jobs[&record].array.as_ref().map_or(0, |part| part.tasks.len());
        let Some(tasks) = tasks.filter(|tasks| tasks.len() < held) else { return record };
        let job = self.state.next_job();
        self.record(Change::ArraySplit { from: record, tasks, job });
        job
    }

    /// Settles how a job ends, and stops its steps.
    fn end_job(&mut self, job: JobId, outcome: Outcome, exit: Exit, at_once: bool) {
        self.record(Change::JobEnding { job, outcome, exit });
        self.stop_steps(job, Stop { outcome, at_once });
    }

    /// For a simulation, which has no nodes to order and nothing to account for.
    pub fn take_events(&mut self) -> Vec<Event> {
        (self.state.touched, self.ledger, self.orders, self.chores) = Default::default();
        std::mem::take(&mut self.events)
    }

    /// The events since the last batch, with the records that they changed. Its orders may be sent
    /// once it is committed.
    pub fn take_batch(&mut self) -> (Batch, Vec<Dispatch>) {
        self.correspond();
        self.write_letters();
        self.close_facts();
        let touched = std::mem::take(&mut self.state.touched);
        for job in touched.jobs.iter().filter_map(|id| self.state.jobs.get(id)).filter(|job| job.state.is_final()) {
            match job.state {
                JobState::Cancelled => self.counts.cancelled += 1,
                JobState::NodeFail => self.counts.failed += 1,
                _ => self.counts.completed += 1,
            }
        }
        self.state.touched.freed = touched.freed;
        // A job is accounted for where it runs, and while it waits, at its origin.
        let is_ours = |job: &Job| job.news().is_none() && (job.origin().is_none() || job.state != JobState::Pending);
        let current = touched.jobs.iter().filter_map(|id| self.state.jobs.get(id)).filter(|job| is_ours(job));
        let current: Vec<Job> =
            current.map(|job| Job { priority: self.ranking().priority(job), ..job.clone() }).collect();
        let ledger = Ledger {
            jobs: Jobs(touched.requeued.into_iter().filter(is_ours).chain(current).collect()),
            steps: touched
                .steps
                .iter()
                .filter(|key| key.step.is_users())
                .filter_map(|key| self.state.steps.get(key))
                .cloned()
                .chain(std::mem::take(&mut self.ledger.steps))
                .collect(),
            facts: touched.facts,
            ..std::mem::take(&mut self.ledger)
        };
        (Batch { events: std::mem::take(&mut self.events), ledger }, std::mem::take(&mut self.orders))
    }
}
