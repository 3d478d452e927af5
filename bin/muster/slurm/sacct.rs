//! `sacct`: jobs and steps from accounting.

use std::{collections::HashSet, ffi::OsString, io::Write, rc::Rc};

use anyhow::{Context, Result, ensure};
use itertools::Either;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, hint, items, optional, put, value},
    sites::{self, Clusters},
    users,
};
use muster_bus::client::Client;
use muster_schemas::{
    accounting::{JobRecord, Kept},
    api::{
        accounting::{GetKept, ListRecords, QueryJobs},
        scheduler::Filter,
    },
    ids::{Selector, Uid},
    text::{duration, size, timestamp::Lean},
    time::Time,
};

use super::{
    fields::{
        Style, Units,
        accounted::{Row, of_sacct},
        layout,
        report::{Presentation, Report},
        stored,
    },
    json::Notation,
    records::Records,
    sieves::RecordSieve,
    submit::grammar,
    values,
};

const DEFAULT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,MaxRSSTask,\
    AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,\
    AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,\
    AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,\
    TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,\
    TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot";

#[derive(Default)]
pub(super) struct Options {
    query: QueryJobs,
    sieve: RecordSieve,
    how: Presentation,
    has_states: bool,
    all_users: bool,
    jobs_only: bool,
    notation: Option<Notation>,
    truncate: bool,
    clusters: Clusters,
    each_task: bool,
    expands_patterns: bool,
    kept: Option<Kept>,
}

fn unit(letter: &str) -> Result<Units> {
    let index = size::UNITS.iter().position(|unit| !unit.is_empty() && unit.eq_ignore_ascii_case(letter));
    index.map(Units::Fixed).with_context(|| format!("\"{letter}\" is not one of K, M, G, T and P"))
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("A,accounts", "accounts", "only jobs of these accounts")
        .does(|o, v| add(&mut o.query.filter.accounts, items(&v.to_lowercase()))),
    flag("L,allclusters", "the same as -M all")
        .does(|o, _| o.clusters.add("all")),
    flag("X,allocations", "jobs without their steps")
        .does(|o, _| put(&mut o.jobs_only, true)),
    flag("a,allusers", "every user's jobs")
        .does(|o, _| put(&mut o.all_users, true)),
    flag("b,brief", "only id, state and exit code")
        .does(|o, _| add(&mut o.how.fields, ["JobID,State,ExitCode".into()])),
    value("M,clusters", "names", "ask these sites, or all").or(&["cluster"]).from(&["SLURM_CLUSTERS"])
        .does(|o, v| o.clusters.add(v)),
    value("delimiter", "text", "what -p and -P put between fields")
        .does(|o, v| put(&mut o.how.delimiter, v.to_owned())),
    flag("D,duplicates", "every attempt of a requeued job")
        .does(|o, _| put(&mut o.query.all_attempts, true)),
    value("E,endtime", "time", "the end of the window")
        .does(|o, v| put(&mut o.query.until, Time(values::time(v, Lean::Today)?.plus_seconds(1).0 - 1))),
    value("o,format", "fields", "columns, such as JobID,JobName%30").or(&["fields"])
        .does(|o, v| add(&mut o.how.fields, [v.into()])),
    value("g,gid", "groups", "only jobs that were submitted with these groups").or(&["group"])
        .does(|o, v| add(&mut o.sieve.groups, users::find_groups(v)?)),
    flag("e,helpformat", "list the names of the columns")
        .does(|o, _| put(&mut o.how.list_fields, true)),
    value("j,jobs", "ids", "only these jobs or steps")
        .does(|o, v| add(&mut o.query.filter.jobs, Selector::parse_list(v).ok().filter(|ids| !ids.is_empty()).ok_or_else(|| verbatim(1, format!("sacct: fatal: Bad job/step specified: {v}")))?)),
    optional("json", "parser", "print the records as JSON")
        .does(|o, v| put(&mut o.notation, Notation::Json.by(v)?)),
    flag("local", "only this site's").from(&["SACCT_LOCAL"]).does(|o, _| put(&mut o.clusters.local, true)),
    flag("l,long", "many columns")
        .does(|o, _| add(&mut o.how.fields, [LONG.into()])),
    value("name", "names", "only jobs of these names")
        .does(|o, v| add(&mut o.query.filter.names, items(v))),
    value("I,ncpus", "min[-max]", "only jobs that ran on this many CPUs")
        .does(|o, v| put(&mut o.sieve.cpus, grammar::node_range(v)?)),
    value("i,nnodes", "min[-max]", "only jobs that ran on this many nodes")
        .does(|o, v| put(&mut o.sieve.nodes, grammar::node_range(v)?)),
    flag("noconvert", "show sizes in their first unit")
        .does(|o, _| put(&mut o.how.units, Units::Unconverted)),
    value("N,nodelist", "hosts", "only jobs that ran on these nodes")
        .does(|o, v| add(&mut o.query.filter.nodes, values::hosts(v)?)),
    flag("n,noheader", "no header")
        .does(|o, _| put(&mut o.how.no_header, true)),
    flag("p,parsable", "delimited, with a delimiter at the end")
        .does(|o, _| put(&mut o.how.parsable, true)),
    flag("P,parsable2", "delimited")
        .does(|o, _| put(&mut o.how.parsable, false)),
    value("q,qos", "names", "only jobs of these QOS")
        .does(|o, v| add(&mut o.query.filter.qos, items(&v.to_lowercase()))),
    value("r,partition", "partitions", "only jobs in these partitions")
        .does(|o, v| add(&mut o.query.filter.partitions, items(v))),
    value("S,starttime", "time", "the start of the window")
        .does(|o, v| put(&mut o.query.since, values::time(v, Lean::Today)?)),
    value("s,state", "states", "only jobs in these states during the window")
        .does(|o, v| { o.has_states = true; add(&mut o.query.filter.states, values::states(v)?) }),
    value("K,timelimit-max", "time", "only jobs with at most this time limit")
        .does(|o, v| put(&mut o.sieve.longest_limit, duration::parse_limit(v)?)),
    value("k,timelimit-min", "time", "only jobs with this time limit; with -K, at least this")
        .does(|o, v| put(&mut o.sieve.shortest_limit, duration::parse_limit(v)?)),
    flag("T,truncate", "cut start and end times to the window")
        .does(|o, _| put(&mut o.truncate, true)),
    value("u,user", "users", "only these users' jobs").or(&["uid"])
        .does(|o, v| users::find_recorded(v, &mut o.query.filter.users, &mut o.query.user_names)),
    value("units", "K|M|G|T|P", "show sizes in this unit")
        .does(|o, v| put(&mut o.how.units, unit(v)?)),
    value("W,wckeys", "keys", "only jobs with these wckeys")
        .does(|o, v| add(&mut o.query.filter.wckeys, items(v))),
    optional("yaml", "parser", "print the records as YAML")
        .does(|o, v| put(&mut o.notation, Notation::Yaml.by(v)?)),
    flag("array", "a line for each pending task of an array")
        .does(|o, _| put(&mut o.each_task, true)),
    flag("B,batch-script", "print the job's script, if AccountingStoreFlags keeps it")
        .does(|o, _| put(&mut o.kept, Kept::Script)),
    value("C,constraints", "features", "only jobs whose constraint has all these")
        .does(|o, v| add(&mut o.sieve.features, items(v))),
    flag("env-vars", "print the job's variables, if AccountingStoreFlags keeps them")
        .does(|o, _| put(&mut o.kept, Kept::Environment)),
    flag("expand-patterns", "fill in the patterns of file names")
        .does(|o, _| put(&mut o.expands_patterns, true)),
    flag("federation", "the jobs of every site").from(&["SACCT_FEDERATION"]).does(|o, _| put(&mut o.clusters.federation, true)),
    flag("use-local-uid", "a hint, with no effect")
        .does(hint),
    flag("v,verbose", "a hint, with no effect")
        .does(hint),
];

