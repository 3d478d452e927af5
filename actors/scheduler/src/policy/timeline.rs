//! What will be free when: the running jobs to their limits, the starts that are promised, and the reservations.

use std::{
    cell::Cell,
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use muster_schemas::{ids::JobId, reservation::Reservation, resources::Resources, time::Time};

use super::{
    View,
    placement::{Claim, Placer},
    rooms::Rooms,
    topology,
};

/// How many times a recurring reservation is looked ahead for a gap.
const OCCURRENCES: usize = 32;

/// A start that a waiting job is promised.
#[derive(Debug)]
pub struct Promise {
    pub start: Time,
    until: Time,
    pub nodes: Vec<usize>,
    /// It only keeps out the jobs that are expected to be in its way, and not all that could be.
    is_loose: bool,
    /// It was made in an earlier round.
    pub is_stale: bool,
    /// Its job is ahead of the one that the pass is looking at.
    pub is_ahead: bool,
}

#[derive(Debug, Default)]
pub struct Promises {
    pub by_job: HashMap<JobId, Promise>,
    by_node: HashMap<usize, Vec<(JobId, Resources)>>,
}

impl Promises {
    pub fn make(&mut self, job: JobId, (start, until): (Time, Time), claims: Vec<Claim>, is_loose: bool) {
        let nodes = claims.iter().map(|claim| claim.node).collect();
        claims.into_iter().for_each(|claim| self.by_node.entry(claim.node).or_default().push((job, claim.resources)));
        self.by_job.insert(job, Promise { start, until, nodes, is_loose, is_stale: false, is_ahead: true });
    }

    pub fn withdraw(&mut self, job: JobId) {
        for node in self.by_job.remove(&job).into_iter().flat_map(|promise| promise.nodes) {
            self.by_node.entry(node).or_default().retain(|(holder, _)| *holder != job);
        }
    }

    fn ahead(&self, node: usize) -> impl Iterator<Item = (&Promise, &Resources)> + Clone {
        let all = self.by_node.get(&node).into_iter().flatten();
        all.map(|(job, resources)| (&self.by_job[job], resources)).filter(|(promise, _)| promise.is_ahead)
    }
}

/// How long a job may run, and how long it is expected to.
#[derive(Clone, Copy)]
pub struct Span {
    pub seconds: u64,
    pub likely_seconds: u64,
}

pub struct Timeline<'a> {
    pub view: View<'a>,
    pub rooms: Rooms<'a>,
    pub promises: &'a mut Promises,
    /// How many nodes have been looked at.
    pub work: Cell<u64>,
}

