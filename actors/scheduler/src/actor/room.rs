//! Submissions stop before the journal's disk is too full to record the ends of the jobs that run.

use std::path::Path;

use muster_bus::Request;
use muster_host::files::{self, SPARE_DISK_BYTES};
use muster_schemas::api::{Refusal, scheduler::Submit};

use crate::core::Core;

/// A submission that is sent again must still learn of the job that it made.
pub fn lack(core: &Core, journal: &Path, request: &Request) -> Option<Refusal> {
    let free = files::room(journal).ok().filter(|free| *free < SPARE_DISK_BYTES)?;
    let Submit { token, for_user, test_only, .. } = request.decode().ok()?;
    let is_known = core.state.index.job_tokens.contains_key(&(for_user.unwrap_or(request.responder.uid), token));
    (!is_known && !test_only).then_some(Refusal::DiskFull { free_mb: free >> 20, needed_mb: SPARE_DISK_BYTES >> 20 })
}
