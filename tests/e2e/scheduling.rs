//! Backfill, reservations, licenses, topology, preemption, and the tools that explain them.

use crate::harness::Cluster;

const SLEEP: &str = "--wrap 'sleep 300'";
const STATES: &str = "squeue -hSi -o '%i %t %r'";

#[test]
fn a_short_job_fills_the_gap_and_a_long_one_is_told_how_to() {
    let cluster = Cluster::with("--set PriorityType=priority/basic");
    cluster.ok(&format!("sbatch -n6 -t60 {SLEEP}; sbatch -n8 -t60 {SLEEP}; sbatch -t90 {SLEEP}; sbatch -t30 {SLEEP}"));
    assert_eq!(cluster.ok(STATES), "1 R None\n2 PD Resources\n3 PD Priority\n4 R None");
    assert_eq!(cluster.ok("squeue --start -hj2 -o '%S %Y'"), cluster.ok("squeue -hj1 -o '%e n[1-2]'"));
    let why = cluster.ok("muster why 3");
    assert!(why.contains("start now with --time=00:59:00") && why.contains("Ahead of it: 1 job (2)"), "{why}");
    cluster.ok(&format!("sbatch -t90 --time-min=10 {SLEEP}"));
    assert_eq!(cluster.ok("squeue -hj5 -o '%t %l'"), "R 59:00");
    cluster.ok("scancel 4");
    cluster.await_output("muster why 4 | grep -c 'cancelled it'", "1");
    cluster.fails("muster why 99", "no job 99");
}

#[test]
fn a_reservation_keeps_its_nodes_for_its_users() {
    let cluster = Cluster::start();
    assert_eq!(
        cluster.ok("scontrol create reservation=r starttime=now duration=60 users=$(id -un) nodes=n1"),
        "Reservation created: r"
    );
    cluster.fails("scontrol create reservation starttime=now+10minutes duration=5 users=root nodes=n1", "overlap");
    cluster.ok(
        "scontrol create reservationname=m starttime=now+2hours duration=60 users=root nodes=ALL flags=maint,weekly",
    );
    cluster.kill(&["scheduler"]);
    // The nodes count as silent until they have reported to the new scheduler.
    cluster.await_output("sinfo -h -o '%N %t %i'", "n1 resv r\nn2 idle");
    assert_eq!(
        cluster.ok("srun -t5 printenv SLURMD_NODENAME; srun --reservation=r printenv SLURMD_NODENAME"),
        "n2\nn1"
    );
    cluster.ok(&format!("sbatch -t 3:00:00 {SLEEP}; sbatch -N2 -t5 {SLEEP}; sbatch --reservation=r {SLEEP}"));
    assert_eq!(cluster.ok(STATES), "3 PD ReqNodeNotAvail, Reserved for maintenance\n4 PD Resources\n5 R None");
    cluster.fails("scontrol delete reservation=r", "in use");
    cluster.fails("sbatch --reservation=none --wrap true", "reservation is invalid");
    cluster.ok("scancel -R r; scontrol update reservation=m starttime=now+5hours");
    cluster.await_output("scontrol delete reservation=r 2>&1; squeue -hSi -o '%i %t'", "3 R\n4 R");
}

#[test]
fn licenses_are_counted_for_the_whole_cluster() {
    let cluster = Cluster::with("--set Licenses=tool:3");
    cluster.ok(&format!("sbatch -L tool:2 {SLEEP}; sbatch -L tool:2 {SLEEP}; sbatch {SLEEP}"));
    assert_eq!(cluster.ok(STATES), "1 R None\n2 PD Licenses\n3 R None");
    assert_eq!(cluster.ok("scontrol -o show lic"), "LicenseName=tool Total=3 Used=2 Free=1 Reserved=0 Remote=no");
    cluster.fails("sbatch -L tool:4 --wrap true", "Invalid license");
    cluster.ok("scancel 1");
    cluster.await_output("squeue -h -L tool -o '%i %t %W'", "2 R tool:2");
}

