//! Steps on one node. The actor turns the scheduler's orders into launches and serves `srun`; the
//! keeper, a process of its own, holds the tasks, so that they outlive the actor's process.

mod actor;
mod binding;
mod clocks;
mod devices;
mod echo;
pub mod keeper;
pub mod mpi;
mod prepare;
mod protocol;
mod scripts;

pub use actor::{Keeper, Wiring, start};
