//! Three real cores, with nodes that do as they are told, and links that lose, repeat and reorder what they carry.

use std::{collections::BTreeMap, path::Path, time::Duration};

use muster_scheduler::{
    core::{Account, Core},
    state::State,
};
use muster_schemas::{
    api::{
        federation::{Collect, Confer, Deliver, SiteView, Sites},
        scheduler::{Action, Control, Filter, JobUpdate, Submit},
    },
    codec,
    config::Loader,
    event::{Event, PartEnd},
    federation::{Member, Post},
    ids::{JobId, Name, Selector, StepKey, Token, Uid},
    job::{ArraySpec, Batch, Exit, JobSpec, JobState, Owner},
    node::{Inventory, Load},
    orders::{EndedPart, Order, Report},
    request::{Chunk, Request},
    resources::Resources,
    time::Time,
};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

const NAMES: [&str; 3] = ["a", "b", "c"];
/// The last is too small for some jobs.
const CPUS: [u64; 3] = [2, 3, 1];

#[derive(Clone, Debug)]
enum Happening {
    Submit {
        at: usize,
        sites: u8,
        cpus: u64,
        tasks: Option<(u32, Option<u32>)>,
        after: Option<usize>,
    },
    Act {
        job: usize,
        action: Action,
    },
    End {
        at: usize,
        which: usize,
    },
    /// Whatever letters have not been acknowledged set out, after so many of them.
    Send {
        from: usize,
        to: usize,
        skipping: u64,
    },
    Arrive {
        which: usize,
        is_acknowledged: bool,
        comes_again: bool,
    },
    Lose(usize),
    Exchange,
    TimePasses(u64),
    Crash(usize),
}

fn happenings() -> impl Strategy<Value = Happening> {
    let tasks = prop::option::weighted(0.4, (0..6u32, prop::option::of(1..3u32)));
    let submit = (0..3usize, 1..8u8, 1..3u64, tasks, prop::option::weighted(0.3, 0..100usize));
    let rename = Action::Update(JobUpdate { name: Some("other".into()), ..JobUpdate::default() }.into());
    let actions =
        [Action::Cancel, Action::Hold { by_user: true }, Action::Release, Action::Requeue { hold: None }, rename];
    let (site, any) = (0..3usize, 0..100usize);
    prop_oneof![
        4 => submit.prop_map(|(at, sites, cpus, tasks, after)| Happening::Submit { at, sites, cpus, tasks, after }),
        3 => (any.clone(), prop::sample::select(actions.to_vec())).prop_map(|(job, action)| Happening::Act { job, action }),
        4 => (site.clone(), any.clone()).prop_map(|(at, which)| Happening::End { at, which }),
        8 => (site.clone(), site.clone(), prop_oneof![3 => Just(0), 1 => 0..3u64]).prop_map(|(from, to, skipping)| Happening::Send { from, to, skipping }),
        8 => (any.clone(), prop::bool::ANY, prop::bool::ANY)
            .prop_map(|(which, is_acknowledged, comes_again)| Happening::Arrive { which, is_acknowledged, comes_again }),
        1 => any.prop_map(Happening::Lose),
        4 => Just(Happening::Exchange),
        1 => prop_oneof![Just(3), Just(400)].prop_map(Happening::TimePasses),
        1 => site.prop_map(Happening::Crash),
    ]
}

fn user() -> Account {
    Account { owner: Owner { uid: Uid(7), user: "ann".into(), ..Owner::default() }, ..Account::default() }
}

struct Site {
    core: Core,
    journal: Vec<Event>,
    /// With the job and task that each is of.
    running: Vec<(StepKey, Work)>,
}

type Work = (JobId, Option<u32>);
type Row = (JobId, Vec<Option<u32>>, JobState);

#[derive(Default)]
struct World {
    sites: Vec<Site>,
    in_flight: Vec<(usize, usize, Post)>,
    /// With the origin and the tasks.
    jobs: Vec<(JobId, usize, Vec<Option<u32>>)>,
    launched: BTreeMap<(Work, u32), usize>,
    /// The latest that each site's accounting has of each attempt.
    accounted: BTreeMap<(JobId, u32, usize), Row>,
}

impl World {
    fn new() -> Self {
        let mut world = Self::default();
        for (name, cpus) in NAMES.iter().zip(CPUS) {
            let text = format!(
                "ClusterName={name}\nNodeName=n CPUs={cpus} RealMemory=100\nPartitionName={name} Nodes=ALL Default=YES\n"
            );
            let read = |path: &Path| Ok(if path.ends_with("slurm.conf") { text.clone().into() } else { Vec::new() });
            let mut core = Core::new(State::default(), Time::from_seconds(1 << 30), Uid::ROOT, "/".into());
            core.configure(Uid::ROOT, Loader::new(read).load(Path::new("/slurm.conf")).unwrap()).unwrap();
            world.sites.push(Site { core, journal: Vec::new(), running: Vec::new() });
        }
        (0..3).for_each(|at| world.wake(at));
        world
    }

