//! `--mpi`.

use std::{io::Write, process::Command};

use anyhow::Result;
use muster::failure::verbatim;
use muster_schemas::mpi::Mpi;

pub fn parse(text: &str) -> Result<Mpi> {
    if !text.eq_ignore_ascii_case("list") {
        return Ok(text.parse()?);
    }
    let found = Command::new(muster_host::roles::sibling("muster-mpi")?).arg("version").output()?;
    let version = String::from_utf8_lossy(&found.stdout);
    let pmix = version
        .split_once('.')
        .map(|(major, _)| format!("\tpmix\nspecific pmix plugin versions available: pmix_v{major}\n"));
    write!(std::io::stdout(), "MPI plugin types are...\n\tauto\n\tnone\n\tpmi2\n{}", pmix.unwrap_or_default())?;
    Err(verbatim(0, ""))
}
