//! Replays a workload through the real core in virtual time. The machine is one node, so processors are only counted.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
};

use muster_schemas::{
    accounts::{Account as Project, Association, Edit, Key, ROOT, User},
    api::{
        Refusal,
        policy::EditAccounts,
        scheduler::{Release, Submit},
    },
    config::{Config, NodeConfig},
    event::Change,
    ids::{JobId, Name, Token, Uid},
    job::{Exit, JobSpec, Owner},
    node::{Inventory, Load},
    orders::Report,
    request::{Chunk, Request},
    resources::Resources,
    time::{Time, TimeLimit},
};

use crate::{
    core::{Account, Core},
    state::State,
};

#[derive(Debug)]
pub struct Arrival {
    pub submitted: i64,
    pub run_seconds: u64,
    pub limit_seconds: u64,
    pub cpus: u64,
    pub user: i64,
    pub group: i64,
}

/// When each job started, if it did. They must be in order of submission. Only the settings of `config` and the rules
/// of its first partition count. `progress` is told how many have been submitted.
pub fn replay(
    mut config: Config,
    cpus: u64,
    jobs: &[Arrival],
    mut progress: impl FnMut(usize),
) -> Result<Vec<Option<i64>>, Refusal> {
    let node = Name::from("machine");
    config.nodes = vec![NodeConfig {
        name: node.clone(),
        resources: Resources::new(cpus, 1),
        sockets: 1,
        cores_per_socket: cpus as u32,
        threads_per_core: 1,
        ..NodeConfig::default()
    }];
    config.partitions.truncate(1);
    config
        .partitions
        .iter_mut()
        .for_each(|partition| (partition.nodes, partition.is_default) = (vec![node.clone()], true));
    (config.settings.count_memory, config.settings.min_job_age_seconds, config.settings.programs) =
        (false, 1, Default::default());
    let first = Time::from_seconds(jobs.first().map_or(0, |job| job.submitted));
    let mut core = Core::new(State::default(), first, Uid::ROOT, "/".into());
    core.configure(Uid::ROOT, config)?;
    core.report(
        &node,
        Report::State {
            inventory: Inventory::default(),
            load: Load::default(),
            running: Vec::new(),
            ended: Vec::new(),
        },
    );
    let owners = enrol(&mut core, jobs)?;

    let (mut starts, mut places) = (vec![None; jobs.len()], HashMap::<JobId, usize>::new());
    let (mut ends, mut arrivals) = (BinaryHeap::<Reverse<(i64, JobId)>>::new(), jobs.iter().enumerate().peekable());
    while let Some(now) =
        ends.peek().map(|Reverse((end, _))| *end).into_iter().chain(arrivals.peek().map(|(_, job)| job.submitted)).min()
    {
        core.now = Time::from_seconds(now);
        while let Some(Reverse((_, job))) = ends.peek().copied().filter(|Reverse((end, _))| *end == now) {
            ends.pop();
            core.release(Uid::ROOT, Release { job, exit: Exit::default() })?;
        }
        while let Some((place, job)) = arrivals.next_if(|(_, job)| job.submitted == now) {
            let chunk = Chunk { each: Resources::new(job.cpus, 0), per_node: Resources::new(0, 1), ..Chunk::default() };
            let (request, time_limit) =
                (Request { chunks: vec![chunk], ..Request::default() }, Some(TimeLimit::Seconds(job.limit_seconds)));
            let spec = JobSpec {
                request: request.into(),
                time_limit,
                account: format!("group{}", job.group),
                ..JobSpec::default()
            };
            // One that the policy refuses does not run.
            let submitted =
                core.submit(&owners[&job.user], Submit { token: Token(place as u64), spec, ..Submit::default() });
            places.extend(submitted.ok().map(|submitted| (submitted.job, place)));
            progress(place + 1);
        }
        core.schedule();
        while core.is_pondering() {
            core.ponder();
        }
        for event in core.take_events() {
            if let Change::JobStarted { job, time_limit, .. } = event.change
                && let Some(place) = places.remove(&job)
            {
                starts[place] = Some(now);
                ends.push(Reverse((
                    now + jobs[place].run_seconds.min(time_limit.seconds().unwrap_or(u64::MAX)) as i64,
                    job,
                )));
            }
        }
        core.forget_old_jobs();
    }
    Ok(starts)
}

/// Makes each group an account, and each user a member of those in which it submits, all with equal shares.
fn enrol(core: &mut Core, jobs: &[Arrival]) -> Result<HashMap<i64, Account>, Refusal> {
    let (mut owners, mut wanted) = (HashMap::new(), muster_schemas::accounts::Accounts::default());
    for job in jobs {
        let (user, group, uid) = (
            Name::from(format!("user{}", job.user)),
            Name::from(format!("group{}", job.group)),
            Uid(owners.len() as u32 + 1),
        );
        owners.entry(job.user).or_insert_with(|| Account {
            owner: Owner { uid, user: user.clone(), ..Owner::default() },
            ..Account::default()
        });
        wanted.accounts.entry(group.clone()).or_insert_with(|| Project { parent: ROOT.into(), ..Project::default() });
        wanted.users.entry(user.clone()).or_insert_with(|| User { default_account: group.clone(), ..User::default() });
        wanted.associations.extend(["", &user].map(|member| (Key::new(&group, member, ""), Association::default())));
    }
    let edits: Vec<Edit> = core.state.accounts.edits_to(&wanted);
    core.edit_accounts(EditAccounts { token: Token(0), version: 0, edits, resets: Vec::new() }).map(|()| owners)
}
