//! What a job inherits from the command that submits it: variables, umask and resource limits.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use itertools::Itertools;
use muster::locate;
use muster_schemas::{
    codec,
    environment::describes_a_job,
    step::Context,
    text::{rlimits, split_outside_quotes, unquoted},
};
use nix::{
    libc,
    sys::stat::{Mode, umask},
    unistd::{self, User},
};

use super::Options;

#[derive(Clone, Default, PartialEq)]
enum Base {
    #[default]
    All,
    Named,
    Nothing,
}

#[derive(Clone, Default)]
pub struct Export {
    base: Base,
    /// `NAME` or `NAME=value`.
    named: Vec<String>,
    /// Beneath the rest are the variables that the user's login shell sets.
    pub from_login: bool,
}

impl Export {
    pub fn set(&mut self, text: &str) {
        (self.base, self.named) = (Base::Named, Vec::new());
        for item in split_outside_quotes(text) {
            match item.to_ascii_uppercase().as_str() {
                "ALL" => self.base = Base::All,
                "NONE" => self.base = Base::Named,
                "NIL" => self.base = Base::Nothing,
                _ => self.named.push(item.into()),
            }
        }
    }

    pub fn add_file(&mut self, path: &str) -> Result<()> {
        let source =
            muster_schemas::text::digits::<u16>(path).map_or(path.into(), |descriptor| format!("/dev/fd/{descriptor}"));
        let bytes = muster_host::config::read_file(source.as_ref()).with_context(|| format!("cannot read {path}"))?;
        self.base = Base::Named;
        self.named.extend(String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from));
        Ok(())
    }

    /// A script starts as a login would; a step gets only what is named.
    fn variables(&self, is_script: bool) -> Result<BTreeMap<OsString, OsString>> {
        let is_slurms = |name: &OsStr| name.as_bytes().starts_with(b"SLURM_");
        // The node would drop another job's; without them, equal environments are stored once.
        let is_kept = |name: &OsStr| (self.base == Base::All || is_slurms(name)) && !describes_a_job(name.as_bytes());
        let mut all: BTreeMap<_, _> = std::env::vars_os().filter(|(name, _)| is_kept(name)).collect();
        // The order of another job's ranks names that job's nodes.
        if is_script && all.remove(OsStr::new("SLURM_ARBITRARY_NODELIST")).is_some() {
            all.remove(OsStr::new("SLURM_DISTRIBUTION"));
        }
        if is_script && (self.base == Base::Named || self.from_login) {
            login_variables(self.from_login)?
                .into_iter()
                .for_each(|(name, value)| _ = all.entry(name).or_insert(value));
        }
        for item in &self.named {
            match item.split_once('=') {
                Some((name, value)) => drop(all.insert(name.into(), unquoted(value).into())),
                None => all.extend(std::env::var_os(item).map(|value| (item.into(), value))),
            }
        }
        Ok(all)
    }
}

/// What `login` sets.
pub fn login_basics(user: Option<&User>) -> Vec<(OsString, OsString)> {
    let path = format!("{}:/usr/local/bin:/usr/bin:/bin", locate::cluster().commands().display());
    let own = user.into_iter().flat_map(|User { dir, shell, name, .. }| {
        [("HOME", dir.as_os_str()), ("SHELL", shell.as_os_str()), ("USER", name.as_ref()), ("LOGNAME", name.as_ref())]
    });
    own.chain([("PATH", path.as_ref())]).map(|(name, value)| (name.into(), value.into())).collect()
}

/// That, and with `run_shell` what the user's profile adds to it.
fn login_variables(run_shell: bool) -> Result<Vec<(OsString, OsString)>> {
    let user = User::from_uid(unistd::geteuid())?;
    let all = login_basics(user.as_ref());
    let Some(User { shell, .. }) = user.filter(|_| run_shell) else { return Ok(all) };
    // The profile may print anything before the first NUL.
    let mut command = std::process::Command::new(&shell);
    let output = command.args(["-lc", "printf '\\0'; env -0"]).env_clear().envs(all).output();
    let output = output
        .ok()
        .filter(|output| output.status.success())
        .with_context(|| format!("--get-user-env: {} failed", shell.display()))?;
    let entries = output
        .stdout
        .split(|byte| *byte == 0)
        .skip(1)
        .filter_map(|entry| entry.splitn(2, |byte| *byte == b'=').collect_tuple());
    Ok(entries.map(|(name, value)| (OsStr::from_bytes(name).into(), OsStr::from_bytes(value).into())).collect())
}

fn soft_limit(resource: u32) -> Option<(u32, u64)> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call fills in a valid structure.
    (unsafe { libc::getrlimit(resource, &mut limit) } == 0).then_some((resource, limit.rlim_cur))
}

pub fn packed(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Bytes {
    let mut environment = Vec::new();
    for (name, value) in variables {
        [name.as_bytes(), b"=", value.as_bytes(), b"\0"].iter().for_each(|part| environment.extend_from_slice(part));
    }
    environment.into()
}

pub fn capture(options: &Options, is_script: bool) -> Result<Bytes> {
    let mut variables = options.export.variables(is_script)?;
    variables.extend(options.for_steps.iter().map(|(name, value)| (name.into(), value.into())));
    // SAFETY: no pointers are involved.
    let niceness = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
    variables.insert("SLURM_PRIO_PROCESS".into(), niceness.to_string().into());
    variables.entry("SLURM_OOM_KILL_STEP".into()).or_insert("0".into());
    let mask = umask(Mode::empty());
    umask(mask);
    let wanted = rlimits::ALL.iter().map(|(_, number)| *number);
    let wanted = wanted
        .filter(|number| options.propagate.as_ref().and_then(Option::as_ref).is_none_or(|some| some.contains(number)));
    let (limits, limits_are_chosen) = (wanted.filter_map(soft_limit).collect(), options.propagate.is_some());
    Ok(codec::encode(&Context { environment: packed(variables), umask: Some(mask.bits()), limits, limits_are_chosen }))
}
