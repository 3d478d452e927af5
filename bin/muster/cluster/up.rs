//! `muster up`.

use std::{
    fs::{self, File, Permissions},
    io::IsTerminal,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use muster::{say, users};
use muster_bus::{
    client::{CallError, Client, Transport},
    identity::{Authority, Endpoint},
};
use muster_host::{cgroups, files, roles};
use muster_schemas::{
    api::scheduler::Reconfigure,
    config::Config,
    directory::{ClusterDir, Role},
};

use super::{
    configure::{self, Wishes},
    down,
    status::Health,
};

/// Recovery takes seconds even with a million jobs.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn run(dir: &ClusterDir, wishes: &Wishes) -> Result<()> {
    // A mistake must leave nothing behind, so this comes before the directory is made.
    configure::revise(dir, wishes)?;
    make_directories(dir).with_context(|| format!("cannot set up {dir}"))?;
    let dir = &ClusterDir(dir.0.canonicalize()?);
    let _turn = take_turn(dir)?;
    let revision = configure::revise(dir, wishes)?;
    let (config, site) = (&revision.config, &revision.config.settings.cluster_name);
    let mut found_running = roles::known(dir)?;
    found_running.retain(|role| roles::holder(dir, role).is_some());
    let was_running = found_running.iter().any(|role| !matches!(role, Role::Keeper(_)));
    if was_running {
        ensure!(Endpoint::load(dir)?.site == *site, "ClusterName can change only while the cluster is down");
    } else {
        Authority::create_if_missing(dir)?;
        Endpoint::choose(dir, site)?;
    }
    revision.after.iter().try_for_each(|text| write_config(dir, text.as_bytes()))?;
    link_commands(dir)?;
    if let Err(problem) = start(dir, config) {
        revision.before.iter().filter(|_| revision.after.is_some()).try_for_each(|before| write_config(dir, before))?;
        if !was_running {
            // A keeper may hold tasks or their results, unless it is new and no scheduler came up to give it any.
            let scheduler_failed = dir.failure_mark(&Role::Scheduler).exists();
            let is_unused = |keeper: &Role| scheduler_failed && !found_running.contains(keeper);
            down::stop_daemons(dir, |role| !matches!(role, Role::Keeper(_)) || is_unused(role))?;
        }
        return Err(problem);
    }
    let nodes = config.nodes.len();
    say!("muster: {nodes} {} up in {dir}", if nodes == 1 { "node" } else { "nodes" });
    Ok(())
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

fn make_directories(dir: &ClusterDir) -> Result<()> {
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

fn link_commands(dir: &ClusterDir) -> Result<()> {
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

fn start(dir: &ClusterDir, config: &Config) -> Result<()> {
    let wanted = Role::supervised(config);
    wanted.iter().for_each(|role| drop(fs::remove_file(dir.failure_mark(role))));
    cgroups::leave_room_for_jobs();
    let (begun, mut supervisor, mut is_configured, mut has_spoken) = (Instant::now(), None, false, false);
    loop {
        if supervisor.is_none() && roles::holder(dir, &Role::Supervisor).is_none() {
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
            Health::check(dir, Duration::from_millis(500)).problems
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
    match client.call_until(&Reconfigure {}, Some(Instant::now() + Duration::from_millis(500))) {
        Err(CallError::Refused(refusal)) => Err(refusal.into()),
        answer => Ok(matches!(answer, Ok(Some(())))),
    }
}

fn failure_of(dir: &ClusterDir, role: &Role) -> String {
    let log = fs::read_to_string(dir.log(role)).unwrap_or_default();
    let cause =
        log.lines().rev().take(20).find_map(|line| ["ERROR ", "[FTL] "].iter().find_map(|mark| line.split_once(mark)));
    let cause = cause.map(|(_, cause)| cause).or(log.lines().last()).unwrap_or("it wrote no log");
    format!("the {role} cannot start: {cause}\nits log is {}", dir.log(role).display())
}
