//! `srun` and `salloc`.

use nix::sys::signal::Signal;

use crate::harness::{Cluster, is_alive, wait_until};

#[test]
fn streams_pass_through_srun_over_both_transports() {
    let mut cluster = Cluster::start();
    cluster.ok("head -c 20M /dev/urandom >data");
    for transport in ["gateway", "nats"] {
        cluster.transport = transport;
        cluster.ok("srun cat <data | cmp - data");
        let ran = cluster.run(
            "echo in | srun -l -N2 -n3 sh -c 'echo $(cat) $SLURMD_NODENAME $SLURM_LOCALID; printf err >&2' | sort",
        );
        assert_eq!(ran.out, "0: in n1 0\n1: in n1 1\n2: in n2 0");
        assert_eq!(ran.err.lines().filter(|line| line.ends_with(": err")).count(), 3);
        assert_eq!(cluster.ok("sacct -nP -o JobName,State,NTasks | tail -2; squeue -h; sinfo -h -o %D; scontrol ping | grep -o 'is UP'"), "sh|COMPLETED|\nsh|COMPLETED|3\n2\nis UP");
        cluster.ok("sbatch -W --wrap true; salloc srun true; scancel 1");
    }
}

#[test]
fn lines_of_different_tasks_never_mix() {
    let cluster = Cluster::start();
    assert_eq!(
        cluster.ok("srun -n8 seq -f %0100g 20000 | sort | uniq -c | awk '{print $1}' | uniq -c | xargs"),
        "20000 8"
    );
}

#[test]
fn output_goes_to_the_files_that_the_patterns_name() {
    let cluster = Cluster::start();
    cluster.ok("echo old | tee shared node-n1 >/dev/null; for name in shared 'task-%t' 'node-%N'; do srun -N2 -n4 -m cyclic -o $name printenv SLURM_PROCID; done");
    assert_eq!(cluster.ok("sort shared; cat task-2; sort node-n1").replace('\n', " "), "0 1 2 3 2 0 2 3");
    assert_eq!(cluster.ok("srun -n2 -o 1 printenv SLURM_PROCID; echo x | srun -n2 -l -i 1 cat"), "1\n1: x");
}

#[test]
fn srun_exits_as_its_worst_task() {
    let cluster = Cluster::start();
    assert_eq!(
        cluster
            .fails("srun -N2 sh -c 'exit $((SLURM_PROCID * 3))'", "srun: error: n2: task 1: Exited with exit code 3"),
        3
    );
    assert_eq!(cluster.fails("srun sh -c 'kill -SEGV $$'", "task 0: Segmentation fault"), 139);
    assert_eq!(
        cluster.fails("srun -K -n2 sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 300'", "Terminating StepId=3.0"),
        143
    );
    assert_eq!(
        cluster.sacct("1,2", "JobID,State,ExitCode"),
        "1|FAILED|3:0\n1.0|FAILED|3:0\n2|FAILED|0:11\n2.0|CANCELLED|0:11"
    );
}

#[test]
fn steps_share_their_allocation_and_wait_for_room() {
    let cluster = Cluster::start();
    cluster.write(
        "steps.sh",
        "#!/bin/bash\nfor i in 1 2 3; do srun -Q --exact -n1 sh -c 'echo >>started; until [ -e go ]; do sleep 0.02; done' & done\n\
         until [ \"$(cat started | wc -l)\" = 2 ]; do sleep 0.02; done\n\
         srun --overlap -n1 echo beside; srun -I --exact -n1 true || squeue -hs | wc -l\ntouch go; wait; wc -l <started; exit 4\n",
    );
    let ran = cluster.run("touch started; salloc -n2 ./steps.sh");
    assert_eq!((ran.out.as_str(), ran.code), ("beside\n2\n3", 4));
    assert!(
        ran.err.starts_with("salloc: Granted job allocation 1\n")
            && ran.err.ends_with("salloc: Relinquishing job allocation 1")
    );
    assert_eq!(
        cluster.sacct("1", "JobID,State,AllocCPUS"),
        "1|FAILED|2\n1.0|COMPLETED|1\n1.1|COMPLETED|1\n1.2|COMPLETED|2\n1.3|COMPLETED|1"
    );
    cluster.fails("salloc -n2 srun -n3 true", "More processors requested than permitted");
    cluster.fails("salloc -N1 srun -N2 true", "Only allocated 1 nodes asked for 2");
    cluster.fails("salloc --mem=10 srun --mem=20 true", "Memory required by task is not available");
    cluster.fails("SLURM_JOB_ID=1 srun true", "Slurm job 1 has expired");
}

