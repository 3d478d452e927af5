//! Accepts a job, or says what is wrong with it.

use std::sync::Arc;

use bytes::Bytes;
use muster_schemas::{
    accounting::{Kept, KeptText},
    api::{
        Refusal,
        scheduler::{Submit, Submitted},
    },
    codec,
    dependency::{Condition, Dependency, Kind},
    event::Change,
    ids::{JobId, Name, Uid},
    job::{Component, Hold, JobSpec},
    limits,
    request::{Chunk, Request},
    resources::Resources,
    step::{Context, Profiling, Series},
    text::IndexSet,
};

use super::{Account, Core};
use crate::policy;

const RECENT_SPECS: usize = 8;

/// A submission that has passed every check.
pub(super) struct Admitted {
    call: Submit,
    /// The array's tasks, if each waits for a task of its own.
    corresponding: IndexSet,
    /// The limit of a partition that it is past.
    excess: Option<String>,
}

impl Core {
    pub fn submit(&mut self, account: &Account, mut call: Submit) -> Result<Submitted, Refusal> {
        let cluster = self.state.config.settings.cluster_name.clone();
        if let Some(job) = self.state.index.job_tokens.get(&(account.owner.uid, call.token)) {
            return Ok(Submitted { job: *job, cluster, ..Submitted::default() });
        }
        call.spec.recurrence = None;
        let admitted = self.admit(account, call)?;
        let Admitted { call, excess, .. } = &admitted;
        if call.test_only {
            let estimate =
                policy::forecast::estimate(self.ranking(), &call.spec, call.begin.unwrap_or(self.now).max(self.now));
            let why_not = || Refusal::PartitionLimit(excess.clone().unwrap_or("its nodes are down or drained".into()));
            return Ok(Submitted {
                job: self.state.next_job(),
                cluster,
                warnings: Vec::new(),
                estimate: Some(estimate.ok_or_else(why_not)?),
            });
        }
        let (excess, job) = (excess.clone(), self.enqueue(admitted));
        let warnings = excess.map(|excess| format!("job {job} cannot start as the cluster stands: {excess}"));
        Ok(Submitted { job, cluster, warnings: warnings.into_iter().collect(), estimate: None })
    }

    pub(super) fn admit(&self, account: &Account, mut call: Submit) -> Result<Admitted, Refusal> {
        let count = 1 + call.components.len();
        self.check_can_act_as(account.owner.uid)?;
        let choice = self.choose_sites(&account.owner, &call)?;
        Refusal::check_limit("The number of components", count, limits::COMPONENTS)?;
        self.check_job_count(count)?;
        Refusal::check_limit("The script's size in bytes", call.script.len(), limits::SCRIPT_BYTES)?;
        check_sizes(&call.context, &(&call.spec, &call.components))?;
        self.check_dependency(&call.dependency, None)?;
        let (earliest, mut excess) = (call.begin.unwrap_or(self.now).max(self.now), None);
        for (offset, spec) in (0..).zip([&mut call.spec].into_iter().chain(&mut call.components)) {
            spec.component =
                (count > 1).then_some(Component { leader: self.state.next_job(), offset, count: count as u32 });
            spec.batch.take_if(|_| offset > 0);
            spec.recurrence.take_if(|_| count > 1);
            spec.choice = choice.clone();
            if choice.as_ref().is_some_and(|choice| !choice.runs_at_home) {
                spec.owner = account.owner.clone();
                self.check_array(spec)?;
                check_chunks(&spec.request).and_then(|()| check_mail(spec))?;
            } else {
                let jobs = spec.array.as_ref().map_or(count as u32, |array| array.tasks.len());
                excess = excess.or(self.admit_spec(account, spec, jobs)?).filter(|_| choice.is_none());
            }
            if spec.latest_start().is_some_and(|latest| latest < earliest) {
                return Err(Refusal::Deadline);
            }
        }
        if count > 1 {
            let specs = [&call.spec].into_iter().chain(&call.components);
            let licenses: Resources = specs.clone().map(|spec| &spec.request.licenses).sum();
            if !licenses.fits_in(&self.state.config.licenses()) {
                return Err(Refusal::License("the cluster has too few for all its components at once".into()));
            } else if excess.is_none() && !policy::fit_together(&self.state, specs) {
                return Err(Refusal::NoSuchNodes("the nodes cannot hold all its components at once".into()));
            }
        }
        Ok(Admitted { corresponding: corresponding_tasks(&call.spec, &call.dependency)?, call, excess })
    }

