//! `qstat` and `qselect`: jobs, queues and the server.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ffi::OsString,
    io::{BufWriter, Write},
    time::Instant,
};

use crate::slurm::listings;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, items, put, value},
    say, users,
};
use muster_bus::client::Client;
use muster_schemas::{
    api::{
        accounting::QueryJobs,
        node::{SampleStep, Sampled},
        scheduler::{Filter, GetConfig, ListJobs, ListNodes},
    },
    config::Config,
    ids::{JobId, StepId, StepKey},
    job::{Job, JobState},
    pbs,
    resources::Resources,
};

use super::{
    attributes::{self, Describer, Listed, Object},
    qmgr,
    views::{self, Column},
};
use crate::slurm::{
    fields::{Style, Units},
    squeue::unfold,
};

#[derive(Default)]
pub struct Options {
    /// The letters of the flags that were given.
    flags: String,
    is_json: bool,
    filter: Filter,
    states: Option<String>,
    comparisons: Vec<String>,
}

macro_rules! switch {
    ($name:literal, $help:literal $(, $only:expr)?) => {
        flag($name, $help)$(.only($only))?.does(|o, _| Ok(o.flags.push_str(&$name[..1])))
    };
}

const STAT: &[&str] = &["qstat"];
const SELECT: &[&str] = &["qselect"];

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    switch!("a,all", "more columns", STAT),
    switch!("B,server", "the server", STAT),
    switch!("f,full", "every attribute", STAT),
    value("F,format", "json", "with -f, as JSON").only(STAT).does(|o, v| put(&mut o.is_json, v.eq_ignore_ascii_case("json").then_some(true).context("only json is supported")?)),
    switch!("H,finished", "only the jobs that have finished"),
    switch!("i,idle", "only jobs that wait", STAT),
    switch!("J,arrays", "only arrays"),
    switch!("n,nodes", "each job's hosts", STAT),
    switch!("Q,queues", "the queues", STAT),
    switch!("q,queue-limits", "the queues, with their limits", STAT),
    switch!("r,running", "only jobs that run or are suspended", STAT),
    switch!("s,comment", "each job's comment", STAT),
    switch!("t,subjobs", "the subjobs of arrays too", STAT),
    switch!("T,subjobs", "the subjobs of arrays too", SELECT),
    value("u,users", "users", "only these users' jobs").does(|o, v| add(&mut o.filter.users, users::find_all(v)?)),
    switch!("w,wide", "wider columns, and no wrapped lines", STAT),
    switch!("x,history", "the jobs that have finished too"),
    switch!("1,one-line", "with -n or -s, all on one line", STAT),
    value("A,account", "name", "only jobs of this account").only(SELECT).does(|o, v| add(&mut o.filter.accounts, items(v))),
    value("l,resources", "name.op.value", "only jobs for which this holds; op is eq, ne, lt, le, gt or ge").only(SELECT).does(|o, v| add(&mut o.comparisons, items(v))),
    value("N,name", "name", "only jobs of this name").only(SELECT).does(|o, v| add(&mut o.filter.names, [v.into()])),
    value("P,project", "name", "only jobs of this project").only(SELECT).does(|o, v| add(&mut o.filter.wckeys, [v.into()])),
    value("q,queue", "name", "only jobs in this queue").only(SELECT).does(|o, v| add(&mut o.filter.partitions, v.split('@').next().map(String::from))),
    value("s,states", "letters", "only jobs in these states").only(SELECT).does(|o, v| put(&mut o.states, v.chars().all(|state| "BEFHMQRSTUWX".contains(state)).then(|| v.to_owned()).context("it takes the letters of states")?)),
];

pub static QSTAT: Command<Options> =
    Command::new("qstat", "[JOB... | QUEUE...]", TABLE, "E,group G,gigabytes M,megawords p,percent T,estimates")
        .of_pbs();
pub static QSELECT: Command<Options> =
    Command::new("qselect", "", TABLE, "a,at c,checkpoint p,priority r,rerunnable t,times").of_pbs();

impl Options {
    fn has(&self, letters: &str) -> bool {
        self.flags.contains(|flag| letters.contains(flag))
    }

    /// Whether jobs get the table with more columns.
    fn is_long(&self) -> bool {
        self.has("ainrsH1") || !self.filter.users.is_empty()
    }

    fn wants(&self, listed: &Listed) -> bool {
        let letter = listed.letter();
        let allowed = [("i", "QHW"), ("r", "RSBE"), ("H", "FX")].into_iter().filter(|(flag, _)| self.has(flag));
        allowed.map(|(_, states)| states).chain(self.states.as_deref()).all(|states| states.contains(letter))
            && (self.has("xH") || letter != 'F')
            && (!self.has("J") || listed.is_subjob || listed.object.get("array").is_some())
    }
}

