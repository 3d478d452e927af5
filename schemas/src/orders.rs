//! What the scheduler and the nodes tell each other. Any of these may be lost or repeated:
//! a [`Report::State`] settles the difference.

use std::{collections::BTreeMap, path::PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    errand::Errand,
    event::PartEnd,
    ids::{Incarnation, StepKey},
    job::{Jobs, WholeJob},
    node::{Inventory, Load},
    step::{Series, Step, Stop},
    usage::HistoryPoint,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Launch(Box<Launch>),
    Signal {
        key: StepKey,
        signal: i32,
        reach: Reach,
    },
    Stop {
        key: StepKey,
        stop: Stop,
        grace_seconds: u32,
    },
    /// Stops its processes, or lets them go on.
    Freeze {
        key: StepKey,
        is_frozen: bool,
    },
    /// A line for the step's standard error.
    Notify {
        key: StepKey,
        text: String,
    },
    CheckHealth(Errand),
    /// Its end is journaled.
    Forget(StepKey),
}

/// Which of a task's processes get a signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    /// The one that was launched.
    Leader,
    All,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub job: WholeJob,
    /// All those of a heterogeneous job.
    pub components: Jobs,
    pub step: Step,
    pub script: Option<Bytes>,
    /// An encoded [`crate::step::Context`].
    pub context: Bytes,
    pub cluster: String,
    /// The configured size of the node that gets this order; zero for a job that is on nodes which another serves.
    pub node_cpus: u32,
    /// Those of the node that gets this order.
    pub devices: std::sync::Arc<[crate::gres::Device]>,
    pub limit_devices: bool,
    /// With the site's defaults. Its text is empty unless the user asked.
    pub gpu_frequency: Option<crate::gres::Frequency>,
    pub sampling: Sampling,
    /// Tasks that use more memory than they were given are killed.
    pub limit_memory: bool,
    /// The site's programs to run before and after each task.
    pub task_prolog: Option<String>,
    pub task_epilog: Option<String>,
    /// The resource limits that tasks inherit, unless their submitter chose. Unset: all.
    pub propagated: Option<Vec<u32>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sampling {
    /// Seconds between a task's rows, whether or not they are written. Zero: only the closing one.
    pub task_period: u32,
    /// The tables to write, each with its period.
    pub written: BTreeMap<Series, u32>,
    /// Empty in a launch: the node's own.
    pub directory: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// Sent on every connection, when the scheduler asks, and as a heartbeat.
    State {
        inventory: Inventory,
        load: Load,
        running: Vec<StepKey>,
        ended: Vec<StepKey>,
    },
    Ended {
        incarnation: Incarnation,
        part: EndedPart,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndedPart {
    pub key: StepKey,
    pub end: PartEnd,
    pub history: Vec<HistoryPoint>,
}
