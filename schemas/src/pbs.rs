//! What a job is in PBS's words, and the request that those words make.

use std::{cmp::Ordering, fmt::Write};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    api::Refusal,
    config::{ResourceList, Rules, Site, ValueKind},
    ids::Name,
    job::Job,
    limits,
    quota::{GPU, GRES, LICENSE},
    request::{Arrangement, Chunk, Request, Share},
    resources::Resources,
    text::{digits, duration, rlimits, size::MIB},
    time::TimeLimit,
};

pub const VERSION: &str = "23.06.06";
/// It is built in, though a site may create it as it did in PBS.
pub const GPUS: &str = "ngpus";

/// The resources that limit each of a job's processes, with the limit's name in `--propagate`.
const PROCESS_LIMITS: [(&str, &str); 4] = [("pcput", "CPU"), ("pmem", "RSS"), ("pvmem", "AS"), ("file", "FSIZE")];

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The scheduler adds the defaults, and rewrites older forms as `select` and `place`.
    pub resources: ResourceList,
    pub priority: i32,
}

impl Description {
    /// By the kernel's numbers, in its units.
    pub fn process_limits(&self) -> impl Iterator<Item = (u32, u64)> {
        PROCESS_LIMITS.iter().filter_map(|(name, limit)| {
            let (text, (_, number)) =
                (self.resources.get(*name)?, rlimits::ALL.iter().find(|(known, _)| known == limit)?);
            Some((
                *number,
                if *name == "pcput" { parse_duration(text)? } else { parse_size(text)?.saturating_mul(MIB) },
            ))
        })
    }
}

/// In megabytes, rounded up.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let (word, prefix) =
        unit.strip_suffix('w').map_or((1, unit.strip_suffix('b').unwrap_or(&unit)), |prefix| (8, prefix));
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == prefix)?;
    Some(digits::<u64>(number)?.checked_mul(word << (10 * power))?.div_ceil(MIB))
}

pub fn format_size(megabytes: u64) -> String {
    if megabytes > 0 && megabytes.is_multiple_of(1024) {
        format!("{}gb", megabytes / 1024)
    } else {
        format!("{megabytes}mb")
    }
}

/// `[[HOURS:]MINUTES:]SECONDS`
pub fn parse_duration(text: &str) -> Option<u64> {
    let mut parts = text.split('.').next()?.split(':');
    (parts.clone().count() <= 3)
        .then(|| parts.try_fold(0, |seconds, part| Some(seconds * 60 + u64::from(digits::<u32>(part)?))))?
}

pub fn format_duration(seconds: u64) -> String {
    format!("{:02}:{}", seconds / 3600, &duration::long(seconds % 3600)[3..])
}

pub fn parse_boolean(text: &str) -> Option<bool> {
    let place = ["false", "f", "no", "n", "0", "true", "t", "yes", "y", "1"]
        .iter()
        .position(|word| word.eq_ignore_ascii_case(text))?;
    Some(place >= 5)
}

/// What becomes of a resource.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    CountedOnNode,
    MatchedOnNode,
    CountedInCluster,
    /// It only describes the job, or a chunk.
    Neither,
}

pub fn resource(site: &Site, name: &str) -> Result<(ValueKind, Usage), Refusal> {
    Ok(match (name, site.resources.get(name)) {
        ("ncpus" | GPUS, _) => (ValueKind::Long, Usage::CountedOnNode),
        ("mem", _) => (ValueKind::Size, Usage::CountedOnNode),
        ("host" | "vnode" | "arch", _) => (ValueKind::Text, Usage::MatchedOnNode),
        ("mpiprocs" | "ompthreads" | "nodect", _) => (ValueKind::Long, Usage::Neither),
        ("pmem" | "pvmem" | "file", _) => (ValueKind::Size, Usage::Neither),
        ("select" | "place" | "nodes" | "walltime" | "pcput", _) => (ValueKind::Text, Usage::Neither),
        (_, None) => return Err(Refusal::UnknownResource(name.into())),
        (_, Some(own)) if own.flags.contains(['n', 'f']) => (own.kind, Usage::CountedOnNode),
        (_, Some(own)) if own.flags.contains('h') => (own.kind, Usage::MatchedOnNode),
        (_, Some(own)) => (own.kind, if own.flags.contains('q') { Usage::CountedInCluster } else { Usage::Neither }),
    })
}

