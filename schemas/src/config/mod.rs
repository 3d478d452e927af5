//! A cluster's configuration, which is written as `slurm.conf`.

mod alter;
mod entities;
pub mod keys;
mod parse;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

pub use alter::Alteration;
pub use parse::{ConfigError, Finding, Loader, Standing, key_of};
use serde::{Deserialize, Serialize};

use crate::{ids::Name, resources::Resources, step::Series, time::TimeLimit};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub settings: Settings,
    pub nodes: Vec<NodeConfig>,
    pub partitions: Vec<PartitionConfig>,
}

impl Config {
    pub fn partition(&self, name: &str) -> Option<&PartitionConfig> {
        self.partitions.iter().find(|partition| &*partition.name == name)
    }
}

/// [`keys::KEYS`] names each of these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub cluster_name: String,
    pub default_memory: Option<Memory>,
    /// Memory is a resource that jobs use up and are held to.
    pub count_memory: bool,
    /// Jobs get whole cores, which holds only where a core has one thread.
    pub whole_cores: bool,
    pub enforce_partition_limits: bool,
    pub first_job_id: u64,
    pub job_requeue: bool,
    pub kill_wait_seconds: u32,
    pub mail_program: PathBuf,
    pub mail_domain: Option<String>,
    pub max_array_size: u32,
    pub max_job_count: u32,
    pub max_step_count: u32,
    pub min_job_age_seconds: u32,
    pub node_timeout_seconds: u32,
    pub periods: BTreeMap<Series, u32>,
    pub profile_default: BTreeSet<Series>,
    /// Unset: `profile` in the cluster's directory.
    pub profile_dir: Option<PathBuf>,
    /// The keys that were given and change nothing, as written.
    pub inert: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cluster_name: "muster".into(),
            default_memory: None,
            count_memory: true,
            whole_cores: false,
            enforce_partition_limits: false,
            first_job_id: 1,
            job_requeue: true,
            kill_wait_seconds: 30,
            mail_program: "/usr/bin/mail".into(),
            mail_domain: None,
            max_array_size: crate::limits::ARRAY_INDEX + 1,
            max_job_count: 10_000_000,
            max_step_count: 40_000,
            min_job_age_seconds: 300,
            node_timeout_seconds: 30,
            periods: BTreeMap::new(),
            profile_default: BTreeSet::new(),
            profile_dir: None,
            inert: BTreeMap::new(),
        }
    }
}

impl Settings {
    pub fn task_period(&self) -> u32 {
        self.periods.get(&Series::Task).copied().unwrap_or(30)
    }
}

/// How a job asks for memory, in megabytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Memory {
    PerCpu(u64),
    PerNode(u64),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeConfig {
    pub name: Name,
    pub resources: Resources,
    pub sockets: u32,
    pub cores_per_socket: u32,
    pub threads_per_core: u32,
    pub tmp_mb: u64,
    pub labels: Vec<Name>,
    /// Lighter nodes are used first.
    pub weight: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum PartitionState {
    #[default]
    Up,
    /// Takes jobs, but starts none.
    Down,
    /// Starts what it has, but takes no more.
    Drain,
    Inactive,
}

impl PartitionState {
    pub const ALL: [Self; 4] = [Self::Up, Self::Down, Self::Drain, Self::Inactive];

    pub fn name(self) -> &'static str {
        ["UP", "DOWN", "DRAIN", "INACTIVE"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionConfig {
    pub name: Name,
    pub nodes: Vec<Name>,
    pub is_default: bool,
    pub state: PartitionState,
    pub max_time: TimeLimit,
    pub default_time: Option<TimeLimit>,
    pub min_nodes: u32,
    pub max_nodes: Option<u32>,
    pub default_memory: Option<Memory>,
    pub access: Access,
}

/// Who may submit to a partition. An empty list restricts nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    pub groups: Vec<Name>,
    pub root_only: bool,
}

impl PartitionConfig {
    pub fn time_limit(&self, asked: Option<TimeLimit>) -> TimeLimit {
        asked.or(self.default_time).unwrap_or(self.max_time)
    }
}
