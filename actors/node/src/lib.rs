//! The node actor: registers the node, takes the scheduler's orders and reports until it is heard.

mod inventory;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use actix::prelude::*;
use anyhow::Result;
use futures::{
    StreamExt,
    channel::mpsc::{UnboundedReceiver, UnboundedSender},
};
pub use inventory::take_inventory;
use muster_bus::{Bus, Message};
use muster_schemas::{
    codec,
    ids::{Name, StepKey},
    local::ToNode,
    node::Inventory,
    orders::{EndedPart, Order, Report},
};
use tracing::warn;

const HEARTBEAT: Duration = Duration::from_secs(5);

pub struct Wiring {
    pub news: UnboundedReceiver<ToNode>,
    pub to_steps: UnboundedSender<Order>,
}

struct Node {
    name: Name,
    bus: Bus,
    inventory: Inventory,
    to_steps: UnboundedSender<Order>,
    running: BTreeSet<StepKey>,
    /// Until the scheduler says that they are journaled.
    ended: BTreeMap<StepKey, EndedPart>,
    /// A report from before this would make the scheduler launch what is already there.
    has_adopted: bool,
}

/// The scheduler may have missed something, or the node may have.
struct RollCall;

pub async fn start(bus: Bus, name: Name, inventory: Inventory, wiring: Wiring) -> Result<()> {
    let orders = bus.subscribe(bus.subjects.orders(&name, inventory.incarnation)).await?;
    let roll_calls = bus.subscribe(bus.subjects.roll_call()).await?;
    let (alarm, faults) = futures::channel::mpsc::unbounded();
    muster_host::gpus::watch(move || _ = alarm.unbounded_send(RollCall));
    Node::create(|context| {
        // Without GPUs it ends at once, which would stop the actor.
        context.add_stream(faults.chain(futures::stream::pending()));
        context.add_stream(wiring.news);
        context.add_stream(orders);
        context.add_stream(futures::stream::select(roll_calls.map(drop), bus.reconnections()).map(|()| RollCall));
        context.run_interval(HEARTBEAT, |node, _| node.report_state());
        Node {
            name,
            bus,
            inventory,
            to_steps: wiring.to_steps,
            running: BTreeSet::new(),
            ended: BTreeMap::new(),
            has_adopted: false,
        }
    });
    Ok(())
}

impl Actor for Node {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        System::current().stop_with_code(1);
    }
}

impl Node {
    fn report(&self, report: &Report) {
        self.bus.publish(self.bus.subjects.reports(&self.name), report);
    }

    fn report_end(&self, part: &EndedPart) {
        self.report(&Report::Ended { incarnation: self.inventory.incarnation, part: part.clone() });
    }

    fn report_state(&self) {
        if self.has_adopted {
            self.ended.values().for_each(|part| self.report_end(part));
            self.report(&Report::State {
                inventory: Inventory { gpus: muster_host::gpus::inventory(), ..self.inventory.clone() },
                load: inventory::load(),
                running: self.running.iter().copied().collect(),
                ended: self.ended.keys().copied().collect(),
            });
        }
    }
}

impl StreamHandler<Message> for Node {
    fn handle(&mut self, message: Message, _: &mut Context<Self>) {
        match codec::decode(&message.payload) {
            Ok(order) => {
                if let Order::Forget(key) = &order {
                    self.ended.remove(key);
                }
                let _ = self.to_steps.unbounded_send(order);
            }
            Err(problem) => warn!("cannot read an order: {problem}"),
        }
    }
}

impl StreamHandler<ToNode> for Node {
    fn handle(&mut self, news: ToNode, _: &mut Context<Self>) {
        match news {
            ToNode::Running(key) => drop(self.running.insert(key)),
            ToNode::Ended(part) => {
                self.report_end(&part);
                self.running.remove(&part.key);
                self.ended.insert(part.key, part);
            }
            ToNode::Adopted => {
                self.has_adopted = true;
                self.report_state();
            }
        }
    }
}

impl StreamHandler<RollCall> for Node {
    fn handle(&mut self, _: RollCall, _: &mut Context<Self>) {
        self.report_state();
    }
}
