//! `muster report`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster::{locate, say};
use muster_bus::client::Client;
use muster_pages::report::Report;
use muster_schemas::{
    accounting::JobRecord,
    api::{
        accounting::{GetHistories, QueryJobs},
        node::GetHistory,
    },
    event::PartHistory,
    ids::Selector,
    time::Time,
};

/// What a silent node has is left out.
const NODE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Arguments {
    job: Selector,
    /// Where to write it; `-` is standard output (default: job-JOB.html)
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// Those of ended steps from accounting, and of running ones from their nodes.
pub fn histories(client: &mut Client, job: &JobRecord) -> Result<Vec<PartHistory>> {
    let (mut all, nodes) = (client.call(&GetHistories::of(job))?, job.running_on());
    nodes.iter().try_for_each(|node| client.begin(&GetHistory { node: node.clone(), job: job.id }).map(drop))?;
    let deadline = Instant::now() + NODE_PATIENCE;
    for _ in &nodes {
        all.extend(
            client
                .next_answer(Some(deadline))?
                .and_then(|answer| answer.decode::<GetHistory>().ok())
                .into_iter()
                .flatten(),
        );
    }
    Ok(all.into_iter().unique_by(|part| (part.key, part.node.clone())).collect())
}

pub fn run(Arguments { job: selector, output }: Arguments) -> Result<()> {
    ensure!(selector.step.is_none(), "give a job, not a step");
    let mut client = locate::connect()?;
    let records = muster::sites::records(&mut client, &QueryJobs::about(&selector))?;
    let job = records.find(&selector).with_context(|| format!("there is no job {selector}"))?;
    let (histories, zone) = (&histories(&mut client, job)?, &jiff::tz::TimeZone::system());
    let page = Report { cluster: &records.cluster, job, histories, now: Time::now(), zone, is_served: false }.page();
    let path = output.clone().unwrap_or_else(|| format!("job-{selector}.html").into());
    super::deliver(Some(&path), |out| out.write_all(page.as_bytes()))?;
    output.is_none().then(|| say!("muster: wrote {}", path.display()));
    Ok(())
}
