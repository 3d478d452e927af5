//! Random histories through the real core, with nodes that do as they are told and a virtual clock.

use std::{collections::HashSet, path::Path, time::Duration};

use muster_scheduler::{
    core::{Account, Core, Dispatch},
    state::State,
};
use muster_schemas::{
    accounts::{Accounts, Association, Edit, Key, Qos},
    api::{
        policy::{EditAccounts, Reserve},
        scheduler::{Action, Control, Filter, StartStep, Submit},
    },
    codec,
    config::{Alteration, Config, Loader, PreemptMode, Quota, Trait, Whom},
    event::{Change, Event, PartEnd},
    gres::{Asked, SHARD, Wish},
    ids::{Incarnation, JobId, Name, Selector, StepId, StepKey, Token, Uid},
    job::{ArraySpec, Batch, Exit, JobSpec, JobState, Owner},
    node::{Inventory, Load},
    orders::{EndedPart, Order, Report},
    quota::{self, Measure, Scope},
    request::{self, Chunk, NodeRange, Request},
    reservation::Reservation,
    resources::Resources,
    step::{StepRequest, StepSpec},
    text::IndexSet,
    time::{Time, TimeLimit},
};
use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

const CONFIG: &str = "MinJobAge=100\nProlog=/p\nEpilog=/e\nNodeName=n[0-1] CPUs=4 RealMemory=400 Gres=gpu:a:1,gpu:b:2,shard:6\nNodeName=n2 CPUs=8 RealMemory=200 Gres=gpu:2\n\
                      PartitionName=main Nodes=ALL Default=YES\nPartitionName=side Nodes=n[1-2] PriorityTier=2\nLicenses=tool:3\n";
const LIMITED: &str = "AccountingStorageEnforce=limits\n";
const POLICIES: [&str; 9] = [
    "PriorityType=priority/basic",
    "PriorityType=priority/muster",
    "PriorityType=priority/basic\nSchedulerType=sched/builtin",
    "PriorityWeightFairShare=1000\nPriorityWeightJobSize=100\nSelectTypeParameters=CR_CPU_Memory,CR_LLN",
    "PreemptType=preempt/partition_prio\nPreemptMode=SUSPEND,GANG",
    "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPriorityType=priority/muster",
    "PreemptType=preempt/qos\nPreemptMode=REQUEUE",
    "# levels, with suspension",
    "# levels, with requeueing",
];
const MOST_CPUS: u64 = 12;
const MOST_JOBS: u64 = 3;

