//! A job as PBS's list of attributes, from which every view of it is printed.

use std::collections::BTreeMap;

use itertools::Itertools;
use muster_schemas::{
    accounting::{JobRecord, StepRecord},
    api::node::Sampled,
    config::Config,
    ids::JobId,
    job::{Exit, Hold, Job, JobState, Occasion, Reason, Suspension},
    pbs::{self, format_duration, format_size},
    resources::Resources,
    step::Stream,
    time::Time,
    usage::Metric,
};

use crate::slurm::fields::Style;

/// A job, a queue, a node or the server.
#[derive(Clone, Default)]
pub struct Object {
    pub name: String,
    pub attributes: Vec<(String, String)>,
}

impl Object {
    pub fn new(name: impl ToString) -> Self {
        Self { name: name.to_string(), attributes: Vec::new() }
    }

    /// One with no value is left out.
    pub fn put(&mut self, name: impl Into<String>, value: impl ToString) {
        let (name, value) = (name.into(), value.to_string());
        self.attributes.retain(|(known, _)| *known != name);
        self.attributes.extend((!value.is_empty()).then_some((name, value)));
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }

    /// As a table shows it.
    pub fn cell(&self, name: &str) -> String {
        self.get(name).unwrap_or("--").into()
    }

    pub fn put_amounts(&mut self, prefix: &str, amounts: &Resources, config: &Config) {
        for (tracked, amount) in amounts
            .by_name()
            .filter(|(name, amount)| *amount > 0 && !name.contains(':'))
            .sorted_by_key(|(name, _)| pbs::resource_name(name))
        {
            let name = pbs::resource_name(tracked);
            self.put(format!("{prefix}.{name}"), pbs::format_amount(&config.site, name, amount));
        }
    }
}

pub fn boolean(holds: bool) -> &'static str {
    if holds { "True" } else { "False" }
}

pub fn exit_status(state: JobState, exit: Exit) -> i32 {
    match state {
        JobState::Timeout => -29,
        JobState::OutOfMemory => -27,
        JobState::NodeFail => -14,
        JobState::Cancelled | JobState::Preempted if exit.signal == 0 => 256 + 15,
        _ if exit.signal > 0 => 256 + i32::from(exit.signal),
        _ => exit.code.into(),
    }
}

fn final_substate(state: JobState) -> u8 {
    match state {
        JobState::Completed => 92,
        JobState::Cancelled | JobState::Preempted => 91,
        _ => 93,
    }
}

pub fn state(job: &Job) -> (char, u8) {
    match (job.state, job.suspension) {
        (_, Some(Suspension::Ordered | Suspension::OrderedToYield)) => ('S', 43),
        (JobState::Suspended, _) => ('S', 45),
        (JobState::Running, _) => ('R', 42),
        (JobState::Completing, _) => ('E', 51),
        (state, _) if state.is_final() => (if job.array.is_some() { 'X' } else { 'F' }, final_substate(state)),
        _ if job.hold.is_some() => ('H', 20),
        _ if job.dependency.is_some() => ('H', 22),
        _ if job.begin.is_some() => ('W', 30),
        _ => ('Q', 10),
    }
}

/// What the jobs of a listing have in common.
pub struct Describer<'a> {
    pub config: &'a Config,
    pub style: Style,
    pub samples: BTreeMap<JobId, Sampled>,
    /// What is in use of each node, and of what the cluster counts.
    pub taken: (Vec<Resources>, Resources),
}

