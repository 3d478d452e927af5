use serde::{Deserialize, Serialize};

/// Why a request was not carried out. The wording is Slurm's, with the particulars after it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("Malformed request: {0}")]
    Malformed(String),
    #[error("{what} is over the limit of {limit}")]
    OverLimit { what: String, limit: u64 },
    #[error("Access/permission denied")]
    Denied,
    #[error("Invalid user id: {0}")]
    UnknownUser(String),
    #[error("Invalid job id specified")]
    UnknownJob,
    #[error("Job/step already completing or completed")]
    AlreadyEnded,
    #[error("Job is pending execution")]
    NotStarted,
    #[error("Job is no longer pending execution")]
    NotPending,
    #[error("Invalid account or account/partition combination specified: {0}")]
    Account(String),
    #[error("Invalid qos specification: {0}")]
    Qos(String),
    #[error("Invalid wckey specification: {0}")]
    Wckey(String),
    #[error("Invalid generic resource (gres) specification: {0}")]
    Gres(String),
    #[error("Invalid license specification: {0}")]
    License(String),
    #[error("Job violates accounting/QOS policy (job submit limit, user's size and/or time limits): {limit}")]
    Policy { reason: String, limit: String },
    #[error("Requested reservation is invalid: {0}")]
    Reservation(String),
    #[error("Unknown resource Resource_List.{0}")]
    UnknownResource(String),
    #[error("Illegal attribute or resource value: {0}")]
    ResourceValue(String),
    #[error("Job violates queue and/or server resource limits: {0}")]
    PastMaximum(String),
    #[error("Access denied to requested reservation")]
    ReservationDenied,
    #[error("Requested nodes are busy: {0}")]
    NodesBusy(String),
    #[error("Job is not suspended")]
    NotSuspended,
    #[error("Operation not permitted on individual component of heterogeneous job")]
    OnlyComponent,
    #[error("No cluster '{0}' known: `muster federate list` shows the sites")]
    UnknownCluster(String),
    #[error("The job is at the site {0}: add -M {0}")]
    Elsewhere(crate::ids::Name),
    /// The request may have arrived.
    #[error("the site {0} does not answer")]
    Silent(crate::ids::Name),
    #[error("Memory specification can not be satisfied: {0}")]
    MemoryLimit(String),
    #[error("Only batch jobs are accepted or processed")]
    NotBatch,
    #[error("Requested operation is presently disabled")]
    Disabled,
    #[error("Invalid partition name specified: {0}")]
    UnknownPartition(String),
    #[error("No partition specified or system default partition")]
    NoPartition,
    #[error("Required partition not available (inactive or drain)")]
    PartitionClosed,
    #[error("{who} not permitted to use this partition: {partition}")]
    PartitionForbidden { who: String, partition: String },
    #[error("Requested time limit is invalid (missing or exceeds some limit): the job cannot end by its deadline")]
    Deadline,
    #[error("Invalid node name specified: {0}")]
    UnknownNode(String),
    #[error("Invalid node state transition")]
    NodeState,
    #[error("Invalid feature specification: {0}")]
    UnknownLabel(String),
    #[error("Requested node configuration is not available: {0}")]
    NoSuchNodes(String),
    /// No node has the memory.
    #[error(
        "Requested node configuration is not available: {asked_mb}M of memory on one node, where the largest has {largest_mb}M"
    )]
    NoSuchMemory { asked_mb: u64, largest_mb: u64 },
    #[error("Requested partition configuration not available now: {0}")]
    PartitionLimit(String),
    #[error("Invalid job array specification: {0}")]
    Array(String),
    #[error("Job dependency problem: {0}")]
    Dependency(String),
    #[error("Invalid accounting frequency requested")]
    Frequency,
    #[error("More processors requested than permitted")]
    TooManyCpus,
    #[error("Memory required by task is not available")]
    TooMuchMemory,
    #[error("Only allocated {allocated} nodes asked for {asked}")]
    TooManyNodes { allocated: u32, asked: u32 },
    #[error("Requested nodes are busy")]
    Busy,
    #[error("{0} running jobs: wait for them, or end them with --cancel")]
    JobsRunning(usize),
    #[error("Invalid configuration: {0}")]
    Config(String),
    #[error("{0}")]
    Host(String),
    #[error(
        "No space left on device: the controller's disk has {free_mb}M free, and takes no jobs until it has {needed_mb}M"
    )]
    DiskFull { free_mb: u64, needed_mb: u64 },
    /// Only inside the scheduler, which then keeps the request waiting.
    #[error("The job is suspended, or its prolog has not ended")]
    NotReady,
    /// The node has not seen this step, or no longer has it.
    #[error("The node does not have this step")]
    UnknownStep,
    /// The service could not finish; asking again may work.
    #[error("{0}")]
    Failed(String),
}

impl Refusal {
    pub fn check_limit(what: &str, amount: usize, limit: usize) -> Result<(), Self> {
        match amount <= limit {
            true => Ok(()),
            false => Err(Self::OverLimit { what: format!("{what} ({amount})"), limit: limit as u64 }),
        }
    }
}
