//! Real clients. They need `python3` with submitit, and Debian's MPICH and Open MPI.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::{Figures, Workload, rig::Rig, workloads};

pub const ALL: &[Workload] = &[("submitit", submitit), ("mpich", mpich), ("openmpi", openmpi), ("polled", polled)];

const RANKS: usize = 16;
const POLLERS: usize = 50;

/// From the start of the submitting program until it has every result.
fn submitit(rig: &mut Rig) -> Result<Figures> {
    const PROGRAM: &str = "
import operator, os, sys, submitit
executor = submitit.SlurmExecutor(folder=os.environ['NAME'])
executor.update_parameters(job_name=os.environ['NAME'], time=5, array_parallelism=1000)
print(sum(job.result() for job in executor.map_array(operator.neg, range(int(sys.argv[1])))))";
    let count = rig.size(500);
    let (seconds, sum) = rig.run(&["python3", "-c", PROGRAM, &count.to_string()])?;
    ensure!(sum.trim() == format!("-{}", count * (count - 1) / 2), "the results add up to {sum}");
    rig.accounted(count, "COMPLETED")?;
    // What no workload manager can save: the tasks' own start, on all the machine's CPUs. A tenth is enough to time.
    let some = count.div_ceil(10);
    let alone = format!("seq {some} | xargs -P $(nproc) -n1 python3 -c 'import submitit.core.submission'");
    Ok(vec![("array", seconds, "s"), ("python_alone", rig.shell(&alone)?.0 * count as f64 / some as f64, "s")])
}

/// Starts, reduces once and ends.
const SUM: &str = r#"#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int one = 1, sum;
    MPI_Init(&argc, &argv);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d\n", sum);
    return MPI_Finalize();
}"#;

/// `srun` of a C program on four nodes. Each rank must print a line that passes the check.
fn launch(rig: &Rig, source: &str, compile: &str, kind: &str, check: impl Fn(&str) -> bool) -> Result<f64> {
    std::fs::write(rig.path("program.c"), source)?;
    rig.shell(&format!("{compile} -o program"))?;
    let (settings, each) = ("UCX_TLS=posix,self OMPI_MCA_btl_tcp_if_include=lo", RANKS / 4);
    let command = format!("env {settings} srun -J {} --mpi={kind} -N4 --ntasks-per-node={each} ./program", rig.name);
    let check = |output: &str| rig.drain().map(|()| output.lines().filter(|line| check(line)).count() == RANKS);
    rig.median_ms(rig.size(7), &command.split(' ').collect::<Vec<_>>(), check)
}

fn mpich(rig: &mut Rig) -> Result<Figures> {
    let (compile, exchange) = ("mpicc.mpich program.c", include_str!("../../clients/mpi/pmi2.c"));
    Ok(vec![
        ("start", launch(rig, SUM, compile, "pmi2", |sum| sum == RANKS.to_string())?, "ms"),
        // The library's own start, with no world to join.
        ("apart", launch(rig, SUM, compile, "none", |sum| sum == "1")?, "ms"),
        // The launcher's own part: ranks that exchange values through PMI, and load no MPI.
        ("pmi_only", launch(rig, exchange, "cc program.c -lpmi2", "pmi2", |line| line.contains("(vector,"))?, "ms"),
    ])
}

fn openmpi(rig: &mut Rig) -> Result<Figures> {
    Ok(vec![("start", launch(rig, SUM, "mpicc.openmpi program.c", "pmix", |sum| sum == RANKS.to_string())?, "ms")])
}

/// The `jobs` workload without and with clients that each ask about their own job once a second, in turns.
fn polled(rig: &mut Rig) -> Result<Figures> {
    let (name, mut sums) = (rig.name.clone(), [0.0; 2]);
    let own = rig.shell("sbatch --parsable -H -J $NAME --wrap true")?.1;
    for (round, is_polled) in [false, true, true, false, false, true, true, false].into_iter().enumerate() {
        rig.begin(&format!("polled{round}"))?;
        let (rig, own, is_over) = (&*rig, own.trim(), &std::sync::atomic::AtomicBool::new(false));
        let poll = move |place: usize| {
            let mut due = Instant::now() + Duration::from_secs(1) * place as u32 / POLLERS as u32;
            loop {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                if is_over.load(std::sync::atomic::Ordering::Relaxed) {
                    return Ok(());
                }
                let queue = rig.run(&["squeue", "-h", "-j", own, "-o", "%T"])?.1;
                let history = rig.run(&["sacct", "-nP", "-j", own, "-o", "State"])?.1;
                ensure!(queue == "PENDING\n" && ["", &queue].contains(&&*history), "a poll gave {queue} and {history}");
                due += Duration::from_secs(1);
            }
        };
        sums[usize::from(is_polled)] += std::thread::scope(|scope| {
            let count = if is_polled { POLLERS } else { 0 };
            let pollers: Vec<_> = (0..count).map(|place| scope.spawn(move || poll(place))).collect();
            let figures = workloads::many_jobs(rig);
            is_over.store(true, std::sync::atomic::Ordering::Relaxed);
            pollers.into_iter().try_for_each(|poller| poller.join().expect("a poller panicked"))?;
            figures.map(|figures| figures[0].1 / 4.0)
        })?;
    }
    rig.name = name;
    Ok(vec![
        ("alone", sums[0], "jobs/s"),
        ("rate", sums[1], "jobs/s"),
        ("loss", 100.0 * (1.0 - sums[1] / sums[0]), "%"),
    ])
}
