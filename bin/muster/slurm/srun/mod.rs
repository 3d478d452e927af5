//! `srun`: runs a step, in the surrounding job or in an allocation of its own.

mod exits;
pub(super) mod follow;
pub(super) mod input;
mod interrupts;
pub(super) mod mpi;
pub(super) mod output;
pub(super) mod terminal;

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster::{
    failure::{IMMEDIATE, verbatim},
    locate,
    options::Given,
    say,
};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Abandon, Action, AwaitJob, Control, Filter, StartStep, Started, Until},
    },
    config::Memory,
    environment::{HET_GROUP, describes_a_job},
    ids::JobId,
    job::Exit,
    limits,
    mpi::Mpi,
    request,
    step::{Step, StepRequest, StepSpec, Stream, Streams},
    text::{digits, pattern},
};
use output::Printer;

use super::sbcast;
use super::submit::{self, Options, SRUN, allocation, context, directives};

/// What runs in one component of the job.
struct Component {
    offset: u32,
    options: Options,
    command: Vec<OsString>,
}

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let submit_line = submit::submit_line("srun", &arguments);
    let components = read_components(arguments)?;
    let options = &components.last().context("there is no step")?.options;
    let mut start = StartStep {
        token: submit::new_token()?,
        contexts: components.iter().map(|own| context::capture(&own.options, false)).collect::<Result<_>>()?,
        ..StartStep::default()
    };
    start.specs =
        components.iter().map(|own| Ok((own.offset, step_spec(own, &submit_line)?))).collect::<Result<_>>()?;
    let mut client = locate::connect()?;
    match options.job {
        Some(job) => {
            ensure!(!options.test_only, "--test-only is for a new job, and this is inside job {job}");
            if job.site() > 0 && std::env::var("SLURM_JOB_ID") != Ok(job.to_string()) {
                muster::sites::steps_of(&mut client, &job.into())?;
            }
            (start.job, client.outlasts_outages) = (job, true);
            locate::aim_like(&client);
            client.leave_will(Some(&Abandon { token: start.token }));
        }
        None => {
            let submits = components.iter().zip(&start.specs).map(|(own, (_, spec))| {
                let mut submit = own.options.to_submit(spec.name.clone(), submit_line.clone())?;
                (submit.token, submit.spec.for_one_step) = (start.token, true);
                Ok(submit)
            });
            start.job = allocation::submit(
                &mut client,
                "srun",
                options,
                submit::join_components(submits.collect::<Result<_>>()?)?,
            )?;
        }
    }
    let job = start.job;
    let result = run_step(&mut client, &components, start);
    if result.is_err() && options.job.is_none() {
        allocation::release(&mut client, job, Exit::code(1))?;
    }
    let exit = result?;
    client.leave_will(None::<&Abandon>);
    Ok(if exit == Exit::OUT_OF_MEMORY { 1 } else { exit.status() })
}

fn read_components(arguments: Vec<OsString>) -> Result<Vec<Component>> {
    let (written, mut components) = (submit::split_components(&SRUN, arguments)?, Vec::<Component>::new());
    for (place, (given, _)) in written.iter().enumerate() {
        // One without a command of its own runs the next one's.
        let command = written[place..].iter().map(|(_, command)| command).find(|command| !command.is_empty());
        if command.is_none() && given.has("mpi") {
            // `--mpi=list` needs none.
            SRUN.apply_all(&mut Options::default(), given)?;
        }
        let command = command.ok_or_else(|| verbatim(1, "srun: fatal: No command given to execute."))?;
        directives::check_typography(&command[0].to_string_lossy())?;
        let (before, next) = components
            .last()
            .map_or((Options::default(), 0), |last| (last.options.for_next_component(), last.offset + 1));
        let options = read_options(before.clone(), given, next)?;
        let Some(groups) = options.resources.groups.clone() else {
            components.push(Component { offset: next, options, command: command.clone() });
            continue;
        };
        ensure!(options.job.is_some(), "--het-group is for a step inside a heterogeneous job");
        for offset in groups.iter().take(limits::COMPONENTS) {
            components.push(Component {
                offset,
                options: read_options(before.clone(), given, offset)?,
                command: command.clone(),
            });
        }
    }
    Ok(components)
}

