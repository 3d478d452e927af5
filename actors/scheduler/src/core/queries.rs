//! The requests that only read.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use itertools::Itertools;
use muster_schemas::{
    api::{
        Refusal,
        policy::{ListPriorities, Priorities, Why},
        scheduler::{AwaitJob, Awaited, Diagnose, Diagnosis, Filter, ListJobs, ListNodes, Listing, Nodes, Pong, Until},
    },
    config::{Config, PartitionConfig},
    ids::{JobId, Name, Uid},
    job::{Job, JobState, Jobs, Stage, WholeJob},
    node::NodeView,
    step::Step,
    time::YEAR_SECONDS,
};

use super::{
    Core,
    matching::{better_informed, matcher, selected},
};
use crate::{
    policy::{self, Explainer},
    state::Rank,
};

impl Core {
    /// The token is the secret part of a step's name in MPI, so only the client that started it is told.
    pub fn without_token(step: &Step) -> Step {
        Step { token: Default::default(), ..step.clone() }
    }

    pub fn pong(&self, host: &str, absent: &[String]) -> Pong {
        Pong {
            cluster: self.state.config.settings.cluster_name.clone(),
            host: host.into(),
            administrator: self.administrator,
            next_job: self.state.next_job(),
            absent: absent.into(),
        }
    }

