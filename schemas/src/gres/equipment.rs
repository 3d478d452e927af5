//! A node's generic resources: as they are declared, as it finds them, and the devices that follow from both.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Item, SHARD, family, sum};
use crate::{
    config::{NodeConfig, Unit},
    ids::Name,
    node::Inventory,
    quota::{GPU, GRES},
    resources::Resources,
    text::IndexSet,
};

/// The load of a device that one job has to itself. Otherwise its load is the number of its shards in use.
pub const WHOLE: u32 = 1 << 24;

/// Each flag of `gres.conf`, and the variable that it stands for.
const VISIBILITY: [(&str, &str); 4] = [
    ("nvidia_gpu_env", "CUDA_VISIBLE_DEVICES"),
    ("amd_gpu_env", "ROCR_VISIBLE_DEVICES"),
    ("intel_gpu_env", "ZE_AFFINITY_MASK"),
    ("opencl_env", "GPU_DEVICE_ORDINAL"),
];

/// One that NVML shows, or one MIG instance of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    pub uuid: String,
    pub kind: Name,
    pub memory_mb: u64,
    pub files: Vec<String>,
    /// Its neighbours, by the node's own numbers.
    pub cpus: IndexSet,
    /// Its place in the order of the PCI bus, which CUDA can be told to follow.
    pub bus_rank: u32,
    pub fault: Option<String>,
}

/// One of `gres.conf`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    pub item: Item,
    /// The files of each device.
    pub devices: Vec<Vec<String>>,
    pub cores: IndexSet,
    pub flags: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Equipment {
    /// `Gres=`
    pub declared: Vec<Item>,
    pub lines: Vec<Line>,
    /// `AutoDetect=`
    pub detects: Option<bool>,
}

/// What is given out one by one: a GPU, or anything else that has a file.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: Name,
    pub kind: Name,
    pub files: Vec<String>,
    pub cpus: IndexSet,
    pub shards: u32,
    /// Set if NVML knows it.
    pub uuid: Option<String>,
    pub memory_mb: u64,
    /// Those that tell a task to use it, and whether they do so by its UUID instead of a number.
    pub variables: Vec<Name>,
    pub goes_by_uuid: bool,
}

impl Device {
    pub fn is_gpu(&self) -> bool {
        &*self.name == "gpu"
    }

    pub fn whole(&self) -> Resources {
        Item::new(&self.name, &self.kind, 1).amounts()
    }

    pub fn in_shards(&self, count: u32) -> Resources {
        Item::new("shard", &self.kind, count.into()).amounts()
    }

    /// Whether it is, or its shards are, what the item names.
    pub fn suits(&self, item: &Item) -> bool {
        (item.name == self.name || (&*item.name == "shard" && self.shards > 0))
            && (item.kind.is_empty() || item.kind == self.kind)
    }

    pub fn is_visibility_variable(name: &[u8]) -> bool {
        VISIBILITY.iter().any(|(_, known)| known.as_bytes() == name)
    }

    fn adopt(&mut self, gpu: &Gpu, cpus: u64) {
        (self.uuid, self.memory_mb, self.files) = (Some(gpu.uuid.clone()), gpu.memory_mb, gpu.files.clone());
        if self.kind.is_empty() {
            self.kind = gpu.kind.clone();
        }
        if self.cpus.is_empty() {
            self.cpus = gpu.cpus.iter().filter(|cpu| u64::from(*cpu) < cpus).collect();
        }
    }
}

impl Equipment {
    fn lines_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Line> + Clone {
        self.lines.iter().filter(move |line| *line.item.name == *name)
    }

    /// A site that brings a `gres.conf` gets Slurm's numbers, unless it asks for UUIDs.
    fn name_for_tasks(&self, gpu: &mut Device) {
        let has_flag = |flag: &str| self.lines_of("gpu").any(|line| line.flags.contains(flag));
        let is_chosen = has_flag("no_gpu_env") || VISIBILITY.iter().any(|(flag, _)| has_flag(flag));
        let is_wanted =
            |flag: &str| if is_chosen { has_flag(flag) } else { gpu.uuid.is_none() || flag == VISIBILITY[0].0 };
        gpu.variables = VISIBILITY.iter().filter(|(flag, _)| is_wanted(flag)).map(|(_, name)| (*name).into()).collect();
        let is_sites = self.detects.is_some() || self.lines_of("gpu").next().is_some();
        gpu.goes_by_uuid =
            gpu.uuid.as_ref().is_some_and(|uuid| !is_sites || has_flag("env_uuid") || uuid.starts_with("MIG"));
    }

    /// A line with files gives each of those GPUs an equal part of its count, and the others share what is left.
    fn split(&self, gpus: &mut [Device], mut shards: u64) {
        for line in self.lines_of("shard") {
            let each = line.item.count / line.devices.len().max(1) as u64;
            for gpu in gpus.iter_mut().filter(|gpu| line.devices.iter().any(|files| gpu.files.ends_with(files))) {
                gpu.shards = each.min(shards).min(u64::from(WHOLE) - 1) as u32;
                shards -= u64::from(gpu.shards);
            }
        }
        let mut left = gpus.iter().filter(|gpu| gpu.shards == 0).count() as u64;
        for gpu in gpus.iter_mut().filter(|gpu| gpu.shards == 0) {
            gpu.shards = shards.div_ceil(left).min(u64::from(WHOLE) - 1) as u32;
            (shards, left) = (shards - u64::from(gpu.shards), left - 1);
        }
    }
}

