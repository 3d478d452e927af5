//! After one write has failed, as on a full disk, nats-server stores nothing more until it is restarted. A controller's
//! gateway asks its server how it is, and ends it once there is room. The supervisor starts the next.

use std::time::Duration;

use anyhow::Result;
use muster_host::{files, roles::Running};
use muster_schemas::directory::{ClusterDir, Role};
use nix::sys::signal::Signal;
use tracing::warn;

use crate::{Bus, identity::Authority, seat::Seat};

/// A server that starts with less may fail to open the journal, and take it for gone.
pub const ROOM_TO_START_BYTES: u64 = 4 << 20;
const PERIOD: Duration = Duration::from_secs(1);
/// The server words these, and gives them no code. Other complaints, such as having no leader, pass by themselves.
const LASTING: [&str; 2] = ["write error", "jetstream not enabled"];

pub(crate) async fn watch(dir: ClusterDir) -> Result<()> {
    let authority = Authority::load(&dir)?;
    let bus = Bus::connect(&authority.for_monitor()?).await?;
    tokio::spawn(crate::elections::hasten(bus.clone(), authority.account_key()));
    let mut pause = PERIOD;
    loop {
        tokio::time::sleep(pause).await;
        let (server, subject) = (Running::find(&dir, &Role::Nats), bus.client.server_info().server_id);
        let Ok(health) = bus.request(format!("$SYS.REQ.SERVER.{subject}.HEALTHZ"), Default::default()).await else {
            continue;
        };
        let health: serde_json::Value = serde_json::from_slice(&health).unwrap_or_default();
        let complaint = health["data"]["error"].as_str().unwrap_or_default();
        if !LASTING.iter().any(|text| complaint.to_lowercase().contains(text)) {
            pause = PERIOD;
        } else if files::room(&Seat::load(&dir)?.journal_dir()).is_ok_and(|room| room >= ROOM_TO_START_BYTES) {
            warn!("restarting nats-server, which says: {complaint}");
            server.iter().for_each(|server| server.signal(Signal::SIGKILL));
            // The disk may be broken and not just full.
            pause = (pause * 2).min(Duration::from_secs(30));
        }
    }
}
