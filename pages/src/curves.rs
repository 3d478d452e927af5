//! What a job used over time on each node, from the histories of its steps.

use std::collections::BTreeMap;

use itertools::Itertools;
use muster_schemas::{
    accounting::{JobRecord, Run},
    event::PartHistory,
    ids::{Name, StepId},
    text::size::{MIB, UNITS},
    time::Time,
    usage::HistoryPoint,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Plain(&'static str),
    Bytes(&'static str),
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        let short = |value: f64| {
            let text = format!("{value:.*}", if value < 10.0 { 2 } else { usize::from(value < 100.0) });
            if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
        };
        match self {
            Self::Plain(suffix) => short(value) + suffix,
            Self::Bytes(suffix) => {
                let unit = ((value as u64).max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
                let prefix = if unit == 0 { String::new() } else { format!("{}i", UNITS[unit]) };
                format!("{} {prefix}B{suffix}", short(value / (1u64 << (10 * unit)) as f64))
            }
        }
    }
}

pub struct Series {
    pub name: &'static str,
    pub unit: Unit,
    /// A level, whose peak is kept; otherwise a sum over the point's interval, which is shown as a rate.
    is_level: bool,
    of: fn(&HistoryPoint) -> f64,
    /// How much of it the whole job was given. Zero: it is not given out.
    pub given: fn(&Run) -> f64,
    is_of_gpus: bool,
}

const fn rate(name: &'static str, unit: Unit, of: fn(&HistoryPoint) -> f64) -> Series {
    Series { name, unit, is_level: false, of, given: |_| 0.0, is_of_gpus: false }
}

pub const CPUS: usize = 0;
pub const MEMORY: usize = 1;
pub const GPUS: usize = 4;
pub static SERIES: [Series; 7] = [
    Series { given: |run| run.cpus as f64, ..rate("CPUs busy", Unit::Plain(""), |point| point.cpu_us as f64 / 1e6) },
    Series {
        is_level: true,
        given: |run| run.memory_mb as f64 * MIB as f64,
        ..rate("Memory", Unit::Bytes(""), |point| point.peak_rss_bytes as f64)
    },
    rate("Read", Unit::Bytes("/s"), |point| point.read_bytes as f64),
    rate("Written", Unit::Bytes("/s"), |point| point.written_bytes as f64),
    Series {
        is_of_gpus: true,
        given: |run| run.gpus as f64,
        ..rate("GPUs busy", Unit::Plain(""), |point| point.gpu_us as f64 / 1e6)
    },
    Series {
        is_of_gpus: true,
        is_level: true,
        ..rate("GPU memory", Unit::Bytes(""), |point| point.peak_gpu_bytes as f64)
    },
    Series { is_of_gpus: true, ..rate("GPU power", Unit::Plain(" W"), |point| point.gpu_millijoules as f64 / 1e3) },
];

/// Over a shorter time, the kernel's counts are too coarse to give a rate.
const SHORTEST_US: i64 = 50_000;

pub struct Curves {
    pub seconds: f64,
    /// For each node and each of [`SERIES`], a value for each of the equal slices of the job's time.
    pub nodes: BTreeMap<Name, Vec<Vec<f64>>>,
    has_gpus: bool,
}

impl Curves {
    pub fn of(job: &JobRecord, parts: &[PartHistory], slices: usize, now: Time) -> Self {
        let started = job.run.started.unwrap_or(now);
        let latest = parts.iter().filter_map(|part| part.points.last()).map(|point| point.until).max();
        let span = (job.run.ended.or(latest).unwrap_or(now).0 - started.0).max(1);
        let starts: BTreeMap<StepId, Time> =
            job.steps.iter().filter_map(|step| Some((step.id, step.run.started?))).collect();
        let of_node = |(node, parts): (Name, Vec<&PartHistory>)| {
            let intervals = parts.iter().flat_map(|part| {
                let first = starts.get(&part.key.step).copied().unwrap_or(started);
                let ends = [first].into_iter().chain(part.points.iter().map(|point| point.until));
                // A node's clock may differ from the scheduler's.
                let offsets = ends.map(move |time| (time.0 - started.0).clamp(0, span)).tuple_windows();
                offsets
                    .zip(&part.points)
                    .map(move |((from, until), point)| (from, until, part.key.step == StepId::Batch, point))
            });
            let intervals = intervals.collect_vec();
            (node, SERIES.iter().map(|series| slice(series, &intervals, span, slices)).collect())
        };
        let by_node = parts.iter().filter(|part| !part.points.is_empty()).into_group_map_by(|part| part.node.clone());
        Self {
            seconds: span as f64 / 1e6,
            nodes: by_node.into_iter().map(of_node).collect(),
            has_gpus: job.run.gpus > 0,
        }
    }

    /// Those that the job could have used, each after its place in [`SERIES`].
    pub fn series(&self) -> impl Iterator<Item = (usize, &'static Series)> {
        SERIES.iter().enumerate().filter(|(_, series)| !self.nodes.is_empty() && (self.has_gpus || !series.is_of_gpus))
    }

    /// Of all nodes together.
    pub fn total(&self, series: usize) -> Vec<f64> {
        let sum = |sums: Vec<f64>, more: Vec<f64>| sums.iter().zip(more).map(|(sum, more)| sum + more).collect();
        self.nodes.values().map(|own| own[series].clone()).reduce(sum).unwrap_or_default()
    }

    /// A line for each series: its name, its curve against what the job was given, and its peak.
    pub fn sparklines(&self, run: &Run) -> Vec<String> {
        let line = |(place, series): (usize, &Series)| {
            let (values, given) = (self.total(place), (series.given)(run));
            let top = peak(&values).max(given).max(f64::MIN_POSITIVE);
            let bars: String = values.iter().map(|value| BARS[(value / top * 7.0).round() as usize]).collect();
            let of = if given > 0.0 { format!(" of {}", series.unit.show(given)) } else { String::new() };
            format!("{:<10} {bars} peak {}{of}", series.name, series.unit.show(peak(&values)))
        };
        self.series().map(line).collect()
    }
}

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn peak(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

/// Steps that run side by side add up, and those that follow each other do not, however short they are.
fn slice(series: &Series, intervals: &[(i64, i64, bool, &HistoryPoint)], span: i64, slices: usize) -> Vec<f64> {
    let mut changes = Vec::with_capacity(2 * intervals.len());
    for &(from, until, is_batch, point) in intervals {
        let shortest = if series.is_level { 1 } else { SHORTEST_US.min(span) };
        let from = from.min(until - shortest).max(0);
        let until = until.max(from + shortest);
        let value = (series.of)(point) / if series.is_level { 1.0 } else { (until - from) as f64 / 1e6 };
        changes.extend([(from, is_batch, value), (until, is_batch, -value)]);
    }
    changes.sort_by_key(|(time, ..)| *time);
    let (mut values, mut levels, width) = (vec![0.0; slices], [0.0f64; 2], span as f64 / slices as f64);
    for (&(from, is_batch, change), &(until, ..)) in changes.iter().tuple_windows() {
        levels[usize::from(is_batch)] += change;
        // A batch script watches its GPUs while the other steps use them.
        let level = if series.is_of_gpus { levels[0].max(levels[1]) } else { levels[0] + levels[1] };
        let (from, until) = (from as f64 / width, until as f64 / width);
        // What rounding leaves of a step that has ended is nothing.
        for place in (from as usize..slices.min(until.ceil() as usize)).filter(|_| from < until && level > 1e-4) {
            let share = until.min(place as f64 + 1.0) - from.max(place as f64);
            values[place] = if series.is_level { level.max(values[place]) } else { values[place] + level * share };
        }
    }
    values
}

#[cfg(test)]
pub(crate) mod tests {
    use muster_schemas::{accounting::StepRecord, ids::StepKey};

    use super::*;

    /// A job of 100 s on two nodes. Each step is its node, its seconds from and until, its CPUs and its MiB.
    pub fn job_with(steps: &[(&str, i64, i64, f64, u64)]) -> (JobRecord, Vec<PartHistory>) {
        let at = |seconds| Some(Time::from_seconds(1000 + seconds));
        let state = muster_schemas::job::JobState::Completed;
        let run =
            Run { started: at(0), ended: at(100), nodes: 2, cpus: 16, memory_mb: 16_000, state, ..Run::default() };
        let (mut job, mut parts) = (JobRecord { run, ..JobRecord::default() }, Vec::new());
        for (number, &(node, from, until, cpus, megabytes)) in (0..).zip(steps) {
            let (step, cpu_us) = (StepId::Number(number), (cpus * 1e6) as u64 * (until - from) as u64);
            job.steps.push(StepRecord {
                id: step,
                tasks: 1,
                run: Run { started: at(from), ..Run::default() },
                usage: None,
            });
            let point = HistoryPoint {
                until: at(until).unwrap(),
                cpu_us,
                peak_rss_bytes: megabytes * MIB,
                ..HistoryPoint::default()
            };
            parts.push(PartHistory {
                key: StepKey { job: job.id, attempt: 0, step },
                node: node.into(),
                points: vec![point],
            });
        }
        (job, parts)
    }

    #[test]
    fn steps_add_up_only_while_they_run_together() {
        let (job, parts) = job_with(&[
            ("n1", 0, 10, 2.0, 100),
            ("n1", 10, 50, 1.0, 300),
            ("n1", 25, 50, 1.0, 50),
            ("n2", 75, 100, 4.0, 1),
        ]);
        let curves = Curves::of(&job, &parts, 4, Time(0));
        let rounded = |values: Vec<f64>| values.iter().map(|value| (value * 1e6).round() / 1e6).collect_vec();
        assert_eq!(rounded(curves.total(CPUS)), [1.4, 2.0, 0.0, 4.0]);
        assert_eq!(curves.nodes["n1"][MEMORY], [300.0, 350.0, 0.0, 0.0].map(|megabytes| megabytes * MIB as f64));
        assert_eq!(curves.sparklines(&job.run)[CPUS], "CPUs busy  ▂▂▁▃ peak 4 of 16");
    }
}
