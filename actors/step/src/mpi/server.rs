//! The server of one part: it hears from the keeper, the ranks and the other parts, and ends a world that cannot go on.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::{TcpListener, TcpStream},
    os::{
        fd::{AsFd, FromRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use muster_bus::frames::Frames;
use muster_schemas::{codec, directory::ClusterDir, job::Exit};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{
    fence::{Fences, Party, Release},
    pmi,
    pmix::{self, Fetched},
    post::{Letter, Office},
    world::{Charter, World},
};
use crate::{keeper::notice_line, protocol::ToMpi};

const REMINDER_INTERVAL: Duration = Duration::from_secs(1);
const STACK_BYTES: usize = 1 << 20;

pub enum Event {
    Keeper(ToMpi),
    /// The part's tasks have all exited.
    Over,
    Joined(u32),
    Left(u32),
    /// A rank waits at a barrier for the rest of this part.
    Waiting,
    Enter(Party, Vec<u8>, Release),
    /// A rank here wants the data of one elsewhere.
    Fetch(u32, Fetched),
    Send(usize, Letter),
    Abort(anyhow::Error),
    Fatal(anyhow::Error),
}

#[derive(Clone)]
pub struct Events(Sender<Event>);

impl Events {
    pub fn send(&self, event: Event) {
        // Nobody listens while the process exits.
        let _ = self.0.send(event);
    }

    pub fn abort(&self, rank: u32, code: i32, message: &str) {
        let because = if message.is_empty() || message == "N/A" { "" } else { &format!(": {}", message.trim_end()) };
        self.send(Event::Abort(anyhow!("rank {rank} aborted with code {code}{because}")));
    }

    /// The work's failure ends the step.
    pub fn spawn(&self, work: impl FnOnce(&Self) -> Result<()> + Send + 'static) -> io::Result<()> {
        let events = self.clone();
        let run = move || work(&events).unwrap_or_else(|problem| events.send(Event::Fatal(problem)));
        thread::Builder::new().stack_size(STACK_BYTES).spawn(run).map(drop)
    }
}

#[derive(Default)]
struct Rank {
    /// A task may run one program after another.
    joins: u32,
    is_inside: bool,
    exit: Option<Exit>,
}

struct Server<'a> {
    world: &'a World,
    charter: &'a Charter,
    events: &'a Events,
    office: Office,
    fences: Fences<'a>,
    ranks: BTreeMap<u32, Rank>,
    has_barrier: bool,
    fetches: HashMap<u64, Fetched>,
    fetches_sent: u64,
}

/// Standard input is the keeper's socket, and standard error leads to `srun`.
pub fn serve() -> Result<()> {
    let mut keeper = Frames::new(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let Some(ToMpi::Begin { charter, sockets, listener }) = hear(&mut keeper)? else { bail!("the keeper hung up") };
    let charter: Arc<Charter> = codec::decode(&charter)?;
    let (world, (sender, inbox)) = (Arc::new(charter.world()), mpsc::channel());
    let events = Events(sender);
    let mut server = Server {
        world: &world,
        charter: &charter,
        events: &events,
        office: Office::new(ClusterDir(charter.dir.clone()), world.clone()),
        fences: Fences::new(&world),
        ranks: world.own_ranks().iter().map(|rank| (*rank, Rank::default())).collect(),
        has_barrier: false,
        fetches: HashMap::new(),
        fetches_sent: 0,
    };
    events.spawn(move |events| {
        while let Ok(Some(message)) = hear(&mut keeper) {
            events.send(Event::Keeper(message));
        }
        events.send(Event::Over);
        Ok(())
    })?;
    // SAFETY: the keeper left each of these open for this process, and names it once.
    let adopt = |fd: RawFd| unsafe { OwnedFd::from_raw_fd(fd) };
    let sockets = sockets.into_iter().map(|(rank, fd)| (rank, UnixStream::from(adopt(fd)))).collect();
    let result = pmi::serve(&world, sockets, &events)
        .and_then(|()| listener.map_or(Ok(()), |fd| listen(adopt(fd).into(), world.clone(), charter.clone(), &events)))
        .and_then(|()| server.run(&inbox));
    if let Err(problem) = result {
        complain(&problem);
        server.office.end_step()?;
        // Ranks that lost their server would bury the cause under their own complaints.
        inbox.iter().find(|event| matches!(event, Event::Over));
    }
    pmix::finish();
    Ok(())
}

/// The port is for PMIx, and in a step of one task for PMI too.
fn listen(listener: TcpListener, world: Arc<World>, charter: Arc<Charter>, events: &Events) -> Result<()> {
    let answer = move |caller: TcpStream, events: &Events| {
        let mut start = [0; 4];
        match caller.peek(&mut start) {
            Ok(0) | Err(_) => {}
            Ok(_) if start != *b"cmd=" => pmix::serve(caller, &world, &charter, events)?,
            Ok(_) if world.size() == 1 => {
                // The program finds itself hung up on, and the task decides what follows.
                pmi::serve_alone(caller, &world, charter.password, events).unwrap_or_else(|problem| complain(&problem));
            }
            Ok(_) => {}
        }
        Ok(())
    };
    Ok(events.spawn(move |events| {
        for caller in listener.incoming() {
            let (caller, answer) = (caller.context("cannot accept a rank")?, answer.clone());
            events.spawn(move |events| answer(caller, events))?;
        }
        Ok(())
    })?)
}

fn complain(problem: &anyhow::Error) {
    eprint!("{}", notice_line("error", &format!("MPI: {problem:#}")));
}

fn hear(keeper: &mut Frames) -> Result<Option<ToMpi>> {
    let mut is_open = true;
    loop {
        match keeper.take()? {
            None if is_open => _ = poll(&mut [PollFd::new(keeper.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE),
            message => return Ok(message),
        }
        is_open = keeper.fill();
    }
}

impl Server<'_> {
    fn run(&mut self, inbox: &Receiver<Event>) -> Result<()> {
        let mut reminder: Option<Instant> = None;
        loop {
            let patience = reminder.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
            match inbox.recv_timeout(patience) {
                Ok(Event::Over) => return Ok(()),
                Ok(event) => self.handle(event)?,
                Err(_) => {}
            }
            if reminder.take_if(|due| *due <= Instant::now()).is_some() {
                self.fences.remind(&mut self.office)?;
            }
            reminder = self.fences.any_open().then(|| reminder.unwrap_or(Instant::now() + REMINDER_INTERVAL));
            self.check_exits()?;
        }
    }

    fn rank(&mut self, rank: u32) -> Result<&mut Rank> {
        self.ranks.get_mut(&rank).with_context(|| format!("rank {rank} is not on this node"))
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Keeper(ToMpi::Exited(rank, exit)) => self.rank(rank)?.exit = Some(exit),
            Event::Keeper(ToMpi::Piece(piece)) => {
                self.office.receive(piece)?.into_iter().try_for_each(|(from, letter)| self.read(from, letter))?;
            }
            Event::Keeper(ToMpi::Begin { .. }) | Event::Over => {}
            Event::Joined(rank) => {
                let rank = self.rank(rank)?;
                (rank.joins, rank.is_inside) = (rank.joins + 1, true);
            }
            Event::Left(rank) => self.rank(rank)?.is_inside = false,
            Event::Waiting => self.has_barrier = true,
            Event::Enter(party, bytes, release) => {
                self.has_barrier = false;
                self.fences.enter(party, &bytes, release, &mut self.office)?;
            }
            Event::Fetch(rank, fetched) => {
                self.fetches_sent += 1;
                let letter = Letter::Fetch(self.fetches_sent, rank);
                match self.world.homes.get(rank as usize).map(|home| self.office.send(&[*home], &letter)) {
                    Some(Ok(())) => _ = self.fetches.insert(self.fetches_sent, fetched),
                    _ => fetched(pmix::NOT_FOUND, Bytes::new()),
                }
            }
            // Whoever asked may have exited since.
            Event::Send(part, letter) => _ = self.office.send(&[part], &letter),
            // There is nobody to be left waiting, and the task may be a shell that goes on.
            Event::Abort(_) if self.world.size() == 1 => {}
            Event::Abort(problem) | Event::Fatal(problem) => return Err(problem),
        }
        Ok(())
    }

    fn read(&mut self, from: usize, letter: Letter) -> Result<()> {
        match letter {
            Letter::Up(id, bytes) => self.fences.gather(id, from, &bytes, &mut self.office),
            Letter::Down(id, all) => self.fences.scatter(id, all, &mut self.office),
            Letter::Reminder(id) => self.fences.open(&id),
            Letter::Fetch(number, rank) => {
                let events = self.events.clone();
                let answer =
                    move |status, bytes| events.send(Event::Send(from, Letter::Fetched(number, status, bytes)));
                pmix::fetch(rank, self.world, self.charter, self.events, Box::new(answer))
            }
            Letter::Fetched(number, status, bytes) => {
                self.fetches.remove(&number).into_iter().for_each(|fetched| fetched(status, bytes.clone()));
                Ok(())
            }
        }
    }

    /// A rank that has gone leaves the others waiting for ever.
    fn check_exits(&self) -> Result<()> {
        let living = self.ranks.values().filter(|rank| rank.is_inside && rank.exit.is_none());
        let joins = living.map(|rank| rank.joins).max().unwrap_or(0);
        for (number, rank) in self.ranks.iter().filter(|_| !self.charter.outlives_failures && self.world.size() > 1) {
            let Some(exit) = rank.exit else { continue };
            let is_awaited = self.has_barrier || rank.joins < joins || self.fences.await_rank(*number);
            match rank.is_inside {
                true if is_awaited || !exit.is_success() => bail!("rank {number} ended without calling MPI_Finalize"),
                false if is_awaited => {
                    bail!("rank {number} ended without calling MPI_Init, and the others wait for it")
                }
                _ => {}
            }
        }
        Ok(())
    }
}
