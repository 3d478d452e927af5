//! The commands that act on jobs: `qdel`, `qhold`, `qrls`, `qsig`, `qrerun`, `qmove` and `qalter`.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{
    locate,
    options::{Command, Opt, flag, hint, put, value},
    say,
};
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Action, Control, Filter, JobUpdate, PendingUpdate, Ping, SignalTarget},
    },
    pbs,
    time::TimeLimit,
};
use nix::libc::{SIGKILL, SIGTERM};

use super::job_options::{QALTER, file_name};
use crate::slurm::signals;

#[derive(Default)]
pub struct Options {
    is_forced: bool,
    with_finished: bool,
    hold: Option<String>,
    signal: Option<String>,
}

fn force(options: &mut Options, word: &str) -> Result<()> {
    ensure!(word == "force", "only force is supported");
    put(&mut options.is_forced, true)
}

fn hold_types(options: &mut Options, letters: &str) -> Result<()> {
    ensure!(
        !letters.is_empty() && letters.chars().all(|letter| "uos".contains(letter)),
        "it takes the letters u, o and s"
    );
    put(&mut options.hold, letters.to_owned())
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("W,attribute", "force", "kill it at once").only(&["qdel"]).does(force),
    value("W,attribute", "force", "a hint, with no effect").only(&["qrerun"]).does(hint),
    flag("x,finished", "no error for a job that has finished, whose record stays").only(&["qdel"]).does(|o, _| put(&mut o.with_finished, true)),
    value("h,type", "u|o|s", "a user's hold, or an operator's").only(&["qhold", "qrls"]).does(hold_types),
    value("s,signal", "signal", "a name or number, suspend or resume").only(&["qsig"]).does(|o, v| put(&mut o.signal, v.to_owned())),
];

const fn command(name: &'static str, operands: &'static str) -> Command<Options> {
    Command::new(name, operands, TABLE, "").of_pbs()
}

pub static QDEL: Command<Options> = command("qdel", "JOB...");
pub static QHOLD: Command<Options> = command("qhold", "JOB...");
pub static QRLS: Command<Options> = command("qrls", "JOB...");
pub static QSIG: Command<Options> = command("qsig", "JOB...");
pub static QRERUN: Command<Options> = command("qrerun", "JOB...");
static QMOVE: Command<Options> = command("qmove", "QUEUE JOB...");

/// Returns the code of the last failure.
fn act(command: &str, ids: &[String], action: Action, is_excused: impl Fn(&Refusal) -> bool) -> Result<u8> {
    if ids.is_empty() {
        return Err(muster::failure::verbatim(2, format!("{command}: give the jobs; see {command} --help")));
    }
    let mut client = locate::connect()?;
    let server = client.call(&Ping {})?.cluster;
    let jobs = ids.iter().map(|id| super::own_id(command, id, &server)).try_collect()?;
    let mut failures =
        muster::sites::control(&mut client, Control { filter: Filter { jobs, ..Filter::default() }, action })?;
    failures.retain(|(_, refusal)| !is_excused(refusal));
    Ok(failures.iter().fold(0, |_, (job, refusal)| {
        let (text, code) = super::reword(refusal);
        say!("{command}: {text} {}", super::show_id(job, &server));
        code
    }))
}

pub fn qdel(arguments: Vec<OsString>) -> Result<u8> {
    let (options, ids) = QDEL.read(arguments)?;
    let action = if options.is_forced {
        Action::Signal { signal: SIGKILL, target: SignalTarget::Everything }
    } else {
        Action::Cancel
    };
    act("qdel", &ids, action, |refusal| options.with_finished && *refusal == Refusal::AlreadyEnded)
}

pub fn qhold(arguments: Vec<OsString>) -> Result<u8> {
    let (options, ids) = QHOLD.read(arguments)?;
    act("qhold", &ids, Action::Hold { by_user: options.hold.is_none_or(|letters| letters == "u") }, |_| false)
}

pub fn qrls(arguments: Vec<OsString>) -> Result<u8> {
    act("qrls", &QRLS.read(arguments)?.1, Action::Release, |_| false)
}

pub fn qsig(arguments: Vec<OsString>) -> Result<u8> {
    let (options, ids) = QSIG.read(arguments)?;
    let action = match options.signal.as_deref() {
        Some("suspend") => Action::Yield,
        Some("resume") => Action::Resume,
        name => Action::Signal { signal: name.map_or(Ok(SIGTERM), signals::parse)?, target: SignalTarget::Everything },
    };
    act("qsig", &ids, action, |_| false)
}

pub fn qrerun(arguments: Vec<OsString>) -> Result<u8> {
    act("qrerun", &QRERUN.read(arguments)?.1, Action::Requeue { hold: None }, |_| false)
}

pub fn qmove(arguments: Vec<OsString>) -> Result<u8> {
    let words = QMOVE.read(arguments)?.1;
    let (queue, ids) = words.split_first().context("give the queue, and then the jobs")?;
    let partitions = Some(super::own_queue("qmove", queue)?);
    let update =
        JobUpdate { while_pending: PendingUpdate { partitions, ..PendingUpdate::default() }, ..JobUpdate::default() };
    act("qmove", ids, Action::Update(update.into()), |_| false)
}

pub fn qalter(arguments: Vec<OsString>) -> Result<u8> {
    let (mut options, ids) = QALTER.read(arguments)?;
    if options.blocks || options.umask.is_some() {
        bail!("block and umask cannot be altered");
    }
    let walltime = options.resources.remove("walltime");
    let seconds = walltime
        .map(|text| pbs::parse_duration(&text).with_context(|| format!("walltime={text} is not a time")))
        .transpose()?;
    let is_array = ids.iter().any(|id| id.contains('['));
    let file = |given: &Option<String>, letter| {
        given.as_deref().map(|name| file_name(Some(name), letter, is_array)).transpose()
    };
    let while_pending = PendingUpdate {
        account: options.account,
        begin: options.begin,
        dependency: options.dependency.map(|(dependency, _)| dependency),
        files: [None, file(&options.output, 'o')?, file(&options.error, 'e')?],
        ..PendingUpdate::default()
    };
    let update = JobUpdate {
        name: options.name,
        wckey: options.project,
        time_limit: seconds.map(TimeLimit::Seconds),
        throttle: options.most_subjobs,
        requeue: options.rerunnable,
        mail_occasions: options.mail,
        mail_address: options.mail_address,
        resources: options.resources,
        pbs_priority: options.priority,
        while_pending,
        ..JobUpdate::default()
    };
    act("qalter", &ids, Action::Update(update.into()), |_| false)
}
