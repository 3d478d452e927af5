//! `muster federate`.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster::{locate, say, sites};
use muster_bus::{client::Client, seat::Seat, stored};
use muster_host::roles::{self, Running};
use muster_schemas::{
    api::federation::{InviteSite, JoinSite, SiteView, Unlink},
    directory::{ClusterDir, Role},
    hosts::Address,
    ids::Name,
    text::{duration, timestamp},
};

use super::{existing, up};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Print a token with which one other site links to this one
    Invite {
        dir: Option<PathBuf>,
        /// Where other sites reach this one; it is remembered [default: two ports above the cluster's own, or loopback]
        #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = address)]
        listen: Option<Address>,
        /// How long it can be used: minutes, or [days-]hours:minutes:seconds
        #[arg(long, value_name = "TIME", default_value = "1:00:00", value_parser = duration::parse_seconds)]
        expires: u64,
    },
    /// Link this site to the one that made the token; this one needs only outgoing connections
    Join {
        /// What `muster federate invite` printed, or - to read that from standard input
        token: String,
        dir: Option<PathBuf>,
    },
    /// End all of this site's links
    Leave {
        dir: Option<PathBuf>,
        /// Even while it shares jobs with other sites
        #[arg(long)]
        force: bool,
    },
    /// End the link to one site, such as one that is gone for good
    Remove {
        site: String,
        dir: Option<PathBuf>,
        /// Even while this site shares jobs with it
        #[arg(long)]
        force: bool,
    },
    /// List the sites, and whether each answers
    List { dir: Option<PathBuf> },
}

/// Its usual port is not the one at which hosts join.
fn address(text: &str) -> Result<Address, String> {
    let address: Address = text.parse()?;
    let has_port = text.ends_with(&format!(":{}", address.port)) && address.host != text;
    Ok(if has_port { address } else { address.for_sites() })
}

pub fn run(verb: Verb) -> Result<()> {
    match verb {
        Verb::Invite { dir, listen, expires } => invite(&existing(dir)?, listen, expires),
        Verb::Join { token, dir } => join(&existing(dir)?, token),
        Verb::Leave { dir, force } => unlink(&existing(dir)?, None, force),
        Verb::Remove { site, dir, force } => unlink(&existing(dir)?, Some(site.to_lowercase().into()), force),
        Verb::List { dir } => list(&existing(dir)?),
    }
}

/// Has the federation's two processes run for the work. They stay unless it fails at a site that had none.
fn with_daemons<T>(dir: &ClusterDir, work: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
    let _turn = up::take_turn(dir)?;
    let (seat, mut client) = (Seat::load(dir)?, locate::connect_to(dir)?);
    ensure!(seat.is_head(), "the links to other sites are on the head, {}: run this there", seat.endpoint.address.host);
    let is_new = !dir.state(ClusterDir::FEDERATION).exists();
    if is_new {
        stored::save(dir, ClusterDir::FEDERATION, &BTreeMap::<String, ()>::new())?;
    }
    let result = up::start(&seat, &muster_host::config::load(dir)?).and_then(|()| work(&mut client));
    if is_new && result.is_err() && sites::all(&mut client)?.federation.is_empty() {
        stop_daemons(dir)?;
    }
    result
}

fn stop_daemons(dir: &ClusterDir) -> Result<()> {
    std::fs::remove_file(dir.state(ClusterDir::FEDERATION))?;
    roles::reload(dir, &Role::Supervisor);
    Role::OF_FEDERATION.iter().filter_map(|role| Running::find(dir, role)).for_each(Running::stop);
    Ok(())
}

