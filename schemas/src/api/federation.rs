//! Requests about other sites, and to them.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::calls;
use crate::{
    federation::{Member, Post},
    hosts::Address,
    ids::{Name, Token, Uid},
    subjects::Service,
    time::Time,
};

calls! {
    GetSites: "sites" -> Sites;
    SetFeatures: "features" -> ();
    Confer: "confer" -> Vec<Name>;
    Identify: "identify" -> Vec<Identity>;
    Collect: "collect" -> Post;
    Deliver: "deliver" -> u64;
    |_call| Service::Scheduler
}

calls! {
    Forward: "forward" -> ();
    InviteSite: "invite" -> SiteInvitation;
    JoinSite: "join" -> Name;
    Unlink: "unlink" -> Vec<Name>;
    |_call| Service::Federation
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetSites {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SiteView {
    pub member: Member,
    pub is_up: bool,
    /// The site that relays to it, if it has no link of its own to this one.
    pub through: Option<Name>,
    /// Where it takes links, if it does.
    pub address: Option<Address>,
    /// The granted jobs, either way, that have not ended.
    pub shared_jobs: u64,
    pub undelivered: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sites {
    /// Empty, if the site is in none.
    pub federation: String,
    /// This one is first.
    pub all: Vec<SiteView>,
}

/// For `--cluster-constraint`.
#[derive(Debug, Serialize, Deserialize)]
pub struct SetFeatures(pub Vec<Name>);

/// The federation daemon tells the scheduler whom it knows. The reply has this site's features.
#[derive(Debug, Serialize, Deserialize)]
pub struct Confer(pub Sites);

/// Who these users of another site are here.
#[derive(Debug, Serialize, Deserialize)]
pub struct Identify {
    pub site: Name,
    pub users: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Identity {
    User(Uid),
    /// This and the next say why.
    Stranger(String),
    Barred(String),
}

/// Answered when there are letters for the site after the first `after`, or after those that it has acknowledged.
#[derive(Debug, Serialize, Deserialize)]
pub struct Collect {
    pub site: Name,
    pub after: u64,
    pub acknowledged: u64,
}

/// The reply is how many of the site's letters have been taken.
#[derive(Debug, Serialize, Deserialize)]
pub struct Deliver {
    pub site: Name,
    pub post: Post,
}

/// A request to a service of another site. The reply is that service's own.
#[derive(Debug, Serialize, Deserialize)]
pub struct Forward {
    pub site: Name,
    /// The tokens of its subject after the uid.
    pub route: String,
    pub payload: Bytes,
    /// It waits out an outage, instead of being refused after a few seconds.
    #[serde(default)]
    pub is_patient: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InviteSite {
    pub token: Token,
    pub listen: Option<Address>,
    pub life_seconds: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SiteInvitation {
    /// The argument of `muster federate join`.
    pub text: String,
    pub address: Address,
    pub expires: Time,
}

/// Answered, with the other site's name, when the link is up.
#[derive(Debug, Serialize, Deserialize)]
pub struct JoinSite {
    pub text: String,
}

/// The reply names the sites that could not be told.
#[derive(Debug, Serialize, Deserialize)]
pub struct Unlink {
    /// Unset: all, and this site leaves the federation.
    pub site: Option<Name>,
}
