//! The words after a verb: what kind of record, which ones, and what to set.

use anyhow::{Context, Result, bail};
use muster::options::items;
use muster_schemas::{
    accounts::{Accounts, Key},
    ids::Name,
};

use super::settings::{self, Pair};
use crate::slurm::values::keyword;

#[derive(Clone, Copy, PartialEq)]
pub enum Entity {
    Account,
    Association,
    Cluster,
    Config,
    Coordinator,
    Federation,
    Qos,
    Runaways,
    Tres,
    User,
    Wckey,
}

/// Which records are meant. An empty list means any.
#[derive(Default)]
pub struct Scope {
    pub accounts: Vec<Name>,
    pub users: Vec<Name>,
    pub partitions: Vec<Name>,
    pub clusters: Vec<Name>,
    pub federations: Vec<Name>,
    pub qos: Vec<Name>,
    pub wckeys: Vec<Name>,
}

pub struct Clause {
    pub entity: Entity,
    pub scope: Scope,
    /// What comes before `set` and is no name. To `add`, these are the settings.
    pub conditions: Vec<Pair>,
    pub settings: Vec<Pair>,
    pub format: Vec<String>,
    flags: Vec<&'static str>,
}

const FLAGS: &str = "tree withassoc withassociations withcoord withcoordinators withdeleted withsubaccounts woplimits wolimits onlydefaults";

pub fn is_among(list: &[Name], name: &str) -> bool {
    list.is_empty() || list.iter().any(|item| **item == *name)
}

fn entity(word: &str) -> Result<Entity> {
    let known =
        "accounts acct associations clusters configuration coordinators federations qos runawayjobs tres users wckeys";
    Ok(
        match keyword(word, known)
            .with_context(|| format!("the entity {word} is unknown, or not supported by Muster"))?
        {
            "accounts" | "acct" => Entity::Account,
            "associations" => Entity::Association,
            "clusters" => Entity::Cluster,
            "configuration" => Entity::Config,
            "coordinators" => Entity::Coordinator,
            "federations" => Entity::Federation,
            "qos" => Entity::Qos,
            "runawayjobs" => Entity::Runaways,
            "tres" => Entity::Tres,
            "users" => Entity::User,
            _ => Entity::Wckey,
        },
    )
}

impl Clause {
    pub fn parse(words: &[String]) -> Result<Self> {
        let (first, rest) = words.split_first().context("too few arguments: say what kind of record")?;
        let (first, name) = first.split_once('=').map_or((&**first, None), |(first, name)| (first, Some(name)));
        let (entity, scope) = (entity(first)?, Scope::default());
        let mut clause =
            Self { entity, scope, conditions: Vec::new(), settings: Vec::new(), format: Vec::new(), flags: Vec::new() };
        let mut is_setting = false;
        for word in name.into_iter().chain(rest.iter().map(|word| &**word)) {
            let flag = keyword(word, FLAGS).filter(|flag| word.len() >= if flag.starts_with("with") { 5 } else { 4 });
            match Pair::parse(word) {
                None if word.eq_ignore_ascii_case("where") => is_setting = false,
                None if word.eq_ignore_ascii_case("set") => is_setting = true,
                None if flag.is_some() => clause.flags.extend(flag),
                None if is_setting => bail!("Bad format on {word}: End your option with an '=' sign"),
                None => clause.narrow(Pair::new("Names", word))?,
                Some(pair) if is_setting => clause.settings.push(pair),
                Some(pair) => clause.narrow(pair)?,
            }
        }
        Ok(clause)
    }

    fn narrow(&mut self, pair: Pair) -> Result<()> {
        let (scope, key) =
            (&mut self.scope, keyword(&pair.key, "Names Accounts Acct Users Partitions Clusters WCKeys Format"));
        let list = match (key, self.entity) {
            (Some("Format"), _) => return muster::options::add(&mut self.format, items(&pair.value)),
            (Some("Accounts" | "Acct"), _) | (Some("Names"), Entity::Account) => &mut scope.accounts,
            (Some("Users"), _) | (Some("Names"), Entity::User | Entity::Coordinator) => {
                return muster::options::add(&mut scope.users, items(&pair.value).map(Name::from));
            }
            (Some("Partitions"), _) => {
                return muster::options::add(&mut scope.partitions, items(&pair.value).map(Name::from));
            }
            (Some("WCKeys"), _) | (Some("Names"), Entity::Wckey) => {
                return muster::options::add(&mut scope.wckeys, items(&pair.value).map(Name::from));
            }
            (Some("Clusters"), _) | (Some("Names"), Entity::Cluster) => &mut scope.clusters,
            (Some("Names"), Entity::Federation) => &mut scope.federations,
            (Some("Names"), Entity::Qos) => &mut scope.qos,
            (Some(_), _) => bail!("Unknown condition: {}", pair.value),
            (None, _) => return muster::options::add(&mut self.conditions, [pair]),
        };
        muster::options::add(list, settings::names(&pair.value))
    }

    /// `start` is the beginning of a flag's name.
    pub fn has(&self, start: &str) -> bool {
        self.flags.iter().any(|flag| flag.starts_with(start))
    }

    pub fn is_of_federation(&self) -> bool {
        let sets_features = || self.settings.iter().any(super::federation::is_about_features);
        self.entity == Entity::Federation || (self.entity == Entity::Cluster && sets_features())
    }

    pub fn is_unbounded(&self) -> bool {
        let Scope { accounts, users, partitions, clusters, qos, wckeys, .. } = &self.scope;
        self.conditions.is_empty()
            && [accounts, users, partitions, clusters, qos, wckeys].iter().all(|list| list.is_empty())
    }

    /// The associations that it means, whatever the entity.
    pub fn associations(&self, all: &Accounts, cluster: &str) -> Result<Vec<Key>> {
        let Scope { accounts, users, partitions, clusters, .. } = &self.scope;
        let mut keys = Vec::new();
        for key in all.associations.keys().filter(|_| is_among(clusters, cluster)) {
            let reach = if self.has("withsub") { usize::MAX } else { 1 };
            let is_named = is_among(users, &key.user)
                && is_among(partitions, &key.partition)
                && all.lineage(&key.account).take(reach).any(|(name, _)| is_among(accounts, name))
                && (!self.has("onlydef")
                    || all.users.get(&key.user).is_some_and(|user| user.default_account == key.account));
            if is_named && self.holds(|pair| settings::is_true_of(pair, all, key))? {
                keys.push(key.clone());
            }
        }
        Ok(keys)
    }

    pub fn qos(&self, all: &Accounts) -> Result<Vec<Name>> {
        let mut names = Vec::new();
        for (name, qos) in all.qos.iter().filter(|(name, _)| is_among(&self.scope.qos, name)) {
            names.extend(self.holds(|pair| settings::is_true_of_qos(pair, qos))?.then(|| name.clone()));
        }
        Ok(names)
    }

    fn holds(&self, is_true: impl Fn(&Pair) -> Result<bool>) -> Result<bool> {
        self.conditions.iter().try_fold(true, |all, pair| Ok(is_true(pair)? && all))
    }
}
