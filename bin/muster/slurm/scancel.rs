//! `scancel`: cancels or signals jobs and steps.

use std::ffi::OsString;

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, items, put, value},
    say, users,
};
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Action, Control, Filter, SignalTarget},
    },
    ids::Selector,
};
use nix::libc::SIGKILL;

use super::{signals, values};

#[derive(Default)]
pub(super) struct Options {
    filter: Filter,
    /// A list of states was given, though perhaps none that a job can be in.
    has_states: bool,
    signal: Option<i32>,
    target: Option<SignalTarget>,
    quiet: bool,
    verbose: bool,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("A,account", "account", "only jobs of this account").from(&["SCANCEL_ACCOUNT"])
        .does(|o, v| add(&mut o.filter.accounts, items(v))),
    flag("b,batch", "signal only the batch shell")
        .does(|o, _| put(&mut o.target, SignalTarget::BatchShell)),
    flag("ctld", "go through the scheduler, as is always done")
        .does(|_, _| Ok(())),
    flag("f,full", "signal the batch shell and all steps")
        .does(|o, _| put(&mut o.target, SignalTarget::Everything)),
    flag("me", "only your own jobs")
        .does(|o, _| add(&mut o.filter.users, [users::me()])),
    value("n,name", "name", "only jobs of this name").or(&["jobname"]).from(&["SCANCEL_NAME"])
        .does(|o, v| add(&mut o.filter.names, [v.into()])),
    value("w,nodelist", "hosts", "only jobs on these nodes")
        .does(|o, v| add(&mut o.filter.nodes, values::hosts(v)?)),
    value("p,partition", "partition", "only jobs in this partition").from(&["SCANCEL_PARTITION"])
        .does(|o, v| add(&mut o.filter.partitions, items(v))),
    flag("Q,quiet", "say nothing of jobs that have ended")
        .does(|o, _| put(&mut o.quiet, true)),
    value("s,signal", "signal", "send this signal instead of cancelling")
        .does(|o, v| put(&mut o.signal, signals::parse(v).map_err(|problem| verbatim(1, problem.to_string()))?)),
    value("t,state", "states", "only jobs in these states").from(&["SCANCEL_STATE"])
        .does(|o, v| { o.has_states = true; add(&mut o.filter.states, values::states(v)?) }),
    value("u,user", "user", "only this user's jobs").from(&["SCANCEL_USER"])
        .does(|o, v| add(&mut o.filter.users, users::find_all(v)?)),
    flag("v,verbose", "say what is done")
        .does(|o, _| put(&mut o.verbose, true)),
    value("wckey", "key", "only jobs with this wckey").from(&["SCANCEL_WCKEY"])
        .does(|o, v| add(&mut o.filter.wckeys, [v.into()])),
];

pub(super) static SCANCEL: Command<Options> = Command::new(
    "scancel",
    "[job_id[_array_id][.step_id]...]",
    TABLE,
    "admin-comment M,clusters c,cron H,hurry i,interactive q,qos R,reservation sibling",
);

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (Options { mut filter, has_states, signal, target, quiet, verbose }, operands) = SCANCEL.read(arguments)?;
    let parse = |word: &String| {
        Selector::parse_list(word).ok().filter(|ids| !ids.is_empty()).ok_or_else(|| anyhow!("Invalid job id {word}"))
    };
    filter.jobs = operands.iter().map(parse).flatten_ok().try_collect()?;
    if has_states && filter.states.is_empty() {
        return Ok(0);
    }
    ensure!(filter != Filter::default(), "No job identification provided");
    let action = signal
        .map_or(Action::Cancel, |signal| Action::Signal { signal, target: target.unwrap_or(SignalTarget::Steps) });
    let is_cancel = signal.is_none_or(|signal| signal == SIGKILL);
    for job in filter.jobs.iter().filter(|_| verbose) {
        say!(
            "scancel: {} {} {job}",
            if is_cancel { "Terminating" } else { "Signalling" },
            if job.step.is_some() { "step" } else { "job" }
        );
    }
    let mut code = 0;
    for (job, refusal) in locate::connect()?.call(&Control { filter, action })? {
        let is_gone = matches!(refusal, Refusal::AlreadyEnded | Refusal::UnknownJob);
        let is_harmless = is_gone && (is_cancel || quiet);
        if !is_harmless || verbose {
            say!(
                "scancel: error: Kill job error on job {}id {job}: {refusal}",
                if job.step.is_some() { "step " } else { "" }
            );
        }
        code |= u8::from(!is_harmless);
    }
    Ok(code)
}
