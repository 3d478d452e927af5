//! Runs the programs that daemons call outside any job.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use muster_schemas::{directory::ClusterDir, errand::Errand};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::{Pid, geteuid},
};

/// For the site's programs, which inherit no variables.
pub fn search_path(dir: &ClusterDir) -> String {
    format!("{}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", dir.commands().display())
}

/// Fails unless the program exits with 0 in time. One that is late is killed, with what it has started.
pub async fn run(errand: Errand, dir: &ClusterDir) -> Result<()> {
    let (program, arguments) = errand.command.split_first().context("there is no command")?;
    let mut command = tokio::process::Command::new(program);
    let variables = errand.variables.iter().filter(|(_, value)| !value.contains('\0')).cloned();
    command.args(arguments).env_clear().env("PATH", search_path(dir)).env("SLURM_CONF", dir.config()).envs(variables);
    command.current_dir("/").process_group(0).stdin(Stdio::null());
    if let Some(user) = &errand.user {
        // A user's program must not write to the daemon's log.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        if geteuid().is_root() {
            command.uid(user.uid.0).gid(user.gid);
        }
    }
    let name = errand.command.last().filter(|_| program == "/bin/sh").unwrap_or(program);
    let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    let seconds = Some(errand.timeout_seconds).filter(|seconds| *seconds > 0).unwrap_or(u32::MAX);
    let Ok(status) = tokio::time::timeout(Duration::from_secs(seconds.into()), child.wait()).await else {
        child.id().into_iter().try_for_each(|pid| killpg(Pid::from_raw(pid as i32), Signal::SIGKILL))?;
        bail!("{name} was killed after {seconds} s");
    };
    let status = status?;
    ensure!(status.success(), "{name} failed: {status}");
    Ok(())
}