impl NodeConfig {
    /// Takes the place of its `Gres=`.
    pub fn declare(&mut self, declared: Vec<Item>) {
        let old = std::mem::replace(&mut self.equipment.declared, declared);
        self.forget_families(&old);
        self.equip(None);
    }

    fn forget_families(&mut self, items: &[Item]) {
        let is_among = |tracked: &str| items.iter().any(|item| tracked.strip_prefix(GRES) == Some(&item.name));
        self.resources.named.retain(|name, _| ![GPU, SHARD].contains(&family(name)) && !is_among(family(name)));
    }

    /// Those that could be given out under this name. Nothing, if it is only a count.
    fn candidates(&self, name: &Name, inventory: Option<&Inventory>) -> Option<Vec<Device>> {
        let (equipment, threads) = (&self.equipment, self.cpus_in(Unit::Core) as u32);
        let of_line = |(line, files): (&Line, &Vec<String>)| Device {
            name: name.clone(),
            kind: line.item.kind.clone(),
            files: files.clone(),
            cpus: line.cores.iter().flat_map(|core| core * threads..(core + 1) * threads).collect(),
            ..Device::default()
        };
        let mut listed = equipment
            .lines_of(name)
            .flat_map(|line| line.devices.iter().map(move |files| (line, files)))
            .map(of_line)
            .collect_vec();
        if &**name != "gpu" {
            return Some(listed).filter(|listed| !listed.is_empty() && &**name != "shard");
        }
        let (blank, cpus) = (Device { name: name.clone(), ..Device::default() }, self.resources.cpus);
        match inventory.filter(|_| equipment.detects != Some(false)).map(|inventory| &inventory.gpus) {
            Some(Some(found)) if listed.is_empty() => {
                found.iter().for_each(|gpu| listed.push_mut(blank.clone()).adopt(gpu, cpus))
            }
            Some(Some(found)) => {
                for device in &mut listed {
                    let same = found.iter().find(|gpu| gpu.files == device.files);
                    same.into_iter().for_each(|gpu| device.adopt(gpu, cpus));
                }
                // NVML would know any GPU of NVIDIA's that was there.
                let is_nvidias =
                    |device: &Device| matches!(&device.files[..], [file] if file.starts_with("/dev/nvidia"));
                listed.retain(|device| device.uuid.is_some() || !is_nvidias(device));
            }
            Some(None) if equipment.detects == Some(true) => {}
            _ if listed.is_empty() => {
                let declared = equipment.declared.iter().filter(|item| item.name == *name);
                listed.extend(
                    declared.flat_map(|item| {
                        vec![Device { kind: item.kind.clone(), ..blank.clone() }; item.count as usize]
                    }),
                );
            }
            _ => {}
        }
        Some(listed)
    }

    /// Works out its devices and their counts. Returns what it lacks of those that are declared.
    pub fn equip(&mut self, inventory: Option<&Inventory>) -> Option<String> {
        let mut declared = self.equipment.declared.clone();
        // A node that is named after its machine has the GPUs there, unless its line counts them.
        let own = inventory.filter(|inventory| *inventory.host == *self.name && self.equipment.detects != Some(false));
        if let Some(found) =
            own.and_then(|own| own.gpus.as_ref()).filter(|_| declared.iter().all(|item| &*item.name != "gpu"))
        {
            declared.push(Item::new("gpu", "", found.len() as u64));
        }
        let (mut devices, mut counted, mut shortage) = (Vec::new(), Vec::new(), None);
        for name in declared.iter().map(|item| &item.name).unique().sorted_by_key(|name| &***name != "gpu") {
            let items = declared.iter().filter(|item| item.name == *name);
            let Some(candidates) = self.candidates(name, inventory) else {
                counted.extend(items.filter(|item| &*item.name != "shard"));
                continue;
            };
            let mut all = candidates.into_iter().map(|device| (false, device)).collect_vec();
            for item in items.sorted_by_key(|item| item.kind.is_empty()) {
                let suitable = all.iter_mut().filter(|(is_taken, device)| {
                    !is_taken && (device.kind.is_empty() || device.kind.contains(&*item.kind))
                });
                let mut taken = 0;
                for (is_taken, device) in suitable.take(item.count as usize) {
                    (*is_taken, taken) = (true, taken + 1);
                    device.kind = if item.kind.is_empty() { &device.kind } else { &item.kind }.clone();
                }
                let text = || {
                    format!("{GRES}{} count reported lower than configured ({taken} < {})", item.label(), item.count)
                };
                shortage = shortage.or((taken < item.count).then(text));
            }
            devices.extend(all.into_iter().filter(|(is_taken, _)| *is_taken).map(|(_, device)| device));
        }
        let gpus = devices.partition_point(Device::is_gpu);
        devices[..gpus].iter_mut().for_each(|gpu| self.equipment.name_for_tasks(gpu));
        self.equipment.split(&mut devices[..gpus], sum(&declared).get(SHARD));
        self.forget_families(&declared);
        self.resources += &sum(counted);
        for device in &devices {
            self.resources += &device.whole();
            self.resources += &device.in_shards(device.shards);
        }
        self.devices = devices.into();
        shortage
    }
}
