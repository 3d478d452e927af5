//! Takes the nodes' reports and the administrator's changes to them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use muster_schemas::{
    api::{Refusal, scheduler::DrainNodes},
    config::{Alteration, Config},
    event::{Change, PartEnd, PartHistory},
    ids::{Incarnation, JobId, Name, StepKey, Uid},
    job::{Exit, JobState, Outcome, Owner},
    node::{Drain, Inventory, NodeStatus, Outage},
    orders::{EndedPart, Order, Report},
    step::Stop,
    time::Pauses,
};
use tracing::{info_span, warn};

use super::Core;

const WIDE_STEP_NODES: usize = 256;
const WIDE_LAUNCH: Duration = Duration::from_secs(4);

/// As whom the scheduler takes nodes out of service.
pub(super) const ITSELF: &str = "slurm";

impl Core {
    pub fn report(&mut self, node: &Name, report: Report) {
        match report {
            _ if !self.state.index.node_numbers.contains_key(node) || self.is_revoked(node) => {}
            Report::State { inventory, load, running, ended } => {
                self.silences.remove(node);
                let was_heard = self.heard.insert(node.clone(), (self.now, load)).is_some();
                self.standing
                    .free_memory_mb
                    .extend((load.free_memory_mb > 0).then(|| (node.clone(), load.free_memory_mb)));
                self.register(node, inventory, was_heard);
                self.reconcile(node, running, ended);
            }
            Report::Ended { incarnation, part } if self.incarnation(node) == Some(incarnation) => {
                self.end_part(node, part)
            }
            Report::Ended { .. } => {}
        }
    }

    fn incarnation(&self, node: &str) -> Option<Incarnation> {
        Some(self.state.node_status.get(node)?.inventory.as_ref()?.incarnation)
    }

    pub(super) fn parts(&self, node: &str) -> &BTreeSet<StepKey> {
        &self.state.index.nodes[self.state.index.node_numbers[node]].parts
    }

    fn register(&mut self, node: &Name, inventory: Inventory, was_heard: bool) {
        if self.incarnation(node).is_some_and(|known| known != inventory.incarnation) {
            self.lose(node);
        }
        let status = self.state.node_status.get(node).cloned().unwrap_or_default();
        if status.responding && status.inventory.as_ref() == Some(&inventory) {
            return;
        }
        let config = self.state.config.clone();
        let has_rebooted = status.inventory.as_ref().is_some_and(|known| inventory.boot_id != known.boot_id);
        match (&status.inventory, config.settings.return_to_service) {
            (None, _) => {
                let configured = &config.nodes[self.state.index.node_numbers[node]].outage;
                configured.iter().for_each(|(kind, reason)| self.take_out(node, *kind, reason));
            }
            (_, 0 | 1) if has_rebooted => self.take_out(node, Outage::Down, "Node unexpectedly rebooted"),
            (_, 0) if was_heard && !status.responding => self.take_out(node, Outage::Down, "Not responding"),
            _ => {}
        }
        let is_new_daemon = status.inventory.as_ref() != Some(&inventory);
        self.review_equipment(node, &inventory);
        self.record(Change::NodeRegistered { node: node.clone(), inventory });
        self.check_health(is_new_daemon.then_some(node).into_iter().collect());
    }

    /// For the scheduler's own reasons. A node that is out of service already keeps the reason that it has.
    pub(super) fn take_out(&mut self, node: &Name, kind: Outage, reason: &str) {
        if self.state.node_status.get(node).is_none_or(|status| status.drain.is_none()) {
            warn!("node {node} is taken out of service: {reason}");
            let drain = Drain { reason: reason.into(), user: ITSELF.into(), since: self.now, kind, until: None };
            self.record(Change::NodeDrained { node: node.clone(), drain: Some(drain) });
        }
    }

