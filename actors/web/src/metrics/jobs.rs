//! The series of a group of jobs: the cluster's, a user's, an account's or a partition's.

use muster_schemas::{
    api::metrics::Tally,
    job::JobState::{self, *},
    quota::GPU,
};

use super::{Exposition, Rows};

const STATES: [(&str, JobState); 12] = [
    ("pending", Pending),
    ("running", Running),
    ("suspended", Suspended),
    ("completing", Completing),
    ("completed", Completed),
    ("cancelled", Cancelled),
    ("failed", Failed),
    ("timeout", Timeout),
    ("deadline", Deadline),
    ("node_failed", NodeFail),
    ("outofmemory", OutOfMemory),
    ("preempted", Preempted),
];
/// Slurm's states that no job of Muster's is ever in.
const NEVER: &str = "bootfail fed_requeued resizing revoked signaling stageout expediting powerup_node";

fn count(tally: &Tally, is_meant: impl Fn(JobState) -> bool) -> u64 {
    JobState::NAMES.iter().zip(tally.states).filter(|((state, ..), _)| is_meant(*state)).map(|(_, count)| count).sum()
}

pub fn write(page: &mut Exposition, prefix: &str, rows: &Rows<Tally>) {
    let mut series = |name: &str, help: &str, value: &dyn Fn(&Tally) -> u64| {
        page.gauges(&format!("{prefix}_jobs{name}"), help, rows, value);
    };
    match prefix {
        "slurm_partition" => series("", "Jobs that have not ended", &|tally| count(tally, |state| !state.is_final())),
        _ => series("", "Jobs in the scheduler's memory", &|tally| count(tally, |_| true)),
    }
    for (name, state) in STATES {
        series(&format!("_{name}"), &format!("Jobs in the state {}", state.name()), &|tally| {
            tally.states[state as usize]
        });
    }
    NEVER.split(' ').for_each(|name| series(&format!("_{name}"), "Jobs in a state that Muster does not have", &|_| 0));
    series("_hold", "Pending jobs that are held", &|tally| tally.held);
    series("_configuring", "Running jobs that wait for a prolog", &|tally| tally.configuring);
    series("_requeued", "Completing jobs that will be pending again", &|tally| tally.requeuing);
    series("_started", "Jobs that are no longer pending", &|tally| count(tally, |state| state != Pending));
    series("_finished", "Jobs that have ended", &|tally| count(tally, JobState::is_final));
    series("_cpus_alloc", "CPUs of running and suspended jobs", &|tally| tally.allocated.cpus);
    series("_gpus_alloc", "GPUs of running and suspended jobs", &|tally| tally.allocated.get(GPU));
    series("_memory_alloc", "MiB of memory of running and suspended jobs", &|tally| tally.allocated.memory_mb);
    series("_nodes_alloc", "Distinct nodes of running and suspended jobs", &|tally| tally.nodes);
}
