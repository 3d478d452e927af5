//! The connection on which a daemon hears its users.
//!
//! nats-server passes on whatever bytes a user puts in a subject or a header. async-nats hangs up on those that it
//! cannot parse, and it splits at any Unicode space, by which a user could name another subscription of the same
//! connection, such as a node's orders. So requests come this way: without headers, and split as the server splits them.

use std::{pin::Pin, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::{Buf, Bytes, BytesMut};
use muster_schemas::limits;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    sync::{mpsc, oneshot, watch},
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        pki_types::{CertificateDer, pem::PemObject},
    },
};
use tracing::warn;

use crate::{certificates, identity::Credential};

/// Writing is what shows that the other end has gone.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(3);
/// Of the requests that a busy service has not looked at yet. Past either, they are dropped, and clients repeat them.
const WAITING: usize = 65_536;
const WAITING_BYTES: usize = 512 << 20;

pub(crate) struct Arrival {
    pub subject: String,
    pub reply: String,
    pub payload: Bytes,
    _room: tokio::sync::OwnedSemaphorePermit,
}

#[derive(Debug, PartialEq)]
enum Operation {
    Message { subscription: usize, subject: Bytes, reply: Bytes, payload: Bytes },
    Other(Bytes),
}

/// Nothing, until one has arrived whole.
fn take(buffer: &mut BytesMut) -> Result<Option<Operation>> {
    let Some(end) = buffer.windows(2).position(|pair| pair == b"\r\n") else { return Ok(None) };
    let Some(arguments) = buffer[..end].strip_prefix(b"MSG ") else {
        let line = buffer.split_to(end).freeze();
        buffer.advance(2);
        return Ok(Some(Operation::Other(line)));
    };
    let words: Vec<&[u8]> = arguments.split(|byte| *byte == b' ').filter(|word| !word.is_empty()).collect();
    let (subject, subscription, reply, length) = match words[..] {
        [subject, subscription, length] => (subject, subscription, &[][..], length),
        [subject, subscription, reply, length] => (subject, subscription, reply, length),
        _ => bail!("the server sent a malformed message"),
    };
    let number = |digits| anyhow::Ok(str::from_utf8(digits)?.parse::<usize>()?);
    let (subscription, length) = (number(subscription)?, number(length)?);
    ensure!(length <= limits::MESSAGE_BYTES, "the server sent a message of {length} bytes");
    if buffer.len() < end + length + 4 {
        buffer.reserve(end + length + 4 - buffer.len());
        return Ok(None);
    }
    // Copies, so that a request which waits for hours does not keep the whole buffer.
    let [subject, reply, payload] = [subject, reply, &buffer[end + 2..][..length]].map(Bytes::copy_from_slice);
    buffer.advance(end + length + 4);
    Ok(Some(Operation::Message { subscription, subject, reply, payload }))
}

fn plain(subject: Bytes) -> Option<String> {
    let is_plain = !subject.is_empty() && subject.iter().all(u8::is_ascii_graphic);
    String::from_utf8(subject.into()).ok().filter(|_| is_plain)
}

trait Wire: AsyncRead + AsyncWrite + Send {}
impl<T: AsyncRead + AsyncWrite + Send> Wire for T {}

struct Subscription {
    subject: String,
    arrivals: mpsc::Sender<Arrival>,
    /// Told once the server has it.
    made: Option<oneshot::Sender<()>>,
}

#[derive(Clone)]
pub(crate) struct Inlet(mpsc::UnboundedSender<Subscription>);

struct Listener {
    credential: Credential,
    /// The daemon's own connection. This one follows it from server to server.
    client: async_nats::Client,
    connections: watch::Receiver<()>,
    wishes: mpsc::UnboundedReceiver<Subscription>,
    subscriptions: Vec<Subscription>,
    room: Arc<tokio::sync::Semaphore>,
}

impl Inlet {
    /// It connects at the first subscription.
    pub fn new(credential: Credential, client: async_nats::Client, connections: watch::Receiver<()>) -> Self {
        let ((inlet, wishes), room) = (mpsc::unbounded_channel(), tokio::sync::Semaphore::new(WAITING_BYTES).into());
        tokio::spawn(Listener { credential, client, connections, wishes, subscriptions: Vec::new(), room }.run());
        Self(inlet)
    }

    pub async fn subscribe(&self, subject: String) -> Result<mpsc::Receiver<Arrival>> {
        let ((arrivals, receiver), (made, is_made)) = (mpsc::channel(WAITING), oneshot::channel());
        let _ = self.0.send(Subscription { subject, arrivals, made: Some(made) });
        Ok(is_made.await.map(|()| receiver)?)
    }
}

