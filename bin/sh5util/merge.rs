//! Collects a job's node files into one. Each node's profiler hands over its own, so no file system
//! need be shared.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use hdf5_metno::File;
use muster::{locate, say, users};
use muster_bus::client::{CallError, Client};
use muster_profiler::layout;
use muster_schemas::{
    api::{
        Refusal,
        accounting::QueryJobs,
        node::{ListProfiles, ProfilesOf, ReadProfile, RemoveProfile},
        scheduler::Filter,
    },
    ids::{JobId, Name, StepId},
    text::hostlist,
};
use tempfile::NamedTempFile;

use muster::progress;

use crate::Options;

enum Source {
    Nodes(Box<Client>, ProfilesOf),
    /// A user's folder, and the job.
    Folder(PathBuf, JobId),
}

type Parts = BTreeSet<(StepId, Name)>;

impl Source {
    fn find(options: &Options, job: JobId) -> Result<(Self, Parts)> {
        if let Some(directory) = &options.profile_dir {
            let folder = directory.join(options.user.clone().unwrap_or_else(|| users::name_of(users::me())));
            let entries = std::fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
            let part = |name: &str| {
                let (step, node) = name.strip_prefix(&format!("{job}_"))?.strip_suffix(".h5")?.split_once('_')?;
                Some((step.parse().ok()?, node.into()))
            };
            let parts = entries.flatten().filter_map(|entry| part(entry.file_name().to_str()?)).collect();
            return Ok((Self::Folder(folder, job), parts));
        }
        let mut client = locate::connect()?;
        let query =
            QueryJobs { filter: Filter { jobs: vec![job.into()], ..Filter::default() }, ..QueryJobs::default() };
        let record = client.call(&query)?.jobs.into_iter().find(|record| record.id == job).unwrap_or_default();
        let of = ProfilesOf { job, user: options.user.as_ref().unwrap_or(&record.user).as_str().into() };
        let mut parts = Parts::new();
        for node in hostlist::expand(&record.run.node_list)? {
            match client.call(&ListProfiles { node: node.clone(), of: of.clone() }) {
                Err(CallError::Refused(Refusal::Denied)) => {
                    bail!("Access/permission denied: the profiles of job {job} belong to {}", of.user)
                }
                steps => parts.extend(steps?.into_iter().map(|step| (step, node.clone()))),
            }
        }
        Ok((Self::Nodes(client.into(), of), parts))
    }

    fn open(&mut self, (step, node): &(StepId, Name), scratch: &Path) -> Result<File> {
        let (client, of) = match self {
            Self::Folder(folder, job) => return Ok(File::open(folder.join(format!("{job}_{step}_{node}.h5")))?),
            Self::Nodes(client, of) => (client, of),
        };
        let (mut copy, mut offset) = (NamedTempFile::new_in(scratch)?, 0);
        loop {
            let bytes = client.call(&ReadProfile { node: node.clone(), of: of.clone(), step: *step, offset })?;
            if bytes.is_empty() {
                return Ok(File::open(copy.path())?);
            }
            copy.write_all(&bytes)?;
            offset += bytes.len() as u64;
        }
    }

    fn remove(&mut self, (step, node): &(StepId, Name)) -> Result<()> {
        match self {
            Self::Folder(folder, job) => Ok(std::fs::remove_file(folder.join(format!("{job}_{step}_{node}.h5")))?),
            Self::Nodes(client, of) => {
                Ok(client.call(&RemoveProfile { node: node.clone(), of: of.clone(), step: *step })?)
            }
        }
    }
}

/// The node files are removed only once the merged one is whole and on disk.
pub fn run(options: &Options, job: JobId, step: Option<StepId>, output: &Path) -> Result<()> {
    let (mut source, mut parts) = Source::find(options, job)?;
    parts.retain(|(id, node)| {
        step.is_none_or(|step| step == *id) && options.node.as_ref().is_none_or(|name| **name == **node)
    });
    if parts.is_empty() {
        say!("sh5util: No node-step files found for jobid {job}");
        return Ok(());
    }
    say!("sh5util: Merging node-step files into {}", output.display());
    let absolute = std::path::absolute(output)?;
    let directory = absolute.parent().unwrap_or(&absolute);
    let unfinished = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(directory);
    let unfinished = unfinished.with_context(|| format!("cannot write in {}", directory.display()))?;
    let merged = File::create(unfinished.path())?;
    let (steps, bar) = (merged.create_group("Steps")?, progress::bar(parts.len()));
    let mut node_counts: BTreeMap<StepId, usize> = BTreeMap::new();
    for part @ (step, node) in &parts {
        let nodes = group(&steps, &format!("{step}/Nodes"))?;
        let mut copy = || anyhow::Ok(source.open(part, directory)?.group(node)?.copy_to(&nodes, node)?);
        copy().with_context(|| {
            format!("the profile of step {job}.{step} on {node} is damaged or cannot be read; nothing was merged")
        })?;
        options.verbose.then(|| bar.suspend(|| say!("sh5util: merged step {job}.{step} of {node}")));
        *node_counts.entry(*step).or_default() += 1;
        bar.inc(1);
    }
    carry_over(output, job, &merged, &mut node_counts)?;
    layout::set_number(&merged, "Number of Steps", node_counts.len())?;
    for (step, count) in &node_counts {
        let step = steps.group(&step.to_string())?;
        layout::set_number(&step, "Number of Nodes", *count)?;
    }
    merged.flush()?;
    drop((steps, merged));
    unfinished.as_file().sync_all()?;
    unfinished.persist(output).with_context(|| format!("cannot write {}", output.display()))?;
    std::fs::File::open(directory)?.sync_all()?;
    parts.iter().filter(|_| !options.keep_files).try_for_each(|part| source.remove(part))
}

fn group(parent: &hdf5_metno::Group, path: &str) -> Result<hdf5_metno::Group> {
    Ok(parent.group(path).or_else(|_| parent.create_group(path))?)
}

/// An earlier merge of this job may hold the only copy of the steps that had ended by then.
fn carry_over(output: &Path, job: JobId, merged: &File, node_counts: &mut BTreeMap<StepId, usize>) -> Result<()> {
    const MARK: &str = "Job Id";
    layout::set_text(merged, MARK, &job.to_string())?;
    let is_this_jobs = |file: &File| layout::text(file, MARK).is_ok_and(|id| id == job.to_string());
    let Some(earlier) = File::open(output).ok().filter(is_this_jobs) else { return Ok(()) };
    for step in earlier.group("Steps")?.member_names()? {
        let path = format!("Steps/{step}/Nodes");
        let (from, to) = (earlier.group(&path)?, group(merged, &path)?);
        for node in from.member_names()?.iter().filter(|node| !to.link_exists(node)) {
            from.group(node)?.copy_to(&to, node)?;
            *node_counts.entry(step.parse()?).or_default() += 1;
        }
    }
    Ok(())
}
