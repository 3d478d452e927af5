//! Takes in a site's history. The pieces wait in temporary tables, and one transaction adds what is new.

use std::time::Instant;

use anyhow::{Result, ensure};
use duckdb::Connection;
use itertools::Itertools;
use muster_schemas::{
    api::analytics::{Import, Imported},
    columns::{self, Column, JOBS, KEY, STEPS},
    ids::{JobId, Token},
    sheet::{Cell, Cells, Sheet},
};

use crate::{
    cells::{self, quoted},
    store,
};

/// The columns without which a job cannot be told from another, or placed in time.
const NEEDED: [&str; 7] = ["id", "attempt", "origin", "family", "submitted", "started", "ended"];
/// Records are stored in the file's order while a block of this many holds ids that are near each other.
const BLOCK_ROWS: u64 = 100_000;

pub struct Session {
    pub token: Token,
    pub heard: Instant,
    connection: Connection,
    next_piece: u64,
    job_columns: Vec<String>,
    step_columns: Vec<String>,
}

/// For a `SELECT` that is inserted by name: what the columns that were not sent have.
fn defaults<R: Default>(table: &[Column<R>], sent: &[String]) -> String {
    let (blank, absent) = (R::default(), table.iter().filter(|column| !sent.iter().any(|name| name == column.name)));
    let literal = |column: &Column<R>| match (column.get)(&blank) {
        Cell::Null => "NULL".into(),
        Cell::Text(text) => quoted(text),
        number => number.signed().to_string(),
    };
    absent.map(|column| format!("{} AS {}, ", literal(column), column.name)).join("") + "0 AS stored"
}

impl Session {
    pub fn begin(connection: Connection, Import { token, jobs, steps, .. }: &Import) -> Result<Self> {
        columns::select(JOBS, &jobs.columns)?;
        columns::select(STEPS, steps.columns.get(KEY.len()..).unwrap_or_default())?;
        let has = |name: &&str| jobs.columns.iter().any(|own| own == name);
        ensure!(NEEDED.iter().all(has) && has(&"array_id"), "the jobs lack a column that is needed");
        ensure!(steps.columns.iter().take(4).eq(KEY.iter().chain(&["step"])), "the steps lack their key");
        for (name, sheet) in [("jobs", jobs), ("steps", steps)] {
            let columns = sheet.columns.join(", ");
            connection.execute_batch(&format!(
                "CREATE TEMP TABLE new_{name} AS SELECT {columns} FROM ended_{name} LIMIT 0"
            ))?;
        }
        let (job_columns, step_columns) = (jobs.columns.clone(), steps.columns.clone());
        Ok(Self { token: *token, heard: Instant::now(), connection, next_piece: 0, job_columns, step_columns })
    }

    pub fn take(&mut self, Import { piece, jobs, steps, .. }: &Import) -> Result<()> {
        self.heard = Instant::now();
        if *piece >= self.next_piece {
            ensure!(*piece == self.next_piece, "a piece of the import is missing");
            self.append("new_jobs", jobs, &self.job_columns)?;
            self.append("new_steps", steps, &self.step_columns)?;
            self.next_piece += 1;
        }
        Ok(())
    }

    fn append(&self, table: &str, sheet: &Sheet, columns: &[String]) -> Result<()> {
        ensure!(sheet.columns == columns, "the pieces of an import differ in their columns");
        let (mut appender, mut cells, mut row) = (self.connection.appender(table)?, Cells(&sheet.cells), Vec::new());
        while !cells.is_empty() {
            columns.iter().try_for_each(|_| cells.read().map(|cell| row.push(cell)))?;
            cells::append(&mut appender, row.drain(..))?;
        }
        Ok(appender.flush()?)
    }

    pub fn highest_id(&self) -> Result<JobId> {
        Ok(JobId(self.connection.query_row("SELECT coalesce(max(id), 0) FROM new_jobs", [], |row| row.get(0))?))
    }

    pub fn commit(mut self) -> Result<Imported> {
        let transaction = self.connection.transaction()?;
        // A job is known by what `sacct` prints of it, so that a cluster's own export adds nothing to it.
        let identity = "family, array_id, coalesce(started, submitted) // 1000000, coalesce(ended, 0) // 1000000";
        let near = |column: &str, table: &str| {
            let bounds = format!("SELECT coalesce(min({column}), 1), coalesce(max({column}), 0) FROM {table}");
            transaction.query_row(&bounds, [], |row| {
                Ok(format!("{column} BETWEEN {} AND {}", row.get::<_, u64>(0)?, row.get::<_, u64>(1)?))
            })
        };
        let (families, ids) = (near("family", "new_jobs")?, near("id", "new_steps")?);
        let key = KEY.join(", ");
        let known = transaction.execute(
            &format!("DELETE FROM new_jobs WHERE ({identity}) IN (SELECT {identity} FROM jobs WHERE {families})"),
            [],
        )?;
        if known > 0 {
            // A job that was imported without its steps may get them now.
            transaction.execute_batch(&format!(
                "DELETE FROM new_steps WHERE ({key}, step) IN (SELECT {key}, step FROM ended_steps WHERE {ids});
                 DELETE FROM new_steps WHERE rowid IN (SELECT new_steps.rowid FROM new_steps ANTI JOIN
                    (SELECT {key} FROM new_jobs UNION ALL SELECT {key} FROM ended_jobs WHERE {ids}) USING ({key}))"
            ))?;
        }
        let add = |name: &str, key: &str, order: &str, defaults: String| -> Result<u64> {
            transaction.execute_batch(&format!(
                "DELETE FROM new_{name} WHERE rowid IN (SELECT new_{name}.rowid FROM new_{name} JOIN
                    (SELECT {key}, min(rowid) AS first FROM new_{name} GROUP BY ALL HAVING count(*) > 1) USING ({key})
                    WHERE new_{name}.rowid > first)"
            ))?;
            let overlap = format!(
                "SELECT coalesce(sum(high - low) > 4 * (max(high) - min(low)), false) FROM
                    (SELECT min({order}) AS low, max({order}) AS high FROM new_{name} GROUP BY rowid // {BLOCK_ROWS})"
            );
            let is_shuffled: bool = transaction.query_row(&overlap, [], |row| row.get(0))?;
            let order = if is_shuffled { format!("ORDER BY {order}") } else { String::new() };
            Ok(transaction.execute(
                &format!("INSERT INTO ended_{name} BY NAME SELECT *, {defaults} FROM new_{name} {order}"),
                [],
            )? as u64)
        };
        let jobs = add("jobs", &key, "family", defaults(JOBS, &self.job_columns))?;
        let steps = add("steps", &format!("{key}, step"), "id", defaults(STEPS, &self.step_columns))?;
        if self.job_columns.iter().any(|name| name == "suspended_us") {
            // No export says when a job was suspended, so that time is taken from its end.
            let held = "concat_ws(',', 'cpu=-' || cpus, 'mem=-' || memory_mb, 'node=-' || nodes, 'billing=-' || billing, replace(gres, '=', '=-'), \
                regexp_replace(licenses, '([^,]+):', 'license/\\1=-', 'g'))";
            transaction.execute_batch(&format!(
                "INSERT INTO holdings SELECT {key}, greatest(ended - suspended_us::BIGINT, started), ended, {held}
                 FROM (SELECT *, {} FROM new_jobs WHERE suspended_us > 0 AND started IS NOT NULL)",
                defaults(JOBS, &self.job_columns)
            ))?;
        }
        if jobs + steps > 0 {
            transaction.execute_batch(store::NEW_EDITION)?;
        }
        transaction.commit()?;
        Ok(Imported { jobs, steps })
    }
}
