//! The queues of several sites, with each job in one of them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use anyhow::Result;
use itertools::Itertools;
use muster::sites::{self, Clusters};
use muster_bus::client::Client;
use muster_schemas::{
    api::scheduler::{ListJobs, Listing},
    ids::{JobId, Name},
    job::Job,
};

/// Where nothing has been said of sites, this one's listing has the jobs that were submitted here wherever they run,
/// and other sites are asked only for their own jobs' ids.
pub fn ask(client: &mut Client, clusters: &Clusters, call: ListJobs) -> Result<Vec<Listing>> {
    let mut call = ListJobs { with_offers: clusters.siblings || !clusters.names.is_empty(), ..call };
    let ways = clusters.ways(client)?;
    let mut all = sites::ask_all(client, &ways, &call)?.into_iter().map(|(_, listing)| listing).collect_vec();
    let names_jobs = !call.filter.jobs.is_empty();
    if clusters.are_open() && !all[0].elsewhere.is_empty() {
        call.filter.jobs.retain(|one| one.job.site() > 0);
        follow(client, &call, &mut all)?;
        keep_one_of_each(&mut all, true);
    } else if !clusters.are_open() && !clusters.siblings {
        keep_one_of_each(&mut all, clusters.are_merged() || (names_jobs && !clusters.local));
    }
    Ok(all)
}

/// Adds the listings of the sites that the others refer to.
fn follow(client: &mut Client, call: &ListJobs, all: &mut Vec<Listing>) -> Result<()> {
    let (known, mut asked) = (sites::all(client)?, HashSet::from([Name::from(&*all[0].cluster)]));
    loop {
        let further = all.iter().flat_map(|listing| &listing.elsewhere).filter(|site| asked.insert((*site).clone()));
        let ways = further.map(|site| sites::way_to(&known, site)).collect_vec();
        if ways.is_empty() {
            return Ok(());
        }
        for (way, answer) in ways.iter().zip(sites::ask_each(client, &ways, call)?) {
            all.extend(answer.map_err(|problem| sites::leave_out(way, &problem.into())));
        }
    }
}

/// A job's latest attempt stands where it runs, and until then at its origin.
fn keep_one_of_each(all: &mut [Listing], is_whole: bool) {
    let asked = all.iter().map(|listing| listing.cluster.clone()).collect_vec();
    let jobs = || all.iter().flat_map(|listing| &listing.jobs.0);
    let guests: HashSet<_> = jobs().filter(|job| job.is_guest()).map(|job| (job.id, job.attempt)).collect();
    let at_origins = jobs().filter(|job| job.spec.choice.is_some());
    let attempts: HashMap<JobId, u32> = at_origins.map(|job| (job.id, job.attempt)).collect();
    let is_asked = |site: &str| asked.iter().any(|name| name == site);
    let stands = |job: &Job| match (job.granted_to(), job.origin()) {
        (Some(site), _) => {
            !guests.contains(&(job.id, job.attempt)) && (is_whole || is_asked(site) || job.news().is_none())
        }
        (_, Some(_)) if job.is_guest() => attempts.get(&job.id).is_none_or(|latest| *latest <= job.attempt),
        (_, Some(origin)) => !is_asked(origin),
        _ => true,
    };
    all.iter_mut().for_each(|listing| listing.jobs.0.retain(stands));
}

/// Whether the one id that was asked for is no job's.
pub fn is_unknown(all: &[Listing]) -> bool {
    let knows = |listing: &Listing| listing.unknown.is_empty() && listing.elsewhere.is_empty();
    all.iter().any(|listing| !listing.unknown.is_empty()) && !all.iter().any(knows)
}

pub fn merged(mut all: Vec<Listing>) -> Listing {
    let mut whole = all.remove(0);
    for mut other in all {
        let site = Arc::new(other.cluster);
        other.jobs.0.iter_mut().for_each(|job| job.listed_at = Some(site.clone()));
        whole.jobs.0.append(&mut other.jobs.0);
        whole.steps.append(&mut other.steps);
        whole.unknown.append(&mut other.unknown);
    }
    whole
}