#[test]
fn jobs_stay_under_one_switch() {
    let cluster = Cluster::shaped(None, "--nodes 4 --cpus 1 --mem 100");
    cluster.ok(r"printf 'SwitchName=a Nodes=n[1-2]\r\nswitchname=b nodes=n[3-4]\r\nSwitchName=top Switches=a,b\r\n' >$(dirname $SLURM_CONF)/topology.conf
                 echo TopologyPlugin=topology/tree >>$SLURM_CONF; scontrol reconfigure");
    cluster.ok(&format!("sbatch -w n1 {SLEEP}"));
    assert_eq!(cluster.ok("salloc -Q -N2 printenv SLURM_JOB_NODELIST"), "n[3-4]");
    cluster.ok(&format!("sbatch -w n3 {SLEEP}; sbatch -N2 --switches=1 {SLEEP}"));
    assert_eq!(cluster.ok("squeue -hj4 -o %t"), "PD");
    cluster.ok("scontrol update job=4 switches=1@0:01");
    cluster.await_output("squeue -hj4 -o %N", "n[2,4]");
}

fn with_tiers(mode: &str, low: &str) -> Cluster {
    Cluster::with(&format!(
        "--set PreemptType=preempt/partition_prio PreemptMode={mode} 'PartitionName=main Nodes=ALL Default=YES {low}' 'PartitionName=high Nodes=ALL PriorityTier=2'"
    ))
}

#[test]
fn only_the_jobs_in_the_way_are_suspended_and_they_resume_first() {
    let cluster = with_tiers("SUSPEND,GANG", "");
    cluster.ok(&format!("sbatch -wn1 -n4 --mem=10 {SLEEP}; sbatch -wn2 -n1 --mem=10 {SLEEP}; sbatch -wn2 -n3 --mem=10 {SLEEP}; sbatch -n3 --mem=10 {SLEEP}"));
    cluster.ok(&format!("sbatch -phigh -wn2 -n3 --mem=10 {SLEEP}"));
    cluster.await_output("squeue -hSi -o '%i %t'", "1 R\n2 R\n3 S\n4 PD\n5 R");
    cluster.ok("scancel 5");
    cluster.await_output("squeue -hSi -o '%i %t'", "1 R\n2 R\n3 R\n4 PD");
}

#[test]
fn a_victim_has_its_grace_time_and_is_then_requeued_or_ended() {
    let cluster = with_tiers("REQUEUE", "GraceTime=1");
    cluster.ok("sbatch -n4 --wrap 'touch one; sleep 300'; sbatch -n4 --no-requeue --wrap 'touch two; sleep 300'");
    cluster.await_output("ls one two", "one\ntwo");
    cluster.ok("sbatch --test-only -phigh -n8 --wrap true 2>&1 | grep $(date +%F); sbatch -phigh -n8 -W --wrap true");
    assert_eq!(cluster.sacct("2", "State").lines().next(), Some("PREEMPTED"));
    cluster.await_output("squeue -hj1 -O restartcnt", "1");
}

#[test]
fn nothing_is_preempted_for_a_job_that_could_not_start_anyway() {
    let cluster = with_tiers("CANCEL", "");
    cluster.ok(&format!("sbatch -phigh {SLEEP}; sbatch -n7 {SLEEP}; sbatch -phigh -n8 {SLEEP}"));
    assert_eq!(cluster.ok(STATES), "1 R None\n2 R None\n3 PD Resources");
}

#[test]
fn jobs_that_share_cpus_take_turns() {
    let cluster = Cluster::with(
        "--set PreemptMode=GANG SchedulerTimeSlice=1 'PartitionName=main Nodes=ALL Default=YES OverSubscribe=FORCE:2'",
    );
    cluster.ok(&format!("sbatch -n8 --mem=10 {SLEEP}; sbatch -n8 --mem=10 {SLEEP}"));
    ["R\nS", "S\nR", "R\nS"].iter().for_each(|turn| cluster.await_output("squeue -hSi -o %t", turn));
}

#[test]
fn a_trace_is_replayed_with_its_waits() {
    let cluster = Cluster::unborn(None);
    let job =
        |id, at, run, cpus, limit| format!("{id} {at} -1 {run} {cpus} -1 -1 -1 {limit} -1 1 {id} 1 -1 -1 -1 -1 -1\r\n");
    let jobs = [job(1, 0, 100, 3, 200), job(2, 10, 50, 4, 50), job(3, 20, 999, 1, 150), job(4, 30, 10, 5, 10)];
    cluster.write("trace.swf", format!("\u{feff}; maxprocs: 4\r\n\r\n{}", jobs.concat()));
    let printed = cluster.ok("muster simulate trace.swf --set PriorityType=priority/basic --out result.swf");
    assert!(printed.contains("jobs: 3\nskipped: 1\n") && printed.contains("mean bounded slowdown: 2.07"), "{printed}");
    assert_eq!(cluster.ok("grep -v ';' result.swf | cut -d' ' -f1,3"), "1 0\n2 160\n3 0");
    cluster.fails("echo 1 2 3 >>trace.swf; muster simulate trace.swf", "line 7: a job has 18 fields, not 3");
}

#[test]
fn a_reservation_ends_its_running_jobs_and_keeps_the_others() {
    let cluster = Cluster::start();
    cluster
        .ok("scontrol create reservation ReservationName=r StartTime=now Duration=60 Users=root NodeCnt=1 Flags=DAILY
                scontrol update nodename=n1 state=down reason=test");
    cluster.fails("sbatch --reservation=r -N2 --wrap true", "only 1 nodes");
    cluster.ok(&format!("sbatch -a 1-3 --reservation=r -n4 -t 600 {SLEEP}"));
    assert_eq!(cluster.ok("squeue -h -tR -o '%N %l'"), "n2 10:00:00");
    cluster.ok("scontrol update reservation=r endtime=now+2");
    cluster.await_output("sacct -nPX -o JobId,State | sort", "1_1|TIMEOUT\n1_[2-3]|PENDING");
}

#[test]
fn a_job_that_cannot_be_laid_out_within_its_limits_holds_up_nobody() {
    let cluster = Cluster::with("--set AccountingStorageEnforce=limits");
    cluster.ok("sacctmgr -i add qos one MaxTRESPerJob=node=1; sacctmgr -i add qos few GrpTRES=cpu=4; sacctmgr -i add user $(id -un) account=root || true");
    cluster.ok(&format!("sbatch -q one -n6 -t1 {SLEEP}; sbatch -q few -n3 : -n3 {SLEEP}; sbatch -n8 -t60 {SLEEP}"));
    assert_eq!(
        cluster.ok(STATES),
        "1 PD QOSMaxNodePerJobLimit\n2+0 PD QOSGrpCpuLimit\n2+1 PD QOSGrpCpuLimit\n4 R None"
    );
    cluster.fails("sacctmgr -i modify qos few set GrpTRES=license/typo=3", "no TRES known");
}
