//! How the machine's CPUs are grouped.

use muster_schemas::{step::Domain, text::IndexSet};

/// The CPUs that share a core, socket or NUMA node with this one.
pub fn neighbours(cpu: u32, domain: Domain) -> IndexSet {
    match domain {
        Domain::Core => system_list(&format!("cpu/cpu{cpu}/topology/thread_siblings_list")),
        Domain::Socket => system_list(&format!("cpu/cpu{cpu}/topology/core_siblings_list")),
        Domain::Numa => numa_nodes().map(|(_, cpus)| cpus).find(|cpus| cpus.contains(cpu)).unwrap_or_default(),
    }
}

/// So that consecutive numbers of the scheduler's are the threads of one core.
pub fn by_socket_and_core(mut cpus: Vec<u32>) -> Vec<u32> {
    cpus.sort_by_cached_key(|cpu| [Domain::Socket, Domain::Core].map(|domain| neighbours(*cpu, domain).first()));
    cpus
}

fn system_list(file: &str) -> IndexSet {
    std::fs::read_to_string(format!("/sys/devices/system/{file}"))
        .unwrap_or_default()
        .trim()
        .parse()
        .unwrap_or_default()
}

/// Each with its CPUs.
pub fn numa_nodes() -> impl Iterator<Item = (u32, IndexSet)> {
    let online: Vec<u32> = system_list("node/online").iter().collect();
    online.into_iter().map(move |node| (node, system_list(&format!("node/node{node}/cpulist"))))
}
