//! `--send-libs`: the shared libraries that go to the nodes with a program.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use muster::{options::items, say};

const USUALLY_THERE: &str = "/lib,/usr/lib,/lib64,/usr/lib64";

#[derive(Clone, Default)]
pub struct Libraries {
    pub are_sent: bool,
    /// The directories whose libraries stay. Unset: the system's.
    pub excluded: Option<String>,
}

impl Libraries {
    /// Each by the name under which the program looks for it.
    pub fn of(&self, program: &Path) -> Result<Vec<PathBuf>> {
        if !self.are_sent {
            return Ok(Vec::new());
        }
        let listing = Command::new("ldd").arg("--").arg(program).output().context("--send-libs: cannot run ldd")?;
        let (listing, mut found) = (String::from_utf8_lossy(&listing.stdout), Vec::new());
        for (name, place) in listing.lines().filter_map(|line| line.trim().split_once(" => ")) {
            match place.rsplit_once(" (") {
                Some((path, _)) => found.push(PathBuf::from(path)),
                None => say!("warning: --send-libs: {name} is not found here"),
            }
        }
        let excluded: Vec<String> = items(self.excluded.as_deref().unwrap_or(USUALLY_THERE)).collect();
        found.retain(|path| !excluded.iter().any(|directory| path.starts_with(directory)));
        Ok(found)
    }
}

/// Beside the copy of the program.
pub fn directory(destination: &str) -> String {
    format!("{destination}_libs")
}
