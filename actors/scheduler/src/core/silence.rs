//! Nodes that stop answering. What ran there may still be running, so a batch job's next attempt waits until the node
//! has ended the last one: two attempts never share their files.

use muster_schemas::{
    event::{Change, PartEnd},
    hosts::HostChange,
    ids::{Name, StepId, StepKey},
    job::{Hold, JobState},
};
use tracing::warn;

use super::Core;

/// Six heartbeats.
const NO_NEW_JOBS_AFTER_SECONDS: u32 = 30;

impl Core {
    /// The caller counts only the time in which it could have heard the nodes, and not by the wall clock.
    pub fn note_silence(&mut self, seconds: u32) {
        let timeout = self.state.config.settings.node_timeout_seconds;
        let known = self.state.node_status.iter().filter(|(_, status)| status.inventory.is_some());
        for (node, responding) in known.map(|(node, status)| (node.clone(), status.responding)).collect::<Vec<_>>() {
            let silence = self.silences.entry(node.clone()).or_default();
            *silence = silence.saturating_add(seconds);
            let silence = *silence;
            if responding && silence > timeout.min(NO_NEW_JOBS_AFTER_SECONDS) {
                warn!("node {node} is not responding");
                self.record(Change::NodeSilent { node: node.clone() });
            }
            if silence > timeout && self.state.index.node_numbers.contains_key(&node) {
                self.give_up_on(&node);
            }
        }
        let is_over = |key: &&StepKey| self.state.jobs.get(&key.job).is_none_or(|job| job.state.is_final());
        let over: Vec<StepKey> = self.state.hosts.stranded.keys().filter(is_over).copied().collect();
        over.into_iter().for_each(|key| self.record(Change::Hosts(HostChange::Settled(key))));
    }

    /// Requeues or fails the node's jobs without waiting for it. An epilog that then begins there goes the next time.
    pub(super) fn give_up_on(&mut self, node: &Name) {
        self.silences.insert(node.clone(), u32::MAX);
        self.fail_jobs_on(node, true);
        for key in self.parts(node).clone() {
            let job = &self.state.jobs[&key.job];
            if key.step == StepId::Batch && job.outcome.is_some_and(|outcome| outcome.state == JobState::Requeued) {
                if job.hold.is_none() {
                    self.record(Change::JobHeld { job: key.job, hold: Some(Hold::SilentNode) });
                }
                self.record(Change::Hosts(HostChange::Stranded(key, node.clone())));
            }
            self.record(Change::PartEnded { key, node: node.clone(), end: PartEnd::default() });
        }
    }

    pub(super) fn stranded_on(&self, node: &Name) -> Vec<StepKey> {
        self.state.hosts.stranded.iter().filter(|(_, on)| *on == node).map(|(key, _)| *key).collect()
    }

    /// This attempt's script has certainly ended.
    pub(super) fn settle(&mut self, key: StepKey) {
        self.record(Change::Hosts(HostChange::Settled(key)));
        let is_last = !self.state.hosts.stranded.keys().any(|other| other.job == key.job);
        if is_last && self.state.jobs.get(&key.job).is_some_and(|job| job.hold == Some(Hold::SilentNode)) {
            self.record(Change::JobHeld { job: key.job, hold: None });
        }
    }
}
