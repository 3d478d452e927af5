//! A job's record has one size. Accounting is told of the times when it held another.

use muster_schemas::{
    facts::Fact, ids::JobId, job::Job, quota::NODES, request::Share, resources::Resources, time::Time,
};

use super::State;

fn size(job: &Job) -> Resources {
    let mut all = job.tracked();
    all.set(&NODES.into(), job.node_count().into());
    all
}

impl State {
    /// Comes before a suspension ends.
    pub(super) fn note_pause(&mut self, at: Time, id: JobId) {
        if let Some(job) = self.jobs.get(&id)
            && let Some(from) = job.pauses.since
        {
            let (held, counted) = (Resources::default(), size(job));
            self.touched.facts.push((at, Fact::Held { job: (id, job.attempt), from, until: at, held, counted }));
        }
    }

    pub(super) fn shrink(&mut self, at: Time, id: JobId, shares: &[Share]) {
        let Some(held) = self.jobs.get(&id).map(size) else { return };
        self.change_job(id, at, |job| job.shares = shares.into());
        let job = &self.jobs[&id];
        let (from, until) = (job.started.unwrap_or(at), job.pauses.since.unwrap_or(at));
        let fact = Fact::Held { job: (id, job.attempt), from, until, held, counted: size(job) };
        self.touched.facts.push((at, fact));
    }
}
