//! `tracejob`: what has happened to a job, to the millisecond.

use std::{ffi::OsString, io::Write};

use anyhow::{Result, ensure};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, hint, value},
};
use muster_schemas::{
    api::{
        accounting::QueryJobs,
        scheduler::{Filter, ListJobs},
    },
    job::Job,
};

use super::attributes::exit_status;
use crate::slurm::fields::{Style, Units, printable};

const TABLE: &[Opt<()>] = &[value("n,days", "n", "a hint: a job is found however old it is").does(hint)];

pub static TRACEJOB: Command<()> = Command::new(
    "tracejob",
    "JOB...",
    TABLE,
    "a,no-accounting c,count f,filter l,no-scheduler m,no-mom p,path s,no-server w,width",
)
.of_pbs();

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let ((), ids) = TRACEJOB.read(arguments)?;
    ensure!(!ids.is_empty(), "give a job");
    let (mut client, style) = (locate::connect()?, Style::new(Units::Fitting));
    for id in &ids {
        let id = super::job_id("tracejob", id)?;
        let filter = Filter { jobs: vec![id.clone()], ..Filter::default() };
        let live = client.call(&ListJobs { filter: filter.clone(), ..ListJobs::default() })?.jobs.0;
        let records = client.call(&QueryJobs { filter, all_attempts: true, ..QueryJobs::default() })?;
        let (server, name, mut events) = (&records.cluster, super::show_id(&id, &records.cluster), Vec::new());
        if records.jobs.is_empty() {
            return Err(verbatim(1, format!("tracejob: Couldn't find Job Id {name}")));
        }
        for record in &records.jobs {
            events.extend((record.attempt == 0).then(|| {
                (
                    record.submitted,
                    0,
                    'S',
                    format!(
                        "Job Queued at request of {}, job name = {}, queue = {}",
                        record.user, record.run.name, record.partition
                    ),
                )
            }));
            events.extend(record.run.started.map(|at| {
                (
                    at,
                    3,
                    'L',
                    format!(
                        "Job run on {}{}",
                        record.run.node_list,
                        record.array_id.split_once('_').map(|(_, task)| format!(", subjob {task}")).unwrap_or_default()
                    ),
                )
            }));
            let status = record
                .run
                .started
                .filter(|_| record.run.state != muster_schemas::job::JobState::Requeued)
                .map(|_| format!("Exit_status={} ", exit_status(record.run.state, record.run.exit)));
            events.extend(record.run.ended.map(|at| (at, 4, 'S', status.unwrap_or_default() + &record.cause())));
        }
        let is_own = |job| live.iter().any(|own: &Job| own.id == job);
        let displacements = live.iter().flat_map(|job| &job.displacements);
        let considered = displacements.clone().filter(|(_, _, by)| is_own(*by)).map(|(at, ..)| *at);
        let considered = considered.chain(records.jobs.iter().filter_map(|record| record.run.started)).unique();
        events.extend(considered.map(|at| (at, 1, 'L', "Considering job to run".into())));
        events.extend(displacements.map(|(at, job, by)| match is_own(*by) {
            true => (*at, 2, 'L', format!("Preempting job {job}.{server}")),
            false => (*at, 2, 'L', format!("Job preempted by {by}.{server}")),
        }));
        let line = |(at, _, source, text): (_, _, _, String)| {
            format!("{}  {source}    {}", style.formatted(at, "%m/%d/%Y %H:%M:%S%.3f"), printable(&text))
        };
        writeln!(
            std::io::stdout(),
            "\nJob: {name}\n\n{}",
            events.into_iter().sorted_by_key(|event| (event.0, event.1)).dedup().map(line).format("\n")
        )?;
    }
    Ok(0)
}
