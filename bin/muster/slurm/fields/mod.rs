//! Columns as rows of a table. One table for each kind of record feeds `-o`, `-O`, `--format` and
//! sorting.

pub mod accounted;
pub mod gres;
pub mod jobs;
pub mod layout;
pub mod nodes;
pub mod report;
pub mod steps;
pub mod stored;
mod usage;

use std::{borrow::Cow, cell::LazyCell, cmp::Ordering};

use jiff::tz::TimeZone;
use muster_schemas::{
    resources::Resources,
    text::{size, timestamp},
    time::Time,
};

pub struct Field<R> {
    pub name: &'static str,
    pub letter: Option<char>,
    pub header: &'static str,
    /// In `sacct`: the default width, negative if the column is aligned left.
    pub width: i32,
    pub get: fn(&R, &Style) -> String,
    /// What it sorts by, if not by its text.
    pub rank: Option<fn(&R, &Style) -> i64>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// It overflows its column, since a cut one would mislead.
    Uncut,
    /// In `sinfo`: it sums up a group of nodes, instead of telling them apart.
    Summary,
    /// In `sinfo`: nodes that differ in it are told apart only with `--exact`.
    Amount,
    /// In `sacct`: it needs the steps' usage.
    Usage,
}

/// A letter of `' '` means none.
pub const fn field<R>(
    name: &'static str,
    letter: char,
    header: &'static str,
    get: fn(&R, &Style) -> String,
) -> Field<R> {
    Field {
        name,
        letter: if letter == ' ' { None } else { Some(letter) },
        header,
        width: 20,
        get,
        rank: None,
        kind: Kind::Plain,
    }
}

/// One of a ruled table.
pub const fn column<R>(name: &'static str, width: i32, get: fn(&R, &Style) -> String) -> Field<R> {
    Field { width, ..field(name, ' ', name, get) }
}

impl<R> Field<R> {
    pub const fn kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub const fn ranked(self, rank: fn(&R, &Style) -> i64) -> Self {
        Self { rank: Some(rank), ..self }
    }
}

/// How values are shown.
pub struct Style {
    pub now: Time,
    pub cluster: String,
    pub units: Units,
    /// File names are shown with their patterns filled in.
    pub expands_patterns: bool,
    zone: LazyCell<TimeZone>,
    /// From `SLURM_TIME_FORMAT`.
    time_format: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Units {
    #[default]
    Fitting,
    Unconverted,
    /// An index of [`size::UNITS`].
    Fixed(usize),
}

impl Style {
    pub fn new(units: Units) -> Self {
        let time_format =
            std::env::var("SLURM_TIME_FORMAT").ok().filter(|format| !format.is_empty() && format != "standard");
        Self {
            now: Time::now(),
            cluster: String::new(),
            units,
            expands_patterns: false,
            zone: LazyCell::new(TimeZone::system),
            time_format,
        }
    }

    pub fn time(&self, time: Time) -> String {
        let Some(format) = self.time_format.as_deref() else { return timestamp::format(time, &self.zone) };
        let zoned = timestamp::zoned(time, &self.zone);
        let days = (zoned.date() - timestamp::zoned(self.now, &self.zone).date()).get_days();
        let format = match days {
            _ if format != "relative" => format,
            0 => "%H:%M:%S",
            -1 => "Ystday %H:%M",
            1 => "Tomorr %H:%M",
            2..=6 => "%a %H:%M",
            -365..=365 => "%-d %b %H:%M",
            _ => "%-d %b %Y",
        };
        zoned.strftime(format).to_string()
    }

    pub fn formatted(&self, time: Time, format: &str) -> String {
        let exact = jiff::Timestamp::from_microsecond(time.0).unwrap_or_default();
        self.zone.to_datetime(exact).strftime(format).to_string()
    }

    pub fn time_or(&self, time: Option<Time>, missing: &str) -> String {
        time.map_or_else(|| missing.into(), |time| self.time(time))
    }

    pub fn in_words(&self, time: Time) -> String {
        timestamp::format_in_words(time, &self.zone)
    }

    /// Memory that was asked for or given.
    pub fn megabytes(&self, megabytes: u64) -> String {
        match self.units {
            Units::Unconverted if megabytes > 0 => format!("{megabytes}M"),
            _ => self.bytes(megabytes.saturating_mul(size::MIB)),
        }
    }

    pub fn bytes(&self, bytes: u64) -> String {
        match self.units {
            Units::Fitting => size::exact(bytes),
            Units::Unconverted => bytes.to_string(),
            Units::Fixed(unit) => size::in_unit(bytes, unit),
        }
    }

    /// `cpu=2,mem=1G,node=1`
    pub fn tres(&self, resources: &Resources, nodes: u32) -> String {
        let memory = Some(resources.memory_mb)
            .filter(|amount| *amount > 0)
            .map(|amount| format!(",mem={}", self.megabytes(amount)));
        format!("cpu={}{},node={nodes}", resources.cpus, memory.unwrap_or_default())
    }
}

/// Three times as fast as `to_string`, which a long listing notices.
pub fn decimal(number: impl itoa::Integer) -> String {
    itoa::Buffer::new().format(number).into()
}

pub fn or_null(text: &str) -> String {
    if text.is_empty() { "(null)" } else { text }.into()
}

/// A job's name may hold anything, and must not forge a row or steer the reader's terminal.
#[inline]
pub fn printable(text: &str) -> Cow<'_, str> {
    match !text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) && text.contains(char::is_control) {
        true => text.replace(|c: char| c.is_whitespace() && c.is_control(), " ").replace(char::is_control, "?").into(),
        false => text.into(),
    }
}

/// Orders runs of digits by their value: `n2` before `n10`.
pub fn natural(left: &str, right: &str) -> Ordering {
    fn runs(text: &str) -> impl Iterator<Item = (usize, &[u8])> {
        let runs = text.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { usize::MAX }, run))
    }
    runs(left).cmp(runs(right))
}