pub(super) static SACCT: Command<Options> =
    Command::new("sacct", "", TABLE, "x,associations c,completion f,file F,flags R,reason whole-hetjob");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (
        Options {
            mut query,
            sieve,
            how,
            has_states,
            all_users,
            jobs_only,
            notation,
            truncate,
            clusters,
            each_task,
            expands_patterns,
            kept,
        },
        operands,
    ) = SACCT.read(arguments)?;
    ensure!(operands.is_empty(), "Unknown arguments: {}", operands.join(" "));
    if how.list_fields {
        return layout::list_names(of_sacct());
    }
    let asked =
        Some(how.fields.join(",")).filter(|fields| !fields.is_empty()).or_else(|| std::env::var("SACCT_FORMAT").ok());
    let mut report = Report::parse(asked.as_deref().unwrap_or(DEFAULT), of_sacct())?;
    let Filter { jobs, users, states, .. } = &mut query.filter;
    if users.is_empty() && query.user_names.is_empty() && jobs.is_empty() && !all_users && users::me() != Uid::ROOT {
        users.push(users::me());
    }
    let is_hopeless = has_states && states.is_empty();
    // Slurm would look at one instant for `--state` without a window, and find no job that has ended.
    if jobs.is_empty() && query.since.is_none() {
        let is_about_now = has_states && states.iter().all(|state| !state.is_final());
        query.since = Some(if is_about_now {
            query.until.unwrap_or(Time::now()).min(Time::now())
        } else {
            values::time("today", Lean::Today)?
        });
    }
    if let Some((since, until)) = query.since.zip(query.until) {
        ensure!(since <= until, "the start of the window (-S, midnight by default) is after its end (-E)");
    }
    let needs_usage = notation.is_some() || report.needs_usage();
    let is_plain = notation.is_none() && !truncate && sieve.is_empty();
    let (of_jobs, mut of_steps) = stored::read_by(is_plain.then(|| report.names()), needs_usage);
    // A job's own CPU time is the sum of its steps'.
    of_steps.retain(|_| !jobs_only || needs_usage);

    let mut client = locate::connect()?;
    let ways = clusters.ways_to_records(&mut client, &query.filter.jobs)?;
    if let Some(kind) = kept {
        ensure!(!query.filter.jobs.is_empty(), "-B and --env-vars need -j");
        for (way, records) in sites::ask_all(&mut client, &ways, &query)? {
            client.site = way;
            print_kept(&mut client, kind, &records.jobs)?;
        }
        return Ok(0);
    }
    let call = ListRecords { query: query.clone(), jobs: of_jobs, steps: of_steps, part: None };
    let mut records = Records::ask(&mut client, &ways, call)?;
    let mut style = Style::new(how.units);
    (style.cluster, style.expands_patterns) = (records.cluster.clone(), expands_patterns);
    // One record is filled anew for each job, once the rows of the last have been printed.
    let (mut latest, mut failure) = (Rc::new(JobRecord::default()), Ok(()));
    let jobs = std::iter::from_fn(|| {
        let job = Rc::make_mut(&mut latest);
        records.read(job).map_err(|problem| failure = Err(problem)).ok()?.then_some(())?;
        let runs = job.steps.iter_mut().map(|step| &mut step.run).chain([&mut job.run]);
        for run in runs.filter(|run| truncate && run.started.is_some()) {
            let cut = |time: Time| time.min(query.until.unwrap_or(style.now)).max(query.since.unwrap_or_default());
            (run.started, run.ended) = (run.started.map(cut), Some(cut(run.ended.unwrap_or(style.now))));
        }
        Some(latest.clone())
    });
    let jobs = jobs.filter(|job| !is_hopeless && sieve.passes(job)).flat_map(|job| unfold(job, each_task));
    if let Some(notation) = notation {
        super::json::print(
            notation,
            &style.cluster,
            "jobs",
            jobs.map(|job| super::json::accounted(&job, !jobs_only, &style)),
        )?;
        return failure.map(|()| 0);
    }
    let (steps, wholes): (Vec<_>, Vec<_>) = query.filter.jobs.iter().partition(|selector| selector.step.is_some());
    let mut by_step: HashSet<_> = steps.iter().map(|selector| selector.job).collect();
    wholes.iter().for_each(|selector| _ = by_step.remove(&selector.job));
    let mut jobs = jobs.peekable();
    jobs.peek().into_iter().for_each(|job| report.make_room_for(job.id));
    let rows = jobs.flat_map(|job| {
        let steps = (0..if jobs_only { 0 } else { job.steps.len() }).map(Some);
        let own_row = (jobs_only || !by_step.contains(&job.id) && !by_step.contains(&job.family)).then_some(None);
        own_row.into_iter().chain(steps).map(move |step| Row { job: job.clone(), step, pids: None })
    });
    report.print(rows, &how, &style)?;
    failure.map(|()| 0)
}

