//! What each `KEY=VALUE` does to a record.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster::options::items;
use muster_schemas::{
    accounts::{Account, Accounts, AdminLevel, Association, Key, Qos, QosFlag, Shares, User},
    config::PreemptMode,
    ids::Name,
    quota::{self, LIMIT_NAMES, LimitName, Limits, Measure},
    text::{duration, unquoted},
};

use crate::slurm::values::{among, keyword};

#[derive(Clone)]
pub struct Pair {
    pub key: String,
    /// From `+=` and `-=`: whether it adds.
    pub adds: Option<bool>,
    pub value: String,
}

fn sign(text: Option<char>) -> Option<bool> {
    text.filter(|sign| "+-".contains(*sign)).map(|sign| sign == '+')
}

/// Accounts and QOS have lower-case names.
pub fn names(list: &str) -> impl Iterator<Item = Name> {
    items(list).map(|name| name.trim().to_lowercase().into())
}

impl Pair {
    pub fn new(key: &str, value: &str) -> Self {
        Self {
            key: key.trim_end_matches(['+', '-']).into(),
            adds: sign(key.chars().last()),
            value: unquoted(value).into(),
        }
    }

    pub fn parse(word: &str) -> Option<Self> {
        word.split_once('=').map(|(key, value)| Self::new(key.trim(), value.trim()))
    }

    /// -1 takes a setting away.
    fn optional<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        (self.value != "-1").then(|| parse(&self.value)).transpose()
    }

    fn number(&self) -> Result<Option<u32>> {
        self.optional(|text| text.parse().map_err(|_| anyhow!("it takes a whole number, or -1 for none")))
    }

    /// Its items, each with whether it is added or taken away. Nothing if they replace the list.
    fn changes(&self) -> Result<Option<Vec<(Name, bool)>>> {
        let signed =
            |name: Name| Some((name.trim_start_matches(['+', '-']).into(), sign(name.chars().next()).or(self.adds)?));
        let changes: Vec<_> = names(&self.value).filter(|_| self.value != "-1").map(signed).collect();
        ensure!(
            changes.iter().all(Option::is_some) || changes.iter().all(Option::is_none),
            "give every item a + or -, or none"
        );
        Ok(changes.into_iter().collect::<Option<Vec<_>>>().filter(|changes| !changes.is_empty() || self.adds.is_some()))
    }

    fn change<T: Ord>(&self, set: &mut BTreeSet<T>, parse: impl Fn(Name) -> Result<T>) -> Result<()> {
        let changes = self.changes()?.unwrap_or_else(|| {
            set.clear();
            names(&self.value).filter(|_| self.value != "-1").map(|name| (name, true)).collect()
        });
        changes.into_iter().try_for_each(|(name, adds)| {
            parse(name).map(|item| _ = if adds { set.insert(item) } else { set.remove(&item) })
        })
    }

    fn blame<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.with_context(|| format!("{}={}", self.key, self.value))
    }
}

/// The limit that a key or column names, and its resource if that is part of the name, as in `GrpCPUs`.
pub fn find_limit(key: &str, is_of_qos: bool) -> Option<(&'static LimitName, Option<&'static str>)> {
    let named = |key: &str| {
        let word = among(key, LIMIT_NAMES.iter().flat_map(|name| name.words(is_of_qos)).copied())?;
        LIMIT_NAMES.iter().find(|name| name.words(is_of_qos).contains(&word))
    };
    let (key, resources) = (
        key.to_ascii_lowercase(),
        [("cpus", "cpu"), ("cpu", "cpu"), ("nodes", quota::NODES), ("memory", "mem"), ("mem", "mem")],
    );
    let with_resource = |(word, tres): (&str, &'static str)| {
        let (start, rest) = key.split_at_checked(3)?;
        Some((named(&format!("{start}tres{}", rest.strip_prefix(word)?))?, Some(tres)))
    };
    resources.into_iter().find_map(with_resource).or_else(|| Some((named(&key).filter(|_| key.len() > 3)?, None)))
}

