//! Which requests may cross between sites, and the numbers in them that mean something at only one.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;
use muster_schemas::{
    api::{
        Refusal,
        accounting::{ListRecords, QueryJobs},
        analytics::SumUsage,
        events::AwaitEvents,
        policy::ListPriorities,
        scheduler::{Control, ListJobs, Submit},
    },
    codec,
    ids::Uid,
    subjects::is_valid_route,
};
use nix::unistd::User;
use serde::{Serialize, de::DeserializeOwned};

const MOST_MENTIONED: usize = 10_000;

/// What users do about jobs, and what they may look at. A site is administered from within.
const CROSSING: [(&str, &str); 4] = [
    (
        "scheduler",
        "ping submit await-job release abandon start-step await-step control top jobs script why events nodes config \
         accounts shares priorities reservations diagnose sites page",
    ),
    ("accounting", "ping jobs records histories kept usage load reservations sql page"),
    ("steps", "read write resize overhear interject page"),
    ("profiler", "sample history page"),
];

pub fn check_route(route: &str, mentioned: usize) -> Result<(), Refusal> {
    Refusal::check_limit("The number of users", mentioned, MOST_MENTIONED)?;
    let (service, verb) = (route.split('.').next(), route.rsplit('.').next());
    let crosses = |(own, verbs): &(&str, &str)| Some(*own) == service && verbs.split(' ').any(|own| Some(own) == verb);
    let problem = || Refusal::Host(format!("{}: this can be done only at that site itself", Refusal::Denied));
    (is_valid_route(route) && CROSSING.iter().any(crosses)).then_some(()).ok_or_else(problem)
}

pub fn needs_account(route: &str) -> bool {
    route == "scheduler.submit"
}

/// Empty, for a uid that has no account.
pub fn name_of(uid: Uid) -> String {
    User::from_uid(uid.0.into()).ok().flatten().map(|user| user.name).unwrap_or_default()
}

fn edited<C: Serialize + DeserializeOwned>(
    payload: &[u8],
    edit: impl FnOnce(&mut C),
) -> Result<Option<Bytes>, Refusal> {
    let mut call = codec::decode(payload).map_err(|problem| Refusal::Malformed(problem.to_string()))?;
    edit(&mut call);
    Ok(Some(codec::encode(&call)))
}

/// Nothing, for a request that has no list of users.
fn with_users(route: &str, payload: &[u8], edit: impl FnOnce(&mut Vec<Uid>)) -> Result<Option<Bytes>, Refusal> {
    match route {
        "scheduler.jobs" => edited(payload, |call: &mut ListJobs| edit(&mut call.filter.users)),
        "scheduler.control" => edited(payload, |call: &mut Control| edit(&mut call.filter.users)),
        "scheduler.priorities" => edited(payload, |call: &mut ListPriorities| edit(&mut call.filter.users)),
        "scheduler.events" => edited(payload, |call: &mut AwaitEvents| edit(&mut call.users)),
        "accounting.jobs" => edited(payload, |call: &mut QueryJobs| edit(&mut call.filter.users)),
        "accounting.records" => edited(payload, |call: &mut ListRecords| edit(&mut call.query.filter.users)),
        "accounting.usage" => edited(payload, |call: &mut SumUsage| edit(&mut call.filter.users)),
        _ => Ok(None),
    }
}

pub fn mentioned(route: &str, payload: &[u8]) -> Result<Vec<(Uid, String)>, Refusal> {
    let mut uids = BTreeSet::new();
    with_users(route, payload, |users| uids.extend(users.iter().copied()))?;
    check_route(route, uids.len())?;
    Ok(uids.into_iter().map(|uid| (uid, name_of(uid))).collect())
}

/// A job gets its owner's own group here, and stays at this site.
pub fn localised(route: &str, payload: Bytes, uids: &HashMap<Uid, Uid>) -> Result<Bytes, Refusal> {
    let localise = |uid: &mut Uid| *uid = uids.get(uid).copied().unwrap_or(Uid::STRANGER);
    let edited = match needs_account(route) {
        true => edited(&payload, |call: &mut Submit| {
            (call.spec.owner.gid, call.clusters) = (u32::MAX, Vec::new());
            call.for_user = call.for_user.map(|_| Uid::STRANGER);
        }),
        false => with_users(route, &payload, |users| users.iter_mut().for_each(localise)),
    };
    Ok(edited?.unwrap_or(payload))
}
