//! The shell around the core: recovery, group commit, snapshots and timers.
//!
//! Every message that leaves, the answer to a mere question included, waits for the commit of the
//! events before it. So nobody ever learns of state that a crash could take back.

mod chores;
mod federation;
mod hosts;
mod requests;
mod room;
mod succession;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use actix::prelude::*;
use anyhow::Result;
use muster_bus::{Bus, Message, Outgoing, Responder, identity::Authority, journal::Journal, seat::Seat};
use muster_host::aside::Aside;
use muster_schemas::{
    codec,
    directory::ClusterDir,
    hosts::CONTROLLERS,
    ids::{Name, Uid},
    subjects::{Service, Subjects},
    time::Time,
};
use tracing::{error, info, warn};

use self::succession::{LEASE, Recovered};
use crate::{core::Core, snapshot::Snapshots, users::Users, waiters::Waiters};

/// A snapshot is due after this much journal, or a quarter of the last one's size if that is more.
const SNAPSHOT_AFTER_BYTES: usize = 16 << 20;
const SNAPSHOT_FRACTION: usize = 4;
/// A larger state is encoded in a fork, since that would hold up every request for seconds at a million.
const SNAPSHOT_ASIDE_JOBS: usize = 20_000;
/// What a commit costs in the journal besides its own bytes.
const COMMIT_OVERHEAD_BYTES: usize = 128;
/// A standby that has been away for longer holds up trimming no more, and takes another's snapshot when it is back.
const STANDBY_PATIENCE: Duration = Duration::from_secs(600);
/// Timers go by the wall clock, which may be set while one sleeps.
const HOUSEKEEPING: Duration = Duration::from_secs(5);

struct Scheduler {
    core: Core,
    waiters: Waiters,
    /// For each other site: the federation daemon, which waits for the letters after so many.
    couriers: BTreeMap<Name, (u64, Responder)>,
    users: Users,
    turns: chores::Turns,
    host: String,
    dir: ClusterDir,
    bus: Bus,
    journal: Journal,
    journal_dir: std::path::PathBuf,
    seat: Seat,
    authority: Authority,
    /// With standbys: until when the last commit proves that this is still the scheduler.
    lease: Option<Instant>,
    /// When each controller last said that it is ready to replicate the journal.
    ready: [Option<Instant>; CONTROLLERS],
    /// The names of the controllers that are not doing their part.
    absent: Vec<String>,
    /// When the commit that is under way began.
    committing: Option<Instant>,
    /// Of the last commit.
    sequence: u64,
    /// A commit is under way, or about to be.
    busy: bool,
    will_ponder: bool,
    /// By the wall clock.
    flushed: Time,
    /// What goes out after the next commit.
    replies: Vec<Outgoing>,
    alarm: Option<(Time, SpawnHandle)>,
    snapshots: Snapshots,
    bytes_since_snapshot: usize,
    /// Unset while one is being made.
    snapshot_after_bytes: Option<usize>,
    trimming: Trimming,
}

/// The journal is kept from the earliest point that anybody may still read.
#[derive(Default)]
struct Trimming {
    snapshots: u64,
    accounting: u64,
    standbys: [Option<(u64, Instant)>; CONTROLLERS],
    done: u64,
}

enum Encoding {
    Done(bytes::Bytes),
    Aside(Aside),
}

struct NodeReport(Message);
struct Stored(Message);
struct Followed(Message);
struct Reconnected;