/// Asks all the nodes at once what the scripts have used so far.
fn sample(client: &mut Client, jobs: &[Job]) -> Result<BTreeMap<JobId, Sampled>> {
    let (mut asked, mut usage) = (HashMap::new(), BTreeMap::new());
    let running = jobs.iter().filter(|job| job.state.holds_resources() && job.spec.batch.is_some());
    let running = running.filter(|job| job.granted_to().is_none() && job.listed_at.is_none()).collect_vec();
    let deadline = Instant::now() + std::time::Duration::from_secs(3);
    for some in running.chunks(64) {
        for job in some {
            let key = StepKey { job: job.id, attempt: job.attempt, step: StepId::Batch };
            asked.insert(client.begin(&SampleStep { node: job.shares[0].host().clone(), key })?, job.id);
        }
        while !asked.is_empty() {
            // A node that is silent must not keep anybody from seeing the queue.
            let Some(answer) = client.next_answer(Some(deadline))? else { return Ok(usage) };
            usage.extend(asked.remove(&answer.ticket).zip(answer.decode::<SampleStep>().ok()));
        }
    }
    Ok(usage)
}

fn taken(client: &mut Client, config: &Config) -> Result<(Vec<Resources>, Resources)> {
    let nodes = client.call(&ListNodes::default())?.nodes.into_iter().map(|node| node.allocated).collect();
    let running =
        ListJobs { filter: Filter { states: vec![JobState::Running], ..Filter::default() }, ..ListJobs::default() };
    let holders = if config.licenses().named.is_empty() { Vec::new() } else { client.call(&running)?.jobs.0 };
    Ok((nodes, holders.iter().map(|job| &job.spec.request.licenses).sum()))
}

/// In the order of their ids, each array before its subjobs. With the named ids that were never given out.
fn list(
    client: &mut Client,
    config: &Config,
    options: &Options,
    with_usage: bool,
) -> Result<(Vec<Listed>, Vec<JobId>)> {
    ensure!(config.site.shows_history || !options.has("xH"), "PBS is not configured to maintain job history");
    let call = ListJobs { filter: options.filter.clone(), ..ListJobs::default() };
    let listing = listings::merged(listings::ask(client, &Default::default(), call)?);
    let mut jobs = listing.jobs.0;
    jobs.retain(|job| options.has("xH") || !job.state.is_final() || job.array.is_some());
    let samples = if with_usage { sample(client, &jobs)? } else { BTreeMap::new() };
    let explains = options.has("fs") && jobs.iter().any(|job| job.state == JobState::Pending);
    let taken = if explains { taken(client, config)? } else { Default::default() };
    let describer = Describer { config, style: Style::new(Units::Fitting), samples, taken };
    let names_subjobs = options.filter.jobs.iter().any(|id| id.tasks.is_some());
    let with_subjobs = options.has("tT") || names_subjobs;
    let query =
        QueryJobs { filter: options.filter.clone(), with_steps: with_usage, with_usage, ..QueryJobs::default() };
    let mut records: HashMap<JobId, _> =
        if options.has("xH") { muster::sites::records(client, &query)?.jobs } else { Vec::new() }
            .into_iter()
            .map(|record| (record.id, record))
            .collect();
    let mut all = Vec::new();
    for job in jobs.into_iter().flat_map(|job| if with_subjobs { unfold(job) } else { vec![job] }) {
        let (mut object, tasks) = (describer.job(&job), job.array.as_ref().map(|part| &part.tasks));
        let recorded =
            records.remove(&job.id).filter(|_| job.state.is_final()).map(|record| describer.record(&record).attributes);
        recorded
            .into_iter()
            .flatten()
            .filter(|(name, _)| name.starts_with("resources_used"))
            .for_each(|(name, value)| object.put(name, value));
        object.put(
            "array_indices_submitted",
            job.spec.array.as_ref().map(|array| array.tasks.to_string()).unwrap_or_default(),
        );
        let (task, count) = (tasks.and_then(|tasks| tasks.first()), job.multiplicity());
        all.push(Listed { family: job.family(), task, is_subjob: task.is_some(), count, object });
    }
    all.extend(records.values().filter(|record| record.run.state.is_final()).map(|record| {
        let task = record.array_tasks().and_then(|tasks| tasks.first());
        Listed {
            family: task.map_or(record.id, |_| record.family),
            task,
            is_subjob: task.is_some(),
            count: 1,
            object: describer.record(record),
        }
    }));
    all.sort_by_key(|listed| (listed.family, listed.task));
    let mut shown = Vec::new();
    for (_, family) in &all.into_iter().chunk_by(|listed| listed.family) {
        let family = family.collect_vec();
        let is_whole = options.filter.jobs.iter().all(|id| id.job != family[0].family || id.tasks.is_none());
        let parent = (family[0].is_subjob && is_whole).then(|| attributes::parent(&family, describer.server()));
        let is_hidden =
            parent.as_ref().is_some_and(|parent| !options.has("tT") || (parent.letter() == 'F' && !options.has("xH")));
        shown.extend(parent.into_iter().chain(family.into_iter().filter(|_| !is_hidden)));
    }
    Ok((shown, listing.unknown))
}