    pub(super) fn check_job_count(&self, more: usize) -> Result<(), Refusal> {
        let most = self.state.config.settings.max_job_count as usize;
        Refusal::check_limit("The number of jobs", self.state.jobs.values().len() + more, most)
    }

    /// `jobs` is how many it adds to the queue.
    pub(super) fn admit_spec(
        &self,
        account: &Account,
        spec: &mut JobSpec,
        jobs: u32,
    ) -> Result<Option<String>, Refusal> {
        let Account { owner, groups } = account;
        let settings = &self.state.config.settings;
        if spec.nice < 0 || spec.priority.is_some() || !spec.admin_comment.is_empty() {
            self.check_operator(owner.uid)?;
        }
        spec.owner = owner.clone();
        spec.for_one_step &= spec.batch.is_none();
        spec.requeue = spec.requeue.or((!settings.job_requeue).then_some(false));
        spec.cancel_if_hopeless = spec.cancel_if_hopeless.or(settings.cancel_if_hopeless.then_some(true));
        if let Some(batch) = &mut spec.batch {
            batch.streams.append = batch.streams.append.or(settings.append_output.then_some(true));
        }
        self.resolve(spec)?;
        self.check_array(spec)?;
        self.check_profiling(&spec.profiling)?;
        self.check_gres(spec.gres.as_deref())?;
        self.check_request(Arc::make_mut(&mut spec.request))?;
        self.complete(spec)?;
        self.associate(spec)?;
        self.check_access(spec, groups)?;
        self.check_reserved(spec, groups)?;
        check_mail(spec)?;
        Ok(self.check_partitions(spec)?.or(self.check_limits(spec, jobs.into())?))
    }

    pub(super) fn enqueue(&mut self, Admitted { call, corresponding, .. }: Admitted) -> JobId {
        let Submit { token, mut spec, script, context, hold, begin, dependency, components, .. } = call;
        if let Some(batch) = &mut spec.batch {
            (batch.script, batch.context) = (self.store(&script), self.store(&context));
            self.keep_texts(self.state.next_job(), spec.owner.uid, &script, &context);
        }
        let job = self.state.next_job();
        for (offset, spec) in (0..).zip([spec].into_iter().chain(components)) {
            let (job, spec) = (JobId(job.0 + offset), self.share(spec));
            self.record(Change::JobSubmitted { job, token, spec, hold: hold.then_some(Hold::User) });
            self.counts.submitted += 1;
            if let Some(begin) = begin.filter(|begin| *begin > self.now) {
                self.record(Change::JobDeferred { job, begin: Some(begin) });
            }
            if corresponding.is_empty() && !dependency.is_met() && self.state.jobs[&job].leader() == job {
                self.record(Change::JobDepends { job, dependency: dependency.clone() });
            }
        }
        for task in corresponding.iter() {
            let mut dependency = dependency.clone();
            for condition in
                dependency.conditions.iter_mut().filter(|condition| condition.kind == Kind::AfterCorresponding)
            {
                let array = self.state.family(condition.job).next().and_then(|other| other.spec.array.as_ref());
                let is_abroad = self.state.federation.origin_of(condition.job).is_some();
                let has_it = is_abroad || array.is_some_and(|array| array.tasks.contains(task));
                (condition.kind, condition.task) = (Kind::AfterOk, has_it.then_some(task));
            }
            let job = self.isolate(job, Some(IndexSet::one(task)));
            self.record(Change::JobDepends { job, dependency });
        }
        job
    }

