//! `scontrol update`, `create` and `delete`.

use anyhow::{Context, Result, bail, ensure};
use muster::{failure::verbatim, locate, options::items};
use muster_schemas::{
    api::{
        Call,
        scheduler::{Action, Alter, Control, DrainNodes, Filter, JobUpdate},
    },
    config::{Alteration, Memory},
    ids::{Name, Selector},
    text::{duration, hostlist, size, timestamp::Lean},
};

use super::keyword;
use crate::slurm::{submit::grammar, values};

type Settings = Vec<(String, String)>;

const JOB_KEYS: &[&str] = &[
    "name",
    "jobname",
    "comment",
    "timelimit",
    "arraytaskthrottle",
    "requeue",
    "account",
    "partition",
    "nice",
    "starttime",
    "eligibletime",
    "dependency",
    "numnodes",
    "numtasks",
    "cpuspertask",
    "minmemorynode",
    "minmemorycpu",
    "features",
    "reqnodelist",
    "excnodelist",
];

pub fn run(verb: &str, words: &[String]) -> Result<u8> {
    let (mut settings, mut words) = (Settings::new(), words.iter());
    // `job 7` stands for `JobId=7`.
    while let Some(word) = words.next() {
        let (key, value) = word
            .split_once('=')
            .or_else(|| Some((word, words.next()?)))
            .with_context(|| format!("Invalid input: {word}"))?;
        settings.push((key.into(), value.into()));
    }
    // A job's `Partition=` and a partition's `Nodes=` are settings, not what is meant.
    let find =
        |entity: &'static str| Some((entity, settings.iter().position(|(key, _)| keyword(key, &[entity]).is_some())?));
    let (entity, place) = ["jobid", "partitionname", "nodename"]
        .into_iter()
        .find_map(find)
        .context("give JobId=, PartitionName= or NodeName=")?;
    let (_, name) = settings.remove(place);
    ensure!(verb != "update" || !settings.is_empty(), "No changes specified");
    match (verb, entity) {
        ("update", "jobid") => update_job(&name, settings),
        ("update", "nodename") => update_nodes(&name, settings),
        ("update", _) => send(&Alter(Alteration::UpdatePartition(name.into(), settings))),
        ("create", "partitionname") => send(&Alter(Alteration::CreatePartition(name.into(), settings))),
        ("delete", "partitionname") => send(&Alter(Alteration::DeletePartition(name.into()))),
        _ => bail!("only partitions can be created and deleted"),
    }
}

fn send(call: &impl Call) -> Result<u8> {
    locate::connect()?.call(call).map(|_| 0).map_err(|problem| verbatim(1, format!("slurm_update error: {problem}")))
}

fn set_job(update: &mut JobUpdate, key: &str, value: &str) -> Result<()> {
    let pending = &mut update.while_pending;
    let signed =
        |sign: i64, span: &str| anyhow::Ok(Some(sign * duration::parse_seconds(span)?.next_multiple_of(60) as i64));
    match keyword(key.trim_end_matches(['+', '-']), JOB_KEYS).context("Update of this parameter is not supported")? {
        "name" | "jobname" => update.name = Some(value.into()),
        "comment" => update.comment = Some(value.into()),
        "timelimit" if key.ends_with('+') || value.starts_with('+') => {
            update.more_time = signed(1, value.trim_start_matches('+'))?
        }
        "timelimit" if key.ends_with('-') || value.starts_with('-') => {
            update.more_time = signed(-1, value.trim_start_matches('-'))?
        }
        "timelimit" => update.time_limit = Some(duration::parse_limit(value)?),
        _ if key.ends_with(['+', '-']) => bail!("only TimeLimit can be added to"),
        "arraytaskthrottle" => update.throttle = Some(value.parse()?),
        "requeue" => update.requeue = Some(grammar::yes_or_no(value)?),
        "account" => pending.account = Some(value.to_lowercase()),
        "partition" => pending.partitions = Some(items(value).map(Name::from).collect()),
        "nice" => pending.nice = Some(value.parse()?),
        "starttime" | "eligibletime" => pending.begin = Some(values::time(value, Lean::Future)?),
        "dependency" => pending.dependency = Some(value.parse()?),
        "numnodes" => pending.nodes = Some(grammar::node_range(value)?),
        "numtasks" => pending.tasks = Some(grammar::count(value)?),
        "cpuspertask" => pending.cpus_per_task = Some(grammar::count(value)?),
        "minmemorynode" => pending.memory = Some(Memory::PerNode(size::parse_megabytes(value)?)),
        "minmemorycpu" => pending.memory = Some(Memory::PerCpu(size::parse_megabytes(value)?)),
        "features" => pending.labels = Some(if value.is_empty() { Vec::new() } else { grammar::constraint(value)? }),
        "reqnodelist" => pending.required = Some(hostlist::expand(value)?),
        _ => pending.excluded = Some(hostlist::expand(value)?),
    }
    Ok(())
}

fn update_job(ids: &str, settings: Settings) -> Result<u8> {
    let mut update = JobUpdate::default();
    settings
        .iter()
        .try_for_each(|(key, value)| set_job(&mut update, key, value).with_context(|| format!("{key}={value}")))?;
    let jobs = Selector::parse_list(ids)?;
    ensure!(!jobs.is_empty(), "No job ID specified");
    super::control(Control { filter: Filter { jobs, ..Filter::default() }, action: Action::Update(update.into()) })
}

fn update_nodes(names: &str, settings: Settings) -> Result<u8> {
    let (nodes, mut state, mut reason, mut labels, mut weight) = (hostlist::expand(names)?, None, None, None, None);
    for (key, value) in settings {
        let named = keyword(&value, &["drain", "down", "resume", "undrain", "idle"]);
        match keyword(&key, &["state", "reason", "weight", "features", "availablefeatures"]) {
            Some("state") if named.is_some() => state = named,
            Some("reason") => reason = Some(value).filter(|reason| !reason.is_empty()),
            Some("weight") => weight = Some(value.parse().with_context(|| format!("{key}={value}"))?),
            Some("features" | "availablefeatures") => labels = Some(items(&value).map(Name::from).collect()),
            _ => bail!("Update of this parameter is not supported: {key}={value}"),
        }
    }
    let takes_out = matches!(state, Some("drain" | "down"));
    ensure!(
        !takes_out || reason.is_some(),
        "You must specify a reason when DOWNING or DRAINING a node. Request denied"
    );
    ensure!(state.is_some() || reason.is_none(), "give State=DRAIN or State=DOWN with the reason");
    if labels.is_some() || weight.is_some() {
        send(&Alter(Alteration::UpdateNodes { nodes: nodes.clone(), labels, weight }))?;
    }
    state.map_or(Ok(0), |state| {
        send(&DrainNodes { nodes, reason: reason.filter(|_| takes_out), is_down: state == "down" })
    })
}
