//! Muster's shared vocabulary. Nothing here does I/O or knows an actor.

pub mod accounting;
pub mod accounts;
pub mod api;
pub mod codec;
pub mod columns;
pub mod config;
pub mod constraint;
pub mod dependency;
pub mod directory;
pub mod environment;
pub mod errand;
pub mod event;
pub mod facts;
pub mod federation;
mod folded;
pub mod gres;
pub mod hosts;
pub mod ids;
pub mod job;
pub mod limits;
pub mod local;
pub mod mpi;
pub mod node;
pub mod orders;
pub mod pbs;
pub mod quota;
pub mod request;
pub mod reservation;
pub mod resources;
pub mod sheet;
pub mod step;
pub mod subjects;
pub mod text;
pub mod time;
pub mod trigger;
pub mod usage;

/// The Slurm release whose commands these are compatible with.
pub const SLURM_VERSION: &str = "26.05.5";

/// For `skip_serializing_if`: most fields of most records are at their default.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
