//! A node as the scheduler knows it.

use serde::{Deserialize, Serialize};

use crate::{
    config::NodeConfig,
    ids::{Incarnation, Name},
    resources::Resources,
    time::Time,
};

/// What holds a node's tasks and counts their usage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Containment {
    CgroupV2,
    /// Its cgroup has other processes in it or no memory controller, so memory is only sampled.
    CgroupV2WithoutMemory,
    CgroupV1,
    /// No cgroup can be made: a subreaper holds each task, and procfs does the counting.
    #[default]
    Procfs,
}

impl Containment {
    pub fn limits_memory(self) -> bool {
        matches!(self, Self::CgroupV2 | Self::CgroupV1)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::CgroupV2 => "cgroup v2",
            Self::CgroupV2WithoutMemory => "cgroup v2 without the memory controller",
            Self::CgroupV1 => "cgroup v1",
            Self::Procfs => "procfs",
        }
    }
}

/// What a node says of itself when it registers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    pub incarnation: Incarnation,
    pub containment: Containment,
    pub host: String,
    pub architecture: String,
    pub system: String,
    pub booted: Time,
    /// The kernel's, which tells a reboot whatever the clock does.
    pub boot_id: String,
    pub daemon_started: Time,
    pub daemon_pid: i32,
    /// Unset: it has no NVML.
    pub gpus: Option<Vec<crate::gres::Gpu>>,
}

/// Changes all the time, so it is reported but never journaled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub cpus: f32,
    pub free_memory_mb: u64,
}

/// An administrator's decision to keep new jobs off a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    pub reason: String,
    pub user: Name,
    pub since: Time,
    pub kind: Outage,
    /// When it returns to service by itself.
    pub until: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outage {
    Drain,
    /// The same, for a node that is expected to break.
    Fail,
    /// Its jobs were ended too.
    Down,
}

/// The journaled facts about a node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    /// Unset until it first registers.
    pub inventory: Option<Inventory>,
    /// It has been heard from by this scheduler, and lately.
    pub responding: bool,
    pub drain: Option<Drain>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeView {
    pub config: NodeConfig,
    pub status: NodeStatus,
    pub allocated: Resources,
    /// See [`crate::gres::WHOLE`].
    pub device_loads: Vec<u32>,
    pub load: Option<Load>,
    /// A job that has ended still has processes there.
    pub is_completing: bool,
    /// The one that has it now, and whether that is for maintenance.
    pub reservation: Option<(Name, bool)>,
}

impl NodeView {
    pub fn outage(&self) -> Option<Outage> {
        self.status.drain.as_ref().map(|drain| drain.kind)
    }
}

/// In the order in which `sinfo` lists them.
#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Down,
    Draining,
    Drained,
    Failing,
    Failed,
    Completing,
    Maintained,
    Reserved,
    Mixed,
    Allocated,
    Idle,
    Unknown,
}

impl Condition {
    pub const NAMES: [(&str, &str); 12] = [
        ("down", "down"),
        ("draining", "drng"),
        ("drained", "drain"),
        ("failing", "failg"),
        ("fail", "fail"),
        ("completing", "comp"),
        ("maint", "maint"),
        ("reserved", "resv"),
        ("mixed", "mix"),
        ("allocated", "alloc"),
        ("idle", "idle"),
        ("unknown", "unk"),
    ];

    /// Leaving aside whether it is drained.
    pub fn of_load(node: &NodeView) -> Self {
        match node.allocated.cpus {
            _ if node.outage() == Some(Outage::Down) => Self::Down,
            0 if node.status.inventory.is_none() => Self::Unknown,
            0 if !node.status.responding => Self::Down,
            0 => Self::Idle,
            cpus if cpus < node.config.resources.cpus => Self::Mixed,
            _ => Self::Allocated,
        }
    }

    pub fn of(node: &NodeView) -> Self {
        match (node.outage(), node.allocated.cpus) {
            (Some(Outage::Drain), 0) => Self::Drained,
            (Some(Outage::Drain), _) => Self::Draining,
            (Some(Outage::Fail), 0) => Self::Failed,
            (Some(Outage::Fail), _) => Self::Failing,
            (None, _) if node.is_completing => Self::Completing,
            (None, 0)
                if let Some((_, is_for_maintenance)) = node.reservation.as_ref().filter(|_| node.status.responding) =>
            {
                if *is_for_maintenance {
                    Self::Maintained
                } else {
                    Self::Reserved
                }
            }
            _ => Self::of_load(node),
        }
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].0
    }
}
