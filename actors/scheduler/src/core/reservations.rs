//! Makes, changes and ends advance reservations.

use itertools::Itertools;
use muster_schemas::{
    api::{
        Refusal,
        policy::{Reservations, Reserve},
    },
    event::Change,
    ids::{JobId, Name, Token},
    job::{Hold, JobSpec, JobState},
    limits,
    quota::format_licenses,
    reservation::{Flag, Reservation},
    resources::Resources,
    subjects::is_valid_name,
    time::Time,
};

use super::{Core, submit::check_sizes};

/// How many occurrences of two reservations are compared: more than a week of an hourly one.
const COMPARED: usize = 200;

fn unknown(name: &Name) -> Refusal {
    Refusal::Reservation(format!("there is none called {name}"))
}

impl Core {
    pub fn reservations(&self) -> Reservations {
        let (state, me) = (&self.state, &self.caller);
        let asker = JobSpec { owner: me.owner.clone(), ..JobSpec::default() };
        let accounts = || {
            state
                .accounts
                .associations
                .keys()
                .filter(|key| key.user == me.owner.user)
                .map(|key| key.account.to_string())
                .chain([String::new()])
        };
        let is_seen = |reservation: &&Reservation| {
            !state.config.settings.private.contains("reservations")
                || self.is_operator(me.owner.uid)
                || accounts().any(|account| {
                    reservation.admits(&JobSpec { account, ..asker.clone() }, &me.groups, &state.accounts)
                })
        };
        Reservations {
            cluster: state.config.settings.cluster_name.clone(),
            reservations: state
                .reservations
                .values()
                .filter(is_seen)
                .map(|reservation| (reservation.clone(), self.cpus_of(reservation)))
                .collect(),
            licenses: state.config.licenses(),
            licenses_in_use: state.index.place(state.index.pool_number()).room.allocated.clone(),
        }
    }

    fn cpus_of(&self, reservation: &Reservation) -> u64 {
        let nodes = reservation.nodes.iter().filter_map(|name| self.state.index.node_numbers.get(name));
        nodes.map(|node| self.state.config.nodes[*node].resources.cpus).sum()
    }

    pub fn reserve(&mut self, call: Reserve) -> Result<Name, Refusal> {
        self.check_operator(self.caller.owner.uid)?;
        match call {
            Reserve::Delete(name) => {
                self.state.reservations.get(&name).ok_or_else(|| unknown(&name))?;
                if let Some(id) = self.jobs_in(&name).first() {
                    return Err(Refusal::Failed(format!("Requested reservation is in use, by job {id}")));
                }
                self.record(Change::ReservationRemoved { name: name.clone() });
                Ok(name)
            }
            Reserve::Put { token, .. } if self.state.last_change == Some(token) => {
                Ok(self.state.last_reservation.1.clone())
            }
            Reserve::Put { token, mut reservation, is_new, node_count } => {
                if reservation.name.is_empty() {
                    let whose = reservation
                        .users
                        .iter()
                        .chain(&reservation.accounts)
                        .chain(&reservation.groups)
                        .next()
                        .map_or("", |name| name.trim_start_matches('-'));
                    reservation.name = format!("{whose}_{}", self.state.last_reservation.0 + 1).into();
                }
                let name = reservation.name.clone();
                match self.state.reservations.contains_key(&name) {
                    true if is_new => return Err(Refusal::Reservation(format!("there is one called {name} already"))),
                    false if !is_new => return Err(unknown(&name)),
                    _ => self.check_reservation(&mut reservation)?,
                }
                self.choose_nodes(&mut reservation, node_count)?;
                self.record(Change::ReservationSet { token, reservation });
                Ok(name)
            }
        }
    }

    fn jobs_in(&self, name: &Name) -> Vec<JobId> {
        self.state
            .jobs
            .values()
            .filter(|job| !job.state.is_final() && job.spec.reservation.as_ref() == Some(name))
            .map(|job| job.id)
            .collect()
    }

    /// The others whose time it meets.
    fn concurrent<'a>(&'a self, reservation: &'a Reservation) -> impl Iterator<Item = &'a Reservation> {
        let spans = |of: &Reservation| {
            of.starts(&self.zone).take(COMPARED).map(|start| (start, start.plus_seconds(of.seconds))).collect_vec()
        };
        let ours = spans(reservation);
        let meets = move |other: &Reservation| {
            spans(other).iter().any(|theirs| ours.iter().any(|ours| ours.0 < theirs.1 && theirs.0 < ours.1))
        };
        self.state.reservations.values().filter(move |other| other.name != reservation.name && meets(other))
    }

