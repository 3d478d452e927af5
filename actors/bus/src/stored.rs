//! The small files in `state/`: a format, a checksum and a value, in MessagePack.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use muster_host::files;
use muster_schemas::{codec, directory::ClusterDir, ids::Digest};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const FORMAT: u32 = 1;

/// The part of a record that every format keeps.
#[derive(Deserialize)]
pub(crate) struct Versioned {
    pub format: u32,
}

#[derive(Serialize, Deserialize)]
struct Sealed {
    format: u32,
    checksum: Digest,
    value: Bytes,
}

pub fn save<T: Serialize>(dir: &ClusterDir, name: &str, value: &T) -> Result<()> {
    let (path, value) = (dir.state(name), codec::encode(value));
    let sealed = codec::encode(&Sealed { format: FORMAT, checksum: Digest::of(&value), value });
    files::write_durably(&path, &[&sealed]).with_context(|| format!("cannot write {}", path.display()))
}

/// Nothing, if there is no such file.
pub fn find<T: DeserializeOwned>(dir: &ClusterDir, name: &str) -> Result<Option<T>> {
    let path = dir.state(name);
    let read = || {
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let Versioned { format } = codec::decode(&bytes).context("it is damaged")?;
        ensure!(format == FORMAT, "it has format {format}, and this release reads {FORMAT}");
        let Sealed { checksum, value, .. } = codec::decode(&bytes).context("it is damaged")?;
        ensure!(checksum == Digest::of(&value), "it is damaged");
        Ok(Some(codec::decode(&value)?))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn load<T: DeserializeOwned>(dir: &ClusterDir, name: &str) -> Result<T> {
    find(dir, name)?.with_context(|| format!("{} is missing", dir.state(name).display()))
}