fn illegal(name: &str, value: &str) -> Refusal {
    Refusal::ResourceValue(format!("{name}={value}"))
}

/// Seconds for `walltime`, and megabytes for a size.
pub fn amount(site: &Site, name: &str, value: &str) -> Result<u64, Refusal> {
    match resource(site, name)?.0 {
        _ if name == "walltime" || name == "pcput" => parse_duration(value),
        ValueKind::Long => digits(value),
        ValueKind::Size => parse_size(value),
        _ => None,
    }
    .filter(|amount| *amount <= limits::AMOUNT)
    .ok_or_else(|| illegal(name, value))
}

pub fn format_amount(site: &Site, name: &str, amount: u64) -> String {
    if resource(site, name).is_ok_and(|(kind, _)| kind == ValueKind::Size) {
        format_size(amount)
    } else {
        amount.to_string()
    }
}

/// The name by which limits know a resource that is counted.
pub fn tracked_name(site: &Site, name: &str) -> Result<Name, Refusal> {
    Ok(match resource(site, name)?.1 {
        _ if name == "ncpus" => "cpu".into(),
        _ if name == "mem" => "mem".into(),
        _ if name == GPUS => GPU.into(),
        Usage::CountedOnNode => format!("{GRES}{name}").into(),
        Usage::CountedInCluster => format!("{LICENSE}{name}").into(),
        _ => return Err(Refusal::ResourceValue(format!("{name} is not a resource that jobs use up"))),
    })
}

pub fn resource_name(tracked: &str) -> &str {
    match tracked {
        "cpu" => "ncpus",
        GPU => GPUS,
        _ => tracked.rsplit('/').next().unwrap_or(tracked),
    }
}

/// Those that a node with this value has, and that a chunk with it wants.
pub fn labels(site: &Site, name: &str, value: &str) -> Result<Vec<Name>, Refusal> {
    Ok(match resource(site, name)?.0 {
        ValueKind::Boolean => vec![
            format!("{}{name}=True", if parse_boolean(value).ok_or_else(|| illegal(name, value))? { "" } else { "!" })
                .into(),
        ],
        ValueKind::Texts => value.split(',').map(|item| format!("{name}={}", item.trim()).into()).collect(),
        ValueKind::Text => vec![format!("{name}={value}").into()],
        _ => vec![format!("{name}={}", format_amount(site, name, amount(site, name, value)?)).into()],
    })
}

/// Each chunk of a `select`, with its count.
pub fn chunks(select: &str) -> impl Iterator<Item = (Option<u32>, impl Iterator<Item = (&str, &str)> + Clone)> {
    select.split('+').map(|chunk| {
        let (first, rest) = chunk.split_once(':').unwrap_or((chunk, ""));
        let (count, rest) = if first.contains('=') { (Some(1), chunk) } else { (digits(first), rest) };
        (count, rest.split(':').filter(|pair| !pair.is_empty()).map(|pair| pair.split_once('=').unwrap_or((pair, ""))))
    })
}

/// `2:ppn=4:fast+n3`
pub fn from_nodes(nodes: &str) -> String {
    let chunk = |written: &str| {
        let mut parts = written.split(':');
        let first = parts.next().unwrap_or_default();
        let mut chunk = digits::<u32>(first).map_or_else(|| format!("1:host={first}"), |count| count.to_string());
        for part in parts {
            _ = match part.split_once('=') {
                Some(("ppn", each)) => write!(chunk, ":ncpus={each}:mpiprocs={each}"),
                Some(("gpus", each)) => write!(chunk, ":{GPUS}={each}"),
                Some(_) => write!(chunk, ":{part}"),
                None => write!(chunk, ":{part}=True"),
            };
        }
        chunk
    };
    nodes.split('+').map(chunk).join("+")
}

