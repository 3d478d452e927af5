//! The values of the options that only `sbatch`, `srun` and `salloc` have.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster_schemas::{
    ids::Name,
    job::{ArraySpec, Mail, Occasion, WarningSignal},
    limits,
    request::{NodeRange, Shape},
    step::{Binding, CpuBinding, Distribution, MemoryNodes, Program},
    text::{IndexSet, digits},
};

use crate::slurm::signals;

const MAX_NESTING: usize = 16;
const MAX_ALTERNATIVES: usize = 1024;

pub fn count(text: &str) -> Result<u32> {
    let (number, factor) = text.strip_suffix(['k', 'K']).map_or((text, 1), |number| (number, 1024));
    let count = digits::<u32>(number)
        .and_then(|number| number.checked_mul(factor))
        .filter(|count| (1..=limits::TASKS).contains(count));
    count.with_context(|| format!("Invalid numeric value \"{text}\": it must be from 1 to {}", limits::TASKS))
}

pub fn node_range(text: &str) -> Result<NodeRange> {
    let (min, max) = text.split_once('-').unwrap_or((text, text));
    let range = NodeRange { min: count(min)?, max: count(max)? };
    ensure!(range.min <= range.max, "the range \"{text}\" runs backwards");
    Ok(range)
}

pub fn yes_or_no(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "" | "1" | "yes" => Ok(true),
        "0" | "no" => Ok(false),
        _ => bail!("\"{text}\" is not yes or no"),
    }
}

pub fn array(text: &str) -> Result<ArraySpec> {
    let (tasks, throttle) = text.split_once('%').unwrap_or((text, "0"));
    let invalid = || {
        format!(
            "Invalid job array specification \"{text}\": it is FIRST[-LAST[:STEP]],...[%MOST], ascending, up to {}",
            limits::ARRAY_INDEX
        )
    };
    let tasks = tasks.trim_matches(['[', ']']).parse::<IndexSet>().ok().with_context(invalid)?;
    Ok(ArraySpec { tasks, throttle: Some(digits(throttle).with_context(invalid)?).filter(|most| *most > 0) })
}

/// `[B:]SIGNAL[@SECONDS]`
pub fn warning_signal(text: &str) -> Result<WarningSignal> {
    let (rest, to_batch) = text.strip_prefix("B:").map_or((text, false), |rest| (rest, true));
    let (signal, lead) = rest.split_once('@').unwrap_or((rest, "60"));
    let lead_seconds =
        digits::<u16>(lead).with_context(|| format!("\"{lead}\" is not a number of seconds up to 65535"))?.into();
    Ok(WarningSignal { signal: signals::parse(signal)?, lead_seconds, to_batch })
}

/// Features joined by `&`, `,` and `|`, from left to right, with parentheses: as lists, of which a
/// node must have one whole.
pub fn constraint(text: &str) -> Result<Vec<Vec<Name>>> {
    ensure!(!text.contains(['[', ']', '*']), "counts and brackets, as in \"{text}\", are not supported");
    let mut rest = text;
    let lists = expression(&mut rest, 0)?;
    ensure!(rest.is_empty(), "the parentheses of \"{text}\" do not match");
    Ok(lists)
}

fn expression(rest: &mut &str, depth: usize) -> Result<Vec<Vec<Name>>> {
    let mut lists = operand(rest, depth)?;
    while let Some((operator @ ("&" | "," | "|"), after)) = rest.split_at_checked(1) {
        *rest = after;
        let right = operand(rest, depth)?;
        let size = if operator == "|" { lists.len() + right.len() } else { lists.len() * right.len() };
        ensure!(size <= MAX_ALTERNATIVES, "it has more than {MAX_ALTERNATIVES} alternatives");
        lists = match operator {
            "|" => [lists, right].concat(),
            _ => lists
                .iter()
                .cartesian_product(&right)
                .map(|(left, right)| left.iter().chain(right).unique().cloned().collect())
                .collect(),
        };
    }
    Ok(lists)
}

