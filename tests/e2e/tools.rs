//! The commands that work on a running job, and those that set work for later.

use crate::harness::Cluster;

#[test]
fn a_suspended_job_stands_still_and_gives_back_its_cpus() {
    let cluster = Cluster::shaped(None, "--nodes 1 --cpus 1 --mem 2000");
    cluster.ok("sbatch -t 10 --mem=100 -o out --wrap 'echo $$ > pid; exec sleep 1000'");
    let state = format!("cut -d' ' -f3 /proc/{}/stat", cluster.await_file("pid"));
    cluster.fails("scontrol resume 1", "Job is not suspended for job 1");
    cluster.ok("scontrol suspend 1");
    cluster.await_output(&state, "T");
    assert_eq!(cluster.ok("srun --mem=100 squeue -h -j 1 -o '%t %e'"), "S NONE");
    cluster.kill(&["scheduler", "node"]);
    cluster.ok("scontrol resume 1");
    cluster.await_output(&state, "S");
    assert_eq!(cluster.ok("scontrol listpids 1 | awk 'NR == 2 {print $1}'"), cluster.read("pid"));
    cluster.ok(
        "scontrol notify 1 hello there; until grep -q 'hello there' out; do :; done; scontrol suspend 1; scancel 1",
    );
    cluster.drain();
}

#[test]
fn jobs_move_to_the_top_and_shrink() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -N2 --exclusive --wrap 'sleep 1000'; for i in 2 3 4; do sbatch -c4 --wrap 'sleep 1000'; done");
    assert_eq!(cluster.ok("scontrol top 4,3; squeue -h -tpd -o %i | xargs"), "4 3 2");
    let shrunk = "scontrol update jobid=1 numnodes=1 > /dev/null; . ./slurm_job_1_resize.sh; echo $SLURM_JOB_NODELIST";
    assert_eq!(cluster.ok(shrunk), "n1");
    cluster.await_output("squeue -h -tr -S i -o %i%N | xargs", "1n1 4n2");
    cluster.fails("scontrol update jobid=1 numnodes=2", "only give nodes back");
}

#[test]
fn sattach_hears_a_step_and_types_to_it() {
    let cluster = Cluster::start();
    let srun = cluster.spawn("mkfifo in; srun -N2 sh -c 'echo hi; read line; echo $line; exit 3' <> in > out");
    cluster.await_output("cat out", "hi\nhi");
    assert!(cluster.ok("sattach --layout 1.0").ends_with("Node 1 (n2), 1 task(s): 1"));
    let attached = cluster.run("echo typed | sattach -l --output-filter=1 1.0");
    assert_eq!((&*attached.out, attached.code), ("1: hi\n1: typed", 3));
    assert_eq!((srun.finish().code, cluster.read("out")), (3, "hi\nhi\ntyped\ntyped".into()));
    cluster.fails("sattach 1.0", "Invalid job id");
}

#[test]
fn sbcast_delivers_a_whole_file_and_uses_no_step_number() {
    let cluster = Cluster::start();
    cluster.ok("head -c 5000000 /dev/urandom > data; chmod 640 data; touch -d 2020-01-01 data; salloc -N2 --no-shell");
    cluster.ok(
        "sbcast -j 1 -p data copy.%n; cmp data copy.n1; cmp data copy.n2; sbcast -j 1 data one; sbcast -fj 1 data one",
    );
    assert_eq!(cluster.ok("stat -c '%a %y' copy.n2 | cut -c-14"), "640 2020-01-01");
    assert_eq!(cluster.fails("sbcast -j 1 data one", "File exists"), 17);
    cluster.fails("sbcast -j 1 data missing/one", "No such file");
    assert_eq!(
        cluster.ok("srun --jobid 1 -n1 --bcast=mine readlink /proc/self/exe"),
        cluster.path("mine").display().to_string()
    );
    assert_eq!(cluster.ok("srun -N2 --bcast echo hi"), "hi\nhi");
    assert_eq!(cluster.sacct("1", "jobid"), "1\n1.0");
}

#[test]
fn triggers_run_once_or_for_good_and_outlast_a_restart() {
    let cluster = Cluster::start();
    cluster.write("note", format!("#!/bin/sh\necho \"$@\" >> {}\n", cluster.path("log").display()));
    cluster.ok("sbatch -H --wrap true; strigger --set -j 1 --fini -p \"$PWD/note ended\"");
    cluster.ok("strigger --set --node --drained --flags=PERM -p $PWD/note");
    cluster.kill(&["scheduler"]);
    assert_eq!(cluster.ok("strigger --get -N | awk '{print $1, $2, $3, $4}'"), "1 job 1 fini\n2 node * drained");
    cluster.ok("scontrol release 1");
    assert_eq!(cluster.await_file("log"), "ended 1");
    cluster.ok("scontrol update node=n2 state=drain reason=x");
    cluster.await_output("cat log; strigger --get -N | wc -l", "ended 1\nn2\n1");
    assert_eq!(cluster.ok("strigger --clear --id 2; strigger --get"), "");
    cluster.fails("strigger --clear --id 2", "No such process");
}

#[test]
fn a_crontab_entry_is_pending_again_after_each_run() {
    let cluster = Cluster::start();
    let table = format!(
        "WORD=tick\r\n#SCRON -J cron -o /dev/null -D {}\r\n@yearly echo $WORD >> log\r\n",
        cluster.path("").display()
    );
    cluster.write("table", table);
    assert_eq!(
        cluster.ok("scrontab table; squeue -h -o '%i %j %r %S' | sed 's/[0-9]\\{4\\}//'"),
        "1 cron BeginTime -01-01T00:00:00"
    );
    cluster.ok("scontrol update jobid=1 starttime=now");
    cluster.await_output("cat log; squeue -h -O reason:0,restartcnt:0", "tick\nBeginTime1");
    assert_eq!(cluster.ok("sacct -nPXD -j 1 -o state"), "COMPLETED\nPENDING");
    cluster.fails("echo '61 * * * * true' | scrontab -", "line 1");
    cluster.fails("printf '#SCRON -p none\\n@daily true\\n' | scrontab -", "Invalid partition");
    assert_eq!(cluster.ok("scancel 1; scrontab -l | tail -1"), "#DISABLED: @yearly echo $WORD >> log");
    assert_eq!(cluster.ok("scrontab table; scrontab -r; squeue -h"), "");
    cluster.fails("scrontab -l", "no crontab");
}

#[test]
fn sdiag_counts_jobs_until_it_is_reset() {
    let cluster = Cluster::start();
    cluster.ok("srun true; sbatch -H --wrap true; sbatch -H --wrap true; scancel 3");
    let jobs = "sdiag | awk '/^Jobs/ {print $NF}' | xargs";
    assert_eq!(cluster.ok(jobs), "3 1 1 1 0 1 0");
    assert_eq!(cluster.ok(&format!("sdiag -r > /dev/null; {jobs}")), "0 0 0 0 0 1 0");
}