fn set_limit(limits: &mut Limits, pair: &Pair, is_of_qos: bool) -> Result<()> {
    let (name, tres) =
        find_limit(&pair.key, is_of_qos).context("Unknown option, or one that Muster does not support")?;
    let measure = (name.measure)();
    let amounts = match (&measure, tres) {
        (_, Some(tres)) => quota::parse_tres(&format!("{tres}={}", pair.value))?,
        (Measure::WallMinutes, _) => vec![(
            "".into(),
            pair.optional(|text| Ok(duration::parse_limit(text)?.seconds()))?
                .flatten()
                .map(|seconds| seconds.div_ceil(60)),
        )],
        (Measure::Running | Measure::Submitted, _) => vec![("".into(), pair.number()?.map(u64::from))],
        _ if ["", "-1"].contains(&&*pair.value) => {
            limits.retain(|limit, _| !name.covers(limit));
            Vec::new()
        }
        _ => quota::parse_tres(&pair.value)?,
    };
    for (tres, amount) in amounts {
        let limit = (name.scope, measure.of(tres));
        let before = limits.remove(&limit).unwrap_or(0);
        let changed = |amount| {
            pair.adds
                .map_or(amount, |adds| if adds { before.saturating_add(amount) } else { before.saturating_sub(amount) })
        };
        limits.extend(amount.map(|amount| (limit, changed(amount))));
    }
    Ok(())
}

const OF_ASSOCIATION: &str = "FairShare Shares Priority QosLevel DefaultQOS Comment";
const OF_ACCOUNT: &str = "Description Organization Parent";
const OF_USER: &str = "AdminLevel DefaultAccount DefaultWCKey";
const OF_QOS: &str = "Description Priority Flags GraceTime Preempt PreemptMode PreemptExemptTime UsageFactor";

pub fn set_association(association: &mut Association, pair: &Pair) -> Result<()> {
    let mut set = || {
        match keyword(&pair.key, OF_ASSOCIATION) {
            Some("FairShare" | "Shares") if pair.value.eq_ignore_ascii_case("parent") => {
                association.shares = Shares::Parent
            }
            Some("FairShare" | "Shares") => association.shares = pair.number()?.map_or(Shares::default(), Shares::Own),
            Some("Priority") => association.priority = pair.number()?,
            Some("DefaultQOS") => association.default_qos = names(&pair.value).next().filter(|name| &**name != "-1"),
            Some("Comment") => association.comment = pair.value.clone(),
            Some(_) => match (pair.changes()?, &mut association.qos) {
                (Some(_), Some(own)) => pair.change(own, Ok)?,
                (Some(changes), None) => association.qos_changes.extend(changes),
                (None, own) => {
                    pair.change(own.insert(BTreeSet::new()), Ok)?;
                    own.take_if(|own| own.is_empty());
                    association.qos_changes.clear();
                }
            },
            None => set_limit(&mut association.limits, pair, false)?,
        }
        Ok(())
    };
    pair.blame(set())
}

/// Says whether the key is one of an account's own.
pub fn set_account(account: &mut Account, pair: &Pair) -> bool {
    let text = pair.value.to_lowercase();
    match keyword(&pair.key, OF_ACCOUNT) {
        Some("Description") => account.description = text,
        Some("Organization") => account.organization = text,
        Some(_) => account.parent = text.into(),
        None => return false,
    }
    true
}

/// Says whether the key is one of a user's own.
pub fn set_user(user: &mut User, pair: &Pair) -> Result<bool> {
    match keyword(&pair.key, OF_USER) {
        Some("AdminLevel") => {
            user.level = match pair.blame(
                keyword(&pair.value, "None Operator Administrator SuperUser")
                    .context("it is None, Operator or Administrator"),
            )? {
                "None" => AdminLevel::None,
                "Operator" => AdminLevel::Operator,
                _ => AdminLevel::Administrator,
            }
        }
        Some("DefaultAccount") => user.default_account = pair.value.to_lowercase().into(),
        Some(_) => {
            user.default_wckey = pair.value.as_str().into();
            user.wckeys.extend(items(&pair.value).map(Name::from));
        }
        None => return Ok(false),
    }
    Ok(true)
}

