//! The syntax of `slurm.conf`: `Key=Value` words, comments, continuation lines and `Include`.

use std::{
    io,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::{
    Config,
    entities::{self, Pairs},
    keys::Key,
};
use crate::{
    limits,
    text::{Invalid, without_bom},
};

#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    place: String,
    problem: String,
}

/// Builds a [`Config`] from files that `read` supplies.
pub struct Loader<R> {
    read: R,
    config: Config,
    node_defaults: Pairs,
    partition_defaults: Pairs,
    /// Where each was written, its name and its words: they may come before the nodes they name.
    partitions: Vec<(String, String, Pairs)>,
    bytes_read: u64,
}

/// The key with which a line begins, in lower case.
pub fn key_of(line: &str) -> String {
    line.split('=').next().unwrap_or_default().trim().to_ascii_lowercase()
}

impl<R: FnMut(&Path) -> io::Result<Vec<u8>>> Loader<R> {
    pub fn new(read: R) -> Self {
        Self {
            read,
            config: Config::default(),
            node_defaults: Pairs::new(),
            partition_defaults: Pairs::new(),
            partitions: Vec::new(),
            bytes_read: 0,
        }
    }

    /// Reads `path`, and the `acct_gather.conf` beside it if there is one.
    pub fn load(mut self, path: &Path) -> Result<Config, ConfigError> {
        let beside = path.with_file_name("acct_gather.conf");
        if !(self.read)(&beside).is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
            self.include(&beside, 0)?;
        }
        self.include(path, 0)?;
        let fail = |place: &str, problem| ConfigError { place: place.into(), problem };
        let file = path.display().to_string();
        if self.config.nodes.is_empty() {
            return Err(fail(&file, "no NodeName line defines a node".into()));
        }
        if let Some(name) = self.config.nodes.iter().map(|node| &node.name).duplicates().next() {
            return Err(fail(&file, format!("the node {name} is defined twice")));
        }
        for (place, name, pairs) in &self.partitions {
            let partition =
                entities::partition(name, pairs, &self.config.nodes).map_err(|problem| fail(place, problem))?;
            if self.config.partition(name).is_some() {
                return Err(fail(place, format!("the partition {name} is defined twice")));
            }
            self.config.partitions.iter_mut().for_each(|earlier| earlier.is_default &= !partition.is_default);
            self.config.partitions.push(partition);
        }
        Ok(self.config)
    }

    fn include(&mut self, path: &Path, depth: usize) -> Result<(), ConfigError> {
        let fail = |problem| ConfigError { place: path.display().to_string(), problem };
        if depth > limits::INCLUDE_DEPTH {
            return Err(fail(format!("Include is nested more than {} deep", limits::INCLUDE_DEPTH)));
        }
        let bytes = (self.read)(path).map_err(|error| fail(error.to_string()))?;
        // Each file counts as a page, so that many small ones which include each other end too.
        self.bytes_read += bytes.len().max(4096) as u64;
        if self.bytes_read > limits::CONFIG_BYTES {
            return Err(fail(format!("the configuration is larger than {} bytes", limits::CONFIG_BYTES)));
        }
        if bytes.contains(&0) {
            return Err(fail("this is not UTF-8 text: save it as UTF-8".into()));
        }
        for (number, line) in logical_lines(&String::from_utf8_lossy(without_bom(&bytes))) {
            let place = format!("{}:{number}", path.display());
            match line.split_once(char::is_whitespace) {
                Some((word, included)) if word.eq_ignore_ascii_case("include") => {
                    let included = PathBuf::from(included.trim().trim_matches('"'));
                    self.include(&path.parent().unwrap_or(path).join(included), depth + 1)?;
                }
                _ => self.line(&line, &place).map_err(|problem| ConfigError { place, problem })?,
            }
        }
        Ok(())
    }

    fn line(&mut self, line: &str, place: &str) -> Result<(), String> {
        let mut pairs = pairs(line)?.into_iter();
        while let Some((key, value)) = pairs.next() {
            match (key.to_ascii_lowercase().as_str(), value.eq_ignore_ascii_case("default")) {
                ("nodename", true) => self.node_defaults.extend(&mut pairs),
                ("partitionname", true) => self.partition_defaults.extend(&mut pairs),
                ("nodename", false) => {
                    let own = pairs.by_ref().collect_vec();
                    self.config.nodes.extend(entities::nodes(&value, self.node_defaults.iter().chain(&own))?);
                    if self.config.nodes.len() > limits::HOSTS {
                        return Err(format!("there are more than {} nodes", limits::HOSTS));
                    }
                }
                ("partitionname", false) => {
                    let words = self.partition_defaults.iter().cloned().chain(&mut pairs).collect();
                    self.partitions.push((place.into(), value, words));
                }
                _ => {
                    let known = Key::find(&key).ok_or_else(|| format!("the key {key} is unknown or not supported"))?;
                    if !value.is_empty() {
                        known.set(&mut self.config.settings, &value).map_err(|problem| format!("{key}: {problem}"))?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// Lines without their comments and joined at backslashes, each with the number of its first line.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut continued = false;
    for (index, line) in text.lines().enumerate() {
        let line = line.split('#').next().unwrap_or_default().trim_end();
        let content = line.strip_suffix('\\');
        match lines.last_mut().filter(|_| continued) {
            Some((_, joined)) => joined.push_str(content.unwrap_or(line)),
            None => lines.push((index + 1, content.unwrap_or(line).trim_start().into())),
        }
        continued = content.is_some();
    }
    lines
}

fn pairs(line: &str) -> Result<Pairs, String> {
    let mut pairs = Pairs::new();
    let mut rest = line.trim();
    while !rest.is_empty() {
        let split = rest.split_once('=').filter(|(key, _)| !key.trim().contains(char::is_whitespace));
        let (key, after) = split.ok_or_else(|| Invalid::new("line (expected Key=Value)", rest).to_string())?;
        let after = after.trim_start();
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').ok_or("a quotation mark is not closed")?,
            None => after.split_once(char::is_whitespace).unwrap_or((after, "")),
        };
        pairs.push((key.trim().into(), value.into()));
        rest = after.trim_start();
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Config, ConfigError> {
        let read = |path: &Path| match path.to_str() {
            Some("/etc/slurm.conf") => Ok(text.into()),
            Some("/etc/nodes.conf") => Ok("NodeName=extra CPUs=2".into()),
            _ => Err(io::ErrorKind::NotFound.into()),
        };
        Loader::new(read).load(Path::new("/etc/slurm.conf"))
    }

    const CLEAN: &str = "KillWait=5\nPartitionName=p Nodes=ALL Default=YES\nNodeName=DEFAULT RealMemory=100\n\
                         NodeName=n[1-2] \\\n  Sockets=2 CoresPerSocket=4 # big\nInclude nodes.conf\n";

    #[test]
    fn defaults_ranges_and_includes_are_followed() {
        let config = load(CLEAN).unwrap();
        assert_eq!(config.settings.kill_wait_seconds, 5);
        let sizes = config.nodes.iter().map(|node| (node.resources.cpus, node.resources.memory_mb));
        assert_eq!(sizes.collect_vec(), [(8, 100), (8, 100), (2, 100)]);
        assert_eq!(config.partitions[0].nodes.len(), 3);
    }

    #[test]
    fn a_file_as_editors_save_it_reads_the_same() {
        let saved = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n").replace("KillWait=", "KILLWAIT = "));
        assert_eq!(load(&saved).unwrap(), load(CLEAN).unwrap());
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (line, named) in [
            ("Prolog=/bin/true", "Prolog"),
            ("KillWait=soon", "soon"),
            ("PrivateData=jobs", "PrivateData"),
            ("NodeName=x Gres=gpu:1", "Gres"),
            ("PartitionName=q Nodes=zz", "zz"),
            ("PartitionName=q AllowGroups=staff", "AllowGroups"),
            ("just words", "just words"),
        ] {
            let message = load(&format!("NodeName=n1\n{line}\n")).unwrap_err().to_string();
            assert!(message.contains(":2: ") && message.contains(named), "{message}");
        }
        assert!(load("Include slurm.conf").unwrap_err().to_string().contains("nested"));
    }
}
