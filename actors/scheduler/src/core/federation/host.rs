//! The side of a site that is offered other sites' jobs. It admits them by its own rules, as if their owners had
//! submitted them here, and starts one only under a grant.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use muster_schemas::{
    api::{Refusal, federation::Identity, scheduler::Action},
    federation::{Abroad, FederationChange, Letter, News, Parcel},
    ids::{Digest, JobId, Name, StepKey},
    job::{Hold, Job, JobSpec, JobState, WholeJob},
    limits,
};

use super::Directory;
use crate::core::{Core, submit::check_sizes};

/// How long claims keep room from this site's own jobs while their origin says nothing.
const CLAIM_PATIENCE: Duration = Duration::from_secs(2);

type Blobs = HashMap<Digest, Bytes>;

impl Core {
    /// Records the parcel's job in the place of any earlier record of its id.
    fn take_in(
        &mut self,
        origin: &Name,
        Parcel { job: id, array, attempt, submitted, spec }: Parcel,
        abroad: Abroad,
        blobs: &Blobs,
        directory: Directory,
    ) -> Result<(), Refusal> {
        let malformed = || Refusal::Malformed("the job is not whole, or not its sender's".into());
        let is_guest = matches!(abroad, Abroad::Guest { .. });
        let mut spec = JobSpec { choice: None, component: None, recurrence: None, ..Arc::unwrap_or_clone(spec) };
        let batch = spec.batch.as_ref().ok_or_else(malformed)?;
        let (script, context) = blobs.get(&batch.script).zip(blobs.get(&batch.context)).ok_or_else(malformed)?;
        let mut job = Job { id, array, attempt, submitted: submitted.min(self.now), ..Job::default() };
        let is_its_own = [id, job.family()].iter().all(|id| self.state.federation.origin_of(*id) == Some(origin));
        let is_taken = self.state.jobs.get(&id).is_some_and(|old| {
            old.origin() != Some(origin) || (old.is_guest() && (!old.state.is_final() || old.attempt >= attempt))
        });
        let tasks = job.multiplicity();
        if !is_its_own
            || is_taken
            || tasks == 0
            || (is_guest && tasks > 1)
            || job.array.is_some() != spec.array.is_some()
        {
            return Err(malformed());
        }
        if self.state.jobs.get(&id).is_some() {
            self.drop_record(id);
        }
        let account = self.identify(origin, &spec.owner.user, directory).map_err(|identity| match identity {
            Identity::Stranger(why) | Identity::Barred(why) => Refusal::UnknownUser(why),
            Identity::User(_) => Refusal::Denied,
        })?;
        Refusal::check_limit("The script's size in bytes", script.len(), limits::SCRIPT_BYTES)?;
        check_sizes(context, &spec)?;
        self.check_job_count(usize::from(!is_guest))?;
        // A granted job has been counted as an offer.
        self.admit_spec(&account, &mut spec, if is_guest { 0 } else { tasks })?;
        // The origin writes of an array as a whole.
        spec.mail.take_if(|mail| job.array.is_some() && !mail.each_task);
        for blob in [script, context] {
            self.store(blob);
        }
        if is_guest && !self.state.family(job.family()).any(Job::is_guest) {
            self.keep_texts(job.family(), account.owner.uid, script, context);
        }
        (job.spec, job.abroad) = (self.share(spec), Some(abroad.into()));
        self.federate(FederationChange::Arrived(WholeJob(job).into()));
        Ok(())
    }

    pub(super) fn take_offer(&mut self, origin: &Name, parcel: Parcel, blobs: &Blobs, directory: Directory) {
        let (job, earlier) = (parcel.job, self.state.jobs.get(&parcel.job).and_then(|job| job.abroad.as_deref()));
        let turn = if let Some(Abroad::Offer { turn, .. }) = earlier { *turn } else { self.last_turn() };
        if let Err(why) = self.take_in(origin, parcel, Abroad::Offer { origin: origin.clone(), turn }, blobs, directory)
        {
            self.post(origin, Letter::Refuse { job, why: why.to_string() });
        }
    }

    /// What comes after every local job so far, and before the next.
    fn last_turn(&self) -> JobId {
        JobId(self.state.next_job().0 - 1)
    }

