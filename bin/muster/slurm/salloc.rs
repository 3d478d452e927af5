//! `salloc`: holds an allocation while a command runs here.

use std::{
    ffi::OsString,
    os::unix::{
        ffi::OsStrExt,
        process::{CommandExt, ExitStatusExt},
    },
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Context, Result};
use muster::{locate, say};
use muster_schemas::{
    api::scheduler::{Abandon, AwaitJob, Awaited, Until},
    environment::{Variables, WORKING_CLUSTER, describes_a_job},
    ids::JobId,
    job::{Exit, JobState},
    request,
};
use nix::{
    libc,
    sys::signal::{SigSet, Signal},
};

use super::submit::{self, Options, SALLOC, allocation};

/// The command has exited, so the end of the job is no news.
static IS_DONE: AtomicBool = AtomicBool::new(false);

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let submit_line = submit::submit_line("salloc", &arguments);
    let (mut options, mut components, mut command) = (Options::default(), Vec::new(), Vec::new());
    for (given, operands) in submit::split_components(&SALLOC, arguments)? {
        options = options.for_next_component();
        SALLOC.read_variables(&mut options, Some)?;
        SALLOC.apply_all(&mut options, &given)?;
        options.reconcile("salloc", &given)?;
        components.push(
            options.to_submit(if options.no_shell { "no-shell" } else { "interactive" }.into(), submit_line.clone())?,
        );
        command = operands;
    }
    if command.is_empty() {
        command.push(std::env::var_os("SHELL").unwrap_or("/bin/sh".into()));
    }
    let submit = submit::join_components(components)?;
    let mut client = locate::connect()?;
    let job = allocation::submit(&mut client, "salloc", &options, submit)?;
    let awaited = allocation::await_start(&mut client, "salloc", &options, job)?;
    if !options.quiet {
        say!(
            "salloc: Granted job allocation {job}\nsalloc: Nodes {} are ready for job",
            request::node_list(&awaited.job.0.shares)
        );
    }
    if options.bell {
        let _ = std::io::Write::write_all(&mut std::io::stderr(), b"\x07");
    }
    if options.no_shell {
        client.leave_will(None::<&Abandon>);
        return Ok(0);
    }
    let exit = run_command(&command, &options, &awaited, client.site.as_deref()).unwrap_or_else(|problem| {
        say!("salloc: error: {problem:#}");
        Exit::code(1)
    });
    if !IS_DONE.swap(true, Ordering::Relaxed) && !options.quiet {
        say!("salloc: Relinquishing job allocation {job}");
    }
    allocation::release(&mut client, job, exit)?;
    Ok(exit.status())
}

fn run_command(words: &[OsString], options: &Options, awaited: &Awaited, site: Option<&str>) -> Result<Exit> {
    let Awaited { cluster, job, components } = awaited;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).current_dir(&job.0.spec.work_dir);
    for (name, _) in std::env::vars_os().filter(|(name, _)| describes_a_job(name.as_bytes())) {
        command.env_remove(name);
    }
    let variables = Variables::of_job(&job.0, &components.0, cluster, &locate::cluster()).0;
    command.envs(variables.iter().map(|(name, value)| (&**name, value))).envs(options.for_steps.iter().cloned());
    command.envs(site.map(|site| (WORKING_CLUSTER, site)));
    command.envs(muster_schemas::mpi::launcher_variables(|name| std::env::var(name).ok()));
    // The terminal sends its own signals to the command too, and it is the command's to decide.
    let held: SigSet =
        [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP, Signal::SIGTERM, Signal::SIGTTOU].into_iter().collect();
    held.thread_block()?;
    // SAFETY: this is one system call.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    let mut child = command.spawn().with_context(|| format!("Unable to run the command \"{}\"", words[0].display()))?;
    let (pid, id, on_revoke) = (child.id() as i32, job.0.id, options.kill_command);
    let signal = move |signal: i32| {
        // SAFETY: no pointers are involved.
        (!IS_DONE.load(Ordering::Relaxed)).then(|| unsafe { libc::kill(pid, signal) });
    };
    thread::spawn(move || {
        while let Ok(caught) = held.wait() {
            matches!(caught, Signal::SIGHUP | Signal::SIGTERM).then(|| signal(caught as i32));
        }
    });
    thread::spawn(move || {
        if let Ok(news) = await_revocation(id) {
            on_revoke.into_iter().for_each(signal);
            (!IS_DONE.load(Ordering::Relaxed)).then(|| say!("salloc: {news}"));
        }
    });
    let status = child.wait()?;
    Ok(status.signal().map_or(Exit::code(status.code().unwrap_or(1) as u8), Exit::signal))
}

fn await_revocation(job: JobId) -> Result<String> {
    let ended = locate::connect()?.wait(&AwaitJob { job, until: Until::Ending })?.job.0;
    Ok(match ended.outcome.map(|outcome| outcome.state) {
        Some(JobState::Timeout) => {
            format!("Job {job} has exceeded its time limit and its allocation has been revoked.")
        }
        _ => format!("Job allocation {job} has been revoked."),
    })
}
