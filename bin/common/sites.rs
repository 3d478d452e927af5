//! Which sites a command is for, and asking several at once.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use itertools::Itertools;
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{
        Call, Refusal,
        accounting::{QueryJobs, Records},
        federation::{GetSites, SiteView, Sites},
        scheduler::{Control, Filter, ListJobs, Listing},
    },
    ids::{Name, Selector},
    job::JobState,
};

use crate::{failure, locate, options::items};

/// Where a request goes. Nothing is this site.
pub type Way = Option<Name>;

/// For another site's part of an answer, once its link is known to be up.
const PATIENCE: Duration = Duration::from_secs(20);

/// What `-M`, `--federation`, `--sibling` and `--local` say.
#[derive(Clone, Default)]
pub struct Clusters {
    pub names: Vec<String>,
    pub federation: bool,
    pub siblings: bool,
    pub local: bool,
}

/// As this site knows them, wherever the client is aimed.
pub fn all(client: &mut Client) -> Result<Sites, CallError> {
    let aim = client.site.take();
    let sites = client.call(&GetSites {});
    client.site = aim;
    sites
}

pub fn way_to(sites: &Sites, name: &Name) -> Way {
    Some(name.clone()).filter(|name| sites.all.first().is_none_or(|home| home.member.name != *name))
}

impl Clusters {
    pub fn add(&mut self, list: &str) -> Result<()> {
        crate::options::add(&mut self.names, items(&list.to_lowercase()))
    }

    /// The sites' answers are to be shown as one.
    pub fn are_merged(&self) -> bool {
        (self.federation || self.siblings) && !self.local && self.names.is_empty()
    }

    /// Nothing has been said.
    pub fn are_open(&self) -> bool {
        self.names.is_empty() && !self.are_merged() && !self.local
    }

    /// In the order in which they were named. With no name, all.
    pub fn among<'a>(&self, sites: &'a Sites) -> Result<Vec<&'a SiteView>> {
        let named = |name: &str| {
            let is_meant = |view: &&SiteView| ["all", "-1", &view.member.name].contains(&name);
            let found = sites.all.iter().filter(is_meant).collect_vec();
            if found.is_empty() { Err(Refusal::UnknownCluster(name.into())) } else { Ok(found) }
        };
        let names = self.names.iter().map(String::as_str).chain(self.names.is_empty().then_some("all"));
        let found: Vec<_> = names.map(named).flatten_ok().try_collect()?;
        Ok(found.into_iter().unique_by(|view| &view.member.name).collect())
    }

    pub fn ways(&self, client: &mut Client) -> Result<Vec<Way>> {
        if self.names.is_empty() && !self.are_merged() {
            return Ok(vec![client.site.clone()]);
        }
        let sites = all(client)?;
        Ok(self.among(&sites)?.into_iter().map(|view| way_to(&sites, &view.member.name)).collect())
    }

    /// For a command that is for one site: all its connections go there.
    pub fn aim(&self) -> Result<()> {
        if !self.names.is_empty() {
            let mut client = locate::connect()?;
            let [way] = &self.ways(&mut client)?[..] else { bail!("-M takes one site here") };
            client.site = way.clone();
            locate::aim_like(&client);
        }
        Ok(())
    }

    /// The line with which a site's part of a listing begins.
    pub fn heading(&self, site: &str, place: usize) -> String {
        match self.names.is_empty() {
            true => String::new(),
            false => format!("{}CLUSTER: {site}\n", if place > 0 { "\n" } else { "" }),
        }
    }

    /// Those whose accounting is to be asked. Jobs that are named by id are looked for wherever they may have run.
    pub fn ways_to_records(&self, client: &mut Client, jobs: &[Selector]) -> Result<Vec<Way>> {
        let numbered = jobs.iter().filter(|one| one.job.site() > 0).cloned().collect_vec();
        // `sbatch --parsable` names a job's origin, and tools ask for it there.
        let ways = self.ways(client)?;
        if self.local || numbered.is_empty() || ways != [None] {
            return Ok(ways);
        }
        // Accounting answers without the scheduler.
        let patience = std::mem::replace(&mut client.patience, Duration::from_secs(2));
        let sites = all(client).unwrap_or_default();
        client.patience = patience;
        let is_foreign = |one: &Selector| sites.all.first().is_some_and(|own| own.member.number != one.job.site());
        let has_foreign = self.are_open() && numbered.iter().any(is_foreign);
        let filter = Filter { jobs: numbered, states: vec![JobState::Revoked], ..Filter::default() };
        let revoked = QueryJobs { filter, latest: Some(1), ..QueryJobs::default() };
        if sites.all.len() < 2 || (!has_foreign && client.call(&revoked)?.jobs.is_empty()) {
            return Ok(vec![None]);
        }
        Ok(sites.all.iter().map(|view| way_to(&sites, &view.member.name)).collect())
    }
}

