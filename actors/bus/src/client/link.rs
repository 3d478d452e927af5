//! The two ways from a command to NATS. Both are a socket that a relay serves.

use std::{
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    time::{Duration, Instant},
};

use muster_schemas::directory::ClusterDir;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::CallError;
use crate::{
    frames::Frames,
    identity::Credential,
    relay::{Envelope, FromClient, Relay, ToClient},
};
use muster_host::files;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Transport {
    /// Through the gateway's connection, which saves a command half its run time.
    #[default]
    Gateway,
    /// Over a NATS connection of the command's own, with a credential from the gateway.
    Direct,
}

pub(super) struct Link {
    relay: Frames,
    /// On a direct link, the gateway still holds the will: it must outlive the process.
    executor: Option<Frames>,
}

/// A short-lived credential with the calling user's rights.
pub fn fetch_credential(dir: &ClusterDir) -> Result<Credential, CallError> {
    Link::open(dir, Transport::Gateway)?.credential()
}

impl Link {
    pub fn open(dir: &ClusterDir, transport: Transport) -> Result<Self, CallError> {
        let not_running = |cause| CallError::NotRunning { dir: dir.clone(), cause };
        let gateway = files::connect(&dir.run(), ClusterDir::GATEWAY_SOCKET).and_then(Frames::new);
        let mut link = Self { relay: gateway.map_err(not_running)?, executor: None };
        if transport == Transport::Direct {
            let direct = spawn_relay(link.credential()?).and_then(Frames::new).map_err(not_running)?;
            link.executor = Some(std::mem::replace(&mut link.relay, direct));
        }
        Ok(link)
    }

    fn credential(&mut self) -> Result<Credential, CallError> {
        self.send(&FromClient::Credential);
        match self.receive(Some(Instant::now() + Duration::from_secs(10))) {
            Ok(Some(ToClient::Credential(credential))) => Ok(credential),
            Ok(Some(ToClient::Denied(why))) => Err(CallError::Denied(why)),
            _ => Err(CallError::NoAnswer("gateway".into())),
        }
    }

    /// A failure shows in the next [`Self::receive`].
    pub fn send(&mut self, frame: &FromClient) {
        self.relay.queue(frame);
        let _ = self.relay.flush();
    }

    pub fn leave_will(&mut self, will: Option<Envelope>) {
        let gateway = self.executor.as_mut().unwrap_or(&mut self.relay);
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

/// The thread ends when its connection does, an expired credential included. That closes the
/// socket, and the client comes back with a new credential.
fn spawn_relay(credential: Credential) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    theirs.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let serve = async move {
        let (lost, mut losses) = tokio::sync::mpsc::unbounded_channel();
        let options = credential.options()?.event_callback(move |event| {
            if event == async_nats::Event::Disconnected {
                let _ = lost.send(());
            }
            std::future::ready(())
        });
        let client = options.connect(credential.address.to_string()).await?;
        let relay = Relay::start(client, &credential.site, &credential.name, None).await?;
        tokio::select! {
            result = relay.serve(tokio::net::UnixStream::from_std(theirs)?, credential.name.parse()?) => result,
            _ = losses.recv() => Ok(()),
        }
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(serve))?;
    Ok(ours)
}
