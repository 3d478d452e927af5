//! A process's connection to NATS.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_nats::{AuthError, ConnectOptions, Event, Subscriber};
use bytes::Bytes;
use futures::Stream;
use muster_schemas::{codec, subjects::Subjects};
use nkeys::KeyPair;
use serde::Serialize;
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

use crate::{identity::Credential, service::Claim};

/// A message that is ready to go, and may be held back until a commit.
pub struct Outgoing {
    pub(crate) subject: async_nats::Subject,
    pub(crate) payload: Bytes,
    pub(crate) _claim: Option<Claim>,
}

impl Outgoing {
    pub fn new(subject: String, payload: Bytes) -> Self {
        Self { subject: subject.into(), payload, _claim: None }
    }
}

#[derive(Clone)]
pub struct Bus {
    pub(crate) client: async_nats::Client,
    pub subjects: Subjects,
    outbox: mpsc::UnboundedSender<Outgoing>,
    connections: watch::Receiver<()>,
}

impl Credential {
    pub fn options(&self) -> Result<ConnectOptions> {
        self.options_if(|| true)
    }

    /// `is_trusted` is asked on every connection, before the server is answered.
    fn options_if(&self, is_trusted: impl Fn() -> bool + Send + Sync + 'static) -> Result<ConnectOptions> {
        let key = Arc::new(KeyPair::from_seed(&self.seed)?);
        let sign = move |nonce: Vec<u8>| match is_trusted() {
            true => key.sign(&nonce).map_err(AuthError::new),
            false => Err(AuthError::new("another user's process has taken the cluster's port")),
        };
        Ok(ConnectOptions::with_jwt(self.jwt.clone(), move |nonce| std::future::ready(sign(nonce))).name(&self.name))
    }
}

impl Bus {
    /// Waits for the server, and keeps reconnecting for as long as the process lives.
    pub async fn connect(credential: &Credential) -> Result<Self> {
        let (connected, connections) = watch::channel(());
        let port = credential.address.port();
        let client = loop {
            let connected = connected.clone();
            let options = credential
                // Whoever posed as the server while it restarts could have a node run anything.
                .options_if(move || muster_host::machine::is_own_port(port))?
                .reconnect_delay_callback(|attempts| Duration::from_millis((attempts as u64 * 5).min(250)))
                .event_callback(move |event| {
                    match event {
                        Event::Connected => drop(connected.send(())),
                        other => warn!("NATS: {other}"),
                    }
                    std::future::ready(())
                });
            match options.connect(credential.address.to_string()).await {
                Ok(client) => break client,
                Err(error) if error.kind() == async_nats::ConnectErrorKind::Io => {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                Err(error) => return Err(error.into()),
            }
        };
        info!("connected to NATS at {}", credential.address);
        let (outbox, mut queued) = mpsc::unbounded_channel::<Outgoing>();
        let publisher = client.clone();
        // One task publishes, so messages leave in the order in which they were sent.
        tokio::spawn(async move {
            while let Some(message) = queued.recv().await {
                if let Err(error) = publisher.publish(message.subject.clone(), message.payload).await {
                    warn!("cannot publish on {}: {error}", message.subject);
                }
            }
        });
        Ok(Self { client, subjects: Subjects::new(&credential.site), outbox, connections })
    }

    pub fn send(&self, message: Outgoing) {
        // It fails only while the process is ending.
        let _ = self.outbox.send(message);
    }

    pub fn publish<T: Serialize>(&self, subject: String, value: &T) {
        self.send(Outgoing::new(subject, codec::encode(value)));
    }

    pub async fn subscribe(&self, subject: String) -> Result<Subscriber> {
        Ok(self.client.subscribe(subject).await?)
    }

    /// Yields after each reconnection, across which messages may have been lost.
    pub fn reconnections(&self) -> impl Stream<Item = ()> + use<> {
        futures::stream::unfold(self.connections.clone(), |mut connections| async {
            connections.changed().await.ok().map(|()| ((), connections))
        })
    }
}
