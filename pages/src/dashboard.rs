//! The dashboard's front page: the nodes, the load, the queue and what has just ended.

use itertools::Itertools;
use jiff::tz::TimeZone;
use muster_schemas::{
    accounting::JobRecord,
    api::{
        analytics::{Load, Period},
        metrics::Tally,
        scheduler::Nodes,
    },
    ids::Name,
    job::{Job, JobState},
    node::{Condition, NodeView},
    quota::GPU,
    request,
    resources::Resources,
    text::{duration, size::MIB, timestamp},
    time::Time,
};

use crate::{
    chart::Chart,
    curves::Unit,
    html::{self, Text, note, percent, section},
};

const REFRESH_SECONDS: u32 = 30;
/// Past this many, a node is a small square.
const NAMED_NODES: usize = 96;
/// The periods that can be chosen.
pub const DAYS: [(u32, &str); 4] = [(1, "day"), (7, "week"), (30, "month"), (365, "year")];
const SLICES: usize = 370;

pub struct Dashboard<'a> {
    pub nodes: &'a Nodes,
    /// This and the jobs are of what the viewer may see.
    pub tally: &'a Tally,
    pub queue: &'a [Job],
    /// Where this or the load is missing, the reason.
    pub ended: Result<Vec<JobRecord>, String>,
    pub load: Result<Vec<(Name, Vec<Load>)>, String>,
    pub period: Period,
    pub now: Time,
    pub zone: &'a TimeZone,
}

fn text(text: impl std::fmt::Display) -> String {
    Text(text).to_string()
}

/// The address is made of the id's digits alone.
fn link(id: muster_schemas::ids::JobId, shown: String) -> String {
    format!("<a href=\"job?id={id}\">{}</a>", Text(shown))
}

