//! A cluster's configuration, which is written as `slurm.conf`.

mod alter;
mod analytics;
mod entities;
mod gres;
pub mod keys;
mod parse;
mod scheduling;
mod site;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

pub use alter::Alteration;
pub use analytics::{Age, Http, Retention};
pub use parse::{ConfigError, Finding, Loader, Standing, key_of};
pub use scheduling::{
    FACTORS, PreemptBy, PreemptMode, PriorityKind, Scheduling, Switch, TUNING_HINTS, Weights, format_weights,
};
use serde::{Deserialize, Serialize};
pub use site::{CustomResource, Quota, ResourceList, Rules, Site, Trait, ValueKind, Whom};

use crate::{
    gres::{Device, Equipment, Frequency},
    ids::Name,
    job::Job,
    node::Outage,
    resources::Resources,
    step::Series,
    text::IndexSet,
    time::TimeLimit,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub settings: Settings,
    pub nodes: Vec<NodeConfig>,
    pub partitions: Vec<PartitionConfig>,
    pub site: Site,
}

impl Config {
    /// Those of every partition, and the cluster's.
    pub fn quotas(&self) -> impl Iterator<Item = &Quota> {
        let rules = self.partitions.iter().map(|partition| &partition.policy.rules).chain([&self.site.rules]);
        rules.flat_map(|rules| &rules.quotas)
    }

    /// Whether any job's use has to be counted.
    pub fn has_limits(&self) -> bool {
        self.settings.scheduling.enforces("limits") || self.quotas().next().is_some()
    }

    /// All that is counted for the whole cluster.
    pub fn licenses(&self) -> Resources {
        [&self.settings.scheduling.licenses, &self.site.counted].into_iter().sum()
    }

    pub fn preempt_by(&self) -> Option<PreemptBy> {
        let is_express =
            |partition: &PartitionConfig| partition.policy.express_priority >= Some(self.site.express_from);
        let has_levels = || self.partitions.iter().any(is_express) || self.quotas().any(|quota| quota.is_soft);
        self.settings.scheduling.preempt_by.or_else(|| (self.site.preempts && has_levels()).then_some(PreemptBy::Level))
    }

    pub fn partition(&self, name: &str) -> Option<&PartitionConfig> {
        self.partitions.iter().find(|partition| &*partition.name == name)
    }

    pub fn default_partition(&self) -> Option<&PartitionConfig> {
        self.partitions.iter().find(|partition| partition.is_default)
    }

    /// A job has none until it starts.
    pub fn partition_of(&self, job: &Job) -> Option<&PartitionConfig> {
        self.partition(job.partition.as_ref()?)
    }
}

/// [`keys::all`] names each of these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub cluster_name: String,
    pub default_memory: Option<Memory>,
    /// Memory is a resource that jobs use up and are held to.
    pub count_memory: bool,
    pub allocation_unit: Unit,
    /// Unless the job says otherwise.
    pub one_task_per_core: bool,
    pub max_memory: Option<Memory>,
    pub per_gpu: PerGpu,
    pub gpu_frequency: Option<Frequency>,
    pub constrains: Constraints,
    pub max_tasks_per_node: u32,
    pub overtime: Option<TimeLimit>,
    pub programs: SitePrograms,
    pub health: HealthCheck,
    pub client: ClientDefaults,
    /// Batch jobs that exit with one of these are requeued; with one of the next, requeued and held.
    pub requeue_exits: IndexSet,
    pub hold_exits: IndexSet,
    pub append_output: bool,
    pub no_root_jobs: bool,
    /// The resource limits that tasks inherit. Unset: all.
    pub propagated: Option<Vec<u32>>,
    /// 0: a node that was silent stays down. 1: only one that rebooted does. 2: both return.
    pub return_to_service: u8,
    pub cancel_if_hopeless: bool,
    pub has_cron: bool,
    pub scheduling: Scheduling,
    pub http: Http,
    /// The first that covers another site's user counts.
    pub user_map: Vec<crate::federation::UserRule>,
    pub retention: Retention,
    /// What users may see only of their own.
    pub private: BTreeSet<String>,
    /// What accounting is asked to keep, in the words of `AccountingStoreFlags`.
    pub stored: BTreeSet<String>,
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
            allocation_unit: Unit::Cpu,
            one_task_per_core: false,
            max_memory: None,
            per_gpu: PerGpu::default(),
            gpu_frequency: None,
            constrains: Constraints { cores: true, memory: true, devices: true },
            max_tasks_per_node: crate::limits::TASKS_PER_NODE,
            overtime: None,
            programs: SitePrograms::default(),
            health: HealthCheck { timeout_seconds: 60, ..HealthCheck::default() },
            client: ClientDefaults::default(),
            requeue_exits: IndexSet::default(),
            hold_exits: IndexSet::default(),
            append_output: false,
            no_root_jobs: false,
            propagated: None,
            return_to_service: 2,
            cancel_if_hopeless: false,
            has_cron: false,
            scheduling: Scheduling::default(),
            http: Http::default(),
            user_map: Vec::new(),
            retention: Retention::default(),
            private: BTreeSet::new(),
            stored: BTreeSet::new(),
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
            node_timeout_seconds: 300,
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

