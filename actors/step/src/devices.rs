//! Which of the node's devices a part may open, and how its tasks learn of their GPUs.

use std::collections::BTreeSet;

use itertools::Itertools;
use muster_host::{cgroups::DeviceNumber, gpus};
use muster_schemas::{
    environment::Variables,
    gres::{Device, GpuBinding, SHARD},
    ids::StepId,
    local::HeldGpu,
    request::Share,
    step::Step,
};

pub struct Grant<'a> {
    all: &'a [Device],
    share: &'a Share,
    step: StepId,
    /// The part's, by their numbers on the node.
    gpus: Vec<u32>,
    binding: Option<GpuBinding>,
    /// For each task, places in `gpus`.
    of_tasks: Vec<Vec<usize>>,
    /// The tasks that were mapped to a GPU which the part does not have, and get its first instead.
    misbound: Vec<usize>,
    pub denied: Vec<DeviceNumber>,
}

fn gpus_of(all: &[Device], share: &Share) -> Vec<u32> {
    share.devices.iter().filter(|id| all.get(*id as usize).is_some_and(Device::is_gpu)).collect()
}

impl<'a> Grant<'a> {
    /// `all` are the node's devices.
    pub fn new(all: &'a [Device], step: &Step, share: &'a Share, confines: bool) -> Self {
        let (gpus, tasks) = (gpus_of(all, share), share.tasks as usize);
        let binding = step.spec.request.gres.as_ref().and_then(|asked| asked.binding()).filter(|_| !gpus.is_empty());
        let mut of_tasks = match &binding {
            Some(binding) => {
                let (cpus, each) = (share.cpu_ids.iter().collect_vec(), step.cpus_per_task() as usize);
                let is_near = |task: usize, gpu: usize| {
                    cpus.iter()
                        .cycle()
                        .skip(task * each)
                        .take(each)
                        .any(|cpu| all[gpus[gpu] as usize].cpus.contains(*cpu))
                };
                binding.deal(tasks, gpus.len(), is_near)
            }
            None => vec![(0..gpus.len()).collect(); tasks],
        };
        let misbound = of_tasks.iter().positions(|own| binding.is_some() && own.is_empty()).collect_vec();
        misbound.iter().for_each(|task| of_tasks[*task].push(0));
        let denied = if confines && !step.key.step.is_sites() { denied(all, share) } else { Vec::new() };
        Self { all, share, step: step.key.step, gpus, binding, of_tasks, misbound, denied }
    }

    /// Whether what the submitter's own variables say of GPUs would be wrong here.
    pub fn decides_visibility(&self) -> bool {
        self.all.first().is_some_and(Device::is_gpu)
    }

    pub fn add_variables(&self, of_job: Option<&Share>, variables: &mut Variables) {
        if let Some(gpus) = of_job.map(|share| gpus_of(self.all, share)).filter(|gpus| !gpus.is_empty()) {
            variables.set("SLURM_JOB_GPUS", gpus.iter().join(","));
        }
        let counts =
            [("SLURM_GPUS_ON_NODE", self.gpus.len() as u64), ("SLURM_SHARDS_ON_NODE", self.share.resources.get(SHARD))];
        counts.into_iter().filter(|(_, count)| *count > 0).for_each(|(name, count)| variables.set(name, count));
        // CUDA would count from the fastest.
        if self.gpus.iter().map(|id| &self.all[*id as usize]).any(|gpu| gpu.uuid.is_some() && !gpu.goes_by_uuid) {
            variables.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
        }
    }

    /// What a program must call it. The drivers count only those that it can open.
    fn name(&self, id: u32) -> String {
        let rank =
            |id: u32| self.all[id as usize].uuid.as_deref().and_then(gpus::find).map_or(id, |found| found.gpu.bus_rank);
        match &self.all[id as usize] {
            Device { uuid: Some(uuid), goes_by_uuid: true, .. } => uuid.clone(),
            gpu if !self.denied.is_empty() && gpu.files.iter().any(|file| DeviceNumber::of(file).is_some()) => {
                self.gpus.iter().filter(|other| rank(**other) < rank(id)).count().to_string()
            }
            _ => rank(id).to_string(),
        }
    }

    /// `NAME=value` entries, each ended by a NUL byte; and what `--gpu-bind=verbose` prints.
    pub fn of_task(&self, local: usize) -> (String, String) {
        let own = self.of_tasks.get(local).into_iter().flatten().map(|place| self.gpus[*place]).collect_vec();
        let Some(first) = own.first() else { return Default::default() };
        let (names, numbers) = (own.iter().map(|id| self.name(*id)).join(","), own.iter().join(","));
        let visibility = self.all[*first as usize].variables.iter().map(|name| format!("{name}={names}\0"));
        let of_step = matches!(self.step, StepId::Number(_)).then(|| format!("SLURM_STEP_GPUS={numbers}\0"));
        let warning = self
            .misbound
            .contains(&local)
            .then_some("warning: --gpu-bind names a GPU that the step does not have; binding to its first\n");
        let mask = |ids: &[u32]| ids.iter().fold(0u128, |mask, id| mask | 1u128.unbounded_shl(*id));
        let report = self.binding.iter().filter(|binding| binding.is_verbose).map(|_| {
            let (usable, given) = (mask(&own), mask(&self.gpus));
            format!("gpu-bind: usable_gres={usable:#x}; bit_alloc={given:#x}; local_inx=0; global_list={numbers}; local_list={names}\n")
        });
        (visibility.chain(of_step).collect(), warning.map(String::from).into_iter().chain(report).collect())
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus.is_empty() && self.step.is_users()
    }

    /// Those that NVML knows.
    pub fn held(&self) -> Vec<HeldGpu> {
        let held = |(place, id): (usize, &u32)| {
            Some(HeldGpu {
                index: *id,
                uuid: self.all[*id as usize].uuid.clone()?,
                is_in_shards: self.share.resources.get(SHARD) > 0,
                tasks: self.of_tasks.iter().positions(|own| own.contains(&place)).collect(),
            })
        };
        self.gpus.iter().enumerate().filter(|_| self.has_gpus()).filter_map(held).collect()
    }
}

/// A node that has GPUs also guards those of its machine that are nobody's.
fn denied(all: &[Device], share: &Share) -> Vec<DeviceNumber> {
    let (given, others): (Vec<_>, Vec<_>) = all.iter().zip(0..).partition(|(_, id)| share.devices.contains(*id));
    let found = if all.iter().any(|device| device.uuid.is_some()) { gpus::all() } else { &[] };
    let given: BTreeSet<_> = given.iter().flat_map(|(device, _)| &device.files).filter_map(DeviceNumber::of).collect();
    let files =
        others.iter().flat_map(|(device, _)| &device.files).chain(found.iter().flat_map(|handle| &handle.gpu.files));
    files.unique().filter_map(DeviceNumber::of).filter(|number| !given.contains(number)).sorted().dedup().collect()
}
