//! Instants and time limits.

use std::{
    ops::Add,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

/// Stands for "no limit" wherever a length or an end must be given. So the plan expects jobs without a limit to end in
/// the order in which they began.
pub const YEAR_SECONDS: u64 = 365 * 86_400;

/// Microseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(pub i64);

impl Time {
    /// For actors and commands. State and policy are handed the time.
    pub fn now() -> Self {
        Self::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    pub fn from_seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1_000_000))
    }

    pub fn seconds(self) -> i64 {
        self.0.div_euclid(1_000_000)
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    /// The difference of the two instants as they are printed, so that End - Start = Elapsed.
    pub fn seconds_since(self, earlier: Self) -> u64 {
        (self.seconds() - earlier.seconds()).max(0) as u64
    }

    pub fn plus_seconds(self, seconds: u64) -> Self {
        self + Duration::from_secs(seconds)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum TimeLimit {
    Seconds(u64),
    #[default]
    Unlimited,
}

impl TimeLimit {
    pub fn seconds(self) -> Option<u64> {
        match self {
            Self::Seconds(seconds) => Some(seconds),
            Self::Unlimited => None,
        }
    }

    pub fn after(self, start: Time) -> Option<Time> {
        self.seconds().map(|seconds| start.plus_seconds(seconds))
    }
}

/// The time that does not count, because a job or step was suspended.
#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pauses {
    /// Set while it is suspended.
    pub since: Option<Time>,
    /// Of the pauses that are over.
    pub total_us: u64,
}

impl Pauses {
    pub fn set(&mut self, is_suspended: bool, at: Time) {
        self.total_us += self.since.map_or(0, |since| at.since(since).as_micros() as u64);
        self.since = is_suspended.then_some(at);
    }

    pub fn seconds(self, now: Time) -> u64 {
        self.total_us / 1_000_000 + self.since.map_or(0, |since| now.seconds_since(since))
    }

    pub fn seconds_run(self, started: Option<Time>, until: Time) -> u64 {
        started.map_or(0, |start| until.seconds_since(start).saturating_sub(self.seconds(until)))
    }

    /// When a limit that began at `start` runs out. Nothing, while the clock stands still.
    pub fn end_of(self, limit: TimeLimit, start: Time) -> Option<Time> {
        limit.after(start + Duration::from_micros(self.total_us)).filter(|_| self.since.is_none())
    }
}
