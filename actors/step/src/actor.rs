//! The step actor: between the scheduler's orders and `srun` on one side, and the keeper on the other.

use std::{
    collections::HashMap,
    io::ErrorKind::{QuotaExceeded, StorageFull},
    sync::Arc,
    time::{Duration, Instant},
};

use actix::prelude::*;
use anyhow::{Context as _, Result, bail};
use futures::{
    SinkExt, StreamExt,
    channel::mpsc::{self, UnboundedReceiver, UnboundedSender},
};
use muster_bus::{
    Bus, Request, Responder,
    frames::{self, AsyncFrames},
};
use muster_host::{errands, files, gpus::Holders, machine, roles};
use muster_schemas::{
    api::{
        Call, Refusal,
        node::{Interject, Overhear, Post, ReadOutput, Resize, WriteInput},
    },
    codec,
    directory::{ClusterDir, Role},
    errand::Errand,
    ids::{Incarnation, Name, StepId, StepKey, Token, Uid},
    job::JobState,
    local::{ToNode, ToProfiler, ToSteps},
    node::Containment,
    orders::Order,
    step::Stop,
    subjects::Service,
    text::timestamp,
    time::Time,
};
use tracing::{error, info_span, warn};

use crate::{
    echo::Echo,
    prepare::Preparer,
    protocol::{FromKeeper, ToKeeper, socket_name},
    scripts::Scripts,
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A connection to a node's keeper.
pub struct Keeper {
    pub incarnation: Incarnation,
    pub containment: Containment,
    guards_devices: bool,
    frames: AsyncFrames,
}

impl Keeper {
    /// Starts one if there is none.
    pub async fn connect(dir: &ClusterDir, node: &Name) -> Result<Self> {
        let role = Role::Keeper(node.clone());
        let mut child = roles::holder(dir, &role).is_none().then(|| roles::spawn(dir, &role)).transpose()?;
        let deadline = Instant::now() + Duration::from_secs(60);
        let stream = loop {
            match files::connect(&dir.private_run(), &socket_name(node)) {
                Ok(stream) => break stream,
                Err(_) if child.as_mut().is_some_and(|child| !matches!(child.try_wait(), Ok(None))) => {
                    bail!("the keeper did not start: see {}", dir.log(&role).display());
                }
                Err(cause) if Instant::now() > deadline || (child.is_none() && roles::holder(dir, &role).is_none()) => {
                    return Err(cause).context("cannot reach the keeper");
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        };
        stream.set_nonblocking(true)?;
        let mut frames = frames::asynchronous(tokio::net::UnixStream::from_std(stream)?, u32::MAX as usize);
        match codec::decode(&frames.next().await.context("the keeper hung up")??)? {
            FromKeeper::Hello { incarnation, containment, guards_devices } => {
                Ok(Self { incarnation, containment, guards_devices, frames })
            }
            _ => bail!("the keeper did not introduce itself"),
        }
    }
}

pub struct Wiring {
    pub orders: UnboundedReceiver<Order>,
    pub from_profiler: UnboundedReceiver<ToSteps>,
    pub to_profiler: UnboundedSender<ToProfiler>,
    pub to_node: UnboundedSender<ToNode>,
}

/// The keeper has the rest: this can be lost at any moment.
struct Part {
    owner: Uid,
    spooled: Vec<String>,
    reader: Option<(u64, Responder)>,
    writer: Option<(u64, Responder)>,
    /// The token of the last input from another than its client.
    interjected: Option<Token>,
}

struct Steps {
    bus: Bus,
    preparer: Preparer,
    parts: HashMap<StepKey, Part>,
    /// After the part's owner. One that is listened to outlasts its part for a while.
    echoes: HashMap<StepKey, (Uid, Echo)>,
    /// Those whose posts are with the keeper.
    posters: HashMap<u64, Responder>,
    health_turn: Arc<tokio::sync::Mutex<()>>,
    to_keeper: UnboundedSender<ToKeeper>,
    to_profiler: UnboundedSender<ToProfiler>,
    to_node: UnboundedSender<ToNode>,
}

pub async fn start(bus: Bus, dir: ClusterDir, node: Name, keeper: Keeper, wiring: Wiring) -> Result<()> {
    let requests = bus.serve(Service::Steps(node.clone())).await?;
    let scripts = Scripts::open(dir.spool(&node).join("scripts"))?;
    let preparer = Preparer {
        holders: Holders::new(&dir, &node),
        guards_devices: keeper.guards_devices,
        dir,
        node,
        scripts,
        machine_cpus: muster_host::topology::by_socket_and_core(machine::cpus()?),
        groups: HashMap::new(),
        mpi: Default::default(),
    };
    let (mut sink, news) = keeper.frames.split();
    let (to_keeper, queued) = mpsc::unbounded::<ToKeeper>();
    actix::spawn(async move { sink.send_all(&mut queued.map(|message| Ok(codec::encode(&message)))).await });
    let news = news
        .map(|frame| codec::decode::<FromKeeper>(&frame.ok()?).ok())
        .take_while(|news| std::future::ready(news.is_some()));
    let Wiring { orders, from_profiler, to_profiler, to_node } = wiring;
    Steps::create(|context| {
        context.add_stream(news.filter_map(std::future::ready));
        context.add_stream(orders);
        context.add_stream(requests);
        context.add_stream(from_profiler);
        Steps {
            bus,
            preparer,
            parts: HashMap::new(),
            echoes: HashMap::new(),
            posters: HashMap::new(),
            health_turn: Arc::default(),
            to_keeper,
            to_profiler,
            to_node,
        }
    });
    Ok(())
}

impl Actor for Steps {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        // The next node process starts a new keeper, which kills what this one held.
        error!("lost the keeper");
        System::current().stop_with_code(1);
    }
}

impl Steps {
    fn tell_keeper(&self, message: ToKeeper) {
        // If it has gone, the end of its stream stops this actor.
        let _ = self.to_keeper.unbounded_send(message);
    }

    fn tell_profiler(&self, message: ToProfiler) {
        let _ = self.to_profiler.unbounded_send(message);
    }

    fn track(&mut self, key: StepKey, owner: Uid, spooled: Vec<String>) {
        self.parts.entry(key).or_insert(Part { owner, spooled, reader: None, writer: None, interjected: None });
        if key.step.is_users() && key.step.has_client() {
            self.echoes.entry(key).or_insert((owner, Echo::default()));
        }
    }

    fn part_of(&mut self, uid: Uid, key: StepKey) -> Result<&mut Part, Refusal> {
        Some(self.parts.get_mut(&key).ok_or(Refusal::UnknownStep)?)
            .filter(|part| part.owner == uid)
            .ok_or(Refusal::Denied)
    }

    /// Decodes a request and checks that the caller owns the step that it names.
    fn admit<C: Call>(&mut self, request: Request, key: fn(&C) -> StepKey) -> Option<(C, Responder, &mut Part)> {
        let bus = self.bus.clone();
        let admitted =
            request.decode().and_then(|call| self.part_of(request.responder.uid, key(&call)).map(|part| (call, part)));
        match admitted {
            Ok((call, part)) => return Some((call, request.responder, part)),
            Err(refusal) => bus.send(request.responder.refuse(refusal)),
        }
        None
    }

    fn check_health(&self, mut errand: Errand) {
        errand.variables.push(("SLURMD_NODENAME".into(), self.preparer.node.to_string()));
        let (dir, turn) = (self.preparer.dir.clone(), self.health_turn.clone().try_lock_owned());
        actix::spawn(async move {
            // One that is still running makes this one needless.
            if let Ok(_turn) = turn {
                let _ = errands::run(errand, &dir).await.inspect_err(|problem| warn!("health check: {problem:#}"));
            }
        });
    }

    fn overhear(&mut self, request: Request) {
        let uid = request.responder.uid;
        let found = request.decode().and_then(|Overhear { key, piece, .. }| match self.echoes.get_mut(&key) {
            Some((owner, echo)) if [*owner, Uid::ROOT].contains(&uid) => Ok((piece, echo)),
            Some(_) => Err(Refusal::Denied),
            None => Err(Refusal::UnknownStep),
        });
        match found {
            Ok((piece, echo)) => echo.listen(piece, request.responder, &self.bus),
            Err(refusal) => self.bus.send(request.responder.refuse(refusal)),
        }
    }

    fn stop_notice(&self, key: StepKey, stop: Stop) -> String {
        let subject = if key.step == StepId::Batch { format!("JOB {}", key.job) } else { format!("STEP {key}") };
        let cause = match stop.outcome.state {
            JobState::Timeout => "TO TIME LIMIT",
            JobState::Preempted => "TO PREEMPTION",
            JobState::NodeFail => "TO NODE FAILURE",
            JobState::Requeued => "TO JOB REQUEUE",
            _ if stop.at_once => "to SIGNAL Killed",
            _ => "to SIGNAL Terminated",
        };
        let now = timestamp::format(Time::now(), &jiff::tz::TimeZone::system());
        format!("*** {subject} ON {} CANCELLED AT {now} DUE {cause} ***", self.preparer.node)
    }
}

fn warn_of_clocks(reset: Result<()>) {
    let _ = reset.inspect_err(|problem| warn!("cannot reset a GPU's clocks: {problem:#}"));
}

impl StreamHandler<Order> for Steps {
    fn handle(&mut self, order: Order, _: &mut Context<Self>) {
        let message = match order {
            Order::Launch(launch) => {
                let (key, owner) = (launch.step.key, launch.job.0.uid());
                let plan = self.preparer.prepare(*launch, self.parts.contains_key(&key));
                let is_full = |cause: &std::io::Error| matches!(cause.kind(), StorageFull | QuotaExceeded);
                if plan.as_ref().is_err_and(|problem| problem.downcast_ref().is_some_and(is_full)) {
                    // The job is not at fault. The scheduler repeats the order after each report that lacks it.
                    return info_span!("job", id = %key.job).in_scope(|| warn!("{key} waits for room in the spool"));
                }
                self.track(key, owner, plan.as_ref().map(|plan| plan.brief.spooled.clone()).unwrap_or_default());
                plan.map(Box::new).map_or_else(
                    |problem| {
                        info_span!("job", id = %key.job).in_scope(|| warn!("cannot launch {key}: {problem:#}"));
                        ToKeeper::Fail(key, format!("{problem:#}"))
                    },
                    ToKeeper::Launch,
                )
            }
            Order::Signal { key, signal, reach } => ToKeeper::Signal(key, signal, reach),
            Order::Stop { key, stop, grace_seconds } => {
                ToKeeper::Stop(key, (!stop.at_once).then_some(grace_seconds), self.stop_notice(key, stop))
            }
            Order::Forget(key) => ToKeeper::Forget(key),
            Order::Freeze { key, is_frozen } => ToKeeper::Freeze(key, is_frozen),
            Order::Notify { key, text } => ToKeeper::Notify(key, text),
            Order::CheckHealth(errand) => return self.check_health(errand),
        };
        self.tell_keeper(message);
    }
}

impl StreamHandler<Request> for Steps {
    fn handle(&mut self, request: Request, _: &mut Context<Self>) {
        let message = match request.verb() {
            ReadOutput::VERB => self.admit(request, |call: &ReadOutput| call.key).map(|(call, responder, part)| {
                part.reader = Some((call.piece, responder));
                ToKeeper::Read(call.key, call.piece)
            }),
            WriteInput::VERB => self.admit(request, |call: &WriteInput| call.key).map(|(call, responder, part)| {
                part.writer = Some((call.piece, responder));
                ToKeeper::Write(call.key, call.piece, call.bytes)
            }),
            Resize::VERB => {
                let admitted =
                    self.admit(request, |call: &Resize| call.key).map(|(call, responder, _)| (call, responder));
                admitted.map(|(call, responder)| {
                    self.bus.send(responder.reply::<Resize>(Ok(())));
                    ToKeeper::Resize(call.key, call.size)
                })
            }
            // The keeper checks the owner, since it alone can tell a part that has gone from one that is to come.
            Post::VERB => match request.decode() {
                Ok(Post { key, piece, .. }) => {
                    let (uid, number) = (request.responder.uid, fastrand::u64(..));
                    self.posters.insert(number, request.responder);
                    Some(ToKeeper::Post(key, uid, number, piece))
                }
                Err(refusal) => return self.bus.send(request.responder.refuse(refusal)),
            },
            Overhear::VERB => return self.overhear(request),
            Interject::VERB => {
                let bus = self.bus.clone();
                self.admit(request, |call: &Interject| call.key).and_then(|(call, responder, part)| {
                    bus.send(responder.reply::<Interject>(Ok(())));
                    (part.interjected.replace(call.token) != Some(call.token))
                        .then_some(ToKeeper::Interject(call.key, call.rank, call.bytes))
                })
            }
            _ => return self.bus.send(request.refuse_verb()),
        };
        message.into_iter().for_each(|message| self.tell_keeper(message));
    }
}

impl StreamHandler<ToSteps> for Steps {
    fn handle(&mut self, message: ToSteps, _: &mut Context<Self>) {
        self.tell_keeper(match message {
            ToSteps::Checkpoint(key, bytes) => ToKeeper::Checkpoint(key, bytes),
            ToSteps::Warn(key, text) => ToKeeper::Warn(key, text),
            ToSteps::OverMemory(key) => ToKeeper::OverMemory(key),
        });
    }
}

impl StreamHandler<FromKeeper> for Steps {
    fn handle(&mut self, news: FromKeeper, context: &mut Context<Self>) {
        let waiting_for = |piece| move |(asked, _): &mut (u64, Responder)| *asked == piece;
        match news {
            FromKeeper::Hello { .. } => {}
            FromKeeper::Started(watch) => {
                self.track(watch.key, watch.brief.owner.uid, watch.brief.spooled.clone());
                let _ = self.to_node.unbounded_send(ToNode::Running(watch.key));
                self.tell_profiler(ToProfiler::Watch(watch));
            }
            FromKeeper::Draining(key, owner) => self.track(key, owner, Vec::new()),
            FromKeeper::Adopted => {
                warn_of_clocks(self.preparer.holders.keep_only(self.parts.keys().copied()));
                self.tell_profiler(ToProfiler::Adopted);
                context.run_interval(SWEEP_INTERVAL, |steps, _| {
                    steps.echoes.retain(|_, (_, echo)| echo.gone.is_none_or(|since| since.elapsed() < SWEEP_INTERVAL));
                    steps.preparer.scripts.remove_all_but(
                        &steps.parts.values().flat_map(|part| &part.spooled).map(String::as_str).collect(),
                    );
                });
            }
            FromKeeper::Ended(key, remains) => {
                // Before its end is reported, and the GPUs can be another job's.
                warn_of_clocks(self.preparer.holders.leave(key));
                self.tell_profiler(ToProfiler::Finish(key, remains))
            }
            FromKeeper::Output(key, piece, output) => {
                self.echoes.get_mut(&key).into_iter().for_each(|(_, echo)| echo.add(piece, &output, &self.bus));
                if let Some((_, reader)) =
                    self.parts.get_mut(&key).and_then(|part| part.reader.take_if(waiting_for(piece)))
                {
                    self.bus.send(reader.reply::<ReadOutput>(Ok(output)));
                }
            }
            FromKeeper::Written(key, piece) => {
                if let Some((_, writer)) =
                    self.parts.get_mut(&key).and_then(|part| part.writer.take_if(waiting_for(piece)))
                {
                    self.bus.send(writer.reply::<WriteInput>(Ok(())));
                }
            }
            FromKeeper::Posted(number, result) => {
                if let Some(poster) = self.posters.remove(&number) {
                    self.bus.send(poster.reply::<Post>(result));
                }
            }
            FromKeeper::Gone(key) => {
                warn_of_clocks(self.preparer.holders.leave(key));
                match self.echoes.get_mut(&key) {
                    Some((_, echo)) if echo.was_listened_to => echo.close(&self.bus),
                    _ => _ = self.echoes.remove(&key),
                }
                let waiting = self.parts.remove(&key).into_iter().flat_map(|part| [part.reader, part.writer]).flatten();
                waiting.for_each(|(_, responder)| self.bus.send(responder.refuse(Refusal::UnknownStep)));
            }
        }
    }
}
