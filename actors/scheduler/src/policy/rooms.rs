//! What is free on the nodes as a plan takes shape. The cluster's licenses count as one more node.

use std::collections::{HashMap, HashSet};

use muster_schemas::{
    ids::JobId,
    job::Job,
    request::{Share, Tenure},
    resources::Resources,
    time::Time,
};

use super::{
    placement::{Claim, Placer},
    topology,
};
use crate::state::{Room, State, Tenant};

#[derive(Clone)]
pub struct Rooms<'a> {
    state: &'a State,
    /// Pretend that no job runs.
    idle: bool,
    /// With the jobs that the plan has put there, and when each will have gone.
    changed: HashMap<usize, (Room, Vec<(Time, Tenant)>)>,
    /// The jobs that the plan has taken off their nodes.
    gone: HashSet<JobId>,
}

impl<'a> Rooms<'a> {
    pub fn now(state: &'a State) -> Self {
        Self { state, idle: false, changed: HashMap::new(), gone: HashSet::new() }
    }

    pub fn when_idle(state: &'a State) -> Self {
        Self { idle: true, ..Self::now(state) }
    }

    fn room(&self, number: usize) -> &Room {
        self.changed.get(&number).map_or(&self.state.index.place(number).room, |(room, _)| room)
    }

    pub fn idle_cpus(&self, number: usize) -> u64 {
        self.room(number).idle_cpus()
    }

    pub fn has_taken(&self, id: JobId) -> bool {
        self.gone.contains(&id)
    }

    /// Each with when it will have gone.
    pub fn tenants(&self, number: usize) -> impl Iterator<Item = (Time, &Tenant)> {
        let running = self.state.index.place(number).tenants.iter();
        let running = running.filter(|((_, id), _)| !self.idle && (self.gone.is_empty() || !self.gone.contains(id)));
        let planned = self.changed.get(&number).into_iter().flat_map(|(_, planned)| planned);
        running.map(|((until, _), tenant)| (*until, tenant)).chain(planned.map(|(until, tenant)| (*until, tenant)))
    }

    pub fn next_departure(&self, number: usize, after: Option<Time>) -> Option<Time> {
        let mut later = self.tenants(number).map(|(until, _)| until).filter(|until| Some(*until) > after);
        // Only those that the plan has added are out of order.
        if self.changed.contains_key(&number) { later.min() } else { later.next() }
    }

    /// Nothing, if the node is kept for another user's jobs, or the job wants it kept for its owner's.
    pub fn free(&self, number: usize, placer: &Placer) -> Option<Resources> {
        let (node, changed) = (self.state.index.place(number), self.changed.get(&number));
        let mut free = match changed {
            Some((room, _)) => room.free(placer.depth),
            None if self.idle => node.room.capacity.clone(),
            None => node.room.free(placer.depth),
        };
        let (is_private, keeps) = (placer.tenure == Tenure::Private, |job: &Tenant| job.tenure == Tenure::Private);
        let is_kept =
            node.private_jobs > 0 || changed.is_some_and(|(_, planned)| planned.iter().any(|(_, job)| keeps(job)));
        let clashes =
            |(_, job): (Time, &Tenant)| job.spec.owner.uid != placer.spec.owner.uid && (is_private || keeps(job));
        if (is_private || is_kept) && number != self.state.index.pool_number() && self.tenants(number).any(clashes) {
            return None;
        }
        if let Some(most) = placer.partition.max_cpus_per_node {
            let own = self.tenants(number).filter(|(_, job)| job.partition == placer.partition.name);
            free.cpus = free.cpus.min(u64::from(most).saturating_sub(own.map(|(_, job)| job.resources.cpus).sum()));
        }
        Some(free)
    }

    fn change(&mut self, number: usize) -> &mut (Room, Vec<(Time, Tenant)>) {
        let present = &self.state.index.place(number).room;
        let untouched = || (if self.idle { present.emptied() } else { present.clone() }, Vec::new());
        self.changed.entry(number).or_insert_with(untouched)
    }

    /// Returns the job's shares of nodes.
    pub fn occupy(&mut self, placer: &Placer, claims: Vec<Claim>, until: Time) -> Vec<Share> {
        let nodes = &self.state.config.nodes;
        let shares = claims.into_iter().filter_map(|claim| {
            let (name, (room, planned)) = (nodes.get(claim.node).map(|node| &node.name), self.change(claim.node));
            let share = room.carve(name.unwrap_or(&placer.partition.name), claim.tasks, claim.resources, placer.tenure);
            room.enter(&share, true);
            let (spec, partition) = (placer.spec.clone(), placer.partition.name.clone());
            planned.push((
                until,
                Tenant {
                    spec,
                    partition,
                    resources: room.footprint(share.resources.clone()),
                    tenure: share.tenure,
                    started: Time::default(),
                    is_leaving: false,
                },
            ));
            let (used, all) = (
                placer.spec.request.chunks[0].shape.threads_per_core as u16,
                nodes.get(claim.node)?.cpus_in(muster_schemas::config::Unit::Core) as u16,
            );
            Some(Share {
                threads: (1..all).contains(&used).then_some((used, all)),
                served_by: nodes[claim.node].host.clone(),
                by_chunk: claim.by_chunk,
                ..share
            })
        });
        shares.collect()
    }

    /// Takes a running job off its nodes, or puts it back. One that is only suspended keeps all but its CPUs.
    pub fn set_present(&mut self, job: &Job, only_cpus: bool, present: bool) {
        if present {
            self.gone.remove(&job.id)
        } else {
            self.gone.insert(job.id)
        };
        for (number, share) in self.state.index.places_of(job) {
            let (room, _) = self.change(number);
            room.enter(&share, present);
            if only_cpus {
                room.enter_all_but_cpus(&share, !present);
            }
        }
    }

    /// Whether a suspended job can have back what it gave up.
    pub fn can_restore(&self, job: &Job, depth: u32) -> bool {
        self.state.index.places_of(job).all(|(number, share)| {
            let room = self.room(number);
            room.has_cpus_of(&share, depth)
                && (!job.has_yielded() || (share.resources.fits_in(&room.free(depth)) && room.has_devices_of(&share)))
        })
    }

    /// What the job would take from the open nodes, whatever lies ahead.
    pub fn find(&self, placer: &Placer, is_open: impl Fn(usize) -> bool) -> Option<Vec<Claim>> {
        topology::arrange(placer, &|number| is_open(number).then(|| self.free(number, placer))?)
    }
}
