//! Chooses the running jobs that make way for a more urgent one, and gives jobs that share CPUs their turns.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
};

use itertools::Itertools;
use muster_schemas::{
    config::{PreemptBy, PreemptMode},
    ids::JobId,
    job::{Job, JobState, Stage, Suspension},
    request::Tenure,
};

use super::{View, placement::Placer, planner::Planner};

/// Past this many nodes looked at, a victim whose room the job would take is kept without looking for room elsewhere.
const SPARING_EFFORT: u64 = 200_000;

#[derive(Clone, Copy)]
struct Victim<'a> {
    job: &'a Job,
    /// Off: it is on its way out already.
    mode: PreemptMode,
    level: u32,
}

impl<'a> Planner<'a> {
    /// How the running job would make way for this one, if it may be made to.
    fn victim(&mut self, placer: &Placer, job: &'a Job) -> Option<Victim<'a>> {
        let View { state, now, .. } = self.ranking.view;
        let (scheduling, qos) = (&state.config.settings.scheduling, state.accounts.qos.get(&*job.spec.qos));
        let partition = state.config.partition(job.partition.as_ref()?)?;
        let level = self.ranking.level(&job.spec, partition);
        if job.state == JobState::Completing || job.preempted.is_some() {
            return Some(Victim { job, mode: PreemptMode::Off, level });
        }
        let (is_lower, own_mode) = match scheduling.preempt_by? {
            PreemptBy::Tier => (level < placer.partition.policy.tier.into(), partition.policy.preempt_mode),
            PreemptBy::Qos => {
                (state.accounts.qos.get(&*placer.spec.qos)?.preempts.contains(&*job.spec.qos), qos?.preempt_mode)
            }
        };
        let mode = own_mode.unwrap_or(scheduling.preempt_mode);
        let is_fair_game =
            is_lower && mode != PreemptMode::Off && job.state == JobState::Running && job.spec.component.is_none();
        (is_fair_game && !self.timeline.rooms.has_taken(job.id)).then_some(())?;
        let exempt_until = job
            .started?
            .plus_seconds(qos.and_then(|qos| qos.exempt_seconds).map_or(scheduling.exempt_seconds, u64::from));
        match mode {
            PreemptMode::Suspend => (job.stage == Stage::Work).then_some(())?,
            _ if exempt_until > now => {
                self.wake_at(exempt_until);
                return None;
            }
            _ => {}
        }
        Some(Victim { job, mode, level })
    }

    fn set_present(&mut self, victim: &Victim, present: bool) {
        let only_cpus = victim.mode == PreemptMode::Suspend;
        self.timeline.rooms.set_present(victim.job, only_cpus, present);
        if !only_cpus {
            self.ledger.set_present(victim.job, present);
        }
    }

    /// Those that hold anything that the job lacks: first those that are leaving, then the lowest and latest.
    fn candidates_to_displace(&mut self, placer: &Placer) -> Vec<Victim<'a>> {
        let state = self.ranking.view.state;
        let pool = (!placer.spec.request.licenses.named.is_empty()).then(|| state.index.pool_number());
        let tenants = placer
            .wanted_nodes()
            .chain(pool)
            .flat_map(|node| state.index.place(node).tenants.keys().map(|(_, id)| *id));
        let counted = state
            .rules(placer.spec, placer.partition)
            .into_iter()
            .filter_map(|rule| state.index.tallies.get(&rule.holder));
        let ids = tenants
            .chain(counted.flat_map(|tally| tally.running.iter().copied()))
            .sorted_unstable()
            .dedup()
            .collect_vec();
        self.timeline.work.set(self.timeline.work.get() + ids.len() as u64);
        let mut victims = ids.into_iter().filter_map(|id| self.victim(placer, &state.jobs[&id])).collect_vec();
        victims.sort_by_key(|victim| {
            (victim.mode != PreemptMode::Off, victim.level, Reverse((victim.job.started, victim.job.id)))
        });
        victims
    }

