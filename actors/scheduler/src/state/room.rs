//! What is free on a node, or within a job's share of one.

use std::sync::Arc;

use itertools::Itertools;
use muster_schemas::{
    gres::{self, Device, SHARD, WHOLE},
    ids::Name,
    quota::GPU,
    request::{Share, Tenure},
    resources::Resources,
    text::IndexSet,
};

/// What a job that shares nothing adds to each of its CPUs: more than any number of jobs that do.
const ALONE: u32 = 1 << 15;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Room {
    /// A job's shards are all of one GPU, so this has those of the largest.
    pub capacity: Resources,
    /// Its CPUs are those that have any load.
    pub allocated: Resources,
    loads: Vec<u32>,
    pub devices: Arc<[Device]>,
    pub device_loads: Vec<u32>,
}

fn forget_shards(resources: &mut Resources) {
    resources.named.retain(|name, _| gres::family(name) != SHARD);
}

impl Room {
    pub fn new(mut capacity: Resources, devices: Arc<[Device]>) -> Self {
        forget_shards(&mut capacity);
        devices.iter().filter(|device| device.shards > 0).for_each(|gpu| capacity.raise_to(&gpu.in_shards(gpu.shards)));
        let (loads, device_loads) = (vec![0; capacity.cpus as usize], vec![0; devices.len()]);
        Self { capacity, allocated: Resources::default(), loads, devices, device_loads }
    }

    pub fn emptied(&self) -> Self {
        Self::new(self.capacity.clone(), self.devices.clone())
    }

    /// A job's share of this node, as its steps find it.
    pub fn within(&self, share: &Share) -> Self {
        let mut loads = vec![ALONE; share.cpu_ids.last().map_or(0, |last| last as usize + 1)];
        share.cpu_ids.iter().for_each(|id| loads[id as usize] = 0);
        let others = |(device, id): (&Device, u32)| match load_of(share, device) {
            _ if !share.devices.contains(id) => WHOLE,
            WHOLE => 0,
            shards => device.shards.saturating_sub(shards),
        };
        let (devices, device_loads) = (self.devices.clone(), self.devices.iter().zip(0..).map(others).collect());
        Self { capacity: share.resources.clone(), allocated: Resources::default(), loads, devices, device_loads }
    }

    fn has_shards(&self) -> bool {
        !self.devices.is_empty() && self.capacity.get(SHARD) > 0
    }

    /// For a job that may be one of `depth` on a CPU.
    pub fn free(&self, depth: u32) -> Resources {
        let mut free = self.capacity.clone();
        free -= &self.allocated;
        if depth > 1 {
            free.cpus = self.loads.iter().filter(|load| **load < depth).count() as u64;
        }
        if self.has_shards() {
            forget_shards(&mut free);
            for (gpu, load) in self.devices.iter().zip(&self.device_loads).filter(|(_, load)| **load < WHOLE) {
                free -= &gpu.whole().times((*load > 0).into());
                free.raise_to(&gpu.in_shards(gpu.shards.saturating_sub(*load)));
            }
        }
        free
    }

    /// What these amounts keep from others: a GPU its shards, and a shard its GPU.
    pub fn footprint(&self, mut resources: Resources) -> Resources {
        let kept = |device: &Device| match (resources.get(GPU), resources.get(SHARD)) {
            (0, 0) => Resources::default(),
            (0, _) => device.whole(),
            _ => device.in_shards(device.shards),
        };
        let kept = self.devices.iter().filter(|device| device.shards > 0).map(kept).collect_vec();
        kept.iter().for_each(|kept| resources.raise_to(kept));
        resources
    }

    pub fn idle_cpus(&self) -> u64 {
        self.capacity.cpus - self.allocated.cpus
    }

    /// Whether a job that may be one of `depth` on a CPU could have these very CPUs.
    pub fn has_cpus_of(&self, share: &Share, depth: u32) -> bool {
        share.cpu_ids.iter().all(|id| self.loads.get(id as usize).is_none_or(|load| *load < depth))
    }

