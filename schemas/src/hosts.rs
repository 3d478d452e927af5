//! The hosts that have joined a cluster, the invitations that let them, and what was lost with one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    ids::{Name, StepKey, Token, Uid},
    time::Time,
};

/// The head and two standbys.
pub const CONTROLLERS: usize = 3;
pub const DEFAULT_PORT: u16 = 7622;

impl Uid {
    const FIRST_GUEST: u32 = 0xFFE0_0000;

    /// A joined host or an invitation calls under a number of its own, which no account has.
    pub fn is_guest(self) -> bool {
        self.0 >= Self::FIRST_GUEST
    }
}

/// Where a controller listens. Controllers reach each other on the next port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn for_peers(&self) -> Self {
        Self { host: self.host.clone(), port: self.port.saturating_add(1) }
    }

    /// Other sites call the one after that.
    pub fn for_sites(&self) -> Self {
        self.for_peers().for_peers()
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

impl std::str::FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let ip = |host: &str| host.trim_start_matches('[').trim_end_matches(']').parse::<std::net::IpAddr>().ok();
        let (host, port) = match text.rsplit_once(':').filter(|_| ip(text).is_none()) {
            Some((host, port)) => (host, crate::text::digits(port).filter(|port| (1..u16::MAX).contains(port))),
            None => (text, Some(DEFAULT_PORT)),
        };
        let port = port.ok_or("the port must be from 1 to 65534")?;
        let is_label = |label: &str| crate::subjects::is_valid_name(label) && !label.contains('_');
        match ip(host) {
            Some(ip) if ip.is_unspecified() => Err("name the address at which other hosts reach this one".into()),
            Some(ip) => Ok(Self { host: ip.to_string(), port }),
            None if host.len() <= 253 && host.split('.').all(is_label) => Ok(Self { host: host.into(), port }),
            None => Err("it must be a host name or an IP address, with an optional :PORT".into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Duty {
    /// Runs jobs, and vouches for their users.
    Compute,
    /// Vouches for any user but root.
    Login,
    /// Holds the keys and a copy of the journal, and can take the scheduler's place.
    Standby,
}

impl Duty {
    pub const ALL: [Self; 3] = [Self::Compute, Self::Login, Self::Standby];

    pub fn name(self) -> &'static str {
        match self {
            Self::Compute => "compute",
            Self::Login => "login",
            Self::Standby => "standby",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Invitation {
    pub token: Token,
    /// Those that have not joined yet. Unset: one host, under any free name.
    pub names: Option<Vec<Name>>,
    pub duties: Vec<Duty>,
    pub expires: Time,
}

/// What a host says of itself when it joins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applicant {
    /// The public halves of its own key, and of the one that it lends to its users.
    pub keys: [String; 2],
    pub cpus: u32,
    pub memory_mb: u64,
    /// A standby's.
    pub address: Option<Address>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub guest: Uid,
    pub invitation: Uid,
    pub duties: Vec<Duty>,
    pub joined: Time,
    pub facts: Applicant,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostChange {
    Invited(Invitation),
    InvitationsWithdrawn,
    Joined {
        name: Name,
        invitation: Uid,
        facts: Applicant,
    },
    Revoked(Name),
    /// The batch script may still be running on this silent node.
    Stranded(StepKey, Name),
    Settled(StepKey),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Hosts {
    /// Counts the joins and revocations.
    pub version: u64,
    guests: u32,
    pub invitations: BTreeMap<Uid, Invitation>,
    pub joined: BTreeMap<Name, Host>,
    names: BTreeMap<Uid, Name>,
    /// An address stays when its host is revoked, for the replacement to take.
    pub standbys: Vec<Address>,
    pub revoked_keys: Vec<String>,
    pub stranded: BTreeMap<StepKey, Name>,
}

impl Hosts {
    /// Nothing, once the numbers are used up.
    pub fn next_guest(&self) -> Option<Uid> {
        Some(Uid::FIRST_GUEST + self.guests).filter(|uid| *uid < u32::MAX - 1).map(Uid)
    }

    pub fn of_guest(&self, guest: Uid) -> Option<(&Name, &Host)> {
        self.joined.get_key_value(self.names.get(&guest)?)
    }

    /// What people call the controller in this place.
    pub fn controller(&self, place: usize) -> String {
        let Some(address) = place.checked_sub(1).and_then(|place| self.standbys.get(place)) else {
            return "the head".into();
        };
        let joined = self.joined.iter().find(|(_, host)| host.facts.address.as_ref() == Some(address));
        joined.map_or_else(
            || format!("the revoked controller at {address}"),
            |(name, _)| format!("the controller {name}"),
        )
    }

    fn take_guest(&mut self) -> Uid {
        self.guests += 1;
        Uid(Uid::FIRST_GUEST + self.guests - 1)
    }

    pub fn apply(&mut self, at: Time, change: &HostChange) {
        match change {
            HostChange::Invited(invitation) => {
                self.invitations.retain(|_, invitation| invitation.expires > at);
                let guest = self.take_guest();
                self.invitations.insert(guest, invitation.clone());
            }
            HostChange::InvitationsWithdrawn => self.invitations.clear(),
            HostChange::Joined { name, invitation, facts } => {
                let guest = self.take_guest();
                let Some(Invitation { names, duties, .. }) = self.invitations.get_mut(invitation) else { return };
                names.get_or_insert_default().retain(|other| other != name);
                let host =
                    Host { guest, invitation: *invitation, duties: duties.clone(), joined: at, facts: facts.clone() };
                self.standbys.extend(facts.address.clone().filter(|address| !self.standbys.contains(address)));
                self.names.insert(guest, name.clone());
                self.joined.insert(name.clone(), host);
                self.version += 1;
            }
            HostChange::Revoked(name) => {
                let Some(host) = self.joined.remove(name) else { return };
                self.names.remove(&host.guest);
                if self.standbys.len() + 1 < CONTROLLERS {
                    self.standbys.retain(|address| Some(address) != host.facts.address.as_ref());
                }
                self.revoked_keys.extend(host.facts.keys);
                self.version += 1;
            }
            HostChange::Stranded(key, node) => drop(self.stranded.insert(*key, node.clone())),
            HostChange::Settled(key) => drop(self.stranded.remove(key)),
        }
    }
}

/// What a host must know of the others. Each keeps a copy, to start from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Roster {
    pub standbys: Vec<Address>,
    /// The three controllers hold the journal together.
    pub is_replicated: bool,
    pub profile_dir: Option<std::path::PathBuf>,
    /// Only for controllers.
    pub members: Option<Members>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Members {
    pub version: u64,
    pub revoked_keys: Vec<String>,
    /// The compute hosts, with their CPUs and memory.
    pub nodes: BTreeMap<Name, (u32, u64)>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_as_people_write_them() {
        for (text, shown) in [
            ("10.0.0.1", "10.0.0.1:7622"),
            ("head.example.org:900", "head.example.org:900"),
            ("fd00::1", "[fd00::1]:7622"),
            ("[fd00::1]", "[fd00::1]:7622"),
            ("[fd00::1]:900", "[fd00::1]:900"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for text in ["", "0.0.0.0", "[::]:1", "head:", "head:65535", "a b", "a..b", "nats://head"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
