//! `scontrol update`, `create` and `delete`.

use std::{io::Write, os::unix::fs::OpenOptionsExt};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{failure::verbatim, locate, options::items, say, users};
use muster_schemas::{
    api::{
        Call,
        scheduler::{Action, Alter, AwaitJob, Control, DrainNodes, Filter, JobUpdate, ListJobs, Until},
    },
    config::{Alteration, Memory},
    environment::Variables,
    gres::{self, Per, Wish},
    ids::{JobId, Name, Selector},
    node::Outage,
    text::{duration, hostlist, size, timestamp::Lean},
};

use super::keyword;
use crate::slurm::{
    submit::grammar::{self, count, yes_or_no},
    values,
};

type Settings = Vec<(String, String)>;

/// Where several begin with what was typed, the first is meant.
pub(in crate::slurm) const JOB_KEYS: &str = "JobName Comment TimeLimit Account AdminComment ArrayTaskThrottle Contiguous \
    CPUsPerTask Deadline Dependency EligibleTime EndTime ExcNodeList Extra Features MailType MailUser MinCPUsNode \
    MinMemoryNode MinMemoryCPU MinTmpDiskNode Nice NodeList NumNodes NumCPUs NumTasks OverSubscribe Partition Prefer Priority \
    Requeue ReqCores ReqNodeList ReqNodes ReqProcs ReqSockets ReqThreads StartTime StdErr StdIn StdOut TasksPerNode TimeMin \
    WCKey WorkDir Name UserId Licenses QOS ReservationName Switches Gres TresPerJob TresPerNode TresPerSocket TresPerTask";

pub fn run(verb: &str, words: &[String]) -> Result<u8> {
    let (mut settings, mut words) = (Settings::new(), words.iter().peekable());
    let is_reservation = |word: &str| word.len() > 2 && keyword(word, "ReservationName").is_some();
    let is_unnamed = verb == "create" && words.next_if(|word| is_reservation(word)).is_some();
    settings.extend(
        is_unnamed.then(|| {
            ("ReservationName".into(), words.next_if(|word| !word.contains('=')).cloned().unwrap_or_default())
        }),
    );
    // `job 7` stands for `JobId=7`.
    while let Some(word) = words.next() {
        let pair = word.split_once('=').or_else(|| Some((word, words.next()?)));
        let (key, value) = pair.with_context(|| format!("Invalid input: {word}"))?;
        settings.push((key.into(), value.into()));
    }
    if is_unnamed && settings[1..].iter().any(|(key, _)| is_reservation(key)) {
        settings.remove(0);
    }
    // A job's `Partition=` and a partition's `Nodes=` are settings, not what is meant.
    let find = |entity| Some((entity, settings.iter().rposition(|(key, _)| keyword(key, entity).is_some())?));
    let found =
        ["JobId", "StepId", "JobName", "ReservationName", "PartitionName", "NodeName"].into_iter().find_map(find);
    let (entity, place) = found.context(
        "No valid entity in update command: give JobId=, StepId=, ReservationName=, PartitionName= or NodeName=",
    )?;
    let (_, name) = settings.remove(place);
    ensure!(verb != "update" || !settings.is_empty(), "No changes specified");
    match (verb, entity) {
        ("update", "JobName") => {
            update_jobs(Filter { names: vec![name], users: vec![users::me()], ..Filter::default() }, settings)
        }
        ("update", "JobId" | "StepId") => {
            let jobs = Selector::parse_list(&name)?;
            ensure!(!jobs.is_empty(), "No job ID specified");
            ensure!(
                entity == "StepId" || jobs.iter().all(|job| job.step.is_none()),
                "JobId= takes jobs, and StepId= steps"
            );
            let jobs = if entity == "StepId" { steps_of(jobs)? } else { jobs };
            update_jobs(Filter { jobs, ..Filter::default() }, settings)
        }
        (_, "ReservationName") => super::reservations::run(verb, &name, &settings),
        ("update", "NodeName") => update_nodes(&name, settings),
        ("update", _) => send(&Alter(Alteration::UpdatePartition(name.into(), settings))),
        ("create", "PartitionName") => send(&Alter(Alteration::CreatePartition(name.into(), settings))),
        ("delete", "PartitionName") => send(&Alter(Alteration::DeletePartition(name.into()))),
        (_, "NodeName") => bail!("nodes come and go by slurm.conf: edit it, and run `scontrol reconfigure`"),
        _ => bail!("jobs and steps cannot be created or deleted here"),
    }
}

/// A job stands for all its running steps.
fn steps_of(named: Vec<Selector>) -> Result<Vec<Selector>> {
    let (mut steps, jobs): (Vec<_>, Vec<_>) = named.into_iter().partition(|own| own.step.is_some());
    if !jobs.is_empty() {
        let query = ListJobs { filter: Filter { jobs, ..Filter::default() }, with_steps: true, ..ListJobs::default() };
        let running = locate::connect()?
            .call(&query)?
            .steps
            .into_iter()
            .filter(|step| step.ended.is_none() && step.key.step.has_client());
        steps.extend(running.map(|step| Selector::from(step.key)));
    }
    ensure!(!steps.is_empty(), "Invalid job id specified: no step of it is running");
    Ok(steps)
}

