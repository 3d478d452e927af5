//! Cgroups, v2 and v1, always beneath the daemon's own.
//!
//! A node has `job/step/task` groups. Limits sit on the first two, and each task is counted in its
//! own. Making a group costs as much as starting a process, so empty ones are used again.

mod devices;
mod discover;
mod measure;
mod pool;

pub use devices::DeviceNumber;
pub use discover::leave_room_for_jobs;
pub use measure::{cpu_us, oom_kills, resident_bytes};
pub use pool::{Cgroups, Demands, StepGroups};
