//! Sets, pulls and runs triggers.

use std::collections::HashMap;

use muster_schemas::{
    api::{
        Refusal,
        scheduler::{TriggerFilter, Triggers},
    },
    errand::Errand,
    event::Change,
    ids::Name,
    job::Owner,
    limits,
    node::Outage,
    text::hostlist,
    time::Time,
    trigger::{Happening, Trigger},
};

use super::{Chore, Core, submit::check_sizes};

const PROGRAM_SECONDS: u32 = 300;

/// A node's condition, by the happening that leads to it, and since when it has been so. Unset: it is at work.
pub type Conditions = HashMap<Name, (Option<Happening>, Time)>;

impl Core {
    pub fn triggers(&mut self, caller: Owner, call: Triggers) -> Result<Vec<Trigger>, Refusal> {
        let matching = |filter: &TriggerFilter| {
            let all = self.state.triggers.values().filter(|trigger| {
                filter.id.is_none_or(|id| id == trigger.id)
                    && filter.job.is_none_or(|job| Some(job) == trigger.job)
                    && filter.user.is_none_or(|uid| uid == trigger.owner.uid)
            });
            all.cloned().collect::<Vec<_>>()
        };
        match call {
            Triggers::List(filter) => Ok(matching(&filter)),
            Triggers::Clear(filter) => {
                let (own, others): (Vec<_>, Vec<_>) = (matching(&filter).into_iter())
                    .partition(|trigger| trigger.owner.uid == caller.uid || self.is_administrator(caller.uid));
                own.iter().for_each(|trigger| self.record(Change::TriggerCleared { id: trigger.id }));
                if own.is_empty() && !others.is_empty() { Err(Refusal::Denied) } else { Ok(own) }
            }
            Triggers::Set(trigger) => {
                self.set_trigger(Trigger { owner: caller, pulled: None, ..trigger }).map(|set| vec![set])
            }
        }
    }

    fn set_trigger(&mut self, mut trigger: Trigger) -> Result<Trigger, Refusal> {
        self.check_can_act_as(trigger.owner.uid)?;
        self.check_nodes(&mut trigger.nodes)?;
        check_sizes(&[], &trigger)?;
        trigger.job.iter().try_for_each(|id| self.job(*id).map(drop))?;
        if !trigger.command.first().is_some_and(|program| program.starts_with('/')) {
            return Err(Refusal::Malformed("the program needs an absolute path".into()));
        }
        let own = || self.state.triggers.values().filter(|other| other.owner.uid == trigger.owner.uid);
        // As in Slurm, and so that a request which is sent twice sets one.
        if let Some(same) = own().find(|other| **other == Trigger { id: other.id, ..trigger.clone() }) {
            return Ok(same.clone());
        }
        Refusal::check_limit("The number of the user's triggers", own().count() + 1, limits::TRIGGERS)?;
        self.review_triggers();
        trigger.id = self.state.last_trigger + 1;
        self.record(Change::TriggerSet(trigger.clone()));
        Ok(trigger)
    }

    fn node_conditions(&self) -> Conditions {
        let nodes = self.state.config.nodes.iter().zip(&self.state.index.nodes).map(|(node, entry)| {
            let status = self.state.node_status.get(&node.name);
            let before = self.conditions.get(&node.name);
            let condition = match status.and_then(|status| status.drain.as_ref()).map(|drain| drain.kind) {
                Some(Outage::Down) => Some(Happening::NodeDown),
                Some(Outage::Fail) => Some(Happening::NodeFailing),
                Some(Outage::Drain) if entry.tenants.is_empty() => Some(Happening::NodeDrained),
                Some(Outage::Drain) => Some(Happening::NodeDraining),
                // One that a new scheduler has not heard from yet has not gone down.
                None if !entry.usable && self.heard.contains_key(&node.name) => Some(Happening::NodeDown),
                None => entry.tenants.is_empty().then_some(Happening::NodeIdle),
            };
            let since = before.filter(|(same, _)| *same == condition).map_or(self.now, |(_, since)| *since);
            (node.name.clone(), (condition, since))
        });
        nodes.collect()
    }

    /// Pulls those whose happening has come, and runs those that are due.
    pub(super) fn review_triggers(&mut self) {
        let conditions = self.node_conditions();
        let is_reconfigured = std::mem::take(&mut self.is_reconfigured);
        for mut trigger in self.state.triggers.values().cloned().collect::<Vec<_>>() {
            let before = trigger.pulled.clone();
            trigger.pulled = before.clone().or_else(|| self.pull(&trigger, &conditions, is_reconfigured));
            let due = trigger.pulled.take_if(|(due, _)| *due <= self.now);
            let is_orphan = trigger.job.is_some_and(|job| self.state.family(job).all(|job| job.state.is_final()));
            if let Some((_, subject)) = &due {
                let command =
                    trigger.command.iter().chain(Some(subject).filter(|word| !word.is_empty())).cloned().collect();
                let user = Some(trigger.owner.clone());
                self.chores.push(Chore::Other(Errand {
                    command,
                    user,
                    timeout_seconds: PROGRAM_SECONDS,
                    ..Errand::default()
                }));
            }
            let is_spent = due.is_some() && (!trigger.is_permanent || trigger.job.is_some());
            if is_spent || (is_orphan && trigger.pulled.is_none()) {
                self.record(Change::TriggerCleared { id: trigger.id });
            } else if trigger.pulled != before {
                self.record(Change::TriggerSet(trigger));
            }
        }
        (self.conditions, self.triggers_reviewed) = (conditions, self.now);
    }

    fn pull(&self, trigger: &Trigger, conditions: &Conditions, is_reconfigured: bool) -> Option<(Time, String)> {
        use Happening::*;
        let later = |time: Time| Time(time.0.saturating_add(Time::from_seconds(trigger.offset_seconds.into()).0));
        let family = || trigger.job.into_iter().flat_map(|id| self.state.family(id));
        let job = || trigger.job.map(|id| id.to_string()).unwrap_or_default();
        let is_watched = |node: &Name| match trigger.job {
            Some(_) => family().flat_map(|job| &job.shares).any(|share| share.node == *node),
            None => trigger.nodes.is_empty() || trigger.nodes.contains(node),
        };
        trigger.on.iter().find_map(|happening| match happening {
            JobEnded => family().all(|job| job.state.is_final()).then(|| (later(self.now), job())),
            TimeLimit => {
                family().filter_map(|job| job.deadline()).any(|end| later(end) <= self.now).then(|| (self.now, job()))
            }
            Reconfigured => is_reconfigured.then(|| (later(self.now), String::new())),
            _ => {
                let has_come = |(node, (condition, since)): &(&Name, &(Option<Happening>, Time))| {
                    let before = self.conditions.get(*node).map_or(*condition, |(before, _)| *before);
                    let is_back = [None, Some(NodeIdle)].contains(condition);
                    let is_new = !trigger.is_permanent || later(*since) > self.triggers_reviewed;
                    is_watched(node)
                        && match happening {
                            NodeIdle => *condition == Some(NodeIdle) && later(*since) <= self.now && is_new,
                            NodeUp => is_back && before == Some(NodeDown),
                            NodeResumed => is_back && ![None, Some(NodeIdle)].contains(&before),
                            _ => *condition == Some(*happening) && before != *condition,
                        }
                };
                let nodes = hostlist::sorted(conditions.iter().filter(has_come).map(|(node, _)| node));
                (!nodes.is_empty()).then(|| (if *happening == NodeIdle { self.now } else { later(self.now) }, nodes))
            }
        })
    }
}
