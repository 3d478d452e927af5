//! When a recurring job is due: cron's five fields, or a word such as `@daily`.

use std::str::FromStr;

use jiff::{ToSpan, tz::TimeZone};
use serde::{Deserialize, Serialize};

use super::{Invalid, digits, timestamp};
use crate::time::Time;

const WORDS: [(&str, &str); 10] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
    ("@elevenses", "0 11 * * *"),
    ("@fika", "0 15 * * *"),
    ("@teatime", "0 16 * * *"),
];
/// The longest wait for a 29th of February.
const SEARCHED_DAYS: usize = 8 * 366;

/// Each field has a bit for each of its values.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recurrence {
    pub text: String,
    minutes: u64,
    hours: u64,
    days: u64,
    months: u64,
    weekdays: u64,
    /// Both the day and the weekday are restricted, and as in cron one of them is enough.
    either_day: bool,
}

fn field(text: &str, lowest: u8, highest: u8, names: &str) -> Option<u64> {
    let value = |word: &str| {
        let named = names.split_whitespace().position(|name| name.eq_ignore_ascii_case(word));
        digits(word).or(named.map(|place| lowest + place as u8)).filter(|value| (lowest..=highest).contains(value))
    };
    text.split(',').try_fold(0, |bits, item| {
        let (range, step) = item.split_once('/').unwrap_or((item, "1"));
        let (first, last) = match range.split_once('-') {
            _ if range == "*" => (lowest, highest),
            Some((first, last)) => (value(first)?, value(last)?),
            None => (value(range)?, if range == item { value(range)? } else { highest }),
        };
        let step = digits(step).filter(|step| *step > 0 && first <= last)?;
        Some((first..=last).step_by(step).fold(bits, |bits, value| bits | 1 << value))
    })
}

impl FromStr for Recurrence {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let fields = WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map_or(text, |(_, fields)| fields);
        let parse = || {
            let [minutes, hours, days, months, weekdays] = fields.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            let week = field(weekdays, 0, 7, "sun mon tue wed thu fri sat")?;
            Some(Self {
                text: text.into(),
                minutes: field(minutes, 0, 59, "")?,
                hours: field(hours, 0, 23, "")?,
                days: field(days, 1, 31, "")?,
                months: field(months, 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec")?,
                weekdays: week | week >> 7,
                either_day: !days.starts_with('*') && !weekdays.starts_with('*'),
            })
        };
        let ever_comes = |recurrence: &Self| recurrence.next_after(Time::default(), &TimeZone::UTC).is_some();
        parse().filter(ever_comes).ok_or_else(|| Invalid::new("cron time", text))
    }
}

impl Recurrence {
    pub fn next_after(&self, time: Time, zone: &TimeZone) -> Option<Time> {
        let has = |bits: u64, value: i8| bits >> value & 1 == 1;
        let dates = timestamp::zoned(time, zone).date().series(1.day()).take(SEARCHED_DAYS).filter(|date| {
            let (day, weekday) =
                (has(self.days, date.day()), has(self.weekdays, date.weekday().to_sunday_zero_offset()));
            has(self.months, date.month()) && if self.either_day { day || weekday } else { day && weekday }
        });
        let (hours, minutes) =
            ((0..24).filter(|hour| has(self.hours, *hour)), (0..60).filter(|at| has(self.minutes, *at)));
        itertools::iproduct!(dates, hours, minutes)
            .filter_map(|(date, hour, minute)| zone.to_timestamp(date.at(hour, minute, 0, 0)).ok())
            .map(|instant| Time::from_seconds(instant.as_second()))
            .find(|due| *due > time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_time_follows_the_fields() {
        let saturday = Time::from_seconds(1_798_896_555);
        for (text, next) in [
            ("* * * * *", "2027-01-02T13:30:00"),
            ("1-5,30 8-17/2 * * wed", "2027-01-06T08:01:00"),
            ("0 0 29 feb *", "2028-02-29T00:00:00"),
            ("0 0 20 * 7", "2027-01-03T00:00:00"),
            ("@teatime", "2027-01-02T16:00:00"),
        ] {
            let due = text.parse::<Recurrence>().unwrap().next_after(saturday, &TimeZone::UTC).unwrap();
            assert_eq!(timestamp::format(due, &TimeZone::UTC), next, "{text}");
        }
        for bad in ["* * * *", "60 * * * *", "0 0 31 2 *", "*/0 * * * *", "5-1 * * * *", "@never"] {
            assert!(bad.parse::<Recurrence>().is_err(), "{bad}");
        }
    }
}
