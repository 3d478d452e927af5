//! Processes, as procfs shows them. One may end at any moment, so nothing here is an error.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::FileExt,
    path::Path,
};

use muster_schemas::local::Probe;
use procfs::{FromRead, process::Stat};

/// A small file of the kernel's, in one read: `fs::read` asks for its size and reads twice.
pub fn read_small(path: impl AsRef<Path>) -> Option<String> {
    let mut buffer = [0; 4096];
    let mut file = File::open(path).ok()?;
    let length = file.read(&mut buffer).ok()?;
    let mut bytes = buffer[..length].to_vec();
    // The kernel hands out whole lines, so a full page may be a little short of the buffer.
    if length > buffer.len() - 512 {
        file.read_to_end(&mut bytes).ok()?;
    }
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The number after `key` in a file of `key value` lines.
pub fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix([' ', '\t'])?.split_whitespace().next()?.parse().ok())
}

pub fn pids_in(path: impl AsRef<Path>) -> Vec<i32> {
    read_small(path).unwrap_or_default().split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// The processes of a task.
pub fn members(probe: &Probe) -> Vec<i32> {
    match &probe.cgroup {
        Some(group) => pids_in(group.cpu.join("cgroup.procs")),
        None => probe.pid.map(descendants).unwrap_or_default(),
    }
}

/// Parents come before their children.
pub fn descendants(pid: i32) -> Vec<i32> {
    let mut found = vec![pid];
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        found.extend(threads.flat_map(|thread| pids_in(thread.path().join("children"))));
        next += 1;
    }
    found.split_off(1)
}

/// The bytes that a process and the children that it has reaped have read and written.
pub fn bytes_moved(pid: i32) -> (u64, u64) {
    parse_io(&read_small(format!("/proc/{pid}/io")).unwrap_or_default())
}

fn parse_io(text: &str) -> (u64, u64) {
    (keyed(text, "rchar:").unwrap_or(0), keyed(text, "wchar:").unwrap_or(0))
}

/// This process's own I/O counts. Reaping a child adds the child's to them, and that is the only way
/// to learn those: on many kernels, only root may read a zombie's.
pub struct OwnIo(Option<File>);

impl OwnIo {
    pub fn open() -> Self {
        Self(File::open("/proc/self/io").ok())
    }

    /// The counts, and how many bytes it took to read them.
    fn read(&self) -> ((u64, u64), u64) {
        let mut buffer = [0; 512];
        let length = self.0.as_ref().and_then(|file| file.read_at(&mut buffer, 0).ok()).unwrap_or(0);
        (parse_io(&String::from_utf8_lossy(&buffer[..length])), length as u64)
    }

    /// The bytes read and written by the child that `reap` waits for.
    pub fn of_reaped(&self, reap: impl FnOnce()) -> (u64, u64) {
        let (before, looking) = self.read();
        reap();
        let (after, _) = self.read();
        (after.0.saturating_sub(before.0 + looking), after.1.saturating_sub(before.1))
    }
}

pub fn stat(pid: i32) -> Option<Stat> {
    Stat::from_read(read_small(format!("/proc/{pid}/stat"))?.as_bytes()).ok()
}

/// In ticks since boot. Nothing, if it has ended.
pub fn start_time(pid: i32) -> Option<u64> {
    stat(pid).filter(|stat| stat.state != 'Z').map(|stat| stat.starttime)
}
