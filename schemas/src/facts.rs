//! What accounting is told beside jobs and steps: all that reports and `PrivateData` need of the cluster.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    accounting::Totals,
    accounts::{Accounts, Edit},
    config::Retention,
    ids::{JobId, Name},
    reservation::Reservation,
    resources::Resources,
    time::Time,
};

/// Any of these may be told again, unchanged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    /// All that the cluster has from now on, by its name as a trackable resource.
    Capacity(Resources),
    Policy(Policy),
    Accounts(Arc<Accounts>),
    AccountsEdited(Vec<Edit>),
    /// Every node that is out of service from now on.
    Outages(Vec<NodeOutage>),
    /// With all that it sets aside.
    Reserved(Box<Reservation>, Resources),
    Unreserved(Name),
    /// This attempt of this job has ended.
    Used((JobId, u32), Totals),
    /// Between these times, the attempt held `held` instead of `counted`, the size that its record goes on to show.
    Held {
        job: (JobId, u32),
        from: Time,
        until: Time,
        held: Resources,
        counted: Resources,
    },
}

/// The settings that accounting obeys.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub private: BTreeSet<String>,
    pub retention: Retention,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeOutage {
    pub node: Name,
    /// `DOWN`, `DRAIN`, `FAIL` or `NOT_RESPONDING`.
    pub state: String,
    pub reason: String,
    pub user: Name,
    pub resources: Resources,
}
