//! The pipes between a part's tasks and its client.
//!
//! Output is read only when the client asks for more, so a slow client slows the tasks. The last
//! piece is kept until the next is asked for, so none is lost with a daemon or a connection.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Write},
    os::fd::{AsRawFd, OwnedFd, RawFd},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bytes::Bytes;
use mio::Interest;
use muster_schemas::{
    api::node::{Output, OutputChunk},
    ids::StepKey,
    job::{Exit, Owner},
    step::WindowSize,
};
use nix::{
    fcntl::{FcntlArg, FdFlag, OFlag, fcntl},
    libc,
    pty::Winsize,
};

use super::Tools;
use crate::protocol::{Endpoint, FromKeeper, TaskPlan};

const PIECE_BYTES: usize = 1 << 20;
const DEFAULT_PIPE_BYTES: usize = 64 << 10;
const END_OF_TRANSMISSION: &[u8] = b"\x04";

struct Source {
    file: File,
    rank: u32,
    is_error: bool,
    /// It may have something to read.
    ready: bool,
    enlarged: bool,
}

struct Sink {
    file: File,
    rank: u32,
    is_terminal: bool,
    enlarged: bool,
    /// How much of the present piece it has taken.
    taken: usize,
}

pub struct Stdio {
    key: StepKey,
    sources: Vec<Source>,
    /// What is waiting to go out with the next piece.
    news: Output,
    pieces_sent: u64,
    last_piece: Option<Output>,
    is_wanted: bool,
    asked: Instant,
    /// The client has had everything, or there is none.
    is_read: bool,
    sinks: Vec<Sink>,
    pieces_written: u64,
    input: Option<Bytes>,
}

fn winsize(size: WindowSize) -> Winsize {
    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
}

/// The system may not allow it.
fn enlarge(pipe: &File) {
    let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(PIECE_BYTES as i32));
}

impl Stdio {
    pub fn new(key: StepKey) -> Self {
        Self {
            key,
            sources: Vec::new(),
            news: Output::default(),
            pieces_sent: 0,
            last_piece: None,
            is_wanted: false,
            asked: Instant::now(),
            is_read: !key.step.has_client(),
            sinks: Vec::new(),
            pieces_written: 0,
            input: None,
        }
    }

    /// Makes a task's pipes or terminal, and returns the task's ends.
    pub fn connect(&mut self, task: &TaskPlan, owner: &Owner, tools: &mut Tools) -> Result<[Option<OwnedFd>; 3]> {
        // The task may open its own end again, as `/dev/stdout`.
        let give = |end: OwnedFd| std::os::unix::fs::fchown(&end, Some(owner.uid.0), None).map(|()| Some(end));
        if let Some(size) = task.terminal {
            let terminal = nix::pty::openpty(&winsize(size), None).context("cannot open a terminal")?;
            fcntl(&terminal.master, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
            self.keep(terminal.master.try_clone()?, 0, task.rank, true, tools)?;
            self.keep(terminal.master, 1, task.rank, true, tools)?;
            return Ok([give(terminal.slave.try_clone()?)?, Some(terminal.slave.try_clone()?), Some(terminal.slave)]);
        }
        let mut ends = [None, None, None];
        for stream in (0..3).filter(|stream| task.streams[*stream] == Endpoint::Client) {
            let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC).context("cannot make a pipe")?;
            let (ours, theirs) = if stream == 0 { (writer, reader) } else { (reader, writer) };
            self.keep(ours, stream, task.rank, false, tools)?;
            ends[stream] = give(theirs)?;
        }
        Ok(ends)
    }

    /// A pipe by which another process adds to a task's standard error.
    pub fn add_errors(&mut self, rank: u32, tools: &mut Tools) -> io::Result<OwnedFd> {
        let (reader, writer) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        self.keep(reader, 2, rank, false, tools).map(|()| writer)
    }

    fn keep(&mut self, end: OwnedFd, stream: usize, rank: u32, is_terminal: bool, tools: &mut Tools) -> io::Result<()> {
        fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        tools.watch_for(self.key, &end, if stream == 0 { Interest::WRITABLE } else { Interest::READABLE })?;
        let file = end.into();
        match stream {
            0 => self.sinks.push(Sink { file, rank, is_terminal, enlarged: false, taken: 0 }),
            _ => self.sources.push(Source { file, rank, is_error: stream == 2, ready: false, enlarged: false }),
        }
        Ok(())
    }

    pub fn note_ready(&mut self, fd: RawFd) {
        self.sources.iter_mut().filter(|source| source.file.as_raw_fd() == fd).for_each(|source| source.ready = true);
    }

    pub fn notify(&mut self, line: String) {
        self.news.notices += &line;
    }

    pub fn note_stopping(&mut self) {
        self.news.stopping = true;
    }

    pub fn note_exit(&mut self, rank: u32, exit: Exit, tools: &mut Tools) {
        self.news.exits.push((rank, exit));
        self.sources.iter_mut().filter(|source| source.rank == rank).for_each(|source| source.ready = true);
        self.sinks.extract_if(.., |sink| sink.rank == rank).for_each(|sink| tools.unwatch(&sink.file));
    }

