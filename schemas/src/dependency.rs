//! What a job waits for: `afterok:7:8,after:9+5`.

use std::{fmt, str::FromStr};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    ids::{JobId, Selector},
    limits,
    text::{Invalid, digits},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    /// It has started, or was cancelled.
    After,
    AfterAny,
    AfterOk,
    AfterNotOk,
    /// The task of the same index has succeeded. On submission this becomes `AfterOk` for each task.
    AfterCorresponding,
}

const KINDS: [(Kind, &str); 5] = [
    (Kind::After, "after"),
    (Kind::AfterAny, "afterany"),
    (Kind::AfterOk, "afterok"),
    (Kind::AfterNotOk, "afternotok"),
    (Kind::AfterCorresponding, "aftercorr"),
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    pub kind: Kind,
    pub job: JobId,
    /// One task of the array `job`; unset means all.
    pub task: Option<u32>,
    /// How long the job stays waiting once this holds.
    pub delay_minutes: u32,
    /// It can no longer come true.
    pub failed: bool,
}

/// The conditions still open. Those that come true are dropped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency {
    pub conditions: Vec<Condition>,
    /// Wait for the owner's earlier jobs of the same name to end.
    pub singleton: bool,
    /// One condition is enough.
    pub any: bool,
}

impl Dependency {
    pub fn is_met(&self) -> bool {
        self.conditions.is_empty() && !self.singleton
    }

    pub fn is_hopeless(&self) -> bool {
        let mut failed = self.conditions.iter().map(|condition| condition.failed);
        match self.any {
            true => !self.singleton && !self.is_met() && failed.all(|failed| failed),
            false => failed.any(|failed| failed),
        }
    }
}

impl FromStr for Dependency {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = || Invalid::new("dependency", text);
        let mut dependency = Self { any: text.contains('?'), ..Self::default() };
        if dependency.any && text.contains(',') {
            return Err(invalid());
        }
        let mut kind = Kind::AfterAny;
        for word in text.split([',', '?', ':']).filter(|word| !word.is_empty() && *word != "0") {
            if word.eq_ignore_ascii_case("singleton") {
                dependency.singleton = true;
            } else if let Some((named, _)) = KINDS.iter().find(|(_, name)| word.eq_ignore_ascii_case(name)) {
                kind = *named;
            } else {
                let (target, delay) = word.split_once('+').unwrap_or((word, "0"));
                let Ok(Selector { job, tasks, step: None, .. }) = target.parse() else {
                    return Err(Invalid::new("or unsupported dependency", word));
                };
                let delay_minutes = digits(delay).ok_or_else(invalid)?;
                let room = limits::DEPENDENCIES - dependency.conditions.len();
                let condition = |task| Condition { kind, job, task, delay_minutes, failed: false };
                match tasks {
                    Some(tasks) if tasks.len() as usize <= room => {
                        dependency.conditions.extend(tasks.iter().map(Some).map(condition));
                    }
                    None if room > 0 => dependency.conditions.push(condition(None)),
                    _ => return Err(Invalid::new("dependency (too many jobs)", text)),
                }
            }
        }
        // `afterok:$id` with an empty variable must not run the job at once.
        let names_no_job = text.ends_with(':') || text.contains("::") || text.contains(":,");
        if names_no_job || (dependency.is_met() && !matches!(text, "" | "0")) {
            return Err(invalid());
        }
        Ok(dependency)
    }
}

impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let conditions = self.conditions.iter().map(|condition| {
            let kind = KINDS.iter().find(|(kind, _)| *kind == condition.kind).map_or("", |(_, name)| name);
            let task = condition.task.map(|task| format!("_{task}")).unwrap_or_default();
            let delay = Some(condition.delay_minutes).filter(|minutes| *minutes > 0);
            let delay = delay.map(|minutes| format!("+{minutes}")).unwrap_or_default();
            let status = if condition.failed { "failed" } else { "unfulfilled" };
            format!("{kind}:{}{task}{delay}({status})", condition.job)
        });
        let singleton = self.singleton.then(|| "singleton(unfulfilled)".to_owned());
        conditions.chain(singleton).format(if self.any { "?" } else { "," }).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read() {
        let read = |text: &str| text.parse::<Dependency>().map(|parsed| parsed.to_string());
        assert_eq!(read("afterok:1:2_3").unwrap(), "afterok:1(unfulfilled),afterok:2_3(unfulfilled)");
        assert_eq!(read("after:1+5?singleton").unwrap(), "after:1+5(unfulfilled)?singleton(unfulfilled)");
        assert_eq!(read("4").unwrap(), "afterany:4(unfulfilled)");
        for text in ["afterok", "afterok:", "afterok:1:", "afterok:x", "soon:1", "after:1,after:2?after:3"] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
