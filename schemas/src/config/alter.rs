//! Changes that `scontrol` makes to the configuration, and how they outlast a reload.

use serde::{Deserialize, Serialize};

use super::{Config, NodeConfig, PartitionConfig, entities};
use crate::ids::Name;

/// The words are `slurm.conf`'s.
#[derive(Debug, Serialize, Deserialize)]
pub enum Alteration {
    CreatePartition(Name, Vec<(String, String)>),
    UpdatePartition(Name, Vec<(String, String)>),
    DeletePartition(Name),
    UpdateNodes(Vec<Name>, Vec<(String, String)>),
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
            take_edits!(node, old, ours; labels, weight, comment, extra);
            take_edits!(node, old, new; labels, weight, comment, extra);
            node
        };
        let mut partitions = self.partitions.clone();
        partitions.retain(|ours| old.partition(&ours.name).is_none() || new.partition(&ours.name).is_some());
        let mut config =
            Self { settings: new.settings.clone(), nodes: new.nodes.iter().map(node).collect(), partitions };
        for new in new.partitions.iter().filter(|new| old.partition(&new.name) != Some(new)) {
            let Some((ours, old)) = config.partition(&new.name).zip(old.partition(&new.name)) else {
                config.put_partition(new.clone());
                continue;
            };
            let mut partition = ours.clone();
            take_edits!(partition, old, new; nodes, is_default, state, max_time, default_time, min_nodes, max_nodes, default_memory);
            take_edits!(partition, old, new; max_memory, max_cpus_per_node, overtime, sharing, owner_only, is_hidden, alternate, access);
            take_edits!(partition.policy, old.policy, new.policy; tier, job_factor, qos, billing, least_loaded, needs_reservation, preempt_mode, grace_seconds);
            config.put_partition(partition);
        }
        config.partitions.iter_mut().for_each(|partition| partition.nodes.retain(|name| new_nodes.contains_key(name)));
        config
    }
}
