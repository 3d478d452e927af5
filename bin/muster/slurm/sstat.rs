//! `sstat`: what running steps have used so far.

use std::{collections::HashMap, ffi::OsString, rc::Rc, time::Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster::{
    locate,
    options::{Command, Opt, add, flag, hint, put, value},
    say,
};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    accounting::{JobRecord, LocatedUsage, StepRecord},
    api::{
        Refusal,
        node::{SampleStep, Sampled},
    },
    ids::{Name, Selector},
    step::Step,
    usage::StepUsage,
};

use super::fields::{
    Style, Units,
    accounted::{FIELDS, Row},
    layout,
    report::{Presentation, Report},
    steps::StepRow,
};

const DEFAULT: &str = "JobID,AllocTRES,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,AveRSS,MaxPages,\
    MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,\
    ReqCPUFreqGov,ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,\
    MaxDiskWriteTask,AveDiskWrite,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,\
    TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutAve,TRESUsageOutMax,TRESUsageOutMaxNode,\
    TRESUsageOutMaxTask,TRESUsageOutMin,TRESUsageOutMinNode,TRESUsageOutMinTask,TRESUsageOutTot";

#[derive(Default)]
pub(super) struct Options {
    jobs: Vec<Selector>,
    how: Presentation,
    all_steps: bool,
    by_node: bool,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    flag("a,allsteps", "every running step of each job")
        .does(|o, _| put(&mut o.all_steps, true)),
    value("o,format", "fields", "columns, such as JobID,MaxRSS").or(&["fields"])
        .does(|o, v| add(&mut o.how.fields, [v.into()])),
    flag("e,helpformat", "list the names of the columns")
        .does(|o, _| put(&mut o.how.list_fields, true)),
    value("j,jobs", "job[.step]", "the steps to show")
        .does(|o, v| add(&mut o.jobs, Selector::parse_list(v)?)),
    flag("noconvert", "show sizes in bytes")
        .does(|o, _| put(&mut o.how.units, Units::Unconverted)),
    flag("n,noheader", "no header")
        .does(|o, _| put(&mut o.how.no_header, true)),
    flag("p,parsable", "delimited, with a delimiter at the end")
        .does(|o, _| put(&mut o.how.parsable, true)),
    flag("P,parsable2", "delimited")
        .does(|o, _| put(&mut o.how.parsable, false)),
    flag("i,pidformat", "the processes on each node")
        .does(|o, _| put(&mut o.by_node, true)),
    flag("v,verbose", "a hint, with no effect")
        .does(hint),
];

pub(super) static SSTAT: Command<Options> = Command::new("sstat", "-j job[.step]", TABLE, "");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (Options { mut jobs, how, all_steps, by_node }, operands) = SSTAT.read(arguments)?;
    if how.list_fields {
        return layout::list_names(FIELDS);
    }
    operands.iter().try_for_each(|list| add(&mut jobs, Selector::parse_list(list)?))?;
    ensure!(!jobs.is_empty(), "You must give at least one job id.");
    let fields = Some(how.fields.join(",")).filter(|fields| !fields.is_empty());
    let mut report =
        Report::parse(fields.as_deref().unwrap_or(if by_node { "JobID,NodeList,Pids" } else { DEFAULT }), FIELDS)?;
    let (mut client, mut rows) = (locate::connect()?, Vec::new());
    let aim = client.site.clone();
    jobs.iter().for_each(|selector| report.make_room_for(selector.job));
    for selector in &jobs {
        client.site = aim.clone();
        let listing = muster::sites::steps_of(&mut client, selector)?;
        let mut steps = StepRow::all_in(listing, std::slice::from_ref(selector));
        if !all_steps {
            // A job's lowest numbered step, or else its script.
            steps.sort_by_key(|row| (row.job.id, row.step.key.step == muster_schemas::ids::StepId::Batch));
            steps.dedup_by_key(|row| row.job.id);
        }
        if steps.is_empty() {
            say!("sstat: error: no steps running for job {selector}");
        }
        for row in &steps {
            let samples = sample(&mut client, &row.step).with_context(|| format!("cannot sample step {}", row.id()))?;
            match by_node {
                true => rows.extend(samples.chunks(1).map(|sample| to_row(row, sample, true))),
                false => rows.extend((!samples.is_empty()).then(|| to_row(row, &samples, false))),
            }
        }
    }
    report.print(rows.into_iter(), &how, &Style::new(how.units))?;
    Ok(0)
}

/// Asks all the step's nodes at once. One on which the step has just ended is left out.
fn sample(client: &mut Client, step: &Step) -> Result<Vec<(Name, Sampled)>> {
    let ask = |node: &Name| Ok((client.begin(&SampleStep { node: node.clone(), key: step.key })?, node.clone()));
    let mut asked: HashMap<_, _> = step.running_on.iter().map(ask).collect::<Result<_>>()?;
    let (deadline, mut samples) = (Instant::now() + client.patience, Vec::new());
    while let Some(silent) = asked.values().next() {
        let answer =
            client.next_answer(Some(deadline))?.ok_or_else(|| CallError::NoAnswer(format!("node {silent}")))?;
        match (asked.remove(&answer.ticket), answer.decode::<SampleStep>()) {
            (None, _) | (_, Err(CallError::Refused(Refusal::UnknownStep))) => {}
            (Some(node), sampled) => samples.push((node, sampled?)),
        }
    }
    samples.sort_by(|left, right| super::fields::natural(&left.0, &right.0));
    Ok(samples)
}

fn to_row(StepRow { job, step }: &StepRow, samples: &[(Name, Sampled)], is_one_node: bool) -> Row {
    // The scheduler has the figures of the nodes on which the step has ended.
    let mut usage: StepUsage = step.usage.as_deref().filter(|_| !is_one_node).cloned().unwrap_or_default();
    samples.iter().for_each(|(_, sampled)| usage.merge(&sampled.usage));
    let mut record = StepRecord { usage: Some(Box::new(LocatedUsage::new(usage, step))), ..StepRecord::of(step) };
    if is_one_node {
        record.run.node_list = samples.iter().map(|(node, _)| node).join(",");
    }
    let pids = samples.iter().flat_map(|(_, sampled)| &sampled.pids).join(",");
    Row { job: Rc::new(JobRecord { steps: vec![record], ..JobRecord::of(job) }), step: Some(0), pids: Some(pids) }
}
