//! The whole state as of one commit, in a checksummed file outside JetStream.
//!
//! A file is `MAGIC`, the format and the journal sequence as big-endian numbers, the state in
//! MessagePack, and the SHA-256 of all that.

use std::{
    fs,
    io::{self, Read, Seek},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster_schemas::codec;
use sha2::{Digest, Sha256};
use tracing::warn;

use crate::state::State;

const MAGIC: &[u8; 8] = b"MUSTERSS";
const FORMAT: u32 = 1;
const HEAD_BYTES: usize = MAGIC.len() + size_of::<u32>() + size_of::<u64>();
/// If the newest is damaged, the one before it and the journal still give the whole state.
const KEPT: usize = 2;

#[derive(Clone)]
pub struct Snapshots(pub PathBuf);

impl Snapshots {
    fn path(&self, sequence: u64) -> PathBuf {
        self.0.join(format!("{sequence:020}.snapshot"))
    }

    /// Newest first.
    pub fn sequences(&self) -> io::Result<Vec<u64>> {
        fs::create_dir_all(&self.0)?;
        let names: Vec<_> = fs::read_dir(&self.0)?.map_ok(|entry| entry.file_name()).try_collect()?;
        let sequences = names.iter().filter_map(|name| name.to_str()?.strip_suffix(".snapshot")?.parse().ok());
        Ok(sequences.sorted().rev().collect())
    }

    /// Stores an encoded state. Returns the sequence up to which the journal is no longer needed.
    pub fn write(&self, sequence: u64, state: &[u8]) -> io::Result<u64> {
        let head = [&MAGIC[..], &FORMAT.to_be_bytes(), &sequence.to_be_bytes()].concat();
        let checksum = Sha256::new().chain_update(&head).chain_update(state).finalize();
        muster_host::files::write_durably(&self.path(sequence), &[&head, state, &checksum])?;
        let sequences = self.sequences()?;
        sequences.iter().skip(KEPT).try_for_each(|old| fs::remove_file(self.path(*old)))?;
        Ok(sequences.get(KEPT - 1).copied().unwrap_or(0))
    }

    /// Part of a file, for another controller.
    pub fn piece(&self, sequence: u64, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let (mut file, mut piece) = (fs::File::open(self.path(sequence))?, Vec::new());
        file.seek(io::SeekFrom::Start(offset))?;
        file.take(length as u64).read_to_end(&mut piece).map(|_| piece)
    }

    /// Keeps another controller's file, if it is whole.
    pub fn adopt(&self, file: &[u8]) -> Result<bool> {
        let Some((sequence, state)) = open(file)? else { return Ok(false) };
        Ok(self.write(sequence, state).map(|_| true)?)
    }

    /// The newest state that is whole, with its sequence. Nothing, if there is no snapshot at all.
    pub fn load(&self) -> Result<Option<(u64, State)>> {
        let sequences = self.sequences()?;
        for sequence in &sequences {
            let path = self.path(*sequence);
            let context = || format!("cannot load {}", path.display());
            match parse(&fs::read(&path).with_context(context)?).with_context(context)? {
                Some(loaded) => return Ok(Some(loaded)),
                None => warn!("{} is damaged: trying the snapshot before it", path.display()),
            }
        }
        ensure!(sequences.is_empty(), "every snapshot in {} is damaged", self.0.display());
        Ok(None)
    }
}

/// Nothing, if the file is damaged.
fn parse(file: &[u8]) -> Result<Option<(u64, State)>> {
    // A million jobs take a quarter of a second to check, and decoding what is damaged does no harm.
    let (opened, state) = std::thread::scope(|scope| {
        let opened = scope.spawn(|| open(file));
        let state = codec::decode::<State>(file.get(HEAD_BYTES..).unwrap_or_default());
        (opened.join().expect("a panic ends the process"), state)
    });
    let Some((sequence, _)) = opened? else { return Ok(None) };
    let mut state = state?;
    state.rebuild_index();
    Ok(Some((sequence, state)))
}

fn open(file: &[u8]) -> Result<Option<(u64, &[u8])>> {
    let whole = file.split_last_chunk::<32>().filter(|(body, checksum)| Sha256::digest(body)[..] == checksum[..]);
    let fields = whole.and_then(|(body, _)| {
        let (format, rest) = body.strip_prefix(MAGIC)?.split_first_chunk()?;
        Some((u32::from_be_bytes(*format), rest.split_first_chunk()?))
    });
    match fields {
        None => Ok(None),
        Some((FORMAT, (sequence, state))) => Ok(Some((u64::from_be_bytes(*sequence), state))),
        Some((format, _)) => bail!("it has format {format}, and this release reads {FORMAT}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_snapshot_gives_way_to_the_one_before_and_never_to_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let snapshots = Snapshots(directory.path().into());
        let state = codec::encode(&State::default());
        let needed = [10, 20, 30].map(|sequence| snapshots.write(sequence, &state).unwrap());
        assert_eq!(needed, [0, 10, 20]);
        let damage = |sequence| {
            let mut bytes = fs::read(snapshots.path(sequence)).unwrap();
            bytes[25] ^= 1;
            fs::write(snapshots.path(sequence), bytes).unwrap();
        };
        damage(30);
        assert_eq!(snapshots.load().unwrap().unwrap().0, 20);
        damage(20);
        assert!(snapshots.load().unwrap_err().to_string().contains("damaged"));
    }
}
