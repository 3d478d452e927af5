//! Three sites in network namespaces, 50 ms apart, share jobs while their links are cut and their daemons are killed.
//! The outer two call the first and take no calls. `MUSTER_FAULTS` and `MUSTER_SEED` are as for one cluster.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;

use crate::{
    faults::number,
    harness::{DAEMON, NOBODY},
    needs_namespaces,
    network::{Host, Network},
    wire::Wire,
};

const SITES: [&str; 3] = ["hub", "west", "east"];
const DELAY: Duration = Duration::from_millis(50);
const TASKS: usize = 6;
/// Of one user at one site. There is always more than the site can start, so claims are always on their way.
const BACKLOG: usize = 10;

const SCRIPT: &str = r#"#!/bin/bash
umask 0
work=$SLURM_JOB_NAME${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
echo "$work ${SLURM_RESTART_COUNT:-0} $SLURM_CLUSTER_NAME $SLURM_JOB_ID" >>trace/runs
exec 9>>"trace/$work"
flock -n 9 || echo "$work" >>trace/twice
sleep "$1"
exit "$2"
"#;

/// A job that was acknowledged.
struct Submitted {
    name: String,
    origin: &'static str,
    sites: &'static str,
    is_array: bool,
    code: u8,
}

fn submit(host: Host, mut random: fastrand::Rng, is_over: &AtomicBool) -> Vec<Submitted> {
    let (mut all, mut last) = (Vec::new(), String::new());
    for count in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        thread::sleep(Duration::from_millis(random.u64(20..200)));
        if host.run("squeue -h -r --me").out.lines().count() >= BACKLOG {
            continue;
        }
        let sites = ["hub,west,east", "hub,west,east", "west,east", "hub,east", "east"][random.usize(..5)];
        let (name, is_array, code) = (format!("{}{count}", host.name), random.u8(..3) == 0, random.u8(..2) * 7);
        let array = if is_array { format!("-a 1-{TASKS}") } else { String::new() };
        let dependency =
            if random.u8(..5) == 0 && !last.is_empty() { format!("-d afterany:{last}") } else { String::new() };
        let seconds = random.f32() * 0.4;
        let ran = host.run(&format!(
            "sbatch --parsable -M {sites} -J {name} -o /dev/null {array} {dependency} job {seconds:.2} {code}"
        ));
        assert!(ran.code == 0 || ran.err.contains("does not answer"), "{ran:#?}");
        if let Some((id, _)) = ran.out.split_once(';') {
            // The one before may be anywhere by now.
            (random.u8(..6) == 0)
                .then(|| host.run(&format!("squeue -h -t R -j {last} -o %i | xargs -r scontrol requeue")));
            last = id.into();
            all.push(Submitted { name, origin: host.name, sites, is_array, code });
        }
    }
    all
}

/// As soon as the site has granted a claim and has not heard of the job's start, or else after a while.
fn await_claim(host: Host) {
    let (begun, granted) = (Instant::now(), format!("squeue -h -t PD -O cluster | grep -qv {}", host.name));
    while host.run(&granted).code != 0 && begun.elapsed() < Duration::from_secs(2) {}
}

fn strike(network: &Network, wires: &[Wire], fault: u64, random: &mut fastrand::Rng) {
    let (host, wire) = (network.host(SITES[random.usize(..3)]), &wires[random.usize(..2)]);
    await_claim(host);
    let pause = |random: &mut fastrand::Rng, most| thread::sleep(Duration::from_millis(random.u64(100..most)));
    match fault % 6 {
        // The longer outlasts the patience of claims and of the link.
        kind @ (0 | 1) => {
            wire.set_cut(true);
            pause(random, if kind == 0 { 1500 } else { 10_000 });
            wire.set_cut(false);
        }
        2 => host.signal("scheduler", Signal::SIGKILL),
        3 => {
            ["scheduler", "federation", "links", "nats"].into_iter().for_each(|role| host.signal(role, Signal::SIGKILL))
        }
        4 => host.signal(["federation", "links"][random.usize(..2)], Signal::SIGKILL),
        _ => {
            let role = ["scheduler", "federation", "links"][random.usize(..3)];
            host.signal(role, Signal::SIGSTOP);
            pause(random, 5000);
            host.signal(role, Signal::SIGCONT);
        }
    }
    pause(random, 1500);
}

