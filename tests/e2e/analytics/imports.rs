use super::HISTORY;
use crate::harness::{Cluster, NOBODY, is_root};

const ALL: &str = "TZ=Europe/Berlin sacct -anPD -S 1970-01-02";
const FIELDS: &str = "-o JobID,JobIDRaw,JobName,User,State,ExitCode,Start,Elapsed,Timelimit,AllocTRES,TotalCPU,MaxRSS";

#[test]
fn sacct_output_is_imported_once_and_new_ids_come_after_it() {
    let cluster = Cluster::with_history("");
    let listed = "\
5|5|early|ada|COMPLETED|0:0|2025-03-29T23:00:00|02:00:00|04:00:00|cpu=4,mem=8G,node=1|04:00:00|
5.batch|5.batch|batch||COMPLETED|0:0|2025-03-29T23:00:00|02:00:00||cpu=4,mem=8G,node=1|04:00:00|2G
5.extern|5.extern|extern||COMPLETED|0:0|2025-03-29T23:00:00|02:00:00||cpu=4,mem=8G,node=1|00:00.001|0
6_1|9|=cmd()|daemon|FAILED|3:0|2025-03-30T01:30:00|01:00:00|UNLIMITED|cpu=2,gres/gpu=2,mem=1G,node=2|30:00.000|
7|7|again|ada|REQUEUED|0:0|2025-03-30T10:00:00|00:10:00|01:00:00|cpu=1,mem=1G,node=1|00:00:00|
7|7|again|ada|TIMEOUT|0:0|2025-03-30T11:00:00|01:00:00|01:00:00|cpu=1,mem=1G,node=1|00:00:00|
8|8|paused|bob|COMPLETED|0:0|2025-03-30T13:00:00|00:40:00|01:00:00|cpu=3,mem=1G,node=1|01:00:00|
10|10|never|bob|CANCELLED by 0|0:0|None|00:00:00|01:00:00||00:00:00|";
    assert_eq!(cluster.ok(&format!("{ALL} {FIELDS}")), listed);
    assert_eq!(cluster.sacct("7,6_1", "JobID,State"), "6_1|FAILED\n7|TIMEOUT");
    assert_eq!(cluster.ok("sacct -nPX -u bob,daemon -S 2025-01-01 -o JobID"), "6_1\n8\n10");
    cluster.fails("sacct -u eve", "Invalid user");
    assert_eq!(cluster.ok("sbatch --parsable -W --wrap true"), "11");

    // The same jobs as a spreadsheet saves them, backwards, and as this cluster exports them with its own.
    let lines: Vec<&str> = HISTORY.lines().collect();
    let quoted = |line: &&str| format!("\"{}\"\r\n", line.replace('|', "\",\""));
    let saved: String = lines[..1].iter().chain(lines[1..].iter().rev()).map(quoted).collect();
    cluster.write("saved.csv", format!("\u{feff}Jobs of March\r\n\r\n{saved}"));
    for again in [
        "muster import history history",
        "muster import saved.csv",
        "sacct -apD -S 2025-01-01 -o ALL | muster import -",
    ] {
        let said = cluster.ok(&format!("export TZ=Europe/Berlin; {again} 2>&1"));
        assert!(said.contains("imported 0 jobs and 0 steps"), "{again}: {said}");
    }
    let fresh = Cluster::start();
    fresh.ok(&format!("muster import --timezone Europe/Berlin {}", cluster.path("saved.csv").display()));
    assert_eq!(fresh.ok(&format!("{ALL} {FIELDS}")), listed);
}

