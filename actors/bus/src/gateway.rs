//! The local socket through which users reach the cluster. The kernel says who they are.

use std::time::Duration;

use anyhow::Result;
use futures::{SinkExt, StreamExt};
use muster_schemas::{
    codec,
    directory::{ClusterDir, Role},
    ids::Uid,
};
use tokio::net::{UnixListener, UnixStream};
use tracing::warn;

use crate::{
    Bus,
    frames::{self, MAX_CLIENT_FRAME},
    identity::Authority,
    relay::{Office, Relay, ToClient},
    wills::Wills,
};
use muster_host::files;

pub async fn run(dir: &ClusterDir) -> Result<()> {
    let authority = Authority::load(dir)?;
    let credential = authority.for_daemon(&Role::Gateway)?;
    let bus = Bus::connect(&credential).await?;
    let wills = Wills(dir.private_run().join("wills"));
    files::make_directory(&wills.0, 0o700)?;
    let relay = Relay::start(bus.client, &credential.site, "*", Some(Office { authority, wills })).await?;
    let heir = relay.clone();
    tokio::spawn(async move { heir.adopt_wills().await });
    let listener = UnixListener::from_std(files::listen(&dir.run(), ClusterDir::GATEWAY_SOCKET, 0o666)?)?;
    let owner = Uid(nix::unistd::geteuid().as_raw());
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!("cannot accept a client: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let relay = relay.clone();
        tokio::spawn(async move {
            if let Err(error) = admit(&relay, stream, owner).await {
                warn!("dropped a client: {error:#}");
            }
        });
    }
}

async fn admit(relay: &Relay, stream: UnixStream, owner: Uid) -> Result<()> {
    let uid = Uid(stream.peer_cred()?.uid());
    if owner == Uid::ROOT || [owner, Uid::ROOT].contains(&uid) {
        return relay.serve(stream, uid).await;
    }
    let mut frames = frames::asynchronous(stream, MAX_CLIENT_FRAME);
    frames.next().await;
    let denial = ToClient::Denied(format!("this cluster serves only the user who started it, uid {owner}"));
    Ok(frames.send(codec::encode(&denial)).await?)
}
