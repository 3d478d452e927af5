//! Which site a submission goes to.
//!
//! A batch job that could run at several waits for them all, in this site's queue. Anything else goes to the one site
//! that expects to start it first.

use anyhow::{Result, ensure};
use itertools::Itertools;
use muster::{
    options::items,
    sites::{self, Way},
};
use muster_bus::client::{CallError, Client};
use muster_schemas::api::{
    Refusal,
    federation::SiteView,
    scheduler::{Abandon, Submit, Submitted},
};

use super::Options;

pub type Answer = Result<Submitted, CallError>;

/// One of the features, or after a `!` none of them.
fn suits(view: &SiteView, constraint: &str) -> bool {
    let has_one =
        |list| items(list).any(|wanted| view.member.features.iter().any(|own| own.eq_ignore_ascii_case(&wanted)));
    constraint.strip_prefix('!').map_or_else(|| has_one(constraint), |list| !has_one(list))
}

/// If this process dies, the gateway cancels its allocation.
fn send(client: &mut Client, way: Way, submit: &Submit) -> Answer {
    client.site = way;
    if submit.spec.batch.is_none() {
        client.leave_will(Some(&Abandon { token: submit.token }));
    }
    client.call(submit)
}

/// The client is left aimed at the site that has the job.
pub fn submit(client: &mut Client, options: &Options, mut submit: Submit) -> Result<Answer> {
    if options.clusters.names.is_empty() && options.cluster_features.is_none() {
        return Ok(send(client, client.site.clone(), &submit));
    }
    let known = sites::all(client)?;
    let way = |view: &SiteView| sites::way_to(&known, &view.member.name);
    let mut chosen = options.clusters.among(&known)?;
    chosen.retain(|view| options.cluster_features.iter().all(|constraint| suits(view, constraint)));
    ensure!(!chosen.is_empty(), "Invalid cluster feature specification: no site suits --cluster-constraint");
    let can_wait = submit.spec.batch.is_some() && submit.components.is_empty() && !submit.test_only;
    let waiting_for = |chosen: &[&SiteView], submit: &Submit| Submit {
        clusters: chosen.iter().map(|view| view.member.name.to_string()).collect(),
        cluster_features: options.cluster_features.clone().unwrap_or_default(),
        ..submit.clone()
    };
    let mut refusals: Vec<(&SiteView, CallError)> = Vec::new();
    if let [view] = chosen[..] {
        return Ok(send(client, way(view), &submit));
    } else if can_wait && chosen.iter().any(|view| way(view).is_none()) {
        match send(client, None, &waiting_for(&chosen, &submit)) {
            Err(CallError::Refused(refusal)) if is_of_the_site(&refusal) => {
                refusals.push((&known.all[0], refusal.into()))
            }
            answer => return Ok(answer),
        }
        chosen.retain(|view| way(view).is_some());
    }

    // This site cannot tell whether any will take it.
    let (asked, mut silent): (Vec<&SiteView>, Vec<_>) =
        chosen.iter().partition(|view| view.is_up || (!can_wait && chosen.iter().all(|view| !view.is_up)));
    let is_test = std::mem::replace(&mut submit.test_only, true);
    let answers = sites::ask_each(client, &asked.iter().map(|view| way(view)).collect_vec(), &submit)?;
    submit.test_only = is_test;
    let mut willing = Vec::new();
    for (view, answer) in asked.into_iter().zip(answers) {
        match answer {
            Ok(submitted) => {
                willing.push((submitted.estimate.map_or(i64::MAX, |estimate| estimate.start.seconds()), view))
            }
            Err(CallError::Refused(Refusal::PartitionLimit(_))) => willing.push((i64::MAX, view)),
            Err(CallError::Refused(Refusal::Silent(_))) if can_wait => silent.push(view),
            Err(problem) => refusals.push((view, problem)),
        }
    }
    let now = muster_schemas::time::Time::now().seconds() + 1;
    let soonest = willing.iter().min_by_key(|(start, view)| (now.max(*start), way(view).is_some()));
    let possible = willing.iter().map(|(_, view)| *view).chain(silent.iter().copied()).collect_vec();
    let mut answer = match soonest {
        _ if can_wait && !possible.is_empty() => send(client, None, &waiting_for(&possible, &submit)),
        Some((_, soonest)) => send(client, way(soonest), &submit),
        None => return Ok(Err(refusals.into_iter().next().map_or(Refusal::Disabled.into(), |(_, problem)| problem))),
    };
    if let Ok(Submitted { warnings, .. }) = &mut answer {
        warnings.extend(refusals.iter().map(|(view, problem)| format!("not at {}: {problem}", view.member.name)));
        warnings.extend(silent.iter().map(|view| format!("the site {} does not answer", view.member.name)));
    }
    Ok(answer)
}

/// Another site may well answer otherwise.
fn is_of_the_site(refusal: &Refusal) -> bool {
    !matches!(refusal, Refusal::Dependency(_) | Refusal::Malformed(_) | Refusal::OverLimit { .. })
}