/// Inside a job, the variables that describe the job are defaults for the step only where they fit.
fn read_options(mut options: Options, given: &Given<Options>, offset: u32) -> Result<Options> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let is_inside = options.job.is_some() || given.has("jobid") || is_set("SLURM_JOB_ID") || is_set("SLURM_JOBID");
    let follows_density = given.has("ntasks-per-node")
        || given.has("ntasks-per-gpu")
        || (given.has("gpus") && given.has("gpus-per-task"))
        || (given.has("nodes") && is_set("SLURM_NTASKS_PER_NODE"));
    let options_job_is_open = options.job.is_none();
    let source = |name: String| match &*name {
        "SLURM_JOB_NAME"
        | "SLURM_JOB_NUM_NODES"
        | "SLURM_MEM_PER_NODE"
        | "SLURM_MEM_PER_CPU"
        | "SLURM_MEM_PER_GPU"
        | "SLURM_CPUS_PER_GPU"
        | "SLURM_NTASKS_PER_GPU"
        | "SLURM_TRES_BIND"
        | "SLURM_TIMELIMIT"
        | "SLURM_EXCLUSIVE"
            if is_inside =>
        {
            None
        }
        of_gpus if is_inside && of_gpus.starts_with("SLURM_GPUS") => None,
        "SLURM_NTASKS" | "SLURM_NPROCS" if follows_density => None,
        "SLURM_NTASKS_PER_NODE" if given.has("ntasks") => None,
        "SLURM_JOB_ID" | "SLURM_JOBID" => options_job_is_open.then_some(name),
        _ if offset > 0 && describes_a_job(name.as_bytes()) => Some(format!("{name}{HET_GROUP}{offset}")),
        _ => Some(name),
    };
    SRUN.read_variables(&mut options, source)?;
    SRUN.apply_all(&mut options, given)?;
    options.reconcile("srun", given)?;
    Ok(options)
}

fn step_spec(Component { options, command, .. }: &Component, submit_line: &str) -> Result<StepSpec> {
    let programs = options.multi_prog.then(|| submit::grammar::programs(&command[0].to_string_lossy()));
    Ok(StepSpec {
        name: options.name.clone().unwrap_or_else(|| submit::base_name(&command[0])),
        launch_address: muster_bus::seat::own_address(&locate::cluster()),
        request: step_request(options),
        distribution: options.distribution.clone(),
        programs: programs.transpose()?.unwrap_or_default(),
        keeps_job_variables: options.keeps_job_variables,
        command: command.iter().map(|word| word.clone().into_vec().into()).collect(),
        work_dir: options.work_dir()?,
        streams: streams(options)?,
        time_limit: options.job.and(options.time_limit).unwrap_or_default(),
        binding: options.binding.clone(),
        profiling: options.profiling.clone(),
        submit_line: submit_line.into(),
        client: format!("{}:{}", muster_host::machine::host_name(), std::process::id()),
        mpi: if options.is_launcher { Some(Mpi::None) } else { options.mpi },
        outlives_failures: options.kill_on_bad_exit == Some(false),
        waits_for_children: options.waits_for_children,
        task_prolog: options.task_prolog.clone(),
        task_epilog: options.task_epilog.clone(),
        ..StepSpec::default()
    })
}