/// Leaves `select` and `place` where a job has said the same in an older way, or not at all.
fn modernise(list: &mut ResourceList, site: &Site) -> Result<(), Refusal> {
    let is_of_node = |name: &String| {
        resource(site, name).is_ok_and(|(_, usage)| matches!(usage, Usage::CountedOnNode | Usage::MatchedOnNode))
            || name == "mpiprocs"
            || name == "ompthreads"
    };
    let mut loose: ResourceList = list.extract_if(.., |name, _| is_of_node(name)).collect();
    if let Some(name) =
        list.get("select").and(loose.keys().next().or(list.get_key_value("nodes").map(|(name, _)| name)))
    {
        return Err(Refusal::ResourceValue(format!(
            "\"-lresource=\" cannot be used with \"select\" or \"place\", resource is: {name}"
        )));
    }
    let old = list.remove("nodes").map(|nodes| from_nodes(&nodes));
    let count =
        old.iter().flat_map(|select| chunks(select)).filter_map(|(count, _)| count).fold(0, u32::saturating_add).max(1);
    // What is asked for the whole job is divided among its nodes.
    for (name, value) in loose
        .iter_mut()
        .filter(|(name, _)| count > 1 && resource(site, name).is_ok_and(|(_, usage)| usage == Usage::CountedOnNode))
    {
        *value = format_amount(site, name, amount(site, name, value)?.div_ceil(count.into()));
    }
    let place = if old.is_some() {
        "scatter"
    } else if list.contains_key("select") {
        "free"
    } else {
        "pack"
    };
    let more = loose.iter().map(|(name, value)| format!(":{name}={value}")).join("");
    let select = list.remove("select").or(old).unwrap_or("1".into());
    let whole = |chunk: &str| {
        format!("{chunk}{more}{}", if chunk.contains("ncpus=") || more.contains(":ncpus=") { "" } else { ":ncpus=1" })
    };
    list.insert("select".into(), select.split('+').map(whole).join("+"));
    list.entry("place".into()).or_insert(place.into());
    Ok(())
}

fn chunk<'a>(site: &Site, count: u32, pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Result<Chunk, Refusal> {
    let mut chunk = Chunk { copies: Some(count), ..Chunk::default() };
    for (name, value) in pairs {
        match resource(site, name)?.1 {
            Usage::CountedOnNode => chunk.each.set(&tracked_name(site, name)?, amount(site, name, value)?),
            Usage::MatchedOnNode => chunk.labels.extend(labels(site, name, value)?),
            _ if name == "mpiprocs" || name == "ompthreads" => {
                Some(amount(site, name, value)?)
                    .filter(|each| *each <= limits::TASKS_PER_NODE.into())
                    .ok_or_else(|| illegal(name, value))?;
            }
            _ => return Err(Refusal::ResourceValue(format!("Resource invalid in \"select\" specification: {name}"))),
        }
    }
    (chunk.each.cpus > 0)
        .then_some(chunk)
        .ok_or_else(|| Refusal::ResourceValue("a chunk needs at least one CPU".into()))
}

