//! The mail that a batch calls for.

use std::collections::HashSet;

use muster_schemas::{
    event::Change,
    ids::JobId,
    job::{Job, JobState, Occasion, Owner},
    text::duration,
};

use super::Core;

pub struct Letter {
    pub owner: Owner,
    pub address: String,
    pub subject: String,
}

impl Core {
    /// Call it before [`Self::take_batch`], and send them after the commit.
    pub fn letters(&self) -> Vec<Letter> {
        let state = &self.state;
        let started = self.events.iter().filter_map(|event| match &event.change {
            Change::JobStarted { job, .. } => state.jobs.get(job),
            _ => None,
        });
        let ended = state.touched.jobs.iter().filter_map(|id| state.jobs.get(id)).filter(|job| job.state.is_final());
        let mut arrays_told: HashSet<JobId> = HashSet::new();
        let mut letters = Vec::new();
        for (job, has_ended) in
            started.map(|job| (job, false)).chain(ended.chain(&state.touched.requeued).map(|job| (job, true)))
        {
            let Some(mail) = &job.spec.mail else { continue };
            let whole = job.spec.array.as_ref().filter(|_| !mail.each_task && job.state != JobState::Requeued);
            let told = match (whole, has_ended) {
                (None, _) => Some(job.clone()),
                (Some(array), false) => {
                    (job.array_task().map(|(_, task)| task) == array.tasks.first()).then(|| job.clone())
                }
                (Some(_), true) => self.ended_array(job.family()).filter(|_| arrays_told.insert(job.family())),
            };
            let Some((job, news)) = told.and_then(|job| news(&job, has_ended, &mail.occasions).map(|news| (job, news)))
            else {
                continue;
            };
            let id = match (whole, job.array_task()) {
                (Some(_), _) => format!("Array Summary Job_id={0}_* ({0})", job.family()),
                (None, Some(_)) => format!("Array Task Job_id={} ({})", job.display_id(), job.id),
                (None, None) => format!("Job_id={}", job.id),
            };
            let mut address =
                if mail.address.is_empty() { job.spec.owner.user.to_string() } else { mail.address.clone() };
            if let Some(domain) = state.config.settings.mail_domain.as_ref().filter(|_| !address.contains('@')) {
                address = format!("{address}@{domain}");
            }
            let name = job.spec.name.replace(char::is_control, " ");
            letters.push(Letter {
                owner: job.spec.owner.clone(),
                address,
                subject: format!("Slurm {id} Name={name} {news}"),
            });
        }
        letters
    }
}

/// Nothing, if the owner has not asked to hear of it.
fn news(job: &Job, has_ended: bool, wanted: &[Occasion]) -> Option<String> {
    if !has_ended {
        let queued = duration::long(job.started?.seconds_since(job.submitted));
        return wanted.contains(&Occasion::Begin).then(|| format!("Began, Queued time {queued}"));
    }
    let (verb, occasions): (_, &[_]) = match job.state {
        JobState::Requeued => ("Requeued", &[Occasion::Requeue]),
        JobState::Completed | JobState::Cancelled => ("Ended", &[Occasion::End]),
        JobState::Timeout => ("Failed", &[Occasion::End, Occasion::Fail, Occasion::TimeLimit]),
        _ => ("Failed", &[Occasion::End, Occasion::Fail]),
    };
    let ran = duration::long(job.run_seconds(job.ended?));
    occasions
        .iter()
        .any(|occasion| wanted.contains(occasion))
        .then(|| format!("{verb}, Run time {ran}, {}, ExitCode {}", job.state.name(), job.exit.code))
}
