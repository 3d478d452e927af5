//! Accounting with a year of made-up jobs, each with two steps. These run only when they are named.
//!
//! `import` loads a million of them into Muster, and `import-slurm` the same into Slurm's database, through the client
//! in `$BENCH_MARIADB`. `history` and `dump` then time either.

use std::{
    fs::File,
    io::{BufWriter, Write},
};

use anyhow::{Context, Result, ensure};
use muster_schemas::text::duration;

use crate::{Figures, Workload, rig::Rig};

pub const ALL: &[Workload] = &[
    ("import", import),
    ("import-slurm", import_slurm),
    ("history", history),
    ("dump", dump),
    ("analytics", analytics),
    ("scrape", scrape),
    ("disturbed", disturbed),
];

const JOBS: usize = 1_000_000;
/// 2025-01-01 in UTC.
const YEAR_BEGINS: u64 = 1_735_689_600;
const YEAR_SECONDS: u64 = 365 * 86_400;
const JUNE: (u64, u64) = (YEAR_BEGINS + 151 * 86_400, YEAR_BEGINS + 181 * 86_400);
const USERS: u64 = 200;
/// The user with this number is `daemon`, whom every host has.
const ASKED_USER: u64 = 1;
const ACCOUNTS: u64 = 40;

struct Job {
    id: u64,
    user: u64,
    name: u64,
    cpus: u64,
    node: u64,
    submitted: u64,
    started: u64,
    ended: u64,
    has_failed: bool,
}

impl Job {
    fn uid(&self) -> u64 {
        if self.user == ASKED_USER { ASKED_USER } else { 20_000 + self.user }
    }

    fn state(&self) -> &'static str {
        if self.has_failed { "FAILED" } else { "COMPLETED" }
    }

    fn is_in_june(&self) -> bool {
        self.submitted <= JUNE.1 && self.ended >= JUNE.0
    }
}

fn jobs(rig: &Rig) -> impl Iterator<Item = Job> + use<> {
    let count = rig.size(JOBS) as u64;
    (1..=count).map(move |id| {
        let mut random = fastrand::Rng::with_seed(id);
        let submitted = YEAR_BEGINS + id * YEAR_SECONDS / count;
        // From seconds to a day and a half, evenly on a logarithmic scale.
        let started = submitted + 2f64.powf(14.0 * random.f64()) as u64;
        let ended = started + 2f64.powf(2.0 + 15.0 * random.f64()) as u64;
        let (user, name, cpus, node) =
            (random.u64(..USERS), random.u64(..5000), 1 << random.u64(..7), random.u64(1..=4));
        Job { id, user, name, cpus, node, submitted, started, ended, has_failed: random.u8(..10) == 0 }
    })
}

fn import(rig: &mut Rig) -> Result<Figures> {
    let mut out = BufWriter::new(File::create(rig.path("history"))?);
    writeln!(
        out,
        "JobID|JobName|User|UID|Account|Partition|State|ExitCode|Submit|Start|End|Timelimit|AllocTRES|NodeList|TotalCPU|MaxRSS"
    )?;
    let time = |second: u64| {
        muster_schemas::text::timestamp::format(
            muster_schemas::time::Time::from_seconds(second as i64),
            &jiff::tz::TimeZone::UTC,
        )
    };
    for job in jobs(rig) {
        let Job { id, user, name, cpus, node, .. } = job;
        let login = if user == ASKED_USER { "daemon".into() } else { format!("user{user}") };
        let (account, ending, start, end) = (
            user % ACCOUNTS,
            format!("{}|{}:0", job.state(), u8::from(job.has_failed)),
            time(job.started),
            time(job.ended),
        );
        let (given, cpu) = (
            format!("cpu={cpus},mem={cpus}G,node=1|n{node}"),
            duration::precise((job.ended - job.started) * cpus * (name % 100) * 10_000),
        );
        writeln!(
            out,
            "{id}|run{name}|{login}|{}|lab{account}|main|{ending}|{}|{start}|{end}|2-00:00:00|{given}|{cpu}|",
            job.uid(),
            time(job.submitted)
        )?;
        for (step, name, cpu, kilobytes) in
            [("batch", "batch", "00:00.010", 4000 + id % 999), ("0", "solver", &cpu, id * 7919 % 900_000)]
        {
            writeln!(
                out,
                "{id}.{step}|{name}|||lab{account}||{ending}|{start}|{start}|{end}||{given}|{cpu}|{kilobytes}K"
            )?;
        }
    }
    out.flush()?;
    let (seconds, said) = rig.shell("muster import --timezone UTC history 2>&1; rm history")?;
    let count = rig.size(JOBS);
    ensure!(said.contains(&format!("imported {count} jobs and {} steps", 2 * count)), "{said}");
    Ok(vec![("rows", 3.0 * count as f64 / seconds, "rows/s")])
}

