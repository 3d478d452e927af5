//! Which steps have each GPU, and which of its clocks they have locked. It is kept in files, because several
//! nodes on one machine may have the same GPU, and because a lock must outlast the daemon that set it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use muster_schemas::{
    directory::ClusterDir,
    gres::Frequency,
    ids::{Name, StepKey},
};

use super::Handle;

const CLOCKS: [&str; 2] = ["graphics", "memory"];

/// Each is a file `UUID/JOB,ATTEMPT,STEP,NODE`, which names the locked clocks.
#[derive(Clone)]
pub struct Holders {
    directory: PathBuf,
    node: Name,
}

impl Holders {
    pub fn new(dir: &ClusterDir, node: &Name) -> Self {
        Self { directory: dir.private_run().join("gpus"), node: node.clone() }
    }

    fn name(&self, StepKey { job, attempt, step }: StepKey) -> String {
        format!("{job},{attempt},{step},{}", self.node)
    }

    fn of(&self, gpu: &Handle) -> impl Iterator<Item = (String, PathBuf)> + use<> {
        let entries = fs::read_dir(self.directory.join(&gpu.gpu.uuid)).into_iter().flatten().flatten();
        entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
    }

    /// `locks` are the clocks that the step is about to set.
    pub fn enter(&self, gpu: &Handle, key: StepKey, locks: &Frequency) -> io::Result<()> {
        let directory = self.directory.join(&gpu.gpu.uuid);
        let words =
            CLOCKS.iter().zip([locks.graphics, locks.memory]).filter_map(|(word, level)| level.and(Some(*word)));
        fs::create_dir_all(&directory)?;
        fs::write(directory.join(self.name(key)), words.collect::<Vec<_>>().join(" "))
    }

    pub fn is_shared(&self, gpu: &Handle, key: StepKey) -> bool {
        let own = format!("{},", key.job);
        self.of(gpu).any(|(name, _)| !name.starts_with(&own))
    }

    pub fn leave(&self, key: StepKey) -> anyhow::Result<()> {
        let own = self.name(key);
        self.remove(|name| name == own)
    }

    /// Of this node's.
    pub fn keep_only(&self, keys: impl Iterator<Item = StepKey>) -> anyhow::Result<()> {
        let kept: std::collections::HashSet<String> = keys.map(|key| self.name(key)).collect();
        self.remove(|name| name.rsplit(',').next() == Some(&self.node) && !kept.contains(name))
    }

    /// A clock is reset when the last step that locked it has gone. If that fails, the file stays for a later try.
    fn remove(&self, is_gone: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let locks = |paths: &[(String, PathBuf)], clock: &str| {
            let has = |path: &Path| fs::read_to_string(path).is_ok_and(|words| words.contains(clock));
            paths.iter().any(|(_, path)| has(path))
        };
        let of_gpu = |gpu: &Handle| {
            let (gone, staying): (Vec<_>, Vec<_>) = self.of(gpu).partition(|(name, _)| is_gone(name));
            let [graphics, memory] = CLOCKS.map(|clock| locks(&gone, clock) && !locks(&staying, clock));
            gpu.reset_clocks(graphics, memory)?;
            anyhow::Ok(gone.iter().try_for_each(|(_, path)| fs::remove_file(path))?)
        };
        super::all().iter().map(of_gpu).fold(Ok(()), Result::and)
    }
}
