//! Accounts, users, their associations and QOS: what `sacctmgr` keeps.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    config::PreemptMode,
    ids::Name,
    quota::{Limits, Scope},
};

pub const ROOT: &str = "root";
pub const NORMAL: &str = "normal";
const MAX_DEPTH: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Accounts {
    /// Grows with every change.
    pub version: u64,
    pub last_id: u32,
    pub accounts: BTreeMap<Name, Account>,
    pub users: BTreeMap<Name, User>,
    pub associations: BTreeMap<Key, Association>,
    pub qos: BTreeMap<Name, Qos>,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// Empty for the root.
    pub parent: Name,
    pub description: String,
    pub organization: String,
    /// They manage it and the accounts below it.
    pub coordinators: BTreeSet<Name>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum AdminLevel {
    #[default]
    None,
    Operator,
    Administrator,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub default_account: Name,
    pub level: AdminLevel,
    pub wckeys: BTreeSet<Name>,
    pub default_wckey: Name,
}

/// An account's own association has no user, and one for every partition has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub account: Name,
    pub user: Name,
    pub partition: Name,
}

impl Key {
    pub fn new(account: &str, user: &str, partition: &str) -> Self {
        Self { account: account.into(), user: user.into(), partition: partition.into() }
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.user.is_empty() {
            write!(f, "account {}", self.account)
        } else {
            write!(f, "user {} in account {}", self.user, self.account)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shares {
    Own(u32),
    /// It stands with its parent.
    Parent,
}

impl std::fmt::Display for Shares {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Own(shares) => shares.fmt(f),
            Self::Parent => f.write_str("parent"),
        }
    }
}

impl Default for Shares {
    fn default() -> Self {
        Self::Own(1)
    }
}

/// What is unset is inherited from above.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Association {
    pub id: u32,
    pub shares: Shares,
    pub priority: Option<u32>,
    pub qos: Option<BTreeSet<Name>>,
    /// What it adds to that list, or takes from it.
    pub qos_changes: BTreeMap<Name, bool>,
    pub default_qos: Option<Name>,
    pub limits: Limits,
    pub comment: String,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Qos {
    pub id: u32,
    pub description: String,
    pub priority: u32,
    pub flags: BTreeSet<QosFlag>,
    /// Those whose jobs it may displace.
    pub preempts: BTreeSet<Name>,
    /// This and the next two say what becomes of its own jobs. Unset: as the cluster has it.
    pub preempt_mode: Option<PreemptMode>,
    pub exempt_seconds: Option<u32>,
    pub grace_seconds: u32,
    /// What its jobs' usage is multiplied by. Unset: one.
    pub usage_factor: Option<f64>,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QosFlag {
    DenyOnLimit,
    NoDecay,
    NoReserve,
    OverPartQOS,
    PartitionMaxNodes,
    PartitionMinNodes,
    PartitionTimeLimit,
    RequiresReservation,
}

impl QosFlag {
    pub const ALL: [Self; 8] = [
        Self::DenyOnLimit,
        Self::NoDecay,
        Self::NoReserve,
        Self::OverPartQOS,
        Self::PartitionMaxNodes,
        Self::PartitionMinNodes,
        Self::PartitionTimeLimit,
        Self::RequiresReservation,
    ];
}

/// Puts a record in, or with none takes it out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    Account(Name, Option<Account>),
    User(Name, Option<User>),
    Association(Key, Option<Association>),
    Qos(Name, Option<Qos>),
}

impl Default for Accounts {
    fn default() -> Self {
        let account =
            Account { description: "default root account".into(), organization: ROOT.into(), ..Account::default() };
        let user = User { default_account: ROOT.into(), level: AdminLevel::Administrator, ..User::default() };
        let top = Association { id: 1, qos: Some([NORMAL.into()].into()), ..Association::default() };
        Self {
            version: 0,
            last_id: 2,
            accounts: [(ROOT.into(), account)].into(),
            users: [(ROOT.into(), user)].into(),
            associations: [
                (Key::new(ROOT, "", ""), top),
                (Key::new(ROOT, ROOT, ""), Association { id: 2, ..Association::default() }),
            ]
            .into(),
            qos: [(NORMAL.into(), Qos { id: 1, description: "Normal QOS default".into(), ..Qos::default() })].into(),
        }
    }
}

fn put<K: Ord + Clone, V: Clone>(map: &mut BTreeMap<K, V>, key: &K, value: &Option<V>) {
    match value {
        Some(value) => map.insert(key.clone(), value.clone()),
        None => map.remove(key),
    };
}

fn differences<'a, K: Ord + Clone, V: PartialEq + Clone>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
    edit: fn(K, Option<V>) -> Edit,
) -> impl Iterator<Item = Edit> + 'a {
    let keys = new.keys().chain(old.keys().filter(|key| !new.contains_key(key)));
    keys.filter(|key| old.get(key) != new.get(key)).map(move |key| edit(key.clone(), new.get(key).cloned()))
}

