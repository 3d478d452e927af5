//! Letters between the servers of one step. They go in numbered pieces to the other part's keeper, and a piece is sent
//! until the keeper has it, so each arrives once and in order whichever daemons restart meanwhile.

use std::{collections::HashMap, sync::Arc, thread, time::Duration};

use anyhow::{Result, bail};
use bytes::Bytes;
use muster_bus::client::{CallError, Client, Transport};
use muster_schemas::{
    api::{
        Refusal,
        node::{Piece, Post},
        scheduler::{Action, Control, Filter},
    },
    codec,
    directory::ClusterDir,
};
use serde::{Deserialize, Serialize};

use super::{fence::FenceId, world::World};

const PIECE_BYTES: usize = 1 << 20;
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const GATEWAY_GRACE: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
pub enum Letter {
    /// What the sender and those below it bring to a fence.
    Up(FenceId, Bytes),
    /// What all have brought.
    Down(FenceId, Bytes),
    /// The sender has waited a while for this.
    Reminder(FenceId),
    /// Asks for what a rank has told PMIx. The answer has the same number, and a status.
    Fetch(u64, u32),
    Fetched(u64, i32, Bytes),
}

pub struct Office {
    dir: ClusterDir,
    world: Arc<World>,
    /// A step on one node needs none.
    client: Option<Client>,
    sent: HashMap<usize, u64>,
    /// From each part: how many pieces, and the letter so far.
    received: HashMap<u32, (u64, Vec<u8>)>,
}

impl Office {
    pub fn new(dir: ClusterDir, world: Arc<World>) -> Self {
        Self { dir, world, client: None, sent: HashMap::new(), received: HashMap::new() }
    }

    fn client(&mut self) -> Result<&mut Client> {
        let client =
            self.client.take().map_or_else(|| Client::connect(&self.dir, Transport::Gateway, GATEWAY_GRACE), Ok);
        Ok(self.client.insert(client?))
    }

    /// Returns once every part has it.
    pub fn send(&mut self, parts: &[usize], letter: &Letter) -> Result<()> {
        if parts.is_empty() {
            return Ok(());
        }
        let mut rest = codec::encode(letter);
        while !rest.is_empty() {
            let bytes = rest.split_to(rest.len().min(PIECE_BYTES));
            let posts = parts.iter().map(|place| {
                let (part, sent) = (&self.world.parts[*place], self.sent.entry(*place).or_default());
                let number = std::mem::replace(sent, *sent + 1);
                let piece =
                    Piece { from: self.world.own as u32, number, is_last: rest.is_empty(), bytes: bytes.clone() };
                Post { node: part.node.clone(), key: part.key, piece }
            });
            let posts = posts.collect();
            deliver(self.client()?, posts)?;
        }
        Ok(())
    }

    /// The letter that this piece completes, and its sender.
    pub fn receive(&mut self, piece: Piece) -> Result<Option<(usize, Letter)>> {
        let (count, so_far) = self.received.entry(piece.from).or_default();
        if piece.number != *count || piece.from as usize >= self.world.parts.len() {
            return Ok(None);
        }
        *count += 1;
        so_far.extend_from_slice(&piece.bytes);
        let letter = piece.is_last.then(|| codec::decode(&std::mem::take(so_far))).transpose()?;
        Ok(letter.map(|letter| (piece.from as usize, letter)))
    }

    /// Kills the step in every component, unless it is being ended already.
    pub fn end_step(&mut self) -> Result<()> {
        let mut jobs: Vec<_> = self.world.parts.iter().map(|part| part.key.into()).collect();
        jobs.dedup();
        self.client()?.wait(&Control { filter: Filter { jobs, ..Filter::default() }, action: Action::Cancel })?;
        Ok(())
    }
}

fn deliver(client: &mut Client, mut posts: Vec<Post>) -> Result<()> {
    let mut pause = Duration::from_millis(1);
    loop {
        let mut waiting: HashMap<_, _> =
            posts.drain(..).map(|post| Ok((client.begin(&post)?, post))).collect::<Result<_>>()?;
        while !waiting.is_empty() {
            let Some(answer) = client.next_answer(None)? else { continue };
            let Some(post) = waiting.remove(&answer.ticket) else { continue };
            match answer.decode::<Post>() {
                // Its launch has not arrived yet, or its server is behind with its reading.
                Err(CallError::Refused(Refusal::UnknownStep | Refusal::Busy)) => posts.push(post),
                Err(CallError::Refused(Refusal::AlreadyEnded)) => {
                    bail!("the tasks on {} have exited while the others wait for them", post.node)
                }
                other => other?,
            }
        }
        if posts.is_empty() {
            return Ok(());
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
