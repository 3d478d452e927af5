//! Changes what a job asks for, or its place in the queue.

use itertools::Itertools;
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{JobUpdate, PendingUpdate, Top},
    },
    config::Memory,
    event::Change,
    ids::{JobId, Name, Uid},
    job::{Hold, Job, JobSpec, JobState, Mail},
    request::{Request, Share},
    step::Stream,
    text::IndexSet,
    time::TimeLimit,
};

use super::{
    Core,
    admission::set_memory,
    submit::{check_chunks, check_mail, check_sizes},
};

fn take<T: Clone>(place: &mut T, new: &Option<T>) {
    new.iter().for_each(|new| place.clone_from(new));
}

pub(super) fn new_limit(update: &JobUpdate, present: Option<TimeLimit>) -> Result<Option<TimeLimit>, Refusal> {
    let Some(more) = update.more_time else { return Ok(update.time_limit) };
    let seconds = present.and_then(|limit| limit.seconds()?.checked_add_signed(more)).filter(|seconds| *seconds > 0);
    let refusal = || Refusal::Malformed("the time limit is unset, or would not be positive".into());
    seconds.map(|seconds| Some(TimeLimit::Seconds(seconds))).ok_or_else(refusal)
}

impl Core {
    /// `groups` are the caller's, and unset for an administrator.
    pub(super) fn update(
        &mut self,
        id: JobId,
        tasks: Option<IndexSet>,
        update: &JobUpdate,
        groups: Option<&[Name]>,
    ) -> Result<(), Refusal> {
        let (job, pending) = (&self.state.jobs[&id], &update.while_pending);
        let is_pending = job.state == JobState::Pending;
        if *pending != PendingUpdate::default() && !is_pending {
            return Err(Refusal::NotPending);
        }
        if update.end_time.into_iter().chain(pending.deadline).any(|time| time.seconds() < self.now.seconds()) {
            return Err(Refusal::Failed("Invalid time specified: it is in the past".into()));
        }
        let has_project_quotas =
            || self.state.config.quotas().any(|quota| quota.whom == muster_schemas::config::Whom::Project);
        if update.wckey.is_some() && !is_pending && has_project_quotas() {
            return Err(Refusal::NotPending);
        }
        let present_limit = job.started.map(|_| job.time_limit).or(job.spec.time_limit);
        let until_end = update.end_time.map(|end| match job.started {
            Some(_) => Ok(TimeLimit::Seconds(end.seconds_since(self.now) + job.run_seconds(self.now))),
            None => Err(Refusal::NotStarted),
        });
        let time_limit = until_end.transpose()?.or(new_limit(update, present_limit)?);
        let is_raised = time_limit.zip(present_limit).is_some_and(|(new, present)| new > present);
        let is_promoted = pending.nice.is_some_and(|nice| nice < 0) || update.priority.is_some_and(|new| new > 0);
        if groups.is_some() && (is_raised || is_promoted || update.admin_comment.is_some()) {
            return Err(Refusal::Denied);
        }
        let mut spec = described(&job.spec, update);
        spec.time_limit = time_limit.or(spec.time_limit);
        if pending.min_time.zip(spec.time_limit).is_some_and(|(least, limit)| least > limit) {
            return Err(Refusal::Failed("Requested time limit is invalid: TimeMin is longer than TimeLimit".into()));
        }
        if let Some(own) = &mut spec.pbs {
            own.priority = update.pbs_priority.unwrap_or(own.priority);
            own.resources.extend(
                time_limit
                    .and_then(TimeLimit::seconds)
                    .map(|seconds| ("walltime".into(), muster_schemas::pbs::format_duration(seconds))),
            );
            // Any other word on its nodes takes the place of its chunks.
            if update.resources.keys().any(|name| ["nodes", "ncpus", "mem"].contains(&&**name)) {
                own.resources.remove("select");
            }
            own.resources.extend(update.resources.clone());
        }
        match (&spec.pbs, update.resources.is_empty()) {
            (None, false) => {
                return Err(Refusal::Failed(
                    "only a job from qsub has resources in these words; use scontrol update".into(),
                ));
            }
            (_, false) if !is_pending => return Err(Refusal::NotPending),
            (Some(_), is_unchanged)
                if !is_unchanged || pending.partitions.is_some() || (is_pending && time_limit.is_some()) =>
            {
                self.resolve(&mut spec)?
            }
            _ => {}
        }
        check_sizes(&[], &spec)?;
        check_mail(&spec)?;
        if let Some(choice) = spec.choice.as_mut().filter(|_| is_pending) {
            let mut asked = described(&choice.asked, update);
            asked.time_limit = time_limit.or(asked.time_limit);
            let request = std::sync::Arc::make_mut(&mut asked.request);
            resize(request, update);
            for gres in asked.gres.iter().filter(|_| !pending.gres.is_empty()) {
                self.check_gres(Some(gres))?;
                request.chunks.iter_mut().for_each(|chunk| gres.shape(chunk));
            }
            check_chunks(request)?;
            spec.request = if choice.runs_at_home { spec.request } else { asked.request.clone() };
            choice.asked = asked.into();
        }
        if is_pending && job.runs_at_home() {
            let request = std::sync::Arc::make_mut(&mut spec.request);
            let described = spec.pbs.as_ref().map(|_| request.clone());
            resize(request, update);
            if let Some(asked) = spec.gres.as_ref().filter(|_| !pending.gres.is_empty()) {
                self.check_gres(Some(asked))?;
                request.chunks.iter_mut().for_each(|chunk| asked.shape(chunk));
            }
            if described.is_some_and(|described| described != *request) {
                return Err(Refusal::Failed("the resources of a job from qsub change by qalter -l".into()));
            }
            self.check_request(request)?;
            self.complete(&mut spec)?;
            self.associate(&mut spec)?;
            groups.into_iter().try_for_each(|groups| self.check_access(&mut spec, groups))?;
            if pending.reservation.is_some() || pending.licenses.is_some() {
                // An operator's own groups say nothing of the owner's.
                let admitting = spec
                    .reservation
                    .as_ref()
                    .and_then(|name| self.state.reservations.get(name))
                    .map_or(&[][..], |own| &own.groups);
                self.check_reserved(&spec, groups.unwrap_or(admitting))?;
            }
            self.check_partitions(&spec)?;
            let is_moved = (&spec.account, &spec.qos, &spec.partitions)
                != (&job.spec.account, &job.spec.qos, &job.spec.partitions);
            self.check_limits(&spec, u64::from(job.multiplicity()) * u64::from(is_moved && groups.is_some()))?;
        }
        pending.dependency.iter().try_for_each(|dependency| self.check_dependency(dependency, Some(job.family())))?;
        let kept = self.kept_shares(job, update)?;

        let (job, spec) = (self.isolate(id, tasks), self.share(spec));
        self.record(Change::JobUpdated { job, spec });
        kept.into_iter().for_each(|shares| self.record(Change::JobShrank { job, shares }));
        if let Some(priority) = update.priority {
            let hold = if groups.is_some() { Hold::User } else { Hold::Admin };
            let present = self.state.jobs[&job].hold;
            let hold = if priority == 0 { present.or(Some(hold)) } else { present.filter(|hold| *hold == Hold::User) };
            self.record(Change::JobHeld { job, hold });
        }
        if let Some(begin) = pending.begin {
            self.record(Change::JobDeferred { job, begin: Some(begin).filter(|begin| *begin > self.now) });
        }
        pending.dependency.iter().for_each(|new| self.record(Change::JobDepends { job, dependency: new.clone() }));
        self.ask_sites_again(job);
        Ok(())
    }

