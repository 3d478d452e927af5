//! The tables, full lists and JSON in which PBS's commands print objects.

use std::io::{self, Write};

use itertools::Itertools;
use muster_schemas::{pbs, time::Time};
use serde_json::{Map, Value, json};

use super::attributes::Object;
use crate::slurm::fields::{layout::pad, printable};

const LINE: usize = 79;

/// A width below zero is that of a column that is aligned left.
pub struct Column(pub &'static str, pub i32, pub fn(&Object) -> String);

fn cell(line: &mut String, text: &str, width: i32) {
    let (text, size) = (printable(text), width.unsigned_abs() as usize);
    let cut = (text.chars().count() > size).then(|| text.chars().take(size - 1).chain(['*']).collect::<String>());
    pad(line, cut.as_deref().unwrap_or(&text), size, width > 0);
}

pub fn header(columns: &[Column]) -> String {
    let titles =
        columns.iter().map(|Column(title, width, _)| format!("{title:<0$}", width.unsigned_abs() as usize)).join(" ");
    format!(
        "{}\n{}",
        titles.trim_end(),
        columns.iter().map(|column| "-".repeat(column.1.unsigned_abs() as usize)).join(" ")
    )
}

pub fn row(columns: &[Column], object: &Object) -> String {
    let mut line = String::new();
    for Column(_, width, get) in columns {
        cell(&mut line, &get(object), *width);
        line.push(' ');
    }
    line.trim_end().into()
}

/// `heading` comes before each name.
pub fn full(out: &mut impl Write, heading: &str, objects: &[Object], indent: usize, wraps: bool) -> io::Result<()> {
    for Object { name, attributes } in objects {
        writeln!(out, "{heading}{name}")?;
        for (name, value) in attributes {
            let line = format!("{:indent$}{name} = {}", "", printable(value));
            let (first, rest) = line
                .split_at(line.char_indices().nth(LINE - 1).filter(|_| wraps).map_or(line.len(), |(place, _)| place));
            writeln!(out, "{first}")?;
            rest.chars()
                .chunks(LINE - 9)
                .into_iter()
                .try_for_each(|piece| writeln!(out, "\t{}", piece.collect::<String>()))?;
        }
        writeln!(out)?;
    }
    Ok(())
}

fn to_json(object: &Object) -> Value {
    let mut all = Map::new();
    for (name, text) in &object.attributes {
        let number = text
            .parse::<i64>()
            .ok()
            .filter(|_| !["Job_Name", "Account_Name", "queue", "project", "comment"].contains(&&**name));
        let value = match name.as_str() {
            "Variable_List" => Value::Object(
                text.split(',')
                    .filter_map(|pair| pair.split_once('='))
                    .map(|(name, value)| (name.into(), value.into()))
                    .collect(),
            ),
            "jobs" => text.split(", ").filter_map(|slot| slot.split('/').next()).dedup().collect(),
            _ => number.map_or_else(|| text.as_str().into(), Value::from),
        };
        match name.split_once('.') {
            Some((list, member)) => all.entry(list).or_insert(json!({}))[member] = value,
            None => _ = all.insert(name.clone(), value),
        }
    }
    all.into()
}

pub fn json(out: &mut impl Write, server: &str, key: &str, objects: &[Object]) -> io::Result<()> {
    let now = Time::now().seconds();
    write!(
        out,
        "{{\n    \"timestamp\":{now},\n    \"pbs_version\":\"{}\",\n    \"pbs_server\":{}",
        pbs::VERSION,
        json!(server)
    )?;
    for (place, object) in objects.iter().enumerate() {
        let opening = if place == 0 { format!(",\n    \"{key}\":{{") } else { ",".into() };
        write!(out, "{opening}\n        {}:{}", json!(object.name), to_json(object))?;
    }
    writeln!(out, "{}\n}}", if objects.is_empty() { "" } else { "\n    }" })
}
