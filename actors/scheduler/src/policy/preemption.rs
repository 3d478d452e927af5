//! Chooses the running jobs that make way for a more urgent one, and gives jobs that share CPUs their turns.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap, HashMap, HashSet},
    sync::Arc,
};

use itertools::Itertools;
use muster_schemas::{
    config::{PreemptBy, PreemptMode},
    ids::{JobId, Uid},
    job::{Job, JobSpec, JobState, Stage, Suspension},
    request::Tenure,
    resources::Resources,
    time::Time,
};

use super::{View, placement::Placer, planner::Planner};
use crate::state::Class;

/// Past this many nodes looked at, a victim whose room the job would take is kept without looking for room elsewhere.
const SPARING_EFFORT: u64 = 200_000;

/// A running job that holds something which another lacks, by what is known without looking it up. The least goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    is_staying: bool,
    level: u32,
    latest: Reverse<(Time, JobId)>,
    /// Jobs of one kind are as good as each other, and no more than so many of them are likely to help.
    kind: (usize, usize, Uid),
    enough: u64,
}

#[derive(Clone, Copy)]
struct Victim<'a> {
    job: &'a Job,
    /// Off: it is on its way out already.
    mode: PreemptMode,
}

impl<'a> Planner<'a> {
    fn own_level(&self, placer: &Placer) -> u32 {
        self.ranking.level_by(placer.spec, placer.partition, |holder| self.ledger.tally(holder), |_| 0)
    }

    /// The first of the site's ways that will do. A suspended job's memory and GPUs are free only on the books.
    fn method(&self, placer: &Placer, job: &Job) -> PreemptMode {
        let needed =
            placer.spec.request.chunks.iter().map(|chunk| chunk.least_on_a_node().memory_mb).max().unwrap_or(0);
        let has_memory = |share: &muster_schemas::request::Share| {
            self.ranking.standing.free_memory_mb.get(share.host()).is_none_or(|free| *free >= needed)
        };
        let state = self.ranking.view.state;
        let has_real_gpu = |share: &muster_schemas::request::Share| {
            let devices = state
                .index
                .node_numbers
                .get(&share.node)
                .map_or(&[][..], |number| &state.config.nodes[*number].devices);
            share.devices.iter().any(|id| devices.get(id as usize).is_some_and(|device| device.uuid.is_some()))
        };
        let will_do = |mode: &PreemptMode| match mode {
            PreemptMode::Suspend => {
                job.shares.iter().all(has_memory)
                    && !(state.suspension_frees_all() && job.shares.iter().any(has_real_gpu))
            }
            PreemptMode::Requeue => job.spec.can_run_again(),
            _ => true,
        };
        state.config.site.methods.iter().copied().find(will_do).unwrap_or_default()
    }

