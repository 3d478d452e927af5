//! Reads a task's cgroup. Each figure is one file: the statistics of cgroups-rs read a dozen.

use muster_schemas::local::TaskGroup;

use crate::processes::{keyed, read_small};

/// Of every process that has been in the group since the task started.
pub fn cpu_us(group: &TaskGroup) -> Option<u64> {
    let total = match group.is_v2 {
        true => keyed(&read_small(group.cpu.join("cpu.stat"))?, "usage_usec")?,
        false => read_small(group.cpu.join("cpuacct.usage"))?.trim().parse::<u64>().ok()? / 1000,
    };
    Some(total.saturating_sub(group.cpu_baseline_us))
}

/// Anonymous, shared and mapped memory. The page cache of files that are only read or written is
/// left out.
pub fn resident_bytes(group: &TaskGroup) -> Option<u64> {
    let stat = read_small(group.memory.as_ref()?.join("memory.stat"))?;
    let (anonymous, mapped) = if group.is_v2 { ("anon", "file_mapped") } else { ("rss", "mapped_file") };
    // Shared memory that is mapped is in both figures.
    Some(keyed(&stat, anonymous)? + keyed(&stat, mapped)?.max(keyed(&stat, "shmem").unwrap_or(0)))
}

pub fn oom_kills(group: &TaskGroup) -> u64 {
    let file = if group.is_v2 { "memory.events" } else { "memory.oom_control" };
    group.memory.as_ref().and_then(|memory| keyed(&read_small(memory.join(file))?, "oom_kill")).unwrap_or(0)
}
