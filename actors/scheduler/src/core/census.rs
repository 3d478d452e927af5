//! Counts the jobs for metrics, in one pass and without copying them.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use muster_schemas::{
    api::{
        Refusal,
        metrics::{Census, Glance, Grouping, Scraping, Tally},
        scheduler::{Filter, ListJobs},
    },
    config::PartitionConfig,
    ids::Uid,
    job::{Job, JobState, Jobs, Stage},
};

use super::Core;

#[derive(Default)]
struct Counter<'a> {
    tally: Tally,
    nodes: HashSet<&'a str>,
}

impl<'a> Counter<'a> {
    fn add(&mut self, job: &'a Job, partition: Option<&PartitionConfig>) {
        let (tally, count) = (&mut self.tally, u64::from(job.multiplicity()));
        tally.states[job.state as usize] += count;
        match job.state {
            JobState::Pending if job.hold.is_some() => tally.held += count,
            JobState::Running | JobState::Suspended => {
                tally.configuring += u64::from(job.stage < Stage::Work);
                for share in &job.shares {
                    tally.allocated += &share.resources;
                    self.nodes.insert(&share.node);
                }
            }
            JobState::Completing => {
                tally.requeuing += u64::from(job.outcome.is_some_and(|outcome| outcome.state == JobState::Requeued))
            }
            _ => {}
        }
        if let Some(partition) = partition.filter(|_| job.state == JobState::Pending) {
            let request = &job.spec.request;
            let least = request.min_nodes();
            let most =
                request.chunks.iter().filter_map(|chunk| chunk.nodes).map(|range| range.max).fold(least, u32::max);
            let raise = |(a, b): (u32, u32)| (a.max(least), b.max(most));
            tally.asked_nodes = raise(tally.asked_nodes);
            if job.hold.is_none() {
                tally.asked_nodes_unheld = raise(tally.asked_nodes_unheld);
            }
            if most < partition.min_nodes || partition.max_nodes.is_some_and(|limit| least > limit) {
                tally.past_node_limit += count;
            }
        }
    }
}

impl Core {
    pub fn census(&self, uid: Uid, Census { groupings }: Census) -> Result<Vec<BTreeMap<String, Tally>>, Refusal> {
        Refusal::check_limit("The number of groupings", groupings.len(), 4)?;
        let sees_all = !self.state.config.settings.private.contains("jobs") || self.is_operator(uid);
        let partitions: HashMap<&str, _> = self.state.config.partitions.iter().map(|own| (&*own.name, own)).collect();
        let mut counters: Vec<HashMap<&str, Counter>> = groupings.iter().map(|_| HashMap::new()).collect();
        let own = self.state.jobs.values().filter(|job| !job.is_copy() && job.granted_to().is_none());
        for job in own.filter(|job| sees_all || self.may_see(uid, job)) {
            for (grouping, groups) in groupings.iter().zip(&mut counters) {
                let mut add = |name, partition| groups.entry(name).or_default().add(job, partition);
                match (grouping, &job.partition) {
                    (Grouping::All, _) => add("", None),
                    (Grouping::User, _) => add(&job.spec.owner.user, None),
                    (Grouping::Account, _) => add(&job.spec.account, None),
                    (Grouping::Partition, Some(name)) => add(name, None),
                    (Grouping::Partition, None) => {
                        job.spec.partitions.iter().for_each(|name| add(name, partitions.get(&**name).copied()))
                    }
                }
            }
        }
        let close =
            |(name, Counter { tally, nodes }): (&str, _)| (name.into(), Tally { nodes: nodes.len() as u64, ..tally });
        Ok(counters.into_iter().map(|groups| groups.into_iter().map(close).collect()).collect_vec())
    }

    pub fn glance(&self, uid: Uid, Glance { each }: Glance) -> Jobs {
        let some = |states: &[JobState]| {
            let seen = self.state.jobs.values().filter(|job| states.contains(&job.state) && self.may_see(uid, job));
            let filter = Filter {
                jobs: seen.take(each).map(|job| job.id.into()).collect(),
                states: states.into(),
                ..Filter::default()
            };
            let listing = (!filter.jobs.is_empty()).then(|| self.list_jobs(ListJobs { filter, ..ListJobs::default() }));
            listing.into_iter().flat_map(|listing| listing.jobs.0).take(each)
        };
        let holding = some(&[JobState::Running, JobState::Suspended, JobState::Completing]);
        Jobs(holding.chain(some(&[JobState::Pending, JobState::SpecialExit])).collect())
    }

    pub fn scraping(&self, uid: Uid) -> Scraping {
        let settings = &self.state.config.settings;
        let users = &settings.http.metrics_users;
        Scraping {
            anybody: users.is_empty() && settings.private.iter().all(|kind| kind == "none"),
            caller: self.is_operator(uid) || users.contains(&*self.caller.owner.user),
        }
    }

    pub fn count_pass(&mut self, span: std::time::Duration) {
        self.counts.passes.add(span);
        self.counts.last_pass = self.now;
        self.counts.classes.add(self.state.index.ready.len());
        self.counts.timeline.add(self.state.index.holding_resources.len() + self.state.reservations.len());
    }
}