#[test]
fn srun_waits_in_the_queue_and_can_be_cancelled_there() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -N2 --exclusive --wrap 'sleep 300'");
    cluster.fails("srun -I true", "Requested nodes are busy");
    let doomed = cluster.spawn("srun -J doomed true");
    cluster.await_output("squeue -h -t PD -o %j", "doomed");
    let patient = cluster.spawn("srun -J patient echo ran");
    cluster.await_output("squeue -h -t PD -o %j", "doomed\npatient");
    cluster.ok("scancel -n doomed; scancel 1");
    assert_eq!(doomed.finish().code, 1);
    let ran = patient.finish();
    assert_eq!(ran.err, "srun: job 4 queued and waiting for resources\nsrun: job 4 has been allocated resources");
    assert_eq!(ran.out, "ran");
}

#[test]
fn signals_to_srun_reach_its_tasks_and_its_death_ends_them() {
    let cluster = Cluster::start();
    for (signal, code) in [(Signal::SIGUSR1, 138), (Signal::SIGTERM, 137), (Signal::SIGINT, 137), (Signal::SIGKILL, -1)]
    {
        // The task can run before srun has heard of its step, but its output comes only after.
        let srun = cluster.spawn(&format!("exec srun --quit-on-interrupt sh -c 'echo $$; exec sleep 300' >{signal}"));
        let task = cluster.await_file(signal.as_str()).parse().unwrap();
        srun.signal(signal);
        assert_eq!(srun.finish().code, code, "{signal}");
        wait_until("the task to end", || !is_alive(task));
        cluster.drain();
    }
    cluster.run("srun yes | head -1");
    cluster.drain();
}

#[test]
fn pty_gives_a_task_a_terminal() {
    let cluster = Cluster::start();
    let output = cluster.ok(
        "printf 'stty size\\nexit 5\\n' | script -qec 'stty rows 31 cols 99; srun --pty sh' /dev/null || echo code $?",
    );
    assert!(output.contains("31 99") && output.ends_with("code 5"), "{output}");
}

#[test]
fn a_task_that_does_not_read_its_input_does_not_starve_the_one_that_does() {
    let cluster = Cluster::start();
    let task = "if [ $SLURM_PROCID = 0 ]; then wc -c; touch read; else until [ -e read ]; do sleep 0.02; done; fi";
    assert_eq!(
        cluster.ok(&format!("head -c 500000 /dev/zero >input; timeout 60 srun -n2 sh -c '{task}' <input")),
        "500000"
    );
}

#[test]
fn a_wide_step_keeps_its_nodes_in_order_across_a_restart() {
    let cluster = Cluster::shaped(None, "--nodes 18 --cpus 2 --mem 1000");
    cluster.ok("sbatch -N18 -n20 -o out --wrap 'echo >started; until [ -e go ]; do sleep 0.05; done; srun -l printenv SLURMD_NODENAME'");
    cluster.await_file("started");
    cluster.kill(&["scheduler"]);
    cluster.write("go", "");
    cluster.drain();
    let nodes = (1..=18).map(|number| format!("n{number}")).collect::<Vec<_>>().join(" ");
    assert_eq!(cluster.ok("sort -n out | awk '{ print $2 }' | uniq | xargs"), nodes);
    assert_eq!(cluster.sacct("1.0", "NodeList,NTasks,State"), "n[1-18]|20|COMPLETED");
}