    /// How the running job would make way for this one, if it may be made to.
    fn victim(&mut self, placer: &Placer, own_level: u32, job: &'a Job) -> Option<Victim<'a>> {
        let View { state, now, .. } = self.ranking.view;
        let (scheduling, qos) = (&state.config.settings.scheduling, state.accounts.qos.get(&*job.spec.qos));
        let partition = state.config.partition_of(job)?;
        if job.is_leaving() {
            return Some(Victim { job, mode: PreemptMode::Off });
        }
        let (is_lower, own_mode) = match state.index.preempt_by? {
            PreemptBy::Tier => (true, partition.policy.preempt_mode),
            PreemptBy::Qos => {
                (state.accounts.qos.get(&*placer.spec.qos)?.preempts.contains(&*job.spec.qos), qos?.preempt_mode)
            }
            PreemptBy::Level => {
                // It must not come out above the other by going.
                let relief =
                    |measure: &muster_schemas::quota::Measure| measure.tres().map_or(1, |name| job.tracked().get(name));
                (
                    self.ranking.level_by(&job.spec, partition, |holder| self.ledger.tally(holder), relief)
                        <= own_level,
                    Some(self.method(placer, job)),
                )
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
        Some(Victim { job, mode })
    }

    fn set_present(&mut self, victim: &Victim, present: bool) {
        let only_cpus = victim.mode == PreemptMode::Suspend && !self.ranking.view.state.suspension_frees_all();
        self.timeline.rooms.set_present(victim.job, only_cpus, present);
        if !only_cpus {
            self.ledger.set_present(victim.job, present);
        }
    }

    /// Those of a lower level, or on their way out, that hold anything that the job lacks.
    fn candidates_to_displace(&mut self, placer: &Placer, own_level: u32) -> Vec<Reverse<Candidate>> {
        let (View { state, now, .. }, request) = (self.ranking.view, &placer.spec.request);
        let (wanted, limit) = (request.totals(), self.time_limit(placer.spec, placer.partition));
        let (span, rules) = (self.span(placer.spec, limit), state.rules(placer.spec, placer.partition));
        let (mut all, mut last) = (Vec::new(), None);
        let mut consider = |place,
                            id,
                            spec: &Arc<JobSpec>,
                            partition: &muster_schemas::ids::Name,
                            held: &Resources,
                            started,
                            is_staying: bool| {
            // Neighbours are mostly alike.
            last.take_if(|(class, place, _): &mut (Class, muster_schemas::ids::Name, u32)| {
                place != partition || !(Arc::ptr_eq(&class.0, spec) || *class == Class(spec.clone()))
            });
            let find = || {
                (
                    Class(spec.clone()),
                    partition.clone(),
                    state.config.partition(partition).map_or(u32::MAX, |own| self.ranking.level(spec, own)),
                )
            };
            let level = last.get_or_insert_with(find).2;
            if level < own_level || !is_staying {
                let enough = held
                    .by_name()
                    .filter(|(_, amount)| *amount > 0)
                    .map(|(name, amount)| wanted.get(name).div_ceil(amount))
                    .fold(1, u64::max);
                all.push(Reverse(Candidate {
                    is_staying,
                    level,
                    latest: Reverse((started, id)),
                    kind: (place, Arc::as_ptr(&spec.request) as usize, spec.owner.uid),
                    enough,
                }));
            }
        };
        let lacks_nodes =
            super::topology::arrange(placer, &|node| self.timeline.least(node, placer, now, span)).is_none();
        let pool = (!self.timeline.has_licenses(placer, now, span)).then(|| state.index.pool_number());
        for node in lacks_nodes.then(|| placer.wanted_nodes()).into_iter().flatten().chain(pool) {
            for ((_, id), job) in &state.index.place(node).tenants {
                consider(node, *id, &job.spec, &job.partition, &job.resources, job.started, !job.is_leaving);
            }
        }
        // If it may use every node, those that count for a limit are among the tenants.
        let is_covered = lacks_nodes && placer.wanted_nodes().count() == state.index.nodes.len();
        for id in rules
            .iter()
            .filter(|_| !is_covered)
            .filter_map(|rule| state.index.tallies.get(&rule.holder))
            .flat_map(|tally| &tally.running)
        {
            let job = &state.jobs[id];
            let (partition, is_staying) = (job.partition.clone().unwrap_or_default(), !job.is_leaving());
            consider(
                usize::MAX,
                *id,
                &job.spec,
                &partition,
                &job.tracked(),
                job.started.unwrap_or_default(),
                is_staying,
            );
        }
        self.timeline.work.set(self.timeline.work.get() + all.len() as u64);
        all
    }

    /// A set of which none can be spared. They are left off their nodes.
    fn choose_victims(&mut self, placer: &Placer) -> Option<Vec<Victim<'a>>> {
        let (state, own_level) = (self.ranking.view.state, self.own_level(placer));
        let mut untried = BinaryHeap::from(self.candidates_to_displace(placer, own_level));
        let (mut taken, mut spare, mut counts, mut seen) =
            (Vec::new(), Vec::new(), HashMap::<_, u64>::new(), HashSet::new());
        let mut is_sparing = true;
        let claims = loop {
            let before = taken.len();
            while let Some(Reverse(candidate)) = (taken.len() <= 2 * before).then(|| untried.pop()).flatten() {
                let (count, Reverse((_, id))) = (counts.entry(candidate.kind).or_default(), candidate.latest);
                if is_sparing && *count >= candidate.enough {
                    spare.push(Reverse(candidate));
                } else if let Some(victim) =
                    seen.insert(id).then(|| self.victim(placer, own_level, &state.jobs[&id])).flatten()
                {
                    *count += 1;
                    self.set_present(taken.push_mut(victim), false);
                }
            }
            if taken.len() == before && spare.is_empty() {
                taken.iter().for_each(|victim| self.set_present(victim, true));
                return None;
            } else if taken.len() == before {
                (untried, is_sparing) = (std::mem::take(&mut spare).into(), false);
            }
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
        for victim in taken.iter().rev().sorted_by_key(|victim| is_in_the_way(victim)) {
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

    /// What it would have once others have made way, if they can. Nothing changes, but for when to wake.
    pub(super) fn room_after_preemption(&mut self, placer: &Placer) -> Option<Vec<super::placement::Claim>> {
        let victims = self.choose_victims(placer)?;
        let room = self.find_room(placer).ok();
        victims.iter().for_each(|victim| self.set_present(victim, true));
        room.map(|(claims, _)| claims)
    }

    /// It starts at once if its victims are only suspended. Otherwise they are ended, and it waits.
    /// Another site's job displaces none: it may be granted elsewhere before they have gone.
    pub(super) fn start_by_preemption(&mut self, job: &'a Job) -> Option<()> {
        let state = self.ranking.view.state;
        let tiers = state.config.partitions.iter().map(|partition| u32::from(partition.policy.tier));
        let lowest = tiers.filter(|_| state.index.preempt_by == Some(PreemptBy::Tier)).min().unwrap_or(0);
        let mut placers = state.index.preempt_by.filter(|_| job.origin().is_none()).map(|_| self.placers(job))?;
        placers.retain(|placer| self.own_level(placer) > lowest);
        if placers.is_empty() || !self.may_examine(job) {
            return None;
        }
        self.keep_promises();
        let (placer, victims) =
            placers.into_iter().find_map(|placer| self.choose_victims(&placer).map(|victims| (placer, victims)))?;
        let (suspended, ended): (Vec<_>, Vec<_>) =
            victims.iter().partition(|victim| victim.mode == PreemptMode::Suspend);
        let mut room = self.find_room(&placer).ok();
        // While it waits, no job behind it may have what its victims leave beneath a limit.
        if let Some((claims, limit)) = room.take_if(|_| !ended.is_empty()) {
            self.ledger.add(
                &job.spec,
                placer.partition,
                &super::limits::Demand::new(state, &job.spec, placer.partition, &claims, limit),
            );
        }
        let displaced = if room.is_some() { suspended } else { ended };
        self.plan.preemptions.extend(
            displaced
                .iter()
                .filter(|victim: &&&Victim| victim.mode != PreemptMode::Off)
                .map(|victim| (victim.job.id, victim.mode, job.id)),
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
