//! Fences: each part brings some bytes, and gets those of all once all have come. The bytes go up a tree and down
//! again, so no part talks to more than a few others.

use std::collections::{BTreeSet, HashMap, hash_map::Entry};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    MOST_BYTES,
    post::{Letter, Office},
    world::World,
};

const FAN_OUT: usize = 16;

/// Who meets. Each party's fences follow one another.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Party {
    Pmi,
    Pmix,
    /// These ranks only, in order.
    PmixRanks(Vec<u32>),
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FenceId(Party, u64);

pub type Release = Box<dyn FnOnce(Bytes) + Send>;

struct Fence {
    parent: Option<usize>,
    children: Vec<usize>,
    missing: BTreeSet<usize>,
    brought: Vec<u8>,
    /// Set once this part's own ranks have come.
    release: Option<Release>,
}

pub struct Fences<'a> {
    world: &'a World,
    entered: HashMap<Party, u64>,
    open: HashMap<FenceId, Fence>,
}

impl<'a> Fences<'a> {
    pub fn new(world: &'a World) -> Self {
        Self { world, entered: HashMap::new(), open: HashMap::new() }
    }

    pub fn open(&mut self, id: &FenceId) -> Result<()> {
        let Entry::Vacant(vacancy) = self.open.entry(id.clone()) else { return Ok(()) };
        let parts: Vec<usize> = match &id.0 {
            Party::Pmi | Party::Pmix => (0..self.world.parts.len()).collect(),
            Party::PmixRanks(ranks) => {
                ranks.iter().filter_map(|rank| self.world.homes.get(*rank as usize).copied()).sorted().dedup().collect()
            }
        };
        let place = parts.binary_search(&self.world.own).ok().context("a fence has none of this node's ranks")?;
        let children = parts.iter().copied().skip(place * FAN_OUT + 1).take(FAN_OUT).collect_vec();
        let parent = place.checked_sub(1).map(|before| parts[before / FAN_OUT]);
        let missing = children.iter().copied().chain([self.world.own]).collect();
        vacancy.insert(Fence { parent, children, missing, brought: Vec::new(), release: None });
        Ok(())
    }

    /// This part's ranks have all come.
    pub fn enter(&mut self, party: Party, bytes: &[u8], release: Release, office: &mut Office) -> Result<()> {
        let count = self.entered.entry(party.clone()).or_default();
        let id = FenceId(party, std::mem::replace(count, *count + 1));
        self.open(&id)?;
        self.open.entry(id.clone()).and_modify(|fence| fence.release = Some(release));
        self.gather(id, self.world.own, bytes, office)
    }

    pub fn gather(&mut self, id: FenceId, from: usize, bytes: &[u8], office: &mut Office) -> Result<()> {
        self.open(&id)?;
        let fence = self.open.get_mut(&id).context("a fence has gone")?;
        ensure!(fence.brought.len() + bytes.len() <= MOST_BYTES, "the ranks exchange more than {MOST_BYTES} bytes");
        fence.brought.extend_from_slice(bytes);
        if !(fence.missing.remove(&from) && fence.missing.is_empty()) {
            return Ok(());
        }
        let all = std::mem::take(&mut fence.brought).into();
        match fence.parent {
            Some(parent) => office.send(&[parent], &Letter::Up(id, all)),
            None => self.scatter(id, all, office),
        }
    }

    pub fn scatter(&mut self, id: FenceId, all: Bytes, office: &mut Office) -> Result<()> {
        let Some(fence) = self.open.remove(&id) else { return Ok(()) };
        // The others first: this part's ranks may exit as soon as they are let go, and this server with them.
        office.send(&fence.children, &Letter::Down(id, all.clone()))?;
        fence.release.into_iter().for_each(|release| release(all.clone()));
        Ok(())
    }

    /// Lets those who are late find out whether they can still come.
    pub fn remind(&self, office: &mut Office) -> Result<()> {
        self.open.iter().try_for_each(|(id, fence)| {
            let late = fence.missing.iter().copied().filter(|part| *part != self.world.own).collect_vec();
            office.send(&late, &Letter::Reminder(id.clone()))
        })
    }

    pub fn any_open(&self) -> bool {
        !self.open.is_empty()
    }

    /// Whether another part waits for this rank of ours.
    pub fn await_rank(&self, rank: u32) -> bool {
        let has_rank = |party: &Party| !matches!(party, Party::PmixRanks(ranks) if ranks.binary_search(&rank).is_err());
        self.open.iter().any(|(id, fence)| fence.release.is_none() && has_rank(&id.0))
    }
}
