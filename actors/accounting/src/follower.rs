//! Reads the journal into the database.

use std::sync::Arc;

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
    ingest::{Backlog, Writer},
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
    sequence: u64,
    /// The commits that it has not read, because a backup was to stand in for them.
    pub skipped: u64,
}

/// What a query must know of the database as it stands.
#[derive(Clone)]
pub struct Standing {
    pub known: Arc<Known>,
    pub has_live: bool,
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
        Ok((Self { bus, dir: dir.clone(), journal, writer, sequence, skipped }, pool))
    }

    /// Stores all that has been committed so far.
    pub async fn catch_up(&mut self) -> Result<Standing> {
        let (mut backlog, mut last_commit) = (Backlog::default(), self.sequence);
        let replay = self.journal.replay(self.sequence, |sequence, commit| {
            backlog.add(codec::decode::<Batch<IgnoredAny, Ledger>>(&commit)?.ledger);
            last_commit = sequence;
            if backlog.len() >= BACKLOG_RECORDS {
                self.writer.store(std::mem::take(&mut backlog), sequence)?;
            }
            Ok(())
        });
        replay.await?;
        // The journal may end in the middle of a commit, which is read again next time.
        if last_commit > self.sequence {
            self.writer.store(backlog, last_commit)?;
            self.sequence = last_commit;
            let needed_after = backup::journal_needed_after(&self.dir).unwrap_or(last_commit).min(last_commit);
            self.bus.publish(self.bus.subjects.stored(), &needed_after);
        }
        Ok(Standing { known: self.writer.known.clone(), has_live: self.writer.has_live() })
    }
}
