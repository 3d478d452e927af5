//! `squeue`: the jobs or steps in the queue.

use std::{
    ffi::OsString,
    io::{BufWriter, Write},
};

use anyhow::{Context, Result};
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, hint, items, optional, put, value},
    sites::Clusters,
    users,
};
use muster_bus::client::Client;
use muster_schemas::{
    api::scheduler::{Filter, ListJobs, Listing},
    ids::Selector,
    job::{ArrayPart, Job, JobState},
    text::{IndexSet, duration},
};

use super::{
    fields::{
        Field, Style, Units, jobs,
        layout::{self, Format, Layout},
        steps::{self, StepRow},
    },
    json::{self, Notation},
    listings,
    sieves::QueueSieve,
    values,
};

#[derive(Default)]
pub(super) struct Options {
    filter: Filter,
    sieve: QueueSieve,
    has_states: bool,
    format: Option<Format>,
    sort: Option<String>,
    notation: Option<Notation>,
    all: bool,
    clusters: Clusters,
    expands_patterns: bool,
    only_state: bool,
    each_partition: bool,
    long: bool,
    start: bool,
    steps: bool,
    each_task: bool,
    no_header: bool,
    units: Units,
    interval: Option<u64>,
    list_fields: bool,
}

fn add_jobs(options: &mut Options, list: &str) -> Result<()> {
    let jobs = Selector::parse_list(list).map_err(|_| verbatim(1, format!("squeue: error: Invalid job id: {list}")))?;
    add(&mut options.filter.jobs, jobs)
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("A,account", "accounts", "only jobs of these accounts").from(&["SQUEUE_ACCOUNT"])
        .does(|o, v| add(&mut o.filter.accounts, items(v))),
    flag("a,all", "jobs in hidden partitions too").from(&["SQUEUE_ALL"])
        .does(|o, _| put(&mut o.all, true)),
    flag("r,array", "one line for each task of an array").from(&["SQUEUE_ARRAY"])
        .does(|o, _| put(&mut o.each_task, true)),
    value("o,format", "format", "columns by letter, such as \"%.18i %j\"").from(&["SQUEUE_FORMAT"])
        .does(|o, v| put(&mut o.format, Format::Letters(v.into()))),
    value("O,Format", "fields", "columns by name, such as JobId,Name:30").from(&["SQUEUE_FORMAT2"])
        .does(|o, v| put(&mut o.format, Format::Names(v.into()))),
    flag("helpFormat", "list the names of the columns")
        .does(|o, _| put(&mut o.list_fields, true)),
    value("i,iterate", "seconds", "repeat at this interval")
        .does(|o, v| put(&mut o.interval, values::interval(v)?)),
    optional("j,jobs", "ids", "only these jobs")
        .does(add_jobs),
    optional("json", "parser", "print the jobs as JSON")
        .does(|o, v| put(&mut o.notation, Notation::Json.by(v)?)),
    flag("local", "only this site's").from(&["SQUEUE_LOCAL"]).does(|o, _| put(&mut o.clusters.local, true)),
    flag("l,long", "more columns")
        .does(|o, _| put(&mut o.long, true)),
    flag("me", "only your own jobs")
        .does(|o, _| add(&mut o.filter.users, [users::me()])),
    value("n,name", "names", "only jobs of these names").from(&["SQUEUE_NAMES"])
        .does(|o, v| add(&mut o.filter.names, items(v))),
    flag("noconvert", "show memory in megabytes")
        .does(|o, _| put(&mut o.units, Units::Unconverted)),
    value("w,nodelist", "hosts", "only jobs on these nodes")
        .does(|o, v| add(&mut o.filter.nodes, values::hosts(v)?)),
    flag("h,noheader", "no header")
        .does(|o, _| put(&mut o.no_header, true)),
    flag("notme", "only other users' jobs")
        .does(|o, _| put(&mut o.sieve.not_of, users::me())),
    value("p,partition", "partitions", "only jobs in these partitions").from(&["SQUEUE_PARTITION"])
        .does(|o, v| add(&mut o.filter.partitions, items(v))),
    value("q,qos", "names", "only jobs of these QOS").from(&["SQUEUE_QOS"])
        .does(|o, v| add(&mut o.filter.qos, items(&v.to_lowercase()))),
    value("R,reservation", "name", "only jobs in this reservation")
        .does(|o, v| add(&mut o.filter.reservations, items(v))),
    value("L,licenses", "names", "only jobs that ask for one of these licenses").from(&["SQUEUE_LICENSES"])
        .does(|o, v| put(&mut o.sieve.licenses, muster_schemas::quota::parse_licenses(v)?)),
    value("running-over", "time", "only jobs that have been running this long")
        .does(|o, v| put(&mut o.sieve.running_over_seconds, duration::parse_seconds(v)?)),
    value("running-under", "time", "only running jobs that started less than this long ago")
        .does(|o, v| put(&mut o.sieve.running_under_seconds, duration::parse_seconds(v)?)),
    value("S,sort", "fields", "sort by these letters, such as P,-p").from(&["SQUEUE_SORT"])
        .does(|o, v| put(&mut o.sort, v.to_owned())),
    flag("start", "pending jobs, with their start times where known")
        .does(|o, _| put(&mut o.start, true)),
    value("t,states", "states", "only jobs in these states, or all").from(&["SQUEUE_STATES"])
        .does(|o, v| { o.has_states = true; add(&mut o.filter.states, values::states(v)?) }),
    optional("s,steps", "ids", "steps instead of jobs")
        .does(|o, v| { o.steps = true; add_jobs(o, v) }),
    value("u,user", "users", "only these users' jobs").or(&["users"]).from(&["SQUEUE_USERS"])
        .does(|o, v| add(&mut o.filter.users, items(v).map(|name| user_or_nobody(&name)))),
    optional("yaml", "parser", "print the jobs as YAML")
        .does(|o, v| put(&mut o.notation, Notation::Yaml.by(v)?)),
    value("M,clusters", "names", "ask these sites, or all").or(&["cluster"]).from(&["SLURM_CLUSTERS"])
        .does(|o, v| o.clusters.add(v)),
    flag("expand-patterns", "fill in the patterns of file names")
        .does(|o, _| put(&mut o.expands_patterns, true)),
    flag("federation", "the jobs of every site").from(&["SQUEUE_FEDERATION"]).does(|o, _| put(&mut o.clusters.federation, true)),
    flag("sibling", "the same, and a waiting job at each site that it names").from(&["SQUEUE_SIBLING"]).does(|o, _| put(&mut o.clusters.siblings, true)),
    flag("hide", "no jobs in hidden partitions, which is the default")
        .does(|o, _| put(&mut o.all, false)),
    flag("only-job-state", "only ids and states")
        .does(|o, _| put(&mut o.only_state, true)),
    flag("P,priority", "a line for each partition of a pending job").from(&["SQUEUE_PRIORITY"])
        .does(|o, _| put(&mut o.each_partition, true)),
    flag("v,verbose", "a hint, with no effect")
        .does(hint),
];

