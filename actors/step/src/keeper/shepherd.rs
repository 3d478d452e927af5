//! Where there are no cgroups, a subreaper stands between the keeper and each task. Whatever the task
//! starts stays its descendant, so it can be found, counted and killed.

use anyhow::Result;
use muster_host::processes::descendants;
use nix::{
    libc,
    sys::{
        prctl,
        resource::{Resource, setrlimit},
        signal::{SigSet, Signal},
    },
    unistd::{self, ForkResult},
};

use super::child::close_all_but;

/// Forks, and returns only in the child. The parent stays as its shepherd, and ends as it did.
pub fn interpose(waits_for_children: bool) -> Result<()> {
    let keeper = unistd::getppid();
    SigSet::all().thread_block()?;
    prctl::set_child_subreaper(true)?;
    prctl::set_pdeathsig(Signal::SIGCHLD)?;
    // SAFETY: there is only one thread.
    let ForkResult::Parent { child } = (unsafe { unistd::fork() })? else { return Ok(()) };
    close_all_but(Vec::new());
    let mut status = None;
    // SAFETY: the calls get valid pointers or none. `nix` has no real-time signals.
    unsafe {
        let has_children = || waits_for_children && !descendants(unistd::getpid().as_raw()).is_empty();
        while (status.is_none() || has_children()) && unistd::getppid() == keeper {
            match libc::sigwaitinfo(SigSet::all().as_ref(), std::ptr::null_mut()) {
                libc::SIGCHLD | -1 => {}
                signal if status.is_none() => _ = libc::kill(child.as_raw(), signal),
                _ => {}
            }
            let mut word = 0;
            while let pid @ 1.. = libc::waitpid(-1, &mut word, libc::WNOHANG) {
                status = status.or((pid == child.as_raw()).then_some(word));
            }
        }
        loop {
            descendants(unistd::getpid().as_raw()).into_iter().for_each(|pid| _ = libc::kill(pid, libc::SIGKILL));
            if libc::waitpid(-1, std::ptr::null_mut(), 0) < 0 {
                break;
            }
            while libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG) > 0 {}
        }
        let status = status.unwrap_or_default();
        if libc::WIFSIGNALED(status) {
            let signal = libc::WTERMSIG(status);
            let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
            libc::signal(signal, libc::SIG_DFL);
            let _ = SigSet::empty().thread_set_mask();
            libc::raise(signal);
        }
        libc::_exit(libc::WEXITSTATUS(status))
    }
}
