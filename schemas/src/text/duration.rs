//! Spans of time: `minutes`, `minutes:seconds`, `hours:minutes:seconds` and `days-hours[:minutes[:seconds]]`.

use super::{Invalid, digits};
use crate::{limits, time::TimeLimit};

pub fn parse_seconds(text: &str) -> Result<u64, Invalid> {
    let parse = || {
        let (days, clock) = match text.split_once('-') {
            Some((days, clock)) => (Some(digits::<u32>(days)?), clock),
            None => (None, text),
        };
        let units: &[u64] = match (days, 1 + clock.bytes().filter(|byte| *byte == b':').count()) {
            (Some(_), 1..=3) | (None, 3) => &[3600, 60, 1],
            (None, 1..=2) => &[60, 1],
            _ => return None,
        };
        let parts = clock.split([':']).zip(units);
        let clock = parts.map(|(part, unit)| Some(u64::from(digits::<u32>(part)?) * unit)).sum::<Option<u64>>()?;
        Some(u64::from(days.unwrap_or(0)) * 86_400 + clock)
    };
    parse().filter(|seconds| *seconds <= limits::TIME_LIMIT_SECONDS).ok_or_else(|| Invalid::new("time", text))
}

/// Slurm's limits are whole minutes, rounded up, and zero means none.
pub fn parse_limit(text: &str) -> Result<TimeLimit, Invalid> {
    if ["unlimited", "infinite", "-1"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(TimeLimit::Unlimited);
    }
    Ok(match parse_seconds(text)? {
        0 => TimeLimit::Unlimited,
        seconds => TimeLimit::Seconds(seconds.next_multiple_of(60)),
    })
}

/// `[D-]HH:MM:SS`
pub fn long(seconds: u64) -> String {
    let (hours, minutes, rest) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    match seconds / 86_400 {
        0 => format!("{hours:02}:{minutes:02}:{rest:02}"),
        days => format!("{days}-{hours:02}:{minutes:02}:{rest:02}"),
    }
}

/// `[[D-]H:]M:SS`
pub fn short(seconds: u64) -> String {
    match seconds {
        0..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => long(seconds),
    }
}

/// CPU time: `MM:SS.mmm` below an hour.
pub fn precise(microseconds: u64) -> String {
    let seconds = microseconds / 1_000_000;
    match microseconds {
        1..3_600_000_000 => {
            format!("{:02}:{:02}.{:03}", seconds / 60, seconds % 60, microseconds / 1000 % 1000)
        }
        _ => long(seconds),
    }
}

pub fn limit(limit: TimeLimit, format: fn(u64) -> String) -> String {
    limit.seconds().map_or_else(|| "UNLIMITED".into(), format)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_read() {
        let cases = [("5", 300), ("5:30", 330), ("1:02:03", 3723), ("1-2", 93_600), ("0-0:5", 300)];
        for (text, seconds) in cases {
            assert_eq!(parse_seconds(text), Ok(seconds), "{text}");
        }
        assert_eq!(parse_limit("0:01"), Ok(TimeLimit::Seconds(60)));
        assert_eq!(parse_limit("0"), Ok(TimeLimit::Unlimited));
        for text in ["", "x", "1:2:3:4", "1-", "-5", "+5", "1.5", "99999999-0"] {
            assert!(parse_limit(text).is_err(), "{text}");
        }
    }

    #[test]
    fn spans_print_as_slurm_prints_them() {
        assert_eq!([short(3), short(3723), short(93_600)], ["0:03", "1:02:03", "1-02:00:00"]);
        assert_eq!([precise(0), precise(12_345), precise(3_600_000_000)], ["00:00:00", "00:00.012", "01:00:00"]);
    }
}