impl Timeline<'_> {
    fn reservations(&self, node: usize) -> impl Iterator<Item = &Reservation> {
        self.view.state.index.place(node).reservations.iter().map(|name| &self.view.state.reservations[name])
    }

    /// Those that have the node at some time between these two.
    pub fn meeting(&self, node: usize, from: Time, until: Time) -> impl Iterator<Item = &Reservation> {
        self.reservations(node)
            .filter(move |other| other.next_start(from, self.view.zone).is_some_and(|start| start < until))
    }

    /// What the reservations leave the job of a node, or of the licenses.
    fn unreserved(
        &self,
        node: usize,
        placer: &Placer,
        from: Time,
        until: Time,
        mut free: Resources,
    ) -> Option<Resources> {
        let state = self.view.state;
        let own = placer.spec.reservation.as_ref().and_then(|name| state.reservations.get(name));
        let mut others = self.meeting(node, from, until).filter(|other| own.is_none_or(|own| own.name != other.name));
        if node == state.index.pool_number() {
            for other in others {
                let mut unused = other.licenses.clone();
                let members =
                    self.rooms.tenants(node).filter(|(_, job)| job.spec.reservation.as_ref() == Some(&other.name));
                members.for_each(|(_, job)| unused -= &job.resources);
                free -= &unused;
            }
            return Some(free);
        }
        let is_own = own.is_some_and(|own| self.reservations(node).any(|other| other.name == own.name));
        let is_open = match own.filter(|own| !own.nodes.is_empty()) {
            // One for maintenance takes the nodes from any other.
            Some(own) => is_own && others.all(|other| own.is_for_maintenance() || !other.is_for_maintenance()),
            None => others.next().is_none(),
        };
        is_open.then_some(free)
    }

    /// The least that the job finds free on a node during its whole span.
    pub fn least(&self, node: usize, placer: &Placer, from: Time, span: Span) -> Option<Resources> {
        self.work.set(self.work.get() + 1);
        let (now, place) = (self.view.now, self.view.state.index.place(node));
        let present = place.usable.then(|| self.rooms.free(node, placer))?;
        let is_empty_at = |time: Time| time > now && self.rooms.tenants(node).all(|(until, _)| until <= time);
        let in_the_way = self.promises.ahead(node).filter(|(promise, _)| {
            promise.until > from
                && promise.start < from.plus_seconds(if promise.is_loose { span.likely_seconds } else { span.seconds })
        });
        let at = |time: Time| {
            let mut free = present.clone().or_else(|| is_empty_at(time).then(Resources::default))?;
            if time > now {
                self.rooms
                    .tenants(node)
                    .filter(|(until, _)| *until <= time)
                    .for_each(|(_, job)| free += &job.resources);
                free.lower_to(&place.room.capacity);
            }
            let held = in_the_way.clone().filter(|(promise, _)| (promise.start..promise.until).contains(&time));
            held.for_each(|(_, resources)| free -= resources);
            Some(free)
        };
        let mut least = at(from)?;
        for (promise, _) in in_the_way.clone().filter(|(promise, _)| promise.start > from) {
            least.lower_to(&at(promise.start)?);
        }
        self.unreserved(node, placer, from, from.plus_seconds(span.seconds), least)
    }

    pub fn has_licenses(&self, placer: &Placer, from: Time, span: Span) -> bool {
        let wanted = &placer.spec.request.licenses;
        wanted.named.is_empty()
            || self
                .least(self.view.state.index.pool_number(), placer, from, span)
                .is_some_and(|free| wanted.fits_in(&free))
    }

    /// What the job would take if it started then.
    pub fn fit(&self, placer: &Placer, from: Time, span: Span) -> Option<Vec<Claim>> {
        self.has_licenses(placer, from, span).then_some(())?;
        let arrange = |placer: &Placer| topology::arrange(placer, &|node| self.least(node, placer, from, span));
        // CPUs are shared only when no idle ones will do.
        let mut claims = arrange(&placer.unshared()).or_else(|| (placer.depth > 1).then(|| arrange(placer))?)?;
        let licenses = Some(&placer.spec.request.licenses).filter(|wanted| !wanted.named.is_empty());
        claims.extend(licenses.map(|wanted| Claim {
            node: self.view.state.index.pool_number(),
            resources: wanted.clone(),
            ..Claim::default()
        }));
        Some(claims)
    }

    /// The next time after `time` at which more can be free on a node.
    fn next_release(&self, node: usize, time: Time) -> Option<Time> {
        // A job that should have ended by now will do so at any moment.
        let soon = self.view.now.plus_seconds(1);
        let ends = (self
            .rooms
            .next_departure(node, if time < soon { None } else { Some(time) })
            .map(|until| until.max(soon))
            .into_iter())
        .chain(self.promises.ahead(node).map(|(promise, _)| promise.until));
        let reopenings = self.reservations(node).filter_map(|reservation| {
            reservation
                .starts(self.view.zone)
                .take(OCCURRENCES)
                .map(|start| start.plus_seconds(reservation.seconds))
                .find(|end| *end > time)
        });
        ends.chain(reopenings).filter(|end| *end > time).min()
    }

    /// The first time from `from` on at which the job fits, and where. Each node is followed forward until the sum of
    /// what they offer could be enough, and only then is the job really placed.
    pub fn earliest(&self, placer: &Placer, from: Time, span: Span) -> Option<(Time, Vec<Claim>)> {
        let (chunk, pool) = (&placer.spec.request.chunks[0], self.view.state.index.pool_number());
        let offer = |node: usize, time| {
            if node == pool { 0 } else { placer.offer(chunk, node, self.least(node, placer, time, span)) }
        };
        let next_change = |node: usize, time: Time, offered: u32| {
            self.next_release(node, time).map(|time| Reverse((time, node, offered)))
        };
        let (mut copies, mut nodes, mut changes) = (0, 0, BinaryHeap::new());
        for node in placer.wanted_nodes().chain((!placer.spec.request.licenses.named.is_empty()).then_some(pool)) {
            let offered = offer(node, from);
            (copies, nodes) = (copies + u64::from(offered), nodes + u32::from(offered > 0));
            changes.extend(next_change(node, from, offered));
        }
        let (mut time, mut failures, mut pause, mut has_changed) = (from, 0u32, 0u32, true);
        loop {
            let needed = chunk.pooled.as_ref().map_or(chunk.min_copies(), |pooled| pooled.count);
            let could_fit = copies >= needed.into() && nodes >= chunk.min_nodes();
            if could_fit && ((has_changed && pause == 0) || changes.is_empty()) {
                if let Some(claims) = self.fit(placer, time, span) {
                    return Some((time, claims));
                }
                // What the sums cannot tell is tried less and less often.
                (failures, pause) = (failures + 1, 1 << (failures / 4).min(20));
            }
            pause = pause.saturating_sub(std::mem::take(&mut has_changed).into());
            let Some(&Reverse((next, ..))) = changes.peek() else { break };
            time = next;
            while let Some(Reverse((_, node, before))) = changes.peek().copied().filter(|Reverse((at, ..))| *at == time)
            {
                changes.pop();
                let offered = offer(node, time);
                has_changed |= offered != before || node == pool;
                (copies, nodes) = (
                    copies + u64::from(offered) - u64::from(before),
                    nodes + u32::from(offered > 0) - u32::from(before > 0),
                );
                changes.extend(next_change(node, time, offered));
            }
        }
        // Its other chunks may need what makes no difference to the first.
        let last = |node| std::iter::successors(Some(time), |time| self.next_release(node, *time)).last();
        let end = placer.wanted_nodes().filter_map(last).max().filter(|end| *end > time)?;
        Some((end, self.fit(placer, end, span)?))
    }
}
