//! `muster up`.

use std::{
    fs::{self, File, Permissions},
    io::IsTerminal,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use muster::{locate, say, users};
use muster_bus::{
    client::{CallError, Client, Transport},
    identity::Authority,
    seat::{Endpoint, Seat},
};
use muster_host::{cgroups, files, roles};
use muster_schemas::{
    config::Config,
    directory::{ClusterDir, Role},
    hosts::Address,
};

use super::{
    configure::{self, Wishes},
    down,
    status::Health,
};

/// Recovery takes seconds even with a million jobs.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn run(dir: &ClusterDir, wishes: &Wishes, listen: Option<Address>) -> Result<()> {
    // Only the cluster's owner can look. Anybody else is told so below.
    let before = fs::read_dir(dir.state("")).is_ok().then(|| Endpoint::find(dir)).transpose()?.flatten();
    if let Some(joined) = before.as_ref().filter(|endpoint| endpoint.membership.is_some()) {
        ensure!(
            wishes.is_empty() && listen.is_none(),
            "this host has joined a cluster, which is configured on {}",
            joined.address.host
        );
        return resume(dir);
    }
    let listened = before.filter(|endpoint| endpoint.listens).map(|endpoint| endpoint.address);
    let is_moving = listen.is_some() && listen != listened;
    let listen = listen.or(listened);
    // A mistake must leave nothing behind, so this comes before the directory is made.
    let draft = configure::revise(dir, wishes)?.config;
    let endpoint = match listen {
        Some(address) => {
            Endpoint { site: draft.settings.cluster_name.clone(), address, listens: true, membership: None }
        }
        None => Endpoint::on_loopback(&draft.settings.cluster_name)?,
    };
    check_nodes(&Seat { dir: dir.clone(), endpoint: endpoint.clone(), roster: Default::default() }, &draft)?;
    if is_moving {
        check_can_listen(&endpoint.address)?;
    }
    if roles::holder(dir, &Role::Nats).is_none() {
        muster_host::nats::find()?;
    }
    let dir = &make_directories(dir)?;
    let turn = take_turn(dir)?;
    let revision = configure::revise(dir, wishes)?;
    let (config, site) = (&revision.config, &revision.config.settings.cluster_name);
    let mut found_running = roles::known(dir)?;
    found_running.retain(|role| roles::holder(dir, role).is_some());
    let was_running = found_running.iter().any(|role| !matches!(role, Role::Keeper(_)));
    let seat = Endpoint::find(dir)?.map(|_| Seat::load(dir)).transpose()?;
    let is_renamed = seat.as_ref().is_some_and(|seat| seat.endpoint.site != *site);
    // The hosts hold the address and credentials for the name.
    let has_hosts = seat.and_then(|seat| seat.roster.members).is_some_and(|members| members.version > 0);
    for (is_changed, what) in [(is_renamed, "ClusterName"), (is_moving, "--listen")] {
        ensure!(!is_changed || !was_running, "{what} can change only while the cluster is down");
        ensure!(!is_changed || !has_hosts, "{what} cannot change once a host has joined");
    }
    let is_federated = dir.state(ClusterDir::FEDERATION).exists();
    ensure!(
        !is_renamed || !is_federated,
        "other sites know this one by its ClusterName: `muster federate leave` comes first"
    );
    if !was_running {
        Authority::create_if_missing(dir)?;
        endpoint.save(dir)?;
    }
    let seat = &Seat::load(dir)?;
    revision.after.iter().try_for_each(|text| write_config(dir, text.as_bytes()))?;
    link_commands(dir)?;
    if let Err(problem) = start(seat, config) {
        revision.before.iter().filter(|_| revision.after.is_some()).try_for_each(|before| write_config(dir, before))?;
        // A controller that waits for the other two must stay up for them.
        if !was_running && !seat.is_replicated() {
            // A keeper may hold tasks or their results, unless it is new and no scheduler came up to give it any.
            let scheduler_failed = dir.failure_mark(&Role::Scheduler).exists();
            let is_unused = |keeper: &Role| scheduler_failed && !found_running.contains(keeper);
            down::stop_daemons(dir, |role| !matches!(role, Role::Keeper(_)) || is_unused(role))?;
            // Another cluster has taken the port since it was chosen.
            if !endpoint.listens && std::net::TcpListener::bind(endpoint.address.to_string()).is_err() {
                drop(turn);
                return run(dir, wishes, None);
            }
        }
        return Err(problem);
    }
    let nodes = seat.roles(config).iter().filter_map(Role::node).count();
    say!("muster: {nodes} {} up in {dir}", if nodes == 1 { "node" } else { "nodes" });
    if is_moving {
        say!("muster: listening on {}; `muster invite` prints the command that joins a host", endpoint.address);
    }
    Ok(())
}

/// Starts a joined host's daemons. They stay if the controllers are away, and connect when those return.
pub fn resume(dir: &ClusterDir) -> Result<()> {
    let _turn = take_turn(dir)?;
    let seat = Seat::load(dir)?;
    link_commands(dir)?;
    start(&seat, &muster_host::config::load(dir)?)?;
    let name = seat.endpoint.membership.map(|host| host.name).unwrap_or_default();
    say!("muster: {name} is up in {dir}, as part of the cluster {} at {}", seat.endpoint.site, seat.endpoint.address);
    Ok(())
}

fn check_nodes(seat: &Seat, config: &Config) -> Result<()> {
    let elsewhere = config.nodes.iter().find(|node| !node.address.is_empty() && !node.is_on_head());
    if let Some(node) = elsewhere.filter(|_| !seat.endpoint.listens) {
        bail!("the node {} has the NodeAddr {}, and other hosts can join only with --listen", node.name, node.address);
    }
    let most = configure::MAX_LOCAL_NODES;
    ensure!(
        seat.roles(config).iter().filter_map(Role::node).count() <= most,
        "this host can run at most {most} nodes; with --listen, others can join"
    );
    Ok(())
}

