//! When the server that leads the journal is lost, the other two wait 4 to 9 s before they elect another, and nats-server
//! has no setting for that. But a server that is asked to vote for a candidate whose log is behind its own refuses, and
//! stands itself within a second. So a controller's gateway makes that request in the name of a leader that has gone quiet.
//!
//! Raft allows for such a request at any time: a leader that came back with an empty disk would send the same. Its format
//! is the server's own, and one that has another drops it and waits as before.

use std::{collections::HashMap, time::Duration};

use bytes::Bytes;
use jiff::SignedDuration;
use serde::Deserialize;
use serde_json::json;
use tracing::warn;

use crate::{Bus, Outgoing};

/// Two of a leader's heartbeats.
const QUIET: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);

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
    /// Nothing, if this server leads or an election has begun.
    fn silence_of_leader(&self) -> Option<Duration> {
        let leader = self.peers.get(&self.leader).filter(|_| self.term == self.pterm)?;
        leader.last_seen.parse::<SignedDuration>().ok()?.try_into().ok()
    }

    /// The term, the term and index of the candidate's last entry, and the candidate.
    fn hopeless_candidacy(&self) -> Bytes {
        [&[self.term + 1, 0, 0].map(u64::to_le_bytes).concat(), self.leader.as_bytes()].concat().into()
    }
}

/// `bus` is the system account's connection to this host's own server, and `account` holds the journal.
pub(crate) async fn hasten(bus: Bus, account: String) {
    let question = Bytes::from(json!({"account": account}).to_string());
    loop {
        let subject = format!("$SYS.REQ.SERVER.{}.RAFTZ", bus.client.server_info().server_id);
        let answer = if bus.has_peers() { bus.request(subject, question.clone()).await.ok() } else { None };
        let answer = answer.and_then(|answer| serde_json::from_slice::<Answer>(&answer).ok());
        let mut pause = QUIET;
        for (name, group) in answer.into_iter().flat_map(|answer| answer.data.into_values().flatten()) {
            match group.silence_of_leader() {
                Some(silence) if silence >= QUIET => {
                    warn!("the server that leads the journal has gone quiet: calling an election");
                    bus.send(Outgoing::new(format!("$NRG.V.{name}"), group.hopeless_candidacy()));
                }
                Some(silence) => pause = (QUIET - silence).max(SHORTEST_PAUSE),
                None => {}
            }
        }
        tokio::time::sleep(pause).await;
    }
}
