//! Work on a copy of this process's memory as it is now, while the process goes on changing its own.

use std::{
    io::{self, PipeReader, Read, Write},
    os::fd::AsRawFd,
};

use nix::{
    libc,
    sys::wait::{WaitStatus, waitpid},
    unistd::{ForkResult, Pid, fork},
};

pub struct Aside(Pid, PipeReader);

impl Aside {
    /// # Safety
    ///
    /// `make` runs in a fork, without the other threads. It may allocate, but must take no other lock.
    pub unsafe fn begin<T: AsRef<[u8]>>(make: impl FnOnce() -> T) -> io::Result<Self> {
        let (reader, mut writer) = io::pipe()?;
        // SAFETY: the child runs only `make` and system calls, and never returns.
        unsafe {
            if let ForkResult::Parent { child } = fork()? {
                return Ok(Self(child, reader));
            }
            // A connection that stayed open here would outlive the parent's death.
            let own = writer.as_raw_fd();
            libc::syscall(libc::SYS_close_range, 3, own - 1, 0);
            libc::syscall(libc::SYS_close_range, own + 1, u32::MAX, 0);
            libc::nice(5);
            let made = std::panic::catch_unwind(std::panic::AssertUnwindSafe(make));
            libc::_exit(made.map_or(1, |made| writer.write_all(made.as_ref()).is_err().into()))
        }
    }

    /// Blocks until the bytes are made.
    pub fn finish(mut self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.1.read_to_end(&mut bytes);
        drop(self.1);
        match waitpid(self.0, None)? {
            WaitStatus::Exited(_, 0) => read.map(|_| bytes),
            other => Err(io::Error::other(format!("the process that was making it ended as {other:?}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_sees_memory_as_it_was_and_its_death_is_an_error() {
        let mut memory = vec![1; 1 << 20];
        let aside = unsafe { Aside::begin(|| memory.clone()) }.unwrap();
        memory.fill(2);
        assert!(aside.finish().unwrap() == vec![1; 1 << 20]);
        let killed = unsafe { Aside::begin(|| vec![libc::raise(libc::SIGKILL) as u8]) }.unwrap();
        assert!(killed.finish().unwrap_err().to_string().contains("SIGKILL"));
    }
}
