//! `srun`: runs a step, in the surrounding job or in an allocation of its own.

mod exits;
mod follow;
mod input;
mod interrupts;
mod output;
mod terminal;

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use muster::{failure::verbatim, locate, options::Given, say};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Abandon, AwaitJob, StartStep, Until},
    },
    config::Memory,
    ids::JobId,
    job::Exit,
    request,
    step::{Step, StepRequest, StepSpec, Stream, Streams},
    text::{digits, pattern},
};
use output::Printer;

use super::submit::{self, Options, SRUN, allocation, context, directives};

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let submit_line = submit::submit_line("srun", &arguments);
    let (given, command) = SRUN.parse(arguments)?;
    let options = read_options(&given)?;
    let program = command.first().ok_or_else(|| verbatim(1, "srun: fatal: No command given to execute."))?;
    directives::check_typography(&program.to_string_lossy())?;
    submit::refuse_components(&command)?;
    let name = options.name.clone().unwrap_or_else(|| submit::base_name(program));
    let mut start =
        StartStep { token: submit::new_token()?, context: context::capture(&options, false)?, ..StartStep::default() };
    start.spec = StepSpec {
        name: name.clone(),
        request: step_request(&options),
        distribution: options.distribution,
        programs: options
            .multi_prog
            .then(|| submit::grammar::programs(&program.to_string_lossy()))
            .transpose()?
            .unwrap_or_default(),
        keeps_job_variables: options.keeps_job_variables,
        command: command.into_iter().map(|word| word.into_vec().into()).collect(),
        work_dir: options.work_dir()?,
        streams: streams(&options)?,
        binding: options.binding.clone(),
        profiling: options.profiling.clone(),
        submit_line: submit_line.clone(),
        client: format!("{}:{}", muster_host::machine::host_name(), std::process::id()),
        ..StepSpec::default()
    };

    let mut client = locate::connect()?;
    match options.job {
        Some(job) => {
            anyhow::ensure!(!options.test_only, "--test-only is for a new job, and this is inside job {job}");
            (start.job, start.spec.time_limit) = (job, options.time_limit.unwrap_or_default());
            client.leave_will(Some(&Abandon { token: start.token }));
        }
        None => {
            let mut submit = options.to_submit(name, submit_line)?;
            (submit.token, submit.spec.for_one_step) = (start.token, true);
            start.job = allocation::submit(&mut client, "srun", submit)?;
        }
    }
    let job = start.job;
    let result = run_step(&mut client, &options, start);
    if result.is_err() && options.job.is_none() {
        allocation::release(&mut client, job, Exit::code(1))?;
    }
    let exit = result?;
    client.leave_will(None::<&Abandon>);
    Ok(if exit == Exit::OUT_OF_MEMORY { 1 } else { exit.status() })
}

/// Inside a job, the variables that describe the job are defaults for the step only where they fit.
fn read_options(given: &Given<Options>) -> Result<Options> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let is_inside = given.has("jobid") || is_set("SLURM_JOB_ID") || is_set("SLURM_JOBID");
    let follows_density = given.has("ntasks-per-node") || (given.has("nodes") && is_set("SLURM_NTASKS_PER_NODE"));
    let skip = |name: &str| match name {
        "SLURM_JOB_NAME"
        | "SLURM_JOB_NUM_NODES"
        | "SLURM_MEM_PER_NODE"
        | "SLURM_MEM_PER_CPU"
        | "SLURM_TIMELIMIT"
        | "SLURM_EXCLUSIVE" => is_inside,
        "SLURM_NTASKS" | "SLURM_NPROCS" => follows_density,
        "SLURM_NTASKS_PER_NODE" => given.has("ntasks"),
        _ => false,
    };
    let mut options = Options::default();
    SRUN.read_variables(&mut options, skip)?;
    SRUN.apply_all(&mut options, given)?;
    submit::check_memory_options(given)?;
    options.reconcile("srun")?;
    Ok(options)
}

fn step_request(options: &Options) -> StepRequest {
    let (memory_per_node_mb, memory_per_cpu_mb) = match options.memory {
        Some(Memory::PerNode(megabytes)) => (Some(megabytes), None),
        Some(Memory::PerCpu(megabytes)) => (None, Some(megabytes)),
        None => (None, None),
    };
    StepRequest {
        tasks: options.tasks,
        tasks_per_node: options.tasks_per_node,
        nodes: options.nodes,
        cpus_per_task: options.cpus_per_task,
        memory_per_node_mb,
        memory_per_cpu_mb,
        required: options.required.clone(),
        excluded: options.excluded.clone(),
        exact: options.exact || options.exclusive || options.cpus_per_task.is_some(),
        overlap: options.overlap,
        skipped_nodes: options.skipped_nodes,
        overcommit: options.overcommit,
    }
}