    pub(super) fn take_grant(
        &mut self,
        origin: &Name,
        claim: JobId,
        parcel: Parcel,
        blobs: &Blobs,
        directory: Directory,
    ) {
        let (job, attempt) = (parcel.job, parcel.attempt);
        let guest = Abroad::Guest { origin: origin.clone(), attempt, turn: self.last_turn() };
        let is_here = self.state.jobs.get(&job).is_some_and(|old| old.is_guest() && old.attempt >= attempt);
        if let Err(why) = self.take_in(origin, parcel, guest, blobs, directory) {
            self.post(origin, Letter::Refuse { job, why: why.to_string() });
            if !is_here {
                self.post(origin, Letter::News(News { job, attempt, ..News::default() }.into()));
            }
        }
        self.drop_copy(origin, claim);
    }

    pub(super) fn obey(&mut self, origin: &Name, id: JobId, action: &Action) {
        let guest = self.state.jobs.get(&id).filter(|job| job.is_guest() && job.origin() == Some(origin));
        let Some(owner) = guest.filter(|job| !job.state.is_final()).map(Job::uid) else { return };
        let action = match action {
            Action::Requeue { hold } => &Action::Requeue { hold: hold.filter(|hold| *hold != Hold::Admin) },
            Action::Cancel | Action::Signal { .. } | Action::Notify(_) => action,
            _ => return,
        };
        // It may be ending already.
        let _ = self.act(owner, &[], id, None, None, action);
    }

    fn drop_record(&mut self, job: JobId) {
        // Accounting has yet to hear how the steps of a requeued attempt ended.
        let ended = self.state.touched.steps.range(StepKey::all_of(job)).filter(|key| key.step.is_users());
        self.ledger.steps.extend(ended.filter_map(|key| self.state.steps.get(key)).cloned());
        self.federate(FederationChange::Dropped { job });
    }

    pub(super) fn drop_copy(&mut self, origin: &Name, id: JobId) {
        if self.state.index.copies.contains(&(origin.clone(), id)) {
            self.drop_record(id);
        }
    }

    fn copies_from(&self, origin: &Name) -> impl DoubleEndedIterator<Item = JobId> {
        self.state.index.copies.range((origin.clone(), JobId(0))..=(origin.clone(), JobId(u64::MAX))).map(|(_, id)| *id)
    }

    pub(super) fn drop_copies(&mut self, origin: &Name) {
        self.copies_from(origin).collect::<Vec<_>>().into_iter().for_each(|id| self.drop_record(id));
    }

    /// An origin that is silent must not keep this site's jobs waiting. A grant that comes after all is still good.
    pub fn review_claims(&mut self) {
        for origin in self.state.federation.peers.keys().cloned().collect::<Vec<_>>() {
            let Some(last) = self.copies_from(&origin).next_back() else {
                self.links.silent_since.remove(&origin);
                continue;
            };
            let is_down = !self.links.sites.iter().any(|view| view.member.name == origin && view.is_up);
            if !self.state.jobs[&last].is_claim() && !is_down {
                self.links.silent_since.remove(&origin);
            } else if *self.links.silent_since.entry(origin.clone()).or_insert(self.now) + CLAIM_PATIENCE <= self.now {
                self.drop_copies(&origin);
                self.post(&origin, Letter::Reoffer);
            }
        }
    }

    /// A guest that has not started, or was requeued, goes back to wait for every site. So does a copy that was
    /// ended or held by this site's own rules.
    pub(super) fn give_back_guests(&mut self) {
        let touched = self.state.touched.jobs.iter().filter_map(|id| self.state.jobs.get(id));
        let goes = |job: &&Job| match job.is_guest() {
            // Its last attempt may still be running.
            true => job.state == JobState::Pending && job.hold != Some(Hold::SilentNode),
            false => job.is_copy() && (job.state.is_final() || job.hold.is_some()),
        };
        let leaving = touched
            .filter(goes)
            .map(|job| (job.id, job.origin().filter(|_| job.is_copy() && !job.is_claim()).cloned()));
        for (job, offered_by) in leaving.collect::<Vec<_>>() {
            self.drop_record(job);
            if let Some(origin) = offered_by {
                self.post(&origin, Letter::Refuse { job, why: "its deadline or reservation has passed".into() });
            }
        }
    }
}
