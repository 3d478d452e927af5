//! `muster wait`: returns when jobs have ended.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use muster::{locate, sites};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{
        Refusal,
        accounting::{PingAccounting, QueryJobs},
        events::AwaitEvents,
        scheduler::{AwaitJob, Filter, ListJobs, Until},
    },
    ids::Selector,
    job::{Exit, JobState},
};

/// How a job ended; of several, the one that fared worst.
pub struct End {
    state: JobState,
    exit: Exit,
}

impl End {
    pub fn code(&self) -> u8 {
        self.exit.code.max((self.state != JobState::Completed).into())
    }
}

/// An id as `sbatch --parsable` or `qsub` prints it.
pub fn job(text: &str) -> Result<Selector> {
    let text = text.split(';').next().unwrap_or_default();
    let selector = text.parse::<Selector>().or_else(|problem| crate::pbs::job_id("", text).map_err(|_| problem))?;
    ensure!(selector.step.is_none(), "that is a step, not a job");
    Ok(selector)
}

pub fn run(jobs: &[Selector]) -> Result<u8> {
    let (mut client, mut worst) = (locate::connect()?, 0);
    // A mistyped id must not show only after the others have run for hours.
    let unknown = client.call(&ListJobs { filter: of(jobs), ..ListJobs::default() })?.unknown;
    unknown.first().map_or(Ok(()), |job| Err(anyhow::anyhow!("there is no job {job}")))?;
    let aim = client.site.clone();
    for (place, job) in jobs.iter().enumerate() {
        client.site = aim.clone();
        let progress = muster::progress::bar(jobs.len());
        progress.set_position(place as u64);
        let end = await_end(&mut client, job).with_context(|| format!("job {job}"))?;
        drop(progress);
        writeln!(std::io::stdout(), "{job} {} {}", end.state.name(), end.exit)?;
        worst = end.code().max(worst);
    }
    Ok(worst)
}

fn of(jobs: &[Selector]) -> Filter {
    Filter { jobs: jobs.into(), ..Filter::default() }
}

pub fn await_end(client: &mut Client, job: &Selector) -> Result<End> {
    let (filter, aim) = (of(std::slice::from_ref(job)), client.site.clone());
    if job.tasks.is_some() || job.offset.is_some() {
        let origin = client.wait(&ListJobs { filter: filter.clone(), ..ListJobs::default() })?.elsewhere.pop();
        if let Some(origin) = origin {
            client.site = sites::way_to(&sites::all(client)?, &origin);
        }
        await_parts(client, &filter)?;
    } else {
        match sites::follow(client, |client| client.wait(&AwaitJob { job: job.job, until: Until::Ended })) {
            Ok(awaited) => return Ok(End { state: awaited.job.0.state, exit: awaited.job.0.exit }),
            // It ended so long ago that only accounting remembers.
            Err(CallError::Refused(Refusal::AlreadyEnded)) => {}
            Err(problem) => return Err(problem.into()),
        }
    }
    client.site = aim;
    // This waits out an outage of accounting.
    client.wait(&PingAccounting {})?;
    let records = sites::records(client, &QueryJobs { filter, ..QueryJobs::default() })?.jobs;
    let ends = records.iter().map(|record| End { state: record.run.state, exit: record.run.exit });
    ends.max_by_key(End::code).context("there is no record of it")
}

/// Tasks of an array have no ids of their own until they start.
fn await_parts(client: &mut Client, filter: &Filter) -> Result<()> {
    let live = ListJobs { filter: Filter { states: JobState::LIVE.into(), ..filter.clone() }, ..ListJobs::default() };
    let states = JobState::NAMES.iter().map(|(state, ..)| *state).filter(|state| state.is_final()).collect();
    let mut ends = AwaitEvents { jobs: filter.jobs.clone(), states, ..AwaitEvents::default() };
    loop {
        ends.after = Some(client.wait(&ends)?.last);
        if client.wait(&live)?.jobs.0.is_empty() {
            return Ok(());
        }
    }
}
