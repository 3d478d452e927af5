//! The scripts, node files and temporary directories in a node's spool. A user's equal files share one.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown, lchown},
    path::PathBuf,
};

use muster_schemas::{ids::Digest, job::Owner};

pub struct Scripts {
    directory: PathBuf,
    written: HashSet<String>,
}

impl Scripts {
    pub fn open(directory: PathBuf) -> io::Result<Self> {
        muster_host::files::make_directory(&directory, 0o711)?;
        Ok(Self { directory, written: HashSet::new() })
    }

    pub fn name(owner: &Owner, digest: Digest) -> String {
        format!("{}-{digest}", owner.uid)
    }

    /// A file that only its owner can read and run.
    pub fn provide(&mut self, name: &str, owner: &Owner, script: &[u8]) -> io::Result<PathBuf> {
        let path = self.directory.join(name);
        if !self.written.contains(name) {
            // A job from before this process started may be running a file of that name.
            let partial = self.directory.join("partial");
            let _ = fs::remove_file(&partial);
            let mut file = File::options().write(true).create_new(true).mode(0o500).open(&partial)?;
            file.write_all(script)?;
            fchown(&file, Some(owner.uid.0), None)?;
            fs::rename(partial, &path)?;
            self.written.insert(name.into());
        }
        Ok(path)
    }

    /// One that only its owner can use.
    pub fn provide_directory(&mut self, name: &str, owner: &Owner) -> io::Result<PathBuf> {
        let path = self.directory.join(name);
        match fs::DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(path),
            made => made.and_then(|()| lchown(&path, Some(owner.uid.0), None)).map(|()| path),
        }
    }

    pub fn remove_all_but(&mut self, used: &HashSet<&str>) {
        self.written.retain(|name| used.contains(name.as_str()));
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        let unused = entries.filter(|entry| !entry.file_name().to_str().is_some_and(|name| used.contains(name)));
        let directories = unused.map(|entry| entry.path()).filter(|path| fs::remove_file(path).is_err());
        // A large one takes long to remove, so it is only moved aside here, where no later step can find it.
        let moved = |path: PathBuf| Some(path.with_extension("old")).filter(|aside| fs::rename(&path, aside).is_ok());
        let aside: Vec<PathBuf> = directories.filter_map(moved).collect();
        if !aside.is_empty() {
            std::thread::spawn(|| aside.into_iter().for_each(|path| drop(fs::remove_dir_all(path))));
        }
    }
}
