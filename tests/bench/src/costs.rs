//! What profiling costs. These run only when they are named.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use muster_profiler::layout::{self, Row};
use muster_schemas::step::Series;

use crate::{Figures, Workload, rig::Rig};

pub const ALL: &[Workload] = &[("sh5util", sh5util), ("sampling", sampling)];

/// Merges and extracts a million samples: four nodes of 16 tasks.
fn sh5util(rig: &mut Rig) -> Result<Figures> {
    const NODES: usize = 4;
    const TASKS: usize = 16;
    let samples = rig.size(1_000_000) / (NODES * TASKS);
    let user = rig.shell("id -un")?.1.trim().to_owned();
    std::fs::create_dir_all(rig.path("profile").join(&user))?;
    let float = |row: u64, scale: f64| ((row * 7919 % 1000) as f64 * scale).to_bits();
    let row = |n: u64| -> Row {
        [
            n,
            1_800_000_000 + n,
            2600,
            float(n, 1e-3),
            float(n, 0.1),
            0,
            0,
            100_000 + n,
            900_000 + n,
            n / 100,
            float(n, 0.3),
            float(n, 0.07),
        ]
    };
    let rows: Vec<Row> = (1..=samples as u64).map(row).collect();
    for index in 0..NODES {
        let name = format!("n{index}");
        let node = hdf5_metno::File::create(rig.path(&format!("profile/{user}/7_0_{name}.h5")))?.create_group(&name)?;
        layout::set_number(&node, "Node Index", index)?;
        layout::set_number(&node, "Number of Tasks", TASKS)?;
        let tasks = node.create_group(layout::TASKS)?;
        for rank in index * TASKS..(index + 1) * TASKS {
            layout::append(&layout::create_table(&tasks, &rank.to_string(), Series::Task)?, Series::Task, &rows)?;
        }
    }
    let time =
        |arguments: &str| rig.median_ms(3, &["sh", "-c", &format!("exec sh5util -j 7 {arguments}")], |_| Ok(true));
    let merge = rig.median_ms(3, &["sh", "-c", "rm -f job_7.h5; exec sh5util -j 7 -S -p profile"], |_| {
        Ok(rig.path("job_7.h5").exists())
    })?;
    let mut figures = vec![("merge", merge, "ms")];
    for (name, level, lines) in [("totals", "Totals", NODES * TASKS), ("series", "TimeSeries", NODES * TASKS * samples)]
    {
        figures.push((name, time(&format!("-E -s Tasks -l Node:{level}"))?, "ms"));
        ensure!(
            std::fs::read_to_string(rig.path("extract_7.csv"))?.lines().count() == lines + 1,
            "rows are missing from the {name}"
        );
    }
    figures.push(("merge_and_series", merge + figures[2].1, "ms"));
    Ok(figures)
}

/// The CPU that Muster's node daemons and keepers use to profile 256 tasks each second. Every task
/// runs between any two samples, so none can be skipped.
fn sampling(rig: &mut Rig) -> Result<Figures> {
    const WINDOW: Duration = Duration::from_secs(30);
    let status: serde_json::Value = serde_json::from_str(&rig.shell("muster status --json")?.1)?;
    let processes = status["processes"].as_array().context("muster status lists no processes")?;
    let pids: Vec<_> = processes
        .iter()
        .filter(|process| process["role"] == "node" || process["role"] == "keeper")
        .map(|process| &process["pid"])
        .collect();
    let used = || {
        let threads =
            pids.iter().filter_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).ok()).flatten().flatten();
        let nanoseconds = threads.filter_map(|thread| {
            std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
        });
        nanoseconds.sum::<f64>() / 1e9
    };
    let task = "perl -e 'open my $f, q(>>ran); print $f qq(\\n); close $f; select undef, undef, undef, 0.5 while 1'";
    std::fs::write(rig.path("job"), format!("#!/bin/sh\nsrun -n256 -O --profile=task --acctg-freq=1 {task}\n"))?;
    let job = rig.shell("sbatch --parsable -J $NAME -N4 --mem=1000 -o /dev/null job")?.1;
    rig.wait("the tasks to start", || Ok(std::fs::metadata(rig.path("ran"))?.len() == 256))?;
    let (before, begun) = (used(), Instant::now());
    std::thread::sleep(WINDOW);
    let share = (used() - before) / begun.elapsed().as_secs_f64();
    rig.clear()?;
    let rows = rig
        .shell(&format!(
            "sh5util -j {0}; sh5util -j {0} -E -s Tasks -l Node:TimeSeries -o rows; wc -l <rows",
            job.trim()
        ))?
        .1;
    ensure!(rows.trim().parse::<u64>()? >= 256 * WINDOW.as_secs(), "samples are missing");
    Ok(vec![("cpu", 100.0 * share, "% of a core")])
}
