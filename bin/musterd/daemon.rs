//! What the daemons' programs share. Accounting and the nodes have programs of their own, since DuckDB and HDF5 take
//! 20 MB in any process that links them.
//!
//! No daemon has a way to shut down. Each recovers from being killed at any moment, so that is how it is stopped.

use std::{fs::File, process::ExitCode};

use anyhow::Result;
use muster_host::roles;
use muster_schemas::directory::{ClusterDir, Role};
use nix::sys::stat::{Mode, umask};
use tracing::Level;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    prelude::*,
};

/// Takes the role, and hands its lock to `work`, which returns only if the daemon has failed.
pub fn run(role: &Role, dir: &ClusterDir, work: impl FnOnce(&File) -> Result<()>) -> ExitCode {
    let filter = Targets::new().with_default(Level::INFO).with_target("async_nats", Level::WARN);
    // It logs each failure that it also returns, and would hide the cause from `muster up`.
    let filter = filter.with_target("async_nats::connector", LevelFilter::OFF);
    // Reporting that a log's disk is full would panic.
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    log.with_target(false).finish().with(filter).init();
    // A panic in a handler would end one actor and leave its process looking healthy.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    umask(Mode::from_bits_truncate(0o022));
    if let Err(problem) = roles::claim(dir, role).and_then(|lock| work(&lock)) {
        tracing::error!("{problem:#}");
    }
    ExitCode::FAILURE
}

/// Runs the actors that `start` starts.
pub fn act(start: impl Future<Output = Result<()>>) -> Result<()> {
    let system = actix::System::new();
    system.block_on(start)?;
    Ok(system.run_with_code().map(drop)?)
}
