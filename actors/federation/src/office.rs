//! The daemon's state, its links, and the way of a packet from one site to another.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
    time::{Duration, Instant},
};

use actix::prelude::*;
use anyhow::{Result, ensure};
use futures::StreamExt;
use muster_bus::{Bus, Outgoing, Request};
use muster_schemas::{
    api::{Call, Refusal, federation::*},
    codec,
    directory::ClusterDir,
    federation::MOST_SITES,
    ids::{Name, Token, Uid},
    subjects::{Service, is_valid_name},
    time::Time,
};
use tokio::{
    sync::{Notify, mpsc},
    task::JoinHandle,
};
use tracing::{error, info, warn};

use crate::{
    book::{Book, Guest, Purpose, Routes},
    couriers::Courier,
    forwarding::Calls,
    server,
    wire::{Advert, Body, Known, Packet},
};

const BEAT: Duration = Duration::from_secs(1);
/// A site that has not been heard for this long does not answer.
const SILENCE: Duration = Duration::from_secs(4);
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);
/// Past this, what a link cannot take is dropped, and sent again by whoever wants it to arrive.
const QUEUED_PACKETS: usize = 1024;

/// It ends when this is dropped.
pub(crate) struct Task(pub JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) struct Line {
    outbox: mpsc::Sender<Packet>,
    /// The last advert on it, and when that came.
    pub heard: Option<(Advert, Instant)>,
    /// What an errand of this daemon's waits for: a welcome or a farewell.
    pub answer: Option<Packet>,
    _task: Task,
}

pub(crate) struct Office {
    pub bus: Bus,
    pub dir: ClusterDir,
    pub site: Name,
    /// The daemon's own, under which the scheduler trusts it.
    pub uid: Uid,
    pub book: RefCell<Book>,
    pub routes: RefCell<Routes>,
    pub lines: RefCell<HashMap<u64, Line>>,
    couriers: RefCell<HashMap<Token, Courier>>,
    pub calls: RefCell<Calls>,
    /// When the scheduler last answered.
    conferred: Cell<Option<Instant>>,
    pub changed: Notify,
    /// Joining and leaving take turns.
    pub errand: tokio::sync::Mutex<()>,
}

struct Federation(Rc<Office>);

pub async fn start(bus: Bus, dir: ClusterDir, site: &str) -> Result<()> {
    let (book, requests) = (Book::load(&dir)?, bus.serve(Service::Federation).await?);
    let office = Rc::new(Office {
        bus,
        dir,
        site: site.into(),
        uid: Uid(muster_host::machine::own_uid()),
        routes: book.routes().into(),
        book: book.into(),
        lines: RefCell::default(),
        couriers: RefCell::default(),
        calls: RefCell::default(),
        conferred: Cell::default(),
        changed: Notify::new(),
        errand: Default::default(),
    });
    office.hear_replies().await?;
    office.follow_book();
    actix::spawn(office.clone().beat());
    Federation::create(|context| {
        context.add_stream(requests);
        Federation(office)
    });
    Ok(())
}

impl Actor for Federation {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        System::current().stop_with_code(1);
    }
}

impl StreamHandler<Request> for Federation {
    fn handle(&mut self, request: Request, _: &mut Context<Self>) {
        let office = self.0.clone();
        if request.verb() == Forward::VERB {
            return office.forward(request);
        }
        actix::spawn(async move {
            office.bus.send(match request.verb() {
                InviteSite::VERB => {
                    office.administer::<InviteSite>(request, async |call| office.invite(call).await).await
                }
                JoinSite::VERB => office.administer::<JoinSite>(request, async |call| office.join(call).await).await,
                Unlink::VERB => office.administer::<Unlink>(request, async |call| office.unlink(call).await).await,
                _ => request.refuse_verb(),
            })
        });
    }
}

