//! Requests about the hosts of a cluster that listens on a network.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::calls;
use crate::{
    hosts::{Applicant, Duty, Host, Roster},
    ids::{Name, Token, Uid},
    subjects::Service,
    time::Time,
};

calls! {
    Invite: "invite" -> Invited;
    Join: "join" -> Admission;
    Revoke: "revoke" -> Vec<String>;
    ListHosts: "hosts" -> Vec<(Name, Host)>;
    Vouch: "vouch" -> Option<String>;
    GetRoster: "roster" -> Roster;
    |_call| Service::Scheduler
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Invite {
    pub token: Token,
    /// None at all: one host, under any free name.
    pub names: Vec<Name>,
    pub duties: Vec<Duty>,
    pub life_seconds: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Invited {
    /// The argument of `muster join`.
    pub text: String,
    pub expires: Time,
}

/// The caller is an invitation.
#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    pub name: Name,
    /// Who runs the host's daemons.
    pub owner: Uid,
    pub facts: Applicant,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Admission {
    pub guest: Uid,
    pub duties: Vec<Duty>,
    pub jwt: String,
    pub roster: Roster,
    /// For a standby: the files that hold the signing keys, by name.
    pub secrets: Vec<(String, Bytes)>,
}

/// The reply has the keys that the servers will refuse.
#[derive(Debug, Serialize, Deserialize)]
pub struct Revoke {
    /// A request that is sent again finds these gone, and succeeds.
    pub hosts: Vec<Name>,
    pub invitations: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListHosts {}

/// A joined host asks for a short-lived credential for one of its users. Root gets none unless it has a job there,
/// and then calls as the host.
#[derive(Debug, Serialize, Deserialize)]
pub struct Vouch {
    pub user: Uid,
    /// It is for the user's own process, and so is made out to the key that the host lends.
    pub is_lent: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetRoster {
    /// The version of the members that the caller has. They are left out unless there is a later one.
    pub known: Option<u64>,
    /// The caller is the controller in this place, and its server is ready for a replicated journal.
    pub ready: Option<usize>,
}
