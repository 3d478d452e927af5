//! Options as rows of a table. One row feeds the flag, its input variable, its `#SBATCH` line and
//! `--help`; clap does the parsing, and its errors are reworded as getopt's.

use std::{ffi::OsString, io::Write};

use anyhow::Result;
use clap::{
    Arg, ArgAction,
    error::{ContextKind, ErrorKind},
};
use itertools::Itertools;
use muster_schemas::SLURM_VERSION;

use crate::{failure::verbatim, manual};

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    Value(&'static str),
    /// Only after `=`, or joined to the letter. Without one, the setter gets an empty text.
    Optional(&'static str),
}

type Setter<T> = fn(&mut T, &str) -> Result<()>;

/// An option: how it is written, and what it does to a command's `T`.
pub struct Opt<T> {
    syntax: Syntax,
    set: Setter<T>,
}

impl<T> std::ops::Deref for Opt<T> {
    type Target = Syntax;

    fn deref(&self) -> &Syntax {
        &self.syntax
    }
}

pub struct Syntax {
    long: &'static str,
    short: Option<char>,
    aliases: &'static [&'static str],
    takes: Takes,
    help: &'static str,
    /// Where a table serves several commands, the names of those that have it. Empty: all.
    commands: &'static [&'static str],
    /// A leading `*` stands for the command's prefix.
    variables: &'static [&'static str],
    /// The exit code for a bad value, if it is not the command's usual one.
    code: Option<u8>,
}

/// `name` is `long`, or `s,long` with a letter.
const fn syntax(name: &'static str, takes: Takes, help: &'static str) -> Syntax {
    let (short, long) = match name.as_bytes() {
        [letter, b',', ..] => (Some(*letter as char), name.split_at(2).1),
        _ => (None, name),
    };
    Syntax { long, short, aliases: &[], takes, help, commands: &[], variables: &[], code: None }
}

pub const fn flag(name: &'static str, help: &'static str) -> Syntax {
    syntax(name, Takes::Nothing, help)
}

pub const fn value(name: &'static str, what: &'static str, help: &'static str) -> Syntax {
    syntax(name, Takes::Value(what), help)
}

pub const fn optional(name: &'static str, what: &'static str, help: &'static str) -> Syntax {
    syntax(name, Takes::Optional(what), help)
}

/// Ends a setter: `|options, _| put(&mut options.hold, true)`.
pub fn put<V>(place: &mut V, value: impl Into<V>) -> Result<()> {
    *place = value.into();
    Ok(())
}

/// Ends a setter for an option that may be repeated.
pub fn add<V>(list: &mut Vec<V>, more: impl IntoIterator<Item = V>) -> Result<()> {
    list.extend(more);
    Ok(())
}

/// The setter of an option that tunes a part of Slurm that Muster does not have, or asks for what it always does.
pub fn hint<T>(_: &mut T, _: &str) -> Result<()> {
    Ok(())
}

/// The items of a comma-separated list.
pub fn items(list: &str) -> impl Iterator<Item = String> {
    list.split(',').filter(|item| !item.is_empty()).map(String::from)
}

impl Syntax {
    pub const fn does<T>(self, set: Setter<T>) -> Opt<T> {
        Opt { syntax: self, set }
    }

