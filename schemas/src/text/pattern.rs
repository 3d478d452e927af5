//! File name patterns: `slurm-%A_%a.out`.

use crate::ids::{JobId, StepId};

/// What Slurm puts for `%a` outside an array.
const NO_TASK: u64 = 4_294_967_294;
const MAX_PADDING: usize = 10;

/// What the letters stand for.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub job: JobId,
    pub array: Option<(JobId, u32)>,
    pub step: StepId,
    pub name: &'a str,
    pub user: &'a str,
    pub node: &'a str,
    pub node_index: u32,
    pub task: u32,
    pub restarts: u32,
}

/// Calls `letter` for each `%[width]letter`; what it declines stays as written.
fn substitute(pattern: &str, mut letter: impl FnMut(char, usize) -> Option<String>) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let mut name = String::new();
    let mut rest = pattern;
    while let Some((before, after)) = rest.split_once('%') {
        name.push_str(before);
        let spec = after.trim_start_matches(|c: char| c.is_ascii_digit());
        let width = after[..after.len() - spec.len()].parse().unwrap_or(0).min(MAX_PADDING);
        let mut chars = spec.chars();
        match chars.next().and_then(|c| if c == '%' { Some(c.into()) } else { letter(c, width) }) {
            Some(text) => {
                name.push_str(&text);
                rest = chars.as_str();
            }
            None => {
                name.push('%');
                rest = after;
            }
        }
    }
    name + rest
}

pub fn expand(pattern: &str, values: Values) -> String {
    let task = values.array.map_or(NO_TASK, |(_, task)| task.into());
    substitute(pattern, |letter, width| {
        let number = |number: u64| format!("{number:0width$}");
        Some(match (letter, values.step) {
            ('A', _) => number(values.array.map_or(values.job, |(array, _)| array).0),
            ('a', _) => number(task),
            ('b', _) => number(task % 10),
            ('j', _) | ('J', StepId::Batch) => number(values.job.0),
            ('J', step) => format!("{}.{step}", number(values.job.0)),
            ('s', StepId::Batch) => "batch".into(),
            ('s', StepId::Number(step)) => number(step.into()),
            ('S', _) => crate::ids::sluid(values.job, values.restarts),
            ('N', _) => values.node.into(),
            ('n', _) => number(values.node_index.into()),
            ('r', _) => number(values.restarts.into()),
            ('t', _) => number(values.task.into()),
            ('u', _) => values.user.into(),
            ('x', _) => values.name.into(),
            _ => return None,
        })
    })
}

/// Whether the name differs between nodes or tasks.
pub fn varies(pattern: &str) -> bool {
    let mut varies = false;
    substitute(pattern, |letter, _| {
        varies |= matches!(letter, 'N' | 'n' | 't');
        None
    });
    varies
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn letters_are_replaced_and_padded() {
        let values = Values {
            job: JobId(12),
            array: Some((JobId(10), 3)),
            step: StepId::Number(0),
            name: "%j",
            user: "ann",
            node: "n1",
            node_index: 0,
            task: 7,
            restarts: 0,
        };
        assert_eq!(expand("%A_%3a-%J-%2t.%N.%u.%x%%%q%", values), "10_003-12.0-07.n1.ann.%j%%q%");
        assert_eq!(expand("\\%j", values), "%j");
        assert!(varies("out.%2t") && !varies("out.%%t"));
    }
}
