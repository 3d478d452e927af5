//! What the step actor and the keeper say to each other.

use bytes::Bytes;
use muster_schemas::{
    api::{
        Refusal,
        node::{Output, Piece},
    },
    ids::{Incarnation, StepKey, Uid},
    job::Exit,
    local::{Brief, Remains, Watch},
    node::Containment,
    orders::Reach,
    step::WindowSize,
    text::IndexSet,
};
use serde::{Deserialize, Serialize};

pub fn socket_name(node: &str) -> String {
    format!("keeper-{node}.sock")
}

#[derive(Serialize, Deserialize)]
pub enum ToKeeper {
    Launch(Box<PartPlan>),
    /// A part that the actor could not prepare.
    Fail(StepKey, String),
    Signal(StepKey, i32, Reach),
    /// SIGKILL follows SIGTERM after this many seconds, or comes at once. The text says why.
    Stop(StepKey, Option<u32>, String),
    Freeze(StepKey, bool),
    Notify(StepKey, String),
    Interject(StepKey, Option<u32>, Bytes),
    OverMemory(StepKey),
    Warn(StepKey, String),
    Read(StepKey, u64),
    Write(StepKey, u64, Bytes),
    Resize(StepKey, WindowSize),
    Checkpoint(StepKey, Bytes),
    /// For the part's MPI server, from this user. The answer has the number.
    Post(StepKey, Uid, u64, Piece),
    Forget(StepKey),
}

#[derive(Serialize, Deserialize)]
pub enum FromKeeper {
    /// The first on every connection. What the keeper holds follows, up to `Adopted`.
    Hello {
        incarnation: Incarnation,
        containment: Containment,
        guards_devices: bool,
    },
    Started(Box<Watch>),
    /// A part whose end is journaled, and whose output has not all been read.
    Draining(StepKey, Uid),
    Adopted,
    Ended(StepKey, Remains),
    Output(StepKey, u64, Output),
    Written(StepKey, u64),
    Posted(u64, Result<(), Refusal>),
    /// The keeper has nothing of this part any more.
    Gone(StepKey),
}

/// A launch with every decision made: the keeper only carries it out.
#[derive(Serialize, Deserialize)]
pub struct PartPlan {
    pub key: StepKey,
    pub brief: Brief,
    pub groups: Vec<u32>,
    pub command: Vec<Bytes>,
    /// `NAME=value` entries, each ended by a NUL byte.
    pub environment: Bytes,
    pub work_dir: String,
    pub umask: Option<u32>,
    pub limits: Vec<(u32, u64)>,
    /// It asked for no memory, so it is the first to be killed when there is none.
    pub is_expendable: bool,
    pub waits_for_children: bool,
    pub job_memory_bytes: Option<u64>,
    pub step_memory_bytes: Option<u64>,
    /// By the kernel's numbers. Unset where the node's size is not the machine's.
    pub cpus: Option<IndexSet>,
    pub denied: Vec<muster_host::cgroups::DeviceNumber>,
    /// Where Muster's own messages to the user go. Unset: to the client.
    pub notices: Option<Endpoint>,
    /// The programs to run before each task, and after it.
    pub prologs: Vec<String>,
    pub epilogs: Vec<String>,
    pub mpi: Option<MpiPlan>,
    pub tasks: Vec<TaskPlan>,
}

#[derive(Serialize, Deserialize)]
pub struct MpiPlan {
    pub has_pmi: bool,
    /// The variables that name the PMIx server, up to its port. None: there is no PMIx.
    pub address_variables: Vec<String>,
    /// For the server to read.
    pub charter: Bytes,
}

/// From the keeper to a part's MPI server.
#[derive(Serialize, Deserialize)]
pub enum ToMpi {
    /// The first, with the descriptors that it has inherited: each rank's for PMI, and the one for PMIx.
    Begin {
        charter: Bytes,
        sockets: Vec<(u32, i32)>,
        listener: Option<i32>,
    },
    Piece(Piece),
    Exited(u32, Exit),
}

#[derive(Serialize, Deserialize)]
pub struct TaskPlan {
    pub rank: u32,
    /// Unset: the part's.
    pub command: Option<Vec<Bytes>>,
    pub environment: Bytes,
    /// Standard input, output and error.
    pub streams: [Endpoint; 3],
    /// Takes the place of all three.
    pub terminal: Option<WindowSize>,
    pub cpus: Option<IndexSet>,
    /// NUMA nodes, and whether they are only preferred.
    pub memory_nodes: Option<(IndexSet, bool)>,
    /// Written to its standard error before it starts.
    pub greeting: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Endpoint {
    Null,
    Client,
    /// Standard error joins standard output.
    Output,
    File {
        path: String,
        truncate: bool,
    },
}
