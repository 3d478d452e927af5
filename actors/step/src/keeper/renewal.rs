//! An idle keeper becomes the installed release's. It keeps its process, its incarnation and what it has finished, so
//! a launch that is on its way is neither lost nor repeated.

use std::{
    collections::VecDeque,
    fs::File,
    io::{Read, Seek, Write},
    os::unix::process::CommandExt,
    process::Command,
};

use anyhow::Result;
use muster_host::roles;
use muster_schemas::{
    codec,
    ids::{Incarnation, StepKey},
};
use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sys::{
        memfd::{MFdFlags, memfd_create},
        resource::{Resource, setrlimit},
    },
};

use super::Keeper;

/// Returns only if it fails.
pub(super) fn exec(lock: &File, (soft, hard): (u64, u64), keeper: &Keeper) -> Result<()> {
    let mut will = File::from(memfd_create(c"keeper", MFdFlags::MFD_CLOEXEC)?);
    will.write_all(&codec::encode(&(keeper.incarnation, &keeper.finished_in_order)))?;
    will.rewind()?;
    // The role is never free meanwhile, so the node daemon starts no other.
    fcntl(lock, FcntlArg::F_SETFD(FdFlag::empty()))?;
    // Tasks get the limit that a keeper starts with.
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
    Err(Command::new(roles::sibling("muster-keeper")?).args(std::env::args_os().skip(1)).stdin(will).exec().into())
}

/// A keeper that a node daemon has started reads nothing here.
pub(super) fn inheritance() -> Option<(Incarnation, VecDeque<StepKey>)> {
    let mut will = Vec::new();
    std::io::stdin().read_to_end(&mut will).ok()?;
    codec::decode(&will).ok()
}
