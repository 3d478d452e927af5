//! Sets of small numbers, written `1-9:2,20`: array tasks and CPUs.

use std::{fmt, str::FromStr};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Invalid, digits};
use crate::limits;

/// `first`, `first + stride` and so on, up to and including `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Run {
    first: u32,
    last: u32,
    stride: u32,
}

impl Run {
    fn new(first: u32, last: u32, stride: u32) -> Self {
        let last = last - (last - first) % stride;
        Self { first, last, stride: if first == last { 1 } else { stride } }
    }

    fn len(self) -> u32 {
        (self.last - self.first) / self.stride + 1
    }

    fn iter(self) -> impl Iterator<Item = u32> {
        (self.first..=self.last).step_by(self.stride as usize)
    }
}

/// Sorted runs that do not overlap, so a million tasks cost a few bytes. It travels as its text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct IndexSet(Vec<Run>);

impl IndexSet {
    pub fn one(index: u32) -> Self {
        Self(vec![Run::new(index, index, 1)])
    }

    pub fn len(&self) -> u32 {
        self.0.iter().map(|run| run.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn first(&self) -> Option<u32> {
        self.0.first().map(|run| run.first)
    }

    pub fn last(&self) -> Option<u32> {
        self.0.last().map(|run| run.last)
    }

    /// The distance between members, if it is written as one range.
    pub fn stride(&self) -> u32 {
        match self.0[..] {
            [run] => run.stride,
            _ => 1,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|run| run.iter())
    }

    pub fn contains(&self, index: u32) -> bool {
        let run = self.0.get(self.0.partition_point(|run| run.last < index));
        run.is_some_and(|run| run.first <= index && (index - run.first).is_multiple_of(run.stride))
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let (small, large) = if self.len() <= other.len() { (self, other) } else { (other, self) };
        small.iter().filter(|index| large.contains(*index)).collect()
    }

    pub fn remove_all(&mut self, other: &Self) {
        // An array gives up its first task a million times; that must not walk the rest.
        if other.len() == 1 && other.first() == self.first() {
            match self.0[0] {
                run if run.len() == 1 => drop(self.0.remove(0)),
                run => self.0[0] = Run::new(run.first + run.stride, run.last, run.stride),
            }
        } else {
            *self = self.iter().filter(|index| !other.contains(*index)).collect();
        }
    }
}

/// The indices must ascend.
impl FromIterator<u32> for IndexSet {
    fn from_iter<I: IntoIterator<Item = u32>>(indices: I) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for index in indices {
            match runs.last_mut() {
                Some(run) if run.last + 1 == index => run.last = index,
                _ => runs.push(Run::new(index, index, 1)),
            }
        }
        Self(runs)
    }
}

impl FromStr for IndexSet {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse_run = |item: &str| {
            let (range, stride) = item.split_once(':').unwrap_or((item, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, stride) = (digits(first)?, digits(last)?, digits(stride)?);
            (first <= last && last <= limits::ARRAY_INDEX && stride > 0).then(|| Run::new(first, last, stride))
        };
        let invalid = || Invalid::new("list of indices", text);
        let mut runs: Vec<Run> = text.split(',').map(parse_run).collect::<Option<_>>().ok_or_else(invalid)?;
        runs.sort_by_key(|run| run.first);
        if runs.iter().tuple_windows().all(|(low, high)| low.last + 1 < high.first) {
            return Ok(Self(runs));
        }
        let written: u64 = runs.iter().map(|run| u64::from(run.len())).sum();
        if written > 2 * u64::from(limits::ARRAY_INDEX) {
            return Err(invalid());
        }
        Ok(runs.iter().map(|run| run.iter()).kmerge().dedup().collect())
    }
}

/// Like Slurm, it lists the members of a short stride; with `#` every stride is kept.
impl fmt::Display for IndexSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lists_short_runs = !f.alternate();
        let runs = self.0.iter().format_with(",", |run, put| {
            let Run { first, last, stride } = run;
            match (run.len(), stride) {
                (1, _) => put(first),
                (_, 1) => put(&format_args!("{first}-{last}")),
                (..=10, _) if lists_short_runs => put(&run.iter().join(",")),
                _ => put(&format_args!("{first}-{last}:{stride}")),
            }
        });
        runs.fmt(f)
    }
}

impl From<IndexSet> for String {
    fn from(set: IndexSet) -> Self {
        format!("{set:#}")
    }
}

impl TryFrom<String> for IndexSet {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        if text.is_empty() { Ok(Self::default()) } else { text.parse() }
    }
}