fn import_slurm(rig: &mut Rig) -> Result<Figures> {
    let client =
        std::env::var("BENCH_MARIADB").context("BENCH_MARIADB must be a command that opens Slurm's database")?;
    let cluster = rig.shell("sacctmgr -nP show cluster format=cluster")?.1.trim().to_owned();
    let (mut out, all) = (BufWriter::new(File::create(rig.path("history.sql"))?), jobs(rig).collect::<Vec<_>>());
    writeln!(out, "SET sql_mode = '', unique_checks = 0;")?;
    for some in all.chunks(5000) {
        let ending = |job: &Job| {
            format!(
                "{}, {}, {}, {}, 'n{}', 1, '1={},2={},4=1'",
                if job.has_failed { 5 } else { 3 },
                256 * u32::from(job.has_failed),
                job.started,
                job.ended,
                job.node,
                job.cpus,
                job.cpus * 1024
            )
        };
        let common = "state, exit_code, time_start, time_end, nodelist, nodes_alloc, tres_alloc";
        let job = |job: &Job| {
            format!(
                "({0}, {0}, 'run{1}', {2}, 'lab{3}', 'main', {4}, {4}, {5}, 2880, 2, 1, {6})",
                job.id,
                job.name,
                job.uid(),
                job.user % ACCOUNTS,
                job.submitted,
                job.cpus,
                ending(job)
            )
        };
        let steps = |job: &Job| format!("({0}, -5, 'batch', 1, {1}), ({0}, 0, 'solver', 1, {1})", job.id, ending(job));
        let columns = "job_db_inx, id_job, job_name, id_user, account, `partition`, time_submit, time_eligible, cpus_req, timelimit, id_assoc, id_qos";
        writeln!(
            out,
            "INSERT INTO {cluster}_job_table ({columns}, {common}) VALUES {};",
            some.iter().map(job).collect::<Vec<_>>().join(",")
        )?;
        let columns = "job_db_inx, id_step, step_name, task_cnt";
        writeln!(
            out,
            "INSERT INTO {cluster}_step_table ({columns}, {common}) VALUES {};",
            some.iter().map(steps).collect::<Vec<_>>().join(",")
        )?;
    }
    writeln!(out, "ANALYZE TABLE {cluster}_job_table, {cluster}_step_table;")?;
    out.flush()?;
    Ok(vec![(
        "rows",
        3.0 * all.len() as f64 / rig.shell(&format!("{client} <history.sql; rm history.sql"))?.0,
        "rows/s",
    )])
}

/// Run it with `TZ=UTC`.
fn history(rig: &mut Rig) -> Result<Figures> {
    let rows = |is_meant: fn(&Job) -> bool| 3 * jobs(rig).filter(|job| job.is_in_june() && is_meant(job)).count();
    let month = |runs, whom: &str, rows: usize| {
        let words = ["sacct", "-nP", whom, "-S", "2025-06-01", "-E", "2025-07-01"];
        // Slurm leaves out the steps that begin after the window.
        rig.median_ms(runs, &words, |listed| Ok(listed.lines().count().abs_diff(rows) <= rows / 100))
    };
    let mut times = Vec::new();
    for id in (1..=41).map(|place| (place * rig.size(JOBS) / 42).to_string()) {
        times.push(rig.median_ms(1, &["sacct", "-nP", "-j", &id], |listed| {
            Ok(listed.lines().count() == 3 && listed.starts_with(&id))
        })?);
    }
    times.sort_by(f64::total_cmp);
    Ok(vec![
        ("one-job", times[times.len() / 2], "ms"),
        ("users-month", month(21, "-udaemon", rows(|job| job.user == ASKED_USER))?, "ms"),
        ("everyones-month", month(3, "-a", rows(|_| true))?, "ms"),
    ])
}

