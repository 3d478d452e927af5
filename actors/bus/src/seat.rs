//! This host's part in its cluster: alone, the head of a network, or joined to one.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, ToSocketAddrs, UdpSocket},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use anyhow::{Context, Result};
use muster_host::machine;
use muster_schemas::{
    config::Config,
    directory::{ClusterDir, Role},
    hosts::{Address, CONTROLLERS, Duty, Roster},
    ids::{Name, Uid},
};
use serde::{Deserialize, Serialize};

use crate::{identity::Credential, stored};

/// What `muster up` or `muster join` settles, and the daemons only read.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub site: String,
    /// The head's server.
    pub address: Address,
    /// Other hosts may join, and every connection is TLS.
    pub listens: bool,
    /// Unset on the head.
    pub membership: Option<Membership>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    pub name: Name,
    pub guest: Uid,
    pub duties: Vec<Duty>,
    pub jwt: String,
    /// Of its own key, and of the one that it lends to its users.
    pub seeds: [String; 2],
    /// A standby's.
    pub address: Option<Address>,
}

impl Endpoint {
    const FILE: &str = "endpoint";

    pub fn find(dir: &ClusterDir) -> Result<Option<Self>> {
        stored::find(dir, Self::FILE)
    }

    pub fn save(&self, dir: &ClusterDir) -> Result<()> {
        stored::save(dir, Self::FILE, self)
    }

    pub fn on_loopback(site: &str) -> Result<Self> {
        // Root takes a privileged port, so that no user can pose as the server while it restarts.
        let privileged = nix::unistd::geteuid().is_root().then(|| free_address_in(640..990).ok()).flatten();
        let address = privileged.map_or_else(free_address, Ok)?;
        Ok(Self { site: site.into(), address, listens: false, membership: None })
    }
}

/// On loopback, with a port below those that the kernel hands to clients.
pub fn free_address() -> Result<Address> {
    free_address_in(10_000..32_000)
}

fn free_address_in(ports: std::ops::Range<u16>) -> Result<Address> {
    // Until this process ends, the UDP port of that number tells another `muster up` that it is spoken for.
    let is_free = |port: &u16| {
        let address = (Ipv4Addr::LOCALHOST, *port);
        let reservation = UdpSocket::bind(address).and_then(|held| std::net::TcpListener::bind(address).map(|_| held));
        reservation.map(std::mem::forget).is_ok()
    };
    let port =
        (0..200).map(|_| fastrand::u16(ports.clone())).find(is_free).context("found no free port on loopback")?;
    Ok(Address { host: Ipv4Addr::LOCALHOST.to_string(), port })
}

/// In `run/`, for every user to read.
const OWN_ADDRESS: &str = "address";

/// The one by which this host reaches the head. Nothing, on loopback.
pub fn own_address(dir: &ClusterDir) -> Option<IpAddr> {
    fs::read_to_string(dir.run().join(OWN_ADDRESS)).ok()?.parse().ok()
}

#[derive(Clone)]
pub struct Seat {
    pub dir: ClusterDir,
    pub endpoint: Endpoint,
    /// As the gateway last heard it.
    pub roster: Roster,
}

impl Seat {
    pub const ROSTER: &str = "roster";
    /// The head's scheduler makes this when it has handed the journal to the three controllers.
    pub const REPLICATED: &str = "replicated";

    pub fn load(dir: &ClusterDir) -> Result<Self> {
        let (endpoint, roster) = (stored::load(dir, Endpoint::FILE)?, stored::find(dir, Self::ROSTER)?);
        Ok(Self { dir: dir.clone(), endpoint, roster: roster.unwrap_or_default() })
    }

    /// Connecting a datagram socket chooses its route, and sends nothing.
    pub(crate) fn note_own_address(&self) -> Result<()> {
        let head = self.endpoint.address.to_string().to_socket_addrs()?.next().context("the head has no address")?;
        let socket = UdpSocket::bind(if head.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        let address = socket.connect(head).and_then(|()| socket.local_addr())?.ip();
        if own_address(&self.dir) != Some(address) {
            let path = self.dir.run().join(OWN_ADDRESS);
            muster_host::files::write_durably(&path, &[address.to_string().as_bytes()])?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o644))?;
        }
        Ok(())
    }

    pub fn is_head(&self) -> bool {
        self.endpoint.membership.is_none()
    }

    pub fn controllers(&self) -> Vec<Address> {
        [&self.endpoint.address].into_iter().chain(&self.roster.standbys).cloned().collect()
    }

    /// Among the controllers. The head is first.
    pub fn place(&self) -> Option<usize> {
        let Some(membership) = &self.endpoint.membership else { return Some(0) };
        self.controllers().iter().position(|address| Some(address) == membership.address.as_ref())
    }

    pub fn is_replicated(&self) -> bool {
        if self.is_head() { self.dir.state(Self::REPLICATED).exists() } else { self.roster.is_replicated }
    }

    /// Its server is one of three. A standby's must be there before the head can hand the journal over.
    pub fn has_peers(&self) -> bool {
        let has_all = self.place().is_some() && self.controllers().len() == CONTROLLERS;
        if self.is_head() { self.is_replicated() } else { has_all }
    }

    pub fn journal_dir(&self) -> PathBuf {
        self.dir.state(if self.has_peers() { "replica" } else { "journal" })
    }

    /// A controller tries its own server first, and the other hosts spread out.
    pub(crate) fn credential(&self, name: String, jwt: String, seed: String) -> Credential {
        let mut servers = self.controllers();
        servers.truncate(if self.is_replicated() { CONTROLLERS } else { 1 });
        let first = self.place().unwrap_or_else(|| fastrand::usize(..)) % servers.len();
        servers.rotate_left(first);
        let authority = self.endpoint.listens.then(|| self.dir.authority());
        Credential { servers, is_pinned: false, authority, site: self.endpoint.site.clone(), name, jwt, seed }
    }

    /// A controller signs its daemons' own. The daemons of another host share the one that it joined with.
    pub fn for_daemon(&self, role: &Role) -> Result<Credential> {
        match self.endpoint.membership.as_ref().filter(|_| self.place().is_none()) {
            Some(host) => Ok(self.credential(role.to_string(), host.jwt.clone(), host.seeds[0].clone())),
            None => crate::identity::Authority::of(self.clone())?.for_daemon(role),
        }
    }

    /// What the supervisor of this host keeps running.
    pub fn roles(&self, config: &Config) -> Vec<Role> {
        let Some(Membership { name, duties, .. }) = &self.endpoint.membership else {
            let (listens, own_name) = (self.endpoint.listens, machine::host_name());
            let has_joined =
                |name| self.roster.members.as_ref().is_some_and(|members| members.nodes.contains_key(name));
            let here = config.nodes.iter().filter(|node| {
                let is_unplaced = !listens && node.address.is_empty();
                (node.is_on_head() || is_unplaced || *node.name == own_name) && !has_joined(&node.name)
            });
            let of_federation =
                Role::OF_FEDERATION.into_iter().filter(|_| self.dir.state(ClusterDir::FEDERATION).exists());
            return Role::supervised(here.map(|node| node.name.clone())).into_iter().chain(of_federation).collect();
        };
        let roles = [
            (Role::Nats, self.has_peers()),
            (Role::Gateway, true),
            (Role::Scheduler, self.has_peers() && self.is_replicated()),
            (Role::Node(name.clone()), duties.contains(&Duty::Compute)),
        ];
        roles.into_iter().filter_map(|(role, is_wanted)| is_wanted.then_some(role)).collect()
    }
}
