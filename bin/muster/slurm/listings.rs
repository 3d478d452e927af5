//! The queues of several sites, with each job in one of them.

use std::{collections::HashSet, sync::Arc};

use anyhow::Result;
use itertools::Itertools;
use muster::sites::{self, Clusters};
use muster_bus::client::Client;
use muster_schemas::{
    api::scheduler::{ListJobs, Listing},
    ids::JobId,
    job::Job,
};

/// Where nothing has been said of sites, this one's listing has the jobs that were submitted here wherever they run,
/// and other sites are asked only for their own jobs' ids.
pub fn ask(client: &mut Client, clusters: &Clusters, call: ListJobs) -> Result<Vec<Listing>> {
    let mut call = ListJobs { with_offers: clusters.siblings || !clusters.names.is_empty(), ..call };
    let ways = clusters.ways(client)?;
    let mut all = sites::ask_all(client, &ways, &call)?.into_iter().map(|(_, listing)| listing).collect_vec();
    if clusters.are_open() && !all[0].elsewhere.is_empty() {
        let (known, here) = (sites::all(client)?, ids(&all[0]));
        let ways = all[0].elsewhere.iter().map(|site| sites::way_to(&known, site)).collect_vec();
        call.filter.jobs.retain(|one| one.job.site() > 0 && (one.tasks.is_some() || !here.contains(&one.job)));
        all.extend(sites::ask_all(client, &ways, &call)?.into_iter().map(|(_, listing)| listing));
    } else if !clusters.are_open() && !clusters.siblings {
        keep_one_of_each(&mut all, clusters.are_merged());
    }
    Ok(all)
}

fn ids(listing: &Listing) -> HashSet<JobId> {
    listing.jobs.0.iter().filter(|job| job.is_guest()).map(|job| job.id).collect()
}

/// A job stands where it runs, and until then at its origin.
fn keep_one_of_each(all: &mut [Listing], is_whole: bool) {
    let asked = all.iter().map(|listing| listing.cluster.clone()).collect_vec();
    let guests: HashSet<JobId> = all.iter().flat_map(ids).collect();
    let is_asked = |site: &str| asked.iter().any(|name| name == site);
    let stands = |job: &Job| match (job.granted_to(), job.origin()) {
        (Some(site), _) => !guests.contains(&job.id) && (is_whole || is_asked(site) || job.news().is_none()),
        (_, Some(origin)) => job.is_guest() || !is_asked(origin),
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
    }
    whole
}
