//! Reports, SQL, imports, backups, metrics and pages.

mod backups;
mod imports;
mod listings;
mod pages;
mod reports;
mod scrapes;
mod sql;

use crate::harness::Cluster;

/// The night in which Berlin's clocks went forward, from 02:00 to 03:00. Job 7 was requeued, and job 8 suspended.
const HISTORY: &str = "\
JobID|JobIDRaw|JobName|User|Account|Partition|QOS|WCKey|State|ExitCode|Submit|Start|End|Suspended|Timelimit|AllocTRES|NodeList|NTasks|TotalCPU|MaxRSS
5|5|early|ada|physics|main|normal|k1|COMPLETED|0:0|2025-03-29T22:00:00|2025-03-29T23:00:00|2025-03-30T01:00:00|00:00:00|04:00:00|cpu=4,mem=8G,node=1|n1||04:00:00|
5.batch|5.batch|batch||physics||||COMPLETED|0:0|2025-03-29T23:00:00|2025-03-29T23:00:00|2025-03-30T01:00:00|00:00:00||cpu=4,mem=8G,node=1|n1|1|04:00:00|2G
5.extern|5.extern|extern||physics||||COMPLETED|0:0|2025-03-29T23:00:00|2025-03-29T23:00:00|2025-03-30T01:00:00|00:00:00||cpu=4,mem=8G,node=1|n1|1|00:00.001|0
6_1|9|=cmd()|daemon|biology|gpu|high||FAILED|3:0|2025-03-30T01:30:00|2025-03-30T01:30:00|2025-03-30T03:30:00|00:00:00|UNLIMITED|cpu=2,gres/gpu=2,mem=1G,node=2|n[1-2]||30:00.000|
7|7|again|ada|physics|main|normal|k1|REQUEUED|0:0|2025-03-30T10:00:00|2025-03-30T10:00:00|2025-03-30T10:10:00|00:00:00|01:00:00|cpu=1,mem=1G,node=1|n2||00:00:00|
7|7|again|ada|physics|main|normal|k1|TIMEOUT|0:0|2025-03-30T10:10:00|2025-03-30T11:00:00|2025-03-30T12:00:00|00:00:00|01:00:00|cpu=1,mem=1G,node=1|n2||00:00:00|
8|8|paused|bob|physics|main|normal||COMPLETED|0:0|2025-03-30T13:00:00|2025-03-30T13:00:00|2025-03-30T14:00:00|00:20:00|01:00:00|cpu=3,mem=1G,node=1|n1||01:00:00|
10|10|never|bob|physics|main|normal||CANCELLED by 0|0:0|2025-03-30T15:00:00|None|2025-03-30T15:30:00|00:00:00|01:00:00||None assigned||00:00:00|
11|11|still|bob|physics|main|normal||RUNNING|0:0|2025-03-30T15:00:00|2025-03-30T15:00:00|Unknown|00:00:00|01:00:00|cpu=1,mem=1G,node=1|n1||00:00:00|
";

impl Cluster {
    fn with_history(settings: &str) -> Self {
        let cluster = Self::with(settings);
        cluster.write("history", HISTORY);
        cluster.ok("TZ=Europe/Berlin muster import history");
        cluster
    }

    /// The rows, without the header.
    fn sql(&self, query: &str) -> String {
        self.write("query", query);
        self.ok("muster sql -f raw-csv - <query | tail -n +2")
    }

    fn link(&self, key: &str) -> String {
        self.status()[key].as_str().unwrap().into()
    }

    fn link_of(&self, user: u32, key: &str) -> String {
        let status: serde_json::Value = serde_json::from_str(&self.run_as(user, "muster status --json").out).unwrap();
        status[key].as_str().unwrap().into()
    }

    fn get(&self, url: &str) -> String {
        self.ok(&format!("curl -sSf '{url}'"))
    }

    fn http_status(&self, arguments: &str) -> String {
        self.ok(&format!("curl -sS -o /dev/null -w '%{{http_code}}' {arguments}"))
    }
}

#[test]
fn the_tables_have_their_columns_in_the_order_in_which_they_are_appended() {
    use muster_schemas::columns::{self, JOBS, KEY, STEPS};

    let connection = duckdb::Connection::open_in_memory().unwrap();
    connection.execute_batch(&muster_schemas::accounting::MIGRATIONS.concat()).unwrap();
    let names = |table: &str| -> Vec<String> {
        let mut statement = connection.prepare(&format!("SELECT column_name FROM (DESCRIBE {table})")).unwrap();
        statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    };
    let stored = vec![String::from("stored")];
    assert_eq!(names("ended_jobs"), [columns::names(JOBS), stored.clone()].concat());
    assert_eq!(names("ended_steps"), [KEY.map(String::from).into(), columns::names(STEPS), stored].concat());
}
