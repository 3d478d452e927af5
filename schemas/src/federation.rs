//! Sites that share jobs: who they are, what a job is to each of them, and the letters between their schedulers.
//!
//! A job that names several sites stays in the queue of its origin, which offers it to the others. A site that has room
//! claims it, and starts it only when the origin has granted that claim.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{
    api::scheduler::Action,
    dependency::Condition,
    ids::{JobId, Name, Token, Uid},
    job::{ArrayPart, Exit, Hold, Job, JobSpec, JobState, WholeJob},
    request::Share,
    text::Invalid,
    time::{Time, TimeLimit},
};

/// A number is never given twice, so this counts every site that has ever joined.
pub const MOST_SITES: u16 = 999;
/// A site's ids are its number of billions. When it has used one billion up, it goes on a trillion later.
const BLOCK: u64 = 1_000_000_000;
const ROUND: u64 = BLOCK * (MOST_SITES as u64 + 1);
/// The end of a block is left for the later components of a heterogeneous job, whose ids are consecutive.
const USABLE: u64 = BLOCK - 1000;

impl JobId {
    /// The number of the site that issued it; 0 for one that was in no federation.
    pub fn site(self) -> u16 {
        (self.0 % ROUND / BLOCK) as u16
    }

    /// Its place among its site's jobs.
    pub fn count(self) -> u64 {
        self.0 % BLOCK
    }

    /// This id if it is the site's, and else a later one that is. A site that joins goes on counting where it was.
    pub fn or_next_of(self, site: u16) -> Self {
        let count = Some(self.count()).filter(|count| (1..USABLE).contains(count)).unwrap_or(1);
        let id = self.0 / ROUND * ROUND + u64::from(site) * BLOCK + count;
        Self(if id < self.0 { id + ROUND } else { id })
    }
}

impl Uid {
    /// Another site's user who has no account here, and may only look.
    pub const STRANGER: Self = Self(u32::MAX - 1);
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub name: Name,
    /// Drawn when it joins. It tells the site from an earlier one of its name.
    pub id: Token,
    pub number: u16,
    pub features: Vec<Name>,
}

/// The other sites that a job names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choice {
    pub sites: Vec<Name>,
    pub runs_at_home: bool,
    /// As it was submitted, since each site fills in its own defaults.
    pub asked: Arc<JobSpec>,
    /// The `--cluster-constraint` by which they were chosen.
    pub features: String,
    /// The sites that will not take it, and why.
    pub refusals: Vec<(Name, String)>,
}

/// What a record has to do with other sites. The first two are at the origin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Abroad {
    Offered,
    /// The record stays pending until the site tells of the end, or gives the job back.
    Granted {
        site: Name,
        news: Option<News>,
        is_cancelled: bool,
    },
    /// A copy that waits for room like any job. It has its turn after the local job with this id.
    Offer {
        origin: Name,
        turn: JobId,
    },
    /// Keeps the room that an offer has found, until the origin answers. Its id is none of a job's.
    Claim {
        origin: Name,
    },
    /// This attempt may run here, if it starts at once.
    Guest {
        origin: Name,
        attempt: u32,
        turn: JobId,
    },
}

impl Job {
    /// The site that it was submitted at, if that is another.
    pub fn origin(&self) -> Option<&Name> {
        match self.abroad.as_deref()? {
            Abroad::Offer { origin, .. } | Abroad::Claim { origin } | Abroad::Guest { origin, .. } => Some(origin),
            _ => None,
        }
    }

    pub fn granted_to(&self) -> Option<&Name> {
        if let Abroad::Granted { site, .. } = self.abroad.as_deref()? { Some(site) } else { None }
    }

    pub fn news(&self) -> Option<&News> {
        if let Abroad::Granted { news, .. } = self.abroad.as_deref()? { news.as_ref() } else { None }
    }

    pub fn is_offered(&self) -> bool {
        self.abroad.as_deref() == Some(&Abroad::Offered)
    }

    pub fn is_claim(&self) -> bool {
        matches!(self.abroad.as_deref(), Some(Abroad::Claim { .. }))
    }

    pub fn is_guest(&self) -> bool {
        matches!(self.abroad.as_deref(), Some(Abroad::Guest { .. }))
    }

    /// It only stands for a job that waits at another site.
    pub fn is_copy(&self) -> bool {
        self.origin().is_some() && !self.is_guest()
    }

    pub fn runs_at_home(&self) -> bool {
        self.spec.choice.as_ref().is_none_or(|choice| choice.runs_at_home)
    }

    /// Fills in what the site that runs it last told of it.
    pub fn show_news(&mut self) {
        if let Some(News { state, started, partition, time_limit, shares, .. }) = self.news().cloned() {
            (self.state, self.started, self.partition) = (state, started, partition);
            (self.time_limit, self.shares) = (time_limit, shares);
        }
    }
}

/// How a granted job fares. One that is pending is given back.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct News {
    pub job: JobId,
    pub attempt: u32,
    pub state: JobState,
    pub started: Option<Time>,
    pub partition: Option<Name>,
    pub time_limit: TimeLimit,
    pub shares: Vec<Share>,
    pub exit: Exit,
    pub hold: Option<Hold>,
    /// Only after an update.
    pub labels: Option<Labels>,
}