    pub fn diagnose(&mut self, uid: Uid, Diagnose { reset }: Diagnose) -> Result<Diagnosis, Refusal> {
        if reset {
            self.check_administrator(uid)?;
            self.counts = Diagnosis { since: self.now, ..Diagnosis::default() };
        }
        let count = |state| {
            self.state.jobs.values().filter(|job| job.state == state).map(|job| u64::from(job.multiplicity())).sum()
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

    fn is_hidden(&self, partition: &PartitionConfig) -> bool {
        let uid = self.caller.owner.uid;
        !self.is_administrator(uid)
            && (partition.is_hidden
                || (!partition.access.root_only && self.barrier(partition, uid, &self.caller.groups).is_some()))
    }

    pub fn list_jobs(&self, call: ListJobs) -> Listing {
        let ListJobs { filter, with_steps, with_hidden, with_forecast, with_offers } = call;
        let (state, uid, is_meant) = (&self.state, self.caller.owner.uid, matcher(&filter));
        let hidden = state
            .config
            .partitions
            .iter()
            .filter(|partition| !with_hidden && filter.jobs.is_empty() && self.is_hidden(partition));
        let hidden: Vec<&Name> = hidden.map(|partition| &partition.name).collect();
        let matches = |job: &Job| {
            is_meant(job)
                && (!job.is_copy() || (with_offers && !job.is_claim()))
                && (job.uid() == uid
                    || (self.may_see(uid, job)
                        && !(job.runs_at_home() && job.spec.partitions.iter().all(|name| hidden.contains(&name)))))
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
        jobs.iter_mut().for_each(Job::show_news);
        let (ranking, is_wanted) = (
            self.ranking(),
            with_forecast && jobs.iter().any(|job| job.state == JobState::Pending && job.eligible.is_some()),
        );
        let (mut explainer, mut starts) =
            (Explainer::new(ranking), if is_wanted { policy::forecast::forecast(ranking) } else { Default::default() });
        for job in &mut jobs {
            // What waits for jobs without a time limit has no start to speak of.
            job.forecast = starts
                .remove(&job.id)
                .filter(|(start, _)| start.seconds_since(self.now) < YEAR_SECONDS / 2)
                .map(Box::new);
            job.priority = ranking.priority(job);
            (job.reason, job.state) = (explainer.reason(job), job.shown_state());
            if job.started.is_none() {
                let partition = job.spec.partitions.first().and_then(|name| state.config.partition(name));
                job.time_limit =
                    partition.map(|partition| partition.time_limit(job.spec.time_limit)).unwrap_or_default();
            }
        }
        let unknown = filter
            .jobs
            .iter()
            .filter(|one| !state.was_issued(one.job) && state.federation.origin_of(one.job).is_none());
        let origins = filter.jobs.iter().filter_map(|one| better_informed(state, one));
        let stepping = jobs.iter().take_while(|_| with_steps && !filter.jobs.is_empty());
        let hosts = stepping.filter(|job| !job.state.is_final()).filter_map(Job::granted_to);
        Listing {
            elsewhere: origins.chain(hosts).unique().cloned().collect(),
            cluster: state.config.settings.cluster_name.clone(),
            steps: jobs
                .iter()
                .filter(|_| with_steps)
                .flat_map(|job| state.running_steps(job.id))
                .filter(|step| step.key.step.is_users())
                .map(Self::without_token)
                .collect(),
            unknown: unknown.map(|selector| selector.job).collect(),
            jobs: Jobs(jobs),
        }
    }

    pub fn priorities(&self, ListPriorities { filter }: ListPriorities) -> Priorities {
        let listing = self.list_jobs(ListJobs {
            filter: Filter { states: vec![JobState::Pending], ..filter },
            ..ListJobs::default()
        });
        let (ranking, mut jobs, mut factors) = (self.ranking(), Vec::new(), Vec::new());
        for job in listing.jobs.0.into_iter().filter(|job| job.eligible.is_some() && job.spec.priority.is_none()) {
            for partition in job.spec.partitions.iter().filter_map(|name| self.state.config.partition(name)) {
                let there = Job { partition: Some(partition.name.clone()), ..job.clone() };
                factors.push(ranking.factors(&job.spec, partition, &Rank::of(&job, self.now)));
                jobs.push(Job { priority: ranking.priority(&there), ..there });
            }
        }
        Priorities {
            cluster: self.state.config.settings.cluster_name.clone(),
            settings: self.state.config.settings.scheduling.clone(),
            jobs: Jobs(jobs),
            factors,
        }
    }

    pub fn why(&self, uid: Uid, Why { job: selector }: Why) -> Result<Vec<String>, Refusal> {
        if let Some(origin) = better_informed(&self.state, &selector) {
            return Err(Refusal::Elsewhere(origin.clone()));
        }
        // Of an array, the tasks that wait are the interesting ones.
        let found = selected(&self.state, &selector).map(|(job, _)| job).filter(|job| !job.is_copy());
        let job = found.min_by_key(|job| (job.granted_to().is_some(), job.state));
        let job = job.ok_or_else(|| self.job(selector.job).err().unwrap_or(Refusal::UnknownJob))?;
        let is_visible = |job: &Job| self.may_see(uid, job);
        is_visible(job).then_some(()).ok_or(Refusal::Denied)?;
        let mut shown = job.clone();
        shown.show_news();
        let mut lines = policy::explain(self.ranking(), &shown, &is_visible);
        // This site's nodes and queue have no bearing on it.
        let waits_for_others = job.is_offered() || job.hold == Some(muster_schemas::job::Hold::NoSite);
        let is_elsewhere = job.granted_to().is_some() || (!job.runs_at_home() && waits_for_others);
        lines.truncate(if is_elsewhere { 1 } else { usize::MAX });
        Ok([lines, self.whereabouts(job)].concat())
    }

    pub fn script(&self, uid: Uid, id: JobId) -> Result<Bytes, Refusal> {
        if self.job(id)?.uid() != uid {
            self.check_administrator(uid)?;
        }
        let batch = self.job(id)?.spec.batch.as_ref().ok_or(Refusal::NotBatch)?;
        Ok(self.state.blobs[&batch.script].clone())
    }

    pub fn list_nodes(&self, ListNodes { hide }: ListNodes) -> Nodes {
        let state = &self.state;
        let nodes = state.config.nodes.iter().zip(&state.index.nodes).map(|(config, entry)| NodeView {
            config: config.clone(),
            status: muster_schemas::node::NodeStatus {
                drain: state.node_status.get(&config.name).and_then(|status| status.drain.clone()),
                ..state.node_status.get(config.host()).cloned().unwrap_or_default()
            },
            allocated: entry.room.allocated.clone(),
            device_loads: entry.room.device_loads.clone(),
            is_completing: entry.tenants.keys().any(|(_, id)| state.jobs[id].state == JobState::Completing),
            reservation: (entry
                .reservations
                .iter()
                .map(|name| &state.reservations[name])
                .filter(|reservation| reservation.is_active(self.now)))
            .map(|reservation| (reservation.name.clone(), reservation.is_for_maintenance()))
            .max_by_key(|(_, is_for_maintenance)| *is_for_maintenance),
            load: self.heard.get(config.host()).map(|(_, load)| *load),
        });
        let scheduling = &state.config.settings.scheduling;
        let partitions = state.config.partitions.iter().filter(|partition| !hide || !self.is_hidden(partition));
        Nodes {
            cluster: state.config.settings.cluster_name.clone(),
            nodes: nodes.collect(),
            partitions: partitions
                .cloned()
                .update(|own| {
                    own.policy.shown_mode =
                        scheduling.preemption(own.policy.preempt_mode.unwrap_or(scheduling.preempt_mode))
                })
                .collect(),
        }
    }

    /// Nothing, while the job has not got there.
    pub fn awaited(&self, uid: Uid, &AwaitJob { job: id, until }: &AwaitJob) -> Result<Option<Awaited>, Refusal> {
        let job = match (self.state.index.arrays.get(&id), until) {
            // Only its origin knows of all its tasks and attempts.
            (_, Until::Ended) if let Some(origin) = self.state.federation.origin_of(id) => {
                return Err(Refusal::Elsewhere(origin.clone()));
            }
            (Some(_), Until::Ended) => self.ended_array(id),
            _ => {
                let job = self.job(id)?;
                let has_come = match until {
                    Until::Now => true,
                    Until::Started => {
                        job.outcome.is_some()
                            || job.news().is_some()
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
        if job.as_ref().is_some_and(|job| !self.may_see(uid, job)) {
            return Err(Refusal::Denied);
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
