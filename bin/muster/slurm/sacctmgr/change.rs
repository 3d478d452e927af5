//! `add`, `modify` and `delete`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::failure::verbatim;
use muster_schemas::{
    accounts::{Account, Accounts, Key, Qos, ROOT, User},
    api::policy::UsageReset,
    ids::Name,
    limits,
};

use super::{
    clause::{Clause, Entity, Scope, is_among},
    settings::{self, Pair},
};
use crate::slurm::{fields::printable, values::keyword};

/// The records as they will be.
pub struct Draft {
    pub cluster: String,
    pub all: Accounts,
    pub resets: Vec<UsageReset>,
    /// Headings, each with what it lists.
    told: Vec<(&'static str, Vec<String>)>,
}

impl Draft {
    pub fn new(cluster: String, all: Accounts) -> Self {
        Self { cluster, all, resets: Vec::new(), told: Vec::new() }
    }

    pub fn report(&self) -> String {
        let section = |(heading, lines): &(&str, Vec<String>)| {
            format!(" {heading}\n  {}", lines.iter().unique().map(|line| printable(line)).join("\n  "))
        };
        self.told.iter().map(section).join("\n")
    }

    fn tell(&mut self, heading: &'static str, line: impl ToString) {
        match self.told.iter_mut().find(|(known, _)| *known == heading) {
            Some((_, lines)) => lines.push(line.to_string()),
            None => self.told.push((heading, vec![line.to_string()])),
        }
    }

    fn tell_of(&mut self, heading: &'static str, Key { account, user, partition }: &Key) {
        let named = |mark, name: &Name| if name.is_empty() { String::new() } else { format!(" {mark} = {name:<9}") };
        self.tell(
            heading,
            format!("C = {:<10} A = {account:<10}{}{}", self.cluster, named('U', user), named('P', partition)),
        );
    }

    /// Makes it if it is new. `own` takes the settings that are not the association's.
    fn put_association(&mut self, key: &Key, pairs: &[&Pair], heading: &'static str) -> Result<()> {
        let before = self.all.associations.get(key).cloned();
        let association = self.all.associations.entry(key.clone()).or_default();
        let mut is_reset = false;
        for pair in pairs {
            match settings::is_reset(pair)? {
                true => is_reset = true,
                false => settings::set_association(association, pair)?,
            }
        }
        if is_reset || before.as_ref() != Some(association) {
            self.resets.extend(is_reset.then(|| UsageReset::Association(key.clone())));
            self.tell_of(if before.is_none() { "Associations =" } else { heading }, key);
        }
        Ok(())
    }

    pub fn put_cluster(&mut self, pairs: &[Pair]) -> Result<()> {
        self.put_association(
            &Key::new(ROOT, "", ""),
            &pairs.iter().collect_vec(),
            "Modified cluster defaults for associations...",
        )
    }

    pub fn put_account(&mut self, name: &Name, pairs: &[Pair]) -> Result<()> {
        let before = self.all.accounts.get(name).cloned();
        let mut account = before.clone().unwrap_or(Account {
            parent: ROOT.into(),
            description: name.to_string(),
            ..Account::default()
        });
        let rest = pairs.iter().filter(|pair| !settings::set_account(&mut account, pair)).collect_vec();
        ensure!(
            &**name == ROOT || self.all.accounts.contains_key(&account.parent),
            "No parent account '{}' on cluster '{}'",
            account.parent,
            self.cluster
        );
        if before.is_none() && account.organization.is_empty() {
            account.organization = if &*account.parent == ROOT { name } else { &account.parent }.to_string();
        }
        if before.as_ref() != Some(&account) {
            self.tell(if before.is_none() { "Adding Account(s)" } else { "Modified accounts..." }, name);
        }
        self.all.accounts.insert(name.clone(), account);
        self.put_association(&Key::new(name, "", ""), &rest, "Modified account associations...")
    }

    pub fn put_user(&mut self, key: &Key, wckeys: &[Name], pairs: &[Pair]) -> Result<()> {
        ensure!(
            self.all.accounts.contains_key(&key.account),
            "there is no account {}: add it first, with `sacctmgr add account`",
            key.account
        );
        let before = self.all.users.get(&key.user).cloned();
        let mut user = before.clone().unwrap_or(User { default_account: key.account.clone(), ..User::default() });
        let mut rest = Vec::new();
        for pair in pairs {
            rest.extend((!settings::set_user(&mut user, pair)?).then_some(pair));
        }
        user.wckeys.extend(wckeys.iter().cloned());
        if user.default_wckey.is_empty() {
            user.default_wckey = wckeys.first().cloned().unwrap_or_default();
        }
        if before.as_ref() != Some(&user) {
            self.tell(if before.is_none() { "Adding User(s)" } else { "Modified users..." }, &key.user);
        }
        self.all.users.insert(key.user.clone(), user);
        self.put_association(key, &rest, "Modified user associations...")
    }

