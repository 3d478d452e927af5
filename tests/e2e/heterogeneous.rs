//! Jobs whose components ask for different things.

use crate::harness::Cluster;

#[test]
fn components_start_together_share_their_ranks_and_end_with_the_script() {
    let cluster = Cluster::start();
    cluster.write(
        "job",
        "#!/bin/bash\n#SBATCH -n2 -J pair --mem=100 -o out\n#SBATCH hetjob\n#SBATCH -c3\n\
         echo $SLURM_HET_SIZE $SLURM_JOB_ID_HET_GROUP_1 $SLURM_JOB_NODELIST_HET_GROUP_1 $SLURM_MEM_PER_NODE_HET_GROUP_1\n\
         squeue -h -o %i | sort | xargs\n\
         srun --het-group=1 printenv SLURM_CPUS_PER_TASK\n\
         srun -l -n1 echo a : sh -c 'echo $SLURM_JOB_ID $SLURM_NTASKS $SLURMD_NODENAME' | sort\n\
         srun --het-group=0,1 printenv SLURM_PROCID | sort | xargs\nexit 3\n",
    );
    assert_eq!(cluster.run("sbatch -W job").code, 3);
    assert_eq!(cluster.read("out"), "2 2 n2 100\n1+0 1+1\n3\n0: a\n1: 1 2 n2\n0 1 2");
    assert_eq!(cluster.ok("sacct -nPX -j 1 -o jobid,jobname,state,alloccpus"), "1+0|pair|FAILED|2\n1+1|pair|FAILED|3");
    assert_eq!(cluster.sacct("1+1", "jobid"), "1+1\n1+1.0\n1+1.1\n1+1.2");
}

#[test]
fn srun_and_salloc_make_them_too() {
    let cluster = Cluster::start();
    let both =
        "srun -l -n1 true : -n2 sh -c 'until sacct -nX -j 1+0 -o state | grep -q COMPLETED; do :; done; echo last'";
    assert_eq!(cluster.ok(&format!("{both} | sort")), "1: last\n2: last");
    assert_eq!(cluster.ok("salloc -Q -n1 : -n3 srun --het-group=1 printenv SLURM_NTASKS | uniq"), "3");
    cluster.fails("srun -N2 -c4 true : -n1 true", "cannot hold all its components");
    cluster.fails("salloc -n2 srun -n1 true : -n1 true", "has no component 1");
    cluster.drain();
}

#[test]
fn they_are_held_requeued_and_cancelled_whole() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -H -n1 : -n2 --wrap 'sleep 1000'");
    assert_eq!(cluster.fails("scancel 1+1", "individual component"), 60);
    cluster.ok("scontrol release 1");
    let states = "squeue -h -O state:0,restartcnt:0 | xargs";
    cluster.await_output(states, "RUNNING0 RUNNING0");
    cluster.ok("scontrol requeue 1");
    cluster.await_output(states, "RUNNING1 RUNNING1");
    cluster.ok("scancel 1");
    cluster.drain();
}

#[test]
fn each_component_has_its_own_environment_and_output() {
    let cluster = Cluster::start();
    cluster.ok("srun --export=ALL,WHO=one -o first printenv WHO : --export=ALL,WHO=two -o second printenv WHO");
    assert_eq!((cluster.read("first"), cluster.read("second")), ("one".into(), "two".into()));
}
