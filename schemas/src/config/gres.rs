//! `Gres=` and the lines of `gres.conf`.

use itertools::Itertools;

use super::{
    NodeConfig,
    entities::{Pairs, each_pair},
    keys::words,
};
use crate::{
    gres::{self, Item, Line},
    limits,
    text::{IndexSet, Invalid, hostlist},
};

const FLAGS: &str = "countonly all_sharing env_uuid nvidia_gpu_env amd_gpu_env intel_gpu_env opencl_env no_gpu_env";

pub(super) fn declared(text: &str) -> Result<Vec<Item>, Invalid> {
    let items = gres::parse_list(if text == super::keys::NULL { "" } else { text })?;
    let gpus = gres::sum(&items).get(crate::quota::GPU);
    match items.iter().find(|item| &*item.name == "mps" || &*item.kind == "no_consume") {
        Some(item) => Err(Invalid::new("or unsupported generic resource", &item.label())),
        None if gpus > limits::NODE_DEVICES as u64 => Err(Invalid::new("or too large number of GPUs", text)),
        None => Ok(items),
    }
}

fn files(text: &str) -> Result<Vec<String>, Invalid> {
    let paths = hostlist::expand(text)?;
    let is_sound = paths.len() <= limits::NODE_DEVICES && paths.iter().all(|path| path.starts_with('/'));
    is_sound
        .then(|| paths.iter().map(ToString::to_string).collect())
        .ok_or_else(|| Invalid::new("list of absolute paths", text))
}

/// Gives one line to the nodes that it names, or to all.
pub(super) fn line(nodes: &mut [NodeConfig], pairs: &Pairs) -> Result<(), String> {
    let (mut line, mut named, mut detects, mut count) = (Line::default(), None, None, None);
    each_pair(pairs.iter(), |key, text| {
        match key {
            "nodename" => named = Some(hostlist::expand(text)?.into_iter().collect::<std::collections::HashSet<_>>()),
            "autodetect" => detects = Some(!words(text, "nvml nvidia full off")?.contains("off")),
            "name" if text != "mps" => line.item.name = text.to_lowercase().into(),
            "type" => line.item.kind = text.to_lowercase().into(),
            "count" => count = Some(gres::parse_count(text).ok_or_else(|| Invalid::new("count", text))?),
            "file" => line.devices = files(text)?.into_iter().map(|file| vec![file]).collect(),
            "multiplefiles" => line.devices = vec![files(text)?],
            "cores" | "cpus" => {
                let cores = text.parse::<IndexSet>().ok().filter(|cores| cores.last() < Some(limits::NODE_CPUS));
                line.cores = cores.ok_or_else(|| Invalid::new("list of cores", text))?
            }
            "flags" => line.flags = words(text, FLAGS)?,
            // A hint: GPUs are not chosen by their links.
            "links" => {}
            _ => return Ok(false),
        }
        Ok(true)
    })?;
    let listed = line.devices.len() as u64;
    line.item.count = count.unwrap_or(listed.max(1));
    if line.item.name.is_empty() && (detects.is_none() || line != Line { item: line.item.clone(), ..Line::default() }) {
        return Err("the line has no Name".into());
    } else if listed > 0 && listed != line.item.count && &*line.item.name != "shard" {
        return Err(format!("Count={} is not the number of files, {listed}", line.item.count));
    }
    for node in nodes.iter_mut().filter(|node| named.as_ref().is_none_or(|named| named.contains(&node.name))) {
        let equipment = &mut node.equipment;
        let same_name = equipment.lines.iter().chain([&line]).filter(|other| other.item.name == line.item.name);
        if let Some(files) = same_name.flat_map(|other| &other.devices).duplicates().next() {
            return Err(format!("{} is listed twice for the node {}", files.join(","), node.name));
        }
        // What is said of one node wins over what is said of all.
        equipment.detects = if named.is_some() { detects.or(equipment.detects) } else { equipment.detects.or(detects) };
        equipment.lines.extend((!line.item.name.is_empty()).then(|| line.clone()));
    }
    Ok(())
}
