//! Copies the database while it is in use, and takes such a copy in again.
//!
//! A restore adds the records that the database lacks, and takes none away. So it serves a cluster that has lost its
//! database, one that has purged too much, and a new one alike.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use duckdb::{AccessMode, Connection};
use muster_schemas::{
    accounting::MIGRATIONS,
    api::analytics::{Imported, Restore, Restored},
    directory::ClusterDir,
    ids::{JobId, Token},
    time::Time,
};
use tracing::warn;

use crate::{cells::quoted, facts::Known, store};

/// It has the journal's sequence in the last backup.
const MARK: &str = "last-backup";
/// The journal is kept from the last backup for this long, which nightly backups never reach.
const JOURNAL_KEPT: Duration = Duration::from_secs(3 * 86_400);
/// A copy that has not been taken away after this long never will be.
const UNCLAIMED: Duration = Duration::from_secs(86_400);

fn is_younger(path: &Path, age: Duration) -> bool {
    fs::metadata(path).and_then(|file| file.modified()).is_ok_and(|time| !time.elapsed().is_ok_and(|own| own > age))
}

/// The commit after which a restore of the last backup needs the journal.
pub fn journal_needed_after(dir: &ClusterDir) -> Option<u64> {
    let mark = Some(dir.state(MARK)).filter(|mark| is_younger(mark, JOURNAL_KEPT))?;
    fs::read_to_string(mark).ok()?.trim().parse().ok()
}

/// Every connection sees a database that is attached, so it has to be detached whatever happens.
fn with_attached<T>(
    connection: &mut Connection,
    path: &Path,
    options: &str,
    work: impl FnOnce(&mut Connection) -> Result<T>,
) -> Result<T> {
    connection.execute_batch(&format!("ATTACH {} AS backup (TYPE duckdb{options})", quoted(path.display())))?;
    let result = work(connection);
    let detached = connection.execute_batch("DETACH backup");
    result.and_then(|value| Ok(detached.map(|()| value)?))
}

pub fn write(connection: &mut Connection, dir: &ClusterDir, token: Token) -> Result<PathBuf> {
    let copies = dir.state("backups");
    fs::create_dir_all(&copies)?;
    let (path, partial) = (copies.join(format!("{token}.duckdb")), copies.join("partial.duckdb"));
    if path.exists() {
        return Ok(path);
    }
    for old in fs::read_dir(&copies)?.flatten().map(|entry| entry.path()) {
        if old.file_prefix() == partial.file_prefix() || !is_younger(&old, UNCLAIMED) {
            fs::remove_file(old)?;
        }
    }
    let copied = with_attached(connection, &partial, "", |connection| {
        let transaction = connection.transaction()?;
        let sequence = store::sequence(&transaction)?;
        transaction.execute_batch("COPY FROM DATABASE accounting TO backup")?;
        transaction.execute_batch(&format!("CREATE TABLE backup.taken AS SELECT {}::BIGINT AS time", Time::now().0))?;
        transaction.commit()?;
        connection.execute_batch("CHECKPOINT backup")?;
        Ok(sequence)
    });
    let sequence = copied.inspect_err(|_| drop(fs::remove_file(&partial)))?;
    fs::rename(partial, &path)?;
    muster_host::files::write_durably(&dir.state(MARK), &[format!("{sequence}\n").as_bytes()])?;
    Ok(path)
}

/// Reads the backup that waits to be restored, and returns the highest id in it.
pub fn inspect(dir: &ClusterDir) -> Result<JobId> {
    let config = store::config()?.access_mode(AccessMode::ReadOnly)?.enable_external_access(false)?;
    let read = || {
        let backup = Connection::open_with_flags(dir.state(Restore::FILE), config)?;
        let sql = "SELECT version, (SELECT coalesce(max(id), 0) FROM jobs) FROM format, taken";
        backup.query_row(sql, [], |row| <(usize, u64)>::try_from(row))
    };
    let (version, highest) = read().context("it is not a backup of Muster's, or it is damaged")?;
    ensure!(version == MIGRATIONS.len(), store::Newer("the backup".into(), version));
    Ok(JobId(highest))
}

