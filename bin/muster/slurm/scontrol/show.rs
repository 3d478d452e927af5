//! `scontrol show`.

use std::io::{BufWriter, Write};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use muster::{failure::verbatim, locate, users};
use muster_schemas::{
    SLURM_VERSION,
    api::scheduler::{Filter, GetConfig, ListJobs, ListNodes, Nodes, Ping},
    config::keys::{KEYS, hint},
    ids::Selector,
    text::hostlist,
};

use super::{Options, keyword, records};
use crate::slurm::{
    fields::{Style, Units, printable, steps::StepRow},
    json, values,
};

const ENTITIES: &[&str] = &[
    "jobs",
    "jobid",
    "nodes",
    "nodename",
    "partitions",
    "partitionname",
    "steps",
    "config",
    "hostnames",
    "hostlist",
    "hostlistsorted",
    "reservations",
];

pub fn run(options: &Options, words: &[String]) -> Result<u8> {
    let (first, rest) = words.split_first().ok_or_else(|| verbatim(1, "too few arguments for keyword:show"))?;
    let (entity, name) = first
        .split_once('=')
        .map_or((&**first, rest.first().map(|name| &**name)), |(entity, name)| (entity, Some(name)));
    anyhow::ensure!(rest.len() <= 1, "too many arguments for keyword:show");
    let style = Style::new(Units::Fitting);
    let (records, if_none) = match keyword(entity, ENTITIES) {
        Some("jobs" | "jobid") if let Some(notation) = options.notation => {
            return json::print(notation, "jobs", list(name, false)?.0.jobs.0.iter().map(|job| json::job(job, &style)));
        }
        Some("nodes" | "nodename") if let Some(notation) = options.notation => {
            let cluster = named_nodes(name)?;
            return json::print(
                notation,
                "nodes",
                cluster.nodes.iter().map(|node| json::node(node, &cluster.partitions, &style)),
            );
        }
        Some(other) if options.notation.is_some() => bail!("--json and --yaml are not supported for {other}"),
        Some("jobs" | "jobid") => (jobs(name, options, &style)?, "No jobs in the system"),
        Some("steps") => (steps(name, &style)?, "No steps in the system"),
        Some("nodes" | "nodename") => (nodes(name, &style)?, "No nodes in the system"),
        Some("partitions" | "partitionname") => (partitions(name, &style)?, "No partitions in the system"),
        Some("reservations") => (Vec::new(), "No reservations in the system"),
        Some("config") => return print_lines(config(&style)?),
        Some(form) => return print_lines(hosts(form, name)?),
        None => return Err(verbatim(1, format!("invalid entity:{entity} for keyword:show"))),
    };
    if records.is_empty() {
        return print_lines((!options.quiet).then(|| if_none.to_owned()));
    }
    let (separator, end) = if options.one_line { (" ", "") } else { ("\n   ", "\n") };
    print_lines(records.iter().map(|lines| lines.iter().map(|line| printable(line)).join(separator) + end))
}

/// Slurm says this on standard output, and scripts look for it there.
fn not_found(what: String) -> anyhow::Error {
    writeln!(std::io::stdout(), "{what} not found").map_or_else(Into::into, |()| verbatim(1, ""))
}

fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<u8> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(out.flush().map(|()| 0)?)
}

fn list(name: Option<&str>, with_steps: bool) -> Result<(muster_schemas::api::scheduler::Listing, Vec<Selector>)> {
    let jobs = name.map(Selector::parse_list).transpose()?.unwrap_or_default();
    let listing = locate::connect()?
        .call(&ListJobs { filter: Filter { jobs: jobs.clone(), ..Filter::default() }, with_steps })?;
    if name.is_some() && listing.jobs.0.is_empty() {
        return Err(verbatim(1, "slurm_load_jobs error: Invalid job id specified"));
    }
    Ok((listing, jobs))
}

fn jobs(name: Option<&str>, options: &Options, style: &Style) -> Result<Vec<Vec<String>>> {
    Ok(list(name, false)?.0.jobs.0.iter().map(|job| records::job(job, options.details, style)).collect())
}

