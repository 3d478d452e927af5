//! Recovery, failover and a long run at full rate. They need Muster, and its owner's rights.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use muster_bus::client::{Client, Transport};
use muster_host::roles::{self, Running};
use muster_schemas::{
    api::scheduler::Submit,
    codec,
    directory::{ClusterDir, Role},
    ids::Token,
    job::JobSpec,
    request::{Chunk, Request},
    resources::Resources,
    step,
};
use nix::sys::signal::Signal;

use crate::{
    Figures, Workload,
    rig::{Rig, repeat},
};

pub const ALL: &[Workload] = &[("recovery", recovery), ("takeover", takeover), ("soak", soak)];

fn cluster() -> Result<ClusterDir> {
    ClusterDir::of_config(Path::new(&std::env::var("SLURM_CONF")?)).context("SLURM_CONF is not a cluster's")
}

fn kill(dir: &ClusterDir, roles: &[Role]) {
    let found: Vec<Running> = roles.iter().filter_map(|role| Running::find(dir, role)).collect();
    found.iter().for_each(|process| process.signal(Signal::SIGKILL));
    found.iter().for_each(|process| _ = process.wait(None));
}

/// Batch jobs of one CPU, of which no two have the same description. Returns the last one's id.
pub fn submit_distinct(dir: &ClusterDir, name: &str, count: usize) -> Result<u64> {
    const IN_FLIGHT: usize = 1000;
    let mut client = Client::connect(dir, Transport::Gateway, Duration::ZERO)?;
    let chunks = vec![Chunk { each: Resources::new(1, 100), ..Chunk::default() }];
    let spec = JobSpec {
        name: name.into(),
        request: Request { chunks, ..Request::default() }.into(),
        batch: Some(Default::default()),
        ..JobSpec::default()
    };
    let (context, first, mut last) =
        (codec::encode(&step::Context::default()), muster_schemas::time::Time::now().0 as u64, 0);
    for number in 0..count + IN_FLIGHT.min(count) {
        if number < count {
            let spec = JobSpec { work_dir: format!("/scratch/sweep/{number}"), ..spec.clone() };
            let (token, script, context) = (Token(first + number as u64), "#!/bin/sh\n".into(), context.clone());
            client.begin(&Submit { token, spec, script, context, ..Submit::default() })?;
        }
        if number >= IN_FLIGHT.min(count) {
            last = last.max(client.next_answer(None)?.context("no answer")?.decode::<Submit>()?.job.0);
        }
    }
    Ok(last)
}

/// From `kill -9` until the last of a million pending jobs is shown again.
fn recovery(rig: &mut Rig) -> Result<Figures> {
    let (dir, count) = (cluster()?, rig.size(1_000_000));
    rig.shell("sbatch -J $NAME -N4 --exclusive -o /dev/null --wrap 'sleep 3600'")?;
    let last = submit_distinct(&dir, &rig.name, count)?;
    let mut figures = Vec::new();
    for (name, roles) in [("scheduler", &[Role::Scheduler][..]), ("with_nats", &[Role::Scheduler, Role::Nats])] {
        let begun = Instant::now();
        kill(&dir, roles);
        ensure!(rig.shell(&format!("squeue -h -j {last} -o %T"))?.1 == "PENDING\n", "the last job is gone");
        figures.push((name, begun.elapsed().as_secs_f64(), "s"));
    }
    ensure!(rig.queued("PD")? == count, "jobs are missing");
    Ok(figures)
}

