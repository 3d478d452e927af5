//! The answering side of a request: who is asking, repeats, and long replies.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
use async_nats::Subject;
use bytes::Bytes;
use futures::Stream;
use muster_schemas::{
    api::{Call, NextPage, Page, Refusal, Reply},
    codec,
    ids::Uid,
    subjects::Service,
};
use serde::Serialize;
use tracing::warn;

use crate::{Bus, Outgoing, inlet::Arrival, turns::Turns};

const PAGE_BYTES: usize = 2 << 20;
/// How long a long reply is kept after its reader last asked for a page.
const PAGE_PATIENCE: Duration = Duration::from_secs(30);

/// Of one user. Past this, their oldest is dropped.
const LONG_REPLY_BYTES: usize = 1 << 30;
/// After a request that took longer, the connection gets to read and write before the next.
const SLOW_REQUEST: Duration = Duration::from_millis(1);

/// How many of one user's requests a service has in hand. The others wait for their turn.
fn most_at_once(service: &Service) -> usize {
    match service {
        // One less than it runs at a time.
        Service::Accounting => 3,
        // Most of these wait for a job.
        _ => 100_000,
    }
}

#[derive(Default)]
struct Desk {
    in_hand: HashMap<Uid, usize>,
    /// Wakes the intake when a request leaves the service's hands.
    freed: Arc<tokio::sync::Notify>,
    /// The reply subjects of the requests that are being worked on.
    unanswered: HashSet<String>,
    long_replies: HashMap<(Uid, u64), (Bytes, Instant)>,
}

#[derive(Clone, Default)]
struct SharedDesk(Arc<Mutex<Desk>>);

impl SharedDesk {
    fn lock(&self) -> MutexGuard<'_, Desk> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn page(&self, uid: Uid, NextPage { reply, offset }: NextPage) -> Reply<()> {
        let mut desk = self.lock();
        let Some((whole, asked)) = desk.long_replies.get_mut(&(uid, reply)).filter(|(whole, _)| offset < whole.len())
        else {
            return Reply::Err(Refusal::Failed("the rest of a long reply was lost: try again".into()));
        };
        *asked = Instant::now();
        let end = whole.len().min(offset + PAGE_BYTES);
        let page = Page {
            bytes: whole.slice(offset..end),
            next: (end < whole.len()).then_some(NextPage { reply, offset: end }),
        };
        if page.next.is_none() {
            desk.long_replies.remove(&(uid, reply));
        }
        Reply::Page(page)
    }
}

/// While this lives, repeats of its request are dropped: clients repeat whatever is unanswered.
pub(crate) struct Claim {
    desk: SharedDesk,
    reply: Subject,
    /// Set once the service has it.
    in_hand: Option<Uid>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut desk = self.desk.lock();
        desk.unanswered.remove(self.reply.as_str());
        if let Some(Entry::Occupied(mut count)) = self.in_hand.map(|uid| desk.in_hand.entry(uid)) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
            desk.freed.notify_waiters();
        }
    }
}

/// The right to answer one request.
pub struct Responder {
    pub uid: Uid,
    claim: Claim,
}

impl Responder {
    pub fn reply<C: Call>(self, result: Result<C::Reply, Refusal>) -> Outgoing {
        self.reply_with(result)
    }

    /// For a service that only passes the request on, and lets its repeats through by dropping this.
    pub fn reply_subject(&self) -> &str {
        &self.claim.reply
    }

    pub fn refuse(self, refusal: Refusal) -> Outgoing {
        self.reply_with::<()>(Err(refusal))
    }

    fn reply_with<T: Serialize>(self, result: Result<T, Refusal>) -> Outgoing {
        let mut payload = codec::encode(&result.map_or_else(Reply::Err, Reply::Ok));
        if payload.len() > PAGE_BYTES {
            let reply = fastrand::u64(..);
            let mut desk = self.claim.desk.lock();
            desk.long_replies.retain(|_, (_, asked)| asked.elapsed() < PAGE_PATIENCE);
            let own = desk.long_replies.iter().filter(|((uid, _), _)| *uid == self.uid);
            let mut own: Vec<_> = own.map(|(key, (whole, asked))| (*asked, *key, whole.len())).collect();
            own.sort();
            let mut held = payload.len();
            for (_, key, bytes) in own.into_iter().rev() {
                held += bytes;
                if held > LONG_REPLY_BYTES {
                    desk.long_replies.remove(&key);
                }
            }
            desk.long_replies.insert((self.uid, reply), (payload, Instant::now()));
            drop(desk);
            payload = codec::encode(&self.claim.desk.page(self.uid, NextPage { reply, offset: 0 }));
        }
        self.with_payload(payload)
    }

