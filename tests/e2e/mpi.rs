//! What tasks are offered for MPI, and PMI as a shell can speak it. `tests/clients` has the real libraries.

use crate::{
    harness::{Cluster, NOBODY},
    needs_root,
};

/// Each rank prints what the next has put. Before the barrier it runs its argument.
const RING: &str = r#"#!/bin/bash
ask() { echo "cmd=$*" >&$PMI_FD; read -r reply <&$PMI_FD; }
ask init pmi_version=1 pmi_subversion=1
ask put kvsname=$PMI_JOBID key=of$PMI_RANK value=from $PMI_RANK
eval "$1"
ask barrier_in
ask get kvsname=$PMI_JOBID key=of$(((PMI_RANK + 1) % PMI_SIZE))
echo "$PMI_RANK ${reply#*value=}"
ask finalize
"#;

fn ring(size: usize) -> String {
    (0..size).map(|rank| format!("{rank} from {}", (rank + 1) % size)).collect::<Vec<_>>().join("\n")
}

#[test]
fn a_barrier_spreads_values_down_a_tree_of_nodes() {
    let cluster = Cluster::shaped(None, "--nodes 19 --cpus 2 --mem 1000");
    cluster.write("ring", RING);
    assert_eq!(cluster.ok("srun -N19 -n38 -m cyclic ./ring | sort -n"), ring(38));
    // More than one piece of a letter holds.
    let much = "'for key in {1..40}; do ask put key=$PMI_RANK.$key value=$(printf %060000d 0); done'";
    assert_eq!(cluster.ok(&format!("srun -N2 ./ring {much} | sort -n")), ring(2));
}

#[test]
fn a_barrier_outlasts_the_daemons() {
    let cluster = Cluster::start();
    cluster.write("ring", RING);
    let step =
        cluster.spawn("srun -N2 ./ring '((PMI_RANK)) || until [ -e go ]; do echo >here; sleep 0.05; done' | sort");
    cluster.await_file("here");
    cluster.kill(&["nats", "gateway", "scheduler", "node"]);
    cluster.ok("touch go");
    assert_eq!(step.finish().out, ring(2));
}

#[test]
fn a_world_that_cannot_go_on_is_ended() {
    let cluster = Cluster::start();
    cluster.write("ring", RING);
    for (deed, cause) in [
        ("ask abort exitcode=9", "rank 3 aborted with code 9"),
        ("exit 0", "rank 3 ended without calling MPI_Finalize"),
        ("ask dance", "rank 3: \"cmd=dance\" is no PMI request"),
        ("printf %070000d 0 >&$PMI_FD; sleep 1000", "longer than"),
    ] {
        cluster.fails(&format!("srun -N2 --ntasks-per-node=2 ./ring '((PMI_RANK < 3)) || {{ {deed}; }}'"), cause);
    }
    let late = "((PMI_RANK)) && { ask barrier_in; exit 1; }";
    assert_eq!(cluster.run(&format!("srun -K0 -N2 ./ring '{late}'")).out, "0 from 1");
}

#[test]
fn the_type_decides_what_tasks_are_offered() {
    let cluster = Cluster::with("--set MpiDefault=none");
    let size = "sh -c 'echo ${PMI_SIZE:-no}' | uniq";
    assert_eq!(cluster.ok(&format!("srun -n2 {size}; srun -n2 --mpi=pmi2 {size}")), "no\n2");
    assert_eq!(cluster.ok(&format!("export SLURM_MPI_TYPE=auto; srun -n3 {size}; srun -n1 {size}")), "3\nno");
    assert_eq!(cluster.ok(&format!("srun --mpi=pmi2 srun --mpi=none --overlap {size}")), "no");
    assert!(cluster.ok("srun --mpi=list").contains("\tpmi2"));
    cluster.fails("srun --mpi=lam true", "auto, none, pmi2 or pmix");
    let launcher = "sh -c 'echo $HYDRA_BOOTSTRAP $HYDRA_LAUNCHER_EXTRA_ARGS'";
    let each = format!("srun {launcher}; salloc -Q {launcher}; HYDRA_BOOTSTRAP=ssh srun {launcher}");
    assert_eq!(cluster.ok(&each), "slurm --external-launcher\nslurm --external-launcher\nssh");
}

#[test]
fn the_server_runs_as_the_jobs_user() {
    needs_root!();
    let cluster = Cluster::start();
    cluster.write("ring", RING);
    let script = "srun -N2 ./ring 'echo >here$PMI_RANK; until [ -e go ]; do sleep 0.05; done' | sort";
    std::thread::scope(|scope| {
        let step = scope.spawn(|| cluster.run_as(NOBODY, script));
        cluster.await_file("here0");
        let children = format!("$(cat /proc/{0}/task/{0}/children)", cluster.pids("keeper")[0]);
        let server = format!("for pid in {children}; do grep -q mpi /proc/$pid/comm && stat -c %u /proc/$pid; done");
        cluster.await_output(&server, &NOBODY.to_string());
        cluster.ok("touch go");
        assert_eq!(step.join().unwrap().out, ring(2));
    });
}
