//! Why a job waits. The checks are the ones that the planner runs.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::tz::TimeZone;
use muster_schemas::{
    accounts::QosFlag,
    config::{PartitionConfig, PartitionState},
    ids::JobId,
    job::{Exit, Hold, Job, JobSpec, JobState, Reason, Stage},
    text::{duration, timestamp},
    time::Time,
};

use super::{
    View, partitions,
    placement::Placer,
    planner::{Hitch, Planner},
    priority::{Queue, Ranking},
    rooms::Rooms,
    round::Examined,
    throttle_room,
    timeline::Promises,
};
use crate::state::{Class, State};

/// What keeps a request out of a partition even when no job runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    Closed(PartitionState),
    TimeLimit {
        asked: String,
        most: String,
    },
    TooFewNodes {
        asked: u32,
        least: u32,
    },
    TooManyNodes {
        asked: u32,
        most: u32,
    },
    TooManyCpus {
        asked: u64,
        most: u64,
    },
    /// The partition is large enough, but its nodes are not of the right shape.
    Shape,
    /// The nodes that it needs are down or drained.
    NodesUnavailable,
    NoAssociation,
    ForbiddenQos,
    /// Until its reservation begins; or for good, if it needs one and has none.
    Reservation(Option<Time>),
}

impl Obstacle {
    fn reason(&self) -> Reason {
        match self {
            Self::Closed(PartitionState::Inactive) => Reason::PartitionInactive,
            Self::Closed(_) => Reason::PartitionDown,
            Self::TimeLimit { .. } => Reason::PartitionTimeLimit,
            Self::TooFewNodes { .. } | Self::TooManyNodes { .. } => Reason::PartitionNodeLimit,
            Self::TooManyCpus { .. } | Self::Shape => Reason::PartitionConfig,
            Self::NodesUnavailable => Reason::ReqNodeNotAvail,
            Self::NoAssociation => Reason::InvalidAccount,
            Self::ForbiddenQos => Reason::InvalidQOS,
            Self::Reservation(_) => Reason::Reservation,
        }
    }

    /// Both numbers, for a limit that the request is past.
    pub fn excess(&self) -> Option<String> {
        Some(match self {
            Self::TimeLimit { asked, most } => {
                format!("it asks for a time limit of {asked}, and the partition allows {most}")
            }
            Self::TooFewNodes { asked, least } => {
                format!("it asks for {asked} nodes, and the partition demands {least}")
            }
            Self::TooManyNodes { asked, most } => format!("it asks for {asked} nodes, and the partition allows {most}"),
            Self::TooManyCpus { asked, most } => format!("it asks for {asked} CPUs, and the partition has {most}"),
            _ => return None,
        })
    }

    pub fn describe(&self, zone: &TimeZone) -> String {
        self.excess().unwrap_or_else(|| match self {
            Self::Closed(state) => format!("no job starts while it is {}", state.name()),
            Self::NodesUnavailable => "nodes that it needs are down or drained".into(),
            Self::NoAssociation => "its owner has no association with its account".into(),
            Self::ForbiddenQos => "its owner may not use its QOS".into(),
            Self::Reservation(Some(start)) => format!("its reservation begins at {}", timestamp::format(*start, zone)),
            Self::Reservation(None) => "a job needs a reservation".into(),
            _ => "the nodes that it may use cannot hold it, even when idle".into(),
        })
    }
}

/// The fewest and the most nodes that the partition lets the job have.
pub(super) fn node_bounds(state: &State, spec: &JobSpec, partition: &PartitionConfig) -> (u32, u32) {
    let least = Some(partition.min_nodes)
        .filter(|least| *least > 1 && !state.accounts.has_flag(&spec.qos, QosFlag::PartitionMinNodes));
    (
        least.unwrap_or(0),
        partition
            .max_nodes
            .filter(|_| !state.accounts.has_flag(&spec.qos, QosFlag::PartitionMaxNodes))
            .unwrap_or(u32::MAX),
    )
}

