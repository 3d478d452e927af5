//! Jobs and steps as accounting keeps them: flat, and without scripts or environments.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    ids::{JobId, Selector, StepId, Uid},
    job::{Exit, Job, JobState},
    request::{self, Share},
    step::{Step, Stream},
    text::IndexSet,
    time::{Pauses, Time, TimeLimit},
    usage::{GpuUsage, Metric, StepUsage, sum_of_known},
};

/// The SQL that brings the database from each format to the next. Its format is their number.
pub const MIGRATIONS: &[&str] = &[include_str!("../migrations/0001.sql")];

/// What jobs and steps have in common.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub name: String,
    pub state: JobState,
    pub cancelled_by: Option<Uid>,
    pub exit: Exit,
    pub started: Option<Time>,
    pub ended: Option<Time>,
    pub node_list: String,
    /// This and the next four are what it was given: zero if it never started.
    pub nodes: u32,
    pub cpus: u64,
    pub memory_mb: u64,
    pub gpus: u64,
    /// See [`crate::resources::Resources::gres_list`].
    pub gres: String,
    pub submit_line: String,
    pub pauses: Pauses,
}

impl Run {
    pub fn elapsed_seconds(&self, now: Time) -> u64 {
        self.pauses.seconds_run(self.started, self.ended.unwrap_or(now))
    }
}

/// One attempt of one job.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    /// Set by a command, which may list several sites' records together.
    pub cluster: String,
    pub id: JobId,
    pub attempt: u32,
    /// Zero for the cluster's own jobs. For those from elsewhere, it tells apart the jobs that have one id.
    pub origin: u64,
    /// The id of its array or heterogeneous job, or else its own.
    pub family: JobId,
    /// `7_3` for a task of an array, `7+1` for a component; otherwise empty.
    pub array_id: String,
    pub run: Run,
    pub uid: Uid,
    pub gid: u32,
    pub user: String,
    pub group: String,
    pub account: String,
    pub partition: String,
    pub submitted: Time,
    pub eligible: Option<Time>,
    /// Unset: that of the partition in which it will start.
    pub time_limit: Option<TimeLimit>,
    pub priority: u32,
    pub qos: String,
    pub reservation: String,
    pub licenses: String,
    pub billing: u64,
    pub requested_billing: u64,
    pub derived_exit: Exit,
    pub requested_nodes: u32,
    pub requested_cpus: u64,
    pub requested_memory_mb: u64,
    pub requested_gres: String,
    pub constraints: String,
    pub comment: String,
    pub admin_comment: String,
    pub extra: String,
    /// As `sacct` words it: `NO`, `NODE` or `USER`.
    pub exclusive: String,
    /// Why its script could not be started.
    pub launch_error: String,
    pub wckey: String,
    pub work_dir: String,
    pub input: String,
    pub output: String,
    pub error: String,
    /// Set once it has ended.
    pub used: Totals,
    pub steps: Vec<StepRecord>,
}

/// What all the steps of a job used. A figure that was not measured is unset.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub cpu_us: Option<u64>,
    /// That of its hungriest step.
    pub memory_bytes: Option<u64>,
    pub gpu_us: Option<u64>,
    pub joules: Option<u64>,
}

impl Totals {
    pub fn of(steps: &[StepRecord]) -> Self {
        let totals =
            |metric| steps.iter().filter_map(move |step| Some(step.usage.as_ref()?.usage.spread(metric).total));
        Self {
            cpu_us: totals(Metric::Cpu).reduce(u64::saturating_add),
            memory_bytes: totals(Metric::Rss).max(),
            gpu_us: StepRecord::gpus(steps).iter().map(|gpu| gpu.busy_us).reduce(u64::saturating_add),
            joules: StepRecord::joules(steps),
        }
    }

