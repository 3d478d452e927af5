use crate::harness::Cluster;

const ALL: &str = "sacct -anPD -S 2025-01-01 -o JobID,JobName,User,State,Start,End,AllocTRES,TotalCPU,MaxRSS";

#[test]
fn a_backup_and_the_journal_rebuild_a_database_that_is_lost() {
    let cluster = Cluster::with_history("");
    cluster.ok("sbatch -W --wrap 'srun true'; sbatch -H -J held --wrap true");
    cluster.ok("muster backup copy; sbatch -W -J later --wrap true");
    assert_eq!(cluster.ok("stat -c %a copy"), "600");
    let (before, usage) = (cluster.ok(ALL), "sreport -nP user top start=2025-01-01 end=2026-01-01");
    let (used, samples) = (cluster.ok(usage), cluster.sql("SELECT count(*) FROM samples"));
    assert!(cluster.ok("muster restore copy 2>&1").contains("restored 0 jobs and 0 steps"));

    // The daemon cannot start again until the backup comes.
    cluster.ok("cd cluster/state; rm -f accounting.duckdb*; yes | head -c 100000 >accounting.duckdb || true");
    cluster.kill(&["accounting"]);
    assert!(cluster.ok("muster restore copy 2>&1").ends_with("restored 6 jobs and 2 steps"));
    assert_eq!(
        [cluster.ok(ALL), cluster.ok(usage), cluster.sql("SELECT count(*) FROM samples")],
        [before.clone(), used, samples]
    );
    assert_eq!(cluster.ok("sacct -nPj 12 -o State; ls cluster/state | grep -c damaged"), "PENDING\n1");

    cluster.ok("muster down cluster; rm cluster/state/accounting.duckdb*; muster restore copy; muster up cluster");
    cluster.await_output(ALL, &before);
    cluster.fails("muster restore history", "not a backup");
    cluster.fails("head -c 20000 copy >short; muster restore short", "damaged");
    cluster.fails("muster backup nowhere/copy", "No such file");
    cluster.fails("muster backup cluster/state/accounting.duckdb", "does not belong");
    assert_eq!(cluster.ok(ALL), before);
}

#[test]
fn another_cluster_takes_in_the_jobs_and_the_accounts_and_keeps_its_own() {
    let (old, new) = (Cluster::start(), Cluster::start());
    old.ok("sacctmgr -i add account physics; sacctmgr -i add user ada account=physics");
    old.ok("sbatch -W -J first --wrap true; sbatch -W -J second --wrap true; muster backup copy");
    new.ok("sbatch -W -J own --wrap true");
    new.ok(&format!("muster restore {0}; muster restore {0}", old.path("copy").display()));
    assert_eq!(
        new.ok("sacct -nP -S now-1day -o JobID,JobName | xargs"),
        "1|first 1.batch|batch 1|own 1.batch|batch 2|second 2.batch|batch"
    );
    assert_eq!(new.ok("sbatch --parsable --wrap true; sacctmgr -nP show assoc user=ada format=account"), "3\nphysics");
}

#[test]
fn each_purge_takes_only_its_own_kind() {
    let cluster = Cluster::with_history("--set AccountingStoreFlags=job_script");
    cluster.ok("sbatch -W --wrap true");
    let counts = "muster sql --csv 'SELECT (SELECT count(*) FROM jobs), count(*) FROM steps' | tail -1";
    assert_eq!(
        cluster.ok(&format!("{counts}; scontrol show config | grep PurgeJobAfter | xargs")),
        "7,3\nPurgeJobAfter = NONE"
    );
    cluster.ok("muster backup copy; muster up cluster --set PurgeStepAfter=30days --set PurgeJobScriptAfter=1hours");
    cluster.await_output(counts, "7,1");
    assert_eq!(cluster.ok("sacct -nPj 5 -o TotalCPU; sacct -Bj 11 | tail -1"), "04:00:00\ntrue");
    cluster.ok("muster up cluster --set PurgeJobAfter=1");
    cluster.await_output(counts, "1,1");
    cluster.ok("muster up cluster --set PurgeJobAfter= --set PurgeStepAfter=; muster restore copy");
    assert_eq!(cluster.ok(counts), "7,3");
    cluster.fails("muster up cluster --set PurgeJobAfter=1year", "PurgeJobAfter");
}