impl Office {
    async fn administer<C: Call>(&self, request: Request, work: impl AsyncFnOnce(C) -> Result<C::Reply>) -> Outgoing {
        let result = async {
            ensure!([Uid::ROOT, self.uid].contains(&request.responder.uid), Refusal::Denied);
            let _turn = self.errand.lock().await;
            work(request.decode()?).await
        };
        let result = result.await.map_err(|problem| Refusal::Host(format!("{problem:#}")));
        request.responder.reply::<C>(result)
    }

    /// Nothing changes unless it is on disk.
    pub fn edit<T>(self: &Rc<Self>, change: impl FnOnce(&mut Book) -> Result<T>) -> Result<T> {
        let mut book = self.book.borrow().clone();
        let result = change(&mut book)?;
        book.save(&self.dir)?;
        self.routes.replace(book.routes());
        self.book.replace(book);
        self.follow_book();
        self.changed.notify_one();
        Ok(result)
    }

    /// For what is heard again within a second.
    fn edit_or_warn(self: &Rc<Self>, change: impl FnOnce(&mut Book)) {
        let edited = self.edit(|book| {
            change(book);
            Ok(())
        });
        edited.unwrap_or_else(|problem| error!("{problem:#}"));
    }

    /// Has a line for each link, and a courier for each site.
    fn follow_book(self: &Rc<Self>) {
        let (book, routes) = (self.book.borrow(), self.routes.borrow());
        let (mut lines, mut couriers) = (self.lines.borrow_mut(), self.couriers.borrow_mut());
        lines.retain(|id, _| book.links.contains_key(id));
        for (id, link) in &book.links {
            lines.entry(*id).or_insert_with(|| {
                let (outbox, queued) = mpsc::channel(QUEUED_PACKETS);
                let task =
                    actix::spawn(self.clone().hold_line(*id, link.password.clone(), link.dial.is_some(), queued));
                Line { outbox, heard: None, answer: None, _task: Task(task) }
            });
        }
        couriers.retain(|id, _| routes.values().any(|(_, known)| known.member.id == *id));
        for (name, (_, known)) in routes.iter() {
            couriers.entry(known.member.id).or_insert_with(|| Courier::start(self, name));
        }
    }

