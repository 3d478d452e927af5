//! The options that ask for GPUs and other generic resources.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{failure::verbatim, locate, options::items};
use muster_schemas::{
    api::scheduler::ListNodes,
    gres::{self, SHARD, Wish},
    quota::{GPU, GRES},
};

use super::{grammar::count, resources::ResourceOptions};

const INVALID: &str = "Invalid generic resource (gres) specification";

pub fn list(options: &mut ResourceOptions, text: &str) -> Result<()> {
    if text == "help" || text == "list" {
        let nodes = locate::connect()?.call(&ListNodes::default())?.nodes;
        let names = nodes.iter().flat_map(|node| gres::items(&node.config.resources)).map(|item| item.name).unique();
        println!("Valid gres options are:{}", names.map(|name| format!("\n{name}[[:type]:count]")).join(""));
        return Err(verbatim(0, ""));
    }
    options.gres.is_none = text.eq_ignore_ascii_case("none");
    options.gres.listed = if options.gres.is_none { Wish::default() } else { Wish::parse("", text)? };
    Ok(())
}

/// `[TYPE:]COUNT,…`
pub fn gpus(text: &str) -> Result<Wish> {
    let has_count = |item: &str| item.rsplit(':').next().and_then(gres::parse_count).is_some();
    ensure!(text.split(',').all(has_count), "\"{text}\" is not [TYPE:]COUNT");
    Ok(Wish::parse("gpu:", text)?)
}

/// `cpu=4,gres/gpu:a100=2`
pub fn per_task(options: &mut ResourceOptions, text: &str) -> Result<()> {
    let (generic, others): (Vec<_>, Vec<_>) =
        items(text).partition(|item| item.starts_with(GRES) || item.starts_with("gres:"));
    for item in others {
        let cpus = item.strip_prefix("cpu=").or(item.strip_prefix("cpu:"));
        options.cpus_per_task =
            Some(count(cpus.with_context(|| format!("\"{item}\" is not supported, only cpu and gres"))?)?);
    }
    if !generic.is_empty() {
        options.gres.per_task = Wish::parse("", &generic.join(",").replace("gres:", ""))?;
    }
    Ok(())
}

/// `gres/gpu:RULE`
pub fn tres_binding(options: &mut ResourceOptions, text: &str) -> Result<()> {
    let rule = [GPU, SHARD].iter().find_map(|name| text.strip_prefix(name)?.strip_prefix(':'));
    options.gres.binding =
        Some(rule.filter(|rule| !rule.contains('+')).context("only GPUs and their shards can be bound")?.parse()?);
    Ok(())
}

pub fn frequency(text: &str) -> Result<gres::Frequency> {
    let advice = "it is a list of [memory=]low, medium, highm1, high or MHz, and verbose";
    let command = std::env::args_os().next().map(|called| super::base_name(&called)).unwrap_or_default();
    let error = |text: &str| format!("{command}: error: {text}\n");
    text.parse().map_err(|_| verbatim(255, error(&format!("Invalid --gpu-freq argument: gpu:{text}")) + &error(advice)))
}

pub fn flags(list: &str) -> Result<()> {
    let is_always_so =
        |flag: &String| ["disable-binding", "allow-task-sharing", "multiple-tasks-per-sharing"].contains(&&**flag);
    items(list).find(|flag| !is_always_so(flag)).map_or(Ok(()), |flag| bail!("\"{flag}\" is unknown or not supported"))
}

impl ResourceOptions {
    /// Works out the counts that follow from the others. A step may rely on its job for what is missing.
    pub(super) fn reconcile_gres(&mut self, is_step: bool) -> Result<()> {
        let asked = &mut self.gres;
        let (per_node, each) = (asked.per_node(self.shape.sockets).get(GPU), u64::from(asked.tasks_per_gpu));
        let narrow = |count: u64| u32::try_from(count).context("that makes too many tasks");
        ensure!(
            asked.listed.gpus() == 0 || asked.gpus_per_node.gpus() == 0,
            "--gpus-per-node and --gres=gpu are mutually exclusive"
        );
        ensure!(asked.gpus.text.matches(',').count() == 0, "--gpus takes one type; --gpus-per-node takes several");
        ensure!(
            asked.gpus_per_socket.gpus() == 0 || self.shape.sockets > 0,
            "{INVALID}: --gpus-per-socket option requires --sockets-per-node specification"
        );
        if each > 0 {
            ensure!(asked.per_task.gpus() == 0, "--ntasks-per-gpu and --gpus-per-task are mutually exclusive");
            match (asked.gpus.gpus(), self.tasks.map(u64::from)) {
                _ if per_node > 0 => self.tasks_per_node = Some(narrow(per_node.saturating_mul(each))?),
                (0, Some(tasks)) if tasks % each == 0 => asked.gpus = gpus(&(tasks / each).to_string())?,
                (0, None) if is_step => {}
                (0, _) => {
                    bail!("{INVALID}: --ntasks-per-gpu needs a number of GPUs, or a number of tasks that it divides")
                }
                (all, tasks) => {
                    let implied = all.saturating_mul(each);
                    ensure!(
                        is_step || tasks.is_none_or(|tasks| tasks == implied),
                        "{INVALID}: {all} GPUs make {implied} tasks"
                    );
                    self.tasks = Some(narrow(implied)?);
                }
            }
        }
        let (all, per_task) = (asked.gpus.gpus(), asked.per_task.gpus());
        let exactly = |whole: u64, part: u64, what: &str| {
            ensure!(
                whole.is_multiple_of(part),
                "{INVALID}: {whole} GPUs are no multiple of the {part} for each {what}"
            );
            narrow(whole / part)
        };
        if per_task > 0 && per_node > 0 {
            let tasks = exactly(per_node, per_task, "task")?;
            ensure!(
                *self.tasks_per_node.get_or_insert(tasks) == tasks,
                "{INVALID}: the GPUs of a node make {tasks} tasks"
            );
        }
        if all > 0 && per_task > 0 {
            let tasks = exactly(all, per_task, "task")?;
            ensure!(*self.tasks.get_or_insert(tasks) == tasks, "{INVALID}: the GPUs make {tasks} tasks");
        } else if all > 0 && per_node > 0 {
            let nodes = exactly(all, per_node, "node")?;
            ensure!(
                self.nodes.is_none_or(|range| (range.min..=range.max).contains(&nodes)),
                "{INVALID}: the GPUs make {nodes} nodes"
            );
            self.nodes = Some(muster_schemas::request::NodeRange { min: nodes, max: nodes });
        }
        ensure!(all == 0 || self.nodes.is_none_or(|range| u64::from(range.min) <= all), "{INVALID}: --gpus < -N");
        let has_gpus = is_step || asked.mentioned().get(GPU) > 0;
        ensure!(has_gpus || asked.cpus_per_gpu == 0, "{INVALID}: --cpus-per-gpu needs GPUs");
        ensure!(has_gpus || asked.memory_per_gpu_mb == 0, "{INVALID}: --mem-per-gpu needs GPUs");
        Ok(())
    }

    pub fn asked_gres(&self) -> Option<Box<gres::Asked>> {
        (self.gres != gres::Asked::default()).then(|| self.gres.clone().into())
    }
}
