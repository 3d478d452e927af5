//! `scontrol`: shows and changes jobs, nodes and the configuration.

mod processes;
mod records;
pub(super) mod reservations;
mod show;
pub(super) mod update;

use std::{ffi::OsString, io::Write, time::Duration};

use anyhow::{Context, Result, anyhow};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, flag, hint, optional, put, value},
    say,
    sites::{self, Clusters},
    users,
};
use muster_schemas::{
    SLURM_VERSION,
    api::{
        Refusal,
        scheduler::{Action, AwaitJob, Control, Filter, GetScript, Ping, Top, Until},
    },
    ids::Selector,
    job::{Hold, JobState},
};

use super::{
    json::Notation,
    values::{self, keyword},
};

#[derive(Default)]
pub(super) struct Options {
    one_line: bool,
    details: bool,
    quiet: bool,
    all: bool,
    clusters: Clusters,
    notation: Option<Notation>,
}

const TABLE: &[Opt<Options>] = &[
    flag("a,all", "hidden partitions and their jobs too").from(&["SCONTROL_ALL"]).does(|o, _| put(&mut o.all, true)),
    value("M,clusters", "name", "at this site")
        .or(&["cluster"])
        .from(&["SLURM_CLUSTERS"])
        .does(|o, v| o.clusters.add(v)),
    flag("federation", "show the jobs of every site")
        .from(&["SCONTROL_FEDERATION"])
        .does(|o, _| put(&mut o.clusters.federation, true)),
    flag("sibling", "the same, and a waiting job at each site that it names")
        .from(&["SCONTROL_SIBLING"])
        .does(|o, _| put(&mut o.clusters.siblings, true)),
    flag("hide", "no hidden partitions, which is the default").does(|o, _| put(&mut o.all, false)),
    flag("v,verbose", "a hint, with no effect").does(hint),
    flag("d,details", "show the CPUs that a job has on each node").does(|o, _| put(&mut o.details, true)),
    flag("F,future", "future nodes too, of which there are none").does(|_, _| Ok(())),
    optional("json", "parser", "print the records as JSON").does(|o, v| put(&mut o.notation, Notation::Json.by(v)?)),
    flag("local", "only this site's").from(&["SCONTROL_LOCAL"]).does(|o, _| put(&mut o.clusters.local, true)),
    flag("o,oneliner", "print each record on one line").does(|o, _| put(&mut o.one_line, true)),
    flag("Q,quiet", "print no informational messages").does(|o, _| put(&mut o.quiet, true)),
    optional("yaml", "parser", "print the records as YAML").does(|o, v| put(&mut o.notation, Notation::Yaml.by(v)?)),
];

pub(super) static SCONTROL: Command<Options> = Command::new(
    "scontrol",
    "[COMMAND]\n\nWithout a command, they are read from standard input.\n
  ping | version | reconfigure | completing
  show job|step|node|partition|reservation|licenses|topology [NAME] | show federation
  show config | hostnames|hostlist|hostlistsorted [LIST]
  hold|uhold|release|suspend|resume|top JOBS | wait_job JOB | notify JOB TEXT
  requeue|requeuehold [Incomplete] [State=SpecialExit] JOBS
  update JobId=ID KEY=VALUE... | StepId=JOB.STEP TimeLimit=TIME
  update NodeName=NODES [State=DRAIN|DOWN|FAIL|RESUME] [Reason=TEXT] [ResumeAfter=SECONDS] [KEY=VALUE...]
  create|update|delete PartitionName=NAME [KEY=VALUE..., as in slurm.conf]
  create|update|delete ReservationName=NAME [StartTime=TIME] [Duration=TIME] [Nodes=NODES] [Users=USERS] [KEY=VALUE...]
  listjobs|liststeps [NODE] | listpids [JOB[.STEP]] [NODE] | pidinfo PID
  write batch_script JOB [FILE|-]",
    TABLE,
    "u,uid",
);

pub(super) const UNSUPPORTED: &str = "cancel_reboot errnumstr fsdampeningfactor getaddrs getent power reboot schedloglevel \
    setdebug setdebugflags shutdown takeover token";

const VERBS: &str = "show update ping version hold uhold release requeue requeuehold reconfigure resume suspend write create \
    delete top notify wait_job listpids listjobs liststeps pidinfo completing all details hide oneliner quiet help";

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (mut options, words) = SCONTROL.read(arguments)?;
    options.clusters.aim()?;
    match words.split_first() {
        Some((verb, rest)) => obey(&mut options, verb, rest),
        None => values::converse("scontrol", |verb, rest| obey(&mut options, verb, rest)),
    }
}

