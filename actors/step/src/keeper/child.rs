//! What happens between `fork` and `exec`. The keeper has one thread, so a child may run any code.

use std::{
    borrow::Cow,
    convert::Infallible,
    ffi::{CStr, CString, OsStr},
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd},
        unix::{ffi::OsStrExt, fs::OpenOptionsExt, net::UnixDatagram, process::CommandExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use muster_host::files::open_output;
use muster_schemas::{codec, text::IndexSet};
use nix::{
    errno::Errno,
    fcntl::OFlag,
    libc,
    sched::{CpuSet, sched_setaffinity},
    sys::signal::{SigHandler, SigSet, Signal, signal},
    unistd::{self, ForkResult, Gid, Pid, Uid},
};
use serde::{Deserialize, Serialize};

use super::{mpi::Access, prolog, shepherd};
use crate::{
    mpi,
    protocol::{Endpoint, PartPlan, TaskPlan},
};

const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";
const COMPLAINT_BYTES: usize = 8192;

/// A line of Muster's own in a job's output, in Slurm's form.
pub fn notice_line(level: &str, text: &str) -> String {
    format!("[{}] {level}: {text}\n", jiff::ZonedDateTime::now().strftime("%Y-%m-%dT%H:%M:%S%.3f"))
}

/// Why a child could not start its task.
#[derive(Serialize, Deserialize)]
pub struct Complaint {
    pub pid: i32,
    pub text: String,
    /// The task's standard error was open by then, and has the text too.
    pub was_shown: bool,
}

pub struct Identity {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Identity {
    pub fn of(plan: &PartPlan) -> Self {
        let owner = &plan.brief.owner;
        Self {
            uid: owner.uid.0.into(),
            gid: owner.gid.into(),
            groups: plan.groups.iter().map(|gid| Gid::from_raw(*gid)).collect(),
        }
    }

    fn assume(&self) -> Result<()> {
        if !unistd::geteuid().is_root() {
            anyhow::ensure!(unistd::geteuid() == self.uid, "this cluster cannot run another user's tasks");
            return Ok(());
        }
        unistd::setgroups(&self.groups)?;
        unistd::setgid(self.gid)?;
        Ok(unistd::setuid(self.uid)?)
    }
}

/// Makes the other tasks wait until the first has emptied the file that they share.
pub struct Gate {
    passage: OwnedFd,
    bar: OwnedFd,
}

impl Gate {
    pub fn if_needed(plan: &PartPlan) -> io::Result<Option<Self>> {
        let truncates = |task: &TaskPlan, wanted| {
            task.streams[1..]
                .iter()
                .any(|stream| matches!(stream, Endpoint::File { truncate, .. } if *truncate == wanted))
        };
        let is_needed =
            matches!(&plan.tasks[..], [first, second, ..] if truncates(first, true) && truncates(second, false));
        let pipe = is_needed.then(|| unistd::pipe2(OFlag::O_CLOEXEC)).transpose()?;
        Ok(pipe.map(|(passage, bar)| Self { passage, bar }))
    }
}

pub struct Start<'a> {
    pub plan: &'a PartPlan,
    pub task: &'a TaskPlan,
    /// The files by which it joins its cgroups. Unset: it gets a shepherd.
    pub doors: Option<Vec<PathBuf>>,
    pub ends: [Option<OwnedFd>; 3],
    pub mpi: Access,
    pub gate: Option<&'a Gate>,
    pub is_first: bool,
    /// It is not the task but its epilog, and has only so long.
    pub epilog_patience: Option<Duration>,
}

pub struct Forker {
    complaints: UnixDatagram,
    /// The children's end of that.
    complain: UnixDatagram,
    null: File,
    /// What the keeper had before it raised its own.
    file_limit: u64,
    /// Found at the start, since an upgrade leaves this process without a path of its own.
    mpi_server: PathBuf,
}

impl Forker {
    pub fn new() -> Result<Self> {
        // Tasks must not inherit what the shell that ran `muster up` ignored.
        for ignored in Signal::iterator().filter(|known| *known != Signal::SIGPIPE) {
            // SAFETY: this installs no handler.
            let _ = unsafe { signal(ignored, SigHandler::SigDfl) };
        }
        let (complaints, complain) = UnixDatagram::pair()?;
        complaints.set_nonblocking(true)?;
        complain.set_nonblocking(true)?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        Ok(Self {
            complaints,
            complain,
            null,
            file_limit: muster_host::roles::raise_file_limit()?,
            mpi_server: muster_host::roles::sibling(mpi::PROGRAM)?,
        })
    }

    pub fn next_complaint(&self) -> Option<Complaint> {
        let mut buffer = [0; COMPLAINT_BYTES];
        let length = self.complaints.recv(&mut buffer).ok()?;
        codec::decode(&buffer[..length]).ok()
    }

    pub fn start(&self, start: Start) -> Result<i32> {
        fork(|| {
            let mut child = Child { forker: self, pid: unistd::getpid().as_raw(), has_streams: false };
            let Err(problem) = child.become_task(&start);
            child.complain(format!("{problem:#}"));
            // Slurm's exit code for a program that cannot be run is the error's number.
            problem.downcast_ref::<ExecError>().map_or(1, |error| error.cause as i32)
        })
    }

    /// Starts an MPI server, with `kept` left open for it.
    pub fn serve_mpi(
        &self,
        identity: &Identity,
        link: BorrowedFd,
        errors: BorrowedFd,
        kept: Vec<RawFd>,
    ) -> Result<i32> {
        fork(|| {
            let become_server = || -> Result<Infallible> {
                [link, errors, errors].iter().enumerate().try_for_each(|(stream, end)| redirect(end, stream))?;
                kept.iter().try_for_each(|fd| bequeath(*fd))?;
                close_all_but(kept);
                unistd::setsid()?;
                SigSet::empty().thread_set_mask()?;
                identity.assume()?;
                // The rest of the daemon's variables are not the user's to read.
                let is_for_libpmix =
                    |name: &OsStr| name == "LD_LIBRARY_PATH" || name.as_bytes().starts_with(b"PMIX_MCA_");
                let variables = std::env::vars_os().filter(|(name, _)| is_for_libpmix(name));
                Err(std::process::Command::new(&self.mpi_server).arg("serve").env_clear().envs(variables).exec().into())
            };
            let Err(problem) = become_server();
            let text = format!("cannot run {}: {problem:#}", self.mpi_server.display());
            let _ = io::stderr().write_all(notice_line("error", &text).as_bytes());
            1
        })
    }

    /// Appends to a user's file from a child that has the user's rights, and only so long.
    pub fn append(&self, identity: &Identity, path: &str, text: &str, patience: Duration) -> Result<i32> {
        fork(|| {
            close_all_but(Vec::new());
            unistd::alarm::set(patience.as_secs() as u32);
            let append = || {
                identity.assume()?;
                anyhow::Ok(
                    File::options()
                        .append(true)
                        .custom_flags(libc::O_NONBLOCK)
                        .open(path)?
                        .write_all(text.as_bytes())?,
                )
            };
            append().is_err().into()
        })
    }
}

/// Runs `child` in a new process, which exits with what it returns.
pub(super) fn fork(child: impl FnOnce() -> i32) -> Result<i32> {
    // SAFETY: the keeper has no other thread whose locks the child could be left holding.
    match unsafe { unistd::fork() }.context("cannot fork")? {
        ForkResult::Parent { child } => Ok(child.as_raw()),
        // SAFETY: this skips the destructors and exit handlers, which are the keeper's.
        ForkResult::Child => unsafe { libc::_exit(child()) },
    }
}

/// A child that hangs on a user's file must not hold other tasks' pipes open.
pub(super) fn close_all_but(mut kept: Vec<RawFd>) {
    kept.sort_unstable();
    let mut first = 3;
    for fd in kept.into_iter().chain([RawFd::MAX]) {
        // SAFETY: the child never returns to the code that owns these descriptors.
        unsafe { libc::syscall(libc::SYS_close_range, first, fd - 1, 0) };
        first = fd.saturating_add(1);
    }
}

fn redirect(from: &impl AsRawFd, stream: usize) -> Result<()> {
    // SAFETY: nothing in the child owns the standard descriptors.
    Errno::result(unsafe { libc::dup2(from.as_raw_fd(), stream as RawFd) })?;
    Ok(())
}

/// Keeps a descriptor open through `exec`.
fn bequeath(fd: RawFd) -> nix::Result<()> {
    // SAFETY: the request takes a plain number.
    Errno::result(unsafe { libc::fcntl(fd, libc::F_SETFD, 0) }).map(drop)
}

#[derive(Debug, thiserror::Error)]
#[error("execve(): {program}: {}", cause.desc())]
struct ExecError {
    program: String,
    cause: Errno,
}

struct Child<'a> {
    forker: &'a Forker,
    /// As the keeper knows it: that of the shepherd, if there is one.
    pid: i32,
    has_streams: bool,
}

