//! The shell around the core: recovery, group commit, snapshots and timers.
//!
//! Every message that leaves, the answer to a mere question included, waits for the commit of the
//! events before it. So nobody ever learns of state that a crash could take back.

mod chores;
mod requests;

use std::time::{Duration, Instant};

use actix::prelude::*;
use anyhow::{Context as _, Result, ensure};
use muster_bus::{Bus, Message, Outgoing, journal::Journal};
use muster_schemas::{
    codec,
    directory::ClusterDir,
    event::{Batch, Event},
    ids::Uid,
    subjects::{Service, Subjects},
    time::Time,
};
use serde::de::IgnoredAny;
use tracing::{error, info, warn};

use crate::{core::Core, snapshot::Snapshots, state::State, users::Users, waiters::Waiters};

/// A snapshot is due after this much journal, or as much as the last one's size if that is more.
const SNAPSHOT_AFTER_BYTES: usize = 16 << 20;
/// Timers go by the wall clock, which may be set while one sleeps.
const HOUSEKEEPING: Duration = Duration::from_secs(5);

struct Scheduler {
    core: Core,
    waiters: Waiters,
    users: Users,
    turns: chores::Turns,
    host: String,
    dir: ClusterDir,
    bus: Bus,
    journal: Journal,
    /// Of the last commit.
    sequence: u64,
    /// A commit is under way, or about to be.
    busy: bool,
    will_ponder: bool,
    /// What goes out after the next commit.
    replies: Vec<Outgoing>,
    alarm: Option<(Time, SpawnHandle)>,
    snapshots: Snapshots,
    bytes_until_snapshot: usize,
    trimming: Trimming,
}

/// The journal is kept from the earliest point that anybody may still read.
#[derive(Default)]
struct Trimming {
    snapshots: u64,
    accounting: u64,
    done: u64,
}

struct NodeReport(Message);
struct Stored(Message);
struct Reconnected;

/// Recovers the state and starts the actor.
pub async fn start(bus: Bus, dir: ClusterDir) -> Result<()> {
    use futures::StreamExt;

    let (journal, snapshots) = (Journal::open(&bus).await?, Snapshots(dir.state("snapshots")));
    let (sequence, state, replayed) = recover(&journal, &snapshots).await?;
    let administrator = Uid(nix::unistd::geteuid().as_raw());
    let mut core = Core::new(state, Time::now(), administrator, dir.profiles());
    core.zone = jiff::tz::TimeZone::system();
    let loaded = muster_host::config::load(&dir).and_then(|config| Ok(core.configure(administrator, config)?));
    match loaded {
        // A half-made edit must not keep a restarted scheduler from its running jobs.
        Err(problem) if !core.state.config.nodes.is_empty() => error!("keeping the last configuration: {problem:#}"),
        other => other?,
    }
    info!("epoch {} begins after commit {sequence}, with {} jobs", core.state.epoch, core.state.jobs.values().len());

    let requests = bus.serve(Service::Scheduler).await?;
    let reports = bus.subscribe(bus.subjects.reports("*")).await?;
    let stored = bus.subscribe(bus.subjects.stored()).await?;
    Scheduler::create(|context| {
        context.add_stream(requests);
        context.add_stream(reports.map(NodeReport));
        context.add_stream(stored.map(Stored));
        context.add_stream(futures::stream::iter([()]).chain(bus.reconnections()).map(|()| Reconnected));
        Scheduler {
            core,
            waiters: Waiters::default(),
            users: Users::default(),
            turns: chores::Turns::default(),
            host: muster_host::machine::host_name(),
            dir,
            bus,
            journal,
            sequence,
            busy: false,
            will_ponder: false,
            replies: Vec::new(),
            alarm: None,
            snapshots,
            bytes_until_snapshot: SNAPSHOT_AFTER_BYTES.saturating_sub(replayed),
            trimming: Trimming::default(),
        }
    });
    Ok(())
}

/// The journal's last sequence, the state there, and how many bytes were replayed to reach it.
async fn recover(journal: &Journal, snapshots: &Snapshots) -> Result<(u64, State, usize)> {
    let loaded = snapshots.load()?;
    if !journal.exists().await {
        ensure!(loaded.is_none(), "the journal is gone, although the cluster has run before: restore state/journal");
        journal.create().await?;
    }
    if loaded.is_none() && journal.last_sequence().await == 0 {
        // This marks the cluster as one that has a journal.
        snapshots.write(0, &codec::encode(&State::default())).context("cannot write a snapshot")?;
    }
    let (after, mut state) = loaded.unwrap_or_default();
    let mut replayed = 0;
    let replay = journal.replay(after, |_, commit| {
        replayed += commit.len();
        let batch: Batch<Vec<Event>, IgnoredAny> = codec::decode(&commit)?;
        batch.events.iter().for_each(|event| state.apply(event));
        state.touched = Default::default();
        Ok(())
    });
    Ok((replay.await?, state, replayed))
}

impl Actor for Scheduler {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(HOUSEKEEPING, |scheduler, context| {
            scheduler.core.now = Time::now();
            scheduler.core.review_nodes();
            scheduler.core.review_usage();
            scheduler.trim();
            scheduler.flush_soon(context);
        });
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        System::current().stop_with_code(1);
    }
}

