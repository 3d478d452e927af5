//! What the node, step and profiler actors of one node process tell each other.

use std::path::PathBuf;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    ids::StepKey,
    job::{Exit, Owner},
    orders::{EndedPart, Sampling},
    time::Time,
    usage::TaskUsage,
};

pub enum ToNode {
    /// The keeper has this part, and it has not ended.
    Running(StepKey),
    Ended(EndedPart),
    /// All that the keeper held when this process started has been told of.
    Adopted,
}

pub enum ToProfiler {
    Watch(Box<Watch>),
    /// The profiler adds its figures and tells the node.
    Finish(StepKey, Remains),
    /// Passed on to the node, behind the ends that came before it.
    Adopted,
}

pub enum ToSteps {
    /// For the keeper to hold, so that a restarted profiler can go on from there.
    Checkpoint(StepKey, Bytes),
    /// The samples show it over a limit that no cgroup enforces.
    OverMemory(StepKey),
    /// For the user to read in the step's output.
    Warn(StepKey, String),
}

/// A part whose tasks have been started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watch {
    pub key: StepKey,
    pub brief: Brief,
    pub started: Time,
    pub probes: Vec<Probe>,
    pub checkpoint: Option<Bytes>,
}

/// What the actors must know of a launch, even after a restart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Brief {
    pub owner: Owner,
    pub sampling: Sampling,
    pub node_index: u32,
    pub cpus_per_task: u32,
    pub memory_limit_bytes: Option<u64>,
    /// The names of its script, node file and temporary directory in the spool.
    pub spooled: Vec<String>,
    pub gpus: Vec<HeldGpu>,
}

/// One of a part's GPUs that NVML knows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldGpu {
    /// Among the node's.
    pub index: u32,
    pub uuid: String,
    pub is_in_shards: bool,
    /// The places of the tasks that are bound to it.
    pub tasks: Vec<usize>,
}

/// Where a task and its descendants can be measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    pub rank: u32,
    /// The task's first process, or without a cgroup the subreaper above it. Unset once it has exited.
    pub pid: Option<i32>,
    pub cgroup: Option<TaskGroup>,
}

/// The directories of a task's cgroup.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskGroup {
    pub is_v2: bool,
    pub cpu: PathBuf,
    pub memory: Option<PathBuf>,
    /// What earlier tasks used in the same cgroup.
    pub cpu_baseline_us: u64,
}

/// What the keeper knows of a part once its last process has gone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Remains {
    /// Unset if it was stopped before it began.
    pub at: Option<Time>,
    pub exit: Exit,
    pub launch_error: Option<String>,
    /// In the order of the probes: when each task exited, and the kernel's final figures.
    pub tasks: Vec<(Time, TaskUsage)>,
}
