//! `muster sql`: asks, and prints the answer as a table, CSV or JSON, or writes it as Parquet.

use std::{
    borrow::Cow,
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use anyhow::{Result, anyhow, ensure};
use itertools::Itertools;
use muster::locate;
use muster_schemas::{
    api::analytics::{Kind, Sql, Table},
    sheet::{Cell, Cells, Sheet},
    text::saved_text,
};

use super::{across, deliver, patiently};
use crate::slurm::fields::{layout::pad, printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// One SELECT, in DuckDB's dialect; `-` reads it from standard input
    #[arg(allow_hyphen_values = true)]
    query: String,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct Output {
    /// The default goes by the name of the output file, or else is a table
    #[arg(short, long, ignore_case = true, group = "form")]
    format: Option<Format>,
    /// The same as --format csv
    #[arg(long, group = "form")]
    csv: bool,
    /// The same as --format json
    #[arg(long, group = "form")]
    json: bool,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Stop the query after so many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=i64::from(Sql::MAX_SECONDS)))]
    timeout: u32,
    /// Ask each of these sites, or all; the rows follow each other, after a column `cluster`
    #[arg(short = 'M', long, value_name = "NAMES")]
    clusters: Option<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    /// For spreadsheets: text that would be taken for a formula gets a ' before it
    Csv,
    /// For programs: all text as it is
    RawCsv,
    /// A list of objects
    Json,
    Parquet,
}

pub fn run(Arguments { query, output }: Arguments) -> Result<()> {
    let query = if query == "-" { saved_text(&muster_host::config::read_up_to(io::stdin(), 1 << 20)?) } else { query };
    ensure!(!query.trim().is_empty(), "the query is empty");
    output.show(query)
}

impl Output {
    fn format(&self) -> Result<Format> {
        let by_flag = self.csv.then_some(Format::Csv).or(self.json.then_some(Format::Json));
        let ending = self.output.as_ref().and_then(|path| path.extension()).map(|ending| ending.to_string_lossy());
        match (self.format.or(by_flag), ending.filter(|ending| !ending.eq_ignore_ascii_case("txt"))) {
            (None, Some(ending)) => clap::ValueEnum::from_str(&ending, true).map_err(|_| {
                anyhow!("no format goes with .{ending}: use .csv, .json, .parquet or .txt, or give --format")
            }),
            (format, _) => Ok(format.unwrap_or(Format::Table)),
        }
    }

    pub fn is_for_reading(&self) -> bool {
        self.output.is_none() && self.format().is_ok_and(|format| format == Format::Table)
    }

    pub fn show(&self, query: String) -> Result<()> {
        let (format, zone) = (self.format()?, jiff::tz::TimeZone::system());
        let as_parquet = format == Format::Parquet;
        ensure!(
            !as_parquet || self.output.is_some() || !io::stdout().is_terminal(),
            "Parquet is not for a terminal: name a file with -o"
        );
        // A zone that has no name is known at least by its present offset.
        let hours = || -zone.to_offset(jiff::Timestamp::now()).seconds() / 3600;
        let zone = zone.iana_name().map_or_else(|| format!("Etc/GMT{:+}", hours()), String::from);
        let (mut client, call) = (locate::connect()?, Sql { query, zone, seconds: self.timeout, as_parquet });
        let table = match self.clusters.as_ref().map(|names| across::ask(&mut client, names, &call)).transpose()? {
            None => patiently(&mut client, &call, "asking")?,
            Some(tables) if as_parquet => return across::write_dataset(self.output.as_deref(), &tables),
            Some(tables) => across::stacked(tables)?,
        };
        deliver(self.output.as_deref(), |out| match &table {
            Table::Parquet(bytes) => out.write_all(bytes),
            Table::Rows(sheet, kinds) if format == Format::Table => print_table(out, sheet, kinds),
            Table::Rows(sheet, kinds) if format == Format::Json => print_json(out, sheet, kinds),
            Table::Rows(sheet, kinds) => print_csv(out, sheet, kinds, format == Format::Csv),
        })
    }
}