    fn with_payload(self, payload: Bytes) -> Outgoing {
        Outgoing { subject: self.claim.reply.clone(), payload, _claim: Some(self.claim) }
    }
}

pub struct Request {
    subject: Subject,
    payload: Bytes,
    pub responder: Responder,
}

impl Request {
    pub fn verb(&self) -> &str {
        self.subject.rsplit('.').next().unwrap_or_default()
    }

    pub fn decode<C: serde::de::DeserializeOwned>(&self) -> Result<C, Refusal> {
        codec::decode(&self.payload).map_err(|error| Refusal::Malformed(error.to_string()))
    }

    /// Decodes it, and words what `handle` makes of it as a reply.
    pub fn answer<C: Call>(self, handle: impl FnOnce(Uid, C) -> Result<C::Reply, Refusal>) -> Outgoing {
        let result = self.decode().and_then(|call| handle(self.responder.uid, call));
        self.responder.reply::<C>(result)
    }

    pub fn refuse_verb(self) -> Outgoing {
        let refusal = Refusal::Malformed(format!("no request is called {}", self.verb()));
        self.responder.refuse(refusal)
    }
}

impl Bus {
    /// The requests that users send to `service`.
    pub async fn serve(&self, service: Service) -> Result<impl Stream<Item = Request> + use<>> {
        let messages = self.inlet.subscribe(self.subjects.api("*", &service.route("*"))).await?;
        let (bus, most_at_once) = (self.clone(), most_at_once(&service));
        let intake =
            Intake { bus, desk: SharedDesk::default(), messages, turns: Turns::new(), most_at_once, last: None };
        Ok(Box::pin(futures::stream::unfold(intake, |mut intake| async { Some((intake.next().await?, intake)) })))
    }
}

/// Keeps the subscription empty, so that nobody's request waits behind another user's.
struct Intake {
    bus: Bus,
    desk: SharedDesk,
    messages: tokio::sync::mpsc::Receiver<Arrival>,
    turns: Turns<Request>,
    most_at_once: usize,
    /// Whose request was handed out last, and when. The service asks for the next when it has dealt with that.
    last: Option<(Uid, Instant)>,
}

impl Intake {
    async fn next(&mut self) -> Option<Request> {
        loop {
            if let Some((uid, since)) = self.last.take() {
                self.turns.charge(uid, since.elapsed(), Instant::now());
                if since.elapsed() > SLOW_REQUEST && !self.turns.is_empty() {
                    tokio::task::yield_now().await;
                }
            }
            let mut request = self.next_turn().await?;
            let uid = request.responder.uid;
            *self.desk.lock().in_hand.entry(uid).or_default() += 1;
            (request.responder.claim.in_hand, self.last) = (Some(uid), Some((uid, Instant::now())));
            if request.verb() != NextPage::VERB {
                return Some(request);
            }
            let page = request.decode().map_or_else(Reply::Err, |next| self.desk.page(uid, next));
            self.bus.send(request.responder.with_payload(codec::encode(&page)));
        }
    }

    async fn next_turn(&mut self) -> Option<Request> {
        let freed = self.desk.lock().freed.clone();
        loop {
            let freed = freed.notified();
            for _ in 0..u16::MAX {
                let Ok(message) = self.messages.try_recv() else { break };
                self.admit(message);
            }
            let now = Instant::now();
            let has_hands = |uid| self.desk.lock().in_hand.get(&uid).is_none_or(|count| *count < self.most_at_once);
            if let Some(request) = self.turns.pop(now, has_hands) {
                return Some(request);
            }
            let due = self.turns.next_due(now);
            tokio::select! {
                message = self.messages.recv() => self.admit(message?),
                () = freed, if !self.turns.is_empty() => {}
                () = async { tokio::time::sleep_until(due.unwrap_or(now).into()).await }, if due.is_some() => {}
            }
        }
    }

    fn admit(&mut self, message: Arrival) {
        let reply = Subject::from(message.reply);
        // Nothing is logged, since a user could fill the disk that way.
        let Some(uid) = self.bus.subjects.caller(&message.subject, &reply) else { return };
        if !self.desk.lock().unanswered.insert(reply.to_string()) {
            return;
        }
        let bytes = message.payload.len() + message.subject.len() + reply.len();
        let responder = Responder { uid, claim: Claim { desk: self.desk.clone(), reply, in_hand: None } };
        let request = Request { subject: message.subject.into(), payload: message.payload, responder };
        if self.turns.push(uid, request, bytes, Instant::now()) {
            warn!("uid {uid} sends more requests than can wait, and is slowed");
        }
    }
}