impl Describer<'_> {
    pub fn server(&self) -> &str {
        &self.config.settings.cluster_name
    }

    fn time(&self, time: Option<Time>) -> String {
        time.map(|time| self.style.formatted(time, "%a %b %e %H:%M:%S %Y")).unwrap_or_default()
    }

    fn comment(&self, job: &Job) -> String {
        let never = || {
            format!("Can Never Run: {}", self.shortage(job, false).unwrap_or("No set of nodes suits its chunks".into()))
        };
        let why = match &job.reason {
            _ if job.state == JobState::Suspended && state(job).1 == 45 => "Job suspended by the scheduler".into(),
            _ if let Some(started) = job.started => {
                return format!(
                    "Job run at {} on {}",
                    self.style.formatted(started, "%a %b %d at %H:%M"),
                    exec_vnode(job, self.config)
                );
            }
            _ if state(job).0 != 'Q' || !self.config.site.schedules => return String::new(),
            Reason::PartitionConfig | Reason::PartitionNodeLimit => {
                return never();
            }
            Reason::Licenses if !job.spec.request.licenses.fits_in(&self.config.licenses()) => {
                return never();
            }
            Reason::PartitionDown | Reason::PartitionInactive => "Queue not started.".into(),
            Reason::Resources | Reason::Priority | Reason::Licenses => self.shortage(job, true).unwrap_or_else(|| {
                format!("Not enough free nodes available, or they are kept for another job; see muster why {}", job.id)
            }),
            Reason::Limit(_) => {
                format!("A limit on running jobs or their resources has been reached; see muster why {}", job.id)
            }
            other => other.to_string(),
        };
        format!("Not Running: {why}")
    }

    /// The first resource of which the nodes that suit the job have too little: now, or even when idle.
    fn shortage(&self, job: &Job, is_now: bool) -> Option<String> {
        let (request, totals, licenses) = (&job.spec.request, job.spec.request.totals(), self.config.licenses());
        let suitable = self
            .config
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| request.chunks.iter().any(|chunk| chunk.accepts(node)));
        let all: Resources = suitable.clone().map(|(_, node)| &node.resources).chain([&licenses]).sum();
        let mut free = all.clone();
        suitable
            .filter_map(|(number, _)| self.taken.0.get(number))
            .chain([&self.taken.1])
            .filter(|_| is_now)
            .for_each(|taken| free -= taken);
        let (tracked, asked) = totals.by_name().find(|(name, asked)| *asked > free.get(name))?;
        let (name, whose) =
            (pbs::resource_name(tracked), if licenses.named.contains_key(tracked) { "server " } else { "" });
        let [asked, free, all] = [asked, free.get(tracked), all.get(tracked)]
            .map(|amount| pbs::format_amount(&self.config.site, name, amount));
        Some(format!("Insufficient amount of {whose}resource: {name} (R: {asked} A: {free} T: {all})"))
    }

    pub fn job(&self, job: &Job) -> Object {
        let (spec, (letter, substate), mut all) = (&job.spec, state(job), Object::new(pbs::job_id(job, self.server())));
        all.put("Job_Name", &spec.name);
        all.put("Job_Owner", format_args!("{}@{}", spec.owner.user, spec.submit_host));
        if job.started.is_some() {
            if let Some(Sampled { usage, leaders, .. }) = self.samples.get(&job.id) {
                put_usage(&mut all, usage.spread(Metric::Cpu).total, usage.spread(Metric::Rss).total);
                all.put("session_id", leaders.iter().map(|(_, pid)| pid).join(""));
            }
            all.put("resources_used.ncpus", job.resources().cpus);
            all.put("resources_used.walltime", format_duration(job.run_seconds(self.style.now)));
        }
        all.put("job_state", letter);
        all.put("queue", job.partition_list());
        all.put("server", self.server());
        all.put("Account_Name", &spec.account);
        all.put("ctime", self.time(Some(job.submitted)));
        all.put(
            "depend",
            job.dependency
                .iter()
                .flat_map(|all| &all.conditions)
                .map(|one| format!("{}:{}.{}", format!("{:?}", one.kind).to_lowercase(), one.job, self.server()))
                .join(","),
        );
        let streams = spec.batch.as_ref().map(|batch| &batch.streams);
        let path = |stream: Option<&Stream>| {
            stream
                .map(|stream| {
                    format!("{}:{}", spec.submit_host, job.file(stream).replace("4294967294", "^array_index^"))
                })
                .unwrap_or_default()
        };
        all.put("Error_Path", path(streams.map(|streams| streams.error.as_ref().unwrap_or(&streams.output))));
        all.put("exec_host", exec_host(job));
        all.put("exec_vnode", exec_vnode(job, self.config));
        all.put("Execution_Time", self.time(job.begin));
        all.put(
            "Hold_Types",
            job.hold.map_or(if job.dependency.is_some() { 's' } else { 'n' }, |hold| {
                if hold == Hold::User { 'u' } else { 's' }
            }),
        );
        all.put("Join_Path", if streams.is_some_and(|streams| streams.error.is_none()) { "oe" } else { "n" });
        let (mail, points) = (
            spec.mail.clone().unwrap_or_default(),
            [(Occasion::Fail, 'a'), (Occasion::Begin, 'b'), (Occasion::End, 'e')],
        );
        all.put(
            "Mail_Points",
            points
                .iter()
                .filter(|(occasion, _)| mail.occasions.contains(occasion))
                .map(|(_, letter)| *letter)
                .pad_using(1, |_| 'n')
                .join(""),
        );
        all.put("Mail_Users", mail.address);
        all.put("Output_Path", path(streams.map(|streams| &streams.output)));
        all.put("Priority", spec.pbs.as_ref().map_or(0, |own| own.priority));
        all.put("qtime", self.time(Some(job.submitted)));
        all.put("Rerunable", boolean(spec.may_requeue()));
        all.put_amounts("Resource_List", &spec.request.totals(), self.config);
        all.put("Resource_List.nodect", if spec.pbs.is_some() { spec.request.min_copies() } else { job.node_count() });
        spec.pbs
            .iter()
            .flat_map(|own| &own.resources)
            .for_each(|(name, value)| all.put(format!("Resource_List.{name}"), value));
        all.put("Resource_List.walltime", job.time_limit.seconds().map(format_duration).unwrap_or_default());
        all.put("stime", self.time(job.started));
        all.put("obittime", self.time(job.ended));
        all.put("jobdir", &spec.work_dir);
        all.put("substate", substate);
        all.put("Variable_List", format_args!("PBS_O_WORKDIR={},PBS_O_HOST={}", spec.submit_dir, spec.submit_host));
        all.put("euser", &spec.owner.user);
        all.put("egroup", &spec.owner.group);
        all.put("comment", job.launch_error.clone().unwrap_or_else(|| self.comment(job)));
        all.put("etime", self.time(job.eligible));
        all.put("run_count", job.attempt + u32::from(job.started.is_some()));
        all.put("Exit_status", job.started.and(job.ended).map(|_| exit_status(job.state, job.exit)).iter().join(""));
        all.put("Submit_arguments", spec.submit_line.split_once(' ').map_or("", |(_, arguments)| arguments));
        all.put("interactive", if spec.batch.is_none() { "True" } else { "" });
        all.put("array_index", job.array_task().map(|(_, task)| task).iter().join(""));
        all.put("project", if spec.wckey.is_empty() { "_pbs_project_default" } else { &spec.wckey });
        all
    }

    /// One that only accounting remembers.
    pub fn record(&self, record: &JobRecord) -> Object {
        let (run, task) = (&record.run, record.array_id.split_once('_').map(|(_, task)| task.trim_matches(['[', ']'])));
        let mut all = Object::new(format_args!(
            "{}{}.{}",
            task.map_or(record.id, |_| record.family),
            task.map(|task| format!("[{task}]")).unwrap_or_default(),
            self.server()
        ));
        all.put("Job_Name", &run.name);
        all.put("Job_Owner", &record.user);
        if run.started.is_some() {
            let peak =
                record.steps.iter().filter_map(|step| Some(step.usage.as_ref()?.usage.spread(Metric::Rss).total)).max();
            put_usage(&mut all, StepRecord::cpu_us(&record.steps).0, peak.unwrap_or(0));
            all.put("resources_used.ncpus", run.cpus);
            all.put("resources_used.walltime", format_duration(run.elapsed_seconds(self.style.now)));
            all.put("Exit_status", exit_status(run.state, run.exit));
        }
        all.put("job_state", if task.is_some() { 'X' } else { 'F' });
        all.put("queue", &record.partition);
        all.put("server", self.server());
        all.put("Account_Name", &record.account);
        all.put("ctime", self.time(Some(record.submitted)));
        all.put("exec_host", &run.node_list);
        all.put_amounts(
            "Resource_List",
            &Resources::new(record.requested_cpus, record.requested_memory_mb),
            self.config,
        );
        all.put("Resource_List.nodect", record.requested_nodes);
        all.put(
            "Resource_List.walltime",
            record.time_limit.and_then(|limit| limit.seconds()).map(format_duration).unwrap_or_default(),
        );
        all.put("stime", self.time(run.started));
        all.put("obittime", self.time(run.ended));
        all.put("substate", final_substate(run.state));
        all.put("euser", &record.user);
        all.put("comment", record.cause());
        all
    }
}

