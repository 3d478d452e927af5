//! `--json` and `--yaml`, in the shapes of Slurm's data_parser v0.0.45. A key for which Muster has nothing is left out.

mod accounted;
mod jobs;
mod nodes;

use std::io::{BufWriter, Write};

use anyhow::Result;
use muster::users;
use muster_schemas::{
    SLURM_VERSION,
    job::Exit,
    time::{Time, TimeLimit},
};
use serde_json::{Value, json};

pub use self::{
    accounted::accounted,
    jobs::{job, step},
    nodes::{group, node, partition},
};

#[derive(Clone, Copy)]
pub enum Notation {
    Json,
    Yaml,
}

impl Notation {
    /// Flags after a `+` only choose among forms that mean the same.
    pub fn by(self, parser: &str) -> Result<Self> {
        let version = parser.split('+').next().unwrap_or_default().trim_start_matches("data_parser/");
        anyhow::ensure!(["", "latest", "v0.0.45"].contains(&version), "the only data_parser is v0.0.45");
        Ok(self)
    }
}

fn yaml(value: Value) -> Result<String> {
    Ok(serde_saphyr::to_string_with_options(&value, serde_saphyr::ser_options! { quote_all: true })?)
}

fn meta(cluster: &str) -> Value {
    let version: Vec<&str> = SLURM_VERSION.split('.').collect();
    json!({
        "plugin": {"data_parser": "data_parser/v0.0.45", "accounting_storage": "accounting_storage/slurmdbd"},
        "client": {"user": users::name_of(users::me())},
        "command": std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
        "slurm": {
            "version": {"major": version[0], "minor": version[1], "micro": version[2]},
            "release": SLURM_VERSION,
            "cluster": cluster,
        },
    })
}

/// The sites that are left out.
fn errors() -> Value {
    muster::failure::gaps().iter().map(|gap| json!({"description": gap, "error": gap, "error_number": 1})).collect()
}

pub fn print_object(notation: Notation, cluster: &str, key: &str, object: Value) -> Result<u8> {
    let whole = json!({key: object, "meta": meta(cluster), "errors": [], "warnings": []});
    match notation {
        Notation::Json => writeln!(std::io::stdout(), "{whole:#}")?,
        Notation::Yaml => write!(std::io::stdout(), "{}", yaml(whole)?)?,
    }
    Ok(0)
}

/// Writes the records one at a time, so that a long list is never all in memory as JSON.
pub fn print(notation: Notation, cluster: &str, key: &str, records: impl Iterator<Item = Value>) -> Result<u8> {
    let meta = meta(cluster);
    let mut out = BufWriter::new(std::io::stdout().lock());
    match notation {
        Notation::Json => {
            write!(out, "{{\n  \"{key}\": [")?;
            for (place, record) in records.enumerate() {
                write!(out, "{}\n    {record}", if place > 0 { "," } else { "" })?;
            }
            writeln!(out, "\n  ],\n  \"meta\": {meta},\n  \"errors\": {},\n  \"warnings\": []\n}}", errors())?;
        }
        Notation::Yaml => {
            let mut records = records.peekable();
            writeln!(out, "{key}:{}", if records.peek().is_none() { " []" } else { "" })?;
            for record in records {
                write!(out, "{}", yaml(Value::Array(vec![record]))?)?;
            }
            write!(out, "{}", yaml(json!({"meta": meta, "errors": errors(), "warnings": []}))?)?;
        }
    }
    Ok(out.flush().map(|()| 0)?)
}

pub fn number<N: Into<Value>>(value: impl Into<Option<N>>) -> Value {
    let value = value.into().map(Into::into);
    json!({"set": value.is_some(), "infinite": false, "number": value.unwrap_or(0.into())})
}

fn seconds(time: impl Into<Option<Time>>) -> i64 {
    time.into().map_or(0, Time::seconds)
}

pub fn time(time: impl Into<Option<Time>>) -> Value {
    number::<i64>(seconds(time))
}

pub fn unlimited() -> Value {
    json!({"set": false, "infinite": true, "number": 0})
}

fn minutes(limit: TimeLimit) -> Value {
    limit.seconds().map_or(unlimited(), |seconds| number::<u64>(seconds.div_ceil(60)))
}

fn exit(Exit { signal, code }: Exit) -> Value {
    let name = nix::sys::signal::Signal::try_from(i32::from(signal)).map_or("", |signal| signal.as_str());
    let status = if signal > 0 {
        "SIGNALED"
    } else if code > 0 {
        "ERROR"
    } else {
        "SUCCESS"
    };
    let id = number::<u8>(Some(signal).filter(|signal| *signal > 0));
    json!({"status": [status], "return_code": number::<u8>((signal == 0).then_some(code)), "signal": {"id": id, "name": name}})
}

/// One object from several: a single `json!` of this size is past the compiler's nesting limit.
pub fn joined<const N: usize>(parts: [Value; N]) -> Value {
    Value::Object(
        parts
            .into_iter()
            .filter_map(|part| if let Value::Object(members) = part { Some(members) } else { None })
            .flatten()
            .collect(),
    )
}
