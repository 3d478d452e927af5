//! `muster events`: prints jobs' changes of state as they happen.

use std::io::{BufWriter, Write};

use anyhow::{Context, Result, ensure};
use muster::{locate, say, users};
use muster_schemas::{
    api::events::{AwaitEvents, JobEvent},
    ids::{Selector, Uid},
    job::JobState,
    text::timestamp,
};
use serde_json::json;

#[derive(clap::Args)]
pub struct Arguments {
    /// Only these jobs, arrays or tasks of arrays
    #[arg(value_name = "JOB", value_parser = super::wait::job)]
    jobs: Vec<Selector>,
    /// Only the jobs of these users
    #[arg(short, long = "user", value_name = "USERS", value_delimiter = ',', value_parser = users::find)]
    users: Vec<Uid>,
    /// Only changes to these states
    #[arg(short = 't', long, value_delimiter = ',', value_parser = state)]
    states: Vec<JobState>,
    /// Begin after the event of this number, instead of now; 0 gives all that are kept
    #[arg(long, value_name = "NUMBER")]
    after: Option<u64>,
    /// Exit after so many events
    #[arg(short = 'n', long)]
    count: Option<usize>,
    /// Print a JSON object on each line
    #[arg(long)]
    json: bool,
}

fn state(name: &str) -> Result<JobState> {
    JobState::from_name(name).context("there is no such state")
}

pub fn run(Arguments { jobs, users, states, after, count, json }: Arguments) -> Result<()> {
    let (mut client, mut out, zone) =
        (locate::connect()?, BufWriter::new(std::io::stdout()), jiff::tz::TimeZone::system());
    let latest = client.call(&AwaitEvents::default())?.last;
    ensure!(after.is_none_or(|after| after <= latest), "the cluster's latest event is number {latest}");
    let mut call = AwaitEvents { after: after.or(Some(latest)), jobs, users, states };
    let (mut left, mut names) = (count.unwrap_or(usize::MAX), std::collections::HashMap::new());
    while left > 0 {
        let news = client.wait(&call)?;
        if news.has_gap {
            say!("muster: warning: some events are no longer kept; sacct has every job");
        }
        for event in news.events.iter().take(left) {
            let JobEvent { number, job, uid, state, exit, .. } = event;
            let (time, id, state) = (timestamp::format(event.time, &zone), event.selector().to_string(), state.name());
            let user = names.entry(*uid).or_insert_with(|| users::name_of(*uid));
            if json {
                let fields = json!({
                    "number": number, "time": event.time.0 as f64 / 1e6, "job": id, "job_id": job, "user": user,
                    "state": state, "exit_code": exit.map(|exit| exit.code), "signal": exit.map(|exit| exit.signal),
                });
                writeln!(out, "{fields}")?;
            } else {
                let exit = exit.map(|exit| format!(" {exit}")).unwrap_or_default();
                writeln!(out, "{number} {time} {id} {user} {state}{exit}")?;
            }
        }
        out.flush()?;
        (call.after, left) = (Some(news.last), left.saturating_sub(news.events.len()));
    }
    Ok(())
}