    /// A set of which none can be spared. They are left off their nodes.
    fn choose_victims(&mut self, placer: &Placer) -> Option<Vec<Victim<'a>>> {
        let (state, candidates, mut taken) = (self.ranking.view.state, self.candidates_to_displace(placer), 0);
        let claims = loop {
            let more = &candidates[taken..candidates.len().min(2 * taken + 1)];
            if more.is_empty() {
                candidates.iter().for_each(|victim| self.set_present(victim, true));
                return None;
            }
            more.iter().for_each(|victim| self.set_present(victim, false));
            taken += more.len();
            if let Ok((claims, _)) = self.find_room(placer) {
                break claims;
            }
        };
        let claimed: BTreeSet<usize> =
            claims.iter().map(|claim| claim.node).filter(|node| *node != state.index.pool_number()).collect();
        let is_in_the_way =
            |victim: &Victim| state.index.places_of(victim.job).any(|(node, _)| claimed.contains(&node));
        let (pinned, begun) = (
            placer.nodes.iter().copied().filter(|node| claimed.contains(node)).collect_vec(),
            self.timeline.work.get(),
        );
        let mut needed = Vec::new();
        // Those elsewhere go back first, and then the most valuable.
        for victim in candidates[..taken].iter().rev().sorted_by_key(|victim| is_in_the_way(victim)) {
            self.set_present(victim, true);
            let may_look_further = is_in_the_way(victim) && self.timeline.work.get() < begun + SPARING_EFFORT;
            if self.find_room(&placer.among(&pinned)).is_err() && !(may_look_further && self.find_room(placer).is_ok())
            {
                self.set_present(victim, false);
                needed.push(*victim);
            }
        }
        Some(needed)
    }

    /// It starts at once if its victims are only suspended. Otherwise they are ended, and it waits.
    pub(super) fn start_by_preemption(&mut self, job: &'a Job) -> Option<()> {
        let state = self.ranking.view.state;
        let lowest = state
            .config
            .partitions
            .iter()
            .map(|partition| self.ranking.level(&muster_schemas::job::JobSpec::default(), partition))
            .min();
        let mut placers = state.config.settings.scheduling.preempt_by.map(|_| self.placers(job))?;
        placers.retain(|placer| Some(self.ranking.level(&job.spec, placer.partition)) > lowest);
        if placers.is_empty() || !self.may_examine(job) {
            return None;
        }
        self.keep_promises();
        let (placer, victims) =
            placers.into_iter().find_map(|placer| self.choose_victims(&placer).map(|victims| (placer, victims)))?;
        let (suspended, ended): (Vec<_>, Vec<_>) =
            victims.iter().partition(|victim| victim.mode == PreemptMode::Suspend);
        let room = self.find_room(&placer).ok().filter(|_| ended.is_empty());
        let displaced = if room.is_some() { suspended } else { ended };
        self.plan.preemptions.extend(
            displaced
                .iter()
                .filter(|victim: &&&Victim| victim.mode != PreemptMode::Off)
                .map(|victim| (victim.job.id, victim.mode)),
        );
        let Some((claims, limit)) = room else {
            victims.iter().for_each(|victim| self.set_present(victim, true));
            self.await_victims(job);
            return None;
        };
        self.start(job, &placer, claims, limit);
        Some(())
    }
}

/// The jobs that are to stop for their turn's end (true) or go on, and whether any then waits for a turn. At the end of
/// a slice those that have waited longest go first; otherwise those that run keep running.
pub fn turns(View { state, .. }: View, is_new_slice: bool) -> (Vec<(JobId, bool)>, bool) {
    let takes_turns = |job: &&Job| {
        let is_at_work = job.state == JobState::Running || job.suspension == Some(Suspension::Sliced);
        is_at_work && job.stage == Stage::Work && job.shares.first().is_some_and(|share| share.tenure == Tenure::Shared)
    };
    let order = |job: &&Job| {
        (job.pauses.since.is_some() != is_new_slice, job.pauses.since.unwrap_or_default(), job.started, job.id)
    };
    let (mut busy, mut changes, mut any_waits) = (HashSet::new(), Vec::new(), false);
    for job in state.index.holding_resources.iter().map(|id| &state.jobs[id]).filter(takes_turns).sorted_by_key(order) {
        let cpus = || job.shares.iter().flat_map(|share| share.cpu_ids.iter().map(move |cpu| (&share.node, cpu)));
        let waits = cpus().any(|cpu| busy.contains(&cpu));
        busy.extend(cpus().filter(|_| !waits));
        changes.extend((waits != job.suspension.is_some()).then_some((job.id, waits)));
        any_waits |= waits;
    }
    // Those that stop do so before the others go on.
    changes.sort_by_key(|(_, waits)| !waits);
    (changes, any_waits)
}
