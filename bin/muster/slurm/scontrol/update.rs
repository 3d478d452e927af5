//! `scontrol update`.

use anyhow::{Context, Result, bail, ensure};
use muster::{failure::verbatim, locate, options::items};
use muster_schemas::{
    api::scheduler::{Action, Control, DrainNodes, Filter, JobUpdate},
    ids::{Name, Selector},
    text::{duration, hostlist, timestamp::Lean},
};

use super::keyword;
use crate::slurm::values;

type Settings<'a> = Vec<(&'a str, &'a str)>;

pub fn run(words: &[String]) -> Result<u8> {
    let (mut settings, mut words) = (Settings::new(), words.iter());
    // `job 7` stands for `JobId=7`.
    while let Some(word) = words.next() {
        let pair = word.split_once('=').or_else(|| Some((word, words.next()?)));
        settings.push(pair.with_context(|| format!("Invalid input: {word}"))?);
    }
    let entity = |(place, (key, _)): (usize, &(&str, &str))| Some((place, keyword(key, &["jobid", "nodename"])?));
    let (place, entity) =
        settings.iter().enumerate().find_map(entity).context("only JobId= and NodeName= can be updated")?;
    let (_, name) = settings.remove(place);
    ensure!(!settings.is_empty(), "No changes specified");
    if entity == "jobid" { update_job(name, settings) } else { update_nodes(name, settings) }
}

fn update_job(ids: &str, settings: Settings) -> Result<u8> {
    let keys = [
        "name",
        "jobname",
        "comment",
        "timelimit",
        "arraytaskthrottle",
        "partition",
        "nice",
        "starttime",
        "eligibletime",
        "dependency",
    ];
    let mut update = JobUpdate::default();
    for (key, value) in settings {
        let number = || format!("{key}={value} is not a number");
        match keyword(key, &keys) {
            Some("name" | "jobname") => update.name = Some(value.into()),
            Some("comment") => update.comment = Some(value.into()),
            Some("timelimit") => update.time_limit = Some(duration::parse_limit(value)?),
            Some("arraytaskthrottle") => update.throttle = Some(value.parse().with_context(number)?),
            Some("partition") => update.partitions = Some(items(value).map(Name::from).collect()),
            Some("nice") => update.nice = Some(value.parse().with_context(number)?),
            Some("starttime" | "eligibletime") => update.begin = Some(values::time(value, Lean::Future)?),
            Some("dependency") => update.dependency = Some(value.parse()?),
            _ => bail!("Update of this parameter is not supported: {key}={value}"),
        }
    }
    let jobs = Selector::parse_list(ids)?;
    ensure!(!jobs.is_empty(), "No job ID specified");
    super::control(Control { filter: Filter { jobs, ..Filter::default() }, action: Action::Update(update.into()) })
}

fn update_nodes(names: &str, settings: Settings) -> Result<u8> {
    let (mut drains, mut reason) = (None, None);
    for (key, value) in settings {
        match (keyword(key, &["state", "reason"]), keyword(value, &["drain", "resume", "undrain", "idle"])) {
            (Some("state"), Some(state)) => drains = Some(state == "drain"),
            (Some("reason"), _) => reason = Some(value.to_owned()).filter(|reason| !reason.is_empty()),
            _ => bail!("Update of this parameter is not supported: {key}={value}"),
        }
    }
    let drains = drains.context("give State=DRAIN or State=RESUME")?;
    ensure!(!drains || reason.is_some(), "You must specify a reason when DOWNING or DRAINING a node. Request denied");
    let call = DrainNodes { nodes: hostlist::expand(names)?, reason: reason.filter(|_| drains) };
    locate::connect()?.call(&call).map(|()| 0).map_err(|problem| verbatim(1, format!("slurm_update error: {problem}")))
}