impl Accounts {
    /// A new association or QOS is given its id here.
    pub fn apply(&mut self, edits: &[Edit]) {
        self.version += 1;
        for edit in edits {
            match edit {
                Edit::Account(name, account) => put(&mut self.accounts, name, account),
                Edit::User(name, user) => put(&mut self.users, name, user),
                Edit::Association(key, association) => {
                    let known = self.associations.get(key).map(|known| known.id);
                    self.last_id += u32::from(known.is_none());
                    let id = known.unwrap_or(self.last_id);
                    put(&mut self.associations, key, &association.clone().map(|new| Association { id, ..new }));
                }
                Edit::Qos(name, qos) => {
                    let id = self
                        .qos
                        .get(name)
                        .map_or_else(|| self.qos.values().map(|qos| qos.id).max().unwrap_or(0) + 1, |known| known.id);
                    put(&mut self.qos, name, &qos.clone().map(|new| Qos { id, ..new }));
                }
            }
        }
    }

    pub fn edits_to(&self, new: &Self) -> Vec<Edit> {
        (differences(&self.qos, &new.qos, Edit::Qos))
            .chain(differences(&self.accounts, &new.accounts, Edit::Account))
            .chain(differences(&self.users, &new.users, Edit::User))
            .chain(differences(&self.associations, &new.associations, Edit::Association))
            .collect()
    }