    pub fn put_qos(&mut self, name: &Name, pairs: &[Pair]) -> Result<()> {
        let is_new = !self.all.qos.contains_key(name);
        let qos = self.all.qos.entry(name.clone()).or_insert(Qos { description: name.to_string(), ..Qos::default() });
        for pair in pairs {
            match settings::is_reset(pair)? {
                true => self.resets.push(UsageReset::Qos(name.clone())),
                false => settings::set_qos(qos, pair)?,
            }
        }
        self.tell(if is_new { "Adding QOS(s)" } else { "Modified qos..." }, name);
        Ok(())
    }

    pub fn set_coordinator(&mut self, user: &Name, account: &Name, is_one: bool) -> Result<()> {
        let all = &mut self
            .all
            .accounts
            .get_mut(account)
            .with_context(|| format!("there is no account {account}"))?
            .coordinators;
        if if is_one { all.insert(user.clone()) } else { all.remove(user) } {
            self.tell(if is_one { "Adding Coordinator User(s)" } else { "Removing Coordinators with user name" }, user);
            self.tell(if is_one { "To Account(s) and all sub-accounts" } else { "From Account(s)" }, account);
        }
        Ok(())
    }

    pub fn check_cluster(&self, named: &[Name]) -> Result<()> {
        let other = named.iter().find(|name| ***name != *self.cluster);
        other.map_or(Ok(()), |other| {
            bail!("these are the accounts of the cluster {} alone, not of {other}", self.cluster)
        })
    }

    pub fn add(&mut self, Clause { entity, scope, conditions, settings, .. }: Clause) -> Result<()> {
        let pairs = [conditions, settings].concat();
        self.check_cluster(&scope.clusters)?;
        let need = |names: &[Name], what| {
            if names.is_empty() { Err(verbatim(1, format!(" Need name of {what} to add."))) } else { Ok(()) }
        };
        match entity {
            Entity::Cluster => {
                return Err(verbatim(1, format!(" This cluster {} already exists.  Not adding.", self.cluster)));
            }
            Entity::Account => {
                need(&scope.accounts, "account")?;
                let new = scope.accounts.iter().filter(|name| !self.all.accounts.contains_key(*name)).collect_vec();
                if new.is_empty() {
                    return Err(verbatim(
                        1,
                        format!(" Already existing account {} on cluster {}", scope.accounts.join(","), self.cluster),
                    ));
                }
                new.into_iter().try_for_each(|name| self.put_account(name, &pairs))?;
            }
            Entity::Qos => {
                need(&scope.qos, "qos")?;
                let new = scope.qos.iter().filter(|name| !self.all.qos.contains_key(*name)).collect_vec();
                new.into_iter().try_for_each(|name| self.put_qos(name, &pairs))?;
            }
            Entity::User => need(&scope.users, "user").and_then(|()| self.add_users(scope, &pairs))?,
            Entity::Coordinator => {
                need(&scope.users, "user").and(need(&scope.accounts, "account"))?;
                scope
                    .users
                    .iter()
                    .cartesian_product(&scope.accounts)
                    .try_for_each(|(user, account)| self.set_coordinator(user, account, true))?;
            }
            _ => bail!("only an account, a user, a coordinator or a QOS can be added"),
        }
        Ok(())
    }

    fn add_users(
        &mut self,
        Scope { mut accounts, users, mut partitions, wckeys, .. }: Scope,
        pairs: &[Pair],
    ) -> Result<()> {
        let mut stated = User::default();
        let own: Vec<Pair> =
            pairs.iter().filter(|pair| settings::set_user(&mut stated, pair).unwrap_or(true)).cloned().collect();
        accounts.extend(Some(stated.default_account).filter(|default| accounts.is_empty() && !default.is_empty()));
        partitions.extend(partitions.is_empty().then(Name::default));
        ensure!(
            users.len() * accounts.len() * partitions.len() <= limits::ASSOCIATIONS,
            "there may be at most {} associations",
            limits::ASSOCIATIONS
        );
        for user in &users {
            let mut keys = accounts
                .iter()
                .cartesian_product(&partitions)
                .map(|(account, partition)| Key::new(account, user, partition))
                .collect_vec();
            if keys.is_empty() {
                let any = self.all.associations.keys().find(|key| key.user == *user).filter(|_| !wckeys.is_empty());
                keys.push(any.cloned().ok_or_else(|| verbatim(1, " Need name of account or wckey to add."))?);
            }
            // An association that is there already keeps its settings.
            keys.iter().try_for_each(|key| {
                self.put_user(key, &wckeys, if self.all.associations.contains_key(key) { &own } else { pairs })
            })?;
        }
        Ok(())
    }

    /// The users' associations, or the accounts' own.
    fn selected(&self, clause: &Clause) -> Result<Vec<Key>> {
        let mut keys = clause.associations(&self.all, &self.cluster)?;
        keys.retain(|key| key.user.is_empty() == (clause.entity == Entity::Account));
        Ok(keys)
    }

