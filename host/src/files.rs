//! Files, directories and sockets, made the way a cluster needs them.

use std::{
    fs::File,
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::{
            fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
};

/// Replaces `path` with a private file, all at once and durably.
pub fn write_durably(path: &Path, parts: &[&[u8]]) -> io::Result<()> {
    let partial = path.with_added_extension("partial");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
    let written = parts.iter().try_for_each(|part| file.write_all(part)).and_then(|()| file.sync_all());
    // Half a snapshot must not keep a full disk full.
    written.inspect_err(|_| drop(std::fs::remove_file(&partial)))?;
    std::fs::rename(&partial, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// A controller takes no jobs while its disk has less free.
pub const SPARE_DISK_BYTES: u64 = 64 << 20;

/// The bytes that are free for anybody on the file system of `path`. None, if it is out of inodes.
pub fn room(path: &Path) -> io::Result<u64> {
    let facts = nix::sys::statvfs::statvfs(path)?;
    let has_inodes = facts.files() == 0 || facts.files_available() > 16;
    Ok(if has_inodes { facts.blocks_available() * facts.fragment_size() } else { 0 })
}

/// Gives a new directory this mode whatever the umask. One that is there is left as it is.
pub fn make_directory(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    std::fs::DirBuilder::new().mode(mode).create(path)?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode))
}

/// Opens a job's output: always appending, so that those who share the file do not overwrite each other. As in Slurm,
/// missing directories are made.
pub fn open_output(path: &Path, truncate: bool) -> io::Result<File> {
    let open = || {
        File::options().append(true).create(true).custom_flags(if truncate { nix::libc::O_TRUNC } else { 0 }).open(path)
    };
    match (open(), path.parent()) {
        (Err(error), Some(directory)) if error.kind() == io::ErrorKind::NotFound => {
            std::fs::create_dir_all(directory).and_then(|()| open())
        }
        (opened, _) => opened,
    }
}

/// A path to an open file, which nobody can redirect.
pub fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A socket's address holds 108 bytes, so it is reached through its open directory.
fn with_short_path<T>(directory: &Path, name: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let directory = File::options().read(true).custom_flags(nix::libc::O_PATH).open(directory)?;
    action(&path_of(&directory).join(name))
}

pub fn connect(directory: &Path, name: &str) -> io::Result<UnixStream> {
    with_short_path(directory, name, |path| UnixStream::connect(path))
}

/// The caller holds its role's lock, so a socket that is there is a dead one's. It is replaced all at once, because
/// clients take a missing socket for a cluster that was stopped, and do not wait.
pub fn listen(directory: &Path, name: &str, mode: u32) -> io::Result<UnixListener> {
    let partial = format!("{name}.new");
    let _ = std::fs::remove_file(directory.join(&partial));
    let listener = with_short_path(directory, &partial, |path| UnixListener::bind(path))?;
    listener.set_nonblocking(true)?;
    std::fs::set_permissions(directory.join(&partial), std::fs::Permissions::from_mode(mode))?;
    std::fs::rename(directory.join(partial), directory.join(name))?;
    Ok(listener)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_is_never_missing_while_it_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let replace = || drop(listen(directory.path(), "socket", 0o666).unwrap());
        replace();
        std::thread::scope(|scope| {
            let replacing = scope.spawn(|| (0..2000).for_each(|_| replace()));
            while !replacing.is_finished() {
                assert_eq!(directory.path().join("socket").metadata().unwrap().permissions().mode() & 0o777, 0o666);
            }
        });
    }
}
