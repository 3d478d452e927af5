//! The records that listings take from memory: all that have not ended, all that are not stored yet, and the latest others.
//!
//! So a listing never waits for a transaction, and one about new jobs does not ask the database at all. A record leaves only
//! once it is stored, so whoever looks here first and into the database afterwards misses none.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::RangeInclusive,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use muster_schemas::sheet::{Cell, Cells};

/// Of stored records that have ended, in each table: about 30,000.
const ENDED_BYTES: usize = 16 << 20;
const OFFSET: usize = size_of::<u32>();

/// A job's id and attempt, and a step's number.
pub type RowKey = (u64, u32, i64);

/// A row with all its table's columns: where each cell begins and the last one ends, and then the cells.
#[derive(Clone)]
pub struct Held(Arc<[u8]>);

impl Held {
    pub fn of<'a>(columns: usize, cells: impl Iterator<Item = Cell<'a>>) -> Self {
        let mut bytes = Vec::with_capacity(1024);
        bytes.resize((columns + 1) * OFFSET, 0);
        for (place, cell) in cells.map(Some).chain([None]).enumerate() {
            let start = bytes.len() as u32;
            bytes[place * OFFSET..][..OFFSET].copy_from_slice(&start.to_ne_bytes());
            cell.into_iter().for_each(|cell| cell.write(&mut bytes));
        }
        Self(bytes.into())
    }

    #[inline]
    fn start(&self, place: usize) -> usize {
        u32::from_ne_bytes(self.0.as_chunks().0[place]) as usize
    }

    /// As [`Cell::write`] gives it.
    #[inline]
    pub fn written(&self, place: usize) -> &[u8] {
        &self.0[self.start(place)..self.start(place + 1)]
    }

    #[inline]
    pub fn cell(&self, place: usize) -> Cell<'_> {
        Cells(self.written(place)).read().unwrap_or(Cell::Null)
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        (0..self.start(0) / OFFSET - 1).map(|place| self.cell(place))
    }
}

/// No record that only the database has goes beyond these.
#[derive(Clone, Copy, Default)]
pub struct Reach {
    pub id: Option<u64>,
    pub ended: Option<i64>,
}

/// The rows of one table.
#[derive(Default)]
pub struct Shelf {
    /// Each with its family.
    rows: BTreeMap<RowKey, (u64, Held)>,
    /// The rows whose family is not their own id.
    members: BTreeSet<(u64, RowKey)>,
    /// Those that may leave, oldest first, each with its end and its size.
    stored: VecDeque<(RowKey, i64, usize)>,
    stored_bytes: usize,
    pub reach: Reach,
}

fn keys(ids: &RangeInclusive<u64>) -> RangeInclusive<RowKey> {
    (*ids.start(), 0, i64::MIN)..=(*ids.end(), u32::MAX, i64::MAX)
}

impl Shelf {
    pub fn put(&mut self, key: RowKey, family: u64, row: Held) {
        self.remove(key);
        self.rows.insert(key, (family, row));
        self.members.extend((family != key.0).then_some((family, key)));
    }

    fn remove(&mut self, key: RowKey) {
        self.rows.remove(&key).into_iter().for_each(|(family, _)| _ = self.members.remove(&(family, key)));
    }

    /// The database now has this record, which has ended.
    pub fn release(&mut self, key: RowKey, ended: i64) {
        let bytes = self.rows.get(&key).map_or(0, |(_, row)| row.0.len());
        self.stored.push_back((key, ended, bytes));
        self.stored_bytes += bytes;
        self.shrink_to(ENDED_BYTES);
    }

    fn shrink_to(&mut self, most: usize) {
        while let Some((key, ended, bytes)) = self.stored.pop_front_if(|_| self.stored_bytes > most) {
            self.remove(key);
            self.stored_bytes -= bytes;
            self.reach = Reach { id: self.reach.id.max(Some(key.0)), ended: self.reach.ended.max(Some(ended)) };
        }
    }

    /// Leaves all that is stored and has ended to the database, which reaches so far.
    pub fn start_over(&mut self, reach: Reach) {
        self.shrink_to(0);
        self.reach = reach;
    }

    pub fn with_ids(&self, ids: RangeInclusive<u64>) -> impl Iterator<Item = &Held> {
        self.rows.range(keys(&ids)).map(|(_, (_, row))| row)
    }

    /// Those whose id or family is in the range, each once.
    pub fn with_ids_or_families(&self, ids: RangeInclusive<u64>) -> impl Iterator<Item = &Held> {
        let (first, last) = keys(&(0..=u64::MAX)).into_inner();
        let (members, own) =
            (self.members.range((*ids.start(), first)..=(*ids.end(), last)), self.with_ids(ids.clone()));
        own.chain(members.filter(move |(_, key)| !ids.contains(&key.0)).map(|(_, key)| &self.rows[key].1))
    }
}

#[derive(Clone, Default)]
pub struct SharedShelf(Arc<RwLock<Shelf>>);

impl SharedShelf {
    pub fn read(&self) -> RwLockReadGuard<'_, Shelf> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Shelf> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Clone, Default)]
pub struct Recent {
    pub jobs: SharedShelf,
    pub steps: SharedShelf,
}
