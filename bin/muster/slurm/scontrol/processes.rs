//! `scontrol listjobs`, `liststeps`, `listpids` and `pidinfo`: what runs on a node.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster::{failure::verbatim, locate};
use muster_bus::client::Client;
use muster_schemas::{
    api::{
        node::{SampleStep, Sampled},
        scheduler::{Filter, ListJobs, ListNodes},
    },
    ids::{Name, Selector},
    job::JobState,
    time::YEAR_SECONDS,
};

use crate::slurm::fields::{Style, Units, steps::StepRow};

/// The steps on the named node; or else on the node of the surrounding job, or on this host's.
fn parts(client: &mut Client, node: Option<&String>, jobs: Vec<Selector>) -> Result<Vec<(StepRow, Vec<Name>)>> {
    let (named, host) = (node.cloned().or(std::env::var("SLURMD_NODENAME").ok()), muster_host::machine::host_name());
    let nodes = client.call(&ListNodes::default())?.nodes.into_iter().filter(|node| match &named {
        Some(name) => **name == *node.config.name,
        None => node.status.inventory.as_ref().is_some_and(|inventory| inventory.host == host),
    });
    let nodes: Vec<Name> = nodes.map(|node| node.config.name).collect();
    ensure!(!nodes.is_empty(), "{} is not a node of this cluster", named.unwrap_or(host));
    let filter =
        Filter { jobs: jobs.clone(), nodes: nodes.clone(), states: JobState::LIVE.into(), ..Filter::default() };
    let rows = StepRow::all_in(
        client.call(&ListJobs { filter, with_steps: true, with_hidden: true, ..ListJobs::default() })?,
        &jobs,
    );
    let here = |row: StepRow| {
        let own: Vec<Name> = nodes.iter().filter(|node| row.step.running_on.contains(*node)).cloned().collect();
        (!own.is_empty()).then_some((row, own))
    };
    Ok(rows.into_iter().filter_map(here).collect())
}

/// Another user's step, or one that has just ended, shows none.
fn samples(client: &mut Client, row: &StepRow, nodes: &[Name]) -> Vec<Sampled> {
    nodes.iter().filter_map(|node| client.call(&SampleStep { node: node.clone(), key: row.step.key }).ok()).collect()
}

pub fn run(verb: &str, words: &[String]) -> Result<u8> {
    let (mut client, mut out) = (locate::connect()?, std::io::stdout().lock());
    let (subject, node) = if verb.ends_with("jobs") || verb.ends_with("steps") {
        (None, words.first())
    } else {
        (words.first(), words.get(1))
    };
    let jobs = subject.filter(|id| verb == "listpids" && *id != "*").map(|id| id.parse()).transpose()?;
    let parts = parts(&mut client, node, jobs.into_iter().collect())?;
    if verb == "pidinfo" {
        let pid: i32 = subject.and_then(|pid| pid.parse().ok()).context("give a process id")?;
        let holder = parts
            .iter()
            .find(|(row, nodes)| samples(&mut client, row, nodes).iter().any(|sample| sample.pids.contains(&pid)));
        let (job, style) = (
            &holder.ok_or_else(|| verbatim(1, "Failed to locate job for requested pid"))?.0.job,
            Style::new(Units::Fitting),
        );
        let end = job.deadline().unwrap_or(style.now.plus_seconds(YEAR_SECONDS));
        writeln!(
            out,
            "Slurm JobId={} ends at {}\n\nJob remaining time is {}",
            job.id,
            style.in_words(end),
            end.seconds_since(style.now)
        )?;
        return Ok(0);
    }
    if parts.is_empty() {
        return Err(verbatim(
            1,
            subject.map_or("No job steps exist on this node.".into(), |id| {
                format!("Job {id} does not exist on this node.")
            }),
        ));
    }
    match verb {
        "listjobs" => {
            writeln!(out, "JOBID")?;
            parts.iter().map(|(row, _)| row.job.id.0).unique().try_for_each(|id| writeln!(out, "{id:<8}"))?;
        }
        "liststeps" => {
            writeln!(out, "JOBID    STEPID  ")?;
            parts
                .iter()
                .try_for_each(|(row, _)| writeln!(out, "{:<8} {:<8}", row.job.id.0, row.step.key.step.to_string()))?;
        }
        _ => {
            writeln!(out, "PID      JOBID    STEPID   LOCALID GLOBALID")?;
            for (row, nodes) in &parts {
                for Sampled { pids, leaders, .. } in samples(&mut client, row, nodes) {
                    for pid in pids {
                        let task = leaders.iter().find_position(|(_, leader)| *leader == pid);
                        let (local, rank) = task.map_or(("-".into(), "-".into()), |(local, (rank, _))| {
                            (local.to_string(), rank.to_string())
                        });
                        writeln!(
                            out,
                            "{pid:<8} {:<8} {:<8} {local:<7} {rank:<8} ",
                            row.job.id.0,
                            row.step.key.step.to_string()
                        )?;
                    }
                }
            }
        }
    }
    Ok(0)
}
