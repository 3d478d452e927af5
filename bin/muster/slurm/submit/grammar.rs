//! The values of the options that only `sbatch`, `srun` and `salloc` have.

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use muster_schemas::{
    job::{ArraySpec, Mail, Occasion, WarningSignal},
    limits,
    request::{NodeRange, Shape},
    step::{Binding, CpuBinding, Distribution, Domain, MemoryNodes, Program, SocketOrder},
    text::{IndexSet, digits},
};

use super::Options;
use crate::slurm::signals;

pub fn count(text: &str) -> Result<u32> {
    let scaled = |letters, factor| Some((text.strip_suffix::<[char; 2]>(letters)?, factor));
    let (number, factor) = scaled(['k', 'K'], 1 << 10).or(scaled(['m', 'M'], 1 << 20)).unwrap_or((text, 1));
    let count = digits::<u32>(number)
        .and_then(|number| number.checked_mul(factor))
        .filter(|count| (1..=limits::TASKS).contains(count));
    count.with_context(|| format!("Invalid numeric value \"{text}\": it must be from 1 to {}", limits::TASKS))
}

/// `COUNT[@LONGEST-WAIT]`
pub fn switches(text: &str) -> Result<(u32, Option<u32>)> {
    let (most, wait) = text.split_once('@').map_or((text, None), |(most, wait)| (most, Some(wait)));
    let seconds = wait.map(muster_schemas::text::duration::parse_seconds).transpose()?;
    Ok((count(most)?, seconds.map(|seconds| seconds.try_into().unwrap_or(u32::MAX))))
}

pub fn node_range(text: &str) -> Result<NodeRange> {
    let (min, max) = text.split_once('-').unwrap_or((text, text));
    let range = NodeRange { min: count(min)?, max: count(max)? };
    ensure!(range.min <= range.max, "the range \"{text}\" runs backwards");
    Ok(range)
}

/// A range; or a list such as `1,5` or `1-15:4`, which gives the counts too.
pub fn node_counts(text: &str) -> Result<(NodeRange, Vec<u32>)> {
    if !text.contains([',', ':']) {
        return Ok((node_range(text)?, Vec::new()));
    }
    let counts: Vec<u32> = text.parse::<IndexSet>()?.iter().take(limits::NODE_COUNTS + 1).collect();
    ensure!(
        counts.len() <= limits::NODE_COUNTS && !counts.contains(&0),
        "\"{text}\" has a zero, or more than {} counts",
        limits::NODE_COUNTS
    );
    Ok((NodeRange { min: counts[0], max: counts[counts.len() - 1] }, counts))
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
    let (rest, to_batch) =
        text.strip_prefix("B:").or(text.strip_prefix("b:")).map_or((text, false), |rest| (rest, true));
    let (signal, lead) = rest.split_once('@').unwrap_or((rest, "60"));
    let lead_seconds =
        digits::<u16>(lead).with_context(|| format!("\"{lead}\" is not a number of seconds up to 65535"))?.into();
    Ok(WarningSignal { signal: signals::parse(signal)?, lead_seconds, to_batch })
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

pub fn hint(options: &mut Options, text: &str) -> Result<()> {
    let (threads, sockets) = match text {
        "multithread" => (0, SocketOrder::Block),
        "nomultithread" | "compute_bound" => (1, SocketOrder::Block),
        "memory_bound" => (1, SocketOrder::Cyclic),
        _ => bail!("\"{text}\" is not multithread, nomultithread, compute_bound or memory_bound"),
    };
    (options.resources.shape.threads_per_core, options.binding.sockets) = (threads, sockets);
    Ok(())
}

pub fn mail_types(mail: &mut Mail, list: &str) -> Result<()> {
    use Occasion::*;
    for word in list.to_ascii_uppercase().split(',') {
        match word {
            "ALL" => mail.occasions.extend([Begin, End, Fail, Requeue, HopelessDependency]),
            "BEGIN" => mail.occasions.push(Begin),
            "END" => mail.occasions.push(End),
            "FAIL" => mail.occasions.push(Fail),
            "REQUEUE" => mail.occasions.push(Requeue),
            "TIME_LIMIT" => mail.occasions.push(TimeLimit),
            "TIME_LIMIT_50" => mail.occasions.push(TimeUsed(50)),
            "TIME_LIMIT_80" => mail.occasions.push(TimeUsed(80)),
            "TIME_LIMIT_90" => mail.occasions.push(TimeUsed(90)),
            "INVALID_DEPEND" => mail.occasions.push(HopelessDependency),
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

/// `NODES[:SOCKETS[:CORES]][,Pack|NoPack]`
pub fn distribution(options: &mut Options, text: &str) -> Result<()> {
    let lower = text.to_ascii_lowercase();
    let (levels, packing) = match lower.split_once(',') {
        None if lower.ends_with("pack") => ("*", &*lower),
        split => split.unwrap_or((&lower, "nopack")),
    };
    let (mut levels, invalid) = (levels.split(':'), || anyhow!("\"{text}\" is not a distribution"));
    options.distribution = match levels.next().unwrap_or_default() {
        "block" | "*" | "" => Distribution::Block,
        "cyclic" => Distribution::Plane(1),
        "arbitrary" => Distribution::Arbitrary(Vec::new()),
        "plane" => Distribution::Plane(count(&std::env::var("SLURM_DIST_PLANESIZE").context("plane needs a size")?)?),
        other => Distribution::Plane(count(other.strip_prefix("plane=").ok_or_else(invalid)?)?),
    };
    let orders = levels.map(|level| match level {
        "block" | "*" => Ok(SocketOrder::Block),
        "cyclic" => Ok(SocketOrder::Cyclic),
        "fcyclic" => Ok(SocketOrder::FullCyclic),
        _ => Err(invalid()),
    });
    let orders: Vec<SocketOrder> = orders.try_collect()?;
    ensure!(orders.len() <= 2 && ["pack", "nopack"].contains(&packing), invalid());
    (options.binding.sockets, options.pack) = (orders.first().copied().unwrap_or_default(), packing == "pack");
    if let Some(size) = lower.strip_prefix("plane=") {
        options.for_steps.push(("SLURM_DIST_PLANESIZE", size.into()));
    }
    Ok(())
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
            "rank" | "threads" | "thread" => binding.cpus = CpuBinding::Split,
            "cores" | "core" => binding.cpus = CpuBinding::Whole(Domain::Core),
            "sockets" | "socket" => binding.cpus = CpuBinding::Whole(Domain::Socket),
            "ldoms" | "ldom" | "rank_ldom" => binding.cpus = CpuBinding::Whole(Domain::Numa),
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
    fn maps_and_masks_are_read() {
        let mut binding = Binding::default();
        cpu_binding(&mut binding, "mask_cpu:0x3*2,10,verbose").unwrap();
        let sets = ["0-1", "0-1", "4"].map(|set| set.parse().unwrap());
        assert_eq!((&binding.cpus, binding.report_cpus), (&CpuBinding::Sets(sets.into()), true));
        assert!(cpu_binding(&mut binding, "map_cpu:x").is_err() && cpu_binding(&mut binding, "boards").is_err());
    }
}
