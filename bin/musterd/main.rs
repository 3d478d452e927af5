//! `musterd ROLE DIR`: one of a cluster's daemons, but for accounting and the nodes.

mod daemon;
mod nats;
mod supervisor;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, bail};
use clap::Parser;
use muster_bus::{Bus, joining, seat::Seat};
use muster_host::roles;
use muster_schemas::{
    directory::{ClusterDir, Role},
    hosts::Address,
    ids::Name,
};
use nix::sys::signal::{SigSet, Signal};

/// One of a Muster cluster's daemons. `muster up` starts them.
#[derive(Parser)]
#[command(version, allow_missing_positional = true)]
struct Arguments {
    /// supervisor, nats, gateway, scheduler, web, links or federation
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
    let Arguments { role, dir, join, listen } = Arguments::parse();
    let Some(role) = role else {
        let joined = join_cluster(&ClusterDir(dir), join.unwrap_or_default().into(), listen);
        return ExitCode::from(u8::from(joined.inspect_err(|problem| eprintln!("{problem:#}")).is_err()));
    };
    if role == Role::Supervisor {
        // It may be told to reload as soon as it holds its lock.
        let _ = SigSet::from(Signal::SIGHUP).thread_block();
    }
    let dir = ClusterDir(dir);
    daemon::run(&role, &dir, |lock| match role {
        Role::Supervisor => supervisor::run(&dir),
        Role::Nats => nats::exec(&nats::prepare(&dir)?, lock),
        Role::Links => nats::exec(&muster_federation::server::prepare(&dir)?, lock),
        _ => daemon::act(start_actors(role.clone(), dir.clone())),
    })
}

fn join_cluster(dir: &ClusterDir, name: Name, address: Option<Address>) -> Result<()> {
    let ticket = joining::Ticket::parse(&std::io::read_to_string(std::io::stdin())?)?;
    actix::System::new().block_on(joining::join(dir, ticket, name, address))
}

async fn start_actors(role: Role, dir: ClusterDir) -> Result<()> {
    roles::raise_file_limit()?;
    if role == Role::Gateway {
        return muster_bus::gateway::run(&dir).await;
    }
    let credential = Seat::load(&dir)?.for_daemon(&role)?;
    let bus = Bus::connect(&credential).await?;
    match role {
        Role::Scheduler => muster_scheduler::start(bus, dir).await,
        Role::Web => muster_web::start(bus, dir).await,
        Role::Federation => muster_federation::start(bus, dir, &credential.site).await,
        other => bail!("musterd cannot be a {}", other.kind()),
    }
}
