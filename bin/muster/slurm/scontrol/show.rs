//! `scontrol show`.

use std::io::{BufWriter, Write};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use muster::{failure::verbatim, locate, users};
use muster_schemas::{
    SLURM_VERSION,
    api::{
        federation::{GetSites, SiteView, Sites},
        policy::ListReservations,
        scheduler::{Filter, GetConfig, ListJobs, ListNodes, Listing, Nodes, Ping, Pong},
    },
    config::keys::{self, hint},
    ids::Selector,
    job::JobState,
    request,
    text::hostlist,
};

use super::{Options, keyword, records, reservations};
use crate::slurm::{
    fields::{Style, Units, printable, steps::StepRow},
    json, listings, values,
};

const ENTITIES: &str = "jobs jobid nodes nodename partitions partitionname steps config hostnames hostlist hostlistsorted \
    reservations federation topology burstbuffer licenses daemons";

/// Hints that scripts look for, with what they are taken to be when unset.
const SHOWN_HINTS: [(&str, &str); 7] = [
    ("AccountingStorageHost", "localhost"),
    ("AuthType", "auth/nats"),
    ("InactiveLimit", "0 sec"),
    ("MessageTimeout", "10 sec"),
    ("SlurmctldPort", "0"),
    ("SlurmdParameters", "(null)"),
    ("TmpFS", "/tmp"),
];

pub fn run(options: &Options, words: &[String]) -> Result<u8> {
    let (first, rest) = words.split_first().ok_or_else(|| verbatim(1, "too few arguments for keyword:show"))?;
    let (entity, name) = first
        .split_once('=')
        .map_or((&**first, rest.first().map(|name| &**name)), |(entity, name)| (entity, Some(name)));
    anyhow::ensure!(rest.len() <= 1, "too many arguments for keyword:show");
    let mut style = Style::new(Units::Fitting);
    let (records, if_none): (Vec<Vec<String>>, _) = match (keyword(entity, ENTITIES), options.notation) {
        (Some("jobs" | "jobid"), notation) => {
            let Listing { cluster, jobs, .. } = list(name, false, options)?.0;
            if let Some(notation) = notation {
                return json::print(
                    notation,
                    &cluster,
                    "jobs",
                    jobs.0.iter().map(|job| json::job(job, &cluster, &style)),
                );
            }
            style.cluster = cluster;
            let nodes = options.details.then(|| named_nodes(None)).transpose()?.map(|all| all.nodes);
            (jobs.0.iter().map(|job| records::job(job, nodes.as_deref(), &style)).collect(), "No jobs in the system")
        }
        (Some("steps"), notation) => {
            let (listing, selectors) = list(name, true, options)?;
            let (cluster, rows) = (listing.cluster.clone(), StepRow::all_in(listing, &selectors));
            match (notation, name) {
                (Some(notation), _) => {
                    return json::print(
                        notation,
                        &cluster,
                        "steps",
                        rows.iter().map(|row| json::step(row, &cluster, &style)),
                    );
                }
                (_, Some(name)) if rows.is_empty() => return Err(not_found(format!("Job step {name}"))),
                _ => (rows.iter().map(|row| records::step(row, &style)).collect(), "No steps in the system"),
            }
        }
        (Some("nodes" | "nodename"), notation) => {
            let Nodes { cluster, nodes, partitions } = named_nodes(name)?;
            if let Some(notation) = notation {
                return json::print(
                    notation,
                    &cluster,
                    "nodes",
                    nodes.iter().map(|node| json::node(node, &partitions, &style)),
                );
            }
            (
                nodes.iter().map(|node| records::node(node, &partitions, options.details, &style)).collect(),
                "No nodes in the system",
            )
        }
        (Some("partitions" | "partitionname"), notation) => {
            let Nodes { cluster, nodes, mut partitions } =
                locate::connect()?.call(&ListNodes { hide: !options.all && name.is_none() })?;
            partitions.retain(|partition| name.is_none_or(|name| *name == *partition.name));
            match (notation, name) {
                (_, Some(name)) if partitions.is_empty() => return Err(not_found(format!("Partition {name}"))),
                (Some(notation), _) => {
                    return json::print(
                        notation,
                        &cluster,
                        "partitions",
                        partitions.iter().map(|one| json::partition(one, &nodes, &style)),
                    );
                }
                _ => (
                    partitions.iter().map(|one| records::partition(one, &nodes, &style)).collect(),
                    "No partitions in the system",
                ),
            }
        }
        (Some("reservations"), notation) => {
            let mut all = locate::connect()?.call(&ListReservations {})?;
            all.reservations.retain(|(own, _)| name.is_none_or(|name| *name == *own.name));
            match (notation, name) {
                (_, Some(name)) if all.reservations.is_empty() => return Err(not_found(format!("Reservation {name}"))),
                (Some(notation), _) => {
                    return json::print(
                        notation,
                        &all.cluster,
                        "reservations",
                        all.reservations.iter().map(reservations::to_json),
                    );
                }
                _ => (
                    all.reservations.iter().map(|one| reservations::record(one, &style)).collect(),
                    "No reservations in the system",
                ),
            }
        }
        (Some("licenses"), _) => return licenses(options, name, &style),
        (Some("config"), Some(notation)) => {
            let (settings, pong) = settings()?;
            let value = |text: &str| match text.trim_end_matches(" sec").trim_end_matches(" min").parse::<u64>() {
                Ok(number) => number.into(),
                Err(_) => serde_json::Value::from(text.trim_start_matches("(null)")),
            };
            let all = settings.iter().map(|(name, text)| (String::from(*name), value(text))).collect();
            return json::print_object(notation, &pong.cluster, "slurm_conf", serde_json::Value::Object(all));
        }
        (Some(other), Some(_)) => bail!("--json and --yaml are not supported for {other}"),
        (Some("daemons"), _) => return print_lines([daemons()?]),
        (Some("topology"), _) => return print_lines(topology(name)?),
        (Some("federation"), _) => return print_lines(federation()?),
        (Some("burstbuffer"), _) => return Ok(0),
        (Some("config"), _) => return print_lines(config(&style)?),
        (Some(form), _) => return print_lines(hosts(form, name)?),
        (None, _) => return Err(verbatim(1, format!("invalid entity:{entity} for keyword:show"))),
    };
    if records.is_empty() {
        return print_lines((!options.quiet).then(|| if_none.to_owned()));
    }
    let (separator, end) = if options.one_line { (" ", "") } else { ("\n   ", "\n") };
    print_lines(records.iter().map(|lines| lines.iter().map(|line| printable(line)).join(separator) + end))
}

