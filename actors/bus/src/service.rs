//! The answering side of a request: who is asking, repeats, and long replies.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
use async_nats::{Message, Subject};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use muster_schemas::{
    api::{Call, NextPage, Page, Refusal, Reply},
    codec,
    ids::Uid,
    subjects::Service,
};
use serde::Serialize;
use tracing::warn;

use crate::{Bus, Outgoing};

const PAGE_BYTES: usize = 2 << 20;
/// How long a long reply is kept after its reader last asked for a page.
const PAGE_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Desk {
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
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.desk.lock().unanswered.remove(self.reply.as_str());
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

    pub fn refuse(self, refusal: Refusal) -> Outgoing {
        self.reply_with::<()>(Err(refusal))
    }

    fn reply_with<T: Serialize>(self, result: Result<T, Refusal>) -> Outgoing {
        let mut payload = codec::encode(&result.map_or_else(Reply::Err, Reply::Ok));
        if payload.len() > PAGE_BYTES {
            let reply = fastrand::u64(..);
            let mut desk = self.claim.desk.lock();
            desk.long_replies.retain(|_, (_, asked)| asked.elapsed() < PAGE_PATIENCE);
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
        let messages = self.subscribe(self.subjects.api("*", &service.route("*"))).await?;
        let (bus, desk) = (self.clone(), SharedDesk::default());
        Ok(messages.filter_map(move |message| std::future::ready(bus.admit(&desk, message))))
    }

    fn admit(&self, desk: &SharedDesk, message: Message) -> Option<Request> {
        let reply = message.reply?;
        let Some(uid) = self.subjects.caller(&message.subject, &reply) else {
            warn!("dropped a request on {} that wants its reply outside the sender's inbox", message.subject);
            return None;
        };
        if !desk.lock().unanswered.insert(reply.to_string()) {
            return None;
        }
        let responder = Responder { uid, claim: Claim { desk: desk.clone(), reply } };
        let request = Request { subject: message.subject, payload: message.payload, responder };
        if request.verb() != NextPage::VERB {
            return Some(request);
        }
        let page = request.decode().map_or_else(Reply::Err, |next| desk.page(uid, next));
        self.send(request.responder.with_payload(codec::encode(&page)));
        None
    }
}
