//! Tells accounting of the cluster itself: its size, its outages, reservations, accounts and settings.

use std::collections::BTreeSet;

use muster_schemas::{
    accounting::{LocatedUsage, StepRecord, Totals},
    api::{Refusal, scheduler::Retell},
    config::NodeConfig,
    event::Change,
    facts::{Fact, NodeOutage, Policy},
    ids::{JobId, Name, StepKey, Uid},
    node::Outage,
    quota::{BILLING, NODES},
    reservation::Reservation,
    resources::Resources,
    time::Time,
};

use super::Core;
use crate::state::State;

const REVIEW_SECONDS: u64 = 5;
/// The bits above are a site's number.
const HIGHEST_ID: JobId = JobId(1 << 40);

#[derive(Default)]
pub(super) struct Outages {
    /// Unset until this scheduler has told of them.
    told: Option<Vec<NodeOutage>>,
    /// Unset: something has happened to a node since.
    reviewed: Option<Time>,
    /// Their outage begins when their last job ends.
    draining: Vec<usize>,
    began: Time,
}

fn tracked<'a>(nodes: impl Iterator<Item = &'a NodeConfig> + Clone) -> Resources {
    let mut all: Resources = nodes.clone().map(|node| &node.resources).sum();
    all.set(&NODES.into(), nodes.count() as u64);
    all.set(&BILLING.into(), all.cpus);
    all
}

impl Core {
    /// Follows the change's application.
    pub(super) fn note_facts(&mut self, change: &Change) {
        match change {
            Change::SchedulerStarted { .. } => {
                self.outages.began = self.now;
                self.tell_all();
            }
            Change::Configured(_) | Change::Altered(_) => self.tell_configuration(),
            Change::NodeRegistered { .. } | Change::NodeSilent { .. } | Change::NodeDrained { .. } => {
                self.outages.reviewed = None
            }
            Change::AccountsEdited { edits, .. } => self.tell(Fact::AccountsEdited(edits.clone())),
            Change::ReservationSet { reservation, .. } => self.tell_reservation(reservation),
            Change::ReservationRemoved { name } => self.tell(Fact::Unreserved(name.clone())),
            _ => {}
        }
    }

    fn tell(&mut self, fact: Fact) {
        self.state.touched.facts.push((self.now, fact));
    }

    fn tell_all(&mut self) {
        self.outages.told = None;
        self.tell_configuration();
        self.tell(Fact::Accounts(self.state.accounts.clone()));
        self.state.reservations.clone().values().for_each(|reservation| self.tell_reservation(reservation));
    }

    fn tell_configuration(&mut self) {
        let config = self.state.config.clone();
        let mut capacity = tracked(config.nodes.iter());
        capacity += &config.licenses();
        if !config.nodes.is_empty() {
            self.tell(Fact::Capacity(capacity));
        }
        let (private, retention) = (config.settings.private.clone(), config.settings.retention.clone());
        self.tell(Fact::Policy(Policy { private, retention }));
        self.outages.reviewed = None;
    }

    fn tell_reservation(&mut self, reservation: &Reservation) {
        let names: BTreeSet<&Name> = reservation.nodes.iter().collect();
        let mut resources = tracked(self.state.config.nodes.iter().filter(|node| names.contains(&node.name)));
        resources += &reservation.licenses;
        self.tell(Fact::Reserved(reservation.clone().into(), resources));
    }

    /// Comes last in a batch, and gives the facts an event to be committed with.
    pub(super) fn close_facts(&mut self) {
        self.tell_totals();
        let is_empty = |number: &usize| self.state.index.nodes.get(*number).is_none_or(|node| node.tenants.is_empty());
        let is_recent = self.outages.reviewed.is_some_and(|then| self.now.seconds_since(then) < REVIEW_SECONDS);
        if !is_recent || self.outages.draining.iter().any(is_empty) {
            self.review_outages();
        }
        if self.events.is_empty() && !self.state.touched.facts.is_empty() {
            self.record(Change::Noted);
        }
    }

    /// Accounting would have to look for the steps that ended long before their job.
    fn tell_totals(&mut self) {
        let State { touched, jobs, steps, .. } = &mut self.state;
        let ended = touched.jobs.iter().filter_map(|id| jobs.get(id)).filter(|job| job.state.is_final());
        for job in ended.chain(&touched.requeued).filter(|job| job.started.is_some()) {
            let own = steps
                .range(StepKey::all_of(job.id))
                .filter(|(key, _)| key.attempt == job.attempt && key.step.is_users());
            let measured = own.filter_map(|(key, step)| {
                let usage = LocatedUsage { usage: step.usage.as_deref()?.clone(), ..LocatedUsage::default() };
                Some(StepRecord { id: key.step, usage: Some(usage.into()), ..StepRecord::default() })
            });
            touched
                .facts
                .push((self.now, Fact::Used((job.id, job.attempt), Totals::of(&measured.collect::<Vec<_>>()))));
        }
    }

    fn review_outages(&mut self) {
        let (state, mut outages, mut draining) = (&self.state, Vec::new(), Vec::new());
        let is_new = self.now.seconds_since(self.outages.began) <= state.config.settings.node_timeout_seconds.into();
        for (number, (node, entry)) in state.config.nodes.iter().zip(&state.index.nodes).enumerate() {
            if entry.usable {
                continue;
            }
            let (word, reason, user) = match state.node_status.get(&node.name).and_then(|status| status.drain.as_ref())
            {
                // Time that a job is charged for is not down time too.
                _ if !entry.tenants.is_empty() => {
                    draining.push(number);
                    continue;
                }
                Some(drain) => {
                    let word = match drain.kind {
                        Outage::Down => "DOWN",
                        Outage::Drain => "DRAIN",
                        Outage::Fail => "FAIL",
                    };
                    (word, &*drain.reason, drain.user.clone())
                }
                // A new scheduler has yet to hear from any node.
                None if is_new && !self.heard.contains_key(node.host()) => continue,
                None => ("NOT_RESPONDING", "Not responding", "slurm".into()),
            };
            let resources = tracked([node].into_iter());
            outages.push(NodeOutage {
                node: node.name.clone(),
                state: word.into(),
                reason: reason.into(),
                user,
                resources,
            });
        }
        (self.outages.reviewed, self.outages.draining) = (Some(self.now), draining);
        if self.outages.told.as_ref() != Some(&outages) {
            self.outages.told = Some(outages.clone());
            self.tell(Fact::Outages(outages));
        }
    }

    pub fn retell(&mut self, uid: Uid, Retell { highest_id, with_jobs }: Retell) -> Result<(), Refusal> {
        self.check_superuser(uid)?;
        Refusal::check_limit("A job's id", highest_id.0 as usize, HIGHEST_ID.0 as usize)?;
        if highest_id > self.state.last_job {
            self.record(Change::IdsTaken { highest: highest_id });
        }
        if with_jobs {
            self.tell_all();
            let state = &mut self.state;
            state.touched.jobs.extend(state.jobs.values().filter(|job| !job.state.is_final()).map(|job| job.id));
            state.touched.steps.extend(&state.index.running_steps);
        }
        Ok(())
    }
}