#[derive(Clone, Debug)]
enum Happening {
    Submit {
        request: Box<Request>,
        tasks: Option<(u32, Option<u32>)>,
        waits_for: Option<(&'static str, u64)>,
        side: bool,
        is_urgent: bool,
        seconds: u64,
        /// The request of a second component.
        second: Option<Box<Request>>,
    },
    Step {
        job: u64,
        tasks: u32,
        exact: bool,
        gres: Option<Box<Asked>>,
    },
    Act {
        job: u64,
        task: Option<u32>,
        action: Action,
    },
    PartExits {
        which: usize,
        code: u8,
    },
    KeeperDies(usize),
    TimePasses(u64),
    Reserve {
        node: usize,
        after: u64,
        seconds: u64,
    },
    /// The scheduler comes back from a snapshot.
    Restart,
}

fn gres() -> impl Strategy<Value = Asked> {
    let wish = prop::sample::select(&["gpu:1", "gpu:2", "gpu:4", "gpu:b:1", "gpu:b:3", "shard:1", "shard:2"][..]);
    (wish, 0..3usize, 0..3u32).prop_map(|(wish, way, cpus_per_gpu)| {
        let mut asked = Asked { cpus_per_gpu, ..Asked::default() };
        *[&mut asked.listed, &mut asked.per_task, &mut asked.gpus][way] = Wish::parse("", wish).unwrap();
        asked
    })
}

fn requests() -> impl Strategy<Value = Request> {
    let chunk =
        (option::of(1..7u32), option::of((1..3u32, 0..2u32)), option::weighted(0.2, 1..3u32), 1..3u64, 1..120u64)
            .prop_map(|(copies, nodes, copies_per_node, cpus, memory)| {
                let nodes = nodes.map(|(min, more)| NodeRange { min, max: min + more });
                Chunk { copies, copies_per_node, nodes, each: Resources::new(cpus, memory), ..Chunk::default() }
            });
    let node = || option::weighted(0.2, (0..3).prop_map(|number| Name::from(format!("n{number}"))));
    let chunks = (vec(chunk, 1..3), option::weighted(0.4, gres())).prop_map(|(mut chunks, asked)| {
        asked.iter().for_each(|asked| asked.shape(&mut chunks[0]));
        chunks.truncate(if asked.is_some() { 1 } else { 2 });
        chunks
    });
    (chunks, node(), node(), prop::bool::weighted(0.1), option::weighted(0.3, 1..4)).prop_map(
        |(chunks, required, excluded, exclusive, licenses)| Request {
            licenses: licenses
                .map(|count| quota::parse_licenses(&format!("tool:{count}")).unwrap())
                .unwrap_or_default(),
            chunks,
            required: required.into_iter().collect(),
            excluded: excluded.into_iter().collect(),
            exclusive,
            ..Request::default()
        },
    )
}

fn happenings() -> impl Strategy<Value = Happening> {
    let kinds =
        prop::sample::select(&["after", "afterany", "afterok", "afternotok", "aftercorr", "singleton,after"][..]);
    let actions = prop::sample::select(vec![
        Action::Cancel,
        Action::Hold { by_user: true },
        Action::Release,
        Action::Requeue { hold: None },
        Action::Suspend,
    ]);
    prop_oneof![
        6 => (requests().prop_map(Box::new), option::weighted(0.3, (0..5u32, option::of(1..3u32))), option::weighted(0.3, (kinds, 1..12u64)), any::<bool>(), option::weighted(0.2, requests().prop_map(Box::new)), any::<bool>(), 100..400u64)
            .prop_map(|(request, tasks, waits_for, side, second, is_urgent, seconds)| Happening::Submit { request, tasks, waits_for, side, second, is_urgent, seconds }),
        3 => (1..12u64, 1..4u32, any::<bool>(), option::of(gres().prop_map(Box::new))).prop_map(|(job, tasks, exact, gres)| Happening::Step { job, tasks, exact, gres }),
        3 => (1..12u64, option::of(0..5u32), actions).prop_map(|(job, task, action)| Happening::Act { job, task, action }),
        6 => (any::<usize>(), 0..2u8).prop_map(|(which, code)| Happening::PartExits { which, code }),
        1 => (0..3usize).prop_map(Happening::KeeperDies),
        1 => (0..200u64).prop_map(Happening::TimePasses),
        1 => Just(Happening::Restart),
        1 => (0..3usize, 0..500u64, 60..500u64).prop_map(|(node, after, seconds)| Happening::Reserve { node, after, seconds }),
    ]
}

struct World {
    core: Core,
    journal: Vec<Event>,
    incarnations: [u64; 3],
    running: Vec<(Name, StepKey)>,
    ever_launched: HashSet<(Name, StepKey)>,
    /// Each attempt of each job or array task that has started.
    ever_started: HashSet<(JobId, Option<u32>, u32)>,
    tokens: u64,
}

impl World {
    fn new(policy: &str, is_limited: bool) -> Self {
        let config = [CONFIG, if is_limited { LIMITED } else { "" }, policy].concat();
        let read = |path: &Path| Ok(if path.ends_with("slurm.conf") { config.clone().into() } else { Vec::new() });
        let mut core = Core::new(State::default(), Time::from_seconds(1), Uid::ROOT, "/".into());
        core.configure(Uid::ROOT, Loader::new(read).load(Path::new("/slurm.conf")).unwrap()).unwrap();
        if policy.starts_with("# levels") {
            let mut config = Config::clone(&core.state.config);
            config.partitions[1].policy.express_priority = Some(200);
            config.site.levels.push([Trait::OverPartitionQuota].into());
            config.site.methods.retain(|mode| *mode != PreemptMode::Suspend || policy.ends_with("suspension"));
            config.partitions[0].policy.rules.quotas.push(Quota {
                whom: Whom::User,
                name: None,
                measure: Measure::Running,
                amount: 1,
                is_soft: true,
            });
            core.alter(Uid::ROOT, &Alteration::Replace(core.state.config.digest(), config.into())).unwrap();
        }
        let mut wanted = Accounts::default();
        wanted.qos.insert("urgent".into(), Qos { preempts: ["normal".into()].into(), ..Qos::default() });
        wanted.associations.get_mut(&Key::new("root", "", "")).unwrap().limits =
            [((Scope::Group, Measure::Tres("cpu".into())), MOST_CPUS), ((Scope::User, Measure::Running), MOST_JOBS)]
                .into();
        let edits = core.state.accounts.edits_to(&wanted);
        core.edit_accounts(EditAccounts { token: Token(0), version: 0, edits, resets: Vec::new() }).unwrap();
        let (journal, running, ever_launched, ever_started) = Default::default();
        let mut world = Self { core, journal, incarnations: [0; 3], running, ever_launched, ever_started, tokens: 0 };
        (0..3).for_each(|node| world.report(node));
        world.commit();
        world
    }

