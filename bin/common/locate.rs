//! Which cluster a command talks to, and how.

use std::{env, path::PathBuf, sync::OnceLock, time::Duration};

use anyhow::{Result, bail};
use muster_bus::{
    client::{Client, Transport},
    seat::Seat,
};
use muster_schemas::{
    api::scheduler::Reconfigure,
    directory::{self, ClusterDir},
    environment::WORKING_CLUSTER,
    ids::Name,
};

const SYSTEM_DIR: &str = "/var/lib/muster";

static AIM: OnceLock<(Option<Name>, bool)> = OnceLock::new();

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Where this user's cluster goes when no directory is named.
pub fn own_default() -> ClusterDir {
    let state = variable("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
    ClusterDir(
        state.filter(|_| !nix::unistd::geteuid().is_root()).map_or(SYSTEM_DIR.into(), |state| state.join("muster")),
    )
}

/// The cluster that `muster env` or a job has pointed to.
pub fn from_environment() -> Option<ClusterDir> {
    variable("SLURM_CONF")
        .and_then(|path| ClusterDir::of_config(&path))
        .or_else(|| variable(directory::VARIABLE).map(ClusterDir))
}

/// That one, or else the user's own, or else the machine's.
pub fn cluster() -> ClusterDir {
    from_environment().unwrap_or_else(|| {
        let defaults = [own_default(), ClusterDir(SYSTEM_DIR.into())];
        defaults.into_iter().find(|dir| dir.run().join(ClusterDir::GATEWAY_SOCKET).exists()).unwrap_or_else(own_default)
    })
}

pub fn connect_to(dir: &ClusterDir) -> Result<Client> {
    let transport = match env::var("MUSTER_TRANSPORT").unwrap_or_default().as_str() {
        "" | "gateway" => Transport::Gateway,
        "nats" => Transport::Direct,
        other => bail!("MUSTER_TRANSPORT is \"{other}\"; it can be gateway or nats"),
    };
    // Inside a job there is certainly a cluster, and the script must outlast its outage.
    let grace = Duration::from_secs(if variable(directory::VARIABLE).is_some() { 600 } else { 3 });
    Ok(Client::connect(dir, transport, grace)?)
}

/// To the site that the command is aimed at.
pub fn connect() -> Result<Client> {
    let mut client = connect_to(&cluster())?;
    let inherited = || (env::var(WORKING_CLUSTER).ok().filter(|site| !site.is_empty()).map(Name::from), false);
    (client.site, client.outlasts_outages) = AIM.get().cloned().unwrap_or_else(inherited);
    Ok(client)
}

/// The command's further connections go where this one does.
pub fn aim_like(client: &Client) {
    AIM.get_or_init(|| (client.site.clone(), client.outlasts_outages));
}

/// A scheduler on the head reads `slurm.conf` itself. Where it may be on a standby, the head sends what the file says.
pub fn reconfiguration(dir: &ClusterDir) -> Result<Reconfigure> {
    let is_sent = Seat::load(dir).is_ok_and(|seat| seat.is_head() && seat.is_replicated());
    Ok(Reconfigure { config: is_sent.then(|| muster_host::config::load(dir)).transpose()?.map(Into::into) })
}

pub fn reconfigure() -> Result<()> {
    let dir = cluster();
    connect()?.call(&reconfiguration(&dir)?)?;
    muster_host::roles::reload(&dir, &directory::Role::Supervisor);
    Ok(())
}
