//! Which of a cluster's processes run. Each holds a lock for as long as it lives, and the kernel
//! names the holder, so there is no pid file to go stale.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use muster_schemas::directory::{ClusterDir, Role};
use nix::{
    fcntl::{FcntlArg, fcntl},
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::Signal,
};

fn whole_file() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

/// Takes the role for this process, until the file is closed. Children do not inherit the lock.
pub fn claim(dir: &ClusterDir, role: &Role) -> Result<File> {
    let file = File::create(dir.lock(role)).with_context(|| format!("cannot create {}", dir.lock(role).display()))?;
    if fcntl(&file, FcntlArg::F_SETLK(&whole_file())).is_err() {
        bail!("the {role} of {dir} is already running");
    }
    Ok(file)
}

/// Never ask about one's own role: closing the file would give it up.
pub fn holder(dir: &ClusterDir, role: &Role) -> Option<i32> {
    let mut lock = whole_file();
    fcntl(File::open(dir.lock(role)).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    (lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock.l_pid)
}

/// Every role that has ever run here, in the order of starting.
pub fn known(dir: &ClusterDir) -> io::Result<Vec<Role>> {
    let locks = fs::read_dir(dir.private_run())?.flatten();
    let mut roles: Vec<Role> =
        locks.filter_map(|lock| lock.file_name().to_str()?.strip_suffix(".lock")?.parse().ok()).collect();
    roles.sort();
    Ok(roles)
}

/// A process that is held by a descriptor, so that its id cannot come to mean another.
pub struct Running(OwnedFd);

impl Running {
    pub fn find(dir: &ClusterDir, role: &Role) -> Option<Self> {
        let pid = holder(dir, role)?;
        // SAFETY: the call takes no pointers, and a descriptor that it returns is new.
        let opened = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        let process = (opened >= 0).then(|| Self(unsafe { OwnedFd::from_raw_fd(opened as _) }));
        process.filter(|_| holder(dir, role) == Some(pid))
    }

    pub fn signal(&self, signal: Signal) {
        use std::os::fd::AsRawFd;
        // SAFETY: a null `siginfo` is allowed.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal as i32, 0usize, 0) };
    }

    pub fn stop(self) {
        self.signal(Signal::SIGTERM);
        self.signal(Signal::SIGCONT);
        if !self.wait(Some(Duration::from_secs(15))) {
            self.signal(Signal::SIGKILL);
            self.wait(None);
        }
    }

    /// Says whether it has ended.
    pub fn wait(&self, limit: Option<Duration>) -> bool {
        let timeout = limit.map_or(PollTimeout::NONE, |limit| limit.try_into().unwrap_or(PollTimeout::MAX));
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }
}

/// Has the supervisor or nats-server read its files again. A keeper takes it to restart when it is idle.
pub fn reload(dir: &ClusterDir, role: &Role) {
    Running::find(dir, role).into_iter().for_each(|process| process.signal(Signal::SIGHUP));
}

/// A program that is installed beside the running one.
pub fn sibling(name: &str) -> io::Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

/// Starts the process of a role in a session of its own, writing to its log.
pub fn spawn(dir: &ClusterDir, role: &Role) -> Result<Child> {
    let program = sibling(match role {
        Role::Keeper(_) => "muster-keeper",
        Role::Node(_) => "musterd-node",
        Role::Accounting => "musterd-accounting",
        _ => "musterd",
    })?;
    let log = File::options().append(true).create(true).open(dir.log(role))?;
    let mut command = Command::new(&program);
    command
        .arg(role.to_string())
        .arg(&dir.0)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    // SAFETY: these are bare system calls.
    unsafe {
        command.pre_exec(|| {
            // A pipe that `muster up` inherited must not stay open for the cluster's life.
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            // Nor may a signal that its shell ignored or blocked make the daemon deaf.
            libc::signal(libc::SIGTERM, libc::SIG_DFL);
            nix::sys::signal::SigSet::empty().thread_set_mask()?;
            Ok(nix::unistd::setsid().map(drop)?)
        });
    }
    command.spawn().with_context(|| format!("cannot run {}", program.display()))
}

/// Moves this process to the v2 cgroup that the running daemons have to themselves, as they do under systemd. What it
/// starts from an administrator's shell then belongs to their unit, and not to that login.
pub fn join_daemons(dir: &ClusterDir) {
    let group_of =
        |pid| Some(fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?.strip_prefix("0::")?.trim_end().to_owned());
    let mut groups = known(dir).into_iter().flatten().filter_map(|role| group_of(holder(dir, &role)?));
    if let Some(group) = groups.find(|group| group.ends_with("/muster-daemons")) {
        let _ = fs::write(format!("/sys/fs/cgroup{group}/cgroup.procs"), "0");
    }
}

/// Lets a daemon hold as many descriptors as it may. Returns the limit that it had.
pub fn raise_file_limit() -> Result<u64> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(soft)
}
