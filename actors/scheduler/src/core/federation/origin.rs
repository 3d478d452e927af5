//! The origin's side of a job that names other sites. It grants one claim, and another only when that site has given
//! the job back: never because time has passed.

use std::sync::Arc;

use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Action, SignalTarget, Submit},
    },
    event::Change,
    federation::{Abroad, Choice, FederationChange, Labels, Letter, News, Note, Parcel},
    ids::{JobId, Name, StepId, Uid},
    job::{Exit, Hold, Job, JobSpec, JobState, Outcome, Owner},
    text::IndexSet,
};
use nix::libc::SIGKILL;
use tracing::{info_span, warn};

use crate::{
    core::{Core, submit::check_sizes},
    policy::throttle_room,
    state::{Class, is_ready, names},
};

/// How many of the jobs that are like a claimed one are looked at, to take its place.
const SUBSTITUTES: usize = 64;
const REFUSAL_CHARACTERS: usize = 1024;

impl Core {
    /// Nothing, if the job stays at home.
    pub(in crate::core) fn choose_sites(&self, owner: &Owner, call: &Submit) -> Result<Option<Box<Choice>>, Refusal> {
        let (ours, members) = (&self.state.config.settings.cluster_name, &self.state.federation.members);
        let is_named = |site: &str| call.clusters.iter().any(|name| name == "all" || name.eq_ignore_ascii_case(site));
        let is_known = |name: &str| {
            ["all", ours]
                .into_iter()
                .chain(members.iter().map(|member| &*member.name))
                .any(|known| known.eq_ignore_ascii_case(name))
        };
        if let Some(unknown) = call.clusters.iter().find(|name| !is_known(name)) {
            return Err(Refusal::UnknownCluster(unknown.clone()));
        }
        let sites: Vec<Name> =
            members.iter().skip(1).map(|member| member.name.clone()).filter(|site| is_named(site)).collect();
        if sites.is_empty() {
            return Ok(None);
        } else if call.spec.batch.is_none() || !call.components.is_empty() || call.test_only {
            return Err(Refusal::Malformed("only a batch job of one component can wait for several sites".into()));
        }
        let asked = JobSpec { owner: owner.clone(), choice: None, component: None, ..call.spec.clone() }.into();
        let features = call.cluster_features.chars().take(REFUSAL_CHARACTERS).collect();
        Ok(Some(Choice { sites, runs_at_home: is_named(ours), asked, features, refusals: Vec::new() }.into()))
    }

    fn may_offer(&self, job: &Job) -> bool {
        let has_sites = job.spec.choice.as_ref().is_some_and(|choice| !choice.sites.is_empty());
        has_sites && is_ready(job) && throttle_room(&self.state, job) > 0
    }

    pub(super) fn review_offer(&mut self, id: JobId) {
        let job = &self.state.jobs[&id];
        if job.granted_to().is_none() && job.is_offered() != self.may_offer(job) {
            self.federate(FederationChange::Moved { job: id, abroad: (!job.is_offered()).then_some(Abroad::Offered) });
        }
    }

    /// What a note says by now.
    pub(super) fn write(&self, site: &Name, note: &Note) -> Letter {
        let parcel = |job: &Job| {
            let Job { id, attempt, submitted, .. } = *job;
            let mut spec = job.spec.choice.as_ref()?.asked.clone();
            let (ours, theirs) = Arc::make_mut(&mut spec).batch.as_mut().zip(job.spec.batch.as_ref())?;
            (ours.script, ours.context) = (theirs.script, theirs.context);
            Some(Box::new(Parcel { job: id, array: job.array.clone(), attempt, submitted, spec }))
        };
        match *note {
            Note::Offer(id) => {
                let offered = self.state.jobs.get(&id).filter(|job| job.is_offered() && names(job, site));
                offered.and_then(parcel).map_or(Letter::Withdraw(id), Letter::Offer)
            }
            Note::Grant { job, attempt, claim } => {
                let stands =
                    |job: &&Job| job.granted_to() == Some(site) && job.attempt == attempt && !job.state.is_final();
                let granted = self.state.jobs.get(&job).filter(stands).and_then(parcel);
                granted.map_or(Letter::Deny { claim }, |parcel| Letter::Grant { claim, parcel })
            }
            Note::Letter(ref letter) => letter.clone(),
        }
    }

    /// Over a slow link, the first jobs of a queue have always started here before their claims arrive. So a claim is
    /// good for any job that asks for the same.
    pub(super) fn answer_claim(&mut self, site: &Name, offer: JobId, claim: JobId) {
        let state = &self.state;
        let claimed = state.jobs.get(&offer);
        let class = claimed.and_then(|job| Some(Class(job.spec.choice.as_ref()?.asked.clone())));
        let alike = class.and_then(|class| state.index.offered.get(&class)).into_iter().flatten();
        let mut candidates = claimed.into_iter().chain(alike.take(SUBSTITUTES).map(|id| &state.jobs[id]));
        let found = candidates.find(|job| names(job, site) && self.may_offer(job)).map(|job| job.id);
        // The site has used up one task of its copy.
        if claimed.is_some_and(Job::is_offered) && found != Some(offer) {
            self.federate(FederationChange::Posted { site: site.clone(), note: Note::Offer(offer) });
        }
        self.grant(site, found, claim);
    }

