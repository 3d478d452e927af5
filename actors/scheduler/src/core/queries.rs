//! The requests that only read.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{AwaitJob, Awaited, Diagnose, Diagnosis, ListJobs, ListNodes, Listing, Nodes, Pong, Until},
    },
    config::{Config, PartitionConfig},
    ids::{JobId, Name, Uid},
    job::{Job, JobState, Jobs, Stage, WholeJob},
    node::NodeView,
};

use super::{
    Account, Core,
    matching::{matcher, selected},
};
use crate::policy::Explainer;

impl Core {
    pub fn pong(&self, host: &str) -> Pong {
        Pong {
            cluster: self.state.config.settings.cluster_name.clone(),
            host: host.into(),
            administrator: self.administrator,
            next_job: self.state.next_job(),
        }
    }

    pub fn diagnose(&mut self, uid: Uid, Diagnose { reset }: Diagnose) -> Result<Diagnosis, Refusal> {
        if reset {
            self.check_administrator(uid)?;
            self.counts = Diagnosis { since: self.now, ..Diagnosis::default() };
        }
        let count = |state| {
            self.state
                .jobs
                .values()
                .filter(|job| job.state == state)
                .map(|job| job.array.as_ref().map_or(1, |part| part.tasks.len().into()))
                .sum()
        };
        let cluster = self.state.config.settings.cluster_name.clone();
        Ok(Diagnosis {
            cluster,
            pending: count(JobState::Pending),
            running: count(JobState::Running),
            ..self.counts.clone()
        })
    }

    pub fn config(&self) -> Arc<Config> {
        let mut config = Config::clone(&self.state.config);
        config.settings.profile_dir = Some(self.profile_dir().into());
        config.into()
    }

    fn is_hidden(&self, partition: &PartitionConfig, viewer: &Account) -> bool {
        let uid = viewer.owner.uid;
        !self.is_administrator(uid)
            && (partition.is_hidden
                || (!partition.access.root_only && self.barrier(partition, uid, &viewer.groups).is_some()))
    }

    pub fn list_jobs(&self, viewer: &Account, ListJobs { filter, with_steps, with_hidden }: ListJobs) -> Listing {
        let (state, uid, is_meant) = (&self.state, viewer.owner.uid, matcher(&filter));
        let sees_all = !state.config.settings.private.contains("jobs") || self.is_administrator(uid);
        let hidden = state
            .config
            .partitions
            .iter()
            .filter(|partition| !with_hidden && filter.jobs.is_empty() && self.is_hidden(partition, viewer));
        let hidden: Vec<&Name> = hidden.map(|partition| &partition.name).collect();
        let matches = |job: &Job| {
            is_meant(job)
                && (job.uid() == uid || (sees_all && !job.spec.partitions.iter().all(|name| hidden.contains(&name))))
        };
        let mut jobs: Vec<Job> = match filter.jobs.is_empty() {
            true => state.jobs.values().filter(|job| matches(job)).cloned().collect(),
            false => {
                let mut found = BTreeMap::new();
                for (job, tasks) in
                    filter.jobs.iter().flat_map(|selector| selected(state, selector)).filter(|(job, _)| matches(job))
                {
                    let mut job = job.clone();
                    job.array
                        .as_mut()
                        .zip(tasks)
                        .into_iter()
                        .for_each(|(part, tasks)| (part.is_folded, part.tasks) = (tasks.len() > 1, tasks));
                    found.insert((job.id, job.array.as_ref().and_then(|part| part.tasks.first())), job);
                }
                found.into_values().collect()
            }
        };
        let mut explainer = Explainer::new(state, &self.blocked);
        for job in &mut jobs {
            (job.reason, job.state) = (explainer.reason(job), job.shown_state());
            if job.started.is_none() {
                let partition = job.spec.partitions.first().and_then(|name| state.config.partition(name));
                job.time_limit =
                    partition.map(|partition| partition.time_limit(job.spec.time_limit)).unwrap_or_default();
            }
        }
        Listing {
            cluster: state.config.settings.cluster_name.clone(),
            steps: jobs
                .iter()
                .filter(|_| with_steps)
                .flat_map(|job| state.running_steps(job.id))
                .filter(|step| step.key.step.is_users())
                .cloned()
                .collect(),
            unknown: filter.jobs.iter().map(|selector| selector.job).filter(|id| !state.was_issued(*id)).collect(),
            jobs: Jobs(jobs),
        }
    }

    pub fn script(&self, uid: Uid, id: JobId) -> Result<Bytes, Refusal> {
        let batch = self.job_of(uid, id)?.spec.batch.as_ref().ok_or(Refusal::NotBatch)?;
        Ok(self.state.blobs[&batch.script].clone())
    }

    pub fn list_nodes(&self, viewer: &Account, ListNodes { hide }: ListNodes) -> Nodes {
        let state = &self.state;
        let nodes = state.config.nodes.iter().zip(&state.index.nodes).map(|(config, entry)| NodeView {
            config: config.clone(),
            status: state.node_status.get(&config.name).cloned().unwrap_or_default(),
            allocated: entry.room.allocated.clone(),
            is_completing: entry.jobs.iter().any(|id| state.jobs[id].state == JobState::Completing),
            load: self.heard.get(&config.name).map(|(_, load)| *load),
        });
        let partitions = state.config.partitions.iter().filter(|partition| !hide || !self.is_hidden(partition, viewer));
        Nodes {
            cluster: state.config.settings.cluster_name.clone(),
            nodes: nodes.collect(),
            partitions: partitions.cloned().collect(),
        }
    }

    /// Nothing, while the job has not got there.
    pub fn awaited(&self, uid: Uid, &AwaitJob { job: id, until }: &AwaitJob) -> Result<Option<Awaited>, Refusal> {
        let job = match (self.state.index.arrays.get(&id), until) {
            (Some(_), Until::Ended) => self.ended_array(id),
            _ => {
                let job = self.job(id)?;
                let has_come = match until {
                    Until::Now => true,
                    Until::Started => {
                        job.outcome.is_some()
                            || self
                                .state
                                .components(job)
                                .chain([job])
                                .all(|job| job.started.is_some() && job.stage == Stage::Work)
                    }
                    Until::Ending => job.outcome.is_some(),
                    Until::Ended => self.state.components(job).chain([job]).all(|job| job.state.is_final()),
                };
                has_come.then(|| job.clone())
            }
        };
        if job.as_ref().is_some_and(|job| job.uid() != uid) && self.state.config.settings.private.contains("jobs") {
            self.check_administrator(uid)?;
        }
        let cluster = self.state.config.settings.cluster_name.clone();
        Ok(job.map(|job| Awaited {
            cluster,
            components: Jobs(self.state.components(&job).cloned().collect()),
            job: WholeJob(job),
        }))
    }

    /// The task that fared worst, once all have ended.
    pub(super) fn ended_array(&self, array: JobId) -> Option<Job> {
        self.state.index.arrays.get(&array).filter(|counts| counts.pending + counts.running == 0)?;
        let badness = |state, exit| (exit, state != JobState::Completed);
        let mut worst = self.state.family(array).max_by_key(|job| badness(job.state, job.exit))?.clone();
        if let Some((state, exit)) = self
            .state
            .worst_forgotten(array)
            .filter(|(state, exit)| badness(*state, *exit) > badness(worst.state, worst.exit))
        {
            (worst.state, worst.exit) = (state, exit);
        }
        Some(worst)
    }
}
