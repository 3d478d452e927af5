//! Five cases of preemption under load, for the tests and the benchmark.

use std::time::{Duration, Instant};

use muster_schemas::{
    api::{Refusal, scheduler::Submit},
    config::{Alteration, Config, CustomResource, NodeConfig, PartitionConfig, Quota, Trait, ValueKind, Whom},
    event::Change,
    ids::{Token, Uid},
    job::{JobSpec, JobState, Owner},
    node::{Inventory, Load},
    orders::Report,
    pbs,
    quota::Measure,
    resources::Resources,
    time::Time,
};

use crate::{
    core::{Account, Core},
    state::State,
};

/// So many jobs of one of two users, with their `-l`. A count over 100 grows with the scale.
pub type Jobs = (u64, usize, &'static str);

#[derive(Clone, Copy)]
pub struct Scenario {
    /// With it, there is one large node, and quotas; without, there are vnodes, and an express queue.
    pub memory_mb: Option<u64>,
    /// Of the vnodes with one CPU.
    pub labels: &'static [&'static str],
    pub background: &'static [Jobs],
    pub urgent: &'static str,
}

const WITH_LIMITS: Scenario = Scenario {
    memory_mb: Some(2800),
    labels: &[],
    background: &[
        (8, 0, "select=1:ncpus=3:mem=90mb"),
        (7, 1, "select=1:ncpus=3:mem=90mb"),
        (775, 0, "select=1:ncpus=3"),
        (800, 1, "select=1:ncpus=3"),
    ],
    urgent: "select=1:ncpus=90:mem=1350mb",
};
const LISTS: [Jobs; 3] = [
    (3200, 0, "select=1:ncpus=1:qlist=list1"),
    (1, 0, "select=1:ncpus=1:qlist=list2"),
    (1, 0, "select=1:ncpus=1:qlist=list3"),
];

pub const SCENARIOS: [Scenario; 5] = [
    WITH_LIMITS,
    Scenario { memory_mb: Some(1500), ..WITH_LIMITS },
    Scenario { memory_mb: None, labels: &["list2"], background: LISTS.split_at(2).0, urgent: LISTS[1].2 },
    Scenario {
        memory_mb: None,
        labels: &["list2", "list3"],
        background: &LISTS,
        urgent: "select=1:ncpus=1:qlist=list2+1:ncpus=1:qlist=list3",
    },
    Scenario {
        memory_mb: None,
        labels: &["list2"],
        background: &[(3200, 0, "select=1:ncpus=1"), (1, 0, "select=1:ncpus=1,foo=25")],
        urgent: "select=1:ncpus=1,foo=50",
    },
];

pub struct Outcome {
    pub suspended: Vec<u64>,
    /// From the urgent job's being in the queue to its start, victims and all.
    pub decision: Duration,
}

fn arrange(config: &mut Config, scenario: &Scenario, scale: u64) {
    let quota = |name: Option<&str>, tres: &str, amount, is_soft| Quota {
        whom: Whom::User,
        name: name.map(Into::into),
        measure: Measure::Tres(tres.into()),
        amount,
        is_soft,
    };
    if let Some(memory_mb) = scenario.memory_mb {
        config.nodes[0].resources = Resources::new(75 + 4725 * scale, memory_mb);
        config.site.levels.extend([Trait::OverClusterQuota, Trait::OverPartitionQuota].map(|own| [own].into()));
        config.site.rules.quotas.push(quota(Some("user0"), "mem", 1500, false));
        config.partitions[0].policy.rules.quotas.push(quota(None, "cpu", 2, true));
        return;
    }
    config.partitions[1].policy.express_priority = Some(200);
    for (name, kind, flags) in [("qlist", ValueKind::Text, "h"), ("foo", ValueKind::Long, "q")] {
        config.site.resources.insert(name.into(), CustomResource { kind, flags: flags.into() });
    }
    config.site.counted.set(&"license/foo".into(), 50);
    let sizes =
        std::iter::repeat_n((8, &"list1"), 400 * scale as usize).chain(scenario.labels.iter().map(|label| (1, label)));
    for (number, (cpus, label)) in sizes.enumerate() {
        let (name, host, labels) =
            (format!("v{number}").into(), Some("head".into()), vec![format!("qlist={label}").into()]);
        let node = config.nodes.push_mut(NodeConfig {
            name,
            host,
            labels,
            resources: Resources::new(cpus, 0),
            ..NodeConfig::default()
        });
        config.partitions.iter_mut().for_each(|queue| queue.nodes.push(node.name.clone()));
    }
}

fn submit(core: &mut Core, queue: &str, user: usize, resources: &str) -> Result<(), Refusal> {
    let resources = resources
        .split(',')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    let spec = JobSpec {
        partitions: vec![queue.into()],
        pbs: Some(pbs::Description { resources, priority: 0 }.into()),
        ..JobSpec::default()
    };
    let owner = Owner { uid: Uid(1000 + user as u32), user: format!("user{user}").into(), ..Owner::default() };
    core.submit(
        &Account { owner, ..Account::default() },
        Submit { token: Token(core.state.next_job().0), spec, ..Submit::default() },
    )
    .map(drop)
}

/// Runs one through the real core. `scale` multiplies the cluster and its running jobs.
pub fn rehearse(scenario: &Scenario, scale: u64) -> Result<Outcome, Refusal> {
    let queue =
        |name: &str| PartitionConfig { name: name.into(), nodes: vec!["head".into()], ..PartitionConfig::default() };
    let nodes = vec![NodeConfig { name: "head".into(), ..NodeConfig::default() }];
    let mut config = Config { nodes, partitions: vec![queue("workq"), queue("urgent")], ..Config::default() };
    let mut core = Core::new(State::default(), Time::from_seconds(1), Uid::ROOT, "/".into());
    core.configure(Uid::ROOT, config.clone())?;
    core.report(
        &"head".into(),
        Report::State {
            inventory: Inventory::default(),
            load: Load::default(),
            running: Vec::new(),
            ended: Vec::new(),
        },
    );
    arrange(&mut config, scenario, scale);
    core.alter(Uid::ROOT, &Alteration::Replace(core.state.config.digest(), config.into()))?;
    for &(count, user, resources) in scenario.background {
        (0..if count > 100 { count * scale } else { count })
            .try_for_each(|_| submit(&mut core, "workq", user, resources))?;
        core.schedule();
        core.now = core.now.plus_seconds(1);
    }
    let is_running =
        |core: &Core| core.state.jobs.values().next_back().is_some_and(|job| job.state == JobState::Running);
    let was_full = core.state.index.ready.is_empty();
    submit(&mut core, "urgent", 0, scenario.urgent)?;
    core.take_events();
    let began = Instant::now();
    core.schedule();
    let decision = began.elapsed();
    let events = core.take_events().into_iter();
    let mut suspended: Vec<u64> = events
        .filter_map(|event| if let Change::JobSuspended { job, .. } = event.change { Some(job.0) } else { None })
        .collect();
    suspended.sort_unstable();
    (was_full && is_running(&core)).then_some(Outcome { suspended, decision }).ok_or(Refusal::NotStarted)
}
