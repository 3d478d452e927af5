//! Users' requests to another site. Neither daemon repeats or waits for anything: the client repeats its request, and
//! the service at the far end drops the repeats, as it does for its own users.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use futures::StreamExt;
use muster_bus::{Outgoing, Request};
use muster_schemas::{
    api::{
        Refusal, Reply,
        federation::{Forward, Identify, Identity},
    },
    codec,
    ids::{Name, Uid},
};

use crate::{
    office::Office,
    translation,
    wire::{Body, Call},
};

/// A link that has just come back gets this long, before a request is told that the site does not answer.
const GRACE: Duration = Duration::from_secs(3);
/// A client repeats every few seconds for as long as it waits.
const ABANDONED: Duration = Duration::from_secs(30);
/// In each direction.
const MOST_WAITING: usize = 100_000;
const SCHEDULER_PATIENCE: Duration = Duration::from_secs(5);
/// Each holds its payload until the scheduler has said who the user is.
const MOST_BYTES_UNIDENTIFIED: usize = 256 << 20;
const INBOX: &str = "abroad";

struct Sent {
    site: Name,
    reply: String,
    first: Instant,
    last: Instant,
}

#[derive(Default)]
pub(crate) struct Calls {
    /// Makes a request's number from what its repeats have in common, so that nobody can guess it.
    key: RandomState,
    sent: HashMap<u64, Sent>,
    /// With the site and the number under which each came.
    received: HashMap<u64, (Name, u64, Instant)>,
    unidentified_bytes: usize,
}

impl Calls {
    pub fn forget_the_abandoned(&mut self) {
        self.sent.retain(|_, sent| sent.last.elapsed() < ABANDONED);
        self.received.retain(|_, (.., last)| last.elapsed() < ABANDONED);
    }
}

impl Office {
    pub fn forward(&self, request: Request) {
        if let Err(refusal) = request.decode().and_then(|call| self.send_call(&request, call)) {
            self.bus.send(request.responder.refuse(refusal));
        }
    }

    fn send_call(
        &self,
        request: &Request,
        Forward { site, route, payload, is_patient }: Forward,
    ) -> Result<(), Refusal> {
        if !self.routes.borrow().contains_key(&site) {
            return Err(Refusal::UnknownCluster(site.to_string()));
        }
        let mentioned = translation::mentioned(&route, &payload)?;
        let (mut calls, reply, now) = (self.calls.borrow_mut(), request.responder.reply_subject(), Instant::now());
        Refusal::check_limit("The number of requests to other sites", calls.sent.len(), MOST_WAITING)?;
        let id = calls.key.hash_one(reply);
        let sent =
            calls.sent.entry(id).or_insert(Sent { site: site.clone(), reply: reply.into(), first: now, last: now });
        sent.last = now;
        if self.is_up(&site) {
            let user = translation::name_of(request.responder.uid);
            self.send(&site, Body::Call(Call { id, user, mentioned, route, payload }));
        } else if !is_patient && sent.first.elapsed() >= GRACE {
            calls.sent.remove(&id);
            return Err(Refusal::Silent(site));
        }
        Ok(())
    }

    pub fn return_reply(&self, from: &Name, id: u64, payload: Bytes) {
        let mut calls = self.calls.borrow_mut();
        if calls.sent.get(&id).is_some_and(|sent| sent.site == *from) {
            calls
                .sent
                .remove(&id)
                .into_iter()
                .zip([payload])
                .for_each(|(sent, payload)| self.bus.send(Outgoing::new(sent.reply, payload)));
        }
    }

    /// Asks a service of this site, in the name of the local user that the caller is.
    pub fn admit(self: &Rc<Self>, from: &Name, call: Call) {
        let (office, site, bytes) = (self.clone(), from.clone(), call.payload.len() + 4096);
        let mut calls = self.calls.borrow_mut();
        if calls.unidentified_bytes + bytes > MOST_BYTES_UNIDENTIFIED || calls.received.len() >= MOST_WAITING {
            return;
        }
        calls.unidentified_bytes += bytes;
        actix::spawn(async move {
            let id = call.id;
            if let Err(refusal) = office.ask_for(&site, call).await {
                office.send(&site, Body::Reply { id, payload: codec::encode(&Reply::<()>::Err(refusal)) });
            }
            office.calls.borrow_mut().unidentified_bytes -= bytes;
        });
    }

    async fn ask_for(&self, site: &Name, Call { id, user, mentioned, route, payload }: Call) -> Result<(), Refusal> {
        translation::check_route(&route, mentioned.len())?;
        let users = [user].into_iter().chain(mentioned.iter().map(|(_, name)| name.clone())).collect();
        let Some(answer) = self.bus.ask(self.uid, &Identify { site: site.clone(), users }, SCHEDULER_PATIENCE).await
        else {
            return Ok(());
        };
        let mut identities = answer?.into_iter();
        let uid = match identities.next().ok_or(Refusal::Denied)? {
            Identity::User(uid) => uid,
            Identity::Stranger(why) if translation::needs_account(&route) => return Err(Refusal::UnknownUser(why)),
            Identity::Stranger(_) => Uid::STRANGER,
            Identity::Barred(why) => return Err(Refusal::Host(format!("{}: {why}", Refusal::Denied))),
        };
        let local = |identity| if let Identity::User(uid) = identity { uid } else { Uid::STRANGER };
        let uids = mentioned.into_iter().map(|(uid, _)| uid).zip(identities.map(local)).collect();
        let payload = translation::localised(&route, payload, &uids)?;
        let number = self.calls.borrow().key.hash_one((site, id));
        self.calls.borrow_mut().received.insert(number, (site.clone(), id, Instant::now()));
        self.bus.send_as(uid, &route, format!("{INBOX}.{number}"), payload).await
    }

    pub async fn hear_replies(self: &Rc<Self>) -> Result<()> {
        let replies = self.bus.subscribe(self.bus.subjects.inbox("*", format!("{INBOX}.*"))).await?;
        let office = self.clone();
        // One with a status only says that the service is away.
        actix::spawn(replies.filter(|reply| std::future::ready(reply.status.is_none())).for_each(move |reply| {
            let number = reply.subject.rsplit('.').next().and_then(|number| number.parse().ok());
            if let Some((site, id, _)) = number.and_then(|number| office.calls.borrow_mut().received.remove(&number)) {
                office.send(&site, Body::Reply { id, payload: reply.payload });
            }
            std::future::ready(())
        }));
        Ok(())
    }
}
