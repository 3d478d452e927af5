//! What `sbatch`, `srun` and `salloc` share: their options, and the job that these describe.

pub mod allocation;
pub mod context;
pub mod directives;
pub mod grammar;
mod table;

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{failure::verbatim, say};
use muster_bus::client::CallError;
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Estimate, Submit, Submitted},
    },
    config::Memory,
    dependency::Dependency,
    ids::{JobId, Name, Token},
    job::{ArraySpec, JobSpec, Mail, Owner, WarningSignal},
    request::{self, Chunk, NodeRange, Request, Shape},
    resources::Resources,
    step::{Binding, Distribution, Profiling},
    time::{Time, TimeLimit},
};
pub use table::{SALLOC, SBATCH, SRUN};

use super::fields::{Style, Units};

/// The options as given. The table in `table.rs` fills this in.
#[derive(Default)]
pub struct Options {
    pub name: Option<String>,
    pub account: String,
    pub comment: String,
    pub wckey: String,
    pub partitions: Vec<Name>,
    pub time_limit: Option<TimeLimit>,
    pub min_time: Option<TimeLimit>,
    pub deadline: Option<Time>,
    pub begin: Option<Time>,
    pub dependency: Dependency,
    pub array: Option<ArraySpec>,
    pub hold: bool,
    pub nice: i32,
    pub no_requeue: bool,
    pub survives_nodes: bool,
    pub mail: Mail,
    pub cancel_if_hopeless: bool,
    pub warning_signal: Option<WarningSignal>,
    pub profiling: Profiling,

    pub nodes: Option<NodeRange>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub memory: Option<Memory>,
    pub required: Vec<Name>,
    pub excluded: Vec<Name>,
    pub labels: Vec<Vec<Name>>,
    pub exclusive: bool,
    pub overcommit: bool,
    pub shape: Shape,
    pub spread: bool,
    pub fewest_nodes: bool,

    pub exact: bool,
    pub overlap: bool,
    pub skipped_nodes: u32,
    pub multi_prog: bool,
    pub keeps_job_variables: bool,
    /// Programs that `srun` runs here, before and after the step.
    pub prolog: Option<String>,
    pub epilog: Option<String>,
    pub distribution: Distribution,
    pub binding: Binding,
    pub job: Option<JobId>,
    /// Variables by which the options of `sbatch` and `salloc` that concern steps reach `srun`.
    pub for_steps: Vec<(&'static str, String)>,

    pub work_dir: Option<String>,
    pub export: context::Export,
    /// Unset: all of them.
    pub propagate: Option<Vec<u32>>,
    pub input: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
    pub append: bool,

    pub wrap: Option<String>,
    pub test_only: bool,
    pub parsable: bool,
    pub wait: bool,
    /// How many seconds to wait for resources before giving up.
    pub immediate: Option<u64>,
    pub no_shell: bool,
    pub kill_command: Option<i32>,
    pub label: bool,
    pub unbuffered: bool,
    pub pty: bool,
    pub kill_on_bad_exit: bool,
    /// How many seconds the other tasks get after the first has exited.
    pub straggler_seconds: Option<u64>,
    pub interrupt: Interrupt,
    pub quiet: bool,
    pub verbose: bool,
}

/// What `srun` does about Ctrl-C.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Interrupt {
    /// The first shows the step's state, and a second within a second ends it.
    #[default]
    AskTwice,
    Quit,
    Forward,
}

fn current_dir() -> Result<String> {
    let path = std::env::current_dir().context("cannot find the current directory")?;
    path.into_os_string().into_string().ok().context("the name of the current directory is not UTF-8")
}

pub fn submit_line(command: &str, arguments: &[OsString]) -> String {
    [command.into()].into_iter().chain(arguments.iter().map(|word| word.to_string_lossy())).join(" ")
}

pub fn base_name(program: &OsString) -> String {
    Path::new(program).file_name().unwrap_or(program).to_string_lossy().into_owned()
}

impl Options {
    pub fn work_dir(&self) -> Result<String> {
        match &self.work_dir {
            Some(given) => Ok(std::path::absolute(given).context("cannot use --chdir")?.to_string_lossy().into_owned()),
            None => current_dir(),
        }
    }

    /// Settles counts that are at odds as Slurm does, with its warnings.
    pub fn reconcile(&mut self, command: &str) -> Result<()> {
        let is_too_long = self.min_time.zip(self.time_limit).is_some_and(|(least, limit)| least > limit);
        ensure!(!is_too_long, "--time-min is longer than --time");
        let Some(tasks) = self.tasks else { return Ok(()) };
        ensure!(
            !self.fewest_nodes || self.nodes.is_none_or(|range| range.min == range.max),
            "--use-min-nodes with --ntasks is not supported"
        );
        if let Some(range) = self.nodes.as_mut() {
            if range.min > tasks && !self.quiet {
                say!(
                    "{command}: warning: can't run {tasks} processes on {} nodes, setting nnodes to {tasks}",
                    range.min
                );
            }
            *range = NodeRange { min: range.min.min(tasks), max: range.max.min(tasks) };
        }
        match self.nodes.zip(self.tasks_per_node) {
            Some((NodeRange { max, .. }, most)) if tasks.div_ceil(most) > max => {
                bail!("{tasks} tasks do not fit on {max} nodes with --ntasks-per-node={most}")
            }
            _ => Ok(()),
        }
    }

