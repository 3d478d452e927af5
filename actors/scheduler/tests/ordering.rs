//! What backfill and `priority/muster` promise, on random workloads in virtual time.

use std::path::Path;

use muster_scheduler::simulator::{Arrival, replay};
use muster_schemas::config::Loader;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

const CPUS: u64 = 16;
const MUSTER: &str = "PriorityType=priority/muster";

fn starts(settings: &str, jobs: &[Arrival]) -> Vec<i64> {
    let text = format!("{settings}\nNodeName=n\nPartitionName=main Nodes=n\n");
    let config =
        Loader::new(|path: &Path| Ok(if path.ends_with("slurm.conf") { text.clone().into() } else { Vec::new() }))
            .load(Path::new("/slurm.conf"));
    replay(config.unwrap(), CPUS, jobs, |_| {})
        .unwrap()
        .into_iter()
        .map(|start| start.expect("a job never ran"))
        .collect()
}

fn job(submitted: i64, user: i64, cpus: u64, run_seconds: u64, limit_seconds: u64) -> Arrival {
    Arrival { submitted, user, group: user, cpus, run_seconds, limit_seconds }
}

/// With `are_exact`, each runs to its limit.
fn workloads(are_exact: bool) -> impl Strategy<Value = Vec<Arrival>> {
    vec((0..300i64, 0..3i64, prop::sample::select(&[1, 2, 5, 8, 16][..]), 1..4u64, 1..600u64), 1..50).prop_map(
        move |drawn| {
            let mut now = 0;
            let arrive = |(gap, user, cpus, limit, run): (_, _, _, u64, _)| {
                now += gap;
                job(now, user, cpus, if are_exact { limit * 600 } else { run }, limit * 600)
            };
            drawn.into_iter().map(arrive).collect()
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn backfill_never_delays_an_earlier_job(jobs in workloads(true), cut: prop::sample::Index) {
        let (settings, earlier) = ("PriorityType=priority/basic", &jobs[..=cut.index(jobs.len())]);
        prop_assert_eq!(&starts(settings, &jobs)[..earlier.len()], &starts(settings, earlier)[..]);
    }

    #[test]
    fn without_backfill_jobs_start_in_order(jobs in workloads(false)) {
        prop_assert!(starts("PriorityType=priority/basic\nSchedulerType=sched/builtin", &jobs).is_sorted());
    }

    #[test]
    fn equal_jobs_of_one_user_start_in_order_and_the_machine_is_never_overfull(jobs in workloads(false)) {
        let ran: Vec<(&Arrival, i64)> = jobs.iter().zip(starts(MUSTER, &jobs)).collect();
        for (place, (job, start)) in ran.iter().enumerate() {
            let kind = |job: &Arrival| (job.user, job.cpus, job.limit_seconds);
            prop_assert!(ran[..place].iter().all(|(earlier, its_start)| kind(earlier) != kind(job) || its_start <= start));
            let running = ran.iter().filter(|(other, from)| (*from..from + other.run_seconds as i64).contains(start));
            prop_assert!(running.map(|(other, _)| other.cpus).sum::<u64>() <= CPUS);
        }
    }
}

#[test]
fn a_flood_of_tiny_jobs_starves_nobody() {
    let mut jobs: Vec<Arrival> = (0..8000).map(|number| job(number * 3, 1, 1, 60, 60)).collect();
    jobs.insert(100, job(300, 2, CPUS, 3600, 3600));
    let wait = starts(MUSTER, &jobs)[100] - 300;
    assert!(wait < 1800, "the wide job waited {wait} s");
}
