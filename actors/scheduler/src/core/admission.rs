//! What a partition and the site demand of a job's description, and the defaults that they fill in.

use muster_schemas::{
    api::Refusal,
    config::{Memory, PartitionConfig, PartitionState},
    ids::{Name, Uid},
    job::JobSpec,
    limits,
    request::{Chunk, Request},
};

use super::Core;
use crate::policy::{Obstacle, obstacle};

impl Core {
    /// Whom the partition keeps out, in Slurm's words, if that is this user.
    pub(super) fn barrier(&self, partition: &PartitionConfig, uid: Uid, groups: &[Name]) -> Option<&'static str> {
        let access = &partition.access;
        let is_member = access.groups.is_empty() || access.groups.iter().any(|group| groups.contains(group));
        (!self.is_administrator(uid) && (access.root_only || !is_member)).then_some("User's group")
    }

    /// Drops the partitions that the job may not use, and refuses if that leaves none.
    pub(super) fn check_access(&self, spec: &mut JobSpec, groups: &[Name]) -> Result<(), Refusal> {
        let (config, mut refusal) = (&self.state.config, Refusal::NoPartition);
        let admits = |allowed: &[Name], denied: &[Name], name: &str| {
            let is_among = |list: &[Name]| list.iter().any(|item| **item == *name);
            if allowed.is_empty() { !is_among(denied) } else { is_among(allowed) }
        };
        let mut partitions = std::mem::take(&mut spec.partitions);
        partitions.retain(|name| {
            let Some(partition @ PartitionConfig { access, .. }) = config.partition(name) else { return true };
            let bars = [
                (spec.owner.uid == Uid::ROOT && (access.no_root_jobs || config.settings.no_root_jobs), "User root"),
                (!admits(&access.accounts, &access.denied_accounts, &spec.account), "Job's account"),
                (!admits(&access.qos, &access.denied_qos, &spec.qos), "Job's QOS"),
                (!admits(&access.hosts, &[], &spec.submit_host), "Submitting host"),
            ];
            let who =
                self.barrier(partition, spec.owner.uid, groups).or(bars.iter().find(|bar| bar.0).map(|bar| bar.1));
            who.inspect(|who| refusal = Refusal::PartitionForbidden { who: (*who).into(), partition: name.to_string() })
                .is_none()
        });
        spec.partitions = partitions;
        if spec.partitions.is_empty() { Err(refusal) } else { Ok(()) }
    }

    fn choose_partition(&self, spec: &mut JobSpec) -> Result<(), Refusal> {
        if spec.partitions.is_empty() {
            let default = self.state.config.default_partition().ok_or(Refusal::NoPartition)?;
            spec.partitions.push(default.name.clone());
        }
        Ok(())
    }

    /// Makes the request of a job that is described in PBS's words.
    pub(super) fn resolve(&self, spec: &mut JobSpec) -> Result<(), Refusal> {
        self.choose_partition(spec)?;
        let (site, Some(own)) = (&self.state.config.site, &mut spec.pbs) else { return Ok(()) };
        let partition = self.partition(&spec.partitions[0])?;
        let (mut request, limit) =
            muster_schemas::pbs::resolve(&mut own.resources, site, [&partition.policy.rules, &site.rules])?;
        if limit.is_some_and(|limit| limit > partition.max_time) {
            return Err(Refusal::PastMaximum(format!(
                "resources_max.walltime is {}",
                muster_schemas::pbs::format_duration(partition.max_time.seconds().unwrap_or(0))
            )));
        }
        let index = &self.state.index;
        for chunk in request.chunks.iter_mut().filter(|_| !index.served.is_empty()) {
            let mut nodes = index.partitions[&partition.name].nodes.iter();
            let holds = |node: &usize| {
                chunk.each.fits_in(&index.nodes[*node].room.capacity) && chunk.accepts(&self.state.config.nodes[*node])
            };
            chunk.is_gathered = !nodes.any(holds);
        }
        (spec.request, spec.time_limit) = (request.into(), limit);
        Ok(())
    }

    /// Fills in the partition and the memory where the submitter left them open.
    pub(super) fn complete(&self, spec: &mut JobSpec) -> Result<(), Refusal> {
        let config = &self.state.config;
        self.choose_partition(spec)?;
        for name in &mut spec.partitions {
            let chain =
                std::iter::successors(config.partition(name), |closed| config.partition(closed.alternate.as_ref()?));
            let open = chain.take(config.partitions.len()).find(|partition| !is_closed(partition));
            *name = open.map_or(&*name, |open| &open.name).clone();
        }
        let partition = self.partition(&spec.partitions[0])?;
        if spec.min_time.is_some_and(|least| least <= partition.max_time) {
            spec.time_limit = spec.time_limit.map(|asked| asked.min(partition.max_time));
        }
        let (request, most) =
            (std::sync::Arc::make_mut(&mut spec.request), partition.max_memory.or(config.settings.max_memory));
        if request.memory_is_optional {
            return Ok(());
        }
        for chunk in request.chunks.iter_mut().filter(|chunk| config.settings.one_task_per_core && chunk.each.cpus > 0)
        {
            chunk.shape.copies_per_core = chunk.shape.copies_per_core.max(1);
        }
        let names_no_memory = |request: &Request| !request.all_memory && request.minimum().memory_mb == 0;
        if let Some(asked) = &spec.gres {
            let defaults = [partition.per_gpu, config.settings.per_gpu];
            let cpus = defaults
                .iter()
                .map(|own| own.cpus)
                .find(|cpus| *cpus > 0 && !spec.cpus_per_task_given && asked.cpus_per_gpu == 0);
            let memory =
                defaults.iter().map(|own| own.memory_mb).find(|memory| *memory > 0 && names_no_memory(request));
            request
                .chunks
                .iter_mut()
                .for_each(|chunk| chunk.give_each_gpu(cpus.unwrap_or(0).into(), memory.unwrap_or(0)));
        }
        let is_open = names_no_memory(request);
        let default = partition.default_memory.or(config.settings.default_memory).filter(|_| is_open);
        if let Some(memory) = default.or(most.filter(|_| is_open || request.all_memory)) {
            request.chunks.iter_mut().for_each(|chunk| set_memory(chunk, memory));
        }
        request.all_memory = request.minimum().memory_mb == 0;
        if let Some(Memory::PerCpu(most)) = most {
            request.chunks.iter_mut().for_each(|chunk| add_cpus_for_memory(chunk, most));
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
        if is_closed(partition) {
            return Err(Refusal::PartitionClosed);
        }
        if let Some(Memory::PerNode(most)) = partition.max_memory.or(self.state.config.settings.max_memory)
            && let Some(asked) =
                spec.request.chunks.iter().map(|chunk| chunk.least_on_a_node().memory_mb).find(|asked| *asked > most)
        {
            return Err(Refusal::MemoryLimit(format!("it asks for {asked}M on a node, and MaxMemPerNode is {most}M")));
        }
        let Some(obstacle) = obstacle(&self.state, &spec.clone().into(), partition) else { return Ok(None) };
        if spec.pbs.is_some() {
            // As in PBS, it waits for the nodes to change.
            return Ok(obstacle.excess().or((obstacle == Obstacle::Shape).then(|| obstacle.describe(&self.zone))));
        }
        let nodes = || {
            self.state.index.partitions[&partition.name]
                .nodes
                .iter()
                .map(|number| &self.state.index.nodes[*number].room.capacity)
        };
        let largest_mb = nodes().map(|node| node.memory_mb).max().unwrap_or(u64::MAX);
        let most_cpus = nodes().map(|node| node.cpus).max().unwrap_or(u64::MAX);
        for least in spec.request.chunks.iter().map(Chunk::least_on_a_node) {
            if least.cpus > most_cpus {
                return Err(Refusal::NoSuchNodes(format!(
                    "{} CPUs on one node, where the largest has {most_cpus}",
                    least.cpus
                )));
            } else if least.memory_mb > largest_mb {
                return Err(Refusal::NoSuchMemory { asked_mb: least.memory_mb, largest_mb });
            }
            for (name, asked) in &least.named {
                let most = nodes().map(|node| node.get(name)).max().unwrap_or(u64::MAX);
                if *asked > most {
                    return Err(Refusal::NoSuchNodes(format!(
                        "{name}={asked} on one node, where a job can have {most}"
                    )));
                }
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

fn is_closed(partition: &PartitionConfig) -> bool {
    matches!(partition.state, PartitionState::Drain | PartitionState::Inactive)
}

/// As in Slurm, a job that wants more memory than its CPUs may have is given more CPUs.
fn add_cpus_for_memory(chunk: &mut Chunk, most_per_cpu: u64) {
    chunk.each.cpus = chunk.each.cpus.max(chunk.each.memory_mb.div_ceil(most_per_cpu));
    let needed = chunk.per_node.memory_mb.div_ceil(most_per_cpu).min(limits::NODE_CPUS.into());
    if needed > chunk.each.cpus * u64::from(chunk.copies_per_node.unwrap_or(1)) {
        chunk.shape.cpus = chunk.shape.cpus.max(needed as u32);
    }
}

pub(super) fn set_memory(chunk: &mut Chunk, memory: Memory) {
    chunk.pooled.iter_mut().for_each(|pooled| pooled.each.memory_mb = 0);
    (chunk.each.memory_mb, chunk.per_node.memory_mb) = match memory {
        Memory::PerCpu(each) => (each.saturating_mul(chunk.each.cpus), each.saturating_mul(chunk.per_node.cpus)),
        Memory::PerNode(amount) => (0, amount),
    };
}
