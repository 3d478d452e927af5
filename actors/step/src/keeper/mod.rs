//! The keeper: one small process for each node, which forks the tasks, holds their pipes, and keeps
//! their exit status and final usage until these are journaled.
//!
//! It has no threads and no NATS connection, and it never blocks: a user's files are opened by the
//! child, as that user.

mod child;
mod mpi;
mod part;
mod prolog;
mod renewal;
mod shepherd;
mod stdio;
mod task;

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    os::{
        fd::{AsFd, AsRawFd, RawFd},
        unix::{ffi::OsStrExt, net::UnixListener},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
pub(crate) use child::notice_line;
use mio::{Events, Interest, Poll, Registry, Token, unix::SourceFd};
use muster_bus::frames::Frames;
use muster_host::{cgroups::Cgroups, files, processes::OwnIo, roles};
use muster_schemas::{
    api::Refusal,
    directory::{ClusterDir, Role},
    ids::{Digest, Incarnation, Name, StepKey},
    node::Containment,
};
use nix::sys::{
    resource::{Resource, getrlimit},
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use part::Part;
use task::Reaped;

use crate::protocol::{FromKeeper, ToKeeper, socket_name};

/// A late or repeated launch of any of the last so many parts starts nothing.
const REMEMBERED: usize = 4096;
const SPARE_CGROUPS_LIFE: Duration = Duration::from_secs(30);

/// What the parts share.
struct Tools {
    registry: Registry,
    cgroups: Option<Cgroups>,
    forker: child::Forker,
    actor: Option<Frames>,
    /// Whose each child, each task's session and each pipe is.
    pids: HashMap<i32, StepKey>,
    pipes: HashMap<RawFd, StepKey>,
    timers: BTreeSet<(Instant, StepKey)>,
}

impl Tools {
    /// With no actor there, the next one is told how things stand.
    fn tell(&mut self, message: &FromKeeper) {
        self.actor.iter_mut().for_each(|actor| actor.queue(message));
    }

    fn watch(&self, source: &impl AsFd, interest: Interest) -> std::io::Result<()> {
        let fd = source.as_fd().as_raw_fd();
        self.registry.register(&mut SourceFd(&fd), Token(fd as usize), interest)
    }

    fn watch_for(&mut self, key: StepKey, source: &impl AsFd, interest: Interest) -> std::io::Result<()> {
        self.watch(source, interest).map(|()| _ = self.pipes.insert(source.as_fd().as_raw_fd(), key))
    }

    fn unwatch(&mut self, source: &impl AsFd) {
        let fd = source.as_fd().as_raw_fd();
        // A child that has not got as far as closing its copy would keep the registration alive.
        let _ = self.registry.deregister(&mut SourceFd(&fd));
        self.pipes.remove(&fd);
    }
}

struct Keeper {
    incarnation: Incarnation,
    tools: Tools,
    own_io: OwnIo,
    parts: HashMap<StepKey, Part>,
    finished: HashSet<StepKey>,
    finished_in_order: VecDeque<StepKey>,
}

pub fn run(dir: &ClusterDir, node: &Name) -> Result<()> {
    let lock = roles::claim(dir, &Role::Keeper(node.clone()))?;
    let file_limit = getrlimit(Resource::RLIMIT_NOFILE)?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let forker = child::Forker::new()?;
    let handled: SigSet = [Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGHUP].into_iter().collect();
    handled.thread_block()?;
    let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    files::make_directory(&dir.spool(node), 0o755)?;
    let name = format!("muster-{:.8}-{node}", Digest::of(dir.0.as_os_str().as_bytes()).to_string());
    let cgroups = Cgroups::open(&name, &dir.spool(node).join("cgroups"))?;
    let listener = files::listen(&dir.private_run(), &socket_name(node), 0o600)?;

    let mut poll = Poll::new()?;
    let registry = poll.registry().try_clone()?;
    let tools = Tools {
        registry,
        cgroups,
        forker,
        actor: None,
        pids: HashMap::new(),
        pipes: HashMap::new(),
        timers: BTreeSet::new(),
    };
    tools.watch(&signals, Interest::READABLE)?;
    tools.watch(&listener, Interest::READABLE)?;
    let (incarnation, finished) = renewal::inheritance().unwrap_or((Incarnation(fastrand::u64(..)), VecDeque::new()));
    let mut is_outdated = false;
    let mut keeper = Keeper {
        incarnation,
        tools,
        own_io: OwnIo::open(),
        parts: HashMap::new(),
        finished: finished.iter().copied().collect(),
        finished_in_order: finished,
    };
    let mut events = Events::with_capacity(256);
    loop {
        let next_timer = keeper.tools.timers.first().map(|(due, _)| due.saturating_duration_since(Instant::now()));
        let has_spares = keeper.tools.cgroups.as_ref().is_some_and(Cgroups::has_spares);
        let timeout = next_timer.into_iter().chain(has_spares.then_some(SPARE_CGROUPS_LIFE)).min();
        match poll.poll(&mut events, timeout) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => continue,
            result => result?,
        }
        if events.is_empty() && timeout == Some(SPARE_CGROUPS_LIFE) {
            keeper.tools.cgroups.iter_mut().for_each(Cgroups::remove_spares);
        }
        for event in &events {
            match event.token().0 as RawFd {
                fd if fd == listener.as_raw_fd() => keeper.accept(&listener)?,
                fd if fd == signals.as_raw_fd() => {
                    while let Some(signal) = signals.read_signal()? {
                        is_outdated |= signal.ssi_signo == Signal::SIGHUP as u32;
                        if signal.ssi_signo == Signal::SIGTERM as u32 {
                            keeper.tools.cgroups.into_iter().for_each(Cgroups::close);
                            return Ok(());
                        }
                    }
                    keeper.reap();
                }
                fd => match keeper.tools.pipes.get(&fd) {
                    Some(key) => keeper.with_part(*key, |part, tools| part.note_ready(fd, tools)),
                    None if event.is_readable() => keeper.hear(),
                    None => {}
                },
            }
        }
        keeper.run_timers();
        keeper.tools.actor.take_if(|actor| actor.flush().is_err());
        if keeper.parts.is_empty() && std::mem::take(&mut is_outdated) {
            renewal::exec(&lock, file_limit, &keeper)
                .unwrap_or_else(|problem| complain(format_args!("cannot restart: {problem:#}")));
            roles::raise_file_limit()?;
        }
    }
}

/// `eprintln` would panic when the log's disk is full.
fn complain(text: std::fmt::Arguments) {
    let _ = std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("{text}\n"));
}

