//! `muster-mpi`, which a keeper starts to serve PMI and PMIx to one node's part of a step.

use std::process::ExitCode;

use anyhow::anyhow;
use muster_step::mpi;

fn main() -> ExitCode {
    let result = match std::env::args().nth(1).as_deref() {
        Some("serve") => mpi::serve(),
        Some("version") => mpi::version().map(|version| println!("{version}")),
        _ => Err(anyhow!("a node starts this program; `muster-mpi version` shows which libpmix it would use")),
    };
    result.inspect_err(|problem| eprintln!("{problem:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
