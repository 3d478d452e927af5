//! Times whichever Slurm commands are on `PATH`, so it measures real Slurm too. A workload reports a
//! figure only after checking that its jobs ran exactly once and that accounting agrees.

mod clients;
mod costs;
mod emulated;
mod endurance;
mod federation;
mod history;
mod policy;
mod preemption;
mod rig;
mod scale;
mod workloads;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rig::Rig;
use serde::{Deserialize, Serialize};

/// It needs an empty cluster of four nodes on this host.
#[derive(Parser)]
struct Arguments {
    /// The workloads to run; by default, those that use only Slurm's commands
    workloads: Vec<String>,
    /// Multiply every workload's size
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// The JSON that an earlier run printed, to compare with
    #[arg(long)]
    against: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Figure {
    value: f64,
    /// One that ends in `/s` is a rate; for the others, less is better.
    unit: String,
}

pub type Figures = Vec<(&'static str, f64, &'static str)>;
pub type Workload = (&'static str, fn(&mut Rig) -> Result<Figures>);

fn main() -> Result<()> {
    let Arguments { workloads, scale, against } = Arguments::parse();
    let all = || {
        workloads::ALL
            .iter()
            .chain(clients::ALL)
            .chain(costs::ALL)
            .chain(history::ALL)
            .chain(policy::ALL)
            .chain(preemption::ALL)
            .chain(endurance::ALL)
            .chain(federation::ALL)
            .chain(scale::ALL)
    };
    if let Some(unknown) = workloads.iter().find(|name| all().all(|(known, _)| known != name)) {
        anyhow::bail!(
            "no workload is called {unknown}; there are {:?}",
            all().map(|(name, _)| name).collect::<Vec<_>>()
        );
    }
    let read = |path| anyhow::Ok(serde_json::from_slice::<BTreeMap<String, Figure>>(&std::fs::read(path)?)?);
    let base = against.map(read).transpose().context("cannot read the earlier run")?.unwrap_or_default();
    let mut rig = Rig::new(scale)?;
    ensure!(rig.shell("squeue -h")?.1.is_empty(), "the queue is not empty");
    let mut results = BTreeMap::new();
    let count = if workloads.is_empty() { workloads::ALL.len() } else { usize::MAX };
    for (name, run) in
        all().take(count).filter(|(name, _)| workloads.is_empty() || workloads.iter().any(|wanted| wanted == name))
    {
        rig.begin(name)?;
        let figures = run(&mut rig).with_context(|| format!("the workload {name} failed"));
        rig.clear()?;
        for (figure, value, unit) in figures? {
            let name = format!("{name}.{figure}");
            let ratio = base
                .get(&name)
                .map(|base| (base.value, if unit.ends_with("/s") { value / base.value } else { base.value / value }));
            let comparison =
                ratio.map(|(base, ratio)| format!("against {base:10.2}  {ratio:7.2}x")).unwrap_or_default();
            eprintln!("{name:24}{value:12.2} {unit:10}{comparison}");
            results.insert(name, Figure { value, unit: unit.into() });
        }
    }
    println!("{}", serde_json::to_string_pretty(&results)?);
    Ok(())
}
