//! Invitations, and the making and ending of links.

use std::{
    net::TcpListener,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_bus::{
    joining::{seal, unseal},
    seat::{self, Seat},
    secret_number,
};
use muster_schemas::{
    api::federation::{InviteSite, JoinSite, SiteInvitation, Unlink},
    federation::{MOST_SITES, Member},
    hosts::Address,
    ids::{Name, Token},
    subjects::is_valid_name,
    time::Time,
};
use serde::{Deserialize, Serialize};
use tracing::info;

use crate::{
    book::{Book, Guest, Link, Purpose},
    office::{Office, is_sound},
    wire::{Advert, Charter, Packet, Welcome},
};

/// The digit is the format's version.
const PREFIX: &str = "muster-site1-";
const LONGEST_LIFE: Duration = Duration::from_secs(30 * 86_400);
const OPEN_INVITATIONS: usize = 100;
const PATIENCE: Duration = Duration::from_secs(15);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(3);
const REPEAT: Duration = Duration::from_millis(100);

/// It proves each of the two sites to the other.
#[derive(Serialize, Deserialize)]
struct Ticket {
    site: Name,
    address: Address,
    authority: String,
    link: u64,
    password: String,
    expires: Time,
}

fn new_password() -> String {
    format!("{:016x}{:016x}", secret_number(), secret_number())
}

/// It goes into a URL.
fn is_password(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Looks again and again, until there is something or the time is up.
async fn poll<T>(patience: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + patience;
    loop {
        match look() {
            None if Instant::now() < deadline => tokio::time::sleep(REPEAT).await,
            found => return found,
        }
    }
}

impl Book {
    fn new_member(&mut self, name: &Name) -> Result<Member> {
        ensure!(self.highest < MOST_SITES, "the federation has had its {MOST_SITES} sites");
        self.highest += 1;
        Ok(Member { name: name.clone(), id: Token(secret_number()), number: self.highest, features: Vec::new() })
    }
}

/// Whether a site of this name can be given the federation's next number.
fn check_newcomer(name: &Name, federation: &Advert) -> Result<()> {
    ensure!(
        federation.sites.iter().all(|known| known.member.name != *name),
        "the federation has a site called {name} already: choose another ClusterName, or `muster federate remove` the old one"
    );
    let silent = federation.silent.join(", ");
    ensure!(
        silent.is_empty(),
        "a site can join only while all answer, and {silent} does not: `muster federate remove` drops one that is gone"
    );
    Ok(())
}

impl Office {
    fn usual_address(&self) -> Result<Address> {
        let endpoint = Seat::load(&self.dir)?.endpoint;
        if endpoint.listens { Ok(endpoint.address.for_sites()) } else { seat::free_address() }
    }

    pub async fn invite(
        self: &Rc<Self>,
        InviteSite { token, listen, life_seconds }: InviteSite,
    ) -> Result<SiteInvitation> {
        let life = Duration::from_secs(life_seconds.into());
        ensure!(life <= LONGEST_LIFE, "an invitation can last 30 days at most");
        let is_it = |link: &Link| matches!(link.purpose, Purpose::Invitation { token: own, .. } if own == token);
        let (link, password, address, expires) = self.edit(|book| {
            let is_called = book.links.values().any(|link| link.dial.is_none() && link.peer().is_some());
            let address = listen.or(book.listen.clone()).map_or_else(|| self.usual_address(), Ok)?;
            if let Some(before) = book.listen.as_ref().filter(|before| **before != address) {
                ensure!(!is_called, "--listen cannot change while other sites call this one at {before}");
            }
            if book.listen.replace(address.clone()).as_ref() != Some(&address) {
                book.links.retain(|_, link| link.dial.is_some());
                TcpListener::bind(address.to_string()).with_context(|| format!("cannot listen on {address}"))?;
            }
            let open = book.links.values().filter(|link| matches!(link.purpose, Purpose::Awaited { .. })).count();
            ensure!(open < OPEN_INVITATIONS, "{open} invitations are open already");
            if !book.links.values().any(is_it) {
                let (lasting, expires) = (secret_number(), Time::now() + life);
                let invitation = Purpose::Invitation { token, expires, lasting, guest: Guest::Expected };
                for (id, purpose) in [(secret_number(), invitation), (lasting, Purpose::Awaited { expires })] {
                    book.links.insert(id, Link { password: new_password(), dial: None, purpose });
                }
            }
            let made = book.links.iter().find(|(_, link)| is_it(link));
            let Some((id, Link { password, purpose: Purpose::Invitation { expires, .. }, .. })) = made else {
                bail!("the invitation was lost");
            };
            Ok((*id, password.clone(), address, *expires))
        })?;
        let read = || std::fs::read_to_string(self.dir.authority()).ok();
        let authority = poll(PATIENCE, read).await.context("the server for links has not started")?;
        let ticket = Ticket { site: self.site.clone(), address: address.clone(), authority, link, password, expires };
        Ok(SiteInvitation { text: seal(PREFIX, &ticket), address, expires })
    }

    /// The inviter's side. Whichever of the two is in no federation with others becomes a member of the other's.
    pub fn welcome(self: &Rc<Self>, link: u64, name: Name, theirs: Option<Advert>) -> Result<Box<Welcome>> {
        let purpose = self.book.borrow().links.get(&link).map(|link| link.purpose.clone());
        let lasting = match purpose {
            Some(Purpose::Invitation { guest: Guest::Expected, lasting, .. }) => lasting,
            Some(Purpose::Invitation { guest: Guest::Welcomed(welcome), .. }) if welcome.member.name == name => {
                return Ok(welcome);
            }
            _ => bail!("the invitation has been used: `muster federate invite` makes another"),
        };
        let is_theirs = |advert: &Advert| is_sound(advert) && advert.sites[0].member.name == name;
        ensure!(is_valid_name(&name) && theirs.iter().all(is_theirs), "the site's description is malformed");
        ensure!(
            name != self.site,
            "both sites are called {name}: give one another name with `muster up --set ClusterName=NAME`"
        );
        self.edit(|book| {
            let ours = self.advert_of(book);
            let has_others = |advert: &Advert| advert.sites.len() > 1;
            let sites = match (theirs, ours) {
                (Some(theirs), Some(ours)) if theirs.charter == ours.charter => {
                    let is_other = |member: &Member| member.name == name && member.id != theirs.sites[0].member.id;
                    ensure!(
                        !ours.sites.iter().any(|known| is_other(&known.member)),
                        "the federation has another site called {name}"
                    );
                    book.highest = book.highest.max(theirs.highest);
                    theirs.sites
                }
                (Some(theirs), ours) if has_others(&theirs) => {
                    ensure!(
                        !ours.as_ref().is_some_and(has_others),
                        "each site is in a federation of its own: one must leave first"
                    );
                    check_newcomer(&self.site, &theirs)?;
                    book.highest = book.highest.max(theirs.highest);
                    book.own = Some((theirs.charter, book.new_member(&self.site)?));
                    theirs.sites
                }
                (_, ours) => {
                    ours.iter().try_for_each(|ours| check_newcomer(&name, ours))?;
                    if ours.is_none() {
                        let charter = Charter { id: Token(secret_number()), name: self.site.to_string() };
                        book.own = Some((charter, book.new_member(&self.site)?));
                    }
                    vec![crate::wire::Known { member: book.new_member(&name)?, ..Default::default() }]
                }
            };
            let password = book.links.get(&lasting).context("the invitation has expired")?.password.clone();
            let member = sites[0].member.clone();
            book.link(lasting, Link { password: password.clone(), dial: None, purpose: Purpose::Peer(sites) });
            let advert = self.advert_of(book).context("this site is in no federation")?;
            let welcome = Box::new(Welcome { advert, member, link: (lasting, password) });
            if let Some(Link { purpose: Purpose::Invitation { guest, .. }, .. }) = book.links.get_mut(&link) {
                *guest = Guest::Welcomed(welcome.clone());
            }
            info!("the site {name} has joined");
            Ok(welcome)
        })
    }

    pub async fn join(self: &Rc<Self>, JoinSite { text }: JoinSite) -> Result<Name> {
        let Ticket { site, address, authority, link, password, expires } =
            unseal(PREFIX, &text, "muster federate invite")?;
        ensure!(is_valid_name(&site) && is_password(&password), "the invitation is malformed");
        ensure!(expires > Time::now(), "the invitation has expired: `muster federate invite` makes another");
        let dial = Some((address.to_string().parse().map_err(anyhow::Error::msg)?, authority));
        self.edit(|book| {
            let is_own = book.links.get(&link).is_some_and(|link| link.dial.is_none());
            ensure!(!is_own, "the invitation is this site's own: it is for the other site to use");
            let purpose = Purpose::Calling { expires: Time::now() + 2 * PATIENCE };
            book.links.insert(link, Link { password, dial: dial.clone(), purpose });
            Ok(())
        })?;
        let answer = poll(PATIENCE, || {
            let advert = self.advert_of(&self.book.borrow());
            self.send_on(link, Packet::Hello { name: self.site.clone(), advert });
            self.take_answer(link)
        });
        let welcome = match answer.await {
            Some(Packet::Welcome(welcome)) => welcome.map_err(|why| anyhow!("{}", why.replace(char::is_control, " "))),
            _ => Err(anyhow!("cannot reach the site {site} at {address}, or it no longer has the invitation")),
        };
        let lasting = self.edit(|book| {
            book.links.remove(&link);
            Ok(welcome.and_then(|welcome| {
                let Welcome { advert, member, link: (lasting, password) } = *welcome;
                let is_ours = member.name == self.site && (1..=advert.highest).contains(&member.number);
                let is_theirs = is_sound(&advert) && advert.sites[0].member.name == site && is_password(&password);
                ensure!(is_ours && is_theirs, "the site {site} has sent a malformed answer");
                // It must not take this site out of a federation that it shares with others.
                let is_kept = |(charter, own): &(Charter, Member)| *charter == advert.charter && own.id == member.id;
                ensure!(
                    book.routes().is_empty() || book.own.as_ref().is_some_and(is_kept),
                    "the site {site} is in another federation"
                );
                (book.highest, book.own) = (advert.highest, Some((advert.charter, member)));
                book.link(lasting, Link { password, dial, purpose: Purpose::Peer(advert.sites) });
                Ok(lasting)
            }))
        })??;
        let knows_us = || {
            let lines = self.lines.borrow();
            let (advert, _) = lines.get(&lasting)?.heard.as_ref()?;
            (!advert.silent.contains(&self.site)).then_some(())
        };
        poll(PATIENCE, knows_us)
            .await
            .with_context(|| format!("this site has joined, but its link to {site} is not up yet"))?;
        ensure!(self.confer(PATIENCE).await, "this site has joined, but its scheduler does not answer");
        Ok(site)
    }

    fn take_answer(&self, link: u64) -> Option<Packet> {
        self.lines.borrow_mut().get_mut(&link)?.answer.take()
    }

    pub async fn unlink(self: &Rc<Self>, Unlink { site }: Unlink) -> Result<Vec<Name>> {
        let book = self.book.borrow().clone();
        let linked = book.links.iter().filter_map(|(id, link)| Some((*id, link.peer()?.clone())));
        let ended: Vec<(u64, Name)> =
            linked.filter(|(_, peer)| site.as_ref().is_none_or(|site| site == peer)).collect();
        if let Some(site) = site.as_ref().filter(|_| ended.is_empty()) {
            let relay = book.routes().remove(site).and_then(|(_, mut known)| known.path.pop());
            let relay = relay.with_context(|| format!("no site called {site} is linked with this one"))?;
            bail!("{site} has no link to this site: remove it at {relay}");
        }
        let mut untold = ended.clone();
        let tell = || {
            untold.retain(|(link, _)| self.take_answer(*link).is_none());
            untold.iter().for_each(|(link, _)| self.send_on(*link, Packet::Goodbye));
            untold.is_empty().then_some(())
        };
        poll(FAREWELL_PATIENCE, tell).await;
        self.edit(|book| {
            match site {
                Some(_) => book.links.retain(|id, _| ended.iter().all(|(link, _)| link != id)),
                None => *book = Book::default(),
            }
            Ok(())
        })?;
        ensure!(
            self.confer(PATIENCE).await,
            "the links are ended, but this site's scheduler does not answer: try again"
        );
        Ok(untold.into_iter().map(|(_, site)| site).collect())
    }
}
