//! What associations and QOS have used, with decay. It is brought up to date only when a job starts or stops.

use std::collections::BTreeMap;

use muster_schemas::{
    accounts::{Key, QosFlag},
    api::policy::UsageReset,
    config::Weights,
    ids::Name,
    job::{Job, JobState},
    quota::NODES,
    time::Time,
};
use serde::{Deserialize, Serialize};

use super::State;

/// Beside the trackable resources: one for each second that a job runs.
pub const WALL: &str = "wall";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Payer {
    /// A job's account, user and partition, whether or not they have an association.
    User(Key),
    Qos(Name),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Book {
    jobs: u32,
    /// In each second.
    rate: Weights,
    used: Weights,
    as_of: Time,
    /// Since when it counts.
    pub opened: Time,
    /// Zero: it does not decay.
    half_life_seconds: u64,
}

impl Book {
    /// In seconds of the resource.
    pub fn used(&self, resource: &str, now: Time) -> f64 {
        let (span, life) =
            (now.since(self.as_of).as_secs_f64(), self.half_life_seconds as f64 / std::f64::consts::LN_2);
        let [used, rate] = [&self.used, &self.rate].map(|amounts| amounts.get(resource).copied().unwrap_or(0.0));
        if life == 0.0 {
            used + rate * span
        } else {
            used * (-span / life).exp() - rate * life * (-span / life).exp_m1()
        }
    }

    pub fn resources(&self) -> impl Iterator<Item = &Name> {
        self.used.keys().chain(self.rate.keys().filter(|name| !self.used.contains_key(*name)))
    }

    fn advance(&mut self, now: Time) {
        self.used = self.resources().map(|name| (name.clone(), self.used(name, now))).collect();
        self.as_of = self.as_of.max(now);
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub books: BTreeMap<Payer, Book>,
}

/// Changes whenever what a job is charged does.
pub(super) fn charge_mark(job: &Job) -> Option<usize> {
    matches!(job.state, JobState::Running | JobState::Completing).then_some(job.shares.len())
}

impl State {
    /// Begins or ends the charge for a job.
    pub(super) fn charge(&mut self, job: &Job, at: Time, present: bool) {
        let (spec, partition) = (&job.spec, job.partition.clone().unwrap_or_default());
        let factor = self.accounts.qos.get(&*spec.qos).and_then(|qos| qos.usage_factor).unwrap_or(1.0);
        let of_partition = self.config.partition(&partition).and_then(|partition| partition.policy.qos.clone());
        let all_qos = [spec.qos.as_str().into()].into_iter().chain(of_partition.filter(|name| **name != *spec.qos));
        let key = Key { account: spec.account.as_str().into(), user: spec.owner.user.clone(), partition };
        let tracked = job.tracked();
        for payer in all_qos.map(Payer::Qos).chain([Payer::User(key)]) {
            let decays = !matches!(&payer, Payer::Qos(name) if self.accounts.has_flag(name, QosFlag::NoDecay));
            let book = self.usage.books.entry(payer).or_insert(Book { opened: at, ..Book::default() });
            book.advance(at);
            book.half_life_seconds = if decays { self.config.settings.scheduling.half_life_seconds } else { 0 };
            book.jobs = if present { book.jobs + 1 } else { book.jobs.saturating_sub(1) };
            for (name, amount) in tracked.by_name().chain([(NODES, job.shares.len() as u64), (WALL, 1)]) {
                *book.rate.entry(name.into()).or_default() += amount as f64 * if present { factor } else { -factor };
            }
            if book.jobs == 0 {
                book.rate.clear();
            }
        }
    }

    /// Charges the running jobs by the rules as `change` leaves them.
    pub(super) fn reprice(&mut self, at: Time, change: impl FnOnce(&mut Self)) {
        let running =
            self.index.holding_resources.iter().map(|id| &self.jobs[id]).filter(|job| charge_mark(job).is_some());
        let running: Vec<Job> = running.cloned().collect();
        running.iter().for_each(|job| self.charge(job, at, false));
        let before = self.config.settings.scheduling.half_life_seconds;
        change(self);
        let after = self.config.settings.scheduling.half_life_seconds;
        for book in self.usage.books.values_mut().filter(|book| before != after && book.half_life_seconds == before) {
            book.advance(at);
            book.half_life_seconds = after;
        }
        running.iter().for_each(|job| self.charge(job, at, true));
    }

    /// Whether what this payer uses counts for the association.
    pub fn pays_into(&self, payer: &Key, association: &Key) -> bool {
        match association.user.is_empty() {
            true => self.accounts.lineage(&payer.account).any(|(account, _)| *account == association.account),
            false => self.accounts.find(&payer.account, &payer.user, &payer.partition) == Some(association),
        }
    }

    pub(super) fn reset_usage(&mut self, at: Time, whose: &UsageReset) {
        let mut books = std::mem::take(&mut self.usage.books);
        for (payer, book) in &mut books {
            let is_meant = match (whose, payer) {
                (UsageReset::Association(association), Payer::User(key)) => self.pays_into(key, association),
                (UsageReset::Qos(meant), Payer::Qos(name)) => meant == name,
                _ => *whose == UsageReset::Everybody,
            };
            if is_meant {
                (book.used, book.as_of, book.opened) = (Weights::new(), at, at);
            }
        }
        books.retain(|_, book| book.jobs > 0 || !book.used.is_empty());
        self.usage.books = books;
    }
}
