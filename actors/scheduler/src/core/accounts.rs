//! Changes to accounts, and what they demand of a job.

use std::sync::Arc;

use jiff::ToSpan;
use muster_schemas::{
    accounts::{Accounts, AdminLevel, Edit, Key, NORMAL, QosFlag},
    api::{
        Refusal,
        policy::{EditAccounts, ShareRow, UsageReset},
    },
    event::Change,
    job::{Exit, JobSpec, JobState},
    limits,
    quota::{Measure, NODES, Scope},
    text::timestamp,
    time::{Time, TimeLimit},
};

use super::Core;
use crate::policy::{
    self,
    limits::{Breach, Demand, Ledger},
};

fn violation(Breach { limit, used, wanted, .. }: Breach) -> Refusal {
    Refusal::Policy { reason: limit.reason(), limit: format!("{limit}, with {used} in use and {wanted} asked for") }
}

impl Core {
    /// The caller's, if that is who this is.
    pub(super) fn admin_level(&self, uid: muster_schemas::ids::Uid) -> AdminLevel {
        let user = self.state.accounts.users.get(&self.caller.owner.user).filter(|_| self.caller.owner.uid == uid);
        if self.is_superuser(uid) {
            AdminLevel::Administrator
        } else {
            user.map_or(AdminLevel::None, |user| user.level)
        }
    }

    /// Without what `PrivateData` keeps from the caller.
    pub fn accounts(&self) -> Arc<Accounts> {
        let (all, me, private) = (&self.state.accounts, &self.caller.owner, &self.state.config.settings.private);
        if self.is_operator(me.uid) || !["accounts", "users"].iter().any(|kind| private.contains(*kind)) {
            return all.clone();
        }
        let mut seen = Accounts::clone(all);
        seen.associations.retain(|key, _| {
            let is_own = if key.user.is_empty() {
                all.associations.keys().any(|own| own.user == me.user && self.state.pays_into(own, key))
            } else {
                key.user == me.user
            };
            is_own || all.is_coordinator(&me.user, &key.account)
        });
        seen.users.retain(|name, _| seen.associations.keys().any(|key| key.user == *name));
        seen.accounts.retain(|name, _| seen.associations.contains_key(&Key::new(name, "", "")));
        seen.into()
    }

    pub fn edit_accounts(
        &mut self,
        EditAccounts { token, version, edits, resets }: EditAccounts,
    ) -> Result<(), Refusal> {
        if self.state.last_change == Some(token) {
            return Ok(());
        } else if version != self.state.accounts.version {
            return Err(Refusal::Busy);
        }
        let mut after = Accounts::clone(&self.state.accounts);
        after.apply(&edits);
        Refusal::check_limit("The number of associations", after.associations.len(), limits::ASSOCIATIONS)?;
        after.check().map_err(Refusal::Failed)?;
        let level = self.admin_level(self.caller.owner.uid);
        if !edits.iter().all(|edit| self.may_edit(level, edit, &after))
            || (!resets.is_empty() && level == AdminLevel::None)
        {
            let coordinates = self
                .state
                .accounts
                .accounts
                .values()
                .any(|account| account.coordinators.contains(&self.caller.owner.user));
            let limits = "a coordinator works beneath its own accounts, and cannot grant more than they have";
            return Err(if coordinates {
                Refusal::Failed(format!("{}: {limits}", Refusal::Denied))
            } else {
                Refusal::Denied
            });
        }
        edits.iter().try_for_each(|edit| self.check_limited_resources(edit))?;
        let removes = edits.iter().any(|edit| matches!(edit, Edit::Association(_, None) | Edit::Qos(_, None)));
        for job in self.state.jobs.values().filter(|job| removes && !job.state.is_final() && job.runs_at_home()) {
            let (spec, partition) = (&job.spec, job.partition.as_ref().unwrap_or(&job.spec.partitions[0]));
            let is_known = |accounts: &Accounts| {
                (
                    accounts.find(&spec.account, &spec.owner.user, partition).is_some(),
                    accounts.qos.contains_key(&*spec.qos),
                )
            };
            let (before, after) = (is_known(&self.state.accounts), is_known(&after));
            if (before.0 && !after.0) || (before.1 && !after.1) {
                return Err(Refusal::Failed(format!(
                    "Job(s) active, cancel job(s) before remove: job {} of {}",
                    job.id, spec.owner.user
                )));
            }
        }
        let used = self.state.config.partitions.iter().find(|partition| {
            partition
                .policy
                .qos
                .as_ref()
                .is_some_and(|name| self.state.accounts.qos.contains_key(name) && !after.qos.contains_key(name))
        });
        used.map_or(Ok(()), |partition| {
            Err(Refusal::Failed(format!("the partition {} uses that QOS", partition.name)))
        })?;
        self.record(Change::AccountsEdited { token, edits });
        resets.into_iter().for_each(|whose| self.record(Change::UsageReset(whose)));
        Ok(())
    }

