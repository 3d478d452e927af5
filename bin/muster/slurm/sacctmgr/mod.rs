//! `sacctmgr`: accounts, users, associations and QOS.
//!
//! A command changes its own copy of the records, and the scheduler takes the difference whole or not at all.

mod change;
mod clause;
mod columns;
mod federation;
mod file;
mod settings;
mod show;

use std::{ffi::OsString, io::Write};

use anyhow::{Result, anyhow, bail};
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, flag, hint, optional, put},
};
use muster_bus::client::CallError;
use muster_schemas::{
    SLURM_VERSION,
    accounts::Accounts,
    api::{
        Refusal,
        policy::{EditAccounts, GetAccounts},
    },
};

#[cfg(test)]
pub(super) use self::columns::FIELDS;
use self::{
    change::Draft,
    clause::{Clause, Entity},
};
use super::{
    fields::report::Presentation,
    json::Notation,
    submit::new_token,
    values::{self, keyword},
};

#[derive(Default)]
pub(super) struct Options {
    immediate: bool,
    quiet: bool,
    read_only: bool,
    with_associations: bool,
    notation: Option<Notation>,
    how: Presentation,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    flag("s,associations", "show associations too").does(|o, _| put(&mut o.with_associations, true)),
    flag("i,immediate", "commit without asking").does(|o, _| put(&mut o.immediate, true)),
    optional("json", "parser", "print the records as JSON").does(|o, v| put(&mut o.notation, Notation::Json.by(v)?)),
    flag("n,noheader", "no header").does(|o, _| put(&mut o.how.no_header, true)),
    flag("p,parsable", "columns that end with |").does(|o, _| put(&mut o.how.parsable, true)),
    flag("P,parsable2", "columns with | between them").does(|o, _| put(&mut o.how.parsable, false)),
    flag("Q,quiet", "do not list the changes").does(|o, _| put(&mut o.quiet, true)),
    flag("r,readonly", "refuse every change").does(|o, _| put(&mut o.read_only, true)),
    flag("v,verbose", "a hint, with no effect").does(hint),
    optional("yaml", "parser", "print the records as YAML").does(|o, v| put(&mut o.notation, Notation::Yaml.by(v)?)),
];

pub(super) static SACCTMGR: Command<Options> = Command::new(
    "sacctmgr",
    "[COMMAND]\n\nWithout a command, they are read from standard input.\n
  add account|user|coordinator|qos NAMES [KEY=VALUE...]
  modify account|user|cluster|qos [NAMES] [where KEY=VALUE...] set KEY=VALUE...
  delete account|user|coordinator|qos [NAMES] [where KEY=VALUE...]
  show account|user|association|cluster|federation|qos|wckey|tres|config [NAMES] [where KEY=VALUE...]
       [format=COLUMNS] [tree] [withassoc] [withcoord] [woplimits]
  dump CLUSTER [file=FILE] | load FILE [clean] | ping | version",
    TABLE,
    "",
);

const VERBS: &str = "add create modify update delete remove list show dump load ping version help reconfigure";
pub(super) const UNSUPPORTED: &str = "archive clear rollup shutdown";
/// How often a change is worked out anew because somebody else's came first.
const ATTEMPTS: usize = 100;

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (options, words) = SACCTMGR.read(arguments)?;
    match words.split_first() {
        Some((verb, rest)) => obey(&options, verb, rest),
        None => values::converse("sacctmgr", |verb, rest| obey(&options, verb, rest)),
    }
}

fn print(line: &str) -> Result<u8> {
    Ok(writeln!(std::io::stdout(), "{line}").map(|()| 0)?)
}

fn obey(options: &Options, verb: &str, words: &[String]) -> Result<u8> {
    match keyword(verb, VERBS) {
        Some(verb @ ("add" | "create" | "modify" | "update" | "delete" | "remove"))
            if let Ok(clause) = Clause::parse(words)
                && clause.is_of_federation() =>
        {
            let is_of_features = ["modify", "update"].contains(&verb) && clause.entity == Entity::Cluster;
            anyhow::ensure!(is_of_features, "a federation changes by `muster federate`");
            federation::set_features(options, &clause)
        }
        Some("add" | "create") => commit(options, " Nothing new added.", |draft| draft.add(Clause::parse(words)?)),
        Some("modify" | "update") => commit(options, "  Nothing modified", |draft| draft.modify(Clause::parse(words)?)),
        Some("delete" | "remove") => commit(options, "  Nothing deleted", |draft| draft.delete(Clause::parse(words)?)),
        Some("list" | "show") => show::run(options, Clause::parse(words)?),
        Some("dump") => file::dump(words),
        Some("load") => commit(options, "", |draft| file::load(draft, words)),
        Some("ping") => {
            locate::connect()?.call(&GetAccounts {})?;
            print("slurmdbd(primary) at localhost is UP")
        }
        Some("version") => print(&format!("slurm {SLURM_VERSION}")),
        Some("reconfigure") => locate::reconfigure().map(|()| 0),
        Some(_) => SACCTMGR.parse(vec!["--help".into()]).map(|_| 0),
        None if keyword(verb, UNSUPPORTED).is_some() => Err(anyhow!("the command {verb} is not supported by Muster")),
        None => Err(verbatim(1, format!("invalid keyword: {verb}"))),
    }
}

fn is_confirmed() -> Result<bool> {
    let mut answer = String::new();
    eprint!("Would you like to commit changes?\n(N/y): ");
    std::io::stdin().read_line(&mut answer)?;
    Ok(answer.trim_start().starts_with(['y', 'Y']))
}

/// Unless `if_nothing` is empty, it is a failure that there is nothing to change.
fn commit(options: &Options, if_nothing: &str, change: impl Fn(&mut Draft) -> Result<()>) -> Result<u8> {
    anyhow::ensure!(!options.read_only, "Can't run this command in readonly mode.");
    let mut client = locate::connect()?;
    for _ in 0..ATTEMPTS {
        let (cluster, before) = client.call(&GetAccounts {})?;
        let mut draft = Draft::new(cluster, Accounts::clone(&before));
        change(&mut draft)?;
        let (edits, report) = (before.edits_to(&draft.all), draft.report());
        if edits.is_empty() && draft.resets.is_empty() {
            return if if_nothing.is_empty() { print(" Nothing new added.") } else { print(if_nothing).map(|_| 1) };
        } else if !options.immediate && (print(&report).is_err() || !is_confirmed()?) {
            return print(" Changes Discarded").map(|_| 1);
        }
        match client.call(&EditAccounts { token: new_token()?, version: before.version, edits, resets: draft.resets }) {
            Err(CallError::Refused(Refusal::Busy)) => {}
            Err(problem) => bail!("{problem}\nChanges Discarded"),
            Ok(()) if options.quiet || !options.immediate => return Ok(0),
            Ok(()) => return print(&report),
        }
    }
    bail!("others keep changing the accounts; try again")
}