/// A job or subjob, with what a listing is chosen and grouped by.
pub struct Listed {
    pub family: JobId,
    pub task: Option<u32>,
    pub is_subjob: bool,
    /// How many subjobs it stands for.
    pub count: u32,
    pub object: Object,
}

impl Listed {
    pub fn letter(&self) -> char {
        self.object.get("job_state").and_then(|state| state.chars().next()).unwrap_or('Q')
    }
}

/// The array as a whole.
pub fn parent(subjobs: &[Listed], server: &str) -> Listed {
    let first = subjobs.iter().find(|subjob| subjob.letter() != 'X').unwrap_or(&subjobs[0]);
    let count = |letters: &str| {
        subjobs.iter().filter(|subjob| letters.contains(subjob.letter())).map(|subjob| subjob.count).sum::<u32>()
    };
    let mut object =
        Object { name: format!("{}[].{server}", first.family), attributes: first.object.attributes.clone() };
    object.attributes.retain(|(name, _)| {
        !["resources_used", "exec_", "Exit_status", "array_index", "comment", "obittime", "run_count"]
            .iter()
            .any(|start| name.starts_with(start))
    });
    let has_failed = subjobs.iter().any(|subjob| subjob.object.get("substate") != Some("92"));
    match (count("QHW"), count("RSE"), count("X")) {
        (0, 0, _) => [
            ("job_state", "F"),
            ("substate", if has_failed { "93" } else { "92" }),
            ("Exit_status", if has_failed { "1" } else { "0" }),
        ]
        .into_iter()
        .for_each(|(name, value)| object.put(name, value)),
        (_, 0, 0) => {}
        _ => [("job_state", "B"), ("substate", "70")].into_iter().for_each(|(name, value)| object.put(name, value)),
    }
    for (_, path) in object.attributes.iter_mut().filter(|(name, _)| name.ends_with("_Path")) {
        let stem = first.task.and_then(|task| path.strip_suffix(&format!(".{task}")));
        *path = stem.map_or_else(|| path.clone(), |stem| format!("{stem}.^array_index^"));
    }
    object.put("array", "True");
    object.put(
        "array_state_count",
        format_args!("Queued:{} Running:{} Exiting:{} Expired:{}", count("QHW"), count("RS"), count("E"), count("X")),
    );
    Listed { task: None, is_subjob: false, count: 1, object, ..*first }
}

