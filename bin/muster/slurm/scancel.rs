//! `scancel`: cancels or signals jobs and steps.

use std::{ffi::OsString, io::Write};

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, hint, items, put, value},
    say,
    sites::{self, Clusters},
    users,
};
use muster_bus::client::Client;
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Action, Control, Filter, JobUpdate, ListJobs, SignalTarget},
    },
    ids::{Name, Selector},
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
    clusters: Clusters,
    sibling: Option<Name>,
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
    value("M,clusters", "names", "at these sites, or all").or(&["cluster"]).from(&["SLURM_CLUSTERS"])
        .does(|o, v| o.clusters.add(v)),
    value("sibling", "name", "instead, a job that waits for several sites is not to run at this one")
        .does(|o, v| put(&mut o.sibling, Name::from(v.to_lowercase()))),
    flag("c,cron", "a hint, with no effect")
        .does(hint),
    flag("H,hurry", "a hint, with no effect")
        .does(hint),
    flag("i,interactive", "ask about each job").from(&["SCANCEL_INTERACTIVE"])
        .does(|o, _| put(&mut o.asks, true)),
];

pub(super) static SCANCEL: Command<Options> = Command::new("scancel", "[job_id[_array_id][.step_id]...]", TABLE, "");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (mut options, operands) = SCANCEL.read(arguments)?;
    let Options { ref mut filter, has_states, signal, target, verbose, .. } = options;
    let parse = |word: &String| {
        Selector::parse_list(word).ok().filter(|ids| !ids.is_empty()).ok_or_else(|| anyhow!("Invalid job id {word}"))
    };
    filter.jobs = operands.iter().map(parse).flatten_ok().try_collect()?;
    if has_states && filter.states.is_empty() {
        return Ok(0);
    }
    ensure!(*filter != Filter::default(), "No job identification provided");
    let action = signal
        .map_or(Action::Cancel, |signal| Action::Signal { signal, target: target.unwrap_or(SignalTarget::Steps) });
    let action = options.sibling.clone().map_or(action, Action::Spare);
    let is_cancel = options.sibling.is_none() && signal.is_none_or(|signal| signal == SIGKILL);
    for job in filter.jobs.iter().filter(|_| verbose) {
        say!(
            "scancel: {} {} {job}",
            if is_cancel { "Terminating" } else { "Signalling" },
            if job.step.is_some() { "step" } else { "job" }
        );
    }
    let (mut client, mut code) = (locate::connect()?, 0);
    let ways = options.clusters.ways(&mut client)?;
    let (mut filter, mut replies) = (options.filter.clone(), Vec::new());
    for way in &ways {
        client.site = way.clone();
        let is_done = filter.jobs.is_empty() && !options.filter.jobs.is_empty();
        let reply =
            if is_done { Ok(Vec::new()) } else { act(&mut client, filter.clone(), &action, &options, is_cancel) };
        // A federation's id is one job's, which has now been followed wherever it is.
        filter.jobs.retain(|one| one.job.site() == 0 || reply.is_err());
        replies.push(reply);
    }
    let (quiet, failures) = (options.quiet, sites::answered(&ways, replies)?);
    let asked = failures.len();
    let failures = failures.into_iter().flat_map(|(_, failures)| failures).collect_vec();
    // Any other id need be known at only one of the sites.
    let is_unknown = |refusal: &Refusal| matches!(refusal, Refusal::AlreadyEnded | Refusal::UnknownJob);
    let counts = failures.iter().filter(|_| asked > 1).counts_by(|(job, _)| job.to_string());
    for (job, refusal) in failures {
        if is_unknown(&refusal)
            && job.job.site() == 0
            && counts.get(&job.to_string()).is_some_and(|count| *count < asked)
        {
            continue;
        }
        let is_harmless = is_unknown(&refusal) && (is_cancel || quiet);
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

fn act(
    client: &mut Client,
    mut filter: Filter,
    action: &Action,
    options: &Options,
    is_cancel: bool,
) -> Result<Vec<(Selector, Refusal)>> {
    if options.asks {
        let jobs = confirmed(client, filter, if is_cancel { "Cancel" } else { "Signal" })?;
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        filter = Filter { jobs, ..Filter::default() };
    }
    if options.admin_comment.is_some() {
        let update = JobUpdate { admin_comment: options.admin_comment.clone(), ..JobUpdate::default() };
        let failures = client.call(&Control { filter: filter.clone(), action: Action::Update(update.into()) })?;
        ensure!(
            failures.iter().all(|(_, refusal)| *refusal != Refusal::Denied),
            "--admin-comment: {}",
            Refusal::Denied
        );
    }
    sites::control(client, Control { filter, action: action.clone() })
}

fn confirmed(client: &mut Client, mut filter: Filter, verb: &str) -> Result<Vec<Selector>> {
    let (step, mut answers, mut chosen) =
        (filter.jobs.iter().find_map(|job| job.step), std::io::stdin().lines(), Vec::new());
    filter.states = Some(filter.states).filter(|states| !states.is_empty()).unwrap_or(JobState::LIVE.into());
    for job in client.call(&ListJobs { filter, with_hidden: true, ..ListJobs::default() })?.jobs.0 {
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