    /// Hands accounting what `AccountingStoreFlags` asks for.
    pub(super) fn keep_texts(&mut self, job: JobId, owner: Uid, script: &Bytes, context: &Bytes) {
        let stored = &self.state.config.settings.stored;
        let environment = || codec::decode::<Context>(context).unwrap_or_default().environment;
        let texts = [
            stored.contains("job_script").then(|| (Kept::Script, script.clone())),
            stored.contains("job_env").then(|| (Kept::Environment, environment())),
        ];
        self.ledger.texts.extend(texts.into_iter().flatten().map(|(kind, bytes)| KeptText { job, owner, kind, bytes }));
    }

    pub(super) fn share(&mut self, mut spec: JobSpec) -> Arc<JobSpec> {
        spec.request = Arc::unwrap_or_clone(spec.request).shared();
        if let Some(equal) = self.recent_specs.iter().find(|recent| ***recent == spec) {
            return equal.clone();
        }
        let spec = Arc::new(spec);
        self.recent_specs.truncate(RECENT_SPECS - 1);
        self.recent_specs.push_front(spec.clone());
        spec
    }

    fn check_array(&self, spec: &JobSpec) -> Result<(), Refusal> {
        let Some(array) = &spec.array else { return Ok(()) };
        let size = self.state.config.settings.max_array_size;
        match array.tasks.last() {
            _ if spec.batch.is_none() => Err(Refusal::NotBatch),
            _ if spec.component.is_some() => Err(Refusal::Array("a heterogeneous job cannot be one".into())),
            None => Err(Refusal::Array("it has no tasks".into())),
            Some(last) if last >= size => {
                Err(Refusal::Array(format!("the index {last} is not below MaxArraySize, {size}")))
            }
            _ if array.throttle == Some(0) => Err(Refusal::Array("its throttle is zero".into())),
            _ => Ok(()),
        }
    }

    /// Sampling also enforces memory limits where cgroups do not, so it may not be made rarer.
    pub(super) fn check_profiling(&self, profiling: &Profiling) -> Result<(), Refusal> {
        let settings = &self.state.config.settings;
        let enforces = settings.count_memory && settings.task_period() > 0;
        let is_rarer = |&(series, period): &(Series, u32)| {
            series == Series::Task && !(1..=settings.task_period()).contains(&period)
        };
        if enforces && profiling.periods.iter().any(is_rarer) { Err(Refusal::Frequency) } else { Ok(()) }
    }

    pub(super) fn check_dependency(&self, dependency: &Dependency, of: Option<JobId>) -> Result<(), Refusal> {
        Refusal::check_limit("The number of dependencies", dependency.conditions.len(), limits::DEPENDENCIES)?;
        dependency.conditions.iter().try_for_each(|condition| self.check_condition(condition, of))
    }

    /// Another site says later whether it has the job.
    pub(super) fn check_condition(&self, condition: &Condition, of: Option<JobId>) -> Result<(), Refusal> {
        let (id, member) = (condition.job, self.state.family(condition.job).next());
        let has =
            |task| member.is_none_or(|job| job.spec.array.as_ref().is_some_and(|array| array.tasks.contains(task)));
        Err(Refusal::Dependency(match condition.task {
            _ if self.state.federation.origin_of(id).is_some() => return Ok(()),
            _ if !self.state.was_issued(id) => format!("there is no job {id}"),
            _ if of == Some(id) => format!("job {id} would wait for itself"),
            Some(task) if !has(task) => format!("job {id} has no task {task}"),
            _ => return Ok(()),
        }))
    }

    /// Checks that the nodes exist, and sorts them for policy to search.
    pub(super) fn check_nodes(&self, names: &mut Vec<Name>) -> Result<(), Refusal> {
        names.sort();
        names.dedup();
        match names.iter().find(|name| !self.state.index.node_numbers.contains_key(*name)) {
            Some(unknown) => Err(Refusal::UnknownNode(unknown.to_string())),
            None => Ok(()),
        }
    }