/// A port that is in use may be this cluster's own, and else the server says so.
pub fn check_can_listen(address: &Address) -> Result<()> {
    std::net::TcpListener::bind((address.host.as_str(), 0))
        .map(drop)
        .with_context(|| format!("cannot listen on {}, which must be an address of this host", address.host))
}

/// One `up` or `down` at a time.
pub fn take_turn(dir: &ClusterDir) -> Result<File> {
    let owner = fs::metadata(dir.private_run()).with_context(|| format!("no cluster has run in {dir}"))?.uid();
    ensure!(
        owner == users::me().0,
        "the cluster in {dir} is run by {}",
        users::name_of(muster_schemas::ids::Uid(owner))
    );
    let turn = File::create(dir.private_run().join("turn"))?;
    turn.lock()?;
    Ok(turn)
}

/// Returns the directory's real name.
pub fn make_directories(dir: &ClusterDir) -> Result<ClusterDir> {
    fill(dir).and_then(|()| Ok(ClusterDir(dir.0.canonicalize()?))).with_context(|| format!("cannot set up {dir}"))
}

fn fill(dir: &ClusterDir) -> Result<()> {
    dir.0.parent().into_iter().try_for_each(fs::create_dir_all)?;
    // An empty directory, as `mktemp -d` makes it, is opened to the users whom root's cluster serves.
    if users::me().0 == 0 && fs::read_dir(&dir.0).is_ok_and(|mut entries| entries.next().is_none()) {
        fs::set_permissions(&dir.0, Permissions::from_mode(0o755))?;
    }
    for (names, mode) in [(&ClusterDir::PUBLIC[..], 0o755), (&ClusterDir::PRIVATE[..], 0o700)] {
        names.iter().try_for_each(|name| files::make_directory(&dir.0.join(name), mode))?;
    }
    Ok(())
}

fn write_config(dir: &ClusterDir, text: &[u8]) -> Result<()> {
    files::write_durably(&dir.config(), &[text])?;
    Ok(fs::set_permissions(dir.config(), Permissions::from_mode(0o644))?)
}

pub fn link_commands(dir: &ClusterDir) -> Result<()> {
    let (client, slurm) = (std::env::current_exe()?, crate::commands().map(|(name, _)| *name));
    let links =
        slurm.chain(["muster"]).map(|name| (name, client.clone())).chain([("sh5util", roles::sibling("sh5util")?)]);
    for (name, target) in links {
        // A running job may call it at any moment, so it is replaced and never missing.
        let (link, new) = (dir.commands().join(name), dir.commands().join(".new"));
        if fs::read_link(&link).ok() != Some(target.clone()) {
            let _ = fs::remove_file(&new);
            symlink(target, &new).and_then(|()| fs::rename(new, link))?;
        }
    }
    Ok(())
}

pub fn start(seat: &Seat, config: &Config) -> Result<()> {
    let (dir, wanted) = (&seat.dir, seat.roles(config));
    wanted.iter().for_each(|role| drop(fs::remove_file(dir.failure_mark(role))));
    cgroups::leave_room_for_jobs();
    let (begun, mut supervisor, mut is_configured, mut has_spoken) = (Instant::now(), None, !seat.is_head(), false);
    loop {
        if supervisor.is_none() && roles::holder(dir, &Role::Supervisor).is_none() {
            roles::join_daemons(dir);
            supervisor = Some(roles::spawn(dir, &Role::Supervisor)?);
        }
        if supervisor.as_mut().is_some_and(|child| !matches!(child.try_wait(), Ok(None))) {
            bail!(failure_of(dir, &Role::Supervisor));
        }
        if let Some(role) = wanted.iter().find(|role| dir.failure_mark(role).exists()) {
            bail!(failure_of(dir, role));
        }
        is_configured = is_configured || reconfigure(dir)?;
        let problems = if is_configured {
            Health::of_host(dir, Duration::from_millis(500), &wanted)
        } else {
            vec!["the scheduler does not answer".into()]
        };
        let Some(problem) = problems.first() else { return Ok(()) };
        ensure!(begun.elapsed() < PATIENCE, "{problem}; the logs are in {}", dir.0.join("log").display());
        if begun.elapsed() > Duration::from_secs(3)
            && std::io::stderr().is_terminal()
            && !std::mem::replace(&mut has_spoken, true)
        {
            say!("muster: still waiting: {problem}");
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Has a scheduler that was already running read the file. Says whether it answered.
fn reconfigure(dir: &ClusterDir) -> Result<bool> {
    let Ok(mut client) = Client::connect(dir, Transport::Gateway, Duration::ZERO) else { return Ok(false) };
    roles::reload(dir, &Role::Supervisor);
    match client.call_until(&locate::reconfiguration(dir)?, Some(Instant::now() + Duration::from_millis(500))) {
        Err(CallError::Refused(refusal)) => Err(refusal.into()),
        answer => Ok(matches!(answer, Ok(Some(())))),
    }
}

pub fn failure_of(dir: &ClusterDir, role: &Role) -> String {
    let log = fs::read_to_string(dir.log(role)).unwrap_or_default();
    let cause =
        log.lines().rev().take(20).find_map(|line| ["ERROR ", "[FTL] "].iter().find_map(|mark| line.split_once(mark)));
    let cause = cause.map(|(_, cause)| cause).or(log.lines().last()).unwrap_or("it wrote no log");
    format!("the {role} cannot start: {cause}\nits log is {}", dir.log(role).display())
}
