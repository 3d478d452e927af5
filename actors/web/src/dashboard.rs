//! Gathers what the dashboard's pages show. The services decide what the viewer may see.

use std::time::Duration;

use itertools::Itertools;
use jiff::tz::TimeZone;
use muster_pages::{
    dashboard::{DAYS, Dashboard},
    report::Report,
};
use muster_schemas::{
    api::{
        Refusal,
        accounting::{GetHistories, QueryJobs},
        analytics::{GetLoad, Period},
        metrics::{Census, Glance, Grouping},
        node::GetHistory,
        scheduler::{Filter, ListNodes},
    },
    ids::{Name, Selector, Uid},
    job::JobState,
    quota::GPU,
    time::Time,
};

use crate::Site;

/// Of the jobs that run, and of those that wait.
const QUEUE_SHOWN: usize = 100;
const ENDED_SHOWN: u32 = 25;
/// The queue is worth showing without accounting or a node.
const SHORT_PATIENCE: Duration = Duration::from_secs(4);

pub async fn front(site: &Site, viewer: Uid, days: Option<u32>) -> Result<String, Refusal> {
    let days = days.filter(|days| DAYS.iter().any(|(known, _)| known == days)).unwrap_or(DAYS[0].0);
    let (nodes, now) = (site.ask(viewer, &ListNodes { hide: true }).await?, Time::now());
    let tally =
        site.ask(viewer, &Census { groupings: vec![Grouping::All] }).await?.pop().and_then(|mut all| all.remove(""));
    let queue = site.ask(viewer, &Glance { each: QUEUE_SHOWN }).await?.0;
    let period = Period(now.seconds() - i64::from(days) * 86_400, now.seconds());
    let has_gpus = nodes.nodes.iter().any(|node| node.config.resources.get(GPU) > 0);
    let load = GetLoad { period, tres: ["cpu"].into_iter().chain(has_gpus.then_some(GPU)).map(Name::from).collect() };
    let filter = Filter {
        states: JobState::NAMES.iter().map(|row| row.0).filter(|state| state.is_final()).collect(),
        ..Filter::default()
    };
    let ended = QueryJobs {
        filter,
        since: Some(Time::from_seconds(period.0)),
        latest: Some(ENDED_SHOWN),
        ..QueryJobs::default()
    };
    let (hours, ended) = futures::join!(
        site.bus.call_as(viewer, &load, SHORT_PATIENCE),
        site.bus.call_as(viewer, &ended, SHORT_PATIENCE)
    );
    let why = |refusal| match refusal {
        Refusal::Denied => "PrivateData keeps this to operators.".into(),
        other => other.to_string(),
    };
    let dashboard = Dashboard {
        nodes: &nodes,
        tally: &tally.unwrap_or_default(),
        queue: &queue,
        ended: ended.map(|records| records.jobs).map_err(why),
        load: hours.map(|hours| load.tres.into_iter().zip(hours).collect()).map_err(why),
        period,
        now,
        zone: &TimeZone::system(),
    };
    Ok(dashboard.page())
}

pub async fn report(site: &Site, viewer: Uid, selector: Selector) -> Result<String, Refusal> {
    let records = site.ask(viewer, &QueryJobs::about(&selector)).await?;
    let job = records.find(&selector).ok_or(Refusal::UnknownJob)?;
    let mut histories = site.ask(viewer, &GetHistories::of(job)).await?;
    // A node tells only the job's owner, but the viewer has just been shown to have the right.
    let ask = async |node| site.bus.call_as(site.owner, &GetHistory { node, job: job.id }, SHORT_PATIENCE).await;
    let running = futures::future::join_all(job.running_on().into_iter().map(ask)).await;
    histories.extend(running.into_iter().flatten().flatten());
    let histories = histories.into_iter().unique_by(|part| (part.key, part.node.clone())).collect_vec();
    let zone = &TimeZone::system();
    Ok(Report { cluster: &records.cluster, job, histories: &histories, now: Time::now(), zone, is_served: true }.page())
}
