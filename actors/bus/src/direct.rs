//! The relay of one command that connects to NATS with its user's own credential.

use std::{io::Read, os::unix::net::UnixStream};

use anyhow::Result;
use muster_schemas::codec;

use crate::{
    identity::Credential,
    relay::{Relay, Switchboard, Uplink},
};

/// The first frame is the credential. This ends when its connection does, an expired credential
/// included; the command then comes back with a new one.
pub async fn relay(mut stream: UnixStream) -> Result<()> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame)?;
    let credential: Credential = codec::decode(&frame)?;
    stream.set_nonblocking(true)?;
    let (lost, mut losses) = tokio::sync::mpsc::unbounded_channel();
    let options = credential.options()?.event_callback(move |event| {
        if event == async_nats::Event::Disconnected {
            let _ = lost.send(());
        }
        std::future::ready(())
    });
    let client = credential.connect(options).await?;
    let switchboard = Switchboard::new(&credential.site);
    let relay = Relay {
        uplink: Uplink::Own(switchboard.plug(client.clone(), &credential.name).await?),
        switchboard,
        wills: None,
    };
    tokio::select! {
        result = relay.serve(tokio::net::UnixStream::from_std(stream)?, credential.name.parse()?) => result?,
        _ = losses.recv() => return Ok(()),
    }
    Ok(client.flush().await?)
}
