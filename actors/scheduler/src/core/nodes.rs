//! Takes the nodes' reports and the administrator's changes to them.

use std::{collections::BTreeSet, sync::Arc};

use muster_schemas::{
    api::{Refusal, scheduler::DrainNodes},
    config::{Alteration, Config},
    event::{Change, PartEnd, PartHistory},
    ids::{Incarnation, JobId, Name, StepKey, Uid},
    job::{Exit, JobState, Outcome, Owner},
    node::{Drain, Inventory},
    orders::{EndedPart, Order, Report},
    step::Stop,
};
use tracing::{info_span, warn};

use super::Core;

impl Core {
    pub fn report(&mut self, node: &Name, report: Report) {
        match report {
            _ if !self.state.index.node_numbers.contains_key(node) => {}
            Report::State { inventory, load, running, ended } => {
                self.heard.insert(node.clone(), (self.now, load));
                self.register(node, inventory);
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

    fn parts(&self, node: &str) -> &BTreeSet<StepKey> {
        &self.state.index.nodes[self.state.index.node_numbers[node]].parts
    }

    fn register(&mut self, node: &Name, inventory: Inventory) {
        if self.incarnation(node).is_some_and(|known| known != inventory.incarnation) {
            self.lose(node);
        }
        let status = self.state.node_status.get(node);
        if !status.is_some_and(|status| status.responding && status.inventory.as_ref() == Some(&inventory)) {
            self.record(Change::NodeRegistered { node: node.clone(), inventory });
        }
    }

    /// Ends the jobs that cannot do without the node, and the steps that run on it.
    fn fail_jobs_on(&mut self, node: &Name) {
        let outcome = JobState::NodeFail.into();
        let needs_node = |id: &&JobId| {
            let job = &self.state.jobs[id];
            let vital = if job.spec.survives_nodes { &job.shares[..1] } else { &job.shares };
            job.outcome.is_none() && vital.iter().any(|share| share.node == *node)
        };
        for id in self.state.index.holding_resources.iter().filter(needs_node).copied().collect::<Vec<_>>() {
            info_span!("job", %id).in_scope(|| warn!("failed with its node {node}"));
            self.end_job(id, outcome, Exit::code(1), false);
        }
        self.parts(node).clone().into_iter().for_each(|key| self.stop_step(key, Stop { outcome, at_once: false }));
    }

    /// The node's keeper has died, and the processes that it held were killed.
    fn lose(&mut self, node: &Name) {
        self.fail_jobs_on(node);
        for key in self.parts(node).clone() {
            self.record(Change::PartEnded { key, node: node.clone(), end: PartEnd::default() });
        }
    }

    /// Repeats the orders that the node has missed, and stops what should not be there.
    fn reconcile(&mut self, node: &Name, running: Vec<StepKey>, ended: Vec<StepKey>) {
        let running: BTreeSet<StepKey> = running.into_iter().collect();
        let ended: BTreeSet<StepKey> = ended.into_iter().collect();
        let expected = self.parts(node).clone();
        for key in expected.difference(&ended) {
            match self.state.steps[key].stop {
                Some(stop) => self.order([node], &self.stop_order(*key, stop)),
                None if !running.contains(key) => self.launch(*key, Some(node)),
                None => {}
            }
        }
        for key in running.difference(&expected) {
            let stop = Stop { outcome: JobState::NodeFail.into(), at_once: true };
            self.order([node], &self.stop_order(*key, stop));
        }
    }

    fn end_part(&mut self, node: &Name, EndedPart { key, end, history }: EndedPart) {
        if self.parts(node).contains(&key) {
            if let Some(error) = &end.launch_error {
                info_span!("job", id = %key.job).in_scope(|| warn!("step {key} could not start on {node}: {error}"));
            }
            self.record(Change::PartEnded { key, node: node.clone(), end });
            if !history.is_empty() {
                self.histories.push(PartHistory { key, node: node.clone(), points: history });
            }
            // Steps do not outlive their job's script or main step.
            if self.state.jobs[&key.job].state == JobState::Completing {
                self.stop_steps(key.job, Stop { outcome: JobState::Cancelled.into(), at_once: false });
            }
        }
        self.order([node], &Order::Forget(key));
    }

    /// Gives no new jobs to the nodes that have been silent for `SlurmdTimeout`. What runs there may
    /// well still be running, so it is left alone.
    pub fn note_silent_nodes(&mut self) {
        let timeout = self.state.config.settings.node_timeout_seconds.into();
        let is_overdue =
            |name: &Name| self.heard.get(name).is_none_or(|(heard, _)| self.now.seconds_since(*heard) > timeout);
        let silent = self.state.node_status.iter().filter(|(name, status)| status.responding && is_overdue(name));
        for node in silent.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            warn!("node {node} is not responding");
            self.record(Change::NodeSilent { node });
        }
    }

    pub fn drain(
        &mut self,
        caller: &Owner,
        DrainNodes { mut nodes, reason, is_down }: DrainNodes,
    ) -> Result<(), Refusal> {
        self.check_administrator(caller.uid)?;
        self.check_nodes(&mut nodes)?;
        let drain = reason.map(|reason| Drain { reason, user: caller.user.clone(), since: self.now, is_down });
        nodes.retain(|node| {
            drain.is_some() || self.state.node_status.get(node).is_some_and(|status| status.drain.is_some())
        });
        if nodes.is_empty() {
            return Err(Refusal::NodeState);
        }
        for node in nodes {
            self.record(Change::NodeDrained { node: node.clone(), drain: drain.clone() });
            is_down.then(|| self.fail_jobs_on(&node));
        }
        Ok(())
    }

    /// Takes on what `slurm.conf` says now.
    pub fn configure(&mut self, uid: Uid, config: Config) -> Result<(), Refusal> {
        self.check_administrator(uid)?;
        let kept: BTreeSet<&Name> = config.nodes.iter().map(|node| &node.name).collect();
        for job in self.state.index.holding_resources.iter().map(|id| &self.state.jobs[id]) {
            if let Some(share) = job.shares.iter().find(|share| !kept.contains(&share.node)) {
                return Err(Refusal::Config(format!("it drops the node {}, on which job {} runs", share.node, job.id)));
            }
        }
        if *self.state.file_config != config {
            self.record(Change::Configured(Arc::new(config)));
        }
        Ok(())
    }

    pub fn alter(&mut self, uid: Uid, alteration: &Alteration) -> Result<(), Refusal> {
        self.check_administrator(uid)?;
        if let Alteration::DeletePartition(name) = alteration
            && let Some(job) =
                self.state.jobs.values().find(|job| !job.state.is_final() && job.spec.partitions.contains(name))
        {
            return Err(Refusal::Config(format!("the partition {name} is in use by job {}", job.id)));
        }
        self.record(Change::Altered(self.state.config.altered(alteration).map_err(Refusal::Config)?.into()));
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
