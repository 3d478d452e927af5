//! `muster invite`, `join`, `revoke` and `hosts`.

use std::{
    io::{Read, Write},
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{locate, say};
use muster_bus::{client::CallError, joining::Ticket, seat::Seat};
use muster_host::{machine, roles};
use muster_schemas::{
    api::{
        Refusal,
        hosts::{Invite, ListHosts, Revoke},
    },
    directory::ClusterDir,
    hosts::{Address, Duty},
    ids::Name,
    text::{duration, hostlist, timestamp},
};

use super::up;

#[derive(clap::Args)]
pub struct Inviting {
    /// The hosts, such as gpu[01-16], each of which may join once [default: one host, under its own name]
    names: Option<String>,
    /// What they are: compute, login, standby, or several with commas
    #[arg(long = "as", value_name = "DUTY", value_delimiter = ',', default_value = "compute", value_parser = duty)]
    duties: Vec<Duty>,
    /// How long it can be used: 30m, 2h or 7d; or as Slurm writes a time limit
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = seconds)]
    expires: u64,
}

#[derive(clap::Args)]
pub struct Joining {
    /// What `muster invite` printed, or - to read that from standard input
    invitation: String,
    pub dir: Option<PathBuf>,
    /// This host's name in the cluster [default: the one invited, or its own]
    #[arg(long)]
    name: Option<String>,
    /// For a standby: its own address, as the other hosts reach it
    #[arg(long, value_name = "ADDRESS[:PORT]")]
    listen: Option<Address>,
}

fn duty(text: &str) -> Result<Duty, &'static str> {
    let found = Duty::ALL.into_iter().find(|duty| duty.name().eq_ignore_ascii_case(text));
    found.ok_or("it can be compute, login or standby")
}

fn seconds(text: &str) -> Result<u64, &'static str> {
    let in_unit = |(unit, seconds)| Some(u64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?) * seconds);
    let counted = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)].into_iter().find_map(in_unit);
    counted.or_else(|| duration::parse_seconds(text).ok()).ok_or("write it like 30m, 2h, 7d or 1:30:00")
}

fn for_controllers<T>(answer: Result<T, CallError>) -> Result<T> {
    match answer {
        Err(denial @ CallError::Refused(Refusal::Denied)) => {
            bail!("{denial}: this is for the user who runs the cluster, on a controller")
        }
        other => Ok(other?),
    }
}

pub fn invite(Inviting { names, duties, expires }: Inviting) -> Result<()> {
    let names: Vec<Name> = names.map(|list| hostlist::expand(&list)).transpose()?.unwrap_or_default();
    ensure!(expires > 0, "--expires must be at least a second");
    let listen = if duties.contains(&Duty::Standby) { " --listen ADDRESS" } else { "" };
    let life_seconds = expires.try_into().unwrap_or(u32::MAX);
    let call = Invite { token: crate::slurm::submit::new_token()?, names, duties, life_seconds };
    let invited = for_controllers(locate::connect()?.call(&call))?;
    let until = timestamp::format(invited.expires, &jiff::tz::TimeZone::system());
    say!(
        "muster: run this{} on each new host before {until}, and keep it secret:",
        if listen.is_empty() { String::new() } else { format!(", with{listen} added,") }
    );
    Ok(writeln!(std::io::stdout(), "muster join {}", invited.text)?)
}

pub fn join(dir: &ClusterDir, Joining { mut invitation, name, listen, .. }: Joining) -> Result<()> {
    if invitation == "-" {
        std::io::stdin().take(1 << 16).read_to_string(&mut invitation).context("cannot read the invitation")?;
    }
    let ticket = Ticket::parse(&invitation)?;
    ensure!(ticket.is_for_standby || listen.is_none(), "--listen is only for a host that was invited as a standby");
    ensure!(!ticket.is_for_standby || listen.is_some(), "a standby needs --listen with its own address");
    if let Some(address) = &listen {
        up::check_can_listen(address)?;
        muster_host::nats::find()?;
    }
    let is_head = Seat::load(dir).map_or(dir.config().exists(), |seat| seat.is_head());
    ensure!(!is_head, "{dir} holds a cluster of its own: name another directory");
    let dir = &up::make_directories(dir)?;
    let turn = up::take_turn(dir)?;
    let is_running = roles::known(dir)?.iter().any(|role| roles::holder(dir, role).is_some());
    ensure!(!is_running, "this host has joined already: `muster down` comes before joining again");

    // The client has no TLS.
    let mut daemon = Command::new(roles::sibling("musterd")?);
    let name = name.or(ticket.name.map(|name| name.to_string())).unwrap_or_else(machine::host_name);
    daemon.arg(&dir.0).arg(format!("--join={name}")).args(listen.map(|address| format!("--listen={address}")));
    let mut child = daemon.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().context("cannot run musterd")?;
    child.stdin.take().context("musterd has no input")?.write_all(invitation.as_bytes())?;
    let ended = child.wait_with_output()?;
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim_end());
    drop(turn);
    up::resume(dir)
}

pub fn revoke(names: Option<String>, invitations: bool) -> Result<()> {
    let (hosts, mut client) = (names.map(|list| hostlist::expand(&list)).transpose()?, locate::connect()?);
    let (hosts, joined) = (hosts.unwrap_or_default(), for_controllers(client.call(&ListHosts {}))?);
    for name in &hosts {
        let (_, host) = joined
            .iter()
            .find(|(known, _)| known == name)
            .with_context(|| format!("no host called {name} has joined"))?;
        if host.duties.contains(&Duty::Standby) {
            say!("muster: warning: {name} has the cluster's keys, which this does not take back");
        }
    }
    let keys = for_controllers(client.call(&Revoke { hosts, invitations }))?;
    // The gateway tells the server right after it has written the roster.
    let (dir, deadline) = (locate::cluster(), Instant::now() + Duration::from_secs(30));
    let is_known = |seat: Seat| {
        seat.roster.members.is_none_or(|members| keys.iter().all(|key| members.revoked_keys.contains(key)))
    };
    while !Seat::load(&dir).map_or(true, is_known) {
        ensure!(
            Instant::now() < deadline,
            "the revocation is recorded, but this host's server has not heard of it yet"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

pub fn list() -> Result<()> {
    let (hosts, zone) = (for_controllers(locate::connect()?.call(&ListHosts {}))?, jiff::tz::TimeZone::system());
    let mut out = std::io::stdout().lock();
    writeln!(out, "{:<20} {:<22} {:<20} ADDRESS", "HOST", "DUTIES", "JOINED")?;
    for (name, host) in hosts {
        let duties = host.duties.iter().map(|duty| duty.name()).join(",");
        let address = host.facts.address.map_or("-".into(), |address| address.to_string());
        writeln!(out, "{name:<20} {duties:<22} {:<20} {address}", timestamp::format(host.joined, &zone))?;
    }
    Ok(())
}
