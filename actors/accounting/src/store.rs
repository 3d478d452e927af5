//! Opens the database and brings it to this release's format.

use std::{
    ops::Deref,
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result, ensure};
use duckdb::{Config, Connection};
use muster_schemas::accounting::MIGRATIONS;

pub const FILE: &str = "accounting.duckdb";

pub fn config() -> Result<Config> {
    // Half the cores, so that a heavy query leaves the scheduler its own.
    let threads = (muster_host::machine::cpus()?.len() / 2).clamp(2, 16);
    Ok(Config::default()
        .with("autoinstall_known_extensions", "false")?
        .with("autoload_known_extensions", "false")?
        .max_memory(&format!("{}MiB", 512 * threads))?
        .threads(threads as i64)?)
}

pub fn open(path: &Path) -> Result<Connection> {
    let mut connection =
        Connection::open_with_flags(path, config()?).with_context(|| format!("cannot open {}", path.display()))?;
    let transaction = connection.transaction()?;
    transaction.execute_batch("CREATE TABLE IF NOT EXISTS format AS SELECT 0::UINTEGER AS version")?;
    let version: usize = transaction.query_row("SELECT version FROM format", [], |row| row.get(0))?;
    ensure!(version <= MIGRATIONS.len(), Newer(path.display().to_string(), version));
    for migration in &MIGRATIONS[version..] {
        transaction.execute_batch(migration)?;
        transaction.execute_batch("UPDATE format SET version = version + 1")?;
    }
    transaction.commit()?;
    Ok(connection)
}

#[derive(Debug, thiserror::Error)]
#[error("{0} has format {1}, and this release reads up to {newest}", newest = MIGRATIONS.len())]
pub struct Newer(pub String, pub usize);

/// The journal's last commit that the database holds.
pub fn sequence(connection: &Connection) -> Result<u64> {
    Ok(connection.query_row("SELECT sequence FROM progress", [], |row| row.get(0))?)
}

/// For whoever changes the records other than by following the journal, in the same transaction.
pub const NEW_EDITION: &str = "UPDATE edition SET edition = uuid()::VARCHAR";

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Connections for readers, which take a while to make.
pub struct Pool {
    origin: Mutex<Connection>,
    idle: Mutex<Vec<Connection>>,
}

pub struct Lent<'a>(&'a Pool, Option<Connection>);

impl Pool {
    pub fn new(connection: &Connection) -> Result<Self> {
        Ok(Self { origin: connection.try_clone()?.into(), idle: Mutex::default() })
    }

    /// For work that leaves something behind in its connection.
    pub fn fresh(&self) -> Result<Connection> {
        Ok(locked(&self.origin).try_clone()?)
    }

    pub fn lend(&self) -> Result<Lent<'_>> {
        let idle = locked(&self.idle).pop();
        Ok(Lent(self, Some(idle.map_or_else(|| self.fresh(), Ok)?)))
    }
}

impl Deref for Lent<'_> {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.1.as_ref().expect("it is given back only when dropped")
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        locked(&self.0.idle).extend(self.1.take());
    }
}
