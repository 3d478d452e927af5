//! `pbsnodes`: shows nodes, and takes them offline.

use std::{
    collections::HashMap,
    ffi::OsString,
    io::{BufWriter, Write},
};

use anyhow::{Context, Result};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, flag, put, value},
};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Alter, DrainNodes, Filter, GetConfig, ListJobs, ListNodes},
    },
    config::{Alteration, Config},
    ids::Name,
    job::JobState,
    node::Outage,
    pbs,
};

use super::{
    attributes::{Object, kilobytes},
    qmgr,
    views::{self, Column},
};

#[derive(Default)]
pub struct Options {
    all: bool,
    offline: Option<bool>,
    comment: Option<String>,
    only_troubled: bool,
    summary: bool,
    with_jobs: bool,
    is_json: bool,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    flag("a,all", "every node").does(|o, _| put(&mut o.all, true)),
    value("C,comment", "text", "set the nodes' comment").does(|o, v| put(&mut o.comment, v.to_owned())),
    value("F,format", "json", "print JSON").does(|o, v| put(&mut o.is_json, v.eq_ignore_ascii_case("json").then_some(true).context("only json is supported")?)),
    flag("j,jobs", "with -S, the jobs and what is free").does(|o, _| put(&mut o.with_jobs, true)),
    flag("l,list", "the nodes that are down or offline").does(|o, _| put(&mut o.only_troubled, true)),
    flag("o,offline", "start no more jobs on these nodes").does(|o, _| put(&mut o.offline, true)),
    flag("r,resume", "put them back in service").does(|o, _| put(&mut o.offline, false)),
    flag("S,summary", "a line for each node").does(|o, _| put(&mut o.summary, true)),
    flag("v,vnodes", "vnodes, which are always listed").does(muster::options::hint),
];

pub static PBSNODES: Command<Options> =
    Command::new("pbsnodes", "[NODE...]", TABLE, "D,delimiter H,hosts L,long q,quiet s,server").of_pbs();

/// Adds what is happening on each.
pub fn add_states(client: &mut Client, config: &Config, nodes: &mut [Object]) -> Result<()> {
    let views: HashMap<_, _> =
        client.call(&ListNodes::default())?.nodes.into_iter().map(|node| (node.config.name.clone(), node)).collect();
    let filter = Filter { states: vec![JobState::Running, JobState::Completing], ..Filter::default() };
    let jobs = client.call(&ListJobs { filter, ..ListJobs::default() })?.jobs.0;
    let tenants =
        jobs.iter().flat_map(|job| job.shares.iter().map(move |share| (&*share.node, (job, share)))).into_group_map();
    for node in nodes {
        let Some(view) = views.get(&*node.name) else { continue };
        let tenants = tenants.get(&*node.name).into_iter().flatten();
        let states = [
            (
                !view.status.responding || view.status.drain.as_ref().is_some_and(|drain| drain.kind == Outage::Down),
                "down",
            ),
            (view.status.drain.is_some(), "offline"),
            (tenants.clone().any(|(job, _)| job.spec.request.exclusive), "job-exclusive"),
            (
                view.allocated.cpus >= view.config.resources.cpus.max(1)
                    && tenants.clone().all(|(job, _)| !job.spec.request.exclusive),
                "job-busy",
            ),
        ];
        let state = states.iter().filter(|state| state.0).map(|state| state.1).pad_using(1, |_| "free").join(",");
        node.attributes.insert(1, ("state".into(), state));
        let server = &config.settings.cluster_name;
        node.put(
            "jobs",
            tenants
                .flat_map(|(job, share)| share.cpu_ids.iter().map(|cpu| format!("{}/{cpu}", pbs::job_id(job, server))))
                .join(", "),
        );
        node.put("resources_assigned.mem", kilobytes(0));
        node.put("resources_assigned.ncpus", 0);
        node.put_amounts("resources_assigned", &view.allocated, config);
    }
    Ok(())
}