fn owner(object: &Object) -> String {
    object.cell("euser")
}

/// Without its seconds.
fn minutes(object: &Object, name: &str) -> String {
    object.get(name).and_then(|time| time.rsplit_once(':')).map_or("--", |(rest, _)| rest).into()
}

fn short_columns(wide: bool) -> [Column; 6] {
    [
        Column("Job id", if wide { -30 } else { -17 }, |job| job.name.clone()),
        Column("Name", if wide { -15 } else { -16 }, |job| job.cell("Job_Name")),
        Column("User", if wide { -15 } else { -17 }, owner),
        Column("Time Use", 8, |job| job.get("resources_used.cput").unwrap_or("0").into()),
        Column("S", 1, |job| job.cell("job_state")),
        Column("Queue", -16, |job| job.cell("queue")),
    ]
}

fn long_columns(wide: bool) -> [Column; 11] {
    let width = |narrow, wide_one| if wide { wide_one } else { narrow };
    [
        Column("Job ID", width(-15, -30), |job| job.name.clone()),
        Column("Username", width(-8, -15), owner),
        Column("Queue", width(-8, -15), |job| job.cell("queue")),
        Column("Jobname", width(-10, -15), |job| job.cell("Job_Name")),
        Column("SessID", width(6, 8), |job| job.cell("session_id")),
        Column("NDS", width(3, 4), |job| job.cell("Resource_List.nodect")),
        Column("TSK", width(3, 5), |job| job.cell("Resource_List.ncpus")),
        Column("Memory", 6, |job| job.cell("Resource_List.mem")),
        Column("Time", 5, |job| minutes(job, "Resource_List.walltime")),
        Column("S", 1, |job| job.cell("job_state")),
        Column("Time", 5, |job| minutes(job, "resources_used.walltime")),
    ]
}

fn print_jobs(out: &mut impl Write, jobs: &[Object], options: &Options, server: &str) -> Result<()> {
    let wide = options.has("w");
    if options.is_long() {
        let columns = long_columns(wide);
        let indent: usize = columns[..7].iter().map(|column| column.1.unsigned_abs() as usize + 1).sum();
        writeln!(out, "\n{server}: \n{:indent$}Req'd  Req'd   Elap\n{}", "", views::header(&columns))?;
        for job in jobs {
            let more = [("n", "exec_host"), ("s", "comment")].into_iter().filter(|(flag, _)| options.has(flag));
            let more = more.map(|(_, name)| {
                format!(
                    "{}{}",
                    if options.has("1") { " " } else { "\n   " },
                    crate::slurm::fields::printable(&job.cell(name))
                )
            });
            writeln!(out, "{}{}", views::row(&columns, job), more.format(""))?;
        }
        return Ok(());
    }
    let (columns, narrow_rule) =
        (short_columns(wide), "----------------  ---------------- ----------------  -------- - -----");
    let header = views::header(&columns);
    writeln!(
        out,
        "{}",
        header
            .split_once('\n')
            .filter(|_| !wide)
            .map_or(header.clone(), |(titles, _)| format!("{titles}\n{narrow_rule}"))
    )?;
    Ok(jobs.iter().try_for_each(|job| writeln!(out, "{}", views::row(&columns, job)))?)
}

const COUNTED: [(&str, &str); 7] = [
    ("Transit", "T"),
    ("Queued", "Q"),
    ("Held", "H"),
    ("Waiting", "W"),
    ("Running", "RS"),
    ("Exiting", "E"),
    ("Begun", "B"),
];

fn counted(object: &Object, state: &str) -> String {
    let mut counts = object.get("state_count").unwrap_or_default().split(' ').filter_map(|pair| pair.split_once(':'));
    counts.find(|(name, _)| *name == state).map_or("0", |(_, count)| count).into()
}