    pub const fn only(self, commands: &'static [&'static str]) -> Self {
        Self { commands, ..self }
    }

    pub const fn from(self, variables: &'static [&'static str]) -> Self {
        Self { variables, ..self }
    }

    pub const fn or(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    pub const fn failing_with(self, code: u8) -> Self {
        Self { code: Some(code), ..self }
    }

    fn may_be(&self, word: &OsString) -> bool {
        match word.as_encoded_bytes() {
            [b'-', b'-', rest @ ..] => {
                let typed = rest.split(|byte| *byte == b'=').next().unwrap_or_default();
                self.aliases.iter().chain([&self.long]).any(|name| name.as_bytes().starts_with(typed))
            }
            [b'-', letters @ ..] => self.short.is_some_and(|letter| letters.contains(&(letter as u8))),
            _ => false,
        }
    }

    fn to_clap(&self) -> Arg {
        let arg = Arg::new(self.long).long(self.long).short(self.short).aliases(self.aliases).action(ArgAction::Append);
        let arg = arg.value_parser(clap::builder::OsStringValueParser::new());
        match self.takes {
            Takes::Nothing => arg.num_args(0).default_missing_value(""),
            Takes::Value(_) => arg.allow_hyphen_values(true),
            Takes::Optional(_) => arg.num_args(0..=1).require_equals(true).default_missing_value(""),
        }
    }

    fn to_manual(&self, variables: &str) -> Arg {
        let arg = Arg::new(self.long).long(self.long).short(self.short).help(self.help).action(ArgAction::Append);
        let arg = if variables.is_empty() {
            arg
        } else {
            arg.long_help(format!("{}\n[environment: {variables}]", self.help))
        };
        match self.takes {
            Takes::Nothing => arg.action(ArgAction::SetTrue),
            Takes::Value(what) => arg.value_name(what),
            Takes::Optional(what) => arg.value_name(what).num_args(0..=1).require_equals(true),
        }
    }

    fn synopsis(&self) -> String {
        let letter = self.short.map_or("   ".into(), |letter| format!("-{letter},"));
        match self.takes {
            Takes::Nothing => format!("{letter} --{}", self.long),
            Takes::Value(what) => format!("{letter} --{}={what}", self.long),
            Takes::Optional(what) => format!("{letter} --{}[={what}]", self.long),
        }
    }
}

pub struct Command<T: 'static> {
    pub name: &'static str,
    /// What follows the options in the usage line.
    pub operands: &'static str,
    /// Whether the first operand ends the options, because the rest belongs to a user's program.
    pub runs_program: bool,
    /// Of its input variables, such as `SBATCH`.
    pub prefix: &'static str,
    pub table: &'static [Opt<T>],
    /// Slurm's options that Muster cannot honour, with spaces between them.
    pub unsupported: &'static str,
    pub usage_code: u8,
    pub is_of_pbs: bool,
}

fn is_off(value: &str) -> bool {
    ["0", "no", "false"].iter().any(|off| off.eq_ignore_ascii_case(value))
}

const OPERANDS: &str = "operands";
/// Those that are not of one command alone.
const SHARED_VARIABLES: [&str; 2] = ["SLURM_HINT", "SLURM_CLUSTERS"];

impl<T> Command<T> {
    /// For a command that only asks or tells the cluster something.
    pub const fn new(
        name: &'static str,
        operands: &'static str,
        table: &'static [Opt<T>],
        unsupported: &'static str,
    ) -> Self {
        Self { name, operands, runs_program: false, prefix: "", table, unsupported, usage_code: 1, is_of_pbs: false }
    }

    pub const fn of_pbs(self) -> Self {
        Self { is_of_pbs: true, usage_code: 2, ..self }
    }

