//! Opens the database and brings it to this release's format.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use duckdb::{Config, Connection};
use muster_schemas::accounting::MIGRATIONS;

pub fn open(path: &Path) -> Result<Connection> {
    let config = Config::default()
        .with("autoinstall_known_extensions", "false")?
        .with("autoload_known_extensions", "false")?
        .max_memory("1GB")?
        .threads(2)?;
    let mut connection =
        Connection::open_with_flags(path, config).with_context(|| format!("cannot open {}", path.display()))?;
    let transaction = connection.transaction()?;
    transaction.execute_batch("CREATE TABLE IF NOT EXISTS format AS SELECT 0::UINTEGER AS version")?;
    let version: usize = transaction.query_row("SELECT version FROM format", [], |row| row.get(0))?;
    ensure!(
        version <= MIGRATIONS.len(),
        "{} has format {version}, and this release reads up to {}",
        path.display(),
        MIGRATIONS.len()
    );
    for migration in &MIGRATIONS[version..] {
        transaction.execute_batch(migration)?;
        transaction.execute_batch("UPDATE format SET version = version + 1")?;
    }
    transaction.commit()?;
    Ok(connection)
}

/// The journal's last commit that the database holds.
pub fn sequence(connection: &Connection) -> Result<u64> {
    Ok(connection.query_row("SELECT sequence FROM progress", [], |row| row.get(0))?)
}