    /// With the figures of `other` where these are unset.
    pub fn or(self, other: Self) -> Self {
        Self {
            cpu_us: self.cpu_us.or(other.cpu_us),
            memory_bytes: self.memory_bytes.or(other.memory_bytes),
            gpu_us: self.gpu_us.or(other.gpu_us),
            joules: self.joules.or(other.joules),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    pub id: StepId,
    pub run: Run,
    pub tasks: u32,
    pub usage: Option<Box<LocatedUsage>>,
}

/// A step's usage, with the node of each task that holds an extreme.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LocatedUsage {
    pub usage: StepUsage,
    /// For each metric, the node of its maximum and that of its minimum.
    pub nodes: [(String, String); Metric::ALL.len()],
}

impl LocatedUsage {
    pub fn new(usage: StepUsage, step: &Step) -> Self {
        let ranks = step.ranks();
        let node = |rank| {
            let index = ranks.iter().position(|ranks| ranks.binary_search(&rank).is_ok());
            index.map(|index| step.shares[index].node.to_string()).unwrap_or_default()
        };
        Self { nodes: usage.spreads.map(|spread| (node(spread.max.1), node(spread.min.1))), usage }
    }
}

fn run_on(shares: &[Share]) -> Run {
    let total = request::total(shares);
    Run {
        node_list: request::node_list(shares),
        nodes: shares.len() as u32,
        cpus: total.cpus,
        memory_mb: total.memory_mb,
        gpus: total.get(crate::quota::GPU),
        gres: total.gres_list(),
        ..Run::default()
    }
}

impl JobRecord {
    /// Its own task of an array, or those that are folded into it.
    pub fn array_tasks(&self) -> Option<IndexSet> {
        self.array_id.parse::<Selector>().ok()?.tasks
    }

    /// As users know it.
    pub fn display_id(&self) -> String {
        if self.array_id.is_empty() { self.id.to_string() } else { self.array_id.clone() }
    }

    /// The nodes of the steps that run.
    pub fn running_on(&self) -> Vec<crate::ids::Name> {
        let running = self.steps.iter().filter(|step| step.run.ended.is_none());
        running
            .flat_map(|step| crate::text::hostlist::expand(&step.run.node_list).unwrap_or_default())
            .unique()
            .collect()
    }

    /// An imported job may have totals and no steps; one that runs has only its steps.
    pub fn totals(&self) -> Totals {
        self.used.or(Totals::of(&self.steps))
    }

    /// Why it ended, for people to read.
    pub fn cause(&self) -> String {
        let Run { state, exit, cancelled_by, memory_mb, node_list, .. } = &self.run;
        let what = if self.output.is_empty() { "Its command" } else { "Its script" };
        let limit = crate::text::duration::limit(self.time_limit.unwrap_or_default(), crate::text::duration::long);
        match state {
            _ if !self.launch_error.is_empty() => format!("It could not be started: {}.", self.launch_error),
            JobState::Completed => format!("{what} exited with 0."),
            JobState::Cancelled => match cancelled_by {
                Some(uid) if *uid == self.uid => "Its owner cancelled it, or the command that held it died.".into(),
                Some(uid) => format!("The user with uid {uid} cancelled it."),
                None => "It was removed, because its dependency could no longer be met.".into(),
            },
            JobState::Timeout
                if self
                    .time_limit
                    .and_then(TimeLimit::seconds)
                    .is_some_and(|limit| self.run.elapsed_seconds(Time::now()) + 1 >= limit) =>
            {
                format!("It reached its time limit of {limit}.")
            }
            JobState::Timeout => "Its reservation ended, or its account or QOS ran out of minutes.".into(),
            JobState::OutOfMemory => format!("It used more than its {memory_mb}M of memory, and was killed."),
            JobState::NodeFail => format!("One of its nodes, {node_list}, failed or was set down."),
            JobState::Preempted => "A more urgent job needed its resources.".into(),
            JobState::Deadline => "It could no longer end by its deadline.".into(),
            JobState::Requeued => "It was requeued.".into(),
            JobState::Revoked => "It ran at another site.".into(),
            _ if exit.signal > 0 => format!("{what} was killed by signal {}.", exit.signal),
            _ => format!("{what} exited with {}.", exit.code),
        }
    }