fn send(call: &impl Call) -> Result<u8> {
    locate::connect()?.call(call).map(|_| 0).map_err(|problem| verbatim(1, format!("slurm_update error: {problem}")))
}

fn set_job(update: &mut JobUpdate, filter: &mut Filter, key: &str, value: &str) -> Result<()> {
    let pending = &mut update.while_pending;
    let signed = |sign: i64| {
        let seconds = duration::parse_seconds(value.trim_start_matches(['+', '-']))?;
        anyhow::Ok(Some(sign * seconds.next_multiple_of(60).min(i64::MAX as u64) as i64))
    };
    let wish = || if ["", "none"].contains(&value) { Ok(Wish::default()) } else { Wish::parse("", value) };
    let only_gpus = || {
        let is_one_type = |wish: &Wish| {
            gres::items(&wish.amounts)
                .iter()
                .map(|item| &*item.name)
                .at_most_one()
                .is_ok_and(|name| name.is_none_or(|name| name == "gpu"))
        };
        Some(wish()?).filter(is_one_type).context("it takes GPUs of one type")
    };
    let (text, time) = (Some(value.to_owned()), || values::time(value, Lean::Future).map(Some));
    match keyword(key.trim_end_matches(['+', '-']), JOB_KEYS).context("Update of this parameter is not supported")? {
        "TimeLimit" if key.ends_with('+') || value.starts_with('+') => update.more_time = signed(1)?,
        "TimeLimit" if key.ends_with('-') || value.starts_with('-') => update.more_time = signed(-1)?,
        "TimeLimit" => update.time_limit = Some(duration::parse_limit(value)?),
        _ if key.ends_with(['+', '-']) => bail!("only TimeLimit can be added to"),
        "Name" | "JobName" => update.name = text,
        "Comment" => update.comment = text,
        "AdminComment" => update.admin_comment = text,
        "Extra" => update.extra = text,
        "WCKey" => update.wckey = text,
        "MailUser" => update.mail_address = text,
        "MailType" => grammar::mail_types(update.mail_occasions.insert(Default::default()), value)?,
        "EndTime" => update.end_time = time()?,
        "ArrayTaskThrottle" => update.throttle = Some(value.parse()?),
        "Requeue" => update.requeue = Some(yes_or_no(value)?),
        "Priority" => update.priority = Some(value.parse()?),
        "NumNodes" | "ReqNodes" => update.nodes = Some(grammar::node_range(value)?),
        "NodeList" => update.kept_nodes = Some(hostlist::expand(value)?),
        "UserId" => filter.users = vec![users::find(value)?],
        "Account" => pending.account = Some(value.to_lowercase()),
        "Partition" => pending.partitions = Some(items(value).map(Name::from).collect()),
        "QOS" => pending.qos = Some(value.to_lowercase()),
        "ReservationName" => pending.reservation = Some(value.into()),
        "Licenses" => pending.licenses = Some(muster_schemas::quota::parse_licenses(value)?),
        "Gres" | "TresPerNode" => pending.gres.push((Per::Node, wish()?)),
        "TresPerJob" => pending.gres.push((Per::Job, only_gpus()?)),
        "TresPerSocket" => pending.gres.push((Per::Socket, only_gpus()?)),
        "TresPerTask" => pending.gres.push((Per::Task, wish()?)),
        "Switches" => pending.switches = Some(grammar::switches(value)?),
        "Nice" => pending.nice = Some(if value.is_empty() { 100 } else { value.parse()? }),
        "StartTime" | "EligibleTime" => pending.begin = time()?,
        "Deadline" => pending.deadline = time()?,
        "TimeMin" => pending.min_time = Some(duration::parse_limit(value)?),
        "Dependency" => pending.dependency = Some(value.parse()?),
        "WorkDir" => pending.work_dir = Some(std::path::absolute(value)?.to_string_lossy().into()),
        "StdIn" => pending.files[0] = text,
        "StdOut" => pending.files[1] = text,
        "StdErr" => pending.files[2] = text,
        "NumTasks" | "NumCPUs" | "ReqProcs" => pending.tasks = Some(count(value)?),
        "TasksPerNode" => pending.tasks_per_node = Some(count(value)?),
        "CPUsPerTask" => pending.cpus_per_task = Some(count(value)?),
        "MinCPUsNode" => pending.shape.cpus = count(value)?,
        "ReqSockets" => pending.shape.sockets = count(value)?,
        "ReqCores" => pending.shape.cores_per_socket = count(value)?,
        "ReqThreads" => pending.shape.threads_per_core = count(value)?,
        "MinTmpDiskNode" => pending.shape.tmp_mb = size::parse_megabytes(value)?,
        "MinMemoryNode" => pending.memory = Some(Memory::PerNode(size::parse_megabytes(value)?)),
        "MinMemoryCPU" => pending.memory = Some(Memory::PerCpu(size::parse_megabytes(value)?)),
        "Contiguous" => pending.contiguous = Some(yes_or_no(value)?),
        "OverSubscribe" => pending.oversubscribe = Some(yes_or_no(value)?),
        "Features" => pending.constraint = Some(value.parse()?),
        "Prefer" => pending.preferred = Some(value.parse()?),
        "ReqNodeList" => pending.required = Some(hostlist::expand(value)?),
        _ => pending.excluded = Some(hostlist::expand(value)?),
    }
    Ok(())
}

