//! `seff`: how much of what a job was given it used.

use std::{
    ffi::OsString,
    io::{IsTerminal, Write},
};

use anyhow::{Result, bail, ensure};
use muster::{failure::verbatim, locate, options::Command};
use muster_pages::curves::Curves;
use muster_schemas::{
    accounting::{JobRecord, StepRecord},
    api::accounting::QueryJobs,
    ids::Selector,
    job::JobState,
    text::{duration, size},
    time::Time,
    usage::GpuUsage,
};

/// A GPU that worked for less of its time sat idle.
const IDLE_PERCENT: u64 = 1;

const SPARKLINE_WIDTH: usize = 40;

static SEFF: Command<()> = Command::new("seff", "job_id", &[], "d,debug");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let ((), operands) = SEFF.read(arguments)?;
    let [id] = &operands[..] else { bail!("give one job id") };
    let selector: Selector = id.parse()?;
    ensure!(selector.step.is_none(), "give a job, not a step");
    let mut client = locate::connect()?;
    let records = muster::sites::records(&mut client, &QueryJobs::about(&selector))?;
    let job = records.find(&selector).ok_or_else(|| verbatim(2, "Job not found."))?;
    let mut lines = describe(job, &records.cluster);
    if std::io::stdout().is_terminal() {
        let curves =
            Curves::of(job, &crate::analytics::report::histories(&mut client, job)?, SPARKLINE_WIDTH, Time::now());
        lines.extend((!curves.nodes.is_empty()).then(String::new).into_iter().chain(curves.sparklines(&job.run)));
    }
    writeln!(std::io::stdout(), "{}", lines.join("\n"))?;
    Ok(0)
}

fn bytes(amount: u64) -> String {
    let unit = (amount.max(1).ilog2() as usize / 10).clamp(2, size::UNITS.len() - 1);
    format!("{:.2} {}B", amount as f64 / (1u64 << (10 * unit)) as f64, size::UNITS[unit])
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.2}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

fn describe(job: &JobRecord, cluster: &str) -> Vec<String> {
    let (run, now) = (&job.run, Time::now());
    let mut lines = vec![format!("Job ID: {}", job.id)];
    lines.extend((!job.array_id.is_empty()).then(|| format!("Array Job ID: {}", job.array_id)));
    let exit = if run.state.is_final() { format!(" (exit code {})", run.exit.code) } else { String::new() };
    lines.extend([
        format!("Cluster: {cluster}"),
        format!("User/Group: {}/{}", job.user, job.group),
        format!("State: {}{exit}", run.state.name()),
    ]);
    let Some(started) = run.started else {
        return [lines, vec![format!("Efficiency not available for jobs that have not started.")]].concat();
    };
    match run.cpus {
        1 => lines.push("Cores: 1".into()),
        cpus => lines.extend([
            format!("Nodes: {}", run.nodes),
            format!("Cores per node: {}", cpus / u64::from(run.nodes.max(1))),
        ]),
    }
    // Exact times, so that a job of a second or two is not said to have used more than it had.
    let core_us = run.ended.unwrap_or(now).since(started).as_micros() as f64 * run.cpus as f64;
    let totals = job.totals();
    let (cpu_us, peak) = (totals.cpu_us.unwrap_or(0), totals.memory_bytes.unwrap_or(0));
    let (given, elapsed) = (run.memory_mb * size::MIB, run.elapsed_seconds(now));
    lines.extend([
        format!("CPU Utilized: {}", duration::long(cpu_us / 1_000_000)),
        format!(
            "CPU Efficiency: {} of {} core-walltime",
            percent(cpu_us as f64, core_us),
            duration::long(elapsed * run.cpus)
        ),
        format!("Job Wall-clock time: {}", duration::long(elapsed)),
        format!("Memory Utilized: {}", bytes(peak)),
        format!(
            "Memory Efficiency: {} of {} ({}/node)",
            percent(peak as f64, given as f64),
            bytes(given),
            bytes(given / u64::from(run.nodes.max(1)))
        ),
    ]);
    lines.extend(describe_gpus(job));
    lines.extend(
        StepRecord::joules(&job.steps)
            .map(|joules| format!("Energy Consumed: {joules} J ({:.2} Wh)", joules as f64 / 3600.0)),
    );
    lines.extend(
        (run.state == JobState::Running)
            .then(|| "WARNING: the job is still running, and only its ended steps are counted.".into()),
    );
    lines
}

fn describe_gpus(job: &JobRecord) -> Vec<String> {
    let gpus = StepRecord::gpus(&job.steps);
    let name = |gpu: &GpuUsage| format!("GPU {} on {}", gpu.index, gpu.node);
    let each = gpus.iter().map(|gpu| {
        let energy = gpu
            .millijoules
            .map(|all| format!(", {:.0} W, {} J", all as f64 * 1e3 / gpu.watched_us.max(1) as f64, all / 1000));
        format!(
            "{}: {} busy, {} of {}, {:.0} MHz{}",
            name(gpu),
            percent(gpu.busy_us as f64, gpu.watched_us as f64),
            bytes(gpu.peak_bytes),
            bytes(gpu.size_bytes),
            gpu.graphics_mhz,
            energy.unwrap_or_default()
        )
    });
    let (busy, watched) =
        gpus.iter().fold((0, 0), |(busy, watched), gpu| (busy + gpu.busy_us, watched + gpu.watched_us));
    let whole = (watched > 0).then(|| format!("GPU Efficiency: {}", percent(busy as f64, watched as f64)));
    let idle = gpus.iter().filter(|gpu| gpu.busy_us * 100 < gpu.watched_us * IDLE_PERCENT);
    let warnings = idle.map(|gpu| format!("WARNING: {} sat idle.", name(gpu)));
    let count = (job.run.gpus > 0).then(|| format!("GPUs: {}", job.run.gpus));
    count.into_iter().chain(whole).chain(each).chain(warnings).collect()
}
