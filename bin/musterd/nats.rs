//! Becomes nats-server, which keeps this process's id and its lock.

use std::{fs::File, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};
use muster_bus::identity::Authority;
use muster_host::{files, roles};
use muster_schemas::directory::ClusterDir;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

pub fn exec(dir: &ClusterDir, lock: &File) -> Result<()> {
    let config = dir.state("nats.json");
    files::write_durably(&config, &[Authority::load(dir)?.server_config(dir)?.as_bytes()])?;
    fcntl(lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
    let installed = Some(roles::sibling("../lib/muster/nats-server")?).filter(|path| path.exists());
    // Go's idle threads spin, on the very cores that the daemons which it has just woken need.
    let threads = (muster_host::machine::cpus()?.len() / 2).max(1).to_string();
    let failure = Command::new(installed.unwrap_or("nats-server".into()))
        .env("GOMAXPROCS", threads)
        .arg("--config")
        .arg(config)
        .exec();
    Err(failure).context("cannot run nats-server: use deploy/install, or put version 2.14 or later on PATH")
}