/// Each site's answer, in the order of the ways.
pub fn ask_each<C: Call>(client: &mut Client, ways: &[Way], call: &C) -> Result<Vec<Result<C::Reply, CallError>>> {
    let (aim, begun) = (client.site.take(), Instant::now());
    let mut asked = Vec::new();
    for way in ways {
        client.site = way.clone();
        asked.push((client.begin(call)?, Err(client.silence(call)), true));
    }
    client.site = aim;
    loop {
        let open = ways.iter().zip(&asked).filter(|(_, (.., is_open))| *is_open);
        let patience = open.map(|(way, _)| if way.is_some() { PATIENCE } else { client.patience }).max();
        let Some(answer) = patience.map(|patience| client.next_answer(Some(begun + patience))).transpose()?.flatten()
        else {
            return Ok(asked.into_iter().map(|(_, reply, _)| reply).collect());
        };
        if let Some((_, reply, is_open)) = asked.iter_mut().find(|(ticket, ..)| *ticket == answer.ticket) {
            (*reply, *is_open) = (answer.decode::<C>(), false);
        }
    }
}

/// What has come. A site that has failed is named, and the command will not end well.
pub fn answered<T, E: Into<anyhow::Error>>(ways: &[Way], replies: Vec<Result<T, E>>) -> Result<Vec<(Way, T)>> {
    let mut all = Vec::new();
    for (way, reply) in ways.iter().zip(replies) {
        match reply.map_err(Into::into) {
            Ok(reply) => all.push((way.clone(), reply)),
            Err(problem) if ways.len() == 1 => return Err(problem),
            Err(problem) => leave_out(way, &problem),
        }
    }
    if all.is_empty() { Err(failure::verbatim(1, "")) } else { Ok(all) }
}

pub fn leave_out(way: &Way, problem: &anyhow::Error) {
    let site = way.as_ref().map_or("this site".into(), |name| format!("the site {name}"));
    failure::warn_of_gap(match problem.downcast_ref() {
        Some(CallError::Refused(Refusal::Silent(_))) => format!("{site} does not answer, and is left out"),
        _ => format!("{site} is left out: {problem:#}"),
    });
}

pub fn ask_all<C: Call>(client: &mut Client, ways: &[Way], call: &C) -> Result<Vec<(Way, C::Reply)>> {
    match ways {
        [way] if *way == client.site => Ok(vec![(way.clone(), client.call(call)?)]),
        _ => answered(ways, ask_each(client, ways, call)?),
    }
}

/// All that the sites know of these jobs. The client is left aimed at the first that knows any.
pub fn records(client: &mut Client, query: &QueryJobs) -> Result<Records> {
    let ways = Clusters::default().ways_to_records(client, &query.filter.jobs)?;
    let mut found = ask_all(client, &ways, query)?;
    found.sort_by_key(|(_, records)| records.jobs.is_empty());
    let (way, mut first) = found.remove(0);
    first.jobs.extend(found.into_iter().flat_map(|(_, records)| records.jobs));
    client.site = way;
    Ok(first)
}

/// Acts at the site that the client is aimed at, and then wherever that says the named jobs are.
pub fn control(client: &mut Client, call: Control) -> Result<Vec<(Selector, Refusal)>> {
    let (aim, mut failures) = (client.site.clone(), client.call(&call)?);
    // From a third site to the origin, and from there to where the job runs.
    for _ in 0..2 {
        let moved = failures.extract_if(.., |(_, refusal)| matches!(refusal, Refusal::Elsewhere(_))).collect_vec();
        let site_of = |(job, refusal)| if let Refusal::Elsewhere(site) = refusal { Some((site, job)) } else { None };
        for (site, jobs) in moved.into_iter().filter_map(site_of).into_group_map() {
            client.site = way_to(&all(client)?, &site);
            let there = Control {
                filter: Filter { jobs, is_referred: true, ..call.filter.clone() },
                action: call.action.clone(),
            };
            match client.call(&there) {
                Ok(more) => failures.extend(more),
                Err(CallError::Refused(refusal)) => {
                    failures.extend(there.filter.jobs.into_iter().map(|job| (job, refusal.clone())))
                }
                Err(problem) => return Err(problem.into()),
            }
        }
    }
    client.site = aim;
    Ok(failures)
}

/// Has whichever site the job is at answer. The client is left aimed there.
pub fn follow<T>(client: &mut Client, ask: impl Fn(&mut Client) -> Result<T, CallError>) -> Result<T, CallError> {
    match ask(client) {
        Err(CallError::Refused(Refusal::Elsewhere(site))) => {
            client.site = way_to(&all(client)?, &site);
            ask(client)
        }
        other => other,
    }
}

/// The job with its steps, from the site that runs it. The client is left aimed there.
pub fn steps_of(client: &mut Client, job: &Selector) -> Result<Listing, CallError> {
    let filter = Filter { jobs: vec![job.clone()], ..Filter::default() };
    let call = ListJobs { filter, with_steps: true, ..ListJobs::default() };
    let mut listing = client.call(&call)?;
    for _ in 0..2 {
        if let Some(site) = listing.elsewhere.first().filter(|_| listing.steps.is_empty()) {
            client.site = way_to(&all(client)?, site);
            listing = client.call(&call)?;
        }
    }
    Ok(listing)
}