    fn check_reservation(&self, reservation: &mut Reservation) -> Result<(), Refusal> {
        let (state, flags) = (&self.state, &reservation.flags);
        check_sizes(&[], &reservation)?;
        Refusal::check_limit("The number of reservations", state.reservations.len() + 1, limits::RESERVATIONS)?;
        let mut promised: Resources = self.concurrent(reservation).map(|other| &other.licenses).sum();
        promised += &reservation.licenses;
        let lists = [&reservation.users, &reservation.accounts, &reservation.groups];
        let is_unknown = |name: &&Name| {
            state.config.settings.scheduling.enforces("associations")
                && !state.accounts.accounts.contains_key(name.trim_start_matches('-'))
        };
        let problem = match reservation.seconds {
            _ if !is_valid_name(&reservation.name) => {
                "its name must be up to 64 letters, digits, '-', '_' or '.'".into()
            }
            0 | limits::TIME_LIMIT_SECONDS.. => "it must last a while, and less than 100 years".into(),
            _ if reservation.end() <= self.now => "it would end in the past".into(),
            seconds if reservation.period_seconds().is_some_and(|period| seconds > period) => {
                "it lasts longer than the time until it recurs".into()
            }
            _ if flags.iter().filter_map(|flag| flag.period_seconds()).count() > 1 => {
                "it can recur in only one way".into()
            }
            _ if lists.iter().all(|list| list.is_empty()) => {
                "Either Users, Groups or Accounts must be specified".into()
            }
            _ if lists.iter().any(|list| !list.iter().map(|name| name.starts_with('-')).all_equal()) => {
                "a list must either admit or keep out".into()
            }
            _ if let Some(name) = reservation.accounts.iter().find(is_unknown) => format!("there is no account {name}"),
            _ if !promised.fits_in(&state.config.licenses()) => {
                format!("the cluster cannot set aside {} then", format_licenses(&promised))
            }
            _ => return self.check_nodes(&mut reservation.nodes),
        };
        Err(Refusal::Reservation(problem))
    }

    fn choose_nodes(&self, reservation: &mut Reservation, count: Option<u32>) -> Result<(), Refusal> {
        let (state, has) = (&self.state, |flag| reservation.flags.contains(&flag));
        let may_overlap = |other: &&Reservation| {
            has(Flag::Overlap) || has(Flag::Maint) || other.flags.contains(&Flag::Overlap) || other.is_for_maintenance()
        };
        let others =
            self.concurrent(reservation).filter(|other| !may_overlap(other)).map(|other| &other.name).collect_vec();
        let before = state.reservations.get(&reservation.name).filter(|before| before.start <= reservation.start);
        let problem = |number: usize| {
            let (name, node) = (&state.config.nodes[number].name, &state.index.nodes[number]);
            let is_settled = has(Flag::IgnoreJobs) || before.is_some_and(|before| before.nodes.contains(name));
            let job = node.tenants.iter().find(|((until, _), job)| {
                !is_settled
                    && *until > reservation.start.max(self.now)
                    && job.spec.reservation.as_ref() != Some(&reservation.name)
            });
            let other = node.reservations.iter().find(|other| others.contains(other));
            let overlap = other.map(|other| {
                Refusal::Failed(format!("Requested reservation overlaps with another reservation: {other} has {name}"))
            });
            overlap.or(job.map(|((_, id), _)| {
                Refusal::NodesBusy(format!("job {id} may still run on {name} then; Flags=IGNORE_JOBS allows that"))
            }))
        };
        let own = reservation.nodes.iter().map(|name| state.index.node_numbers[name]);
        let default = || state.config.default_partition().map(|partition| partition.name.clone());
        let partition = reservation.partition.clone().or_else(|| default().filter(|_| count.is_some()));
        let members = partition
            .as_ref()
            .map(|name| state.index.partitions.get(name).ok_or_else(|| Refusal::UnknownPartition(name.to_string())))
            .transpose()?;
        let all = members.map_or_else(|| (0..state.config.nodes.len()).collect(), |members| members.nodes.clone());
        let chosen = match count {
            None if has(Flag::AllNodes) => all,
            None => own.collect(),
            Some(count) => {
                let more = all
                    .into_iter()
                    .filter(|number| !has(Flag::SpecNodes) && state.index.nodes[*number].usable)
                    .sorted_by_key(|number| state.index.nodes[*number].tenants.len());
                let suits = |number: &usize| {
                    reservation.features.each.accept(&state.config.nodes[*number].labels) && problem(*number).is_none()
                };
                let found = own.chain(more).unique().filter(suits).take(count as usize).collect_vec();
                (found.len() == count as usize).then_some(()).ok_or_else(|| {
                    Refusal::NodesBusy(format!("{count} are wanted, and {} can be had then", found.len()))
                })?;
                found
            }
        };
        chosen.iter().find_map(|number| problem(*number)).map_or(Ok(()), Err)?;
        if chosen.is_empty() && reservation.licenses.named.is_empty() {
            return Err(Refusal::Reservation("it needs Nodes, NodeCnt or Licenses".into()));
        }
        (reservation.nodes, reservation.partition) =
            (chosen.into_iter().sorted().map(|number| state.config.nodes[number].name.clone()).collect(), partition);
        Ok(())
    }

