//! Samples a node's tasks. One stream of samples feeds the usage totals, the history and the HDF5
//! profile, so they cannot disagree.

mod actor;
mod gpus;
mod history;
pub mod layout;
mod recorder;
mod sample;
mod sources;
mod store;

pub use actor::{Wiring, start};
