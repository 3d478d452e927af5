//! This machine's name and size.

use anyhow::Result;
use muster_schemas::text::size::MIB;
use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use procfs::{Current, Meminfo};

/// Without its domain.
pub fn host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().into()
}

/// The kernel's numbers for the CPUs that this process may use.
pub fn cpus() -> Result<Vec<u32>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).map(|cpu| cpu as u32).collect())
}

/// In all, and available now.
pub fn memory_mb() -> Result<(u64, u64)> {
    let memory = Meminfo::current()?;
    Ok((memory.mem_total / MIB, memory.mem_available.unwrap_or(memory.mem_free) / MIB))
}