/// Recovers the state and starts the actor.
pub async fn start(bus: Bus, dir: ClusterDir) -> Result<()> {
    use futures::StreamExt;

    let (journal, snapshots) = (Journal::open(&bus).await?, Snapshots(dir.state("snapshots")));
    let seat = Seat::load(&dir)?;
    let Recovered { state, end: sequence, replayed_bytes: replayed, .. } =
        succession::take_office(&bus, &seat, &journal, &snapshots).await?;
    let authority = Authority::load(&dir)?;
    let administrator = Uid(nix::unistd::geteuid().as_raw());
    // Each node knows where its own profiles go by default.
    let mut core = Core::new(state, Time::now(), administrator, Default::default());
    core.zone = jiff::tz::TimeZone::system();
    let mut load = || muster_host::config::load(&dir).and_then(|config| Ok(core.configure(administrator, config)?));
    match if seat.is_head() { load() } else { Ok(()) } {
        // A half-made edit must not keep a restarted scheduler from its running jobs.
        Err(problem) if !core.state.config.nodes.is_empty() => error!("keeping the last configuration: {problem:#}"),
        other => other?,
    }
    info!("epoch {} begins after commit {sequence}, with {} jobs", core.state.epoch, core.state.jobs.values().len());

    let requests = bus.serve(Service::Scheduler).await?;
    let reports = bus.subscribe(bus.subjects.reports("*")).await?;
    let stored = bus.subscribe(bus.subjects.stored()).await?;
    let followed = bus.subscribe(bus.subjects.followed()).await?;
    Scheduler::create(|context| {
        context.add_stream(requests);
        context.add_stream(reports.map(NodeReport));
        context.add_stream(stored.map(Stored));
        context.add_stream(followed.map(Followed));
        context.add_stream(futures::stream::iter([()]).chain(bus.reconnections()).map(|()| Reconnected));
        Scheduler {
            flushed: core.state.newest_receipt().unwrap_or(core.now),
            core,
            waiters: Waiters::default(),
            couriers: BTreeMap::new(),
            users: Users::default(),
            turns: chores::Turns::default(),
            host: muster_host::machine::host_name(),
            dir,
            bus,
            journal,
            lease: seat.is_replicated().then(Instant::now),
            journal_dir: seat.journal_dir(),
            seat,
            authority,
            ready: Default::default(),
            absent: Vec::new(),
            committing: None,
            sequence,
            busy: false,
            will_ponder: false,
            replies: Vec::new(),
            alarm: None,
            snapshots,
            bytes_since_snapshot: replayed,
            snapshot_after_bytes: Some(SNAPSHOT_AFTER_BYTES),
            trimming: Trimming::default(),
        }
    });
    Ok(())
}

impl Actor for Scheduler {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        if self.lease.is_some() {
            context.run_interval(hosts::ABSENT_AFTER / 2, Self::call_the_roll);
            context.run_interval(LEASE / 4, |scheduler, context| {
                if scheduler.has_lease_run_out() {
                    scheduler.flush_soon(context);
                }
            });
        }
        context.run_interval(HOUSEKEEPING, |scheduler, context| {
            scheduler.core.now = Time::now();
            let is_stuck = scheduler.committing.is_some_and(|since| since.elapsed() > HOUSEKEEPING);
            if scheduler.bus.is_connected() && !is_stuck {
                scheduler.core.note_silence(HOUSEKEEPING.as_secs() as u32);
            }
            scheduler.core.review_nodes();
            scheduler.core.review_usage();
            scheduler.core.review_claims();
            scheduler.trim();
            scheduler.flush_soon(context);
        });
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        System::current().stop_with_code(1);
    }
}

impl Scheduler {
    fn has_lease_run_out(&self) -> bool {
        self.lease.is_some_and(|until| until <= Instant::now())
    }

    /// Spawned futures are polled in turn, so the messages that have already arrived join the batch.
    fn flush_soon(&mut self, context: &mut Context<Self>) {
        if !std::mem::replace(&mut self.busy, true) {
            context.spawn(fut::ready(()).map(|(), scheduler: &mut Self, context| scheduler.flush(context)));
        }
    }

