//! GPUs that NVML shows, with `tests/nvml/stand_in.c` in its place.

use crate::harness::*;

/// `before` prepares the stand-in's files, in `nvml`.
fn with_nvml(before: &str, arguments: &str) -> Cluster {
    let cluster = Cluster::unborn(None);
    cluster.write("stand_in.c", include_str!("../nvml/stand_in.c"));
    cluster.ok(&format!("mkdir -p nvml cluster/etc; cc -shared -fPIC -o nvml/libnvidia-ml.so.1 stand_in.c; {before}"));
    cluster.ok(&format!("NVML_STAND_IN=$PWD/nvml LD_LIBRARY_PATH=$PWD/nvml muster up cluster {arguments}"));
    cluster
}

fn locked(cluster: &Cluster) -> String {
    cluster.ok("cd nvml; grep -sH . *.graphics *.memory | xargs || true")
}

#[test]
fn a_machine_finds_its_gpus_and_names_them_by_uuid() {
    let cluster = with_nvml("echo 1 >nvml/2.mig", "");
    assert_eq!(cluster.ok("sinfo -h -o %G"), "gpu:test_big:1,gpu:test_big_1g.5gb:2,gpu:test_small:1");
    assert!(
        cluster
            .ok("scontrol -d show node")
            .contains("GPU=0 Type=test_small Memory=16384M UUID=GPU-0 File=/dev/nvidia2 CPU_IDs=")
    );
    let visible = |gpus| cluster.ok(&format!("srun -G {gpus} printenv CUDA_VISIBLE_DEVICES"));
    assert_eq!(["2", "test_big:1", "test_big_1g.5gb:2"].map(visible), ["GPU-0,GPU-1", "GPU-1", "MIG-3,MIG-4"]);
    assert_eq!(cluster.read("nvml/calls"), "init");
}

#[test]
fn a_sites_gres_conf_gets_numbers_in_the_order_of_the_bus() {
    let nodes = "'NodeName=n[1-1] NodeAddr=localhost CPUs=4 RealMemory=99000 Gres=gpu:small:1,gpu:big:2'";
    let cluster = with_nvml("echo AutoDetect=nvml >cluster/etc/gres.conf", &format!("--nodes 1 --set {nodes}"));
    let shown = cluster
        .ok("srun -n3 --gpus-per-task=1 sh -c 'echo $SLURM_STEP_GPUS $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER' | sort");
    assert_eq!(shown, "0 1 PCI_BUS_ID\n1 2 PCI_BUS_ID\n2 0 PCI_BUS_ID");
}

#[test]
fn clocks_are_set_read_back_and_reset() {
    let cluster = with_nvml("", "--nodes 1 --gpus 2");
    for (asked, memory, graphics) in [
        ("verbose", 2400, 1755),
        ("low,verbose", 2400, 200),
        ("medium,verbose", 2400, 1200),
        ("medium,memory=medium,verbose", 1600, 800),
        ("highm1,verbose", 2400, 2190),
        ("verbose,high,memory=high", 2400, 2200),
        ("high,memory=low,verbose", 400, 200),
        ("1001,memory=1000,verbose", 1600, 1010),
    ] {
        let ran = cluster.run(&format!("srun -n2 -G2 --gpu-freq={asked} true"));
        assert_eq!(
            (ran.code, ran.err),
            (0, format!("GpuFreq=memory_freq:{memory},graphics_freq:{graphics}")),
            "{asked}"
        );
        assert_eq!(locked(&cluster), "");
    }
    cluster.ok(": >nvml/calls; srun -G2 true; muster up cluster --set GpuFreqDef=low,memory=medium");
    assert_eq!(cluster.read("nvml/calls"), "");
    assert_eq!(
        cluster.ok("srun -G1 --gpu-freq=high cat nvml/0.graphics nvml/0.memory; srun -G1 cat nvml/0.graphics"),
        "1400\n1600\n200"
    );
    let nested =
        "salloc -Q -G1 srun --overlap sh -c 'srun --overlap --gpu-freq=high cat nvml/0.graphics; cat nvml/0.graphics'";
    assert_eq!(cluster.ok(nested), "1400\n200");
    let refused = cluster.run("echo 1 >nvml/1.refuses; srun -G2 echo ran");
    assert!(
        refused.err.contains("GPU 1 were not set: it refuses") && refused.err.contains("Set 1/2 total GPUs"),
        "{refused:?}"
    );
    assert_eq!((refused.code, &*refused.out, &*locked(&cluster)), (0, "ran", ""));
}

#[test]
fn clocks_are_reset_after_a_crash_and_never_set_for_a_sharer() {
    let cluster =
        with_nvml("", "--nodes 2 --set 'NodeName=n[1-2] NodeAddr=localhost CPUs=4 RealMemory=8000 Gres=gpu:1,shard:2'");
    for roles in [&["node"][..], &["node", "keeper"]] {
        cluster.ok("sbatch -w n1 -G1 --gpu-freq=low --no-requeue --wrap 'srun sleep 600'");
        cluster.await_output("cat nvml/0.graphics", "200");
        // The other node has the same GPU.
        assert!(cluster.run("srun -w n2 -G1 --gpu-freq=high true").err.contains("other jobs may share it"));
        assert_eq!(locked(&cluster), "0.graphics:200");
        cluster.kill(roles);
        cluster.run("scancel --me");
        cluster.drain();
        assert_eq!(locked(&cluster), "");
    }
    assert!(cluster.run("srun --gres=shard:1 --gpu-freq=low true").err.contains("Set 0/1 total GPUs"));
}

