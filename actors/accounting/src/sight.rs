//! What `PrivateData` lets a caller see.

use muster_schemas::{accounts::AdminLevel, ids::Uid};
use nix::unistd::User;

use crate::{clause::Clause, facts::Known};

pub struct Sight<'a> {
    pub uid: Uid,
    known: &'a Known,
    /// Unset for one from whom nothing is kept.
    name: Option<String>,
}

/// Root, or whoever runs the cluster.
pub fn is_superuser(uid: Uid) -> bool {
    [0, muster_host::machine::own_uid()].contains(&uid.0)
}

fn name_of(uid: Uid) -> String {
    User::from_uid(uid.0.into()).ok().flatten().map(|user| user.name).unwrap_or_default()
}

impl Known {
    fn level(&self, name: &str) -> AdminLevel {
        self.accounts.users.get(name).map_or(AdminLevel::None, |user| user.level)
    }

    pub fn is_administrator(&self, uid: Uid) -> bool {
        is_superuser(uid) || self.level(&name_of(uid)) == AdminLevel::Administrator
    }
}

impl<'a> Sight<'a> {
    pub fn of(uid: Uid, known: &'a Known) -> Self {
        let is_open = known.policy.as_ref().is_some_and(|policy| policy.private.is_empty());
        let name = (!is_open && !is_superuser(uid)).then(|| name_of(uid));
        Self { uid, known, name: name.filter(|name| known.level(name) < AdminLevel::Operator) }
    }

    /// Whether any of these words of `PrivateData` holds for the caller.
    pub fn lacks(&self, kinds: &[&str]) -> bool {
        let is_set = |kind: &&str| self.known.policy.as_ref().is_none_or(|policy| policy.private.contains(*kind));
        self.name.is_some() && kinds.iter().any(is_set)
    }

    pub fn coordinates(&self, account: &str) -> bool {
        self.name.as_ref().is_some_and(|name| self.known.accounts.is_coordinator(name, account))
    }

    pub fn is_called(&self, user: &str) -> bool {
        self.name.as_deref() == Some(user)
    }

    /// The condition on a job's row, if any of these kinds is private: the caller's, or of an account that they
    /// coordinate.
    pub fn jobs(&self, kinds: &[&str]) -> Option<Clause> {
        self.lacks(kinds).then(|| {
            let accounts = self.known.accounts.accounts.keys().filter(|account| self.coordinates(account));
            let own = Clause::Numbers("uid".into(), [self.uid.0.into()].into());
            Clause::Any(vec![own, Clause::texts("account", accounts)])
        })
    }
}
