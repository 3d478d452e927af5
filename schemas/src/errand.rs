//! A program that a daemon runs outside any job: for mail, a trigger, a prolog or a health check.

use serde::{Deserialize, Serialize};

use crate::job::Owner;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Errand {
    pub command: Vec<String>,
    pub variables: Vec<(String, String)>,
    /// Unset: whoever runs the cluster.
    pub user: Option<Owner>,
    pub timeout_seconds: u32,
}

/// A command that runs these programs in turn until one fails. A name may be a glob pattern.
pub fn in_turn<'a>(programs: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let script = r#"IFS=; for pattern; do for program in $pattern; do "$program" || exit; done; done"#;
    ["/bin/sh", "-c", script, "sh"].map(String::from).into_iter().chain(programs.into_iter().cloned()).collect()
}