/// Three controllers and a login host on loopback. The longest wait for an `sbatch`, once the scheduler has died with its
/// supervisor; once all of a controller's processes have; and once they have all stopped, which closes no connection.
fn takeover(rig: &mut Rig) -> Result<Figures> {
    let on = |host: usize, script: &str| {
        rig.shell(&format!("export SLURM_CONF=$PWD/c{host}/etc/slurm.conf; {script}"))
            .map(|(seconds, out)| (seconds, out.trim().to_owned()))
    };
    let dirs = [0, 1, 2].map(|host| ClusterDir(rig.path(&format!("c{host}"))));
    let measure = || {
        on(0, "muster up c0 --nodes 1 --listen 127.0.0.1:7700")?;
        for host in 1..3 {
            on(0, &format!("$(muster invite c{host} --as standby) c{host} --listen 127.0.0.1:77{host}0"))?;
        }
        on(0, "$(muster invite login --as login) c3; chmod 755 .")?;
        // A login host does not speak for root.
        let user =
            if nix::unistd::geteuid().is_root() { "setpriv --reuid 65534 --regid 65534 --clear-groups" } else { "" };
        let leader = || {
            // One that lost the race to take over is following again.
            let leads = |dir: &ClusterDir| {
                let log = std::fs::read_to_string(dir.log(&Role::Scheduler)).unwrap_or_default();
                log.rfind(" begins after commit ") > log.rfind(" following the journal ")
            };
            dirs.iter().position(leads).unwrap_or(0)
        };
        let mut figures = Vec::new();
        let whole = [Role::Supervisor, Role::Scheduler, Role::Nats, Role::Gateway];
        for (name, roles) in [("scheduler", &whole[..2]), ("host", &whole[..]), ("silent", &whole[..])] {
            let mut worst = 0f64;
            for round in 0..rig.size(9) {
                rig.wait("standbys", || Ok(dirs.iter().all(|dir| roles::holder(dir, &Role::Scheduler).is_some())))?;
                std::thread::sleep(Duration::from_secs(3));
                // Each in turn, since any may lead the journal or serve the login host.
                let lost = if name == "scheduler" { leader() } else { round % 3 };
                let signal = |signal| {
                    roles
                        .iter()
                        .filter_map(|role| Running::find(&dirs[lost], role))
                        .for_each(|found| found.signal(signal))
                };
                signal(if name == "silent" { Signal::SIGSTOP } else { Signal::SIGKILL });
                let waited = on(3, &format!("{user} sbatch -H --wrap true"));
                signal(Signal::SIGCONT);
                let seconds = waited?.0;
                eprintln!("{name}: {seconds:.2} s");
                worst = worst.max(seconds);
                on(lost, "muster up")?;
            }
            figures.push((name, worst, "s"));
        }
        Ok(figures)
    };
    let figures = measure();
    (0..4).for_each(|host| _ = on(host, "muster down --cancel"));
    figures
}

/// An hour of batch jobs and `srun`s, back to back. Each figure is the peak of the last third over that of the middle one.
fn soak(rig: &mut Rig) -> Result<Figures> {
    let (dir, length, begun) = (cluster()?, Duration::from_secs(rig.size(3600) as u64), Instant::now());
    let (mut peaks, mut jobs) = ([[0f64; 3]; 3], 0);
    while begun.elapsed() < length {
        let third = (3 * begun.elapsed().as_secs() / length.as_secs()) as usize;
        rig.shell(&repeat(1000, 4, "sbatch -J $NAME -o /dev/null --wrap true >/dev/null"))?;
        rig.shell(&repeat(200, 4, "srun -Q -J $NAME true"))?;
        rig.drain()?;
        jobs += 1200;
        let (mut now, mut line) = ([0f64; 3], String::new());
        for (role, pid) in
            roles::known(&dir)?.into_iter().filter_map(|role| roles::holder(&dir, &role).map(|pid| (role, pid)))
        {
            let pages = std::fs::read_to_string(format!("/proc/{pid}/statm"))?
                .split(' ')
                .nth(1)
                .context("no size")?
                .parse::<f64>()?;
            now[0] += pages / 256.0;
            now[1] += std::fs::read_dir(format!("/proc/{pid}/fd"))?.count() as f64;
            line += &format!(" {role} {:.0}", pages / 256.0);
        }
        now[2] = rig.shell(&format!("du -sm '{}' | cut -f1", dir.state("journal").display()))?.1.trim().parse()?;
        eprintln!(
            "{:5} s, {jobs} jobs: {:.0} descriptors, journal {} MB; MB of{line}",
            begun.elapsed().as_secs(),
            now[1],
            now[2]
        );
        peaks[third].iter_mut().zip(now).for_each(|(peak, now)| *peak = peak.max(now));
    }
    let seconds = begun.elapsed().as_secs_f64();
    rig.accounted(jobs, "COMPLETED")?;
    let growth = ["memory", "descriptors", "journal"]
        .into_iter()
        .enumerate()
        .map(|(index, name)| (name, peaks[2][index] / peaks[1][index], "x"));
    Ok(growth.chain([("rate", jobs as f64 / seconds, "jobs/s")]).collect())
}
