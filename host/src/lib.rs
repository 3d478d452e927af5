//! What Muster asks of the machine that it runs on. More than one actor needs each of these.

pub mod aside;
pub mod cgroups;
pub mod config;
pub mod errands;
pub mod files;
pub mod gpus;
pub mod machine;
pub mod nats;
pub mod processes;
pub mod roles;
pub mod topology;