    /// A new limit on a resource that the cluster does not have is a slip, and would limit nothing.
    fn check_limited_resources(&self, edit: &Edit) -> Result<(), Refusal> {
        let (accounts, config) = (&self.state.accounts, &self.state.config);
        let (new, old) = match edit {
            Edit::Association(key, Some(new)) => (&new.limits, accounts.associations.get(key).map(|old| &old.limits)),
            Edit::Qos(name, Some(new)) => (&new.limits, accounts.qos.get(name).map(|old| &old.limits)),
            _ => return Ok(()),
        };
        let exists = |name: &str| {
            !name.contains('/')
                || config.licenses().get(name) > 0
                || config.nodes.iter().any(|node| node.resources.get(name) > 0)
        };
        let mut added = new
            .keys()
            .filter(|limit| old.is_none_or(|old| !old.contains_key(limit)))
            .filter_map(|(_, measure)| measure.tres());
        added
            .find(|name| !exists(name))
            .map_or(Ok(()), |name| Err(Refusal::Failed(format!("no TRES known by type {name}"))))
    }

    /// A coordinator works beneath an account, and cannot grant more than it has. Users choose their own defaults.
    fn may_edit(&self, level: AdminLevel, edit: &Edit, after: &Accounts) -> bool {
        let (before, me) = (&self.state.accounts, &self.caller.owner.user);
        let coordinates = |account: &str| {
            [before, after].iter().all(|all| !all.accounts.contains_key(account) || self.is_beneath_own(all, account))
        };
        let is_strictly_beneath = |account: &str| {
            [before, after]
                .iter()
                .all(|all| all.accounts.get(account).is_none_or(|own| self.is_beneath_own(all, &own.parent)))
        };
        match edit {
            _ if level == AdminLevel::Administrator => true,
            Edit::Qos(..) => false,
            Edit::User(name, new) => {
                let old = before.users.get(name);
                let levels = [old, new.as_ref()].map(|user| user.map_or(AdminLevel::None, |user| user.level));
                let is_own_choice =
                    name == me && old.zip(new.as_ref()).is_some_and(|(old, new)| old.wckeys == new.wckeys);
                let keys =
                    || before.associations.keys().chain(after.associations.keys()).filter(|key| key.user == *name);
                levels[0] == levels[1]
                    && (level == AdminLevel::Operator || is_own_choice || keys().all(|key| coordinates(&key.account)))
            }
            _ if level == AdminLevel::Operator => true,
            Edit::Account(name, _) => is_strictly_beneath(name),
            Edit::Association(key, new) => {
                let above = Key::new(
                    if key.user.is_empty() {
                        after.accounts.get(&key.account).map_or("", |own| &own.parent)
                    } else {
                        &key.account
                    },
                    "",
                    "",
                );
                let (ceiling, old) = (after.effective(&above), before.associations.get(key));
                let is_kept = |limit, amount| old.is_some_and(|old| old.limits.get(limit) == Some(amount));
                let is_modest = new.iter().flat_map(|new| &new.limits).all(|(limit, amount)| {
                    is_kept(limit, amount) || ceiling.limits.get(limit).is_none_or(|most| amount <= most)
                });
                let granted =
                    before.allowed_qos(key).into_iter().chain(ceiling.qos.clone().unwrap_or_default()).collect();
                (if key.user.is_empty() { is_strictly_beneath(&key.account) } else { coordinates(&key.account) })
                    && is_modest
                    && new
                        .iter()
                        .filter_map(|new| new.priority)
                        .all(|own| Some(own) <= ceiling.priority.max(old.and_then(|old| old.priority)))
                    && after.allowed_qos(key).is_subset(&granted)
            }
        }
    }