    fn rows(&self) -> impl Iterator<Item = &'static Opt<T>> + Clone {
        self.table.iter().filter(|row| row.commands.is_empty() || row.commands.contains(&self.name))
    }

    fn variable_names(&self, row: &Opt<T>) -> impl Iterator<Item = String> {
        row.variables
            .iter()
            .filter(|name| self.is_own_variable(name))
            .map(|name| name.replace('*', self.prefix))
            .unique()
    }

    fn is_own_variable(&self, name: &str) -> bool {
        name.starts_with('*')
            || SHARED_VARIABLES.contains(&name)
            || name.replace("SRUN_", "SLURM_").starts_with(self.prefix)
    }

    /// For a table that several commands share: applies the input variables. `source` says where the value of each is, if anywhere.
    pub fn read_variables(&self, options: &mut T, source: impl Fn(String) -> Option<String>) -> Result<()> {
        let is_relevant =
            |name: &str| name.starts_with(self.prefix) || name.starts_with("SRUN_") || SHARED_VARIABLES.contains(&name);
        let set: Vec<(String, OsString)> = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok().filter(|name| is_relevant(name))?, value)))
            .collect();
        for row in self.rows().filter(|_| !set.is_empty()) {
            let found = self
                .variable_names(row)
                .filter_map(&source)
                .find_map(|name| set.iter().find(|(known, _)| *known == name));
            let Some((name, value)) = found.map(|(name, value)| (name, value.to_string_lossy())) else { continue };

            match row.takes {
                Takes::Nothing if is_off(&value) => {}
                Takes::Value(_) if value.is_empty() => {}
                _ => self.apply(row, options, &value, Some(name))?,
            }
        }
        // Those of `srun` are also what jobs set.
        let option_of = |name: &str| {
            Some(name.strip_prefix(self.prefix)?.strip_prefix('_')?.to_ascii_lowercase().replace('_', "-"))
        };
        let is_refused = |name: &&String| {
            self.prefix != "SLURM" && option_of(name).is_some_and(|option| self.is_unsupported(&option))
        };
        match set.iter().map(|(name, _)| name).find(is_refused) {
            Some(name) => {
                Err(self.usage_error(format!("the variable {name} sets an option that Muster does not support")))
            }
            None => Ok(()),
        }
    }

    /// As [`Self::read`], for a command that takes no operands.
    pub fn read_options(&self, arguments: Vec<OsString>) -> Result<T>
    where
        T: Default,
    {
        let (options, operands) = self.read(arguments)?;
        anyhow::ensure!(operands.is_empty(), "unexpected argument \"{}\"", operands[0]);
        Ok(options)
    }

    /// The variables and then the arguments, for a command whose operands are text.
    pub fn read(&self, arguments: Vec<OsString>) -> Result<(T, Vec<String>)>
    where
        T: Default,
    {
        let mut options = T::default();
        let (given, operands) = self.parse(arguments)?;
        for row in self.rows().filter(|row| !given.has(row.long)) {
            let value = row
                .variables
                .iter()
                .find_map(|name| Some((name, std::env::var(name).ok().filter(|value| !value.is_empty())?)));
            let value = value.filter(|(_, value)| row.takes != Takes::Nothing || !is_off(value));
            value.into_iter().try_for_each(|(name, value)| self.apply(row, &mut options, &value, Some(name)))?;
        }
        self.apply_all(&mut options, &given)?;
        Ok((options, operands.iter().map(|operand| operand.to_string_lossy().into_owned()).collect()))
    }

    pub fn apply_all(&self, options: &mut T, given: &Given<T>) -> Result<()> {
        given.0.iter().try_for_each(|(row, value)| self.apply(row, options, value, None))
    }

    fn apply(&self, row: &Opt<T>, options: &mut T, value: &str, variable: Option<&str>) -> Result<()> {
        (row.set)(options, value).map_err(|problem| {
            if problem.is::<crate::failure::Verbatim>() {
                return problem;
            }
            let source = variable.map(|name| format!(" in {name}")).unwrap_or_default();
            verbatim(
                row.code.unwrap_or(self.usage_code),
                format!("{}: error: Invalid --{} specification{source}: {problem:#}", self.name, row.long),
            )
        })
    }

    /// The options in their order, and the operands. `--help` and its like end the command here.
    pub fn parse(&self, mut arguments: Vec<OsString>) -> Result<(Given<T>, Vec<OsString>)> {
        if arguments.is_empty() {
            return Ok((Given(Vec::new()), arguments));
        } else if let [request, prefix, summary] = &arguments[..]
            && request == manual::REQUEST
        {
            manual::write(self.to_manual().about(summary.to_string_lossy().into_owned()), prefix.as_ref())?;
            return Err(verbatim(0, ""));
        }
        let matches = loop {
            // Most of a table's rows cannot be meant, and are needed only to word an error.
            let parse = |is_wanted: &dyn Fn(&Syntax) -> bool| self.to_clap(is_wanted).try_get_matches_from(&arguments);
            match parse(&|row| arguments.iter().any(|word| row.may_be(word))).or_else(|_| parse(&|_| true)) {
                Ok(matches) => break matches,
                Err(_) if self.separate_optional_value(&mut arguments) => {}
                Err(error) => return Err(self.reword(&error)),
            }
        };
        for (name, text) in [
            ("help", Self::help as fn(&Self) -> String),
            ("usage", Self::usage),
            ("version", |own| {
                if own.is_of_pbs {
                    format!("pbs_version = {}\n", muster_schemas::pbs::VERSION)
                } else {
                    format!("slurm {SLURM_VERSION}\n")
                }
            }),
        ] {
            if matches.get_flag(name) {
                std::io::stdout().write_all(text(self).as_bytes())?;
                return Err(verbatim(0, ""));
            }
        }
        let mut given = Vec::new();
        for row in matches.ids().filter_map(|id| self.rows().find(|row| row.long == id.as_str())) {
            for (place, value) in
                matches.indices_of(row.long).into_iter().flatten().zip(matches.get_raw(row.long).into_iter().flatten())
            {
                let text = value
                    .to_str()
                    .ok_or_else(|| self.usage_error(format!("the value of --{} is not UTF-8", row.long)))?;
                given.push((place, row, text.to_owned()));
            }
        }
        given.sort_by_key(|(place, ..)| *place);
        let operands = matches.get_raw(OPERANDS).into_iter().flatten().map(OsString::from).collect();
        Ok((Given(given.into_iter().map(|(_, row, value)| (row, value)).collect()), operands))
    }

    fn to_clap(&self, is_wanted: &dyn Fn(&Syntax) -> bool) -> clap::Command {
        let has_h = self.rows().any(|row| row.short == Some('h'));
        let switch = |name: &'static str, letter: Option<char>| {
            Arg::new(name).long(name).short(letter).action(ArgAction::SetTrue)
        };
        let operands = Arg::new(OPERANDS).num_args(1..).action(ArgAction::Append).trailing_var_arg(self.runs_program);
        clap::Command::new(self.name)
            .no_binary_name(true)
            .disable_help_flag(true)
            .infer_long_args(true)
            .args(self.rows().filter(|row| is_wanted(row)).map(|row| row.to_clap()))
            .args([
                switch("help", (!has_h).then_some('h')),
                switch("usage", None),
                switch("version", (!self.is_of_pbs).then_some('V')),
            ])
            .arg(operands.value_parser(clap::builder::OsStringValueParser::new()))
    }

    /// Rewrites the first `-K1` as `-K=1`, the only form in which clap takes an optional value.
    fn separate_optional_value(&self, arguments: &mut [OsString]) -> bool {
        let separated = |word: &OsString| {
            let letters = word.to_str()?.strip_prefix('-')?;
            let takes = |letter| self.rows().find(|row| row.short == Some(letter)).map(|row| row.takes);
            let (place, letter) = letters.char_indices().find(|(_, letter)| takes(*letter) != Some(Takes::Nothing))?;
            let (letters, value) = letters.split_at(place + letter.len_utf8());
            let is_joined =
                matches!(takes(letter)?, Takes::Optional(_)) && !value.is_empty() && !value.starts_with('=');
            is_joined.then(|| format!("-{letters}={value}"))
        };
        arguments.iter_mut().find_map(|word| separated(word).map(|rewritten| *word = rewritten.into())).is_some()
    }

    fn is_unsupported(&self, option: &str) -> bool {
        self.unsupported.split_whitespace().any(|names| names.split(',').any(|name| name == option))
    }

    pub fn usage_error(&self, text: String) -> anyhow::Error {
        verbatim(self.usage_code, format!("{0}: {text}\nTry \"{0} --help\" for more information", self.name))
    }

    fn reword(&self, error: &clap::Error) -> anyhow::Error {
        let context = |kind| error.get(kind).map(ToString::to_string);
        let argument = context(ContextKind::InvalidArg).unwrap_or_default();
        let argument = argument.split([' ', '=', '[']).next().unwrap_or_default();
        let name = argument.trim_start_matches('-');
        let begun =
            self.rows().filter(|row| row.long.starts_with(name)).map(|row| format!("'--{}'", row.long)).collect_vec();
        self.usage_error(match error.kind() {
            ErrorKind::UnknownArgument if self.is_unsupported(name) => {
                format!("option '{argument}' is not supported by Muster")
            }
            ErrorKind::UnknownArgument if !argument.starts_with("--") => format!("invalid option -- '{name}'"),
            ErrorKind::UnknownArgument if begun.len() > 1 => {
                format!("option '{argument}' is ambiguous; possibilities: {}", begun.join(" "))
            }
            ErrorKind::UnknownArgument => {
                let hint = context(ContextKind::SuggestedArg)
                    .map(|similar| format!("\n{}: did you mean '{similar}'?", self.name));
                format!("unrecognized option '{argument}'{}", hint.unwrap_or_default())
            }
            ErrorKind::TooManyValues => format!("option '{argument}' doesn't allow an argument"),
            ErrorKind::InvalidValue => format!("option '{argument}' requires an argument"),
            other => other.to_string(),
        })
    }

    fn input_variables(&self, row: &Opt<T>) -> impl Iterator<Item = String> {
        let own = row.variables.iter().filter(|name| !self.runs_program || self.is_own_variable(name));
        own.map(|name| name.replace('*', self.prefix))
    }

    fn to_manual(&self) -> clap::Command {
        let rows = self.rows().map(|row| row.to_manual(&self.input_variables(row).join(", ")));
        let refused = self.unsupported.split_whitespace().filter_map(|names| names.split(',').next_back());
        let refused = refused.map(|name| format!("{}{name}", if name.len() == 1 { "-" } else { "--" })).join(", ");
        let operands = Arg::new(OPERANDS).value_name(self.operands.trim_matches(['[', ']'])).num_args(0..);
        clap::Command::new(self.name)
            .disable_help_flag(true)
            .args(rows.chain(self.own_options().map(|own| own.to_manual(""))))
            .args((!self.operands.is_empty()).then(|| operands.value_hint(clap::ValueHint::FilePath)))
            .after_help(match refused.as_str() {
                "" => "See muster(1).".into(),
                _ => format!("Muster refuses these options: {refused}. See muster(1)."),
            })
    }

    fn own_options(&self) -> [Syntax; 3] {
        [
            flag("help", "show this help message"),
            flag("usage", "display brief usage message"),
            flag(if self.is_of_pbs { "version" } else { "V,version" }, "output version information and exit"),
        ]
    }

    /// A section of `docs/compatibility.md`.
    pub fn describe(&self) -> String {
        let spell = |name: &str| format!("`{}{name}`", if name.len() == 1 { "-" } else { "--" });
        let options = self.rows().map(|row| {
            row.short.map(String::from).into_iter().chain([row.long.into()]).map(|name| spell(&name)).join("/")
        });
        let variables = self.rows().flat_map(|row| self.input_variables(row));
        let refused = self.unsupported.split_whitespace().map(|names| names.split(',').map(spell).join("/"));
        let lists = [
            ("Options", options.collect_vec()),
            ("Input variables", variables.map(|name| format!("`{name}`")).collect()),
            ("Refused", refused.collect()),
        ];
        let paragraphs = lists
            .iter()
            .filter(|(_, items)| !items.is_empty())
            .map(|(title, items)| format!("**{title}:** {}\n", items.join(", ")));
        format!("## {}\n\n{}", self.name, paragraphs.format("\n"))
    }

    fn help(&self) -> String {
        let own = self.own_options();
        let rows = self.rows().map(|row| &row.syntax).chain(&own);
        let lines = rows.map(|row| format!("  {:<33} {}\n", row.synopsis(), row.help)).join("");
        format!("Usage: {} [OPTIONS...] {}\n\n{lines}", self.name, self.operands)
    }

    fn usage(&self) -> String {
        let words = self.rows().map(|row| format!("[{}]", &row.synopsis()[4..])).chunks(4);
        let lines = words.into_iter().map(|mut line| line.join(" ")).join("\n              ");
        format!("Usage: {} {lines} {}\n", self.name, self.operands)
    }
}

/// Options that have been recognised, and not yet applied.
pub struct Given<T: 'static>(Vec<(&'static Opt<T>, String)>);

impl<T> Default for Given<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Given<T> {
    pub fn has(&self, long: &str) -> bool {
        self.0.iter().any(|(row, _)| row.long == long)
    }
}