/// `rules` are the queue's and then the server's.
pub fn resolve(
    list: &mut ResourceList,
    site: &Site,
    rules: [&Rules; 2],
) -> Result<(Request, Option<TimeLimit>), Refusal> {
    let mut defaults: ResourceList = rules.iter().rev().flat_map(|rules| rules.defaults.clone()).collect();
    let default_memory = defaults.remove("mem").and_then(|size| parse_size(&size));
    let has_shape = ["select", "nodes"].iter().any(|name| list.contains_key(*name));
    defaults.retain(|name, _| {
        !has_shape
            || resource(site, name).is_ok_and(|(_, usage)| matches!(usage, Usage::Neither | Usage::CountedInCluster))
    });
    defaults.into_iter().for_each(|(name, value)| _ = list.entry(name).or_insert(value));
    modernise(list, site)?;
    let mut request = Request { memory_is_optional: true, ..Request::default() };
    let mut ranks = 0;
    for (count, pairs) in chunks(&list["select"]).take(limits::CHUNKS + 1) {
        let count = count.filter(|count| *count > 0).ok_or_else(|| illegal("select", &list["select"]))?;
        ranks += u64::from(count) * u64::from(setting(pairs.clone(), "mpiprocs").unwrap_or(1));
        request.chunks.push(chunk(site, count, pairs)?);
    }
    Refusal::check_limit("The number of MPI processes", ranks as usize, limits::HOSTS)?;
    let per_process = list.get("pmem").map(|size| amount(site, "pmem", size)).transpose()?;
    if let Some(megabytes) = per_process.filter(|_| request.minimum().memory_mb == 0) {
        request.chunks.iter_mut().for_each(|chunk| chunk.each.memory_mb = megabytes.saturating_mul(chunk.each.cpus));
    }
    if let Some(megabytes) = default_memory.filter(|_| request.minimum().memory_mb == 0) {
        let each = megabytes.div_ceil(request.min_copies().into());
        request.chunks.iter_mut().for_each(|chunk| chunk.each.memory_mb = each);
    }
    for word in list["place"].split(':') {
        match word {
            "free" | "shared" => {}
            "pack" => request.arrangement = Arrangement::Together,
            "scatter" => request.arrangement = Arrangement::OnHostsApart,
            "vscatter" => request.arrangement = Arrangement::Apart,
            "excl" | "exclhost" => (request.exclusive, request.whole_hosts) = (true, word == "exclhost"),
            _ => return Err(illegal("place", word)),
        }
    }
    let is_apart = matches!(request.arrangement, Arrangement::Apart | Arrangement::OnHostsApart);
    request.chunks.iter_mut().for_each(|chunk| chunk.copies_per_node = is_apart.then_some(1));
    for (name, value) in &*list {
        PROCESS_LIMITS
            .iter()
            .filter(|(known, _)| known == name)
            .try_for_each(|_| amount(site, name, value).map(drop))?;
        if resource(site, name)?.1 == Usage::CountedInCluster {
            request.licenses.set(&tracked_name(site, name)?, amount(site, name, value)?);
        }
    }
    let seconds = list.get("walltime").map(|text| amount(site, "walltime", text)).transpose()?;
    list.extend(seconds.map(|seconds| ("walltime".into(), format_duration(seconds))));
    check_bounds(&request.totals(), seconds, site, rules)?;
    Ok((request, seconds.map(TimeLimit::Seconds)))
}

fn check_bounds(totals: &Resources, seconds: Option<u64>, site: &Site, rules: [&Rules; 2]) -> Result<(), Refusal> {
    let sides = [
        ("max", rules.map(|own| &own.maximums), Ordering::Greater),
        ("min", rules.map(|own| &own.minimums), Ordering::Less),
    ];
    for (side, lists, beyond) in sides {
        for (name, bound) in lists.into_iter().flatten().unique_by(|(name, _)| *name) {
            let asked = if name == "walltime" { seconds } else { Some(totals.get(&tracked_name(site, name)?)) };
            let allowed = amount(site, name, bound)?;
            if asked.is_some_and(|asked| asked > 0 && asked.cmp(&allowed) == beyond) {
                return Err(Refusal::PastMaximum(format!("resources_{side}.{name} is {bound}")));
            }
        }
    }
    Ok(())
}

fn setting<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>, name: &str) -> Option<u32> {
    pairs.filter(|(key, _)| *key == name).last().and_then(|(_, value)| digits(value))
}

/// One copy of a chunk, where it runs.
pub struct Placed<'a> {
    pub chunk: &'a Chunk,
    pub share: &'a Share,
    pub ranks: u32,
    pub threads: u64,
}

