//! This site's part in a federation: who the members are, and the letters that it exchanges with them.
//!
//! Letters wait in the journaled state until they are acknowledged, and the addressee journals how many it has acted on
//! together with what it did. So each counts exactly once, whatever crashes and whatever the links do.

mod host;
mod origin;

use std::collections::{BTreeSet, HashMap};

use muster_schemas::{
    accounts::AdminLevel,
    api::{
        Refusal,
        federation::{Collect, Confer, Deliver, Identity, SetFeatures, SiteView, Sites},
    },
    dependency::{Condition, Dependency},
    event::Change,
    federation::{FederationChange, Letter, Member, Note, Post},
    ids::{Digest, JobId, Name, Uid},
    subjects::is_valid_name,
    time::Time,
};
use tracing::warn;

use super::{Account, Core};

const MOST_FEATURES: usize = 64;
/// A post ends with the letter that takes it past either.
const POST_LETTERS: usize = 1024;
const POST_BYTES: usize = 1 << 20;

/// What the federation daemon last told. None of it is journaled.
#[derive(Default)]
pub(super) struct Links {
    sites: Vec<SiteView>,
    told: Time,
    /// Since when each site has sent nothing, though it has claims to answer.
    silent_since: HashMap<Name, Time>,
}

/// Finds an account by its name.
pub type Directory<'a> = &'a mut dyn FnMut(&str) -> Option<Account>;

impl Core {
    fn federate(&mut self, change: FederationChange) {
        self.record(Change::Federation(change));
    }

    fn post(&mut self, site: &Name, letter: Letter) {
        self.federate(FederationChange::Posted { site: site.clone(), note: Note::Letter(letter) });
    }

    pub fn sites(&self) -> Sites {
        let (federation, is_fresh) = (&self.state.federation, self.now.seconds_since(self.links.told) < 10);
        let shared =
            |site: &Name| self.state.index.shared.range((site.clone(), JobId(0))..=(site.clone(), JobId(u64::MAX)));
        let view = |member: &Member| {
            let told = self.links.sites.iter().find(|view| view.member.id == member.id).cloned().unwrap_or_default();
            SiteView {
                member: member.clone(),
                is_up: told.is_up && is_fresh,
                shared_jobs: shared(&member.name).count() as u64,
                undelivered: federation.peers.get(&member.name).map_or(0, |peer| peer.outbox.len() as u64),
                ..told
            }
        };
        let name = self.state.config.settings.cluster_name.as_str().into();
        let own =
            Member { name, features: federation.features.clone(), ..federation.own().cloned().unwrap_or_default() };
        let all =
            [SiteView { is_up: true, ..view(&own) }].into_iter().chain(federation.members.iter().skip(1).map(view));
        Sites { federation: federation.name.clone(), all: all.collect() }
    }

    pub fn set_features(&mut self, uid: Uid, SetFeatures(features): SetFeatures) -> Result<(), Refusal> {
        self.check_administrator(uid)?;
        Refusal::check_limit("The number of features", features.len(), MOST_FEATURES)?;
        if let Some(odd) = features.iter().find(|feature| !is_valid_name(feature)) {
            return Err(Refusal::UnknownLabel(format!("{odd:?} must be up to 64 letters, digits, '-', '_' or '.'")));
        }
        self.federate(FederationChange::Featured(features));
        Ok(())
    }

    pub fn confer(&mut self, uid: Uid, Confer(Sites { federation: name, all }): Confer) -> Result<Vec<Name>, Refusal> {
        self.check_superuser(uid)?;
        let members: Vec<Member> = all.iter().map(|view| view.member.clone()).collect();
        if members != self.state.federation.members {
            let replaced = self.state.federation.replaced_by(&members);
            let open: Vec<Condition> = replaced.iter().flat_map(|site| self.part_with(site)).collect();
            self.federate(FederationChange::Members { name, members });
            // A site that has joined again still knows its jobs.
            for condition in open {
                match self.state.federation.origin_of(condition.job).cloned() {
                    Some(site) => self.post(&site, Letter::Watch(condition)),
                    None => self.federate(FederationChange::Decided { condition, holds: false }),
                }
            }
        }
        (self.links.sites, self.links.told) = (all, self.now);
        self.review_claims();
        Ok(self.state.federation.features.clone())
    }

