//! Generic resources, and GPUs that are only placeholders or device files.

use crate::{harness::*, needs_root};

const SHOW: &str = "#!/bin/sh\necho $SLURM_PROCID@$SLURMD_NODENAME:$SLURM_CPUS_ON_NODE:${CUDA_VISIBLE_DEVICES-none}\n";

/// Both nodes have two GPUs of each of two types, in halves.
fn typed(settings: &str) -> Cluster {
    let cluster = Cluster::unborn(None);
    cluster.ok("mkdir -p cluster/etc; echo AutoDetect=off >cluster/etc/gres.conf");
    let nodes = "NodeName=n[1-2] NodeAddr=localhost CPUs=8 RealMemory=8000 Gres=gpu:a100:2,gpu:t4:2,shard:8,bw:2K";
    cluster.ok(&format!("muster up cluster --nodes 2 --set '{nodes}' {settings}"));
    cluster.write("show", SHOW);
    cluster
}

#[test]
fn each_way_of_asking_gives_the_right_gpus() {
    let cluster = typed("");
    for (options, expected) in [
        ("", "0@n1:1:none"),
        ("-G0", "0@n1:1:none"),
        ("--gres=gpu:t4:1", "0@n1:1:2"),
        ("--gpus-per-node=a100:1,t4:1 -N2", "0@n1:1:0,2 1@n2:1:0,2"),
        ("-G6", "0@n1:1:0,1,2 1@n2:1:0,1,2"),
        ("-G t4:3 -n3", "0@n1:2:2,3 1@n1:2:2,3 2@n2:1:2"),
        ("-n3 --gpus-per-task=1", "0@n1:3:0 1@n1:3:1 2@n1:3:2"),
        ("-G4 --gpus-per-task=2", "0@n1:2:0,1 1@n1:2:2,3"),
        ("-n4 --ntasks-per-gpu=2", "0@n1:4:0 1@n1:4:0 2@n1:4:1 3@n1:4:1"),
        ("--gres=gpu:2 --ntasks-per-gpu=1", "0@n1:2:0 1@n1:2:1"),
        ("-G2 --cpus-per-gpu=3", "0@n1:6:0,1"),
        ("--gres=gpu:2 --cpus-per-gpu=2", "0@n1:4:0,1"),
        ("-n2 --gres=gpu:3 --gpu-bind=mask_gpu:4,3", "0@n1:2:2 1@n1:2:0,1"),
        ("--gpus-per-socket=1 --sockets-per-node=2", "0@n1:1:0,1"),
        ("--exclusive -G1", "0@n1:8:0"),
        ("--gres=gpu:2 --gpu-bind=map_gpu:7", "0@n1:1:0"),
        ("--gres=shard:t4:2", "0@n1:1:2"),
    ] {
        assert_eq!(
            cluster.ok(&format!("CUDA_VISIBLE_DEVICES=7 srun {options} ./show | sort | xargs")),
            expected,
            "{options}"
        );
    }
    assert_eq!(cluster.ok("qsub -z -W block=true -l select=1:ngpus=2 -o pbs -- $PWD/show; cat pbs"), "0@n1:1:0,1");
    cluster.ok("id=$(sbatch --parsable -H --gres=gpu:3 --cpus-per-gpu=2 -o updated show); scontrol update job=$id gres=gpu:t4:1; scontrol release $id");
    assert_eq!(cluster.await_file("updated"), "0@n1:2:2");
    assert_eq!(cluster.run("srun -G1 --gpu-freq=low true").err, "GpuFreq=control_disabled");
    for (options, cause) in [
        ("--gres=fpga", "no node has fpga"),
        ("-G h100:1", "there is gpu:a100, gpu:t4"),
        ("--gres=gpu:5", "gres/gpu=5 on one node"),
        ("-G9", "cannot hold it"),
        ("--gres=shard:3", "where a job can have 2"),
        ("--gres=gpu,shard", "together"),
        ("-G1 -N2", "--gpus < -N"),
        ("--mem-per-gpu=1G", "needs GPUs"),
        ("-G1 --gpu-freq=LOW", "Invalid --gpu-freq argument: gpu:LOW"),
        ("-G1 --gpu-bind=near", "near"),
        ("-G1 --gres-flags=enforce-binding", "enforce-binding"),
    ] {
        cluster.fails(&format!("sbatch {options} --wrap true"), cause);
    }
}

