//! How a scheduler comes to hold the state: by recovery, or as a standby that follows the journal until it goes quiet.
//!
//! With standbys, the scheduler commits at least once in every [`LEASE`], and sends nothing on the strength of an older
//! commit. A standby waits far longer than that, and its first commit fences the one before it.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::StreamExt;
use muster_bus::{
    Bus, Outgoing,
    journal::{Journal, Missing},
    seat::Seat,
};
use muster_host::{files, machine, roles::Running};
use muster_schemas::{
    api::accounting::PingAccounting,
    codec,
    directory::{ClusterDir, Role},
    event::{Batch, Event, Ledger},
    hosts::CONTROLLERS,
    ids::Uid,
};
use serde::de::IgnoredAny;
use tracing::{info, warn};

use super::{COMMIT_OVERHEAD_BYTES, SNAPSHOT_AFTER_BYTES, SNAPSHOT_FRACTION};
use crate::{snapshot::Snapshots, state::State};

pub const LEASE: Duration = Duration::from_millis(500);
const TAKEOVER_AFTER: Duration = Duration::from_millis(2500);
const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);
/// Exists in `state/` from the decision to replicate the journal until the replicated one is there.
const HANDOVER: &str = "handover";
const PIECE_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Recovered {
    pub state: State,
    /// The journal's last message, which may belong to a commit that was never finished.
    pub end: u64,
    /// Of the last commit.
    applied: u64,
    /// Since the snapshot.
    pub replayed_bytes: usize,
}

impl Recovered {
    fn from((applied, state): (u64, State)) -> Self {
        Self { state, end: applied, applied, replayed_bytes: 0 }
    }

    async fn catch_up(&mut self, journal: &Journal) -> Result<()> {
        let replay = journal.replay(self.applied, |sequence, commit| {
            let batch: Batch<Vec<Event>, IgnoredAny> = codec::decode(&commit)?;
            batch.events.iter().for_each(|event| self.state.apply(event));
            self.state.touched = Default::default();
            (self.applied, self.replayed_bytes) =
                (sequence, self.replayed_bytes + commit.len() + COMMIT_OVERHEAD_BYTES);
            Ok(())
        });
        self.end = replay.await?;
        Ok(())
    }
}

/// Returns when this scheduler is to write the journal.
pub async fn take_office(bus: &Bus, seat: &Seat, journal: &Journal, snapshots: &Snapshots) -> Result<Recovered> {
    let is_handing_over = seat.dir.state(HANDOVER).exists();
    if is_handing_over {
        hand_over(bus, seat, journal, snapshots).await?;
    }
    match seat.place().filter(|_| seat.is_replicated()) {
        Some(place) => stand_by(bus, place, journal, snapshots).await,
        None => recover(journal, snapshots).await,
    }
}

async fn recover(journal: &Journal, snapshots: &Snapshots) -> Result<Recovered> {
    let loaded = snapshots.load()?;
    if !journal.exists().await {
        ensure!(loaded.is_none(), "the journal is gone, although the cluster has run before: restore state/journal");
        journal.create().await?;
    }
    if loaded.is_none() && journal.last_sequence().await == 0 {
        // This marks the cluster as one that has a journal.
        snapshots.write(0, &codec::encode(&State::default())).context("cannot write a snapshot")?;
    }
    let mut recovered = Recovered::from(loaded.unwrap_or_default());
    recovered.catch_up(journal).await?;
    Ok(recovered)
}

/// The next scheduler does the work, so that a crash at any point of it is no different.
pub fn begin_handover(dir: &ClusterDir) {
    match files::write_durably(&dir.state(HANDOVER), &[]) {
        Ok(()) => {
            info!("both standbys are ready: restarting to replicate the journal");
            std::process::exit(0)
        }
        Err(problem) => warn!("cannot begin to replicate the journal: {problem}"),
    }
}

/// A lone server's stream cannot gain replicas. So its readers take in all of it, and a new one goes on from its end.
async fn hand_over(bus: &Bus, seat: &Seat, journal: &Journal, snapshots: &Snapshots) -> Result<()> {
    if !seat.is_replicated() {
        let Recovered { state, end, .. } = recover(journal, snapshots).await?;
        // Accounting stops short of an unfinished commit.
        let closing = codec::encode(&Batch { events: Vec::<Event>::new(), ledger: Ledger::default() });
        let end = journal.append(state.epoch, end, closing).await?;
        snapshots.write(end, &codec::encode(&state)).context("cannot write a snapshot")?;
        let stored = bus.ask(Uid(machine::own_uid()), &PingAccounting {}, Duration::from_secs(60)).await;
        if !matches!(stored, Some(Ok(()))) {
            warn!("the journal cannot be replicated while accounting is down");
            return Ok(fs::remove_file(seat.dir.state(HANDOVER))?);
        }
        files::write_durably(&seat.dir.state(Seat::REPLICATED), &[])?;
    }
    if !bus.has_peers() {
        Running::find(&seat.dir, &Role::Nats).into_iter().for_each(Running::stop);
    }
    while !bus.has_peers() {
        tokio::time::sleep(FOLLOW_INTERVAL).await;
    }
    journal.create_after(*snapshots.sequences()?.first().context("the snapshots are gone")?, CONTROLLERS).await?;
    let _ = fs::remove_dir_all(seat.dir.state("journal"));
    info!("the journal is replicated");
    Ok(fs::remove_file(seat.dir.state(HANDOVER))?)
}

