//! Who may join the cluster, and for whom a joined host may speak.

use muster_schemas::{
    api::{
        Refusal,
        hosts::{GetRoster, Invite, Join, Revoke},
    },
    event::Change,
    hosts::{CONTROLLERS, Duty, Host, HostChange, Invitation, Members, Roster},
    ids::{Name, Uid},
    limits,
    node::Outage,
    subjects::is_valid_name,
};

use super::Core;

const REVOKED: &str = "Revoked";
const LONGEST_INVITATION_SECONDS: usize = 30 * 86_400;

fn refuse<T>(why: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::Host(why.into()))
}

fn check_name(name: &str) -> Result<(), Refusal> {
    match is_valid_name(name) {
        true => Ok(()),
        false => refuse(format!("the name {name:?} must be up to 64 letters, digits, '-', '_' or '.'")),
    }
}

impl Core {
    /// Its host can go on reporting for a moment, until the servers have cut it off.
    pub(super) fn is_revoked(&self, node: &Name) -> bool {
        let drain = self.state.node_status.get(node).and_then(|status| status.drain.as_ref());
        drain.is_some_and(|drain| drain.reason == REVOKED && *drain.user == *super::nodes::ITSELF)
    }

    fn check_free(&self, name: &Name) -> Result<(), Refusal> {
        check_name(name)?;
        let node = self.state.index.node_numbers.get(name).map(|number| &self.state.config.nodes[*number]);
        let is_running = self.state.node_status.get(name).is_some_and(|status| status.responding);
        if self.state.hosts.joined.contains_key(name) {
            refuse(format!("a host called {name} has joined already: `muster revoke {name}` frees the name"))
        } else if node.is_some_and(|node| node.is_on_head() || node.host.is_some() || is_running) {
            refuse(format!("the node {name} runs on the head or on another node: choose another name"))
        } else {
            Ok(())
        }
    }

    pub fn invite(&mut self, uid: Uid, call: Invite) -> Result<(Uid, Invitation), Refusal> {
        self.check_superuser(uid)?;
        if let Some((guest, made)) = self.state.hosts.invitations.iter().find(|(_, made)| made.token == call.token) {
            return Ok((*guest, made.clone()));
        }
        Refusal::check_limit("The number of hosts", call.names.len(), limits::JOINED_HOSTS)?;
        Refusal::check_limit(
            "An invitation's life in seconds",
            call.life_seconds as usize,
            LONGEST_INVITATION_SECONDS,
        )?;
        call.names.iter().try_for_each(|name| self.check_free(name))?;
        let Some(guest) = self.state.hosts.next_guest() else { return refuse("no numbers are left for hosts") };
        let invitation = Invitation {
            token: call.token,
            names: Some(call.names).filter(|names| !names.is_empty()),
            duties: Duty::ALL.into_iter().filter(|duty| call.duties.contains(duty)).collect(),
            expires: self.now.plus_seconds(call.life_seconds.into()),
        };
        self.record(Change::Hosts(HostChange::Invited(invitation.clone())));
        Ok((guest, invitation))
    }

    pub fn join(&mut self, guest: Uid, Join { name, owner, facts }: Join) -> Result<Host, Refusal> {
        let hosts = &self.state.hosts;
        let Some(invitation) = hosts.invitations.get(&guest).filter(|invitation| invitation.expires > self.now) else {
            return refuse("the invitation has expired or was withdrawn: `muster invite` makes another");
        };
        // Its reply was lost. Public keys are no secret, so another invitation cannot pass for this host.
        if let Some(host) =
            hosts.joined.get(&name).filter(|host| host.invitation == guest && host.facts.keys == facts.keys)
        {
            return Ok(host.clone());
        }
        match &invitation.names {
            Some(names) if names.is_empty() => return refuse("the invitation has been used"),
            Some(names) if !names.contains(&name) => {
                return refuse(format!("the invitation is not for a host called {name}, or that one has used it"));
            }
            _ => self.check_free(&name)?,
        }
        if owner != self.administrator {
            return refuse(format!("the cluster is run by uid {}, who must also run this host", self.administrator));
        }
        let known = hosts.joined.values().flat_map(|host| &host.facts.keys).chain(&hosts.revoked_keys);
        if known.clone().any(|key| facts.keys.contains(key)) {
            return refuse("this host's keys have been used before: it needs a new invitation");
        }
        if !(1..=limits::NODE_CPUS).contains(&facts.cpus) || !(1..=limits::AMOUNT).contains(&facts.memory_mb) {
            return refuse("the host's size is past the limits of a node");
        }
        Refusal::check_limit("The number of hosts", hosts.joined.len() + 1, limits::JOINED_HOSTS)?;
        let is_taken = |address| hosts.joined.values().any(|host| host.facts.address.as_ref() == Some(address));
        match (&facts.address, invitation.duties.contains(&Duty::Standby)) {
            (Some(_), false) | (None, true) => return refuse("a standby, and no other host, joins with --listen"),
            (Some(address), _) if is_taken(address) => return refuse(format!("another standby listens on {address}")),
            (Some(address), _) if hosts.standbys.len() + 1 == CONTROLLERS && !hosts.standbys.contains(address) => {
                return refuse("the cluster has its two standbys: revoke one, and give its address to the new one");
            }
            _ if hosts.next_guest().is_none() => return refuse("no numbers are left for hosts"),
            _ => {}
        }
        self.record(Change::Hosts(HostChange::Joined { name: name.clone(), invitation: guest, facts }));
        if self.is_revoked(&name) {
            self.record(Change::NodeDrained { node: name.clone(), drain: None });
        }
        Ok(self.state.hosts.joined[&name].clone())
    }

