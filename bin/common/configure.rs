//! Writes a new cluster's `slurm.conf`, and edits it for `--set`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use muster_host::{config::read_file, machine};
use muster_schemas::{
    config::{
        Config, Loader, key_of,
        keys::{Key, hint},
    },
    directory::ClusterDir,
    subjects::is_valid_name,
    text::{digits, saved_text},
};

/// Each node is two processes on this host.
pub const MAX_LOCAL_NODES: usize = 512;

#[derive(clap::Args)]
pub struct Wishes {
    /// Make nodes n1 to nN on this host, instead of one node that is this machine [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_LOCAL_NODES as i64))]
    nodes: Option<u32>,
    /// CPUs of each such node, whatever the hardware [default: 16]
    #[arg(long, value_name = "C", value_parser = clap::value_parser!(u64).range(1..))]
    cpus: Option<u64>,
    /// Memory of each such node [default: 16000]
    #[arg(long, value_name = "MB", value_parser = muster_schemas::text::size::parse_megabytes)]
    mem: Option<u64>,
    /// GPUs of each such node: the first that NVML shows, or placeholders without it [default: 0]
    #[arg(long, value_name = "G")]
    gpus: Option<u32>,
    /// Set a slurm.conf key (an empty value removes it), or a whole NodeName= or PartitionName= line
    #[arg(long, value_name = "KEY=VALUE", num_args = 1..)]
    set: Vec<String>,
}

impl Wishes {
    /// `--set` takes every word after it, and the last may be meant as DIR.
    pub fn take_directory(&mut self) -> Option<PathBuf> {
        let has_others = self.set.len() > 1;
        self.set.pop_if(|word| has_others && !word.contains('=')).map(PathBuf::from)
    }

    pub fn is_empty(&self) -> bool {
        !self.has_shape() && self.set.is_empty()
    }

    fn has_shape(&self) -> bool {
        self.nodes.is_some() || self.cpus.is_some() || self.mem.is_some() || self.gpus.is_some()
    }

    fn template(&self) -> Result<String> {
        let (names, cpus, memory) = if self.has_shape() {
            (format!("n[1-{}]", self.nodes.unwrap_or(4)), self.cpus.unwrap_or(16), self.mem.unwrap_or(16_000))
        } else {
            let name = Some(machine::host_name()).filter(|name| is_valid_name(name)).unwrap_or("n1".into());
            (name, machine::cpus()?.len() as u64, machine::memory_mb()?.0)
        };
        let gpus = self
            .gpus
            .filter(|gpus| *gpus > 0)
            .map(|gpus| format!(" Gres=gpu:{gpus}\nGresTypes=gpu\nAccountingStorageTRES=gres/gpu"));
        Ok(format!(
            "# After an edit, run `muster up` or `scontrol reconfigure`.\nClusterName=muster\nPriorityType=priority/muster\nScronParameters=enable\nDefMemPerCPU={}\n\
             NodeName={names} NodeAddr=localhost CPUs={cpus} RealMemory={memory}{}\nPartitionName=main Nodes=ALL Default=YES\n",
            (memory / cpus).max(1),
            gpus.unwrap_or_default()
        ))
    }

    fn edited(&self, text: String) -> Result<String> {
        self.set.iter().try_fold(text, |text, setting| edit(&text, setting))
    }
}

/// What a line sets: its key, and for a node or partition its name as well.
fn subject_of(line: &str) -> (String, Option<&str>) {
    let key = key_of(line);
    let name = line.split_once('=').and_then(|(_, rest)| rest.split_whitespace().next());
    let is_entity = ["nodename", "nodeset", "partitionname"].contains(&key.as_str());
    (key, name.filter(|_| is_entity))
}

fn edit(text: &str, setting: &str) -> Result<String> {
    let (key, value) = setting.split_once('=').with_context(|| format!("--set takes KEY=VALUE, not \"{setting}\""))?;
    let subject = subject_of(setting);
    ensure!(!setting.contains('\n'), "--set takes one line at a time");
    ensure!(
        subject.1.is_some() || Key::find(key.trim()).is_some() || hint(key.trim()).is_some(),
        "--set: the key {key} is unknown or not supported"
    );
    let mut replacement = (!value.trim().is_empty()).then(|| format!("{setting}\n"));
    let (mut edited, mut is_dropped, mut is_continued) = (String::new(), false, false);
    for line in text.lines() {
        is_dropped = if is_continued { is_dropped } else { subject_of(line) == subject };
        is_continued = line.trim_end().ends_with('\\');
        // A node keeps its place in the order; a key goes last, where it wins over its relatives.
        match is_dropped {
            true => edited.extend(replacement.take_if(|_| subject.1.is_some())),
            false => edited.extend([line, "\n"]),
        }
    }
    edited.extend(replacement);
    Ok(edited)
}

fn parse(dir: &ClusterDir, text: &str) -> Result<Config> {
    let read = |path: &Path| if path == dir.config() { Ok(text.into()) } else { read_file(path) };
    Ok(Loader::new(read).load(&dir.config())?)
}

/// A new cluster's, with these settings.
pub fn for_simulation(set: Vec<String>) -> Result<Config> {
    let wishes = Wishes { nodes: Some(1), cpus: None, mem: None, gpus: None, set };
    parse(&ClusterDir(PathBuf::new()), &wishes.edited(wishes.template()?)?)
}

/// The file as it is and as it should be.
pub struct Revision {
    pub before: Option<Vec<u8>>,
    /// Unset: it stays as it is.
    pub after: Option<String>,
    pub config: Config,
}

/// Checks everything, and writes nothing.
pub fn revise(dir: &ClusterDir, wishes: &Wishes) -> Result<Revision> {
    if !dir.config().exists() {
        let text = wishes.edited(wishes.template()?)?;
        return Ok(Revision { before: None, config: parse(dir, &text)?, after: Some(text) });
    }
    let before = read_file(&dir.config()).with_context(|| format!("cannot read {}", dir.config().display()))?;
    let text = wishes.edited(saved_text(&before))?;
    let config = parse(dir, &text)?;
    if wishes.has_shape() {
        let numbered = |config: &Config| {
            let nodes =
                config.nodes.iter().filter(|node| node.name.strip_prefix('n').and_then(digits::<u32>).is_some());
            nodes.map(|node| (node.name.clone(), node.resources.clone())).collect::<Vec<_>>()
        };
        let wished = parse(dir, &wishes.edited(wishes.template()?)?)?;
        let file = dir.config();
        ensure!(
            numbered(&wished) == numbered(&config),
            "the cluster exists with other nodes: leave the shape out, or edit {}",
            file.display()
        );
    }
    Ok(Revision { before: Some(before), after: (!wishes.set.is_empty()).then_some(text), config })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_replace_add_and_remove() {
        let text = "KillWait=1\nPartitionName=a \\\n Nodes=n1\nPartitionName=b\n";
        assert_eq!(edit(text, "killwait=").unwrap(), "PartitionName=a \\\n Nodes=n1\nPartitionName=b\n");
        assert_eq!(
            edit(text, "PartitionName=a Nodes=n2").unwrap(),
            "KillWait=1\nPartitionName=a Nodes=n2\nPartitionName=b\n"
        );
        assert!(edit(text, "KillWait=2").unwrap().ends_with("PartitionName=b\nKillWait=2\n"));
        assert!(edit(text, "KillWiat=").is_err());
    }
}