    /// Whether the caller, as things stand, coordinates the account or one above it in `accounts`.
    fn is_beneath_own(&self, accounts: &Accounts, account: &str) -> bool {
        let is_own = |name| {
            self.state
                .accounts
                .accounts
                .get(name)
                .is_some_and(|account| account.coordinators.contains(&self.caller.owner.user))
        };
        accounts.lineage(account).any(|(name, _)| is_own(name))
    }

    /// Fills in the account, QOS, wckey and time limit from the owner's association, and checks them.
    pub(super) fn associate(&self, spec: &mut JobSpec) -> Result<(), Refusal> {
        let (accounts, scheduling, name) =
            (&self.state.accounts, &self.state.config.settings.scheduling, spec.owner.user.clone());
        let user = accounts.users.get(&name);
        if let Some(user) = user {
            spec.account = Some(std::mem::take(&mut spec.account))
                .filter(|given| !given.is_empty())
                .unwrap_or(user.default_account.to_string());
            spec.wckey = Some(std::mem::take(&mut spec.wckey))
                .filter(|given| !given.is_empty())
                .unwrap_or(user.default_wckey.to_string());
        }
        if scheduling.enforces("wckeys") && user.is_none_or(|user| !user.wckeys.contains(&*spec.wckey)) {
            return Err(Refusal::Wckey(format!("user {name} has no wckey \"{}\"", spec.wckey)));
        }
        let association = spec.partitions.iter().find_map(|partition| accounts.find(&spec.account, &name, partition));
        if association.is_none() && scheduling.enforces("associations") {
            return Err(Refusal::Account(format!(
                "user {name} has no association with \"{}\" in {}",
                spec.account,
                spec.partitions.join(",")
            )));
        }
        let allowed = association.map(|key| accounts.allowed_qos(key)).unwrap_or_default();
        if spec.qos.is_empty() {
            let default =
                association.and_then(|key| accounts.chain(key).find_map(|(_, above)| above.default_qos.as_ref()));
            spec.qos = default.or(allowed.first().filter(|_| allowed.len() == 1)).map_or(NORMAL, |name| name).into();
        }
        match accounts.qos.get(&*spec.qos) {
            None => return Err(Refusal::Qos(format!("there is no QOS {}", spec.qos))),
            Some(_) if scheduling.enforces("qos") && !allowed.contains(&*spec.qos) => {
                return Err(Refusal::Qos(format!("user {name} may not use {} in account {}", spec.qos, spec.account)));
            }
            Some(qos) if qos.flags.contains(&QosFlag::RequiresReservation) && spec.reservation.is_none() => {
                return Err(Refusal::Qos(format!("{} is only for jobs in a reservation", spec.qos)));
            }
            Some(_) => {}
        }
        let Some(partition) = self.state.config.partition(&spec.partitions[0]) else { return Ok(()) };
        let demand = Demand::new(&self.state, spec, partition, &[], TimeLimit::Unlimited);
        spec.billing = demand.tracked.get(muster_schemas::quota::BILLING);
        let longest =
            self.state.rules(spec, partition).into_iter().filter(|rule| rule.scope == Scope::Job).filter_map(|rule| {
                match rule.measure {
                    Measure::WallMinutes => Some(rule.amount),
                    Measure::TresMinutes(name) => rule.amount.checked_div(demand.amount(name)),
                    _ => None,
                }
            });
        let longest =
            longest.min().map(|minutes| TimeLimit::Seconds(minutes.saturating_mul(60).min(limits::TIME_LIMIT_SECONDS)));
        if let Some(longest) =
            longest.filter(|longest| spec.time_limit.is_none() || spec.min_time.is_some_and(|least| least <= *longest))
        {
            spec.time_limit = Some(partition.time_limit(spec.time_limit).min(longest));
        }
        Ok(())
    }

