//! `scontrol`: shows and changes jobs, nodes and the configuration.

mod records;
mod show;
mod update;

use std::{ffi::OsString, io::Write, time::Duration};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, flag, put},
    say, users,
};
use muster_schemas::{
    SLURM_VERSION,
    api::{
        Refusal,
        scheduler::{Action, Control, Filter, GetScript, Ping, Reconfigure},
    },
    ids::Selector,
};

use super::json::Notation;

#[derive(Default)]
pub(super) struct Options {
    one_line: bool,
    details: bool,
    quiet: bool,
    notation: Option<Notation>,
}

const TABLE: &[Opt<Options>] = &[
    flag("a,all", "all partitions, as always").does(|_, _| Ok(())),
    flag("d,details", "show the CPUs that a job has on each node").does(|o, _| put(&mut o.details, true)),
    flag("F,future", "future nodes too, of which there are none").does(|_, _| Ok(())),
    flag("json", "print jobs or nodes as JSON").does(|o, _| put(&mut o.notation, Notation::Json)),
    flag("local", "only this cluster, as always").does(|_, _| Ok(())),
    flag("o,oneliner", "print each record on one line").does(|o, _| put(&mut o.one_line, true)),
    flag("Q,quiet", "print no informational messages").does(|o, _| put(&mut o.quiet, true)),
    flag("yaml", "print jobs or nodes as YAML").does(|o, _| put(&mut o.notation, Notation::Yaml)),
];

pub(super) static SCONTROL: Command<Options> = Command::new(
    "scontrol",
    "COMMAND\n\nCommands:
  ping | version | reconfigure
  show job|step|node|partition [NAME] | config | hostnames|hostlist|hostlistsorted [LIST]
  hold|uhold|release|requeue|requeuehold JOBS
  update JobId=ID KEY=VALUE..., of JobName Comment TimeLimit (also + and -) ArrayTaskThrottle Requeue, and while it is
    pending Account Partition Nice StartTime Dependency NumNodes NumTasks CPUsPerTask MinMemoryNode MinMemoryCPU
    Features ReqNodeList ExcNodeList
  update NodeName=NODES [State=DRAIN|DOWN|RESUME] [Reason=TEXT] [Features=LIST] [Weight=N]
  create|update|delete PartitionName=NAME [KEY=VALUE..., as in slurm.conf]
  write batch_script JOB [FILE|-]",
    TABLE,
    "M,clusters federation hide sibling u,uid v,verbose",
);

pub(super) const UNSUPPORTED: &str = "cancel_reboot errnumstr fsdampeningfactor getaddrs getent listjobs listpids liststeps notify \
                           pidinfo power reboot resume schedloglevel setdebug setdebugflags shutdown suspend takeover token top wait_job";

/// The word that `typed` is, or is the start of. Where several begin so, the first listed.
fn keyword(typed: &str, words: &[&'static str]) -> Option<&'static str> {
    let typed = typed.to_ascii_lowercase();
    words.iter().copied().filter(|word| !typed.is_empty() && word.starts_with(&typed)).min_by_key(|word| *word != typed)
}

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (options, words) = SCONTROL.read(arguments)?;
    let (verb, rest) = words.split_first().context("give a command; `scontrol --help` lists them")?;
    let verbs = [
        "show",
        "update",
        "ping",
        "version",
        "hold",
        "uhold",
        "release",
        "requeue",
        "requeuehold",
        "reconfigure",
        "write",
        "create",
        "delete",
    ];
    match keyword(verb, &verbs) {
        Some("show") => show::run(&options, rest),
        Some(verb @ ("update" | "create" | "delete")) => update::run(verb, rest),
        Some("ping") => ping(),
        Some("version") => Ok(writeln!(std::io::stdout(), "slurm {SLURM_VERSION}").map(|()| 0)?),
        Some("hold") => act(rest, Action::Hold { by_user: false }),
        Some("uhold") => act(rest, Action::Hold { by_user: true }),
        Some("release") => act(rest, Action::Release),
        Some("requeue") => act(rest, Action::Requeue { hold: false }),
        Some("requeuehold") => act(rest, Action::Requeue { hold: true }),
        Some("reconfigure") => Ok(locate::connect()?.call(&Reconfigure {}).map(|()| 0)?),
        Some("write") => write_script(rest),
        _ if UNSUPPORTED.split(' ').any(|known| known == verb) => {
            Err(anyhow!("the command {verb} is not supported by Muster"))
        }
        _ => Err(verbatim(1, format!("invalid keyword: {verb}"))),
    }
}

fn ping_line(host: &str, state: &str) -> String {
    format!("Slurmctld(primary) at {host} is {state}")
}

fn ping() -> Result<u8> {
    let pong = locate::connect().and_then(|mut client| {
        client.patience = Duration::from_secs(3);
        Ok(client.call(&Ping {})?)
    });
    let line = pong
        .as_ref()
        .map_or_else(|_| ping_line(&muster_host::machine::host_name(), "DOWN"), |pong| ping_line(&pong.host, "UP"));
    writeln!(std::io::stdout(), "{line}")?;
    pong.map(|_| 0)
}

/// The jobs are ids, `JobId=` lists, or the caller's own by `Name=`.
fn act(words: &[String], action: Action) -> Result<u8> {
    let mut filter = Filter::default();
    for word in words {
        match word.split_once('=').map(|(key, value)| (key.to_ascii_lowercase(), value)) {
            Some((key, name)) if key == "name" || key == "jobname" => {
                (filter.names, filter.users) = (vec![name.into()], vec![users::me()])
            }
            other => {
                let list = other.filter(|(key, _)| "jobid".starts_with(key)).map_or(&**word, |(_, list)| list);
                filter.jobs.extend(
                    Selector::parse_list(list)
                        .map_err(|_| verbatim(1, format!("Invalid job id specified for job {word}")))?,
                );
            }
        }
    }
    anyhow::ensure!(filter != Filter::default(), "give the jobs");
    control(Control { filter, action })
}

fn control(control: Control) -> Result<u8> {
    let failures = locate::connect()?.call(&control)?;
    for (job, refusal) in &failures {
        match refusal {
            Refusal::AlreadyEnded => say!("Job has already finished for job {job}"),
            refusal => say!("{refusal} for job {job}"),
        }
    }
    Ok((!failures.is_empty()).into())
}

fn write_script(words: &[String]) -> Result<u8> {
    let (what, id) = words.iter().take(2).collect_tuple().context("usage: scontrol write batch_script JOB [FILE|-]")?;
    anyhow::ensure!(keyword(what, &["batch_script"]).is_some(), "write {what} is not supported by Muster");
    let job = id.parse::<Selector>()?.job;
    let script = locate::connect()?.call(&GetScript { job }).context("job script retrieval failed")?;
    match words.get(2).cloned().unwrap_or(format!("slurm-{job}.sh")).as_str() {
        "-" => std::io::stdout().write_all(&script)?,
        path => {
            std::fs::write(path, script).with_context(|| format!("cannot write {path}"))?;
            writeln!(std::io::stdout(), "batch script for job {job} written to {path}")?;
        }
    }
    Ok(0)
}