    fn wake(&mut self, at: usize) {
        let Site { core, running, .. } = &mut self.sites[at];
        let running = running.iter().map(|(key, _)| *key).collect();
        core.report(
            &"n".into(),
            Report::State { inventory: Inventory::default(), load: Load::default(), running, ended: Vec::new() },
        );
        let member = |site: usize| Member {
            name: NAMES[site].into(),
            id: Token(site as u64),
            number: 1 + site as u16,
            features: Vec::new(),
        };
        let all = (0..3).map(|step| SiteView { member: member((at + step) % 3), is_up: true, ..SiteView::default() });
        core.confer(Uid::ROOT, Confer(Sites { federation: "f".into(), all: all.collect() })).unwrap();
        self.commit(at);
    }

    fn commit(&mut self, at: usize) {
        let core = &mut self.sites[at].core;
        core.now = core.now + Duration::from_millis(1);
        core.run_timers();
        core.schedule();
        let (batch, orders) = core.take_batch();
        core.forget_old_jobs();
        assert_eq!(core.state.index, core.state.fresh_index());
        assert_eq!(core.state.blobs.len(), core.state.index.blob_users.len());
        self.sites[at].journal.extend(codec::decode::<Vec<Event>>(&codec::encode(&batch.events)).unwrap());
        for job in batch.ledger.jobs.0 {
            let tasks = job.array.as_ref().map_or(vec![None], |part| part.tasks.iter().map(Some).collect());
            let before = self.accounted.insert((job.id, job.attempt, at), (job.family(), tasks, job.state));
            assert!(before.is_none_or(|(.., state)| !state.is_final()), "{job:?} has ended twice");
        }
        for order in orders {
            let Order::Launch(launch) = codec::decode(&order.order).unwrap() else { continue };
            let job = launch.job.0;
            let work = (job.family(), job.array_task().map(|(_, task)| task));
            let running = || self.sites.iter().flat_map(|site| &site.running);
            assert!(running().all(|(key, other)| *other != work && key.job != job.id), "{work:?} runs twice at once");
            let siblings = running().filter(|(_, (family, _))| *family == work.0).count();
            assert!(job.throttle().is_none_or(|most| siblings < most as usize), "{work:?} is past its throttle");
            assert!(self.launched.insert((work, job.attempt), at).is_none(), "{work:?} ran twice");
            self.sites[at].running.push((launch.step.key, work));
        }
    }

    fn acknowledge(&mut self, from: usize, to: usize, acknowledged: u64) -> u64 {
        let call = Collect { site: NAMES[to].into(), after: 0, acknowledged };
        let after = self.sites[from].core.acknowledge(Uid::ROOT, &call).unwrap();
        self.commit(from);
        after
    }

    fn collect(&mut self, from: usize, to: usize, skipping: u64) -> Option<Post> {
        let after = (from != to).then(|| self.acknowledge(from, to, 0))?;
        let post = self.sites[from].core.collect(&Name::from(NAMES[to]), after + skipping)?;
        Some(codec::decode(&codec::encode(&post)).unwrap())
    }

    fn deliver(&mut self, from: usize, to: usize, post: Post, is_acknowledged: bool) {
        let call = Deliver { site: NAMES[from].into(), post };
        let taken = self.sites[to].core.deliver(Uid::ROOT, call, &mut |_| Some(user())).unwrap();
        self.commit(to);
        is_acknowledged.then(|| self.acknowledge(from, to, taken));
    }

    /// Says whether there were any letters.
    fn exchange(&mut self) -> bool {
        let pairs = (0..9).map(|pair| (pair / 3, pair % 3));
        pairs.filter_map(|(from, to)| self.collect(from, to, 0).map(|post| self.deliver(from, to, post, true))).count()
            > 0
    }

