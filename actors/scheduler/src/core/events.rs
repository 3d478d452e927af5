//! Reads the feed for one caller.

use std::collections::HashMap;

use itertools::Itertools;
use muster_schemas::{
    api::events::{AwaitEvents, Events, JobEvent},
    ids::{JobId, Selector},
    job::Owner,
};

use super::Core;

const MOST_IN_A_REPLY: usize = 4096;

/// A request, as it waits.
pub struct Reader {
    call: AwaitEvents,
    caller: Owner,
    /// `call.jobs`, under each id that their events can have.
    jobs: HashMap<JobId, Vec<Selector>>,
}

impl Core {
    pub fn reader(&self, mut call: AwaitEvents) -> Reader {
        let own_id = |one: &Selector| JobId(one.job.0.saturating_add(one.offset.unwrap_or(0).into()));
        let jobs = std::mem::take(&mut call.jobs).into_iter().into_group_map_by(own_id);
        call.users.sort_unstable();
        call.states = call.states.into_iter().unique().collect();
        Reader { call, caller: self.caller.owner.clone(), jobs }
    }

    /// Moves the reader past what it has been shown, or may not see. Nothing, if it is patient and there is no news.
    pub fn events(&self, Reader { call, caller, jobs }: &mut Reader, is_patient: bool) -> Option<Events> {
        let (state, feed) = (&self.state, &self.state.feed);
        let Some(after) = call.after else { return Some(Events { last: feed.last, ..Events::default() }) };
        let sees_all = !state.config.settings.private.contains("jobs") || self.is_operator(caller.uid);
        let coordinates =
            |id| state.jobs.get(&id).is_some_and(|job| state.accounts.is_coordinator(&caller.user, &job.spec.account));
        let is_named = |event: &JobEvent| {
            let ids = [event.job].into_iter().chain(event.array.as_ref().map(|part| part.array));
            ids.filter_map(|id| jobs.get(&id)).flatten().any(|selector| event.is_of(selector))
        };
        let is_shown = |event: &&JobEvent| {
            (call.states.is_empty() || call.states.contains(&event.state))
                && (call.users.is_empty() || call.users.binary_search(&event.uid).is_ok())
                && (jobs.is_empty() || is_named(event))
                && (sees_all || event.uid == caller.uid || coordinates(event.job))
        };
        let (new, has_gap) = feed.after(after);
        let events = new.filter(is_shown).take(MOST_IN_A_REPLY).cloned().collect_vec();
        let last = events.get(MOST_IN_A_REPLY - 1).map_or(feed.last, |event| event.number);
        call.after = Some(last);
        let has_gap = has_gap && after > 0;
        (!events.is_empty() || has_gap || !is_patient).then_some(Events { events, last, has_gap })
    }
}
