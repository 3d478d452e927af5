//! The requests behind metrics and the dashboard.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::calls;
use crate::{job::JobState, resources::Resources, subjects::Service};

calls! {
    Census: "census" -> Vec<BTreeMap<String, Tally>>;
    Glance: "glance" -> crate::job::Jobs;
    GetScraping: "scraping" -> Scraping;
    |_call| Service::Scheduler
}

calls! {
    GetLink: "link" -> Link;
    |_call| Service::Web
}

/// Counts the jobs in the scheduler's memory that the caller may see, once for each grouping.
#[derive(Debug, Serialize, Deserialize)]
pub struct Census {
    pub groupings: Vec<Grouping>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Grouping {
    /// One group, with an empty name.
    All,
    User,
    Account,
    /// A pending job counts in each that it names.
    Partition,
}

/// Each task of an array is a job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    /// In the order of [`JobState::NAMES`].
    pub states: [u64; JobState::NAMES.len()],
    pub held: u64,
    /// They run, and wait for a prolog.
    pub configuring: u64,
    /// They are completing, and will be pending again.
    pub requeuing: u64,
    /// This and the distinct `nodes` are of the running and suspended jobs.
    pub allocated: Resources,
    pub nodes: u64,
    /// The largest least and the largest most nodes that a pending job asks for.
    pub asked_nodes: (u32, u32),
    pub asked_nodes_unheld: (u32, u32),
    /// Pending jobs that ask for more or fewer nodes than the partition allows.
    pub past_node_limit: u64,
}

/// The oldest few of the jobs that hold resources, then of those that wait. It costs little however many there are.
#[derive(Debug, Serialize, Deserialize)]
pub struct Glance {
    pub each: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetScraping {}

/// Who may read the metrics.
#[derive(Debug, Serialize, Deserialize)]
pub struct Scraping {
    pub anybody: bool,
    pub caller: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetLink {}

#[derive(Debug, Serialize, Deserialize)]
pub struct Link {
    /// The base URL.
    pub http: String,
    /// Whoever has it sees what the caller may see.
    pub token: String,
}

impl Link {
    pub fn dashboard(&self) -> String {
        format!("{}/d/{}/", self.http, self.token)
    }
}
