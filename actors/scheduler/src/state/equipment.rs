//! Keeps the nodes' devices in step with what they report, and the jobs' shares in step with those.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;
use muster_schemas::{
    config::{Config, NodeConfig},
    gres::Device,
    ids::Name,
    request::Share,
};

use super::State;

/// Where a device is in the new list. A placeholder has only its place to be known by.
fn follow(id: u32, old: &[Device], new: &[Device]) -> Option<u32> {
    let was = old.get(id as usize)?;
    let is_same = |device: &Device| match (&was.uuid, &device.uuid) {
        (Some(ours), Some(theirs)) => ours == theirs,
        _ => !was.files.is_empty() && was.files == device.files,
    };
    let is_known = |device: &Device| device.uuid.is_some() || !device.files.is_empty();
    let in_place =
        new.get(id as usize).filter(|device| device.name == was.name && !(is_known(was) && is_known(device)));
    new.iter().position(is_same).map(|place| place as u32).or(in_place.map(|_| id))
}

impl State {
    /// The node with the devices that it has reported, if those are not the ones that it has.
    pub(super) fn equipped(&self, node: &NodeConfig) -> Option<NodeConfig> {
        let inventory = self.node_status.get(&node.name).and_then(|status| status.inventory.as_ref());
        let has_none = node.devices.is_empty()
            && node.equipment.declared.is_empty()
            && inventory.is_none_or(|own| own.gpus.is_none());
        let mut equipped = (!has_none).then(|| node.clone())?;
        equipped.equip(inventory);
        Some(equipped).filter(|equipped| equipped != node)
    }

    /// For a configuration that is about to be taken on, after which the index is rebuilt.
    pub(super) fn equip(&mut self, config: &mut Arc<Config>) {
        for number in 0..config.nodes.len() {
            if let Some(node) = self.equipped(&config.nodes[number]) {
                Arc::make_mut(config).nodes[number] = node;
            }
        }
        let before = |node: &NodeConfig| Some(&self.config.nodes[*self.index.node_numbers.get(&node.name)?].devices);
        let lists = config.nodes.iter().filter_map(|node| Some((&node.name, (before(node)?, &node.devices))));
        let changed: HashMap<&Name, _> = lists.filter(|(_, (old, new))| old != new).collect();
        let renumber = |share: &mut Share| {
            if let Some((old, new)) = changed.get(&share.node) {
                share.devices = share.devices.iter().filter_map(|id| follow(id, old, new)).sorted().dedup().collect();
            }
        };
        for id in self.index.holding_resources.iter().filter(|_| !changed.is_empty()) {
            self.jobs.get_mut(id).into_iter().flat_map(|job| &mut job.shares).for_each(renumber);
        }
        for key in self.index.running_steps.iter().filter(|_| !changed.is_empty()) {
            self.steps.get_mut(key).into_iter().flat_map(|step| &mut step.shares).for_each(renumber);
        }
    }
}
