//! One job's report. It has no submit line, which can hold a script or variables.

use itertools::Itertools;
use jiff::tz::TimeZone;
use muster_schemas::{
    accounting::{JobRecord, StepRecord},
    event::PartHistory,
    text::{duration, size::MIB, timestamp},
    time::{Time, TimeLimit},
    usage::Metric,
};

use crate::{
    advice,
    chart::{self, Chart},
    curves::{Curves, MEMORY, Unit, peak},
    html::{self, Text, note, percent, section},
};

const SLICES: usize = 240;
/// Of a larger job, the busiest and the idlest are drawn.
const NODES_DRAWN: usize = 64;
const STEPS_DRAWN: usize = 300;
const STEPS_LISTED: usize = 50;
const BYTES: Unit = Unit::Bytes("");

pub struct Report<'a> {
    pub cluster: &'a str,
    pub job: &'a JobRecord,
    pub histories: &'a [PartHistory],
    pub now: Time,
    pub zone: &'a TimeZone,
    /// It is a page of the dashboard, and links back there.
    pub is_served: bool,
}

impl Report<'_> {
    pub fn page(&self) -> String {
        let (job, curves) = (self.job, Curves::of(self.job, self.histories, SLICES, self.now));
        let title = format!("Job {}: {}", job.display_id(), job.run.name);
        let cluster =
            if self.is_served { format!("<a href=\"./\">{}</a>", Text(self.cluster)) } else { note(self.cluster) };
        let mut body = format!("<header><h1>{}</h1>{}{cluster}</header>\n", Text(&title), html::state(job.run.state));
        if job.run.started.is_some() {
            body += &[self.tiles(&curves), self.charts(&curves), self.steps(&curves)].concat();
        }
        body += &format!("<div class=\"charts\">{}{}</div>", self.advice(&curves), self.facts());
        html::page(&title, "", &body)
    }

    fn tiles(&self, curves: &Curves) -> String {
        let (run, totals) = (&self.job.run, self.job.totals());
        let elapsed = run.elapsed_seconds(self.now);
        let limit = self.job.time_limit.and_then(TimeLimit::seconds);
        let of_limit = limit.map_or("no limit".into(), |limit| {
            format!("{} of {}", percent(elapsed as f64, limit as f64), duration::long(limit))
        });
        let mut tiles = vec![("Run time", duration::long(elapsed), of_limit)];
        // Until a job has ended, its samples know more than its steps do.
        let sampled = |figure: fn(&muster_schemas::usage::HistoryPoint) -> u64| {
            let points = self.histories.iter().flat_map(|part| &part.points);
            points.map(figure).reduce(u64::saturating_add).filter(|_| run.ended.is_none())
        };
        let seconds = (curves.seconds - run.pauses.total_us as f64 / 1e6).max(0.0);
        let mut busy = |name, used_us: Option<u64>, count: u64, what: &str| {
            tiles.extend(used_us.filter(|_| count > 0).map(|used| {
                let mean = used as f64 / 1e6 / seconds.max(1e-3);
                (
                    name,
                    percent(mean, count as f64),
                    format!("{} of {count} {what}, on average", Unit::Plain("").show(mean)),
                )
            }));
        };
        busy("CPU efficiency", sampled(|point| point.cpu_us).or(totals.cpu_us), run.cpus, "CPUs");
        busy("GPU efficiency", totals.gpu_us, run.gpus, "GPUs");
        let (highest, given) = (
            peak(&curves.total(MEMORY)).max(totals.memory_bytes.unwrap_or(0) as f64),
            run.memory_mb as f64 * MIB as f64,
        );
        tiles.extend((highest > 0.0).then(|| {
            (
                "Memory efficiency",
                percent(highest, given),
                format!("at most {} of {}", BYTES.show(highest), BYTES.show(given)),
            )
        }));
        tiles.extend(
            totals
                .joules
                .map(|joules| ("Energy", Unit::Plain(" Wh").show(joules as f64 / 3600.0), format!("{joules} J"))),
        );
        html::tiles(tiles)
    }

    fn charts(&self, curves: &Curves) -> String {
        if curves.nodes.is_empty() {
            return section(
                "Usage over time",
                note("There are no samples: the job has just begun, ran no step, or was imported or purged."),
            );
        }
        let chart = |(place, series): (usize, &crate::curves::Series)| {
            let mut lines = curves.nodes.iter().map(|(node, own)| (node.to_string(), &own[place][..])).collect_vec();
            if lines.len() > NODES_DRAWN {
                lines.sort_by_cached_key(|(_, values)| std::cmp::Reverse((values.iter().sum::<f64>() * 1e3) as u128));
                lines.drain(NODES_DRAWN / 2..curves.nodes.len() - NODES_DRAWN / 2);
            }
            let each = [(series.given)(&self.job.run) / f64::from(self.job.run.nodes.max(1))];
            let name = format!(
                "requested: {}{}",
                series.unit.show(each[0]),
                if self.job.run.nodes > 1 { " a node, on average" } else { "" }
            );
            let given = (each[0] > 0.0).then_some((&*name, &each[..]));
            Chart {
                title: series.name,
                width: 540.0,
                unit: series.unit,
                lines,
                given,
                ticks: chart::elapsed_ticks(curves.seconds),
            }
            .html()
        };
        format!("<div class=\"charts\">{}</div>", curves.series().map(chart).join(""))
    }

    fn steps(&self, curves: &Curves) -> String {
        let (steps, started) = (&self.job.steps, self.job.run.started.unwrap_or_default());
        if steps.is_empty() {
            return String::new();
        }
        let part =
            |time: Option<Time>| (time.unwrap_or(self.now).since(started).as_secs_f64() / curves.seconds).min(1.0);
        let elapsed = |step: &StepRecord| duration::long(step.run.elapsed_seconds(self.now));
        let bar = |step: &StepRecord| {
            let name = if step.run.name == step.id.to_string() {
                step.run.name.clone()
            } else {
                format!("{} {}", step.id, step.run.name)
            };
            let remark = format!("{name}: {}, {}", step.run.state.name(), elapsed(step));
            (name, part(step.run.started), part(step.run.ended), html::tone(step.run.state), remark)
        };
        let row = |step: &StepRecord| {
            let used = |metric, show: fn(u64) -> String| {
                step.usage.as_ref().map(|own| show(own.usage.spread(metric).total)).unwrap_or_default()
            };
            let (run, text) = (&step.run, |text: &str| Text(text).to_string());
            let (cpu, memory) =
                (used(Metric::Cpu, duration::precise), used(Metric::Rss, |bytes| BYTES.show(bytes as f64)));
            [
                step.id.to_string(),
                text(&run.name),
                html::state(run.state),
                run.exit.to_string(),
                text(&run.node_list),
                step.tasks.to_string(),
                elapsed(step),
                cpu,
                memory,
            ]
        };
        let timeline = chart::timeline(
            "Steps",
            &steps.iter().take(STEPS_DRAWN).map(bar).collect_vec(),
            &chart::elapsed_ticks(curves.seconds),
        );
        let headings = ["Step", "Name", "State", "Exit", "Nodes", ">Tasks", ">Elapsed", ">CPU time", ">Peak memory"];
        let more = (steps.len() > STEPS_LISTED)
            .then(|| note(format!("These are the first of {} steps; sacct lists them all.", steps.len())));
        section(
            "Steps",
            timeline + &html::table(headings, steps.iter().take(STEPS_LISTED).map(row)) + &more.unwrap_or_default(),
        )
    }

    fn advice(&self, curves: &Curves) -> String {
        let options = self.job.run.started.map(|_| advice::options(self.job, curves, self.now)).unwrap_or_default();
        if options.is_empty() {
            return section("Next time", note("There is nothing to go by until the job has run."));
        }
        let lines = options.iter().map(|(option, _)| format!("#SBATCH {option}")).join("\n");
        let reasons = options.iter().map(|(_, why)| format!("<li>{}</li>", Text(why))).join("");
        let is_whole = self.job.run.state == muster_schemas::job::JobState::Completed;
        let caution =
            if is_whole { String::new() } else { note("This run has not completed, so a whole one may need more.") };
        section("Next time", format!("<pre>{lines}</pre><ul>{reasons}</ul>{caution}"))
    }

    fn facts(&self) -> String {
        let (job, run) = (self.job, &self.job.run);
        let time = |time: Option<Time>| {
            time.map(|time| timestamp::zoned(time, self.zone).strftime("%Y-%m-%d %H:%M:%S %Z").to_string())
        };
        let size = |nodes: u32, cpus: u64, memory_mb: u64, gres: &str| {
            let memory = (memory_mb > 0).then(|| format!("memory {}", BYTES.show(memory_mb as f64 * MIB as f64)));
            let parts =
                [(nodes > 0).then(|| format!("nodes {nodes}")), (cpus > 0).then(|| format!("CPUs {cpus}")), memory];
            parts.into_iter().flatten().chain(gres.split_terminator(',').map(String::from)).join(", ")
        };
        let facts = [
            ("Outcome", run.state.is_final().then(|| job.cause()).filter(|_| job.origin == 0).unwrap_or_default()),
            ("User", job.user.clone()),
            ("Account", job.account.clone()),
            ("Partition", job.partition.clone()),
            ("QOS", job.qos.clone()),
            ("Requested", size(job.requested_nodes, job.requested_cpus, job.requested_memory_mb, &job.requested_gres)),
            ("Given", size(run.nodes, run.cpus, run.memory_mb, &run.gres)),
            ("Nodes", run.node_list.clone()),
            ("Submitted", time(Some(job.submitted)).unwrap_or_default()),
            ("Started", time(run.started).unwrap_or_default()),
            ("Ended", time(run.ended).unwrap_or_default()),
            ("Restarts", if job.attempt > 0 { job.attempt.to_string() } else { String::new() }),
        ];
        let known = facts.iter().filter(|(_, value)| !value.is_empty());
        section(
            "The job",
            format!(
                "<dl>{}</dl>",
                known.map(|(name, value)| format!("<dt>{name}</dt><dd>{}</dd>", Text(value))).join("")
            ),
        )
    }
}
