//! `scrontab`: a user's recurring batch jobs.

use std::{ffi::OsString, io::Write};

use anyhow::{Context, Result, bail, ensure};
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, flag, put, value},
    users,
};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Crontab, Submit},
    },
    codec,
    ids::Uid,
    job::Batch,
    step::Context as TaskContext,
    text::{cron::Recurrence, unquoted},
};
use nix::unistd::User;

use super::{
    sbatch,
    submit::{self, SBATCH, context, directives},
    values,
};

const TEMPLATE: &str = "# Each entry is a time and a command; #SCRON lines before it give sbatch's options.\n#\n\
    # min hour day-of-month month day-of-week command\n#\n# #SCRON --time=5\n# @hourly ./report.sh\n";

#[derive(Default)]
pub(super) struct Options {
    list: bool,
    remove: bool,
    user: Option<Uid>,
}

const TABLE: &[Opt<Options>] = &[
    flag("e,edit", "edit it with $VISUAL or $EDITOR, which is the default").does(|o, _| put(&mut o.list, false)),
    flag("l,list", "print it").does(|o, _| put(&mut o.list, true)),
    flag("r,remove", "remove it, and cancel its pending jobs").does(|o, _| put(&mut o.remove, true)),
    value("u,user", "user", "another user's").does(|o, v| put(&mut o.user, users::find(v)?)),
];

pub(super) static SCRONTAB: Command<Options> = Command::new("scrontab", "[FILE|-]", TABLE, "");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (options, operands) = SCRONTAB.read(arguments)?;
    let (user, mut client) = (options.user.unwrap_or_else(users::me), locate::connect()?);
    let present = exchange(&mut client, user, None)?;
    match &operands[..] {
        [] if options.list && present.is_empty() => {
            return Err(verbatim(1, format!("no crontab for {}", users::name_of(user))));
        }
        [] if options.list => std::io::stdout().write_all(present.as_bytes())?,
        [] if options.remove => install(&mut client, user, String::new())?,
        [] => edit(&mut client, user, if present.is_empty() { TEMPLATE } else { &present })?,
        [path] => install(&mut client, user, values::text_file(if path == "-" { "/dev/stdin" } else { path })?)?,
        _ => bail!("give one file"),
    }
    Ok(0)
}

fn exchange(client: &mut Client, user: Uid, replacement: Option<(String, Vec<Submit>)>) -> Result<String> {
    match client.call(&Crontab { user, replacement }) {
        Err(CallError::Refused(Refusal::Disabled)) => Err(verbatim(
            1,
            "scrontab: fatal: scrontab is disabled on this cluster: ScronParameters=enable turns it on",
        )),
        other => Ok(other?),
    }
}

fn edit(client: &mut Client, user: Uid, text: &str) -> Result<()> {
    let file = tempfile::Builder::new().prefix("scrontab-").tempfile()?.into_temp_path();
    std::fs::write(&file, text)?;
    let editor = ["-c", "${VISUAL:-${EDITOR:-vi}} \"$0\""];
    ensure!(
        std::process::Command::new("/bin/sh").args(editor).arg(&file).status()?.success(),
        "the editor failed, and nothing is changed"
    );
    let installed = install(client, user, values::text_file(&file.to_string_lossy())?);
    installed.or_else(|problem| {
        Err(problem.context(format!("nothing is changed, and the edited text is in {}", file.keep()?.display())))
    })
}

fn install(client: &mut Client, user: Uid, text: String) -> Result<()> {
    let account = User::from_uid(user.0.into())?.with_context(|| format!("Invalid user: {user}"))?;
    let (mut entries, mut words, mut variables) = (Vec::new(), Vec::new(), Vec::<(String, String)>::new());
    for (line, number) in text.lines().map(str::trim).zip(1..) {
        let is_name =
            |name: &str| name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(is_name_character);
        let mut read = || {
            if let Some(options) = line.strip_prefix("#SCRON") {
                directives::check_typography(options)?;
                words.extend(
                    shlex::split(options).context("a quotation mark is not closed")?.into_iter().map(OsString::from),
                );
            } else if let Some((name, value)) = line.split_once('=').filter(|(name, _)| is_name(name.trim())) {
                variables.push((name.trim().into(), unquoted(value.trim()).into()));
            } else if line.starts_with("#DISABLED:") {
                words.clear();
            } else if !line.is_empty() && !line.starts_with('#') {
                entries.push(entry(line, std::mem::take(&mut words), &variables, &account)?);
            }
            anyhow::Ok(())
        };
        read().with_context(|| format!("line {number}"))?;
    }
    exchange(client, user, Some((text, entries))).map(drop)
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// What is not one of the crontab's own variables is left to the shell.
fn expanded(command: &str, variables: &[(String, String)]) -> String {
    let mut pieces = command.split('$');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |done, piece| {
        let (name, rest) = piece.split_at(piece.find(|c| !is_name_character(c)).unwrap_or(piece.len()));
        let value = variables.iter().rfind(|(known, _)| known == name);
        done + &value.map_or(format!("${piece}"), |(_, value)| format!("{value}{rest}"))
    })
}

fn entry(line: &str, words: Vec<OsString>, variables: &[(String, String)], account: &User) -> Result<Submit> {
    let command = (0..if line.starts_with('@') { 1 } else { 5 })
        .try_fold(line, |rest, _| Some(rest.split_once(char::is_whitespace)?.1.trim_start()))
        .context("an entry is five fields of time, or a word such as @daily, and then a command")?;
    let recurrence: Recurrence = line[..line.len() - command.len()].trim_end().parse()?;
    let ((given, stray), mut options) = (SBATCH.parse(words)?, submit::Options::default());
    ensure!(stray.is_empty(), "\"{}\" in a #SCRON line is not an option", stray[0].display());
    if let Some(name) = ["array", "begin", "export", "export-file", "get-user-env", "test-only", "wait", "wrap"]
        .iter()
        .find(|name| given.has(name))
    {
        bail!("--{name} is not supported in a crontab");
    }
    SBATCH.apply_all(&mut options, &given)?;
    options.reconcile("scrontab", &given)?;
    options.work_dir =
        Some(account.dir.join(options.work_dir.unwrap_or_default()).to_string_lossy().trim_end_matches('/').to_owned());
    let command = expanded(command, variables);
    let mut submit = options.to_submit(command.chars().take(256).collect(), line.into())?;
    submit.spec.batch = Some(Batch { streams: sbatch::streams(&options), ..Batch::default() });
    (submit.spec.recurrence, submit.spec.owner.gid) = (Some(recurrence), account.gid.as_raw());
    let environment = context::packed(context::login_basics(Some(account)));
    submit.context = codec::encode(&TaskContext { environment, ..TaskContext::default() });
    submit.script = format!("#!/bin/sh\n# This job was submitted through scrontab.\n\n{command}\n").into();
    Ok(submit)
}
