//! `sattach`: shows a running step's output beside its `srun`, and types to its tasks.

use std::{
    collections::HashMap,
    ffi::OsString,
    io::{Read, Write},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use muster::{
    locate,
    options::{Command, Opt, flag, put, value},
    say,
};
use muster_bus::client::CallError;
use muster_schemas::{
    api::{
        Refusal,
        node::{Interject, Overhear},
    },
    ids::{Selector, StepId},
    job::Exit,
    request,
    step::Step,
};

use super::{
    srun::{output::Printer, terminal::RawMode},
    submit::new_token,
};

/// How often, and how soon, a node that does not have the step is asked again: its launch may be on the way.
const RETRIES: (u32, Duration) = (20, Duration::from_millis(50));

#[derive(Default)]
pub(super) struct Options {
    /// The one task of standard input, of output and of error.
    only: [Option<u32>; 3],
    label: bool,
    layout: bool,
    pty: bool,
    quiet: bool,
    verbose: bool,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("error-filter", "task", "show only this task's standard error")
        .does(|o, v| put(&mut o.only[2], v.parse::<u32>()?)),
    value("input-filter", "task", "type only to this task")
        .does(|o, v| put(&mut o.only[0], v.parse::<u32>()?)),
    flag("l,label", "put the task's rank before each line")
        .does(|o, _| put(&mut o.label, true)),
    flag("layout", "print the tasks of each node, and exit")
        .does(|o, _| put(&mut o.layout, true)),
    value("output-filter", "task", "show only this task's standard output")
        .does(|o, v| put(&mut o.only[1], v.parse::<u32>()?)),
    flag("pty", "attach to the terminal of a step that has one")
        .does(|o, _| put(&mut o.pty, true)),
    flag("Q,quiet", "print no informational messages")
        .does(|o, _| put(&mut o.quiet, true)),
    flag("v,verbose", "say more")
        .does(|o, _| put(&mut o.verbose, true)),
];

pub(super) static SATTACH: Command<Options> = Command::new("sattach", "jobid.stepid", TABLE, "");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (options, operands) = SATTACH.read(arguments)?;
    let selector = operands.iter().exactly_one().ok().and_then(|id| id.parse::<Selector>().ok());
    let selector = (selector.filter(|id| matches!(id.step, Some(StepId::Number(_)))))
        .context("Failed to parse stepid from command line options: give JOB.STEP, of a step that srun started")?;
    let mut client = locate::connect()?;
    let steps = muster::sites::steps_of(&mut client, &selector)?.steps;
    locate::aim_like(&client);
    let step = steps.into_iter().find(|step| Some(step.key.step) == selector.step);
    let step = step.context("Could not get job step info: Invalid job id specified")?;
    if options.layout {
        return print_layout(&step);
    }
    if options.verbose {
        say!("sattach: attaching to StepId={} on {}", step.key, request::node_list(&step.shares));
    }
    let _raw = (options.pty && step.spec.streams.terminal.is_some()).then(RawMode::enter).transpose()?;
    let tasks = request::task_count(&step.shares);
    let mut printer = Printer::plain(options.label.then_some(tasks), tasks > 1 && !options.pty)?;
    let (typed_to, only) = (step.clone(), options.only[0]);
    std::thread::spawn(move || type_to(&typed_to, only));
    let (mut asked, mut worst, mut retries) = (HashMap::new(), Exit::default(), RETRIES.0);
    for node in &step.running_on {
        let call = Overhear { node: node.clone(), key: step.key, piece: 0 };
        asked.insert(client.begin(&call)?, call);
    }
    while !asked.is_empty() {
        let Some(answer) = client.next_answer(None)? else { continue };
        let Some(mut call) = asked.remove(&answer.ticket) else { continue };
        let (piece, mut output) = match answer.decode::<Overhear>() {
            Ok(heard) => heard,
            Err(CallError::Refused(Refusal::UnknownStep)) if retries > 0 => {
                retries -= 1;
                std::thread::sleep(RETRIES.1);
                asked.insert(client.begin(&call)?, call);
                continue;
            }
            Err(problem) => bail!("Attach on node {} failed: {problem}", call.node),
        };
        if call.piece > 0 && piece > call.piece && !options.quiet {
            say!("sattach: warning: some output from {} was missed", call.node);
        }
        output
            .chunks
            .retain(|chunk| options.only[1 + usize::from(chunk.is_error)].is_none_or(|rank| rank == chunk.rank));
        printer.print(output.chunks)?;
        for (rank, exit) in output.exits.into_iter().filter(|(_, exit)| !exit.is_success()) {
            worst = worst.max(exit);
            match exit.signal {
                0 => say!("sattach: error: task {rank} exited with exit code {}", exit.code),
                signal => say!("sattach: error: task {rank} killed by signal {signal}"),
            }
        }
        if !output.last {
            call.piece = piece + 1;
            asked.insert(client.begin(&call)?, call);
        }
    }
    printer.finish()?;
    Ok(worst.status())
}

fn type_to(step: &Step, rank: Option<u32>) -> Result<()> {
    let (mut client, mut buffer) = (locate::connect()?, [0; 4096]);
    while let count @ 1.. = std::io::stdin().read(&mut buffer)? {
        for node in &step.running_on {
            let bytes = buffer[..count].to_vec().into();
            // Its tasks on this node may have ended.
            let _ = client.call(&Interject { node: node.clone(), key: step.key, token: new_token()?, rank, bytes });
        }
    }
    Ok(())
}

fn print_layout(step: &Step) -> Result<u8> {
    let (mut out, shares) = (std::io::stdout().lock(), &step.shares);
    let (tasks, nodes) = (request::task_count(shares), request::node_list(shares));
    writeln!(out, "Job step layout:\n\t{tasks} tasks, {} nodes ({nodes})\n", shares.len())?;
    for (index, (share, ranks)) in shares.iter().zip(step.ranks()).enumerate() {
        writeln!(out, "\tNode {index} ({}), {} task(s): {} ", share.node, share.tasks, ranks.iter().join(" "))?;
    }
    Ok(0)
}
