//! Lines of the Standard Workload Format.

use itertools::Itertools;

pub const FIELDS: usize = 18;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("\"{0}\" is not a number in range")]
    Number(String),
    #[error("a job has {FIELDS} fields, not {0}")]
    Count(usize),
}

pub fn fields(line: &str) -> impl Iterator<Item = &str> {
    line.split(|c: char| c.is_whitespace() || c == ',').filter(|field| !field.is_empty())
}

/// Those of a job's line. One that is not known is -1.
pub fn numbers(line: &str) -> Result<[f64; FIELDS], Fault> {
    let number = |field: &str| {
        field
            .parse::<f64>()
            .ok()
            .filter(|value| value.abs() < 1e11)
            .ok_or_else(|| Fault::Number(field.chars().take(40).collect()))
    };
    let numbers: Vec<f64> = fields(line).take(FIELDS + 1).map(number).try_collect()?;
    numbers.try_into().map_err(|_| Fault::Count(fields(line).count()))
}

/// The value in a line of the header, such as `; MaxProcs: 100`.
pub fn stated<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    let (name, value) = line.trim_start().strip_prefix(';')?.split_once(':')?;
    value.split_whitespace().next().filter(|_| name.trim().eq_ignore_ascii_case(key))
}
