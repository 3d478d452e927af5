//! Changes what a job asks for.

use muster_schemas::{
    api::{
        Refusal,
        scheduler::{JobUpdate, PendingUpdate},
    },
    config::Memory,
    event::Change,
    ids::{JobId, Name},
    job::{JobSpec, JobState},
    request::Request,
    text::IndexSet,
    time::TimeLimit,
};

use super::{
    Core,
    submit::{check_sizes, set_memory},
};

impl Core {
    /// `groups` are the caller's, and unset for an administrator.
    pub(super) fn update(
        &mut self,
        id: JobId,
        tasks: Option<IndexSet>,
        update: &JobUpdate,
        groups: Option<&[Name]>,
    ) -> Result<(), Refusal> {
        let job = &self.state.jobs[&id];
        let JobUpdate { name, comment, time_limit, more_time, throttle, requeue, while_pending: pending } =
            update.clone();
        if pending != PendingUpdate::default() && job.state != JobState::Pending {
            return Err(Refusal::NotPending);
        }
        let present_limit = job.started.map(|_| job.time_limit).or(job.spec.time_limit);
        let shifted =
            more_time.map(|more| present_limit?.seconds()?.checked_add_signed(more).filter(|seconds| *seconds > 0));
        let shifted = shifted
            .map(|seconds| {
                seconds.ok_or(Refusal::Malformed("the time limit is unset, or would not be positive".into()))
            })
            .transpose()?;
        let time_limit = shifted.map(TimeLimit::Seconds).or(time_limit);
        let is_raised = time_limit.zip(present_limit).is_some_and(|(new, present)| new > present);
        if groups.is_some() && (is_raised || pending.nice.is_some_and(|nice| nice < 0)) {
            return Err(Refusal::Denied);
        }

        let mut spec = JobSpec::clone(&job.spec);
        resize(&mut spec.request, &pending);
        spec.cpus_per_task_given |= pending.cpus_per_task.is_some();
        spec.name = name.unwrap_or(spec.name);
        spec.comment = comment.unwrap_or(spec.comment);
        spec.time_limit = time_limit.or(spec.time_limit);
        spec.no_requeue = requeue.map_or(spec.no_requeue, |requeue| !requeue);
        spec.account = pending.account.unwrap_or(spec.account);
        spec.nice = pending.nice.unwrap_or(spec.nice);
        if let Some(partitions) = pending.partitions {
            spec.partitions = partitions;
            groups.into_iter().try_for_each(|groups| self.check_access(&mut spec, groups))?;
        }
        if let Some((array, throttle)) = spec.array.as_mut().zip(throttle) {
            array.throttle = Some(throttle).filter(|throttle| *throttle > 0);
        }
        check_sizes(&[], &spec)?;
        if job.state == JobState::Pending {
            self.check_request(&mut spec.request)?;
            self.check_partitions(&spec)?;
        }
        pending.dependency.iter().try_for_each(|dependency| self.check_dependency(dependency, Some(job.family())))?;

        let (job, spec) = (self.isolate(id, tasks), self.share(spec));
        self.record(Change::JobUpdated { job, spec });
        if let Some(begin) = pending.begin {
            self.record(Change::JobDeferred { job, begin: Some(begin).filter(|begin| *begin > self.now) });
        }
        if let Some(dependency) = pending.dependency {
            self.record(Change::JobDepends { job, dependency });
        }
        Ok(())
    }
}

fn resize(request: &mut Request, update: &PendingUpdate) {
    request.required = update.required.clone().unwrap_or(std::mem::take(&mut request.required));
    request.excluded = update.excluded.clone().unwrap_or(std::mem::take(&mut request.excluded));
    if let Some(Memory::PerCpu(amount) | Memory::PerNode(amount)) = update.memory {
        request.all_memory = amount == 0;
    }
    for chunk in &mut request.chunks {
        (chunk.nodes, chunk.copies) = (update.nodes.or(chunk.nodes), update.tasks.or(chunk.copies));
        chunk.labels = update.labels.clone().unwrap_or(std::mem::take(&mut chunk.labels));
        if let Some(cpus) = update.cpus_per_task.filter(|_| chunk.each.cpus > 0).map(u64::from) {
            (chunk.each.memory_mb, chunk.each.cpus) =
                ((chunk.each.memory_mb / chunk.each.cpus).saturating_mul(cpus), cpus);
        }
        update.memory.into_iter().for_each(|memory| set_memory(chunk, memory));
    }
}
