use crate::harness::Cluster;

#[test]
fn the_views_come_as_a_table_csv_json_and_parquet() {
    let cluster = Cluster::with_history("");
    cluster.ok("sbatch -W -J 'a,\"b' --wrap 'srun sleep 0.3'; sbatch -H --wrap true");
    let query = "'SELECT id, name, -id AS minus, ended IS NULL AS live, limit_seconds FROM jobs WHERE id IN (9, 11, 12) ORDER BY id;'";
    assert_eq!(
        cluster.ok(&format!("muster sql {query}")),
        "id  name    minus  live   limit_seconds\n--  ------  -----  -----  -------------\n \
         9  =cmd()     -9  false\n11  a,\"b      -11  false\n12  wrap      -12  true"
    );
    assert_eq!(
        cluster.ok(&format!("muster sql {query} -o out.csv; cat out.csv")),
        "id,name,minus,live,limit_seconds\n9,\"'=cmd()\",-9,false,\n11,\"a,\"\"b\",-11,false,\n12,wrap,-12,true,"
    );
    let json: serde_json::Value = serde_json::from_str(&cluster.ok(&format!("muster sql --json {query}"))).unwrap();
    assert_eq!(
        json[0],
        serde_json::json!({"id": 9, "name": "=cmd()", "minus": -9, "live": false, "limit_seconds": null})
    );
    let nested = cluster.ok(r#"muster sql --json "SELECT [1, 2] AS list, {a: 'b'} AS record""#);
    assert_eq!(nested, "[\n  {\"list\": [1,2], \"record\": {\"a\":\"b\"}}\n]");
    cluster.fails("muster sql 'SELECT 1' -o out.xlsx", "no format goes with .xlsx");
    cluster.ok("muster sql 'FROM usage' -o usage.parquet");
    let question = format!(
        "SELECT sum(cpu_seconds)::BIGINT, max(cpu_efficiency) FROM '{}' WHERE id < 11",
        cluster.path("usage.parquet").display()
    );
    let sums: (i64, f64) =
        duckdb::Connection::open_in_memory().unwrap().query_row(&question, [], |row| row.try_into()).unwrap();
    assert_eq!(sums, (790 * 60, 0.5));
    assert_eq!(
        cluster.sql("SELECT step, count(*) > 0 FROM steps JOIN samples USING (id, step) GROUP BY 1 ORDER BY 1"),
        "0,true\nbatch,true"
    );
    assert_eq!(
        cluster.ok("TZ=Europe/Berlin muster sql --csv 'SELECT ended FROM jobs WHERE id = 9'"),
        "ended\n2025-03-30 03:30:00+02"
    );
    assert_eq!(cluster.sql("SHOW TABLES").replace('\n', " "), "associations jobs node_events samples steps usage");

    let top =
        |question: &str| cluster.ok(&format!("muster top {question} -S 2025-01-01 -E 2026-01-01 --csv | tail -n +2"));
    assert_eq!(top("users -n 2"), "ada,3,9.17,17.17,0.0\nbob,1,2.0,0.67,0.0");
    assert_eq!(top("cpu"), "ada,1,8.0,4.0,50.0\ndaemon,1,2.0,1.5,25.0\nbob,1,2.0,1.0,50.0");
    assert_eq!(top("memory"), "ada,1,16.0,12.0,25.0");
    assert_eq!(top("waits"), "main,4,1650,0,3600,3600\ngpu,1,0,0,0,0");
    assert!(cluster.ok("muster top").contains("Users who leave most GPU time unused"));
}

#[test]
fn a_query_changes_nothing_reads_no_file_and_is_stopped_at_its_limits() {
    let cluster = Cluster::with_history("");
    let (accounting, database) = (cluster.pids("accounting"), cluster.path("cluster/state/accounting.duckdb"));
    let (database, history, made) = (database.display(), cluster.path("history"), cluster.path("made"));
    let (history, made) = (history.display(), made.display());
    for query in [
        "DELETE FROM jobs".into(),
        "SELECT 1; DROP VIEW jobs".into(),
        "SET enable_external_access = true".into(),
        "LOAD json".into(),
        format!("COPY jobs TO '{made}'"),
        format!("ATTACH '{database}'"),
        format!("FROM read_blob('{database}')"),
        "FROM read_blob('../../accounting.duckdb')".into(),
        format!("FROM read_text('{history}')"),
        "FROM glob('../*')".into(),
        "FROM nowhere".into(),
    ] {
        cluster.write("query", &query);
        let ran = cluster.run("muster sql - <query");
        assert!(ran.code == 1 && ran.out.is_empty() && ran.err.contains("Error"), "{query}: {ran:?}");
        assert!(!ran.err.contains("CREATE TABLE"), "{query}: {ran:?}");
    }
    let slow = cluster.spawn("muster sql --timeout 2 'SELECT sum(hash(range)) FROM range(1000000000000)'");
    assert_eq!(cluster.ok("srun true; sacct -nPXj 11 -o State"), "COMPLETED");
    assert!(slow.finish().err.contains("time limit of 2 s"));
    cluster.fails("muster sql 'SELECT list(repeat(range::VARCHAR, 100000)) FROM range(1000000)'", "emory");
    assert_eq!(cluster.sql("SELECT count(*) FROM jobs"), "7");
    assert!(!cluster.path("made").exists() && cluster.pids("accounting") == accounting);
    assert_eq!(cluster.ok("ls cluster/state/queries"), "");
}

#[test]
fn the_shared_export_follows_new_jobs_imports_and_purges() {
    let cluster = Cluster::start();
    let count = || cluster.sql("SELECT count(*) FROM jobs");
    cluster.ok("seq 100000 | awk 'BEGIN { print \"JobID,Start,End\" } { print $1 \",1700000000,1700000001\" }' | muster import -");
    assert_eq!([count(), cluster.ok("ls cluster/state/export/* | wc -l")], ["100000", "1"]);
    cluster.ok("srun true");
    assert_eq!([count(), count()], ["100001"; 2]);
    cluster.ok("printf 'JobID|End|Elapsed\\n200000|%s|00:00:01\\n' $(date +%s) | muster import -");
    assert_eq!(count(), "100002");
    cluster.ok("muster up cluster --set PurgeJobAfter=6months");
    crate::harness::wait_until("the purge", || count() == "2");
}
