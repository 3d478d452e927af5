//! What holds a job, or what ended it, in plain words. The checks are the ones that the planner runs.

use std::sync::Arc;

use itertools::Itertools;
use muster_schemas::{
    job::{Hold, Job, JobSpec, JobState, Reason, Suspension},
    quota::{self, Measure, Scope},
    request::{self, NodeRange},
    text::{duration, size, timestamp},
    time::{Time, TimeLimit, YEAR_SECONDS},
};

use super::{
    Explainer, View, forecast,
    limits::Breach,
    partitions,
    placement::Placer,
    planner::{Hitch, Planner},
    priority::Ranking,
    reasons,
};
use crate::state::Rank;

const LISTED: usize = 5;

/// `is_visible` says whether the asker may learn a job's id.
pub fn explain(ranking: Ranking, job: &Job, is_visible: &dyn Fn(&Job) -> bool) -> Vec<String> {
    let teller = Teller { ranking, view: ranking.view, is_visible };
    let reason = Explainer::new(ranking).reason(job);
    let since = job.ended.or(job.pauses.since).or(job.started).unwrap_or(job.submitted);
    let code = if reason == Reason::None { String::new() } else { format!(" ({reason})") };
    let headline =
        format!("Job {} is {}{code} since {}.", job.display_id(), job.shown_state().name(), teller.time(since));
    let rest = match job.state {
        JobState::Pending => teller.wait(job, &reason),
        state if state.is_final() => vec![muster_schemas::accounting::JobRecord::of(job).cause()],
        _ => vec![teller.course(job)],
    };
    [vec![headline], rest].concat()
}

struct Teller<'a> {
    ranking: Ranking<'a>,
    view: View<'a>,
    is_visible: &'a dyn Fn(&Job) -> bool,
}

