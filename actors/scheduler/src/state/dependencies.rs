//! Drops the conditions of a waiting job as they come true.

use muster_schemas::{
    dependency::{Condition, Dependency, Kind},
    ids::{JobId, Uid},
    job::{Job, JobState},
    time::Time,
};

use super::State;

/// How far a job, a task or a whole array has come.
#[derive(Clone, Copy)]
enum Progress {
    Pending,
    Running,
    Ended { failed: bool },
}

impl Progress {
    fn of(job: &Job) -> Self {
        match job.state {
            JobState::Pending if job.news().is_none() => Self::Pending,
            state if state.is_final() => Self::Ended { failed: state != JobState::Completed },
            _ => Self::Running,
        }
    }
}

impl State {
    fn progress(&self, condition: &Condition) -> Progress {
        let id = condition.job;
        let forgotten = Progress::Ended { failed: self.failures.has(id, condition.task) };
        match (self.index.arrays.get(&id), condition.task) {
            (Some(_), Some(task)) => {
                let holds = |job: &&Job| job.array.as_ref().is_some_and(|part| part.tasks.contains(task));
                self.family(id).find(holds).map_or(forgotten, Progress::of)
            }
            (Some(array), None) if array.pending > 0 => Progress::Pending,
            (Some(array), None) if array.running > 0 => Progress::Running,
            (Some(array), None) if array.failed > 0 => Progress::Ended { failed: true },
            (Some(_), None) => forgotten,
            (None, _) => self.jobs.get(&id).map_or(forgotten, Progress::of),
        }
    }

    /// Whether it holds, if that is settled. Of another site's job, only that site can say.
    pub fn verdict(&self, condition: &Condition) -> Option<bool> {
        match (condition.kind, self.progress(condition)) {
            _ if self.federation.origin_of(condition.job).is_some() => None,
            (_, Progress::Pending) => None,
            (Kind::After, _) => Some(true),
            (_, Progress::Running) => None,
            (Kind::AfterAny, _) => Some(true),
            (Kind::AfterOk | Kind::AfterCorresponding, Progress::Ended { failed }) => Some(!failed),
            (Kind::AfterNotOk, Progress::Ended { failed }) => Some(failed),
        }
    }

    fn has_live_namesake(&self, job: &Job) -> bool {
        self.jobs.values().any(|other| {
            let is_ahead = other.family() < job.family() || other.state.holds_resources();
            is_ahead
                && (other.origin().is_none() || other.state.holds_resources())
                && !other.state.is_final()
                && other.family() != job.family()
                && other.leader() != job.id
                && are_namesakes(job, other)
        })
    }

    pub(super) fn depend(&mut self, at: Time, id: JobId, dependency: &Dependency) {
        self.change_job(id, at, |job| job.dependency = Some(Box::new(dependency.clone())));
        self.review(at, id, Self::verdict, true);
    }

    fn waiting_for(&self, job: JobId) -> impl Iterator<Item = JobId> {
        self.index.dependents.range((job, JobId(0))..=(job, JobId(u64::MAX))).map(|(_, waiting)| *waiting)
    }

    /// Another site has told of a condition on its job.
    pub(super) fn decide(&mut self, at: Time, told: &Condition, holds: bool) {
        let is_it = |own: &Condition| (own.kind, own.job, own.task) == (told.kind, told.job, told.task);
        for waiting in self.waiting_for(told.job).collect::<Vec<_>>() {
            self.review(at, waiting, |_, condition| is_it(condition).then_some(holds), false);
        }
    }