fn unfold(job: Rc<JobRecord>, each_task: bool) -> impl Iterator<Item = Rc<JobRecord>> {
    let Some(tasks) = each_task.then(|| job.array_tasks()).flatten() else { return Either::Left([job].into_iter()) };
    let task = move |task| Rc::new(JobRecord { array_id: format!("{}_{task}", job.family), ..JobRecord::clone(&job) });
    Either::Right(tasks.iter().collect::<Vec<_>>().into_iter().map(task))
}

fn print_kept(client: &mut Client, kind: Kept, jobs: &[JobRecord]) -> Result<()> {
    let mut out = std::io::stdout().lock();
    for job in jobs {
        let title = if kind == Kept::Script { "Batch Script for" } else { "Environment used for" };
        let id = job.display_id();
        let text = client.call(&GetKept { job: job.family, kind })?;
        writeln!(
            out,
            "{title} {id}{}\n{}",
            if kind == Kept::Script { "" } else { " (must be batch to display)" },
            "-".repeat(80)
        )?;
        let line_ends = |byte| if byte == 0 && kind == Kept::Environment { b'\n' } else { byte };
        out.write_all(&text.map_or(b"NONE\n".into(), |text| text.into_iter().map(line_ends).collect::<Vec<u8>>()))?;
    }
    Ok(())
}
