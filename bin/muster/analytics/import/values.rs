//! Values as other systems print them.

use anyhow::{Context, Result};
use jiff::{
    Timestamp,
    civil::DateTime,
    tz::{AmbiguousOffset, TimeZone},
};
use muster_schemas::{
    job::{Exit, JobState},
    limits,
    text::{Invalid, digits, duration, size},
    time::Time,
};

/// The year 3000.
const LAST_SECOND: i64 = 32_503_680_000;

pub fn is_absent(text: &str) -> bool {
    text.is_empty()
        || (!text.as_bytes()[0].is_ascii_digit()
            && ["none", "unknown", "n/a", "invalid"].iter().any(|word| word.eq_ignore_ascii_case(text)))
}

pub fn epoch(seconds: i64) -> Result<Time> {
    (0..LAST_SECOND)
        .contains(&seconds)
        .then(|| Time::from_seconds(seconds))
        .context("a time is not between 1970 and 3000")
}

/// A time on a clock, and the same an hour later if the clocks went back and it came twice.
#[derive(Clone, Copy)]
pub struct Moment(pub Time, pub Time);

pub fn local(time: DateTime, zone: &TimeZone) -> Result<Moment> {
    let (first, second) = match zone.to_ambiguous_timestamp(time).offset() {
        AmbiguousOffset::Unambiguous { offset } | AmbiguousOffset::Gap { before: offset, .. } => (offset, offset),
        AmbiguousOffset::Fold { before, after } => (before, after),
    };
    let first_seconds = first.to_timestamp(time)?.as_second();
    Ok(Moment(epoch(first_seconds)?, epoch(first_seconds + i64::from(first.seconds() - second.seconds()))?))
}

/// `2027-01-31T09:00:00` and nothing else, which is most of what a large file holds.
fn usual_form(text: &str) -> Option<DateTime> {
    let &[a, b, c, d, b'-', e, f, b'-', g, h, b'T', i, j, b':', k, l, b':', m, n] = text.as_bytes() else {
        return None;
    };
    let pair = |[tens, ones]: [u8; 2]| {
        (tens.is_ascii_digit() && ones.is_ascii_digit()).then(|| ((tens - b'0') * 10 + (ones - b'0')) as i8)
    };
    let year = i16::from(pair([a, b])?) * 100 + i16::from(pair([c, d])?);
    DateTime::new(year, pair([e, f])?, pair([g, h])?, pair([i, j])?, pair([k, l])?, pair([m, n])?, 0).ok()
}

/// ISO 8601, with or without an offset, or seconds since 1970. A date with slashes could be day first or month first.
pub fn moment(text: &str, zone: &TimeZone) -> Result<Option<Moment>> {
    let exact = |seconds| epoch(seconds).map(|time| Some(Moment(time, time)));
    let has_offset = || text.get(16..).is_some_and(|rest| rest.contains(['Z', 'z', '+', '-']));
    match text {
        _ if let Some(time) = usual_form(text) => local(time, zone).map(Some),
        _ if is_absent(text) || text == "0" => Ok(None),
        _ if let Some(seconds) = digits(text) => exact(seconds),
        _ if has_offset()
            && let Ok(time) = text.parse::<Timestamp>() =>
        {
            exact(time.as_second())
        }
        _ if let Ok(time) = text.parse().or_else(|_| text.replace('/', "-").parse()) => local(time, zone).map(Some),
        _ => Err(Invalid::new("time", text)).context("it must be like 2027-01-31T09:00:00, or seconds since 1970"),
    }
}

/// `12`, `1.50K` or `3G`, in powers of 1024. `unit` is what a bare number counts, as a place in [`size::UNITS`].
pub fn scaled(text: &str, unit: usize) -> Result<f64> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let letter = text[number.len()..].get(..1);
    let unit = letter.map_or(Some(unit), |letter| size::UNITS.iter().position(|own| own.eq_ignore_ascii_case(letter)));
    let value = number.parse::<f64>().ok().zip(unit).map(|(number, unit)| number * (1u64 << (10 * unit)) as f64);
    Ok(value.filter(|value| (0.0..4e18).contains(value)).ok_or_else(|| Invalid::new("amount", text))?)
}

pub fn count<T: TryFrom<u64>>(text: &str) -> Result<T> {
    let count = match digits(text) {
        Some(count) => count,
        None if is_absent(text) => 0,
        None => scaled(text, 0)
            .ok()
            .filter(|count| count.fract() == 0.0 || text.ends_with(char::is_alphabetic))
            .ok_or_else(|| Invalid::new("number", text))? as u64,
    };
    Ok(Some(count)
        .filter(|count| *count <= limits::AMOUNT)
        .and_then(|count| count.try_into().ok())
        .ok_or_else(|| Invalid::new("or out-of-range number", text))?)
}

pub fn megabytes(text: &str) -> Result<u64> {
    let megabytes = (scaled(text, 2)? / size::MIB as f64).round() as u64;
    Ok(Some(megabytes)
        .filter(|size| *size <= limits::AMOUNT)
        .ok_or_else(|| Invalid::new("or out-of-range size", text))?)
}

/// `[D-][HH:]MM:SS[.mmm]`. Sums of CPU time are longer than any limit.
pub fn microseconds(text: &str) -> Result<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let (days, clock) = whole.split_once('-').unwrap_or(("0", whole));
    let parts = || {
        let fraction = if fraction.is_empty() {
            0
        } else {
            (digits::<u64>(fraction)? as f64 * 10f64.powi(6 - fraction.len() as i32)).round() as u64
        };
        let clock = if clock.contains(':') { duration::parse_seconds(clock).ok()? } else { None? };
        (u64::from(digits::<u32>(days)?) * 86_400 + clock)
            .checked_mul(1_000_000)
            .filter(|total| *total < 1 << 62)
            .map(|total| total + fraction)
    };
    Ok(parts().ok_or_else(|| Invalid::new("length of time", text))?)
}

/// `CODE:SIGNAL`
pub fn exit(text: &str) -> Result<Exit> {
    let (code, signal) = text.split_once(':').unwrap_or((text, "0"));
    let exit = digits(code).zip(digits(signal)).map(|(code, signal)| Exit { code, signal });
    Ok(exit.ok_or_else(|| Invalid::new("exit code", text))?)
}

/// With the uid after `CANCELLED by`. Slurm's states that Muster does not have become the nearest that it has.
pub fn state(text: &str) -> Result<(JobState, Option<u32>)> {
    let (word, rest) = text.split_once(' ').unwrap_or((text, ""));
    let near = [
        ("BOOT_FAIL", JobState::NodeFail),
        ("RESIZING", JobState::Requeued),
        ("REVOKED", JobState::Cancelled),
        ("OUT_OF_ME", JobState::OutOfMemory),
        ("CONFIGURING", JobState::Running),
        ("REQUEUE_HOLD", JobState::Pending),
    ];
    let word = word.trim_end_matches('+');
    let state = JobState::from_name(word)
        .or_else(|| near.iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|(_, state)| *state));
    Ok((state.ok_or_else(|| Invalid::new("state", text))?, rest.rsplit(' ').next().and_then(digits)))
}