    /// Ends the jobs that cannot do without the node, or requeues them, and ends the steps that run on it.
    pub(super) fn fail_jobs_on(&mut self, node: &Name, may_requeue: bool) {
        let outcome = JobState::NodeFail.into();
        let needs_node = |id: &&JobId| {
            let job = &self.state.jobs[id];
            let vital = if job.spec.survives_nodes { &job.shares[..1] } else { &job.shares };
            job.outcome.is_none() && vital.iter().any(|share| share.node == *node || share.host() == node)
        };
        for id in self.state.index.holding_resources.iter().filter(needs_node).copied().collect::<Vec<_>>() {
            info_span!("job", %id).in_scope(|| warn!("failed with its node {node}"));
            let job = &self.state.jobs[&id];
            if job.outcome.is_none() && (!may_requeue || self.requeue(job.leader(), None).is_err()) {
                self.end_job(id, outcome, Exit::code(1), false);
            }
        }
        self.parts(node).clone().into_iter().for_each(|key| self.stop_step(key, Stop { outcome, at_once: false }));
        let tenants = self
            .state
            .index
            .node_numbers
            .get(node)
            .into_iter()
            .flat_map(|number| self.state.index.nodes[*number].tenants.keys());
        let survivors =
            tenants.map(|(_, id)| &self.state.jobs[id]).filter(|job| job.outcome.is_none() && !job.is_claim());
        let shrunk = |job: &muster_schemas::job::Job| Change::JobShrank {
            job: job.id,
            shares: job.shares.iter().filter(|share| share.node != *node).cloned().collect(),
        };
        survivors.map(shrunk).collect::<Vec<_>>().into_iter().for_each(|change| self.record(change));
    }

    /// The node's keeper has died, and the processes that it held were killed.
    fn lose(&mut self, node: &Name) {
        self.fail_jobs_on(node, false);
        for key in self.parts(node).clone() {
            self.record(Change::PartEnded { key, node: node.clone(), end: PartEnd::default() });
        }
        self.stranded_on(node).into_iter().for_each(|key| self.settle(key));
    }

    /// Repeats the orders that the node has missed, and stops what should not be there.
    fn reconcile(&mut self, node: &Name, running: Vec<StepKey>, ended: Vec<StepKey>) {
        let running: BTreeSet<StepKey> = running.into_iter().collect();
        let ended: BTreeSet<StepKey> = ended.into_iter().collect();
        let expected = self.parts(node).clone();
        for key in expected.difference(&ended) {
            // Reports that crossed a wide step's launch would each cost a launch as long as the step is wide.
            let step = &self.state.steps[key];
            let is_under_way = step.shares.len() >= WIDE_STEP_NODES && self.now.since(step.started) < WIDE_LAUNCH;
            match step.stop {
                Some(stop) => self.order([node], &self.stop_order(*key, stop)),
                None if !running.contains(key) && !is_under_way => self.launch(*key, Some(node)),
                None => {}
            }
            let pauses = self.state.steps[key].pauses;
            if pauses != Pauses::default() {
                self.order([node], &Order::Freeze { key: *key, is_frozen: pauses.since.is_some() });
            }
        }
        // A stranded script's launch may yet be on its way, so the node must report its end in any case.
        for key in running.difference(&expected).chain(&self.stranded_on(node)) {
            let stop = Stop { outcome: JobState::NodeFail.into(), at_once: true };
            self.order([node], &self.stop_order(*key, stop));
        }
    }

    fn end_part(&mut self, node: &Name, EndedPart { key, end, history }: EndedPart) {
        if self.parts(node).contains(&key) {
            if let Some(error) = &end.launch_error {
                info_span!("job", id = %key.job).in_scope(|| warn!("step {key} could not start on {node}: {error}"));
            }
            if key.step.is_sites() && !end.exit.is_success() {
                self.note_site_failure(key, node);
            }
            self.record(Change::PartEnded { key, node: node.clone(), end });
            if !history.is_empty() && key.step.is_users() {
                self.ledger.histories.push(PartHistory { key, node: node.clone(), points: history });
            }
            // Steps do not outlive their job's script or main step.
            if self.state.jobs[&key.job].state == JobState::Completing {
                self.stop_steps(key.job, Stop { outcome: JobState::Cancelled.into(), at_once: false });
            }
        }
        if self.state.hosts.stranded.get(&key) == Some(node) {
            self.settle(key);
        }
        self.order([node], &Order::Forget(key));
    }

    /// Returns those to service whose time has come.
    pub fn review_nodes(&mut self) {
        let is_back = |status: &NodeStatus| {
            status.drain.as_ref().and_then(|drain| drain.until).is_some_and(|until| until <= self.now)
        };
        let back = self.state.node_status.iter().filter(|(_, status)| is_back(status)).map(|(node, _)| node.clone());
        back.collect::<Vec<_>>().into_iter().for_each(|node| self.record(Change::NodeDrained { node, drain: None }));
        self.replace_reserved_nodes();
    }

