//! The resource limits that tasks can inherit, by name and by the kernel's number.

use itertools::Itertools;

use super::Invalid;

pub const ALL: [(&str, u32); 10] = [
    ("AS", libc::RLIMIT_AS),
    ("CORE", libc::RLIMIT_CORE),
    ("CPU", libc::RLIMIT_CPU),
    ("DATA", libc::RLIMIT_DATA),
    ("FSIZE", libc::RLIMIT_FSIZE),
    ("MEMLOCK", libc::RLIMIT_MEMLOCK),
    ("NOFILE", libc::RLIMIT_NOFILE),
    ("NPROC", libc::RLIMIT_NPROC),
    ("RSS", libc::RLIMIT_RSS),
    ("STACK", libc::RLIMIT_STACK),
];

/// Nothing means all.
pub fn parse(list: &str) -> Result<Option<Vec<u32>>, Invalid> {
    let number = |name| {
        let found = ALL.iter().find(|(known, _)| *known == name);
        found.map(|(_, number)| *number).ok_or_else(|| Invalid::new("resource limit", name))
    };
    match list.to_ascii_uppercase().as_str() {
        "" | "ALL" => Ok(None),
        "NONE" => Ok(Some(Vec::new())),
        names => names.split(',').map(number).try_collect().map(Some),
    }
}

pub fn others(than: Option<Vec<u32>>) -> Vec<u32> {
    let numbers = ALL.iter().map(|(_, number)| *number);
    numbers.filter(|number| than.as_ref().is_some_and(|some| !some.contains(number))).collect()
}

pub fn format(numbers: &[u32]) -> String {
    let names = ALL.iter().filter(|(_, number)| numbers.contains(number)).map(|(name, _)| name);
    if numbers.is_empty() { "NONE".into() } else { names.format(",").to_string() }
}