    fn control(&mut self, at: usize, call: Control) {
        self.sites[at].core.control(user().owner.uid, &[], call);
        self.commit(at);
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Submit { at, sites, cpus, tasks, after } => {
                let chunk = Chunk { each: Resources::new(cpus, 1), ..Chunk::default() };
                let spec = JobSpec {
                    request: Request { chunks: vec![chunk], ..Request::default() }.into(),
                    array: tasks.map(|(last, throttle)| ArraySpec { tasks: (0..=last).collect(), throttle }),
                    batch: Some(Batch::default()),
                    ..JobSpec::default()
                };
                let before = after.filter(|_| !self.jobs.is_empty()).map(|place| self.jobs[place % self.jobs.len()].0);
                let call = Submit {
                    token: Token(self.jobs.len() as u64),
                    spec,
                    script: vec![sites].into(),
                    dependency: before.map(|job| format!("afterany:{job}").parse().unwrap()).unwrap_or_default(),
                    clusters: (0..3).filter(|site| sites >> site & 1 == 1).map(|site| NAMES[site].into()).collect(),
                    ..Submit::default()
                };
                if let Ok(submitted) = self.sites[at].core.submit(&user(), call) {
                    let tasks = tasks.map_or(vec![None], |(last, _)| (0..=last).map(Some).collect());
                    self.jobs.push((submitted.job, at, tasks));
                }
                self.commit(at);
            }
            Happening::Act { job, action } if !self.jobs.is_empty() => {
                let (job, origin, _) = self.jobs[job % self.jobs.len()];
                self.control(origin, Control::of(Selector::from(job), action));
            }
            Happening::End { at, which } if !self.sites[at].running.is_empty() => {
                let Site { core, running, .. } = &mut self.sites[at];
                let (key, _) = running.remove(which % running.len());
                let part =
                    EndedPart { key, end: PartEnd { exit: Exit::code(0), ..PartEnd::default() }, history: Vec::new() };
                core.report(&"n".into(), Report::Ended { incarnation: Default::default(), part });
                self.commit(at);
            }
            Happening::Send { from, to, skipping } => {
                let post = self.collect(from, to, skipping);
                self.in_flight.extend(post.map(|post| (from, to, post)));
            }
            Happening::Arrive { which, is_acknowledged, comes_again } if !self.in_flight.is_empty() => {
                let (from, to, post) = self.in_flight.remove(which % self.in_flight.len());
                self.in_flight.extend(comes_again.then(|| (from, to, post.clone())));
                self.deliver(from, to, post, is_acknowledged);
            }
            Happening::Lose(which) if !self.in_flight.is_empty() => {
                drop(self.in_flight.remove(which % self.in_flight.len()))
            }
            Happening::Exchange => _ = self.exchange(),
            Happening::TimePasses(seconds) => {
                for at in 0..3 {
                    let core = &mut self.sites[at].core;
                    core.review_claims();
                    core.now = core.now.plus_seconds(seconds);
                    core.review_claims();
                    self.commit(at);
                }
            }
            Happening::Crash(at) => {
                self.commit(at);
                let (Site { core, journal, .. }, mut state) = (&mut self.sites[at], State::default());
                journal.iter().for_each(|event| state.apply(event));
                assert_eq!((&state.jobs, &state.federation), (&core.state.jobs, &core.state.federation));
                let mut state: State = codec::decode(&codec::encode(&state)).unwrap();
                state.rebuild_index();
                *core = Core::new(state, core.now, Uid::ROOT, "/".into());
                self.wake(at);
            }
            _ => {}
        }
    }

    fn heal(&mut self) {
        for round in 0.. {
            assert!(round < 500, "the letters go round in a circle");
            for at in 0..3 {
                let jobs = self.sites[at].core.state.jobs.values();
                let unwanted = jobs.filter(|job| job.hold == Some(muster_schemas::job::Hold::NoSite));
                let jobs: Vec<_> = unwanted.map(|job| job.id).collect();
                jobs.into_iter().for_each(|job| self.control(at, Control::of(job, Action::Cancel)));
            }
            let filter = Filter { states: vec![JobState::Pending], ..Filter::default() };
            (0..3).for_each(|at| self.control(at, Control { filter: filter.clone(), action: Action::Release }));
            let busy = (0..3).find(|at| !self.sites[*at].running.is_empty());
            busy.into_iter().for_each(|at| self.happen(Happening::End { at, which: 0 }));
            if !self.exchange() && busy.is_none() {
                return;
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 150, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_job_runs_once_and_the_sites_agree(history in vec(happenings(), 0..120)) {
        let mut world = World::new();
        history.into_iter().for_each(|happening| world.happen(happening));
        world.heal();
        for Site { core, .. } in &world.sites {
            let stuck: Vec<_> = core.state.jobs.values().filter(|job| !job.state.is_final()).collect();
            prop_assert!(stuck.is_empty(), "{stuck:#?}");
            prop_assert!(core.state.federation.watches.is_empty());
            prop_assert_eq!(&core.state.index.nodes[0].room.allocated, &Resources::default());
        }
        // Each attempt is in one site's accounting: the one that ran it, if any did.
        let mut attempts = BTreeMap::new();
        for ((_, attempt, at), (family, tasks, state)) in world.accounted.iter().filter(|(_, row)| row.2 != JobState::Revoked) {
            prop_assert!(state.is_final(), "{family} is {state:?} at {at}");
            for task in tasks {
                let key = ((*family, *task), *attempt);
                prop_assert!(attempts.insert(key, *state).is_none(), "{key:?} is accounted for twice");
                prop_assert!(world.launched.get(&key).map_or(*state != JobState::Completed, |site| site == at));
            }
        }
        for (job, _, tasks) in &world.jobs {
            for task in tasks {
                let last = attempts.range(((*job, *task), 0)..=((*job, *task), u32::MAX)).next_back();
                prop_assert!(last.is_some_and(|(_, state)| *state != JobState::Requeued), "{job} {task:?} is lost: {last:?}");
            }
        }
    }
}