pub fn set_offline(
    client: &mut Client,
    nodes: Vec<Name>,
    is_offline: bool,
    comment: Option<&str>,
) -> Result<(), CallError> {
    let outage =
        is_offline.then(|| (Outage::Drain, comment.filter(|text| !text.is_empty()).unwrap_or("offline").into()));
    match client.call(&DrainNodes { nodes, outage, resume_after_seconds: None }) {
        Err(CallError::Refused(Refusal::NodeState)) => Ok(()),
        answer => answer,
    }
}

/// Free and total.
fn fraction(node: &Object, name: &str) -> String {
    let site = Default::default();
    let [all, used] = ["available", "assigned"]
        .map(|list| pbs::amount(&site, name, &node.cell(&format!("resources_{list}.{name}"))).unwrap_or(0));
    [all.saturating_sub(used), all].map(|amount| pbs::format_amount(&site, name, amount)).join("/")
}

fn job_ids(node: &Object) -> impl Iterator<Item = &str> {
    node.get("jobs").into_iter().flat_map(|slots| slots.split(", ")).filter_map(|slot| slot.split('.').next()).dedup()
}

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (options, names) = PBSNODES.read(arguments)?;
    if names.is_empty()
        && (options.offline.is_some() || options.comment.is_some() || !(options.all || options.only_troubled))
    {
        return Err(verbatim(1, "pbsnodes: give -a, -l or the nodes; see pbsnodes --help"));
    }
    let (mut client, mut out) = (locate::connect()?, BufWriter::new(std::io::stdout().lock()));
    let config = client.call(&GetConfig {})?;
    let mut nodes = qmgr::objects(&config, qmgr::Kind::Node);
    if let Some(name) = names.iter().find(|name| nodes.iter().all(|node| node.name != **name)) {
        return Err(verbatim(1, format!("Node: {name},  Error: Unknown node ")));
    }
    let (named, failure): (Vec<Name>, _) =
        (names.iter().map(|name| name.as_str().into()).collect(), |problem| super::failure("pbsnodes", problem));
    if let Some(comment) = &options.comment {
        client
            .call(&Alter(Alteration::UpdateNodes(named.clone(), vec![("Comment".into(), comment.clone())])))
            .map_err(failure)?;
    }
    if let Some(is_offline) = options.offline {
        let with_vnodes = config.nodes.iter().filter(|node| named.contains(&node.name) || named.contains(node.host()));
        set_offline(
            &mut client,
            with_vnodes.map(|node| node.name.clone()).collect(),
            is_offline,
            options.comment.as_deref(),
        )
        .map_err(failure)?;
    }
    if options.offline.is_some() || options.comment.is_some() {
        return Ok(0);
    }
    nodes.retain(|node| names.is_empty() || names.contains(&node.name));
    add_states(&mut client, &config, &mut nodes)?;
    let mut columns =
        vec![Column("vnode", -15, |node| node.name.clone()), Column("state", -15, |node| node.cell("state"))];
    if options.is_json {
        views::json(&mut out, &config.settings.cluster_name, "nodes", &nodes)?;
    } else if options.only_troubled {
        let mut troubled =
            nodes.iter().filter(|node| ["down", "offline"].iter().any(|state| node.cell("state").contains(state)));
        troubled.try_for_each(|node| {
            writeln!(out, "{:<20} {} {}", node.name, node.cell("state"), node.get("comment").unwrap_or_default())
        })?;
    } else if options.summary {
        columns.extend(if options.with_jobs {
            [
                Column("njobs", 6, |node| job_ids(node).count().to_string()),
                Column("mem f/t", 15, |node| fraction(node, "mem")),
                Column("ncpus f/t", 11, |node| fraction(node, "ncpus")),
                Column("jobs", -60, |node| job_ids(node).pad_using(1, |_| "--").join(",")),
            ]
        } else {
            [
                Column("host", -15, |node| node.cell("Mom")),
                Column("mem", 8, |node| node.cell("resources_available.mem")),
                Column("ncpus", 7, |node| node.cell("resources_available.ncpus")),
                Column("comment", -40, |node| node.cell("comment")),
            ]
        });
        writeln!(out, "{}", views::header(&columns))?;
        nodes.iter().try_for_each(|node| writeln!(out, "{}", views::row(&columns, node)))?;
    } else {
        views::full(&mut out, "", &nodes, 5, false)?;
    }
    Ok(out.flush().map(|()| 0)?)
}
