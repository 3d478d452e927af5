//! Slurm's commands: parsers and printers over Muster's own requests and records.

#[cfg(test)]
mod compatibility;
pub mod fields;
mod json;
mod libraries;
pub mod listings;
mod records;
mod sacct;
mod sacctmgr;
mod salloc;
mod sattach;
mod sbatch;
mod sbcast;
mod scancel;
mod scontrol;
mod scrontab;
mod sdiag;
mod seff;
mod sieves;
pub mod signals;
mod sinfo;
mod sprio;
pub mod squeue;
mod sreport;
pub mod srun;
mod sshare;
mod sstat;
mod strigger;
pub mod submit;
pub mod values;

use std::ffi::OsString;

/// Takes the arguments and returns the exit code.
pub type Run = fn(Vec<OsString>) -> anyhow::Result<u8>;

pub const COMMANDS: &[(&str, Run)] = &[
    ("sacct", sacct::run),
    ("sacctmgr", sacctmgr::run),
    ("salloc", salloc::run),
    ("sattach", sattach::run),
    ("sbatch", sbatch::run),
    ("sbcast", sbcast::run),
    ("scancel", scancel::run),
    ("scontrol", scontrol::run),
    ("scrontab", scrontab::run),
    ("sdiag", sdiag::run),
    ("seff", seff::run),
    ("sinfo", sinfo::run),
    ("sprio", sprio::run),
    ("squeue", squeue::run),
    ("sreport", sreport::run),
    ("srun", srun::run),
    ("sshare", sshare::run),
    ("sstat", sstat::run),
    ("strigger", strigger::run),
];
