//! Batch jobs, arrays, dependencies and the queue, in Slurm's words.

use crate::harness::{Cluster, is_alive};

const SCRIPT: &str = "#!/bin/sh\n#SBATCH -J named -N2 --ntasks=3\n#SBATCH --cpus-per-task 2 --mem=1G -t 1-2\n\
                      #SBATCH -o %x-%j.out -e errors\necho \"$@\" \"$PWD\"; env | grep ^SLURM | sort; echo oops >&2; exit 3\n";

#[test]
fn a_script_runs_with_its_directives_and_slurms_variables() {
    let cluster = Cluster::start();
    cluster.write("job.sh", SCRIPT);
    let ran =
        cluster.run("mkdir work; SBATCH_TIMELIMIT=7 SBATCH_JOB_NAME=lost sbatch --wait -D work -J won job.sh 'a b' -c");
    assert_eq!((ran.out.as_str(), ran.code), ("Submitted batch job 1", 3));
    let output = cluster.read("work/won-1.out");
    assert_eq!(output.lines().next().unwrap(), format!("a b -c {}", cluster.path("work").display()));
    let expected = "JOB_ID=1 JOB_NAME=won JOB_NODELIST=n[1-2] JOB_NUM_NODES=2 NTASKS=3 CPUS_PER_TASK=2 JOB_CPUS_PER_NODE=4,2 \
                    TASKS_PER_NODE=2,1 MEM_PER_NODE=1024 JOB_PARTITION=main CPUS_ON_NODE=4 PROCID=0";
    for variable in expected.split_whitespace() {
        assert!(output.lines().any(|line| line == format!("SLURM_{variable}")), "{variable} is not in {output}");
    }
    assert_eq!(cluster.read("work/errors"), "oops");
    assert_eq!(
        cluster.ok("sacct -j 1 -o JobID,JobName,AllocCPUS,State,ExitCode,Timelimit,ReqMem"),
        "JobID           JobName  AllocCPUS      State ExitCode  Timelimit     ReqMem \n\
         ------------ ---------- ---------- ---------- -------- ---------- ---------- \n\
         1                   won          6     FAILED      3:0   00:07:00         2G \n\
         1.batch           batch          4     FAILED      3:0"
    );
}

#[test]
fn a_script_saved_on_windows_runs_as_the_clean_one() {
    let cluster = Cluster::start();
    cluster.write("job.sh", "\u{feff}#!/bin/sh\r\n#SBATCH -o out\r\n#SBATCH -J crlf\r\necho \"[$SLURM_JOB_NAME]\"\r\n");
    assert_eq!(cluster.ok("sbatch -QW job.sh; cat out"), "[crlf]");
}

