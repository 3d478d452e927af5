//! The requests about hosts. The core decides, and this signs.

use std::time::{Duration, Instant};

use actix::prelude::*;
use muster_bus::{
    Outgoing, Request,
    identity::{self, Authority, server_name},
    seat::Seat,
};
use muster_schemas::{
    api::{Call, Refusal, hosts::*},
    hosts::{Address, CONTROLLERS, Duty, Roster},
    ids::Uid,
};
use tracing::{info, warn};

use super::{Scheduler, succession};

pub const ABSENT_AFTER: Duration = Duration::from_secs(4);

fn failed(problem: anyhow::Error) -> Refusal {
    Refusal::Failed(format!("{problem:#}"))
}

impl Scheduler {
    /// The request back, if it is about something else.
    pub(super) fn answer_about_hosts(&mut self, request: Request) -> Result<Outgoing, Box<Request>> {
        Ok(match request.verb() {
            Invite::VERB => request.answer(|uid, call| self.invite(uid, call)),
            Join::VERB => request.answer(|uid, call| self.join(uid, call)),
            Revoke::VERB => request.answer(|uid, call: Revoke| self.core.revoke(uid, call)),
            ListHosts::VERB => request.answer(|uid, _: ListHosts| self.core.list_hosts(uid)),
            Vouch::VERB => request.answer(|uid, Vouch { user, is_lent }| {
                let host = self.core.vouch(uid, user)?;
                host.map(|host| self.authority.vouch(host, user, is_lent).map_err(failed)).transpose()
            }),
            GetRoster::VERB => request.answer(|uid, call| self.roster(uid, &call)),
            _ => return Err(request.into()),
        })
    }

    /// Nothing else would show that the cluster has no controller to spare.
    pub(super) fn call_the_roll(&mut self, context: &mut Context<Self>) {
        let journal = self.journal.clone();
        let asked = async move { journal.silent_servers(ABSENT_AFTER).await }.into_actor(self);
        context.spawn(asked.map(|servers, scheduler, _| {
            let Ok(servers) = servers else { return };
            let follows = |place: usize| {
                let heard = scheduler.trimming.standbys[place].filter(|(_, heard)| heard.elapsed() < ABSENT_AFTER);
                heard.is_some() || scheduler.seat.place() == Some(place)
            };
            let absent = (0..CONTROLLERS).filter(|place| !follows(*place) || servers.contains(&server_name(*place)));
            let absent: Vec<String> = absent.map(|place| scheduler.core.state.hosts.controller(place)).collect();
            for name in absent.iter().filter(|name| !scheduler.absent.contains(name)) {
                warn!("{name} is not standing by");
            }
            scheduler.absent = absent;
        }));
    }

    fn invite(&mut self, uid: Uid, call: Invite) -> Result<Invited, Refusal> {
        self.core.check_superuser(uid)?;
        if !self.seat.endpoint.listens {
            let advice = "the cluster is on loopback: run `muster down`, and then `muster up --listen ADDRESS`";
            return Err(Refusal::Host(advice.into()));
        }
        let (guest, invitation) = self.core.invite(uid, call)?;
        let text = Authority::load(&self.dir).and_then(|authority| authority.for_invitation(guest, &invitation));
        Ok(Invited { text: text.map_err(failed)?, expires: invitation.expires })
    }

    fn join(&mut self, guest: Uid, call: Join) -> Result<Admission, Refusal> {
        let is_sound = |address: &Address| address.to_string().parse().as_ref() == Ok(address);
        if !call.facts.keys.iter().all(|key| identity::is_user_key(key)) || !call.facts.address.iter().all(is_sound) {
            return Err(Refusal::Malformed("a key or the address is invalid".into()));
        } else if call.facts.address.as_ref() == Some(&self.seat.endpoint.address) {
            return Err(Refusal::Host("that is the head's address: --listen takes this host's own".into()));
        }
        let name = call.name.clone();
        let host = self.core.join(guest, call)?;
        info!("the host {name} has joined");
        let is_standby = host.duties.contains(&Duty::Standby);
        let caller = if is_standby { Uid::ROOT } else { host.guest };
        Ok(Admission {
            jwt: self.authority.for_host(&name, &host).map_err(failed)?,
            roster: self.roster(caller, &GetRoster { known: None, ready: None })?,
            secrets: if is_standby { self.authority.secrets().map_err(failed)? } else { Vec::new() },
            guest: host.guest,
            duties: host.duties,
        })
    }

    fn roster(&mut self, uid: Uid, call: &GetRoster) -> Result<Roster, Refusal> {
        let roster = self.core.roster(uid, call, self.lease.is_some())?;
        if let Some(ready) = call.ready.filter(|_| !uid.is_guest()).and_then(|place| self.ready.get_mut(place)) {
            *ready = Some(Instant::now());
        }
        let is_fresh = |ready: &Option<Instant>| ready.is_some_and(|since| since.elapsed() < Duration::from_secs(2));
        let knows_all = || Seat::load(&self.dir).is_ok_and(|seat| seat.controllers().len() == CONTROLLERS);
        if self.lease.is_none() && self.ready.iter().all(is_fresh) && knows_all() {
            succession::begin_handover(&self.dir);
        }
        Ok(roster)
    }
}
