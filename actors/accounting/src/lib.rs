//! Accounting: the one process that owns DuckDB. It follows the journal and answers queries.

mod actor;
mod columns;
mod ingest;
mod query;
mod store;

pub use actor::start;
