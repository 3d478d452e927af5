//! Nodes that speak the real protocol and run nothing. They share one connection, and read of a launch only what it is of.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::StreamExt;
use muster_bus::{Bus, Message, Outgoing, identity::Credential};
use muster_schemas::{
    api::{
        Refusal, Reply,
        node::{Output, ReadOutput},
    },
    codec,
    event::PartEnd,
    ids::{Incarnation, Name, StepId, StepKey},
    job::Exit,
    node::{Containment, Inventory, Load},
    orders::{EndedPart, Report},
    time::Time,
    usage::{HistoryPoint, StepUsage, TaskUsage},
};
use serde::Deserialize;

const TICK: Duration = Duration::from_millis(5);
/// Each node reports once in so many, which is every five seconds.
const TICKS_PER_HEARTBEAT: usize = 1000;

/// What the benchmark sets and reads.
#[derive(Default)]
pub struct Board {
    /// While this is set, batch jobs end after a random time of up to so long. Other steps always end at once.
    pub longest_job: Option<Duration>,
    /// The parts of steps other than batch scripts, and when the last was launched.
    pub step_parts: (usize, Option<Instant>),
    pub scripts_launched: usize,
    /// The batch scripts whose ends the scheduler has journaled.
    pub scripts_forgotten: usize,
    pub is_over: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Order {
    launch: Option<Launch>,
    stop: Option<Keyed>,
    forget: Option<StepKey>,
}

#[derive(Deserialize)]
struct Launch {
    step: Keyed,
}

#[derive(Deserialize)]
struct Keyed {
    key: StepKey,
}

struct Node {
    name: Name,
    running: BTreeSet<StepKey>,
    ended: BTreeSet<StepKey>,
    /// The steps whose ends are journaled, and which `srun` has not asked about.
    unread: BTreeSet<StepKey>,
    /// The reply subjects of those who wait for that.
    readers: BTreeMap<StepKey, String>,
}

struct Fleet {
    bus: Bus,
    board: Arc<Mutex<Board>>,
    inventory: Inventory,
    nodes: Vec<Node>,
    places: HashMap<Name, usize>,
    ends: BTreeSet<(Instant, usize, StepKey)>,
    /// The scripts that have no end yet.
    endless: Vec<(usize, StepKey)>,
}

/// Returns when the board says so.
pub async fn run(credential: Credential, names: Vec<Name>, board: Arc<Mutex<Board>>) -> Result<()> {
    let bus = Bus::connect(&credential).await?;
    let mut orders = bus.subscribe(bus.subjects.all_orders("*")).await?;
    let mut requests = bus.subscribe(bus.subjects.api("*", "steps.*.*")).await?;
    let inventory = Inventory {
        incarnation: Incarnation(1),
        containment: Containment::CgroupV2,
        host: "emulated".into(),
        architecture: "x86_64".into(),
        system: "Linux 6.1.0-28-amd64 #1 SMP PREEMPT_DYNAMIC".into(),
        booted: Time::now(),
        boot_id: "00000000-0000-0000-0000-000000000000".into(),
        daemon_started: Time::now(),
        daemon_pid: 1,
        gpus: None,
    };
    let places = names.iter().cloned().zip(0..).collect();
    let node = |name| {
        let (running, ended, unread, readers) = Default::default();
        Node { name, running, ended, unread, readers }
    };
    let nodes = names.into_iter().map(node).collect();
    let mut fleet = Fleet { bus, board, inventory, nodes, places, ends: BTreeSet::new(), endless: Vec::new() };
    let (mut clock, mut ticks) = (tokio::time::interval(TICK), 0..);
    loop {
        tokio::select! {
            biased;
            Some(order) = orders.next() => fleet.obey(&order)?,
            Some(request) = requests.next() => fleet.answer(request)?,
            _ = clock.tick() => if !fleet.tick(ticks.next().unwrap_or(0)) { return Ok(()) },
        }
    }
}

impl Fleet {
    fn board(&self) -> std::sync::MutexGuard<'_, Board> {
        self.board.lock().expect("a panic ends the benchmark")
    }

