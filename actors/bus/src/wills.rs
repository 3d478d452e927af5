//! The requests that clients leave to be sent when they die, kept on disk so that they outlast the
//! gateway too. They need no sync: no client outlives its host.

use std::{fs, path::PathBuf};

use muster_host::processes;
use muster_schemas::{codec, ids::Uid};
use serde::{Deserialize, Serialize};

use crate::relay::Envelope;

const MAX_BYTES: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(crate) struct Will {
    pub pid: i32,
    /// Tells the process from a later one with its id.
    started: Option<u64>,
    pub uid: Uid,
    pub envelope: Envelope,
}

impl Will {
    pub fn is_due(&self) -> bool {
        processes::start_time(self.pid).is_none_or(|started| Some(started) != self.started)
    }
}

pub(crate) struct Wills(pub PathBuf);

impl Wills {
    /// A will that cannot be written is still carried out by this gateway.
    pub fn set(&self, pid: i32, uid: Uid, envelope: Option<&Envelope>) {
        let path = self.0.join(pid.to_string());
        let will =
            |envelope: &Envelope| Will { pid, started: processes::start_time(pid), uid, envelope: envelope.clone() };
        let kept = envelope.filter(|envelope| envelope.payload.len() <= MAX_BYTES);
        if kept.is_none_or(|envelope| fs::write(&path, codec::encode(&will(envelope))).is_err()) {
            let _ = fs::remove_file(path);
        }
    }

    pub fn get(&self, pid: i32) -> Option<Will> {
        let path = self.0.join(pid.to_string());
        // A gateway that was killed while it wrote has left half a file.
        codec::decode(&fs::read(&path).ok()?).inspect_err(|_| drop(fs::remove_file(&path))).ok()
    }

    pub fn pids(&self) -> Vec<i32> {
        fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect()
    }
}