fn licenses(options: &Options, name: Option<&str>, style: &Style) -> Result<u8> {
    let all = locate::connect()?.call(&ListReservations {})?;
    let mut licenses = reservations::licenses(&all, style.now);
    licenses.retain(|(own, _)| name.is_none_or(|name| name == *own));
    if let Some(name) = name.filter(|_| licenses.is_empty()) {
        bail!("query \"{name}\" matched zero licenses.");
    } else if let Some(notation) = options.notation {
        let record = |(name, [total, used, reserved]): (_, [u64; 3])| serde_json::json!({"LicenseName": name, "Total": total, "Used": used, "Free": total.saturating_sub(used), "Reserved": reserved, "Remote": false});
        return json::print(notation, &all.cluster, "licenses", licenses.into_iter().map(record));
    }
    let (gap, none) = (
        if options.one_line { " " } else { "\n    " },
        licenses.is_empty().then(|| "No licenses configured in Slurm.".into()),
    );
    print_lines(none.into_iter().chain(licenses.iter().map(|(name, [total, used, reserved])| {
        format!(
            "LicenseName={name}{gap}Total={total} Used={used} Free={} Reserved={reserved} Remote=no",
            total.saturating_sub(*used)
        )
    })))
}

fn federation() -> Result<Vec<String>> {
    let Sites { federation, all } = locate::connect()?.call(&GetSites {})?;
    let line = |(place, view): (usize, &SiteView)| {
        let (member, address) = (&view.member, view.address.as_ref().map_or(":0".into(), ToString::to_string));
        let facts = format!(
            "{}:{address} ID:{} FedState:ACTIVE Features:{}",
            member.name,
            member.number,
            member.features.join(",")
        );
        let [is_up, is_synced] = [view.is_up, view.undelivered == 0].map(|is| if is { "Yes" } else { "No" });
        match place {
            0 => format!("Federation: {federation}\nSelf:       {facts}"),
            _ => format!("Sibling:    {facts} PersistConnSend/Recv:{is_up}/{is_up} Synced:{is_synced}"),
        }
    };
    Ok(all.iter().enumerate().filter(|_| !federation.is_empty()).map(line).collect())
}

