//! What the daemon keeps on disk: this site's links, and the sites that it has heard of through each.

use std::collections::BTreeMap;

use anyhow::Result;
use muster_bus::stored;
use muster_schemas::{
    directory::ClusterDir,
    federation::Member,
    hosts::Address,
    ids::{Name, Token},
    time::Time,
};
use serde::{Deserialize, Serialize};

use crate::wire::{Charter, Known, Welcome};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Book {
    /// Unset until the first link.
    pub own: Option<(Charter, Member)>,
    pub highest: u16,
    /// Set by the first invitation.
    pub listen: Option<Address>,
    pub links: BTreeMap<u64, Link>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Link {
    pub password: String,
    /// The other site's address and authority, if this one calls.
    pub dial: Option<(Address, String)>,
    pub purpose: Purpose,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Purpose {
    /// Its password is in the invitation's text, so it carries nothing but the password of the link `lasting`.
    Invitation {
        token: Token,
        expires: Time,
        lasting: u64,
        guest: Guest,
    },
    /// The other end of one.
    Calling {
        expires: Time,
    },
    Awaited {
        expires: Time,
    },
    /// The site at its other end is first.
    Peer(Vec<Known>),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Guest {
    Expected,
    /// It gets the same answer again, until it has used the lasting link.
    Welcomed(Box<Welcome>),
    Arrived,
}

impl Link {
    pub fn peer(&self) -> Option<&Name> {
        if let Purpose::Peer(sites) = &self.purpose { Some(&sites.first()?.member.name) } else { None }
    }

    pub fn has_expired(&self, now: Time) -> bool {
        match self.purpose {
            Purpose::Invitation { expires, .. } | Purpose::Calling { expires } | Purpose::Awaited { expires } => {
                expires <= now
            }
            Purpose::Peer(_) => false,
        }
    }
}

/// The other sites, each with the link that is the shortest way to it.
pub type Routes = BTreeMap<Name, (u64, Known)>;

impl Book {
    pub fn load(dir: &ClusterDir) -> Result<Self> {
        stored::load(dir, ClusterDir::FEDERATION)
    }

    pub fn save(&self, dir: &ClusterDir) -> Result<()> {
        stored::save(dir, ClusterDir::FEDERATION, self)
    }

    /// A way that leads back through this site is none, so a site that has gone is not kept alive by an echo.
    pub fn routes(&self) -> Routes {
        let (mut routes, Some((_, own))) = (Routes::new(), &self.own) else { return Routes::new() };
        for (id, link) in &self.links {
            let (Purpose::Peer(sites), Some(peer)) = (&link.purpose, link.peer()) else { continue };
            for (place, known) in sites.iter().enumerate() {
                let relays = (place > 0).then_some(peer).into_iter().chain(known.path.iter().filter(|_| place > 0));
                let known = Known { path: relays.cloned().collect(), ..known.clone() };
                let is_echo = known.member.name == own.name || known.path.contains(&own.name);
                let is_shorter =
                    routes.get(&known.member.name).is_none_or(|(_, old)| known.path.len() < old.path.len());
                if !is_echo && is_shorter {
                    routes.insert(known.member.name.clone(), (*id, known));
                }
            }
        }
        routes
    }

    /// A new link to a site takes the place of the old.
    pub fn link(&mut self, id: u64, link: Link) {
        self.links.retain(|_, old| old.peer().is_none() || old.peer() != link.peer());
        self.links.insert(id, link);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn known(name: &str, path: &[&str]) -> Known {
        let member = Member { name: name.into(), ..Member::default() };
        Known { member, address: None, path: path.iter().map(|name| Name::from(*name)).collect() }
    }

    #[test]
    fn routes_are_the_shortest_and_never_lead_back() {
        let mut book = Book { own: Some((Charter::default(), known("a", &[]).member)), ..Book::default() };
        let link = |sites| Link { password: String::new(), dial: None, purpose: Purpose::Peer(sites) };
        let through_b = vec![known("b", &[]), known("a", &[]), known("c", &[]), known("d", &["c"]), known("e", &["a"])];
        book.link(1, link(through_b));
        book.link(2, link(vec![known("c", &[]), known("d", &[])]));
        let ways = |book: &Book| {
            let way = |(name, (link, known)): (Name, (u64, Known))| format!("{name}:{link}:{}", known.path.join(""));
            book.routes().into_iter().map(way).collect::<Vec<_>>()
        };
        assert_eq!(ways(&book), ["b:1:", "c:2:", "d:2:c"]);
        book.links.remove(&2);
        assert_eq!(ways(&book), ["b:1:", "c:1:b", "d:1:bc"]);
    }
}
