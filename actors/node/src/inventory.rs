//! What a node says about its machine.

use anyhow::Result;
use muster_host::machine;
use muster_schemas::{
    ids::Incarnation,
    node::{Containment, Inventory, Load},
    time::Time,
};
use procfs::{Current, LoadAverage};

pub fn take_inventory(incarnation: Incarnation, containment: Containment) -> Result<Inventory> {
    let system = nix::sys::utsname::uname()?;
    Ok(Inventory {
        incarnation,
        containment,
        host: machine::host_name(),
        architecture: system.machine().to_string_lossy().into(),
        system: [system.sysname(), system.release(), system.version()].map(|part| part.to_string_lossy()).join(" "),
        booted: Time::from_seconds(procfs::boot_time_secs()? as i64),
        boot_id: procfs::sys::kernel::random::boot_id()?,
        daemon_started: Time::now(),
        gpus: muster_host::gpus::inventory(),
        daemon_pid: nix::unistd::getpid().as_raw(),
    })
}

pub fn load() -> Load {
    Load {
        cpus: LoadAverage::current().map_or(0.0, |load| load.five),
        free_memory_mb: machine::memory_mb().map_or(0, |(_, available)| available),
    }
}