    fn place(&self, message: &Message) -> Result<usize> {
        message.subject.rsplit('.').nth(1).and_then(|name| self.places.get(name)).copied().context("no such node")
    }

    fn obey(&mut self, message: &Message) -> Result<()> {
        let (place, Order { launch, stop, forget }) = (self.place(message)?, codec::decode(&message.payload)?);
        let node = &mut self.nodes[place];
        if let Some(Launch { step: Keyed { key } }) = launch {
            if node.ended.contains(&key) || !node.running.insert(key) {
                return Ok(());
            } else if key.step == StepId::Batch {
                self.board().scripts_launched += 1;
                self.endless.push((place, key));
            } else {
                let mut board = self.board();
                board.step_parts = (board.step_parts.0 + 1, Some(Instant::now()));
                drop(board);
                self.end(place, key);
            }
        } else if let Some(Keyed { key }) = stop {
            self.end(place, key);
        } else if let Some(key) = forget.filter(|key| node.ended.remove(key)) {
            if key.step == StepId::Batch {
                self.board().scripts_forgotten += 1;
            } else if let Some(reader) = node.readers.remove(&key) {
                self.send_last_piece(place, reader);
            } else {
                node.unread.insert(key);
            }
        }
        Ok(())
    }

    /// Each node has one task, whose rank is its place.
    fn send_last_piece(&self, place: usize, reader: String) {
        let output = Output { exits: vec![(place as u32, Exit::default())], last: true, ..Output::default() };
        self.bus.publish(reader, &Reply::Ok(output));
    }

    fn answer(&mut self, request: Message) -> Result<()> {
        let (place, ReadOutput { key, piece, .. }) = (self.place(&request)?, codec::decode(&request.payload)?);
        let (node, reader) = (&mut self.nodes[place], request.reply.context("nobody asks")?.to_string());
        if node.unread.remove(&key) {
            self.send_last_piece(place, reader);
        } else if node.running.contains(&key) || node.ended.contains(&key) {
            node.readers.insert(key, reader);
        } else if piece == 0 {
            self.bus.send(Outgoing::new(reader, codec::encode(&Reply::<()>::Err(Refusal::UnknownStep))));
        }
        Ok(())
    }

    fn end(&mut self, place: usize, key: StepKey) {
        let node = &mut self.nodes[place];
        if node.running.remove(&key) {
            node.ended.insert(key);
            let usage = Some(StepUsage::of_task(0, &TaskUsage::default(), 3_000_000).into());
            let end = PartEnd { at: Some(Time::now()), usage, ..PartEnd::default() };
            let history = vec![HistoryPoint { until: Time::now(), cpu_us: 1000, ..HistoryPoint::default() }];
            let report =
                Report::Ended { incarnation: self.inventory.incarnation, part: EndedPart { key, end, history } };
            self.bus.publish(self.bus.subjects.reports(&node.name), &report);
        }
    }

    /// Says whether to go on.
    fn tick(&mut self, number: usize) -> bool {
        let (now, longest) = (Instant::now(), self.board().longest_job);
        if let Some(longest) = longest {
            let timed = self.endless.drain(..).map(|(place, key)| (now + longest.mul_f64(fastrand::f64()), place, key));
            self.ends.extend(timed);
            while let Some((_, place, key)) = self.ends.first().copied().filter(|(due, ..)| *due <= now) {
                self.ends.pop_first();
                self.end(place, key);
            }
        }
        for node in self.nodes.iter().skip(number % TICKS_PER_HEARTBEAT).step_by(TICKS_PER_HEARTBEAT) {
            let report = Report::State {
                inventory: self.inventory.clone(),
                load: Load { cpus: 1.0, free_memory_mb: 1000 },
                running: node.running.iter().copied().collect(),
                ended: node.ended.iter().copied().collect(),
            };
            self.bus.publish(self.bus.subjects.reports(&node.name), &report);
        }
        !self.board().is_over
    }
}
