//! The real scheduler, nats-server and accounting of a cluster of its own, with 10,000 emulated nodes.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use muster_bus::seat::Seat;
use muster_host::roles;
use muster_schemas::{
    directory::{ClusterDir, Role},
    text::hostlist,
};

use crate::{
    Figures, Workload,
    emulated::{self, Board},
    endurance::submit_distinct,
    rig::Rig,
};

pub const ALL: &[Workload] = &[("scale", scale)];

const CPUS: usize = 8;
/// The mean is half of it, so the nodes can end 1.2 jobs a second each.
const LONGEST_JOB: Duration = Duration::from_millis(13_333);
const CHURN: Duration = Duration::from_secs(30);

struct Trial<'a> {
    rig: &'a Rig,
    dir: ClusterDir,
    nodes: usize,
    board: Arc<Mutex<Board>>,
}

fn scale(rig: &mut Rig) -> Result<Figures> {
    let trial = Trial { rig, dir: ClusterDir(rig.path("scale")), nodes: rig.size(10_000), board: Arc::default() };
    let names = format!("e[1-{}]", trial.nodes);
    rig.shell(&format!(
        "mkdir -p scale/etc; printf '%s\\n' PriorityType=priority/muster DefMemPerCPU=100 \
         'NodeName={names} CPUs={CPUS} RealMemory=16000' 'PartitionName=main Nodes=ALL Default=YES' >scale/etc/slurm.conf
         muster up scale --listen 127.0.0.1:7750"
    ))?;
    let (credential, board) = (Seat::load(&trial.dir)?.for_daemon(&Role::Scheduler)?, trial.board.clone());
    let names = hostlist::expand(&names)?;
    let fleet = std::thread::spawn(|| actix::System::new().block_on(emulated::run(credential, names, board)));
    let figures = trial.measure();
    trial.board(|board| board.is_over = true);
    // `muster down` would wait for the jobs.
    roles::known(&trial.dir)?
        .iter()
        .filter_map(|role| roles::Running::find(&trial.dir, role))
        .for_each(roles::Running::stop);
    fleet.join().ok().context("the nodes panicked")??;
    figures
}

impl Trial<'_> {
    fn board<T>(&self, look: impl FnOnce(&mut Board) -> T) -> T {
        look(&mut self.board.lock().expect("a panic ends the benchmark"))
    }

    fn run(&self, command: &str) -> Result<(f64, String)> {
        self.rig.run_on(Some(&self.dir), &command.split(' ').collect::<Vec<_>>())
    }

    /// The median and the 99th percentile of `sbatch`, and of `squeue -j`, in milliseconds.
    fn latencies(&self, span: Duration) -> Result<[f64; 4]> {
        let (mut times, begun) = ([Vec::new(), Vec::new()], Instant::now());
        while begun.elapsed() < span {
            let (submitted, id) = self.run("sbatch --parsable -t 60 -o /dev/null --wrap true")?;
            let (listed, shown) = self.run(&format!("squeue -h -o %i -j {}", id.trim()))?;
            ensure!(shown == id, "squeue showed {shown:?} for the job {id}");
            times.iter_mut().zip([submitted, listed]).for_each(|(times, seconds)| times.push(seconds * 1e3));
            std::thread::sleep(Duration::from_millis(10));
        }
        times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        Ok([(0, 50), (0, 99), (1, 50), (1, 99)]
            .map(|(which, percent)| times[which][times[which].len() * percent / 100]))
    }

    fn cpu_seconds(&self) -> [f64; 3] {
        [Role::Scheduler, Role::Nats, Role::Accounting].map(|role| {
            let stat = roles::holder(&self.dir, &role)
                .and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/stat")).ok());
            stat.iter().flat_map(|stat| stat.split(' ').skip(13).take(2)).flat_map(str::parse::<f64>).sum::<f64>()
                / 100.0
        })
    }

    fn measure(&self) -> Result<Figures> {
        let (rig, nodes, mut figures) = (self.rig, self.nodes, Figures::new());
        let mut note = |name, value: f64, unit| {
            eprintln!("  {name} {value:.2} {unit}");
            figures.push((name, value, unit));
        };
        rig.wait("the nodes", || Ok(self.run("sinfo -h -o %T,%D")?.1.trim() == format!("idle,{nodes}")))?;
        let begun = Instant::now();
        let whole = self.run(&format!("srun -N {nodes} true"))?.0;
        let (parts, launched) = self.board(|board| board.step_parts);
        ensure!(parts == nodes, "{parts} nodes launched the step");
        note("wide_launch", (launched.context("no launch")? - begun).as_secs_f64(), "s");
        note("wide_srun", whole, "s");

        // So many that the depth is still there at the end.
        let (count, begun) = (nodes * (CPUS + 100 + 50), Instant::now());
        submit_distinct(&self.dir, &rig.name, count)?;
        rig.wait("full nodes", || Ok(self.board(|board| board.scripts_launched) == nodes * CPUS))?;
        note("fill", count as f64 / begun.elapsed().as_secs_f64(), "jobs/s");
        self.run("sacct -j 1")?;
        let before = self.cpu_seconds();
        std::thread::sleep(Duration::from_secs(5));
        note("at_rest_cpu", (self.cpu_seconds().iter().sum::<f64>() - before.iter().sum::<f64>()) * 20.0, "%");
        let names = ["sbatch_median", "sbatch_p99", "squeue_median", "squeue_p99"];
        names.into_iter().zip(self.latencies(Duration::from_secs(10))?).for_each(|(name, ms)| note(name, ms, "ms"));

        self.board(|board| board.longest_job = Some(LONGEST_JOB));
        std::thread::sleep(LONGEST_JOB * 3 / 4);
        let (before, cpu, begun) = (self.board(|board| board.scripts_forgotten), self.cpu_seconds(), Instant::now());
        let latencies = self.latencies(CHURN)?;
        let ended = (self.board(|board| board.longest_job.take().map(|_| board.scripts_forgotten)).unwrap_or(0)
            - before) as f64;
        note("completions", ended / begun.elapsed().as_secs_f64(), "jobs/s");
        let names = ["busy_sbatch_median", "busy_sbatch_p99", "busy_squeue_median", "busy_squeue_p99"];
        names.into_iter().zip(latencies).for_each(|(name, ms)| note(name, ms, "ms"));
        for (name, (after, before)) in
            ["scheduler_cpu", "nats_cpu", "accounting_cpu"].into_iter().zip(self.cpu_seconds().into_iter().zip(cpu))
        {
            note(name, (after - before) * 1e6 / ended, "µs a job");
        }
        note("accounting_lag", self.run("sacct -j 1")?.0, "s");
        rig.wait("accounting", || {
            let completed = self.run("sacct -nPX -S now-1day -E now -s CD -o JobID")?.1.lines().count();
            Ok(completed == 1 + self.board(|board| board.scripts_forgotten))
        })?;
        Ok(figures)
    }
}
