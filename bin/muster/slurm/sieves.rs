//! The rarer filters of `squeue` and `sacct`, which the commands apply to what the cluster lists.

use muster_schemas::{
    accounting::JobRecord,
    ids::Uid,
    job::{Job, JobState},
    request::NodeRange,
    time::{Time, TimeLimit},
};

#[derive(Default)]
pub struct QueueSieve {
    pub not_of: Option<Uid>,
    pub licenses: muster_schemas::resources::Resources,
    pub running_over_seconds: Option<u64>,
    pub running_under_seconds: Option<u64>,
}

impl QueueSieve {
    pub fn passes(&self, job: &Job, now: Time) -> bool {
        let running = (job.state == JobState::Running).then(|| job.run_seconds(now));
        let licenses = &self.licenses.named;
        self.not_of != Some(job.uid())
            && (licenses.is_empty() || licenses.keys().any(|name| job.spec.request.licenses.get(name) > 0))
            && self.running_over_seconds.is_none_or(|bound| running.is_some_and(|seconds| seconds >= bound))
            && self.running_under_seconds.is_none_or(|bound| running.is_some_and(|seconds| seconds < bound))
    }
}

#[derive(Default)]
pub struct RecordSieve {
    pub groups: Vec<u32>,
    pub features: Vec<String>,
    pub nodes: Option<NodeRange>,
    pub cpus: Option<NodeRange>,
    pub shortest_limit: Option<TimeLimit>,
    pub longest_limit: Option<TimeLimit>,
}

impl RecordSieve {
    pub fn is_empty(&self) -> bool {
        let bounds = [self.nodes.is_none(), self.cpus.is_none(), self.shortest_limit.or(self.longest_limit).is_none()];
        self.groups.is_empty() && self.features.is_empty() && bounds == [true; 3]
    }

    pub fn passes(&self, job: &JobRecord) -> bool {
        let within = |range: &Option<NodeRange>, count: u64| {
            range.as_ref().is_none_or(|range| (range.min.into()..=range.max.into()).contains(&count))
        };
        // A shortest limit alone asks for exactly that limit.
        let longest = self.longest_limit.or(self.shortest_limit);
        let limit = job.time_limit.unwrap_or_default();
        (self.groups.is_empty() || self.groups.contains(&job.gid))
            && self
                .features
                .iter()
                .all(|wanted| job.constraints.split(|c| "&|,()[]*".contains(c)).any(|name| name == wanted))
            && within(&self.nodes, job.run.nodes.into())
            && within(&self.cpus, job.run.cpus)
            && self.shortest_limit.is_none_or(|shortest| limit >= shortest)
            && longest.is_none_or(|longest| limit <= longest)
    }
}