/// Adds how many jobs the server has, or each queue.
pub fn count_jobs(client: &mut Client, config: &Config, objects: &mut [Object], are_queues: bool) -> Result<()> {
    let jobs = client
        .call(&ListJobs {
            filter: Filter { states: JobState::LIVE.into(), ..Filter::default() },
            ..ListJobs::default()
        })?
        .jobs
        .0;
    for object in objects {
        let queue = object.name.clone();
        let own = jobs.iter().filter(|job| {
            !are_queues || job.partition.as_ref().or(job.spec.partitions.first()).is_some_and(|name| **name == queue)
        });
        let tasks = |job: &Job| job.multiplicity() as usize;
        let count = |letters: &str| match letters {
            "B" => {
                own.clone().filter(|job| job.array.is_some() && job.started.is_some()).map(Job::family).unique().count()
            }
            _ => own.clone().filter(|job| letters.contains(attributes::state(job).0)).map(tasks).sum(),
        };
        object.put("total_jobs", own.clone().map(Job::family).unique().count());
        object.put("state_count", COUNTED.iter().map(|(name, letters)| format!("{name}:{}", count(letters))).join(" "));
        let (holders, mut assigned) =
            (own.filter(|job| job.state.holds_resources() && !job.has_yielded()), Resources::default());
        holders.clone().for_each(|job| assigned += &job.tracked());
        assigned.named.remove(muster_schemas::quota::BILLING);
        object.put("resources_assigned.ncpus", 0);
        object.put_amounts("resources_assigned", &assigned, config);
        object.put("resources_assigned.nodect", holders.map(|job| pbs::placed(job).len()).sum::<usize>());
    }
    Ok(())
}

fn print_places(
    out: &mut impl Write,
    client: &mut Client,
    config: &Config,
    options: &Options,
    names: &[String],
) -> Result<()> {
    let (are_queues, server) = (!options.has("B"), &config.settings.cluster_name);
    let mut objects = qmgr::objects(config, if are_queues { qmgr::Kind::Queue } else { qmgr::Kind::Server });
    if let Some(name) = names.iter().find(|name| are_queues && objects.iter().all(|queue| queue.name != **name)) {
        return Err(verbatim(170, format!("qstat: Unknown queue {name}")));
    }
    objects.retain(|object| !are_queues || names.is_empty() || names.contains(&object.name));
    count_jobs(client, config, &mut objects, are_queues)?;
    let counts = [
        Column("  Que", 5, |all| counted(all, "Queued")),
        Column("  Run", 5, |all| counted(all, "Running")),
        Column("  Hld", 5, |all| counted(all, "Held")),
        Column("  Wat", 5, |all| counted(all, "Waiting")),
        Column("  Trn", 5, |all| counted(all, "Transit")),
        Column("  Ext", 5, |all| counted(all, "Exiting")),
    ];
    fn is(queue: &Object, name: &str) -> bool {
        queue.get(name) == Some("True")
    }
    let mut columns = vec![Column(if are_queues { "Queue" } else { "Server" }, -16, |all| all.name.clone())];
    let totals = [Column("  Max", 5, |_| "0".into()), Column("  Tot", 5, |all| all.cell("total_jobs"))];
    match are_queues {
        _ if options.is_json => {
            return Ok(views::json(out, server, if are_queues { "Queue" } else { "Server" }, &objects)?);
        }
        _ if options.has("f") => {
            return Ok(views::full(
                out,
                if are_queues { "Queue: " } else { "Server: " },
                &objects,
                4,
                !options.has("w"),
            )?);
        }
        true if options.has("q") => {
            writeln!(out, "\nserver: {server}\n")?;
            columns.extend([
                Column("Memory", 6, |queue| queue.cell("resources_max.mem")),
                Column("CPU Time", 8, |_| "--".into()),
                Column("Walltime", 8, |queue| queue.cell("resources_max.walltime")),
                Column("Node", 4, |_| "--".into()),
                Column("  Run", 5, |all| counted(all, "Running")),
                Column("  Que", 5, |all| counted(all, "Queued")),
                Column("  Lm", 4, |_| "--".into()),
                Column("State", 5, |queue| {
                    format!(
                        "{} {}",
                        if is(queue, "enabled") { 'E' } else { 'D' },
                        if is(queue, "started") { 'R' } else { 'S' }
                    )
                }),
            ]);
        }
        true => {
            let switches = [
                Column("Ena", 3, |queue| if is(queue, "enabled") { "yes" } else { "no" }.into()),
                Column("Str", 3, |queue| if is(queue, "started") { "yes" } else { "no" }.into()),
            ];
            columns.extend(
                totals.into_iter().chain(switches).chain(counts).chain([Column("Type", -4, |_| "Execution".into())]),
            );
        }
        false => columns.extend(
            totals.into_iter().chain(counts).chain([Column("Status", -11, |server| server.cell("server_state"))]),
        ),
    }
    writeln!(out, "{}", views::header(&columns))?;
    Ok(objects.iter().try_for_each(|object| writeln!(out, "{}", views::row(&columns, object)))?)
}

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (mut options, operands) = QSTAT.read(arguments)?;
    let (mut client, mut out) = (locate::connect()?, BufWriter::new(std::io::stdout().lock()));
    let config = client.call(&GetConfig {})?;
    let server = &config.settings.cluster_name;
    if options.has("QqB") {
        print_places(&mut out, &mut client, &config, &options, &operands)?;
        return Ok(out.flush().map(|()| 0)?);
    }
    for word in &operands {
        match word.split('@').next().unwrap_or_default() {
            "" => {}
            id if id.starts_with(|c: char| c.is_ascii_digit()) => {
                options.filter.jobs.push(super::own_id("qstat", id, server)?)
            }
            queue if config.partition(queue).is_some() => options.filter.partitions.push(queue.into()),
            queue => return Err(verbatim(170, format!("qstat: Unknown queue {queue}"))),
        }
    }
    let (listed, unknown) = list(&mut client, &config, &options, true)?;
    let found: HashSet<JobId> = listed
        .iter()
        .filter(|listed| options.has("xH") || listed.letter() != 'F')
        .map(|listed| listed.family)
        .collect();
    let jobs = listed.into_iter().filter(|listed| options.wants(listed)).map(|listed| listed.object).collect_vec();
    match jobs.is_empty() {
        _ if options.is_json => views::json(&mut out, server, "Jobs", &jobs)?,
        true => {}
        false if options.has("f") => views::full(&mut out, "Job Id: ", &jobs, 4, !options.has("w"))?,
        false => print_jobs(&mut out, &jobs, &options, server)?,
    }
    out.flush()?;
    let is_filtered = !options.filter.users.is_empty() || !options.filter.partitions.is_empty();
    Ok(options.filter.jobs.iter().filter(|id| !found.contains(&id.job) && !is_filtered).fold(0, |_, id| {
        let name = super::show_id(id, server);
        match unknown.contains(&id.job) || options.has("xH") || !config.site.shows_history {
            true => say!("qstat: Unknown Job Id {name}"),
            false => {
                return (say!("qstat: {name} Job has finished, use -x or -H to obtain historical job information"), 35)
                    .1;
            }
        }
        153
    }))
}

