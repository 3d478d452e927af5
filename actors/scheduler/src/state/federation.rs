//! What this site knows of the others, the letters that it owes them, and what their events do to its jobs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use muster_schemas::{
    dependency::{Condition, Kind},
    federation::{Abroad, FederationChange, Labels, Letter, Member, News, Note},
    ids::{JobId, Name, Token},
    job::{Job, JobState, WholeJob},
    request::Share,
    text::IndexSet,
    time::Time,
};
use serde::{Deserialize, Serialize};

use super::State;

/// Claims count from here, which no job's id reaches.
const FIRST_CLAIM: u64 = 1 << 62;

type Watchers = BTreeSet<(Kind, Name)>;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Federation {
    pub name: String,
    /// This site is first.
    pub members: Vec<Member>,
    pub features: Vec<Name>,
    /// A site that is no member any more keeps its entry, since it may have been only cut off.
    pub peers: BTreeMap<Name, Peer>,
    /// The conditions that other sites' jobs wait for, by the job and task that they are about.
    pub watches: BTreeMap<(JobId, Option<u32>), Watchers>,
    claims: u64,
    /// Whose each number is or was, since a site that joins again has a new one. Nothing is this site.
    numbers: BTreeMap<u16, Option<Name>>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub id: Token,
    /// How many letters came before those in the outbox.
    pub acknowledged: u64,
    pub outbox: VecDeque<Note>,
    pub taken: u64,
}

impl Federation {
    pub fn own(&self) -> Option<&Member> {
        self.members.first()
    }

    pub fn is_member(&self, site: &str) -> bool {
        self.members.iter().any(|member| *member.name == *site)
    }

    /// The other site that issued this id.
    pub fn origin_of(&self, job: JobId) -> Option<&Name> {
        self.numbers.get(&job.site())?.as_ref().filter(|site| self.peers.contains_key(*site))
    }

    pub fn is_own(&self, job: JobId) -> bool {
        job.site() == 0 || self.numbers.is_empty() || self.numbers.get(&job.site()) == Some(&None)
    }

    /// The peers whose letters and jobs are void once these are the members.
    pub fn replaced_by(&self, members: &[Member]) -> Vec<Name> {
        let is_anew = self.own().map(|own| own.id) != members.first().map(|own| own.id);
        let is_replaced =
            |name: &Name, peer: &Peer| members.iter().any(|member| member.name == *name && member.id != peer.id);
        self.peers
            .iter()
            .filter(|(name, peer)| is_anew || is_replaced(name, peer))
            .map(|(name, _)| name.clone())
            .collect()
    }

    fn seat(&mut self, name: &str, members: &[Member]) {
        self.replaced_by(members).iter().for_each(|site| drop(self.peers.remove(site)));
        for member in members.iter().skip(1) {
            self.peers.entry(member.name.clone()).or_default().id = member.id;
            self.numbers.insert(member.number, Some(member.name.clone()));
        }
        self.numbers.extend(members.first().map(|own| (own.number, None)));
        self.watches.retain(|_, watchers| {
            watchers.retain(|(_, site)| self.peers.contains_key(site));
            !watchers.is_empty()
        });
        (self.name, self.members) = (name.into(), members.into());
    }

    pub(super) fn post(&mut self, site: &Name, note: Note) {
        self.peers.get_mut(site).into_iter().zip([note]).for_each(|(peer, note)| peer.outbox.push_back(note));
    }

    /// Has each site that the job names hear how its offer now stands.
    pub(super) fn post_offer(&mut self, job: &Job) {
        for site in job.spec.choice.iter().flat_map(|choice| &choice.sites) {
            if self.is_member(site) {
                self.post(site, Note::Offer(job.id));
            }
        }
    }

    pub(super) fn post_news(&mut self, job: &Job, labels: Option<Labels>) {
        if let Some(origin) = job.origin() {
            self.post(origin, Note::Letter(Letter::News(News { labels, ..News::of(job) }.into())));
        }
    }
}