    async fn hold_line(self: Rc<Self>, id: u64, password: String, dials: bool, mut queued: mpsc::Receiver<Packet>) {
        let (ours, theirs) = if dials { ("down", "up") } else { ("up", "down") };
        loop {
            let converse = async {
                let (client, mut losses) = server::connect(&self.dir, id, &password).await?;
                let mut arrivals = client.subscribe(ours).await?;
                self.changed.notify_one();
                loop {
                    tokio::select! {
                        Some(packet) = queued.recv() => client.publish(theirs, codec::encode(&packet)).await?,
                        // Nothing is logged of what cannot be read, since the other site could fill the disk that way.
                        Some(message) = arrivals.next() => {
                            codec::decode(&message.payload).into_iter().for_each(|packet| self.receive(id, packet));
                        }
                        _ = losses.recv() => return anyhow::Ok(()),
                    }
                }
            };
            let _ = converse.await;
            while queued.try_recv().is_ok() {}
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }

    pub fn send_on(&self, link: u64, packet: Packet) {
        self.lines
            .borrow()
            .get(&link)
            .into_iter()
            .zip([packet])
            .for_each(|(line, packet)| _ = line.outbox.try_send(packet));
    }

    pub fn send(&self, to: &Name, body: Body) {
        self.pass_on(self.site.clone(), to.clone(), 0, body);
    }

    fn pass_on(&self, from: Name, to: Name, hops: u16, body: Body) {
        let routes = self.routes.borrow();
        if let Some((link, _)) = routes.get(&to).filter(|_| usize::from(hops) <= routes.len()) {
            self.send_on(*link, Packet::Routed { from, to, hops, body });
        }
    }

    pub fn is_up(&self, site: &Name) -> bool {
        let (routes, lines) = (self.routes.borrow(), self.lines.borrow());
        let heard = routes.get(site).and_then(|(link, _)| lines.get(link)?.heard.as_ref());
        heard.is_some_and(|(advert, when)| when.elapsed() < SILENCE && !advert.silent.contains(site))
    }

    pub fn own_id(&self) -> Option<Token> {
        self.book.borrow().own.as_ref().map(|(_, own)| own.id)
    }

    fn receive(self: &Rc<Self>, link: u64, packet: Packet) {
        let peer = self.book.borrow().links.get(&link).and_then(|link| link.peer().cloned());
        match (packet, peer) {
            (Packet::Hello { name, advert }, None) => {
                let welcome = self.welcome(link, name, advert).map_err(|problem| format!("{problem:#}"));
                self.send_on(link, Packet::Welcome(welcome));
            }
            (answer @ (Packet::Welcome(_) | Packet::Farewell), _) => {
                self.lines.borrow_mut().entry(link).and_modify(|line| line.answer = Some(answer));
            }
            (Packet::Advert(advert), Some(peer)) => self.hear(link, &peer, advert),
            (Packet::Goodbye, Some(peer)) => {
                info!("the site {peer} has ended its link");
                self.send_on(link, Packet::Farewell);
                // The link stays for as long as the farewell needs it.
                let expires = Time::now() + 2 * BEAT;
                self.edit_or_warn(|book| {
                    _ = book.links.entry(link).and_modify(|link| link.purpose = Purpose::Awaited { expires })
                });
            }
            (Packet::Goodbye, None) => self.send_on(link, Packet::Farewell),
            (Packet::Routed { from, to, hops, body }, Some(peer)) => {
                // Nobody can speak for a site that has a link of its own.
                let sender = self.routes.borrow().get(&from).map(|(_, known)| (known.member.id, known.path.is_empty()));
                match sender.filter(|(_, is_linked)| from == peer || !is_linked) {
                    Some((id, _)) if to == self.site => self.take(&from, id, body),
                    Some(_) => self.pass_on(from, to, hops.saturating_add(1), body),
                    None => {}
                }
            }
            _ => {}
        }
    }

    fn take(self: &Rc<Self>, from: &Name, id: Token, body: Body) {
        match (body, self.couriers.borrow().get(&id)) {
            (Body::Call(call), _) => self.admit(from, call),
            (Body::Reply { id, payload }, _) => self.return_reply(from, id, payload),
            (Body::Post(post), Some(courier)) => courier.bring(post),
            (Body::Taken { of, count }, Some(courier)) if Some(of) == self.own_id() => courier.note_taken(count),
            _ => {}
        }
    }

    fn hear(self: &Rc<Self>, link: u64, peer: &Name, advert: Advert) {
        let book = self.book.borrow();
        let (Some((charter, own)), Purpose::Peer(before)) = (&book.own, &book.links[&link].purpose) else { return };
        let is_from_peer = advert.sites.first().is_some_and(|first| first.member.name == *peer);
        if advert.charter != *charter || !is_from_peer || !is_sound(&advert) {
            return;
        }
        // Two sites may have been given one number in the same second.
        let is_taken = |known: &Known| known.member.number == own.number && known.member.id < own.id;
        let must_move = advert.sites.iter().any(is_taken);
        let awaits = |purpose: &Purpose| matches!(purpose, Purpose::Invitation { lasting, guest: Guest::Welcomed(_), .. } if *lasting == link);
        let is_news = *before != advert.sites
            || advert.highest > book.highest
            || must_move
            || book.links.values().any(|other| awaits(&other.purpose));
        drop(book);
        if is_news {
            self.edit_or_warn(|book| {
                book.highest = book.highest.max(advert.highest) + u16::from(must_move);
                book.own.iter_mut().filter(|_| must_move).for_each(|(_, own)| own.number = book.highest);
                for (id, other) in &mut book.links {
                    match &mut other.purpose {
                        Purpose::Peer(sites) if *id == link => *sites = advert.sites.clone(),
                        Purpose::Invitation { lasting, guest, .. } if *lasting == link => *guest = Guest::Arrived,
                        _ => {}
                    }
                }
            });
        }
        let Some(line) =
            self.lines.borrow_mut().get_mut(&link).map(|line| line.heard.replace((advert.clone(), Instant::now())))
        else {
            return;
        };
        if line.is_none_or(|(before, when)| when.elapsed() >= SILENCE || before.silent != advert.silent) {
            self.changed.notify_one();
        }
    }

    pub fn advert_of(&self, book: &Book) -> Option<Advert> {
        let (charter, own) = book.own.clone()?;
        let (own, routes) = (Known { member: own, address: book.listen.clone(), path: Vec::new() }, book.routes());
        let is_served = self.conferred.get().is_some_and(|when| when.elapsed() < SILENCE);
        let silent = routes.keys().filter(|site| !self.is_up(site)).chain((!is_served).then_some(&self.site));
        Some(Advert {
            charter,
            highest: book.highest,
            silent: silent.cloned().collect(),
            sites: [own].into_iter().chain(routes.into_values().map(|(_, known)| known)).collect(),
        })
    }

    /// Tells the scheduler who the members are. Says whether it has answered.
    pub async fn confer(self: &Rc<Self>, patience: Duration) -> bool {
        let advert = self.advert_of(&self.book.borrow());
        let federation = advert.as_ref().map(|advert| advert.charter.name.clone()).unwrap_or_default();
        let view = |Known { member, address, path }: Known| SiteView {
            is_up: self.is_up(&member.name),
            through: path.into_iter().next(),
            member,
            address,
            ..SiteView::default()
        };
        let call =
            Confer(Sites { federation, all: advert.into_iter().flat_map(|advert| advert.sites).map(view).collect() });
        let Some(Ok(features)) = self.bus.ask(self.uid, &call, patience).await else { return false };
        self.conferred.set(Some(Instant::now()));
        if self.book.borrow().own.as_ref().is_some_and(|(_, own)| own.features != features) {
            self.edit_or_warn(|book| book.own.iter_mut().for_each(|(_, own)| own.features = features.clone()));
        }
        true
    }

    /// A site hears of a new member only after this one's scheduler has.
    async fn beat(self: Rc<Self>) {
        let mut silent = Vec::new();
        loop {
            if self.book.borrow().links.values().any(|link| link.has_expired(Time::now())) {
                self.edit_or_warn(|book| book.links.retain(|_, link| !link.has_expired(Time::now())));
            }
            let book = self.book.borrow().clone();
            server::stop_if_outdated(&self.dir, &book).await;
            self.confer(BEAT).await;
            if let Some(advert) = self.advert_of(&book) {
                let linked = book.links.iter().filter(|(_, link)| link.peer().is_some());
                linked.for_each(|(id, _)| self.send_on(*id, Packet::Advert(advert.clone())));
                match advert.silent.join(", ") {
                    _ if advert.silent == silent => {}
                    none if none.is_empty() => info!("every site answers"),
                    some => warn!("no answer from {some}"),
                }
                silent = advert.silent;
            }
            self.calls.borrow_mut().forget_the_abandoned();
            // A link that has just come up is worth a word before the next beat.
            let pause = if silent.is_empty() { BEAT } else { BEAT / 4 };
            let _ = tokio::time::timeout(pause, self.changed.notified()).await;
        }
    }
}

/// Names reach terminals and other sites, and numbers make ids.
pub(crate) fn is_sound(advert: &Advert) -> bool {
    let is_sound = |Known { member, path, address }: &Known| {
        let names = [&member.name].into_iter().chain(path).chain(&member.features);
        (1..=advert.highest).contains(&member.number)
            && names.enumerate().all(|(count, name)| is_valid_name(name) && count < 2 * usize::from(MOST_SITES))
            && address.iter().all(|address| address.to_string().parse().as_ref() == Ok(address))
    };
    (1..=usize::from(MOST_SITES)).contains(&advert.sites.len())
        && advert.highest <= MOST_SITES
        && is_valid_name(&advert.charter.name)
        && advert.sites.iter().all(is_sound)
}
