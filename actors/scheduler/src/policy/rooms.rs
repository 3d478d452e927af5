//! What is free on the nodes as a plan takes shape.

use std::collections::HashMap;

use muster_schemas::{
    config::PartitionConfig,
    ids::{Name, Uid},
    job::JobSpec,
    request::{Share, Tenure},
    resources::Resources,
};

use super::placement::Placer;
use crate::state::{Room, State};

/// A job on a node, as far as it concerns the jobs that might join it.
#[derive(Clone)]
struct Tenant {
    owner: Uid,
    partition: Name,
    cpus: u64,
    is_private: bool,
}

#[derive(Clone)]
pub struct Rooms<'a> {
    state: &'a State,
    /// Pretend that no job runs.
    idle: bool,
    /// With the jobs that the plan has put there.
    changed: HashMap<usize, (Room, Vec<Tenant>)>,
}

impl<'a> Rooms<'a> {
    pub fn now(state: &'a State) -> Self {
        Self { state, idle: false, changed: HashMap::new() }
    }

    pub fn when_idle(state: &'a State) -> Self {
        Self { idle: true, ..Self::now(state) }
    }

    fn tenants(&self, number: usize) -> impl Iterator<Item = Tenant> {
        let (state, name) = (self.state, &self.state.config.nodes[number].name);
        let running = state.index.nodes[number].jobs.iter().filter(|_| !self.idle).filter_map(move |id| {
            let job = &state.jobs[id];
            let share = job.shares.iter().find(|share| share.node == *name)?;
            Some(Tenant::new(&job.spec, job.partition.as_ref()?, share))
        });
        running.chain(self.changed.get(&number).into_iter().flat_map(|(_, planned)| planned.iter().cloned()))
    }

    fn free(&self, number: usize, owner: Uid, placer: &Placer) -> Option<Resources> {
        let (node, changed) = (&self.state.index.nodes[number], self.changed.get(&number));
        let mut free = match changed {
            Some((room, _)) => room.free(placer.depth),
            None if self.idle => node.room.capacity.clone(),
            None => node.room.free(placer.depth),
        };
        let is_private = placer.tenure == Tenure::Private;
        let is_kept =
            node.private_jobs > 0 || changed.is_some_and(|(_, planned)| planned.iter().any(|job| job.is_private));
        if (is_private || is_kept)
            && self.tenants(number).any(|job| job.owner != owner && (is_private || job.is_private))
        {
            return None;
        }
        if let Some(most) = placer.partition.max_cpus_per_node {
            let used =
                self.tenants(number).filter(|job| job.partition == placer.partition.name).map(|job| job.cpus).sum();
            free.cpus = free.cpus.min(u64::from(most).saturating_sub(used));
        }
        Some(free)
    }

    /// Takes what the job needs from the partition's open nodes, or takes nothing.
    pub fn take(
        &mut self,
        spec: &JobSpec,
        partition: &PartitionConfig,
        is_open: impl Fn(usize) -> bool,
    ) -> Option<Vec<Share>> {
        let (state, placer) = (self.state, Placer::new(self.state, &spec.request, partition));
        let fit = |placer: &Placer| {
            placer.fit(&|number| is_open(number).then(|| self.free(number, spec.owner.uid, placer))?)
        };
        // CPUs are shared only when no idle ones will do.
        let claims = (1..=placer.depth.min(2))
            .find_map(|tier| fit(&placer.at_depth(if tier == 1 { 1 } else { placer.depth })))?;
        let shares = claims.into_iter().map(|claim| {
            let present = &state.index.nodes[claim.node].room;
            let untouched =
                || (if self.idle { Room::empty(present.capacity.clone()) } else { present.clone() }, Vec::new());
            let (room, planned) = self.changed.entry(claim.node).or_insert_with(untouched);
            let share = room.carve(&state.config.nodes[claim.node].name, claim.tasks, claim.resources, placer.tenure);
            room.enter(&share, true);
            planned.push(Tenant::new(spec, &partition.name, &share));
            share
        });
        Some(shares.collect())
    }
}

impl Tenant {
    fn new(spec: &JobSpec, partition: &Name, share: &Share) -> Self {
        let is_private = share.tenure == Tenure::Private;
        Self { owner: spec.owner.uid, partition: partition.clone(), cpus: share.resources.cpus, is_private }
    }
}
