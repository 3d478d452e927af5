//! Requests to the scheduler about accounts, priorities and reservations.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{calls, scheduler::Filter};
use crate::{
    accounts::{Accounts, Edit, Key, Shares},
    config::{Scheduling, Weights},
    ids::{Name, Selector, Token},
    job::Jobs,
    reservation::Reservation,
    resources::Resources,
    subjects::Service,
};

calls! {
    GetAccounts: "accounts" -> (String, Arc<Accounts>);
    EditAccounts: "edit-accounts" -> ();
    ListShares: "shares" -> (String, Vec<ShareRow>);
    ListPriorities: "priorities" -> Priorities;
    ListReservations: "reservations" -> Reservations;
    Reserve: "reserve" -> Name;
    Why: "why" -> Vec<String>;
    |_call| Service::Scheduler
}

/// The reply has the cluster's name too.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetAccounts {}

/// All or nothing, and refused as busy if the accounts have changed since that version.
#[derive(Debug, Serialize, Deserialize)]
pub struct EditAccounts {
    pub token: Token,
    pub version: u64,
    pub edits: Vec<Edit>,
    pub resets: Vec<UsageReset>,
}

/// Whose past usage is forgotten.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum UsageReset {
    /// With all below it.
    Association(Key),
    Qos(Name),
    Everybody,
}

/// The reply has the cluster's name too.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListShares {}

/// An association's standing. The rows are in the order of the tree.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShareRow {
    pub key: Key,
    /// The account above it.
    pub parent: Name,
    pub id: u32,
    pub depth: usize,
    pub shares: Shares,
    /// This and `effective_usage` are its part among its siblings.
    pub normal_shares: f64,
    pub effective_usage: f64,
    pub raw_usage: f64,
    /// Its part of the whole cluster's.
    pub normal_usage: f64,
    /// Infinite if it has used nothing.
    pub level: f64,
    /// Only a user has one.
    pub fair_share: Option<f64>,
    pub minutes_limit: BTreeMap<Name, u64>,
    pub minutes_used: Weights,
    pub minutes_running: Resources,
}

impl ShareRow {
    pub fn is_root(&self) -> bool {
        self.parent.is_empty()
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListPriorities {
    pub filter: Filter,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Priorities {
    pub cluster: String,
    pub settings: Scheduling,
    /// A pending job for each of its partitions, with its factors there beside it.
    pub jobs: Jobs,
    pub factors: Vec<Factors>,
}

/// Before they are weighted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Factors {
    /// In the order of [`crate::config::FACTORS`].
    pub plain: [f64; 6],
    pub tres: Weights,
    /// The points of `priority/muster`.
    pub urgency: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ListReservations {}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reservations {
    pub cluster: String,
    /// Each with the CPUs of its nodes.
    pub reservations: Vec<(Reservation, u64)>,
    pub licenses: Resources,
    pub licenses_in_use: Resources,
}

/// The reply is the reservation's name.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reserve {
    Put {
        token: Token,
        /// A new one without a name is given one.
        reservation: Box<Reservation>,
        is_new: bool,
        /// Choose this many of the nodes, those that it has first.
        node_count: Option<u32>,
    },
    Delete(Name),
}

/// The reply is a few lines for people to read.
#[derive(Debug, Serialize, Deserialize)]
pub struct Why {
    pub job: Selector,
}
