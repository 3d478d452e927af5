//! `scontrol`'s changes, and a site's own `slurm.conf`.

use crate::{
    harness::{Cluster, DAEMON, NOBODY},
    needs_root,
};

#[test]
fn a_change_by_command_lasts_until_the_file_changes_that_setting() {
    let cluster = Cluster::start();
    let partitions = "sinfo -h -o '%P %l %s %N'";
    cluster.ok("scontrol update PartitionName=main MaxTime=10 MaxNodes=1; scontrol create PartitionName=extra Nodes=n2
                scontrol update NodeName=n2 Features=fast; muster down cluster; muster up cluster --set KillWait=3");
    assert_eq!(cluster.ok(partitions), "main* 10:00 1-1 n[1-2]\nextra infinite 1-infinite n2");
    cluster.ok("muster up cluster --set 'PartitionName=main Nodes=ALL Default=YES MaxTime=20'; sbatch -H -p extra -C fast --wrap true");
    cluster.fails("scontrol delete PartitionName=extra", "in use by job 1");
    cluster.fails("scontrol update PartitionName=main Nodes=n7", "n7");
    assert_eq!(
        cluster.ok(&format!("scancel 1; scontrol delete PartitionName=extra; {partitions}")),
        "main* 20:00 1-1 n[1-2]"
    );
}

#[test]
fn a_pending_job_can_be_resized_and_a_running_one_given_time() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -H -t10 --wrap 'sleep 300'; scontrol update job 1 NumNodes=2 NumTasks=4 CPUsPerTask=2 MinMemoryNode=1G Account=lab");
    cluster.fails("scontrol update JobId=1 MinMemoryNode=1T", "Requested node configuration is not available");
    assert_eq!(
        cluster.ok("scontrol release 1; scontrol update JobId=1 TimeLimit=+5; squeue -h -o '%t %D %C %m %a %l'"),
        "R 2 8 1G lab 15:00"
    );
    cluster.fails("scontrol update JobId=1 NumTasks=1", "no longer pending");
}

#[test]
fn a_node_that_is_set_down_fails_the_jobs_that_need_it() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -N2 --no-requeue --wrap 'sleep 300'; sbatch -N2 --no-kill --wrap 'sleep 300'; scontrol update NodeName=n2 State=DOWN Reason=smoke");
    cluster.await_output("sacct -nPX -o State; sinfo -h -t down -o %N", "NODE_FAIL\nRUNNING\nn2");
}

#[test]
fn partitions_admit_only_their_groups() {
    needs_root!();
    let cluster = Cluster::with(
        "--set 'PartitionName=staff Nodes=ALL AllowGroups=daemon' --set 'PartitionName=admin Nodes=ALL RootOnly=YES'",
    );
    assert_eq!(cluster.run_as(DAEMON, "srun -p admin,staff printenv SLURM_JOB_PARTITION").out, "staff");
    for script in [
        "srun -p staff true",
        "srun -p admin true",
        "scontrol update JobId=$(sbatch --parsable -H --wrap true) Partition=staff",
    ] {
        assert!(cluster.run_as(NOBODY, script).err.contains("not permitted to use this partition"), "{script}");
    }
}

#[test]
fn a_sites_file_loads_and_check_names_what_does_not() {
    let cluster = Cluster::unborn(None);
    let site = "ClusterName=Site\nSlurmctldHost=head\nSlurmUser=slurm\nSelectTypeParameters=CR_Core_Memory\nDefMemPerCPU=100\n\
                NodeName=DEFAULT CPUs=2 RealMemory=1000\nNodeName=a[1-2] Feature=old\nNodeName=b1\n\
                NodeSet=old Feature=old\nPartitionName=p Nodes=old Default=YES\n";
    cluster.write("site.conf", site);
    cluster.write("more.conf", format!("{site}JobSubmitPlugins=lua\nPartitionName=q Nodes=b1 SuspendTime=5\n"));
    assert_eq!(cluster.ok("mkdir -p cluster/etc; cp site.conf cluster/etc/slurm.conf; muster up cluster; srun -N2 printenv SLURM_JOB_NODELIST | uniq"), "a[1-2]");
    let checked = cluster.run("muster check more.conf | awk '$1 != \"honoured\" { print $1, $2 }'");
    assert_eq!(
        (checked.out.as_str(), checked.code),
        (
            "irrelevant SlurmctldHost\nirrelevant SlurmUser\nunsupported JobSubmitPlugins\nunsupported PartitionName=q",
            1
        )
    );
}
