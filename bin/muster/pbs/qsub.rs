//! `qsub`: submits a job in PBS's words.

use std::{collections::BTreeMap, ffi::OsString, fs::File, io::Write, os::unix::ffi::OsStringExt};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster::{failure::verbatim, locate, say};
use muster_bus::client::Client;
use muster_host::config::read_up_to;
use muster_schemas::{
    api::scheduler::{Abandon, AwaitJob, Submit, Until},
    codec,
    environment::describes_a_job,
    job::{Batch, Exit, JobSpec, JobState, Mail},
    limits, pbs,
    step::{Context as Inherited, Stream, Streams},
    text::{unquoted, without_bom},
};
use nix::unistd::{self, User};

use super::job_options::{Options, QSUB, file_name};
use crate::slurm::{
    srun,
    submit::{self, allocation, context, directives},
};

fn read_script(path: Option<&OsString>) -> Result<Vec<u8>> {
    let limit = limits::SCRIPT_BYTES as u64;
    match path.filter(|path| *path != "-") {
        Some(path) => File::open(path).and_then(|file| read_up_to(file, limit)).map_err(|problem| {
            verbatim(
                1,
                format!(
                    "qsub: script file {}: {}",
                    path.display(),
                    muster_schemas::text::without_error_numbers(&problem.to_string())
                ),
            )
        }),
        None => read_up_to(std::io::stdin(), limit).context("cannot read the script from standard input"),
    }
}

fn apply_directives(options: &mut Options, script: &[u8], prefix: &str) -> Result<()> {
    let text = String::from_utf8_lossy(script).replace("\\\n", "");
    let is_before_commands =
        |(line, _): &(&str, _)| line.is_empty() || line.starts_with(['#', ':']) || line.starts_with(prefix);
    for (line, number) in
        text.lines().map(str::trim).zip(1..).take_while(|line| !prefix.is_empty() && is_before_commands(line))
    {
        let Some(rest) = line.strip_prefix(prefix).filter(|rest| rest.starts_with([' ', '\t', '-'])) else { continue };
        let mut apply = || {
            directives::check_typography(rest)?;
            let words = shlex::split(rest).context("a quotation mark is not closed")?;
            let (given, stray) = QSUB.parse(words.into_iter().map(OsString::from).collect())?;
            ensure!(stray.is_empty(), "directive error: {rest}");
            QSUB.apply_all(options, &given)
        };
        apply().with_context(|| format!("line {number} of the script"))?;
    }
    Ok(())
}

/// A job starts as a login would, and knows where it came from.
fn environment(options: &Options, user: Option<&User>, spec: &JobSpec) -> BTreeMap<OsString, OsString> {
    let mut all: BTreeMap<_, _> = context::login_basics(user).into_iter().collect();
    let is_passed_on = |name: &[u8]| options.exports_all && !name.starts_with(b"PBS_") && !describes_a_job(name);
    all.extend(std::env::vars_os().filter(|(name, _)| is_passed_on(name.as_encoded_bytes())));
    let own = ["HOME", "LANG", "LOGNAME", "MAIL", "PATH", "SHELL", "TZ"].into_iter();
    all.extend(own.filter_map(|name| Some((format!("PBS_O_{name}").into(), std::env::var_os(name)?))));
    let origin = [("PBS_O_WORKDIR", &*spec.submit_dir), ("PBS_O_HOST", &spec.submit_host), ("PBS_O_SYSTEM", "Linux")];
    all.extend(origin.map(|(name, value)| (name.into(), value.into())));
    for item in options.variables.iter().map(|item| &**item).chain(options.interactive.then_some("TERM")) {
        let given = item.split_once('=').map(|(name, value)| (name.into(), unquoted(value).into()));
        all.extend(given.or_else(|| Some((item.into(), std::env::var_os(item)?))));
    }
    all
}

fn streams(options: &Options) -> Result<Streams> {
    let file =
        |given: &Option<String>, letter| file_name(given.as_deref(), letter, options.array.is_some()).map(Stream::File);
    let (output, error) = match &*options.join {
        "oe" => (file(&options.output, 'o')?, None),
        "eo" => (file(&options.error, 'e')?, None),
        _ => (file(&options.output, 'o')?, Some(file(&options.error, 'e')?)),
    };
    Ok(Streams { input: Stream::Null, output, error, ..Streams::default() })
}