    pub(super) fn check_reserved(&self, spec: &JobSpec, groups: &[Name]) -> Result<(), Refusal> {
        let (licenses, wanted) = (&self.state.config.licenses(), &spec.request.licenses);
        if (!wanted.fits_in(licenses) && spec.pbs.is_none()) || wanted.cpus + wanted.memory_mb > 0 {
            return Err(Refusal::License(format!(
                "it asks for {}, and the cluster has \"{}\"",
                format_licenses(wanted),
                format_licenses(licenses)
            )));
        }
        let Some(name) = &spec.reservation else { return Ok(()) };
        let reservation = self.state.reservations.get(name).ok_or_else(|| unknown(name))?;
        let cpus = self.cpus_of(reservation);
        if cpus > 0
            && (spec.request.min_nodes() as usize > reservation.nodes.len() || spec.request.minimum().cpus > cpus)
        {
            return Err(Refusal::NoSuchNodes(format!(
                "the reservation {name} has only {} nodes and {cpus} CPUs",
                reservation.nodes.len()
            )));
        }
        (reservation.admits(spec, groups, &self.state.accounts) || self.is_superuser(spec.owner.uid))
            .then_some(())
            .ok_or(Refusal::ReservationDenied)
    }

    pub(super) fn next_reservation_change(&self) -> Option<Time> {
        let change = |reservation: &Reservation| {
            if reservation.start > self.reservations_reviewed { reservation.start } else { reservation.end() }
        };
        self.state.reservations.values().map(change).min()
    }

    /// A reservation that did not name its nodes takes others for those that are out of service, if there are any.
    pub(super) fn replace_reserved_nodes(&mut self) {
        let is_out =
            |core: &Self, name: &Name| core.state.node_status.get(name).is_some_and(|status| status.drain.is_some());
        let is_hit = |own: &&Reservation| {
            !own.flags.contains(&Flag::SpecNodes) && own.nodes.iter().any(|name| is_out(self, name))
        };
        for mut reservation in self.state.reservations.values().filter(is_hit).cloned().collect_vec() {
            let count = reservation.nodes.len() as u32;
            reservation.nodes.retain(|name| !is_out(self, name));
            if self.choose_nodes(&mut reservation, Some(count)).is_ok() {
                self.record(Change::ReservationSet { token: Token::default(), reservation: reservation.into() });
            }
        }
    }

    /// Ends the jobs of each that has ended. It moves to its next occurrence, or else goes, and the jobs that wait for it are held.
    pub(super) fn review_reservations(&mut self) {
        (self.reservations_reviewed, self.needs_plan) = (self.now, true);
        for ended in
            self.state.reservations.values().filter(|reservation| reservation.end() <= self.now).cloned().collect_vec()
        {
            let next = ended.next_start(self.now, &self.zone);
            for job in self.jobs_in(&ended.name).into_iter().filter(|_| next.is_none_or(|start| start > ended.end())) {
                if self.state.jobs[&job].started.is_some() && self.state.jobs[&job].outcome.is_none() {
                    self.end_job(job, JobState::Timeout.into(), muster_schemas::job::Exit::default(), false);
                }
            }
            if let Some(start) = next {
                self.record(Change::ReservationSet {
                    token: Token::default(),
                    reservation: Reservation { start, ..ended }.into(),
                });
                continue;
            }
            for job in self.jobs_in(&ended.name) {
                if self.state.jobs[&job].state == JobState::Pending {
                    let spec = self.share(JobSpec { reservation: None, ..JobSpec::clone(&self.state.jobs[&job].spec) });
                    self.record(Change::JobUpdated { job, spec });
                    if !ended.flags.contains(&Flag::NoHoldJobsAfterEnd) && self.state.jobs[&job].hold.is_none() {
                        self.record(Change::JobHeld { job, hold: Some(Hold::ReservationDeleted) });
                    }
                }
            }
            self.record(Change::ReservationRemoved { name: ended.name });
        }
    }
}