pub(super) static SQUEUE: Command<Options> = Command::new("squeue", "", TABLE, "");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (mut options, operands) = SQUEUE.read(arguments)?;
    if options.list_fields {
        return layout::list_names(jobs::FIELDS);
    }
    operands.iter().try_for_each(|list| add_jobs(&mut options, list))?;
    if !options.has_states {
        options.filter.states = if options.start { vec![JobState::Pending] } else { JobState::LIVE.into() };
    } else if options.filter.states.is_empty() {
        // No job rests in this state, so the list matches none instead of all.
        options.filter.states.push(JobState::Requeued);
    }
    let mut client = locate::connect()?;
    values::repeatedly(options.interval, || print(&mut client, &options))
}

fn print(client: &mut Client, options: &Options) -> Result<()> {
    let default = match options {
        Options { steps: true, .. } => "%.15i %.8j %.9P %.8u %.9M %N",
        Options { only_state: true, .. } => "%.18i %.2t",
        Options { start: true, .. } => "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R",
        Options { long: true, .. } => "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R",
        _ => "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R",
    };
    let format = options.format.clone().unwrap_or(Format::Letters(default.into()));
    let foretells = |field: &Field<Job>| matches!(field.letter, Some('S' | 'Y' | 'e'));
    let with_forecast =
        !options.steps && Layout::parse(&format, jobs::FIELDS)?.columns.iter().any(|column| foretells(column.field));
    let call = ListJobs {
        with_forecast: with_forecast || options.start,
        filter: options.filter.clone(),
        with_steps: options.steps,
        with_hidden: options.all,
        ..ListJobs::default()
    };
    let mut all = listings::ask(client, &options.clusters, call)?;
    if options.filter.jobs.len() == 1 && listings::is_unknown(&all) {
        return Err(verbatim(1, "slurm_load_jobs error: Invalid job id specified"));
    }
    let mut style = Style::new(options.units);
    style.expands_patterns = options.expands_patterns;
    all.iter_mut().for_each(|listing| listing.jobs.0.retain(|job| options.sieve.passes(job, style.now)));
    if options.clusters.names.is_empty() || options.notation.is_some() {
        all = vec![listings::merged(all)];
    }
    if let Some(notation) = options.notation {
        let listing = all.remove(0);
        style.cluster = listing.cluster.clone();
        let cluster = &style.cluster;
        return match options.steps {
            true => json::print(
                notation,
                cluster,
                "steps",
                StepRow::all_in(listing, &options.filter.jobs).iter().map(|row| json::step(row, cluster, &style)),
            ),
            false => {
                json::print(notation, cluster, "jobs", listing.jobs.0.iter().map(|job| json::job(job, cluster, &style)))
            }
        }
        .map(drop);
    }
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    if !options.no_header && (options.long || options.interval.is_some()) {
        writeln!(out, "{}", style.in_words(style.now))?;
    }
    // With no headings, each line says whose it is.
    let is_labelled = options.no_header && options.format.is_none() && all.len() > 1;
    for (place, listing) in all.into_iter().enumerate() {
        style.cluster = listing.cluster.clone();
        if !options.no_header {
            write!(out, "{}", options.clusters.heading(&style.cluster, place))?;
        }
        let labelled = is_labelled.then(|| Format::Letters(format!("{:<9} {default}", style.cluster)));
        print_rows(&mut out, listing, labelled.as_ref().unwrap_or(&format), options, &style)?;
    }
    out.flush().context("cannot write the list")
}

