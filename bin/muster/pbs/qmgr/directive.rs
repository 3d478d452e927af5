//! The grammar of a directive.

use anyhow::{Context, Result, anyhow, ensure};
use muster_schemas::text::unquoted;

use crate::{pbs::job_options, slurm::values::keyword};

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    Create,
    Delete,
    Set,
    Unset,
    List,
    Print,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Server,
    Sched,
    Queue,
    Node,
    Resource,
}

impl Kind {
    pub fn has_names(self) -> bool {
        !matches!(self, Self::Server | Self::Sched)
    }

    pub fn unknown(self) -> anyhow::Error {
        anyhow!("Unknown {}", format!("{self:?}").to_lowercase())
    }
}

pub struct Setting {
    pub name: String,
    /// From `+=` and `-=`: whether it adds.
    pub adds: Option<bool>,
    pub value: Option<String>,
}

pub struct Directive {
    pub verb: Verb,
    pub kind: Kind,
    pub names: Vec<String>,
    pub settings: Vec<Setting>,
}

/// The directives of a line, without its comment.
pub fn split(line: &str) -> Vec<&str> {
    let (mut parts, mut start, mut quote) = (Vec::new(), 0, None);
    for (place, letter) in line.char_indices().chain([(line.len(), '\n')]) {
        quote = if quote == Some(letter) { None } else { quote.or("'\"".contains(letter).then_some(letter)) };
        if (quote.is_none() && ";#\n".contains(letter)) || place == line.len() {
            parts.push(line[std::mem::replace(&mut start, place + 1)..place].trim());
        }
        if quote.is_none() && letter == '#' {
            break;
        }
    }
    parts.into_iter().filter(|part| !part.is_empty()).collect()
}

fn word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// What a shell has taken the quotation marks from, such as a list of limits, is still one value.
fn settings(text: &str, have_values: bool) -> Result<Vec<Setting>> {
    let mut all: Vec<Setting> = Vec::new();
    for item in job_options::split(text) {
        let pair = item.split_once('=').filter(|_| !item.starts_with('['));
        match (pair, all.last_mut().and_then(|last| last.value.as_mut())) {
            (Some((name, value)), _) if have_values => {
                let adds = name.chars().last().filter(|sign| "+-".contains(*sign)).map(|sign| sign == '+');
                all.push(Setting {
                    name: name.trim_end_matches(['+', '-']).trim().into(),
                    adds,
                    value: Some(unquoted(value.trim()).into()),
                });
            }
            (None, Some(before)) => *before += &format!(",{item}"),
            (None, None) if !have_values => all.push(Setting { name: item.into(), adds: None, value: None }),
            _ => return Err(anyhow!("Syntax error at \"{item}\"")),
        }
    }
    Ok(all)
}

impl Directive {
    pub fn parse(text: &str) -> Result<Self> {
        let (typed_verb, rest) = word(text);
        let (typed_kind, rest) = word(rest);
        let verb = match keyword(typed_verb, "create delete set unset list print")
            .with_context(|| format!("the directive {typed_verb} is unknown, or not supported by Muster"))?
        {
            "create" => Verb::Create,
            "delete" => Verb::Delete,
            "set" => Verb::Set,
            "unset" => Verb::Unset,
            "list" => Verb::List,
            _ => Verb::Print,
        };
        let kind = match keyword(typed_kind, "server sched queues nodes resources")
            .with_context(|| format!("the object type \"{typed_kind}\" is unknown, or not supported by Muster"))?
        {
            "server" => Kind::Server,
            "sched" => Kind::Sched,
            "queues" => Kind::Queue,
            "nodes" => Kind::Node,
            _ => Kind::Resource,
        };
        let ((first, after), have_values) = (word(rest), matches!(verb, Verb::Create | Verb::Set));
        // The server's name may be given, and says nothing.
        let is_name = kind.has_names()
            || (!first.contains(['=', ','])
                && !after.starts_with(['=', '+', '-', ','])
                && (!after.is_empty() || first == "default"));
        let (names, rest) = if is_name { (first, after) } else { ("", rest) };
        let names: Vec<String> = names
            .split(',')
            .filter_map(|name| unquoted(name).split('@').next())
            .filter(|name| !name.is_empty())
            .map(String::from)
            .collect();
        let settings = settings(rest, have_values)?;
        let is_shown = matches!(verb, Verb::List | Verb::Print);
        ensure!(
            is_shown || !kind.has_names() || !names.is_empty() || (first.starts_with('@') && verb != Verb::Delete),
            "give the name"
        );
        ensure!(!settings.is_empty() || !matches!(verb, Verb::Set | Verb::Unset), "give the attributes");
        Ok(Self { verb, kind, names, settings })
    }
}
