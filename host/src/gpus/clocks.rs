//! Locks a GPU's clocks, and lets them go.

use anyhow::{Context, Result};
use muster_schemas::gres::Frequency;
use nvml_wrapper::{
    Device,
    enum_wrappers::device::Clock,
    enums::device::GpuLockedClocksSetting,
    error::{NvmlError, nvml_sym, nvml_try},
};

use super::{Handle, locked};

/// Far more than any GPU has.
const MOST_CLOCKS: usize = 8192;

/// The wrapper's own call stops at 128 without a word.
fn graphics_clocks(device: &Device, memory_mhz: u32) -> Result<Vec<u32>, NvmlError> {
    let list = nvml_sym(device.nvml().lib().nvmlDeviceGetSupportedGraphicsClocks.as_ref())?;
    let (mut clocks, mut count) = (vec![0; MOST_CLOCKS], MOST_CLOCKS as u32);
    // SAFETY: the handle is live, and the call writes at most `count` numbers.
    nvml_try(unsafe { list(device.handle(), memory_mhz, &mut count, clocks.as_mut_ptr()) })?;
    clocks.truncate(count as usize);
    Ok(clocks)
}

impl Handle {
    /// One clock is set even if the other is refused.
    pub fn lock_clocks(&self, Frequency { graphics, memory, .. }: &Frequency) -> Result<()> {
        let mut device = locked(&self.device);
        let supported = device.supported_memory_clocks().context("it does not list its clocks")?;
        // Left alone, the memory runs at its highest under load.
        let highest = supported.iter().copied().max().context("it lists no memory clock")?;
        let set_memory = memory.and_then(|level| level.choose(supported)).map_or(Ok(highest), |mhz| {
            device.set_mem_locked_clocks(mhz, mhz).map(|()| mhz).context("it refuses a memory clock")
        });
        if let Some(level) = graphics {
            let supported = graphics_clocks(&device, *set_memory.as_ref().unwrap_or(&highest));
            let mhz = level
                .choose(supported.context("it does not list its clocks")?)
                .context("it lists no graphics clock")?;
            let setting = GpuLockedClocksSetting::Numeric { min_clock_mhz: mhz, max_clock_mhz: mhz };
            device.set_gpu_locked_clocks(setting).context("it refuses a graphics clock")?;
        }
        set_memory.map(drop)
    }

    /// A device that cannot lock a clock has nothing to reset.
    pub fn reset_clocks(&self, graphics: bool, memory: bool) -> Result<(), NvmlError> {
        let mut device = locked(&self.device);
        let results =
            [graphics.then(|| device.reset_gpu_locked_clocks()), memory.then(|| device.reset_mem_locked_clocks())];
        let is_moot =
            |result: &Result<(), NvmlError>| matches!(result, Err(NvmlError::NotSupported | NvmlError::NoPermission));
        results.into_iter().flatten().filter(|result| !is_moot(result)).collect()
    }

    /// Those of its memory and of its processors, now.
    pub fn clocks_mhz(&self) -> [u32; 2] {
        let own = locked(&self.device);
        [Clock::Memory, Clock::Graphics]
            .map(|clock| self.parent.as_ref().unwrap_or(&own).clock_info(clock).unwrap_or(0))
    }
}
