//! Generic resources: GPUs, their shards, and whatever else a site counts on its nodes.
//!
//! An amount of a type, `gres/gpu:a100`, is always counted in its family, `gres/gpu`, too.

mod asked;
mod binding;
mod clocks;
mod equipment;

pub use asked::{Asked, Per, Wish};
pub use binding::GpuBinding;
pub use clocks::{Frequency, Level};
pub use equipment::{Device, Equipment, Gpu, Line, WHOLE};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    ids::Name,
    limits,
    quota::GRES,
    resources::Resources,
    text::{Invalid, digits},
};

pub const SHARD: &str = "gres/shard";
const SUFFIXES: &str = "KMGTP";

/// `gpu:a100:2`
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub name: Name,
    /// Empty: any type.
    pub kind: Name,
    pub count: u64,
}

impl Item {
    pub fn new(name: &str, kind: &str, count: u64) -> Self {
        Self { name: name.into(), kind: kind.into(), count }
    }

    /// `gpu` or `gpu:a100`
    pub fn label(&self) -> String {
        [&self.name, &self.kind].into_iter().filter(|part| !part.is_empty()).join(":")
    }

    pub fn amounts(&self) -> Resources {
        let mut amounts = Resources::default();
        [&*self.name, &self.label()].iter().for_each(|name| amounts.set(&format!("{GRES}{name}").into(), self.count));
        amounts
    }

    /// `NAME[:TYPE][:COUNT]`, or as a trackable resource `gres/NAME[:TYPE][=COUNT]`.
    fn parse(text: &str) -> Option<Self> {
        let parts =
            text.strip_prefix(GRES).or(text.strip_prefix("gres:")).unwrap_or(text).split([':', '=']).collect_vec();
        let (name, kind, count) = match parts[..] {
            [name] => (name, "", 1),
            [name, last] => parse_count(last).map_or((name, last, 1), |count| (name, "", count)),
            [name, kind, count] => (name, kind, parse_count(count)?),
            _ => return None,
        };
        let is_plain = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.+".contains(&byte));
        // Otherwise a count that is negative or too large would pass for a type.
        let is_number = kind.trim_start_matches('-').parse::<f64>().is_ok() && parts.len() == 2;
        (!name.is_empty() && is_plain(name) && is_plain(kind) && !is_number && count <= limits::AMOUNT)
            .then(|| Self::new(name, &kind.to_lowercase(), count))
    }
}

impl std::fmt::Display for Item {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let power = if self.count == 0 { 0 } else { (self.count.trailing_zeros() as usize / 10).min(SUFFIXES.len()) };
        write!(f, "{}:{}{}", self.label(), self.count >> (10 * power), &SUFFIXES[power.saturating_sub(1)..power])
    }
}

/// Each suffix is a factor of 1024.
pub fn parse_count(text: &str) -> Option<u64> {
    let power =
        text.chars().last().and_then(|last| SUFFIXES.find(last.to_ascii_uppercase())).map_or(0, |place| place + 1);
    digits::<u64>(&text[..text.len() - power.min(1)])?.checked_mul(1 << (10 * power))
}

pub fn parse_list(text: &str) -> Result<Vec<Item>, Invalid> {
    let items = text.split(',').filter(|item| !item.is_empty());
    items.map(|item| Item::parse(item).ok_or_else(|| Invalid::new("generic resource", item))).collect()
}

pub fn sum<'a>(items: impl IntoIterator<Item = &'a Item>) -> Resources {
    items.into_iter().map(Item::amounts).collect_vec().iter().sum()
}

/// `gres/gpu` for `gres/gpu:a100`.
pub fn family(tracked: &str) -> &str {
    tracked.split(':').next().unwrap_or(tracked)
}

/// The reverse of [`sum`]: those of a type, and then what is left of each family. GPUs come first.
pub fn items(amounts: &Resources) -> Vec<Item> {
    let item = |(tracked, count): (&Name, &u64)| {
        let label = tracked.strip_prefix(GRES)?;
        let (name, kind) = label.split_once(':').unwrap_or((label, ""));
        let typed = amounts.named.iter().filter(|(other, _)| *other != tracked && family(other) == &**tracked);
        Some(Item::new(name, kind, count.saturating_sub(typed.map(|(_, count)| count).sum())))
            .filter(|item| item.count > 0)
    };
    let order = |item: &Item| (&*item.name != "gpu", &*item.name != "shard", item.name.clone(), item.kind.is_empty());
    amounts.named.iter().filter_map(item).sorted_by_key(order).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn types_count_in_their_family() {
        let amounts = sum(&parse_list("gpu:A100:2,gres/gpu=1,bw:1G,nic").unwrap());
        assert_eq!(amounts.gres_list(), "gres/bw=1073741824,gres/gpu=3,gres/gpu:a100=2,gres/nic=1");
        assert_eq!(items(&amounts).iter().join(","), "gpu:a100:2,gpu:1,bw:1G,nic:1");
        assert_eq!(parse_list("gpu:1g.5gb").unwrap(), [Item::new("gpu", "1g.5gb", 1)]);
        for wrong in ["gpu:-1", "gpu:1.5", "gpu:a:b", "gpu:99999999999999999999", ":1", "gpu:a:1:2", "g pu"] {
            assert!(parse_list(wrong).is_err(), "{wrong}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn what_is_printed_reads_back(text in "((gpu|bw|é)(:(a|t4|[0-9]{1,4}[kKG]?|)){0,2},){0,4}") {
            if let Ok(list) = parse_list(&text) {
                let printed = items(&sum(&list)).iter().join(",");
                prop_assert_eq!(sum(&parse_list(&printed).unwrap()), sum(&list));
            }
        }
    }
}
