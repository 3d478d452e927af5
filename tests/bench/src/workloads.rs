//! The workloads that use only Slurm's commands.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::{
    Figures, Workload,
    rig::{Rig, repeat, same_once},
};

pub const ALL: &[Workload] = &[
    ("srun", srun),
    ("steps", steps),
    ("chain", chain),
    ("stream", stream),
    ("submit", submit),
    ("jobs", jobs),
    ("array", array),
    ("queue", queue),
];

const SBATCH: &str = "sbatch --parsable -J $NAME -t 30 -o /dev/null";
const SUBMITTERS: usize = 4;

fn srun(rig: &mut Rig) -> Result<Figures> {
    let runs = rig.size(21);
    let time = |nodes: usize| {
        let command = ["srun", "-J", &rig.name, &format!("-N{nodes}"), "printenv", "SLURMD_NODENAME"];
        rig.median_ms(runs, &command, |names| {
            rig.drain().map(|()| names.lines().count() == nodes && same_once(names.lines(), names.lines()))
        })
    };
    let figures = vec![("one_node", time(1)?, "ms"), ("four_nodes", time(4)?, "ms")];
    rig.accounted(2 * runs, "COMPLETED")?;
    Ok(figures)
}

fn steps(rig: &mut Rig) -> Result<Figures> {
    let count = rig.size(150);
    let rate = |parallel| {
        let script = format!(
            "date +%s.%N; {}; date +%s.%N",
            repeat(count, parallel, "srun --exact -N1 -n1 printenv SLURM_STEP_ID")
        );
        let (_, output) =
            rig.run(&["salloc", "-J", &rig.name, "-N4", "-n16", "--mem-per-cpu=100", "sh", "-c", &script])?;
        let [begun, ids @ .., ended] = &output.lines().collect::<Vec<_>>()[..] else {
            anyhow::bail!("the steps printed nothing")
        };
        ensure!(
            ids.len() == count && same_once(ids.iter().copied(), ids.iter().copied()),
            "{} of {count} steps ran",
            ids.len()
        );
        Ok(count as f64 / (ended.parse::<f64>()? - begun.parse::<f64>()?))
    };
    Ok(vec![("one_at_a_time", rate(1)?, "steps/s"), ("eight_at_a_time", rate(8)?, "steps/s")])
}

fn chain(rig: &mut Rig) -> Result<Figures> {
    let (links, wrap) = (rig.size(10), "--wrap 'echo $SLURM_JOB_ID $(date +%s.%N) >>ran'");
    let submit = format!(
        "first=$({SBATCH} -H {wrap}); id=$first; for i in $(seq {links}); do id=$({SBATCH} -d afterok:$id {wrap}); done"
    );
    rig.shell(&format!("{submit}; scontrol release $first"))?;
    let parse = |line: &String| {
        line.split_once(' ').and_then(|(id, time)| Some((id.parse::<u64>().ok()?, time.parse::<f64>().ok()?)))
    };
    let ran: Vec<(u64, f64)> = rig.finish(links + 1)?.iter().filter_map(parse).collect();
    ensure!(
        ran.len() == links + 1 && ran.is_sorted_by(|first, second| first.0 < second.0),
        "the chain did not run once and in order"
    );
    rig.accounted(links + 1, "COMPLETED")?;
    Ok(vec![("link", (ran[links].1 - ran[0].1) * 1e3 / links as f64, "ms")])
}

fn stream(rig: &mut Rig) -> Result<Figures> {
    let text: String = (0..rig.size(1_000_000)).map(|line| format!("{line:099}\n")).collect();
    std::fs::write(rig.path("text"), &text)?;
    let milliseconds =
        rig.median_ms(3, &["srun", "-J", &rig.name, "-n1", "cat", "text"], |output| Ok(output == text))?;
    Ok(vec![("rate", text.len() as f64 / 1e3 / milliseconds, "MB/s")])
}

