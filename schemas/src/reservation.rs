//! Nodes and licenses that are set aside for some users during a stretch of time.

use std::collections::BTreeSet;

use jiff::{ToSpan, civil::Weekday, tz::TimeZone};
use serde::{Deserialize, Serialize};

use crate::{constraint::Constraint, ids::Name, job::JobSpec, resources::Resources, text::timestamp, time::Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Flag {
    Maint,
    Overlap,
    IgnoreJobs,
    Hourly,
    Daily,
    Weekday,
    Weekend,
    Weekly,
    SpecNodes,
    AnyNodes,
    AllNodes,
    NoHoldJobsAfterEnd,
}

impl Flag {
    pub const NAMES: [(Self, &str); 12] = [
        (Self::Maint, "MAINT"),
        (Self::Overlap, "OVERLAP"),
        (Self::IgnoreJobs, "IGNORE_JOBS"),
        (Self::Hourly, "HOURLY"),
        (Self::Daily, "DAILY"),
        (Self::Weekday, "WEEKDAY"),
        (Self::Weekend, "WEEKEND"),
        (Self::Weekly, "WEEKLY"),
        (Self::SpecNodes, "SPEC_NODES"),
        (Self::AnyNodes, "ANY_NODES"),
        (Self::AllNodes, "ALL_NODES"),
        (Self::NoHoldJobsAfterEnd, "NO_HOLD_JOBS_AFTER_END"),
    ];

    /// The shortest time from one occurrence to the next, if this makes it recur.
    pub fn period_seconds(self) -> Option<u64> {
        match self {
            Self::Hourly => Some(3600),
            Self::Daily | Self::Weekday | Self::Weekend => Some(86_400),
            Self::Weekly => Some(7 * 86_400),
            _ => None,
        }
    }
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub name: Name,
    /// Of its present or next occurrence.
    pub start: Time,
    pub seconds: u64,
    pub nodes: Vec<Name>,
    /// This and `features` are what its nodes were chosen by.
    pub partition: Option<Name>,
    pub features: Constraint,
    pub licenses: Resources,
    /// In this and the next, a leading `-` keeps one out.
    pub users: Vec<Name>,
    pub accounts: Vec<Name>,
    pub groups: Vec<Name>,
    pub flags: BTreeSet<Flag>,
    pub comment: String,
}

impl Reservation {
    pub fn end(&self) -> Time {
        self.start.plus_seconds(self.seconds)
    }

    pub fn is_for_maintenance(&self) -> bool {
        self.flags.contains(&Flag::Maint)
    }

    pub fn is_active(&self, now: Time) -> bool {
        (self.start..self.end()).contains(&now)
    }

    pub fn period_seconds(&self) -> Option<u64> {
        self.flags.iter().find_map(|flag| flag.period_seconds())
    }

    /// The start of each occurrence. One that recurs by the day keeps its time on the clock.
    pub fn starts<'a>(&'a self, zone: &'a TimeZone) -> impl Iterator<Item = Time> + 'a {
        self.starts_from(Some(self.start), zone)
    }

    /// Of the first occurrence that ends after this time, however far off that is.
    pub fn next_start(&self, time: Time, zone: &TimeZone) -> Option<Time> {
        const WEEK: u64 = 7 * 86_400;
        // Every period goes into a week.
        let weeks = (time.seconds_since(self.end()) / WEEK).saturating_sub(1);
        let near = match self.period_seconds().filter(|_| weeks > 0) {
            None => Some(self.start),
            Some(..86_400) => Some(self.start.plus_seconds(weeks * WEEK)),
            Some(_) => {
                let span = jiff::Span::new().try_weeks(weeks as i64).ok()?;
                let later = timestamp::zoned(self.start, zone).datetime().checked_add(span).ok()?;
                zone.to_timestamp(later).ok().map(|instant| Time::from_seconds(instant.as_second()))
            }
        };
        self.starts_from(near, zone).take(1000).find(|start| start.plus_seconds(self.seconds) > time)
    }

    fn starts_from<'a>(&'a self, first: Option<Time>, zone: &'a TimeZone) -> impl Iterator<Item = Time> + 'a {
        std::iter::successors(first, move |start| {
            let days = self.period_seconds()? / 86_400;
            if days == 0 {
                return Some(start.plus_seconds(3600));
            }
            let suits = |day: Weekday| {
                let unwanted =
                    if matches!(day, Weekday::Saturday | Weekday::Sunday) { Flag::Weekday } else { Flag::Weekend };
                !self.flags.contains(&unwanted)
            };
            let later = timestamp::zoned(*start, zone)
                .datetime()
                .series((days as i64).days())
                .skip(1)
                .take(7)
                .find(|time| suits(time.weekday()))?;
            Some(Time::from_seconds(zone.to_timestamp(later).ok()?.as_second()))
        })
    }

    /// An account's reservation is that of the accounts beneath it too.
    pub fn admits(&self, spec: &JobSpec, groups: &[Name], accounts: &crate::accounts::Accounts) -> bool {
        let passes = |list: &[Name], names: &[&str]| {
            let is_named =
                |mark: &str| list.iter().filter_map(|item| item.strip_prefix(mark)).any(|item| names.contains(&item));
            !is_named("-") && (is_named("") || list.iter().all(|item| item.starts_with('-')))
        };
        let lineage: Vec<&str> =
            accounts.lineage(&spec.account).map(|(name, _)| &**name).chain([&*spec.account]).collect();
        passes(&self.users, &[&spec.owner.user])
            && passes(&self.accounts, &lineage)
            && (self.groups.is_empty() || self.groups.iter().any(|group| groups.contains(group)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_occurrence_is_the_one_that_counting_finds() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        for flag in [Flag::Hourly, Flag::Daily, Flag::Weekday, Flag::Weekend, Flag::Weekly, Flag::Maint] {
            let (start, flags) = (Time::from_seconds(1_800_000_000), [flag].into());
            let reservation = Reservation { start, seconds: 1800, flags, ..Reservation::default() };
            for time in (0..40).map(|step| start.plus_seconds(step * step * 20_011)) {
                let counted = reservation.starts(&zone).find(|start| start.plus_seconds(1800) > time);
                assert_eq!(reservation.next_start(time, &zone), counted, "{flag:?} {time:?}");
            }
            reservation.next_start(Time(i64::MAX), &zone);
        }
    }
}
