//! The profile files of a node, in `DIR/<user>/<job>_<step>_<node>.h5`.
//!
//! The directory is the user's, who may put anything in it, and this process may be root. So no link
//! is followed, and a file is the daemon's until it is finished: HDF5 never parses what a user wrote.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use muster_host::files::{self, path_of};
use muster_schemas::{
    ids::{JobId, StepId, Uid},
    local::Watch,
    step::Series,
    text::timestamp,
};
use nix::libc::{O_DIRECTORY, O_NOFOLLOW, O_NONBLOCK};

use crate::layout::{self, Row};

/// The user can read it while it grows. A finished one has the other mode.
const GROWING: u32 = 0o644;
const FINISHED: u32 = 0o600;

/// One user's profiles.
pub struct Folder(File);

fn open_plainly(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    options.read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)
}

impl Folder {
    pub fn open(directory: &Path, user: &str) -> io::Result<Self> {
        if user.contains('/') || user.starts_with('.') {
            return Err(io::ErrorKind::NotFound.into());
        }
        File::options().read(true).custom_flags(O_NOFOLLOW | O_DIRECTORY).open(directory.join(user)).map(Self)
    }

    fn create(watch: &Watch) -> Result<Self> {
        let (directory, owner) = (&watch.brief.sampling.directory, &watch.brief.owner);
        files::make_directory(directory, 0o755)?;
        // Several nodes may be at it together.
        let made = files::make_directory(&directory.join(&*owner.user), 0o700);
        let folder = Self::open(directory, &owner.user).or_else(|error| made.and(Err(error)))?;
        if folder.owner()?.0 == nix::unistd::geteuid().as_raw() {
            fchown(&folder.0, Some(owner.uid.0), Some(owner.gid).filter(|_| nix::unistd::geteuid().is_root()))?;
        }
        ensure!(folder.owner()? == owner.uid, "the user's folder belongs to somebody else");
        Ok(folder)
    }

    pub fn owner(&self) -> io::Result<Uid> {
        Ok(Uid(self.0.metadata()?.uid()))
    }

    fn path(&self, job: JobId, step: StepId, node: &str) -> PathBuf {
        path_of(&self.0).join(format!("{job}_{step}_{node}.h5"))
    }

    pub fn steps(&self, job: JobId, node: &str) -> io::Result<Vec<StepId>> {
        let (prefix, suffix) = (format!("{job}_"), format!("_{node}.h5"));
        let step = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(&prefix)?.strip_suffix(&suffix)?.parse().ok()
        };
        Ok(fs::read_dir(path_of(&self.0))?.flatten().filter_map(step).collect())
    }

    /// Only what the folder's owner could read there anyway.
    pub fn read(&self, job: JobId, step: StepId, node: &str, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let file = open_plainly(&self.path(job, step, node), &mut File::options())?;
        let facts = file.metadata()?;
        if !facts.is_file() || (Uid(facts.uid()) != self.owner()? && facts.mode() & 0o777 != GROWING) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        file.read_at(buffer, offset)
    }

    pub fn remove(&self, job: JobId, step: StepId, node: &str) -> io::Result<()> {
        fs::remove_file(self.path(job, step, node))
    }
}

/// The file of one part. HDF5 has it open only during a write, so readers are not locked out and a
/// crash between writes leaves it whole.
pub struct Profile {
    file: File,
    node: String,
}

impl Profile {
    /// Goes on with the file of an earlier process, if the part has one. Nothing, if it is finished.
    pub fn open(watch: &Watch, node: &str) -> Result<Option<Self>> {
        let folder = Folder::create(watch)?;
        let path = folder.path(watch.key.job, watch.key.step, node);
        let earlier = open_plainly(&path, File::options().write(true)).ok().filter(|_| watch.checkpoint.is_some());
        if let Some(file) = earlier {
            let facts = file.metadata()?;
            let is_ours = facts.uid() == nix::unistd::geteuid().as_raw() && facts.is_file() && facts.nlink() == 1;
            return Ok((is_ours && facts.mode() & 0o777 == GROWING).then(|| Self { file, node: node.into() }));
        }
        // An earlier attempt of the job had the same name.
        let _ = fs::remove_file(&path);
        let file = open_plainly(&path, File::options().write(true).create_new(true).mode(GROWING))?;
        file.set_permissions(Permissions::from_mode(GROWING))?;
        let profile = Self { file, node: node.into() };
        profile.describe(watch).inspect_err(|_| drop(fs::remove_file(&path)))?;
        Ok(Some(profile))
    }

    /// The library copes badly with a write that fails halfway, so the room is claimed first.
    fn reserve(&self, bytes: usize) -> Result<()> {
        use nix::{errno::Errno, fcntl::FallocateFlags};
        let end = self.file.metadata()?.len() as i64;
        match nix::fcntl::fallocate(&self.file, FallocateFlags::FALLOC_FL_KEEP_SIZE, end, bytes as i64) {
            Ok(()) | Err(Errno::EOPNOTSUPP) => Ok(()),
            Err(cause) => Err(io::Error::from(cause).into()),
        }
    }

    fn describe(&self, watch: &Watch) -> Result<()> {
        self.reserve(8192 + 1024 * watch.probes.len())?;
        let file = hdf5_metno::File::create(path_of(&self.file))?;
        let node = file.create_group(&self.node)?;
        layout::set_number(&node, "Node Index", watch.brief.node_index as usize)?;
        layout::set_text(&node, "Node Name", &self.node)?;
        layout::set_number(&node, "Number of Tasks", watch.probes.len())?;
        layout::set_number(&node, "CPUs per Task", watch.brief.cpus_per_task as usize)?;
        layout::set_text(
            &node,
            "Start Time",
            &timestamp::format_in_words(watch.started, &jiff::tz::TimeZone::system()),
        )?;
        if watch.brief.sampling.written.contains_key(&Series::Task) {
            let tasks = node.create_group(layout::TASKS)?;
            for probe in &watch.probes {
                layout::create_table(&tasks, &probe.rank.to_string(), Series::Task)?;
            }
        }
        Ok(file.flush()?)
    }

    /// Each table is named by its path below the node's group, and made when it first has rows.
    pub fn append(&self, tables: &[(String, Series, Vec<Row>)]) -> Result<()> {
        self.reserve(tables.iter().map(|(.., rows)| 12_288 + 2 * size_of_val(&rows[..])).sum())?;
        // HDF5 locks the file, and so would give way to a reader's lock. Readers must not cost rows.
        let file = hdf5_metno::File::with_options()
            .with_fapl(|access| access.file_locking(false))
            .open_rw(path_of(&self.file))?;
        let node = file.group(&self.node)?;
        for (name, series, rows) in tables {
            let is_new = *series != Series::Task && !node.link_exists(name);
            let table = if is_new { layout::create_table(&node, name, *series)? } else { node.dataset(name)? };
            layout::append(&table, *series, rows).with_context(|| format!("cannot write {name}"))?;
        }
        Ok(file.flush()?)
    }

    pub fn finish(self, watch: &Watch) -> Result<()> {
        let owner = &watch.brief.owner;
        // This gives back the room that was claimed and not used.
        self.file.set_len(self.file.metadata()?.len())?;
        self.file.set_permissions(Permissions::from_mode(FINISHED))?;
        Ok(fchown(&self.file, Some(owner.uid.0), Some(owner.gid).filter(|_| nix::unistd::geteuid().is_root()))?)
    }
}
