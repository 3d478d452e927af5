//! Users' crontabs, each entry of which is a job that is pending again after every run.

use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Crontab, Submit},
    },
    event::Change,
    ids::{JobId, Uid},
    job::{Exit, Job, JobSpec, JobState, Outcome},
    limits,
};

use super::{Account, Core};

impl Core {
    pub fn crontab(
        &mut self,
        caller: Uid,
        account: &Account,
        Crontab { user, replacement }: Crontab,
    ) -> Result<String, Refusal> {
        if !self.state.config.settings.has_cron {
            return Err(Refusal::Disabled);
        }
        if caller != user {
            self.check_superuser(caller)?;
        }
        let before = self.state.crontabs.get(&user).cloned().unwrap_or_default();
        let Some((text, entries)) = replacement else { return Ok(before) };
        if entries.first().is_some_and(|first| self.state.index.job_tokens.contains_key(&(user, first.token))) {
            return Ok(before);
        }
        Refusal::check_limit("The crontab's size in bytes", text.len(), limits::DESCRIPTION_BYTES)?;
        Refusal::check_limit("The number of entries", entries.len(), limits::CRON_ENTRIES)?;
        for entry in &entries {
            if entry.spec.batch.is_none() || entry.spec.array.is_some() || !entry.components.is_empty() {
                return Err(Refusal::Malformed("an entry must be one batch job".into()));
            }
            self.admit(account, entry.clone())?;
        }
        let recurring = self.state.jobs.values().filter(|job| job.uid() == user && job.spec.recurrence.is_some());
        for id in recurring.filter(|job| !job.state.is_final()).map(|job| job.id).collect::<Vec<JobId>>() {
            let spec = JobSpec { recurrence: None, ..JobSpec::clone(&self.state.jobs[&id].spec) };
            self.record(Change::JobUpdated { job: id, spec: spec.into() });
            if self.state.jobs[&id].state == JobState::Pending {
                self.end_job(id, Outcome::cancelled_by(caller), Exit::default(), false);
            }
        }
        for entry in entries {
            let begin = entry.spec.recurrence.as_ref().and_then(|when| when.next_after(self.now, &self.zone));
            self.enqueue(self.admit(account, Submit { begin, ..entry })?);
        }
        self.record(Change::CrontabSet { user, text });
        Ok(before)
    }

    /// A recurring job that is cancelled stays so, and its entry is commented out.
    pub(super) fn recur(&mut self, job: &Job) {
        let Some(recurrence) = &job.spec.recurrence else { return };
        match job.outcome.map(|outcome| outcome.state) {
            // Its deadline would end it again at once, and for ever.
            Some(JobState::Cancelled | JobState::Deadline) => {
                let line = |line: &str| match line.trim() == job.spec.submit_line {
                    true => format!("#DISABLED: {line}\n"),
                    false => format!("{line}\n"),
                };
                let text = self.state.crontabs.get(&job.uid()).map_or("", |text| text).lines().map(line).collect();
                return self.record(Change::CrontabSet { user: job.uid(), text });
            }
            Some(JobState::Requeued) => {}
            _ => self.record(Change::JobRevived { job: job.id }),
        }
        self.record(Change::JobDeferred { job: job.id, begin: recurrence.next_after(self.now, &self.zone) });
    }
}
