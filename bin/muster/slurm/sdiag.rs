//! `sdiag`: what the scheduler has done, and how long that took.

use std::{cmp::Reverse, ffi::OsString, io::Write};

use anyhow::Result;
use itertools::Itertools;
use muster::{
    locate,
    options::{Command, Opt, flag, optional, put, value},
    sites::Clusters,
    users,
};
use muster_schemas::{
    api::scheduler::{Diagnose, Diagnosis, Timings},
    time::Time,
};
use serde_json::json;

use super::{
    fields::{Style, Units},
    json::{self, Notation},
};

#[derive(Default)]
pub(super) struct Options {
    reset: bool,
    /// The largest goes first. Unset: the count.
    order: Option<fn(&Timings) -> u64>,
    notation: Option<Notation>,
    clusters: Clusters,
}

fn order(options: &mut Options, key: fn(&Timings) -> u64) -> Result<()> {
    put(&mut options.order, key)
}

const TABLE: &[Opt<Options>] = &[
    flag("a,all", "show the figures, which is the default").does(|o, _| put(&mut o.reset, false)),
    value("M,cluster", "name", "ask this site").does(|o, v| o.clusters.add(v)),
    optional("json", "parser", "print them as JSON").does(|o, v| put(&mut o.notation, Notation::Json.by(v)?)),
    flag("r,reset", "start the counts anew").does(|o, _| put(&mut o.reset, true)),
    flag("i,sort-by-id", "sort requests by name, and users by number").does(|o, _| order(o, |_| 0)),
    flag("t,sort-by-time", "sort by the total time").does(|o, _| order(o, |timings| timings.total_us)),
    flag("T,sort-by-time2", "sort by the mean time").does(|o, _| order(o, Timings::mean_us)),
    optional("yaml", "parser", "print them as YAML").does(|o, v| put(&mut o.notation, Notation::Yaml.by(v)?)),
];

pub(super) static SDIAG: Command<Options> = Command::new("sdiag", "", TABLE, "");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let options = SDIAG.read_options(arguments)?;
    options.clusters.aim()?;
    let (mut client, style) = (locate::connect()?, Style::new(Units::Fitting));
    let counts = client.call(&Diagnose { reset: false })?;
    if options.reset {
        client.call(&Diagnose { reset: true })?;
        return Ok(writeln!(std::io::stdout(), "Reset scheduling statistics").map(|()| 0)?);
    }
    let Diagnosis {
        cluster,
        since,
        submitted,
        started,
        completed,
        cancelled,
        failed,
        pending,
        running,
        passes,
        backfilled,
        by_verb,
        by_user,
        ..
    } = &counts;
    let order = |timings: &Timings| Reverse(options.order.map_or(timings.count, |key| key(timings)));
    let verbs = by_verb.iter().sorted_by_key(|(_, timings)| order(timings));
    let users = by_user.iter().sorted_by_key(|(_, timings)| order(timings));
    let per_minute = passes.count / (style.now.seconds_since(*since) / 60).max(1);
    if let Some(notation) = options.notation {
        let figures = |timings: &Timings| json!({"count": timings.count, "total_time": timings.total_us, "average_time": json::number::<u64>(timings.mean_us())});
        let verbs = verbs.map(|(verb, timings)| json::joined([json!({"message_type": verb}), figures(timings)]));
        let users = users.map(|(uid, timings)| {
            json::joined([json!({"user_id": uid, "user": users::name_of(*uid)}), figures(timings)])
        });
        let statistics = json!({
            "req_time": json::time(style.now), "req_time_start": json::time(*since), "job_states_ts": json::time(style.now),
            "jobs_submitted": submitted, "jobs_started": started, "jobs_completed": completed, "jobs_canceled": cancelled,
            "bf_backfilled_jobs": backfilled, "jobs_failed": failed, "jobs_pending": pending, "jobs_running": running,
            "schedule_cycle_max": passes.longest_us, "schedule_cycle_last": passes.last_us, "schedule_cycle_sum": passes.total_us,
            "schedule_cycle_total": passes.count, "schedule_cycle_mean": passes.mean_us(), "schedule_cycle_per_minute": per_minute,
            "schedule_queue_length": pending, "rpcs_by_message_type": verbs.collect_vec(), "rpcs_by_user": users.collect_vec(),
        });
        return json::print_object(notation, cluster, "statistics", statistics);
    }
    let (mut out, rule) = (std::io::stdout().lock(), "*".repeat(55));
    let moment = |time: Time| format!("{} ({})", style.in_words(time), time.seconds());
    let now = moment(style.now);
    writeln!(
        out,
        "{rule}\nsdiag output at {now}\nData since      {}\n{rule}\nServer thread count:  1\n",
        moment(*since)
    )?;
    writeln!(out, "Jobs submitted: {submitted}\nJobs started:   {started}\nJobs completed: {completed}")?;
    writeln!(out, "Jobs canceled:  {cancelled}\nJobs failed:    {failed}\n")?;
    writeln!(out, "Job states ts:  {now}\nJobs pending:   {pending}\nJobs running:   {running}\n")?;
    writeln!(
        out,
        "Main schedule statistics (microseconds):\n\tLast cycle:   {}\n\tMax cycle:    {}",
        passes.last_us, passes.longest_us
    )?;
    writeln!(out, "\tTotal cycles: {}\n\tMean cycle:   {}", passes.count, passes.mean_us())?;
    writeln!(out, "\tCycles per minute: {per_minute}\n\tLast queue length: {pending}")?;
    writeln!(out, "\nBackfilling stats\n\tTotal backfilled jobs (since last stats cycle start): {backfilled}")?;
    let figures = |timings: &Timings| {
        format!("count:{:<6} ave_time:{:<6} total_time:{}", timings.count, timings.mean_us(), timings.total_us)
    };
    writeln!(out, "\nRemote Procedure Call statistics by message type")?;
    verbs.into_iter().try_for_each(|(verb, timings)| writeln!(out, "\t{verb:<47} {}", figures(timings)))?;
    writeln!(out, "\nRemote Procedure Call statistics by user")?;
    users.into_iter().try_for_each(|(uid, timings)| {
        writeln!(out, "\t{:<16}({:>8}) {}", users::name_of(*uid), uid.0, figures(timings))
    })?;
    Ok(0)
}