fn operand(rest: &mut &str, depth: usize) -> Result<Vec<Vec<Name>>> {
    ensure!(depth < MAX_NESTING, "it is nested more than {MAX_NESTING} deep");
    if let Some(inside) = rest.strip_prefix('(') {
        *rest = inside;
        let lists = expression(rest, depth + 1)?;
        *rest = rest.strip_prefix(')').context("a parenthesis is not closed")?;
        return Ok(lists);
    }
    let (name, after) = rest.split_at(rest.find(['&', ',', '|', '(', ')']).unwrap_or(rest.len()));
    ensure!(!name.trim().is_empty(), "a feature's name is missing");
    *rest = after;
    Ok(vec![vec![name.trim().into()]])
}

/// `SOCKETS[:CORES[:THREADS]]`, where `*` demands nothing.
pub fn topology(shape: &mut Shape, text: &str) -> Result<()> {
    ensure!(text.split(':').count() <= 3, "\"{text}\" has more than three parts");
    let places = [&mut shape.sockets, &mut shape.cores_per_socket, &mut shape.threads_per_core];
    text.split(':')
        .zip(places)
        .filter(|(part, _)| *part != "*")
        .try_for_each(|(part, place)| count(part).map(|least| *place = least))
}

pub fn threads_of_hint(text: &str) -> Result<u32> {
    match text {
        "multithread" => Ok(0),
        "nomultithread" | "compute_bound" => Ok(1),
        _ => bail!("\"{text}\" is unknown or not supported"),
    }
}

pub fn mail_types(mail: &mut Mail, list: &str) -> Result<()> {
    use Occasion::*;
    for word in list.to_ascii_uppercase().split(',') {
        match word {
            "ALL" => mail.occasions.extend([Begin, End, Fail, Requeue]),
            "BEGIN" => mail.occasions.push(Begin),
            "END" => mail.occasions.push(End),
            "FAIL" => mail.occasions.push(Fail),
            "REQUEUE" => mail.occasions.push(Requeue),
            "TIME_LIMIT" => mail.occasions.push(TimeLimit),
            "ARRAY_TASKS" => mail.each_task = true,
            // There are no burst buffers, so the occasion never comes.
            "STAGE_OUT" => {}
            "NONE" => {
                mail.occasions.clear();
                break;
            }
            _ => bail!("\"{word}\" is unknown or not supported"),
        }
    }
    Ok(())
}

/// The file of `--multi-prog`: a line for each program, after its ranks or `*`.
pub fn programs(path: &str) -> Result<Vec<Program>> {
    let (text, mut programs) = (crate::slurm::values::text_file(path)?, Vec::new());
    for (line, number) in text.lines().zip(1..) {
        let program = || match &shlex::split(line).context("a quotation mark is not closed")?[..] {
            [] => Ok(None),
            [_] => bail!("it has no program after the ranks"),
            [ranks, words @ ..] => {
                Ok(Some(Program { ranks: (ranks != "*").then(|| ranks.parse()).transpose()?, words: words.into() }))
            }
        };
        programs.extend(program().with_context(|| format!("line {number} of {path}"))?);
    }
    ensure!(!programs.is_empty(), "{path} names no program");
    Ok(programs)
}

pub fn distribution(text: &str) -> Result<Distribution> {
    match text.split_once('=') {
        Some(("plane", size)) => Ok(Distribution::Plane(count(size)?)),
        None if ["block", "*", "block:block"].contains(&text) => Ok(Distribution::Block),
        None if text == "cyclic" => Ok(Distribution::Plane(1)),
        _ => bail!("\"{text}\" is not supported, only block, cyclic and plane=SIZE"),
    }
}