#[test]
fn the_queue_shows_who_waits_and_why() {
    let cluster = Cluster::with("--set PriorityType=priority/basic SchedulerType=sched/builtin");
    cluster.ok("sbatch -n7 -J first --wrap 'sleep 300'; sbatch -n2 --wrap true; sbatch -n1 --wrap true
                sbatch -H --wrap true; sbatch -d afterok:1 --wrap true; sbatch --begin now+1hour --wrap true");
    assert_eq!(
        cluster.ok("squeue -o '%.5i %.8j %.2t %.6D %R'"),
        "JOBID     NAME ST  NODES NODELIST(REASON)\n    2     wrap PD      1 (Resources)\n    3     wrap PD      1 (Priority)\n    \
         5     wrap PD      1 (Dependency)\n    6     wrap PD      1 (BeginTime)\n    4     wrap PD      1 (JobHeldUser)\n    \
         1    first  R      2 n[1-2]"
    );
    assert_eq!(
        cluster.ok("sinfo"),
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST\nmain*        up   infinite      1    mix n2\nmain*        up   infinite      1  alloc n1"
    );
    assert!(
        cluster
            .ok("scontrol -o show job 5")
            .contains(" JobState=PENDING Reason=Dependency Dependency=afterok:1(unfulfilled) ")
    );
    cluster.ok("scontrol hold 3; scontrol release 4; scancel 1; scontrol update JobId=6 StartTime=now");
    cluster.await_output("squeue -h -o '%i %r'", "5 DependencyNeverSatisfied\n3 JobHeldAdmin");
    assert_eq!(cluster.ok("sacct -nPX -j 2,4,6 -o State | uniq"), "COMPLETED");
}

#[test]
fn an_array_runs_each_task_once_within_its_throttle() {
    let cluster = Cluster::start();
    let task = "echo $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_ID; until [ -e go ]; do sleep 0.02; done";
    cluster.ok(&format!(
        "sbatch -a 1-11:2%2 --wrap '{task}'; sbatch -d afterok:1 -o after --wrap 'cat slurm-1_*'; scancel '1_[9-11]'"
    ));
    cluster.ok("sbatch -d afterok:1_7 -o one --wrap 'cat slurm-1_7.out'; sbatch -d afternotok:1 -o notok --wrap 'cat slurm-1_*'");
    assert_eq!(cluster.ok("squeue -h -j 1 -o '%i %t %r'"), "1_[5,7%2] PD JobArrayTaskLimit\n1_1 R None\n1_3 R None");
    assert_eq!(cluster.ok("squeue -hr -j 1 -t PD -o %i; touch go"), "1_5\n1_7");
    cluster.await_output("squeue -h -o %r", "DependencyNeverSatisfied");
    assert_eq!(cluster.ok("cat one notok"), "1 7\n1 1\n1 3\n1 5\n1 7");
    let states = "1_1|COMPLETED\n1_3|COMPLETED\n1_5|COMPLETED\n1_7|COMPLETED\n1_[9,11%2]|CANCELLED";
    assert_eq!(cluster.ok("sacct -nPX -j 1 -o JobID,State | cut -d' ' -f1"), states);
    assert_eq!(
        cluster.ok("sbatch -QW -a 2-8:3 -o out%a --wrap 'echo $SLURM_ARRAY_TASK_STEP $SLURM_ARRAY_TASK_MAX'; cat out5"),
        "3 8"
    );
    assert_eq!(cluster.run("sbatch -W -a 1-3 --wrap 'exit $((SLURM_ARRAY_TASK_ID == 2 ? 7 : 0))'").code, 7);
}

#[test]
fn a_million_tasks_stay_one_record() {
    let cluster = Cluster::start();
    assert_eq!(
        cluster.ok("sbatch -Q -H -a 0-999999 --wrap true; squeue -h -o %i; scancel 1; squeue -h"),
        "1_[0-999999]"
    );
}

#[test]
fn a_job_may_depend_on_one_that_has_left_the_queue() {
    let cluster = Cluster::with("--set MinJobAge=1");
    cluster.ok("sbatch --wrap true; sbatch --wrap false");
    cluster.await_output("squeue -h -t all | wc -l", "0");
    assert_eq!(
        cluster.ok(
            "squeue -h -j 1; sbatch -QW -d afterok:1 --wrap true; sbatch -Q -d afterok:2 --wrap true; squeue -h -o %r"
        ),
        "DependencyNeverSatisfied"
    );
}

#[test]
fn a_forgotten_array_task_is_judged_by_its_own_end() {
    let cluster = Cluster::with("--set MinJobAge=1");
    cluster.ok("sbatch -a 1-2 --wrap 'exit $((SLURM_ARRAY_TASK_ID - 1))'");
    cluster.await_output("squeue -h -t all | wc -l", "0");
    cluster.ok("for wait in afterok:1_1 afternotok:1_1 afterok:1_2 afterok:1; do sbatch -H -J $wait -d $wait --wrap true; done");
    assert_eq!(cluster.ok("squeue -h -S i -o %E | grep -o 'null\\|failed' | xargs"), "null failed failed failed");
}

#[test]
fn a_renamed_job_frees_its_singleton_and_a_lowered_throttle_holds() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -H -J x --wrap true; sbatch -J x -d singleton --wrap true; scontrol update JobId=1 JobName=y");
    cluster.await_output("sacct -nPX -j 2 -o State", "COMPLETED");
    cluster.ok("sbatch -H -a 1-7%2 --wrap 'sleep 300'; scontrol update 'JobId=3_[3-7]' ArrayTaskThrottle=1; scontrol release 3");
    assert_eq!(cluster.ok("squeue -h -t R -o %i"), "3_1\n3_2");
}

#[test]
fn singletons_run_one_at_a_time() {
    let cluster = Cluster::start();
    cluster
        .ok("for i in 1 2 3; do sbatch -J same -d singleton --wrap \"echo $i >>log; sleep 0.1; echo $i >>log\"; done");
    cluster.drain();
    assert_eq!(cluster.read("log"), "1\n1\n2\n2\n3\n3");
}

