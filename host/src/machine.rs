//! This machine's name, size and ports.

use anyhow::Result;
use muster_schemas::text::size::MIB;
use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use procfs::{Current, Meminfo, net::TcpState};

/// Without its domain.
pub fn host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().into()
}

/// The kernel's numbers for the CPUs that this process may use.
pub fn cpus() -> Result<Vec<u32>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).map(|cpu| cpu as u32).collect())
}

/// In all, and available now.
pub fn memory_mb() -> Result<(u64, u64)> {
    let memory = Meminfo::current()?;
    Ok((memory.mem_total / MIB, memory.mem_available.unwrap_or(memory.mem_free) / MIB))
}

pub fn own_uid() -> u32 {
    nix::unistd::geteuid().as_raw()
}

/// Whether this user listens on the TCP port, and no other user has accepted a connection on it.
pub fn is_own_port(port: u16) -> bool {
    let me = own_uid();
    let sockets = procfs::net::tcp().unwrap_or_default();
    // One that has not been accepted yet belongs to nobody, and has no inode.
    let mut owned = sockets.iter().filter(|socket| socket.local_address.port() == port && socket.inode != 0);
    owned.clone().any(|socket| socket.state == TcpState::Listen) && owned.all(|socket| socket.uid == me)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_port_is_ours_only_while_we_listen_on_it() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        assert!(super::is_own_port(port));
        drop(listener);
        assert!(!super::is_own_port(port));
    }
}
