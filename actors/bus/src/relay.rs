//! Carries a client's requests to NATS and the replies back. The gateway does this for every local
//! user; a client that connects to NATS itself runs the same code for one.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use async_nats::StatusCode;
use bytes::Bytes;
use futures::{SinkExt, StreamExt};
use muster_schemas::{
    api::Refusal,
    codec,
    ids::Uid,
    subjects::{self, Subjects},
};
use serde::{Deserialize, Serialize};
use tokio::{
    net::UnixStream,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
};

use crate::{
    frames::{self, MAX_CLIENT_FRAME},
    identity::{Authority, Credential},
    vouching::{Unvouched, Voucher},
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

/// Replies past this, to a client that does not read them, are dropped. It would ask again.
const UNREAD_BYTES: usize = 64 << 20;

/// The permit stands for its size.
type Unread = (ToClient, OwnedSemaphorePermit);
type Sessions = HashMap<u64, (Uid, mpsc::UnboundedSender<Unread>, Arc<Semaphore>)>;

/// Hands each reply to the session that asked, over whichever connection it came.
pub(crate) struct Switchboard {
    subjects: Subjects,
    id: u64,
    sessions: Mutex<Sessions>,
}

/// A connection whose replies go to a switchboard.
pub(crate) struct Line {
    pub client: async_nats::Client,
    router: tokio::task::JoinHandle<()>,
}

impl Line {
    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == async_nats::connection::State::Connected
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.router.abort();
    }
}

pub(crate) enum Uplink {
    /// One user's.
    Own(Line),
    /// A controller's gateway may speak for anybody.
    Trusted(Line, Box<Authority>),
    Vouched(Arc<Voucher>),
}

pub(crate) struct Relay {
    pub switchboard: Arc<Switchboard>,
    pub uplink: Uplink,
    /// Only a gateway keeps them on disk.
    pub wills: Option<Wills>,
}

impl Switchboard {
    pub fn new(site: &str) -> Arc<Self> {
        Arc::new(Self { subjects: Subjects::new(site), id: crate::secret_number(), sessions: Mutex::default() })
    }

    /// `users` is one uid, or the wildcard. One subscription serves all sessions, since making one
    /// costs the server more than a request does.
    pub async fn plug(self: &Arc<Self>, client: async_nats::Client, users: impl std::fmt::Display) -> Result<Line> {
        let inbox = self.subjects.inbox(users, format!("{:x}.*.*", self.id));
        let (mut replies, switchboard) = (client.subscribe(inbox).await?, self.clone());
        let router = tokio::spawn(async move {
            while let Some(message) = replies.next().await {
                switchboard.route(message);
            }
        });
        Ok(Line { client, router })
    }

    fn sessions(&self) -> MutexGuard<'_, Sessions> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn route(&self, message: async_nats::Message) -> Option<()> {
        let mut tokens = message.subject.rsplit('.');
        let (tag, session) = (tokens.next()?.parse().ok()?, tokens.next()?.parse().ok()?);
        let addressee: Uid = tokens.nth(1)?.parse().ok()?;
        let bytes = (message.payload.len() + size_of::<Unread>()) as u32;
        let frame = match message.status {
            Some(StatusCode::NO_RESPONDERS) => ToClient::Unheard(tag),
            _ => ToClient::Reply(tag, message.payload),
        };
        // A user can aim the reply to a request of their own at any session, under their own uid.
        let sessions = self.sessions();
        let (_, replies, room) = sessions.get(&session).filter(|(uid, ..)| *uid == addressee)?;
        replies.send((frame, room.clone().try_acquire_many_owned(bytes).ok()?)).ok()
    }

    fn open_session(&self, uid: Uid) -> (u64, mpsc::UnboundedReceiver<Unread>) {
        let (session, (sender, replies)) = (crate::secret_number(), mpsc::unbounded_channel());
        self.sessions().insert(session, (uid, sender, Semaphore::new(UNREAD_BYTES).into()));
        (session, replies)
    }
}