/// What a job gets with each GPU, unless it says otherwise. Zero: no default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PerGpu {
    pub cpus: u32,
    pub memory_mb: u64,
}

/// What tasks are kept from using more of than they were given.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constraints {
    pub cores: bool,
    pub memory: bool,
    pub devices: bool,
}

/// A job's CPUs on a node are rounded up to whole ones of these.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Unit {
    Cpu,
    Core,
    Socket,
    Node,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SitePrograms {
    pub prolog: Vec<String>,
    pub epilog: Vec<String>,
    pub controller_prolog: Vec<String>,
    pub controller_epilog: Vec<String>,
    pub task_prolog: Option<String>,
    pub task_epilog: Option<String>,
    /// Zero: none.
    pub prolog_seconds: u32,
    pub epilog_seconds: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthCheck {
    pub program: Option<String>,
    /// Zero: never.
    pub interval_seconds: u32,
    pub timeout_seconds: u32,
    /// The states of the nodes that are checked, in `HealthCheckNodeState`'s words. Empty: any.
    pub states: BTreeSet<String>,
}

/// What `srun` does unless it is told otherwise.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClientDefaults {
    pub prolog: Option<String>,
    pub epilog: Option<String>,
    pub kill_on_bad_exit: bool,
    pub straggler_seconds: u32,
    pub mpi: crate::mpi::Mpi,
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
    /// For a node without a daemon of its own: the one whose daemon runs its jobs.
    pub host: Option<Name>,
    /// `NodeAddr` or `NodeHostname`. Hosts call the controller, so it only says whether the node is on the head.
    pub address: String,
    pub resources: Resources,
    /// Kept for the system, besides `resources`. Its CPUs are the last.
    pub reserved: Resources,
    pub equipment: Equipment,
    /// These follow from `equipment`, by [`Self::equip`]. GPUs come first.
    pub devices: std::sync::Arc<[Device]>,
    pub sockets: u32,
    pub cores_per_socket: u32,
    pub threads_per_core: u32,
    pub tmp_mb: u64,
    pub labels: Vec<Name>,
    /// Lighter nodes are used first.
    pub weight: u32,
    pub comment: String,
    pub extra: String,
    /// It is out of service when it first appears.
    pub outage: Option<(Outage, String)>,
}

impl NodeConfig {
    /// `host` is what its machine calls itself.
    pub fn shown_address<'a>(&'a self, host: &'a str) -> &'a str {
        match self.address.as_str() {
            "" => host,
            "localhost" => "127.0.0.1",
            address => address,
        }
    }

    pub fn is_on_head(&self) -> bool {
        ["localhost", "127.0.0.1"].contains(&self.address.as_str())
    }

    pub fn host(&self) -> &Name {
        self.host.as_ref().unwrap_or(&self.name)
    }