/// A file that all tasks share is written here, by [`Printer`]; others by the tasks themselves.
fn stream(name: Option<&str>, is_input: bool) -> Stream {
    match name {
        None => Stream::Client,
        Some(name) if name.eq_ignore_ascii_case("all") => Stream::Client,
        Some(name) if name.eq_ignore_ascii_case("none") || name == "/dev/null" => Stream::Null,
        Some(name) if let Some(task) = digits(name) => Stream::ClientForTask(task),
        Some(name) if is_input || pattern::varies(name) => Stream::File(name.into()),
        Some(_) => Stream::Client,
    }
}

fn streams(options: &Options) -> Result<Streams> {
    if options.pty {
        let size = terminal::size().ok_or_else(|| anyhow!("--pty needs a terminal on standard input"));
        match size {
            Ok(size) => return Ok(Streams { terminal: Some(size), ..Streams::default() }),
            Err(problem) => say!("srun: warning: {problem}; running without one"),
        }
    }
    let input = stream(options.input.as_deref(), true);
    Ok(Streams {
        input: if input == Stream::Client && input::is_null() { Stream::Null } else { input },
        output: stream(options.output.as_deref(), false),
        error: options.error.as_deref().map(|name| stream(Some(name), false)),
        append: options.append,
        terminal: None,
    })
}

fn run_step(client: &mut Client, options: &Options, start: StartStep) -> Result<Exit> {
    let signals = interrupts::watch(options)?;
    let step = start_step(client, options, start)?;
    signals.aim_at(&step);
    if options.verbose {
        let (tasks, nodes) = (request::task_count(&step.shares), request::node_list(&step.shares));
        say!("srun: jobid {}: launching StepId={} with {tasks} tasks on {nodes}", step.key.job, step.key);
    }
    let job = || anyhow::Ok(client.wait(&AwaitJob { job: step.key.job, until: Until::Now })?.job.0);
    let printer = Printer::open(options, &step, job)?;
    run_here(options.prolog.as_deref(), &step);
    let raw = step.spec.streams.terminal.map(|_| terminal::RawMode::enter()).transpose()?;
    input::forward(&step);
    let exit = follow::until_ended(client, options, &step, printer);
    drop(raw);
    run_here(options.epilog.as_deref(), &step);
    exit
}

/// Runs a prolog or epilog with the step's command as its arguments.
fn run_here(program: Option<&str>, step: &Step) {
    let Some(program) = program else { return };
    let mut command = std::process::Command::new(program);
    command
        .args(step.spec.command.iter().map(|word| OsString::from_vec(word.to_vec())))
        .stdin(std::process::Stdio::null());
    command.env("SLURM_JOB_ID", step.key.job.to_string()).env("SLURM_STEP_ID", step.key.step.to_string());
    if let Err(problem) = command.status() {
        say!("srun: error: cannot run {program}: {problem}");
    }
}

fn start_step(client: &mut Client, options: &Options, mut start: StartStep) -> Result<Step> {
    start.immediate = true;
    let mut answer = client.wait(&start);
    if options.job.is_none() && matches!(answer, Err(CallError::Refused(Refusal::NotStarted | Refusal::AlreadyEnded))) {
        allocation::await_start(client, "srun", options, start.job)?;
        answer = client.wait(&start);
    }
    if matches!(answer, Err(CallError::Refused(Refusal::Busy))) && options.immediate != Some(0) {
        start.immediate = false;
        let deadline = options.immediate.map(|seconds| Instant::now() + Duration::from_secs(seconds));
        answer = client.call_until(&start, deadline).and_then(|step| Ok(step.ok_or(Refusal::Busy)?));
        answer.iter().filter(|_| !options.quiet).for_each(|step| say!("srun: Step created for StepId={}", step.key));
    }
    let job: JobId = start.job;
    let check = format!("srun: Check SLURM_JOB_ID environment variable. Expired or invalid job {job}");
    match answer {
        Ok(step) => Ok(step),
        Err(CallError::Refused(refusal @ Refusal::UnknownJob)) => {
            Err(verbatim(1, format!("srun: error: Unable to confirm allocation for job {job}: {refusal}\n{check}")))
        }
        Err(CallError::Refused(Refusal::AlreadyEnded)) => {
            Err(verbatim(1, format!("srun: error: Slurm job {job} has expired\n{check}")))
        }
        Err(CallError::Refused(refusal @ Refusal::TooManyNodes { .. })) => Err(refusal.into()),
        Err(problem) => bail!("Unable to create step for job {job}: {problem}"),
    }
}