    pub fn modify(&mut self, mut clause: Clause) -> Result<()> {
        ensure!(!clause.settings.is_empty(), "You didn't give me anything to set");
        ensure!(!clause.is_unbounded() || clause.entity == Entity::Cluster, "say which ones, by name or with `where`");
        let renaming = clause.settings.extract_if(.., |pair| keyword(&pair.key, "NewName").is_some()).last();
        let pairs = &clause.settings;
        match clause.entity {
            Entity::User => {
                let keys = self.selected(&clause)?;
                keys.iter().try_for_each(|key| self.put_user(key, &[], pairs))?;
                renaming.zip(keys.first()).map_or(Ok(()), |(new, key)| self.rename(&key.user, new.value.into()))
            }
            _ if renaming.is_some() => bail!("only a user can be renamed"),
            Entity::Account => self.selected(&clause)?.iter().try_for_each(|key| self.put_account(&key.account, pairs)),
            Entity::Cluster => self.check_cluster(&clause.scope.clusters).and_then(|()| self.put_cluster(pairs)),
            Entity::Qos => clause.qos(&self.all)?.iter().try_for_each(|name| self.put_qos(name, pairs)),
            _ => bail!("only an account, a user, a cluster or a QOS can be modified"),
        }
    }

    fn rename(&mut self, old: &Name, new: Name) -> Result<()> {
        ensure!(!self.all.users.contains_key(&new), "there is a user {new} already");
        let (user, all) = (self.all.users.remove(old), &mut self.all);
        all.users.extend(user.map(|user| (new.clone(), user)));
        let moved = all.associations.extract_if(.., |key, _| key.user == *old).collect_vec();
        all.associations
            .extend(moved.into_iter().map(|(key, association)| (Key { user: new.clone(), ..key }, association)));
        for account in all.accounts.values_mut() {
            let was_one = account.coordinators.remove(old);
            account.coordinators.extend(was_one.then(|| new.clone()));
        }
        self.tell("Modified users...", old);
        Ok(())
    }

    pub fn delete(&mut self, clause: Clause) -> Result<()> {
        ensure!(!clause.is_unbounded(), "No conditions given to remove, not executing.");
        let scope = &clause.scope;
        match clause.entity {
            Entity::User if !scope.wckeys.is_empty() => {
                for name in self.selected(&clause)?.into_iter().map(|key| key.user).unique() {
                    self.all.users.entry(name.clone()).and_modify(|user| {
                        user.wckeys.retain(|wckey| !scope.wckeys.contains(wckey));
                        user.default_wckey = user.wckeys.get(&user.default_wckey).cloned().unwrap_or_default();
                    });
                    self.tell("Deleting user WCKeys...", name);
                }
                Ok(())
            }
            Entity::User => self.remove(self.selected(&clause)?),
            Entity::Account => {
                let named: BTreeSet<Name> = self.selected(&clause)?.into_iter().map(|key| key.account).collect();
                let is_below = |key: &&Key| self.all.lineage(&key.account).any(|(name, _)| named.contains(name));
                self.remove(self.all.associations.keys().filter(is_below).cloned().collect())
            }
            Entity::Coordinator => {
                let accounts = self.all.accounts.iter().filter(|(name, _)| is_among(&scope.accounts, name));
                let pairs = accounts.flat_map(|(name, account)| {
                    account.coordinators.iter().map(move |user| (user.clone(), name.clone()))
                });
                let pairs = pairs.filter(|(user, _)| is_among(&scope.users, user)).collect_vec();
                pairs.iter().try_for_each(|(user, account)| self.set_coordinator(user, account, false))
            }
            Entity::Qos => {
                for name in clause.qos(&self.all)? {
                    self.all.qos.remove(&name);
                    self.all.qos.values_mut().for_each(|qos| _ = qos.preempts.remove(&name));
                    for association in self.all.associations.values_mut() {
                        association.qos_changes.remove(&name);
                        association.qos.take_if(|own| own.remove(&name) && own.is_empty());
                    }
                    self.tell("Deleting QOS(s)...", name);
                }
                Ok(())
            }
            _ => bail!("only an account, a user, a coordinator or a QOS can be deleted"),
        }
    }

    /// An account goes with its own association, and a user with the last.
    fn remove(&mut self, keys: Vec<Key>) -> Result<()> {
        keys.iter().for_each(|key| _ = self.all.associations.remove(key));
        let left: BTreeSet<(Name, Name)> =
            self.all.associations.keys().map(|key| (key.user.clone(), key.account.clone())).collect();
        for key in &keys {
            let has_others =
                left.range((key.user.clone(), Name::default())..).next().is_some_and(|(user, _)| *user == key.user);
            if key.user.is_empty() {
                self.all.accounts.remove(&key.account);
                self.tell("Deleting accounts...", &key.account);
            } else if has_others {
                let default = self.all.users[&key.user].default_account.clone();
                ensure!(
                    left.contains(&(key.user.clone(), default)),
                    "You can not remove the default account of a user: give {} another first",
                    key.user
                );
                self.tell_of("Deleting user associations...", key);
            } else {
                self.all.users.remove(&key.user);
                self.tell("Deleting users...", &key.user);
            }
        }
        let Accounts { accounts, users, .. } = &mut self.all;
        let gone: BTreeSet<&Name> =
            keys.iter().map(|key| &key.user).filter(|user| !users.contains_key(*user)).collect();
        accounts.values_mut().for_each(|account| account.coordinators.retain(|user| !gone.contains(user)));
        Ok(())
    }
}
