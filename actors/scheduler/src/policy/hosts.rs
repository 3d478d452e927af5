//! Places a request by hosts, where a host's daemon serves several nodes.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;
use muster_schemas::{request::Chunk, resources::Resources};

use super::placement::{Claim, Free, Placer};

impl<'a> Placer<'a> {
    pub(super) fn has_vnodes(&self) -> bool {
        !self.state.index.served.is_empty()
    }

    /// The number of the node whose daemon serves this one.
    pub(super) fn host_of(&self, node: usize) -> usize {
        self.state.config.nodes[node].host.as_ref().map_or(node, |host| self.state.index.node_numbers[host])
    }

    /// All the nodes of a host that have anything to give, whatever their partitions.
    fn members(&self, host: usize) -> impl Iterator<Item = usize> + use<'a> {
        let (nodes, served) = (&self.state.config.nodes, &self.state.index.served);
        let all = [host].into_iter().chain(served.get(&nodes[host].name).into_iter().flatten().copied());
        all.filter(|node| nodes[*node].resources.amounts().any(|amount| amount > 0))
    }

    /// The nodes in their order, a host at a time.
    pub(super) fn by_host(&self) -> Vec<Vec<usize>> {
        let mut groups = self.nodes.iter().copied().into_group_map_by(|node| self.host_of(*node));
        self.nodes.iter().filter_map(|node| groups.remove(&self.host_of(*node))).collect()
    }

    /// The first with room on each host of which the job has nothing yet.
    pub(super) fn one_of_each_host(&self, claims: &BTreeMap<usize, Claim>, room: &dyn Fn(usize) -> u32) -> Vec<usize> {
        let mut taken: HashSet<usize> = claims.keys().map(|node| self.host_of(*node)).collect();
        let is_next = |node: &usize| {
            !taken.contains(&self.host_of(*node)) && room(*node) > 0 && taken.insert(self.host_of(*node))
        };
        self.nodes.iter().copied().filter(is_next).collect()
    }

    /// Fits it on hosts where nothing runs, and gives it the rest of them too.
    pub(super) fn fit_whole_hosts(&self, free: Free, fit: impl Fn(Free) -> Option<Vec<Claim>>) -> Option<Vec<Claim>> {
        let is_idle =
            |node: usize| free(node).is_some_and(|free| free.cpus == self.state.index.nodes[node].room.capacity.cpus);
        let hosts = self.nodes.iter().map(|node| self.host_of(*node)).unique();
        let idle: HashSet<usize> = hosts.filter(|host| self.members(*host).all(is_idle)).collect();
        let mut claims = fit(&|node| idle.contains(&self.host_of(node)).then(|| free(node))?)?;
        let claimed: HashSet<usize> = claims.iter().map(|claim| claim.node).collect();
        let hosts = claims.iter().map(|claim| self.host_of(claim.node)).unique().collect_vec();
        for node in hosts.into_iter().flat_map(|host| self.members(host)).filter(|node| !claimed.contains(node)) {
            let cpus = self.state.config.nodes[node].resources.cpus;
            claims.extend((cpus > 0).then(|| Claim { node, resources: Resources::new(cpus, 0), ..Claim::default() }));
        }
        Some(claims)
    }

    /// Gathers one copy from several nodes of one host. The first of these counts as having it.
    pub(super) fn gather(
        &self,
        chunk: &Chunk,
        hosts: impl Iterator<Item = usize>,
        free: Free,
    ) -> Option<Vec<(usize, Resources)>> {
        let members = &self.state.index.partitions[&self.partition.name].has;
        hosts.unique().find_map(|host| {
            let (mut missing, mut parts) = (chunk.each.clone(), Vec::new());
            for node in self
                .members(host)
                .filter(|node| members.contains(*node) && chunk.accepts(&self.state.config.nodes[*node]))
            {
                let mut part = free(node).unwrap_or_default();
                part.lower_to(&missing);
                missing -= &part;
                parts.extend((part != Resources::default()).then_some((node, part)));
            }
            parts.sort_by_key(|(_, part)| part.cpus == 0);
            (missing == Resources::default()).then_some(parts)
        })
    }
}
