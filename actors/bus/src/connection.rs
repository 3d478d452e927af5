//! A process's connection to NATS.

use std::{
    future::{Ready, ready},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use async_nats::{
    AuthError, ConnectError, ConnectErrorKind, ConnectOptions, Event, ReconnectToServer, Server, ServerError,
    ServerInfo, Subscriber,
};
use bytes::Bytes;
use futures::Stream;
use muster_schemas::{codec, subjects::Subjects};
use nkeys::KeyPair;
use serde::Serialize;
use tokio::sync::{mpsc, watch};
use tracing::{error, info, warn};

use crate::{certificates, identity::Credential, inlet::Inlet, service::Claim};

/// Across a network, three of these without an answer move a client to another server.
const PING_INTERVAL: Duration = Duration::from_millis(750);
const REFUSED: &str = "the cluster refuses this host's credential: if it was revoked, it needs a new invitation";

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
    pub(crate) inlet: Inlet,
    pub subjects: Subjects,
    outbox: mpsc::UnboundedSender<Outgoing>,
    connections: watch::Receiver<()>,
}

/// The server that was lost may be silent, and trying it again would cost a timeout. Later attempts go by the list.
fn another_server_first() -> impl Fn(Vec<Server>, ServerInfo) -> Ready<Option<ReconnectToServer>> {
    let last_lost = AtomicU64::new(0);
    move |servers, lost| {
        let is_first_attempt = last_lost.swap(lost.client_id, Ordering::Relaxed) != lost.client_id;
        let is_another = |server: &Server| (server.addr.host(), server.addr.port()) != (&lost.host, lost.port);
        let another = servers.into_iter().find(|server| is_first_attempt && is_another(server));
        ready(another.map(|server| ReconnectToServer { addr: server.addr, delay: None }))
    }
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
        let options = ConnectOptions::with_jwt(self.jwt.clone(), move |nonce| ready(sign(nonce)))
            .name(&self.name)
            .retain_servers_order();
        let options = if self.is_pinned { options.ignore_discovered_servers() } else { options };
        let Some(authority) = self.authority.clone() else { return Ok(options) };
        let options = options.tls_first().add_root_certificates(authority).tls_server_name(certificates::SERVER_NAME);
        let options = options.reconnect_to_server_callback(another_server_first());
        Ok(options.ping_interval(PING_INTERVAL).connection_timeout(Duration::from_secs(2)))
    }

    pub async fn connect(&self, options: ConnectOptions) -> Result<async_nats::Client, ConnectError> {
        options.connect(self.servers.iter().map(ToString::to_string).collect::<Vec<_>>()).await
    }
}

impl Bus {
    /// Waits for a server, and keeps reconnecting for as long as the process lives.
    pub async fn connect(credential: &Credential) -> Result<Self> {
        let (mut pause, mut complaint) = (Duration::ZERO, Instant::now() + Duration::from_secs(2));
        loop {
            let error = match Self::connect_once(credential).await {
                Ok(bus) => return Ok(bus),
                Err(error) => error,
            };
            match error.kind() {
                ConnectErrorKind::AuthorizationViolation => anyhow::bail!(REFUSED),
                ConnectErrorKind::Authentication => return Err(error.into()),
                _ if Instant::now() < complaint => {}
                _ => {
                    warn!("cannot reach NATS yet: {error}");
                    complaint = Instant::now() + Duration::from_secs(60);
                }
            }
            pause = (pause + Duration::from_millis(2)).min(Duration::from_millis(250));
            tokio::time::sleep(pause).await;
        }
    }

    /// The server may turn a good credential away while it reloads its configuration, so a refusal is checked.
    pub(crate) async fn connect_once(credential: &Credential) -> Result<Self, ConnectError> {
        for _ in 0..2 {
            match Self::dial(credential).await {
                Err(error) if error.kind() == ConnectErrorKind::AuthorizationViolation => {}
                other => return other,
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Self::dial(credential).await
    }

    async fn dial(credential: &Credential) -> Result<Self, ConnectError> {
        let (connected, connections) = watch::channel(());
        // Whoever posed as the server while it restarts could have a node run anything. With TLS nobody can.
        let port = credential.servers.first().filter(|_| credential.authority.is_none()).map(|server| server.port);
        let options = credential
            .options_if(move || port.is_none_or(muster_host::machine::is_own_port))
            .map_err(|_| ConnectError::from(ConnectErrorKind::Authentication))?
            .reconnect_delay_callback(|attempts| Duration::from_millis((attempts as u64 * 5).min(250)))
            .event_callback(move |event| {
                match event {
                    Event::Connected => drop(connected.send(())),
                    Event::ServerError(ServerError::Other(why)) if why.to_lowercase().ends_with("revoked") => {
                        error!("{REFUSED}");
                        std::process::exit(1);
                    }
                    // One for every failed attempt to reconnect.
                    Event::ClientError(_) => {}
                    other => warn!("NATS: {other}"),
                }
                ready(())
            });
        let client = credential.connect(options).await?;
        let server = client.server_info();
        info!("connected to NATS at {}:{}", server.host, server.port);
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
        let inlet = Inlet::new(credential.clone(), client.clone(), connections.clone());
        Ok(Self { client, inlet, subjects: Subjects::new(&credential.site), outbox, connections })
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

    /// For what only controllers say to each other.
    pub async fn request(&self, subject: String, payload: Bytes) -> Result<Bytes> {
        Ok(self.client.request(subject, payload).await?.payload)
    }

    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == async_nats::connection::State::Connected
    }

    /// Whether the server is one of several.
    pub fn has_peers(&self) -> bool {
        self.client.server_info().cluster.is_some()
    }

    /// Yields after each reconnection, across which messages may have been lost.
    pub fn reconnections(&self) -> impl Stream<Item = ()> + use<> {
        futures::stream::unfold(self.connections.clone(), |mut connections| async {
            connections.changed().await.ok().map(|()| ((), connections))
        })
    }
}
