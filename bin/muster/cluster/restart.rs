//! `muster restart`: one daemon at a time takes on the installed release, under running jobs.

use anyhow::{Result, ensure};
use muster::say;
use muster_bus::seat::Seat;
use muster_host::roles::{self, Running};
use muster_schemas::directory::{ClusterDir, Role};

use super::up;

pub fn run(dir: &ClusterDir, kinds: &[String]) -> Result<()> {
    let _turn = up::take_turn(dir)?;
    let mut running = roles::known(dir)?;
    running.retain(|role| roles::holder(dir, role).is_some());
    ensure!(!running.is_empty(), "the cluster in {dir} is down: `muster up` starts it");
    let is_called = |role: &Role, kind: &String| role.kind() == kind || role.to_string() == *kind;
    for kind in kinds {
        ensure!(
            running.iter().any(|role| is_called(role, kind)),
            "no {kind} runs here: `muster status` lists what does"
        );
    }
    up::link_commands(dir)?;
    let config = muster_host::config::load(dir)?;
    for role in running.iter().filter(|role| kinds.is_empty() || kinds.iter().any(|kind| is_called(role, kind))) {
        if matches!(role, Role::Keeper(_)) {
            roles::reload(dir, role);
            say!("muster: the {role} restarts as soon as it holds no job");
        } else {
            Running::find(dir, role).into_iter().for_each(Running::stop);
            up::start(&Seat::load(dir)?, &config)?;
            say!("muster: restarted the {role}");
        }
    }
    Ok(())
}