    pub fn has_devices_of(&self, share: &Share) -> bool {
        let mut all =
            self.devices.iter().zip(&self.device_loads).zip(0..).filter(|(_, id)| share.devices.contains(*id));
        all.all(|((device, load), _)| *load == 0 || load + load_of(share, device) <= device.shards)
    }

    /// Enters a share, or takes it out.
    pub fn enter(&mut self, share: &Share, present: bool) {
        self.enter_all_but_cpus(share, present);
        let (weight, size) = (if share.tenure == Tenure::Shared { 1 } else { ALONE }, self.loads.len());
        for id in share.cpu_ids.iter().map(|id| id as usize).filter(|id| *id < size) {
            let load = &mut self.loads[id];
            self.allocated.cpus -= u64::from(*load > 0);
            *load = if present { *load + weight } else { *load - weight };
            self.allocated.cpus += u64::from(*load > 0);
        }
    }

    pub fn enter_all_but_cpus(&mut self, share: &Share, present: bool) {
        let rest = Resources { cpus: 0, ..share.resources.clone() };
        if present {
            self.allocated += &rest;
        } else {
            self.allocated -= &rest;
        }
        for id in share.devices.iter().map(|id| id as usize).filter(|id| *id < self.devices.len()) {
            let (load, weight) = (&mut self.device_loads[id], load_of(share, &self.devices[id]));
            *load = if present { load.saturating_add(weight) } else { load.saturating_sub(weight) };
        }
    }

    /// Chooses the devices, and counts their types among the resources.
    fn take_devices(&self, resources: &mut Resources) -> IndexSet {
        let mut taken = std::collections::BTreeSet::new();
        for item in if self.devices.is_empty() { Vec::new() } else { gres::items(resources) } {
            let is_shards = &*item.name == "shard";
            let has_room = |device: &Device, load: u32| match is_shards {
                true => u64::from(device.shards.saturating_sub(load)) >= item.count,
                false => load == 0,
            };
            let all = self.devices.iter().zip(&self.device_loads).zip(0..);
            let open = all
                .filter(|((device, load), id)| device.suits(&item) && has_room(device, **load) && !taken.contains(id));
            // Shards fill the fullest GPU, which leaves the others whole.
            let open = open.sorted_by_key(|((_, load), _)| std::cmp::Reverse(**load));
            for ((device, _), id) in open.take(if is_shards { 1 } else { item.count as usize }) {
                if item.kind.is_empty() {
                    let mut typed = if is_shards { device.in_shards(item.count as u32) } else { device.whole() };
                    typed.named.retain(|name, _| gres::family(name) != &**name);
                    *resources += &typed;
                }
                taken.insert(id);
            }
        }
        taken.into_iter().collect()
    }

    /// A share with the lowest of the least loaded CPUs, those near its devices first.
    pub fn carve(&self, node: &Name, tasks: u32, mut resources: Resources, tenure: Tenure) -> Share {
        let devices = self.take_devices(&mut resources);
        let is_far = |cpu: u32| !devices.iter().any(|id| self.devices[id as usize].cpus.contains(cpu));
        let (loads, count) = (self.loads.iter().zip(0..), resources.cpus as usize);
        let cpu_ids = match tenure {
            Tenure::Own | Tenure::Private if devices.is_empty() => {
                loads.filter(|(load, _)| **load == 0).take(count).map(|(_, id)| id).collect()
            }
            _ => loads.map(|(load, id)| (load, is_far(id), id)).k_smallest(count).map(|(.., id)| id).sorted().collect(),
        };
        Share { node: node.clone(), tasks, resources, cpu_ids, devices, tenure, ..Share::default() }
    }
}

fn load_of(share: &Share, device: &Device) -> u32 {
    Some(share.resources.get(SHARD) as u32).filter(|shards| *shards > 0 && device.is_gpu()).unwrap_or(WHOLE)
}
