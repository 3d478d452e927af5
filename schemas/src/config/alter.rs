//! Changes that `scontrol` makes to the configuration, and how they outlast a reload.

use serde::{Deserialize, Serialize};

use super::{Config, NodeConfig, PartitionConfig, entities};
use crate::{
    ids::{Digest, Name},
    limits,
    subjects::is_valid_name,
};
use itertools::Itertools;

/// The words are `slurm.conf`'s.
#[derive(Debug, Serialize, Deserialize)]
pub enum Alteration {
    CreatePartition(Name, Vec<(String, String)>),
    UpdatePartition(Name, Vec<(String, String)>),
    DeletePartition(Name),
    UpdateNodes(Vec<Name>, Vec<(String, String)>),
    /// All but the settings. It is refused as busy unless the configuration still has that [`Config::digest`].
    Replace(Digest, Box<Config>),
}

/// Each of these fields takes the file's value if the file has changed it.
macro_rules! take_edits {
    ($ours:expr, $old:expr, $new:expr; $($field:ident),*) => {
        $(if $old.$field != $new.$field {
            $ours.$field = $new.$field.clone();
        })*
    };
}

impl Config {
    pub fn altered(&self, alteration: &Alteration) -> Result<Self, String> {
        let mut config = self.clone();
        let existing = |name: &Name| self.partition(name).ok_or_else(|| format!("there is no partition {name}"));
        match alteration {
            Alteration::Replace(_, new) => {
                config = Self { settings: config.settings, ..Self::clone(new) };
                config.check_replacing(self)?;
            }
            Alteration::CreatePartition(name, _) if existing(name).is_ok() => {
                return Err(format!("the partition {name} exists"));
            }
            Alteration::CreatePartition(name, words) => {
                let empty = PartitionConfig { min_nodes: 1, ..entities::empty_partition(name)? };
                config.put_partition(entities::partition(empty, words, &self.nodes)?);
            }
            Alteration::UpdatePartition(name, words) => {
                config.put_partition(entities::partition(existing(name)?.clone(), words, &self.nodes)?)
            }
            Alteration::DeletePartition(name) => {
                existing(name).map(|_| config.partitions.retain(|partition| partition.name != *name))?
            }
            Alteration::UpdateNodes(nodes, words) => {
                for name in nodes {
                    let node = config
                        .nodes
                        .iter_mut()
                        .find(|node| node.name == *name)
                        .ok_or_else(|| format!("there is no node {name}"))?;
                    entities::describe_node(node, words)?;
                }
            }
        }
        Ok(config)
    }

    pub fn digest(&self) -> Digest {
        Digest::of(&crate::codec::encode(&(&self.nodes, &self.partitions, &self.site)))
    }

    fn check_replacing(&self, old: &Self) -> Result<(), String> {
        let hosts = |config: &Self| {
            config
                .nodes
                .iter()
                .filter(|node| node.host.is_none())
                .map(|node| node.name.clone())
                .collect::<std::collections::HashSet<_>>()
        };
        let (own_hosts, names) =
            (hosts(self), self.nodes.iter().map(|node| &node.name).collect::<std::collections::HashSet<_>>());
        let is_plain = |name: &Name| is_valid_name(&name.replace(['[', ']'], "_"));
        let is_sound = |node: &&NodeConfig| {
            is_plain(&node.name)
                && own_hosts.contains(node.host())
                && crate::gres::sum(&node.equipment.declared).get(crate::quota::GPU) <= limits::NODE_DEVICES as u64
                && node.resources.cpus <= limits::NODE_CPUS.into()
                && node.resources.amounts().all(|amount| amount <= limits::AMOUNT)
        };
        let is_whole = |partition: &&PartitionConfig| {
            is_valid_name(&partition.name) && partition.nodes.iter().all(|name| names.contains(name))
        };
        Err(
            match (
                self.nodes.iter().find(|node| !is_sound(node)),
                self.partitions.iter().find(|partition| !is_whole(partition)),
            ) {
                _ if own_hosts != hosts(old) => "nodes that have a daemon come and go by slurm.conf".into(),
                _ if names.len() < self.nodes.len()
                    || !self.partitions.iter().map(|partition| &partition.name).all_unique() =>
                {
                    "a name is there twice".into()
                }
                _ if self.site.counted.cpus + self.site.counted.memory_mb > 0 => {
                    "CPUs and memory belong to nodes".into()
                }
                (Some(node), _) => {
                    format!("the node {} has an odd name, no host, or more than {} CPUs", node.name, limits::NODE_CPUS)
                }
                (_, Some(partition)) => {
                    format!("the name \"{}\" must be up to 64 letters, digits, '-', '_' or '.'", partition.name)
                }
                _ => return Ok(()),
            },
        )
    }

    /// Only one partition is the default: the last to be made so.
    pub(super) fn put_partition(&mut self, partition: PartitionConfig) {
        self.partitions.iter_mut().for_each(|other| other.is_default &= !partition.is_default);
        match self.partitions.iter_mut().find(|other| other.name == partition.name) {
            Some(other) => *other = partition,
            None => self.partitions.push(partition),
        }
    }

    /// This configuration, with the edits that turned the file `old` into `new`.
    pub fn with_edits(&self, old: &Self, new: &Self) -> Self {
        fn by_name(config: &Config) -> std::collections::HashMap<&Name, &NodeConfig> {
            config.nodes.iter().map(|node| (&node.name, node)).collect()
        }
        let (our_nodes, old_nodes, new_nodes) = (by_name(self), by_name(old), by_name(new));
        let node = |new: &NodeConfig| {
            let Some((ours, old)) = our_nodes.get(&new.name).zip(old_nodes.get(&new.name)) else { return new.clone() };
            let mut node = new.clone();
            take_edits!(node, old, ours; resources, equipment, labels, weight, comment, extra);
            take_edits!(node, old, new; resources, equipment, labels, weight, comment, extra);
            node
        };
        let served = self.nodes.iter().filter(|node| {
            node.host.as_ref().is_some_and(|host| new_nodes.contains_key(host)) && !new_nodes.contains_key(&node.name)
        });
        let mut partitions = self.partitions.clone();
        partitions.retain(|ours| old.partition(&ours.name).is_none() || new.partition(&ours.name).is_some());
        let mut config = Self {
            settings: new.settings.clone(),
            nodes: new.nodes.iter().map(node).chain(served.cloned()).collect(),
            partitions,
            site: self.site.clone(),
        };
        for new in new.partitions.iter().filter(|new| old.partition(&new.name) != Some(new)) {
            let Some((ours, old)) = config.partition(&new.name).zip(old.partition(&new.name)) else {
                config.put_partition(new.clone());
                continue;
            };
            let mut partition = ours.clone();
            take_edits!(partition, old, new; nodes, is_default, state, max_time, default_time, min_nodes, max_nodes, default_memory);
            take_edits!(partition, old, new; max_memory, per_gpu, max_cpus_per_node, overtime, sharing, owner_only, is_hidden, alternate, access);
            take_edits!(partition.policy, old.policy, new.policy; tier, job_factor, qos, billing, least_loaded, needs_reservation, preempt_mode, grace_seconds);
            config.put_partition(partition);
        }
        let known: std::collections::HashSet<&Name> = config.nodes.iter().map(|node| &node.name).collect();
        config.partitions.iter_mut().for_each(|partition| partition.nodes.retain(|name| known.contains(name)));
        config
    }
}
