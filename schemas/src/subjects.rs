//! The NATS subjects. The caller's uid is a token in them, which the server enforces.

use crate::ids::{Incarnation, Name, Uid};

/// Outside every site's prefix, so that a cluster can be renamed.
pub const JOURNAL: &str = "muster-journal";

/// Who answers a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Service {
    Scheduler,
    Accounting,
    Web,
    Federation,
    Steps(Name),
    Profiler(Name),
}

impl Service {
    /// The tokens of a request's subject that follow the uid.
    pub fn route(&self, verb: &str) -> String {
        match self {
            Self::Scheduler => format!("scheduler.{verb}"),
            Self::Accounting => format!("accounting.{verb}"),
            Self::Web => format!("web.{verb}"),
            Self::Federation => format!("federation.{verb}"),
            Self::Steps(node) => format!("steps.{}.{verb}", token(node)),
            Self::Profiler(node) => format!("profiler.{}.{verb}", token(node)),
        }
    }
}

impl std::fmt::Display for Service {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Scheduler => f.write_str("scheduler"),
            Self::Accounting => f.write_str("accounting"),
            Self::Web => f.write_str("web server"),
            Self::Federation => f.write_str("federation daemon"),
            Self::Steps(node) | Self::Profiler(node) => write!(f, "node {node}"),
        }
    }
}

/// Whether a node or cluster may be called this. Such names become subject tokens and file names.
pub fn is_valid_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.len() <= 64
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// Whether a client's route is plain tokens: no wildcard, space or empty token.
pub fn is_valid_route(route: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_~".contains(&byte);
    route.len() <= 128 && route.split('.').all(|token| !token.is_empty() && token.bytes().all(plain))
}

fn token(name: &str) -> String {
    name.replace('.', "~")
}

/// The subjects of one site.
#[derive(Clone, Debug)]
pub struct Subjects {
    prefix: String,
}

impl Subjects {
    pub fn new(site: &str) -> Self {
        Self { prefix: format!("muster.{}", token(site)) }
    }

    /// `uid` may be a wildcard or a permission template.
    pub fn api(&self, uid: impl std::fmt::Display, route: &str) -> String {
        format!("{}.api.{uid}.{route}", self.prefix)
    }

    pub fn inbox(&self, uid: impl std::fmt::Display, rest: impl std::fmt::Display) -> String {
        format!("{}.inbox.{uid}.{rest}", self.prefix)
    }

    /// The uid in a request's subject, if the reply is to go to that user's own inbox. NATS does
    /// not check reply subjects, so a user could otherwise make a service publish anywhere.
    pub fn caller(&self, subject: &str, reply: &str) -> Option<Uid> {
        let uid_after = |subject: &str, kind| -> Option<Uid> {
            let rest = subject.strip_prefix(&self.prefix)?.strip_prefix(kind)?;
            crate::text::digits(rest.split_once('.')?.0)
        };
        uid_after(subject, ".api.").filter(|uid| uid_after(reply, ".inbox.") == Some(*uid))
    }

    /// The keeper's incarnation is in the subject, so orders for a dead one reach nobody.
    pub fn orders(&self, node: &str, incarnation: Incarnation) -> String {
        format!("{}.orders.{}.{incarnation}", self.prefix, token(node))
    }

    pub fn all_orders(&self, node: &str) -> String {
        format!("{}.orders.{}.*", self.prefix, token(node))
    }

    /// Asks every node for its state.
    pub fn roll_call(&self) -> String {
        format!("{}.roll-call", self.prefix)
    }

    /// `node` may be a wildcard.
    pub fn reports(&self, node: &str) -> String {
        format!("{}.reports.{}", self.prefix, token(node))
    }

    pub fn reporter(subject: &str) -> Name {
        subject.rsplit('.').next().unwrap_or_default().replace('~', ".").into()
    }

    /// Where a standby announces how much of the journal its snapshots cover.
    pub fn followed(&self) -> String {
        format!("{}.followed", self.prefix)
    }

    /// Where the controller in this place hands out its latest snapshot.
    pub fn snapshot(&self, place: usize) -> String {
        format!("{}.snapshot.{place}", self.prefix)
    }

    /// Where accounting announces how much of the journal it has stored.
    pub fn stored(&self) -> String {
        format!("{}.stored", self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_go_only_to_the_callers_inbox() {
        let subjects = Subjects::new("site");
        let request = subjects.api(7, "scheduler.ping");
        assert_eq!(subjects.caller(&request, &subjects.inbox(7, "x")), Some(Uid(7)));
        for reply in [subjects.inbox(70, "x"), subjects.orders("n1", Incarnation(1)), JOURNAL.into()] {
            assert_eq!(subjects.caller(&request, &reply), None);
        }
    }
}
