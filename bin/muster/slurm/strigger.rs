//! `strigger`: sets, lists and clears triggers.

use std::{ffi::OsString, io::Write};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, optional, put, value},
    say, users,
};
use muster_schemas::{
    api::scheduler::{TriggerFilter, Triggers},
    ids::Selector,
    text::hostlist,
    trigger::{Happening, Happening::*, Trigger},
};

use super::{fields::printable, values};

/// In the order of [`Happening`].
const NAMES: [&str; 10] = ["fini", "time", "down", "draining", "drained", "fail", "idle", "up", "resume", "reconfig"];

#[derive(Default)]
pub(super) struct Options {
    verbs: Vec<&'static str>,
    trigger: Trigger,
    filter: TriggerFilter,
    no_header: bool,
    quiet: bool,
    verbose: bool,
}

fn on(options: &mut Options, happening: Happening) -> Result<()> {
    add(&mut options.trigger.on, [happening])
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    flag("clear", "remove the triggers that --id, --jobid and --user name").does(|o, _| add(&mut o.verbs, ["clear"])),
    flag("get", "list triggers").does(|o, _| add(&mut o.verbs, ["get"])),
    flag("set", "add a trigger").does(|o, _| add(&mut o.verbs, ["set"])),
    flag("d,down", "when a node goes down").does(|o, _| on(o, NodeDown)),
    flag("D,drained", "when a node is drained").does(|o, _| on(o, NodeDrained)),
    flag("draining", "when a node that has jobs is set to drain").does(|o, _| on(o, NodeDraining)),
    flag("F,fail", "when a node is set to fail").does(|o, _| on(o, NodeFailing)),
    flag("f,fini", "when the job has ended").does(|o, _| on(o, JobEnded)),
    flag("I,idle", "when a node has been idle for --offset").does(|o, _| on(o, NodeIdle)),
    flag("r,reconfig", "when the configuration changes").does(|o, _| on(o, Reconfigured)),
    flag("R,resume", "when a node returns to service").does(|o, _| on(o, NodeResumed)),
    flag("t,time", "when the job reaches its time limit").does(|o, _| on(o, TimeLimit)),
    flag("u,up", "when a node that was down is up").does(|o, _| on(o, NodeUp)),
    value("flags", "PERM", "keep the trigger after it has run")
        .does(|o, v| { ensure!(v.eq_ignore_ascii_case("perm"), "\"{v}\" is not PERM"); put(&mut o.trigger.is_permanent, true) }),
    value("i,id", "id", "the trigger's number")
        .does(|o, v| put(&mut o.filter.id, v.parse::<u32>()?)),
    value("j,jobid", "id", "the job")
        .does(|o, v| put(&mut o.filter.job, v.parse::<Selector>()?.job)),
    optional("n,node", "hosts", "the nodes; without any, all")
        .does(|o, v| put(&mut o.trigger.nodes, values::hosts(v)?)),
    flag("N,noheader", "no header").does(|o, _| put(&mut o.no_header, true)),
    value("o,offset", "seconds", "run it this long after the event; if negative, before the time limit")
        .does(|o, v| put(&mut o.trigger.offset_seconds, v.parse::<i16>()?)),
    value("p,program", "command", "an absolute path, and any arguments")
        .does(|o, v| put(&mut o.trigger.command, shlex::split(v).context("a quotation mark is not closed")?)),
    flag("Q,quiet", "do not mind a trigger that is not there").does(|o, _| put(&mut o.quiet, true)),
    value("user", "user", "whoever set the triggers")
        .does(|o, v| put(&mut o.filter.user, users::find(v)?)),
    flag("v,verbose", "say what is done").does(|o, _| put(&mut o.verbose, true)),
];

pub(super) static STRIGGER: Command<Options> = Command::new(
    "strigger",
    "",
    TABLE,
    "C,backup_slurmctld_assumed_control B,backup_slurmctld_failure c,backup_slurmctld_resumed_operation burst_buffer \
     M,clusters primary_database_failure H,primary_database_resumed_operation g,primary_slurmdbd_failure \
     G,primary_slurmdbd_resumed_operation e,primary_slurmctld_acct_buffer_full a,primary_slurmctld_failure \
     b,primary_slurmctld_resumed_control A,primary_slurmctld_resumed_operation",
);

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let Options { verbs, trigger, filter, no_header, quiet, verbose } = STRIGGER.read_options(arguments)?;
    let call = match verbs[..] {
        ["set"] => {
            ensure!(!trigger.on.is_empty(), "You must specify a trigger (--down, --up, --reconfig, --time or --fini)");
            ensure!(!trigger.command.is_empty(), "You must specify a --program value");
            ensure!(
                filter.job.is_some() || !trigger.on.iter().any(|on| [JobEnded, TimeLimit].contains(on)),
                "You must specify a --jobid value"
            );
            let program = &trigger.command[0];
            ensure!(
                std::fs::metadata(program).is_ok_and(|file| file.is_file()),
                "Invalid --program value, file not found: {program}"
            );
            Triggers::Set(Trigger { job: filter.job, ..trigger.clone() })
        }
        ["clear"] if filter == TriggerFilter::default() => {
            bail!("You must specify a --id, --jobid, or --user to clear")
        }
        ["clear"] => Triggers::Clear(filter),
        ["get"] => Triggers::List(filter),
        _ => bail!("You must use exactly one of the following options: --set, --get or --clear"),
    };
    let found = locate::connect()?.call(&call)?;
    match call {
        Triggers::Clear(_) if found.is_empty() && !quiet => {
            return Err(verbatim(1, "slurm_clear_trigger: No such process"));
        }
        Triggers::List(_) => {
            let is_meant = |other: &&Trigger| {
                trigger.on.iter().all(|on| other.on.contains(on))
                    && trigger.nodes.iter().all(|node| other.nodes.contains(node))
                    && (trigger.command.is_empty() || trigger.command == other.command)
            };
            print(found.iter().filter(is_meant).collect(), !no_header)?;
        }
        _ if verbose => found.iter().for_each(|trigger| {
            say!("strigger: trigger {} {}", trigger.id, if verbs == ["set"] { "set" } else { "cleared" })
        }),
        _ => {}
    }
    Ok(0)
}

fn print(triggers: Vec<&Trigger>, with_header: bool) -> Result<()> {
    let mut out = std::io::stdout().lock();
    let mut line = |[id, kind, subject, on, offset, user, flags, program]: [&str; 8]| {
        writeln!(out, "{id:>7} {kind:<9} {subject:>7} {on:<35} {offset:>6} {user:<8} {flags:<5} {}", printable(program))
    };
    if with_header && !triggers.is_empty() {
        line(["TRIG_ID", "RES_TYPE", "RES_ID", "TYPE", "OFFSET", "USER", "FLAGS", "PROGRAM"])?;
    }
    for trigger in triggers {
        let (kind, subject) = match trigger.job {
            Some(job) => ("job", job.to_string()),
            None if trigger.nodes.is_empty() => ("node", "*".into()),
            None => ("node", hostlist::sorted(&trigger.nodes)),
        };
        let (on, flags) =
            (trigger.on.iter().map(|on| NAMES[*on as usize]).join(","), if trigger.is_permanent { "PERM" } else { "" });
        let (id, offset) = (trigger.id.to_string(), trigger.offset_seconds.to_string());
        line([&id, kind, &subject, &on, &offset, &trigger.owner.user, flags, &trigger.command.join(" ")])?;
    }
    Ok(())
}
