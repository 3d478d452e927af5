//! The commands' side of a request. It blocks and needs no runtime, so a command starts quickly.
//!
//! A request is repeated until it is answered, which carries a client through the restart of any
//! daemon. Services drop the repeats of what they are still working on.

mod link;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use link::Link;
pub use link::{Transport, fetch_credential};
use muster_schemas::{
    api::{Call, NextPage, Page, Refusal, Reply, federation::Forward},
    codec,
    directory::ClusterDir,
    ids::Name,
    subjects::Service,
};
use serde::de::IgnoredAny;

use crate::{
    frames::MAX_CLIENT_FRAME,
    relay::{Envelope, FromClient, ToClient},
};

const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_REPEAT: Duration = Duration::from_millis(500);
const SLOWEST_REPEAT: Duration = Duration::from_secs(3);
const RECONNECT_PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("no cluster is running in {dir}, or its gateway is down ({cause}); `muster up` starts it")]
    NotRunning { dir: ClusterDir, cause: std::io::Error },
    #[error("{0}")]
    Denied(String),
    #[error("the cluster's {0} did not answer; `muster status` shows its health")]
    NoAnswer(String),
    #[error("cannot read the cluster's reply: {0}")]
    Garbled(#[from] codec::DecodeError),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

/// Stands for a request that has not been answered yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

/// The other site that a request is for, and whether it waits out an outage of that.
#[derive(Clone)]
struct Way(Option<Name>, bool);

impl Way {
    fn envelope(&self, route: String, payload: Bytes) -> Envelope {
        let Self(Some(site), is_patient) = self.clone() else { return Envelope { route, payload } };
        let call = Forward { site, route, payload, is_patient };
        Envelope { route: call.service().route(Forward::VERB), payload: codec::encode(&call) }
    }

    fn envelope_of<C: Call>(&self, call: &C) -> Envelope {
        self.envelope(call.service().route(C::VERB), codec::encode(call))
    }
}

struct Pending {
    service: Service,
    way: Way,
    envelope: Envelope,
    repeat_at: Instant,
    repeat_after: Duration,
    /// The pages of a long reply so far.
    received: Vec<u8>,
}

impl Pending {
    fn send(&mut self, link: &mut Link, tag: u64) {
        link.send(&FromClient::Request(tag, self.envelope.clone()));
        self.repeat_at = Instant::now() + self.repeat_after;
        // It grows slowly, so that a command which has waited for a takeover does not wait much longer.
        self.repeat_after = SLOWEST_REPEAT.min(self.repeat_after + self.repeat_after / 12);
    }
}

pub struct Answer {
    pub ticket: Ticket,
    payload: Bytes,
}

impl Answer {
    pub fn decode<C: Call>(&self) -> Result<C::Reply, CallError> {
        match codec::decode(&self.payload)? {
            Reply::Ok(value) => Ok(value),
            Reply::Err(refusal) => Err(refusal.into()),
            Reply::Page(_) => Err(Refusal::Malformed("a page inside a page".into()).into()),
        }
    }
}

pub struct Client {
    dir: ClusterDir,
    transport: Transport,
    /// Unset during an outage.
    link: Option<Link>,
    /// By the tag on the wire, which is the ticket's until a further page is asked for.
    pending: BTreeMap<u64, (Ticket, Pending)>,
    next_tag: u64,
    /// No request is due before this, so a wide step's thousands need not be looked at for each answer.
    due: Option<Instant>,
    will: Option<Envelope>,
    /// How long [`Self::call`] waits.
    pub patience: Duration,
    /// The other site that the next requests are for.
    pub site: Option<Name>,
    /// Those requests wait out an outage of that site, instead of being refused after a few seconds.
    pub outlasts_outages: bool,
}

impl Client {
    /// A socket that refuses belongs to a gateway that was killed. Its successor gets `grace` to appear.
    pub fn connect(dir: &ClusterDir, transport: Transport, grace: Duration) -> Result<Self, CallError> {
        let deadline = Instant::now() + grace;
        let link = loop {
            match Link::open(dir, transport) {
                Err(CallError::NotRunning { cause, .. })
                    if cause.kind() == std::io::ErrorKind::ConnectionRefused && Instant::now() < deadline =>
                {
                    std::thread::sleep(RECONNECT_PAUSE);
                }
                other => break other?,
            }
        };
        let (pending, link) = (BTreeMap::new(), Some(link));
        let (dir, site, outlasts_outages) = (dir.clone(), None, false);
        Ok(Self {
            dir,
            transport,
            link,
            pending,
            next_tag: 0,
            due: None,
            will: None,
            patience: PATIENCE,
            site,
            outlasts_outages,
        })
    }

    /// For a request that is answered at once.
    pub fn call<C: Call>(&mut self, call: &C) -> Result<C::Reply, CallError> {
        let answer = self.call_until(call, Some(Instant::now() + self.patience))?;
        answer.ok_or_else(|| self.silence(call))
    }

    pub fn silence<C: Call>(&self, call: &C) -> CallError {
        self.site.clone().map_or(CallError::NoAnswer(call.service().to_string()), |site| Refusal::Silent(site).into())
    }

    /// For a request that is answered when something happens.
    pub fn wait<C: Call>(&mut self, call: &C) -> Result<C::Reply, CallError> {
        let before = std::mem::replace(&mut self.outlasts_outages, true);
        let answer = self.call_until(call, None);
        self.outlasts_outages = before;
        answer?.ok_or_else(|| self.silence(call))
    }

    /// Nothing, if the deadline comes first. Answers to earlier requests are dropped.
    pub fn call_until<C: Call>(&mut self, call: &C, deadline: Option<Instant>) -> Result<Option<C::Reply>, CallError> {
        self.pending.clear();
        self.begin(call)?;
        self.next_answer(deadline)?.map(|answer| answer.decode::<C>()).transpose()
    }

    /// Sends a request; [`Self::next_answer`] brings its answer.
    pub fn begin<C: Call>(&mut self, call: &C) -> Result<Ticket, CallError> {
        let way = Way(self.site.clone(), self.outlasts_outages);
        let envelope = way.envelope_of(call);
        Refusal::check_limit("The request's size in bytes", envelope.payload.len(), MAX_CLIENT_FRAME - 1024)?;
        let ticket = Ticket(self.next_tag);
        let pending = Pending {
            service: call.service(),
            way,
            envelope,
            repeat_at: Instant::now(),
            repeat_after: FIRST_REPEAT,
            received: Vec::new(),
        };
        self.enqueue(ticket, pending);
        Ok(ticket)
    }

    /// For a request that may be lost, and whose answer does not matter.
    pub fn send_once<C: Call>(&mut self, call: &C) {
        let request = FromClient::Request(self.next_tag, Way(self.site.clone(), true).envelope_of(call));
        self.link.iter_mut().for_each(|link| link.send(&request));
        self.next_tag += 1;
    }

    fn enqueue(&mut self, ticket: Ticket, mut pending: Pending) {
        self.link.iter_mut().for_each(|link| pending.send(link, self.next_tag));
        self.due = self.due.into_iter().chain([pending.repeat_at]).min();
        self.pending.insert(self.next_tag, (ticket, pending));
        self.next_tag += 1;
    }

    /// Has the gateway send this request if the process ends, however it ends.
    pub fn leave_will<C: Call>(&mut self, call: Option<&C>) {
        self.will = call.map(|call| Way(self.site.clone(), true).envelope_of(call));
        if let Some(link) = &mut self.link {
            link.leave_will(self.will.clone());
        }
    }

    pub fn has_will(&self) -> bool {
        self.will.is_some()
    }

    /// Sends the requests that are due, and says when the next one is.
    fn transmit(&mut self) -> Option<Instant> {
        let (link, now) = (self.link.as_mut()?, Instant::now());
        if self.due.is_some_and(|due| due <= now) {
            // Those that are nearly due go too, which bounds how often this looks.
            let due = self
                .pending
                .iter_mut()
                .filter(|(_, (_, pending))| pending.repeat_at <= now + pending.repeat_after / 40);
            due.for_each(|(tag, (_, pending))| pending.send(link, *tag));
            self.due = self.pending.values().map(|(_, pending)| pending.repeat_at).min();
        }
        self.due
    }

    fn reconnect(&mut self) {
        std::thread::sleep(RECONNECT_PAUSE);
        if !self.link.as_mut().is_some_and(|link| link.mend(&self.dir)) {
            self.link = Link::open(&self.dir, self.transport).ok();
        }
        if let Some(link) = &mut self.link {
            // Having none must not withdraw that of another of the process's clients.
            self.will.iter().for_each(|will| link.leave_will(Some(will.clone())));
            self.pending.values_mut().for_each(|(_, pending)| pending.repeat_at = Instant::now());
            self.due = Some(Instant::now());
        }
    }

    /// The answer to any request that has been begun, or nothing if the deadline comes first.
    pub fn next_answer(&mut self, deadline: Option<Instant>) -> Result<Option<Answer>, CallError> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            let wake = [self.transmit(), deadline].into_iter().flatten().min();
            match self.link.as_mut().map(|link| link.receive(wake)) {
                None | Some(Err(_)) => self.reconnect(),
                Some(Ok(Some(ToClient::Reply(tag, payload)))) => {
                    if let Some(answer) = self.accept(tag, payload) {
                        return Ok(Some(answer));
                    }
                }
                Some(Ok(Some(ToClient::Unheard(tag)))) => {
                    if let Some((_, pending)) = self.pending.get_mut(&tag) {
                        pending.repeat_at = Instant::now() + pending.repeat_after / 20;
                        self.due = self.due.into_iter().chain([pending.repeat_at]).min();
                    }
                }
                Some(Ok(Some(ToClient::Denied(why)))) => return Err(CallError::Denied(why)),
                Some(Ok(Some(ToClient::Credential(_)) | None)) => {}
            }
        }
        Ok(None)
    }

    fn accept(&mut self, tag: u64, payload: Bytes) -> Option<Answer> {
        let (ticket, mut pending) = self.pending.remove(&tag)?;
        let is_page = payload.starts_with(b"\x81\xa4Page");
        let Some(Ok(Reply::<IgnoredAny>::Page(Page { bytes, next }))) = is_page.then(|| codec::decode(&payload)) else {
            return Some(Answer { ticket, payload });
        };
        pending.received.extend_from_slice(&bytes);
        let Some(next) = next else { return Some(Answer { ticket, payload: pending.received.into() }) };
        pending.envelope = pending.way.envelope(pending.service.route(NextPage::VERB), codec::encode(&next));
        (pending.repeat_at, pending.repeat_after) = (Instant::now(), SLOWEST_REPEAT);
        self.enqueue(ticket, pending);
        None
    }
}
