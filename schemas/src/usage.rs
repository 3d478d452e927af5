//! What tasks used. `docs/usage.md` defines each figure.

use serde::{Deserialize, Serialize};

use crate::{ids::Name, time::Time};

/// One task and all its descendants, so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskUsage {
    pub cpu_us: u64,
    /// The part of `cpu_us` spent in the kernel.
    pub system_us: u64,
    pub rss_bytes: u64,
    pub virtual_bytes: u64,
    pub major_faults: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub gpu_bytes: u64,
    /// Summed over its GPUs.
    pub gpu_percent: u64,
}

impl TaskUsage {
    /// Every figure only grows: the counters by nature, the sizes because they are peaks.
    pub fn raise_to(&mut self, seen: &Self) {
        self.cpu_us = self.cpu_us.max(seen.cpu_us);
        self.system_us = self.system_us.max(seen.system_us);
        self.rss_bytes = self.rss_bytes.max(seen.rss_bytes);
        self.virtual_bytes = self.virtual_bytes.max(seen.virtual_bytes);
        self.major_faults = self.major_faults.max(seen.major_faults);
        self.read_bytes = self.read_bytes.max(seen.read_bytes);
        self.written_bytes = self.written_bytes.max(seen.written_bytes);
        self.gpu_bytes = self.gpu_bytes.max(seen.gpu_bytes);
        self.gpu_percent = self.gpu_percent.max(seen.gpu_percent);
    }
}

/// A figure that is compared across a step's tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Metric {
    Cpu,
    Rss,
    Virtual,
    Pages,
    Read,
    Written,
    GpuMemory,
    GpuUtilization,
}

impl Metric {
    pub const ALL: [Self; 8] = [
        Self::Cpu,
        Self::Rss,
        Self::Virtual,
        Self::Pages,
        Self::Read,
        Self::Written,
        Self::GpuMemory,
        Self::GpuUtilization,
    ];

    fn of(self, usage: &TaskUsage) -> u64 {
        match self {
            Self::Cpu => usage.cpu_us,
            Self::Rss => usage.rss_bytes,
            Self::Virtual => usage.virtual_bytes,
            Self::Pages => usage.major_faults,
            Self::Read => usage.read_bytes,
            Self::Written => usage.written_bytes,
            Self::GpuMemory => usage.gpu_bytes,
            Self::GpuUtilization => usage.gpu_percent,
        }
    }
}

/// A value and the rank of the task that has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extreme(pub u64, pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spread {
    pub max: Extreme,
    pub min: Extreme,
    pub total: u64,
}

/// What a step has used of one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuUsage {
    pub node: Name,
    /// Among the node's GPUs.
    pub index: u32,
    /// How long it was watched, and for how much of that it worked for the step.
    pub watched_us: u64,
    pub busy_us: u64,
    pub peak_bytes: u64,
    pub size_bytes: u64,
    /// Unset where the device does not measure it.
    pub millijoules: Option<u64>,
    /// The clocks' means over time.
    pub graphics_mhz: f32,
    pub memory_mhz: f32,
    /// Other jobs had it too, so these figures are those of the step's processes.
    pub is_shared: bool,
}

impl GpuUsage {
    /// Adds more use of the same GPU, which came after this or beside it.
    pub fn add(&mut self, more: &Self, is_later: bool) {
        if is_later {
            self.watched_us += more.watched_us;
            let weight = more.watched_us as f32 / self.watched_us.max(1) as f32;
            self.graphics_mhz += (more.graphics_mhz - self.graphics_mhz) * weight;
            self.memory_mhz += (more.memory_mhz - self.memory_mhz) * weight;
        }
        self.busy_us += more.busy_us;
        self.peak_bytes = self.peak_bytes.max(more.peak_bytes);
        self.size_bytes = self.size_bytes.max(more.size_bytes);
        self.millijoules = sum_of_known([self.millijoules, more.millijoules]);
        self.is_shared |= more.is_shared;
    }
}

/// The usage of some of a step's tasks. Merging parts in any order gives the same figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepUsage {
    pub tasks: u32,
    pub system_us: u64,
    /// In the order of [`Metric::ALL`].
    pub spreads: [Spread; Metric::ALL.len()],
    /// The sum over the tasks of their mean clock.
    pub cpu_khz: u64,
    /// Of the nodes' processors while the step ran. Unset where they cannot measure it.
    pub energy_joules: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<GpuUsage>,
}

impl StepUsage {
    pub fn of_task(rank: u32, usage: &TaskUsage, cpu_khz: u64) -> Self {
        let spread = |metric: Metric| {
            let total = metric.of(usage);
            Spread { max: Extreme(total, rank), min: Extreme(total, rank), total }
        };
        Self { tasks: 1, system_us: usage.system_us, spreads: Metric::ALL.map(spread), cpu_khz, ..Self::default() }
    }

    pub fn spread(&self, metric: Metric) -> Spread {
        self.spreads[metric as usize]
    }

    pub fn gpu_joules(&self) -> Option<u64> {
        self.gpus.iter().filter_map(|gpu| gpu.millijoules).reduce(u64::saturating_add).map(|all| all / 1000)
    }

    /// Of processors and GPUs together.
    pub fn joules(&self) -> Option<u64> {
        sum_of_known([self.energy_joules, self.gpu_joules()])
    }

    pub fn merge(&mut self, other: &Self) {
        if other.tasks == 0 {
            return;
        }
        for (ours, theirs) in self.spreads.iter_mut().zip(&other.spreads) {
            if self.tasks == 0 || theirs.max.0 > ours.max.0 {
                ours.max = theirs.max;
            }
            if self.tasks == 0 || theirs.min.0 < ours.min.0 {
                ours.min = theirs.min;
            }
            ours.total = ours.total.saturating_add(theirs.total);
        }
        self.tasks = self.tasks.saturating_add(other.tasks);
        self.system_us = self.system_us.saturating_add(other.system_us);
        self.cpu_khz = self.cpu_khz.saturating_add(other.cpu_khz);
        self.energy_joules = sum_of_known([self.energy_joules, other.energy_joules]);
        self.gpus.extend_from_slice(&other.gpus);
    }
}

pub fn sum_of_known(figures: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    figures.into_iter().flatten().reduce(u64::saturating_add)
}

/// What a step's tasks on one node used in the interval that ends at `until`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HistoryPoint {
    pub until: Time,
    pub cpu_us: u64,
    /// The busiest moment sampled in the interval, where 1 is one CPU.
    pub peak_cpus: f32,
    pub peak_rss_bytes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// The time for which its GPUs worked, summed over them.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub gpu_us: u64,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub peak_gpu_bytes: u64,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub gpu_millijoules: u64,
    /// The highest graphics clock seen.
    #[serde(skip_serializing_if = "crate::is_default")]
    pub peak_gpu_mhz: u32,
}