fn submit(rig: &mut Rig) -> Result<Figures> {
    let (runs, count) = (rig.size(300), rig.size(1000));
    let command = ["sbatch", "--parsable", "-J", &rig.name, "-H", "-o", "/dev/null", "--wrap", "true"];
    let latency = rig.median_ms(runs, &command, |id| Ok(id.trim().parse::<u64>().is_ok()))?;
    let (seconds, _) = rig.shell(&repeat(count, SUBMITTERS, &format!("{SBATCH} -H --wrap true")))?;
    ensure!(rig.queued("PD")? == runs + count, "held jobs are missing");
    Ok(vec![("latency", latency, "ms"), ("rate", count as f64 / seconds, "jobs/s")])
}

/// From the first submission until the queue is empty.
fn throughput(rig: &Rig, count: usize, submit: &str, expected: impl Fn(String) -> String) -> Result<Figures> {
    let begun = Instant::now();
    let (_, ids) = rig.shell(submit)?;
    let ran = rig.finish(count)?;
    let seconds = begun.elapsed().as_secs_f64();
    ensure!(same_once(ran.iter().map(String::as_str), expected(ids).lines()), "the jobs did not each run once");
    rig.accounted(count, "COMPLETED")?;
    Ok(vec![("rate", count as f64 / seconds, "jobs/s")])
}

fn jobs(rig: &mut Rig) -> Result<Figures> {
    many_jobs(rig)
}

pub fn many_jobs(rig: &Rig) -> Result<Figures> {
    let count = rig.size(600);
    throughput(rig, count, &repeat(count, SUBMITTERS, &format!("{SBATCH} --wrap 'echo $SLURM_JOB_ID >>ran'")), |ids| {
        ids
    })
}

fn array(rig: &mut Rig) -> Result<Figures> {
    let count = rig.size(600);
    let submit = format!("{SBATCH} -a 1-{count} --wrap 'echo $SLURM_ARRAY_TASK_ID >>ran; exec /bin/true'");
    throughput(rig, count, &submit, |_| (1..=count).map(|task| format!("{task}\n")).collect())
}

/// The jobs are not all alike, so that they cannot all share one description.
fn queue(rig: &mut Rig) -> Result<Figures> {
    let count = rig.size(10_000);
    rig.shell(&format!("{SBATCH} -N4 --exclusive --wrap 'exec sleep 1800'"))?;
    rig.wait("the cluster to fill", || Ok(rig.queued("R")? == 1))?;
    let (seconds, ids) =
        rig.shell(&repeat(count, SUBMITTERS, &format!("{SBATCH} --comment $((i / 10)) --wrap 'echo >>ran'")))?;
    let one = ids.lines().nth(count / 2).unwrap_or_default();
    let has_lines = |lines: usize| move |output: &str| Ok(output.lines().count() == lines);
    let mut figures = vec![
        ("fill", count as f64 / seconds, "jobs/s"),
        ("squeue", rig.median_ms(7, &["squeue"], has_lines(count + 2))?, "ms"),
        ("squeue_one", rig.median_ms(21, &["squeue", "-j", one], has_lines(2))?, "ms"),
        ("sinfo", rig.median_ms(21, &["sinfo"], has_lines(2))?, "ms"),
    ];
    let begun = Instant::now();
    rig.run(&["scancel", "-n", &rig.name, "-t", "PENDING"])?;
    rig.wait("the cancellations", || Ok(rig.queued("PD")? == 0))?;
    figures.push(("scancel", begun.elapsed().as_secs_f64() * 1e3, "ms"));
    rig.clear()?;
    rig.accounted(count + 1, "CANCELLED")?;
    ensure!(rig.finish(0)?.is_empty(), "a job ran although the cluster was full");
    figures.push((
        "sacct",
        rig.median_ms(5, &["sacct", "-nPX", "-S", "now-1day", "--name", &rig.name], has_lines(count + 1))?,
        "ms",
    ));
    Ok(figures)
}