    pub fn of(job: &Job) -> Self {
        let (spec, requested) = (&job.spec, job.spec.request.minimum());
        let streams = spec.batch.as_ref().map(|batch| &batch.streams);
        let file = |stream: Option<&Stream>| stream.map(Stream::file_name).unwrap_or_default().to_owned();
        Self {
            cluster: String::new(),
            id: job.id,
            attempt: job.attempt,
            origin: 0,
            family: job.family().min(job.leader()),
            array_id: if job.array.is_some() || spec.component.is_some() { job.display_id() } else { String::new() },
            run: Run {
                name: spec.name.clone(),
                // Like Slurm's, the record shows how a job ends while its processes are still going. A requeued
                // attempt is left out of listings, so it is not called that before the next one is there.
                state: job
                    .outcome
                    .map(|outcome| outcome.state)
                    .filter(|state| job.state == JobState::Completing && *state != JobState::Requeued)
                    .unwrap_or(job.state),
                cancelled_by: job.outcome.and_then(|outcome| outcome.by),
                exit: job.exit,
                started: job.started,
                ended: job.ended,
                submit_line: spec.submit_line.clone(),
                pauses: job.pauses,
                ..run_on(&job.shares)
            },
            uid: spec.owner.uid,
            gid: spec.owner.gid,
            user: spec.owner.user.to_string(),
            group: spec.owner.group.to_string(),
            account: spec.account.clone(),
            partition: job.partition_list(),
            submitted: job.submitted,
            eligible: job.eligible,
            time_limit: job.started.map(|_| job.time_limit).or(spec.time_limit),
            priority: job.priority,
            qos: spec.qos.clone(),
            reservation: spec.reservation.as_deref().unwrap_or_default().into(),
            licenses: crate::quota::format_licenses(&spec.request.licenses),
            billing: job.billing,
            requested_billing: spec.billing,
            derived_exit: job.derived_exit,
            requested_nodes: spec.request.min_nodes(),
            requested_cpus: requested.cpus,
            requested_memory_mb: requested.memory_mb,
            requested_gres: requested.gres_list(),
            constraints: spec.request.constraint.text.clone(),
            comment: spec.comment.clone(),
            admin_comment: spec.admin_comment.clone(),
            extra: spec.extra.clone(),
            exclusive: spec.request.exclusiveness().into(),
            launch_error: job.launch_error.clone().unwrap_or_default(),
            wckey: spec.wckey.clone(),
            work_dir: spec.work_dir.clone(),
            input: file(streams.map(|streams| &streams.input)),
            output: file(streams.map(|streams| &streams.output)),
            error: file(streams.and_then(|streams| streams.error.as_ref())),
            used: Totals::default(),
            steps: Vec::new(),
        }
    }
}

impl StepRecord {
    /// The CPU time of these steps: in all, and in the kernel.
    pub fn cpu_us(steps: &[Self]) -> (u64, u64) {
        let usages = steps.iter().filter_map(|step| Some(&step.usage.as_ref()?.usage));
        usages.fold((0, 0), |(all, system), usage| (all + usage.spread(Metric::Cpu).total, system + usage.system_us))
    }

    /// What these steps used of each GPU. A batch script watches its GPUs while the other steps run, so it
    /// stands for them all.
    pub fn gpus(steps: &[Self]) -> Vec<GpuUsage> {
        let mut all = std::collections::BTreeMap::<_, (bool, GpuUsage)>::new();
        for step in steps.iter().sorted_by_key(|step| step.id != StepId::Batch) {
            for gpu in step.usage.iter().flat_map(|located| &located.usage.gpus) {
                match all.get_mut(&(&gpu.node, gpu.index)) {
                    None => _ = all.insert((&gpu.node, gpu.index), (step.id == StepId::Batch, gpu.clone())),
                    // On a shared GPU each step sees only its own processes.
                    Some((is_batch, known)) if !*is_batch || gpu.is_shared => known.add(gpu, !*is_batch),
                    Some((_, known)) => known.peak_bytes = known.peak_bytes.max(gpu.peak_bytes),
                }
            }
        }
        all.into_values().map(|(_, gpu)| gpu).collect()
    }

    /// A node's processors are not divided among its steps, so theirs is that of the hungriest one.
    pub fn joules(steps: &[Self]) -> Option<u64> {
        let processors = steps.iter().filter_map(|step| step.usage.as_ref()?.usage.energy_joules).max();
        sum_of_known([
            processors,
            sum_of_known(Self::gpus(steps).iter().map(|gpu| gpu.millijoules)).map(|all| all / 1000),
        ])
    }

    pub fn of(step: &Step) -> Self {
        let outcome = step.outcome();
        Self {
            id: step.key.step,
            run: Run {
                name: step.spec.name.clone(),
                state: outcome.state,
                cancelled_by: outcome.by,
                exit: step.exit,
                started: Some(step.started),
                ended: step.ended,
                submit_line: step.spec.submit_line.clone(),
                pauses: step.pauses,
                ..run_on(&step.shares)
            },
            tasks: request::task_count(&step.shares),
            usage: step.usage.as_deref().map(|usage| Box::new(LocatedUsage::new(usage.clone(), step))),
        }
    }
}

/// What of a submission accounting keeps if `AccountingStoreFlags` asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kept {
    Script,
    /// `NAME=value` entries, each ended by a NUL byte.
    Environment,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeptText {
    pub job: JobId,
    pub owner: Uid,
    pub kind: Kept,
    pub bytes: bytes::Bytes,
}