fn steps(name: Option<&str>, style: &Style) -> Result<Vec<Vec<String>>> {
    let (listing, selectors) = list(name, true)?;
    let rows = StepRow::all_in(listing, &selectors);
    match name {
        Some(name) if rows.is_empty() => Err(not_found(format!("Job step {name}"))),
        _ => Ok(rows.iter().map(|row| records::step(row, style)).collect()),
    }
}

fn named_nodes(names: Option<&str>) -> Result<Nodes> {
    let mut cluster = locate::connect()?.call(&ListNodes {})?;
    if let Some(names) = names {
        let by_name: std::collections::HashMap<_, _> =
            cluster.nodes.iter().map(|node| (&node.config.name, node)).collect();
        let find =
            |name| by_name.get(&name).map(|node| (*node).clone()).ok_or_else(|| not_found(format!("Node {name}")));
        cluster.nodes = hostlist::expand(names)?.into_iter().map(find).try_collect()?;
    }
    Ok(cluster)
}

fn nodes(names: Option<&str>, style: &Style) -> Result<Vec<Vec<String>>> {
    let cluster = named_nodes(names)?;
    Ok(cluster.nodes.iter().map(|node| records::node(node, &cluster.partitions, style)).collect())
}

fn partitions(name: Option<&str>, style: &Style) -> Result<Vec<Vec<String>>> {
    let cluster = locate::connect()?.call(&ListNodes {})?;
    let meant = cluster.partitions.iter().filter(|partition| name.is_none_or(|name| *name == *partition.name));
    let records = meant.map(|partition| records::partition(partition, &cluster.nodes, style)).collect_vec();
    match name {
        Some(name) if records.is_empty() => Err(not_found(format!("Partition {name}"))),
        _ => Ok(records),
    }
}

fn hosts(form: &str, list: Option<&str>) -> Result<Vec<String>> {
    let own = std::env::var("SLURM_JOB_NODELIST").ok().filter(|_| form == "hostnames");
    let hosts = values::hosts(list.or(own.as_deref()).context("host list is empty")?)?;
    match form {
        "hostnames" => Ok(hosts.iter().map(|host| host.to_string()).collect()),
        "hostlist" => Ok(vec![hostlist::compress(&hosts)]),
        "hostlistsorted" => Ok(vec![hostlist::sorted(&hosts)]),
        _ => bail!("show {form} is not supported by Muster"),
    }
}

fn config(style: &Style) -> Result<Vec<String>> {
    let (dir, mut client) = (locate::cluster(), locate::connect()?);
    let (config, pong) = (client.call(&GetConfig {})?, client.call(&Ping {})?);
    let administrator = format!("{}({})", users::name_of(pong.administrator), pong.administrator);
    let facts = [
        ("NEXT_JOB_ID", pong.next_job.to_string()),
        ("SLURM_CONF", dir.config().display().to_string()),
        ("SLURM_VERSION", SLURM_VERSION.into()),
        ("SlurmctldHost[0]", format!("{}(127.0.0.1)", pong.host)),
        ("SlurmdSpoolDir", dir.spool("%n").display().to_string()),
        ("SlurmdUser", administrator.clone()),
        ("SlurmUser", administrator),
        ("StateSaveLocation", dir.0.join("state").display().to_string()),
    ];
    let settings = KEYS.iter().filter_map(|key| Some((key.name, key.show(&config.settings)?))).chain(facts.clone());
    let hints = config.settings.inert.iter().filter_map(|(name, value)| Some((hint(name)?, value.clone())));
    let settings = settings.chain(hints.filter(|(name, _)| facts.iter().all(|(fact, _)| !fact.starts_with(name))));
    let lines =
        settings.sorted_by_key(|(name, _)| name.to_lowercase()).map(|(name, value)| format!("{name:<23} = {value}"));
    let (gathering, general): (Vec<_>, Vec<_>) = lines.partition(|line| line.starts_with("ProfileHDF5"));
    let heading = vec![format!("Configuration data as of {}", style.time(style.now))];
    Ok([
        heading,
        general,
        vec!["\nAccount Gather Configuration:".into()],
        gathering,
        vec![format!("\n{}", super::ping_line(&pong.host, "UP"))],
    ]
    .concat())
}
