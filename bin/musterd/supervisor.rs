//! Keeps a cluster's daemons running. It adopts those that are there, so it can be restarted too.

use std::{
    collections::HashMap,
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use muster_bus::seat::Seat;
use muster_host::{
    config,
    roles::{self, Running},
};
use muster_schemas::directory::{ClusterDir, Role};
use nix::sys::signal::{SigSet, Signal};
use tracing::{error, warn};

/// A process that exits sooner than this has failed to start.
const SETTLED: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Reads the list of nodes again on every SIGHUP, which the caller has blocked.
pub fn run(dir: &ClusterDir) -> Result<()> {
    let hangup = SigSet::from(Signal::SIGHUP);
    let mut watched: HashMap<Role, Arc<AtomicBool>> = HashMap::new();
    loop {
        match config::load(dir).and_then(|config| Ok(Seat::load(dir)?.roles(&config))) {
            Ok(wanted) => {
                for (role, is_wanted) in watched.extract_if(|role, _| !wanted.contains(role)) {
                    is_wanted.store(false, Ordering::Relaxed);
                    let keeper = role.node().cloned().map(Role::Keeper);
                    [role]
                        .into_iter()
                        .chain(keeper)
                        .filter_map(|role| Running::find(dir, &role))
                        .for_each(Running::stop);
                }
                for role in wanted {
                    watched.entry(role.clone()).or_insert_with(|| watch(dir.clone(), role));
                }
            }
            Err(problem) if watched.is_empty() => return Err(problem),
            Err(problem) => error!("{problem:#}"),
        }
        hangup.wait()?;
    }
}

/// Restarts the role for as long as the flag is set.
fn watch(dir: ClusterDir, role: Role) -> Arc<AtomicBool> {
    let flag = Arc::new(AtomicBool::new(true));
    let is_wanted = flag.clone();
    thread::spawn(move || {
        let mut failures = 0;
        while is_wanted.load(Ordering::Relaxed) {
            if let Some(adopted) = Running::find(&dir, &role) {
                adopted.wait(None);
                continue;
            }
            let started = Instant::now();
            let ended = roles::spawn(&dir, &role).and_then(|mut child| Ok(child.wait()?));
            let was_killed = ended.as_ref().is_ok_and(|status| status.code().is_none_or(|code| code == 0));
            match ended {
                Ok(status) => warn!("the {role} ended: {status}"),
                Err(problem) => error!("{problem:#}"),
            }
            failures = if started.elapsed() < SETTLED && !was_killed { failures + 1 } else { 0 };
            if failures >= 3 {
                let _ = fs::write(dir.failure_mark(&role), "");
            }
            thread::sleep(LONGEST_PAUSE.min(Duration::from_millis(20) * (1 + failures * failures)));
        }
    });
    flag
}
