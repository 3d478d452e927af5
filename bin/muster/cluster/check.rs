//! `muster check`.

use std::{io::Write, path::Path};

use anyhow::Result;
use muster_schemas::config::{Finding, Loader, Standing};

pub fn run(file: &Path) -> Result<u8> {
    let (_, findings) = Loader::new(muster_host::config::read_file).survey(file)?;
    let mut out = std::io::stdout().lock();
    for Finding { place, key, standing } in &findings {
        match standing {
            Standing::Honoured => writeln!(out, "honoured     {key}")?,
            Standing::Irrelevant => writeln!(out, "irrelevant   {key}")?,
            Standing::Unsupported(why) => writeln!(out, "unsupported  {key}  ({place}: {why})")?,
        }
    }
    Ok(findings.iter().any(|finding| matches!(finding.standing, Standing::Unsupported(_))).into())
}
