//! `muster simulate`: replays a trace in the Standard Workload Format.
//! It is a program of its own, because the scheduler would slow the start of every command.

use std::{
    fs::File,
    io::{BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster::{configure, say};
use muster_scheduler::simulator::{self, Arrival};
use muster_schemas::{
    limits,
    text::{saved_text, swf},
};

const MAX_BYTES: u64 = 2 << 30;
const MAX_PROCESSORS: u64 = 1 << 24;
/// A shorter run counts as this long, so that tiny jobs do not make up the mean.
const SLOWDOWN_BOUND_SECONDS: u64 = 10;

/// Replay a log of jobs through the scheduler in virtual time
#[derive(clap::Parser)]
#[command(name = "muster simulate", bin_name = "muster simulate")]
struct Simulation {
    /// A log in the Standard Workload Format
    trace: PathBuf,
    /// Change a key of a new cluster's slurm.conf
    #[arg(long, value_name = "KEY=VALUE", num_args = 1..)]
    set: Vec<String>,
    /// Write the jobs that ran here, each with its simulated wait in field 3
    #[arg(long, value_name = "RESULT.swf")]
    out: Option<PathBuf>,
}

struct Trace<'a> {
    header: Vec<&'a str>,
    processors: u64,
    /// In order of submission, each with its line.
    jobs: Vec<(Arrival, &'a str)>,
    skipped: usize,
}

fn arrival(line: &str) -> Result<Arrival> {
    let numbers = swf::numbers(line)?.map(|value| value.ceil() as i64);
    let first_positive =
        |places: &[usize]| places.iter().map(|place| numbers[place - 1]).find(|value| *value > 0).unwrap_or(0) as u64;
    let limit_seconds = first_positive(&[9, 4]).min(limits::TIME_LIMIT_SECONDS);
    ensure!(first_positive(&[4]) <= limits::TIME_LIMIT_SECONDS, "the run time is more than 100 years");
    ensure!(numbers[1] >= 0, "the time of submission is negative");
    Ok(Arrival {
        submitted: numbers[1],
        run_seconds: first_positive(&[4]).min(limit_seconds),
        limit_seconds,
        cpus: first_positive(&[8, 5]),
        user: numbers[11],
        group: numbers[12],
    })
}

fn parse(text: &str) -> Result<Trace<'_>> {
    let (mut header, mut jobs) = (Vec::new(), Vec::new());
    for (line, number) in text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty()) {
        match line.starts_with(';') {
            true => header.push(line),
            false => jobs.push((arrival(line).with_context(|| format!("line {number}"))?, line)),
        }
    }
    let stated = |key: &str| header.iter().find_map(|line| swf::stated(line, key))?.parse().ok();
    let processors =
        stated("MaxProcs").or_else(|| stated("MaxNodes")).filter(|count| (1..=MAX_PROCESSORS).contains(count));
    let processors = processors
        .with_context(|| format!("no line \"; MaxProcs: N\" gives the machine's size, from 1 to {MAX_PROCESSORS}"))?;
    let read = jobs.len();
    jobs.retain(|(job, _)| job.run_seconds > 0 && (1..=processors).contains(&job.cpus));
    jobs.sort_by_key(|(job, _)| job.submitted);
    ensure!(!jobs.is_empty(), "there is no job with a run time and a size that fits the machine");
    Ok(Trace { header, processors, skipped: read - jobs.len(), jobs })
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than {} GiB", MAX_BYTES >> 30);
    ensure!(!bytes.contains(&0), "it is not text: if it is compressed, unpack it first");
    Ok(saved_text(&bytes))
}

fn write(path: &Path, header: &[&str], waits: impl Iterator<Item = (impl AsRef<str>, u64)>) -> std::io::Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    header.iter().try_for_each(|line| writeln!(out, "{line}"))?;
    for (line, wait) in waits {
        let mut rest = swf::fields(line.as_ref());
        let before = rest.by_ref().take(2).join(" ");
        writeln!(out, "{before} {wait} {}", rest.skip(1).format(" "))?;
    }
    out.flush()
}

fn main() -> std::process::ExitCode {
    muster::failure::exit_code("muster", run(clap::Parser::parse()).map(|()| 0))
}

fn run(Simulation { trace: path, set, out }: Simulation) -> Result<()> {
    let (config, unreadable) = (configure::for_simulation(set)?, || format!("cannot read {}", path.display()));
    let is_trace =
        |out: &PathBuf| out.canonicalize().is_ok_and(|out| path.canonicalize().is_ok_and(|trace| trace == out));
    ensure!(!out.as_ref().is_some_and(is_trace), "--out would overwrite the trace");
    let text = read(&path).with_context(unreadable)?;
    let Trace { header, processors, jobs, skipped } = parse(&text).with_context(unreadable)?;
    let (jobs, lines): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
    let bar = muster::progress::bar(jobs.len());
    let starts = simulator::replay(config, processors, &jobs, |done| bar.set_position(done as u64))?;
    drop(bar);
    let ran = jobs
        .iter()
        .zip(lines)
        .zip(starts)
        .filter_map(|((job, line), start)| Some((job, line, (start? - job.submitted) as u64)))
        .collect_vec();
    ensure!(!ran.is_empty(), "no job can run under these settings");
    (ran.len() < jobs.len())
        .then(|| say!("muster: warning: {} jobs cannot run under these settings", jobs.len() - ran.len()));
    if let Some(out) = out {
        write(&out, &header, ran.iter().map(|(_, line, wait)| (line, *wait)))
            .with_context(|| format!("cannot write {}", out.display()))?;
    }
    let sum = |of: fn(&Arrival, u64) -> f64| ran.iter().map(|(job, _, wait)| of(job, *wait)).sum::<f64>();
    let waits = ran.iter().map(|(.., wait)| *wait).sorted().collect_vec();
    let (count, rank) = (ran.len(), |percent: usize| waits[(waits.len() * percent).div_ceil(100) - 1]);
    let slowdown = sum(|job, wait| {
        ((wait + job.run_seconds) as f64 / job.run_seconds.max(SLOWDOWN_BOUND_SECONDS) as f64).max(1.0)
    });
    let last_end = ran.iter().map(|(job, _, wait)| job.submitted + (wait + job.run_seconds) as i64).max().unwrap_or(0);
    let used = sum(|job, _| job.cpus as f64 * job.run_seconds as f64)
        / (processors as f64 * (last_end - jobs[0].submitted) as f64);
    Ok(writeln!(
        std::io::stdout(),
        "jobs: {count}\nskipped: {skipped}\nmean wait: {:.0} s\nmedian wait: {} s\n95th percentile wait: {} s\nlongest wait: {} s\n\
         mean bounded slowdown: {:.2}\nutilisation: {:.1}%",
        sum(|_, wait| wait as f64) / count as f64,
        rank(50),
        rank(95),
        rank(100),
        slowdown / count as f64,
        100.0 * used
    )?)
}
