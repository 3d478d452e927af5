//! Identifiers, and the way users write them.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::text::{IndexSet, Invalid};

/// The name of a node, partition, user or resource: cheap to copy into every record that has it.
pub type Name = Arc<str>;

macro_rules! number_ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }
    )*};
}

number_ids! {
    /// A lone site counts from 1. In a federation, the billions are the site's number.
    JobId(u64);
    Uid(u32);
    /// Drawn by a client, so that a request sent twice makes one job or step.
    Token(u64);
    /// One life of a node's keeper. What was launched under another is lost.
    Incarnation(u64);
}

impl Uid {
    pub const ROOT: Self = Self(0);
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum StepId {
    #[default]
    Batch,
    /// Only jobs that were imported from Slurm have this or the next.
    Extern,
    Interactive,
    Number(u32),
    /// Muster's own work for the job's user, such as receiving a file. Users see neither it nor the next two.
    Helper(u32),
    Prolog,
    Epilog,
}

impl StepId {
    pub fn is_users(self) -> bool {
        matches!(self, Self::Batch | Self::Number(_))
    }

    /// A command started it, and reads its output.
    pub fn has_client(self) -> bool {
        matches!(self, Self::Number(_) | Self::Helper(_))
    }

    /// The site's program, which runs as the administrator.
    pub fn is_sites(self) -> bool {
        matches!(self, Self::Prolog | Self::Epilog)
    }
}

impl fmt::Display for StepId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batch => f.write_str("batch"),
            Self::Extern => f.write_str("extern"),
            Self::Interactive => f.write_str("interactive"),
            Self::Number(number) => number.fmt(f),
            Self::Helper(number) => write!(f, "helper{number}"),
            Self::Prolog => f.write_str("prolog"),
            Self::Epilog => f.write_str("epilog"),
        }
    }
}

impl FromStr for StepId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "batch" => Ok(Self::Batch),
            "extern" => Ok(Self::Extern),
            "interactive" => Ok(Self::Interactive),
            _ => text.parse().map(Self::Number),
        }
    }
}

/// Names one launch for ever: a node starts each key at most once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StepKey {
    pub job: JobId,
    pub attempt: u32,
    pub step: StepId,
}

impl StepKey {
    /// Every key of one job.
    pub fn all_of(job: JobId) -> std::ops::RangeInclusive<Self> {
        let key = |attempt, step| Self { job, attempt, step };
        key(0, StepId::Batch)..=key(u32::MAX, StepId::Epilog)
    }
}

impl fmt::Display for StepKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.step)
    }
}

/// The address of a script or an environment. Users share these, so it must resist collisions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "serde_bytes")] [u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

const SLUID_DIGITS: &str = "0123456789ABCDEFGHJKMNPQRSTVWXYZ";
const SLUID_LENGTH: usize = 13;
const SLUID_ATTEMPT_BITS: u32 = 15;

/// Slurm's other name for one attempt of a job.
pub fn sluid(job: JobId, attempt: u32) -> String {
    let number = (job.0 << SLUID_ATTEMPT_BITS) + u64::from(attempt % (1 << SLUID_ATTEMPT_BITS));
    let digit = |place| char::from(SLUID_DIGITS.as_bytes()[(number >> (5 * place)) as usize % 32]);
    ['s'].into_iter().chain((0..SLUID_LENGTH).rev().map(digit)).collect()
}

fn job_of_sluid(text: &str) -> Option<i64> {
    let mut digits = text.strip_prefix('s').filter(|digits| digits.len() == SLUID_LENGTH)?.chars();
    let number = digits.try_fold(0u128, |number, digit| Some(number << 5 | SLUID_DIGITS.find(digit)? as u128))?;
    Some((number >> SLUID_ATTEMPT_BITS) as i64)
}

/// `JOB[_TASKS|+OFFSET][.STEP]`. The id of an array or heterogeneous job, alone, selects all of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selector {
    pub job: JobId,
    pub tasks: Option<IndexSet>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub offset: Option<u32>,
    pub step: Option<StepId>,
}

impl Selector {
    /// Splits at the commas that are outside brackets.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, Invalid> {
        crate::text::split_outside_brackets(text).map(str::parse).collect()
    }
}

impl From<JobId> for Selector {
    fn from(job: JobId) -> Self {
        Self { job, tasks: None, offset: None, step: None }
    }
}

impl From<StepKey> for Selector {
    fn from(key: StepKey) -> Self {
        Self { step: Some(key.step), ..key.job.into() }
    }
}

impl FromStr for Selector {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            let (rest, step) = match text.split_once('.') {
                Some((rest, step)) => (rest, Some(step.parse().ok()?)),
                None => (text, None),
            };
            let (rest, offset) = match rest.split_once('+') {
                Some((rest, offset)) => (rest, Some(crate::text::digits(offset)?)),
                None => (rest, None),
            };
            let (job, tasks) = match rest.split_once('_') {
                Some((job, "*")) => (job, None),
                Some((job, tasks)) => {
                    // squeue prints the throttle inside the brackets, and people paste that.
                    let tasks = tasks.trim_matches(['[', ']']).split('%').next()?;
                    (job, Some(tasks.parse().ok()?))
                }
                None => (rest, None),
            };
            let job = job.parse::<i64>().ok().or_else(|| job_of_sluid(job)).filter(|id| *id > 0)?;
            Some(Self { job: JobId(job as u64), tasks, offset, step })
        };
        parse().ok_or_else(|| Invalid::new("job id", text))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.job.fmt(f)?;
        match &self.tasks {
            Some(tasks) if tasks.len() == 1 => write!(f, "_{tasks}")?,
            Some(tasks) => write!(f, "_[{tasks}]")?,
            None => {}
        }
        self.offset.map_or(Ok(()), |offset| write!(f, "+{offset}"))?;
        self.step.map_or(Ok(()), |step| write!(f, ".{step}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_print_as_they_are_written() {
        for text in ["7", "7_3", "7_[1-3,9]", "7.batch", "7_3.0"] {
            assert_eq!(text.parse::<Selector>().unwrap().to_string(), text);
        }
        assert_eq!(Selector::parse_list("1_[2,4%2],5").unwrap().len(), 2);
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in ["", "0", "-1", "x", "1_", "1.", "1.x", "1_[3-1]", "99999999999999999999"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