/// What keeps it out now, as far as that takes no search of the nodes.
pub(super) fn bar(View { state, now, .. }: View, spec: &JobSpec, partition: &PartitionConfig) -> Option<Obstacle> {
    let (accounts, scheduling) = (&state.accounts, &state.config.settings.scheduling);
    let association =
        (!scheduling.enforced.is_empty()).then(|| accounts.find(&spec.account, &spec.owner.user, &partition.name));
    match (association, spec.reservation.as_ref().and_then(|name| state.reservations.get(name))) {
        (Some(None), _) => Some(Obstacle::NoAssociation),
        (Some(Some(key)), _) if scheduling.enforces("qos") && !accounts.allowed_qos(key).contains(&*spec.qos) => {
            Some(Obstacle::ForbiddenQos)
        }
        (_, Some(reservation)) if !reservation.is_active(now) => Some(Obstacle::Reservation(Some(reservation.start))),
        (_, None) if partition.policy.needs_reservation => Some(Obstacle::Reservation(None)),
        _ => limit(state, spec, partition),
    }
}

/// The partition's own limits, which take no search of its nodes.
pub(super) fn limit(state: &State, spec: &JobSpec, partition: &PartitionConfig) -> Option<Obstacle> {
    let time = partition.time_limit(spec.time_limit);
    let (least, most) = node_bounds(state, spec, partition);
    let most = most.min(state.index.partitions[&partition.name].nodes.len() as u32);
    let asked = spec.request.min_nodes();
    let widest =
        spec.request.chunks.iter().map(|chunk| chunk.nodes.map_or(chunk.copies.unwrap_or(u32::MAX), |range| range.max));
    let widest = widest.fold(0, u32::saturating_add);
    if time > partition.max_time && !state.accounts.has_flag(&spec.qos, QosFlag::PartitionTimeLimit) {
        let [asked, most] = [time, partition.max_time].map(|limit| duration::limit(limit, duration::long));
        Some(Obstacle::TimeLimit { asked, most })
    } else if asked > most {
        Some(Obstacle::TooManyNodes { asked, most })
    } else if widest < least {
        Some(Obstacle::TooFewNodes { asked: widest, least })
    } else {
        matches!(partition.state, PartitionState::Down | PartitionState::Inactive)
            .then_some(Obstacle::Closed(partition.state))
    }
}

pub fn obstacle(state: &State, spec: &Arc<JobSpec>, partition: &PartitionConfig) -> Option<Obstacle> {
    if let Some(limit) = limit(state, spec, partition) {
        return Some(limit);
    }
    let (rooms, placer) = (Rooms::when_idle(state), Placer::new(state, spec, partition));
    let fits = |is_open: &dyn Fn(usize) -> bool| rooms.find(&placer, is_open).is_some();
    if fits(&|node| state.index.nodes[node].usable) {
        return None;
    }
    let most = state.index.partitions[&partition.name].capacity.cpus;
    Some(match spec.request.minimum().cpus {
        asked if asked > most => Obstacle::TooManyCpus { asked, most },
        _ if fits(&|_| true) => Obstacle::NodesUnavailable,
        _ => Obstacle::Shape,
    })
}

/// Gives the reasons of many jobs, with one search for each class.
pub struct Explainer<'a> {
    ranking: Ranking<'a>,
    hindrances: BTreeMap<Class, Option<Reason>>,
    /// For each partition that has been asked about, the first job that waits there only for resources.
    firsts: Option<HashMap<&'a str, JobId>>,
}

impl<'a> Explainer<'a> {
    pub fn new(ranking: Ranking<'a>) -> Self {
        Self { ranking, hindrances: BTreeMap::new(), firsts: None }
    }

    pub fn reason(&mut self, job: &Job) -> Reason {
        match (job.state, job.outcome.map(|outcome| outcome.state)) {
            (JobState::Pending, _) => self.why_pending(job),
            (JobState::Running, _) if job.stage != Stage::Work => Reason::Prolog,
            (_, Some(JobState::Failed)) if job.launch_error.is_some() => Reason::JobLaunchFailure,
            (_, Some(JobState::Failed)) if job.exit > Exit::code(u8::MAX) => Reason::RaisedSignal,
            (_, Some(JobState::Failed)) => Reason::NonZeroExitCode,
            (_, Some(JobState::Timeout)) => Reason::TimeLimit,
            (_, Some(JobState::Deadline)) => Reason::DeadLine,
            (_, Some(JobState::NodeFail)) => Reason::NodeDown,
            (_, Some(JobState::OutOfMemory)) => Reason::OutOfMemory,
            _ => Reason::None,
        }
    }

