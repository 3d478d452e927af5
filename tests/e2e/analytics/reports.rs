use crate::{
    harness::{Cluster, DAEMON, NOBODY},
    needs_root,
};

const THAT_DAY: &str = "TZ=Europe/Berlin sreport start=2025-03-30 end=2025-03-31";

fn report(cluster: &Cluster, words: &str) -> String {
    cluster.ok(&THAT_DAY.replace("sreport", &format!("sreport -nP {words}")))
}

#[test]
fn usage_is_cut_to_a_period_that_is_an_hour_short() {
    let cluster = Cluster::with_history("");
    cluster.ok("sacctmgr -i add account science; sacctmgr -i add account physics parent=science");
    // Ada has one of job 5's two hours on 4 CPUs, and 70 minutes of job 7. Bob has 40 minutes on 3.
    let rule = "-".repeat(80);
    assert_eq!(
        cluster.ok(&THAT_DAY.replace("sreport", "sreport cluster AccountUtilizationByUser tree format=account,login,used")),
        format!(
            "{rule}\nCluster/Account/User Utilization 2025-03-30T00:00:00 - 2025-03-30T23:59:59 (82800 secs)\n\
             Usage reported in CPU Minutes\n{rule}\n\
Account                  Login     Used \n-------------------- --------- -------- \n\
root                                550 \n biology                            120 \n  biology               daemon      120 \n \
science                            430 \n  physics                           430 \n   physics                 ada      310 \n   \
physics                 bob      120"
        )
    );
    // Eight CPUs for 23 hours. Job 7 waited 50 minutes for one; job 10 is not known to have asked for any.
    assert_eq!(report(&cluster, "cluster utilization"), "muster|550|0|0|10440|50|11040");
    // A past that was larger than this cluster.
    cluster.ok("printf 'JobID|Start|End|NCPUS\n99|86400|172800|100' | muster import -");
    let larger =
        "TZ=UTC sreport -nP -t percent cluster utilization start=1970-01-02 end=1970-01-03 format=allocated,reported";
    assert_eq!(cluster.ok(larger), "100.00%|100.00%");
    assert_eq!(
        report(&cluster, "-t hourper -T gres/gpu,mem user top topcount=1 format=login,tresname,used"),
        "daemon|gres/gpu|2(0.00%)\ndaemon|mem|1024(0.56%)"
    );
    assert_eq!(
        report(&cluster, "-t sec cluster UserUtilizationByAccount accounts=science users=bob format=l,a,u"),
        "bob|physics|7200"
    );
    assert_eq!(report(&cluster, "cluster AccountUtilizationByQOS accounts=biology"), "muster|biology|high|120|0");
    assert_eq!(report(&cluster, "cluster WCKeyUtilizationByUser"), "muster|k1|||310\nmuster|k1|ada||310");
    assert_eq!(
        report(&cluster, "job sizes grouping=2,4 flatview"),
        "muster|biology|0|120|0|120|21.82%\nmuster|physics|70|120|240|430|78.18%"
    );
    assert_eq!(report(&cluster, "job sizes grouping=individual printjobcount nodes=n2"), "muster|root|2|1|3|100.00%");
    let clipped = "TZ=Europe/Berlin sreport -nP -t seconds user top start=2025-03-30T01:59:30 end=2025-03-30T03:00:15 format=login,used";
    assert_eq!(cluster.ok(clipped), "daemon|90");
    for (words, cause) in [
        ("cluster nonsense", "Not valid report"),
        ("user top tree", "Unknown condition"),
        ("user top start=x", "start=x"),
        ("-T foo user top", "No valid TRES"),
        ("user top format=foo", "Unknown field"),
        ("user top start=now end=now-1day", "not before"),
    ] {
        cluster.fails(&format!("sreport {words}"), cause);
    }
}

