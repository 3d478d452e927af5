//! What is free on a node, or within a job's share of one.

use itertools::Itertools;
use muster_schemas::{
    ids::Name,
    request::{Share, Tenure},
    resources::Resources,
};

/// What a job that shares nothing adds to each of its CPUs: more than any number of jobs that do.
const ALONE: u32 = 1 << 15;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Room {
    pub capacity: Resources,
    /// Its CPUs are those that have any load.
    pub allocated: Resources,
    loads: Vec<u32>,
}

impl Room {
    pub fn empty(capacity: Resources) -> Self {
        Self { loads: vec![0; capacity.cpus as usize], capacity, allocated: Resources::default() }
    }

    pub fn of_share(share: &Share) -> Self {
        let mut loads = vec![ALONE; share.cpu_ids.last().map_or(0, |last| last as usize + 1)];
        share.cpu_ids.iter().for_each(|id| loads[id as usize] = 0);
        Self { capacity: share.resources.clone(), allocated: Resources::default(), loads }
    }

    /// For a job that may be one of `depth` on a CPU.
    pub fn free(&self, depth: u32) -> Resources {
        let mut free = self.capacity.clone();
        free -= &self.allocated;
        if depth > 1 {
            free.cpus = self.loads.iter().filter(|load| **load < depth).count() as u64;
        }
        free
    }

    pub fn idle_cpus(&self) -> u64 {
        self.capacity.cpus - self.allocated.cpus
    }

    /// Whether a job that may be one of `depth` on a CPU could have these very CPUs.
    pub fn has_cpus_of(&self, share: &Share, depth: u32) -> bool {
        share.cpu_ids.iter().all(|id| self.loads.get(id as usize).is_none_or(|load| *load < depth))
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
    }

    /// A share with the lowest of the least loaded CPUs.
    pub fn carve(&self, node: &Name, tasks: u32, resources: Resources, tenure: Tenure) -> Share {
        let (loads, count) = (self.loads.iter().zip(0..), resources.cpus as usize);
        let cpu_ids = match tenure {
            Tenure::Shared => loads.k_smallest(count).map(|(_, id)| id).sorted().collect(),
            _ => loads.filter(|(load, _)| **load == 0).take(count).map(|(_, id)| id).collect(),
        };
        Share { node: node.clone(), tasks, resources, cpu_ids, tenure, ..Share::default() }
    }
}
