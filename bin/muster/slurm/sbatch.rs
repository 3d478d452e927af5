//! `sbatch`: submits a batch script.

use std::{ffi::OsString, fs::File, io::Write, os::unix::ffi::OsStringExt};

use anyhow::{Context, Result, ensure};
use muster::{failure::verbatim, locate, options::Given, say};
use muster_host::config::read_up_to;
use muster_schemas::{
    job::Batch,
    limits,
    step::{Stream, Streams},
};

use super::submit::{self, Options, SBATCH, context, directives, placing};
use crate::cluster::wait::await_end;

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let submit_line = submit::submit_line("sbatch", &arguments);
    let (givens, mut operands): (Vec<_>, Vec<_>) = submit::split_components(&SBATCH, arguments)?.into_iter().unzip();
    let (operands, mut options) = (operands.pop().unwrap_or_default(), Options::default());
    givens.iter().filter(|given| given.has("wrap")).try_for_each(|given| SBATCH.apply_all(&mut options, given))?;
    let (script, default_name, (directives, foreign)) = match (options.wrap.take(), operands.first()) {
        (Some(command), operand) => {
            operand.into_iter().try_for_each(|word| directives::check_typography(&word.to_string_lossy()))?;
            ensure!(operand.is_none(), "Script arguments not permitted with --wrap option");
            (
                format!("#!/bin/sh\n# This script was created by sbatch --wrap.\n\n{command}\n").into_bytes(),
                "wrap".into(),
                Default::default(),
            )
        }
        (None, path) => {
            let script = read_script(path)?;
            let directives = read_directives(&script, givens.iter().any(|given| given.has("ignore-pbs")))?;
            (script, path.map_or("sbatch".into(), submit::base_name), directives)
        }
    };
    let (mut components, mut first, none) = (Vec::new(), None, Given::default());
    options = Options::default();
    for offset in 0..givens.len().max(directives.len()) {
        let given = givens.get(offset).unwrap_or(&none);
        options = options.for_next_component();
        // The command line wins over the variables, and those over the script.
        SBATCH.apply_all(&mut options, directives.get(offset).unwrap_or(&none))?;
        SBATCH.apply_all(&mut options, if offset == 0 { &foreign } else { &none })?;
        SBATCH.read_variables(&mut options, Some)?;
        SBATCH.apply_all(&mut options, given)?;
        options.reconcile("sbatch", given)?;
        components.push(options.to_submit(String::new(), submit_line.clone())?);
        if offset == 0 {
            first = Some((streams(&options), context::capture(&options, true)?));
        }
    }
    let unnamed = components.iter_mut().filter(|submit| submit.spec.name.is_empty());
    unnamed.for_each(|submit| submit.spec.name = options.name.as_ref().unwrap_or(&default_name).clone());
    let ((streams, context), mut submit) = (first.unwrap_or_default(), submit::join_components(components)?);
    let path =
        operands.first().map(std::path::absolute).transpose()?.unwrap_or_default().to_string_lossy().into_owned();
    let arguments = operands.into_iter().skip(1).map(|word| word.into_vec().into()).collect();
    submit.spec.batch = Some(Batch { path, arguments, streams, ..Batch::default() });
    (submit.script, submit.context) = (script.into(), context);

    let mut client = locate::connect()?;
    let answer = placing::submit(&mut client, &options, submit)?;
    let cluster = answer.as_ref().ok().filter(|_| !options.clusters.names.is_empty()).map(|done| done.cluster.clone());
    let job = submit::accepted("sbatch", "Batch job submission failed", answer)?;
    let at = |joint: &str| cluster.as_ref().map(|name| format!("{joint}{name}")).unwrap_or_default();
    match (options.parsable, options.quiet) {
        (true, _) => writeln!(std::io::stdout(), "{job}{}", at(";"))?,
        (false, false) => writeln!(std::io::stdout(), "Submitted batch job {job}{}", at(" on cluster "))?,
        (false, true) => {}
    }
    if options.verbose {
        say!("sbatch: submitted job {job} to the cluster in {}", locate::cluster());
    }
    if options.wait { Ok(await_end(&mut client, &job.into())?.code()) } else { Ok(0) }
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

/// Those of each component; and last, what other systems' lines add to the first.
fn read_directives(script: &[u8], ignore_pbs: bool) -> Result<(Vec<Given<Options>>, Given<Options>)> {
    let mut directives = directives::read(script)?;
    ensure!(directives.words.len() <= limits::COMPONENTS, "a job may have at most {} components", limits::COMPONENTS);
    let parse = |words| {
        let (given, stray) = SBATCH.parse(words)?;
        if let Some(word) = stray.first() {
            return Err(verbatim(
                255,
                format!("sbatch: error: Invalid directive found in batch script: {}", word.display()),
            ));
        }
        ensure!(!given.has("wrap"), "--wrap cannot be given in a script");
        submit::check_exclusions(&given).map(|()| given)
    };
    let givens = std::mem::take(&mut directives.words).into_iter().map(parse).collect::<Result<Vec<_>>>()?;
    let is_wanted = !ignore_pbs
        && std::env::var_os("SBATCH_IGNORE_PBS").is_none()
        && !givens.iter().any(|given| given.has("ignore-pbs"));
    let foreign = if is_wanted { SBATCH.parse(directives.foreign()?)?.0 } else { Given::default() };
    directives.warnings.iter().for_each(|warning| say!("sbatch: warning: {warning}"));
    Ok((givens, foreign))
}

pub(super) fn streams(options: &Options) -> Streams {
    let stream = |name: &str| {
        if name == "/dev/null" || name.eq_ignore_ascii_case("none") { Stream::Null } else { Stream::File(name.into()) }
    };
    let default = super::fields::jobs::DEFAULT_OUTPUTS[usize::from(options.array.is_some())];
    Streams {
        input: options.input.as_deref().map_or(Stream::Null, stream),
        output: stream(options.output.as_deref().unwrap_or(default)),
        error: options.error.as_deref().map(stream),
        append: options.append,
        terminal: None,
    }
}
