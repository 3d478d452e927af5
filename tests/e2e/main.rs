//! End-to-end tests: the installed commands, against real daemons, cgroups, HDF5 and DuckDB.

mod administration;
mod cluster;
mod harness;
mod identity;
mod jobs;
mod mistakes;
mod options;
mod profiles;
mod recovery;
mod steps;
mod usage;