/// In the order of `select`, but for the one on which the script runs, which is first.
pub fn placed(job: &Job) -> Vec<Placed<'_>> {
    let select = job.spec.pbs.as_ref().and_then(|own| own.resources.get("select"));
    let (mut written, mut all) = (select.into_iter().flat_map(|select| chunks(select)), Vec::new());
    for (place, chunk) in job.spec.request.chunks.iter().enumerate() {
        let pairs = written.next().map(|(_, pairs)| pairs);
        let given = |name| setting(pairs.clone()?, name);
        let (ranks, threads) = (given("mpiprocs").unwrap_or(1), given("ompthreads").map_or(chunk.each.cpus, u64::from));
        for share in &job.shares {
            let copies =
                if share.by_chunk.is_empty() { share.tasks } else { share.by_chunk.get(place).copied().unwrap_or(0) };
            all.extend((0..copies).map(|_| Placed { chunk, share, ranks, threads }));
        }
    }
    all
}

/// `7.server`, `7[].server` or `7[3].server`
pub fn job_id(job: &Job, server: &str) -> String {
    match job.array_task() {
        Some((array, task)) => format!("{array}[{task}].{server}"),
        None => format!("{}{}.{server}", job.family(), if job.array.is_some() { "[]" } else { "" }),
    }
}

/// A line for each MPI process.
pub fn node_file(job: &Job) -> String {
    placed(job)
        .iter()
        .flat_map(|placed| std::iter::repeat_n(placed.share.host(), placed.ranks as usize))
        .flat_map(|host| [&**host, "\n"])
        .collect()
}

pub fn variables(job: &Job, server: &str) -> Vec<(&'static str, String)> {
    let (cpus, threads) = placed(job).first().map_or((1, 1), |first| (first.chunk.each.cpus, first.threads));
    let mut all = vec![
        ("PBS_JOBID", job_id(job, server)),
        ("PBS_JOBNAME", job.spec.name.clone()),
        ("PBS_QUEUE", job.partition_list()),
        ("PBS_O_QUEUE", job.partition_list()),
        ("PBS_JOBDIR", job.spec.work_dir.clone()),
        ("PBS_ENVIRONMENT", if job.spec.batch.is_some() { "PBS_BATCH" } else { "PBS_INTERACTIVE" }.into()),
        ("NCPUS", cpus.to_string()),
        ("OMP_NUM_THREADS", threads.to_string()),
    ];
    all.extend(job.array_task().into_iter().flat_map(|(array, task)| {
        [("PBS_ARRAY_INDEX", task.to_string()), ("PBS_ARRAY_ID", format!("{array}[].{server}"))]
    }));
    all
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn resolved(written: &str) -> Result<(ResourceList, Request), Refusal> {
        let mut list = written
            .split(',')
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let (site, rules) = (Site::default(), Rules::default());
        resolve(&mut list, &site, [&rules; 2]).map(|(request, _)| (list, request))
    }

    #[test]
    fn older_forms_become_chunks() {
        let select =
            |written| resolved(written).map(|(list, _)| format!("{} {}", list["select"], list["place"])).unwrap();
        assert_eq!(select("nodes=2:ppn=2,mem=3gb"), "2:ncpus=2:mpiprocs=2:mem=1536mb scatter");
        assert_eq!(select("ncpus=4"), "1:ncpus=4 pack");
        assert_eq!(select("select=2:mem=1GB+ncpus=3"), "2:mem=1GB:ncpus=1+ncpus=3 free");
        assert_eq!(resolved("select=2:mem=1GB+ncpus=3").unwrap().1.minimum(), Resources::new(5, 2048));
        assert_eq!(resolved("bar=1").unwrap_err(), Refusal::UnknownResource("bar".into()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_resolved_list_resolves_to_itself(written in "((select|nodes|mem|walltime|ncpus)=([0-9]{1,2}|[:+]|ppn=2|ncpus=|mem=|gb){1,5},){0,2}") {
            if let Ok((list, request)) = resolved(&written) {
                let again = list.iter().map(|(name, value)| format!("{name}={value}")).join(",");
                prop_assert_eq!(resolved(&again), Ok((list, request)));
            }
        }
    }
}
