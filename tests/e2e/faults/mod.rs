//! Several users keep a cluster of several hosts busy while faults strike at random. Then it is healed and audited.
//!
//! `MUSTER_FAULTS` is how many strike, and `MUSTER_SEED` chooses them and the jobs. Timing is the machine's, so a seed
//! repeats the story and not every race. `MUSTER_KEEP_LOGS=DIR` keeps the daemons' logs.

mod audit;
mod strikes;
mod workload;

use std::{collections::VecDeque, sync::atomic::Ordering, time::Duration};

use strikes::{Kind, Striker};
use workload::Workload;

use crate::{
    harness::{DAEMON, NOBODY},
    needs_namespaces,
    network::Network,
};

/// After so many, everything is healed, and jobs must flow again before the next.
const ROUND: usize = 8;
const AT_ONCE: usize = 2;

pub fn number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect(variable))
}

fn run(hosts: &[&'static str], default_faults: u64) {
    let (seed, faults) = (number("MUSTER_SEED", 1), number("MUSTER_FAULTS", default_faults) as usize);
    let (network, mut random) = (Network::of(hosts), fastrand::Rng::with_seed(seed));
    let mut striker = Striker::new(&network);
    let settings = "--set SlurmdTimeout=30 --set KillWait=1 --set 'NodeName=n2 CPUs=4 RealMemory=4000'";
    network.bring_up(settings, &striker.prelude);
    let workload = Workload::new(&network);
    std::thread::scope(|scope| {
        let _stop = workload.stopper();
        for user in [NOBODY, DAEMON, workload::THIRD_USER] {
            let (workload, random) = (&workload, random.fork());
            scope.spawn(move || workload.submit_as(user, random));
        }
        // A short run has each kind once.
        let mut kinds = Kind::ALL.to_vec();
        random.shuffle(&mut kinds);
        kinds.resize_with(faults, || Kind::draw(&mut random));
        for round in kinds.chunks(ROUND) {
            let mut active = VecDeque::new();
            for kind in round {
                active.push_back(striker.strike(*kind, &mut random, &workload));
                std::thread::sleep(Duration::from_millis(random.u64(20..800)));
                if active.len() >= AT_ONCE {
                    active.pop_front().into_iter().for_each(|wound| striker.heal(wound));
                }
            }
            active.into_iter().for_each(|wound| striker.heal(wound));
            striker.await_health();
            let before = workload.acknowledged.load(Ordering::Relaxed);
            crate::harness::wait_until("jobs to flow", || workload.acknowledged.load(Ordering::Relaxed) > before + 3);
        }
    });
    striker.set_clocks_right();
    let summary = audit::check(&network, &workload.submissions.into_inner().unwrap(), &striker.losses);
    eprintln!("seed {seed}: {faults} faults, {:?}; {summary}", striker.counts);
}

#[test]
fn one_controller_loses_nothing() {
    needs_namespaces!();
    run(&["head", "n1", "n2", "login"], Kind::ALL.len() as u64);
}

#[test]
#[ignore = "it needs the machine to itself"]
fn three_controllers_lose_nothing() {
    needs_namespaces!();
    run(&["head", "n1", "n2", "login", "standby1", "standby2"], ROUND as u64);
}