impl Relay {
    /// A request that cannot be sent yet is dropped, since the client repeats it. One that never can be is denied.
    async fn forward(&self, uid: Uid, session: u64, tag: u64, envelope: Envelope) -> Result<Option<ToClient>> {
        ensure!(subjects::is_valid_route(&envelope.route), "a request has an invalid subject");
        let vouched;
        let client = match &self.uplink {
            Uplink::Own(line) | Uplink::Trusted(line, _) => &line.client,
            Uplink::Vouched(voucher) => match voucher.line(uid).await {
                Ok((caller, client)) if caller == uid => {
                    vouched = client;
                    &vouched
                }
                Ok(_) => return Ok(Some(ToClient::Denied("root's last job on this host has ended".into()))),
                Err(Unvouched::Refused(refusal)) => return Ok(Some(ToClient::Denied(refusal.to_string()))),
                Err(Unvouched::Unanswered) => return Ok(None),
            },
        };
        let Switchboard { subjects, id, .. } = &*self.switchboard;
        let reply = subjects.inbox(uid, format_args!("{id:x}.{session}.{tag}"));
        client.publish_with_reply(subjects.api(uid, &envelope.route), reply, envelope.payload).await?;
        Ok(None)
    }

    async fn credential(&self, uid: Uid) -> Result<ToClient> {
        match &self.uplink {
            Uplink::Own(_) => Err(anyhow!("this relay has no keys")),
            Uplink::Trusted(_, authority) => Ok(ToClient::Credential(authority.for_user(uid)?)),
            Uplink::Vouched(voucher) => match voucher.lend(uid).await {
                Ok(credential) => Ok(ToClient::Credential(credential)),
                Err(Unvouched::Refused(refusal)) => Ok(ToClient::Denied(refusal.to_string())),
                Err(Unvouched::Unanswered) => Ok(ToClient::Unheard(u64::MAX)),
            },
        }
    }

    pub async fn serve(&self, stream: UnixStream, uid: Uid) -> Result<()> {
        let pid = stream.peer_cred()?.pid().unwrap_or(0);
        let ((session, mut replies), mut will) = (self.switchboard.open_session(uid), None);
        let result = self.converse(stream, (uid, pid), session, &mut replies, &mut will).await;
        self.switchboard.sessions().remove(&session);
        if let Some(will) = will {
            self.carry_out(uid, pid, will).await;
        }
        result
    }

    async fn carry_out(&self, uid: Uid, pid: i32, will: Envelope) {
        let (session, mut replies) = self.switchboard.open_session(uid);
        for _ in 0..WILL_TRIES {
            let answered = async { while !matches!(replies.recv().await, Some((ToClient::Reply(..), _))) {} };
            let refused = !matches!(self.forward(uid, session, 0, will.clone()).await, Ok(None));
            if refused || tokio::time::timeout(Duration::from_secs(1), answered).await.is_ok() {
                break;
            }
        }
        self.switchboard.sessions().remove(&session);
        self.wills
            .iter()
            .filter(|wills| wills.get(pid).is_some_and(|kept| kept.envelope == will))
            .for_each(|wills| wills.set(pid, uid, None));
    }

    /// Watches the clients of the last gateway, which may never connect to this one.
    pub async fn adopt_wills(&self) {
        let Some(wills) = &self.wills else { return };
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
        replies: &mut mpsc::UnboundedReceiver<Unread>,
        will: &mut Option<Envelope>,
    ) -> Result<()> {
        let mut frames = frames::asynchronous(stream, MAX_CLIENT_FRAME);
        loop {
            let answer = tokio::select! {
                biased;
                Some((reply, _)) = replies.recv() => reply,
                frame = frames.next() => {
                    let request = match frame {
                        Some(Ok(frame)) => codec::decode(&frame).map_err(|problem| problem.to_string()),
                        Some(Err(problem)) if problem.kind() == std::io::ErrorKind::InvalidData => Err(problem.to_string()),
                        _ => return Ok(()),
                    };
                    let is_sound = |request: &FromClient| !matches!(request, FromClient::Request(_, envelope) if !subjects::is_valid_route(&envelope.route));
                    let request = match request.and_then(|request| Some(request).filter(is_sound).ok_or("its subject is invalid".into())) {
                        Ok(request) => request,
                        Err(problem) => {
                            let denial = ToClient::Denied(Refusal::Malformed(problem).to_string());
                            let _ = frames.send(codec::encode(&denial)).await;
                            return Ok(());
                        }
                    };
                    match request {
                        FromClient::Request(tag, envelope) => match self.forward(uid, session, tag, envelope).await? {
                            Some(denial) => denial,
                            None => continue,
                        },
                        FromClient::Will(envelope) => {
                            // A client in another pid namespace may have no id here.
                            self.wills.iter().filter(|_| pid > 0).for_each(|wills| wills.set(pid, uid, envelope.as_ref()));
                            *will = envelope;
                            continue;
                        }
                        FromClient::Credential => self.credential(uid).await?,
                    }
                }
            };
            // A client that has gone may still have withdrawn its will; the next read tells.
            let _ = frames.send(codec::encode(&answer)).await;
        }
    }
}
