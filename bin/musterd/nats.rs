//! Becomes nats-server, which keeps this process's id and its lock.

use std::{
    fs::File,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use muster_bus::{certificates, identity::Authority, mending, seat::Seat};
use muster_host::files;
use muster_schemas::directory::ClusterDir;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

/// Returns the path of the configuration of the cluster's own server.
pub fn prepare(dir: &ClusterDir) -> Result<PathBuf> {
    let seat = Seat::load(dir)?;
    let room = files::room(&seat.journal_dir()).or_else(|_| files::room(&dir.state("")))?;
    ensure!(room >= mending::ROOM_TO_START_BYTES, "the disk of {} is full", seat.journal_dir().display());
    let (listens, authority) = (seat.endpoint.listens, Authority::of(seat)?);
    if listens {
        certificates::certify_server(dir, &authority.address()?.host, certificates::SERVER_FILE)?;
    }
    authority.write_server_config()
}

pub fn exec(config: &Path, lock: &File) -> Result<()> {
    let program = muster_host::nats::find()?;
    fcntl(lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
    // Go's idle threads spin, on the very cores that the daemons which it has just woken need.
    let threads = (muster_host::machine::cpus()?.len() / 2).max(1).to_string();
    let failure = Command::new(&program).env("GOMAXPROCS", threads).arg("--config").arg(config).exec();
    Err(failure).with_context(|| format!("cannot run {}", program.display()))
}
