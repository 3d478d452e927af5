//! Users' SQL runs in a process of its own, over an export of what they may see.
//!
//! It never has the database open. DuckDB's settings keep it from all files but the export, and the kernel holds it to
//! its memory. Where the cluster is root's, it also runs as nobody, with the export as its root directory.

use std::{
    fs,
    io::{Read, Write},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitCode, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use duckdb::Connection;
use itertools::Itertools;
use muster_schemas::{
    api::{
        Refusal,
        analytics::{Kind, Sql, Table},
    },
    codec,
    sheet::Sheet,
};
use nix::{
    sys::{
        prctl,
        resource::{Resource, setrlimit},
        signal::Signal,
    },
    unistd::{self, Gid, Uid},
};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::{
    cells::{Fetched, quoted},
    store,
};

/// `musterd-accounting` is the sandbox when it is called by this name.
pub const NAME: &str = "muster-sql";
const NOBODY: u32 = 65_534;
const MEMORY_MB: u64 = 2048;
/// DuckDB does not count all that it allocates, so the kernel has a limit too.
const ALL_MEMORY_MB: u64 = 2 * MEMORY_MB;
const RESULT: &str = "result.parquet";

#[derive(Serialize, Deserialize)]
struct Order {
    sql: Sql,
    views: Vec<(String, Vec<String>)>,
}

/// Accounting's side.
pub(crate) async fn run(directory: &Path, sql: Sql, views: Vec<(String, Vec<String>)>) -> Result<Table> {
    let seconds = sql.seconds.clamp(1, Sql::MAX_SECONDS);
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0(NAME).current_dir(directory).env_clear().kill_on_drop(true);
    command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let answer = async {
        child.stdin.take().context("it has no input")?.write_all(&codec::encode(&Order { sql, views })).await?;
        anyhow::Ok(child.wait_with_output().await?)
    };
    let Ok(output) = tokio::time::timeout(Duration::from_secs(seconds.into()), answer).await else {
        bail!("the query was stopped at its time limit of {seconds} s; --timeout allows up to {} s", Sql::MAX_SECONDS);
    };
    let output = output?;
    ensure!(
        output.status.signal().is_none(),
        "the query was stopped, most likely at its memory limit of {MEMORY_MB} MiB"
    );
    codec::decode::<Result<Table, String>>(&output.stdout)?.map_err(anyhow::Error::msg)
}

pub fn main() -> ExitCode {
    let result = answer().map_err(|problem| format!("{problem}"));
    ExitCode::from(u8::from(std::io::stdout().write_all(&codec::encode(&result)).is_err()))
}

fn confine() -> Result<()> {
    if unistd::geteuid().is_root() {
        unistd::chown(".", Some(Uid::from_raw(NOBODY)), None)?;
        unistd::chroot(".")?;
        unistd::setgroups(&[])?;
        unistd::setgid(Gid::from_raw(NOBODY))?;
        unistd::setuid(Uid::from_raw(NOBODY))?;
    }
    prctl::set_no_new_privs()?;
    Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
}

fn answer() -> Result<Table> {
    let mut order = Vec::new();
    std::io::stdin().read_to_end(&mut order)?;
    let Order { sql, views } = codec::decode(&order)?;
    let limits = [
        (Resource::RLIMIT_DATA, ALL_MEMORY_MB << 20),
        (Resource::RLIMIT_FSIZE, 2 * Sql::MAX_RESULT_BYTES as u64),
        (Resource::RLIMIT_CORE, 0),
    ];
    limits.into_iter().try_for_each(|(resource, limit)| setrlimit(resource, limit, limit))?;
    // SAFETY: it takes no pointers. The threads that DuckDB starts inherit it.
    unsafe { nix::libc::nice(19) };
    let config = store::config()?.max_memory(&format!("{MEMORY_MB}MiB"))?.with("temp_directory", "")?;
    let connection = Connection::open_in_memory_with_flags(config)?;
    // The DuckDB that Cargo compiles has no time zones, and shows UTC.
    if connection.prepare("SELECT current_setting('TimeZone')").is_ok() {
        connection
            .execute_batch(&format!("SET TimeZone = {}", quoted(&sql.zone)))
            .with_context(|| format!("no time zone is called {}", sql.zone))?;
    }
    confine()?;
    for (name, files) in &views {
        connection.execute_batch(&format!(
            "CREATE VIEW {name} AS FROM read_parquet([{}])",
            files.iter().map(quoted).join(", ")
        ))?;
        if name == "jobs" {
            connection.execute_batch(include_str!("../views/usage.sql"))?;
        }
    }
    let files = views.iter().flat_map(|(_, files)| files).map(String::as_str).chain([RESULT]).map(quoted).join(", ");
    connection.execute_batch(&format!(
        "SET allowed_paths = [{files}]; SET enable_external_access = false; SET lock_configuration = true"
    ))?;
    // `query` takes one SELECT, and nothing else. The result has a schema of its own, to stay out of `SHOW TABLES`.
    connection.execute_batch("CREATE SCHEMA answer")?;
    if let Err(problem) = connection.execute("CREATE TABLE answer.result AS FROM query(?)", [&sql.query]) {
        // The line that it quotes is ours, not the user's.
        bail!("{}", problem.to_string().split("\n\nLINE 1: CREATE TABLE").next().unwrap_or_default());
    }
    let check = |bytes| Refusal::check_limit("The result's size in bytes", bytes, Sql::MAX_RESULT_BYTES);
    if sql.as_parquet {
        connection.execute_batch(&format!(
            "COPY answer.result TO '{RESULT}' (FORMAT parquet, COMPRESSION zstd, USE_TMP_FILE false)"
        ))?;
        check(fs::metadata(RESULT)?.len() as usize)?;
        return Ok(Table::Parquet(fs::read(RESULT)?.into()));
    }
    let described = Fetched::by(&connection, "SELECT column_name, column_type FROM (DESCRIBE answer.result)", &[])?;
    let (columns, kinds): (Vec<String>, Vec<Kind>) =
        described.rows().map(|row| (row.text(0).into(), kind(row.text(1)))).unzip();
    let mut cells = Vec::new();
    let text = |(kind, place)| match kind {
        &Kind::Nested => format!("to_json(#{place})::VARCHAR"),
        _ => format!("#{place}::VARCHAR"),
    };
    let select = format!("SELECT {} FROM answer.result", kinds.iter().zip(1..).map(text).join(", "));
    for row in Fetched::by(&connection, &select, &[])?.rows() {
        (0..columns.len()).for_each(|column| row.cell(column).write(&mut cells));
        check(cells.len())?;
    }
    Ok(Table::Rows(Sheet { columns, cells: cells.into() }, kinds))
}

fn kind(of_duckdb: &str) -> Kind {
    let is_decimal = of_duckdb.starts_with("DECIMAL") && of_duckdb.ends_with(')');
    match of_duckdb {
        "BOOLEAN" => Kind::Boolean,
        _ if of_duckdb.ends_with(']') || of_duckdb.starts_with("STRUCT") || of_duckdb.starts_with("MAP") => {
            Kind::Nested
        }
        _ if is_decimal || ["INT", "INTEGER", "FLOAT", "DOUBLE"].iter().any(|end| of_duckdb.ends_with(end)) => {
            Kind::Number
        }
        _ => Kind::Text,
    }
}