    /// What a running job is left with, if it is to give nodes back.
    fn kept_shares(&self, job: &Job, update: &JobUpdate) -> Result<Option<Vec<Share>>, Refusal> {
        let kept: Vec<Share> = match (&update.kept_nodes, update.nodes) {
            (Some(_), _) if job.started.is_none() => return Err(Refusal::NotStarted),
            (Some(nodes), _) => job.shares.iter().filter(|share| nodes.contains(&share.node)).cloned().collect(),
            (None, Some(range)) if job.started.is_some() => {
                job.shares.iter().take(range.max as usize).cloned().collect()
            }
            (None, _) => return Ok(None),
        };
        let asked = update.kept_nodes.as_ref().map(Vec::len).or(update.nodes.map(|range| range.min as usize));
        let mut used = self.state.running_work(job.id).flat_map(|step| &step.running_on);
        let problem = match kept.first() {
            _ if asked > Some(kept.len()) => "a running job can only give nodes back",
            first if first != job.shares.first() => "the job must keep its first node",
            _ if used.any(|node| kept.iter().all(|share| share.node != *node)) => {
                "a step still runs on a node that would go"
            }
            _ if !self.state.config.settings.programs.epilog.is_empty() => {
                "a job cannot shrink where there is an Epilog"
            }
            _ => return Ok(Some(kept)),
        };
        Err(Refusal::NoSuchNodes(problem.into()))
    }

    /// The jobs swap priorities with their owner's others, by their nice values.
    pub fn top(&mut self, uid: Uid, Top { jobs }: Top) -> Result<(), Refusal> {
        if !self.state.config.settings.scheduling.users_may_top {
            self.check_administrator(uid)?;
        }
        let named: Vec<&Job> = jobs.iter().unique().map(|id| self.job_of(uid, *id)).try_collect()?;
        let first = named.first().ok_or(Refusal::UnknownJob)?;
        if named.iter().any(|job| job.state != JobState::Pending) {
            return Err(Refusal::NotPending);
        }
        let is_peer = |job: &&Job| {
            let (ours, theirs) = (&first.spec, &job.spec);
            job.state == JobState::Pending
                && job.hold.is_none()
                && theirs.priority.is_none()
                && (ours.owner.uid, &ours.partitions, &ours.account)
                    == (theirs.owner.uid, &theirs.partitions, &theirs.account)
        };
        let ranking = self.ranking();
        let peers = self.state.jobs.values().filter(is_peer).map(|job| (job, ranking.best_score(job)));
        let peers = peers.sorted_by(|left, right| right.1.total_cmp(&left.1)).collect_vec();
        let reordered = named
            .iter()
            .copied()
            .filter(is_peer)
            .chain(peers.iter().map(|(job, _)| *job).filter(|job| !jobs.contains(&job.id)));
        let mut above = f64::MAX;
        let changes = reordered.zip(&peers).filter_map(|(job, (_, place))| {
            // Equal scores would leave them in the order of submission.
            let more = (ranking.best_score(job) - place.min(above - 1.0)).ceil();
            above = ranking.best_score(job) - more;
            let spec = JobSpec { nice: (f64::from(job.spec.nice) + more) as i32, ..JobSpec::clone(&job.spec) };
            (more != 0.0).then(|| Change::JobUpdated { job: job.id, spec: spec.into() })
        });
        changes.collect_vec().into_iter().for_each(|change| self.record(change));
        Ok(())
    }
}