    /// Nothing more will be heard from the site. Returns the conditions that it was to tell of.
    fn part_with(&mut self, site: &Name) -> Vec<Condition> {
        warn!("parting with the site {site}");
        self.drop_copies(site);
        self.give_up_grants(site);
        let waiting = self.state.jobs.values().filter_map(|job| job.dependency.as_ref());
        let is_void = |own: &&Condition| !own.failed && self.state.federation.origin_of(own.job) == Some(site);
        waiting.flat_map(|wait| &wait.conditions).filter(is_void).cloned().collect()
    }

    /// Whoever runs another site can pass for any of its users, so a name alone never gives rights over others.
    pub fn identify(&self, site: &str, user: &str, directory: Directory) -> Result<Account, Identity> {
        let (settings, accounts) = (&self.state.config.settings, &self.state.accounts);
        let (here, rule) = (&settings.cluster_name, settings.user_map.iter().find(|rule| rule.covers(site, user)));
        let name = match rule.map(|rule| &*rule.local) {
            Some("") => return Err(Identity::Barred(format!("the site {here} does not admit {user} of {site}"))),
            None | Some("*") => user,
            Some(local) => local,
        };
        let stranger = |why: &str| Err(Identity::Stranger(format!("{user} of {site} {why}")));
        let Some(account) = directory(name).filter(|account| !account.owner.uid.is_guest()) else {
            return stranger(&format!("has no account at the site {here}"));
        };
        let is_named = rule.is_some_and(|rule| rule.local != "*" || rule.user != "*");
        let is_privileged = accounts.users.get(name).is_some_and(|user| user.level > AdminLevel::None);
        match account.owner.uid {
            Uid::ROOT => stranger(&format!("is not root at the site {here}: submit as an ordinary user")),
            uid if self.check_can_act_as(uid).is_err() => stranger(&format!("is not who runs the site {here}")),
            uid if is_privileged && !is_named && uid != self.administrator => {
                stranger(&format!("would be an operator at the site {here}, whose FederationUserMap must name them"))
            }
            _ => Ok(account),
        }
    }

    /// Takes note of what has arrived. Says how many letters come before the next to be sent.
    pub fn acknowledge(&mut self, uid: Uid, call: &Collect) -> Result<u64, Refusal> {
        self.check_superuser(uid)?;
        let peer = self.state.federation.peers.get(&call.site).ok_or(Refusal::UnknownCluster(call.site.to_string()))?;
        let (before, posted) = (peer.acknowledged, peer.acknowledged + peer.outbox.len() as u64);
        if call.acknowledged.max(call.after) > posted {
            let advice = "it has letters that this one does not remember writing: leave the federation, and join again";
            return Err(Refusal::Host(format!("the site {} is out of step, as {advice}", call.site)));
        } else if call.acknowledged > before {
            self.federate(FederationChange::Acknowledged { site: call.site.clone(), count: call.acknowledged });
        }
        Ok(call.after.max(call.acknowledged).max(before))
    }

    /// Nothing, while there are no further letters.
    pub fn collect(&self, site: &Name, after: u64) -> Option<Post> {
        let (own, peer) = (self.state.federation.own()?, self.state.federation.peers.get(site)?);
        let (mut post, mut packed) = (Post { between: (own.id, peer.id), after, ..Post::default() }, BTreeSet::new());
        let mut bytes = 0;
        for note in peer.outbox.iter().skip(after.checked_sub(peer.acknowledged)? as usize).take(POST_LETTERS) {
            let letter = self.write(site, note);
            let mut more = muster_schemas::codec::encode(&letter).len();
            let mut blobs = Vec::new();
            if let Letter::Offer(parcel) | Letter::Grant { parcel, .. } = &letter {
                let digests = parcel.spec.batch.iter().flat_map(|batch| [batch.script, batch.context]);
                blobs.extend(digests.filter(|digest| packed.insert(*digest)).map(|digest| &self.state.blobs[&digest]));
                more += blobs.iter().map(|blob| blob.len()).sum::<usize>();
            }
            if bytes > 0 && bytes + more > POST_BYTES {
                break;
            }
            bytes += more;
            post.blobs.extend(blobs.into_iter().cloned());
            post.letters.push(letter);
        }
        (!post.letters.is_empty()).then_some(post)
    }