    /// `id` has started or ended.
    pub(super) fn tell_dependents(&mut self, at: Time, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        let targets = [id, job.family()];
        let dependents: Vec<JobId> = targets.into_iter().flat_map(|target| self.waiting_for(target)).collect();
        let mut namesakes =
            self.index.singletons.iter().map(|id| &self.jobs[id]).filter(|other| are_namesakes(job, other));
        let next = if job.state.is_final() { namesakes.next().map(Job::family) } else { None };
        let singletons: Vec<JobId> =
            next.into_iter().flat_map(|family| self.family(family)).map(|job| job.id).collect();
        let tasks = job.array.as_ref().map(|part| part.tasks.clone()).unwrap_or_default();
        // A task's own id stands for that task, whatever index comes with it.
        let concerns = |condition: &Condition| {
            let is_its_task = condition.job != targets[1] || condition.task.is_none_or(|task| tasks.contains(task));
            targets.contains(&condition.job) && is_its_task
        };
        for waiting in dependents {
            self.review(at, waiting, |state, condition| concerns(condition).then(|| state.verdict(condition))?, false);
        }
        for waiting in singletons {
            self.review(at, waiting, |_, _| None, true);
        }
    }

    pub(super) fn review_singletons(&mut self, at: Time, owner: Uid) {
        let waiting: Vec<JobId> =
            self.index.singletons.iter().copied().filter(|id| self.jobs[id].uid() == owner).collect();
        waiting.into_iter().for_each(|id| self.review(at, id, |_, _| None, true));
    }

    fn review(&mut self, at: Time, id: JobId, judge: impl Fn(&Self, &Condition) -> Option<bool>, singleton_too: bool) {
        let Some((job, dependency)) = self.jobs.get(&id).and_then(|job| Some((job, job.dependency.as_ref()?))) else {
            return;
        };
        let open = dependency.conditions.iter().enumerate().filter(|(_, condition)| !condition.failed);
        let verdicts: Vec<(usize, bool)> =
            open.filter_map(|(place, condition)| Some((place, judge(self, condition)?))).collect();
        let is_alone = singleton_too && dependency.singleton && !self.has_live_namesake(job);
        let holding = || verdicts.iter().filter(|(_, holds)| *holds).map(|(place, _)| &dependency.conditions[*place]);
        let one_holds = is_alone || holding().next().is_some();
        let delayed = holding().filter(|condition| condition.delay_minutes > 0).map(|condition| {
            let since = self.jobs.get(&condition.job).and_then(|job| job.started.or(job.ended).or(Some(at)));
            let since = since.or(self.federation.origin_of(condition.job).map(|_| at));
            since.unwrap_or_default().plus_seconds(u64::from(condition.delay_minutes) * 60)
        });
        let begin = delayed.max().filter(|begin| *begin > at);
        if verdicts.is_empty() && !is_alone && !dependency.is_met() {
            return;
        }
        let is_routine = !is_alone && begin.is_none() && !dependency.any && verdicts.iter().all(|(_, holds)| *holds);
        if is_routine && verdicts.len() < dependency.conditions.len() {
            return self.drop_conditions(id, &verdicts);
        }
        self.change_job(id, at, |job| {
            job.begin = job.begin.max(begin);
            job.dependency.take_if(|dependency| {
                settle(dependency, &verdicts);
                dependency.singleton &= !is_alone;
                dependency.is_met() || (dependency.any && one_holds)
            });
        });
    }

    /// The job goes on waiting as before. One that waits for thousands is not entered anew for each.
    fn drop_conditions(&mut self, id: JobId, verdicts: &[(usize, bool)]) {
        let Some(dependency) = self.jobs.get_mut(&id).and_then(|job| job.dependency.as_mut()) else { return };
        let targets: Vec<JobId> = verdicts.iter().map(|(place, _)| dependency.conditions[*place].job).collect();
        settle(dependency, verdicts);
        for target in targets {
            if dependency.conditions.iter().all(|condition| condition.job != target) {
                self.index.dependents.remove(&(target, id));
            }
        }
    }
}

fn settle(dependency: &mut Dependency, verdicts: &[(usize, bool)]) {
    for &(place, holds) in verdicts.iter().rev() {
        match holds {
            true => drop(dependency.conditions.remove(place)),
            false => dependency.conditions[place].failed = true,
        }
    }
}

fn are_namesakes(one: &Job, other: &Job) -> bool {
    one.uid() == other.uid() && one.spec.name == other.spec.name
}
