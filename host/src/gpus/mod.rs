//! The machine's GPUs, through NVML. The library is loaded and started once, by the first that asks.

mod clocks;
mod faults;
mod holders;
mod readings;

use std::sync::{
    LazyLock, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicBool, Ordering::Relaxed},
};

pub use faults::watch;
pub use holders::Holders;
use itertools::Itertools;
use muster_schemas::{gres::Gpu, text::size::MIB};
use nvml_wrapper::{Device, Nvml, error::NvmlError};
pub use readings::{ProcessUse, Reading};

use crate::{
    machine,
    processes::{keyed, read_small},
    topology,
};

const MIG_ENABLED: u32 = 1;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());
static HANDLES: LazyLock<Vec<Handle>> = LazyLock::new(|| NVML.as_ref().map(discover).unwrap_or_default());

/// A GPU, or a MIG instance.
pub struct Handle {
    pub gpu: Gpu,
    device: Mutex<Device<'static>>,
    /// For an instance, the GPU that it is a part of.
    parent: Option<Device<'static>>,
    fault: Mutex<Option<String>>,
    is_lost: AtomicBool,
}

fn locked<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Those that answer, as they stand now. Nothing, if there is no NVML.
pub fn inventory() -> Option<Vec<Gpu>> {
    NVML.as_ref().map(|_| {
        HANDLES
            .iter()
            .filter(|own| !own.is_lost.load(Relaxed))
            .map(|own| Gpu { fault: locked(&own.fault).clone(), ..own.gpu.clone() })
            .collect()
    })
}

pub fn all() -> &'static [Handle] {
    &HANDLES
}

pub fn find(uuid: &str) -> Option<&'static Handle> {
    HANDLES.iter().find(|handle| handle.gpu.uuid == uuid)
}

/// In NVML's order. One that does not answer is left out, and the scheduler misses it.
fn discover(nvml: &'static Nvml) -> Vec<Handle> {
    let open = |index| nvml.device_by_index(index).ok();
    let indexes = 0..nvml.device_count().unwrap_or(0);
    let address = |index: &u32| open(*index)?.pci_info().ok().map(|pci| (pci.domain, pci.bus, pci.device));
    let by_bus = indexes.clone().sorted_by_cached_key(address).collect_vec();
    let cpus = topology::by_socket_and_core(machine::cpus().unwrap_or_default());
    let mut handles = Vec::new();
    for (index, device) in indexes.filter_map(|index| Some((index, open(index)?))) {
        let (minor, mask) = (device.minor_number().ok(), device.cpu_affinity(64).unwrap_or_default());
        let is_near = |cpu: u32| mask.get(cpu as usize / 64).is_some_and(|word| word >> (cpu % 64) & 1 == 1);
        let whole = Gpu {
            files: minor.iter().map(|minor| format!("/dev/nvidia{minor}")).collect(),
            cpus: (0..).zip(&cpus).filter(|(_, cpu)| is_near(**cpu)).map(|(id, _)| id).collect(),
            bus_rank: by_bus.iter().position(|other| *other == index).unwrap_or(0) as u32,
            ..Gpu::default()
        };
        if !device.mig_mode().is_ok_and(|mode| mode.current == MIG_ENABLED) {
            handles.extend(Handle::new(device, None, whole));
            continue;
        }
        for instance in
            (0..device.mig_device_count().unwrap_or(0)).filter_map(|slot| device.mig_device_by_index(slot).ok())
        {
            let mut gpu = whole.clone();
            gpu.files.extend(minor.and_then(|minor| capability_files(nvml, minor, &instance)).into_iter().flatten());
            handles.extend(Handle::new(instance, open(index), gpu));
        }
    }
    handles
}

/// Those that give access to a MIG instance. The wrapper has no call for its two ids.
fn capability_files(nvml: &Nvml, minor: u32, instance: &Device) -> Option<Vec<String>> {
    let (library, mut gpu, mut compute) = (nvml.lib(), 0, 0);
    // SAFETY: the handle is live, and each call fills in one number.
    let codes = unsafe {
        [
            library.nvmlDeviceGetGpuInstanceId.as_ref().ok()?(instance.handle(), &mut gpu),
            library.nvmlDeviceGetComputeInstanceId.as_ref().ok()?(instance.handle(), &mut compute),
        ]
    };
    let file = |below: String| {
        let access = read_small(format!("/proc/driver/nvidia/capabilities/gpu{minor}/mig/{below}/access"))?;
        Some(format!("/dev/nvidia-caps/nvidia-cap{}", keyed(&access, "DeviceFileMinor:")?))
    };
    (codes == [0, 0]).then(|| [format!("gi{gpu}"), format!("gi{gpu}/ci{compute}")].into_iter().map(file).collect())?
}

impl Handle {
    fn new(device: Device<'static>, parent: Option<Device<'static>>, place: Gpu) -> Result<Self, NvmlError> {
        let name = device.name().unwrap_or_default().to_lowercase().replace(" mig ", " ");
        let gpu = Gpu {
            uuid: device.uuid()?,
            kind: name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-.+".contains(c), "_").into(),
            memory_mb: device.memory_info().map_or(0, |memory| memory.total / MIB),
            ..place
        };
        Ok(Self { gpu, device: device.into(), parent, fault: Mutex::default(), is_lost: false.into() })
    }

    pub fn is_instance(&self) -> bool {
        self.parent.is_some()
    }
}