    fn report(&mut self, node: usize) {
        let name = Name::from(format!("n{node}"));
        let inventory = Inventory { incarnation: Incarnation(self.incarnations[node]), ..Inventory::default() };
        let running = self.running.iter().filter(|(on, _)| *on == name).map(|(_, key)| *key).collect();
        self.core.report(&name, Report::State { inventory, load: Load::default(), running, ended: Vec::new() });
    }

    fn end_part(&mut self, which: usize, code: u8) {
        let (node, key) = self.running.remove(which);
        let incarnation = Incarnation(self.incarnations[node[1..].parse::<usize>().unwrap()]);
        let end = PartEnd { exit: Exit::code(if key.step.is_sites() { 0 } else { code }), ..PartEnd::default() };
        self.core.report(&node, Report::Ended { incarnation, part: EndedPart { key, end, history: Vec::new() } });
    }

    /// Refusals are part of the test: they must change nothing.
    fn happen(&mut self, happening: Happening) {
        self.tokens += 1;
        let token = Token(self.tokens);
        match happening {
            // A job that is resumed by order shares its CPUs, which would hide a displaced one that does.
            Happening::Act { action: Action::Suspend, .. } if self.core.state.index.preempt_by.is_some() => {}
            Happening::Submit { request, tasks, waits_for, side, second, is_urgent, seconds } => {
                let spec = JobSpec {
                    request: request.into(),
                    partitions: if side { vec!["side".into(), "main".into()] } else { Vec::new() },
                    array: tasks.map(|(last, throttle)| ArraySpec { tasks: (0..=last).collect(), throttle }),
                    batch: Some(Batch::default()),
                    time_limit: Some(TimeLimit::Seconds(seconds)),
                    qos: if is_urgent { "urgent" } else { "normal" }.into(),
                    cancel_if_hopeless: Some(true),
                    ..JobSpec::default()
                };
                let dependency =
                    waits_for.map(|(kind, job)| format!("{kind}:{job}").parse().unwrap()).unwrap_or_default();
                let components = second
                    .into_iter()
                    .map(|request| JobSpec { request: request.into(), array: None, ..spec.clone() })
                    .collect();
                let script = vec![(self.tokens % 3) as u8].into();
                let submitted = self.core.submit(
                    &Account { owner: Owner { user: "root".into(), ..Owner::default() }, ..Account::default() },
                    Submit { token, components, spec, script, dependency, ..Submit::default() },
                );
                if let Some(job) = submitted.ok().filter(|job| !job.warnings.is_empty()) {
                    self.core.control(Uid::ROOT, &[], Control::of(job.job, Action::Cancel));
                }
            }
            Happening::Step { job, tasks, exact, gres } => {
                let request = StepRequest { tasks: Some(tasks), exact, gres, ..StepRequest::default() };
                let _ = self.core.start_step(
                    Uid::ROOT,
                    &StartStep {
                        job: JobId(job),
                        token,
                        specs: vec![(0, StepSpec { request, ..StepSpec::default() })],
                        ..StartStep::default()
                    },
                );
            }
            Happening::Act { job, task, action } => {
                self.core.control(
                    Uid::ROOT,
                    &[],
                    Control::of(
                        Selector { job: JobId(job), tasks: task.map(IndexSet::one), offset: None, step: None },
                        action,
                    ),
                );
            }
            Happening::PartExits { which, code } if !self.running.is_empty() => {
                self.end_part(which % self.running.len(), code)
            }
            Happening::PartExits { .. } => {}
            Happening::KeeperDies(node) => {
                self.incarnations[node] += 1;
                self.running.retain(|(on, _)| **on != format!("n{node}"));
                self.report(node);
            }
            Happening::TimePasses(seconds) => {
                self.core.now = self.core.now.plus_seconds(seconds);
                self.core.forget_old_jobs();
            }
            Happening::Reserve { node, after, seconds } => {
                let (start, nodes) = (self.core.now.plus_seconds(after), vec![format!("n{node}").into()]);
                let reservation =
                    Reservation { start, seconds, nodes, users: vec!["other".into()], ..Reservation::default() }.into();
                let _ = self.core.reserve(Reserve::Put { token, reservation, is_new: true, node_count: None });
            }
            Happening::Restart => {
                let mut state: State = codec::decode(&codec::encode(&self.core.state)).unwrap();
                state.rebuild_index();
                self.core = Core::new(state, self.core.now, Uid::ROOT, "/".into());
                (0..3).for_each(|node| self.report(node));
            }
        }
    }