/// A database that is beyond use makes way for a backup, and is kept beside the new one.
pub fn set_aside(dir: &ClusterDir, problem: &anyhow::Error) -> Result<()> {
    let kept = dir.state(&format!("accounting.damaged-{}", Time::now().seconds()));
    warn!("{problem:#}; the database is moved to {}, and the backup takes its place", kept.display());
    let log = dir.state(store::FILE).with_added_extension("wal");
    if log.exists() {
        fs::rename(log, kept.with_added_extension("wal"))?;
    }
    Ok(fs::rename(dir.state(store::FILE), kept)?)
}

/// The database must have all that the scheduler knows. It has not read the journal up to `skipped`.
pub fn merge(connection: &mut Connection, dir: &ClusterDir, skipped: u64) -> Result<Restored> {
    with_attached(connection, &dir.state(Restore::FILE), ", READ_ONLY", |connection| {
        let transaction = connection.transaction()?;
        let sql = "SELECT sequence, time FROM backup.progress, backup.taken";
        let (sequence, taken): (u64, i64) = transaction.query_row(sql, [], |row| row.try_into())?;
        // Another cluster's job may have the id of one of ours, and then gets an origin, as an imported one has.
        transaction.execute_batch(
            "CREATE TEMP TABLE moved AS
             SELECT id, attempt, origin, theirs.submitted::UBIGINT AS new_origin
             FROM backup.ended_jobs theirs JOIN jobs ours USING (id, attempt, origin) WHERE theirs.submitted <> ours.submitted",
        )?;
        let add = |table: &str, ours: &str, more_key: &str, changes: &str, of_ours: bool| -> Result<u64> {
            let owned = if of_ours { "SEMI JOIN jobs USING (id, attempt, origin)" } else { "" };
            let sql = format!(
                "INSERT INTO {table} SELECT theirs.* FROM (
                    SELECT own.* REPLACE (coalesce(new_origin, own.origin) AS origin{changes})
                    FROM backup.{table} own LEFT JOIN moved USING (id, attempt, origin)
                 ) theirs ANTI JOIN {ours} USING (id, attempt, origin{more_key}) {owned} ORDER BY id"
            );
            Ok(transaction.execute(&sql, [])? as u64)
        };
        let jobs = add("ended_jobs", "jobs", "", ", 0 AS stored", false)?;
        let steps = add("ended_steps", "steps", ", step", ", 0 AS stored", true)?;
        add("history", "history", ", step, node", ", 0 AS stored", true)?;
        add("holdings", "holdings", ", held_from, held_until", "", true)?;
        transaction.execute_batch(&format!(
            "INSERT INTO texts FROM backup.texts ANTI JOIN texts USING (id, kind) WHERE id NOT IN (SELECT id FROM moved);
             INSERT INTO capacities FROM backup.capacities WHERE since < (SELECT min(since) FROM capacities);
             INSERT INTO node_events SELECT theirs.* REPLACE (coalesce(ended, {taken}) AS ended)
                FROM backup.node_events theirs ANTI JOIN node_events USING (node, started);
             INSERT INTO reservations SELECT theirs.* REPLACE (least(ended, {taken}) AS ended)
                FROM backup.reservations theirs WHERE started < {taken} AND NOT EXISTS
                (FROM reservations ours WHERE ours.name = theirs.name AND ours.started < theirs.ended AND ours.ended > theirs.started);
             {}",
            store::NEW_EDITION
        ))?;
        let accounts = Known::load(&transaction, "backup.known")?.accounts;
        transaction.commit()?;
        Ok(Restored {
            added: Imported { jobs, steps },
            gap_after: (skipped > sequence).then_some(Time(taken)),
            accounts,
        })
    })
}
