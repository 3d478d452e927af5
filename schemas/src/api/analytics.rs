//! Requests to accounting for sums, for SQL, and for its records in bulk.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{calls, scheduler::Filter};
use crate::{
    accounts::Accounts,
    ids::{Name, Token},
    sheet::Sheet,
    subjects::Service,
    time::Time,
};

calls! {
    SumUsage: "usage" -> Sums;
    GetLoad: "load" -> Vec<Vec<Load>>;
    SumReservations: "reservations" -> Vec<ReservationUse>;
    Sql: "sql" -> Table;
    Import: "import" -> Imported;
    Backup: "backup" -> PathBuf;
    Restore: "restore" -> Restored;
    |_call| Service::Accounting
}

/// From the first second up to, and without, the second. Reports count whole seconds, as `sacct` does.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Period(pub i64, pub i64);

pub const ENERGY: &str = "energy";

/// What jobs held during the period, in seconds of each trackable resource; of [`ENERGY`], in joules.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SumUsage {
    pub period: Period,
    pub tres: Vec<Name>,
    pub by: Vec<Dimension>,
    pub filter: Filter,
    /// Beside those of the filter. Imported jobs may be of users whom this host does not know.
    pub user_names: Vec<String>,
    pub gids: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Dimension {
    User,
    Account,
    Qos,
    Wckey,
    /// The amount of the first resource.
    Size,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sums {
    pub cluster: String,
    pub groups: Vec<Sum>,
    /// The whole cluster's amount of each resource at the end of the period, and its seconds during it.
    pub capacity: BTreeMap<Name, (u64, u64)>,
    /// Each account's parent.
    pub parents: BTreeMap<Name, Name>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sum {
    /// A value for each dimension.
    pub key: Vec<String>,
    pub jobs: u64,
    pub amounts: Vec<u64>,
}

/// For each resource, the cluster's load in each hour of the period. The first and last hours may be short.
#[derive(Debug, Serialize, Deserialize)]
pub struct GetLoad {
    pub period: Period,
    pub tres: Vec<Name>,
}

/// In seconds of a resource. The first five make up `reported`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// By jobs, and by reservations that are not for maintenance.
    pub allocated: u64,
    pub down: u64,
    pub planned_down: u64,
    pub idle: u64,
    /// Idle while jobs waited for it.
    pub planned: u64,
    pub reported: u64,
    /// What jobs waited for beyond that.
    pub overcommitted: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SumReservations {
    pub period: Period,
}

/// One occurrence of a reservation, for as long as it was not changed.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReservationUse {
    pub name: String,
    pub started: Time,
    pub ended: Time,
    pub flags: String,
    pub nodes: String,
    /// Its users and accounts.
    pub admitted: String,
    /// The seconds of it that are in the period, and past.
    pub seconds: u64,
    /// Of each resource, the amount set aside, and the seconds that jobs held.
    pub tres: BTreeMap<Name, (u64, u64)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Sql {
    pub query: String,
    /// The name of the zone in which times are read and shown.
    pub zone: String,
    pub seconds: u32,
    pub as_parquet: bool,
}

impl Sql {
    pub const MAX_SECONDS: u32 = 600;
    pub const MAX_RESULT_BYTES: usize = 256 << 20;
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Table {
    /// Each cell is text or null; the kinds say what it was.
    Rows(Sheet, Vec<Kind>),
    Parquet(Bytes),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Number,
    Boolean,
    Text,
    /// A list, a structure or a map, as JSON.
    Nested,
}

/// One piece of an import. Nothing is seen until the last has been taken, and then all is.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Import {
    pub token: Token,
    /// Counts from 0. A piece that is sent twice is taken once.
    pub piece: u64,
    pub jobs: Sheet,
    pub steps: Sheet,
    pub is_last: bool,
}

/// The records that were new. Zero, until the last piece.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Imported {
    pub jobs: u64,
    pub steps: u64,
}

/// The reply names a copy of the database in the cluster's `state` directory, for the caller to take away.
#[derive(Debug, Serialize, Deserialize)]
pub struct Backup {
    pub token: Token,
}

/// Takes in the backup that the caller has put at [`Self::FILE`] in the `state` directory.
#[derive(Debug, Serialize, Deserialize)]
pub struct Restore {}

impl Restore {
    pub const FILE: &str = "restore.duckdb";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restored {
    pub added: Imported,
    /// The database was lost, and the journal no longer reaches back to the backup, which is of this time.
    pub gap_after: Option<Time>,
    pub accounts: Arc<Accounts>,
}
