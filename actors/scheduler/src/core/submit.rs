//! Accepts a job, or says what is wrong with it.

use std::sync::Arc;

use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Submit, Submitted},
    },
    codec,
    config::{Access, Memory, PartitionConfig, PartitionState},
    dependency::{Dependency, Kind},
    event::Change,
    ids::{JobId, Name, Uid},
    job::{Hold, JobSpec, Owner},
    limits,
    request::{Chunk, Request},
    step::{Profiling, Series},
    text::IndexSet,
};

use super::Core;
use crate::policy::{self, Obstacle, obstacle};

const RECENT_SPECS: usize = 8;

impl Core {
    pub fn submit(&mut self, owner: Owner, groups: &[Name], call: Submit) -> Result<Submitted, Refusal> {
        let Submit { token, mut spec, script, context, hold, begin, dependency, test_only } = call;
        if let Some(job) = self.state.index.job_tokens.get(&(owner.uid, token)) {
            return Ok(Submitted { job: *job, ..Submitted::default() });
        }
        // Only root can run tasks as somebody else.
        if ![Uid::ROOT, owner.uid].contains(&self.administrator) {
            return Err(Refusal::Denied);
        }
        let settings = &self.state.config.settings;
        Refusal::check_limit("The number of jobs", self.state.jobs.len() + 1, settings.max_job_count as usize)?;
        Refusal::check_limit("The script's size in bytes", script.len(), limits::SCRIPT_BYTES)?;
        check_sizes(&context, &spec)?;
        if spec.nice < 0 {
            self.check_administrator(owner.uid)?;
        }
        spec.no_requeue |= !settings.job_requeue;
        if spec.account.is_empty() && owner.uid == Uid::ROOT {
            spec.account = "root".into();
        }
        spec.owner = owner;
        spec.for_one_step &= spec.batch.is_none();
        self.check_array(&spec)?;
        self.check_profiling(&spec.profiling)?;
        self.check_dependency(&dependency, None)?;
        self.check_request(&mut spec.request)?;
        self.complete(&mut spec)?;
        self.check_access(&mut spec, groups)?;
        check_mail(&spec)?;
        let earliest = begin.unwrap_or(self.now).max(self.now);
        if spec.latest_start().is_some_and(|latest| latest < earliest) {
            return Err(Refusal::Deadline);
        }
        let corresponding = corresponding_tasks(&spec, &dependency)?;
        let excess = self.check_partitions(&spec)?;
        if test_only {
            let estimate = policy::estimate(&self.state, &spec, earliest);
            let estimate = estimate
                .ok_or_else(|| Refusal::PartitionLimit(excess.unwrap_or("its nodes are down or drained".into())))?;
            return Ok(Submitted { job: self.state.next_job(), warnings: Vec::new(), estimate: Some(estimate) });
        }

        if let Some(batch) = &mut spec.batch {
            (batch.script, batch.context) = (self.store(&script), self.store(&context));
        }
        let (job, spec) = (self.state.next_job(), self.share(spec));
        self.record(Change::JobSubmitted { job, token, spec, hold: hold.then_some(Hold::User) });
        if let Some(begin) = begin.filter(|begin| *begin > self.now) {
            self.record(Change::JobDeferred { job, begin: Some(begin) });
        }
        for task in corresponding.iter() {
            let mut dependency = dependency.clone();
            for condition in
                dependency.conditions.iter_mut().filter(|condition| condition.kind == Kind::AfterCorresponding)
            {
                let has_task = self
                    .state
                    .family(condition.job)
                    .next()
                    .and_then(|other| other.spec.array.as_ref())
                    .is_some_and(|array| array.tasks.contains(task));
                (condition.kind, condition.task) = (Kind::AfterOk, has_task.then_some(task));
            }
            let job = self.isolate(job, Some(IndexSet::one(task)));
            self.record(Change::JobDepends { job, dependency });
        }
        if corresponding.is_empty() && !dependency.is_met() {
            self.record(Change::JobDepends { job, dependency });
        }
        let warnings = excess.map(|excess| format!("job {job} cannot start as the cluster stands: {excess}"));
        Ok(Submitted { job, warnings: warnings.into_iter().collect(), estimate: None })
    }

    /// Drops the partitions that the owner may not use, and refuses if that leaves none.
    pub(super) fn check_access(&self, spec: &mut JobSpec, groups: &[Name]) -> Result<(), Refusal> {
        let (is_admin, asked) = (self.check_administrator(spec.owner.uid).is_ok(), spec.partitions.join(","));
        let admits = |access: &Access| {
            is_admin
                || (!access.root_only
                    && (access.groups.is_empty() || access.groups.iter().any(|group| groups.contains(group))))
        };
        spec.partitions
            .retain(|name| self.state.config.partition(name).is_none_or(|partition| admits(&partition.access)));
        if spec.partitions.is_empty() { Err(Refusal::PartitionForbidden(asked)) } else { Ok(()) }
    }

    pub(super) fn share(&mut self, spec: JobSpec) -> Arc<JobSpec> {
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
        for condition in &dependency.conditions {
            let (id, member) = (condition.job, self.state.family(condition.job).next());
            let has =
                |task| member.is_none_or(|job| job.spec.array.as_ref().is_some_and(|array| array.tasks.contains(task)));
            let problem = match condition.task {
                _ if !self.state.was_issued(id) => format!("there is no job {id}"),
                _ if of == Some(id) => format!("job {id} would wait for itself"),
                Some(task) if !has(task) => format!("job {id} has no task {task}"),
                _ => continue,
            };
            return Err(Refusal::Dependency(problem));
        }
        Ok(())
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
        if !(1..=limits::CHUNKS).contains(&request.chunks.len()) || !request.chunks.iter().all(is_sound) {
            return Err(Refusal::Malformed("the counts of nodes, tasks or CPUs are zero, too large or at odds".into()));
        }
        let mut labels = request.chunks.iter().flat_map(|chunk| chunk.labels.iter().flatten());
        match labels.find(|label| !self.state.config.nodes.iter().any(|node| node.labels.contains(label))) {
            Some(unknown) => Err(Refusal::UnknownLabel(format!("no node has {unknown}"))),
            None => Ok(()),
        }
    }

