//! `musterd ROLE DIR`: one of a cluster's daemons.
//!
//! None of them has a way to shut down. Each recovers from being killed at any moment, so that is
//! how it is stopped.

mod nats;
mod supervisor;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use clap::Parser;
use futures::channel::mpsc::unbounded;
use muster_bus::{Bus, joining, seat::Seat};
use muster_host::roles;
use muster_schemas::{
    directory::{ClusterDir, Role},
    hosts::Address,
    ids::Name,
};
use nix::sys::{
    signal::{SigSet, Signal},
    stat::{Mode, umask},
};

use tracing::Level;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    prelude::*,
};

/// One of a Muster cluster's daemons. `muster up` starts them.
#[derive(Parser)]
#[command(version, allow_missing_positional = true)]
struct Arguments {
    /// supervisor, nats, gateway, scheduler, accounting, web or node-NAME
    role: Option<Role>,
    dir: PathBuf,
    /// Instead of taking a role, join under this name with the invitation on standard input
    #[arg(long, value_name = "NAME", required_unless_present = "role", conflicts_with = "role")]
    join: Option<String>,
    /// The address of a standby that joins
    #[arg(long, requires = "join")]
    listen: Option<Address>,
}

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == muster_accounting::sandbox::NAME) {
        return muster_accounting::sandbox::main();
    }
    let Arguments { role, dir, join, listen } = Arguments::parse();
    let Some(role) = role else {
        let joined = join_cluster(&ClusterDir(dir), join.unwrap_or_default().into(), listen);
        return ExitCode::from(u8::from(joined.inspect_err(|problem| eprintln!("{problem:#}")).is_err()));
    };
    let filter = Targets::new().with_default(Level::INFO).with_target("async_nats", Level::WARN);
    // It logs each failure that it also returns, and would hide the cause from `muster up`.
    let filter = filter.with_target("async_nats::connector", LevelFilter::OFF);
    // Reporting that a log's disk is full would panic.
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    log.with_target(false).finish().with(filter).init();
    // A panic in a handler would end one actor and leave its process looking healthy.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    if let Err(problem) = run(role, ClusterDir(dir)) {
        tracing::error!("{problem:#}");
    }
    ExitCode::FAILURE
}

fn join_cluster(dir: &ClusterDir, name: Name, address: Option<Address>) -> Result<()> {
    let ticket = joining::Ticket::parse(&std::io::read_to_string(std::io::stdin())?)?;
    actix::System::new().block_on(joining::join(dir, ticket, name, address))
}

fn run(role: Role, dir: ClusterDir) -> Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    if role == Role::Supervisor {
        // It may be told to reload as soon as it holds its lock.
        SigSet::from(Signal::SIGHUP).thread_block()?;
    }
    let lock = roles::claim(&dir, &role)?;
    match &role {
        Role::Supervisor => return supervisor::run(&dir),
        Role::Nats => return nats::exec(&dir, &lock),
        _ => {}
    }
    if role.node().is_none() {
        roles::raise_file_limit()?;
    }
    let system = actix::System::new();
    system.block_on(start_actors(role, dir))?;
    Ok(system.run_with_code().map(drop)?)
}

async fn start_actors(role: Role, dir: ClusterDir) -> Result<()> {
    if role == Role::Gateway {
        return muster_bus::gateway::run(&dir).await;
    }
    let credential = Seat::load(&dir)?.for_daemon(&role)?;
    let bus = Bus::connect(&credential).await?;
    match role {
        Role::Scheduler => muster_scheduler::start(bus, dir).await,
        Role::Accounting => muster_accounting::start(bus, &dir, &credential.site).await,
        Role::Web => muster_web::start(bus, dir).await,
        Role::Node(name) => start_node(bus, dir, name).await,
        other => bail!("musterd cannot be a {}", other.kind()),
    }
}

/// The node, step and profiler actors share a process, and are given each other's channels.
async fn start_node(bus: Bus, dir: ClusterDir, name: Name) -> Result<()> {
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
