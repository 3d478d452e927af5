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
    wills::Wills,
};

/// How often a dead client's last request is sent, a second apart, until it is answered.
const WILL_TRIES: u32 = 3600;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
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
    office: Option<Office>,
}

/// What only the gateway has.
pub(crate) struct Office {
    pub authority: Authority,
    pub wills: Wills,
}

impl Relay {
    /// `users` is one uid, or the wildcard. One subscription serves all sessions, since making one
    /// costs the server more than a request does.
    pub async fn start(
        client: async_nats::Client,
        site: &str,
        users: &str,
        office: Option<Office>,
    ) -> Result<Arc<Self>> {
        let (subjects, id) = (Subjects::new(site), fastrand::u64(..));
        let mut replies = client.subscribe(subjects.inbox(users, format!("{id:x}.*.*"))).await?;
        let relay = Arc::new(Self { client, subjects, id, sessions: Mutex::default(), office });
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

    fn open_session(&self, uid: Uid) -> (u64, mpsc::UnboundedReceiver<ToClient>) {
        let (session, (sender, replies)) = (fastrand::u64(..), mpsc::unbounded_channel());
        self.sessions().insert(session, (uid, sender));
        (session, replies)
    }

    pub async fn serve(&self, stream: UnixStream, uid: Uid) -> Result<()> {
        let pid = stream.peer_cred()?.pid().unwrap_or(0);
        let ((session, mut replies), mut will) = (self.open_session(uid), None);
        let result = self.converse(stream, (uid, pid), session, &mut replies, &mut will).await;
        self.sessions().remove(&session);
        if let Some(will) = will {
            self.carry_out(uid, pid, will).await;
        }
        result
    }

    async fn carry_out(&self, uid: Uid, pid: i32, will: Envelope) {
        let (session, mut replies) = self.open_session(uid);
        for _ in 0..WILL_TRIES {
            let answered = async { while !matches!(replies.recv().await, Some(ToClient::Reply(..))) {} };
            let refused = self.forward(uid, session, 0, will.clone()).await.is_err();
            if refused || tokio::time::timeout(Duration::from_secs(1), answered).await.is_ok() {
                break;
            }
        }
        self.sessions().remove(&session);
        let wills = self.office.iter().map(|office| &office.wills);
        wills
            .filter(|wills| wills.get(pid).is_some_and(|kept| kept.envelope == will))
            .for_each(|wills| wills.set(pid, uid, None));
    }

    /// Watches the clients of the last gateway, which may never connect to this one.
    pub async fn adopt_wills(&self) {
        let Some(Office { wills, .. }) = &self.office else { return };
        let mut pids = wills.pids();
        while !pids.is_empty() {
            let (due, living): (Vec<_>, Vec<_>) =
                pids.iter().filter_map(|pid| wills.get(*pid)).partition(|will| will.is_due());
            futures::future::join_all(due.into_iter().map(|will| self.carry_out(will.uid, will.pid, will.envelope)))
                .await;
            pids = living.iter().map(|will| will.pid).collect();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    /// While a reply waits for the client to read it, no request is taken: a stalled client holds
    /// only the replies that it has already asked for.
    async fn converse(
        &self,
        stream: UnixStream,
        (uid, pid): (Uid, i32),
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
                    match (codec::decode(&frame)?, &self.office) {
                        (FromClient::Request(tag, envelope), _) => {
                            self.forward(uid, session, tag, envelope).await?;
                            continue;
                        }
                        (FromClient::Will(envelope), office) => {
                            // A client in another pid namespace may have no id here.
                            office.iter().filter(|_| pid > 0).for_each(|office| office.wills.set(pid, uid, envelope.as_ref()));
                            *will = envelope;
                            continue;
                        }
                        (FromClient::Credential, Some(office)) => ToClient::Credential(office.authority.for_user(uid)?),
                        (FromClient::Credential, None) => bail!("this relay has no keys"),
                    }
                }
            };
            // A client that has gone may still have withdrawn its will; the next read tells.
            let _ = frames.send(codec::encode(&answer)).await;
        }
    }
}