impl Teller<'_> {
    fn time(&self, time: Time) -> String {
        timestamp::format(time, self.view.zone)
    }

    /// `2 jobs (7, 9)`
    fn some<'j>(&self, count: usize, jobs: impl Iterator<Item = &'j Job>) -> String {
        let ids = jobs.filter(|job| (self.is_visible)(job)).take(LISTED).map(Job::display_id).collect_vec();
        let list = if ids.is_empty() {
            String::new()
        } else {
            format!(" ({}{})", ids.join(", "), if ids.len() < count { ", ..." } else { "" })
        };
        format!("{count} {}{list}", if count == 1 { "job" } else { "jobs" })
    }

    fn course(&self, job: &Job) -> String {
        let nodes = request::node_list(&job.shares);
        match (job.state, job.suspension, job.preempted) {
            (JobState::Completing, ..) => {
                format!("Its last processes, or the site's epilog, are still ending on {nodes}.")
            }
            (_, Some(Suspension::Displaced | Suspension::Yielded), _) => format!(
                "A more urgent job has its CPUs on {nodes}. It resumes when they are free, and its clock stands still."
            ),
            (_, Some(Suspension::Sliced), _) => format!("It takes turns with other jobs on its CPUs on {nodes}."),
            (_, Some(Suspension::Ordered | Suspension::OrderedToYield), _) => {
                format!("An administrator suspended it: `scontrol resume {}` lets it go on.", job.id)
            }
            (.., Some((_, until, _))) => format!("It is being preempted, and has until {}.", self.time(until)),
            _ => format!(
                "It runs on {nodes}, {}.",
                job.deadline()
                    .map_or("with no time limit".into(), |end| format!("until {} at the latest", self.time(end)))
            ),
        }
    }

    fn wait(&self, job: &Job, reason: &Reason) -> Vec<String> {
        let (state, id) = (self.view.state, job.family());
        let leader = state.jobs.get(&job.leader()).unwrap_or(job);
        let plain = match (job.hold, &leader.dependency, reason) {
            (Some(Hold::Admin), ..) => "An administrator holds it, and only one can release it.".into(),
            (Some(Hold::LaunchFailure), ..) => {
                format!("A prolog failed, and it was held: `scontrol release {id}` tries again.")
            }
            (Some(Hold::SilentNode), ..) => format!(
                "Its script may still run on a node that went silent. It waits for that node, or for `scontrol release {id}`."
            ),
            (Some(Hold::ReservationDeleted), ..) => {
                format!("Its reservation is over: `scontrol release {id}` lets it run without one.")
            }
            (Some(_), ..) => format!("It is held: `scontrol release {id}` lets it go."),
            (_, Some(wait), _) if wait.is_hopeless() => {
                format!("It waits for {wait}, which can no longer come true: cancel it, or change its Dependency.")
            }
            (_, Some(wait), _) => format!("It waits for {wait}."),
            (.., Reason::BeginTime) => {
                format!("It asked not to start before {}.", self.time(job.begin.unwrap_or_default()))
            }
            (.., Reason::JobArrayTaskLimit) => {
                format!("Its array may run {} tasks at once, and does.", job.throttle().unwrap_or(0))
            }
            _ if let Some(breach) = super::limits::joint_breach(self.view, job) => {
                format!("With its other components, {}.", self.breach(&breach))
            }
            _ => return forecast::ahead_of(self.ranking, Some(leader.id), |planner| self.shortage(planner, job)),
        };
        vec![plain]
    }

    fn shortage(&self, planner: &mut Planner, job: &Job) -> Vec<String> {
        let (state, spec, mut lines, mut is_in_line) = (self.view.state, &job.spec, Vec::new(), false);
        for partition in partitions(state, spec) {
            let placer = Placer::new(state, spec, partition);
            let bar = reasons::bar(self.view, spec, partition).or_else(|| reasons::obstacle(state, spec, partition));
            let why = match (bar, planner.find_room(&placer)) {
                (Some(obstacle), _) => obstacle.describe(self.view.zone),
                (_, Err(Hitch::Limit(breach))) => self.breach(&breach),
                (_, found) => {
                    is_in_line = true;
                    match (found.is_ok(), planner.switches_wanted(job)) {
                        (true, Some((most, until))) => {
                            return vec![format!(
                                "There is room, but it waits until {} for nodes beneath at most {most} switches.",
                                self.time(until)
                            )];
                        }
                        (true, None) => "there is room for it, and it starts when those ahead of it have".into(),
                        (false, _) if let Some(news) = self.preemption(planner, &placer) => return vec![news],
                        (false, _) => self.nodes(planner, &placer),
                    }
                }
            };
            lines.push(format!("In partition {}, {why}.", partition.name));
        }
        if is_in_line {
            lines.push(self.ahead(job));
            lines.push(match planner.estimate(spec, self.view.now).map(|estimate| estimate.start) {
                Some(start) if start.seconds_since(self.view.now) < YEAR_SECONDS / 2 => {
                    let rivals = if state.config.settings.scheduling.priority == muster_schemas::config::PriorityKind::Muster { "more urgent or shorter" } else { "more urgent" };
 format!("Expected start: {} at the latest, unless {rivals} jobs come.", self.time(start))
                }
                Some(_) => "Its start cannot be foreseen: what is in its way has no time limit.".into(),
 None => "Its start cannot be foreseen: it needs nodes that are out of service, or its time limit fits no gap between reservations.".into(),
            });
        }
        lines.extend(self.alternative(planner, spec).map(|options| format!("It would start now with {options}.")));
        lines
    }

    fn preemption(&self, planner: &mut Planner, placer: &Placer) -> Option<String> {
        (self.ranking.level(placer.spec, placer.partition) > 0).then_some(())?;
        planner.plan.wake = None;
        let has_victims = planner.room_after_preemption(placer).is_some();
        let spared = planner
            .plan
            .wake
            .map(|until| format!("Jobs that it may preempt are exempt from that until {}.", self.time(until)));
        has_victims.then(|| "Other jobs are making way for it, and it starts when they have gone.".into()).or(spared)
    }

    fn breach(&self, Breach { limit, holder, used, wanted }: &Breach) -> String {
        let state = self.view.state;
        let amount = |amount: u64| match &limit.measure {
            Measure::Tres(name) if &**name == "mem" => size::exact(amount.saturating_mul(size::MIB)),
            Measure::Tres(_) | Measure::Running => amount.to_string(),
            _ => format!("{amount} minutes"),
        };
        if limit.scope >= Scope::Job {
            return format!("it asks for {}, which the limit {limit} does not allow", amount(*wanted));
        }
        let running = state.index.tallies.get(holder).map(|tally| &tally.running);
        let jobs =
            self.some(running.map_or(0, |ids| ids.len()), running.into_iter().flatten().map(|id| &state.jobs[id]));
        format!(
            "the limit {limit} holds it: it needs {} more, and {} is in use, by {jobs}",
            amount(*wanted),
            amount(*used)
        )
    }

    /// How many nodes fail on what.
    fn nodes(&self, planner: &Planner, placer: &Placer) -> String {
        let (View { state, now, .. }, timeline, request) = (self.view, &planner.timeline, &placer.spec.request);
        let (chunk, span) =
            (&request.chunks[0], planner.span(placer.spec, planner.time_limit(placer.spec, placer.partition)));
        if !timeline.has_licenses(placer, now, span) {
            let pool = state.index.place(state.index.pool_number());
            let holders = pool
                .tenants
                .keys()
                .map(|(_, id)| &state.jobs[id])
                .filter(|job| job.spec.request.licenses.named.keys().any(|name| request.licenses.get(name) > 0));
            let (wanted, holders) = (quota::format_licenses(&request.licenses), holders.collect_vec());
            let reserved = timeline
                .meeting(state.index.pool_number(), now, now.plus_seconds(span.seconds))
                .map(|other| format!(", and reserved by {}", other.name))
                .join("");
            return format!(
                "it needs the licenses {wanted}, which are in use by {}{reserved}",
                self.some(holders.len(), holders.into_iter())
            );
        }
        let (wanted, least) =
            (placer.wanted_nodes().collect::<std::collections::HashSet<_>>(), chunk.least_on_a_node());
        let has_room = |node, free| placer.copies_that_fit(chunk, node, free) > 0;
        let verdict = |node: &usize| match timeline.rooms.free(*node, placer) {
            _ if !wanted.contains(node) => "not of the kind that it asks for",
            _ if !state.index.nodes[*node].usable => "down or drained",
            None => "kept for another user",
            Some(free) if free.cpus < least.cpus && free.memory_mb < least.memory_mb => "short of CPUs and memory",
            Some(free) if free.cpus < least.cpus => "short of CPUs",
            Some(free) if free.memory_mb < least.memory_mb => "short of memory",
            free if !has_room(*node, free.clone()) => "partly in use",
            _ => match timeline.least(*node, placer, now, span) {
                None => "reserved during its time limit",
                free if !has_room(*node, free.clone()) => "promised to a job ahead of it",
                _ => "with room for some of it",
            },
        };
        let counts = placer
            .nodes
            .iter()
            .map(verdict)
            .counts()
            .into_iter()
            .sorted_by_key(|(what, count)| (std::cmp::Reverse(*count), *what));
        let (all, nodes) = (request.minimum(), request.min_nodes());
        let wish =
            format!("{} on {nodes} or more nodes", quota::format_tres(all.by_name().filter(|(_, amount)| *amount > 0)));
        format!(
            "it needs {wish}; of {} nodes, {}",
            placer.nodes.len(),
            counts.map(|(what, count)| format!("{count} {what}")).join(", ")
        )
    }

    fn ahead(&self, job: &Job) -> String {
        let state = self.view.state;
        let own = self.ranking.place(&job.spec, Rank::of(job, self.view.now));
        let rivals = state
            .index
            .ready
            .iter()
            .filter(|(class, _)| class.0.partitions.iter().any(|name| job.spec.partitions.contains(name)));
        let places = rivals.flat_map(|(class, ranks)| {
            ranks.iter().map(|rank| self.ranking.place(&class.0, *rank)).take_while(|place| *place > own)
        });
        let places = places.flatten().collect_vec();
        match places.len() {
            0 => "No waiting job is ahead of it.".into(),
            count => format!(
                "Ahead of it: {}.",
                self.some(count, places.into_iter().k_largest(LISTED).map(|place| &state.jobs[&place.rank.0.job]))
            ),
        }
    }

    /// The least change of one option.
    fn alternative(&self, planner: &Planner, spec: &JobSpec) -> Option<String> {
        let (state, chunk) =
            (self.view.state, spec.request.chunks.iter().exactly_one().ok().filter(|_| spec.component.is_none())?);
        let largest = |present: u64, change: &dyn Fn(&mut JobSpec, u64)| {
            let starts = |amount: u64| {
                let mut changed = spec.clone();
                change(&mut changed, amount);
                let changed = Arc::new(changed);
                let mut open = partitions(state, &changed)
                    .filter(|partition| reasons::bar(self.view, &changed, partition).is_none());
                open.any(|partition| planner.find_room(&Placer::new(state, &changed, partition)).is_ok())
            };
            let (mut fits, mut fails) = (0, present);
            while fails - fits > 1 {
                let middle = fits.midpoint(fails);
                *(if starts(middle) { &mut fits } else { &mut fails }) = middle;
            }
            Some(fits).filter(|fits| *fits > 0 && !starts(present))
        };
        let minutes = spec.time_limit.and_then(TimeLimit::seconds).unwrap_or(YEAR_SECONDS).div_ceil(60);
        let time = largest(minutes, &|spec, minutes| spec.time_limit = Some(TimeLimit::Seconds(60 * minutes)));
        let nodes = largest(chunk.nodes.map_or(0, |range| range.min.into()), &|spec, nodes| {
            chunk_of(spec).nodes = Some(NodeRange { min: nodes as u32, max: nodes as u32 })
        });
        let tasks =
            largest(chunk.copies.unwrap_or(0).into(), &|spec, tasks| chunk_of(spec).copies = Some(tasks as u32));
        let cpus = largest(chunk.each.cpus, &|spec, cpus| {
            let each = &mut chunk_of(spec).each;
            (each.memory_mb, each.cpus) = (each.memory_mb / each.cpus.max(1) * cpus, cpus)
        });
        let per_node =
            largest(chunk.per_node.memory_mb, &|spec, megabytes| chunk_of(spec).per_node.memory_mb = megabytes);
        let per_cpu = largest(chunk.each.memory_mb / chunk.cpus_per_copy(), &|spec, each| {
            chunk_of(spec).each.memory_mb = each * chunk.cpus_per_copy()
        });
        let counts =
            [("nodes", nodes), ("ntasks", tasks), ("cpus-per-task", cpus), ("mem", per_node), ("mem-per-cpu", per_cpu)];
        let time = time.map(|minutes| format!("--time={}", duration::long(60 * minutes)));
        let options = time
            .into_iter()
            .chain(counts.iter().filter_map(|(option, amount)| Some(format!("--{option}={}", (*amount)?))));
        Some(options.collect_vec().join(", or with ")).filter(|text| !text.is_empty())
    }
}

fn chunk_of(spec: &mut JobSpec) -> &mut muster_schemas::request::Chunk {
    &mut std::sync::Arc::make_mut(&mut spec.request).chunks[0]
}
