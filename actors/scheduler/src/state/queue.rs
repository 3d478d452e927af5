//! The classes of waiting jobs, and the order within each.

use std::{cmp::Ordering, sync::Arc};

use muster_schemas::{
    federation::Abroad,
    ids::JobId,
    job::{Job, JobSpec},
    time::Time,
};

/// Jobs that the same nodes would suit, and the same limits and priority apply to. If one cannot start, none behind it can.
#[derive(Clone, Debug)]
pub struct Class(pub Arc<JobSpec>);

impl Ord for Class {
    fn cmp(&self, other: &Self) -> Ordering {
        let (ours, theirs) = (&self.0, &other.0);
        if Arc::ptr_eq(ours, theirs) {
            return Ordering::Equal;
        }
        fn key(spec: &JobSpec) -> impl Ord {
            let standing = (
                spec.owner.uid,
                spec.owner.gid,
                &spec.wckey,
                &spec.account,
                &spec.qos,
                spec.nice,
                spec.priority,
                &spec.reservation,
            );
            (spec.time_limit, spec.min_time, spec.deadline, standing, &spec.partitions, spec.component)
        }
        let requests = || {
            if Arc::ptr_eq(&ours.request, &theirs.request) {
                Ordering::Equal
            } else {
                ours.request.cmp(&theirs.request)
            }
        };
        key(ours).cmp(&key(theirs)).then_with(requests)
    }
}

impl PartialOrd for Class {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Class {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Class {}

/// A job's place in its class, where lower goes first, and the times that its priority depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// No other job has been ended to make room for it, and no claim has kept room for it.
    pub is_ordinary: bool,
    /// Of another site's job: the local one that it came after.
    pub family: JobId,
    first_task: u32,
    pub job: JobId,
    pub submitted: Time,
    pub eligible: Time,
    /// From when it goes ahead of shorter jobs.
    pub due: Option<Time>,
}

impl Rank {
    /// One that is not eligible is ranked as if it had just become so.
    pub fn of(job: &Job, now: Time) -> Self {
        let first_task = job.array.as_ref().and_then(|part| part.tasks.first()).unwrap_or(0);
        let (eligible, due) = (job.eligible.unwrap_or(now), job.outlook.map(|(_, due)| due));
        let is_ordinary = job
            .displacements
            .last()
            .is_none_or(|(at, _, by)| *by != job.id || *at < job.submitted.max(job.eligible.unwrap_or_default()));
        let (is_ordinary, family) = match job.abroad.as_deref() {
            Some(Abroad::Offer { turn, .. }) => (true, *turn),
            Some(Abroad::Guest { turn, .. }) => (false, *turn),
            _ => (is_ordinary, job.family()),
        };
        Self { is_ordinary, family, first_task, job: job.id, submitted: job.submitted, eligible, due }
    }
}
