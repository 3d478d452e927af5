//! Runs a task's prologs, in the child that is about to become the task.

use std::{
    borrow::Cow,
    ffi::{CStr, CString, OsStr},
    io::Write,
    os::unix::ffi::OsStrExt,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

fn split(entry: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = entry.splitn(2, |byte| *byte == b'=');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

/// Lines that it prints set and unset the task's variables, or go to the task's output.
pub fn run(program: &str, environment: &mut Vec<Cow<CStr>>) -> Result<()> {
    let variables = environment.iter().map(|entry| split(entry.to_bytes()));
    let mut command = Command::new(program);
    command.env_clear().envs(variables.map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))));
    let output = command
        .env("SLURM_SCRIPT_CONTEXT", "prolog_task")
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("Could not run task_prolog [{program}]"))?;
    ensure!(output.status.success(), "TaskProlog {program} failed: {}", output.status);
    for line in output.stdout.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii_start) {
        if let Some(text) = line.strip_prefix(b"print ") {
            std::io::stdout().write_all(&[text, b"\n"].concat())?;
        } else if let Some(setting) = line.strip_prefix(b"export ").or(line.strip_prefix(b"unset ")) {
            let (name, value) = split(setting);
            environment.retain(|entry| split(entry.to_bytes()).0 != name.trim_ascii());
            if line.starts_with(b"export") {
                environment.push(CString::new([name.trim_ascii(), b"=", value].concat())?.into());
            }
        }
    }
    Ok(())
}
