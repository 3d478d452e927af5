//! When waiting jobs will start at the latest, if nothing else is submitted and every job runs to its limit.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use muster_schemas::{api::scheduler::Estimate, ids::JobId, job::JobSpec, text::hostlist, time::Time};

use super::{View, planner::Planner, priority::Ranking, rooms::Rooms, timeline::Promises};

/// In nodes looked at. The jobs further back get no forecast.
const EFFORT: u64 = 300_000;

/// Calls `ask` with a planner that has made its promises to the jobs ahead of `until`.
pub(super) fn ahead_of<T>(ranking: Ranking, until: Option<JobId>, ask: impl FnOnce(&mut Planner) -> T) -> T {
    let (mut promises, mut examined, freed) = (Promises::default(), Default::default(), BTreeSet::new());
    let mut planner = Planner::new(ranking, &mut promises, &mut examined, &freed, EFFORT);
    planner.walk(until, true);
    ask(&mut planner)
}

/// Each job's start, and its nodes.
pub fn forecast(ranking: Ranking) -> HashMap<JobId, (Time, String)> {
    let nodes = &ranking.view.state.config.nodes;
    ahead_of(ranking, None, |planner| {
        let promises = planner.timeline.promises.by_job.iter();
        let names =
            |numbers: &[usize]| hostlist::compress(numbers.iter().filter_map(|number| Some(&nodes.get(*number)?.name)));
        promises.map(|(id, promise)| (*id, (promise.start, names(&promise.nodes)))).collect()
    })
}

impl Planner<'_> {
    pub(super) fn estimate(&self, spec: &Arc<JobSpec>, from: Time) -> Option<Estimate> {
        let state = self.ranking.view.state;
        let from = spec
            .reservation
            .iter()
            .filter_map(|name| state.reservations.get(name))
            .map(|own| own.start)
            .fold(from, Time::max);
        let open =
            super::partitions(state, spec).filter(|partition| super::reasons::limit(state, spec, partition).is_none());
        let estimates = open.filter_map(|partition| {
            let placer = super::placement::Placer::new(state, spec, partition).within(&state.rules(spec, partition));
            let (start, claims) =
                self.timeline.earliest(&placer, from, self.span(spec, partition.time_limit(spec.time_limit)))?;
            Some(Estimate {
                start,
                partition: partition.name.clone(),
                shares: Rooms::when_idle(state).occupy(&placer, claims, start),
            })
        });
        estimates.min_by_key(|estimate| estimate.start)
    }
}

/// For a job that would join the end of the queue.
pub fn estimate(ranking: Ranking, spec: &JobSpec, from: Time) -> Option<Estimate> {
    let (View { state, now, .. }, spec) = (ranking.view, Arc::new(spec.clone()));
    let by_preemption = |partition: &muster_schemas::config::PartitionConfig| {
        let placer = super::placement::Placer::new(state, &spec, partition);
        let first = state
            .index
            .ready
            .iter()
            .filter_map(|(class, ranks)| ranking.place(&class.0, *ranks.first()?))
            .filter(|place| place.level < ranking.level(&spec, partition))
            .max();
        let claims =
            ahead_of(ranking, first.map(|place| place.rank.0.job), |planner| planner.room_after_preemption(&placer))?;
        Some(Estimate {
            start: now,
            partition: partition.name.clone(),
            shares: Rooms::when_idle(state).occupy(&placer, claims, now),
        })
    };
    let may_preempt = |partition: &&_| {
        from <= now
            && ranking.level(&spec, partition) > 0
            && super::reasons::bar(ranking.view, &spec, partition).is_none()
    };
    let usual = ahead_of(ranking, None, |planner| planner.estimate(&spec, from));
    let is_now = usual.as_ref().is_some_and(|estimate| estimate.start <= now);
    super::partitions(state, &spec).filter(may_preempt).filter(|_| !is_now).find_map(by_preemption).or(usual)
}
