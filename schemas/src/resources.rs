//! Amounts of whatever is counted on a node.

use std::{
    collections::BTreeMap,
    ops::{AddAssign, SubAssign},
};

use serde::{Deserialize, Serialize};

use crate::ids::Name;

/// CPUs and memory have fields because every request has them; the arithmetic treats all alike.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resources {
    pub cpus: u64,
    pub memory_mb: u64,
    pub named: BTreeMap<Name, u64>,
}

impl Resources {
    pub fn new(cpus: u64, memory_mb: u64) -> Self {
        Self { cpus, memory_mb, named: BTreeMap::new() }
    }

    pub fn amounts(&self) -> impl Iterator<Item = u64> {
        [self.cpus, self.memory_mb].into_iter().chain(self.named.values().copied())
    }

    /// Each of our amounts, beside the same resource's amount in `other`.
    fn paired<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (u64, u64)> {
        let named = self.named.iter().map(|(name, amount)| (*amount, other.named.get(name).copied().unwrap_or(0)));
        [(self.cpus, other.cpus), (self.memory_mb, other.memory_mb)].into_iter().chain(named)
    }

    pub fn fits_in(&self, room: &Self) -> bool {
        self.paired(room).all(|(wanted, present)| wanted <= present)
    }

    /// How many copies of this fit in `room`.
    pub fn copies_in(&self, room: &Self) -> u64 {
        self.paired(room).filter_map(|(wanted, present)| present.checked_div(wanted)).min().unwrap_or(u64::MAX)
    }

    /// Leaves of each resource no more than `other` has.
    pub fn lower_to(&mut self, other: &Self) {
        (self.cpus, self.memory_mb) = (self.cpus.min(other.cpus), self.memory_mb.min(other.memory_mb));
        self.named.retain(|name, amount| {
            *amount = other.get(name).min(*amount);
            *amount > 0
        });
    }

    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, u64::max);
    }

    pub fn times(&self, copies: u64) -> Self {
        let mut product = Self::default();
        product.combine(self, |_, amount| amount.saturating_mul(copies));
        product
    }

    fn combine(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        self.cpus = operation(self.cpus, other.cpus);
        self.memory_mb = operation(self.memory_mb, other.memory_mb);
        for (name, amount) in &other.named {
            let ours = self.named.entry(name.clone()).or_default();
            *ours = operation(*ours, *amount);
        }
        self.named.retain(|_, amount| *amount > 0);
    }
}

impl AddAssign<&Self> for Resources {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }
}

/// Stops at zero: a node may be configured smaller than what already runs on it.
impl SubAssign<&Self> for Resources {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }
}

impl<'a> std::iter::Sum<&'a Self> for Resources {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        let mut total = Self::default();
        parts.for_each(|part| total += part);
        total
    }
}
