//! What a job inherits from the command that submits it: variables, umask and resource limits.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use itertools::Itertools;
use muster::{locate, options::items};
use muster_schemas::{codec, environment::describes_a_job, step::Context};
use nix::{
    libc,
    sys::stat::{Mode, umask},
    unistd::{self, User},
};

use super::Options;

const LIMITS: [(&str, u32); 10] = [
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

#[derive(Default, PartialEq)]
enum Base {
    #[default]
    All,
    Named,
    Nothing,
}

#[derive(Default)]
pub struct Export {
    base: Base,
    /// `NAME` or `NAME=value`.
    named: Vec<String>,
}

impl Export {
    pub fn parse(text: &str) -> Self {
        let mut quote = None;
        let is_separator = |c: char| {
            quote = if quote == Some(c) { None } else { quote.or("'\"".contains(c).then_some(c)) };
            c == ',' && quote.is_none()
        };
        let mut export = Self { base: Base::Named, named: Vec::new() };
        for item in text.split(is_separator).filter(|item| !item.is_empty()) {
            match item.to_ascii_uppercase().as_str() {
                "ALL" => export.base = Base::All,
                "NONE" => export.base = Base::Named,
                "NIL" => export.base = Base::Nothing,
                _ => export.named.push(item.into()),
            }
        }
        export
    }

    /// A script starts as a login would; a step gets only what is named.
    fn variables(&self, is_script: bool) -> BTreeMap<OsString, OsString> {
        let is_slurms = |name: &OsStr| name.as_bytes().starts_with(b"SLURM_");
        // The node would drop another job's; without them, equal environments are stored once.
        let is_kept = |name: &OsStr| (self.base == Base::All || is_slurms(name)) && !describes_a_job(name.as_bytes());
        let mut all: BTreeMap<_, _> = std::env::vars_os().filter(|(name, _)| is_kept(name)).collect();
        if self.base == Base::Named && is_script {
            all.insert(
                "PATH".into(),
                format!("{}:/usr/local/bin:/usr/bin:/bin", locate::cluster().commands().display()).into(),
            );
            if let Ok(Some(user)) = User::from_uid(unistd::geteuid()) {
                let login = [
                    ("HOME", user.dir.into()),
                    ("SHELL", user.shell.into()),
                    ("USER", user.name.clone().into()),
                    ("LOGNAME", user.name.into()),
                ];
                all.extend(login.map(|(name, value)| (name.into(), value)));
            }
        }
        for item in &self.named {
            match item.split_once('=') {
                Some((name, value)) => drop(all.insert(name.into(), unquoted(value).into())),
                None => all.extend(std::env::var_os(item).map(|value| (item.into(), value))),
            }
        }
        all
    }
}

fn unquoted(value: &str) -> &str {
    ['\'', '"'].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(value)
}

/// Nothing means all.
pub fn parse_limits(list: &str) -> Result<Option<Vec<u32>>> {
    let number = |name: String| {
        LIMITS
            .iter()
            .find(|(known, _)| *known == name)
            .map(|(_, number)| *number)
            .with_context(|| format!("no limit is called {name}"))
    };
    match list.to_ascii_uppercase().as_str() {
        "" | "ALL" => Ok(None),
        "NONE" => Ok(Some(Vec::new())),
        names => items(names).map(number).try_collect().map(Some),
    }
}

fn soft_limit(resource: u32) -> Option<(u32, u64)> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call fills in a valid structure.
    (unsafe { libc::getrlimit(resource, &mut limit) } == 0).then_some((resource, limit.rlim_cur))
}

pub fn capture(options: &Options, is_script: bool) -> Bytes {
    let mut variables = options.export.variables(is_script);
    variables.extend(options.for_steps.iter().map(|(name, value)| (name.into(), value.into())));
    let mut environment = Vec::new();
    for (name, value) in &variables {
        [name.as_bytes(), b"=", value.as_bytes(), b"\0"].iter().for_each(|part| environment.extend_from_slice(part));
    }
    let mask = umask(Mode::empty());
    umask(mask);
    let wanted = LIMITS
        .iter()
        .map(|(_, number)| *number)
        .filter(|number| options.propagate.as_ref().is_none_or(|some| some.contains(number)));
    codec::encode(&Context {
        environment: environment.into(),
        umask: Some(mask.bits()),
        limits: wanted.filter_map(soft_limit).collect(),
    })
}