/// All the switches, or the one of this name, or those above this node.
fn topology(name: Option<&str>) -> Result<Vec<String>> {
    let config = locate::connect()?.call(&GetConfig {})?;
    let switches = config.settings.scheduling.switches.iter();
    let named = switches
        .filter(|switch| name.is_none_or(|name| switch.nodes.iter().chain([&switch.name]).any(|own| **own == *name)));
    let lines = named.map(|switch| {
        let below = (switch.level > 0).then(|| format!(" Switches={}", hostlist::sorted(&switch.switches)));
        format!(
            "SwitchName={} Level={} LinkSpeed=1 Nodes={}{}",
            switch.name,
            switch.level,
            hostlist::sorted(&switch.nodes),
            below.unwrap_or_default()
        )
    });
    let lines = lines.collect_vec();
    name.filter(|_| lines.is_empty())
        .map_or(Ok(lines), |name| bail!("Topology information contains no switch or node named {name}"))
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

fn list(name: Option<&str>, with_steps: bool, options: &Options) -> Result<(Listing, Vec<Selector>)> {
    let jobs = name.map(Selector::parse_list).transpose()?.unwrap_or_default();
    let filter = Filter { jobs: jobs.clone(), ..Filter::default() };
    let call =
        ListJobs { filter, with_steps, with_hidden: options.all, with_forecast: !with_steps, ..ListJobs::default() };
    let listing = listings::merged(listings::ask(&mut locate::connect()?, &options.clusters, call)?);
    if name.is_some() && listing.jobs.0.is_empty() {
        return Err(verbatim(1, "slurm_load_jobs error: Invalid job id specified"));
    }
    Ok((listing, jobs))
}

pub fn completing() -> Result<u8> {
    let (filter, style) =
        (Filter { states: vec![JobState::Completing], ..Filter::default() }, Style::new(Units::Fitting));
    let jobs = locate::connect()?.call(&ListJobs { filter, ..ListJobs::default() })?.jobs.0;
    print_lines(jobs.iter().map(|job| {
        format!(
            "JobId={} EndTime={} Nodes(COMPLETING)={}",
            job.id,
            style.time_or(job.ended, "Unknown"),
            request::node_list(&job.shares)
        )
    }))
}

pub fn named_nodes(names: Option<&str>) -> Result<Nodes> {
    let mut cluster = locate::connect()?.call(&ListNodes::default())?;
    if let Some(names) = names {
        let by_name: std::collections::HashMap<_, _> =
            cluster.nodes.iter().map(|node| (&node.config.name, node)).collect();
        let find =
            |name| by_name.get(&name).map(|node| (*node).clone()).ok_or_else(|| not_found(format!("Node {name}")));
        cluster.nodes = hostlist::expand(names)?.into_iter().map(find).try_collect()?;
    }
    Ok(cluster)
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

/// Slurm's names for those that this host runs.
fn daemons() -> Result<String> {
    let (here, mut client) = (muster_host::machine::host_name(), locate::connect()?);
    let nodes = client.call(&ListNodes::default())?.nodes;
    let has_node = nodes.iter().any(|node| node.status.inventory.as_ref().is_some_and(|own| own.host == here));
    let daemons = [(client.call(&Ping {})?.host == here, "slurmctld"), (has_node, "slurmd")];
    Ok(daemons.iter().filter(|(is_here, _)| *is_here).map(|(_, name)| name).join(" "))
}

/// In alphabetical order.
fn settings() -> Result<(Vec<(&'static str, String)>, Pong)> {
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
    let is_shared = config.nodes.len() > 1;
    let facts = facts.into_iter().chain(is_shared.then(|| ("MULTIPLE_SLURMD", "yes".into()))).collect_vec();
    let settings = keys::all().filter_map(|key| Some((key.name, key.show(&config.settings)?))).chain(facts.clone());
    let hints = config.settings.inert.iter().filter_map(|(name, value)| Some((hint(name)?, value.clone())));
    let unset = SHOWN_HINTS
        .iter()
        .filter(|(name, _)| !config.settings.inert.contains_key(*name))
        .map(|(name, value)| (*name, String::from(*value)));
    let settings =
        settings.chain(unset).chain(hints.filter(|(name, _)| facts.iter().all(|(fact, _)| !fact.starts_with(name))));
    Ok((settings.sorted_by_key(|(name, _)| name.to_lowercase()).collect(), pong))
}

fn config(style: &Style) -> Result<Vec<String>> {
    let (settings, pong) = settings()?;
    let lines = settings.into_iter().map(|(name, value)| format!("{name:<23} = {value}"));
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