impl Dashboard<'_> {
    pub fn page(&self) -> String {
        let header = format!(
            "<header><h1>{}</h1>{}<form action=\"job\"><input name=\"id\" placeholder=\"Job id\" aria-label=\"Job id\" size=\"12\" required> \
             <button>Report</button></form></header>\n",
            Text(&self.nodes.cluster),
            note(self.time(self.now, "as of %Y-%m-%d %H:%M:%S %Z"))
        );
        let body = [header, self.tiles(), self.node_map(), self.load(), self.queue(), self.ended()].concat();
        html::page(&self.nodes.cluster, &format!("<meta http-equiv=\"refresh\" content=\"{REFRESH_SECONDS}\">"), &body)
    }

    fn time(&self, time: Time, format: &str) -> String {
        timestamp::zoned(time, self.zone).strftime(format).to_string()
    }

    fn tiles(&self) -> String {
        let nodes = &self.nodes.nodes;
        let all: Resources = nodes.iter().map(|node| &node.config.resources).sum();
        let held: Resources = nodes.iter().map(|node| &node.allocated).sum();
        let share = |name, tres: &str, unit: Unit, scale: u64| {
            let (held, all) = ((held.get(tres) * scale) as f64, (all.get(tres) * scale) as f64);
            (all > 0.0).then(|| (name, percent(held, all), format!("{} of {}", unit.show(held), unit.show(all))))
        };
        let count = |state: JobState| self.tally.states[state as usize];
        let out = nodes.iter().filter(|node| node.outage().is_some() || !node.status.responding).count();
        let tiles = [
            Some((
                "Running",
                count(JobState::Running).to_string(),
                format!("{} suspended", count(JobState::Suspended)),
            )),
            Some(("Pending", count(JobState::Pending).to_string(), format!("{} held", self.tally.held))),
            share("CPUs allocated", "cpu", Unit::Plain(""), 1),
            share("Memory allocated", "mem", Unit::Bytes(""), MIB),
            share("GPUs allocated", GPU, Unit::Plain(""), 1),
            Some(("Nodes", nodes.len().to_string(), format!("{out} out of service"))),
        ];
        html::tiles(tiles.into_iter().flatten())
    }

    fn node_map(&self) -> String {
        let is_many = self.nodes.nodes.len() > NAMED_NODES;
        let node = |node: &NodeView| {
            let (condition, name) = (Condition::of(node), Text(&node.config.name));
            let tone = match condition {
                Condition::Idle => "good",
                Condition::Mixed | Condition::Allocated | Condition::Completing => "busy",
                Condition::Down | Condition::Failed | Condition::Unknown => "bad",
                _ => "warn",
            };
            let (held, all) = (node.allocated.cpus, node.config.resources.cpus);
            let reason = node.status.drain.as_ref().map(|drain| format!(": {}", drain.reason));
            let remark = text(format!("{}{}", condition.name(), reason.unwrap_or(format!(", {held}/{all}"))));
            let inside = if is_many { String::new() } else { format!("<b>{name}</b><span>{remark}</span>") };
            format!(
                "<div class=\"{tone}\" style=\"--part:{}%\" title=\"{name}, {remark}\">{inside}</div>",
                100 * held.min(all) / all.max(1)
            )
        };
        let legend = [("good", "idle"), ("busy", "in use"), ("warn", "drained or reserved"), ("bad", "down")];
        let legend = legend.map(|(tone, name)| format!("<span><i class=\"{tone}\"></i>{name}</span>")).concat();
        let nodes = self.nodes.nodes.iter().map(node).join("");
        section(
            "Nodes",
            format!(
                "<div class=\"nodes{}\">{nodes}</div><div class=\"legend\">{legend}</div>",
                if is_many { " many" } else { "" }
            ),
        )
    }

    fn load(&self) -> String {
        let load = match &self.load {
            Ok(load) => load,
            Err(why) => return section("Usage over time", note(why)),
        };
        let Period(since, until) = self.period;
        let format = if until - since > 2 * 86_400 { "%b %d %H:%M" } else { "%H:%M" };
        let ticks = (0..=6).map(|place| {
            (place as f64 / 6.0, self.time(Time::from_seconds(since + (until - since) * place / 6), format))
        });
        let chart = |(tres, hours): &(Name, Vec<Load>)| {
            let each = hours.len().div_ceil(SLICES).max(1);
            let means = |figure: fn(&Load) -> u64| {
                let seconds =
                    |place: usize| (until - since - (place * each * 3600) as i64).clamp(1, each as i64 * 3600) as f64;
                hours
                    .chunks(each)
                    .enumerate()
                    .map(|(place, hours)| hours.iter().map(figure).sum::<u64>() as f64 / seconds(place))
                    .collect_vec()
            };
            let (allocated, waited, down) =
                (means(|load| load.allocated), means(|load| load.planned), means(|load| load.down + load.planned_down));
            let lines = [("allocated", &allocated), ("idle while jobs waited", &waited), ("down", &down)];
            Chart {
                title: if **tres == *GPU { "GPUs over time" } else { "CPUs over time" },
                width: if load.len() > 1 { 540.0 } else { 1100.0 },
                unit: Unit::Plain(""),
                lines: lines.into_iter().map(|(name, values)| (name.into(), &values[..])).collect(),
                given: Some(("in the cluster", &means(|load| load.reported))),
                ticks: ticks.clone().collect(),
            }
            .html()
        };
        let choices = DAYS.iter().map(|(days, name)| format!("<a href=\"?days={days}\">{name}</a>")).join(" · ");
        format!(
            "<p class=\"note\">The last {choices}</p><div class=\"charts\">{}</div>",
            load.iter().map(chart).join("")
        )
    }

    fn queue(&self) -> String {
        let row = |job: &Job| {
            let (spec, place) = (
                &job.spec,
                if job.started.is_some() { request::node_list(&job.shares) } else { job.reason.to_string() },
            );
            let time =
                if job.started.is_some() { job.run_seconds(self.now) } else { self.now.seconds_since(job.submitted) };
            let (id, cpus) = (link(job.id, job.display_id()), job.resources().cpus.to_string());
            let limit = duration::limit(job.time_limit, duration::short);
            [
                id,
                text(&spec.name),
                text(&spec.owner.user),
                text(job.partition_list()),
                html::state(job.state),
                cpus,
                duration::short(time),
                limit,
                text(place),
            ]
        };
        let headings =
            ["Job", "Name", "User", "Partition", "State", ">CPUs", ">Run or waited", ">Limit", "Nodes or reason"];
        let all: u64 = JobState::LIVE.iter().map(|state| self.tally.states[*state as usize]).sum();
        let more = all.saturating_sub(self.queue.iter().map(|job| u64::from(job.multiplicity())).sum());
        let more = if more > 0 { note(format!("squeue lists {more} more.")) } else { String::new() };
        section(
            "Queue",
            if self.queue.is_empty() {
                note("No job runs or waits.")
            } else {
                html::table(headings, self.queue.iter().map(row)) + &more
            },
        )
    }

    fn ended(&self) -> String {
        let row = |job: &JobRecord| {
            let (run, used) = (&job.run, job.totals());
            let core_us = run
                .started
                .zip(run.ended)
                .map_or(0.0, |(from, until)| (until.0 - from.0) as f64 - run.pauses.total_us as f64)
                * run.cpus as f64;
            let cpu = used.cpu_us.map(|used| percent(used as f64, core_us)).unwrap_or_default();
            let memory = used
                .memory_bytes
                .map(|used| percent(used as f64, run.memory_mb as f64 * MIB as f64))
                .unwrap_or_default();
            let (id, ended) =
                (link(job.id, job.display_id()), self.time(run.ended.unwrap_or(self.now), "%b %d %H:%M:%S"));
            [
                id,
                text(&run.name),
                text(&job.user),
                html::state(run.state),
                ended,
                run.cpus.to_string(),
                duration::short(run.elapsed_seconds(self.now)),
                cpu,
                memory,
            ]
        };
        let headings = ["Job", "Name", "User", "State", "Ended", ">CPUs", ">Elapsed", ">CPU used", ">Memory used"];
        let body = match &self.ended {
            Err(why) => note(why),
            Ok(jobs) if jobs.is_empty() => note("No job has ended in this period."),
            Ok(jobs) => html::table(headings, jobs.iter().sorted_by_key(|job| job.run.ended).rev().map(row)),
        };
        section("Latest jobs", body)
    }
}
