//! What to ask for next time.

use muster_schemas::{
    accounting::JobRecord,
    ids::StepId,
    job::JobState,
    text::{duration, size},
    time::{Time, TimeLimit},
    usage::Metric,
};

use crate::curves::{CPUS, Curves, GPUS, MEMORY, Unit, peak};

const TIME_MARGIN: f64 = 1.25;
const MEMORY_MARGIN: f64 = 1.2;
const SHORTEST_LIMIT_SECONDS: u64 = 300;
/// Less than this part of a CPU or GPU is not worth a whole one.
const SLACK: f64 = 0.15;

/// Each option with its reason.
pub fn options(job: &JobRecord, curves: &Curves, now: Time) -> Vec<(String, String)> {
    let (run, totals) = (&job.run, job.totals());
    let (nodes, elapsed) = (u64::from(run.nodes.max(1)), run.elapsed_seconds(now));
    let whole = |used: f64| ((used - SLACK).ceil() as u64).max(1);
    // The busiest tenth of the run does not count, since a short burst can take a little longer.
    let sustained = |series: usize, used_us: Option<u64>| {
        let mut values = curves.total(series);
        values.sort_by(f64::total_cmp);
        let mean = used_us.map(|used| used as f64 / 1e6 / elapsed.max(1) as f64);
        values.get(values.len() * 9 / 10).copied().into_iter().chain(mean).reduce(f64::max)
    };
    let mut options = Vec::new();

    let limit = job.time_limit.and_then(TimeLimit::seconds).unwrap_or(elapsed);
    let (seconds, why) = match run.state {
        JobState::Timeout => (2 * limit.max(elapsed), "It ran out of time, so this is twice as much.".into()),
        JobState::Completed => (
            (elapsed as f64 * TIME_MARGIN) as u64,
            format!("It ran for {}, and this is at least a quarter more.", duration::long(elapsed)),
        ),
        _ => (limit.max(elapsed), "It did not run to its end, so the time stays as it was.".into()),
    };
    if job.time_limit.and_then(TimeLimit::seconds).is_some()
        || matches!(run.state, JobState::Completed | JobState::Timeout)
    {
        options
            .push((format!("--time={}", duration::long(seconds.max(1).next_multiple_of(SHORTEST_LIMIT_SECONDS))), why));
    }

    let is_sampled = !curves.nodes.is_empty() && run.state.is_final();
    let used_nodes = if is_sampled { (curves.nodes.len() as u64).min(nodes) } else { nodes };
    if nodes > 1 {
        options.push((format!("--nodes={used_nodes}"), format!("Its steps ran on {used_nodes} of its {nodes} nodes.")));
    }
    if let Some(busy) = sustained(CPUS, totals.cpu_us) {
        let numbered = job.steps.iter().filter(|step| matches!(step.id, StepId::Number(_)));
        let tasks = numbered.map(|step| u64::from(step.tasks)).fold(used_nodes, u64::max);
        let each = whole(busy / tasks as f64).min((run.cpus / tasks).max(1));
        options.push((
            format!("--ntasks={tasks}"),
            "That is the size of its largest step, and at least one task a node.".into(),
        ));
        options.push((
            format!("--cpus-per-task={each}"),
            format!("It kept {} of its {} CPUs busy.", Unit::Plain("").show(busy), run.cpus),
        ));
    }

    // The kernel's peaks catch what falls between two samples.
    let of_steps = job.steps.iter().filter_map(|step| {
        let spread = step.usage.as_ref()?.usage.spread(Metric::Rss);
        Some((spread.total / u64::from(step.run.nodes.max(1))).max(spread.max.0) as f64)
    });
    let of_nodes = curves.nodes.values().map(|own| peak(&own[MEMORY]));
    let highest = of_steps.chain(of_nodes).reduce(f64::max).or(totals.memory_bytes.map(|bytes| (bytes / nodes) as f64));
    let memory = match (run.state, highest) {
        _ if run.state == JobState::OutOfMemory
            || job.steps.iter().any(|step| step.run.state == JobState::OutOfMemory) =>
        {
            Some((2 * run.memory_mb / nodes, "It ran out of memory, so this is twice as much.".into()))
        }
        (_, Some(bytes)) => Some((
            (bytes * MEMORY_MARGIN) as u64 / size::MIB + 1,
            format!("It used at most {} on a node, and this is at least a fifth more.", Unit::Bytes("").show(bytes)),
        )),
        _ => None,
    };
    if let Some((megabytes, why)) = memory.filter(|(megabytes, _)| *megabytes > 0) {
        let rounded = megabytes.next_multiple_of(if megabytes > 4096 { 1024 } else { 128 });
        options.push((
            if rounded % 1024 == 0 { format!("--mem={}G", rounded / 1024) } else { format!("--mem={rounded}M") },
            why,
        ));
    }

    if let Some(busy) = sustained(GPUS, totals.gpu_us).filter(|_| run.gpus > 0 && totals.gpu_us.is_some()) {
        // A GPU that works a little is needed all the same.
        let each = muster_schemas::accounting::StepRecord::gpus(&job.steps);
        let idle = each.iter().filter(|gpu| gpu.busy_us * 100 < gpu.watched_us).count() as u64;
        let why = format!("It kept {} of its {} GPUs busy, and {idle} sat idle.", Unit::Plain("").show(busy), run.gpus);
        options.push((format!("--gpus={}", run.gpus.saturating_sub(idle)), why));
    }
    options
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::curves::tests::job_with;

    #[test]
    fn the_advice_follows_what_was_used_and_how_it_ended() {
        let (mut job, parts) = job_with(&[("n1", 0, 100, 2.9, 1000)]);
        let advice = |job: &JobRecord| {
            options(job, &Curves::of(job, &parts, 20, Time(0)), Time(0)).into_iter().map(|(option, _)| option).join(" ")
        };
        assert_eq!(advice(&job), "--time=00:05:00 --nodes=1 --ntasks=1 --cpus-per-task=3 --mem=1280M");
        (job.run.state, job.time_limit) = (JobState::OutOfMemory, Some(TimeLimit::Seconds(3600)));
        assert_eq!(advice(&job), "--time=01:00:00 --nodes=1 --ntasks=1 --cpus-per-task=3 --mem=16G");
        job.run.state = JobState::Timeout;
        assert!(advice(&job).starts_with("--time=02:00:00"));
    }
}