fn holds(comparison: &str, job: &Object, config: &Config) -> Result<bool> {
    let (name, operator, wanted) =
        comparison.splitn(3, '.').collect_tuple().with_context(|| format!("{comparison} is not RESOURCE.OP.VALUE"))?;
    let Some(own) = job.get(&format!("Resource_List.{name}")) else { return Ok(operator == "ne") };
    let amount = |text| pbs::amount(&config.site, name, text).ok();
    let order = amount(own).zip(amount(wanted)).map_or(own.cmp(wanted), |(own, wanted)| own.cmp(&wanted));
    Ok(match operator {
        "eq" => order.is_eq(),
        "ne" => order.is_ne(),
        "lt" => order.is_lt(),
        "le" => order.is_le(),
        "gt" => order.is_gt(),
        "ge" => order.is_ge(),
        _ => bail!("{operator} is not eq, ne, lt, le, gt or ge"),
    })
}

pub fn qselect(arguments: Vec<OsString>) -> Result<u8> {
    let options = QSELECT.read_options(arguments)?;
    let (mut client, mut out) = (locate::connect()?, BufWriter::new(std::io::stdout().lock()));
    let config = client.call(&GetConfig {})?;
    if let Some(queue) = options.filter.partitions.iter().find(|queue| config.partition(queue).is_none()) {
        return Err(verbatim(170, format!("qselect: Unknown queue {queue}")));
    }
    for listed in list(&mut client, &config, &options, false)?.0.iter().filter(|listed| options.wants(listed)) {
        if options
            .comparisons
            .iter()
            .try_fold(true, |all, comparison| anyhow::Ok(holds(comparison, &listed.object, &config)? && all))?
        {
            writeln!(out, "{}", listed.object.name)?;
        }
    }
    Ok(out.flush().map(|()| 0)?)
}