pub fn set_qos(qos: &mut Qos, pair: &Pair) -> Result<()> {
    let flag = |name: Name| {
        let mut known = QosFlag::ALL.into_iter();
        known
            .find(|flag| format!("{flag:?}").to_lowercase().starts_with(&*name))
            .with_context(|| format!("the flag {name} is unknown, or not supported by Muster"))
    };
    let mut set = || {
        match keyword(&pair.key, OF_QOS) {
            Some("Description") => qos.description = pair.value.clone(),
            Some("Priority") => qos.priority = pair.number()?.unwrap_or(0),
            Some("Flags") => pair.change(&mut qos.flags, flag)?,
            Some("GraceTime") => qos.grace_seconds = pair.number()?.unwrap_or(0),
            Some("Preempt") => pair.change(&mut qos.preempts, Ok)?,
            Some("PreemptMode") if pair.value.eq_ignore_ascii_case("cluster") => qos.preempt_mode = None,
            Some("PreemptMode") => qos.preempt_mode = Some(PreemptMode::parse(&pair.value)?.0),
            Some("PreemptExemptTime") => {
                qos.exempt_seconds = pair.optional(|text| Ok(duration::parse_seconds(text)?.try_into()?))?
            }
            Some(_) => qos.usage_factor = pair.optional(|text| Ok(text.parse()?))?,
            None => set_limit(&mut qos.limits, pair, true)?,
        }
        Ok(())
    };
    pair.blame(set())
}

/// `RawUsage=0`
pub fn is_reset(pair: &Pair) -> Result<bool> {
    let is_reset = keyword(&pair.key, "RawUsage").is_some();
    ensure!(!is_reset || pair.value == "0", "RawUsage can only be set to 0");
    Ok(is_reset)
}

/// A condition holds if setting one of its values would change nothing.
fn is_kept<T: Clone + PartialEq>(record: &T, pair: &Pair, set: impl Fn(&mut T, &Pair) -> Result<()>) -> Result<bool> {
    let mut values =
        if pair.value.contains('=') { vec![pair.value.clone()] } else { items(&pair.value).collect() }.into_iter();
    values.try_fold(false, |any, value| {
        let mut changed = record.clone();
        set(&mut changed, &Pair { value, ..pair.clone() }).map(|()| any || changed == *record)
    })
}

fn has_id(pair: &Pair, id: u32) -> Option<bool> {
    keyword(&pair.key, "IDs").map(|_| items(&pair.value).any(|item| item == id.to_string()))
}

pub fn is_true_of(pair: &Pair, all: &Accounts, key: &Key) -> Result<bool> {
    let association = &all.associations[key];
    if keyword(&pair.key, OF_ACCOUNT).is_some() {
        is_kept(&all.accounts[&key.account], pair, |account, pair| Ok(_ = set_account(account, pair)))
    } else if keyword(&pair.key, OF_USER).is_some() {
        all.users
            .get(&key.user)
            .map_or(Ok(false), |user| is_kept(user, pair, |user, pair| set_user(user, pair).map(drop)))
    } else if keyword(&pair.key, "QosLevel").is_some() {
        Ok(names(&pair.value).any(|name| all.allowed_qos(key).contains(&name)))
    } else if pair.adds.is_some() {
        bail!("{} is among the conditions: put `set` before it", pair.key)
    } else {
        has_id(pair, association.id).map_or_else(|| is_kept(&all.effective(key), pair, set_association), Ok)
    }
}

pub fn is_true_of_qos(pair: &Pair, qos: &Qos) -> Result<bool> {
    has_id(pair, qos.id).map_or_else(|| is_kept(qos, pair, set_qos), Ok)
}