fn obey(options: &mut Options, verb: &str, rest: &[String]) -> Result<u8> {
    let switch = |place: &mut bool, value| put(place, value).map(|()| 0);
    match keyword(verb, VERBS) {
        Some("show") => show::run(options, rest),
        Some(verb @ ("update" | "create" | "delete")) => update::run(verb, rest),
        Some(verb @ ("listpids" | "listjobs" | "liststeps" | "pidinfo")) => processes::run(verb, rest),
        Some("ping") => ping(options.notation),
        Some("version") => Ok(writeln!(std::io::stdout(), "slurm {SLURM_VERSION}").map(|()| 0)?),
        Some("hold") => act(rest, Action::Hold { by_user: false }),
        Some("uhold") => act(rest, Action::Hold { by_user: true }),
        Some("release") => act(rest, Action::Release),
        Some("suspend") => act(rest, Action::Suspend),
        Some("resume") => act(rest, Action::Resume),
        Some("notify") if rest.len() > 1 => act(&rest[..1], Action::Notify(rest[1..].join(" "))),
        Some("notify") => Err(verbatim(1, "too few arguments for keyword:notify")),
        Some(verb @ ("requeue" | "requeuehold")) => requeue(rest, verb == "requeuehold"),
        Some("top") => top(rest),
        Some("wait_job") => wait_job(rest, options.quiet),
        Some("completing") => show::completing(),
        Some("reconfigure") => locate::reconfigure().map(|()| 0),
        Some("write") => write_script(rest),
        Some("help") => SCONTROL.parse(vec!["--help".into()]).map(|_| 0),
        Some(word @ ("all" | "hide")) => switch(&mut options.all, word == "all"),
        Some("details") => switch(&mut options.details, true),
        Some("oneliner") => switch(&mut options.one_line, true),
        Some("quiet") => switch(&mut options.quiet, true),
        _ if UNSUPPORTED.split(' ').any(|known| known == verb) => {
            Err(anyhow!("the command {verb} is not supported by Muster"))
        }
        _ => Err(verbatim(1, format!("invalid keyword: {verb}"))),
    }
}

fn requeue(words: &[String], holds: bool) -> Result<u8> {
    let is = |word: &String, option: &str| word.eq_ignore_ascii_case(option);
    let is_special = |word: &String| is(word, "State=SpecialExit") || is(word, "State=SE");
    let (options, jobs): (Vec<_>, Vec<_>) =
        words.iter().cloned().partition(|word| is(word, "Incomplete") || is_special(word));
    let mut filter = filter_of(&jobs)?;
    if options.iter().any(|word| is(word, "Incomplete")) {
        filter.states = vec![JobState::Running, JobState::Suspended];
    }
    let hold = holds.then_some(if options.iter().any(is_special) { Hold::SpecialExit } else { Hold::User });
    control(Control { filter, action: Action::Requeue { hold } })
}

fn top(words: &[String]) -> Result<u8> {
    let jobs = filter_of(words)?.jobs.into_iter().map(|selector| selector.job).collect();
    let answer = locate::connect()?.call(&Top { jobs });
    answer.map(|()| 0).map_err(|problem| verbatim(1, format!("{problem} for job {}", words.join(","))))
}

fn wait_job(words: &[String], quiet: bool) -> Result<u8> {
    let job = filter_of(words)?.jobs.first().context("give the job's id")?.job;
    let awaited =
        sites::follow(&mut locate::connect()?, |client| client.wait(&AwaitJob { job, until: Until::Started }))?;
    anyhow::ensure!(awaited.job.0.outcome.is_none(), "Job {job} no longer running");
    (!quiet).then(|| say!("scontrol: Nodes are ready for job {job}"));
    Ok(0)
}

fn ping_line(host: &str, state: &str) -> String {
    format!("Slurmctld(primary) at {host} is {state}")
}

fn ping(notation: Option<Notation>) -> Result<u8> {
    let pong = locate::connect().and_then(|mut client| {
        client.patience = Duration::from_secs(3);
        Ok(client.call(&Ping {})?)
    });
    let (host, state) =
        pong.as_ref().map_or_else(|_| (muster_host::machine::host_name(), "DOWN"), |pong| (pong.host.clone(), "UP"));
    if let Some(notation) = notation {
        let record = serde_json::json!({"hostname": host, "pinged": state, "responding": pong.is_ok(), "mode": "primary", "primary": true});
        super::json::print(notation, pong.as_ref().map_or("", |pong| &pong.cluster), "pings", [record].into_iter())?;
    } else {
        writeln!(std::io::stdout(), "{}", ping_line(&host, state))?;
    }
    pong.map(|_| 0)
}

/// The jobs are ids, `JobId=` lists, or the caller's own by `Name=`.
fn filter_of(words: &[String]) -> Result<Filter> {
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
    Ok(filter)
}

fn act(words: &[String], action: Action) -> Result<u8> {
    control(Control { filter: filter_of(words)?, action })
}

fn control(control: Control) -> Result<u8> {
    let failures = sites::control(&mut locate::connect()?, control)?;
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
    anyhow::ensure!(keyword(what, "batch_script").is_some(), "write {what} is not supported by Muster");
    let job = id.parse::<Selector>()?.job;
    let script = sites::follow(&mut locate::connect()?, |client| client.call(&GetScript { job }))
        .context("job script retrieval failed")?;
    match words.get(2).cloned().unwrap_or(format!("slurm-{job}.sh")).as_str() {
        "-" => std::io::stdout().write_all(&script)?,
        path => {
            std::fs::write(path, script).with_context(|| format!("cannot write {path}"))?;
            writeln!(std::io::stdout(), "batch script for job {job} written to {path}")?;
        }
    }
    Ok(0)
}
