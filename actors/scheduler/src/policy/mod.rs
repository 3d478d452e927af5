//! Which jobs start, where, and who makes way. Everything here is a pure function of the state and the time.

mod choose;
pub mod fair_tree;
mod fitting;
pub mod forecast;
mod hosts;
mod levels;
pub mod limits;
mod placement;
mod planner;
mod pooled;
mod preemption;
mod priority;
mod reasons;
mod rooms;
mod round;
pub mod steps;
mod timeline;
mod topology;
mod why;

use std::sync::Arc;

use jiff::tz::TimeZone;
use muster_schemas::{
    config::PartitionConfig,
    job::{Job, JobSpec},
    time::Time,
};

pub use self::{
    planner::{Plan, QUICK, Start, THOROUGH, plan},
    preemption::turns,
    priority::{Ranking, Standing},
    reasons::{Explainer, Obstacle, obstacle},
    round::Round,
    why::explain,
};
use crate::state::State;

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub state: &'a State,
    pub now: Time,
    /// That of recurring reservations.
    pub zone: &'a TimeZone,
}

/// Whether all these could run at once on the idle cluster.
pub fn fit_together<'a>(state: &State, specs: impl IntoIterator<Item = &'a JobSpec>) -> bool {
    let mut rooms = rooms::Rooms::when_idle(state);
    let mut specs = specs.into_iter().cloned().map(Arc::new);
    specs.all(|spec| {
        partitions(state, &spec).any(|partition| {
            let placer = placement::Placer::new(state, &spec, partition);
            rooms.find(&placer, |_| true).map(|claims| rooms.occupy(&placer, claims, Time::default())).is_some()
        })
    })
}

/// How many more of its array's tasks may run.
pub fn throttle_room(state: &State, job: &Job) -> u32 {
    let running = || state.index.arrays.get(&job.family()).map_or(0, |array| array.running);
    job.throttle().map_or(u32::MAX, |throttle| throttle.saturating_sub(running()))
}

fn partitions<'a>(state: &'a State, spec: &'a JobSpec) -> impl Iterator<Item = &'a PartitionConfig> {
    spec.partitions.iter().filter_map(|name| state.config.partition(name))
}