    /// A leading `!` turns a label round. Every node has its own name and its host's.
    pub fn has(&self, label: &str) -> bool {
        match label.split_once('=') {
            _ if let Some(unwanted) = label.strip_prefix('!') => !self.labels.iter().any(|own| **own == *unwanted),
            Some(("host", host)) => **self.host() == *host,
            Some(("vnode", name)) => *self.name == *name,
            Some(("arch", system)) => system == "linux",
            _ => self.labels.iter().any(|own| **own == *label),
        }
    }

    /// Its CPUs and memory, with what is reserved.
    pub fn size(&self) -> Resources {
        Resources::new(self.resources.cpus + self.reserved.cpus, self.resources.memory_mb + self.reserved.memory_mb)
    }

    pub fn cpus_in(&self, unit: Unit) -> u64 {
        // A node may be declared with a CPU for each core, whatever its threads.
        let per_socket = (self.size().cpus / u64::from(self.sockets.max(1))).max(1);
        match unit {
            Unit::Cpu => 1,
            Unit::Core => (per_socket / u64::from(self.cores_per_socket.max(1))).max(1),
            Unit::Socket => per_socket,
            Unit::Node => self.resources.cpus,
        }
    }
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
    pub max_memory: Option<Memory>,
    pub per_gpu: PerGpu,
    pub max_cpus_per_node: Option<u32>,
    /// Unset: the cluster's.
    pub overtime: Option<TimeLimit>,
    pub sharing: Sharing,
    /// A node runs one user's jobs at a time.
    pub owner_only: bool,
    pub is_hidden: bool,
    /// Takes the jobs that are submitted while this one is closed.
    pub alternate: Option<Name>,
    pub access: Access,
    pub policy: PartitionPolicy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartitionPolicy {
    /// The jobs of a higher one go first, whatever their priority.
    pub tier: u16,
    pub job_factor: u16,
    /// Whose limits apply to all its jobs.
    pub qos: Option<Name>,
    /// Empty: a job is billed its CPUs.
    pub billing: Weights,
    pub least_loaded: bool,
    pub needs_reservation: bool,
    /// This and the next are for its own jobs. Unset: as the cluster has it.
    pub preempt_mode: Option<PreemptMode>,
    pub grace_seconds: u32,
    /// From [`Site::express_from`] up, its jobs may displace others.
    pub express_priority: Option<i32>,
    pub rules: Rules,
    /// Set only in replies: the mode that is in force.
    pub shown_mode: String,
}

impl Default for PartitionPolicy {
    fn default() -> Self {
        Self {
            tier: 1,
            job_factor: 1,
            qos: None,
            billing: Weights::new(),
            least_loaded: false,
            needs_reservation: false,
            preempt_mode: None,
            grace_seconds: 0,
            express_priority: None,
            rules: Rules::default(),
            shown_mode: String::new(),
        }
    }
}

/// Whether jobs share CPUs. The numbers are how many may be on one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Sharing {
    #[default]
    No,
    /// Each job gets whole nodes.
    Exclusive,
    /// Among the jobs that ask for it.
    Yes(u32),
    Force(u32),
}

impl std::fmt::Display for Sharing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::No | Self::Exclusive => f.write_str("NO"),
            Self::Yes(jobs) => write!(f, "YES:{jobs}"),
            Self::Force(jobs) => write!(f, "FORCE:{jobs}"),
        }
    }
}

/// Who may submit to a partition. An empty list restricts nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    pub groups: Vec<Name>,
    pub root_only: bool,
    pub no_root_jobs: bool,
    /// The hosts from which jobs may be submitted.
    pub hosts: Vec<Name>,
    pub accounts: Vec<Name>,
    /// This and `denied_qos` count only where nothing is allowed by name.
    pub denied_accounts: Vec<Name>,
    pub qos: Vec<Name>,
    pub denied_qos: Vec<Name>,
}

impl PartitionConfig {
    pub fn time_limit(&self, asked: Option<TimeLimit>) -> TimeLimit {
        asked.or(self.default_time).unwrap_or(self.max_time)
    }
}