impl Listener {
    async fn run(mut self) {
        let Some(first) = self.wishes.recv().await else { return };
        self.subscriptions.push(first);
        let mut last_complaint = String::new();
        loop {
            // The daemon's own connection reports an outage.
            if self.client.connection_state() == async_nats::connection::State::Connected
                && let Err(problem) = self.listen().await
                && !problem.is::<std::io::Error>()
                && std::mem::replace(&mut last_complaint, problem.to_string()) != last_complaint
            {
                warn!("cannot hear requests: {problem:#}");
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    async fn dial(&self, buffer: &mut BytesMut) -> Result<Pin<Box<dyn Wire>>> {
        let server = self.client.server_info();
        let socket = TcpStream::connect((server.host.as_str(), server.port)).await?;
        socket.set_nodelay(true)?;
        let mut wire: Pin<Box<dyn Wire>> = match &self.credential.authority {
            Some(authority) => {
                let mut roots = RootCertStore::empty();
                roots.add(CertificateDer::from_pem_file(authority)?)?;
                #[expect(deprecated, reason = "it is the provider that async-nats uses")]
                let config =
                    ClientConfig::builder_with_provider(tokio_rustls::rustls::crypto::ring::default_provider().into());
                let config =
                    config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
                let connector = TlsConnector::from(Arc::new(config));
                Box::pin(connector.connect(certificates::SERVER_NAME.try_into()?, socket).await?)
            }
            None => Box::pin(socket),
        };
        let greeting = loop {
            match take(buffer)? {
                Some(Operation::Other(line)) => break line,
                _ => fill(&mut wire, buffer).await?,
            }
        };
        let is_trusted = self.credential.authority.is_some() || muster_host::machine::is_own_port(server.port);
        ensure!(is_trusted, "another user's process has taken the cluster's port");
        let greeting: Value =
            serde_json::from_slice(greeting.strip_prefix(b"INFO").context("the server is not NATS")?)?;
        let nonce = greeting["nonce"].as_str().unwrap_or_default();
        let signature = nkeys::KeyPair::from_seed(&self.credential.seed)?.sign(nonce.as_bytes())?;
        let hello = json!({
            "verbose": false, "headers": false, "name": self.credential.name,
            "jwt": self.credential.jwt, "sig": URL_SAFE_NO_PAD.encode(signature),
        });
        wire.write_all(format!("CONNECT {hello}\r\n").as_bytes()).await?;
        Ok(wire)
    }

    /// Returns when the daemon's own connection has moved.
    async fn listen(&mut self) -> Result<()> {
        self.connections.mark_unchanged();
        let mut buffer = BytesMut::new();
        let mut wire = tokio::time::timeout(HANDSHAKE_PATIENCE, self.dial(&mut buffer)).await??;
        // For each ping that is on its way: how many subscriptions went before it.
        let (mut asked, mut pings) = (0, std::collections::VecDeque::new());
        let mut ticks = tokio::time::interval(PING_INTERVAL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let mut said = String::new();
            tokio::select! {
                filled = fill(&mut wire, &mut buffer) => filled?,
                Ok(()) = self.connections.changed() => return Ok(()),
                Some(wish) = self.wishes.recv() => {
                    self.subscriptions.push(wish);
                    ticks.reset_immediately();
                }
                _ = ticks.tick() => {
                    ensure!(pings.len() < 3, "the server is silent");
                    for (number, Subscription { subject, .. }) in self.subscriptions.iter().enumerate().skip(asked) {
                        said += &format!("SUB {subject} {number}\r\n");
                    }
                    asked = self.subscriptions.len();
                    pings.push_back(asked);
                    said += "PING\r\n";
                }
            }
            while let Some(operation) = take(&mut buffer)? {
                match operation {
                    Operation::Message { subscription, subject, reply, payload } => {
                        self.deliver(subscription, subject, reply, payload);
                    }
                    Operation::Other(line) if line == "PING" => said += "PONG\r\n",
                    Operation::Other(line) if line == "PONG" => {
                        let made = self.subscriptions.iter_mut().take(pings.pop_front().unwrap_or(0));
                        made.filter_map(|own| own.made.take()).for_each(|made| _ = made.send(()));
                    }
                    Operation::Other(line) => ensure!(!line.starts_with(b"-ERR"), "{}", line.escape_ascii()),
                }
            }
            if !said.is_empty() {
                wire.write_all(said.as_bytes()).await?;
                wire.flush().await?;
            }
        }
    }

    fn deliver(&self, subscription: usize, subject: Bytes, reply: Bytes, payload: Bytes) -> Option<()> {
        let _room =
            self.room.clone().try_acquire_many_owned((subject.len() + reply.len() + payload.len()) as u32).ok()?;
        let arrival = Arrival { subject: plain(subject)?, reply: plain(reply)?, payload, _room };
        self.subscriptions.get(subscription)?.arrivals.try_send(arrival).ok()
    }
}

async fn fill(wire: &mut Pin<Box<dyn Wire>>, buffer: &mut BytesMut) -> std::io::Result<()> {
    buffer.reserve(if buffer.capacity() - buffer.len() < 4096 { 32 << 10 } else { 0 });
    match wire.read_buf(buffer).await? {
        0 => Err(std::io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ascii_spaces_split_and_a_message_may_come_in_any_pieces() {
        let stream = b"PING\r\nMSG a\xc2\xa07 1 4\r\n\r\nxy\r\nMSG b 2 \xff 0\r\n\r\n";
        let message = |subscription, [subject, reply, payload]: [&'static [u8]; 3]| Operation::Message {
            subscription,
            subject: subject.into(),
            reply: reply.into(),
            payload: payload.into(),
        };
        let expected = [
            Operation::Other("PING".into()),
            message(1, [b"a\xc2\xa07", b"", b"\r\nxy"]),
            message(2, [b"b", b"\xff", b""]),
        ];
        for size in 1..stream.len() {
            let (mut buffer, mut taken) = (BytesMut::new(), Vec::new());
            for piece in stream.chunks(size) {
                buffer.extend_from_slice(piece);
                taken.extend(std::iter::from_fn(|| take(&mut buffer).unwrap()));
            }
            assert_eq!(taken, expected);
        }
    }
}
