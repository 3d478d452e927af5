//! `muster up`, `env`, `status` and `down`.

use itertools::Itertools;

use crate::harness::{Cluster, NOBODY, is_alive};

#[test]
fn every_role_is_a_process_of_its_own_and_down_stops_them_all() {
    let cluster = Cluster::start();
    let status = cluster.status();
    let roles =
        status["processes"].as_array().unwrap().iter().map(|process| process["role"].as_str().unwrap()).join(" ");
    assert_eq!(roles, "supervisor nats gateway scheduler accounting web node node keeper keeper");
    assert_eq!(status["healthy"], true);
    let pids = cluster.pids("");
    assert_eq!(
        cluster.ok("muster up cluster; eval \"$(muster env cluster)\"; sinfo -h -o '%P %D %c %m %T'"),
        "main* 2 4 4000 idle"
    );
    assert_eq!(cluster.pids(""), pids);

    cluster.ok("muster down cluster");
    assert!(!pids.into_iter().any(is_alive));
    assert_eq!(cluster.run("muster status cluster").code, 1);
    cluster.fails("squeue", "no cluster is running");
    assert_eq!(
        cluster.ok("for group in $(cat cluster/spool/n1/cgroups); do test ! -e $group; done; echo gone"),
        "gone"
    );
}

#[test]
fn down_refuses_while_jobs_run_and_keeps_the_queue() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -N2 --exclusive --wrap 'sleep 300'; sbatch --wrap 'echo later'");
    cluster.fails("muster down cluster", "--cancel");
    cluster.ok("muster down cluster --cancel; test ! -e slurm-2.out; muster up cluster");
    cluster.drain();
    assert_eq!(
        cluster.ok("sacct -nPX -o JobID,State | cut -d' ' -f1; cat slurm-2.out"),
        "1|CANCELLED\n2|COMPLETED\nlater"
    );
}

#[test]
fn an_ordinary_user_runs_a_cluster_beside_another() {
    let (theirs, ours) = (Cluster::shaped(Some(NOBODY), ""), Cluster::start());
    let cpus = theirs.ok("nproc");
    assert_eq!(theirs.ok("sinfo -h -o '%D %c'"), format!("1 {cpus}"));
    assert_eq!(theirs.ok("srun id -u; sbatch --parsable -W --wrap true"), theirs.ok("id -u; echo 2"));
    assert_eq!(ours.ok("sbatch --parsable --wrap true"), "1");
}

#[test]
fn settings_take_effect_on_a_running_cluster() {
    let cluster = Cluster::with("--set KillWait=7 --set KillWait=9 --set MinJobAge=5 --set MinJobAge=");
    assert_eq!(
        cluster.ok("scontrol show config | grep -E '^(KillWait|MinJobAge)' | tr -s ' '"),
        "KillWait = 9 sec\nMinJobAge = 300 sec"
    );
    cluster.ok("muster up cluster --set 'NodeName=big CPUs=9 RealMemory=9000 Feature=fast' --set 'PartitionName=short Nodes=big MaxTime=10'");
    assert_eq!(cluster.ok("srun -p short -C fast -c9 printenv SLURMD_NODENAME"), "big");
    let late = cluster.run("sbatch -p short -t 60 --wrap true; squeue -h -o %r");
    assert!(
        late.err.contains("01:00:00") && late.err.contains("00:10:00") && late.out.ends_with("PartitionTimeLimit"),
        "{late:?}"
    );

    let before = cluster.read("cluster/etc/slurm.conf");
    cluster.fails("muster up cluster --set SuspendProgram=/bin/true", "SuspendProgram");
    cluster.fails("muster up cluster --set ClusterName=other", "ClusterName");
    cluster.fails("muster up cluster --nodes 3", "other nodes");
    assert_eq!(cluster.read("cluster/etc/slurm.conf"), before);
}

#[test]
fn a_directory_may_be_deep_and_have_spaces() {
    let cluster = Cluster::unborn(None);
    let script = "dir=\"$PWD/$(printf 'a b%.0s' {1..60})\"; trap 'muster down \"$dir\"' EXIT; muster up \"$dir\" --nodes 1
                  eval \"$(muster env \"$dir\")\"; sbatch -W -o out --wrap 'env -u SLURM_CONF srun echo found' >/dev/null; cat out";
    assert_eq!(cluster.ok(script), "found");
}