impl Scheduler {
    /// Spawned futures are polled in turn, so the messages that have already arrived join the batch.
    fn flush_soon(&mut self, context: &mut Context<Self>) {
        if !std::mem::replace(&mut self.busy, true) {
            context.spawn(fut::ready(()).map(|(), scheduler: &mut Self, context| scheduler.flush(context)));
        }
    }

    fn flush(&mut self, context: &mut Context<Self>) {
        self.core.now = Time::now();
        self.core.run_timers();
        let begun = Instant::now();
        self.core.schedule();
        self.core.counts.passes.add(begun.elapsed());
        if self.core.is_pondering() && !std::mem::replace(&mut self.will_ponder, true) {
            // A timer lets the requests that have arrived go first.
            context.run_later(Duration::from_millis(1), |scheduler, context| {
                (scheduler.will_ponder, scheduler.core.now) = (false, Time::now());
                scheduler.core.ponder();
                scheduler.flush_soon(context);
            });
        }
        self.waiters.review(&mut self.core, &mut self.replies);
        let (batch, orders) = self.core.take_batch();
        let chores = std::mem::take(&mut self.core.chores);
        let subjects = &self.bus.subjects;
        let orders =
            orders.into_iter().map(|order| Outgoing::new(subjects.orders(&order.node, order.incarnation), order.order));
        let outgoing: Vec<Outgoing> = orders.chain(self.replies.drain(..)).collect();
        if batch.events.is_empty() {
            outgoing.into_iter().for_each(|message| self.bus.send(message));
            chores.into_iter().for_each(|chore| self.run_chore(chore, context));
            return self.rest(context);
        }
        let commit = codec::encode(&batch);
        let snapshot = self.snapshot_if_due(commit.len());
        self.core.forget_old_jobs();
        let (journal, epoch, sequence) = (self.journal.clone(), self.core.state.epoch, self.sequence);
        let append = async move { journal.append(epoch, sequence, commit).await };
        context.spawn(append.into_actor(self).map(|result, scheduler, context| match result {
            Ok(sequence) => {
                scheduler.sequence = sequence;
                outgoing.into_iter().for_each(|message| scheduler.bus.send(message));
                chores.into_iter().for_each(|chore| scheduler.run_chore(chore, context));
                snapshot.into_iter().for_each(|state| scheduler.write_snapshot(state, context));
                scheduler.flush(context);
            }
            Err(problem) => {
                error!("{problem:#}");
                // Its successor starts from what the journal really holds.
                std::process::exit(1);
            }
        }));
    }

    /// Nothing is left to commit.
    fn rest(&mut self, context: &mut Context<Self>) {
        self.busy = false;
        if self.core.forget_old_jobs() {
            return self.flush_soon(context);
        }
        let due = self.core.next_due().filter(|due| self.alarm.is_none_or(|(set, _)| *due < set));
        if let Some(due) = due {
            let handle = context.run_later(due.since(self.core.now).min(HOUSEKEEPING), |scheduler, context| {
                scheduler.alarm = None;
                scheduler.flush_soon(context);
            });
            if let Some((_, replaced)) = self.alarm.replace((due, handle)) {
                context.cancel_future(replaced);
            }
        }
    }

    /// The state as it will be once the batch is committed.
    fn snapshot_if_due(&mut self, commit_bytes: usize) -> Option<bytes::Bytes> {
        self.bytes_until_snapshot = self.bytes_until_snapshot.saturating_sub(commit_bytes);
        (self.bytes_until_snapshot == 0).then(|| {
            let state = codec::encode(&self.core.state);
            self.bytes_until_snapshot = SNAPSHOT_AFTER_BYTES.max(state.len());
            state
        })
    }

    fn write_snapshot(&mut self, state: bytes::Bytes, context: &mut Context<Self>) {
        let (snapshots, sequence) = (self.snapshots.clone(), self.sequence);
        let write = tokio::task::spawn_blocking(move || snapshots.write(sequence, &state));
        context.spawn(write.into_actor(self).map(|result, scheduler, _| match result.map_err(Into::into).flatten() {
            Ok(needed_after) => scheduler.trimming.snapshots = needed_after,
            Err(problem) => warn!("cannot write a snapshot: {problem}"),
        }));
    }

    fn trim(&mut self) {
        let up_to = self.trimming.snapshots.min(self.trimming.accounting);
        if up_to > std::mem::replace(&mut self.trimming.done, up_to) {
            let journal = self.journal.clone();
            actix::spawn(async move {
                journal.trim(up_to).await.inspect_err(|problem| warn!("cannot trim the journal: {problem}"))
            });
        }
    }
}

impl StreamHandler<NodeReport> for Scheduler {
    fn handle(&mut self, NodeReport(message): NodeReport, context: &mut Context<Self>) {
        self.core.now = Time::now();
        match codec::decode(&message.payload) {
            Ok(report) => self.core.report(&Subjects::reporter(&message.subject), report),
            Err(problem) => warn!("cannot read a report on {}: {problem}", message.subject),
        }
        self.flush_soon(context);
    }
}

impl StreamHandler<Stored> for Scheduler {
    fn handle(&mut self, Stored(message): Stored, _: &mut Context<Self>) {
        self.trimming.accounting = codec::decode(&message.payload).unwrap_or(0);
    }
}

impl StreamHandler<Reconnected> for Scheduler {
    fn handle(&mut self, _: Reconnected, context: &mut Context<Self>) {
        self.bus.publish(self.bus.subjects.roll_call(), &());
        self.flush_soon(context);
    }
}
