//! Accounting: the one process that owns DuckDB. It follows the journal and answers queries.

mod actor;
mod backup;
mod cells;
mod clause;
mod conditions;
mod export;
mod facts;
mod follower;
mod import;
mod ingest;
mod listing;
mod load;
mod purge;
mod query;
mod recent;
mod reports;
mod runs;
pub mod sandbox;
mod sight;
mod store;

pub use actor::start;