fn step_request(options: &Options) -> StepRequest {
    let (memory_per_node_mb, memory_per_cpu_mb) = match options.memory {
        Some(Memory::PerNode(megabytes)) => (Some(megabytes), None),
        Some(Memory::PerCpu(megabytes)) => (None, Some(megabytes)),
        None => (None, None),
    };
    let resources = &options.resources;
    StepRequest {
        tasks: resources.tasks,
        tasks_per_node: resources.tasks_per_node,
        nodes: resources.nodes,
        cpus_per_task: resources.cpus_per_task,
        memory_per_node_mb,
        memory_per_cpu_mb,
        required: resources.required.clone(),
        excluded: resources.excluded.clone(),
        exact: options.exact || resources.cpus_per_task.is_some(),
        overlap: options.overlap,
        skipped_nodes: resources.skipped_nodes,
        overcommit: resources.overcommit,
        pack: options.pack,
        gres: resources.asked_gres(),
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

fn run_step(client: &mut Client, components: &[Component], mut start: StartStep) -> Result<Exit> {
    let options = &components[components.len() - 1].options;
    let signals = interrupts::watch(options)?;
    options.broadcast.iter().try_for_each(|destination| broadcast(client, options, destination, &mut start))?;
    let Started { steps, defaults } = start_step(client, options, start)?;
    let first = steps.first().context("no step has started")?;
    signals.aim_at(&steps);
    for step in steps.iter().filter(|_| options.verbose) {
        let (tasks, nodes) = (request::task_count(&step.shares), request::node_list(&step.shares));
        say!("srun: jobid {}: launching StepId={} with {tasks} tasks on {nodes}", step.key.job, step.key);
    }
    let job = || anyhow::Ok(client.wait(&AwaitJob { job: first.key.job, until: Until::Now })?.job.0);
    let printer = Printer::open(&components.iter().map(|own| &own.options).collect::<Vec<_>>(), &steps, job)?;
    run_here(options.prolog.as_deref().or(defaults.prolog.as_deref()), first, "prolog_srun");
    let raw = first.spec.streams.terminal.map(|_| terminal::RawMode::enter()).transpose()?;
    input::forward(&steps, std::io::stdin());
    let conduct = follow::Conduct {
        quiet: options.quiet,
        hides_exits: false,
        kill_on_bad_exit: options.kill_on_bad_exit.unwrap_or(defaults.kill_on_bad_exit),
        kill_on_oom: options.kill_on_oom,
        straggler_seconds: Some(options.straggler_seconds.unwrap_or(defaults.straggler_seconds.into()))
            .filter(|wait| *wait > 0),
    };
    let exit = follow::until_ended(client, conduct, &steps, printer);
    drop(raw);
    run_here(options.epilog.as_deref().or(defaults.epilog.as_deref()), first, "epilog_srun");
    exit
}

/// Copies each component's program to its nodes, and has the tasks run the copy.
fn broadcast(client: &mut Client, options: &Options, destination: &str, start: &mut StartStep) -> Result<()> {
    let awaited = allocation::await_start(client, "srun", options, start.job)?;
    for (offset, spec) in &mut start.specs {
        let job = awaited
            .components
            .0
            .iter()
            .find(|job| job.id.0 == start.job.0 + u64::from(*offset))
            .unwrap_or(&awaited.job.0);
        let program = PathBuf::from(OsString::from_vec(spec.command[0].to_vec()));
        let search = std::env::var_os("PATH").unwrap_or_default();
        let found =
            std::env::split_paths(&search).map(|directory| directory.join(&program)).find(|path| path.is_file());
        let source = found.filter(|_| program.components().count() == 1).unwrap_or(program);
        let own_name = format!("slurm_bcast_{}.{}_{}", job.id, job.steps_started, job.shares[0].node);
        let is_directory = destination.is_empty() || destination.ends_with('/');
        let path = Path::new(&spec.work_dir)
            .join(destination.to_owned() + if is_directory { &own_name } else { "" })
            .display()
            .to_string();
        let code = sbcast::send(
            client,
            std::slice::from_ref(job),
            &source,
            &path,
            &sbcast::Options::forced(options.libraries.clone()),
        )?;
        ensure!(code == 0, "Failed to broadcast '{}'. Step launch aborted.", source.display());
        if options.libraries.are_sent {
            spec.library_directory = Some(super::libraries::directory(&path));
        }
        spec.command[0] = path.into();
    }
    Ok(())
}

/// The whole of a step that runs in several components.
fn control(steps: &[Step], action: Action) -> Control {
    Control { filter: Filter { jobs: steps.iter().map(|step| step.key.into()).collect(), ..Filter::default() }, action }
}

/// Runs a prolog or epilog with the step's command as its arguments.
fn run_here(program: Option<&str>, step: &Step, context: &str) {
    let Some(program) = program.filter(|program| !program.eq_ignore_ascii_case("none")) else { return };
    let mut command = std::process::Command::new(program);
    command
        .args(step.spec.command.iter().map(|word| OsString::from_vec(word.to_vec())))
        .stdin(std::process::Stdio::null());
    command
        .env("SLURM_SCRIPT_CONTEXT", context)
        .env("SLURM_JOB_ID", step.key.job.to_string())
        .env("SLURM_STEP_ID", step.key.step.to_string());
    if let Err(problem) = command.status() {
        say!("srun: error: cannot run {program}: {problem}");
    }
}

fn start_step(client: &mut Client, options: &Options, mut start: StartStep) -> Result<Started> {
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
        answer
            .iter()
            .filter(|_| !options.quiet)
            .flat_map(|started| &started.steps)
            .for_each(|step| say!("srun: Step created for StepId={}", step.key));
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
        Err(CallError::Refused(refusal @ Refusal::Busy)) => {
            Err(verbatim(IMMEDIATE, format!("srun: error: Unable to create step for job {job}: {refusal}")))
        }
        Err(problem) => bail!("Unable to create step for job {job}: {problem}"),
    }
}
