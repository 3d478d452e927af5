//! `musterd-node node-NAME DIR`: the daemon of one node.

mod daemon;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use clap::Parser;
use futures::channel::mpsc::unbounded;
use muster_bus::{Bus, seat::Seat};
use muster_host::roles;
use muster_schemas::directory::{ClusterDir, Role};

/// The daemon of one of a Muster cluster's nodes. `muster up` starts it.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// node-NAME
    role: Role,
    dir: PathBuf,
}

fn main() -> ExitCode {
    let Arguments { role, dir } = Arguments::parse();
    let dir = ClusterDir(dir);
    daemon::run(&role, &dir, |_| daemon::act(start(&role, dir.clone())))
}

/// The node, step and profiler actors share a process, and are given each other's channels.
async fn start(role: &Role, dir: ClusterDir) -> Result<()> {
    let Role::Node(name) = role.clone() else { bail!("musterd-node cannot be a {}", role.kind()) };
    let bus = Bus::connect(&Seat::load(&dir)?.for_daemon(role)?).await?;
    let keeper = muster_step::Keeper::connect(&dir, &name).await?;
    // Only now: the keeper hands the limit that it started with on to tasks.
    roles::raise_file_limit()?;
    let inventory = muster_node::take_inventory(keeper.incarnation, keeper.containment)?;
    let ((to_node, news), (to_steps, orders)) = (unbounded(), unbounded());
    let ((to_profiler, watches), (findings, from_profiler)) = (unbounded(), unbounded());
    let enforces_memory = !keeper.containment.limits_memory();
    let wiring =
        muster_profiler::Wiring { orders: watches, to_steps: findings, to_node: to_node.clone(), enforces_memory };
    muster_profiler::start(bus.clone(), dir.clone(), name.clone(), wiring).await?;
    let wiring = muster_step::Wiring { orders, from_profiler, to_profiler, to_node };
    muster_step::start(bus.clone(), dir, name.clone(), keeper, wiring).await?;
    muster_node::start(bus, name, inventory, muster_node::Wiring { news, to_steps }).await
}