impl Child<'_> {
    fn complain(&self, text: String) {
        let text = muster_schemas::text::without_error_numbers(&text);
        if self.has_streams {
            let _ = io::stderr().write_all(notice_line("error", &text).as_bytes());
        }
        let text = text.chars().take(COMPLAINT_BYTES / 5).collect();
        let _ =
            self.forker.complain.send(&codec::encode(&Complaint { pid: self.pid, text, was_shown: self.has_streams }));
    }

    fn become_task(&mut self, start: &Start) -> Result<Infallible> {
        let Start { plan, task, .. } = start;
        match &start.doors {
            Some(doors) => doors
                .iter()
                .try_for_each(|door| File::options().write(true).open(door)?.write_all(b"0"))
                .context("cannot join a cgroup")?,
            None => shepherd::interpose(plan.waits_for_children)?,
        }
        unistd::setsid()?;
        // SAFETY: this installs no handler.
        unsafe { signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
        SigSet::empty().thread_set_mask()?;
        for (stream, end) in start.ends.iter().enumerate() {
            end.as_ref().map_or_else(|| redirect(&self.forker.null, stream), |end| redirect(end, stream))?;
        }
        let gate = start.gate.map(|gate| if start.is_first { &gate.bar } else { &gate.passage }.as_raw_fd());
        let pmi = start.mpi.socket.as_ref().map(AsRawFd::as_raw_fd);
        close_all_but(gate.into_iter().chain(pmi).chain([self.forker.complain.as_raw_fd()]).collect());
        if task.terminal.is_some() {
            // SAFETY: the request takes a plain number.
            Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) }).context("cannot take the terminal")?;
        }
        task.cpus
            .as_ref()
            .or(plan.cpus.as_ref())
            .into_iter()
            .try_for_each(bind_cpus)
            .context("cannot bind the task to its CPUs")?;
        task.memory_nodes.iter().try_for_each(bind_memory).context("cannot bind the task to its memory")?;
        if plan.is_expendable {
            std::fs::write("/proc/self/oom_score_adj", "1000").context("cannot mark the task for the OOM killer")?;
        }
        Identity::of(plan).assume().context("cannot become the job's user")?;
        plan.umask.map(|mask| nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(mask)));
        if let Some(gate) = start.gate.filter(|_| !start.is_first) {
            // It ends when the first task runs its program.
            File::from(gate.passage.try_clone()?).read_to_end(&mut Vec::new())?;
        }
        self.open_files(task)?;
        if let Some(socket) = pmi {
            redirect(&socket, mpi::PMI_FD as usize)?;
            bequeath(mpi::PMI_FD)?;
        }
        if !task.greeting.is_empty() {
            io::stderr().write_all(task.greeting.replace("[PID]", &format!("[{}]", unistd::getpid())).as_bytes())?;
        }
        if let Err(cause) = unistd::chdir(plan.work_dir.as_str()) {
            self.complain(format!("couldn't chdir to `{}': {}: going to /tmp instead", plan.work_dir, cause.desc()));
            unistd::chdir("/tmp")?;
        }
        [(libc::RLIMIT_NOFILE, self.forker.file_limit)].iter().chain(&plan.limits).for_each(set_soft_limit);
        let own_pid = start.epilog_patience.map_or(format!("SLURM_TASK_PID={}\0", unistd::getpid()), |_| String::new());
        let entries =
            [&plan.environment[..], &task.environment[..], start.mpi.environment.as_bytes(), own_pid.as_bytes()]
                .map(|all| all.split_inclusive(|byte| *byte == 0));
        let mut environment = entries
            .into_iter()
            .flatten()
            .filter_map(|entry| CStr::from_bytes_with_nul(entry).ok())
            .map(Cow::from)
            .collect();
        match start.epilog_patience {
            Some(patience) => _ = unistd::alarm::set(patience.as_secs() as u32),
            None => plan.prologs.iter().try_for_each(|program| prolog::run(program, &mut environment))?,
        }
        execute(plan, task, &environment)
    }

    fn open_files(&mut self, task: &TaskPlan) -> Result<()> {
        for stream in [1, 2, 0].into_iter().filter(|_| task.terminal.is_none()) {
            self.has_streams = stream == 0;
            match &task.streams[stream] {
                Endpoint::File { path, .. } if stream == 0 => {
                    redirect(&File::open(path).with_context(|| format!("Could not open stdin file {path}"))?, stream)?;
                }
                Endpoint::File { path, truncate } => {
                    let name = ["stdin", "stdout", "stderr"][stream];
                    redirect(
                        &open_output(Path::new(path), *truncate)
                            .with_context(|| format!("Could not open {name} file {path}"))?,
                        stream,
                    )?;
                }
                Endpoint::Output => redirect(&io::stdout(), stream)?,
                Endpoint::Null | Endpoint::Client => {}
            }
        }
        self.has_streams = true;
        Ok(())
    }
}

