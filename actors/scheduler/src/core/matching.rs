//! Finds the jobs that a filter means.

use std::collections::HashSet;

use muster_schemas::{
    api::scheduler::Filter,
    ids::{Name, Selector},
    job::Job,
    text::IndexSet,
};

use crate::state::State;

/// A record, with those of its tasks that are meant if that is not all.
pub type Match<'a> = (&'a Job, Option<IndexSet>);

pub fn selected<'a>(state: &'a State, selector: &'a Selector) -> impl Iterator<Item = Match<'a>> {
    // A step belongs to one job, so here the id of an array means the task that has it.
    let family = state
        .family(selector.job)
        .filter(|job| selector.step.is_none() || selector.tasks.is_some() || job.id == selector.job);
    let leader = state.jobs.get(&selector.job).into_iter();
    let followers = leader.flat_map(Job::followers).filter_map(|id| state.jobs.get(&id));
    let is_at = |job: &&Job| {
        selector.offset.is_none_or(|offset| {
            job.leader() == selector.job && job.spec.component.is_some_and(|part| part.offset == offset)
        })
    };
    family.chain(followers).filter(is_at).filter_map(|job| match &selector.tasks {
        None => Some((job, None)),
        Some(tasks) => {
            let common = job.array.as_ref().filter(|part| part.array == selector.job)?.tasks.intersection(tasks);
            (!common.is_empty()).then_some((job, Some(common)))
        }
    })
}

/// The site that knows more of another site's job than this one: of its other tasks, or of its later attempts.
pub fn better_informed<'a>(state: &'a State, selector: &Selector) -> Option<&'a Name> {
    let origin = state.federation.origin_of(selector.job)?;
    let guests = selected(state, selector).filter(|(job, _)| job.is_guest() && !job.state.is_final()).count();
    let is_array = state.index.arrays.contains_key(&selector.job) && selector.step.is_none();
    let has_more = is_array && selector.tasks.as_ref().is_none_or(|tasks| tasks.len() as usize > guests);
    (guests == 0 || has_more).then_some(origin)
}

/// Tests all but the filter's list of ids.
pub fn matcher(filter: &Filter) -> impl Fn(&Job) -> bool {
    fn allows<T>(list: &[T], is_meant: impl FnMut(&T) -> bool) -> bool {
        list.is_empty() || list.iter().any(is_meant)
    }
    let nodes: HashSet<&Name> = filter.nodes.iter().collect();
    move |job| {
        let spec = &job.spec;
        let (shown, partition, shares) = match job.news() {
            Some(news) => (news.state, &news.partition, &news.shares),
            None => (job.shown_state(), &job.partition, &job.shares),
        };
        let partitions = partition.as_ref().map_or(&spec.partitions[..], std::slice::from_ref);
        allows(&filter.states, |state| *state == shown)
            && allows(&filter.users, |uid| *uid == job.uid())
            && allows(&filter.names, |name| *name == spec.name)
            && allows(&filter.partitions, |name| partitions.iter().any(|partition| **partition == **name))
            && allows(&filter.accounts, |account| account.eq_ignore_ascii_case(&spec.account))
            && allows(&filter.qos, |qos| qos.eq_ignore_ascii_case(&spec.qos))
            && allows(&filter.reservations, |name| spec.reservation.as_deref() == Some(name))
            && allows(&filter.wckeys, |wckey| *wckey == spec.wckey)
            && (nodes.is_empty() || shares.iter().any(|share| nodes.contains(&share.node)))
    }
}
