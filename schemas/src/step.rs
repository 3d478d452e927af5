//! A step: one parallel launch inside a job. Its work on one node is a part.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    ids::{Digest, Name, StepKey, Token},
    job::{Exit, JobState, Outcome},
    mpi::Mpi,
    request::{NodeRange, Share},
    text::IndexSet,
    time::{Pauses, Time, TimeLimit},
    usage::StepUsage,
};

/// What tasks inherit from the command that asked for them. It may hold secrets, so it travels
/// and is stored apart from the records, and only its owner's tasks see it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    /// `NAME=value` entries, each ended by a NUL byte.
    pub environment: Bytes,
    pub umask: Option<u32>,
    /// Soft resource limits, by the kernel's number for each.
    pub limits: Vec<(u32, u64)>,
    /// The submitter named those, so the site does not choose among them.
    pub limits_are_chosen: bool,
}

/// Where one of a task's standard streams leads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    #[default]
    Null,
    /// To or from the client that started the step.
    Client,
    /// The same, for this task alone; the others get nothing.
    ClientForTask(u32),
    /// A file on the node, named by a pattern.
    File(String),
}

impl Stream {
    pub fn file_name(&self) -> &str {
        match self {
            Self::File(name) => name,
            Self::Null => "/dev/null",
            Self::Client | Self::ClientForTask(_) => "",
        }
    }
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Streams {
    pub input: Stream,
    pub output: Stream,
    /// Unset: wherever `output` leads.
    pub error: Option<Stream>,
    /// Keep what the files already hold. Unset: as the site has it.
    pub append: Option<bool>,
    /// Task 0 gets a terminal of this size, connected to the client.
    pub terminal: Option<WindowSize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// A kind of table in a profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Series {
    Task,
    Energy,
    Network,
    Filesystem,
    /// It cannot be asked for, but comes with the first two.
    Gpu,
}

impl Series {
    pub const ALL: [Self; 5] = [Self::Task, Self::Energy, Self::Network, Self::Filesystem, Self::Gpu];
}

/// What is unset here comes from the job, and then from the cluster.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profiling {
    pub series: Option<BTreeSet<Series>>,
    /// Seconds between rows. Zero leaves only the closing row.
    pub periods: Vec<(Series, u32)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Distribution {
    /// Consecutive ranks share a node.
    #[default]
    Block,
    /// Ranks are dealt to the nodes this many at a time.
    Plane(u32),
    /// The node of each rank.
    Arbitrary(Vec<Name>),
}

/// How a node's tasks are bound across its sockets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketOrder {
    #[default]
    Block,
    /// Consecutive tasks are on consecutive sockets.
    Cyclic,
    /// So are a task's consecutive CPUs.
    FullCyclic,
}

/// Where a step stands among the steps that one `srun` started in the components of a heterogeneous job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct World {
    pub first_rank: u32,
    pub first_node: u32,
    /// Of all those steps.
    pub shares: Vec<Share>,
    /// Each of them, with how many of the shares are its own.
    pub steps: Vec<(StepKey, Distribution, usize)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum CpuBinding {
    /// Each task may use all of the step's CPUs.
    #[default]
    None,
    /// Each task gets its own part of them.
    Split,
    /// The same, widened to the step's CPUs in those cores, sockets or NUMA nodes.
    Whole(Domain),
    /// The machine's CPUs for each of a node's tasks in turn.
    Sets(Vec<IndexSet>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Domain {
    Core,
    Socket,
    Numa,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryNodes {
    #[default]
    Any,
    /// Those of the task's CPUs.
    Local,
    /// The NUMA node numbered as the task is on its node.
    Rank,
    /// The NUMA nodes for each of a node's tasks in turn.
    Sets(Vec<IndexSet>),
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub cpus: CpuBinding,
    pub sockets: SocketOrder,
    pub report_cpus: bool,
    pub memory: MemoryNodes,
    /// Other NUMA nodes may serve when those are full.
    pub prefer_memory: bool,
    pub report_memory: bool,
}

/// The part of its job's allocation that a step asks for. What is unset follows the job.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepRequest {
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub nodes: Option<NodeRange>,
    pub cpus_per_task: Option<u32>,
    pub memory_per_node_mb: Option<u64>,
    pub memory_per_cpu_mb: Option<u64>,
    pub required: Vec<Name>,
    pub excluded: Vec<Name>,
    /// It leaves out this many of the job's first nodes.
    pub skipped_nodes: u32,
    /// Only the CPUs that its tasks need, instead of all the job's on its nodes.
    pub exact: bool,
    /// It uses nothing up, and runs beside any other step.
    pub overlap: bool,
    /// More tasks than CPUs are allowed.
    pub overcommit: bool,
    /// It fills its first nodes, instead of spreading its tasks over all.
    pub pack: bool,
    /// The scheduler adds what follows from the job's.
    pub gres: Option<Box<crate::gres::Asked>>,
}

impl StepRequest {
    /// Only then is memory set aside for it. Otherwise it has its job's limit, and never waits for memory.
    pub fn names_memory(&self) -> bool {
        self.memory_per_node_mb.or(self.memory_per_cpu_mb).is_some_and(|megabytes| megabytes > 0)
            || self.gres.as_ref().is_some_and(|asked| asked.memory_per_gpu_mb > 0)
    }
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepSpec {
    pub name: String,
    /// Of its client's host, where the cluster is on a network.
    pub launch_address: Option<std::net::IpAddr>,
    pub request: StepRequest,
    pub distribution: Distribution,
    pub command: Vec<Bytes>,
    /// If there are any, each task runs the first that has its rank, with `command`'s arguments added.
    pub programs: Vec<Program>,
    /// The job's counts of nodes and tasks stay in the variables, instead of the step's.
    pub keeps_job_variables: bool,
    /// Filled in by the scheduler, which stores what it names.
    pub context: Digest,
    pub work_dir: String,
    pub streams: Streams,
    pub time_limit: TimeLimit,
    pub binding: Binding,
    pub profiling: Profiling,
    pub submit_line: String,
    /// The host and process of its client.
    pub client: String,
    /// It goes before the others in `LD_LIBRARY_PATH`.
    pub library_directory: Option<String>,
    /// It ends when all its processes have, instead of killing those that its tasks leave behind.
    pub waits_for_children: bool,
    /// Programs to run before and after each task, inside the site's.
    pub task_prolog: Option<String>,
    pub task_epilog: Option<String>,
    /// Unset: as the site has it.
    pub mpi: Option<Mpi>,
    /// An MPI rank that fails does not end the others.
    pub outlives_failures: bool,
    /// Filled in by the scheduler.
    pub world: Option<World>,
}

#[serde_with::apply(
    Option => #[serde(default, skip_serializing_if = "Option::is_none")],
)]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub key: StepKey,
    pub spec: Arc<StepSpec>,
    pub token: Token,
    #[serde(with = "crate::folded::shares")]
    pub shares: Vec<Share>,
    pub started: Time,
    pub ended: Option<Time>,
    /// The nodes on which it has not ended yet.
    #[serde(with = "crate::folded::names")]
    pub running_on: BTreeSet<Name>,
    /// Set when it is told to stop, or a node loses it.
    pub stop: Option<Stop>,
    /// The worst among its tasks.
    pub exit: Exit,
    pub usage: Option<Box<StepUsage>>,
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub pauses: Pauses,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// Unset: every rank.
    pub ranks: Option<IndexSet>,
    /// `%t` stands for the task's rank, and `%o` for its place among `ranks`.
    pub words: Vec<String>,
}

