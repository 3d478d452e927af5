//! Reads a cluster's configuration files.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::Result;
use muster_schemas::{
    config::{Config, Loader},
    directory::ClusterDir,
    limits,
};

/// At most one byte more than `limit`, so that the caller can tell.
pub fn read_up_to(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    read_up_to(File::open(path)?, limits::CONFIG_BYTES)
}

pub fn load(dir: &ClusterDir) -> Result<Config> {
    Ok(Loader::new(read_file).load(&dir.config())?)
}