fn audit(network: &Network, submitted: &[Submitted]) -> String {
    for host in network.hosts() {
        host.await_output(
            "squeue --sibling -h && sinfo -h -o %C && scontrol show federation | grep -c Synced:Yes",
            "0/2/0/2\n2",
        );
    }
    assert_eq!(network.home.read("trace/twice"), "");
    let (trace, mut runs, mut ids) = (network.home.read("trace/runs"), BTreeMap::new(), BTreeMap::new());
    for line in trace.lines() {
        let [work, attempt, site, id] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        assert_eq!(runs.insert((work, attempt.parse::<u32>().unwrap()), site), None, "{line} ran twice");
        assert_eq!(*ids.entry(id).or_insert(work), work, "two jobs have the id {id}");
    }
    let listing = "sacct -M all -aXnP -S now-1day -o jobname,jobid,cluster,state,exitcode | sort";
    let rows = network.host("hub").ok(listing);
    network.hosts().for_each(|host| assert_eq!(host.ok(listing), rows, "{} does not agree", host.name));
    let mut accounted = BTreeMap::new();
    for row in rows.lines() {
        let [name, id, site, state, exit] = row.split('|').collect::<Vec<_>>()[..] else { panic!("{row}") };
        let work = name.to_owned() + id.find('_').map_or("", |place| &id[place..]);
        assert_eq!(accounted.insert(work, (site, state, exit)), None, "{row} is accounted for twice");
    }
    let mut abroad = 0;
    for Submitted { name, origin, sites, is_array, code } in submitted {
        for work in
            if *is_array { (1..=TASKS).map(|task| format!("{name}_{task}")).collect() } else { vec![name.clone()] }
        {
            let (_, site) =
                runs.range((&*work, 0)..=(&*work, u32::MAX)).next_back().unwrap_or_else(|| panic!("{work} is lost"));
            let (state, exit) = (if *code == 0 { "COMPLETED" } else { "FAILED" }, format!("{code}:0"));
            assert!(sites.contains(site), "{work} ran at {site}");
            assert_eq!(accounted.get(&work), Some(&(*site, state, &*exit)), "{work}");
            abroad += usize::from(site != origin && sites.contains(','));
        }
    }
    assert!(abroad > 0, "no claim was granted");
    format!("{} attempts ran, and {abroad} jobs ended under a claim", runs.len())
}

#[test]
fn three_sites_lose_nothing_and_run_nothing_twice() {
    needs_namespaces!();
    let (seed, faults) = (number("MUSTER_SEED", 1), number("MUSTER_FAULTS", 6));
    let (network, mut random) = (Network::of(&SITES), fastrand::Rng::with_seed(seed));
    let hub = network.host("hub");
    for host in network.hosts() {
        network.unplug(host.name);
        host.ok("muster up $HOST --nodes 1 --cpus 2 --mem 2000 --set ClusterName=$HOST KillWait=1");
    }
    let wires = [("west", "10.78.0.2"), ("east", "10.78.0.3")].map(|(name, address)| {
        let host = network.host(name);
        let wire = Wire::between([(hub.pid(), "10.78.0.1"), (host.pid(), address)], DELAY).unwrap();
        host.ok("nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; };
                 add rule inet wall in iifname != lo tcp flags syn / syn,ack drop'");
        host.ok(&format!("muster federate join {}", hub.ok("muster federate invite --listen 10.78.0.1")));
        wire
    });
    network.hosts().for_each(|host| host.await_output("muster federate list | grep -c ' up '", "3"));
    network.home.write("job", SCRIPT);
    network.home.ok("umask 0; mkdir trace; touch trace/{runs,twice}");

    let is_over = AtomicBool::new(false);
    let submitted: Vec<Submitted> = thread::scope(|scope| {
        let users = [("hub", NOBODY), ("west", DAEMON)].map(|(site, user)| {
            let (host, random, is_over) = (network.host(site).user(user), random.fork(), &is_over);
            scope.spawn(move || submit(host, random, is_over))
        });
        let struck = scope.spawn(|| (0..faults).for_each(|fault| strike(&network, &wires, fault, &mut random))).join();
        is_over.store(true, Ordering::Relaxed);
        struck.unwrap();
        users.into_iter().flat_map(|user| user.join().unwrap()).collect()
    });
    eprintln!("seed {seed}: {faults} faults; {}", audit(&network, &submitted));
}
