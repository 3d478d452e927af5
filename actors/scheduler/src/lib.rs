//! The scheduler: the one writer of the cluster's state.
//!
//! [`state`] changes only by applying events, [`policy`] only reads it, [`core`] turns requests
//! into events, and the actor commits those before anything is sent. Only the actor does I/O.

mod actor;
pub mod core;
pub mod policy;
pub mod scenarios;
pub mod simulator;
mod snapshot;
pub mod state;
mod users;
mod waiters;

pub use actor::start;
