//! Runs and times commands, and checks what became of their jobs.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use muster_schemas::directory::ClusterDir;
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(900);

pub struct Rig {
    work: TempDir,
    scale: f64,
    /// Of the present workload's jobs.
    pub name: String,
}

impl Rig {
    pub fn new(scale: f64) -> Result<Self> {
        Ok(Self { work: tempfile::Builder::new().prefix("bench").tempdir()?, scale, name: String::new() })
    }

    pub fn begin(&mut self, workload: &str) -> Result<()> {
        self.name = format!("{}-{workload}", self.work.path().file_name().unwrap_or_default().display());
        Ok(std::fs::write(self.path("ran"), "")?)
    }

    pub fn clear(&self) -> Result<()> {
        self.shell("scancel -n $NAME")?;
        self.drain()
    }

    pub fn size(&self, usual: usize) -> usize {
        ((usual as f64 * self.scale) as usize).max(4)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.work.path().join(name)
    }

    /// The seconds that it took, and its output.
    pub fn run(&self, words: &[&str]) -> Result<(f64, String)> {
        self.run_on(None, words)
    }

    /// The same, on a cluster other than that of the environment.
    pub fn run_on(&self, cluster: Option<&ClusterDir>, words: &[&str]) -> Result<(f64, String)> {
        let mut command = Command::new(words[0]);
        command.envs(cluster.map(|dir| ("SLURM_CONF", dir.config())));
        command.args(&words[1..]).env("NAME", &self.name).current_dir(self.work.path()).stdin(Stdio::null());
        let begun = Instant::now();
        let output = command.output().with_context(|| format!("cannot run {}", words[0]))?;
        let seconds = begun.elapsed().as_secs_f64();
        ensure!(output.status.success(), "{words:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok((seconds, String::from_utf8(output.stdout)?))
    }

    /// `$NAME` is the workload's job name.
    pub fn shell(&self, script: &str) -> Result<(f64, String)> {
        self.run(&["sh", "-ec", script])
    }

    /// In milliseconds. Every output must pass the check.
    pub fn median_ms(&self, runs: usize, words: &[&str], check: impl Fn(&str) -> Result<bool>) -> Result<f64> {
        let mut times = Vec::new();
        for _ in 0..runs {
            let (seconds, output) = self.run(words)?;
            ensure!(check(&output)?, "{words:?} printed something else: {output:.200}");
            times.push(seconds * 1e3);
        }
        times.sort_by(f64::total_cmp);
        Ok(times[runs / 2])
    }

    /// Polls at a fiftieth of the time waited so far, which bounds both the error and the load.
    pub fn wait(&self, what: &str, holds: impl Fn() -> Result<bool>) -> Result<()> {
        let begun = Instant::now();
        while !holds()? {
            ensure!(begun.elapsed() < PATIENCE, "timed out waiting for {what}");
            std::thread::sleep((begun.elapsed() / 50).max(Duration::from_millis(2)));
        }
        Ok(())
    }

    pub fn queued(&self, states: &str) -> Result<usize> {
        Ok(self.run(&["squeue", "-h", "-n", &self.name, "-t", states, "-o", "%i"])?.1.lines().count())
    }

    pub fn drain(&self) -> Result<()> {
        self.wait("an empty queue", || Ok(self.queued("PD,R,CG")? == 0))
    }

    /// Waits until the jobs have written this many lines to the file `ran`, and are gone.
    pub fn finish(&self, count: usize) -> Result<Vec<String>> {
        let lines =
            || anyhow::Ok(std::fs::read_to_string(self.path("ran"))?.lines().map(String::from).collect::<Vec<_>>());
        self.wait("the jobs to run", || Ok(lines()?.len() >= count))?;
        self.drain()?;
        lines()
    }

    /// Waits until accounting has exactly this many of the workload's jobs, all in this state.
    pub fn accounted(&self, count: usize, state: &str) -> Result<()> {
        self.wait("accounting", || {
            let states = self.shell("sacct -nPX -S now-1day --name $NAME -o State")?.1;
            ensure!(states.lines().count() <= count, "accounting has more than {count} jobs");
            Ok(states.lines().filter(|line| line.starts_with(state)).count() == count)
        })
    }
}

/// Shell text that runs a command `count` times, `parallel` at a time.
pub fn repeat(count: usize, parallel: usize, command: &str) -> String {
    let loops = (0..parallel).map(|lane| {
        format!(
            "(i=0; while [ $i -lt {} ]; do {command} || exit; i=$((i+1)); done) & p=\"$p $!\"; ",
            (count + lane) / parallel
        )
    });
    loops.collect::<String>() + "for lane in $p; do wait $lane || exit; done"
}

/// Whether the two hold the same lines, none of them twice.
pub fn same_once<'a>(left: impl Iterator<Item = &'a str>, right: impl Iterator<Item = &'a str>) -> bool {
    let (mut left, mut right): (Vec<_>, Vec<_>) = (left.collect(), right.collect());
    left.sort_unstable();
    right.sort_unstable();
    left == right && left.is_sorted_by(|first, second| first < second)
}
