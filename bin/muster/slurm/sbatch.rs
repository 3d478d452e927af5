//! `sbatch`: submits a batch script.

use std::{ffi::OsString, fs::File, io::Write, os::unix::ffi::OsStringExt};

use anyhow::{Context, Result, ensure};
use muster::{failure::verbatim, locate, say};
use muster_bus::client::{CallError, Client};
use muster_host::config::read_up_to;
use muster_schemas::{
    api::{
        Refusal,
        accounting::QueryJobs,
        scheduler::{AwaitJob, Filter, Until},
    },
    ids::JobId,
    job::{Batch, Exit, JobState},
    limits,
    step::{Stream, Streams},
};

use super::submit::{self, Options, SBATCH, context, directives};

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let submit_line = submit::submit_line("sbatch", &arguments);
    let (given, operands) = SBATCH.parse(arguments)?;
    submit::refuse_components(&operands[..operands.len().min(1)])?;
    let mut options = Options::default();
    SBATCH.apply_all(&mut options, &given)?;
    let (script, default_name) = match (options.wrap.take(), operands.first()) {
        (Some(command), operand) => {
            operand.into_iter().try_for_each(|word| directives::check_typography(&word.to_string_lossy()))?;
            ensure!(operand.is_none(), "Script arguments not permitted with --wrap option");
            (
                format!("#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{command}\n").into_bytes(),
                "wrap".into(),
            )
        }
        (None, path) => {
            let script = read_script(path)?;
            options = Options::default();
            apply_directives(&mut options, &script, given.has("ignore-pbs"))?;
            (script, path.map_or("sbatch".into(), submit::base_name))
        }
    };
    // The command line wins over the variables, and those over the script.
    SBATCH.read_variables(&mut options, |_| false)?;
    SBATCH.apply_all(&mut options, &given)?;
    submit::check_memory_options(&given)?;
    options.reconcile("sbatch")?;

    let mut submit = options.to_submit(default_name, submit_line)?;
    let path =
        operands.first().map(std::path::absolute).transpose()?.unwrap_or_default().to_string_lossy().into_owned();
    let arguments = operands.into_iter().skip(1).map(|word| word.into_vec().into()).collect();
    submit.spec.batch = Some(Batch { path, arguments, streams: streams(&options), ..Batch::default() });
    (submit.script, submit.context) = (script.into(), context::capture(&options, true)?);

    let mut client = locate::connect()?;
    let job = submit::accepted("sbatch", "Batch job submission failed", client.call(&submit))?;
    match (options.parsable, options.quiet) {
        (true, _) => writeln!(std::io::stdout(), "{job}")?,
        (false, false) => writeln!(std::io::stdout(), "Submitted batch job {job}")?,
        (false, true) => {}
    }
    if options.verbose {
        say!("sbatch: submitted job {job} to the cluster in {}", locate::cluster());
    }
    if options.wait { wait(&mut client, job) } else { Ok(0) }
}

fn read_script(path: Option<&OsString>) -> Result<Vec<u8>> {
    let limit = limits::SCRIPT_BYTES as u64;
    let saved = match path {
        Some(path) => File::open(path).and_then(|file| read_up_to(file, limit)).or_else(|error| {
            directives::check_typography(&path.to_string_lossy())?;
            Err(error).with_context(|| format!("Unable to open file {}", path.display()))
        })?,
        None => read_up_to(std::io::stdin(), limit).context("cannot read the script from standard input")?,
    };
    directives::clean(&saved)
}

fn apply_directives(options: &mut Options, script: &[u8], ignore_pbs: bool) -> Result<()> {
    let directives = directives::read(script)?;
    directives.warnings.iter().for_each(|warning| say!("sbatch: warning: {warning}"));
    let (given, stray) = SBATCH.parse(directives.words)?;
    if let Some(word) = stray.first() {
        return Err(verbatim(
            255,
            format!("sbatch: error: Invalid directive found in batch script: {}", word.display()),
        ));
    }
    if let Some(line) = directives.pbs_line.filter(|_| !ignore_pbs && !given.has("ignore-pbs")) {
        say!("sbatch: warning: line {line} of the script: #PBS lines are not supported, and are ignored");
    }
    ensure!(!given.has("wrap"), "--wrap cannot be given in a script");
    submit::check_memory_options(&given)?;
    SBATCH.apply_all(options, &given)
}

fn streams(options: &Options) -> Streams {
    let stream = |name: &str| {
        if name == "/dev/null" || name.eq_ignore_ascii_case("none") { Stream::Null } else { Stream::File(name.into()) }
    };
    let default = if options.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    Streams {
        input: options.input.as_deref().map_or(Stream::Null, stream),
        output: stream(options.output.as_deref().unwrap_or(default)),
        error: options.error.as_deref().map(stream),
        append: options.append,
        terminal: None,
    }
}

fn wait(client: &mut Client, job: JobId) -> Result<u8> {
    let code = |state: JobState, exit: Exit| exit.code.max((state != JobState::Completed).into());
    match client.wait(&AwaitJob { job, until: Until::Ended }) {
        Ok(awaited) => Ok(code(awaited.job.0.state, awaited.job.0.exit)),
        // It ended so long ago, while this command was cut off, that only accounting remembers.
        Err(CallError::Refused(Refusal::AlreadyEnded)) => {
            let records = client.wait(&QueryJobs {
                filter: Filter { jobs: vec![job.into()], ..Filter::default() },
                ..QueryJobs::default()
            })?;
            records
                .jobs
                .iter()
                .map(|record| code(record.run.state, record.run.exit))
                .max()
                .context("the job has ended, and has no record")
        }
        Err(problem) => Err(problem.into()),
    }
}
