//! Whether one job can start now: in which partitions, for how long, and within which limits.

use itertools::Itertools;
use muster_schemas::{
    config::{PartitionConfig, PriorityKind},
    job::{Job, JobSpec},
    quota::{Measure, NODES},
    time::{Time, TimeLimit, YEAR_SECONDS},
};

use super::{
    View,
    limits::Demand,
    partitions,
    placement::{Claim, Placer},
    planner::{Hitch, Planner},
    reasons,
    rooms::Rooms,
    timeline::Span,
};

impl<'a> Planner<'a> {
    /// The partitions in which nothing but resources and limits stand in its way, the highest tier first.
    pub(super) fn placers(&self, job: &'a Job) -> Vec<Placer<'a>> {
        let view = self.ranking.view;
        let open =
            partitions(view.state, &job.spec).filter(|partition| reasons::bar(view, &job.spec, partition).is_none());
        let mut placers = open.map(|partition| Placer::new(view.state, &job.spec, partition)).collect_vec();
        placers.sort_by_key(|placer| std::cmp::Reverse(placer.partition.policy.tier));
        placers.iter_mut().for_each(|placer| placer.most_leaves = self.switches_wanted(job).map(|(most, _)| most));
        placers
    }

    /// The most leaf switches that it will take, and until when.
    pub(super) fn switches_wanted(&self, job: &Job) -> Option<(u32, Time)> {
        let (View { state, now, .. }, (most, seconds)) = (self.ranking.view, job.spec.request.switches?);
        let longest = state.config.settings.scheduling.max_switch_wait_seconds;
        Some((most, job.eligible?.plus_seconds(seconds.unwrap_or(longest).min(longest).into())))
            .filter(|(_, until)| *until > now)
    }

    /// No later than its deadline or the end of its reservation.
    pub(super) fn time_limit(&self, spec: &JobSpec, partition: &PartitionConfig) -> TimeLimit {
        let View { state, now, .. } = self.ranking.view;
        let ends = spec
            .deadline
            .into_iter()
            .chain(spec.reservation.iter().filter_map(|name| Some(state.reservations.get(name)?.end())));
        ends.map(|end| TimeLimit::Seconds(end.since(now).as_secs()))
            .fold(partition.time_limit(spec.time_limit), TimeLimit::min)
    }

    pub(super) fn span(&self, spec: &JobSpec, limit: TimeLimit) -> Span {
        let (state, seconds) = (self.ranking.view.state, limit.seconds().unwrap_or(YEAR_SECONDS));
        let overtime = || {
            partitions(state, spec)
                .map(|partition| partition.overtime.or(state.config.settings.overtime))
                .max()
                .flatten()
        };
        // Only a job that states a limit, and is not nice, is trusted to end soon.
        let is_predicted = state.config.settings.scheduling.priority == PriorityKind::Muster
            && limit != TimeLimit::Unlimited
            && spec.nice <= 0;
        let likely_seconds = if is_predicted {
            state.expectation(spec, spec.request.minimum().cpus).mean_seconds as u64
        } else {
            seconds
        };
        Span {
            seconds: seconds + overtime().map_or(0, |more| more.seconds().unwrap_or(YEAR_SECONDS)),
            likely_seconds: likely_seconds.min(seconds),
        }
    }

    /// What the job would take now, and for how long.
    pub(super) fn find_room(&self, placer: &Placer) -> Result<(Vec<Claim>, TimeLimit), Hitch> {
        let (spec, full) = (placer.spec, self.time_limit(placer.spec, placer.partition));
        let within = |seconds| self.find_room_for(placer, TimeLimit::Seconds(seconds)).ok();
        self.find_room_for(placer, full).or_else(|hitch| {
            // With --time-min, as long as the gap allows.
            let mut least = spec
                .min_time
                .filter(|least| *least < full)
                .and_then(TimeLimit::seconds)
                .filter(|least| within(*least).is_some())
                .ok_or(hitch)?;
            let mut too_long = full.seconds().unwrap_or(YEAR_SECONDS);
            while let Some(middle) = Some(least + (too_long - least) / 120 * 60).filter(|middle| *middle > least) {
                *(if within(middle).is_some() { &mut least } else { &mut too_long }) = middle;
            }
            within(least).ok_or(Hitch::NoRoom)
        })
    }

    fn find_room_for(&self, placer: &Placer, limit: TimeLimit) -> Result<(Vec<Claim>, TimeLimit), Hitch> {
        let (View { state, now, .. }, spec) = (self.ranking.view, placer.spec);
        let rules = state.rules(spec, placer.partition);
        let breach = |claims: &[Claim]| {
            (!rules.is_empty())
                .then(|| self.ledger.breach(&rules, &Demand::new(state, spec, placer.partition, claims, limit)))?
        };
        breach(&[]).map_or(Ok(()), |breach| Err(Hitch::Limit(breach.into())))?;
        let (unbounded, placer, span) = (placer, placer.within(&rules), self.span(spec, limit));
        let claims = self.timeline.fit(&placer, now, span).ok_or_else(|| {
            // No amount of room helps one that cannot be laid out within its limits.
            let (idle, all) = (Rooms::when_idle(state), &state.index.partitions[&placer.partition.name].nodes);
            let when_idle = |placer: &Placer| placer.among(all).fit(&|node| idle.free(node, placer));
            let is_too_narrow = placer.is_narrower_than(unbounded) && when_idle(&placer).is_none();
            let passed = is_too_narrow.then(|| breach(&when_idle(unbounded)?)).flatten();
            passed.map_or(Hitch::NoRoom, |breach| Hitch::Limit(breach.into()))
        })?;
        let Some(passed) = breach(&claims) else { return Ok((claims, limit)) };
        // At a limit on nodes, it may still join those that the others have.
        let used = self.ledger.tally(&passed.holder).filter(|_| passed.limit.measure == Measure::Tres(NODES.into()));
        let used = placer
            .nodes
            .iter()
            .copied()
            .filter(|node| used.is_some_and(|tally| tally.nodes.contains_key(&state.config.nodes[*node].name)))
            .collect_vec();
        let claims = self.timeline.fit(&placer.among(&used), now, span).filter(|claims| breach(claims).is_none());
        claims.map(|claims| (claims, limit)).ok_or(Hitch::Limit(passed.into()))
    }
}
