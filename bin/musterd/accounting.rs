//! `musterd-accounting accounting DIR`: the daemon that owns DuckDB, and under another name the process of a user's SQL.

mod daemon;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use clap::Parser;
use muster_accounting::sandbox;
use muster_bus::{Bus, seat::Seat};
use muster_schemas::directory::{ClusterDir, Role};

/// A Muster cluster's accounting. `muster up` starts it.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// accounting
    role: Role,
    dir: PathBuf,
}

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == sandbox::NAME) {
        return sandbox::main();
    }
    let Arguments { role, dir } = Arguments::parse();
    let dir = ClusterDir(dir);
    daemon::run(&role, &dir, |_| daemon::act(start(&role, &dir)))
}

async fn start(role: &Role, dir: &ClusterDir) -> Result<()> {
    ensure!(*role == Role::Accounting, "musterd-accounting cannot be a {}", role.kind());
    muster_host::roles::raise_file_limit()?;
    let credential = Seat::load(dir)?.for_daemon(role)?;
    muster_accounting::start(Bus::connect(&credential).await?, dir, &credential.site).await
}
