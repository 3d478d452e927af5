//! Preemption levels that follow from express partitions and soft quotas.

use std::collections::BTreeSet;

use muster_schemas::{
    config::{Config, PartitionConfig, Trait},
    job::JobSpec,
    quota::Measure,
};

use crate::state::{Holder, Tally, quotas};

/// Within a level, room for the priorities of express partitions.
const SPAN: u32 = 1 << 16;

fn rank(config: &Config, traits: &BTreeSet<Trait>, priority: i32) -> u32 {
    let levels = &config.site.levels;
    let place = levels.iter().position(|level| !level.is_empty() && level.is_subset(traits));
    let express = place
        .filter(|place| levels[*place].contains(&Trait::Express))
        .map_or(0, |_| priority.clamp(0, SPAN as i32 - 1) as u32);
    (levels.len() - place.or(levels.iter().position(BTreeSet::is_empty)).unwrap_or(levels.len())) as u32 * SPAN
        + express
}

/// The lowest that any job can be at.
pub fn floor(config: &Config) -> u32 {
    let has_soft_quotas = config.quotas().any(|quota| quota.is_soft);
    let possible =
        config.site.levels.iter().filter(|level| has_soft_quotas || level.iter().all(|own| *own == Trait::Express));
    possible.chain([&BTreeSet::new()]).map(|traits| rank(config, traits, 0)).min().unwrap_or(0)
}

/// `relief` is what to leave out of each tally.
pub fn level<'a>(
    config: &Config,
    spec: &JobSpec,
    partition: &PartitionConfig,
    tally: impl Fn(&Holder) -> Option<&'a Tally>,
    relief: impl Fn(&Measure) -> u64,
) -> u32 {
    let priority = partition.policy.express_priority.filter(|priority| *priority >= config.site.express_from);
    let mut traits: BTreeSet<Trait> = priority.map(|_| Trait::Express).into_iter().collect();
    for (quota, holder) in quotas(config, spec, partition).filter(|(quota, _)| quota.is_soft) {
        let used = tally(&holder)
            .map_or(0, |tally| quota.measure.tres().map_or(tally.running.len() as u64, |name| tally.tracked.get(name)));
        let is_asked_for = || quota.measure.tres().is_none_or(|name| spec.request.totals().get(name) > 0);
        if used.saturating_sub(relief(&quota.measure)) > quota.amount && is_asked_for() {
            traits.insert(if matches!(holder, Holder::Quota(Some(_), ..)) {
                Trait::OverPartitionQuota
            } else {
                Trait::OverClusterQuota
            });
        }
    }
    rank(config, &traits, priority.unwrap_or(0))
}