    pub fn resize(&self, size: WindowSize) {
        for sink in self.sinks.iter().filter(|sink| sink.is_terminal) {
            // SAFETY: the request reads one `winsize`.
            unsafe { libc::ioctl(sink.file.as_raw_fd(), libc::TIOCSWINSZ, &winsize(size)) };
        }
    }

    pub fn request_output(&mut self, piece: u64, tools: &mut Tools) {
        self.asked = Instant::now();
        if piece == self.pieces_sent {
            self.is_read |= self.last_piece.take().is_some_and(|output| output.last);
            self.is_wanted = !self.is_read;
        } else if let Some(output) = self.last_piece.as_ref().filter(|_| piece == self.pieces_sent - 1) {
            tools.tell(&FromKeeper::Output(self.key, piece, output.clone()));
        }
    }

    pub fn offer_input(&mut self, piece: u64, bytes: Bytes, tools: &mut Tools) {
        if piece < self.pieces_written {
            tools.tell(&FromKeeper::Written(self.key, piece));
        } else if piece == self.pieces_written {
            self.input.get_or_insert(bytes);
        }
    }

    pub fn interject(&mut self, rank: Option<u32>, bytes: &[u8]) {
        let sinks = self.sinks.iter_mut().filter(|sink| rank.is_none_or(|rank| rank == sink.rank));
        sinks.for_each(|sink| _ = sink.file.write(bytes));
    }

    pub fn has_unread(&self) -> bool {
        !self.is_read
    }

    pub fn unread_for(&self) -> Duration {
        self.asked.elapsed()
    }

    pub fn abandon(&mut self, tools: &mut Tools) {
        self.is_read = true;
        let files = self.sources.drain(..).map(|source| source.file).chain(self.sinks.drain(..).map(|sink| sink.file));
        files.for_each(|file| tools.unwatch(&file));
    }

    pub fn pump(&mut self, has_ended: bool, tools: &mut Tools) {
        self.pump_input(tools);
        if self.is_wanted {
            self.pump_output(has_ended, tools);
        }
        if has_ended && self.is_read {
            self.abandon(tools);
        }
    }

    fn pump_input(&mut self, tools: &mut Tools) {
        let Some(input) = &self.input else { return };
        self.sinks.extract_if(.., |sink| !sink.feed(input)).for_each(|sink| tools.unwatch(&sink.file));
        if self.sinks.iter().all(|sink| sink.taken == input.len()) {
            self.sinks.iter_mut().for_each(|sink| sink.taken = 0);
            self.input = None;
            tools.tell(&FromKeeper::Written(self.key, self.pieces_written));
            self.pieces_written += 1;
        }
    }

    fn pump_output(&mut self, has_ended: bool, tools: &mut Tools) {
        let mut room = PIECE_BYTES;
        let finished = self.sources.extract_if(.., |source| !source.drain(&mut room, has_ended, &mut self.news.chunks));
        finished.for_each(|source| tools.unwatch(&source.file));
        let mut output = Output { chunks: std::mem::take(&mut self.news.chunks), ..Output::default() };
        // The rest of the news follows all that the tasks had written by then.
        if room > 0 {
            output = Output { chunks: output.chunks, last: has_ended, ..std::mem::take(&mut self.news) };
        } else if !self.sources.is_empty() {
            // The first must not starve the others.
            self.sources.rotate_left(1);
        }
        if output != Output::default() {
            tools.tell(&FromKeeper::Output(self.key, self.pieces_sent, output.clone()));
            (self.last_piece, self.is_wanted) = (Some(output), false);
            self.pieces_sent += 1;
        }
    }
}

impl Source {
    /// Reads as much as there is room for. Says whether more can come.
    fn drain(&mut self, room: &mut usize, has_ended: bool, chunks: &mut Vec<OutputChunk>) -> bool {
        if *room == 0 || !(self.ready || has_ended) {
            return true;
        }
        let mut bytes = Vec::with_capacity(if self.enlarged { *room } else { 0 });
        let result = (&self.file).take(*room as u64).read_to_end(&mut bytes);
        *room -= bytes.len();
        if bytes.len() >= DEFAULT_PIPE_BYTES && !std::mem::replace(&mut self.enlarged, true) {
            // It then refills while a piece is on its way.
            enlarge(&self.file);
        }
        if !bytes.is_empty() {
            chunks.push(OutputChunk { rank: self.rank, is_error: self.is_error, bytes: bytes.into() });
        }
        self.ready = *room == 0;
        self.ready || (!has_ended && result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock))
    }
}

impl Sink {
    /// Writes what the task will take. Says whether the stream stays open.
    fn feed(&mut self, input: &[u8]) -> bool {
        if input.is_empty() {
            return self.is_terminal && self.file.write(END_OF_TRANSMISSION).is_ok();
        }
        while self.taken < input.len() {
            match self.file.write(&input[self.taken..]) {
                Ok(count) => self.taken += count,
                // A task that never reads holds up the others only once this much is waiting for it.
                Err(_) if !std::mem::replace(&mut self.enlarged, true) => enlarge(&self.file),
                Err(error) => return error.kind() == ErrorKind::WouldBlock,
            }
        }
        true
    }
}
