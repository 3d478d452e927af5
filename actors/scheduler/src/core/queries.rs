//! The requests that only read.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{AwaitJob, Awaited, ListJobs, Listing, Nodes, Pong, Until},
    },
    config::Config,
    ids::{JobId, Uid},
    job::{Job, JobState, Jobs, WholeJob},
    node::NodeView,
};

use super::{
    Core,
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

    pub fn config(&self) -> Arc<Config> {
        let mut config = Config::clone(&self.state.config);
        config.settings.profile_dir = Some(self.profile_dir().into());
        config.into()
    }

    pub fn list_jobs(&self, ListJobs { filter, with_steps }: ListJobs) -> Listing {
        let (state, matches) = (&self.state, matcher(&filter));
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
            job.reason = explainer.reason(job);
            if job.started.is_none() {
                let partition = job.spec.partitions.first().and_then(|name| state.config.partition(name));
                job.time_limit =
                    partition.map(|partition| partition.time_limit(job.spec.time_limit)).unwrap_or_default();
            }
        }
        Listing {
            steps: jobs.iter().filter(|_| with_steps).flat_map(|job| state.running_steps(job.id)).cloned().collect(),
            unknown: filter.jobs.iter().map(|selector| selector.job).filter(|id| !state.was_issued(*id)).collect(),
            jobs: Jobs(jobs),
        }
    }

    pub fn script(&self, uid: Uid, id: JobId) -> Result<Bytes, Refusal> {
        let batch = self.job_of(uid, id)?.spec.batch.as_ref().ok_or(Refusal::NotBatch)?;
        Ok(self.state.blobs[&batch.script].clone())
    }

    pub fn list_nodes(&self) -> Nodes {
        let state = &self.state;
        let nodes = state.config.nodes.iter().zip(&state.index.nodes).map(|(config, entry)| NodeView {
            config: config.clone(),
            status: state.node_status.get(&config.name).cloned().unwrap_or_default(),
            allocated: entry.allocated.clone(),
            load: self.heard.get(&config.name).map(|(_, load)| *load),
        });
        Nodes { nodes: nodes.collect(), partitions: state.config.partitions.clone() }
    }

    /// Nothing, while the job has not got there.
    pub fn awaited(&self, &AwaitJob { job: id, until }: &AwaitJob) -> Result<Option<Awaited>, Refusal> {
        let job = match (self.state.index.arrays.get(&id), until) {
            (Some(_), Until::Ended) => self.ended_array(id),
            _ => {
                let job = self.job(id)?;
                let has_come = match until {
                    Until::Now => true,
                    Until::Started => job.state != JobState::Pending,
                    Until::Ending => job.outcome.is_some(),
                    Until::Ended => job.state.is_final(),
                };
                has_come.then(|| job.clone())
            }
        };
        Ok(job.map(|job| Awaited { cluster: self.state.config.settings.cluster_name.clone(), job: WholeJob(job) }))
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