    pub fn deliver(&mut self, uid: Uid, Deliver { site, post }: Deliver, directory: Directory) -> Result<u64, Refusal> {
        self.check_superuser(uid)?;
        let federation = &self.state.federation;
        let peer = federation
            .peers
            .get(&site)
            .filter(|peer| federation.own().map(|own| (peer.id, own.id)) == Some(post.between));
        let taken = peer.ok_or(Refusal::UnknownCluster(site.to_string()))?.taken;
        // After a gap, the sender goes back to what was taken.
        let Some(seen) = taken.checked_sub(post.after).filter(|seen| *seen < post.letters.len() as u64) else {
            return Ok(taken);
        };
        let count = post.after + post.letters.len() as u64;
        let blobs: HashMap<Digest, _> = post.blobs.into_iter().map(|blob| (Digest::of(&blob), blob)).collect();
        self.links.silent_since.remove(&site);
        for letter in post.letters.into_iter().skip(seen as usize) {
            match letter {
                Letter::Offer(parcel) => self.take_offer(&site, *parcel, &blobs, directory),
                Letter::Withdraw(job) | Letter::Deny { claim: job } => self.drop_copy(&site, job),
                Letter::Grant { claim, parcel } => self.take_grant(&site, claim, *parcel, &blobs, directory),
                Letter::Act { job, action } => self.obey(&site, job, &action),
                Letter::Claim { offer, claim } => self.answer_claim(&site, offer, claim),
                Letter::Refuse { job, why } => self.take_refusal(&site, job, why),
                Letter::News(news) => self.take_news(&site, news),
                Letter::Reoffer => self.federate(FederationChange::Reoffered { site: site.clone() }),
                Letter::Watch(condition) => self.watch(&site, condition),
                Letter::Verdict(condition, holds) if self.state.federation.origin_of(condition.job) == Some(&site) => {
                    self.federate(FederationChange::Decided { condition, holds })
                }
                Letter::Verdict(..) => {}
            }
        }
        self.federate(FederationChange::Taken { site, count });
        Ok(count)
    }

    /// Asks other sites to tell of the conditions on their jobs.
    pub(super) fn ask_about(&mut self, dependency: &Dependency) {
        for condition in &dependency.conditions {
            if let Some(site) = self.state.federation.origin_of(condition.job).cloned() {
                self.post(&site, Letter::Watch(condition.clone()));
            }
        }
    }

    fn watch(&mut self, site: &Name, condition: Condition) {
        let is_known = self.state.was_issued(condition.job) && self.check_condition(&condition, None).is_ok();
        match if is_known { self.state.verdict(&condition) } else { Some(false) } {
            Some(holds) => self.post(site, Letter::Verdict(condition, holds)),
            None => self.federate(FederationChange::Watched { site: site.clone(), condition }),
        }
    }

    /// Tells other sites what this batch means for them.
    pub(super) fn correspond(&mut self) {
        let state = &self.state;
        let touched = || state.touched.jobs.iter().filter_map(|id| state.jobs.get(id));
        let watched =
            touched().take_while(|_| !state.federation.watches.is_empty()).flat_map(|job| state.watched_of(job));
        let watched: BTreeSet<_> = watched.map(|Condition { job, task, kind, .. }| (job, task, kind)).collect();
        let chosen = touched().filter(|job| job.spec.choice.is_some());
        let families: BTreeSet<JobId> =
            chosen.clone().filter(|job| job.throttle().is_some()).map(|job| job.family()).collect();
        let throttled = |family| state.index.throttled.range((family, JobId(0))..=(family, JobId(u64::MAX)));
        let chosen: Vec<JobId> =
            chosen.map(|job| job.id).chain(families.into_iter().flat_map(throttled).map(|(_, id)| *id)).collect();
        for (job, task, kind) in watched {
            let condition = Condition { kind, job, task, delay_minutes: 0, failed: false };
            if let Some(holds) = self.state.verdict(&condition) {
                self.federate(FederationChange::Settled { condition, holds });
            }
        }
        chosen.into_iter().for_each(|id| self.review_offer(id));
        self.give_back_guests();
    }
}
