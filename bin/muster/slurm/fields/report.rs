//! The format of `sacct` and `sstat`: `JobID,JobName%30`, as a ruled table or with delimiters.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};

use super::{Field, Kind, Style, Units, layout::pad, printable};

/// The options that `sacct` and `sstat` have in common.
#[derive(Clone, Default)]
pub struct Presentation {
    pub fields: Vec<String>,
    pub no_header: bool,
    /// With delimiters; and whether one ends each line.
    pub parsable: Option<bool>,
    pub delimiter: Option<String>,
    pub units: Units,
    pub list_fields: bool,
}

pub struct Report<R: 'static> {
    /// Each with its width, negative if it is aligned left.
    columns: Vec<(&'static Field<R>, i32)>,
}

impl<R> Report<R> {
    /// A name may be shortened, and written in any case.
    pub fn parse(names: &str, table: &'static [Field<R>]) -> Result<Self> {
        let mut columns = Vec::new();
        for item in names.split([',', ' ']).filter(|item| !item.is_empty()) {
            let (name, width) = item.split_once('%').unwrap_or((item, ""));
            if name.eq_ignore_ascii_case("all") {
                columns.extend(table.iter().filter(|field| !field.name.is_empty()).map(|field| (field, field.width)));
                continue;
            }
            let begins = |field: &&Field<R>| {
                !name.is_empty() && field.name.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name))
            };
            let field = table.iter().filter(begins).min_by_key(|field| field.name.len() != name.len());
            let field = field.with_context(|| format!("Invalid field requested: \"{name}\""))?;
            columns.push((field, width.parse::<i16>().ok().filter(|width| *width != 0).map_or(field.width, i32::from)));
        }
        Ok(Self { columns })
    }

    /// A federation's ids leave no room for a task or step in the usual width.
    pub fn make_room_for(&mut self, job: muster_schemas::ids::JobId) {
        let columns = self.columns.iter_mut().filter(|(field, width)| field.name == "JobID" && *width == field.width);
        columns.filter(|_| job.site() > 0).for_each(|(_, width)| *width = 22 * width.signum());
    }

    pub fn needs_usage(&self) -> bool {
        self.columns.iter().any(|(field, _)| field.kind == Kind::Usage)
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.columns.iter().map(|(field, _)| field.name)
    }

    pub fn print(&self, rows: impl Iterator<Item = R>, how: &Presentation, style: &Style) -> io::Result<()> {
        let layout: Vec<_> = self.columns.iter().map(|(field, width)| (field.header, *width)).collect();
        print_table(&layout, rows, |row, place| (self.columns[place].0.get)(row, style), how)
    }
}

/// Each column is its header and its width, which is negative if it is aligned left.
pub fn print_table<R>(
    columns: &[(&str, i32)],
    rows: impl Iterator<Item = R>,
    value: impl Fn(&R, usize) -> String,
    how: &Presentation,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    let (mut line, delimiter) = (String::new(), how.delimiter.as_deref().unwrap_or("|"));
    let mut print = |value: &dyn Fn(usize, usize) -> String, is_header: bool| {
        line.clear();
        for (place, (_, width)) in columns.iter().enumerate() {
            let size = width.unsigned_abs() as usize;
            let value = value(place, size);
            let value = printable(&value);
            if let Some(ends_line) = how.parsable {
                line.push_str(&value);
                match delimiter {
                    _ if !ends_line && place + 1 == columns.len() => {}
                    "|" => line.push('|'),
                    _ => line.push_str(delimiter),
                }
                continue;
            }
            match value.chars().count() {
                length if length <= size => pad(&mut line, &value, size, *width > 0),
                _ if is_header => line.extend(value.chars().take(size)),
                _ => line.extend(value.chars().take(size - 1).chain(['+'])),
            }
            line.push(' ');
        }
        line.push('\n');
        out.write_all(line.as_bytes())
    };
    if !how.no_header {
        print(&|place, _| columns[place].0.into(), true)?;
        if how.parsable.is_none() {
            print(&|_, size| "-".repeat(size), true)?;
        }
    }
    for row in rows {
        print(&|place, _| value(&row, place), false)?;
    }
    out.flush()
}
