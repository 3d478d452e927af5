//! The two ways from a command to NATS. Both are a socket that a relay serves.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use muster_schemas::directory::ClusterDir;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::CallError;
use crate::{
    frames::Frames,
    identity::Credential,
    relay::{Envelope, FromClient, ToClient},
};
use muster_host::files;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Transport {
    /// Through the gateway's connection, which saves a command half its run time.
    #[default]
    Gateway,
    /// Over a NATS connection of the user's own, with a credential from the gateway.
    Direct,
}

pub(super) struct Link {
    relay: Frames,
    /// On a direct link: the gateway, which still holds the will, and the relay's process.
    direct: Option<(Frames, Child)>,
}

/// A short-lived credential with the calling user's rights.
pub fn fetch_credential(dir: &ClusterDir) -> Result<Credential, CallError> {
    Link::open(dir, Transport::Gateway)?.credential(dir)
}

impl Link {
    pub fn open(dir: &ClusterDir, transport: Transport) -> Result<Self, CallError> {
        let not_running = |cause| CallError::NotRunning { dir: dir.clone(), cause };
        let gateway = files::connect(&dir.run(), ClusterDir::GATEWAY_SOCKET).and_then(Frames::new);
        let mut link = Self { relay: gateway.map_err(not_running)?, direct: None };
        match (transport == Transport::Direct).then(|| link.go_direct(dir)) {
            // A joined host has no credential to give during an outage, which the gateway's own link rides out.
            None | Some(Ok(()) | Err(CallError::NoAnswer(_))) => Ok(link),
            Some(Err(problem)) => Err(problem),
        }
    }

    fn go_direct(&mut self, dir: &ClusterDir) -> Result<(), CallError> {
        let (relay, child) = spawn_relay(&self.credential(dir)?)
            .map_err(|cause| CallError::Denied(format!("cannot run muster-relay: {cause}")))?;
        self.direct = Some((std::mem::replace(&mut self.relay, relay), child));
        Ok(())
    }

    /// Falls back to the gateway, whose connection must stay open: closing it would carry out the will.
    fn leave_relay(&mut self) -> bool {
        let Some((gateway, mut relay)) = self.direct.take() else { return false };
        // It ends once it has passed on what was sent to it.
        std::mem::replace(&mut self.relay, gateway).close();
        std::thread::spawn(move || relay.wait());
        true
    }

    /// Replaces a relay that has ended. Says whether the link is of any use.
    pub fn mend(&mut self, dir: &ClusterDir) -> bool {
        self.leave_relay() && !matches!(self.go_direct(dir), Err(CallError::NotRunning { .. }))
    }

    fn credential(&mut self, dir: &ClusterDir) -> Result<Credential, CallError> {
        self.send(&FromClient::Credential);
        match self.receive(Some(Instant::now() + Duration::from_secs(10))) {
            Ok(Some(ToClient::Credential(credential))) => Ok(credential),
            Ok(Some(ToClient::Denied(why))) => Err(CallError::Denied(why)),
            // It died just now, which is no different from having died just before.
            Err(_) => Err(CallError::NotRunning { dir: dir.clone(), cause: io::ErrorKind::ConnectionRefused.into() }),
            _ => Err(CallError::NoAnswer("gateway".into())),
        }
    }

    /// A failure shows in the next [`Self::receive`].
    pub fn send(&mut self, frame: &FromClient) {
        self.relay.queue(frame);
        let _ = self.relay.flush();
    }

    pub fn leave_will(&mut self, will: Option<Envelope>) {
        let gateway = self.direct.as_mut().map_or(&mut self.relay, |(gateway, _)| gateway);
        gateway.queue(&FromClient::Will(will));
        let _ = gateway.flush();
    }

    /// The next frame, or nothing at the deadline. An error means that the link is dead.
    pub fn receive(&mut self, deadline: Option<Instant>) -> io::Result<Option<ToClient>> {
        let mut open = true;
        loop {
            if let Some(frame) = self.relay.take()? {
                return Ok(Some(frame));
            }
            if !open {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let interest = if self.relay.flush()? { PollFlags::POLLIN } else { PollFlags::POLLIN | PollFlags::POLLOUT };
            let left =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()) + Duration::from_millis(1));
            let timeout = left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX));
            if poll(&mut [PollFd::new(self.relay.as_fd(), interest)], timeout) == Ok(0) {
                return Ok(None);
            }
            open = self.relay.fill();
        }
    }
}

/// The NATS client is a program apart, since loading it would slow every command's start by a fifth.
fn spawn_relay(credential: &Credential) -> io::Result<(Frames, Child)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(muster_host::roles::sibling("muster-relay")?);
    // In a process group of its own, Ctrl-C does not reach it.
    let child =
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0).spawn()?;
    let mut frames = Frames::new(ours)?;
    frames.queue(credential);
    Ok((frames, child))
}

impl Drop for Link {
    fn drop(&mut self) {
        self.leave_relay();
    }
}
