//! What a GPU is doing now.

use std::collections::HashMap;

use itertools::Itertools;
use muster_schemas::time::Time;
use nvml_wrapper::enums::device::UsedGpuMemory;

use super::{Handle, locked};

/// What is unset, the device does not measure. A MIG instance has only its memory.
pub struct Reading {
    pub percent: Option<u32>,
    pub used_bytes: u64,
    pub milliwatts: Option<u32>,
    /// Since the driver was loaded.
    pub millijoules: Option<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct ProcessUse {
    pub percent: f64,
    pub bytes: u64,
}

impl Handle {
    pub fn read(&self) -> Reading {
        let device = locked(&self.device);
        Reading {
            percent: device.utilization_rates().ok().map(|rates| rates.gpu),
            used_bytes: device.memory_info().map_or(0, |memory| memory.used),
            milliwatts: device.power_usage().ok(),
            millijoules: device.total_energy_consumption().ok(),
        }
    }

    /// By pid. The percentages are means over the driver's samples since then.
    pub fn processes(&self, since: Time) -> HashMap<i32, ProcessUse> {
        let (device, mut all) = (locked(&self.device), HashMap::<i32, ProcessUse>::new());
        for process in
            [device.running_compute_processes(), device.running_graphics_processes()].into_iter().flatten().flatten()
        {
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                all.entry(process.pid as i32).or_default().bytes = bytes;
            }
        }
        let samples = device.process_utilization_stats(since.0 as u64).unwrap_or_default();
        for (pid, percents) in
            samples.iter().map(|sample| (sample.pid as i32, f64::from(sample.sm_util))).into_group_map()
        {
            all.entry(pid).or_default().percent = percents.iter().sum::<f64>() / percents.len() as f64;
        }
        all
    }
}