    fn flush(&mut self, context: &mut Context<Self>) {
        self.core.now = Time::now();
        // A clock that was set ages everything at once, while clients may still be asking about it.
        if std::mem::replace(&mut self.flushed, self.core.now).seconds().abs_diff(self.core.now.seconds()) > 60 {
            self.core.forgets_from = self.core.now + crate::state::State::RECEIPT_LIFE;
        }
        self.core.run_timers();
        let begun = Instant::now();
        self.core.schedule();
        self.core.count_pass(begun.elapsed());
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
        self.answer_couriers();
        let chores = std::mem::take(&mut self.core.chores);
        let subjects = &self.bus.subjects;
        let orders =
            orders.into_iter().map(|order| Outgoing::new(subjects.orders(&order.node, order.incarnation), order.order));
        let outgoing: Vec<Outgoing> = orders.chain(self.replies.drain(..)).collect();
        if batch.events.is_empty() && !self.has_lease_run_out() {
            outgoing.into_iter().for_each(|message| self.bus.send(message));
            chores.into_iter().for_each(|chore| self.run_chore(chore, context));
            return self.rest(context);
        }
        let commit = codec::encode(&batch);
        let snapshot = self.snapshot_if_due(commit.len() + COMMIT_OVERHEAD_BYTES);
        self.committing = Some(Instant::now());
        self.core.forget_old_jobs();
        let (journal, epoch, sequence) = (self.journal.clone(), self.core.state.epoch, self.sequence);
        let append = async move { journal.append(epoch, sequence, commit).await };
        context.spawn(append.into_actor(self).map(|result, scheduler, context| match result {
            Ok(sequence) => {
                scheduler.sequence = sequence;
                let begun = scheduler.committing.take();
                begun.iter().for_each(|begun| scheduler.core.counts.commits.add(begun.elapsed()));
                scheduler.lease = scheduler.lease.and(begun).map(|begun| begun + LEASE);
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
    fn snapshot_if_due(&mut self, commit_bytes: usize) -> Option<Encoding> {
        self.bytes_since_snapshot += commit_bytes;
        self.snapshot_after_bytes.take_if(|after| *after <= self.bytes_since_snapshot)?;
        self.bytes_since_snapshot = 0;
        let encode = || codec::encode(&self.core.state);
        // SAFETY: encoding only reads the state and allocates.
        let aside =
            (self.core.state.jobs.values().len() > SNAPSHOT_ASIDE_JOBS).then(|| unsafe { Aside::begin(encode) });
        Some(aside.and_then(Result::ok).map_or_else(|| Encoding::Done(encode()), Encoding::Aside))
    }

    fn write_snapshot(&mut self, encoding: Encoding, context: &mut Context<Self>) {
        let (snapshots, sequence) = (self.snapshots.clone(), self.sequence);
        let write = tokio::task::spawn_blocking(move || {
            let state = match encoding {
                Encoding::Done(state) => state,
                Encoding::Aside(aside) => aside.finish()?.into(),
            };
            std::io::Result::Ok((snapshots.write(sequence, &state)?, state.len()))
        });
        context.spawn(write.into_actor(self).map(|result, scheduler, _| {
            let written =
                result.map_err(Into::into).flatten().inspect_err(|problem| warn!("cannot write a snapshot: {problem}"));
            let (needed_after, bytes) = written.unwrap_or((scheduler.trimming.snapshots, 0));
            scheduler.trimming.snapshots = needed_after;
            scheduler.snapshot_after_bytes = Some(SNAPSHOT_AFTER_BYTES.max(bytes / SNAPSHOT_FRACTION));
        }));
    }

    fn trim(&mut self) {
        let standbys = self.trimming.standbys.iter().flatten().filter(|(_, heard)| heard.elapsed() < STANDBY_PATIENCE);
        let up_to = self.trimming.snapshots.min(self.trimming.accounting);
        let up_to = standbys.fold(up_to, |up_to, (needed_after, _)| up_to.min(*needed_after));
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

impl StreamHandler<Followed> for Scheduler {
    fn handle(&mut self, Followed(message): Followed, _: &mut Context<Self>) {
        if let Ok((place @ 0..CONTROLLERS, needed_after)) = codec::decode(&message.payload) {
            self.trimming.standbys[place] = Some((needed_after, Instant::now()));
        }
    }
}

impl StreamHandler<Reconnected> for Scheduler {
    fn handle(&mut self, _: Reconnected, context: &mut Context<Self>) {
        self.bus.publish(self.bus.subjects.roll_call(), &());
        self.flush_soon(context);
    }
}
