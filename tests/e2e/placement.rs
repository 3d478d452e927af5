//! Which nodes and CPUs a job is given.

use crate::harness::Cluster;

fn labelled() -> Cluster {
    let nodes = [("a", "x,r1"), ("b", "r2"), ("c", "x,r2"), ("d", "x,y,r2")];
    let lines = nodes.map(|(name, labels)| format!("--set 'NodeName={name} CPUs=4 RealMemory=4000 Features={labels}'"));
    Cluster::shaped(None, &format!("--nodes 1 --cpus 1 --mem 1000 {}", lines.join(" ")))
}

#[test]
fn constraints_preferences_and_counts_choose_the_nodes() {
    let cluster = labelled();
    for (options, nodes) in [
        ("-N2 -C '[r1|r2]'", "b,c"),
        ("-C '[r1*1&y*1]'", "a,d"),
        ("-N3 -C 'y*1'", "n1,a,d"),
        ("-N2 -C x --contiguous", "c,d"),
        ("--prefer y", "d"),
        ("-N2 --prefer y -C r2", "b,c"),
        ("-N1,2,4 -C x", "a,c"),
        ("-N1-3 -n6 --use-min-nodes -C r2", "b,c"),
    ] {
        assert_eq!(
            cluster.ok(&format!("salloc -Q {options} scontrol show hostnames | paste -sd,")),
            nodes,
            "{options}"
        );
    }
    cluster.fails("sbatch -N3 -C x --contiguous --wrap true", "not available");
}

#[test]
fn ranks_follow_an_arbitrary_list_or_are_packed() {
    let cluster = labelled();
    let ranks = |srun: &str| cluster.ok(&format!("{srun} -l printenv SLURMD_NODENAME | sort | cut -c4- | xargs"));
    assert_eq!(ranks("srun -m arbitrary -w c,a,c"), "c a c");
    cluster.write("hosts", "b\r\nb\r\na\r\n");
    assert_eq!(ranks("SLURM_HOSTFILE=hosts srun"), "b b a");
    assert_eq!(ranks("salloc -Q -m arbitrary -w d,b,d srun"), "d b d");
    assert_eq!(ranks("salloc -Q -w a,b -n8 srun -n5 -m block,pack"), "a a a a b");
}

#[test]
fn cores_are_given_whole_and_threads_can_be_left_idle() {
    let node = "'NodeName=n[1-1] Sockets=2 CoresPerSocket=2 ThreadsPerCore=2 RealMemory=8000'";
    let cluster = Cluster::shaped(
        None,
        &format!("--nodes 1 --cpus 8 --mem 8000 --set {node} SelectTypeParameters=CR_Core_Memory"),
    );
    for (options, cpus) in [
        ("-n1", "2"),
        ("-n3", "4"),
        ("-n3 --hint=nomultithread", "3"),
        ("-n2 --ntasks-per-core=1", "4"),
        ("-N1 -B 2:2", "4"),
    ] {
        assert_eq!(cluster.ok(&format!("salloc -Q {options} printenv SLURM_JOB_CPUS_PER_NODE")), cpus, "{options}");
    }
    let held = |options| cluster.ok(&format!("salloc -Q {options} sh -c 'squeue -hj $SLURM_JOB_ID -O tres-alloc:50'"));
    assert_eq!(held("--mem-per-cpu=300"), "cpu=2,mem=600M,node=1,billing=2");
    assert_eq!(held("-n3 --mem-per-cpu=300 --hint=nomultithread"), "cpu=6,mem=900M,node=1,billing=6");
    cluster.fails("sbatch -n5 --threads-per-core=1 --wrap true", "not available");
}

#[test]
fn partitions_share_cpus_bound_them_and_keep_jobs_out() {
    let cluster = Cluster::shaped(None, "--nodes 1 --cpus 2 --mem 2000");
    cluster.ok("scontrol update partition=main OverSubscribe=YES:2; sbatch -a 1-3 -s -c2 --mem=10 --wrap 'sleep 1000'");
    cluster.await_output("squeue -h -o %t%h | xargs", "PDYES RYES RYES");
    cluster.ok("scancel 1; scontrol update partition=main OverSubscribe=NO MaxCPUsPerNode=1");
    cluster.drain();
    cluster.ok("sbatch -a 1-2 -s --wrap 'sleep 1000'");
    cluster.await_output("squeue -h -o %t | xargs", "PD R");
    cluster
        .ok("scancel --me; scontrol update partition=main MaxCPUsPerNode=UNLIMITED MaxMemPerCPU=100 DenyAccounts=bad");
    assert_eq!(cluster.ok("srun --mem-per-cpu=150 printenv SLURM_CPUS_ON_NODE"), "2");
    cluster.fails("srun -A bad true", "account not permitted");
    cluster.ok("scontrol create partition=old state=drain alternate=main maxmempernode=50");
    assert_eq!(cluster.ok("srun -p old --mem=100 printenv SLURM_JOB_PARTITION"), "main");
    cluster
        .fails("scontrol update partition=old state=up nodes=n1; srun -p old --mem=100 true", "MaxMemPerNode is 50M");
}

#[test]
fn a_node_can_be_kept_for_one_user_and_jobs_from_the_eyes_of_others() {
    crate::needs_root!();
    let cluster = Cluster::with("--set PrivateData=jobs");
    let other = |script: &str| cluster.run_as(crate::harness::NOBODY, script).out;
    cluster.ok("sbatch --exclusive=user --wrap 'sleep 1000'; scontrol create partition=secret hidden=yes");
    assert_eq!(cluster.ok("srun printenv SLURMD_NODENAME"), "n1");
    assert_eq!(other("srun printenv SLURMD_NODENAME"), "n2");
    assert_eq!(
        other("squeue -h -tall -o %i; sacct -anXP -o jobid; sinfo -h -o %R; sinfo -ah -o %R"),
        "3\n3\nmain\nmain\nsecret"
    );
}

#[test]
fn a_job_that_survives_a_node_goes_on_without_it() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -N2 --no-kill --wrap 'sleep 300'; scontrol update nodename=n2 state=down reason=test");
    assert_eq!(cluster.ok("squeue -h -o '%t %N'; srun --jobid 1 printenv SLURMD_NODENAME"), "R n1\nn1");
    assert_eq!(cluster.ok("scontrol update nodename=n2 reason=other; sinfo -h -t '~mix+down' -o '%N %E'"), "n2 other");
    cluster.fails("scontrol update job=1 endtime=2020-01-01", "Invalid time");
    cluster.fails("scontrol suspend 1; srun -I --jobid 1 true", "busy");
}
