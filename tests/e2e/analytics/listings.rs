//! `sacct` gives the same answer from accounting's memory as from its database.

use super::HISTORY;
use crate::harness::Cluster;

#[test]
fn every_filter_finds_the_same_before_and_after_a_restart() {
    let cluster = Cluster::start();
    cluster.ok("sbatch -W -J one --wckey key --wrap 'srun true; srun -N1 true'; sbatch -W -J many -a 1-3 --wrap true
                sbatch -W -J bad --wrap 'exit 3' || true; sbatch -H -J held -a 1-5 --wrap true; scancel 6_2
                sbatch -J busy --wrap 'srun true; echo yes >started; sleep 1000'");
    cluster.await_file("started");
    let expected = [
        ("-X", "1 2_1 2_2 2_3 5 6_2 8"),
        ("-j 1,8", "1 1.batch 1.0 1.1 8 8.batch 8.0"),
        ("-j 1.1,2_2", "1.1 2_2 2_2.batch"),
        ("-X -j 2,3", "2_1 2_2 2_3"),
        ("-X -j 6", "6_2 6_[1,3-5]"),
        ("-X --name bad,busy", "5 8"),
        ("-X -W key -r main -u $(id -u)", "1"),
        ("-X -s F,CA", "5 6_2"),
        ("-X -s R", "8"),
        ("-X -s PD", "6_[1,3-5]"),
        ("-X -S now+1hour", "8"),
        ("-X -S 2020-01-01 -E now-1hour", ""),
        ("-X -A nobody", ""),
    ];
    let all = "sacct -nP -j 1,2,5 -o ALL";
    let before = cluster.ok(all);
    for round in ["from memory", "from the database"] {
        for (filter, ids) in expected {
            let window = if filter.contains("-S") || filter.contains("-j") || filter.ends_with(" R") {
                ""
            } else {
                "-S now-1hour"
            };
            let window = if filter.ends_with("PD") { "-S now+1hour" } else { window };
            assert_eq!(cluster.ok(&format!("sacct -nP -o JobID {window} {filter} | xargs")), ids, "{filter}, {round}");
        }
        assert_eq!(cluster.ok(all), before, "{round}");
        cluster.ok("muster sql 'SELECT 1'");
        cluster.kill(&["accounting"]);
    }
}

#[test]
fn records_that_leave_memory_and_imported_ones_are_listed_once() {
    let cluster = Cluster::start();
    // Twenty megabytes of records.
    cluster.ok("sbatch -W -a 1-200 -o /dev/null --comment $(printf %0100000d 0) --wrap true; muster sql 'SELECT 1'");
    let listed = "sacct -nP -S now-1hour -o JobID | cmp - <(seq 200 | sed 's/.*/1_&\\n1_&.batch/')";
    cluster.ok(listed);
    assert_eq!(cluster.ok("sacct -nPX -j 1 -o Comment | wc -c"), "20000200");
    assert_eq!(cluster.sacct("1_1", "State"), "COMPLETED\nCOMPLETED");
    cluster.write("history", HISTORY.replace("\n8|8|", "\n800|800|"));
    cluster.ok("muster import history");
    assert_eq!(cluster.sacct("800", "JobName"), "paused");
    cluster.ok(listed);
}

#[test]
fn a_job_is_listed_all_through_its_requeue() {
    let cluster = Cluster::start();
    cluster.ok("sbatch --wrap 'trap \"\" TERM; echo yes >started; until [ -e go ]; do sleep 0.02; done'");
    cluster.await_file("started");
    assert_eq!(cluster.ok("scontrol requeue 1; sacct -nPXj 1 -o State"), "COMPLETING");
    cluster.write("go", "");
    cluster.await_output("sacct -nPDXj 1 -o State | xargs", "REQUEUED COMPLETED");
}