#[test]
fn signals_reach_the_steps_or_the_shell_and_cancel_ends_in_kill() {
    let cluster = Cluster::with("--set KillWait=1");
    let waiter =
        |who: &str| format!("trap 'echo {who} >>got' USR1; trap '' TERM; echo $$ >{who}; while :; do sleep 0.02; done");
    cluster.write("step.sh", format!("#!/bin/bash\n{}\n", waiter("step")));
    cluster.write("job.sh", format!("#!/bin/bash\nsrun step.sh &\n{}\n", waiter("shell")));
    cluster.ok("sbatch job.sh");
    let pids = ["step", "shell"].map(|file| cluster.await_file(file).parse().unwrap());
    cluster.ok("scancel -s USR1 1");
    cluster.await_output("cat got", "step");
    cluster.ok("scancel --batch --signal=SIGUSR1 1");
    cluster.await_output("cat got", "step\nshell");
    cluster.ok("scancel 1");
    cluster.drain();
    assert!(!pids.into_iter().any(is_alive));
    assert_eq!(
        cluster.ok("sacct -nP -o State,ExitCode | sed 's/ by [0-9]*/ by me/'"),
        "CANCELLED by me|0:0\nCANCELLED|0:9\nCANCELLED|0:9"
    );
    assert!(cluster.read("slurm-1.out").contains("*** JOB 1 ON n1 CANCELLED AT "));
    assert_eq!(cluster.ok("scancel 1 2>&1"), "");
}

/// Slurm's limits are whole minutes, so this takes one.
#[test]
fn a_time_limit_ends_a_job_after_its_warning() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -t 0:01 --signal=B:USR1@59 --wrap 'trap \"echo warned\" USR1; while :; do sleep 0.2; done'");
    let ran = cluster.run("srun -t1 sleep 300");
    assert!(ran.code == 143 && ran.err.contains("DUE TO TIME LIMIT"), "{ran:?}");
    cluster.drain();
    assert_eq!(cluster.ok("sacct -nPX -o State"), "TIMEOUT\nTIMEOUT");
    let output = cluster.read("slurm-1.out");
    assert!(output.starts_with("warned\n") && output.contains("DUE TO TIME LIMIT"), "{output}");
}

#[test]
fn a_requeued_job_runs_again_under_its_id() {
    let cluster = Cluster::start();
    let script = "echo ${SLURM_RESTART_COUNT:-0} >>log; [ -n \"$SLURM_RESTART_COUNT\" ] || { scontrol requeue $SLURM_JOB_ID; sleep 300; }";
    assert_eq!(cluster.ok(&format!("sbatch -QW --wrap '{script}'; cat log")), "0\n1");
    assert_eq!(cluster.ok("sacct -nPX -o State; sacct -nPXD -o JobID,State"), "COMPLETED\n1|REQUEUED\n1|COMPLETED");
}

#[test]
fn a_job_inherits_what_export_says_and_nothing_of_another_job() {
    let cluster = Cluster::start();
    let show = "--wrap 'echo \"$A-$B-$(umask)-$(ulimit -n)\"'";
    let script = format!(
        "export A=1; umask 027; ulimit -Sn 500; sbatch -QW --export=ALL,B=2 {show}; sbatch -QW --export=NONE {show}; cat slurm-*"
    );
    assert_eq!(cluster.ok(&script), "1-2-0027-500\n--0027-500");
    cluster.ok("sbatch -W -n3 --mem-per-cpu=100 --wrap \"sbatch -W --mem=200 -o inner --wrap 'srun env'\"");
    let inner = cluster.read("inner");
    assert!(
        inner.contains("SLURM_MEM_PER_NODE=200") && inner.contains("SLURM_NTASKS=1") && !inner.contains("PER_CPU"),
        "{inner}"
    );
}

#[test]
fn a_drained_node_gets_no_jobs() {
    let cluster = Cluster::start();
    cluster.ok("scontrol update NodeName=n1 State=DRAIN Reason='bad fan'; sbatch -w n1 --wrap true");
    assert_eq!(
        cluster.ok("srun printenv SLURMD_NODENAME; sinfo -hR -o '%E %N %t'; squeue -h -o %r"),
        "n2\nbad fan n1 drain\nReqNodeNotAvail"
    );
    cluster.ok("scontrol update NodeName=n1 State=RESUME");
    cluster.drain();
}

#[test]
fn long_lists_arrive_whole_and_names_stay_text() {
    let cluster = Cluster::start();
    cluster.ok("for i in $(seq 60); do sbatch -H --comment $i$(printf %0100000d 0) --wrap true; done; sbatch -H -J $'a\\nb\\e[31m\\'; --' --wrap true");
    assert_eq!(cluster.ok("squeue -h -o %k | sort -u | wc -l"), "61");
    assert_eq!(cluster.ok("sacct -nP -j 61 --name $'a\\nb\\e[31m\\'; --' -o JobName"), "a b?[31m'; --");
}