fn update_jobs(mut filter: Filter, settings: Settings) -> Result<u8> {
    let mut update = JobUpdate::default();
    for (key, value) in &settings {
        set_job(&mut update, &mut filter, key, value).with_context(|| format!("{key}={value}"))?;
    }
    let resized = filter
        .jobs
        .iter()
        .exactly_one()
        .ok()
        .map(|id| id.job)
        .filter(|_| update.nodes.is_some() || update.kept_nodes.is_some());
    let code = super::control(Control { filter, action: Action::Update(update.into()) })?;
    resized.filter(|_| code == 0).map_or(Ok(()), write_resize_scripts).map(|()| code)
}

/// For the script of a running job that has shrunk, whose variables are out of date.
fn write_resize_scripts(id: JobId) -> Result<()> {
    let awaited = locate::connect()?.call(&AwaitJob { job: id, until: Until::Now })?;
    if awaited.job.0.started.is_none() {
        return Ok(());
    }
    let mut variables = Variables::of_job(&awaited.job.0, &[], &awaited.cluster, &locate::cluster()).0;
    variables.retain(|(name, _)| name.contains("NODE") && !name.contains("MEM"));
    for (shell, set, join, unset) in [("sh", "export", "=", "unset"), ("csh", "setenv", " ", "unsetenv")] {
        let (path, mut file) = (format!("slurm_job_{id}_resize.{shell}"), std::fs::File::options());
        let mut file = file
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o700)
            .open(&path)
            .with_context(|| format!("cannot write {path}"))?;
        variables.iter().try_for_each(|(name, value)| writeln!(file, "{set} {name}{join}\"{value}\""))?;
        ["SLURM_NPROCS", "SLURM_NTASKS", "SLURM_TASKS_PER_NODE"]
            .iter()
            .try_for_each(|name| writeln!(file, "{unset} {name}"))?;
    }
    say!("To reset Slurm environment variables, execute\n  For bash or sh shells:  . ./slurm_job_{id}_resize.sh");
    say!("  For csh shells:         source ./slurm_job_{id}_resize.csh");
    Ok(())
}

fn update_nodes(names: &str, settings: Settings) -> Result<u8> {
    let (mut state, mut reason, mut resume_after_seconds, mut described) = (None, None, None, Settings::new());
    for (key, value) in settings {
        match keyword(&key, "State Reason ResumeAfter Weight Features AvailableFeatures Gres Comment Extra") {
            Some("State") if let Some(named) = keyword(&value, "drain down fail failing resume undrain idle") => {
                state = Some(named)
            }
            Some("Reason") => reason = Some(value).filter(|reason| !reason.is_empty()),
            Some("ResumeAfter") => {
                resume_after_seconds = Some(value.parse::<i32>().with_context(|| format!("{key}={value}"))?)
            }
            None | Some("State") => bail!("Update of this parameter is not supported: {key}={value}"),
            Some(key) => described.push((key.into(), value)),
        }
    }
    let kind = state.and_then(|state| match state {
        "drain" => Some(Outage::Drain),
        "down" => Some(Outage::Down),
        _ => state.starts_with("fail").then_some(Outage::Fail),
    });
    ensure!(
        kind.is_none() || reason.is_some(),
        "You must specify a reason when DOWNING or DRAINING a node. Request denied"
    );
    ensure!(state.is_some() || resume_after_seconds.is_none(), "give State=DRAIN or State=DOWN as well");
    let nodes = hostlist::expand(names)?;
    if let Some(reason) = reason.as_ref().filter(|_| state.is_none()) {
        for node in super::show::named_nodes(Some(names))?.nodes {
            let drain = node.status.drain.context("give State=DRAIN or State=DOWN as well")?;
            send(&DrainNodes {
                nodes: vec![node.config.name],
                outage: Some((drain.kind, reason.clone())),
                resume_after_seconds: None,
            })?;
        }
    }
    if !described.is_empty() {
        send(&Alter(Alteration::UpdateNodes(nodes.clone(), described)))?;
    }
    let resume_after_seconds = resume_after_seconds.and_then(|seconds| seconds.try_into().ok());
    state.map_or(Ok(0), |_| send(&DrainNodes { nodes, outage: kind.zip(reason), resume_after_seconds }))
}