impl StepSpec {
    /// Nothing, if no program is for this rank.
    pub fn command_of(&self, rank: u32) -> Option<Vec<Bytes>> {
        let program =
            self.programs.iter().find(|program| program.ranks.as_ref().is_none_or(|ranks| ranks.contains(rank)))?;
        let is_named = |rank: &u32| {
            self.programs.iter().filter_map(|program| program.ranks.as_ref()).any(|ranks| ranks.contains(*rank))
        };
        let offset = || match &program.ranks {
            Some(ranks) => ranks.iter().take_while(|other| *other < rank).count(),
            None => (0..rank).filter(|other| !is_named(other)).count(),
        };
        let fill = |word: &String| {
            if word.contains("%o") { word.replace("%o", &offset().to_string()) } else { word.clone() }
                .replace("%t", &rank.to_string())
        };
        Some(program.words.iter().map(|word| fill(word).into()).chain(self.command.iter().skip(1).cloned()).collect())
    }
}

/// Why and how a step is ended before its tasks exit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    pub outcome: Outcome,
    /// SIGKILL at once, instead of SIGTERM and then SIGKILL after `KillWait`.
    pub at_once: bool,
}

impl Step {
    pub fn outcome(&self) -> Outcome {
        match self.stop {
            _ if self.ended.is_none() => JobState::Running.into(),
            Some(Stop { outcome, .. }) if outcome.state == JobState::NodeFail => outcome,
            Some(Stop { outcome, .. }) => Outcome { state: JobState::Cancelled, ..outcome },
            None if self.exit.signal != 0 && self.exit != Exit::OUT_OF_MEMORY => JobState::Cancelled.into(),
            None => self.exit.job_state().into(),
        }
    }

    /// The ranks of the tasks on each node.
    pub fn ranks(&self) -> Vec<Vec<u32>> {
        let first = self.spec.world.as_ref().map_or(0, |world| world.first_rank);
        deal_ranks(&self.spec.distribution, &self.shares, first)
    }

    pub fn deadline(&self) -> Option<Time> {
        self.pauses.end_of(self.spec.time_limit, self.started)
    }

    pub fn cpus_per_task(&self) -> u32 {
        self.spec.request.cpus_per_task.unwrap_or(1)
    }
}

/// The ranks, from `first` on, of the tasks of each share.
pub fn deal_ranks(distribution: &Distribution, shares: &[Share], first: u32) -> Vec<Vec<u32>> {
    let turn = match distribution {
        Distribution::Block => u32::MAX,
        Distribution::Plane(size) => (*size).max(1),
        Distribution::Arbitrary(nodes) => {
            let mut ranks = nodes.iter().zip(first..).into_group_map();
            return shares.iter().map(|share| ranks.remove(&share.node).unwrap_or_default()).collect();
        }
    };
    let total = crate::request::task_count(shares);
    let mut ranks = vec![Vec::new(); shares.len()];
    let mut next = 0;
    while next < total {
        for (share, ranks) in shares.iter().zip(&mut ranks) {
            let dealt = turn.min(share.tasks - ranks.len() as u32);
            ranks.extend(first + next..first + next + dealt);
            next += dealt;
        }
    }
    ranks
}