    /// Fills in the partition and the memory where the submitter left them open.
    fn complete(&self, spec: &mut JobSpec) -> Result<(), Refusal> {
        let config = &self.state.config;
        if spec.partitions.is_empty() {
            let default =
                config.partitions.iter().find(|partition| partition.is_default).ok_or(Refusal::NoPartition)?;
            spec.partitions.push(default.name.clone());
        }
        let partition = self.partition(&spec.partitions[0])?;
        if spec.min_time.is_some_and(|least| least <= partition.max_time) {
            spec.time_limit = spec.time_limit.map(|asked| asked.min(partition.max_time));
        }
        let default = partition.default_memory.or(config.settings.default_memory);
        let request = &mut spec.request;
        if request.all_memory || request.minimum().memory_mb > 0 {
            return Ok(());
        }
        match default {
            Some(memory) => request.chunks.iter_mut().for_each(|chunk| set_memory(chunk, memory)),
            None => request.all_memory = true,
        }
        Ok(())
    }

    fn partition(&self, name: &str) -> Result<&PartitionConfig, Refusal> {
        self.state.config.partition(name).ok_or_else(|| Refusal::UnknownPartition(name.into()))
    }

    /// Refuses a job that no partition's nodes could hold. One that is only past a partition's
    /// limits waits for them to change, as in Slurm, and gets a warning.
    pub(super) fn check_partitions(&self, spec: &JobSpec) -> Result<Option<String>, Refusal> {
        if [spec.time_limit, spec.min_time]
            .iter()
            .flatten()
            .any(|limit| limit.seconds() > Some(limits::TIME_LIMIT_SECONDS))
        {
            return Err(Refusal::OverLimit {
                what: "The time limit in seconds".into(),
                limit: limits::TIME_LIMIT_SECONDS,
            });
        }
        let partitions: Vec<_> = spec.partitions.iter().map(|name| self.partition(name)).collect::<Result<_, _>>()?;
        let mut verdicts: Vec<_> =
            partitions.into_iter().map(|partition| self.check_partition(spec, partition)).collect();
        verdicts.sort_by_key(|verdict| (verdict.is_err(), verdict.as_ref().is_ok_and(Option::is_some)));
        verdicts.into_iter().next().ok_or(Refusal::NoPartition)?
    }

    fn check_partition(&self, spec: &JobSpec, partition: &PartitionConfig) -> Result<Option<String>, Refusal> {
        if matches!(partition.state, PartitionState::Drain | PartitionState::Inactive) {
            return Err(Refusal::PartitionClosed);
        }
        let Some(obstacle) = obstacle(&self.state, spec, partition) else { return Ok(None) };
        let nodes = || {
            self.state.index.partition_nodes[&partition.name]
                .iter()
                .map(|number| &self.state.index.nodes[*number].capacity)
        };
        let largest_mb = nodes().map(|node| node.memory_mb).max().unwrap_or(u64::MAX);
        let most_cpus = nodes().map(|node| node.cpus).max().unwrap_or(u64::MAX);
        for chunk in &spec.request.chunks {
            let max_nodes = chunk.nodes.map_or(u32::MAX, |range| range.max);
            let mut least = chunk
                .each
                .times(chunk.copies.map_or(chunk.copies_per_node.unwrap_or(1), |all| all.div_ceil(max_nodes)).into());
            least += &chunk.per_node;
            if least.cpus > most_cpus {
                return Err(Refusal::NoSuchNodes(format!(
                    "{} CPUs on one node, where the largest has {most_cpus}",
                    least.cpus
                )));
            } else if least.memory_mb > largest_mb {
                return Err(Refusal::NoSuchMemory { asked_mb: least.memory_mb, largest_mb });
            }
        }
        match obstacle.excess() {
            Some(excess) if self.state.config.settings.enforce_partition_limits => Err(Refusal::PartitionLimit(excess)),
            None if obstacle == Obstacle::Shape => {
                Err(Refusal::NoSuchNodes(format!("the nodes of {} that it may use cannot hold it", partition.name)))
            }
            excess => Ok(excess),
        }
    }
}

pub(super) fn set_memory(chunk: &mut Chunk, memory: Memory) {
    (chunk.each.memory_mb, chunk.per_node.memory_mb) = match memory {
        Memory::PerCpu(each) => (each.saturating_mul(chunk.each.cpus), each.saturating_mul(chunk.per_node.cpus)),
        Memory::PerNode(amount) => (0, amount),
    };
}

/// The address becomes an argument of the mail program, which must take it for nothing else.
fn check_mail(spec: &JobSpec) -> Result<(), Refusal> {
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

fn is_sound(chunk: &Chunk) -> bool {
    let counts = [chunk.copies, chunk.copies_per_node, chunk.nodes.map(|range| range.min)];
    let nodes_fit = chunk.nodes.is_none_or(|range| chunk.min_nodes() <= range.max && range.min <= chunk.min_copies());
    counts.into_iter().flatten().all(|count| (1..=limits::TASKS).contains(&count))
        && chunk.copies_per_node.is_none_or(|copies| copies <= limits::TASKS_PER_NODE)
        && chunk.each.amounts().chain(chunk.per_node.amounts()).all(|amount| amount <= limits::AMOUNT)
        && chunk.each.cpus + chunk.per_node.cpus > 0
        && nodes_fit
}
