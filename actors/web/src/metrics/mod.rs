//! The metrics, in text that is both OpenMetrics and Prometheus's older format.

mod jobs;
mod nodes;
mod scheduler;
mod usage;

use std::fmt::{Display, Write};

use muster_schemas::api::{
    Refusal,
    metrics::{Census, Grouping},
    scheduler::{Diagnose, ListNodes},
};

use crate::Site;

const PAGES: [&str; 6] = ["jobs", "jobs-users-accts", "nodes", "partitions", "scheduler", "usage"];

pub fn index() -> String {
    PAGES.map(|name| format!("/metrics/{name}\n")).concat()
}

/// Nothing, if there is no such page.
pub async fn scrape(site: &Site, name: &str) -> Result<Option<String>, Refusal> {
    let census = async |groupings: &[Grouping]| site.ask(site.owner, &Census { groupings: groupings.into() }).await;
    let cluster = async || site.ask(site.owner, &ListNodes::default()).await;
    let mut page = Exposition::default();
    match name {
        "jobs" => {
            let all = census(&[Grouping::All]).await?.pop().and_then(|mut groups| groups.remove(""));
            jobs::write(&mut page, "slurm", &[(String::new(), all.unwrap_or_default())]);
        }
        "jobs-users-accts" => {
            let groupings = census(&[Grouping::User, Grouping::Account]).await?;
            for (groups, (prefix, key)) in
                groupings.into_iter().zip([("slurm_user", "username"), ("slurm_account", "account")])
            {
                let rows: Vec<_> = groups.into_iter().map(|(name, tally)| (labels(&[(key, &name)]), tally)).collect();
                jobs::write(&mut page, prefix, &rows);
            }
        }
        "nodes" => nodes::write_nodes(&mut page, &cluster().await?),
        "partitions" => {
            let tallies = census(&[Grouping::Partition]).await?.pop().unwrap_or_default();
            nodes::write_partitions(&mut page, &cluster().await?, tallies);
        }
        "scheduler" => scheduler::write(&mut page, &site.ask(site.owner, &Diagnose { reset: false }).await?),
        "usage" => usage::write(&mut page, site, &cluster().await?).await,
        _ => return Ok(None),
    }
    Ok(Some(page.0 + "# EOF\n"))
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| {
        format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
    };
    format!("{{{}}}", pairs.iter().map(pair).collect::<Vec<_>>().join(","))
}

#[derive(Default)]
struct Exposition(String);

/// Things that are measured, each after its labels.
type Rows<T> = [(String, T)];

impl Exposition {
    fn gauges<T, V: Display>(&mut self, name: &str, help: &str, rows: &Rows<T>, value: impl Fn(&T) -> V) {
        self.family(name, "gauge", help);
        rows.iter().for_each(|(labels, row)| self.sample(name, labels, value(row)));
    }

    fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.gauges(name, help, &[(String::new(), ())], |()| &value);
    }

    fn family(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        let _ = writeln!(self.0, "{name}{labels} {value}");
    }
}
