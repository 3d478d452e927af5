//! Checks what jobs ask of generic resources, and what nodes report of theirs.

use itertools::Itertools;
use muster_schemas::{
    api::Refusal,
    gres::{self, Asked, Device},
    ids::Name,
    limits,
    node::{Inventory, Outage},
    quota::GRES,
};

use super::Core;

impl Core {
    pub(super) fn check_gres(&self, asked: Option<&Asked>) -> Result<(), Refusal> {
        let Some(asked) = asked else { return Ok(()) };
        let (config, mentioned) = (&self.state.config, asked.mentioned());
        let known = || config.nodes.iter().flat_map(|node| node.resources.named.keys());
        let labels = |family: Option<&str>| {
            let own =
                known().filter(|name| family.is_none_or(|family| gres::family(name) == family && ***name != *family));
            let labels = own.map(|name| name.trim_start_matches(GRES)).unique().sorted().join(", ");
            if labels.is_empty() { labels } else { format!("; there is {labels}") }
        };
        // A family sorts before its types.
        match mentioned
            .named
            .keys()
            .find(|name| !known().contains(name))
            .map(|name| (name.trim_start_matches(GRES), gres::family(name)))
        {
            _ if let Some(flaw) = asked.flaw() => Err(Refusal::Gres(flaw.into())),
            _ if mentioned.amounts().chain([asked.memory_per_gpu_mb]).any(|amount| amount > limits::AMOUNT) => {
                Err(Refusal::Gres("an amount is too large".into()))
            }
            Some((name, family)) if name.contains(':') => {
                Err(Refusal::NoSuchNodes(format!("no node has {name}{}", labels(Some(family)))))
            }
            Some((name, _)) => Err(Refusal::Gres(format!("no node has {name}{}", labels(None)))),
            None => Ok(()),
        }
    }

    /// Refuses a configuration that leaves a node less than its jobs have.
    pub(super) fn check_gres_in_use(&self, config: &muster_schemas::config::Config) -> Result<(), Refusal> {
        for node in &config.nodes {
            let Some(number) = self.state.index.node_numbers.get(&node.name) else { continue };
            let mut taken =
                self.state.index.nodes[*number].room.allocated.named.iter().filter(|(name, _)| !name.contains(':'));
            if node.equipment != self.state.config.nodes[*number].equipment
                && let Some((name, count)) = taken.find(|(name, count)| **count > node.resources.get(name))
            {
                return Err(Refusal::Config(format!("jobs on {} have {name}={count}", node.name)));
            }
        }
        Ok(())
    }

    /// What is wrong with the devices that the node has had, and with those that it should have.
    fn troubles(&self, node: &Name, had: &[Device], inventory: &Inventory) -> Vec<String> {
        let mut config = self.state.config.nodes[self.state.index.node_numbers[node]].clone();
        let shortage = config.equip(Some(inventory));
        let of_gpu = |(index, device): (usize, &Device)| {
            let uuid = device.uuid.as_ref()?;
            let found = inventory.gpus.iter().flatten().find(|gpu| gpu.uuid == *uuid);
            Some(format!("GPU {index} ({uuid}) {}", found.map_or(Some("has vanished"), |gpu| gpu.fault.as_deref())?))
        };
        had.iter().enumerate().chain(config.devices.iter().enumerate()).filter_map(of_gpu).chain(shortage).collect()
    }

    /// Call it before the inventory is recorded. A fault drains the node once in its daemon's life, so that an
    /// administrator can overrule it.
    pub(super) fn review_equipment(&mut self, node: &Name, inventory: &Inventory) {
        let had = self.state.config.nodes[self.state.index.node_numbers[node]].devices.clone();
        let before = self.state.node_status.get(node).and_then(|status| status.inventory.as_ref());
        let known = before
            .filter(|before| before.daemon_started == inventory.daemon_started)
            .map(|before| self.troubles(node, &had, before))
            .unwrap_or_default();
        if let Some(reason) = self.troubles(node, &had, inventory).into_iter().find(|reason| !known.contains(reason)) {
            self.take_out(node, Outage::Drain, &reason);
        }
    }

    /// Call it after a change to the configuration, which was `before`.
    pub(super) fn review_declarations(&mut self, before: &muster_schemas::config::Config) {
        let (config, old) = (self.state.config.clone(), before.nodes.iter().map(|node| (&node.name, &node.equipment)));
        let old: std::collections::HashMap<_, _> = old.collect();
        for node in config.nodes.iter().filter(|node| old.get(&node.name).is_some_and(|old| **old != node.equipment)) {
            // What a node said before it fell silent may be out of date.
            let status = self.state.node_status.get(&node.name).filter(|status| status.responding);
            let inventory = status.and_then(|status| status.inventory.as_ref());
            if let Some(reason) = inventory.and_then(|inventory| self.troubles(&node.name, &[], inventory).pop()) {
                self.take_out(&node.name, Outage::Drain, &reason);
            }
        }
    }
}
