//! The requests about other sites, most of which come from the federation daemon.

use muster_bus::{Outgoing, Request};
use muster_schemas::api::{Call, federation::*};

use super::Scheduler;

impl Scheduler {
    /// The request back, if it is about something else; nothing, if its reply has to wait.
    pub(super) fn answer_about_sites(&mut self, request: Request) -> Result<Option<Outgoing>, Box<Request>> {
        let (core, users) = (&mut self.core, &mut self.users);
        Ok(Some(match request.verb() {
            GetSites::VERB => request.answer(|_, _: GetSites| Ok(core.sites())),
            SetFeatures::VERB => request.answer(|uid, call: SetFeatures| core.set_features(uid, call)),
            Confer::VERB => request.answer(|uid, call: Confer| core.confer(uid, call)),
            Identify::VERB => request.answer(|uid, Identify { site, users: names }| {
                core.check_superuser(uid)?;
                let found = names.iter().map(|name| core.identify(&site, name, &mut |name| users.named(name)));
                Ok(found.map(|found| found.map_or_else(|other| other, |own| Identity::User(own.owner.uid))).collect())
            }),
            Deliver::VERB => {
                request.answer(|uid, call: Deliver| core.deliver(uid, call, &mut |name| users.named(name)))
            }
            Collect::VERB => {
                let uid = request.responder.uid;
                match request.decode().and_then(|call| Ok((core.acknowledge(uid, &call)?, call))) {
                    Ok((after, Collect { site, .. })) => {
                        self.couriers.insert(site, (after, request.responder));
                        return Ok(None);
                    }
                    Err(refusal) => request.responder.refuse(refusal),
                }
            }
            _ => return Err(request.into()),
        }))
    }

    /// Like every reply, letters leave only after the commit of the events that wrote them.
    pub(super) fn answer_couriers(&mut self) {
        for (site, (after, responder)) in std::mem::take(&mut self.couriers) {
            match self.core.collect(&site, after) {
                Some(post) => self.replies.push(responder.reply::<Collect>(Ok(post))),
                None => drop(self.couriers.insert(site, (after, responder))),
            }
        }
    }
}
