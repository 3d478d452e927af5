//! The formats of `squeue` and `sinfo`: `%.9P %j` and `Partition:.9,Name`.

use std::io::{self, Write};

use anyhow::{Context, Result};
use muster_schemas::text::digits;

use super::{Field, Kind, Style, natural, printable};

const MAX_WIDTH: usize = 100_000;
const NAMED_WIDTH: usize = 20;

pub struct Column<R: 'static> {
    pub field: &'static Field<R>,
    /// Zero: as long as the value.
    width: usize,
    /// `%#P`: as wide as the widest.
    fits_all: bool,
    right: bool,
    suffix: String,
}

pub struct Layout<R: 'static> {
    prefix: String,
    pub columns: Vec<Column<R>>,
}

/// How the user has asked for columns.
#[derive(Clone)]
pub enum Format {
    Letters(String),
    Names(String),
}

/// Splits `.12rest` into its alignment, its width and the rest.
fn size_of(text: &str) -> (bool, Option<usize>, &str) {
    let (right, text) = text.strip_prefix('.').map_or((false, text.trim_start_matches('-')), |rest| (true, rest));
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit());
    (right, digits::<usize>(&text[..text.len() - rest.len()]).map(|width| width.min(MAX_WIDTH)), rest)
}

fn find<R>(table: &'static [Field<R>], name: &str) -> Result<&'static Field<R>> {
    let mut letters = name.chars();
    let letter = letters.next().filter(|_| letters.next().is_none());
    let is_meant = |field: &&Field<R>| {
        if letter.is_some() { field.letter == letter } else { field.name.eq_ignore_ascii_case(name) }
    };
    table.iter().find(is_meant).with_context(|| format!("Invalid job format specification: {name}"))
}

impl<R> Layout<R> {
    pub fn parse(format: &Format, table: &'static [Field<R>]) -> Result<Self> {
        let mut layout = Self { prefix: String::new(), columns: Vec::new() };
        match format {
            Format::Letters(text) if text == "%all" => {
                let column = |field| Column { field, width: 0, fits_all: false, right: false, suffix: "|".into() };
                layout.columns.extend(table.iter().filter(|field| field.letter.is_some()).map(column));
                layout.columns.last_mut().into_iter().for_each(|last| last.suffix.clear());
            }
            Format::Letters(text) => {
                let mut pieces = text.split('%');
                layout.prefix = pieces.next().unwrap_or_default().into();
                while let Some(piece) = pieces.next() {
                    if piece.is_empty() {
                        let literal = layout.columns.last_mut().map_or(&mut layout.prefix, |column| &mut column.suffix);
                        literal.extend(["%", pieces.next().unwrap_or_default()]);
                        continue;
                    }
                    let (right, width, rest) = size_of(piece);
                    let (fits_all, rest) = rest.strip_prefix('#').map_or((false, rest), |rest| (true, rest));
                    let (letter, suffix) = rest.split_at(rest.ceil_char_boundary(1));
                    layout.columns.push(Column {
                        field: find(table, letter)?,
                        width: width.unwrap_or(0),
                        fits_all,
                        right,
                        suffix: suffix.into(),
                    });
                }
            }
            Format::Names(text) => {
                for item in text.split(',').filter(|item| !item.is_empty()) {
                    let (name, size) = item.split_once(':').map_or((item, None), |(name, size)| (name, Some(size)));
                    let (right, width, suffix) = size.map_or((false, Some(NAMED_WIDTH), ""), size_of);
                    layout.columns.push(Column {
                        field: find(table, name.trim())?,
                        width: width.unwrap_or(0),
                        fits_all: false,
                        right,
                        suffix: suffix.into(),
                    });
                }
            }
        }
        Ok(layout)
    }

    pub fn print(&self, out: &mut impl Write, rows: &[R], style: &Style, with_header: bool) -> io::Result<()> {
        let width = |column: &Column<R>| match column.fits_all {
            true => rows
                .iter()
                .map(|row| (column.field.get)(row, style).chars().count())
                .fold(column.field.header.len(), usize::max),
            false => column.width,
        };
        let widths: Vec<usize> = self.columns.iter().map(width).collect();
        let mut line = String::new();
        for row in with_header.then_some(None).into_iter().chain(rows.iter().map(Some)) {
            line.clone_from(&self.prefix);
            for (column, width) in self.columns.iter().zip(&widths) {
                let value = row.map_or_else(|| column.field.header.into(), |row| (column.field.get)(row, style));
                let is_cut = *width > 0 && (row.is_none() || column.field.kind != Kind::Uncut);
                let value = printable(&value);
                let end = value.char_indices().nth(*width).filter(|_| is_cut).map_or(value.len(), |(end, _)| end);
                pad(&mut line, &value[..end], *width, column.right);
                line.push_str(&column.suffix);
            }
            line.push('\n');
            out.write_all(line.as_bytes())?;
        }
        Ok(())
    }
}

pub fn pad(line: &mut String, text: &str, width: usize, right: bool) {
    let spaces = std::iter::repeat_n(' ', width.saturating_sub(text.chars().count()));
    if right {
        line.extend(spaces);
        line.push_str(text);
    } else {
        line.push_str(text);
        line.extend(spaces);
    }
}

/// Sorts by a list such as `P,t,-p`. Equal rows keep their order.
pub fn sort<R>(rows: &mut Vec<R>, keys: &str, table: &'static [Field<R>], style: &Style) -> Result<()> {
    let mut columns = Vec::new();
    for key in keys.split(',').filter(|key| !key.is_empty()) {
        let field = find(table, key.trim_start_matches(['+', '-', '#']))
            .ok()
            .with_context(|| format!("Invalid sort specification: {key}"))?;
        let value =
            |row| field.rank.map_or_else(|| (0, (field.get)(row, style)), |rank| (rank(row, style), String::new()));
        columns.push((key.starts_with('-'), rows.iter().map(value).collect::<Vec<_>>()));
    }
    let mut order: Vec<usize> = (0..rows.len()).collect();
    order.sort_by(|left, right| {
        let orders = columns.iter().map(|(is_reversed, values)| {
            let (left, right) =
                if *is_reversed { (&values[*right], &values[*left]) } else { (&values[*left], &values[*right]) };
            if left.1 == right.1 { left.0.cmp(&right.0) } else { natural(&left.1, &right.1) }
        });
        orders.into_iter().find(|order| order.is_ne()).unwrap_or(std::cmp::Ordering::Equal)
    });
    let mut unsorted: Vec<Option<R>> = rows.drain(..).map(Some).collect();
    rows.extend(order.into_iter().filter_map(|place| unsorted[place].take()));
    Ok(())
}

/// The names of a table's fields, four to a line.
pub fn list_names<R>(table: &[Field<R>]) -> Result<u8> {
    let names: Vec<&str> = table.iter().map(|field| field.name).filter(|name| !name.is_empty()).collect();
    for line in names.chunks(4) {
        writeln!(io::stdout(), "{}", line.iter().fold(String::new(), |line, name| format!("{line}{name:<20}")))?;
    }
    Ok(0)
}