#[test]
fn jobs_and_steps_wait_for_gpus_and_the_commands_show_them() {
    let cluster = typed("DefMemPerGPU=300");
    cluster.write(
        "job",
        "#!/bin/sh\nsrun -n1 -G1 --exact sh -c './show >first; until [ -e go ]; do sleep 0.05; done' &\n\
         until [ -s first ]; do sleep 0.05; done\n\
         srun -n1 -G2 --exact ./show; srun -n1 --gres=none --exact ./show; srun -n1 -G3 --exact -I true || echo busy\n\
         srun -G4 true || echo too many; echo $SLURM_JOB_GPUS >ready; wait\n",
    );
    cluster.ok("sbatch -w n1 -n2 --gres=gpu:3,bw:1K --gpu-freq=verbose -o out -e err job");
    assert_eq!(cluster.await_file("ready"), "0,1,2");
    assert_eq!([cluster.read("first"), cluster.read("out")], ["0@n1:1:0", "0@n1:1:1,2\n0@n1:1:none\nbusy\ntoo many"]);
    cluster.ok("sbatch -w n1 --gres=shard:1 --wrap './show >half; until [ -e go ]; do sleep 0.05; done'");
    assert_eq!(cluster.await_file("half"), "0@n1:1:3");
    cluster.ok("sbatch -w n1 -G1 -o whole show");
    assert_eq!(cluster.ok("squeue -h -S i -o '%t %b'"), "R gres/gpu:3,gres/bw:1K\nR gres/shard:1\nPD N/A");
    let job = cluster.ok("scontrol -dd show job 1");
    for part in [
        "mem=900M,node=1,billing=2,gres/bw=1024,gres/gpu=3,gres/gpu:a100=2,gres/gpu:t4=1",
        "GRES=gpu:a100:2(IDX:0-1),gpu:t4:1(IDX:2),bw:1024",
        "TresFreq=gpu:verbose",
    ] {
        assert!(job.contains(part), "{part} in {job}");
    }
    assert_eq!(
        cluster.ok("sinfo -h -n n1 -O gres:99,gresused:99 | xargs"),
        "gpu:a100:2,gpu:t4:2,shard:a100:4,shard:t4:4,bw:2K gpu:a100:2(IDX:0-1),gpu:t4:1(IDX:2),shard:a100:0(-/2,-/2),shard:t4:1(-/2,1/2),bw:1024"
    );
    cluster.kill(&["scheduler"]);
    cluster.ok("touch go");
    cluster.drain();
    assert!(cluster.sacct("3 -X", "ReqTRES").contains("gres/gpu=1"));
    assert_eq!(cluster.sacct("1.1", "AllocTRES"), "cpu=1,gres/gpu:a100=1,gres/gpu:t4=1,gres/gpu=2,mem=900M,node=1");
}

#[test]
fn limits_and_billing_count_gpus() {
    let cluster = typed(
        "AccountingStorageEnforce=limits,qos 'PartitionName=main Nodes=ALL Default=YES TRESBillingWeights=cpu=1,gres/gpu=10'",
    );
    cluster.ok("sacctmgr -i add account lab; sacctmgr -i add user $(id -un) account=lab GrpTRES=gres/gpu=3");
    cluster.ok("sbatch -t10 -A lab -G2 --wrap 'sleep 600'; sbatch -A lab -G2 --wrap true");
    cluster.await_output("squeue -h -S i -o %r | xargs", "None AssocGrpGRES");
    assert!(cluster.sacct("1 -X", "AllocTRES").starts_with("billing=21,"));
    assert!(cluster.ok("sshare -nP -A lab -o GrpTRESRaw,TRESRunMins").contains("gres/gpu="));
}

#[test]
fn a_job_opens_only_its_own_devices() {
    needs_root!();
    let cluster = Cluster::unborn(None);
    // Numbers that are kept for local use, which no driver has: to be let in is to find no such device.
    cluster.ok("mkdir -p cluster/etc; for minor in 0 1 2; do mknod -m 666 gpu$minor c 61 $minor; done");
    cluster.write("cluster/etc/gres.conf", format!("\u{feff}NAME=gpu file={}[0-2]\r\n", cluster.path("gpu").display()));
    cluster.ok("muster up cluster --nodes 1 --gpus 3");
    if !cluster.has_cgroups() {
        return eprintln!("skipped: this test needs cgroups");
    }
    cluster.write("try", "#!/bin/sh\nfor gpu in 0 1 2; do cat gpu$gpu 2>&1 | grep -q permitted || printf '%s ' $gpu; done; echo as ${CUDA_VISIBLE_DEVICES-none}\n");
    cluster.ok("sbatch -G1 --wrap 'sleep 600'");
    assert_eq!(
        cluster.run_as(NOBODY, "srun -G2 ./try; srun ./try; salloc -Q -G2 srun -G1 ./try").out,
        "1 2 as 0,1\nas none\n1 as 0"
    );
    cluster.ok("echo ConstrainDevices=no >cluster/etc/cgroup.conf; scontrol reconfigure");
    assert_eq!(cluster.ok("srun -G1 ./try"), "0 1 2 as 1");
}
