//! The client. Under the name of a Slurm or PBS command it is that command; as `muster` it runs clusters.
//! It links neither DuckDB, HDF5 nor the NATS client, because it must start in about a millisecond.

mod analytics;
mod cluster;
mod pbs;
mod slurm;

use std::{path::Path, process::ExitCode};

fn commands() -> impl Iterator<Item = &'static (&'static str, slurm::Run)> {
    slurm::COMMANDS.iter().chain(pbs::COMMANDS)
}

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    let called = arguments.next().unwrap_or_default();
    let name = Path::new(&called).file_name().unwrap_or_default();
    match commands().find(|(known, _)| *known == name) {
        Some((name, run)) => muster::failure::exit_code(name, run(arguments.collect())),
        None => muster::failure::exit_code("muster", cluster::run()),
    }
}
