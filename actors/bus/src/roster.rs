//! A gateway keeps its host up with the roster: where the controllers are, whom they refuse, and which nodes there are.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use anyhow::Result;
use muster_host::{config, files, machine, roles};
use muster_schemas::{
    api::{hosts::GetRoster, scheduler::Reconfigure},
    directory::Role,
    hosts::{CONTROLLERS, Members},
    ids::Uid,
};
use tracing::{info, warn};

use crate::{Bus, identity::Authority, seat::Seat, stored};

/// A controller's bounds how long a revoked host stays connected.
const CONTROLLER_PERIOD: Duration = Duration::from_millis(500);
const HOST_PERIOD: Duration = Duration::from_secs(20);

/// Writes the roster, and on a joined host the `slurm.conf` by which commands and daemons find the cluster.
pub(crate) fn keep(seat: &Seat) -> Result<()> {
    stored::save(&seat.dir, Seat::ROSTER, &seat.roster)?;
    let Some(host) = &seat.endpoint.membership else { return Ok(()) };
    let profiles = seat.roster.profile_dir.iter().map(|path| format!("ProfileHDF5Dir=\"{}\"\n", path.display()));
    let text = format!(
        "# Written by Muster. The cluster's configuration is on {}.\nClusterName={}\n{}NodeName={}\n",
        seat.endpoint.address.host,
        seat.endpoint.site,
        profiles.collect::<String>(),
        host.name
    );
    files::write_durably(&seat.dir.config(), &[text.as_bytes()])?;
    Ok(fs::set_permissions(seat.dir.config(), fs::Permissions::from_mode(0o644))?)
}

pub(crate) async fn follow(bus: Bus, mut seat: Seat) {
    let period = if seat.place().is_some() { CONTROLLER_PERIOD } else { HOST_PERIOD };
    // An earlier gateway may have died between hearing the roster and acting on it.
    let (mut is_settled, mut last_complaint) = (false, String::new());
    let mut revoked = 0;
    loop {
        is_settled &= !refresh(&bus, &mut seat).await;
        if !is_settled {
            match settle(&bus, &seat, &mut revoked).await.map_err(|problem| format!("{problem:#}")) {
                Ok(()) => is_settled = true,
                Err(problem) if problem == last_complaint => {}
                Err(problem) => {
                    warn!("cannot act on the roster: {problem}");
                    last_complaint = problem;
                }
            }
        }
        tokio::time::sleep(period).await;
    }
}

/// Says whether it has changed.
async fn refresh(bus: &Bus, seat: &mut Seat) -> bool {
    let guest = seat.endpoint.membership.as_ref().filter(|_| seat.place().is_none()).map(|host| host.guest);
    let is_ready = seat.controllers().len() == CONTROLLERS && roles::holder(&seat.dir, &Role::Nats).is_some();
    let call = GetRoster {
        known: seat.roster.members.as_ref().map(|members| members.version),
        ready: seat.place().filter(|_| is_ready),
    };
    let caller = guest.unwrap_or(Uid(machine::own_uid()));
    let Some(Ok(mut roster)) = bus.ask(caller, &call, Duration::from_secs(2)).await else { return false };
    roster.members = roster.members.or_else(|| seat.roster.members.clone());
    std::mem::replace(&mut seat.roster, roster) != seat.roster
}

/// `revoked` is how many keys the server has been told of.
async fn settle(bus: &Bus, seat: &Seat, revoked: &mut usize) -> Result<()> {
    keep(seat)?;
    let count = seat.roster.members.as_ref().map_or(0, |members| members.revoked_keys.len());
    // A server that starts later reads the roster itself.
    if count != *revoked && roles::holder(&seat.dir, &Role::Nats).is_some() {
        Authority::of(seat.clone())?.write_server_config()?;
        roles::reload(&seat.dir, &Role::Nats);
    }
    *revoked = count;
    roles::reload(&seat.dir, &Role::Supervisor);
    match &seat.roster.members {
        Some(members) if seat.is_head() && !members.nodes.is_empty() => define_nodes(bus, seat, members).await,
        _ => Ok(()),
    }
}

/// Every compute host has a line in `slurm.conf`. One that the site has not written is added as the host measured itself.
async fn define_nodes(bus: &Bus, seat: &Seat, members: &Members) -> Result<()> {
    let mut missing = members.nodes.clone();
    config::load(&seat.dir)?.nodes.iter().for_each(|node| _ = missing.remove(&node.name));
    if !missing.is_empty() {
        let mut text = config::read_file(&seat.dir.config())?;
        text.extend((!text.ends_with(b"\n")).then_some(b'\n'));
        for (name, (cpus, memory_mb)) in &missing {
            info!("adding the node {name} to slurm.conf");
            text.extend(format!("NodeName={name} CPUs={cpus} RealMemory={memory_mb}\n").bytes());
        }
        let permissions = fs::metadata(seat.dir.config())?.permissions();
        files::write_durably(&seat.dir.config(), &[&text])?;
        fs::set_permissions(seat.dir.config(), permissions)?;
    }
    let call = Reconfigure { config: Some(config::load(&seat.dir)?.into()) };
    Ok(bus.call_as(Uid(machine::own_uid()), &call, Duration::from_secs(5)).await?)
}
