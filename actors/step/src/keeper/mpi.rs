//! The sockets by which a part's tasks reach their MPI server, and that server, once one of them is used.

use std::{
    net::{Ipv4Addr, TcpListener},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use mio::Interest;
use muster_bus::frames::Frames;
use muster_schemas::{
    api::{Refusal, node::Piece},
    ids::StepKey,
    job::Exit,
};
use nix::{
    errno::Errno,
    sys::{
        signal::{Signal, kill},
        socket::{MsgFlags, Shutdown, recv, shutdown},
    },
    unistd::Pid,
};

use super::{Tools, child::Identity, stdio::Stdio};
use crate::protocol::{MpiPlan, PartPlan, ToMpi};

/// How long the server gets to tidy up after the last task.
const PATIENCE: Duration = Duration::from_secs(5);

/// What one task is given.
#[derive(Default)]
pub struct Access {
    pub socket: Option<OwnedFd>,
    /// `NAME=value` entries, each ended by a NUL byte.
    pub environment: String,
}

struct Server {
    pid: i32,
    link: Frames,
    dismissed: Option<Instant>,
}

pub struct Rendezvous {
    key: StepKey,
    identity: Identity,
    first_rank: u32,
    has_pmi: bool,
    /// The variables that name the listener.
    addresses: String,
    /// Taken when the server starts, as are the next three.
    charter: Option<Bytes>,
    sockets: Vec<(u32, UnixStream)>,
    listener: Option<TcpListener>,
    exits: Vec<ToMpi>,
    server: Option<Server>,
}

impl Rendezvous {
    pub fn open(plan: &PartPlan, offer: &MpiPlan, tools: &mut Tools) -> Result<Self> {
        let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot open a port for PMIx");
        let listener = (!offer.address_variables.is_empty()).then(listen).transpose()?;
        let mut addresses = String::new();
        if let Some(listener) = &listener {
            let port = listener.local_addr()?.port();
            addresses.extend(offer.address_variables.iter().map(|start| format!("{start}{port}\0")));
            tools.watch_for(plan.key, listener, Interest::READABLE)?;
        }
        Ok(Self {
            key: plan.key,
            identity: Identity::of(plan),
            first_rank: plan.tasks.first().map_or(0, |task| task.rank),
            has_pmi: offer.has_pmi,
            addresses,
            charter: Some(offer.charter.clone()),
            sockets: Vec::new(),
            listener,
            exits: Vec::new(),
            server: None,
        })
    }

    pub fn admit(&mut self, rank: u32, tools: &mut Tools) -> Result<Access> {
        let mut access = Access::default();
        if self.listener.is_some() {
            access.environment = format!("PMIX_RANK={rank}\0{}", self.addresses);
        }
        if self.has_pmi {
            let (ours, theirs) = UnixStream::pair().context("cannot make a socket for PMI")?;
            tools.watch_for(self.key, &ours, Interest::READABLE)?;
            self.sockets.push((rank, ours));
            access.environment += &format!("PMI_RANK={rank}\0");
            access.socket = Some(theirs.into());
        }
        Ok(access)
    }

    pub fn note_ready(&mut self, fd: RawFd, stdio: &mut Stdio, tools: &mut Tools) -> Result<()> {
        let is_called = match self.sockets.iter().position(|(_, socket)| socket.as_raw_fd() == fd) {
            Some(place) => match recv(fd, &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) {
                Ok(1..) => true,
                Err(Errno::EAGAIN) => false,
                Ok(0) | Err(_) => {
                    tools.unwatch(&self.sockets.swap_remove(place).1);
                    false
                }
            },
            None => self.listener.as_ref().is_some_and(|listener| listener.as_raw_fd() == fd),
        };
        if is_called { self.start(stdio, tools) } else { Ok(()) }
    }

    pub fn start(&mut self, stdio: &mut Stdio, tools: &mut Tools) -> Result<()> {
        let Some(charter) = self.charter.take() else { return Ok(()) };
        let sockets: Vec<_> = self.sockets.iter().map(|(rank, socket)| (*rank, socket.as_raw_fd())).collect();
        let listener = self.listener.as_ref().map(AsRawFd::as_raw_fd);
        let kept = sockets.iter().map(|(_, fd)| *fd).chain(listener).collect();
        let launch = || {
            let ((ours, theirs), errors) = (UnixStream::pair()?, stdio.add_errors(self.first_rank, tools)?);
            let link = Frames::new(ours)?;
            let pid = tools.forker.serve_mpi(&self.identity, theirs.as_fd(), errors.as_fd(), kept)?;
            tools.pids.insert(pid, self.key);
            let server = self.server.insert(Server { pid, link, dismissed: None });
            server.link.queue(&ToMpi::Begin { charter, sockets, listener });
            self.exits.drain(..).for_each(|exit| server.link.queue(&exit));
            anyhow::Ok(tools.watch_for(self.key, &server.link, Interest::WRITABLE)?)
        };
        let launched = { launch }();
        self.close_sockets(tools);
        launched.context("cannot start the MPI server")
    }

    fn close_sockets(&mut self, tools: &mut Tools) {
        self.sockets.drain(..).for_each(|(_, socket)| tools.unwatch(&socket));
        self.listener.take().iter().for_each(|listener| tools.unwatch(listener));
    }

    pub fn deliver(&mut self, piece: Piece) -> Result<(), Refusal> {
        let link = &mut self.server.as_mut().ok_or(Refusal::AlreadyEnded)?.link;
        // What the server does not read must not pile up here.
        if !link.flush().map_err(|_| Refusal::AlreadyEnded)? {
            return Err(Refusal::Busy);
        }
        link.queue(&ToMpi::Piece(piece));
        Ok(())
    }

    pub fn note_task_exit(&mut self, rank: u32, exit: Exit) {
        match &mut self.server {
            Some(server) => server.link.queue(&ToMpi::Exited(rank, exit)),
            None => self.exits.push(ToMpi::Exited(rank, exit)),
        }
    }

    pub fn note_exit(&mut self, pid: i32, tools: &mut Tools) {
        if let Some(server) = self.server.take_if(|server| server.pid == pid) {
            tools.pids.remove(&pid);
            tools.unwatch(&server.link);
        }
    }

    /// Sends what is queued. Says whether there is a server.
    pub fn advance(&mut self, has_tasks: bool, tools: &mut Tools) -> bool {
        if !has_tasks {
            self.charter = None;
            self.close_sockets(tools);
        }
        let Some(server) = &mut self.server else { return false };
        if server.link.flush().unwrap_or(true) && !has_tasks {
            let _ = shutdown(server.link.as_fd().as_raw_fd(), Shutdown::Write);
        }
        if !has_tasks && server.dismissed.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            let _ = kill(Pid::from_raw(server.pid), Signal::SIGKILL);
        }
        true
    }
}