    /// Refuses `jobs` more submissions past a limit, or with `DenyOnLimit` a job that is past one by itself. Without
    /// that flag, returns that limit.
    pub(super) fn check_limits(&self, spec: &JobSpec, jobs: u64) -> Result<Option<String>, Refusal> {
        let (state, mut verdicts) = (&self.state, Vec::new());
        for partition in spec.partitions.iter().filter_map(|name| state.config.partition(name)) {
            let rules = state.rules(spec, partition);
            if rules.is_empty() {
                return Ok(None);
            }
            Ledger::new(self.view())
                .submission_breach(&rules, jobs)
                .filter(|_| jobs > 0)
                .map_or(Ok(()), |breach| Err(violation(breach)))?;
            let demand =
                Demand::new(state, spec, partition, &[], partition.time_limit(spec.min_time.or(spec.time_limit)));
            let denies = crate::state::qos_of(&state.accounts, spec, partition)
                .any(|(_, qos)| qos.flags.contains(&QosFlag::DenyOnLimit));
            verdicts.push(match Ledger::alone(self.view()).breach(&rules, &demand) {
                None => return Ok(None),
                Some(breach) if denies => Err(violation(breach)),
                Some(Breach { limit, wanted, .. }) => {
                    Ok(Some(format!("it asks for {wanted}, and the limit is {limit}")))
                }
            });
        }
        verdicts.into_iter().min_by_key(Result::is_err).unwrap_or(Ok(None))
    }

    pub fn shares(&self) -> Vec<ShareRow> {
        let (view, accounts, me) = (self.view(), &self.state.accounts, &self.caller.owner);
        let (mut rows, seen) = (policy::fair_tree::standings(view), self.accounts());
        let places: std::collections::HashMap<Key, usize> = rows.iter().map(|row| row.key.clone()).zip(0..).collect();
        for job in self.state.index.holding_resources.iter().map(|id| &self.state.jobs[id]) {
            let own =
                accounts.find(&job.spec.account, &job.spec.owner.user, job.partition.as_deref().unwrap_or_default());
            let mut left = job.tracked();
            left.named.insert(NODES.into(), 0);
            let minutes = |name: &str| policy::limits::minutes_left(view, job, name);
            (left.cpus, left.memory_mb) = (minutes("cpu"), minutes("mem"));
            left.named.iter_mut().for_each(|(name, amount)| *amount = minutes(name));
            own.into_iter()
                .flat_map(|key| accounts.chain(key))
                .for_each(|(key, _)| rows[places[key]].minutes_running += &left);
        }
        for (payer, book) in &self.state.usage.books {
            let crate::state::Payer::User(key) = payer else { continue };
            for (key, _) in accounts.chain(accounts.find(&key.account, &key.user, &key.partition).unwrap_or(key)) {
                book.resources().for_each(|name| {
                    *rows[places[key]].minutes_used.entry(name.clone()).or_default() += book.used(name, self.now) / 60.0
                });
            }
        }
        for row in &mut rows {
            let limits = accounts.associations[&row.key].limits.iter().filter(|((scope, _), _)| *scope == Scope::Group);
            row.minutes_limit =
                limits
                    .filter_map(|((_, measure), amount)| {
                        if let Measure::TresMinutes(name) = measure { Some((name.clone(), *amount)) } else { None }
                    })
                    .collect();
        }
        let is_private = self.state.config.settings.private.contains("usage") && !self.is_operator(me.uid);
        let is_own =
            |key: &Key| key.user.is_empty() || key.user == me.user || accounts.is_coordinator(&me.user, &key.account);
        rows.retain(|row| seen.associations.contains_key(&row.key) && (!is_private || is_own(&row.key)));
        rows
    }

    /// Ends the jobs that have run out of minutes, and forgets all usage when its period is over.
    pub fn review_usage(&mut self) {
        for id in policy::limits::overdrawn(self.view()) {
            if self.state.jobs[&id].outcome.is_none() {
                self.end_job(id, JobState::Timeout.into(), Exit::default(), false);
            }
        }
        let since = self.state.usage.books.values().map(|book| book.opened).min().unwrap_or(self.now);
        if self.period_start().is_some_and(|start| since < start) {
            self.record(Change::UsageReset(UsageReset::Everybody));
        }
        // Usage decays and priorities age without any event.
        self.needs_plan |= !self.state.index.ready.is_empty();
    }

    fn period_start(&self) -> Option<Time> {
        let today = timestamp::zoned(self.now, &self.zone).date();
        let day = match &*self.state.config.settings.scheduling.reset_period {
            "daily" => today,
            "weekly" => today - today.weekday().to_sunday_zero_offset().days(),
            "monthly" => today.first_of_month(),
            "quarterly" => today.first_of_month() - ((today.month() - 1) % 3).months(),
            "yearly" => today.first_of_year(),
            _ => return None,
        };
        Some(Time::from_seconds(self.zone.to_timestamp(day.into()).ok()?.as_second()))
    }
}
