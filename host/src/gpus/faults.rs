//! Watches for GPUs that are lost or broken.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use muster_schemas::{text::timestamp, time::Time};
use nvml_wrapper::{Device, EventSet, bitmasks::event::EventTypes, enums::event::XidError, error::NvmlError};

use super::{HANDLES, Handle, NVML, locked};

const PERIOD: Duration = Duration::from_secs(2);
/// By NVIDIA's catalogue, these call for a reset. Others, such as 13, 31 and 43, are a program's fault.
const FATAL_XIDS: [u64; 11] = [48, 62, 64, 74, 79, 95, 109, 119, 120, 140, 143];

/// `notify` is called from another thread whenever [`super::inventory`] has changed.
pub fn watch(notify: impl Fn() + Send + 'static) {
    if HANDLES.is_empty() {
        return;
    }
    std::thread::spawn(move || {
        let events = subscribe();
        loop {
            let before = super::inventory();
            match events.as_ref().map(|events| events.wait(PERIOD.as_millis() as u32)) {
                Some(Ok(event)) if let Some(XidError::Value(xid)) = event.event_data => note_xid(&event.device, xid),
                Some(Ok(_) | Err(NvmlError::Timeout)) => {}
                _ => std::thread::sleep(PERIOD),
            }
            HANDLES.iter().for_each(Handle::check_presence);
            if super::inventory() != before {
                notify();
            }
        }
    });
}

/// A failure spoils the whole set, so those that have no such events are passed over.
fn subscribe() -> Option<EventSet<'static>> {
    let (nvml, wanted) = (NVML.as_ref()?, EventTypes::CRITICAL_XID_ERROR);
    let devices = (0..nvml.device_count().ok()?).filter_map(|index| nvml.device_by_index(index).ok());
    let mut able = devices.filter(|device| device.supported_event_types().is_ok_and(|types| types.contains(wanted)));
    able.try_fold(nvml.create_event_set().ok()?, |set, device| device.register_events(wanted, set).ok())
}

fn note_xid(device: &Device, xid: u64) {
    // SAFETY: the handles are only compared.
    let is_hit =
        |own: &&Handle| unsafe { own.parent.as_ref().unwrap_or(&locked(&own.device)).handle() == device.handle() };
    for handle in HANDLES.iter().filter(is_hit).filter(|_| FATAL_XIDS.contains(&xid)) {
        let now = timestamp::format(Time::now(), &jiff::tz::TimeZone::system());
        *locked(&handle.fault) = Some(format!("reported the fatal error Xid {xid} at {now}"));
    }
}

impl Handle {
    fn check_presence(&self) {
        let answer = locked(&self.device).memory_info();
        let is_lost = matches!(answer, Err(NvmlError::GpuLost | NvmlError::ResetRequired | NvmlError::NotFound));
        self.is_lost.store(is_lost, Relaxed);
    }
}
