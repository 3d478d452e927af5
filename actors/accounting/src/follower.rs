//! Reads the journal into the database.

use std::{sync::Arc, time::Instant};

use anyhow::{Context, Result, ensure};
use muster_bus::{Bus, journal::Journal};
use muster_schemas::{
    api::analytics::Restore,
    codec,
    directory::ClusterDir,
    event::{Batch, Ledger},
};
use serde::de::IgnoredAny;

use crate::{
    backup,
    facts::Known,
    ingest::Writer,
    recent::Recent,
    store::{self, Pool},
};

/// Bounds the memory of catching up after a long absence.
const BACKLOG_RECORDS: usize = 100_000;
const REMEDY: &str = "`muster restore` brings back a backup";

pub struct Follower {
    bus: Bus,
    dir: ClusterDir,
    journal: Journal,
    writer: Writer,
    /// The last commit that it has read, and the last that it has reported as stored.
    pub sequence: u64,
    stored: u64,
    /// When it last began to read.
    looked: Option<Instant>,
    /// The commits that it has not read, because a backup was to stand in for them.
    pub skipped: u64,
}

/// Where a query looks for jobs and steps.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Memory,
    Database,
}

impl Follower {
    pub async fn open(bus: Bus, dir: &ClusterDir) -> Result<(Self, Pool)> {
        let (path, journal) = (dir.state(store::FILE), Journal::open(&bus).await?);
        let opened = store::open(&path);
        // In a new cluster, the scheduler makes it.
        while !journal.exists().await {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        let (trimmed, last) = (journal.trimmed_up_to().await, journal.last_sequence().await);
        let fitting = opened.and_then(|connection| {
            let sequence = store::sequence(&connection)?;
            ensure!(
                sequence >= trimmed,
                "the database ends at commit {sequence}, and the journal has only those after {trimmed}"
            );
            ensure!(
                sequence <= last,
                "the journal ends at {last}, but {sequence} was already read from it: it has lost its tail"
            );
            Ok((connection, sequence))
        });
        let has_backup = || dir.state(Restore::FILE).exists() && backup::inspect(dir).is_ok();
        let ((connection, sequence), skipped) = match fitting {
            Err(problem) if !problem.is::<store::Newer>() && has_backup() => {
                backup::set_aside(dir, &problem)?;
                ((store::open(&path)?, trimmed), trimmed)
            }
            Err(problem) if !problem.is::<store::Newer>() => anyhow::bail!("{problem:#}; {REMEDY}"),
            other => (other?, 0),
        };
        let (pool, writer) = (Pool::new(&connection)?, Writer::new(connection).context(REMEDY)?);
        Ok((Self { bus, dir: dir.clone(), journal, writer, sequence, stored: sequence, looked: None, skipped }, pool))
    }

    pub fn recent(&self) -> Recent {
        self.writer.recent()
    }

    pub fn start_over(&self) -> Result<()> {
        self.writer.start_over()
    }

    /// Takes in all that was committed before `asked`, as far as `depth` says.
    pub async fn catch_up(&mut self, asked: Instant, depth: Depth) -> Result<Arc<Known>> {
        // Queries that have waited for their turn here are served by one look at the journal.
        if self.looked.is_none_or(|looked| looked <= asked) {
            self.looked = Some(Instant::now());
            let replay = self.journal.replay(self.sequence, |sequence, commit| {
                self.writer.add(codec::decode::<Batch<IgnoredAny, Ledger>>(&commit)?.ledger);
                // The journal may end in the middle of a commit, which is read again next time.
                self.sequence = sequence;
                if self.writer.waiting() >= BACKLOG_RECORDS { self.writer.store(sequence) } else { Ok(()) }
            });
            replay.await?;
        }
        if self.sequence > self.stored && (depth == Depth::Database || self.writer.has_facts()) {
            self.writer.store(self.sequence)?;
            self.stored = self.sequence;
            let needed_after = backup::journal_needed_after(&self.dir).unwrap_or(self.stored).min(self.stored);
            self.bus.publish(self.bus.subjects.stored(), &needed_after);
        }
        self.writer.show();
        Ok(self.writer.known.clone())
    }
}
