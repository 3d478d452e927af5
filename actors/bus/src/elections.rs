//! When the server that leads the journal is lost, the other two wait 4 to 9 s before they elect another, and nats-server
//! has no setting for that. But a server that is asked to vote for a candidate whose log is behind its own refuses, and
//! stands itself within a second. So a controller's gateway makes that request in the name of a leader that has gone quiet.
//!
//! Raft allows for such a request at any time: a leader that came back with an empty disk would send the same. Its format
//! is the server's own, and one that has another drops it and waits as before.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use jiff::SignedDuration;
use serde::Deserialize;
use serde_json::json;
use tracing::warn;

use crate::{Bus, Outgoing};

/// Two of a leader's heartbeats.
const QUIET: Duration = Duration::from_secs(2);
/// A term that has no leader after so long had a split vote, and the servers would wait 4 to 9 s again.
const UNDECIDED: Duration = Duration::from_secs(1);
/// After these it is left to the servers: they may be slow, or too few.
const MOST_REPEATS: u32 = 2;
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
struct Answer {
    /// By account, and by name.
    data: HashMap<String, HashMap<String, Group>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    leader: String,
    term: u64,
    /// The term of its last entry.
    pterm: u64,
    /// The other servers.
    peers: HashMap<String, Peer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Peer {
    last_seen: String,
}

impl Group {
    /// Nothing, if this server leads.
    fn silence_of_leader(&self) -> Option<Duration> {
        self.peers.get(&self.leader)?.last_seen.parse::<SignedDuration>().ok()?.try_into().ok()
    }

    /// The term, the term and index of the candidate's last entry, and the candidate.
    fn hopeless_candidacy(&self) -> Option<Bytes> {
        let candidate = self.peers.keys().find(|id| **id == self.leader).or(self.peers.keys().next())?;
        Some([&[self.term + 1, 0, 0].map(u64::to_le_bytes).concat(), candidate.as_bytes()].concat().into())
    }
}

#[derive(Default)]
struct Watch {
    /// The term that is being voted on, and since when.
    voting: Option<(u64, Instant)>,
    repeats: u32,
}

impl Watch {
    /// How long until it is time to look again. Nothing, if it is time to call an election.
    fn patience(&mut self, group: &Group, now: Instant) -> Option<Duration> {
        // A server with an empty log would vote for the hopeless.
        let silence = group.silence_of_leader().filter(|_| group.pterm > 0).unwrap_or_default();
        // One that is catching up has a leader, although its last entry is of an earlier term.
        if group.term == group.pterm || group.pterm == 0 || (!group.leader.is_empty() && silence < QUIET) {
            *self = Self::default();
            return QUIET.checked_sub(silence);
        }
        let (_, since) =
            *self.voting.insert(self.voting.filter(|(term, _)| *term == group.term).unwrap_or((group.term, now)));
        if self.repeats == MOST_REPEATS {
            Some(QUIET)
        } else if now < since + UNDECIDED {
            Some(Duration::ZERO)
        } else {
            (self.voting, self.repeats) = (None, self.repeats + 1);
            None
        }
    }
}

/// `bus` is the system account's connection to this host's own server. `account` has one group, which is the journal's.
pub(crate) async fn hasten(bus: Bus, account: String) {
    let (question, mut watch) = (Bytes::from(json!({"account": account}).to_string()), Watch::default());
    loop {
        let subject = format!("$SYS.REQ.SERVER.{}.RAFTZ", bus.client.server_info().server_id);
        let answer = if bus.has_peers() { bus.request(subject, question.clone()).await.ok() } else { None };
        let answer = answer.and_then(|answer| serde_json::from_slice::<Answer>(&answer).ok());
        let group = answer.and_then(|answer| answer.data.into_values().flatten().next());
        let patience = group.as_ref().map_or(Some(QUIET), |(_, group)| watch.patience(group, Instant::now()));
        if let Some((name, group)) = group.filter(|_| patience.is_none())
            && let Some(candidacy) = group.hopeless_candidacy()
        {
            warn!("no server is leading the journal: calling an election");
            bus.send(Outgoing::new(format!("$NRG.V.{name}"), candidacy));
        }
        tokio::time::sleep(patience.unwrap_or_default().max(SHORTEST_PAUSE)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiet_leader_and_a_split_vote_call_an_election_but_not_for_ever() {
        let group = |term, last_seen: &str| Group {
            leader: "leader".into(),
            term,
            pterm: 5,
            peers: [("leader".into(), Peer { last_seen: last_seen.into() })].into(),
        };
        let (mut watch, mut now) = (Watch::default(), Instant::now());
        assert_eq!(watch.patience(&group(5, "500ms"), now), Some(Duration::from_millis(1500)));
        assert!(watch.patience(&group(5, "31.5µs"), now).is_some_and(|pause| pause < QUIET));
        assert_eq!(watch.patience(&group(5, "1m2.5s"), now), None);
        assert!([now, now + QUIET].iter().all(|now| watch.patience(&group(6, "1ms"), *now).is_some()));
        let mut stays_undecided = |term| {
            assert!(watch.patience(&group(term, "3s"), now).is_some());
            now += UNDECIDED;
            watch.patience(&group(term, "4s"), now).is_none()
        };
        assert_eq!((7..20).filter(|term| stays_undecided(*term)).count(), MOST_REPEATS as usize);
    }
}
