//! Carries a client's requests to NATS and the replies back. The gateway does this for every local
//! user; a client that connects to NATS itself runs the same code for one.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use async_nats::StatusCode;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use muster_schemas::{
    codec,
    ids::Uid,
    subjects::{self, Subjects},
};
use serde::{Deserialize, Serialize};
use tokio::{net::UnixStream, sync::mpsc};

use crate::{
    frames::{self, MAX_CLIENT_FRAME},
    identity::{Authority, Credential},
};

/// How often a dead client's last request is sent, a second apart, until it is answered.
const WILL_TRIES: u32 = 3600;
const WILL_TAG: u64 = u64::MAX;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Envelope {
    /// The subject's tokens after the uid.
    pub route: String,
    pub payload: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromClient {
    Request(u64, Envelope),
    /// To be sent if the client goes away without withdrawing it.
    Will(Option<Envelope>),
    Credential,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToClient {
    Reply(u64, Bytes),
    /// Nothing listens on the request's subject.
    Unheard(u64),
    Credential(Credential),
    Denied(String),
}

type Sessions = HashMap<u64, (Uid, mpsc::UnboundedSender<ToClient>)>;

pub(crate) struct Relay {
    client: async_nats::Client,
    subjects: Subjects,
    id: u64,
    sessions: Mutex<Sessions>,
    authority: Option<Authority>,
}

impl Relay {
    /// `users` is one uid, or the wildcard. One subscription serves all sessions, since making one
    /// costs the server more than a request does.
    pub async fn start(
        client: async_nats::Client,
        site: &str,
        users: &str,
        authority: Option<Authority>,
    ) -> Result<Arc<Self>> {
        let (subjects, id) = (Subjects::new(site), fastrand::u64(..));
        let mut replies = client.subscribe(subjects.inbox(users, format!("{id:x}.*.*"))).await?;
        let relay = Arc::new(Self { client, subjects, id, sessions: Mutex::default(), authority });
        let router = relay.clone();
        tokio::spawn(async move {
            while let Some(message) = replies.next().await {
                router.route(message);
            }
        });
        Ok(relay)
    }

    fn sessions(&self) -> MutexGuard<'_, Sessions> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn route(&self, message: async_nats::Message) -> Option<()> {
        let mut tokens = message.subject.rsplit('.');
        let (tag, session) = (tokens.next()?.parse().ok()?, tokens.next()?.parse().ok()?);
        let addressee: Uid = tokens.nth(1)?.parse().ok()?;
        let frame = match message.status {
            Some(StatusCode::NO_RESPONDERS) => ToClient::Unheard(tag),
            _ => ToClient::Reply(tag, message.payload),
        };
        // A user can aim the reply to a request of their own at any session, under their own uid.
        self.sessions().get(&session).filter(|(uid, _)| *uid == addressee)?.1.send(frame).ok()
    }

    async fn forward(&self, uid: Uid, session: u64, tag: u64, envelope: Envelope) -> Result<()> {
        ensure!(subjects::is_valid_route(&envelope.route), "a request has an invalid subject");
        let reply = self.subjects.inbox(uid, format_args!("{:x}.{session}.{tag}", self.id));
        Ok(self.client.publish_with_reply(self.subjects.api(uid, &envelope.route), reply, envelope.payload).await?)
    }

    pub async fn serve(&self, stream: UnixStream, uid: Uid) -> Result<()> {
        let session = fastrand::u64(..);
        let (sender, mut replies) = mpsc::unbounded_channel();
        self.sessions().insert(session, (uid, sender));
        let mut will = None;
        let result = self.converse(stream, uid, session, &mut replies, &mut will).await;
        if let Some(will) = will {
            for _ in 0..WILL_TRIES {
                let answered = async { while !matches!(replies.recv().await, Some(ToClient::Reply(WILL_TAG, _))) {} };
                let refused = self.forward(uid, session, WILL_TAG, Envelope::clone(&will)).await.is_err();
                if refused || tokio::time::timeout(Duration::from_secs(1), answered).await.is_ok() {
                    break;
                }
            }
        }
        self.sessions().remove(&session);
        result
    }

    /// While a reply waits for the client to read it, no request is taken: a stalled client holds
    /// only the replies that it has already asked for.
    async fn converse(
        &self,
        stream: UnixStream,
        uid: Uid,
        session: u64,
        replies: &mut mpsc::UnboundedReceiver<ToClient>,
        will: &mut Option<Envelope>,
    ) -> Result<()> {
        let mut frames = frames::asynchronous(stream, MAX_CLIENT_FRAME);
        loop {
            let answer = tokio::select! {
                biased;
                Some(reply) = replies.recv() => reply,
                frame = frames.next() => {
                    let Some(Ok(frame)) = frame else { return Ok(()) };
                    match (codec::decode(&frame)?, &self.authority) {
                        (FromClient::Request(tag, envelope), _) => {
                            self.forward(uid, session, tag, envelope).await?;
                            continue;
                        }
                        (FromClient::Will(envelope), _) => {
                            *will = envelope;
                            continue;
                        }
                        (FromClient::Credential, Some(authority)) => ToClient::Credential(authority.for_user(uid)?),
                        (FromClient::Credential, None) => bail!("this relay has no keys"),
                    }
                }
            };
            // A client that has gone may still have withdrawn its will; the next read tells.
            let _ = frames.send(codec::encode(&answer)).await;
        }
    }
}
