//! A joined host has no signing key. Its gateway asks the scheduler for each user's credential, and holds a connection
//! for each user who is active.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use muster_schemas::{
    api::{Refusal, hosts::Vouch},
    ids::Uid,
};
use tracing::warn;

use crate::{
    Bus,
    identity::{Credential, VOUCHED_LIFE},
    relay::{Line, Switchboard},
    seat::{Membership, Seat},
};

const PATIENCE: Duration = Duration::from_secs(5);

/// Why a user has no connection.
pub(crate) enum Unvouched {
    Refused(Refusal),
    /// Asking again may work.
    Unanswered,
}

#[derive(Default)]
struct Slot {
    line: Option<Line>,
    was_used: bool,
}

pub(crate) struct Voucher {
    bus: Bus,
    seat: Seat,
    host: Membership,
    switchboard: Arc<Switchboard>,
    own: Line,
    /// Each is locked while its connection is being made.
    slots: Mutex<HashMap<Uid, Arc<tokio::sync::Mutex<Slot>>>>,
}

impl Voucher {
    pub async fn new(
        bus: Bus,
        seat: Seat,
        host: Membership,
        switchboard: Arc<Switchboard>,
    ) -> anyhow::Result<Arc<Self>> {
        let own = switchboard.plug(bus.client.clone(), host.guest).await?;
        Ok(Arc::new(Self { bus, seat, host, switchboard, own, slots: Mutex::default() }))
    }

    fn slots(&self) -> MutexGuard<'_, HashMap<Uid, Arc<tokio::sync::Mutex<Slot>>>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Nothing, for a root that must call as the host.
    pub async fn credential(&self, user: Uid, is_lent: bool) -> Result<Option<Credential>, Unvouched> {
        if user == self.host.guest {
            return Ok(None);
        }
        let answer = self.bus.ask(self.host.guest, &Vouch { user, is_lent }, PATIENCE).await;
        let jwt = answer.ok_or(Unvouched::Unanswered)?.map_err(Unvouched::Refused)?;
        let seed = &self.host.seeds[usize::from(is_lent)];
        Ok(jwt.map(|jwt| self.seat.credential(user.to_string(), jwt, seed.clone())))
    }

    /// For a user's own connection.
    pub async fn lend(&self, user: Uid) -> Result<Credential, Unvouched> {
        let lent = self.credential(user, true).await?;
        let own =
            || self.seat.credential(self.host.guest.to_string(), self.host.jwt.clone(), self.host.seeds[0].clone());
        Ok(lent.unwrap_or_else(own))
    }

    async fn dial(&self, user: Uid) -> Result<Option<Line>, Unvouched> {
        let Some(credential) = self.credential(user, false).await? else { return Ok(None) };
        let connect = async { self.switchboard.plug(credential.connect(credential.options()?).await?, user).await };
        let line: anyhow::Result<Line> = connect.await;
        line.map(Some).map_err(|problem| {
            warn!("cannot connect for uid {user}: {problem:#}");
            Unvouched::Unanswered
        })
    }

    /// The uid under which the user calls, and the connection for it.
    pub async fn line(self: &Arc<Self>, user: Uid) -> Result<(Uid, async_nats::Client), Unvouched> {
        let shared = self.slots().entry(user).or_default().clone();
        let mut slot = shared.lock().await;
        slot.was_used = true;
        if slot.line.is_none() {
            slot.line = self.dial(user).await?;
            if slot.line.is_some() {
                tokio::spawn(self.clone().renew(user, shared.clone()));
            }
        }
        let own = || (self.host.guest, self.own.client.clone());
        Ok(slot.line.as_ref().map_or_else(own, |line| (user, line.client.clone())))
    }

    /// The server drops a connection when its credential expires, so the next is made well before.
    async fn renew(self: Arc<Self>, user: Uid, slot: Arc<tokio::sync::Mutex<Slot>>) {
        loop {
            let expires = Instant::now() + VOUCHED_LIFE;
            // A clock that is set on a controller ends a credential early.
            let is_up = async || slot.lock().await.line.as_ref().is_some_and(Line::is_connected);
            while expires.saturating_duration_since(Instant::now()) > VOUCHED_LIFE / 2 && is_up().await {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            let mut next = None;
            while std::mem::take(&mut slot.lock().await.was_used) && Instant::now() < expires {
                match self.dial(user).await {
                    Err(Unvouched::Unanswered) => slot.lock().await.was_used = true,
                    answer => {
                        next = answer.ok().flatten();
                        break;
                    }
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            let mut slot = slot.lock().await;
            slot.line = next;
            if slot.line.is_none() {
                return;
            }
        }
    }
}