impl Keeper {
    /// A new actor takes the place of the last, and adopts the parts.
    fn accept(&mut self, listener: &UnixListener) -> Result<()> {
        while let Ok((stream, _)) = listener.accept() {
            let actor = Frames::new(stream)?;
            self.tools.watch(&actor, Interest::READABLE | Interest::WRITABLE)?;
            self.tools.actor = Some(actor);
            let containment = self.tools.cgroups.as_ref().map_or(Containment::Procfs, Cgroups::containment);
            let guards_devices = self.tools.cgroups.as_ref().is_some_and(Cgroups::guards_devices);
            self.tools.tell(&FromKeeper::Hello { incarnation: self.incarnation, containment, guards_devices });
            self.parts.values().for_each(|part| part.introduce(&mut self.tools));
            self.tools.tell(&FromKeeper::Adopted);
        }
        Ok(())
    }

    fn hear(&mut self) {
        let mut is_open = self.tools.actor.as_mut().is_some_and(Frames::fill);
        while let Some(message) = self.tools.actor.as_mut().and_then(|actor| actor.take().transpose()) {
            match message {
                Ok(message) => self.obey(message),
                Err(error) => {
                    complain(format_args!("cannot read the node's message: {error}"));
                    is_open = false;
                }
            }
        }
        self.tools.actor.take_if(|_| !is_open);
    }

