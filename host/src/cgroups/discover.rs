//! Finds where this process may make cgroups.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use muster_schemas::node::Containment;
use procfs::process::Process;

use crate::processes::pids_in;

/// In v2 a cgroup may hold processes or hand out controllers, not both. The daemons move here.
const DAEMONS: &str = "muster-daemons";

/// A node's own directory in each hierarchy that it uses. In v2 they are all the same.
pub(super) struct Roots {
    pub containment: Containment,
    pub cpu: PathBuf,
    pub memory: Option<PathBuf>,
    pub cpuset: Option<PathBuf>,
    /// Only in v1.
    pub devices: Option<PathBuf>,
}

/// This process's cgroup for a v1 controller, or its v2 cgroup.
pub(super) fn own(controller: Option<&str>) -> Option<PathBuf> {
    let myself = Process::myself().ok()?;
    let group = myself.cgroups().ok()?.0.into_iter().find(|group| match controller {
        Some(controller) => group.controllers.iter().any(|name| name == controller),
        None => group.hierarchy == 0,
    })?;
    myself.mountinfo().ok()?.into_iter().find_map(|mount| {
        let is_it = match controller {
            Some(controller) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            None => mount.fs_type == "cgroup2",
        };
        let below_mount = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        is_it.then(|| mount.mount_point.join(below_mount))
    })
}

/// Where this is the only process in its v2 cgroup, moves it to a leaf, so that the controllers can
/// be enabled for jobs.
pub fn leave_room_for_jobs() {
    let alone = |own: &PathBuf| !own.ends_with(DAEMONS) && pids_in(own.join("cgroup.procs")).len() == 1;
    if let Some(leaf) = own(None).filter(alone).map(|own| own.join(DAEMONS)) {
        // Without the right to, the node finds out and says so.
        let _ = fs::create_dir_all(&leaf).and_then(|()| fs::write(leaf.join("cgroup.procs"), "0"));
    }
}

pub(super) fn enable(group: &Path, controller: &str) -> io::Result<()> {
    fs::write(group.join("cgroup.subtree_control"), format!("+{controller}"))
}

/// A v1 cpuset starts with no CPUs and no memory nodes.
pub(super) fn inherit_cpuset(group: &Path) -> io::Result<()> {
    // The parent balances these CPUs already, and a group that does makes the kernel replan.
    fs::write(group.join("cpuset.sched_load_balance"), "0")?;
    ["cpuset.mems", "cpuset.cpus"]
        .iter()
        .try_for_each(|file| fs::write(group.join(file), fs::read(group.with_file_name(file))?))
}

impl Roots {
    pub fn make(name: &str) -> Option<Self> {
        Self::make_v1(name).or_else(|| Self::make_v2(name))
    }

    fn make_v1(name: &str) -> Option<Self> {
        let make = |controller| Some(own(Some(controller))?.join(name)).filter(|root| fs::create_dir_all(root).is_ok());
        let memory = make("memory")?;
        let Some(cpu) = make("cpuacct") else {
            let _ = fs::remove_dir(memory);
            return None;
        };
        // Older kernels must be told that a limit covers the groups beneath.
        let _ = fs::write(memory.join("memory.use_hierarchy"), "1");
        let cpuset = make("cpuset").filter(|root| inherit_cpuset(root).is_ok());
        let devices = nix::unistd::geteuid().is_root().then(|| make("devices")).flatten();
        Some(Self { containment: Containment::CgroupV1, cpu, memory: Some(memory), cpuset, devices })
    }

    fn make_v2(name: &str) -> Option<Self> {
        let mut base = own(None)?;
        if base.ends_with(DAEMONS) {
            base.pop();
        }
        let root = base.join(name);
        fs::create_dir_all(&root).ok()?;
        let offered =
            |controller| enable(&base, controller).and_then(|()| enable(&root, controller)).ok().map(|()| root.clone());
        let memory = offered("memory");
        // Beside processes, cpuset alone would turn the tree into a threaded one.
        let cpuset = memory.as_ref().and_then(|_| offered("cpuset"));
        let containment = if memory.is_some() { Containment::CgroupV2 } else { Containment::CgroupV2WithoutMemory };
        Some(Self { containment, cpu: root, memory, cpuset, devices: None })
    }

    pub fn is_v2(&self) -> bool {
        self.containment != Containment::CgroupV1
    }

    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.trees().chain(&self.cpuset).chain(&self.devices)
    }

    /// The distinct hierarchies in which the job, step and task groups are made.
    pub fn trees(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.cpu].into_iter().chain(self.memory.as_ref().filter(|memory| **memory != self.cpu))
    }
}
