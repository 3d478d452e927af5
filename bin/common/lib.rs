//! What the commands share: option tables, failures, and finding and configuring the cluster.

pub mod configure;
pub mod failure;
pub mod locate;
pub mod manual;
pub mod options;
pub mod progress;
pub mod sites;
pub mod users;