    fn obey(&mut self, message: ToKeeper) {
        match message {
            ToKeeper::Launch(plan) => self.begin(plan.key, |tools| Part::launch(*plan, tools)),
            ToKeeper::Fail(key, problem) => self.begin(key, |_| Part::stillborn(key, Some(problem))),
            ToKeeper::Stop(key, grace, notice) => {
                // Its launch may still be on the way, and must then start nothing.
                self.begin(key, |tools| {
                    let mut part = Part::stillborn(key, None);
                    part.stdio.abandon(tools);
                    part
                });
                self.with_part(key, |part, tools| part.stop(tools, grace, &notice));
            }
            ToKeeper::Signal(key, signal, reach) => self.with_part(key, |part, _| _ = part.signal(signal, reach)),
            ToKeeper::Freeze(key, is_frozen) => self.with_part(key, |part, _| part.freeze(is_frozen)),
            ToKeeper::Notify(key, text) => self.with_part(key, |part, tools| part.notify("error", &text, tools)),
            ToKeeper::Interject(key, rank, bytes) => self.with_part(key, |part, _| part.stdio.interject(rank, &bytes)),
            ToKeeper::OverMemory(key) => self.with_part(key, Part::kill_for_memory),
            ToKeeper::Warn(key, text) => self.with_part(key, |part, tools| part.warn(text, tools)),
            ToKeeper::Read(key, piece) => self.with_part(key, |part, tools| part.stdio.request_output(piece, tools)),
            ToKeeper::Write(key, piece, bytes) => {
                self.with_part(key, |part, tools| part.stdio.offer_input(piece, bytes, tools))
            }
            ToKeeper::Resize(key, size) => self.with_part(key, |part, _| part.stdio.resize(size)),
            ToKeeper::Checkpoint(key, bytes) => self.with_part(key, |part, _| part.checkpoint(bytes)),
            ToKeeper::Post(key, uid, number, piece) => {
                let mut result =
                    Err(if self.finished.contains(&key) { Refusal::AlreadyEnded } else { Refusal::UnknownStep });
                if self.parts.contains_key(&key) {
                    self.with_part(key, |part, tools| result = part.post(uid, piece, tools));
                }
                self.tools.tell(&FromKeeper::Posted(number, result));
            }
            ToKeeper::Forget(key) => self.with_part(key, Part::journaled),
        }
    }

    fn begin(&mut self, key: StepKey, make: impl FnOnce(&mut Tools) -> Part) {
        if !self.parts.contains_key(&key) && !self.finished.contains(&key) {
            self.parts.insert(key, make(&mut self.tools));
        }
        self.with_part(key, |_, _| {});
    }

    /// Does something to a part, and then whatever follows from that.
    fn with_part(&mut self, key: StepKey, action: impl FnOnce(&mut Part, &mut Tools)) {
        if let Some(part) = self.parts.get_mut(&key) {
            action(part, &mut self.tools);
            if part.advance(&mut self.tools) {
                return;
            }
            self.parts.remove(&key);
            self.finished.insert(key);
            self.finished_in_order.push_back(key);
            if self.finished_in_order.len() > REMEMBERED {
                self.finished_in_order.pop_front().map(|oldest| self.finished.remove(&oldest));
            }
        }
        self.tools.tell(&FromKeeper::Gone(key));
    }

    fn reap(&mut self) {
        while let Some(reaped) = Reaped::next(&self.own_io, |pid| self.tools.pids.contains_key(&pid)) {
            while let Some(complaint) = self.tools.forker.next_complaint() {
                if let Some(part) = self.tools.pids.get(&complaint.pid).and_then(|key| self.parts.get_mut(key)) {
                    part.note_complaint(complaint);
                }
            }
            if let Some(key) = self.tools.pids.get(&reaped.kin) {
                self.with_part(*key, |part, tools| part.note_exit(&reaped, tools));
            }
        }
    }

    fn run_timers(&mut self) {
        let now = Instant::now();
        while let Some(&(_, key)) = self.tools.timers.first().filter(|(due, _)| *due <= now) {
            self.with_part(key, Part::wake);
        }
    }
}
