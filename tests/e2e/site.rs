//! The site's own programs, and the settings that decide what becomes of a job.

use crate::harness::Cluster;

/// A cluster on which each key names a program of that name.
fn with_programs(programs: &[(&str, &str)], settings: &str) -> Cluster {
    let cluster = Cluster::unborn(None);
    let mut arguments = format!("muster up cluster --nodes 2 --cpus 4 --mem 4000 --set JobRequeue=1 {settings}");
    for (key, body) in programs {
        cluster.write(key, format!("#!/bin/sh\ncd {}\n{body}\n", cluster.path("").display()));
        arguments += &format!(" {key}={}", cluster.path(key).display());
    }
    cluster.ok(&arguments);
    cluster
}

#[test]
fn prologs_and_epilogs_run_around_the_job_in_order() {
    let log = "echo $SLURM_SCRIPT_CONTEXT $SLURM_JOB_ID $SLURM_JOB_EXIT_CODE2 >> log";
    let programs = ["PrologSlurmctld", "Prolog", "Epilog", "EpilogSlurmctld"].map(|key| (key, log));
    let cluster = with_programs(&programs, "");
    cluster.run("sbatch -W -N2 --wrap 'echo job >> log; exit 2'");
    let lines = "prolog_slurmctld 1|prolog_slurmd 1|prolog_slurmd 1|job|epilog_slurmd 1 2:0|epilog_slurmd 1 2:0|epilog_slurmctld 1 2:0";
    cluster.await_output("paste -sd'|' log", lines);
    assert_eq!(cluster.ok("srun grep -c 'prolog.* 2' log; salloc -Q grep -c 'prolog.* 3' log"), "2\n2");
    assert_eq!(cluster.sacct("1", "jobid"), "1\n1.batch");
}

#[test]
fn a_failed_prolog_or_epilog_drains_its_node() {
    let cluster = with_programs(&[("Prolog", "[ $SLURMD_NODENAME = n2 ]"), ("Epilog", "[ $SLURM_JOB_ID = 1 ]")], "");
    cluster.ok("sbatch --wrap 'touch ran'");
    cluster.await_output("squeue -h -o '%t %r'", "PD launch failed requeued held");
    assert!(!cluster.path("ran").exists());
    cluster.ok("scontrol release 1; until [ -e ran ]; do :; done; srun true");
    cluster.await_output("sinfo -hN -o '%N %T %E'", "n1 drained Prolog error\nn2 drained Epilog error");
}

#[test]
fn task_prologs_change_the_environment_and_epilogs_follow_each_task() {
    let programs = [
        ("TaskProlog", "echo export A=site; echo unset B; echo print hello"),
        ("TaskEpilog", "echo $SLURM_PROCID >> done"),
    ];
    let cluster = with_programs(&programs, "");
    cluster.write("own", "#!/bin/sh\necho \"export A=$A and own\"\n");
    assert_eq!(cluster.ok("B=1 srun --task-prolog=./own sh -c 'echo $A$B'"), "hello\nsite and own");
    assert_eq!(cluster.ok("rm done; srun -n2 true > /dev/null; sort done | xargs"), "0 1");
    cluster.fails("srun --task-prolog=/bin/false true", "TaskProlog /bin/false failed");
}

#[test]
fn a_health_check_can_drain_its_node() {
    let check = "[ -e sick-$SLURMD_NODENAME ] && scontrol update node=$SLURMD_NODENAME state=drain reason=sick";
    let cluster = with_programs(&[("HealthCheckProgram", check)], "HealthCheckInterval=1");
    cluster.write("sick-n2", "");
    cluster.await_output("sinfo -hR -o '%N %E'", "n2 sick");
}

#[test]
fn exit_codes_and_a_downed_node_requeue_a_job() {
    let cluster = Cluster::with("--set RequeueExit=7 RequeueExitHold=8-9");
    cluster.ok("sbatch --wrap 'exit $((7 + ${SLURM_RESTART_COUNT:-0}))'");
    cluster.await_output("squeue -h -O state:0,restartcnt:0", "SPECIAL_EXIT2");
    cluster.ok("scancel 1; sbatch --wrap 'sleep 1000'; scontrol wait_job 2; scontrol update node=n1 state=down reason=x resumeafter=1");
    cluster.await_output("squeue -h -o %t%N; sinfo -h -n n1 -o %t", "Rn2\nidle");
}

#[test]
fn accounting_keeps_scripts_only_when_asked() {
    let cluster = Cluster::start();
    assert_eq!(cluster.ok("sbatch -QW --wrap true; sacct -B -j 1 | tail -1"), "NONE");
    cluster
        .ok("muster up cluster --set AccountingStoreFlags=job_script,job_env; MARK=here sbatch -W --wrap 'echo kept'");
    assert_eq!(cluster.ok("sacct -B -j 2 | tail -1; sacct --env-vars -j 2 | grep MARK"), "echo kept\nMARK=here");
}

#[test]
fn a_job_is_completing_until_the_controllers_epilog_has_ended() {
    let cluster = with_programs(&[("EpilogSlurmctld", "echo began >>log; until [ -e go ]; do sleep 0.05; done")], "");
    cluster.ok("sbatch --wrap true");
    cluster.await_file("log");
    assert_eq!(cluster.ok("squeue -h -o %T; touch go"), "COMPLETING");
    cluster.drain();
}
