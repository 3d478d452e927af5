//! The local socket through which users reach the cluster. The kernel says who they are.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use futures::{SinkExt, StreamExt};
use muster_schemas::{
    codec,
    directory::{ClusterDir, Role},
    ids::Uid,
};
use nix::sys::resource::{Resource, getrlimit};
use tokio::net::{UnixListener, UnixStream};
use tracing::warn;

use crate::{
    Bus,
    frames::{self, MAX_CLIENT_FRAME},
    identity::Authority,
    relay::{Relay, Switchboard, ToClient, Uplink},
    roster,
    seat::Seat,
    vouching::{Unvouched, Voucher},
    wills::Wills,
};
use muster_host::files;

/// Of one user, on one host.
const COMMANDS_AT_ONCE: u64 = 65_536;

pub async fn run(dir: &ClusterDir) -> Result<()> {
    let seat = Seat::load(dir)?;
    let bus = Bus::connect(&seat.for_daemon(&Role::Gateway)?).await?;
    let wills = Wills(dir.private_run().join("wills"));
    files::make_directory(&wills.0, 0o700)?;
    if seat.endpoint.listens {
        seat.note_own_address().unwrap_or_else(|problem| warn!("cannot note this host's address: {problem:#}"));
        tokio::spawn(roster::follow(bus.clone(), seat.clone()));
    }
    if seat.place().is_some() {
        let watch = crate::mending::watch(dir.clone());
        tokio::spawn(async { watch.await.inspect_err(|problem| warn!("cannot watch nats-server: {problem:#}")) });
    }
    let switchboard = Switchboard::new(&seat.endpoint.site);
    let uplink = match seat.endpoint.membership.clone().filter(|_| seat.place().is_none()) {
        Some(host) => Uplink::Vouched(Voucher::new(bus, seat, host, switchboard.clone()).await?),
        None => Uplink::Trusted(switchboard.plug(bus.client, "*").await?, Authority::of(seat)?.into()),
    };
    let relay = Arc::new(Relay { switchboard, uplink, wills: Some(wills) });
    let heir = relay.clone();
    tokio::spawn(async move { heir.adopt_wills().await });
    let listener = UnixListener::from_std(files::listen(&dir.run(), ClusterDir::GATEWAY_SOCKET, 0o666)?)?;
    let owner = Uid(nix::unistd::geteuid().as_raw());
    // No user can take all the descriptors.
    let most = (getrlimit(Resource::RLIMIT_NOFILE)?.0 / 4).min(COMMANDS_AT_ONCE) as usize;
    let mut commands: HashMap<Uid, Arc<()>> = HashMap::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!("cannot accept a client: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let Ok(uid) = stream.peer_cred().map(|peer| Uid(peer.uid())) else { continue };
        let (relay, count) = (relay.clone(), commands.entry(uid).or_default().clone());
        if Arc::strong_count(&count) > most + 1 {
            // The client comes back, as it does after a restart.
            continue;
        }
        tokio::spawn(async move {
            if let Err(error) = admit(&relay, stream, uid, owner).await {
                warn!("dropped a client: {error:#}");
            }
            drop(count);
        });
    }
}

async fn admit(relay: &Relay, stream: UnixStream, uid: Uid, owner: Uid) -> Result<()> {
    let denial = match &relay.uplink {
        _ if uid.is_guest() => format!("the uid {uid} is in the range that Muster keeps for hosts"),
        _ if owner != Uid::ROOT && ![owner, Uid::ROOT].contains(&uid) => {
            format!("this cluster serves only the user who started it, uid {owner}")
        }
        Uplink::Vouched(voucher) => match voucher.line(uid).await {
            Ok((caller, _)) => return relay.serve(stream, caller).await,
            Err(Unvouched::Refused(refusal)) => refusal.to_string(),
            // The client comes back for as long as it cares to wait.
            Err(Unvouched::Unanswered) => return Ok(()),
        },
        _ => return relay.serve(stream, uid).await,
    };
    let mut frames = frames::asynchronous(stream, MAX_CLIENT_FRAME);
    let _ = tokio::time::timeout(Duration::from_secs(1), frames.next()).await;
    let denial = ToClient::Denied(denial);
    let _ = frames.send(codec::encode(&denial)).await;
    Ok(())
}
