//! `sh5util`: merges a job's profiles and extracts tables from them. It is a program apart, so that
//! the other commands need not load HDF5.

mod extract;
mod merge;

use std::{io::Write, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, bail};
use muster::{
    failure::{exit_code, verbatim},
    options::{Command, Opt, flag, put, value},
};
use muster_profiler::layout;
use muster_schemas::{
    ids::{JobId, Selector, StepId},
    step::Series,
};

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Merge,
    List,
    Extract,
    ItemExtract,
}

#[derive(Default)]
struct Options {
    mode: Mode,
    job: Option<Selector>,
    input: Option<PathBuf>,
    output: Option<PathBuf>,
    profile_dir: Option<PathBuf>,
    user: Option<String>,
    node: Option<String>,
    /// With the rank, if one task is meant.
    series: Option<(Series, Option<u32>)>,
    is_time_series: bool,
    column: Option<String>,
    keep_files: bool,
    verbose: bool,
}

fn series(text: &str) -> Result<(Series, Option<u32>)> {
    let (name, task) = text.split_once('_').map_or((text, None), |(name, task)| (name, Some(task.parse().ok())));
    let is_named = |series: &Series| {
        layout::name(*series).trim_end_matches('s').eq_ignore_ascii_case(name.trim_end_matches(['s', 'S']))
    };
    match (Series::ALL.into_iter().find(is_named), task) {
        (Some(series), None) => Ok((series, None)),
        (Some(Series::Task), Some(Some(task))) => Ok((Series::Task, Some(task))),
        _ => Err(verbatim(255, format!("sh5util: error: Bad value for --series=\"{text}\""))),
    }
}

fn level(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "node:totals" => Ok(false),
        "node:timeseries" => Ok(true),
        _ => bail!("\"{text}\" is not Node:Totals or Node:TimeSeries"),
    }
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("d,data", "column", "the column for --item-extract")
        .does(|o, v| put(&mut o.column, v.to_owned())),
    flag("E,extract", "write a series of the merged file as CSV")
        .does(|o, _| put(&mut o.mode, Mode::Extract)),
    value("i,input", "file", "the merged file (default ./job_JOB.h5)")
        .does(|o, v| put(&mut o.input, PathBuf::from(v))),
    flag("I,item-extract", "compare one column across all tasks")
        .does(|o, _| put(&mut o.mode, Mode::ItemExtract)),
    value("j,jobs", "job[.step]", "the job, or one step of it")
        .does(|o, v| put(&mut o.job, v.parse::<Selector>()?)),
    value("l,level", "level", "Node:Totals (the default) or Node:TimeSeries")
        .does(|o, v| put(&mut o.is_time_series, level(v)?)),
    flag("L,list", "list the columns of a series")
        .does(|o, _| put(&mut o.mode, Mode::List)),
    value("N,node", "name", "only this node")
        .does(|o, v| put(&mut o.node, v.to_owned())),
    value("o,output", "file", "where to write")
        .does(|o, v| put(&mut o.output, PathBuf::from(v))),
    value("p,profiledir", "directory", "merge the files in this directory, instead of asking the nodes")
        .does(|o, v| put(&mut o.profile_dir, PathBuf::from(v))),
    flag("S,savefiles", "keep the nodes' files after merging")
        .does(|o, _| put(&mut o.keep_files, true)),
    value("s,series", "series", "Tasks, Task_N, GPUs, Energy, Network or Filesystem")
        .does(|o, v| put(&mut o.series, series(v)?)),
    value("u,user", "user", "whose job it is (default: as accounting has it)")
        .does(|o, v| put(&mut o.user, muster::users::name_of(muster::users::find(v)?))),
    flag("v,verbose", "name each file that is merged")
        .does(|o, _| put(&mut o.verbose, true)),
];

static SH5UTIL: Command<Options> = Command { usage_code: 255, ..Command::new("sh5util", "-j job[.step]", TABLE, "") };

fn main() -> ExitCode {
    exit_code("sh5util", run())
}

fn run() -> Result<u8> {
    let options = SH5UTIL.read_options(std::env::args_os().skip(1).collect())?;
    let (job, step): (JobId, Option<StepId>) = match &options.job {
        None => return Err(verbatim(255, "sh5util: error: JobID must be specified.")),
        Some(Selector { tasks: Some(_), .. }) => {
            return Err(verbatim(255, "sh5util: error: give an array task by its own job id, the JobIDRaw of sacct"));
        }
        Some(selector) => (selector.job, selector.step),
    };
    let merged = PathBuf::from(format!("./job_{job}.h5"));
    if options.mode == Mode::Merge {
        return merge::run(&options, job, step, options.output.as_ref().unwrap_or(&merged)).map(|()| 0);
    }
    let (series, task) = options.series.context("Must specify series option --series")?;
    let input = options.input.as_ref().unwrap_or(&merged);
    let selection = extract::Selection { step, node: options.node.as_deref(), series, task };
    let steps = selection
        .read(input)
        .with_context(|| format!("cannot read {}, which is missing, damaged or no merged profile", input.display()))?;
    anyhow::ensure!(steps.iter().any(|step| !step.tables.is_empty()), "Series {} not found", layout::name(series));
    let output = |default: String| options.output.clone().unwrap_or(default.into());
    match options.mode {
        Mode::List => layout::columns(series).iter().try_for_each(|(name, _)| writeln!(std::io::stdout(), "{name}"))?,
        Mode::ItemExtract => {
            let wanted = options.column.as_deref().context("Must specify data option --data")?;
            let column = layout::columns(series).iter().position(|(name, _)| name.eq_ignore_ascii_case(wanted));
            let column =
                column.with_context(|| format!("the series {} has no column {wanted}", layout::name(series)))?;
            extract::item(&steps, series, column, &output(format!("./{}_{wanted}_{job}.csv", layout::name(series))))?;
        }
        _ if options.is_time_series => extract::time_series(&steps, series, &output(format!("./extract_{job}.csv")))?,
        _ => extract::totals(&steps, series, &output(format!("./extract_{job}.csv")))?,
    }
    Ok(0)
}
