//! The columns of a running step.

use std::collections::HashMap;

use muster_schemas::{
    api::scheduler::Listing,
    ids::Selector,
    job::Job,
    request,
    step::{Distribution, Step},
    text::duration,
};

use super::{Field, Kind::Uncut, field};

pub struct StepRow {
    pub job: Job,
    pub step: Step,
}

impl StepRow {
    /// The steps of a listing that the selectors mean; with none, all.
    pub fn all_in(listing: Listing, selectors: &[Selector]) -> Vec<Self> {
        let jobs: HashMap<_, _> = listing.jobs.0.into_iter().map(|job| (job.id, job)).collect();
        let rows =
            listing.steps.into_iter().filter_map(|step| Some(Self { job: jobs.get(&step.key.job)?.clone(), step }));
        let means = |selector: &Selector, row: &Self| {
            [row.job.id, row.job.family(), row.job.leader()].contains(&selector.job)
                && selector.step.is_none_or(|step| step == row.step.key.step)
        };
        rows.filter(|row| selectors.is_empty() || selectors.iter().any(|selector| means(selector, row))).collect()
    }

    pub fn state(&self) -> &'static str {
        if self.step.pauses.since.is_some() { "SUSPENDED" } else { "RUNNING" }
    }

    pub fn distribution(&self) -> &'static str {
        match self.step.spec.distribution {
            Distribution::Block => "Block",
            Distribution::Plane(1) => "Cyclic",
            Distribution::Plane(_) => "Plane",
            Distribution::Arbitrary(_) => "Arbitrary",
        }
    }

    pub fn id(&self) -> String {
        format!("{}.{}", self.job.display_id(), self.step.key.step)
    }
}

#[rustfmt::skip]
pub static FIELDS: &[Field<StepRow>] = &[
    field("StepId", 'i', "STEPID", |r, _| r.id()),
    field("StepName", 'j', "NAME", |r, _| r.step.spec.name.clone()),
    field("TimeLimit", 'l', "TIME_LIMIT", |r: &StepRow, _| duration::limit(r.step.spec.time_limit, duration::short)).kind(Uncut),
    field("UserName", 'u', "USER", |r, _| r.job.spec.owner.user.to_string()),
    field("NumTasks", 'A', "TASKS", |r, _| request::task_count(&r.step.shares).to_string()),
    field("TimeUsed", 'M', "TIME", |r: &StepRow, s| duration::short(r.step.pauses.seconds_run(Some(r.step.started), s.now))).kind(Uncut).ranked(|r, _| -r.step.started.0),
    field("Nodes", 'N', "NODELIST", |r, _| request::node_list(&r.step.shares)),
    field("Partition", 'P', "PARTITION", |r, _| r.job.partition_list()),
    field("StartTime", 'S', "START_TIME", |r: &StepRow, s| s.time(r.step.started)).ranked(|r, _| r.step.started.0),
    field("UserId", 'U', "UID", |r, _| r.job.uid().to_string()),
    field("JobId", ' ', "JOBID", |r, _| r.job.id.to_string()),
    field("ArrayJobId", ' ', "ARRAY_JOB_ID", |r, _| r.job.family().to_string()),
    field("ArrayTaskId", ' ', "ARRAY_TASK_ID", |r, _| r.job.array_task().map_or("N/A".into(), |(_, task)| task.to_string())),
    field("Cluster", ' ', "CLUSTER", |r, s| super::jobs::site(&r.job, &s.cluster).into()),
    field("StepState", ' ', "STATE", |r, _| r.state().into()),
    field("NumCPUs", ' ', "CPUS", |r, _| request::total(&r.step.shares).cpus.to_string()),
];
