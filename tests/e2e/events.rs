//! `muster wait` and `muster events`.

use crate::{
    harness::{Cluster, DAEMON, NOBODY},
    needs_root,
};

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.05; done";

#[test]
fn waiting_says_how_each_job_ended() {
    let cluster = Cluster::with("--set MinJobAge=1");
    cluster.ok("sbatch --wrap true; sbatch --wrap 'exit 3'; sbatch -H -a 0-3 --wrap 'exit $SLURM_ARRAY_TASK_ID'");
    let ran = cluster.run("muster wait 1 '2;main' 1.main");
    assert_eq!((&*ran.out, ran.code), ("1 COMPLETED 0:0\n2 FAILED 3:0\n1 COMPLETED 0:0", 3));
    let (task, array) = (cluster.spawn("muster wait 3_2 '3[0]'"), cluster.spawn("muster wait 3"));
    cluster.ok("scontrol release 3_0,3_2");
    assert_eq!(task.finish().out, "3_2 FAILED 2:0\n3_0 COMPLETED 0:0");
    cluster.ok("scontrol release 3");
    assert_eq!(array.finish().out, "3 FAILED 3:0");
    cluster.await_output("squeue -h -t all", "");
    assert_eq!(cluster.run("muster wait 2").out, "2 FAILED 3:0");
    cluster.fails("muster wait $(sbatch --parsable -H --wrap true) 99", "there is no job 99");
    cluster.fails("muster wait 3_9", "no record");
    cluster.fails("muster wait 1.0", "a step");
}

#[test]
fn events_follow_a_job_through_a_requeue_and_a_restart() {
    let cluster = Cluster::start();
    let follower = cluster.spawn("muster events --after 0 --count 8 1 | cut -d' ' -f3,5");
    cluster.ok(&format!("sbatch --wrap 'echo >started; {UNTIL_GO}'; sbatch -a 4-5 --wrap 'exit 2'"));
    cluster.await_file("started");
    cluster.ok("scontrol requeue 1; muster events --after 0 -n2 -t running 1");
    cluster.kill(&["scheduler", "gateway", "nats"]);
    cluster.ok("touch go");
    let states = ["PENDING", "RUNNING", "COMPLETING", "REQUEUED", "PENDING", "RUNNING", "COMPLETING", "COMPLETED"];
    assert_eq!(follower.finish().out, states.map(|state| format!("1 {state}")).join("\n"));
    let event: serde_json::Value =
        serde_json::from_str(&cluster.ok("muster events --after 0 -n1 -t failed --json 2_5")).unwrap();
    assert!(event["job"] == "2_5" && event["state"] == "FAILED" && event["exit_code"] == 2, "{event}");
    cluster.fails("muster events --after 1000", "latest event");
    cluster.fails("muster events -t asleep", "no such state");
}

#[test]
fn private_jobs_have_private_events() {
    needs_root!();
    let cluster = Cluster::with("--set PrivateData=jobs");
    for user in [DAEMON, NOBODY] {
        assert_eq!(cluster.run_as(user, "sbatch -W --wrap true").code, 0);
    }
    let first = "muster events --after 0 -n1 | cut -d' ' -f3";
    assert_eq!((&*cluster.ok(first), &*cluster.run_as(NOBODY, first).out), ("1", "2"));
    assert!(cluster.run_as(NOBODY, "muster wait 1").err.contains("denied"));
}
