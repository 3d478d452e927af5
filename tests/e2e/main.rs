//! End-to-end tests: the installed commands, against real daemons, cgroups, HDF5 and DuckDB.

mod accounts;
mod administration;
mod cluster;
mod events;
mod gpus;
mod gres;
mod harness;
mod heterogeneous;
mod hosts;
mod identity;
mod jobs;
mod mistakes;
mod mpi;
mod network;
mod options;
mod pbs;
mod placement;
mod profiles;
mod recovery;
mod scheduling;
mod site;
mod steps;
mod tools;
mod usage;
