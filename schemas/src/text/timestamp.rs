//! Dates and times of day, as `--begin` and `sacct -S` take them.

use jiff::{
    Span, Timestamp, ZonedDateTime,
    civil::{Date, Time as Clock},
    tz::TimeZone,
};

use super::{Invalid, digits};
use crate::time::Time;

/// Which day a bare time of day falls on.
#[derive(Clone, Copy, PartialEq)]
pub enum Lean {
    Today,
    /// Tomorrow, if today's has passed.
    Future,
}

pub fn zoned(time: Time, zone: &TimeZone) -> ZonedDateTime {
    Timestamp::from_second(time.seconds()).unwrap_or(Timestamp::MAX).to_zoned_datetime(zone.clone())
}

/// `2027-01-02T09:02:43`
pub fn format(time: Time, zone: &TimeZone) -> String {
    zoned(time, zone).datetime().to_string()
}

/// `Sat Jan 02 09:02:43 2027`
pub fn format_in_words(time: Time, zone: &TimeZone) -> String {
    zoned(time, zone).strftime("%a %b %d %H:%M:%S %Y").to_string()
}

pub fn parse(text: &str, now: &ZonedDateTime, lean: Lean) -> Result<Time, Invalid> {
    let lower = text.trim().to_ascii_lowercase();
    let seconds = match lower.strip_prefix("now") {
        Some(offset) => parse_offset(offset).map(|offset| now.timestamp().as_second() + offset),
        None => parse_absolute(&lower, now, lean).map(|time| time.timestamp().as_second()),
    };
    seconds.map(Time::from_seconds).ok_or_else(|| Invalid::new("date or time", text))
}

fn parse_offset(text: &str) -> Option<i64> {
    let (sign, rest) = match text.split_at_checked(1) {
        Some(("+", rest)) => (1, rest),
        Some(("-", rest)) => (-1, rest),
        _ => return text.is_empty().then_some(0),
    };
    let unit = rest.trim_start_matches(|c: char| c.is_ascii_digit());
    let count: u32 = digits(&rest[..rest.len() - unit.len()])?;
    let unit = match unit.trim().trim_end_matches('s') {
        "" | "second" => 1,
        "minute" => 60,
        "hour" => 3600,
        "day" => 86_400,
        "week" => 7 * 86_400,
        _ => return None,
    };
    Some(sign * i64::from(count) * unit)
}

fn parse_absolute(text: &str, now: &ZonedDateTime, lean: Lean) -> Option<ZonedDateTime> {
    let at = |date: Date, clock| date.to_datetime(clock).to_zoned_datetime(now.time_zone().clone()).ok();
    if let Some(clock) = parse_clock(text) {
        let today = at(now.date(), clock)?;
        let passed = lean == Lean::Future && today < *now;
        return if passed { today.checked_add(Span::new().days(1)).ok() } else { Some(today) };
    }
    if let Some(date) = parse_date(text, now, lean) {
        return at(date, Clock::midnight());
    }
    text.match_indices(['t', ' ', '-'])
        .take(8)
        .find_map(|(index, _)| at(parse_date(&text[..index], now, lean)?, parse_clock(&text[index + 1..])?))
}

fn parse_clock(text: &str) -> Option<Clock> {
    let named = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
    if let Some((_, hour)) = named.iter().find(|(name, _)| *name == text) {
        return Clock::new(*hour, 0, 0, 0).ok();
    }
    let (clock, afternoon) = match (text.strip_suffix("am"), text.strip_suffix("pm")) {
        (Some(clock), _) => (clock, Some(0)),
        (_, Some(clock)) => (clock, Some(12)),
        _ => (text, None),
    };
    let parts: Vec<i8> = clock.trim().split(':').map(digits).collect::<Option<_>>()?;
    let (hour, minute, second) = match parts[..] {
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    Clock::new(afternoon.map_or(hour, |shift| hour % 12 + shift), minute, second, 0).ok()
}

/// `YYYY-MM-DD`, or month first as the Slurm manual has it: `MM/DD[/YY]`, `MM.DD[.YY]`, `MMDD[YY]`.
fn parse_date(text: &str, now: &ZonedDateTime, lean: Lean) -> Option<Date> {
    match text {
        "today" => return Some(now.date()),
        "tomorrow" => return now.date().tomorrow().ok(),
        _ => {}
    }
    let parts: Vec<&str> = match text.len() {
        4 | 6 if digits::<u32>(text).is_some() => (0..text.len()).step_by(2).map(|i| &text[i..i + 2]).collect(),
        _ => text.split(['-', '/', '.']).collect(),
    };
    let date = |year, month, day| Date::new(year, digits(month)?, digits(day)?).ok();
    match parts[..] {
        [year, month, day] if year.len() == 4 => date(digits(year)?, month, day),
        [month, day, year] if year.len() == 2 && !text.contains('-') => date(2000 + digits::<i16>(year)?, month, day),
        [month, day] => match (date(now.year(), month, day)?, lean) {
            (past, Lean::Future) if past < now.date() => date(now.year() + 1, month, day),
            (future, Lean::Today) if future > now.date() => date(now.year() - 1, month, day),
            (this_year, _) => Some(this_year),
        },
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        let now = jiff::civil::date(2027, 1, 2).at(10, 0, 0, 0).to_zoned_datetime(TimeZone::UTC).unwrap();
        let read = |text, lean| parse(text, &now, lean).map(|time| format(time, &TimeZone::UTC));
        for (text, lean, expected) in [
            ("now", Lean::Today, "2027-01-02T10:00:00"),
            ("now+1hour", Lean::Future, "2027-01-02T11:00:00"),
            ("NOW-2days", Lean::Today, "2026-12-31T10:00:00"),
            ("2026-12-31T09:00", Lean::Today, "2026-12-31T09:00:00"),
            ("2026-12-31 09:00:05", Lean::Today, "2026-12-31T09:00:05"),
            ("12/31-09:00", Lean::Today, "2026-12-31T09:00:00"),
            ("010327", Lean::Today, "2027-01-03T00:00:00"),
            ("09:00", Lean::Today, "2027-01-02T09:00:00"),
            ("09:00", Lean::Future, "2027-01-03T09:00:00"),
            ("4:30 PM", Lean::Future, "2027-01-02T16:30:00"),
            ("tomorrow", Lean::Future, "2027-01-03T00:00:00"),
        ] {
            assert_eq!(read(text, lean).as_deref(), Ok(expected), "{text}");
        }
        for text in ["", "x", "now+", "now+1eon", "2027-13-01", "25:00", "01/02/2024"] {
            assert!(read(text, Lean::Today).is_err(), "{text}");
        }
    }
}
