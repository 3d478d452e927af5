//! The generic resources that a job or step asks for, in Slurm's words, and the chunk that those make.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{Frequency, GpuBinding, SHARD, parse_list, sum};
use crate::{
    quota::{GPU, GRES},
    request::{Chunk, Pooled},
    resources::Resources,
    text::Invalid,
};

/// One option's value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wish {
    /// As trackable resources: `gres/gpu:a100:2,gres/bw:1G`. Empty: the option was not given.
    pub text: String,
    pub amounts: Resources,
}

impl Wish {
    /// `prefix` goes before each item: `gpu:` where the option implies that.
    pub fn parse(prefix: &str, list: &str) -> Result<Self, Invalid> {
        let written = list.split(',').map(|item| format!("{prefix}{}", item.trim_start_matches(GRES))).collect_vec();
        let amounts = sum(&parse_list(&written.join(","))?);
        Ok(Self { text: written.iter().map(|item| format!("{GRES}{item}")).join(","), amounts })
    }

    pub fn gpus(&self) -> u64 {
        self.amounts.get(GPU)
    }

    /// As `--gpus` and its like take it.
    fn of_gpus(&self) -> String {
        let items = self.text.split(',').filter_map(|item| item.strip_prefix(GPU)?.get(1..));
        items.map(|item| item.replace('=', ":")).join(",")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Per {
    Job,
    Node,
    Socket,
    Task,
}

#[serde_with::apply(_ => #[serde(default, skip_serializing_if = "crate::is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Asked {
    /// On each node, as is the next.
    pub listed: Wish,
    pub gpus_per_node: Wish,
    pub gpus_per_socket: Wish,
    pub per_task: Wish,
    /// In all, with at least one on each node.
    pub gpus: Wish,
    /// A step takes none of its job's.
    pub is_none: bool,
    pub cpus_per_gpu: u32,
    pub memory_per_gpu_mb: u64,
    pub tasks_per_gpu: u32,
    pub binding: Option<GpuBinding>,
    pub frequency: Option<Frequency>,
}

impl Asked {
    fn wishes(&self) -> [&Wish; 5] {
        [&self.listed, &self.gpus_per_node, &self.gpus_per_socket, &self.per_task, &self.gpus]
    }

    pub fn set(&mut self, per: Per, wish: Wish) {
        match per {
            Per::Job => self.gpus = wish,
            Per::Node => (self.listed, self.gpus_per_node) = (wish, Wish::default()),
            Per::Socket => self.gpus_per_socket = wish,
            Per::Task => self.per_task = wish,
        }
    }

    /// Whether it says how much it wants, even if that is nothing.
    pub fn names_amounts(&self) -> bool {
        self.is_none || self.wishes().iter().any(|wish| !wish.text.is_empty())
    }

    /// Some amount of everything that it names.
    pub fn mentioned(&self) -> Resources {
        self.wishes().into_iter().map(|wish| &wish.amounts).sum()
    }

    pub fn per_node(&self, sockets: u32) -> Resources {
        let mut all: Resources = [&self.listed.amounts, &self.gpus_per_node.amounts].into_iter().sum();
        all.raise_to(&self.gpus_per_socket.amounts.times(sockets.into()));
        all
    }

    pub fn per_node_text(&self) -> String {
        [&self.gpus_per_node.text, &self.listed.text].into_iter().filter(|text| !text.is_empty()).join(",")
    }

    /// One of the GPUs that are asked for in all, and their number. The other options win where they settle it.
    pub fn pooled(&self) -> Option<Pooled> {
        let count = self.gpus.gpus();
        let named = self.gpus.amounts.named.keys().map(|name| (name.clone(), 1)).collect();
        (count > 0 && self.mentioned().get(GPU) == count).then(|| Pooled {
            count: count.min(u32::MAX.into()) as u32,
            each: Resources { named, ..Resources::default() },
            copies_each: self.tasks_per_gpu,
        })
    }