pub fn run(mut arguments: Vec<OsString>) -> Result<u8> {
    let submit_line = submit::submit_line("qsub", &arguments);
    let command =
        arguments.iter().position(|word| word == "--").map(|place| arguments.drain(place..).skip(1).collect_vec());
    let ((given, operands), mut options) = (QSUB.parse(arguments)?, Options::default());
    ensure!(operands.len() + usize::from(command.is_some()) <= 1, "give one script, or a command after --");
    ensure!(command.as_ref().is_none_or(|words| !words.is_empty()), "give a command after --");
    QSUB.apply_all(&mut options, &given)?;
    let (user, mut script) = (User::from_uid(unistd::geteuid())?, Vec::new());
    let own_shell = user
        .as_ref()
        .map(|user| user.shell.display().to_string())
        .filter(|shell| !shell.ends_with("nologin") && !shell.ends_with("false"));
    let shell = |options: &Options| options.shell.clone().or(own_shell.clone()).unwrap_or("/bin/sh".into());
    if command.is_none() && (!options.interactive || !operands.is_empty()) {
        let saved = read_script(operands.first())?;
        let (saved, prefix) = (
            without_bom(&saved),
            options.prefix.clone().or(std::env::var("PBS_DPREFIX").ok()).unwrap_or("#PBS".into()),
        );
        ensure!(!saved.trim_ascii().is_empty(), "the script is empty");
        // The command line wins over the script.
        options = Options::default();
        apply_directives(&mut options, saved, &prefix)?;
        QSUB.apply_all(&mut options, &given)?;
        let line_end = if saved.split(|byte| *byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r")) {
            "\r\n"
        } else {
            "\n"
        };
        let needs_interpreter =
            !saved.starts_with(b"#!") && !saved.starts_with(b"\xff\xfe") && !saved.starts_with(b"\xfe\xff");
        let interpreter = if needs_interpreter { format!("#!{}{line_end}", shell(&options)) } else { String::new() };
        script = directives::clean(&[interpreter.as_bytes(), saved].concat())?;
    }
    let common = submit::Options {
        name: options.name.clone(),
        account: options.account.clone().unwrap_or_default(),
        wckey: options.project.clone().unwrap_or_default(),
        begin: options.begin,
        dependency: options.dependency.clone().unwrap_or_default(),
        array: options
            .array
            .clone()
            .map(|array| muster_schemas::job::ArraySpec { throttle: options.most_subjobs.or(array.throttle), ..array }),
        hold: options.hold,
        requeue: options.rerunnable,
        mail: Mail {
            address: options.mail_address.clone().unwrap_or_default(),
            ..options.mail.clone().unwrap_or_default()
        },
        cancel_if_hopeless: Some(true),
        work_dir: Some(
            user.as_ref().filter(|user| user.dir.is_dir()).map_or("/".into(), |user| user.dir.display().to_string()),
        ),
        ..submit::Options::default()
    };
    let path = operands.first().filter(|path| *path != "-");
    let mut submit = common.to_submit(path.map_or("STDIN".into(), submit::base_name), submit_line)?;
    ensure!(!submit.spec.name.is_empty() && !submit.spec.name.contains('/'), "illegal -N value");
    submit.spec.partitions = super::own_queue("qsub", options.queue.as_deref().unwrap_or_default())?;
    submit.spec.pbs =
        Some(pbs::Description { resources: options.resources.clone(), priority: options.priority.unwrap_or(0) }.into());
    let (variables, mut client) = (environment(&options, user.as_ref(), &submit.spec), locate::connect()?);
    if options.interactive {
        return interact(&mut client, submit, variables, command.unwrap_or(vec![shell(&options).into()]));
    }
    let arguments = command.into_iter().flatten().map(|word| word.into_vec().into()).collect();
    let path = path.map(std::path::absolute).transpose()?.unwrap_or_default().to_string_lossy().into_owned();
    submit.spec.batch = Some(Batch { path, arguments, streams: streams(&options)?, ..Batch::default() });
    let inherited = Inherited {
        environment: context::packed(variables),
        umask: Some(options.umask.unwrap_or(0o077)),
        ..Inherited::default()
    };
    (submit.script, submit.context) = (script.into(), codec::encode(&inherited));
    let submitted = client.call(&submit).map_err(|problem| super::failure("qsub", problem))?;
    let id = format!("{}{}.{}", submitted.job, if options.array.is_some() { "[]" } else { "" }, submitted.cluster);
    submitted.warnings.iter().for_each(|warning| say!("qsub: warning: {warning}"));
    if !options.quiet {
        writeln!(std::io::stdout(), "{id}")?;
    }
    if !options.blocks {
        return Ok(0);
    }
    let job = client.wait(&AwaitJob { job: submitted.job, until: Until::Ended })?.job.0;
    job.launch_error.iter().for_each(|problem| say!("qsub: Job {id} could not be started: {problem}"));
    match job.state {
        JobState::Completed | JobState::Failed => Ok(super::attributes::exit_status(job.state, job.exit) as u8),
        state => Err(verbatim(3, format!("qsub: Job {id} has ended as {}", state.name()))),
    }
}

fn interact(
    client: &mut Client,
    submit: Submit,
    variables: BTreeMap<OsString, OsString>,
    command: Vec<OsString>,
) -> Result<u8> {
    client.leave_will(Some(&Abandon { token: submit.token }));
    let submitted = client.call(&submit).map_err(|problem| super::failure("qsub", problem))?;
    let (job, id) = (submitted.job, format!("{}.{}", submitted.job, submitted.cluster));
    say!("qsub: waiting for job {id} to start");
    let started = client.wait(&AwaitJob { job, until: Until::Started })?.job.0;
    ensure!(started.outcome.is_none(), "job {id} apparently deleted");
    say!("qsub: job {id} ready\n");
    let export = format!("--export={}", variables.keys().map(|name| name.to_string_lossy()).join(","));
    // SAFETY: this process has no other thread yet.
    variables
        .iter()
        .filter(|(name, _)| !name.is_empty())
        .for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
    let place = [
        format!("--jobid={job}"),
        format!("--chdir={}", submit.spec.work_dir),
        format!("--nodelist={}", started.shares[0].host()),
        export,
    ];
    let terminal = std::io::IsTerminal::is_terminal(&std::io::stdin()).then_some("--pty");
    let words = ["-Q", "-N1", "-n1", "--overlap"]
        .into_iter()
        .chain(terminal)
        .map(OsString::from)
        .chain(place.map(OsString::from));
    muster::failure::speak_for_srun("qsub");
    let code = srun::run(words.chain(command).collect());
    allocation::release(client, job, Exit::code(*code.as_ref().unwrap_or(&1)))?;
    say!("\nqsub: job {id} completed");
    code.map(|_| 0)
}