    pub fn revoke(&mut self, uid: Uid, Revoke { hosts, invitations }: Revoke) -> Result<Vec<String>, Refusal> {
        self.check_superuser(uid)?;
        if invitations && !self.state.hosts.invitations.is_empty() {
            self.record(Change::Hosts(HostChange::InvitationsWithdrawn));
        }
        let mut keys = Vec::new();
        for name in hosts {
            let Some(host) = self.state.hosts.joined.get(&name) else { continue };
            keys.extend(host.facts.keys.clone());
            let is_node = host.duties.contains(&Duty::Compute) && self.state.index.node_numbers.contains_key(&name);
            self.record(Change::Hosts(HostChange::Revoked(name.clone())));
            if is_node {
                self.take_out(&name, Outage::Down, REVOKED);
                self.record(Change::NodeSilent { node: name.clone() });
                self.give_up_on(&name);
            }
        }
        Ok(keys)
    }

    pub fn list_hosts(&self, uid: Uid) -> Result<Vec<(Name, Host)>, Refusal> {
        self.check_administrator(uid)?;
        Ok(self.state.hosts.joined.clone().into_iter().collect())
    }

    /// The host, if it may speak for this user. Nothing, if the user is its root, who may speak only as the host.
    pub fn vouch(&self, guest: Uid, user: Uid) -> Result<Option<&Host>, Refusal> {
        let (name, host) = self.state.hosts.of_guest(guest).ok_or(Refusal::Denied)?;
        let has_job = || {
            let jobs = self.state.index.holding_resources.iter().map(|id| &self.state.jobs[id]);
            jobs.filter(|job| job.uid() == user).any(|job| job.shares.iter().any(|share| share.host() == name))
        };
        let is_servable = [Uid::ROOT, user].contains(&self.administrator) && !user.is_guest();
        let is_login = host.duties.contains(&Duty::Login) && user != Uid::ROOT;
        if is_servable && (is_login || (host.duties.contains(&Duty::Compute) && has_job())) {
            Ok(Some(host))
        } else if self.is_superuser(user) {
            Ok(None)
        } else {
            refuse(format!("Access/permission denied: {name} speaks only for users who have a job on it"))
        }
    }

    pub fn roster(&self, uid: Uid, call: &GetRoster, is_replicated: bool) -> Result<Roster, Refusal> {
        let hosts = &self.state.hosts;
        if hosts.of_guest(uid).is_none() {
            self.check_superuser(uid)?;
        }
        let nodes = hosts.joined.iter().filter(|(_, host)| host.duties.contains(&Duty::Compute));
        let members = (!uid.is_guest() && call.known != Some(hosts.version)).then(|| Members {
            version: hosts.version,
            revoked_keys: hosts.revoked_keys.clone(),
            nodes: nodes.map(|(name, host)| (name.clone(), (host.facts.cpus, host.facts.memory_mb))).collect(),
        });
        let profile_dir = self.state.config.settings.profile_dir.clone();
        Ok(Roster { standbys: hosts.standbys.clone(), is_replicated, profile_dir, members })
    }

    /// A compute host's health check may drain its own nodes, and resume them unless somebody else has drained them.
    pub(super) fn is_own_drain(&self, caller: Uid, user: &Name, nodes: &[Name]) -> bool {
        let Some((host, _)) = self.state.hosts.of_guest(caller) else { return false };
        nodes.iter().all(|name| {
            let node = self.state.index.node_numbers.get(name).map(|number| &self.state.config.nodes[*number]);
            let drain = self.state.node_status.get(name).and_then(|status| status.drain.as_ref());
            node.is_some_and(|node| node.host() == host) && drain.is_none_or(|drain| drain.user == *user)
        })
    }
}
