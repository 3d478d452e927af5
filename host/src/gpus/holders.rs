//! Which steps have each GPU, and which of its clocks they have locked. It is kept in files, because several
//! nodes on one machine may have the same GPU, and because a lock must outlast the daemon that set it.

use std::{fs, io, path::PathBuf};

use muster_schemas::{
    codec,
    directory::ClusterDir,
    gres::Frequency,
    ids::{Name, StepKey},
};

use super::Handle;

/// Each is a file `UUID/JOB,ATTEMPT,STEP,NODE`, with the encoded [`Frequency`] that the step has set.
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
        fs::create_dir_all(&directory)?;
        fs::write(directory.join(self.name(key)), codec::encode(locks))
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

    /// The clocks go back to what the remaining steps have set, if anything. If that fails, the file stays for a later try.
    fn remove(&self, is_gone: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        let locks = |holders: &[(String, PathBuf)]| {
            let each = holders.iter().filter_map(|(_, path)| codec::decode(&fs::read(path).ok()?).ok());
            each.fold(Frequency::default(), Frequency::or)
        };
        let of_gpu = |gpu: &Handle| {
            let (gone, staying): (Vec<_>, Vec<_>) = self.of(gpu).partition(|(name, _)| is_gone(name));
            let undone = locks(&gone);
            if undone.sets_any() {
                gpu.reset_clocks(undone.graphics.is_some(), undone.memory.is_some())?;
                // If it refuses now, it refused those steps too, and they have said so.
                let _ = Some(locks(&staying)).filter(Frequency::sets_any).map(|kept| gpu.lock_clocks(&kept));
            }
            anyhow::Ok(gone.iter().try_for_each(|(_, path)| fs::remove_file(path))?)
        };
        super::all().iter().map(of_gpu).fold(Ok(()), Result::and)
    }
}
