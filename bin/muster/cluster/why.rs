//! `muster why`: what holds a job, or what ended it.

use std::io::Write;

use anyhow::{Context, Result};
use muster::{locate, sites};
use muster_bus::client::CallError;
use muster_schemas::{
    api::{Refusal, accounting::QueryJobs, policy::Why, scheduler::Filter},
    ids::Selector,
};

use crate::slurm::fields::printable;

pub fn run(job: Selector) -> Result<()> {
    let mut client = locate::connect()?;
    let lines = match sites::follow(&mut client, |client| client.call(&Why { job: job.clone() })) {
        // The queue forgets a job soon after it has ended.
        Err(CallError::Refused(Refusal::UnknownJob | Refusal::AlreadyEnded)) => {
            let filter = Filter { jobs: vec![job.clone()], ..Filter::default() };
            let record = sites::records(&mut locate::connect()?, &QueryJobs { filter, ..QueryJobs::default() })?
                .jobs
                .pop()
                .with_context(|| format!("there is no job {job}"))?;
            vec![format!("Job {job} has ended as {}.", record.run.state.name()), record.cause()]
        }
        answer => answer?,
    };
    Ok(lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{}", printable(line)))?)
}