    fn why_pending(&mut self, job: &Job) -> Reason {
        let state = self.ranking.view.state;
        let leader = state.jobs.get(&job.leader()).unwrap_or(job);
        match (job.hold, &leader.dependency) {
            (Some(Hold::User | Hold::SpecialExit), _) => Reason::JobHeldUser,
            (Some(Hold::LaunchFailure), _) => Reason::LaunchFailedRequeuedHeld,
            (Some(Hold::SilentNode), _) => Reason::LastAttemptMayStillRun,
            (Some(Hold::ReservationDeleted), _) => Reason::ReservationDeleted,
            (Some(Hold::NoSite), _) => Reason::NoSiteTakesIt,
            (Some(Hold::Admin), _) => Reason::JobHeldAdmin,
            (_, Some(dependency)) if dependency.is_hopeless() => Reason::DependencyNeverSatisfied,
            (_, Some(_)) => Reason::Dependency,
            _ if job.granted_to().is_some() => Reason::None,
            _ if job.begin.is_some() => Reason::BeginTime,
            _ if throttle_room(state, job) == 0 => Reason::JobArrayTaskLimit,
            _ if !job.runs_at_home() => Reason::Resources,
            _ if let Some(breach) = super::limits::joint_breach(self.ranking.view, job) => {
                Reason::Limit(breach.limit.reason().into())
            }
            _ => self
                .hindrance(&job.spec)
                .unwrap_or_else(|| if self.is_first(leader) { Reason::Resources } else { Reason::Priority }),
        }
    }

    fn is_first(&mut self, job: &Job) -> bool {
        let state = self.ranking.view.state;
        let firsts = self.firsts.take().unwrap_or_else(|| {
            let (mut queue, mut firsts) = (Queue::new(self.ranking), HashMap::new());
            while let Some((place, class, spec)) = queue.pop() {
                if throttle_room(state, &state.jobs[&place.rank.0.job]) == 0 {
                    queue.advance(class);
                } else if spec.partitions.iter().any(|name| !firsts.contains_key(&**name))
                    && self.hindrance(spec).is_none()
                {
                    spec.partitions.iter().for_each(|name| _ = firsts.entry(&**name).or_insert(place.rank.0.job));
                }
            }
            firsts
        });
        self.firsts.insert(firsts).values().any(|first| *first == job.id)
    }

    /// What holds a class in all its partitions, other than busy nodes.
    fn hindrance(&mut self, spec: &Arc<JobSpec>) -> Option<Reason> {
        let ranking @ Ranking { view: view @ View { state, now, .. }, .. } = self.ranking;
        let in_partition = |partition| {
            if let Some(obstacle) = bar(view, spec, partition).or_else(|| obstacle(state, spec, partition)) {
                return Some(obstacle.reason());
            } else if state.reservations.is_empty()
                && spec.request.licenses.named.is_empty()
                && state.rules(spec, partition).is_empty()
            {
                return None;
            }
            let (mut promises, mut examined, freed) = (Promises::default(), Examined::default(), Default::default());
            let (planner, placer) =
                (Planner::new(ranking, &mut promises, &mut examined, &freed, 0), Placer::new(state, spec, partition));
            let span = planner.span(spec, planner.time_limit(spec, partition));
            let is_reserved = || {
                let is_maintained = |node| {
                    planner
                        .timeline
                        .meeting(node, now, now.plus_seconds(span.seconds))
                        .any(|other| other.is_for_maintenance())
                };
                spec.reservation.is_none()
                    && Rooms::when_idle(state).find(&placer, |node| !is_maintained(node)).is_none()
            };
            match planner.find_room(&placer).err()? {
                Hitch::Limit(breach) => Some(Reason::Limit(breach.limit.reason().into())),
                _ if !planner.timeline.has_licenses(&placer, now, span) => Some(Reason::Licenses),
                _ => (state.reservations.values().any(|other| other.is_for_maintenance()) && is_reserved())
                    .then_some(Reason::ReservedForMaintenance),
            }
        };
        let everywhere = || {
            Some(
                partitions(state, spec)
                    .map(in_partition)
                    .collect::<Option<Vec<_>>>()?
                    .into_iter()
                    .next()
                    .unwrap_or(Reason::PartitionConfig),
            )
        };
        self.hindrances.entry(Class(spec.clone())).or_insert_with(everywhere).clone()
    }
}