fn each_row<'a>(sheet: &'a Sheet, mut visit: impl FnMut(&[Cell<'a>]) -> io::Result<()>) -> io::Result<()> {
    let (mut cells, mut row) = (Cells(&sheet.cells), Vec::new());
    while !cells.is_empty() && !sheet.columns.is_empty() {
        row.clear();
        sheet.columns.iter().try_for_each(|_| cells.read().map(|cell| row.push(cell))).map_err(io::Error::other)?;
        visit(&row)?;
    }
    Ok(())
}

fn heading(sheet: &Sheet) -> Vec<Cell<'_>> {
    sheet.columns.iter().map(|name| Cell::Text(name.into())).collect()
}

fn print_table(out: &mut dyn Write, sheet: &Sheet, kinds: &[Kind]) -> io::Result<()> {
    /// A longer value runs over, and does not widen every row.
    const WIDEST: usize = 80;
    let mut widths = vec![0; kinds.len()];
    let mut widen = |row: &[Cell]| {
        widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.text().chars().count().clamp(*width, WIDEST))
    };
    widen(&heading(sheet));
    each_row(sheet, |row| {
        widen(row);
        Ok(())
    })?;
    let mut print = |row: &[Cell]| {
        let mut line = String::new();
        for ((cell, kind), width) in row.iter().zip(kinds).zip(&widths) {
            pad(&mut line, &printable(cell.text()), *width, *kind == Kind::Number);
            line += "  ";
        }
        writeln!(out, "{}", line.trim_end())
    };
    print(&heading(sheet))?;
    print(&widths.iter().map(|width| Cell::Text("-".repeat(*width).into())).collect_vec())?;
    each_row(sheet, print)
}

fn csv_field(text: &str, is_guarded: bool) -> Cow<'_, str> {
    let is_formula =
        is_guarded && (text.trim_start().starts_with(['=', '+', '-', '@']) || text.starts_with(['\t', '\r']));
    // A spreadsheet in another language splits at the semicolon.
    match is_formula || text.contains([',', ';', '\t', '"', '\n', '\r']) {
        true => format!("\"{}{}\"", if is_formula { "'" } else { "" }, text.replace('"', "\"\"")).into(),
        false => text.into(),
    }
}

fn print_csv(out: &mut dyn Write, sheet: &Sheet, kinds: &[Kind], is_guarded: bool) -> io::Result<()> {
    writeln!(out, "{}", sheet.columns.iter().map(|name| csv_field(name, is_guarded)).format(","))?;
    each_row(sheet, |row| {
        let fields =
            row.iter().zip(kinds).map(|(cell, kind)| csv_field(cell.text(), is_guarded && *kind == Kind::Text));
        writeln!(out, "{}", fields.format(","))
    })
}

fn print_json(out: &mut dyn Write, sheet: &Sheet, kinds: &[Kind]) -> io::Result<()> {
    let (names, mut before): (Vec<String>, _) = (sheet.columns.iter().map(serde_json::to_string).try_collect()?, "");
    out.write_all(b"[")?;
    each_row(sheet, |row| {
        write!(out, "{}\n  {{", std::mem::replace(&mut before, ","))?;
        for (place, ((name, cell), kind)) in names.iter().zip(row).zip(kinds).enumerate() {
            write!(out, "{}{name}: ", if place > 0 { ", " } else { "" })?;
            match (cell, kind) {
                (Cell::Text(text), Kind::Text) => serde_json::to_writer(&mut *out, text)?,
                // DuckDB's JSON may hold `NaN`, and then is none.
                (Cell::Text(text), Kind::Nested) if serde_json::from_str::<serde::de::IgnoredAny>(text).is_err() => {
                    serde_json::to_writer(&mut *out, text)?
                }
                // JSON has no word for `inf` or `nan`.
                (Cell::Text(text), _) if !text.ends_with(['f', 'n']) => out.write_all(text.as_bytes())?,
                _ => out.write_all(b"null")?,
            }
        }
        out.write_all(b"}")
    })?;
    out.write_all(if before.is_empty() { b"]\n" } else { b"\n]\n" })
}
