//! Generic resources, as a node has them and as jobs ask for them and hold them.

use itertools::Itertools;
use muster_schemas::{
    config::NodeConfig,
    gres::{self, Asked, Item, WHOLE},
    node::NodeView,
    quota::GPU,
    request::Share,
    resources::Resources,
    text::IndexSet,
};

/// `gpu:a100:2,bw:10G`
pub fn configured(node: &NodeConfig) -> String {
    gres::items(&node.resources).iter().join(",")
}

/// `gpu:a100:1(IDX:0)`, or for shards each GPU's part: `shard:2(2/4,0/4)`.
fn with_devices(item: &Item, node: &NodeConfig, load: impl Fn(u32) -> u32) -> String {
    let is_meant = |device: &gres::Device| device.suits(item) && device.kind == item.kind;
    let own = node.devices.iter().zip(0..).filter(|(device, _)| is_meant(device)).collect_vec();
    let start = format!("{}:{}", item.label(), item.count);
    if own.is_empty() {
        return start;
    } else if &*item.name == "shard" {
        let part = |id| if load(id) >= WHOLE { "-".into() } else { load(id).to_string() };
        return format!("{start}({})", own.iter().map(|(gpu, id)| format!("{}/{}", part(*id), gpu.shards)).join(","));
    }
    let first = node.devices.iter().position(|device| device.name == item.name).unwrap_or(0) as u32;
    let taken: IndexSet = own.iter().filter(|(_, id)| load(*id) >= WHOLE).map(|(_, id)| id - first).collect();
    format!("{start}(IDX:{})", if taken.is_empty() { "N/A".into() } else { taken.to_string() })
}

pub fn used(node: &NodeView) -> String {
    let (taken, load) = (gres::items(&node.allocated), |id| node.device_loads.get(id as usize).copied().unwrap_or(0));
    let of_kind = |item: Item| {
        let count = taken.iter().find(|other| other.label() == item.label()).map_or(0, |other| other.count);
        with_devices(&Item { count, ..item }, &node.config, load)
    };
    gres::items(&node.config.resources).into_iter().map(of_kind).join(",")
}

pub fn of_share(share: &Share, node: Option<&NodeConfig>) -> String {
    let shards = Some(share.resources.get(gres::SHARD) as u32).filter(|shards| *shards > 0);
    let load = |id| if share.devices.contains(id) { shards.unwrap_or(WHOLE) } else { 0 };
    gres::items(&share.resources)
        .iter()
        .map(|item| with_devices(item, node.unwrap_or(&NodeConfig::default()), load))
        .join(",")
}

/// To go after a list of trackable resources.
pub fn appended(resources: &Resources) -> String {
    resources.gres_list().split_terminator(',').flat_map(|item| [",", item]).collect()
}

/// Each as `scontrol` names it, and empty if it is not set. `cpus` are those named for each task.
pub fn wishes(asked: Option<&Asked>, cpus: Option<u64>) -> [(&'static str, String); 8] {
    let nothing = Asked::default();
    let asked = asked.unwrap_or(&nothing);
    let per_gpu = |amount: u64| if amount > 0 { format!("{GPU}:{amount}") } else { String::new() };
    [
        ("CpusPerTres", per_gpu(asked.cpus_per_gpu.into())),
        ("MemPerTres", per_gpu(asked.memory_per_gpu_mb)),
        ("TresBind", asked.binding().map(|binding| binding.tres_text()).unwrap_or_default()),
        ("TresFreq", asked.frequency.iter().map(|frequency| format!("gpu:{}", frequency.text)).collect()),
        ("TresPerJob", asked.gpus.text.clone()),
        ("TresPerNode", asked.per_node_text()),
        ("TresPerSocket", asked.gpus_per_socket.text.clone()),
        ("TresPerTask", asked.per_task_text(cpus)),
    ]
}
