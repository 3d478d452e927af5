//! The users. Every job has a name of its own, leaves a trace of each attempt, and knows its output and exit code.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{harness::Ran, network::Network};

/// `bin`, which every Debian and Ubuntu system has.
pub const THIRD_USER: u32 = 2;
/// A user waits while more of their jobs are unfinished, so that faults meet running jobs and not a long queue.
const BACKLOG: usize = 4;

/// `job LINES SECONDS CODE [step]`. Locks are held by live processes, so they show what really runs at once.
const SCRIPT: &str = r#"#!/bin/bash
set -e
umask 0
echo "$SLURM_JOB_ID ${SLURM_RESTART_COUNT:-0} $(id -u)" >>trace/runs
exec 9>>"trace/job-$SLURM_JOB_ID"
flock -n 9 || echo "$SLURM_JOB_ID" >>trace/twice
for cpu in 1 2 3 4 none; do
    exec 8>>"trace/cpu-$SLURMD_NODENAME-$cpu"
    if flock -n 8; then break; fi
done
[ "$cpu" != none ] || echo "$SLURM_JOB_NAME" >>trace/overbooked
seq "$1"
sleep "$2"
[ -z "$4" ] || srun sh -c 'sleep 0.2; echo step'
echo end
exit "$3"
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Batch,
    /// On both nodes, with a step.
    Parallel,
    Array,
    Interactive,
}

#[derive(Debug)]
pub struct Submission {
    pub name: String,
    pub user: u32,
    pub shape: Shape,
    pub lines: u32,
    pub code: i32,
    pub at: Instant,
    pub ran: Ran,
    /// Its `srun` was killed.
    pub was_killed: bool,
}

pub struct Workload<'a> {
    network: &'a Network,
    is_over: AtomicBool,
    clients: Mutex<Vec<Pid>>,
    /// What is to be done to the next `srun`.
    pub blow: Mutex<Vec<Signal>>,
    pub acknowledged: AtomicUsize,
    pub submissions: Mutex<Vec<Submission>>,
}

/// Ends the workload. After a failure, clients may be waiting for good.
pub struct Stopper<'a>(&'a Workload<'a>);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, Ordering::Relaxed);
        let deadline = Instant::now() + Duration::from_secs(if std::thread::panicking() { 1 } else { 120 });
        while !self.0.clients.lock().unwrap().is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.0.clients.lock().unwrap().iter().for_each(|pid| _ = kill(*pid, Signal::SIGKILL));
    }
}

impl<'a> Workload<'a> {
    pub fn new(network: &'a Network) -> Self {
        network.home.write("job", SCRIPT);
        network.home.ok("umask 0; mkdir trace out; touch trace/{runs,twice,overbooked}");
        let (is_over, clients, blow, acknowledged, submissions) = Default::default();
        Self { network, is_over, clients, blow, acknowledged, submissions }
    }

    pub fn stopper(&self) -> Stopper<'_> {
        Stopper(self)
    }

    pub fn submit_as(&self, user: u32, mut random: fastrand::Rng) {
        let login = self.network.host("login").user(user);
        for number in (0..).take_while(|_| !self.is_over.load(Ordering::Relaxed)) {
            std::thread::sleep(Duration::from_millis(random.u64(50..300)));
            if login.run("squeue -h --me").out.lines().count() >= BACKLOG || self.is_over.load(Ordering::Relaxed) {
                continue;
            }
            let blow = self.blow.lock().unwrap().pop();
            let shapes = [Shape::Batch, Shape::Batch, Shape::Parallel, Shape::Array, Shape::Interactive];
            let shape = blow.map_or(shapes[random.usize(..shapes.len())], |_| Shape::Interactive);
            let (name, lines, code) = (format!("u{user}-{number}"), random.u32(1..30_000), random.i32(0..4) * 7);
            let job = format!("./job {lines} {:.2} {code}", random.f32() * 1.5);
            let sbatch = format!("sbatch --parsable -J {name} -o out/%j");
            let transport = if random.u8(..4) == 0 { "nats" } else { "gateway" };
            let command = match shape {
                Shape::Batch => format!("{sbatch} {job}"),
                Shape::Parallel => format!("{sbatch} -N2 {job} step"),
                Shape::Array => format!("{sbatch} --array=1-3 {job}"),
                Shape::Interactive => format!("srun -Q -J {name} {job} >out/{name}"),
            };
            let (at, client) = (Instant::now(), login.spawn(&format!("MUSTER_TRANSPORT={transport} exec {command}")));
            let pid = client.pid();
            self.clients.lock().unwrap().push(pid);
            if let Some(signal) = blow {
                std::thread::sleep(Duration::from_millis(random.u64(20..600)));
                client.signal(signal);
                std::thread::sleep(Duration::from_millis(random.u64(..3000)));
                client.signal(Signal::SIGCONT);
            }
            let (ran, was_killed) = (client.finish(), blow == Some(Signal::SIGKILL));
            self.clients.lock().unwrap().retain(|other| *other != pid);
            self.acknowledged.fetch_add(usize::from(ran.code == 0), Ordering::Relaxed);
            self.submissions.lock().unwrap().push(Submission { name, user, shape, lines, code, at, ran, was_killed });
        }
    }
}