#[test]
fn a_broken_or_lost_gpu_drains_its_node() {
    let cluster = with_nvml("", "--nodes 1 --gpus 2");
    cluster.ok("echo 13 >nvml/0.xid; echo 79 >nvml/2.xid");
    cluster.await_output("ls nvml | grep -c xid", "0");
    cluster.ok("echo 48 >nvml/1.xid");
    cluster.await_output("sinfo -h -o '%t %E' | cut -d' ' -f1-9", "drain GPU 1 (GPU-1) reported the fatal error Xid");
    cluster.ok("scontrol update node=n1 state=resume; srun -G2 true; sbatch -G test_big:1 --wrap 'sleep 600'; echo 1 >nvml/0.lost");
    cluster.await_output("sinfo -h -o '%t %E'", "drng GPU 0 (GPU-0) has vanished");
    // The job keeps its GPU, which is now the first.
    assert_eq!(cluster.ok("scontrol update node=n1 state=resume; srun -G1 printenv CUDA_VISIBLE_DEVICES"), "GPU-2");
    cluster.fails("scontrol update node=n1 gres=gpu:0", "jobs on n1 have gres/gpu=1");
    cluster.ok("scancel --me; echo 1 >nvml/2.lost");
    cluster.kill(&["node"]);
    cluster.await_output("sinfo -h -o '%t %G %E'", "drain gpu:test_big:1 GPU 1 (GPU-2) has vanished");
}

/// Loads the first GPU until the file `go` is there.
const LOAD: &str = "#!/bin/sh\necho 80 >nvml/0.percent; echo 1000 >nvml/0.mb; echo $$ >nvml/0.pid\nuntil [ -e go ]; do sleep 0.1; done\n";

#[test]
fn usage_reaches_sstat_sacct_seff_and_the_profile() {
    let cluster = with_nvml("", "--nodes 1 --gpus 2");
    cluster.write("load", LOAD);
    cluster.ok("sbatch -G2 --profile=task --acctg-freq=1 --wrap 'srun --gpu-freq=1000 ./load'");
    cluster.await_output(
        "sstat -nP -j 1.0 -o TRESUsageInTot | grep -o 'gres.*util=[0-9]*'",
        "gres/gpumem=1000M,gres/gpuutil=80",
    );
    cluster.await_output("sstat -nP -j 1.0 -o ConsumedEnergyRaw | awk '{print ($1 > 500)}'", "1");
    cluster.ok("touch go");
    cluster.drain();
    assert!(cluster.sacct("1.0", "TRESUsageInMax").contains("gres/gpumem=1048576000,gres/gpuutil=80"));
    let figures: Vec<f64> =
        cluster.sacct("1 -X", "ElapsedRaw,ConsumedEnergyRaw").split('|').map(|text| text.parse().unwrap()).collect();
    assert!(figures[1] > 200.0 * (figures[0] - 2.0), "{figures:?}");
    let summary = cluster.ok("seff 1");
    assert!(summary.contains("WARNING: GPU 1 on n1 sat idle") && !summary.contains("GPU 0 on n1 sat"), "{summary}");
    assert!(
        summary.contains("1000.00 MB of 16.00 GB")
            && summary.contains(" 100 W, ")
            && summary.contains("Energy Consumed"),
        "{summary}"
    );
    cluster.ok("sh5util -j 1; for series in GPUs Tasks; do sh5util -j 1.0 -E -s $series -l Node:TimeSeries -o $series.csv; done");
    let busy =
        |row: &&str| row.starts_with("0,n1,0,") && row.contains(",80.000000,1000,") && row.ends_with(",1000,2400");
    assert!(cluster.read("GPUs.csv").lines().any(|row| busy(&row)), "{}", cluster.read("GPUs.csv"));
    assert!(cluster.read("Tasks.csv").contains(",1000,80.000000,"), "{}", cluster.read("Tasks.csv"));
}

#[test]
fn a_shared_gpu_is_measured_by_process() {
    let cluster =
        with_nvml("", "--nodes 1 --set 'NodeName=n[1-1] NodeAddr=localhost CPUs=4 RealMemory=8000 Gres=gpu:1,shard:2'");
    cluster.write("load", LOAD);
    cluster.ok("sbatch --gres=shard load; sbatch --gres=shard --wrap 'sleep 600'");
    let used = |job| format!("sstat -nP -j {job}.batch -o TRESUsageInTot | grep -o 'gres.*util=[0-9]*'");
    cluster.await_output(&used(1), "gres/gpumem=500M,gres/gpuutil=40");
    cluster.await_output(&used(2), "gres/gpumem=0,gres/gpuutil=0");
}