    fn commit(&mut self) {
        self.core.now = self.core.now.plus_seconds(1);
        self.core.run_timers();
        self.core.schedule();
        let (batch, orders) = self.core.take_batch();
        self.journal.extend(codec::decode::<Vec<Event>>(&codec::encode(&batch.events)).unwrap());
        for event in &batch.events {
            let Change::JobStarted { time_limit, shares, .. } = &event.change else { continue };
            let (now, end) = (self.core.now, time_limit.after(self.core.now).unwrap_or(Time(i64::MAX)));
            let mut in_the_way =
                self.core.state.reservations.values().filter(|other| other.start < end && other.end() > now);
            assert!(
                in_the_way.all(|other| shares.iter().all(|share| !other.nodes.contains(&share.node))),
                "a job runs into a reservation"
            );
        }
        let is_heard = |to: &Dispatch| to.incarnation.0 == self.incarnations[to.node[1..].parse::<usize>().unwrap()];
        for dispatch in orders.into_iter().filter(is_heard) {
            if let Order::Launch(launch) = codec::decode(&dispatch.order).unwrap() {
                let (job, part) = (&launch.job.0, (dispatch.node, launch.step.key));
                assert!(self.ever_launched.insert(part.clone()), "{part:?} was launched twice");
                let attempt = (job.family(), job.array_task().map(|(_, task)| task), job.attempt);
                assert!(part.1.step != StepId::Batch || self.ever_started.insert(attempt), "{attempt:?} ran twice");
                self.running.push(part);
            }
        }
        assert!(self.journal.len() < 20_000, "the jobs go round in a circle");
        check(&self.core.state);
        // Otherwise a job could end in the instant of its suspension, and show no sign of it.
        self.core.now = self.core.now + Duration::from_millis(1);
    }

    /// Lets all that runs end, and all reservations pass.
    fn drain(&mut self) {
        while !self.running.is_empty() || !self.core.state.reservations.is_empty() {
            if self.running.is_empty() {
                self.happen(Happening::TimePasses(100))
            } else {
                self.end_part(0, 0)
            }
            self.commit();
        }
    }
}

/// The shares fit in `room`, and no CPU is in two of them.
fn check_shares<'a>(
    shares: impl Iterator<Item = &'a request::Share> + Clone,
    room: &Resources,
    may_use: impl Fn(u32) -> bool,
) {
    assert!(
        shares.clone().map(|share| &share.resources).sum::<Resources>().fits_in(room),
        "{:?}",
        shares.collect::<Vec<_>>()
    );
    let mut given = HashSet::new();
    for share in shares {
        assert_eq!(u64::from(share.cpu_ids.len()), share.resources.cpus);
        assert!(share.cpu_ids.iter().all(|cpu| may_use(cpu) && given.insert(cpu)));
    }
}

/// Each share has as many GPUs as it counts, or one for its shards, and none is given twice.
fn check_gpus<'a>(shares: impl Iterator<Item = &'a request::Share>) {
    let mut halves = [0; 3];
    for share in shares {
        let (gpus, shards) = (share.resources.get(quota::GPU), share.resources.get(SHARD));
        assert_eq!(u64::from(share.devices.len()), gpus + shards.min(1), "{share:?}");
        share.devices.iter().for_each(|id| halves[id as usize] += if gpus > 0 { 2 } else { shards });
    }
    assert!(halves.iter().all(|used| *used <= 2), "{halves:?}");
}

