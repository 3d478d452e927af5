//! Finds a nats-server that can hold the journal.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Result, bail};

const OLDEST: (u32, u32) = (2, 14);
const NAME: &str = "nats-server";
const ADVICE: &str = "unpack it from https://github.com/nats-io/nats-server/releases into a directory on PATH, \
    or run `go install github.com/nats-io/nats-server/v2@latest`\n\
    Muster's deploy/install and its Debian package bring their own";

/// From `nats-server: v2.15.1`.
fn version(said: &str) -> Option<(u32, u32)> {
    let mut numbers = said.split_once(" v")?.1.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// The installation's own, or else the first that is new enough: beside the programs, on `PATH`, or where Debian puts it.
pub fn find() -> Result<PathBuf> {
    let own = [crate::roles::sibling("../lib/muster")?, crate::roles::sibling("")?];
    let path = env::var_os("PATH").unwrap_or_default();
    // Daemons run in another directory, and must find the same one.
    let places = own.into_iter().chain(env::split_paths(&path).filter(|dir| dir.is_absolute()));
    let mut flaw = None;
    for program in places.chain(["/usr/sbin".into()]).map(|dir| dir.join(NAME)).filter(|program| program.is_file()) {
        let said = Command::new(&program)
            .arg("--version")
            .output()
            .map(|ran| String::from_utf8_lossy(&ran.stdout).into_owned());
        let why = match said.map(|said| version(&said)) {
            Ok(Some(version)) if version >= OLDEST => return Ok(program),
            Ok(Some((major, minor))) => format!("is version {major}.{minor}"),
            Ok(None) => "does not say its version".into(),
            Err(error) => format!("cannot be run: {error}"),
        };
        flaw.get_or_insert(format!("{} {why}", program.display()));
    }
    let ((major, minor), flaw) = (OLDEST, flaw.unwrap_or("there is none on PATH".into()));
    bail!("Muster needs {NAME} {major}.{minor} or later, and {flaw}\n{ADVICE}")
}
