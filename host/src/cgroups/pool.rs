//! Hands out the groups of a step, and takes them back.

use std::{
    collections::HashMap,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use cgroups_rs::fs::{cpuset::CpuSetController, memory::MemController};
use muster_schemas::{ids::JobId, local::TaskGroup, node::Containment, text::IndexSet};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{
    devices::{self, DeviceNumber},
    discover::{Roots, enable, inherit_cpuset},
};
use crate::processes::{keyed, pids_in, read_small};

/// What a step's groups must enforce.
pub struct Demands {
    pub job: JobId,
    pub job_memory_bytes: Option<u64>,
    pub step_memory_bytes: Option<u64>,
    pub cpus: Option<IndexSet>,
    pub denied: Vec<DeviceNumber>,
    pub tasks: usize,
}

/// One group, by its path below the roots, with the empty groups that it keeps for reuse.
#[derive(Default)]
struct Group {
    path: PathBuf,
    memory_limit: Option<u64>,
    cpus: Option<IndexSet>,
    denied: Vec<DeviceNumber>,
    cpu_baseline_us: u64,
    spare: Vec<Group>,
}

struct JobGroup {
    group: Group,
    steps: usize,
    /// It holds something of this job's that would count against the next.
    soiled: bool,
}

pub struct StepGroups {
    job: JobId,
    step: Group,
    tasks: Vec<Group>,
    /// In v1, the groups for CPUs and devices that its tasks join as well.
    others: Vec<PathBuf>,
}

pub struct Cgroups {
    roots: Roots,
    top: Group,
    jobs: HashMap<JobId, JobGroup>,
    made: u64,
}

impl Cgroups {
    /// Kills whatever an earlier keeper left in the groups listed in `record`, then makes the
    /// node's own. Nothing, if no cgroup can be had.
    pub fn open(name: &str, record: &Path) -> Result<Option<Self>> {
        fs::read_to_string(record).unwrap_or_default().lines().for_each(|root| destroy(Path::new(root)));
        let Some(roots) = Roots::make(name) else { return Ok(None) };
        let listed: Vec<&[u8]> = roots.all().map(|root| root.as_os_str().as_bytes()).collect();
        fs::write(record, listed.join(&b'\n')).with_context(|| format!("cannot write {}", record.display()))?;
        Ok(Some(Self { roots, top: Group::default(), jobs: HashMap::new(), made: 0 }))
    }

    pub fn containment(&self) -> Containment {
        self.roots.containment
    }

    pub fn guards_devices(&self) -> bool {
        if self.roots.is_v2() { devices::load(&[]).is_ok() } else { self.roots.devices.is_some() }
    }

    /// Kills every process in the node's groups, and removes them.
    pub fn close(self) {
        self.roots.all().for_each(|root| destroy(root));
    }

    pub fn has_spares(&self) -> bool {
        !self.top.spare.is_empty()
    }

    pub fn remove_spares(&mut self) {
        std::mem::take(&mut self.top.spare).iter().for_each(|group| self.remove(group));
    }

    fn remove(&self, group: &Group) {
        self.roots.trees().for_each(|root| drop(remove_tree(&root.join(&group.path))));
    }

    fn child_of(&mut self, parent: &mut Group, is_leaf: bool) -> Result<Group> {
        if let Some(spare) = parent.spare.pop() {
            return Ok(spare);
        }
        self.made += 1;
        let path = parent.path.join(self.made.to_string());
        for directory in self.roots.trees().map(|root| root.join(&path)) {
            fs::create_dir(&directory).with_context(|| format!("cannot make the cgroup {}", directory.display()))?;
        }
        if let Some(directory) = self.roots.memory.as_ref().map(|root| root.join(&path)) {
            // A job at its limit is ended, not left to crawl in swap. The kernel may lack swap.
            let _ = fs::write(
                directory.join(if self.roots.is_v2() { "memory.swap.max" } else { "memory.swappiness" }),
                "0",
            );
            if self.roots.is_v2() && !is_leaf {
                enable(&directory, "memory")?;
                self.roots.cpuset.iter().try_for_each(|_| enable(&directory, "cpuset"))?;
            }
        }
        Ok(Group { path, ..Group::default() })
    }

    fn limit_memory(&self, group: &mut Group, limit: Option<u64>) -> Result<()> {
        if let Some(root) = self.roots.memory.as_ref().filter(|_| group.memory_limit != limit) {
            let controller = MemController::new(root.join(&group.path), root.clone(), self.roots.is_v2());
            controller.set_limit(limit.map_or(-1, |bytes| bytes as i64)).context("cannot set the memory limit")?;
            group.memory_limit = limit;
        }
        Ok(())
    }

    /// In v1 a cpuset is a group apart, shared by all steps that have those CPUs.
    fn confine(&self, step: &mut Group, cpus: &Option<IndexSet>) -> Result<Option<PathBuf>> {
        let Some(root) = &self.roots.cpuset else { return Ok(None) };
        let list = cpus.as_ref().map_or("\n".into(), IndexSet::to_string);
        let set_cpus =
            |group: &Path| CpuSetController::new(group.into(), root.clone(), self.roots.is_v2()).set_cpus(&list);
        if self.roots.is_v2() && step.cpus != *cpus {
            set_cpus(&root.join(&step.path)).context("cannot confine the step to its CPUs")?;
            step.cpus = cpus.clone();
        }
        if self.roots.is_v2() || cpus.is_none() {
            return Ok(None);
        }
        shared_group(root, &list, |group| {
            inherit_cpuset(group)?;
            set_cpus(group).context("cannot confine the step to its CPUs")
        })
        .map(Some)
    }

    fn guard(&self, step: &mut Group, denied: &[DeviceNumber]) -> Result<Option<PathBuf>> {
        const FAILED: &str = "cannot keep the step from other jobs' devices";
        if self.roots.is_v2() && step.denied != denied {
            devices::deny_in_v2(&self.roots.cpu.join(&step.path), denied).context(FAILED)?;
            step.denied = denied.into();
        }
        let root = self.roots.devices.as_ref().filter(|_| !denied.is_empty());
        root.map(|root| {
            shared_group(root, &format!("{denied:?}"), |group| devices::deny_in_v1(group, denied).context(FAILED))
        })
        .transpose()
    }

    pub fn take(&mut self, demands: &Demands) -> Result<StepGroups> {
        let mut job = match self.jobs.remove(&demands.job) {
            Some(job) => job,
            None => {
                let mut top = std::mem::take(&mut self.top);
                let group = self.child_of(&mut top, false);
                self.top = top;
                JobGroup { group: group?, steps: 0, soiled: false }
            }
        };
        let groups = self.take_within(&mut job.group, demands);
        job.steps += usize::from(groups.is_ok());
        job.soiled |= groups.is_err();
        self.put_back(demands.job, job);
        groups
    }

    fn take_within(&mut self, job: &mut Group, demands: &Demands) -> Result<StepGroups> {
        self.limit_memory(job, demands.job_memory_bytes)?;
        let mut step = self.child_of(job, false)?;
        self.limit_memory(&mut step, demands.step_memory_bytes)?;
        let others = [self.confine(&mut step, &demands.cpus)?, self.guard(&mut step, &demands.denied)?];
        let tasks = (0..demands.tasks).map(|_| self.child_of(&mut step, true)).collect::<Result<_>>()?;
        Ok(StepGroups { job: demands.job, step, tasks, others: others.into_iter().flatten().collect() })
    }

    fn put_back(&mut self, id: JobId, job: JobGroup) {
        match job {
            JobGroup { steps: 0, soiled: true, group } => self.remove(&group),
            JobGroup { steps: 0, group, .. } => self.top.spare.push(group),
            job => drop(self.jobs.insert(id, job)),
        }
    }

    /// The groups are empty, and their tasks used this much CPU time. No figure is carried into the
    /// next step: groups that have seen an OOM kill or still own shared memory are not used again.
    pub fn give_back(&mut self, groups: StepGroups, cpu_us: impl Iterator<Item = u64>, had_oom_kill: bool) {
        let StepGroups { job: id, mut step, tasks, .. } = groups;
        let Some(mut job) = self.jobs.remove(&id) else { return };
        let stat = self.roots.memory.as_ref().and_then(|root| read_small(root.join(&step.path).join("memory.stat")));
        let shared = stat.and_then(|stat| keyed(&stat, if self.roots.is_v2() { "shmem" } else { "total_shmem" }));
        if had_oom_kill || shared.is_some_and(|bytes| bytes > 0) {
            job.soiled = true;
            self.remove(&step);
        } else {
            step.spare.extend(
                tasks
                    .into_iter()
                    .zip(cpu_us)
                    .map(|(task, used)| Group { cpu_baseline_us: task.cpu_baseline_us + used, ..task }),
            );
            job.group.spare.push(step);
        }
        job.steps -= 1;
        self.put_back(id, job);
    }

    pub fn task_group(&self, groups: &StepGroups, task: usize) -> TaskGroup {
        let Group { path, cpu_baseline_us, .. } = &groups.tasks[task];
        let memory = self.roots.memory.as_ref().map(|root| root.join(path));
        TaskGroup {
            is_v2: self.roots.is_v2(),
            cpu: self.roots.cpu.join(path),
            memory,
            cpu_baseline_us: *cpu_baseline_us,
        }
    }

    /// The files to which a new task writes `0`. In v1 that is `tasks`: moving a whole process, or
    /// another one, waits for an RCU grace period of about 10 ms.
    pub fn doors(&self, groups: &StepGroups, task: usize) -> Vec<PathBuf> {
        let file = if self.roots.is_v2() { "cgroup.procs" } else { "tasks" };
        let directories =
            self.roots.trees().map(|root| root.join(&groups.tasks[task].path)).chain(groups.others.clone());
        directories.map(|directory| directory.join(file)).collect()
    }
}

/// One that is named after its settings, and set up by the first step that has those.
fn shared_group(root: &Path, settings: &str, set_up: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let group = root.join(&muster_schemas::ids::Digest::of(settings.as_bytes()).to_string()[..16]);
    if fs::create_dir(&group).is_ok() {
        set_up(&group).inspect_err(|_| _ = fs::remove_dir(&group))?;
    }
    Ok(group)
}

/// Kills what is in the groups, which makes removing them fail for a moment.
fn remove_tree(directory: &Path) -> std::io::Result<()> {
    let children = fs::read_dir(directory)?.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.for_each(|child| drop(remove_tree(&child.path())));
    for pid in pids_in(directory.join("cgroup.procs")) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    fs::remove_dir(directory)
}

fn destroy(root: &Path) {
    let deadline = Instant::now() + Duration::from_secs(10);
    while remove_tree(root).is_err_and(|error| error.kind() == std::io::ErrorKind::ResourceBusy)
        && Instant::now() < deadline
    {
        std::thread::sleep(Duration::from_millis(5));
    }
}