    /// The account and those above it.
    pub fn lineage<'a>(&'a self, account: &str) -> impl Iterator<Item = (&'a Name, &'a Account)> + use<'a> {
        std::iter::successors(self.accounts.get_key_value(account), |(_, account)| {
            self.accounts.get_key_value(&account.parent)
        })
        .take(MAX_DEPTH)
    }

    /// Every association with its depth: an account, then its users, then the accounts below it.
    pub fn tree(&self) -> Vec<(&Key, usize)> {
        let mut children = BTreeMap::<&str, Vec<&Key>>::new();
        let (accounts, users): (Vec<_>, Vec<_>) = self.associations.keys().partition(|key| key.user.is_empty());
        users.into_iter().for_each(|key| children.entry(&key.account).or_default().push(key));
        accounts.into_iter().for_each(|key| {
            children.entry(self.accounts.get(&key.account).map_or("", |own| &own.parent)).or_default().push(key)
        });
        let mut below =
            |account: &str, depth| children.remove(account).into_iter().flatten().rev().map(move |key| (key, depth));
        let (mut tree, mut unvisited): (Vec<_>, Vec<(&Key, usize)>) = (Vec::new(), below("", 0).collect());
        while let Some((key, depth)) = unvisited.pop() {
            tree.push((key, depth));
            unvisited.extend(key.user.is_empty().then(|| below(&key.account, depth + 1)).into_iter().flatten());
        }
        tree
    }

    pub fn has_flag(&self, qos: &str, flag: QosFlag) -> bool {
        self.qos.get(qos).is_some_and(|qos| qos.flags.contains(&flag))
    }

    pub fn is_coordinator(&self, user: &str, account: &str) -> bool {
        self.lineage(account).any(|(_, account)| account.coordinators.contains(user))
    }

    /// The user's for this partition, or else for all.
    pub fn find(&self, account: &str, user: &str, partition: &str) -> Option<&Key> {
        [partition, ""]
            .into_iter()
            .find_map(|partition| Some(self.associations.get_key_value(&Key::new(account, user, partition))?.0))
    }

    /// The association and those above it.
    pub fn chain<'a>(&'a self, key: &Key) -> impl Iterator<Item = (&'a Key, &'a Association)> + use<'a> {
        let own = self.associations.get_key_value(key).filter(|_| !key.user.is_empty());
        let accounts = self
            .lineage(&key.account)
            .filter_map(|(name, _)| self.associations.get_key_value(&Key { account: name.clone(), ..Key::default() }));
        own.into_iter().chain(accounts)
    }

    pub fn allowed_qos(&self, key: &Key) -> BTreeSet<Name> {
        self.chain(key).collect::<Vec<_>>().into_iter().rfold(BTreeSet::new(), |inherited, (_, association)| {
            let mut allowed = association.qos.clone().unwrap_or(inherited);
            for (name, is_added) in &association.qos_changes {
                if *is_added {
                    allowed.insert(name.clone())
                } else {
                    allowed.remove(name)
                };
            }
            allowed
        })
    }

    /// With all that it inherits. A limit on a group is not handed down.
    pub fn effective(&self, key: &Key) -> Association {
        let mut chain = self.chain(key);
        let mut own = chain.next().map(|(_, own)| own.clone()).unwrap_or_default();
        for (_, above) in chain {
            (own.priority, own.default_qos) =
                (own.priority.or(above.priority), own.default_qos.or(above.default_qos.clone()));
            for (limit, amount) in above.limits.iter().filter(|((scope, _), _)| *scope != Scope::Group) {
                own.limits.entry(limit.clone()).or_insert(*amount);
            }
        }
        Association { qos: Some(self.allowed_qos(key)), ..own }
    }

    /// The length of the longest chain of QOS below this one, each of which may displace the next. Nothing for a circle.
    pub fn preemption_levels(&self) -> Option<BTreeMap<Name, u32>> {
        let mut levels = BTreeMap::new();
        while levels.len() < self.qos.len() {
            let before = levels.len();
            for (name, qos) in &self.qos {
                let level = qos.preempts.iter().try_fold(0, |level, lower| Some(level.max(levels.get(lower)? + 1)));
                levels.extend(level.map(|level: u32| (name.clone(), level)));
            }
            (levels.len() > before).then_some(())?;
        }
        Some(levels)
    }

    /// What is wrong with the whole, if anything.
    pub fn check(&self) -> Result<(), String> {
        let demand = |holds: bool, problem: &dyn Fn() -> String| if holds { Ok(()) } else { Err(problem()) };
        let has_qos = |name: &Name| demand(self.qos.contains_key(name), &|| format!("there is no QOS {name}"));
        let has_user = |name: &Name| demand(self.users.contains_key(name), &|| format!("there is no user {name}"));
        demand(self.find(ROOT, ROOT, "").is_some() && self.qos.contains_key(NORMAL), &|| {
            "root's association and the QOS normal must stay".into()
        })?;
        let wckeys = self.users.values().flat_map(|user| &user.wckeys);
        for name in self.accounts.keys().chain(self.users.keys()).chain(self.qos.keys()).chain(wckeys) {
            let is_plain =
                (1..=255).contains(&name.len()) && !name.contains(|c: char| c.is_control() || ",|:='\"".contains(c));
            demand(is_plain, &|| {
                format!("the name {name:?} is empty or too long, or has a separator or quotation mark")
            })?;
        }
        for (name, account) in &self.accounts {
            let is_rooted =
                self.lineage(name).last().is_some_and(|(top, above)| &**top == ROOT && above.parent.is_empty());
            demand(is_rooted, &|| {
                format!("the parents of account {name} are missing, go round in a circle or are more than {MAX_DEPTH}")
            })?;
            demand(self.find(name, "", "").is_some(), &|| format!("account {name} has no association"))?;
            account.coordinators.iter().try_for_each(has_user)?;
        }
        let members: BTreeSet<_> = self.associations.keys().map(|key| (&key.user, &key.account)).collect();
        for (name, user) in &self.users {
            let default = &user.default_account;
            demand(members.contains(&(name, default)), &|| {
                format!("user {name} has no association with its default account, {default}")
            })?;
        }
        for (key, association) in &self.associations {
            demand(self.accounts.contains_key(&key.account), &|| format!("there is no account {}", key.account))?;
            Some(&key.user).filter(|user| !user.is_empty()).into_iter().try_for_each(has_user)?;
            association.qos.iter().flatten().chain(association.qos_changes.keys()).try_for_each(has_qos)?;
            if let Some(default) = self.chain(key).find_map(|(_, above)| above.default_qos.as_ref()) {
                demand(self.allowed_qos(key).contains(default), &|| {
                    format!("{key} may not use its default QOS, {default}")
                })?;
            }
        }
        for qos in self.qos.values() {
            qos.preempts.iter().try_for_each(has_qos)?;
            demand(qos.usage_factor.is_none_or(|factor| (0.0..1e9).contains(&factor)), &|| {
                "a usage factor is out of range".into()
            })?;
        }
        demand(self.preemption_levels().is_some(), &|| "QOS Preemption loop detected".into())
    }
}
