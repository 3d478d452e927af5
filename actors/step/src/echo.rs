//! The latest output of a part, for those who attach to it beside its own client.

use std::{collections::VecDeque, time::Instant};

use muster_bus::{Bus, Responder};
use muster_schemas::api::node::{Output, Overhear};

/// What a newcomer is shown of the past.
const IDLE_BYTES: usize = 32 << 10;
/// A listener who falls further behind misses output: the tasks do not wait for it.
const LISTENED_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Echo {
    pieces: VecDeque<(u64, Output)>,
    bytes: usize,
    listeners: Vec<(u64, Responder)>,
    pub was_listened_to: bool,
    /// When the keeper let go of the part.
    pub gone: Option<Instant>,
}

fn size(output: &Output) -> usize {
    output.chunks.iter().map(|chunk| chunk.bytes.len() + size_of_val(chunk)).sum::<usize>() + size_of_val(output)
}

impl Echo {
    pub fn add(&mut self, piece: u64, output: &Output, bus: &Bus) {
        if self.pieces.back().is_none_or(|(last, _)| *last < piece) {
            self.bytes += size(output);
            self.pieces.push_back((piece, output.clone()));
        }
        std::mem::take(&mut self.listeners).into_iter().for_each(|(piece, listener)| self.listen(piece, listener, bus));
        let most = if self.was_listened_to { LISTENED_BYTES } else { IDLE_BYTES };
        while let Some((_, dropped)) = self.pieces.pop_front_if(|_| self.bytes > most) {
            self.bytes -= size(&dropped);
        }
    }

    pub fn listen(&mut self, wanted: u64, listener: Responder, bus: &Bus) {
        self.was_listened_to = true;
        let ended = || self.gone.map(|_| (wanted, Output { last: true, ..Output::default() }));
        match self.pieces.iter().find(|(piece, _)| *piece >= wanted).cloned().or_else(ended) {
            Some(found) => bus.send(listener.reply::<Overhear>(Ok(found))),
            None => self.listeners.push((wanted, listener)),
        }
    }

    pub fn close(&mut self, bus: &Bus) {
        self.gone = Some(Instant::now());
        std::mem::take(&mut self.listeners).into_iter().for_each(|(piece, listener)| self.listen(piece, listener, bus));
    }
}