fn check(state: &State) {
    assert_eq!(state.index, state.fresh_index());
    assert_eq!(state.blobs.len(), state.index.blob_users.len());
    let holding = || state.jobs.values().filter(|job| job.state.holds_resources());
    for node in &state.config.nodes {
        // A suspended job has no CPUs, and one that is ended while suspended takes them back to die on.
        let shares = holding()
            .filter(|job| {
                if state.index.preempt_by.is_some() {
                    job.state == JobState::Running
                } else {
                    job.pauses == Default::default()
                }
            })
            .flat_map(|job| &job.shares)
            .filter(|share| share.node == node.name);
        check_shares(shares, &node.resources, |cpu| u64::from(cpu) < node.resources.cpus);
    }
    let charged = || {
        holding()
            .filter(|job| !job.has_yielded() && (job.state != JobState::Completing || job.pauses == Default::default()))
    };
    for node in &state.config.nodes {
        check_gpus(charged().flat_map(|job| &job.shares).filter(|share| share.node == node.name));
    }
    assert!(charged().map(|job| job.spec.request.licenses.get("license/tool")).sum::<u64>() <= 3);
    if state.config.settings.scheduling.enforces("limits") && state.accounts.version == 1 {
        let counted = || charged().filter(|job| job.state != JobState::Completing);
        assert!(
            counted().count() as u64 <= MOST_JOBS
                && counted().map(|job| job.resources().cpus).sum::<u64>() <= MOST_CPUS
        );
    }
    for job in holding() {
        let (request, has) = (&job.spec.request, |node: &Name| job.shares.iter().any(|share| share.node == *node));
        assert!(request.required.iter().all(has) && !request.excluded.iter().any(has));
        assert!(
            job.resources().cpus >= request.minimum().cpus
                && job.resources().get(quota::GPU) >= request.minimum().get(quota::GPU)
                && job.node_count() >= request.min_nodes()
        );
        assert!(job.throttle().is_none_or(|most| state.index.arrays[&job.family()].running <= most));
        for own in &job.shares {
            let steps: Vec<_> = state.running_steps(job.id).filter(|step| step.key.step.has_client()).collect();
            let shares = steps.iter().flat_map(|step| &step.shares).filter(|share| share.node == own.node);
            assert!(shares.clone().flat_map(|share| share.devices.iter()).all(|id| own.devices.contains(id)));
            check_gpus(shares.clone());
            check_shares(shares, &Resources { memory_mb: u64::MAX, ..own.resources.clone() }, |cpu| {
                own.cpu_ids.contains(cpu)
            });
        }
    }
}

#[test]
fn an_old_allocation_can_still_be_abandoned() {
    let mut world = World::new("", false);
    let request =
        Request { chunks: vec![Chunk { each: Resources::new(1, 1), ..Chunk::default() }], ..Request::default() };
    let submit = Submit {
        token: Token(0),
        spec: JobSpec { request: request.into(), ..JobSpec::default() },
        ..Submit::default()
    };
    let job = world.core.submit(&Account::default(), submit).unwrap().job;
    for happening in [Happening::TimePasses(10_000), Happening::Restart, Happening::TimePasses(10_000)] {
        world.happen(happening);
        world.commit();
    }
    world.core.abandon(Uid::ROOT, Token(0));
    assert_eq!(world.core.state.jobs[&job].outcome.unwrap().state, JobState::Cancelled);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 600, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_given_twice_or_leaked_every_job_ends_and_replay_agrees(history in vec(happenings(), 0..60), policy in prop::sample::select(&POLICIES[..]), is_limited: bool) {
        let mut world = World::new(policy, is_limited);
        for happening in history {
            world.happen(happening);
            world.commit();
        }
        let filter = Filter { states: vec![JobState::Pending, JobState::Completing], ..Filter::default() };
        world.core.control(Uid::ROOT, &[], Control { filter, action: Action::Release });
        world.commit();
        let filter = Filter { states: vec![JobState::Suspended], ..Filter::default() };
        world.core.control(Uid::ROOT, &[], Control { filter, action: Action::Resume });
        world.commit();
        world.drain();
        // Some ask for more than the limits ever allow.
        let edits = vec![Edit::Association(Key::new("root", "", ""), Some(Association::default()))];
        world.core.edit_accounts(EditAccounts { token: Token(u64::MAX), version: 1, edits, resets: Vec::new() }).unwrap();
        world.commit();
        world.drain();
        let state = &world.core.state;
        let stuck: Vec<_> = state.jobs.values().filter(|job| !job.state.is_final()).map(|job| (job.display_id(), job.state, &job.dependency)).collect();
        prop_assert!(stuck.is_empty(), "{policy} {is_limited} {stuck:?}");
        prop_assert!(state.index.nodes.iter().all(|node| node.room.allocated == Resources::default() && node.parts.is_empty()));

        let mut replayed = State::default();
        world.journal.iter().for_each(|event| replayed.apply(event));
        prop_assert_eq!((&replayed.jobs, &replayed.steps, &replayed.blobs), (&state.jobs, &state.steps, &state.blobs));
        let learned = |state: &State| codec::encode(&(&state.usage, &state.habits, &state.accounts));
        prop_assert_eq!(learned(&replayed), learned(state));
    }
}
