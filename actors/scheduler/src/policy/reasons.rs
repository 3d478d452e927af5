//! Why a job waits. The checks are the ones that the planner runs.

use std::collections::{BTreeMap, BTreeSet};

use muster_schemas::{
    config::{PartitionConfig, PartitionState},
    ids::JobId,
    job::{Exit, Hold, Job, JobSpec, JobState, Reason, Stage},
    text::duration,
};

use super::{partitions, rooms::Rooms, throttle_room};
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
            Self::Closed(_) | Self::Shape | Self::NodesUnavailable => return None,
        })
    }
}

/// The partition's own limits, which take no search of its nodes.
pub(super) fn limit(state: &State, spec: &JobSpec, partition: &PartitionConfig) -> Option<Obstacle> {
    let time = partition.time_limit(spec.time_limit);
    let most = partition.max_nodes.unwrap_or(u32::MAX).min(state.index.partition_nodes[&partition.name].len() as u32);
    let asked = spec.request.min_nodes();
    let widest =
        spec.request.chunks.iter().map(|chunk| chunk.nodes.map_or(chunk.copies.unwrap_or(u32::MAX), |range| range.max));
    let widest = widest.fold(0, u32::saturating_add);
    if time > partition.max_time {
        let [asked, most] = [time, partition.max_time].map(|limit| duration::limit(limit, duration::long));
        Some(Obstacle::TimeLimit { asked, most })
    } else if asked > most {
        Some(Obstacle::TooManyNodes { asked, most })
    } else if widest < partition.min_nodes {
        Some(Obstacle::TooFewNodes { asked: widest, least: partition.min_nodes })
    } else {
        matches!(partition.state, PartitionState::Down | PartitionState::Inactive)
            .then_some(Obstacle::Closed(partition.state))
    }
}

pub fn obstacle(state: &State, spec: &JobSpec, partition: &PartitionConfig) -> Option<Obstacle> {
    let fits = |is_open: &dyn Fn(usize) -> bool| Rooms::when_idle(state).take(spec, partition, is_open).is_some();
    let limit = limit(state, spec, partition);
    if limit.is_some() || fits(&|node| state.index.nodes[node].usable) {
        return limit;
    }
    let most = state.index.partition_nodes[&partition.name]
        .iter()
        .map(|node| state.index.nodes[*node].room.capacity.cpus)
        .sum();
    Some(match spec.request.minimum().cpus {
        asked if asked > most => Obstacle::TooManyCpus { asked, most },
        _ if fits(&|_| true) => Obstacle::NodesUnavailable,
        _ => Obstacle::Shape,
    })
}

/// Gives the reasons of many jobs, with one search for each class.
pub struct Explainer<'a> {
    state: &'a State,
    blocked: &'a BTreeSet<JobId>,
    obstacles: BTreeMap<Class, Option<Reason>>,
}

impl<'a> Explainer<'a> {
    pub fn new(state: &'a State, blocked: &'a BTreeSet<JobId>) -> Self {
        Self { state, blocked, obstacles: BTreeMap::new() }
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
        let state = self.state;
        match (job.hold, &job.dependency) {
            (Some(Hold::User | Hold::SpecialExit), _) => Reason::JobHeldUser,
            (Some(Hold::LaunchFailure), _) => Reason::LaunchFailedRequeuedHeld,
            (Some(Hold::Admin), _) => Reason::JobHeldAdmin,
            (_, Some(dependency)) if dependency.is_hopeless() => Reason::DependencyNeverSatisfied,
            (_, Some(_)) => Reason::Dependency,
            _ if job.begin.is_some() => Reason::BeginTime,
            _ if throttle_room(state, job) == 0 => Reason::JobArrayTaskLimit,
            _ => {
                let everywhere = || {
                    let obstacles: Option<Vec<_>> =
                        partitions(state, &job.spec).map(|partition| obstacle(state, &job.spec, partition)).collect();
                    Some(obstacles?.first().map_or(Reason::PartitionConfig, Obstacle::reason))
                };
                let in_line = if self.blocked.contains(&job.leader()) { Reason::Resources } else { Reason::Priority };
                self.obstacles.entry(Class(job.spec.clone())).or_insert_with(everywhere).unwrap_or(in_line)
            }
        }
    }
}