impl State {
    pub(super) fn apply_federation(&mut self, at: Time, change: &FederationChange) {
        let federation = &mut self.federation;
        match change {
            FederationChange::Members { name, members } => federation.seat(name, members),
            FederationChange::Featured(features) => federation.features = features.clone(),
            FederationChange::Posted { site, note } => federation.post(site, note.clone()),
            FederationChange::Acknowledged { site, count } => {
                let Some(peer) = federation.peers.get_mut(site) else { return };
                peer.outbox.drain(..(count - std::mem::replace(&mut peer.acknowledged, *count)) as usize);
            }
            FederationChange::Taken { site, count } => {
                federation.peers.get_mut(site).into_iter().for_each(|peer| peer.taken = *count)
            }
            FederationChange::Moved { job, abroad } => {
                let Some(before) = self.jobs.get(job) else { return };
                if before.is_offered() != (*abroad == Some(Abroad::Offered)) {
                    federation.post_offer(before);
                }
                self.change_job(*job, at, |job| job.abroad = abroad.clone().map(Box::new));
            }
            FederationChange::Reoffered { site } => {
                let offered = self.index.offered.values().flatten().filter(|id| names(&self.jobs[id], site));
                offered.for_each(|id| federation.post(site, Note::Offer(*id)));
            }
            FederationChange::Heard(news) => self.hear(at, news),
            FederationChange::Arrived(whole) => {
                let WholeJob(mut job) = (**whole).clone();
                self.review_eligibility(&mut job, at);
                self.insert(job);
            }
            FederationChange::Claimed { offer, partition, shares } => self.claim(at, *offer, partition, shares),
            FederationChange::Dropped { job } => {
                let given_back = self.remove(*job).filter(|job| job.is_guest() && !job.state.is_final());
                given_back.into_iter().for_each(|job| self.federation.post_news(&job, None));
            }
            FederationChange::Watched { site, condition } => {
                let watchers = federation.watches.entry((condition.job, condition.task)).or_default();
                watchers.insert((condition.kind, site.clone()));
            }
            FederationChange::Settled { condition, holds } => {
                let key = (condition.job, condition.task);
                let mut watchers = federation.watches.remove(&key).unwrap_or_default();
                for (_, site) in watchers.extract_if(.., |(kind, _)| *kind == condition.kind) {
                    federation.post(&site, Note::Letter(Letter::Verdict(condition.clone(), *holds)));
                }
                federation.watches.extend((!watchers.is_empty()).then_some((key, watchers)));
            }
            FederationChange::Decided { condition, holds } => self.decide(at, condition, *holds),
        }
    }

    /// One task of the offer becomes a claim.
    fn claim(&mut self, at: Time, id: JobId, partition: &Name, shares: &[Share]) {
        let Some((offer, origin)) = self.jobs.get(&id).and_then(|offer| Some((offer, offer.origin()?.clone()))) else {
            return;
        };
        let (is_last, claim) = (offer.multiplicity() == 1, JobId(FIRST_CLAIM + self.federation.claims));
        self.federation.claims += 1;
        self.federation.post(&origin, Note::Letter(Letter::Claim { offer: id, claim }));
        self.insert(Job {
            id: claim,
            spec: offer.spec.clone(),
            submitted: at,
            partition: Some(partition.clone()),
            shares: shares.into(),
            abroad: Some(Abroad::Claim { origin }.into()),
            ..Job::default()
        });
        match is_last {
            true => drop(self.remove(id)),
            false => self.change_job(id, at, |offer| {
                let Some(part) = &mut offer.array else { return };
                part.tasks.remove_all(&IndexSet::one(part.tasks.first().unwrap_or_default()));
            }),
        }
    }

    fn hear(&mut self, at: Time, news: &News) {
        let Some(before) = self.jobs.get(&news.job) else { return };
        let is_given_back = news.state == JobState::Pending;
        let (has_run, is_known) = (before.news().is_some(), before.news().is_some_and(|old| old.state == news.state));
        if !has_run && !is_given_back {
            let row = Job { state: JobState::Revoked, ended: Some(at), abroad: None, ..before.clone() };
            self.touched.requeued.push(row);
        }
        self.change_job(news.job, at, |job| {
            job.attempt = news.attempt;
            if is_given_back {
                (job.abroad, job.hold) = (None, job.hold.or(news.hold));
            } else if let Some(Abroad::Granted { news: kept, .. }) = job.abroad.as_deref_mut() {
                *kept = Some(news.clone());
            }
            if news.state.is_final() {
                (job.state, job.outcome, job.exit) = (news.state, Some(news.state.into()), news.exit);
                (job.started, job.ended, job.dependency) = (news.started, Some(at), None);
            }
        });
        if !is_known && (has_run || !is_given_back) {
            self.feed.add(&Job { state: news.state, ..self.jobs[&news.job].clone() }, at);
        }
        self.tell_dependents(at, news.job);
    }

    /// The conditions that other sites watch, and that this job may have settled.
    pub fn watched_of(&self, job: &Job) -> impl Iterator<Item = Condition> {
        let tasks = job.array.as_ref().filter(|_| job.state != JobState::Pending || job.news().is_some());
        let tasks = tasks.map(|part| (part.array, part.tasks.first())..=(part.array, part.tasks.last()));
        let wholes = [job.id, job.family()].map(|id| (id, None)..=(id, None));
        let watches = wholes.into_iter().chain(tasks).flat_map(|range| self.federation.watches.range(range));
        watches.flat_map(|(&(job, task), watchers)| {
            watchers.iter().map(move |&(kind, _)| Condition { kind, job, task, delay_minutes: 0, failed: false })
        })
    }
}

/// Whether the job may run at this other site.
pub fn names(job: &Job, site: &Name) -> bool {
    job.spec.choice.as_ref().is_some_and(|choice| choice.sites.contains(site))
}
