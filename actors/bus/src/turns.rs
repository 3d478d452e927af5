//! Users take turns at a service, so that one who floods it waits and the others do not.
//!
//! What does not fit in a user's queue is dropped, which costs a well-behaved client only a repeat.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use muster_schemas::ids::Uid;

const QUEUED_REQUESTS: usize = 4096;
const QUEUED_BYTES: usize = 64 << 20;
/// For this long after their queue has overflowed, a user gets at most one part in `FLOOD_SHARE` of the time.
const FLOOD_MEMORY: Duration = Duration::from_secs(1);
const FLOOD_SHARE: u32 = 10;
/// Timers are coarse, so a turn that comes late makes up for this much.
const CREDIT: Duration = Duration::from_millis(10);

struct Queue<T> {
    waiting: VecDeque<(T, usize)>,
    bytes: usize,
    /// Until when the user counts as flooding, and when their next turn is.
    flood: Option<(Instant, Instant)>,
}

pub(crate) struct Turns<T> {
    queues: HashMap<Uid, Queue<T>>,
    order: VecDeque<Uid>,
}

impl<T> Turns<T> {
    pub fn new() -> Self {
        Self { queues: HashMap::new(), order: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// Says whether a flood begins with it.
    pub fn push(&mut self, uid: Uid, request: T, bytes: usize, now: Instant) -> bool {
        let queue = self.queues.entry(uid).or_insert_with(|| {
            self.order.push_front(uid);
            Queue { waiting: VecDeque::new(), bytes: 0, flood: None }
        });
        if queue.waiting.len() < QUEUED_REQUESTS && queue.bytes + bytes <= QUEUED_BYTES {
            queue.bytes += bytes;
            queue.waiting.push_back((request, bytes));
            return false;
        }
        let next_turn = queue.flood.map_or(now, |(_, next_turn)| next_turn);
        queue.flood.replace((now + FLOOD_MEMORY, next_turn)).is_none()
    }

    /// The next request of the next user who may have one.
    pub fn pop(&mut self, now: Instant, may: impl Fn(Uid) -> bool) -> Option<T> {
        let is_due = |uid: &Uid| self.queues[uid].flood.is_none_or(|(until, next_turn)| until.min(next_turn) <= now);
        let uid = self.order.remove(self.order.iter().position(|uid| is_due(uid) && may(*uid))?)?;
        let queue = self.queues.get_mut(&uid)?;
        let (request, bytes) = queue.waiting.pop_front()?;
        queue.bytes -= bytes;
        match queue.waiting.is_empty() {
            true => drop(self.queues.remove(&uid)),
            false => self.order.push_back(uid),
        }
        Some(request)
    }

    /// The user's last request took this long.
    pub fn charge(&mut self, uid: Uid, cost: Duration, now: Instant) {
        if let Some((_, next_turn)) = self.queues.get_mut(&uid).and_then(|queue| queue.flood.as_mut()) {
            *next_turn = now.checked_sub(CREDIT + cost).unwrap_or(now).max(*next_turn) + cost * FLOOD_SHARE;
        }
    }

    /// When time alone gives somebody a turn.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let floods = self.queues.values().filter_map(|queue| queue.flood);
        floods.map(|(until, next_turn)| until.min(next_turn)).filter(|due| *due > now).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_and_slowed_and_others_pass_it() {
        let (mut turns, mut now, cost) = (Turns::new(), Instant::now(), Duration::from_millis(5));
        let [flooder, other] = [Uid(1), Uid(2)];
        assert_eq!((0..100_000).filter(|_| turns.push(flooder, "flood", 10, now)).count(), 1);
        assert_eq!(turns.queues[&flooder].waiting.len(), QUEUED_REQUESTS);
        let mut served = 0;
        for _ in 0..100 {
            turns.push(other, "other", 10, now);
            assert_eq!(turns.pop(now, |_| true), Some("other"));
            now += cost;
            if turns.pop(now, |_| true).is_some() {
                served += 1;
                turns.charge(flooder, cost, now);
            }
        }
        assert!((9..=12).contains(&served), "{served}");
        assert!(turns.next_due(now).is_some());
        assert_eq!(std::iter::from_fn(|| turns.pop(now + FLOOD_MEMORY, |_| true)).count(), QUEUED_REQUESTS - served);
    }
}
