//! `scancel`: cancels or signals jobs and steps.

use std::{ffi::OsString, io::Write};

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, hint, items, put, value},
    say, users,
};
use muster_bus::client::Client;
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Action, Control, Filter, JobUpdate, ListJobs, SignalTarget},
    },
    ids::Selector,
    job::JobState,
};
use nix::libc::SIGKILL;

use super::{fields::printable, signals, values};

#[derive(Default)]
pub(super) struct Options {
    filter: Filter,
    /// A list of states was given, though perhaps none that a job can be in.
    has_states: bool,
    signal: Option<i32>,
    target: Option<SignalTarget>,
    admin_comment: Option<String>,
    clusters: values::Clusters,
    asks: bool,
    quiet: bool,
    verbose: bool,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("A,account", "account", "only jobs of this account").from(&["SCANCEL_ACCOUNT"])
        .does(|o, v| add(&mut o.filter.accounts, items(v))),
    flag("b,batch", "signal only the batch shell").from(&["SCANCEL_BATCH"])
        .does(|o, _| put(&mut o.target, SignalTarget::BatchShell)),
    flag("ctld", "go through the scheduler, as is always done")
        .does(hint),
    flag("f,full", "signal the batch shell and all steps").from(&["SCANCEL_FULL"])
        .does(|o, _| put(&mut o.target, SignalTarget::Everything)),
    flag("me", "only your own jobs")
        .does(|o, _| add(&mut o.filter.users, [users::me()])),
    value("n,name", "name", "only jobs of this name").or(&["jobname"]).from(&["SCANCEL_NAME"])
        .does(|o, v| add(&mut o.filter.names, [v.into()])),
    value("w,nodelist", "hosts", "only jobs on these nodes")
        .does(|o, v| add(&mut o.filter.nodes, values::hosts(v)?)),
    value("q,qos", "name", "only jobs of this QOS").from(&["SCANCEL_QOS"])
        .does(|o, v| add(&mut o.filter.qos, items(&v.to_lowercase()))),
    value("R,reservation", "name", "only jobs in this reservation")
        .does(|o, v| add(&mut o.filter.reservations, items(v))),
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
    flag("v,verbose", "say what is done").from(&["SCANCEL_VERBOSE"])
        .does(|o, _| put(&mut o.verbose, true)),
    value("wckey", "key", "only jobs with this wckey").from(&["SCANCEL_WCKEY"])
        .does(|o, v| add(&mut o.filter.wckeys, [v.into()])),
    value("admin-comment", "text", "for administrators: put this on the jobs' record first")
        .does(|o, v| put(&mut o.admin_comment, v.to_owned())),
    value("M,clusters", "names", "this cluster's name, or all").or(&["cluster"]).from(&["SLURM_CLUSTERS"])
        .does(|o, v| o.clusters.add(v)),
    flag("c,cron", "a hint, with no effect")
        .does(hint),
    flag("H,hurry", "a hint, with no effect")
        .does(hint),
    flag("i,interactive", "ask about each job").from(&["SCANCEL_INTERACTIVE"])
        .does(|o, _| put(&mut o.asks, true)),
];

pub(super) static SCANCEL: Command<Options> =
    Command::new("scancel", "[job_id[_array_id][.step_id]...]", TABLE, "sibling");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (Options { mut filter, has_states, signal, target, admin_comment, clusters, asks, quiet, verbose }, operands) =
        SCANCEL.read(arguments)?;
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
    let (mut client, mut code) = (locate::connect()?, 0);
    clusters.confirm(&mut client)?;
    if asks {
        filter = Filter {
            jobs: confirmed(&mut client, filter, if is_cancel { "Cancel" } else { "Signal" })?,
            ..Filter::default()
        };
        if filter.jobs.is_empty() {
            return Ok(0);
        }
    }
    if admin_comment.is_some() {
        let action = Action::Update(JobUpdate { admin_comment, ..JobUpdate::default() }.into());
        let failures = client.call(&Control { filter: filter.clone(), action })?;
        ensure!(
            failures.iter().all(|(_, refusal)| *refusal != Refusal::Denied),
            "--admin-comment: {}",
            Refusal::Denied
        );
    }
    for (job, refusal) in client.call(&Control { filter, action })? {
        let is_gone = matches!(refusal, Refusal::AlreadyEnded | Refusal::UnknownJob);
        let is_harmless = is_gone && (is_cancel || quiet);
        if !is_harmless || verbose {
            say!(
                "scancel: error: Kill job error on job {}id {job}: {refusal}",
                if job.step.is_some() { "step " } else { "" }
            );
        }
        code = code.max(if refusal == Refusal::OnlyComponent { 60 } else { u8::from(!is_harmless) });
    }
    Ok(code)
}

fn confirmed(client: &mut Client, mut filter: Filter, verb: &str) -> Result<Vec<Selector>> {
    let (step, mut answers, mut chosen) =
        (filter.jobs.iter().find_map(|job| job.step), std::io::stdin().lines(), Vec::new());
    filter.states = Some(filter.states).filter(|states| !states.is_empty()).unwrap_or(JobState::LIVE.into());
    for job in client.call(&ListJobs { with_forecast: false, filter, with_hidden: true, with_steps: false })?.jobs.0 {
        let selector = Selector { step, ..job.display_id().parse()? };
        let noun = if step.is_some() { "step_id" } else { "job_id" };
        write!(
            std::io::stdout(),
            "{verb} {noun}={selector} name={} partition={} [y/n]? ",
            printable(&job.spec.name),
            job.partition_list()
        )?;
        std::io::stdout().flush()?;
        chosen.extend(
            answers.next().transpose()?.filter(|answer| answer.trim_start().starts_with(['y', 'Y'])).map(|_| selector),
        );
    }
    Ok(chosen)
}