    /// Sets the chunk's generic resources, and what comes with each GPU.
    pub fn shape(&self, chunk: &mut Chunk) {
        // What came with other GPUs goes with them.
        if self.cpus_per_gpu > 0 && chunk.least_on_a_node().get(GPU) > 0 {
            (chunk.shape.cpus, chunk.each.memory_mb, chunk.each.cpus) =
                (0, chunk.memory_of_any_cpu(), chunk.each.cpus.min(1));
        }
        if self.memory_per_gpu_mb > 0 {
            (chunk.each.memory_mb, chunk.per_node.memory_mb) = (0, 0);
        }
        chunk.each.named = self.per_task.amounts.named.clone();
        chunk.per_node.named = self.per_node(chunk.shape.sockets).named;
        // The tasks' are among the node's.
        chunk.per_node.named.retain(|name, _| self.per_task.amounts.get(super::family(name)) == 0);
        chunk.pooled = self.pooled().map(Box::new);
        chunk.give_each_gpu(self.cpus_per_gpu.into(), self.memory_per_gpu_mb);
    }

    /// A step's, with what it leaves open taken from its job's.
    pub fn within(&self, job: &Self) -> Self {
        let or = |ours: u32, theirs| if ours > 0 { ours } else { theirs };
        Self {
            per_task: if self.names_amounts() { &self.per_task } else { &job.per_task }.clone(),
            cpus_per_gpu: or(self.cpus_per_gpu, job.cpus_per_gpu),
            tasks_per_gpu: or(self.tasks_per_gpu, if self.names_amounts() { 0 } else { job.tasks_per_gpu }),
            binding: self.binding.clone().or(job.binding.clone()),
            frequency: self.frequency.clone().or(job.frequency.clone()),
            ..self.clone()
        }
    }

    /// The one that was given, or that the counts imply.
    pub fn binding(&self) -> Option<GpuBinding> {
        self.binding.clone().or_else(|| match (self.per_task.gpus(), self.tasks_per_gpu) {
            (0, 0) => None,
            (0, tasks) => format!("single:{tasks}").parse().ok(),
            (gpus, _) => format!("per_task:{gpus}").parse().ok(),
        })
    }

    /// Why it makes no sense, whatever the nodes have.
    pub fn flaw(&self) -> Option<&'static str> {
        let all = self.mentioned();
        (all.get(GPU) > 0 && all.get(SHARD) > 0).then_some("GPUs and shards cannot be asked for together")
    }

    /// Those that repeat the options.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, String)> {
        let number = |value: u64| if value > 0 { value.to_string() } else { String::new() };
        let all = [
            ("SLURM_GPUS", self.gpus.of_gpus()),
            ("SLURM_GPUS_PER_NODE", self.gpus_per_node.of_gpus()),
            ("SLURM_GPUS_PER_SOCKET", self.gpus_per_socket.of_gpus()),
            ("SLURM_GPUS_PER_TASK", self.per_task.of_gpus()),
            ("SLURM_CPUS_PER_GPU", number(self.cpus_per_gpu.into())),
            ("SLURM_MEM_PER_GPU", number(self.memory_per_gpu_mb)),
            ("SLURM_NTASKS_PER_GPU", number(self.tasks_per_gpu.into())),
            ("SLURM_GPU_BIND", self.binding.iter().map(|own| &own.text).join("")),
            ("SLURM_TRES_BIND", self.binding().iter().map(GpuBinding::tres_text).join("")),
            ("SLURM_GPU_FREQ", self.frequency.iter().map(|own| &own.text).join("")),
        ];
        all.into_iter().filter(|(_, value)| !value.is_empty())
    }

    /// `cpu=2,gres/gpu=1`
    pub fn per_task_text(&self, cpus: Option<u64>) -> String {
        let own = super::items(&self.per_task.amounts)
            .into_iter()
            .map(|item| format!("{GRES}{}={}", item.label(), item.count));
        cpus.map(|cpus| format!("cpu={cpus}")).into_iter().chain(own).join(",")
    }
}
