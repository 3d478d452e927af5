//! What the commands share: option tables, failures, and finding the cluster.

pub mod failure;
pub mod locate;
pub mod options;
pub mod progress;
pub mod users;