    fn grant(&mut self, site: &Name, record: Option<JobId>, claim: JobId) {
        let Some(Job { id, attempt, array, .. }) = record.map(|id| &self.state.jobs[&id]) else {
            return self.post(site, Letter::Deny { claim });
        };
        let (id, attempt, task) = (*id, *attempt, array.as_ref().and_then(|part| part.tasks.first()));
        let job = self.isolate(id, task.map(IndexSet::one));
        let abroad = Some(Abroad::Granted { site: site.clone(), news: None, is_cancelled: false });
        self.federate(FederationChange::Moved { job, abroad });
        self.federate(FederationChange::Posted { site: site.clone(), note: Note::Grant { job, attempt, claim } });
    }

    pub(super) fn take_news(&mut self, site: &Name, mut news: Box<News>) {
        let stands =
            |job: &&Job| job.granted_to() == Some(site) && job.attempt <= news.attempt && !job.state.is_final();
        let Some(job) = self.state.jobs.get(&news.job).filter(stands) else { return };
        let is_cancelled = matches!(job.abroad.as_deref(), Some(Abroad::Granted { is_cancelled: true, .. }));
        let (id, outcome, is_given_back) = (job.id, Outcome::cancelled_by(job.uid()), news.state == JobState::Pending);
        news.labels.take().into_iter().for_each(|labels| self.relabel(id, labels));
        self.federate(FederationChange::Heard(news));
        if is_given_back && is_cancelled {
            self.end_job(id, outcome, Exit::default(), false);
        } else if is_given_back {
            self.hold_if_unwanted(id);
        }
    }

    fn relabel(&mut self, id: JobId, Labels { name, comment }: Labels) {
        let mut spec = JobSpec::clone(&self.state.jobs[&id].spec);
        if let Some(asked) = spec.choice.as_mut().map(|choice| Arc::make_mut(&mut choice.asked)) {
            (asked.name, asked.comment) = (name.clone(), comment.clone());
        }
        (spec.name, spec.comment) = (name, comment);
        if check_sizes(&[], &spec).is_ok() {
            self.respecify(id, spec);
        }
    }

    fn respecify(&mut self, job: JobId, spec: JobSpec) {
        let spec = self.share(spec);
        self.record(Change::JobUpdated { job, spec });
    }

    pub(super) fn take_refusal(&mut self, site: &Name, id: JobId, why: String) {
        if self.state.jobs.get(&id).is_some_and(|job| job.state == JobState::Pending && names(job, site)) {
            self.strike_site(id, site, Some(why.chars().take(REFUSAL_CHARACTERS).collect()));
        }
    }

    /// For good, unless it is for the site's own reason.
    fn strike_site(&mut self, id: JobId, site: &Name, why: Option<String>) {
        let mut spec = JobSpec::clone(&self.state.jobs[&id].spec);
        let Some(choice) = &mut spec.choice else { return };
        choice.sites.retain(|other| other != site);
        choice.runs_at_home &= **site != *self.state.config.settings.cluster_name;
        choice.refusals.extend(why.map(|why| (site.clone(), why)));
        self.respecify(id, spec);
        self.hold_if_unwanted(id);
    }

    fn hold_if_unwanted(&mut self, id: JobId) {
        let job = &self.state.jobs[&id];
        if has_no_site(&job.spec) && job.granted_to().is_none() && job.hold.is_none() {
            self.record(Change::JobHeld { job: id, hold: Some(Hold::NoSite) });
        }
    }

    /// The sites that refused a job may take it now that it is changed or released.
    pub(in crate::core) fn ask_sites_again(&mut self, id: JobId) {
        let (job, federation) = (&self.state.jobs[&id], &self.state.federation);
        if job.state != JobState::Pending || job.spec.choice.as_ref().is_none_or(|choice| choice.refusals.is_empty()) {
            return;
        }
        let (mut spec, is_offered, hold) = (JobSpec::clone(&job.spec), job.is_offered(), job.hold);
        let Some(choice) = &mut spec.choice else { return };
        let again = choice.refusals.extract_if(.., |(site, _)| federation.is_member(site));
        let again: Vec<Name> = again.map(|(site, _)| site).collect();
        choice.sites.extend(again.iter().cloned());
        self.respecify(id, spec);
        for site in again.into_iter().filter(|_| is_offered) {
            self.federate(FederationChange::Posted { site, note: Note::Offer(id) });
        }
        if hold == Some(Hold::NoSite) {
            self.record(Change::JobHeld { job: id, hold: None });
        }
        self.hold_if_unwanted(id);
    }

