//! A step's usage, as `sacct` and `sstat` word it.

use itertools::Itertools;
use muster_schemas::{
    text::{duration, size},
    usage::{Metric, Spread},
};

use super::{Style, Units, accounted::Row};

#[derive(Clone, Copy, PartialEq)]
pub enum Figure {
    Max,
    MaxNode,
    MaxTask,
    Min,
    MinNode,
    MinTask,
    Ave,
    Tot,
}

/// Empty, unless the row is a step that has been measured.
fn word(row: &Row, metric: Metric, figure: Figure, amount: impl Fn(u64) -> String) -> String {
    let Some(located) = row.usage() else { return String::new() };
    let (Spread { max, min, total }, (max_node, min_node)) =
        (located.usage.spread(metric), &located.nodes[metric as usize]);
    let grain = if matches!(metric, Metric::Rss | Metric::Virtual | Metric::GpuMemory) { 1024 } else { 1 };
    match figure {
        Figure::Max => amount(max.0),
        Figure::MaxNode => max_node.clone(),
        Figure::MaxTask => max.1.to_string(),
        Figure::Min => amount(min.0),
        Figure::MinNode => min_node.clone(),
        Figure::MinTask => min.1.to_string(),
        Figure::Ave => amount(total / u64::from(located.usage.tasks.max(1)) / grain * grain),
        Figure::Tot => amount(total),
    }
}

fn amount(metric: Metric, value: u64, style: &Style) -> String {
    match metric {
        Metric::Cpu => duration::long(value / 1_000_000),
        Metric::Rss | Metric::Virtual | Metric::GpuMemory => style.bytes(value),
        Metric::Pages | Metric::Read | Metric::Written | Metric::GpuUtilization => value.to_string(),
    }
}

pub fn figure(row: &Row, style: &Style, metric: Metric, figure: Figure) -> String {
    word(row, metric, figure, |value| match (metric, style.units) {
        (Metric::Read | Metric::Written, Units::Fixed(unit)) => size::in_unit(value, unit),
        // `sstat` has bytes, and `sacct` megabytes whatever `--noconvert` says.
        (Metric::Read | Metric::Written, _) if row.pids.is_some() => style.bytes(value),
        (Metric::Read | Metric::Written, _) if value > 0 => format!("{:.2}M", value as f64 / size::MIB as f64),
        _ => amount(metric, value, style),
    })
}

fn tres(row: &Row, style: &Style, figure: Figure, metrics: &[(&str, Metric)], with_energy: bool) -> String {
    let Some(located) = row.usage() else { return String::new() };
    let energy = located
        .usage
        .joules()
        .filter(|_| with_energy && figure == Figure::Tot)
        .map(|joules| format!("energy={joules}"));
    let items = metrics
        .iter()
        .map(|(name, metric)| format!("{name}={}", word(row, *metric, figure, |value| amount(*metric, value, style))));
    items.chain(energy).sorted().join(",")
}

pub fn tres_in(row: &Row, style: &Style, figure: Figure) -> String {
    let metrics = [
        ("cpu", Metric::Cpu),
        ("fs/disk", Metric::Read),
        ("mem", Metric::Rss),
        ("pages", Metric::Pages),
        ("vmem", Metric::Virtual),
    ];
    let of_gpus = [("gres/gpumem", Metric::GpuMemory), ("gres/gpuutil", Metric::GpuUtilization)];
    let has_gpus = row.usage().is_some_and(|located| !located.usage.gpus.is_empty());
    tres(row, style, figure, &[&metrics[..], if has_gpus { &of_gpus } else { &[] }].concat(), true)
}

pub fn tres_out(row: &Row, style: &Style, figure: Figure) -> String {
    tres(row, style, figure, &[("fs/disk", Metric::Written)], false)
}

/// Slurm prints kHz with the prefixes of a plain number, so 2.6 GHz is `2.60M`.
pub fn clock(row: &Row, style: &Style) -> String {
    match row.usage().map(|located| located.usage.cpu_khz / u64::from(located.usage.tasks.max(1))) {
        None => String::new(),
        Some(0) => "0".into(),
        Some(khz) if style.units == Units::Unconverted => format!("{}K", khz / 1000),
        Some(khz) => format!("{:.2}M", khz as f64 / 1e6),
    }
}

pub fn energy(joules: Option<u64>, style: &Style) -> String {
    match joules {
        Some(joules @ 1_000_000..) if style.units != Units::Unconverted => format!("{:.2}M", joules as f64 / 1e6),
        Some(joules @ 1000..) if style.units != Units::Unconverted => format!("{:.2}K", joules as f64 / 1e3),
        _ => joules.map(|joules| joules.to_string()).unwrap_or_default(),
    }
}