fn bind_cpus(cpus: &IndexSet) -> nix::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|cpu| set.set(cpu as usize))?;
    sched_setaffinity(Pid::from_raw(0), &set)
}

fn bind_memory((nodes, only_preferred): &(IndexSet, bool)) -> nix::Result<()> {
    let mut mask = [0u64; 16];
    for node in nodes.iter() {
        *mask.get_mut(node as usize / 64).ok_or(Errno::EINVAL)? |= 1 << (node % 64);
    }
    let mode = if *only_preferred { libc::MPOL_PREFERRED } else { libc::MPOL_BIND };
    // SAFETY: the kernel reads no more bits than the mask has.
    Errno::result(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), 64 * mask.len()) }).map(drop)
}

/// Up to the node's hard limit.
fn set_soft_limit(&(resource, soft): &(u32, u64)) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls are given a valid structure.
    unsafe {
        if libc::getrlimit(resource, &mut limit) == 0 && limit.rlim_cur != soft {
            limit.rlim_cur = soft.min(limit.rlim_max);
            libc::setrlimit(resource, &limit);
        }
    }
}

fn execute(plan: &PartPlan, task: &TaskPlan, environment: &[Cow<CStr>]) -> Result<Infallible> {
    let arguments: Vec<CString> = task
        .command
        .as_ref()
        .unwrap_or(&plan.command)
        .iter()
        .map(|word| CString::new(&word[..]))
        .collect::<Result<_, _>>()?;
    let program = arguments.first().context("there is no command")?.as_bytes();
    let search = environment.iter().find_map(|entry| entry.to_bytes().strip_prefix(b"PATH=")).unwrap_or(DEFAULT_PATH);
    // Slurm looks in the working directory last.
    let search = if program.contains(&b'/') { Vec::new() } else { search.split(|byte| *byte == b':').collect() };
    let mut cause = Errno::ENOENT;
    for directory in search.into_iter().chain([&b""[..]]) {
        let path = Path::new(OsStr::from_bytes(directory)).join(OsStr::from_bytes(program));
        let Err(error) = unistd::execve(&CString::new(path.as_os_str().as_bytes())?, &arguments, environment);
        if ![Errno::ENOENT, Errno::ENOTDIR].contains(&error) && cause == Errno::ENOENT {
            cause = error;
        }
    }
    let program = String::from_utf8_lossy(program);
    let program = interpreter_of(&program)
        .filter(|_| plan.key.step == muster_schemas::ids::StepId::Batch || cause == Errno::ENOENT)
        .unwrap_or(program.into());
    Err(ExecError { program, cause }.into())
}

/// When a script cannot be run, it is its interpreter that is missing.
fn interpreter_of(script: &str) -> Option<String> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?;
    Some(format!("bad interpreter({})", String::from_utf8_lossy(line).trim_matches(' ').escape_debug()))
}