#[test]
fn suspensions_shrinking_outages_and_reservations_count_for_what_they_were() {
    let cluster = Cluster::shaped(None, "--nodes 3 --cpus 4 --mem 4000");
    let number = |script: &str| cluster.ok(script).parse::<i64>().unwrap();
    // Each stage lasts at least two seconds on the clock.
    cluster
        .ok("sbatch -N2 --exclusive -w n[1-2] --wrap 'sleep 600'; scontrol update NodeName=n3 State=DOWN Reason=fan");
    cluster.await_output("squeue -ho %T", "RUNNING");
    cluster.ok("sleep 2; scontrol suspend 1; sleep 2; scontrol resume 1; scontrol update NodeName=n3 State=RESUME");
    cluster.ok("scontrol update NodeName=n2 State=DRAIN Reason=later");
    assert_eq!(cluster.sql("SELECT node, state, reason, ended IS NULL FROM node_events"), "n3,DOWN,fan,false");
    let before = number("sacct -nPXj 1 -o ElapsedRaw");
    cluster.ok("scontrol update JobId=1 NumNodes=1");
    let after = number("sacct -nPXj 1 -o ElapsedRaw");
    cluster.ok("scontrol create reservation ReservationName=r StartTime=now Duration=60 Users=$(id -un) Nodes=n3");
    cluster.ok("srun --reservation=r sleep 2; scancel 1");
    cluster.drain();
    cluster.ok("scontrol delete ReservationName=r; scontrol update NodeName=n2 State=RESUME");

    let report = |words: &str| number(&format!("sreport -nP -t seconds {words} start=now-1hour end=now+1hour"));
    let sizes =
        |job: u32| number(&format!("sreport -nP -t seconds job sizes jobs={job} start=now-1hour | cut -d'|' -f8"));
    let elapsed = number("sacct -nPXj 1 -o ElapsedRaw");
    // Reports count the ticks of the clock during a suspension, which may be one more than its whole seconds.
    assert!(
        (4 * (elapsed + before) - 8..=4 * (elapsed + after)).contains(&sizes(1)),
        "{} {elapsed} {before} {after}",
        sizes(1)
    );
    assert_eq!(sizes(2), number("sacct -nPXj 2 -o CPUTimeRAW"));
    assert_eq!(report("reservation utilization format=allocated"), sizes(2));
    assert_eq!(cluster.sql("SELECT node FROM node_events WHERE seconds >= 2 ORDER BY started"), "n3\nn2");
    assert_eq!(
        report("cluster utilization format=down").to_string(),
        cluster.sql("SELECT sum(seconds * cpus) FROM node_events")
    );
    let idle_in_reservation = report("reservation utilization format=idle");
    assert_eq!(report("cluster utilization format=allocated"), sizes(1) + sizes(2) + idle_in_reservation);
}

#[test]
fn private_data_holds_in_every_report_and_query() {
    needs_root!();
    let cluster = Cluster::with_history("--set PrivateData=jobs,usage,users,events");
    cluster.ok("sacctmgr -i add account biology,physics; sacctmgr -i add user daemon,nobody account=biology");
    cluster.ok("scontrol update NodeName=n2 State=DOWN Reason=secret");
    let seen = |user: u32| {
        let questions = [
            "sacct -nPXa -S 2025-01-01 -o JobID",
            "sreport -nP user top start=2025-01-01 format=login",
            "muster sql --csv 'SELECT job_id FROM usage WHERE state <> $$REQUEUED$$ ORDER BY id' | tail -n +2",
            "muster sql --csv 'SELECT (SELECT count(*) FROM steps), (SELECT count(*) FROM node_events), count(*) FROM associations' | tail -1",
        ];
        questions.map(|question| cluster.run_as(user, question).out.replace('\n', " ")).join(" / ")
    };
    // Root's query leaves an export of everything behind.
    assert_eq!(cluster.sql("SELECT count(*) FROM jobs"), "6");
    assert_eq!(seen(DAEMON), "6_1 / daemon / 6_1 / 0,0,1");
    assert_eq!(seen(NOBODY), " /  /  / 0,0,1");
    assert!(cluster.run_as(NOBODY, "muster report 5").err.contains("no job 5"));
    assert!(cluster.run_as(NOBODY, "sreport cluster utilization").err.contains("denied"));
    cluster.ok("sacctmgr -i add coordinator account=physics names=nobody; sacctmgr -i modify user daemon set adminlevel=operator");
    assert_eq!(seen(NOBODY), "5 7 8 10 / ada bob / 5 7 8 / 2,0,2");
    assert_eq!(seen(DAEMON), "5 6_1 7 8 10 / ada bob daemon / 5 7 8 6_1 / 2,1,6");
    // An edit counts only once the cluster has read it.
    cluster.ok("sacctmgr -i modify user daemon set adminlevel=none; sed -i /PrivateData/d cluster/etc/slurm.conf");
    assert!(seen(DAEMON).starts_with("6_1 /"));
    cluster.ok("scontrol reconfigure");
    assert!(seen(DAEMON).starts_with("5 6_1 7 8 10 /"));
}
