//! The batch scripts in a node's spool. A user's equal scripts share one file.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, fchown},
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

    pub fn remove_all_but(&mut self, used: &HashSet<&str>) {
        self.written.retain(|name| used.contains(name.as_str()));
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if !entry.file_name().to_str().is_some_and(|name| used.contains(name)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
