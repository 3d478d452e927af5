//! The heading and the columns of a report, and its units of time.

use std::io::Write;

use anyhow::{Context, Result};
use itertools::Itertools;
use muster_schemas::{
    api::analytics::{ENERGY, Period},
    text::timestamp,
    time::Time,
};

use super::Request;
use crate::slurm::{
    fields::report::{Presentation, print_table},
    values,
};

#[derive(Clone, Copy)]
pub struct Unit {
    /// With none, only the percentage is shown.
    seconds: Option<u32>,
    has_percentage: bool,
}

impl Default for Unit {
    fn default() -> Self {
        Self { seconds: Some(60), has_percentage: false }
    }
}

impl Unit {
    pub fn parse(text: &str) -> Result<Self> {
        let word = values::keyword(text, "seconds minutes hours percent secper minper hourper");
        let word = word.with_context(|| format!("unknown time format {text}"))?;
        let seconds = [("s", 1), ("m", 60), ("h", 3600)].into_iter().find(|(start, _)| word.starts_with(start));
        Ok(Self { seconds: seconds.map(|(_, seconds)| seconds), has_percentage: word.contains("per") })
    }

    pub fn name(self) -> String {
        let span = self.seconds.map(|seconds| match seconds {
            1 => "Seconds",
            60 => "Minutes",
            _ => "Hours",
        });
        span.into_iter().chain(self.has_percentage.then_some("Percentage of Total")).join("/")
    }

    /// Energy is in joules, whatever the unit.
    pub fn show(self, tres: &str, amount: u64, whole: u64) -> String {
        let percentage = format!("{:.2}%", if whole > 0 { 100.0 * amount as f64 / whole as f64 } else { 0.0 });
        let span = |seconds| {
            if seconds == 1 { amount.to_string() } else { format!("{:.0}", amount as f64 / f64::from(seconds)) }
        };
        match self.seconds {
            _ if tres == ENERGY => amount.to_string(),
            Some(seconds) if self.has_percentage => format!("{}({percentage})", span(seconds)),
            Some(seconds) => span(seconds),
            None => percentage,
        }
    }

    /// That of a column of amounts, unless one is wider.
    pub fn width(self) -> i32 {
        if self.seconds.is_some() && self.has_percentage { 17 } else { 8 }
    }
}

pub struct Column<'a, R> {
    /// What `format=` calls it, with spaces between the names.
    pub names: &'a str,
    pub header: String,
    /// Negative if it is aligned left.
    pub width: i32,
    /// It widens to its longest value, since a cut number would mislead.
    pub grows: bool,
    pub get: Box<dyn Fn(&R) -> String + 'a>,
}

pub fn text<'a, R>(names: &'a str, header: &str, width: i32, get: impl Fn(&R) -> String + 'a) -> Column<'a, R> {
    Column { names, header: header.into(), width, grows: false, get: Box::new(get) }
}

pub fn number<'a, R>(names: &'a str, header: &str, width: i32, get: impl Fn(&R) -> String + 'a) -> Column<'a, R> {
    Column { grows: true, ..text(names, header, width, get) }
}

impl Request<'_> {
    pub fn usage_line(&self) -> String {
        format!("Usage reported in {}{}", self.tres_word(), self.options.unit.name())
    }

    fn tres_word(&self) -> &'static str {
        match self.options.unit.seconds {
            None => "",
            _ if self.options.tres.is_empty() && self.call.tres.first().is_some_and(|tres| &**tres == "cpu") => "CPU ",
            _ => "TRES ",
        }
    }

    /// `title` goes before the period, and `remark` below it.
    pub fn heading(&self, title: &str, with_length: bool, remark: &str) -> String {
        let Period(since, until) = self.call.period;
        let [first, last] = [since, until - 1].map(|second| timestamp::format(Time::from_seconds(second), &self.zone));
        let length = if with_length { format!(" ({} secs)", until - since) } else { String::new() };
        format!("{title} {first} - {last}{length}\n{remark}")
    }

    /// Prints the columns that `format=` names, or else the `usual` ones, and then all of `more`.
    pub fn print<R>(
        &self,
        heading: &str,
        columns: &[Column<R>],
        usual: &str,
        more: &[Column<R>],
        rows: &[R],
    ) -> Result<()> {
        let names = if self.format.is_empty() {
            usual.split(' ').collect_vec()
        } else {
            self.format.iter().map(|name| &**name).collect()
        };
        let find = |item: &str| {
            let (name, width) = item.split_once('%').unwrap_or((item, ""));
            let begins = |own: &&str| own.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
            let known =
                columns.iter().flat_map(|column| column.names.split(' ').filter(begins).map(move |own| (own, column)));
            let (_, column) = known
                .min_by_key(|(own, _)| own.len() != name.len())
                .with_context(|| format!("Unknown field '{name}'"))?;
            anyhow::Ok((column, width.parse::<i16>().ok().filter(|width| *width != 0).map(i32::from)))
        };
        let mut chosen: Vec<_> = names.into_iter().map(find).try_collect()?;
        chosen.extend(more.iter().map(|column| (column, None)));
        let cells =
            rows.iter().map(|row| chosen.iter().map(|(column, _)| (column.get)(row)).collect_vec()).collect_vec();
        let width = |place: usize, column: &Column<R>| {
            cells.iter().filter(|_| column.grows).map(|row| row[place].len() as i32).fold(column.width, i32::max)
        };
        let layout = chosen
            .iter()
            .enumerate()
            .map(|(place, (column, asked))| (&*column.header, asked.unwrap_or_else(|| width(place, column))));
        let how =
            Presentation { no_header: self.options.how.no_header || self.is_continued, ..self.options.how.clone() };
        if !how.no_header {
            writeln!(std::io::stdout(), "{rule}\n{heading}\n{rule}", rule = "-".repeat(80))?;
        }
        Ok(print_table(&layout.collect_vec(), cells.iter(), |row, place| row[place].clone(), &how)?)
    }
}
