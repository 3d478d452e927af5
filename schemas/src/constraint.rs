//! The labels that a job's nodes must have: `a&(b|c)`, `a*2`, `[rack1|rack2]` and `[a*1&b*2]`.

use std::str::FromStr;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    ids::Name,
    text::{Invalid, digits},
};

const MAX_NESTING: usize = 16;
const MAX_ALTERNATIVES: usize = 1024;

/// A node must have every label of one of the lists. With no list, any node will do.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Labels(pub Vec<Vec<Name>>);

impl Labels {
    pub fn accept(&self, labels: &[Name]) -> bool {
        self.0.is_empty() || self.0.iter().any(|all| all.iter().all(|label| labels.contains(label)))
    }
}

/// It travels as its text.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Constraint {
    pub text: String,
    pub each: Labels,
    /// All the nodes have the same one of these lists.
    pub alike: Labels,
    /// At least so many of the nodes have these.
    pub counted: Vec<(Labels, u32)>,
}

impl Constraint {
    pub fn labels(&self) -> impl Iterator<Item = &Name> {
        let counted = self.counted.iter().map(|(labels, _)| labels);
        [&self.each, &self.alike].into_iter().chain(counted).flat_map(|labels| labels.0.iter().flatten())
    }

    /// Operands joined by `&`, `,` and `|`, from left to right.
    fn expression(&mut self, rest: &mut &str, depth: usize) -> Result<Labels, &'static str> {
        let mut lists = self.operand(rest, depth)?.0;
        while let Some((operator @ ("&" | "," | "|"), after)) = rest.split_at_checked(1) {
            *rest = after;
            let right = self.operand(rest, depth)?.0;
            let size = if operator == "|" { lists.len() + right.len() } else { lists.len() * right.len() };
            lists = match operator {
                _ if size > MAX_ALTERNATIVES => return Err("constraint (more than 1024 alternatives)"),
                "|" if lists.iter().chain(&right).any(Vec::is_empty) => {
                    return Err("constraint (a count or bracket beside |)");
                }
                "|" => [lists, right].concat(),
                _ => (lists.iter().cartesian_product(&right))
                    .map(|(left, right)| left.iter().chain(right).unique().cloned().collect())
                    .collect(),
            };
        }
        Ok(Labels(lists))
    }

    /// What has a count or brackets is set aside, and demands nothing of each node.
    fn operand(&mut self, rest: &mut &str, depth: usize) -> Result<Labels, &'static str> {
        const UNBALANCED: &str = "constraint (its parentheses or brackets do not match)";
        let anything = || Labels(vec![Vec::new()]);
        let labels = match rest.split_at_checked(1) {
            _ if depth >= MAX_NESTING => return Err("constraint (nested more than 16 deep)"),
            Some((opening @ ("(" | "["), inside)) => {
                *rest = inside;
                let labels = self.expression(rest, depth + 1)?;
                *rest = rest.strip_prefix(if opening == "(" { ')' } else { ']' }).ok_or(UNBALANCED)?;
                match opening == "[" && labels.0.len() > 1 {
                    true if !self.alike.0.is_empty() => return Err("constraint (two sets of brackets)"),
                    true => {
                        self.alike = labels;
                        anything()
                    }
                    false => labels,
                }
            }
            _ => match take_word(rest) {
                "" => return Err("constraint (a feature's name is missing)"),
                name => Labels(vec![vec![name.into()]]),
            },
        };
        let Some(after) = rest.strip_prefix('*') else { return Ok(labels) };
        *rest = after;
        let count = digits(take_word(rest)).filter(|count| *count > 0).ok_or("constraint (a count is missing)")?;
        self.counted.push((labels, count));
        if self.counted.len() > MAX_ALTERNATIVES { Err("constraint (more than 1024 counts)") } else { Ok(anything()) }
    }
}

fn take_word<'a>(rest: &mut &'a str) -> &'a str {
    let (word, after) = rest.split_at(rest.find(['&', ',', '|', '(', ')', '[', ']', '*']).unwrap_or(rest.len()));
    *rest = after;
    word.trim()
}

impl FromStr for Constraint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (mut constraint, mut rest) = (Self { text: text.into(), ..Self::default() }, text);
        if !text.is_empty() {
            constraint.each = constraint.expression(&mut rest, 0).map_err(|what| Invalid::new(what, text))?;
        }
        let unbalanced = || Invalid::new("constraint (its parentheses or brackets do not match)", text);
        rest.is_empty().then_some(constraint).ok_or_else(unbalanced)
    }
}

impl From<Constraint> for String {
    fn from(constraint: Constraint) -> Self {
        constraint.text
    }
}

impl TryFrom<String> for Constraint {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constraints_become_alternatives_and_counts() {
        let read = |text: &str| {
            let Constraint { each, alike, counted, .. } = text.parse().unwrap();
            let show = |labels: &Labels| labels.0.iter().map(|all| all.join("&")).join("|");
            let counted = counted.iter().map(|(labels, count)| format!("{}*{count}", show(labels))).join(" ");
            format!("{};{};{counted}", show(&each), show(&alike))
        };
        assert_eq!(read("a&(b|c)"), "a&b|a&c;;");
        assert_eq!(read("a|b,c"), "a&c|b&c;;");
        assert_eq!(read("[a|b]&c"), "c;a|b;");
        assert_eq!(read("[(a|b)*1&c*2]"), ";;a|b*1 c*2");
        for text in
            ["a&", "(a", "a)", "[a|b", "a*", "a*2|b", "[a|b]&[c|d]", &"(".repeat(100_000), &["(a|b)"; 40].join("&")]
        {
            assert!(text.parse::<Constraint>().is_err(), "{text}");
        }
    }
}
