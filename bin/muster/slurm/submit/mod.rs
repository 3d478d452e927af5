//! What `sbatch`, `srun` and `salloc` share: their options, and the job that these describe.

pub mod allocation;
pub mod context;
pub mod directives;
mod foreign;
pub mod grammar;
pub mod gres;
pub mod placing;
mod resources;
mod table;

use std::{ffi::OsString, path::Path};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{
    failure::verbatim,
    options::{Command, Given},
    say,
};
use muster_bus::client::CallError;
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Estimate, Submit, Submitted},
    },
    config::Memory,
    dependency::Dependency,
    ids::{JobId, Token, Uid},
    job::{ArraySpec, JobSpec, Mail, Owner, WarningSignal},
    limits, request,
    step::{Binding, Distribution, Profiling},
    time::{Time, TimeLimit},
};
pub use table::{SALLOC, SBATCH, SRUN};

use super::{
    fields::{Style, Units},
    values,
};

/// The options as given. The table in `table.rs` fills this in.
#[derive(Clone, Default)]
pub struct Options {
    pub name: Option<String>,
    pub account: String,
    pub qos: String,
    pub reservation: Option<muster_schemas::ids::Name>,
    pub comment: String,
    pub wckey: String,
    pub extra: String,
    pub clusters: muster::sites::Clusters,
    pub cluster_features: Option<String>,
    pub for_user: Option<Uid>,
    pub group: Option<u32>,
    pub priority: Option<u32>,
    pub time_limit: Option<TimeLimit>,
    pub min_time: Option<TimeLimit>,
    pub deadline: Option<Time>,
    pub begin: Option<Time>,
    /// With its text.
    pub dependency: (Dependency, String),
    pub array: Option<ArraySpec>,
    pub hold: bool,
    pub nice: i32,
    pub requeue: Option<bool>,
    pub survives_nodes: bool,
    pub mail: Mail,
    pub cancel_if_hopeless: Option<bool>,
    pub warning_signal: Option<WarningSignal>,
    pub profiling: Profiling,