#[test]
fn a_bad_line_is_named_and_nothing_is_kept() {
    let cluster = Cluster::start();
    cluster.write("history", HISTORY);
    // Enough to have sent some pieces before the bad lines.
    cluster.ok(r#"awk 'BEGIN { print "JobID;End;Start;NCPUS"; for (i = 1; i <= 40000; i++) print i ";" 1700000060 + i ";" 1700000000 + i ";2" }' >long"#);
    let ran = cluster
        .run("(cat long; echo '1x;5;4;1'; echo '9;01/02/2025;4;1'; echo '9;4;5;1'; echo '9;4') | muster import -");
    let causes = [
        "40002: invalid job id",
        "40003: End: it must be like",
        "40004: the job ends before",
        "40005: it has 2 fields",
    ];
    assert!(ran.code == 1 && causes.iter().all(|cause| ran.err.contains(&format!("line {cause}"))), "{ran:?}");
    cluster.fails("muster import /dev/null", "empty");
    cluster.fails("muster import missing", "No such file");
    cluster.fails("echo hello | muster import -", "neither");
    cluster.fails("gzip <history | muster import -", "unpack");
    cluster.fails("sacct -P | muster import -", "needs the column End");
    cluster.fails("sacct -o JobID,Start,End | muster import -", "sacct -P");
    cluster.fails("grep -v '^5|' history | muster import -", "line 2: no line has the job of this step");
    assert!(!is_root() || cluster.run_as(NOBODY, "muster import history").err.contains("denied"));
    assert_eq!(cluster.ok(ALL), "");

    // A listing of more than one part is whole and in order, and a job of the cluster's own keeps its id.
    cluster.ok("sbatch -W --wrap true; muster import long");
    assert_eq!(cluster.ok(&format!("{ALL} -X -o JobID | uniq | cmp - <(seq 40000); {ALL} -X | wc -l")), "40001");
    assert_eq!(cluster.sacct("1", "JobName"), "wrap\nbatch");
}

#[test]
fn awkward_names_and_the_hour_that_came_twice_are_read_as_they_were_meant() {
    let cluster = Cluster::start();
    cluster.write(
        "history",
        "jobid|jobname|start|end|elapsed|ncpus|reqmem\n\
         1_1|a|b|2025-10-26T02:50:00|2025-10-26T02:10:00|00:20:00|2|1Gc\n\
         1_2|\"c|2025-10-26T02:50:00|2025-10-26T03:10:00|00:20:00|1.50K|4Gn\n",
    );
    cluster.ok("muster import --timezone Europe/Berlin history");
    assert_eq!(
        cluster.ok("TZ=UTC sacct -nP --delimiter ' ' -j 1 -o JobID,JobName,Start,End,NCPUS,ReqMem"),
        "1_1 a|b 2025-10-26T00:50:00 2025-10-26T01:10:00 2 2G\n1_2 \"c 2025-10-26T01:50:00 2025-10-26T02:10:00 1536 4G"
    );
}

#[test]
fn a_value_may_have_line_breaks() {
    let cluster = Cluster::start();
    let history = "JobID^|^JobName^|^Start^|^SubmitLine^|^End\n\
                   1^|^two\nlines^|^100^|^sbatch --wrap a | b\nc\n\nd^|^200\n2^|^plain^|^100^|^^|^200\n";
    cluster.write("bad", format!("{history}3^|^cut\n4^|^whole^|^100^|^^|^200\n"));
    let ran = cluster.run("muster import bad");
    assert!(ran.err.contains("line 8: it has 2 fields") && ran.err.contains("1 line is bad"), "{ran:?}");
    cluster.write("history", history);
    cluster.ok("muster import history");
    assert_eq!(cluster.sql("SELECT name FROM jobs ORDER BY id"), "\"two\nlines\"\nplain");
    assert_eq!(cluster.sacct("1", "SubmitLine"), "sbatch --wrap a | b c  d");
}

#[test]
fn swf_and_pbs_logs_are_imported() {
    let cluster = Cluster::start();
    cluster.write(
        "log.swf",
        "; A made-up log\n; UnixStartTime: 1000000000\n\
         1 0 10 100 4 50 2048 4 600 -1 1 3 7 -1 2 -1 -1 -1\n2 60 30 -1 -1 -1 -1 8 600 -1 5 3 7 -1 2 -1 -1 -1\n",
    );
    let common =
        "user=ada group=staff jobname=\"a b\" queue=workq ctime=1100000000 etime=1100000000 Resource_List.ncpus=3";
    let ran =
        "exec_host=a1/0*2+a2/0 Resource_List.mem=2gb Resource_List.walltime=01:00:00 resources_used.cput=00:02:00";
    let records = [
        format!("Q;20.pbs;{common}"),
        format!("R;20.pbs;{common} {ran} start=1100000010 end=1100000020 run_count=1"),
        format!("E;20.pbs;{common} {ran} start=1100000100 end=1100000160 run_count=2 Exit_status=-29"),
        format!("E;21[4].pbs;{common} {ran} start=1100000100 end=1100000130 Exit_status=2"),
        format!("E;21[].pbs;{common} {ran} start=1100000100 end=1100000130 Exit_status=1"),
        format!("Q;22.pbs;{common}"),
        "D;22.pbs;requestor=ada@login".into(),
        "L;license;floating license hour:0 day:0".into(),
    ];
    cluster.write("20041109", records.map(|record| format!("11/09/2004 12:00:00;{record}\n")).concat());
    cluster.ok("export TZ=UTC; for twice in 1 2; do muster import log.swf; muster import 20041109; done");
    assert_eq!(
        cluster.ok("TZ=UTC sacct -anPD -S 2000-01-01 -o JobID,User,Partition,State,ExitCode,End,ElapsedRaw,NCPUS,NodeList,TotalCPU"),
        "1|user3|queue2|COMPLETED|0:0|2001-09-09T01:48:30|100|4||03:20.000\n\
         2|user3|queue2|CANCELLED|0:0|2001-09-09T01:48:10|0|0|None assigned|00:00:00\n\
         20|ada|workq|REQUEUED|0:0|2004-11-09T11:33:40|10|3|a[1-2]|02:00.000\n\
         20|ada|workq|TIMEOUT|0:0|2004-11-09T11:36:00|60|3|a[1-2]|02:00.000\n\
         21_4|ada|workq|FAILED|2:0|2004-11-09T11:35:30|30|3|a[1-2]|02:00.000\n\
         22|ada|workq|CANCELLED|0:0|2004-11-09T12:00:00|0|0|None assigned|00:00:00"
    );
    assert_eq!(cluster.sacct("20", "JobName,ReqMem"), "a b|2048M");
    cluster.fails("(cat log.swf; echo 3 0 1) | muster import -", "line 5: a job has 18 fields");
}
