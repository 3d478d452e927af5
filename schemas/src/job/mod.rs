//! A job: what was submitted, and what has become of it.

mod spec;
mod status;
mod transit;

use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};

pub use self::{spec::*, status::*, transit::*};
use crate::{
    dependency::Dependency,
    ids::{JobId, Name, StepId, Uid},
    request::{self, Share},
    resources::Resources,
    text::{IndexSet, pattern},
    time::{Pauses, Time, TimeLimit},
};

/// The tasks of an array that one record stands for. Only a record of one task ever runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArrayPart {
    pub array: JobId,
    pub tasks: IndexSet,
    /// It is shown as a range, even when one task is left.
    pub is_folded: bool,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    /// Travels beside the job, once for all jobs that share it: see [`Jobs`].
    #[serde_with(skip_apply)]
    #[serde(skip, default = "detached_spec")]
    pub spec: Arc<JobSpec>,
    pub array: Option<ArrayPart>,
    /// How often it has been requeued.
    pub attempt: u32,
    pub state: JobState,
    pub outcome: Option<Outcome>,
    /// Set only in replies: the scheduler derives it.
    pub reason: Reason,
    pub hold: Option<Hold>,
    pub dependency: Option<Box<Dependency>>,
    /// Not to start before this. Cleared when the time comes.
    pub begin: Option<Time>,
    pub submitted: Time,
    pub eligible: Option<Time>,
    pub started: Option<Time>,
    pub ended: Option<Time>,
    /// This and `time_limit` are settled when it starts.
    pub partition: Option<Name>,
    pub time_limit: TimeLimit,
    #[serde(with = "crate::folded::shares")]
    pub shares: Vec<Share>,
    pub steps_started: u32,
    pub helpers_started: u32,
    pub stage: Stage,
    pub pauses: Pauses,
    pub suspension: Option<Suspension>,
    /// Until it starts, this is set only in replies.
    pub priority: u32,
    pub billing: u64,
    /// When it was chosen to make way, when it must have gone, and the state in which it then ends.
    pub preempted: Option<(Time, Time, JobState)>,
    /// Under `priority/muster`: the seconds that it is expected to run, and from when it goes ahead of shorter jobs.
    pub outlook: Option<(u32, Time)>,
    /// Set only in replies: when it is expected to start, and where.
    pub forecast: Option<Box<(Time, String)>>,
    /// How long it may run past its limit.
    pub overtime: Option<TimeLimit>,
    pub rung: Vec<Alarm>,
    /// The latest times that it made way for another job, or another for it: when, who went, and for whom.
    pub displacements: Vec<(Time, JobId, JobId)>,
    pub exit: Exit,
    /// The worst exit among its numbered steps.
    pub derived_exit: Exit,
    /// Why its script could not be started.
    pub launch_error: Option<String>,
    pub abroad: Option<Box<crate::federation::Abroad>>,
    /// Set by a command that lists several sites' jobs together.
    #[serde_with(skip_apply)]
    #[serde(skip)]
    pub listed_at: Option<Arc<String>>,
}

/// Which of the site's programs a started job waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Stage {
    ControllerProlog,
    Prolog,
    #[default]
    Work,
    Epilog,
    ControllerEpilog,
    Over,
}

fn detached_spec() -> Arc<JobSpec> {
    static SPEC: LazyLock<Arc<JobSpec>> = LazyLock::new(Arc::default);
    SPEC.clone()
}

impl Job {
    pub fn uid(&self) -> Uid {
        self.spec.owner.uid
    }

    /// The id by which its submitter knows it: that of its array, if it is in one.
    pub fn family(&self) -> JobId {
        self.array.as_ref().map_or(self.id, |part| part.array)
    }

    /// Its own id, unless it is a later component of a heterogeneous job.
    pub fn leader(&self) -> JobId {
        self.spec.component.map_or(self.id, |component| component.leader)
    }

    /// The ids of the components that follow it, if it leads any.
    pub fn followers(&self) -> impl Iterator<Item = JobId> + use<> {
        self.spec.component.filter(|component| component.offset == 0).into_iter().flat_map(Component::ids).skip(1)
    }