fn put_usage(object: &mut Object, cpu_us: u64, bytes: u64) {
    object.put("resources_used.cput", format_duration(cpu_us / 1_000_000));
    object.put("resources_used.mem", format_args!("{}kb", bytes / 1024));
}

fn exec_host(job: &Job) -> String {
    let mut counts = BTreeMap::new();
    let slot = |placed: &pbs::Placed| {
        let number = counts.entry(placed.share.host().clone()).and_modify(|count| *count += 1).or_insert(0);
        format!(
            "{}/{number}{}",
            placed.share.host(),
            Some(placed.chunk.each.cpus).filter(|cpus| *cpus > 1).map(|cpus| format!("*{cpus}")).unwrap_or_default()
        )
    };
    pbs::placed(job).iter().map(slot).join("+")
}

fn exec_vnode(job: &Job, config: &Config) -> String {
    let amount = |(tracked, amount): (&str, u64)| match pbs::resource_name(tracked) {
        "mem" => format!(":mem={}kb", amount * 1024),
        name => format!(":{name}={}", pbs::format_amount(&config.site, name, amount)),
    };
    let part = |node: &str, amounts: &Resources| {
        let amounts = amounts.by_name().filter(|(name, amount)| *amount > 0 && !name.contains(':'));
        format!("{node}{}", amounts.map(&amount).join(""))
    };
    if job.spec.request.chunks.iter().any(|chunk| chunk.is_gathered) {
        let hosts =
            job.shares.iter().into_group_map_by(|share| share.host()).into_iter().sorted_by_key(|(host, _)| *host);
        return hosts
            .map(|(_, shares)| {
                format!("({})", shares.iter().map(|share| part(&share.node, &share.resources)).join("+"))
            })
            .join("+");
    }
    pbs::placed(job).iter().map(|placed| format!("({})", part(&placed.share.node, &placed.chunk.each))).join("+")
}

pub fn kilobytes(megabytes: u64) -> String {
    if megabytes == 0 { "0kb".into() } else { format_size(megabytes) }
}
