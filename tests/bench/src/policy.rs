//! The scheduler's core alone, on a cluster too large to start: 10,000 nodes, 100,000 running and a million pending jobs.

use std::{path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use muster_scheduler::{
    core::{Account, Core},
    state::State,
};
use muster_schemas::{
    api::scheduler::{Release, Submit},
    config::Loader,
    event::Change,
    ids::{Token, Uid},
    job::{Exit, JobSpec, Owner},
    node::{Inventory, Load},
    orders::Report,
    request::{Chunk, NodeRange, Request},
    resources::Resources,
    time::{Time, TimeLimit},
};

use crate::{Figures, Rig, Workload};

pub const ALL: &[Workload] =
    &[("policy", |rig| measure(rig, "priority/muster")), ("policy-basic", |rig| measure(rig, "priority/basic"))];

const CPUS: u64 = 40;
const SHAPES: u64 = 1000;

fn submit(core: &mut Core, number: u64, chunk: Chunk, minutes: u64, user: u64) -> Result<()> {
    let owner = Owner { uid: Uid(1000 + user as u32), user: format!("user{user}").into(), ..Owner::default() };
    let (request, time_limit) =
        (Request { chunks: vec![chunk], ..Request::default() }, Some(TimeLimit::Seconds(60 * minutes)));
    let spec = JobSpec {
        request: request.into(),
        time_limit,
        name: format!("job{number}"),
        work_dir: "/home/someone/project".into(),
        ..JobSpec::default()
    };
    core.submit(&Account { owner, ..Account::default() }, Submit { token: Token(number), spec, ..Submit::default() })?;
    core.take_events();
    Ok(())
}

/// The milliseconds of each pass until the plan is whole, and how many jobs started.
fn plan(core: &mut Core) -> (Vec<f64>, usize) {
    let mut passes = Vec::new();
    while passes.is_empty() || core.is_pondering() {
        let began = Instant::now();
        if passes.is_empty() {
            core.schedule()
        } else {
            core.ponder()
        }
        passes.push(began.elapsed().as_secs_f64() * 1e3);
    }
    (passes, started(core))
}

fn started(core: &mut Core) -> usize {
    core.take_events().iter().filter(|event| matches!(event.change, Change::JobStarted { .. })).count()
}

fn measure(rig: &mut Rig, priority: &str) -> Result<Figures> {
    let nodes = rig.size(10_000) as u64;
    let text = format!(
        "PriorityType={priority}\nNodeName=n[1-{nodes}] CPUs={CPUS} RealMemory=160000\nPartitionName=main Nodes=ALL Default=YES\n"
    );
    let read = |path: &Path| Ok(if path.ends_with("slurm.conf") { text.clone().into() } else { Vec::new() });
    let mut core = Core::new(State::default(), Time::from_seconds(1_800_000_000), Uid::ROOT, "/".into());
    core.configure(Uid::ROOT, Loader::new(read).load(Path::new("/slurm.conf"))?)?;
    for node in 1..=nodes {
        core.report(
            &format!("n{node}").into(),
            Report::State {
                inventory: Inventory::default(),
                load: Load::default(),
                running: Vec::new(),
                ended: Vec::new(),
            },
        );
    }
    let (mut running, chunk) = (0, |cpus, memory| Chunk { each: Resources::new(cpus, memory), ..Chunk::default() });
    for number in 0..nodes * 10 {
        submit(&mut core, number, chunk(CPUS / 10, 4000), 60 + number * 37 % 1400, number % 50)?;
        running += if number % 1000 == 999 || number + 1 == nodes * 10 { plan(&mut core).1 } else { 0 };
    }
    ensure!(running as u64 == nodes * 10, "only {running} jobs started");
    for number in nodes * 10..nodes * 110 {
        let (shape, count) =
            (number % SHAPES, [1, 1, 1, 1, 1, 1, 2, 4, 16, 64][(number % 10) as usize].min(nodes as u32));
        let wide = Chunk {
            nodes: Some(NodeRange { min: count, max: count }),
            ..chunk([1, 2, 4, 8, 20, CPUS, 3][(shape % 7) as usize], 1000 + shape)
        };
        submit(&mut core, number, wide, 30 + shape * 13 % 2000, shape % 50)?;
    }
    // One CPU is idle on every node, so that a whole plan has every node and every shape to look at.
    for node in 0..nodes as usize {
        let job = core.state.index.nodes[node].tenants.keys().next().context("a node is empty")?.1;
        core.release(Uid::ROOT, Release { job, exit: Exit::default() })?;
    }
    let (filling, _) = plan(&mut core);
    let (mut refills, mut plans) = (Vec::new(), Vec::new());
    for node in (0..nodes as usize).step_by((nodes as usize / 200).max(1)) {
        let tenants: Vec<_> = core.state.index.nodes[node].tenants.keys().map(|(_, job)| *job).collect();
        tenants.into_iter().try_for_each(|job| core.release(Uid::ROOT, Release { job, exit: Exit::default() }))?;
        let began = Instant::now();
        core.schedule();
        refills.push(began.elapsed().as_secs_f64() * 1e3);
        ensure!(started(&mut core) > 0, "a freed node was not refilled");
        core.now = core.now.plus_seconds(2);
        plans.push(plan(&mut core).0);
    }
    refills.sort_by(f64::total_cmp);
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak_kb: f64 = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok())
        .context("no VmHWM")?;
    let longest = |times: &mut dyn Iterator<Item = f64>| times.fold(0.0, f64::max);
    Ok(vec![
        ("refill", refills[refills.len() / 2], "ms"),
        ("refill-p95", refills[refills.len() * 95 / 100], "ms"),
        ("plan", longest(&mut plans.iter().map(|passes| passes.iter().sum())), "ms"),
        ("pause", longest(&mut plans.iter().flatten().copied()), "ms"),
        ("fill-all", filling.iter().sum(), "ms"),
        ("memory", peak_kb / 1024.0, "MB"),
    ])
}