fn described(before: &JobSpec, update: &JobUpdate) -> JobSpec {
    let (mut spec, pending) = (before.clone(), &update.while_pending);
    take(&mut spec.name, &update.name);
    take(&mut spec.comment, &update.comment);
    take(&mut spec.admin_comment, &update.admin_comment);
    take(&mut spec.extra, &update.extra);
    take(&mut spec.wckey, &update.wckey);
    take(&mut spec.account, &pending.account);
    take(&mut spec.qos, &pending.qos);
    spec.reservation = pending.reservation.clone().or(spec.reservation).filter(|name| !name.is_empty());
    take(&mut spec.nice, &pending.nice);
    take(&mut spec.partitions, &pending.partitions);
    take(&mut spec.work_dir, &pending.work_dir);
    take(&mut spec.dependency, &pending.dependency.as_ref().map(|new| new.to_string().replace("(unfulfilled)", "")));
    (spec.requeue, spec.priority) =
        (update.requeue.or(spec.requeue), update.priority.filter(|new| *new > 0).or(spec.priority));
    (spec.deadline, spec.min_time) = (pending.deadline.or(spec.deadline), pending.min_time.or(spec.min_time));
    for (spread, wish) in &pending.gres {
        spec.gres.get_or_insert_default().set(*spread, wish.clone());
    }
    spec.cpus_per_task_given |= pending.cpus_per_task.is_some();
    if update.mail_occasions.is_some() || update.mail_address.is_some() {
        let before = spec.mail.take().unwrap_or_default();
        let address = update.mail_address.clone().unwrap_or(before.address.clone());
        spec.mail = Some(Mail { address, ..update.mail_occasions.clone().unwrap_or(before) });
    }
    if let Some((array, throttle)) = spec.array.as_mut().zip(update.throttle) {
        array.throttle = Some(throttle).filter(|throttle| *throttle > 0);
    }
    if let Some(streams) = spec.batch.as_mut().map(|batch| &mut batch.streams) {
        let [input, output, error] = pending.files.clone().map(|name| name.map(Stream::File));
        take(&mut streams.input, &input);
        take(&mut streams.output, &output);
        streams.error = error.or(streams.error.take());
    }
    spec
}

fn resize(request: &mut Request, JobUpdate { nodes, while_pending: update, .. }: &JobUpdate) {
    take(&mut request.required, &update.required);
    take(&mut request.excluded, &update.excluded);
    take(&mut request.constraint, &update.constraint);
    take(&mut request.preferred, &update.preferred);
    take(&mut request.licenses, &update.licenses);
    request.switches = update.switches.or(request.switches);
    take(&mut request.contiguous, &update.contiguous);
    take(&mut request.oversubscribe, &update.oversubscribe);
    if let Some(Memory::PerCpu(amount) | Memory::PerNode(amount)) = update.memory {
        request.all_memory = amount == 0;
    }
    for chunk in &mut request.chunks {
        (chunk.nodes, chunk.copies) = (nodes.or(chunk.nodes), update.tasks.or(chunk.copies));
        chunk.copies_per_node = update.tasks_per_node.or(chunk.copies_per_node);
        chunk.node_counts.retain(|_| nodes.is_none());
        if let Some(range) = nodes.filter(|_| update.tasks.is_none()) {
            chunk.copies = chunk.copies.map(|copies| copies.max(range.min));
        }
        let (shape, new) = (&mut chunk.shape, update.shape);
        take(&mut shape.tmp_mb, &Some(new.tmp_mb).filter(|new| *new > 0));
        let places = [&mut shape.cpus, &mut shape.sockets, &mut shape.cores_per_socket, &mut shape.threads_per_core];
        let counts = places.into_iter().zip([new.cpus, new.sockets, new.cores_per_socket, new.threads_per_core]);
        counts.filter(|(_, new)| *new > 0).for_each(|(place, new)| *place = new);
        if let Some(cpus) = update.cpus_per_task.filter(|_| chunk.each.cpus > 0).map(u64::from) {
            (chunk.each.memory_mb, chunk.each.cpus) =
                ((chunk.each.memory_mb / chunk.each.cpus).saturating_mul(cpus), cpus);
        }
        update.memory.into_iter().for_each(|memory| set_memory(chunk, memory));
    }
}