fn print_rows(out: &mut impl Write, listing: Listing, format: &Format, options: &Options, style: &Style) -> Result<()> {
    let with_header = !options.no_header;
    if options.steps {
        let mut rows = StepRow::all_in(listing, &options.filter.jobs);
        layout::sort(&mut rows, options.sort.as_deref().unwrap_or("P,i"), steps::FIELDS, style)?;
        Layout::parse(format, steps::FIELDS)?.print(out, &rows, style, with_header)?;
    } else {
        let mut rows = listing.jobs.0;
        if options.each_task {
            rows = rows.into_iter().flat_map(unfold).collect();
        }
        if options.each_partition {
            rows = rows.into_iter().flat_map(by_partition).collect();
        }
        // Slurm's default order, `P,t,-p`, without making text of every key.
        let partition = |job: &Job| job.partition.clone().or_else(|| job.spec.partitions.first().cloned());
        rows.sort_by_cached_key(|job| {
            (partition(job), job.state.abbreviation(), std::cmp::Reverse(job.priority), job.array_task())
        });
        if let Some(keys) = options.sort.as_deref().or(options.start.then_some("S")) {
            layout::sort(&mut rows, keys, jobs::FIELDS, style)?;
        }
        Layout::parse(format, jobs::FIELDS)?.print(out, &rows, style, with_header)?;
    }
    Ok(())
}

fn by_partition(job: Job) -> Vec<Job> {
    if job.partition.is_some() {
        return vec![job];
    }
    job.spec.partitions.iter().map(|name| Job { partition: Some(name.clone()), ..job.clone() }).collect()
}

pub fn unfold(job: Job) -> Vec<Job> {
    let Some(ArrayPart { array, tasks, .. }) = &job.array else { return vec![job] };
    let one = |task| ArrayPart { array: *array, tasks: IndexSet::one(task), is_folded: false };
    tasks.iter().map(|task| Job { array: Some(one(task)), ..job.clone() }).collect()
}

/// As in Slurm, one who is unknown is named, and has no jobs.
fn user_or_nobody(name: &str) -> muster_schemas::ids::Uid {
    users::find(name)
        .inspect_err(|problem| muster::say!("squeue: error: {problem}\n"))
        .unwrap_or(muster_schemas::ids::Uid(u32::MAX))
}