    pub(super) fn check_request(&self, request: &mut Request) -> Result<(), Refusal> {
        self.check_nodes(&mut request.required)?;
        self.check_nodes(&mut request.excluded)?;
        self.check_nodes(&mut request.chunks.iter().filter_map(|chunk| chunk.host.clone()).collect())?;
        check_chunks(request)?;
        if request.chunks.len() > 1 && request.chunks.iter().any(|chunk| chunk.pooled.is_some()) {
            return Err(Refusal::Gres("GPUs in all go with one chunk only".into()));
        }
        let mut labels =
            [&request.constraint, &request.preferred, &request.leading].into_iter().flat_map(|own| own.labels());
        match labels.find(|label| !self.state.config.nodes.iter().any(|node| node.labels.contains(label))) {
            Some(unknown) => Err(Refusal::UnknownLabel(format!("no node has {unknown}"))),
            None => Ok(()),
        }
    }
}

/// The address becomes an argument of the mail program, which must take it for nothing else.
pub(super) fn check_mail(spec: &JobSpec) -> Result<(), Refusal> {
    let is_plain = |address: &str| {
        address.starts_with(|c: char| c.is_ascii_alphanumeric())
            && address.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"@.+-_=".contains(&byte))
    };
    match spec.mail.as_ref().filter(|mail| !mail.address.is_empty() && !mail.address.split(',').all(is_plain)) {
        Some(mail) => Err(Refusal::Malformed(format!("\"{}\" is not a mail address", mail.address))),
        None => Ok(()),
    }
}

/// The array's tasks, if each waits for a task of its own.
fn corresponding_tasks(spec: &JobSpec, dependency: &Dependency) -> Result<IndexSet, Refusal> {
    let waits = dependency.conditions.iter().any(|condition| condition.kind == Kind::AfterCorresponding);
    let tasks = spec.array.as_ref().filter(|_| waits).map(|array| array.tasks.clone()).unwrap_or_default();
    let records = tasks.len() as usize * dependency.conditions.len();
    Refusal::check_limit("The number of aftercorr tasks times their conditions", records, limits::CORRESPONDING_TASKS)
        .map(|()| tasks)
}

pub(super) fn check_sizes(context: &[u8], description: &impl serde::Serialize) -> Result<(), Refusal> {
    Refusal::check_limit("The environment's size in bytes", context.len(), limits::ENVIRONMENT_BYTES)?;
    Refusal::check_limit(
        "The size in bytes of the arguments and options",
        codec::encode(description).len(),
        limits::DESCRIPTION_BYTES,
    )
}

pub(super) fn check_chunks(request: &Request) -> Result<(), Refusal> {
    let are_sound = (1..=limits::CHUNKS).contains(&request.chunks.len()) && request.chunks.iter().all(is_sound);
    let problem = "the counts of nodes, tasks or CPUs are zero, too large or at odds";
    are_sound.then_some(()).ok_or_else(|| Refusal::Malformed(problem.into()))
}

fn is_sound(chunk: &Chunk) -> bool {
    let counts = [
        chunk.copies,
        chunk.copies_per_node,
        chunk.nodes.map(|range| range.min),
        chunk.pooled.as_ref().map(|pooled| pooled.count),
    ];
    let nodes_fit = chunk.nodes.is_none_or(|range| chunk.min_nodes() <= range.max && range.min <= chunk.min_copies());
    counts.into_iter().flatten().all(|count| (1..=limits::TASKS).contains(&count))
        && chunk.copies_per_node.is_none_or(|copies| copies <= limits::TASKS_PER_NODE)
        && chunk.each.amounts().chain(chunk.per_node.amounts()).all(|amount| amount <= limits::AMOUNT)
        && chunk.each.cpus + chunk.per_node.cpus > 0
        && nodes_fit
        && (!chunk.is_gathered || chunk.min_copies() as usize <= limits::CHUNKS)
        && chunk.pooled.as_ref().is_none_or(|pooled| {
            let copies = u64::from(pooled.count) * u64::from(pooled.copies_each);
            pooled.each.amounts().all(|amount| amount <= limits::AMOUNT)
                && chunk.min_nodes() <= pooled.count
                && (copies == 0 || chunk.copies.map(u64::from) == Some(copies))
        })
        && chunk.node_counts.len() <= limits::NODE_COUNTS
}