/// What a job keeps of the updates at the site that runs it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    pub name: String,
    pub comment: String,
}

impl News {
    pub fn of(job: &Job) -> Self {
        let Job { id, attempt, state, started, time_limit, exit, hold, .. } = *job;
        let (partition, shares) = (job.partition.clone(), job.shares.clone());
        Self { job: id, attempt, state, started, partition, time_limit, shares, exit, hold, labels: None }
    }
}

/// A job on its way to another site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parcel {
    pub job: JobId,
    pub array: Option<ArrayPart>,
    pub attempt: u32,
    pub submitted: Time,
    pub spec: Arc<JobSpec>,
}

/// Each arrives once and in order, however long that takes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Letter {
    Offer(Box<Parcel>),
    Withdraw(JobId),
    /// For this job, or else for another that asks for the same.
    Claim {
        offer: JobId,
        claim: JobId,
    },
    Grant {
        claim: JobId,
        parcel: Box<Parcel>,
    },
    Deny {
        claim: JobId,
    },
    Refuse {
        job: JobId,
        why: String,
    },
    News(Box<News>),
    /// To be done in the name of the job's owner.
    Act {
        job: JobId,
        action: Action,
    },
    /// The sender has dropped its copies, and wants them anew.
    Reoffer,
    Watch(Condition),
    Verdict(Condition, bool),
}

/// A letter in an outbox. The first two are written only when they are sent, so that they hold no script.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    Offer(JobId),
    Grant { job: JobId, attempt: u32, claim: JobId },
    Letter(Letter),
}

/// Consecutive letters from one scheduler to another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Post {
    /// The ids of the sender and the addressee.
    pub between: (Token, Token),
    /// How many letters came before these.
    pub after: u64,
    pub letters: Vec<Letter>,
    /// The scripts and contexts that the parcels name.
    pub blobs: Vec<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FederationChange {
    /// This site is first. With none, it is in no federation.
    Members {
        name: String,
        members: Vec<Member>,
    },
    Featured(Vec<Name>),
    Posted {
        site: Name,
        note: Note,
    },
    /// The site has journaled so many of this one's letters.
    Acknowledged {
        site: Name,
        count: u64,
    },
    /// This one has acted on so many of the site's.
    Taken {
        site: Name,
        count: u64,
    },
    Moved {
        job: JobId,
        abroad: Option<Abroad>,
    },
    Reoffered {
        site: Name,
    },
    Heard(Box<News>),
    Arrived(Box<WholeJob>),
    Claimed {
        offer: JobId,
        partition: Name,
        shares: Vec<Share>,
    },
    /// Another site's record leaves this one.
    Dropped {
        job: JobId,
    },
    Watched {
        site: Name,
        condition: Condition,
    },
    /// The sites that watch this condition are told.
    Settled {
        condition: Condition,
        holds: bool,
    },
    /// Another site has told.
    Decided {
        condition: Condition,
        holds: bool,
    },
}

/// One entry of `FederationUserMap`: `SITE/USER:LOCAL`. A `*` is any site, any user, or the user's own name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserRule {
    pub site: String,
    pub user: String,
    /// Empty: nobody.
    pub local: String,
}

impl UserRule {
    pub fn covers(&self, site: &str, user: &str) -> bool {
        ["*", site].contains(&&*self.site) && ["*", user].contains(&&*self.user)
    }
}

impl std::str::FromStr for UserRule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parts = text.split_once('/').and_then(|(site, rest)| Some((site, rest.split_once(':')?)));
        match parts.map(|(site, (user, local))| [site, user, local].map(str::trim)) {
            Some([_, _, "root"]) => Err(Invalid::new("rule (nobody from another site can be root)", text)),
            Some([site, user, local]) if !site.is_empty() && !user.is_empty() => {
                Ok(Self { site: site.to_lowercase(), user: user.into(), local: local.into() })
            }
            _ => Err(Invalid::new("SITE/USER:LOCAL", text)),
        }
    }
}

impl std::fmt::Display for UserRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}:{}", self.site, self.user, self.local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_site_keeps_to_its_own_ids_and_never_goes_back() {
        for (least, site, next) in [
            (1, 1, 1_000_000_001),
            (42, 3, 3_000_000_042),
            (3_000_000_043, 3, 3_000_000_043),
            (3_999_999_000, 3, 1_003_000_000_001),
            (3_000_000_043, 2, 1_002_000_000_043),
            (999_999_999_999, 999, 1_999_000_000_001),
        ] {
            assert_eq!(JobId(least).or_next_of(site), JobId(next));
            assert_eq!(JobId(next).site(), site);
        }
    }

    #[test]
    fn rules_are_read() {
        let rule: UserRule = "North/ann: asmith".parse().unwrap();
        assert!(rule.covers("north", "ann") && !rule.covers("south", "ann") && rule.local == "asmith");
        for text in ["ann:asmith", "north/ann", "/ann:x", "north/:x", "*/*:root"] {
            assert!(text.parse::<UserRule>().is_err(), "{text}");
        }
    }
}