    pub fn drain(
        &mut self,
        caller: &Owner,
        DrainNodes { mut nodes, outage, resume_after_seconds }: DrainNodes,
    ) -> Result<(), Refusal> {
        if !self.is_own_drain(caller.uid, &caller.user, &nodes) {
            self.check_administrator(caller.uid)?;
        }
        self.check_nodes(&mut nodes)?;
        let until = resume_after_seconds.map(|seconds| self.now.plus_seconds(seconds.into()));
        let drain =
            outage.map(|(kind, reason)| Drain { reason, user: caller.user.clone(), since: self.now, kind, until });
        nodes.retain(|node| {
            drain.is_some() || self.state.node_status.get(node).is_some_and(|status| status.drain.is_some())
        });
        if nodes.is_empty() {
            return Err(Refusal::NodeState);
        }
        for node in nodes {
            self.record(Change::NodeDrained { node: node.clone(), drain: drain.clone() });
            drain.iter().filter(|drain| drain.kind == Outage::Down).for_each(|_| self.fail_jobs_on(&node, true));
        }
        self.replace_reserved_nodes();
        self.review_triggers();
        Ok(())
    }

    /// Takes on what `slurm.conf` says now.
    pub fn configure(&mut self, uid: Uid, config: Config) -> Result<(), Refusal> {
        self.check_administrator(uid)?;
        let kept: BTreeSet<&Name> = config.nodes.iter().map(|node| &node.name).collect();
        for job in self.state.index.holding_resources.iter().map(|id| &self.state.jobs[id]) {
            if let Some(share) = job.shares.iter().find(|share| !kept.contains(share.host())) {
                return Err(Refusal::Config(format!("it drops the node {}, on which job {} runs", share.node, job.id)));
            }
        }
        self.is_reconfigured = !self.heard.is_empty();
        if *self.state.file_config != config {
            let before = self.state.config.clone();
            self.record(Change::Configured(Arc::new(config)));
            self.review_declarations(&before);
        }
        Ok(())
    }

    pub fn alter(&mut self, uid: Uid, alteration: &Alteration) -> Result<(), Refusal> {
        self.check_administrator(uid)?;
        let config = self.state.config.altered(alteration).map_err(Refusal::Config)?;
        match alteration {
            Alteration::Replace(..) if config == *self.state.config => return Ok(()),
            Alteration::Replace(digest, _) if *digest != self.state.config.digest() => return Err(Refusal::Busy),
            _ => {}
        }
        let is_new = |own: &&muster_schemas::config::PartitionConfig| {
            self.state.config.partition(&own.name).is_none_or(|old| old.policy.qos != own.policy.qos)
        };
        if let Some(name) = config
            .partitions
            .iter()
            .filter(is_new)
            .filter_map(|own| own.policy.qos.as_ref())
            .find(|name| !self.state.accounts.qos.contains_key(*name))
        {
            return Err(Refusal::Qos(format!("there is no QOS {name}")));
        }
        self.check_gres_in_use(&config)?;
        let is_smaller = config.partitions.len() < self.state.config.partitions.len()
            || config.nodes.len() < self.state.config.nodes.len();
        let nodes: BTreeSet<&Name> = config.nodes.iter().filter(|_| is_smaller).map(|node| &node.name).collect();
        for job in self
            .state
            .jobs
            .values()
            .take_while(|_| is_smaller)
            .filter(|job| !job.state.is_final() && job.runs_at_home())
        {
            if let Some(name) = job
                .spec
                .partitions
                .iter()
                .find(|name| config.partition(name).is_none() && self.state.config.partition(name).is_some())
            {
                return Err(Refusal::Config(format!("the partition {name} is in use by job {}", job.id)));
            } else if let Some(share) = job.shares.iter().find(|share| !nodes.contains(&share.node)) {
                return Err(Refusal::Config(format!("the node {} is in use by job {}", share.node, job.id)));
            }
        }
        let before = self.state.config.clone();
        self.record(Change::Altered(config.into()));
        self.review_declarations(&before);
        self.is_reconfigured = true;
        Ok(())
    }

    /// Starts no more jobs. With `cancel`, ends those that run.
    pub fn pause(&mut self, uid: Uid, cancel: bool) -> Result<(), Refusal> {
        self.check_administrator(uid)?;
        let running = self.state.index.holding_resources.iter().filter(|id| self.state.jobs[id].outcome.is_none());
        let running: Vec<JobId> = running.copied().collect();
        if !running.is_empty() && !cancel {
            return Err(Refusal::JobsRunning(running.len()));
        }
        self.record(Change::Paused);
        running.into_iter().for_each(|id| self.end_job(id, Outcome::cancelled_by(uid), Exit::default(), false));
        Ok(())
    }
}