fn invite(dir: &ClusterDir, listen: Option<Address>, expires: u64) -> Result<()> {
    ensure!(expires > 0, "--expires must be at least a second");
    listen.iter().try_for_each(up::check_can_listen)?;
    let life_seconds = expires.try_into().unwrap_or(u32::MAX);
    let call = InviteSite { token: crate::slurm::submit::new_token()?, listen, life_seconds };
    let invited = with_daemons(dir, |client| Ok(client.call(&call)?))?;
    let (address, until) = (invited.address, timestamp::format(invited.expires, &jiff::tz::TimeZone::system()));
    if address.host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback()) {
        say!("muster: only clusters on this host can reach {address}; for others, give --listen");
    }
    say!("muster: give this to `muster federate join` at the other site before {until}, and keep it secret:");
    Ok(writeln!(std::io::stdout(), "{}", invited.text)?)
}

fn join(dir: &ClusterDir, mut text: String) -> Result<()> {
    if text == "-" {
        std::io::stdin().take(1 << 16).read_to_string(&mut text).context("cannot read the token")?;
    }
    let (site, known) = with_daemons(dir, |client| {
        let spinner = muster::progress::spinner("linking");
        spinner.enable_steady_tick(std::time::Duration::from_millis(200));
        Ok((client.call(&JoinSite { text })?, sites::all(client)?))
    })?;
    say!("muster: linked with {site}; the sites are {}", known.all.iter().map(|view| &view.member.name).join(", "));
    Ok(())
}

fn unlink(dir: &ClusterDir, site: Option<Name>, force: bool) -> Result<()> {
    drop(up::take_turn(dir)?);
    ensure!(dir.state(ClusterDir::FEDERATION).exists(), "the cluster in {dir} is in no federation");
    let untold = with_daemons(dir, |client| {
        let is_cut_off = |view: &&SiteView| {
            site.as_ref().is_none_or(|site| *site == view.member.name || view.through.as_ref() == Some(site))
        };
        // The news of jobs that have just ended is on its way.
        let is_busy = |view: &SiteView| view.shared_jobs > 0 || (view.is_up && view.undelivered > 0);
        let mut known = sites::all(client)?;
        for _ in 0..20 {
            if known.all.iter().filter(is_cut_off).any(is_busy) {
                std::thread::sleep(std::time::Duration::from_millis(100));
                known = sites::all(client)?;
            }
        }
        if let Some(view) = known.all.iter().filter(is_cut_off).find(|view| is_busy(view) && !force) {
            let (name, count) = (&view.member.name, view.shared_jobs);
            anyhow::bail!(
                "this site shares {count} jobs with {name}: wait for them, or give up on their ends with --force"
            );
        }
        let direct = known.all.iter().skip(1).filter(|view| view.through.is_none());
        if site.is_none() && direct.clone().count() > 1 {
            let names = direct.map(|view| &view.member.name).join(", ");
            say!(
                "muster: warning: those of {names} that are linked only through this site will be cut off from each other"
            );
        }
        Ok(client.call(&Unlink { site: site.clone() })?)
    })?;
    for other in untold {
        say!(
            "muster: warning: {other} does not answer, and lists this site until `muster federate remove` is run there"
        );
    }
    match site {
        Some(site) => say!("muster: the link to {site} is ended"),
        None => stop_daemons(dir).map(|()| say!("muster: the cluster in {dir} has left its federation"))?,
    }
    Ok(())
}

fn list(dir: &ClusterDir) -> Result<()> {
    let (known, mut out) = (sites::all(&mut locate::connect_to(dir)?)?, std::io::stdout().lock());
    writeln!(out, "{:<16} {:>3} {:<7} {:<20} {:>6} FEATURES", "SITE", "ID", "STATE", "LINK", "SHARED")?;
    for (place, SiteView { member, is_up, through, shared_jobs, .. }) in known.all.iter().enumerate() {
        let link = through
            .as_ref()
            .map_or(if place == 0 { "this site" } else { "direct" }.into(), |relay| format!("through {relay}"));
        let (state, features) = (if *is_up { "up" } else { "silent" }, member.features.join(","));
        let line =
            format!("{:<16} {:>3} {state:<7} {link:<20} {shared_jobs:>6} {features}", member.name, member.number);
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}
