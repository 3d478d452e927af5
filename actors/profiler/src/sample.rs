//! One look at one task.

use std::sync::LazyLock;

use muster_host::{
    cgroups,
    processes::{self, keyed, read_small, stat},
};
use muster_schemas::{local::Probe, usage::TaskUsage};

#[derive(Clone, Default)]
pub struct Sample {
    /// The counters so far, and the sizes now.
    pub usage: TaskUsage,
    pub pids: Vec<i32>,
    /// The CPU on which it last ran.
    pub cpu: u32,
}

/// Nothing, if the task has exited. `previous` saves the work for one that has not run since.
pub fn take(probe: &Probe, previous: Option<&Sample>) -> Option<Sample> {
    let (leader, group) = (probe.pid?, probe.cgroup.as_ref());
    let cpu_us = group.and_then(cgroups::cpu_us);
    if let Some(previous) = previous.filter(|previous| Some(previous.usage.cpu_us) == cpu_us) {
        return Some(previous.clone());
    }
    let resident = group.and_then(cgroups::resident_bytes);
    let pids = processes::members(probe);
    // This comes after the reading: once the task is gone, its cgroup may be another job's.
    if pids.is_empty() || (group.is_some() && !pids.contains(&leader)) {
        return None;
    }
    let mut sample = Sample::default();
    let usage = &mut sample.usage;
    let microseconds = |ticks: u64| ticks * 1_000_000 / procfs::ticks_per_second();
    // A shepherd holds the counts of the orphans that it has reaped.
    let shepherd = group.is_none().then_some(leader);
    for (pid, stat) in shepherd.iter().chain(&pids).filter_map(|pid| Some((*pid, stat(*pid)?))) {
        let (read, written) = processes::bytes_moved(pid);
        usage.read_bytes += read;
        usage.written_bytes += written;
        usage.major_faults += stat.majflt + stat.cmajflt;
        usage.system_us += microseconds(stat.stime + stat.cstime as u64);
        usage.cpu_us += microseconds(stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64);
        if Some(pid) != shepherd {
            usage.virtual_bytes += stat.vsize;
            usage.rss_bytes +=
                resident.map_or_else(|| proportional_bytes(pid).unwrap_or(stat.rss * procfs::page_size()), |_| 0);
            sample.cpu = stat.processor.unwrap_or(0) as u32;
        }
    }
    usage.cpu_us = cpu_us.unwrap_or(usage.cpu_us);
    usage.rss_bytes = resident.unwrap_or(usage.rss_bytes);
    Some(Sample { pids, ..sample })
}

/// Each page is divided among the processes that share it, so that a sum counts it once.
fn proportional_bytes(pid: i32) -> Option<u64> {
    Some(keyed(&read_small(format!("/proc/{pid}/smaps_rollup"))?, "Pss:")? * 1024)
}

/// The most that any of these processes has had resident.
pub fn kernel_peak_bytes(pids: &[i32]) -> u64 {
    pids.iter().filter_map(|pid| keyed(&read_small(format!("/proc/{pid}/status"))?, "VmHWM:")).max().unwrap_or(0) * 1024
}

fn scaled_khz(cpu: u32) -> Option<u64> {
    read_small(format!("/sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_cur_freq"))?.trim().parse().ok()
}

static HAS_CPUFREQ: LazyLock<bool> = LazyLock::new(|| scaled_khz(0).is_some());

/// Zero where the kernel does not tell.
pub static NOMINAL_KHZ: LazyLock<u64> = LazyLock::new(|| {
    let listed = || {
        let info = <procfs::CpuInfo as procfs::Current>::current().ok()?;
        Some((info.get_field(0, "cpu MHz")?.parse::<f64>().ok()? * 1000.0) as u64)
    };
    listed().or_else(|| scaled_khz(0)).unwrap_or(0)
});

pub fn clock_khz(cpu: u32) -> u64 {
    HAS_CPUFREQ.then(|| scaled_khz(cpu)).flatten().unwrap_or(*NOMINAL_KHZ)
}

/// Slurm's column is in kHz with cpufreq, and in MHz without.
pub fn clock_column(khz: u64) -> u64 {
    if *HAS_CPUFREQ { khz } else { khz / 1000 }
}
