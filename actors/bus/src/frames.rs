//! MessagePack values on a Unix socket, each behind its length.

use std::{
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
};

use muster_schemas::{codec, limits};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

const HEADER: usize = size_of::<u32>();
/// A buffer that a large frame stretched is given back; the keeper's forks copy what it keeps.
const KEPT_CAPACITY: usize = 32 << 10;

pub type AsyncFrames = Framed<tokio::net::UnixStream, LengthDelimitedCodec>;

pub fn asynchronous(stream: tokio::net::UnixStream, max_bytes: usize) -> AsyncFrames {
    LengthDelimitedCodec::builder().max_frame_length(max_bytes).new_framed(stream)
}

/// What a user may send to the gateway.
pub const MAX_CLIENT_FRAME: usize = limits::MESSAGE_BYTES - 1024;

/// The same framing for processes without a runtime. It never blocks, so the owner polls.
pub struct Frames {
    stream: UnixStream,
    inbound: Vec<u8>,
    consumed: usize,
    outbound: Vec<u8>,
    sent: usize,
}

impl Frames {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, inbound: Vec::new(), consumed: 0, outbound: Vec::new(), sent: 0 })
    }

    pub fn queue<T: Serialize>(&mut self, value: &T) {
        let start = self.outbound.len();
        self.outbound.extend([0; HEADER]);
        codec::encode_into(&mut self.outbound, value);
        let length = (self.outbound.len() - start - HEADER) as u32;
        self.outbound[start..start + HEADER].copy_from_slice(&length.to_be_bytes());
    }

    /// Writes what the socket takes, and says whether that was all.
    pub fn flush(&mut self) -> io::Result<bool> {
        while self.sent < self.outbound.len() {
            match self.stream.write(&self.outbound[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        self.sent = 0;
        self.outbound.clear();
        self.outbound.shrink_to(KEPT_CAPACITY);
        Ok(true)
    }

    pub fn close(&self) {
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }

    /// Reads all that has arrived, and says whether the peer is still there.
    pub fn fill(&mut self) -> bool {
        let result = self.stream.read_to_end(&mut self.inbound);
        result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// The next value that has arrived whole.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let header = self.inbound[self.consumed..].split_first_chunk();
        let Some(frame) = header.and_then(|(length, rest)| rest.get(..u32::from_be_bytes(*length) as usize)) else {
            self.inbound.drain(..std::mem::take(&mut self.consumed));
            if self.inbound.is_empty() {
                self.inbound.shrink_to(KEPT_CAPACITY);
            }
            return Ok(None);
        };
        self.consumed += HEADER + frame.len();
        codec::decode(frame).map(Some).map_err(io::Error::other)
    }
}

impl AsFd for Frames {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