async fn stand_by(bus: &Bus, place: usize, journal: &Journal, snapshots: &Snapshots) -> Result<Recovered> {
    serve_snapshots(bus, place, snapshots).await?;
    let mut followed = Recovered::from(snapshots.load()?.unwrap_or_default());
    ensure!(journal.exists().await, "the journal is gone from the controllers, although the cluster has run before");
    let (mut grew, mut needed_after, mut snapshot_bytes) = (Instant::now(), 0, 0);
    info!("following the journal after commit {}", followed.applied);
    loop {
        let before = followed.end;
        match followed.catch_up(journal).await {
            Err(problem) if problem.is::<Missing>() && borrow_snapshot(bus, snapshots, followed.applied).await? => {
                followed = Recovered::from(snapshots.load()?.unwrap_or_default());
                continue;
            }
            result => result?,
        }
        if followed.end > before {
            grew = Instant::now();
            bus.publish(bus.subjects.followed(), &(place, needed_after));
        }
        // An epoch tells its writer's place. This process holds that place's lock, so that writer is dead.
        let is_own = |epoch: u64| epoch % CONTROLLERS as u64 == place as u64;
        if is_own(followed.state.epoch) || grew.elapsed() > TAKEOVER_AFTER {
            while !is_own(followed.state.epoch + 1) {
                followed.state.epoch += 1;
            }
            return Ok(followed);
        }
        if followed.replayed_bytes > SNAPSHOT_AFTER_BYTES.max(snapshot_bytes / SNAPSHOT_FRACTION) {
            let state = codec::encode(&followed.state);
            (followed.replayed_bytes, snapshot_bytes) = (0, state.len());
            match snapshots.write(followed.applied, &state) {
                Ok(sequence) => needed_after = sequence,
                Err(problem) => warn!("cannot write a snapshot: {problem}"),
            }
        }
        tokio::time::sleep(FOLLOW_INTERVAL).await;
    }
}

/// A request is a snapshot's sequence, or none for the latest, and an offset. The reply has the sequence and a piece.
async fn serve_snapshots(bus: &Bus, place: usize, snapshots: &Snapshots) -> Result<()> {
    let mut requests = bus.subscribe(bus.subjects.snapshot(place)).await?;
    let (bus, snapshots) = (bus.clone(), snapshots.clone());
    actix::spawn(async move {
        while let Some(request) = requests.next().await {
            let piece = || {
                let (sequence, offset): (Option<u64>, u64) = codec::decode(&request.payload).ok()?;
                let sequence = sequence.or_else(|| snapshots.sequences().ok()?.first().copied())?;
                Some((sequence, Bytes::from(snapshots.piece(sequence, offset, PIECE_BYTES).ok()?)))
            };
            request.reply.iter().for_each(|reply| bus.send(Outgoing::new(reply.to_string(), codec::encode(&piece()))));
        }
    });
    Ok(())
}

/// For a controller that is new, or was away while the journal was trimmed. Says whether another had a later one.
async fn borrow_snapshot(bus: &Bus, snapshots: &Snapshots, after: u64) -> Result<bool> {
    let fetch = async |place| {
        let (mut wanted, mut file) = (None::<u64>, Vec::new());
        loop {
            let reply = bus.request(bus.subjects.snapshot(place), codec::encode(&(wanted, file.len()))).await.ok()?;
            let (sequence, piece) =
                codec::decode::<Option<(u64, Bytes)>>(&reply).ok()?.filter(|(at, _)| *at > after)?;
            file.extend_from_slice(&piece);
            wanted = Some(sequence);
            if piece.len() < PIECE_BYTES {
                return Some(file);
            }
        }
    };
    for place in 0..CONTROLLERS {
        if let Some(file) = fetch(place).await
            && snapshots.adopt(&file).context("cannot keep another controller's snapshot")?
        {
            info!("took a snapshot from controller {place}");
            return Ok(true);
        }
    }
    Ok(false)
}