    pub resources: resources::ResourceOptions,
    pub memory: Option<Memory>,
    pub exact: bool,
    pub overlap: bool,
    /// The step starts the daemons of an `mpirun`.
    pub is_launcher: bool,
    pub mpi: Option<muster_schemas::mpi::Mpi>,
    pub pack: bool,
    pub multi_prog: bool,
    pub keeps_job_variables: bool,
    /// Programs that `srun` runs here, before and after the step.
    pub prolog: Option<String>,
    pub epilog: Option<String>,
    pub task_prolog: Option<String>,
    pub task_epilog: Option<String>,
    /// Where on the nodes to copy the program. Empty: the working directory.
    pub broadcast: Option<String>,
    pub libraries: super::libraries::Libraries,
    pub waits_for_children: bool,
    /// The options that the site does not allow.
    pub disallowed: Vec<&'static str>,
    pub distribution: Distribution,
    pub binding: Binding,
    pub job: Option<JobId>,
    /// Variables by which the options of `sbatch` and `salloc` that concern steps reach `srun`.
    pub for_steps: Vec<(&'static str, String)>,

    pub work_dir: Option<String>,
    pub export: context::Export,
    /// Unset: as the site has it. Inside that, unset: all of them.
    pub propagate: Option<Option<Vec<u32>>>,
    pub input: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
    pub append: Option<bool>,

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
    pub kill_on_bad_exit: Option<bool>,
    pub kill_on_oom: bool,
    pub ignored_signals: Vec<i32>,
    pub bell: bool,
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
    /// The last word on memory wins, wherever the others were said.
    fn set_memory(&mut self, memory: Option<Memory>, per_gpu_mb: u64) -> Result<()> {
        (self.memory, self.resources.gres.memory_per_gpu_mb) = (memory, per_gpu_mb);
        Ok(())
    }

    /// So does the last on CPUs.
    fn set_cpus(&mut self, per_task: Option<u32>, per_gpu: u32) -> Result<()> {
        (self.resources.cpus_per_task, self.resources.gres.cpus_per_gpu) = (per_task, per_gpu);
        Ok(())
    }

    pub fn work_dir(&self) -> Result<String> {
        match &self.work_dir {
            Some(given) => Ok(std::path::absolute(given).context("cannot use --chdir")?.to_string_lossy().into_owned()),
            None => current_dir(),
        }
    }

    /// Checks the options against each other, once they are all there.
    pub fn reconcile(&mut self, command: &str, given: &Given<Self>) -> Result<()> {
        check_exclusions(given)?;
        for option in self.disallowed.drain(..) {
            say!(
                "{command}: error: Ignoring {option} since it's not allowed by configuration (AllowSpecResourcesUsage = No)"
            );
        }
        ensure!(!self.libraries.are_sent || self.broadcast.is_some(), "--send-libs needs --bcast");
        let is_too_long = self.min_time.zip(self.time_limit).is_some_and(|(least, limit)| least > limit);
        ensure!(!is_too_long, "--time-min is longer than --time");
        if let Some(path) = std::env::var("SLURM_HOSTFILE").ok().filter(|_| self.resources.required.is_empty()) {
            self.resources.required = values::host_file(&path)?;
            if command == "srun" && !given.has("distribution") && !given.has("nodes") {
                self.distribution = Distribution::Arbitrary(Vec::new());
            }
        }
        if matches!(self.distribution, Distribution::Arbitrary(_)) {
            ensure!(
                self.job.is_some() || self.resources.gres.pooled().is_none(),
                "--gpus is incompatible with --distribution=arbitrary"
            );
            ensure!(!given.has("nodes"), "--nodes is incompatible with --distribution=arbitrary");
            self.resources.tasks.take_if(|_| !given.has("ntasks") && self.job.is_some());
            self.for_steps.push(("SLURM_ARBITRARY_NODELIST", self.resources.required.join(",")));
            if self.resources.required.is_empty() {
                self.resources.required =
                    values::hosts(&std::env::var("SLURM_ARBITRARY_NODELIST").unwrap_or_default())?;
                self.for_steps.pop();
            }
            self.distribution = self.resources.lay_out()?;
        }
        self.resources.reconcile_gres(self.job.is_some())?;
        self.resources.reconcile(command, self.quiet)
    }

    /// What the next component of a heterogeneous job starts from.
    pub fn for_next_component(&self) -> Self {
        let distribution = Some(self.distribution.clone()).filter(|kept| !matches!(kept, Distribution::Arbitrary(_)));
        Self { resources: Default::default(), distribution: distribution.unwrap_or_default(), ..self.clone() }
    }

    /// The request for an allocation. `sbatch` adds the script.
    pub fn to_submit(&self, default_name: String, submit_line: String) -> Result<Submit> {
        ensure!(self.name.as_ref().is_none_or(|name| name.len() <= 1024), "the job's name is longer than 1024 bytes");
        if let Some(group) = self.group {
            muster::users::check_member(self.for_user.unwrap_or_else(muster::users::me), group)?;
        }
        let spec = JobSpec {
            name: self.name.clone().unwrap_or(default_name),
            owner: Owner { gid: self.group.unwrap_or(nix::unistd::getegid().as_raw()), ..Owner::default() },
            request: self.resources.request(self.memory, &self.distribution).into(),
            partitions: self.resources.partitions.clone(),
            time_limit: self.time_limit,
            min_time: self.min_time,
            deadline: self.deadline,
            survives_nodes: self.survives_nodes,
            mail: Some(self.mail.clone()).filter(|mail| !mail.occasions.is_empty()),
            nice: self.nice,
            priority: self.priority,
            extra: self.extra.clone(),
            dependency: self.dependency.1.clone(),
            submit_session: nix::unistd::getsid(None).map_or(0, Into::into),
            array: self.array.clone(),
            work_dir: self.work_dir()?,
            submit_dir: current_dir()?,
            submit_host: muster_host::machine::host_name(),
            submit_line,
            account: self.account.clone(),
            qos: self.qos.clone(),
            reservation: self.reservation.clone(),
            comment: self.comment.clone(),
            wckey: self.wckey.clone(),
            requeue: self.requeue,
            cancel_if_hopeless: self.cancel_if_hopeless,
            warning_signal: self.warning_signal,
            profiling: self.profiling.clone(),
            gres: self.resources.asked_gres(),
            cpus_per_task_given: self.resources.cpus_per_task.is_some(),
            ..JobSpec::default()
        };
        Ok(Submit {
            token: new_token()?,
            spec,
            hold: self.hold,
            test_only: self.test_only,
            begin: self.begin,
            dependency: self.dependency.0.clone(),
            for_user: self.for_user,
            ..Submit::default()
        })
    }
}

/// The options and operands of each component of the job, between lone colons. Only `srun` has a command in each.
pub fn split_components(
    command: &Command<Options>,
    arguments: Vec<OsString>,
) -> Result<Vec<(Given<Options>, Vec<OsString>)>> {
    let (mut components, mut rest) = (Vec::new(), Some(arguments));
    while let Some(arguments) = rest {
        ensure!(components.len() < limits::COMPONENTS, "a job may have at most {} components", limits::COMPONENTS);
        let (given, mut operands) = command.parse(arguments)?;
        let colon = operands.iter().position(|word| word == ":").filter(|place| *place == 0 || command.name == "srun");
        rest = colon.map(|place| operands.drain(place..).skip(1).collect());
        components.push((given, operands));
    }
    Ok(components)
}

/// One submission from those of a job's components, the last of which has the options that they pass on.
pub fn join_components(mut components: Vec<Submit>) -> Result<Submit> {
    let mut specs = components.iter_mut().map(|submit| std::mem::take(&mut submit.spec)).collect_vec();
    let last = components.pop().context("there is no job")?;
    Ok(Submit { spec: specs.remove(0), components: specs, ..last })
}

pub fn check_exclusions(given: &Given<Options>) -> Result<()> {
    for (one, other) in [
        ("mem", "mem-per-cpu"),
        ("mem", "mem-per-gpu"),
        ("mem-per-cpu", "mem-per-gpu"),
        ("cpus-per-task", "cpus-per-gpu"),
        ("exclusive", "oversubscribe"),
    ] {
        ensure!(!(given.has(one) && given.has(other)), "--{one} and --{other} are mutually exclusive");
    }
    Ok(())
}

/// From the kernel: two commands with one token would be taken for one.
pub fn new_token() -> Result<Token> {
    Ok(Token(getrandom::u64().map_err(|error| anyhow::anyhow!("cannot draw a random number: {error}"))?))
}

/// Words the answer to a submission as `command` does. `failed` is how its refusals begin.
pub fn accepted(command: &str, failed: &str, answer: Result<Submitted, CallError>) -> Result<JobId> {
    let refusal = match answer {
        Ok(Submitted { job, cluster, estimate: Some(Estimate { start, partition, shares }), .. }) => {
            let site = if job.site() > 0 { format!(" on cluster {cluster}") } else { String::new() };
            let (start, nodes, cpus) =
                (Style::new(Units::Fitting).time(start), request::node_list(&shares), request::total(&shares).cpus);
            return Err(verbatim(
                0,
                format!(
                    "{command}: Job {job} to start at {start} using {cpus} processors on nodes {nodes} in partition {partition}{site}"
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
        Err(CallError::Refused(Refusal::Silent(site))) => {
            bail!(
                "{failed}: the site {site} does not answer; look for the job in `squeue -M {site}` before submitting it again"
            )
        }
        Err(CallError::Refused(refusal)) => refusal,
        Err(other) => bail!("{failed}: {other}"),
    };
    let (headline, detail) = match &refusal {
        Refusal::UnknownPartition(name) => {
            ("Invalid partition name specified".into(), format!("invalid partition specified: {name}"))
        }
        Refusal::NoSuchMemory { .. } => (refusal.to_string(), "Memory specification can not be satisfied".into()),
        Refusal::Policy { reason, .. } => (refusal.to_string(), reason.clone()),
        _ => bail!("{failed}: {refusal}"),
    };
    Err(verbatim(1, format!("{command}: error: {detail}\n{command}: error: {failed}: {headline}")))
}
