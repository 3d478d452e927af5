//! One task: its processes, how it ended and what the kernel says that it used.

use muster_host::{cgroups, processes};
use muster_schemas::{
    job::Exit,
    local::{Probe, TaskGroup},
    orders::Reach,
    time::Time,
    usage::TaskUsage,
};
use nix::libc;

/// A child that has been waited for: a task, or an orphan of one.
pub struct Reaped {
    pub pid: i32,
    /// The pid itself if the keeper forked it; for an orphan, its session, which its task leads.
    pub kin: i32,
    exit: Exit,
    usage: TaskUsage,
}

impl Reaped {
    pub fn next(own_io: &processes::OwnIo, is_known: impl Fn(i32) -> bool) -> Option<Self> {
        let microseconds = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
        // SAFETY: all-zero is a valid value of both structures, and the calls only fill them in.
        unsafe {
            let (mut info, mut used): (libc::siginfo_t, libc::rusage) = std::mem::zeroed();
            // First only a look, because its session is known only until it is reaped.
            libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
            let pid = Some(info.si_pid()).filter(|pid| *pid > 0)?;
            let kin = if is_known(pid) { pid } else { libc::getsid(pid) };
            let mut status = 0;
            let (read_bytes, written_bytes) = own_io.of_reaped(|| _ = libc::wait4(pid, &mut status, 0, &mut used));
            let exit = match libc::WIFSIGNALED(status) {
                true => Exit::signal(libc::WTERMSIG(status)),
                false => Exit::code(libc::WEXITSTATUS(status) as u8),
            };
            let usage = TaskUsage {
                cpu_us: microseconds(used.ru_utime) + microseconds(used.ru_stime),
                system_us: microseconds(used.ru_stime),
                rss_bytes: used.ru_maxrss as u64 * 1024,
                major_faults: used.ru_majflt as u64,
                read_bytes,
                written_bytes,
                ..TaskUsage::default()
            };
            Some(Self { pid, kin, exit, usage })
        }
    }
}

pub struct Task {
    pub probe: Probe,
    /// The pid that it had.
    pub session: i32,
    pub exit: Exit,
    pub exited: Time,
    pub oom_kills: u64,
    /// Of the processes reaped so far.
    pub usage: TaskUsage,
}

impl Task {
    pub fn new(rank: u32, pid: i32, cgroup: Option<TaskGroup>) -> Self {
        let probe = Probe { rank, pid: Some(pid), cgroup };
        Self {
            probe,
            session: pid,
            exit: Exit::default(),
            exited: Time::default(),
            oom_kills: 0,
            usage: TaskUsage::default(),
        }
    }

    pub fn has_exited(&self) -> bool {
        self.probe.pid.is_none()
    }

    /// Says whether there was anyone to signal.
    pub fn signal(&self, signal: i32, reach: Reach) -> bool {
        let mut pids = match (reach, &self.probe.cgroup) {
            (Reach::Leader, Some(_)) => Vec::new(),
            // A shepherd passes on what it can catch.
            (Reach::Leader, None) if ![libc::SIGKILL, libc::SIGSTOP].contains(&signal) => Vec::new(),
            (Reach::Leader, None) => processes::members(&self.probe).into_iter().take(1).collect(),
            (Reach::All, _) => processes::members(&self.probe),
        };
        // A child that has only just been forked is in no cgroup yet, and has no children.
        if let Some(pid) =
            self.probe.pid.filter(|pid| !pids.contains(pid) && (self.probe.cgroup.is_some() || pids.is_empty()))
        {
            pids.push(pid);
        }
        // SAFETY: no pointers are involved. `nix` has no real-time signals.
        pids.iter().for_each(|pid| _ = unsafe { libc::kill(*pid, signal) });
        !pids.is_empty()
    }

    /// How the task ended, if this was its first process.
    pub fn note_exit(&mut self, reaped: &Reaped, over_memory: bool) -> Option<Exit> {
        let (total, more) = (&mut self.usage, &reaped.usage);
        total.cpu_us += more.cpu_us;
        total.system_us += more.system_us;
        total.rss_bytes = total.rss_bytes.max(more.rss_bytes);
        total.major_faults += more.major_faults;
        total.read_bytes += more.read_bytes;
        total.written_bytes += more.written_bytes;
        self.probe.pid.take_if(|pid| *pid == reaped.pid)?;
        self.exited = Time::now();
        self.oom_kills = self.probe.cgroup.as_ref().map_or(0, cgroups::oom_kills).max(over_memory.into());
        self.exit = if self.oom_kills > 0 { Exit::OUT_OF_MEMORY } else { reaped.exit };
        Some(self.exit)
    }

    /// Adds the CPU time of the processes that nobody waited for, which only the cgroup has seen,
    /// as user time. Returns the cgroup's count.
    pub fn close_books(&mut self) -> u64 {
        let counted = self.probe.cgroup.as_ref().and_then(cgroups::cpu_us).unwrap_or(0);
        // What the task left behind may have been killed for its memory since.
        self.oom_kills = self.probe.cgroup.as_ref().map_or(0, cgroups::oom_kills).max(self.oom_kills);
        self.usage.cpu_us = self.usage.cpu_us.max(counted);
        counted
    }
}