/// Splits `verbose,map_cpu:0,1` into its plain words and its list, which takes the rest.
fn binding_words(text: &str, mut word: impl FnMut(&str) -> bool, kind: &str) -> Result<Option<Vec<IndexSet>>> {
    let mut words = text.split(',').peekable();
    let mut sets = None;
    while let Some(next) = words.next() {
        match next.split_once([':', '=']).and_then(|(form, first)| Some((form.strip_suffix(kind)?, first))) {
            Some((form @ ("map_" | "mask_"), first)) => {
                let entries = [first].into_iter().chain(words.peeking_take_while(|entry| {
                    entry.starts_with(|c: char| c.is_ascii_hexdigit()) && *entry != "cores"
                }));
                sets = Some(entries.map(|entry| binding_entry(entry, form == "mask_")).flatten_ok().try_collect()?);
            }
            _ => ensure!(word(&next.to_ascii_lowercase()), "\"{next}\" is unknown or not supported"),
        }
    }
    Ok(sets)
}

/// A number or a hexadecimal mask, perhaps with `*REPEATS`.
fn binding_entry(text: &str, is_mask: bool) -> Result<Vec<IndexSet>> {
    let (entry, repeats) = text.split_once('*').unwrap_or((text, "1"));
    let set = if is_mask {
        let nibbles: Option<Vec<u32>> =
            entry.trim_start_matches("0x").chars().rev().map(|digit| digit.to_digit(16)).collect();
        let bits = |nibbles: Vec<u32>| {
            (0..4 * nibbles.len() as u32).filter(|bit| nibbles[*bit as usize / 4] >> (bit % 4) & 1 == 1).collect()
        };
        nibbles.map(bits).filter(|set: &IndexSet| !set.is_empty())
    } else {
        digits::<u16>(entry).map(|number| IndexSet::one(number.into()))
    };
    let repeats = count(repeats)?.min(limits::TASKS_PER_NODE);
    Ok(vec![
        set.with_context(|| format!("\"{entry}\" is not a valid {}", if is_mask { "mask" } else { "number" }))?;
        repeats as usize
    ])
}

pub fn cpu_binding(binding: &mut Binding, text: &str) -> Result<()> {
    let word = |word: &str| {
        match word {
            "q" | "quiet" => binding.report_cpus = false,
            "v" | "verbose" => binding.report_cpus = true,
            "no" | "none" => binding.cpus = CpuBinding::None,
            "rank" | "cores" | "core" | "threads" | "thread" => binding.cpus = CpuBinding::Split,
            _ => return false,
        }
        true
    };
    binding_words(text, word, "cpu")?.into_iter().for_each(|sets| binding.cpus = CpuBinding::Sets(sets));
    Ok(())
}

pub fn memory_binding(binding: &mut Binding, text: &str) -> Result<()> {
    let word = |word: &str| {
        match word {
            "q" | "quiet" => binding.report_memory = false,
            "v" | "verbose" => binding.report_memory = true,
            "p" | "prefer" => binding.prefer_memory = true,
            "no" | "none" => binding.memory = MemoryNodes::Any,
            "local" => binding.memory = MemoryNodes::Local,
            "rank" => binding.memory = MemoryNodes::Rank,
            _ => return false,
        }
        true
    };
    binding_words(text, word, "mem")?.into_iter().for_each(|sets| binding.memory = MemoryNodes::Sets(sets));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constraints_become_alternatives() {
        let read = |text: &str| constraint(text).map(|lists| lists.iter().map(|all| all.join("&")).join("|"));
        assert_eq!(read("a&(b|c)").unwrap(), "a&b|a&c");
        assert_eq!(read("a|b,c").unwrap(), "a&c|b&c");
        for text in ["", "a&", "(a", "a)", "[a|b]", "a*2", &"(".repeat(100_000), &["(a|b)"; 40].join("&")] {
            assert!(read(text).is_err(), "{text}");
        }
    }

    #[test]
    fn maps_and_masks_are_read() {
        let mut binding = Binding::default();
        cpu_binding(&mut binding, "mask_cpu:0x3*2,10,verbose").unwrap();
        let sets = ["0-1", "0-1", "4"].map(|set| set.parse().unwrap());
        assert_eq!((&binding.cpus, binding.report_cpus), (&CpuBinding::Sets(sets.into()), true));
        assert!(cpu_binding(&mut binding, "map_cpu:x").is_err() && cpu_binding(&mut binding, "ldoms").is_err());
    }
}