    pub fn oversubscription(&self) -> &'static str {
        let is_shared = self
            .shares
            .first()
            .map_or(self.spec.request.oversubscribe, |share| share.tenure == request::Tenure::Shared);
        if is_shared { "YES" } else { "NO" }
    }

    pub fn shown_state(&self) -> JobState {
        let is_special = self.state == JobState::Pending && self.hold == Some(Hold::SpecialExit);
        if is_special { JobState::SpecialExit } else { self.state }
    }

    /// Its array and its index there, if the record is a single task.
    pub fn array_task(&self) -> Option<(JobId, u32)> {
        let part = self.array.as_ref().filter(|part| part.tasks.len() == 1)?;
        Some((part.array, part.tasks.first()?))
    }

    /// How many jobs the record stands for: one, or the tasks that are folded into it.
    pub fn multiplicity(&self) -> u32 {
        self.array.as_ref().map_or(1, |part| part.tasks.len())
    }

    /// `7`, `7+1`, `7_3`, or `7_[4-9%2]` for tasks that have not been split off.
    pub fn display_id(&self) -> String {
        if let Some(Component { leader, offset, .. }) = self.spec.component {
            return format!("{leader}+{offset}");
        }
        let Some(part) = &self.array else { return self.id.to_string() };
        match (part.is_folded, self.throttle()) {
            (false, _) => format!("{}_{}", part.array, part.tasks),
            (true, None) => format!("{}_[{}]", part.array, part.tasks),
            (true, Some(throttle)) => format!("{}_[{}%{throttle}]", part.array, part.tasks),
        }
    }

    /// Whether the job ends when this step does.
    pub fn ends_with(&self, step: StepId) -> bool {
        step == StepId::Batch || (self.spec.for_one_step && step == StepId::Number(0))
    }

    pub fn throttle(&self) -> Option<u32> {
        self.spec.array.as_ref()?.throttle
    }

    pub fn partition_list(&self) -> String {
        self.partition.as_deref().map_or_else(|| self.spec.partitions.join(","), str::to_owned)
    }

    /// What it holds or held, or else the least that it asks for.
    pub fn resources(&self) -> Resources {
        if self.shares.is_empty() { self.spec.request.minimum() } else { request::total(&self.shares) }
    }

    pub fn node_count(&self) -> u32 {
        if self.shares.is_empty() { self.spec.request.min_nodes() } else { self.shares.len() as u32 }
    }

    pub fn deadline(&self) -> Option<Time> {
        self.pauses.end_of(self.time_limit, self.started?)
    }

    pub fn next_alarm(&self) -> Option<(Time, Alarm)> {
        let preemption = self.preempted.map(|(_, until, _)| (until, Alarm::Preemption));
        preemption.into_iter().chain(self.next_alarm_of_limit()).min()
    }

    fn next_alarm_of_limit(&self) -> Option<(Time, Alarm)> {
        let (deadline, limit) = (self.deadline()?, self.time_limit.seconds()?);
        let before = |seconds: u64| Time(deadline.0 - Time::from_seconds(seconds as i64).0);
        let warning =
            self.spec.warning_signal.map(|warning| (before(warning.lead_seconds.into()), Alarm::WarningSignal));
        let letters = self.spec.mail.iter().flat_map(|mail| &mail.occasions).filter_map(|occasion| match *occasion {
            Occasion::TimeUsed(percent) => {
                Some((before(limit * u64::from(100u8.saturating_sub(percent)) / 100), Alarm::TimeUsed(percent)))
            }
            _ => None,
        });
        let end = self.overtime.map_or(Some(deadline), |more| more.after(deadline)).map(|end| (end, Alarm::TimeLimit));
        letters.chain(warning).filter(|(_, alarm)| !self.rung.contains(alarm)).chain(end).min()
    }

    pub fn run_seconds(&self, now: Time) -> u64 {
        self.pauses.seconds_run(self.started, self.ended.unwrap_or(now))
    }

    /// Where one of its script's streams goes.
    pub fn file(&self, stream: &crate::step::Stream) -> String {
        let name = crate::text::pattern::expand(stream.file_name(), self.pattern_values(crate::ids::StepId::Batch));
        std::path::Path::new(&self.spec.work_dir).join(name).display().to_string()
    }

    pub fn is_leaving(&self) -> bool {
        self.state == JobState::Completing || self.preempted.is_some()
    }

    pub fn has_yielded(&self) -> bool {
        matches!(self.suspension, Some(Suspension::Yielded | Suspension::OrderedToYield))
    }

    /// As its steps see it: with one share of each host, whatever nodes that serves.
    pub fn on_hosts(&self) -> std::borrow::Cow<'_, Self> {
        if self.shares.iter().all(|share| share.served_by.is_none()) {
            return std::borrow::Cow::Borrowed(self);
        }
        let mut shares: Vec<Share> = Vec::new();
        for share in &self.shares {
            let place = shares.iter().position(|known| known.node == *share.host()).unwrap_or(shares.len());
            shares.extend((place == shares.len()).then(|| Share { node: share.host().clone(), ..Share::default() }));
            shares[place].tasks += share.tasks;
            shares[place].resources += &share.resources;
            if share.served_by.is_none() {
                shares[place].devices = share.devices.clone();
            }
        }
        shares.iter_mut().for_each(|share| share.cpu_ids = (0..share.resources.cpus as u32).collect());
        std::borrow::Cow::Owned(Self { shares, ..self.clone() })
    }

    pub fn billed(&self) -> u64 {
        if self.started.is_some() { self.billing } else { self.spec.billing }
    }

    /// What limits and fair share count of it, but for its nodes.
    pub fn tracked(&self) -> Resources {
        let mut all = self.resources();
        all += &self.spec.request.licenses;
        all.named.insert(crate::quota::BILLING.into(), self.billed());
        all
    }

    /// For the file names of a step's first task on its first node.
    pub fn pattern_values(&self, step: StepId) -> pattern::Values<'_> {
        pattern::Values {
            job: self.id,
            array: self.array_task(),
            step,
            name: &self.spec.name,
            user: &self.spec.owner.user,
            node: self.shares.first().map_or("%N", |share| &share.node),
            node_index: 0,
            task: 0,
            restarts: self.attempt,
        }
    }
}
