//! Enters a part among its GPUs' holders, and sets their clocks as `--gpu-freq` asks.

use anyhow::{Context, Result, ensure};
use muster_host::gpus::{self, Holders};
use muster_schemas::{gres::Frequency, ids::StepKey, local::HeldGpu};

fn lock(holders: &Holders, key: StepKey, held: &HeldGpu, frequency: &Frequency) -> Result<()> {
    let gpu = gpus::find(&held.uuid).context("it has vanished")?;
    ensure!(!held.is_in_shards && !gpu.is_instance() && !holders.is_shared(gpu, key), "other jobs may share it");
    // This comes first, so that no crash leaves a lock that nobody knows of.
    holders.enter(gpu, key, frequency).context("cannot record the change")?;
    gpu.lock_clocks(frequency)
}

/// Returns what to tell the user. Whatever fails, the step runs.
pub fn hold(holders: &Holders, key: StepKey, all: &[HeldGpu], frequency: Option<&Frequency>) -> String {
    for gpu in all.iter().filter_map(|held| gpus::find(&held.uuid)) {
        let _ = holders
            .enter(gpu, key, &Frequency::default())
            .inspect_err(|problem| tracing::warn!("cannot record who has a GPU: {problem}"));
    }
    let Some(frequency) = frequency else { return String::new() };
    let Some(first) = all.first() else {
        return if frequency.is_verbose || !frequency.text.is_empty() { "GpuFreq=control_disabled\n" } else { "" }
            .into();
    };
    let wanted = all.iter().filter(|_| frequency.sets_any());
    let refusal = |held: &HeldGpu| {
        Some(format!(
            "The clocks of GPU {} were not set: {:#}\n",
            held.index,
            lock(holders, key, held, frequency).err()?
        ))
    };
    let mut lines: Vec<String> = wanted.filter_map(refusal).collect();
    if !lines.is_empty() {
        lines.push(format!(
            "Could not set frequencies for all GPUs. Set {}/{} total GPUs\n",
            all.len() - lines.len(),
            all.len()
        ));
    }
    if let Some([memory, graphics]) =
        gpus::find(&first.uuid).filter(|_| frequency.is_verbose).map(|gpu| gpu.clocks_mhz())
    {
        lines.push(format!("GpuFreq=memory_freq:{memory},graphics_freq:{graphics}\n"));
    }
    lines.concat()
}