    fn request(&self) -> Request {
        let cpus = u64::from(self.cpus_per_task.unwrap_or(1));
        let (per_cpu, per_node) = match self.memory {
            Some(Memory::PerCpu(megabytes)) => (megabytes, 0),
            Some(Memory::PerNode(megabytes)) => (0, megabytes),
            None => (0, 0),
        };
        let (mut each, mut per_node) =
            (Resources::new(cpus, cpus.saturating_mul(per_cpu)), Resources::new(0, per_node));
        if self.overcommit {
            per_node += &std::mem::take(&mut each);
        }
        let named = self.required.iter().unique().count() as u32;
        let nodes = self.nodes.or((named > 1 && self.tasks.is_none()).then_some(NodeRange { min: named, max: named }));
        let nodes = match (nodes, self.tasks) {
            (Some(NodeRange { min, .. }), None) if self.fewest_nodes => Some(NodeRange { min, max: min }),
            (None, Some(tasks)) if self.spread => Some(NodeRange { min: 1, max: tasks }),
            _ => nodes,
        };
        Request {
            spread: self.spread,
            chunks: vec![Chunk {
                copies: self.tasks,
                copies_per_node: self.tasks_per_node,
                nodes,
                each,
                per_node,
                labels: self.labels.clone(),
                shape: self.shape,
            }],
            required: self.required.clone(),
            excluded: self.excluded.clone(),
            exclusive: self.exclusive,
            all_memory: matches!(self.memory, Some(Memory::PerNode(0) | Memory::PerCpu(0))),
        }
    }

    /// The request for an allocation. `sbatch` adds the script.
    pub fn to_submit(&self, default_name: String, submit_line: String) -> Result<Submit> {
        ensure!(self.name.as_ref().is_none_or(|name| name.len() <= 1024), "the job's name is longer than 1024 bytes");
        let spec = JobSpec {
            name: self.name.clone().unwrap_or(default_name),
            owner: Owner { gid: nix::unistd::getegid().as_raw(), ..Owner::default() },
            request: self.request(),
            partitions: self.partitions.clone(),
            time_limit: self.time_limit,
            min_time: self.min_time,
            deadline: self.deadline,
            survives_nodes: self.survives_nodes,
            mail: Some(self.mail.clone()).filter(|mail| !mail.occasions.is_empty()),
            nice: self.nice,
            batch: None,
            for_one_step: false,
            array: self.array.clone(),
            work_dir: self.work_dir()?,
            submit_dir: current_dir()?,
            submit_host: muster_host::machine::host_name(),
            submit_line,
            account: self.account.clone(),
            comment: self.comment.clone(),
            wckey: self.wckey.clone(),
            no_requeue: self.no_requeue,
            cancel_if_hopeless: self.cancel_if_hopeless,
            warning_signal: self.warning_signal,
            profiling: self.profiling.clone(),
            cpus_per_task_given: self.cpus_per_task.is_some(),
        };
        Ok(Submit {
            token: new_token()?,
            spec,
            hold: self.hold,
            test_only: self.test_only,
            begin: self.begin,
            dependency: self.dependency.clone(),
            ..Submit::default()
        })
    }
}

/// To Slurm, a lone `:` begins the next component of a heterogeneous job.
pub fn refuse_components(operands: &[OsString]) -> Result<()> {
    ensure!(
        operands.iter().all(|word| word != ":"),
        "heterogeneous jobs, whose parts \":\" separates, are not supported"
    );
    Ok(())
}

pub fn check_memory_options(given: &muster::options::Given<Options>) -> Result<()> {
    ensure!(!(given.has("mem") && given.has("mem-per-cpu")), "--mem and --mem-per-cpu are mutually exclusive");
    Ok(())
}

/// From the kernel: two commands with one token would be taken for one.
pub fn new_token() -> Result<Token> {
    Ok(Token(getrandom::u64().map_err(|error| anyhow::anyhow!("cannot draw a random number: {error}"))?))
}

/// Words the answer to a submission as `command` does. `failed` is how its refusals begin.
pub fn accepted(command: &str, failed: &str, answer: Result<Submitted, CallError>) -> Result<JobId> {
    let refusal = match answer {
        Ok(Submitted { job, estimate: Some(Estimate { start, partition, shares }), .. }) => {
            let (start, nodes, cpus) =
                (Style::new(Units::Fitting).time(start), request::node_list(&shares), request::total(&shares).cpus);
            return Err(verbatim(
                0,
                format!(
                    "{command}: Job {job} to start at {start} using {cpus} processors on nodes {nodes} in partition {partition}"
                ),
            ));
        }
        Ok(Submitted { job, warnings, .. }) => {
            warnings.iter().for_each(|warning| say!("{command}: warning: {warning}"));
            return Ok(job);
        }
        Err(CallError::NoAnswer(_)) => {
            bail!("{failed}: the scheduler did not answer; look for the job in squeue before submitting it again")
        }
        Err(CallError::Refused(refusal)) => refusal,
        Err(other) => bail!("{failed}: {other}"),
    };
    let (headline, detail) = match &refusal {
        Refusal::UnknownPartition(name) => {
            ("Invalid partition name specified".into(), format!("invalid partition specified: {name}"))
        }
        Refusal::NoSuchMemory { .. } => (refusal.to_string(), "Memory specification can not be satisfied".into()),
        _ => bail!("{failed}: {refusal}"),
    };
    Err(verbatim(1, format!("{command}: error: {detail}\n{command}: error: {failed}: {headline}")))
}
