//! The mail that a batch calls for.

use std::collections::HashSet;

use muster_schemas::{
    errand::Errand,
    event::Change,
    ids::JobId,
    job::{Alarm, Job, JobState, Occasion},
    text::duration,
    time::Time,
};

use super::{Chore, Core};

const PROGRAM_SECONDS: u32 = 120;

impl Core {
    pub(super) fn write_letters(&mut self) {
        let state = &self.state;
        let alarms = self.events.iter().filter_map(|event| match &event.change {
            Change::AlarmRang { job, alarm: Alarm::TimeUsed(percent) } => {
                Some((state.jobs.get(job)?, Occasion::TimeUsed(*percent)))
            }
            Change::AlarmRang { job, alarm: Alarm::Hopeless } => {
                Some((state.jobs.get(job)?, Occasion::HopelessDependency))
            }
            _ => None,
        });
        let started = self.events.iter().filter_map(|event| match &event.change {
            Change::JobStarted { job, .. } => state.jobs.get(job),
            _ => None,
        });
        let ended = state.touched.jobs.iter().filter_map(|id| state.jobs.get(id)).filter(|job| job.state.is_final());
        let mut arrays_told: HashSet<JobId> = HashSet::new();
        let mut letters = Vec::new();
        let ended = ended.chain(&state.touched.requeued).map(|job| (job, Occasion::End));
        for (job, occasion) in started.map(|job| (job, Occasion::Begin)).chain(alarms).chain(ended) {
            let Some(mail) = job.spec.mail.as_ref().filter(|_| job.leader() == job.id) else { continue };
            let whole = job.spec.array.as_ref().filter(|_| !mail.each_task && job.state != JobState::Requeued);
            let told = match (whole, occasion) {
                // The site that ran it has written.
                (None, _) if job.news().is_some() || job.is_copy() || job.state == JobState::Revoked => None,
                (Some(array), Occasion::Begin) => {
                    (job.array_task().map(|(_, task)| task) == array.tasks.first()).then(|| job.clone())
                }
                (Some(_), Occasion::End) => self.ended_array(job.family()).filter(|_| arrays_told.insert(job.family())),
                _ => Some(job.clone()),
            };
            let Some((job, news)) =
                told.and_then(|job| news(&job, occasion, &mail.occasions, self.now).map(|news| (job, news)))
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
            let (program, subject) =
                (state.config.settings.mail_program.display().to_string(), format!("Slurm {id} Name={name} {news}"));
            let mut errand = self.errand_about(&job, vec![program, "-s".into(), subject, address], "mail");
            errand.variables.push(("SLURM_JOB_STATE".into(), job.state.name().into()));
            errand.variables.push(("SLURM_JOB_MAIL_TYPE".into(), news.split(',').next().unwrap_or_default().into()));
            letters.push(Chore::Mail(Errand {
                user: Some(job.spec.owner.clone()),
                timeout_seconds: PROGRAM_SECONDS,
                ..errand
            }));
        }
        self.chores.append(&mut letters);
    }
}

/// Nothing, if the owner has not asked to hear of it.
fn news(job: &Job, occasion: Occasion, wanted: &[Occasion], now: Time) -> Option<String> {
    let ran = duration::long(job.run_seconds(now));
    match occasion {
        Occasion::End => {}
        _ if !wanted.contains(&occasion) => return None,
        Occasion::Begin => {
            return Some(format!("Began, Queued time {}", duration::long(job.started?.seconds_since(job.submitted))));
        }
        Occasion::TimeUsed(percent) => return Some(format!("Reached {percent}% of time limit, Run time {ran}")),
        _ => return Some("Invalid dependency".into()),
    }
    let (verb, occasions): (_, &[_]) = match job.state {
        JobState::Requeued => ("Requeued", &[Occasion::Requeue]),
        JobState::Completed | JobState::Cancelled => ("Ended", &[Occasion::End]),
        JobState::Timeout => ("Failed", &[Occasion::End, Occasion::Fail, Occasion::TimeLimit]),
        _ => ("Failed", &[Occasion::End, Occasion::Fail]),
    };
    occasions
        .iter()
        .any(|occasion| wanted.contains(occasion))
        .then(|| format!("{verb}, Run time {ran}, {}, ExitCode {}", job.state.name(), job.exit.code))
}