    pub(in crate::core) fn spare(&mut self, id: JobId, tasks: Option<IndexSet>, site: &Name) -> Result<(), Refusal> {
        let job = &self.state.jobs[&id];
        let choice = job.spec.choice.as_ref().filter(|_| job.state == JobState::Pending).ok_or(Refusal::NotPending)?;
        let is_home = choice.runs_at_home && **site == *self.state.config.settings.cluster_name;
        if !is_home && !choice.sites.contains(site) {
            return Err(Refusal::Failed(format!("it does not wait for the site {site}")));
        } else if choice.sites.len() + usize::from(choice.runs_at_home) == 1 {
            return Err(Refusal::Failed(format!("{site} is the last site that it waits for")));
        }
        let id = self.isolate(id, tasks);
        self.strike_site(id, site, None);
        Ok(())
    }

    /// Sends an action after a granted job. Nothing, if it is for the record here.
    pub(in crate::core) fn follow(
        &mut self,
        uid: Uid,
        id: JobId,
        step: Option<StepId>,
        action: &Action,
    ) -> Option<Result<(), Refusal>> {
        let job = &self.state.jobs[&id];
        let (site, news) = (job.granted_to().filter(|_| !job.state.is_final())?.clone(), job.news().cloned());
        let is_cancel = match *action {
            Action::Signal { signal, target } => signal == SIGKILL && target != SignalTarget::BatchShell,
            ref other => *other == Action::Cancel,
        };
        match action {
            _ if step.is_some() => return Some(Err(Refusal::Elsewhere(site))),
            // A hold counts from the next attempt, which is granted here.
            Action::Hold { .. } | Action::Release => return None,
            Action::Requeue { .. } if !job.spec.may_requeue() => return Some(Err(Refusal::Disabled)),
            _ if is_cancel => {
                let abroad = Some(Abroad::Granted { site: site.clone(), news, is_cancelled: true });
                self.federate(FederationChange::Moved { job: id, abroad });
            }
            Action::Signal { .. } | Action::Notify(_) | Action::Requeue { .. } if news.is_none() => {
                return Some(Err(Refusal::NotStarted));
            }
            Action::Signal { .. } | Action::Notify(_) => {}
            Action::Requeue { hold } => {
                // The owner, in whose name the other site acts, could set no other.
                if hold.is_some() && self.is_operator(uid) {
                    self.record(Change::JobHeld { job: id, hold: *hold });
                }
            }
            Action::Spare(_) => return Some(Err(Refusal::NotPending)),
            Action::Update(update) if update.while_pending != Default::default() => {
                return Some(Err(Refusal::NotPending));
            }
            _ => return Some(Err(Refusal::Elsewhere(site))),
        }
        self.post(&site, Letter::Act { job: id, action: action.clone() });
        if is_cancel && !self.state.federation.is_member(&site) {
            self.end_grant(id, JobState::Cancelled);
        }
        Some(Ok(()))
    }

    /// The job is not run again, since it may be running still.
    fn end_grant(&mut self, job: JobId, state: JobState) {
        let attempt = self.state.jobs[&job].attempt;
        let news = News { job, attempt, state, ..self.state.jobs[&job].news().cloned().unwrap_or_default() };
        self.federate(FederationChange::Heard(news.into()));
    }

    pub(super) fn give_up_grants(&mut self, site: &Name) {
        let granted = self.state.jobs.values().filter(|job| job.granted_to() == Some(site) && !job.state.is_final());
        for id in granted.map(|job| job.id).collect::<Vec<_>>() {
            info_span!("job", %id).in_scope(|| warn!("its end at {site} will not be known"));
            self.end_grant(id, JobState::NodeFail);
        }
        let waiting = self.state.jobs.values().filter(|job| job.state == JobState::Pending && names(job, site));
        for id in waiting.map(|job| job.id).collect::<Vec<_>>() {
            self.strike_site(id, site, Some("it is no longer in this site's federation".into()));
        }
    }

    /// For `muster why`.
    pub(in crate::core) fn whereabouts(&self, job: &Job) -> Vec<String> {
        let Some(choice) = &job.spec.choice else { return Vec::new() };
        let place = match (job.granted_to(), job.news()) {
            (Some(site), _) if !job.state.is_final() && !self.state.federation.is_member(site) => Some(format!(
                "It was granted to {site}, which is cut off from this site: link them, or give it up with scancel."
            )),
            _ if job.hold == Some(Hold::NoSite) => {
                Some("No site takes it. `scontrol update` or `scontrol release` has them asked again.".into())
            }
            (Some(site), None) => Some(format!("It has been granted to {site}, which has not yet told of its start.")),
            (Some(site), Some(_)) => Some(format!("It was granted to {site}: `sacct -M {site}` has its record.")),
            _ => job.is_offered().then(|| format!("It is on offer to {}.", choice.sites.join(", "))),
        };
        place.into_iter().chain(choice.refusals.iter().map(|(site, why)| format!("Not at {site}: {why}."))).collect()
    }
}

fn has_no_site(spec: &JobSpec) -> bool {
    spec.choice.as_ref().is_some_and(|choice| choice.sites.is_empty() && !choice.runs_at_home)
}