fn dump(rig: &mut Rig) -> Result<Figures> {
    let (seconds, counted) = rig.shell("sacct -anP -S 2025-01-01 -E 2026-02-01 | wc -l")?;
    ensure!(counted.trim().parse() == Ok(3 * rig.size(JOBS)), "sacct listed {counted} rows");
    Ok(vec![("rows", 3.0 * rig.size(JOBS) as f64 / seconds, "rows/s")])
}

/// Only Muster has these. Run it with `TZ=UTC`.
fn analytics(rig: &mut Rig) -> Result<Figures> {
    let year = YEAR_BEGINS + YEAR_SECONDS;
    let used = jobs(rig).map(|job| job.cpus * (job.ended.min(year) - job.started.min(year))).sum::<u64>().to_string();
    let report = |words: &str| {
        let line = format!("exec sreport -nP -t seconds {words} start=2025-01-01 end=2026-01-01");
        rig.median_ms(5, &["sh", "-c", &line], |report| {
            Ok(report.lines().next().is_some_and(|first| first.contains(&used)))
        })
    };
    let (query, count) = (
        ["muster", "sql", "SELECT count(*), sum(cpu_seconds) FROM usage WHERE year(ended) < 2027"],
        rig.size(JOBS).to_string(),
    );
    Ok(vec![
        ("by-user", report("cluster AccountUtilizationByUser")?, "ms"),
        ("utilization", report("cluster Utilization")?, "ms"),
        ("sizes", report("job SizesByAccount")?, "ms"),
        ("first-sql", rig.median_ms(1, &query, |table| Ok(table.contains(&count)))?, "ms"),
        ("sql", rig.median_ms(3, &query, |table| Ok(table.contains(&count)))?, "ms"),
    ])
}

/// The pages that count jobs, with 100,000 jobs in the queue, each a record of its own.
fn scrape(rig: &mut Rig) -> Result<Figures> {
    let count = rig.size(100_000);
    rig.shell(&crate::rig::repeat(count, 4, "sbatch -Q -J $NAME -H --wrap true"))?;
    let status: serde_json::Value = serde_json::from_str(&rig.shell("muster status --json")?.1)?;
    let page = |name: &str, expected: String| {
        let url = format!("{}/metrics/{name}", status["http"].as_str().unwrap_or_default());
        rig.median_ms(11, &["curl", "-sf", &url], |page| Ok(page.contains(&expected)))
    };
    Ok(vec![
        ("jobs", page("jobs", format!("jobs_pending {count}"))?, "ms"),
        ("users", page("jobs-users-accts", format!("}} {count}"))?, "ms"),
        ("partitions", page("partitions", format!("}} {count}"))?, "ms"),
        ("scheduler", page("scheduler", format!("jobs_pending {count}"))?, "ms"),
    ])
}

/// The rate of an array of short jobs, alone and beside a query that never ends.
fn disturbed(rig: &mut Rig) -> Result<Figures> {
    const TASKS: usize = 4000;
    let array = format!("sbatch -J $NAME -W -o /dev/null -a 1-{TASKS} --wrap true");
    let query = "SELECT sum(hash(a.id * b.cpus)) FROM jobs a, jobs b";
    let alone = rig.shell(&array)?.0;
    let mut heavy = std::process::Command::new("muster").args(["sql", "--timeout", "20", query]).spawn()?;
    std::thread::sleep(std::time::Duration::from_secs(1));
    let beside = rig.shell(&array)?.0;
    ensure!(heavy.try_wait()?.is_none(), "the query ended before the jobs did");
    heavy.wait()?;
    Ok(vec![("alone", TASKS as f64 / alone, "jobs/s"), ("beside", TASKS as f64 / beside, "jobs/s")])
}
