//! `muster down`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use muster::say;
use muster_bus::client::{CallError, Client, Transport};
use muster_host::roles::{self, Running};
use muster_schemas::{
    api::{
        accounting::PingAccounting,
        scheduler::{GetConfig, Pause},
    },
    directory::{ClusterDir, Role},
};

pub fn run(dir: &ClusterDir, cancel: bool) -> Result<()> {
    let _turn = super::up::take_turn(dir)?;
    let is_running = roles::known(dir)?.iter().any(|role| roles::holder(dir, role).is_some());
    // The cluster goes on without a joined host, or without one controller of three.
    let is_dispensable = muster_bus::seat::Seat::load(dir).is_ok_and(|seat| !seat.is_head() || seat.is_replicated());
    if is_dispensable && !cancel && holds_tasks(dir)? {
        bail!("jobs are running on this host: drain its node and wait for them, or end them with --cancel");
    }
    match (is_running && !is_dispensable).then(|| quiesce(dir, cancel)) {
        Some(Err(CallError::Refused(refusal))) => bail!(refusal),
        Some(Err(problem)) if !cancel && holds_tasks(dir)? => {
            return Err(problem)
                .context("jobs are running: `muster up` repairs the cluster, and --cancel stops it anyway");
        }
        _ => {}
    }
    stop_daemons(dir, |_| true)?;
    say!("muster: {} in {dir} is down", if is_dispensable { "this host's part of the cluster" } else { "the cluster" });
    Ok(())
}

/// Waits until no job runs and none will start, and accounting has them all.
fn quiesce(dir: &ClusterDir, cancel: bool) -> Result<(), CallError> {
    let mut client = Client::connect(dir, Transport::Gateway, Duration::from_secs(1))?;
    client.patience = Duration::from_secs(10);
    let grace = Duration::from_secs(client.call(&GetConfig {})?.settings.kill_wait_seconds.into());
    let deadline = Instant::now() + grace + client.patience;
    if client.call_until(&Pause { cancel }, Some(Instant::now() + Duration::from_secs(2)))?.is_none() {
        say!("muster: waiting up to {} s for the jobs to end", grace.as_secs());
        client.call_until(&Pause { cancel }, Some(deadline))?.ok_or(CallError::NoAnswer("jobs' nodes".into()))?;
    }
    // What it has not stored, it reads from the journal next time.
    let _ = client.call(&PingAccounting {});
    Ok(())
}

fn holds_tasks(dir: &ClusterDir) -> Result<bool> {
    let keepers = roles::known(dir)?.into_iter().filter(|role| matches!(role, Role::Keeper(_)));
    Ok(keepers
        .filter_map(|role| roles::holder(dir, &role))
        .any(|pid| !muster_host::processes::descendants(pid).is_empty()))
}

/// The supervisor goes first, and nats-server last. One that was just starting is caught next round.
pub fn stop_daemons(dir: &ClusterDir, is_meant: impl Fn(&Role) -> bool) -> Result<()> {
    Running::find(dir, &Role::Supervisor).into_iter().for_each(Running::stop);
    let _ = std::fs::remove_file(dir.run().join(ClusterDir::GATEWAY_SOCKET));
    loop {
        let mut roles = roles::known(dir)?;
        roles.retain(&is_meant);
        roles.sort_by_key(|role| *role == Role::Nats);
        if roles.iter().filter_map(|role| Running::find(dir, role)).map(Running::stop).count() == 0 {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}
