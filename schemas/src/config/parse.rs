//! The syntax of `slurm.conf`: `Key=Value` words, comments, continuation lines and `Include`.

use std::{
    collections::HashSet,
    io,
    path::{Path, PathBuf},
};

use itertools::Itertools;

use super::{
    Config, Switch,
    entities::{self, Pairs},
    keys::{Key, hint},
    scheduling,
};
use crate::{
    limits,
    text::{Invalid, hostlist, saved_text, split_outside_brackets},
};

#[derive(Debug, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ConfigError {
    place: String,
    problem: String,
}

/// What Muster makes of a key or of a node's or partition's line.
#[derive(Debug, PartialEq)]
pub enum Standing {
    Honoured,
    Irrelevant,
    /// Why.
    Unsupported(String),
}

#[derive(Debug)]
pub struct Finding {
    pub place: String,
    pub key: String,
    pub standing: Standing,
}

/// Builds a [`Config`] from files that `read` supplies.
pub struct Loader<R> {
    read: R,
    config: Config,
    node_defaults: Pairs,
    partition_defaults: Pairs,
    /// Where each was written, its name and its words: they may come before the nodes they name.
    partitions: Vec<(String, String, Pairs)>,
    /// `NodeSet` lines: each name, with the feature or the host list that defines it.
    node_sets: Vec<(String, Pairs)>,
    switches: Vec<Switch>,
    findings: Vec<Finding>,
    bytes_read: u64,
}

/// Takes in one line, given with its place.
type Grammar<R> = fn(&mut Loader<R>, &str, &str) -> Result<(), String>;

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
            node_sets: Vec::new(),
            switches: Vec::new(),
            findings: Vec::new(),
            bytes_read: 0,
        }
    }

    /// Fails on the first thing that is not supported.
    pub fn load(self, path: &Path) -> Result<Config, ConfigError> {
        let (config, findings) = self.survey(path)?;
        for Finding { place, standing, .. } in findings {
            if let Standing::Unsupported(problem) = standing {
                return Err(ConfigError { place, problem });
            }
        }
        Ok(config)
    }

    /// Reads `path`, and the other files beside it where there are any. It goes on past what is
    /// not supported, and fails only on what cannot be read.
    pub fn survey(mut self, path: &Path) -> Result<(Config, Vec<Finding>), ConfigError> {
        self.include_if_there(&path.with_file_name("acct_gather.conf"), Self::line)?;
        self.include_if_there(&path.with_file_name("cgroup.conf"), Self::line)?;
        self.include(path, 0, Self::line)?;
        self.include_if_there(&path.with_file_name("gres.conf"), Self::gres_line)?;
        for (name, shortage) in
            self.config.nodes.iter_mut().filter_map(|node| Some((node.name.clone(), node.equip(None)?))).collect_vec()
        {
            self.note("gres.conf", format!("NodeName={name}"), Err(format!("on the node {name}, {shortage}")));
        }
        if self.config.settings.scheduling.has_tree {
            let beside = path.with_file_name("topology.conf");
            self.include(&beside, 0, Self::line)?;
            let known: HashSet<_> = self.config.nodes.iter().map(|node| &node.name).collect();
            let unknown = self.switches.iter().flat_map(|switch| &switch.nodes).find(|node| !known.contains(node));
            let tree = unknown.map_or_else(
                || scheduling::tree(self.switches.clone()),
                |node| Err(format!("no NodeName line defines the node {node}")),
            );
            let result = tree.map(|tree| self.config.settings.scheduling.switches = tree).map(|()| Standing::Honoured);
            self.note(&beside.display().to_string(), "SwitchName".into(), result);
        }
        let (file, nodes) = (path.display().to_string(), &self.config.nodes);
        let twice = nodes
            .iter()
            .map(|node| &node.name)
            .duplicates()
            .next()
            .map(|name| format!("the node {name} is defined twice"));
        let none = nodes.is_empty().then(|| "no NodeName line defines a node".into());
        twice.or(none).into_iter().for_each(|problem| self.note(&file, "NodeName".into(), Err(problem)));
        for (place, name, pairs) in std::mem::take(&mut self.partitions) {
            let result = self.partition(&name, pairs);
            self.note(&place, format!("PartitionName={name}"), result);
        }
        Ok((self.config, self.findings))
    }

    fn note(&mut self, place: &str, key: String, result: Result<Standing, String>) {
        self.findings.push(Finding {
            place: place.into(),
            key,
            standing: result.unwrap_or_else(Standing::Unsupported),
        });
    }

    fn partition(&mut self, name: &str, mut pairs: Pairs) -> Result<Standing, String> {
        if self.config.partition(name).is_some() {
            return Err(format!("the partition {name} is defined twice"));
        }
        for (_, list) in pairs.iter_mut().filter(|(key, _)| key.eq_ignore_ascii_case("nodes")) {
            let members = |item: &str| match self.node_sets.iter().find(|(name, _)| name == item) {
                Some((_, definition)) => definition.iter().map(|(key, value)| self.set_members(key, value)).join(","),
                None => item.into(),
            };
            *list = split_outside_brackets(list).map(members).collect_vec().join(",");
        }
        let partition = entities::partition(entities::empty_partition(name)?, &pairs, &self.config.nodes)?;
        self.config.put_partition(partition);
        Ok(Standing::Honoured)
    }

    fn set_members(&self, key: &str, value: &str) -> String {
        let labelled = self.config.nodes.iter().filter(|node| node.labels.iter().any(|label| **label == *value));
        if key.eq_ignore_ascii_case("feature") { labelled.map(|node| &node.name).join(",") } else { value.into() }
    }

    fn include_if_there(&mut self, path: &Path, grammar: Grammar<R>) -> Result<(), ConfigError> {
        let is_missing = (self.read)(path).is_err_and(|error| error.kind() == io::ErrorKind::NotFound);
        if is_missing { Ok(()) } else { self.include(path, 0, grammar) }
    }

    fn gres_line(&mut self, line: &str, place: &str) -> Result<(), String> {
        let pairs = pairs(line)?;
        if let Some((key, value)) = pairs.first() {
            let result = super::gres::line(&mut self.config.nodes, &pairs);
            self.note(place, format!("{key}={value}"), result.map(|()| Standing::Honoured));
        }
        Ok(())
    }

    fn include(&mut self, path: &Path, depth: usize, grammar: Grammar<R>) -> Result<(), ConfigError> {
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
        for (number, line) in logical_lines(&saved_text(&bytes)) {
            let place = format!("{}:{number}", path.display());
            match line.split_once(char::is_whitespace) {
                Some((word, included)) if word.eq_ignore_ascii_case("include") => {
                    let included = PathBuf::from(included.trim().trim_matches('"'));
                    self.include(&path.parent().unwrap_or(path).join(included), depth + 1, grammar)?;
                }
                _ => grammar(self, &line, &place).map_err(|problem| ConfigError { place, problem })?,
            }
        }
        Ok(())
    }

    fn setting(&mut self, key: &str, value: String) -> Result<Standing, String> {
        if let Some(name) = hint(key) {
            self.config.settings.inert.insert(name.into(), value);
            return Ok(Standing::Irrelevant);
        }
        let known = Key::find(key).ok_or_else(|| format!("the key {key} is unknown or not supported"))?;
        if !value.is_empty() {
            known.set(&mut self.config.settings, &value).map_err(|problem| format!("{key}: {problem}"))?;
        }
        Ok(Standing::Honoured)
    }

    fn line(&mut self, line: &str, place: &str) -> Result<(), String> {
        let mut pairs = pairs(line)?.into_iter();
        while let Some((key, value)) = pairs.next() {
            match (key.to_ascii_lowercase().as_str(), value.eq_ignore_ascii_case("default")) {
                ("nodename", true) => self.node_defaults.extend(&mut pairs),
                ("partitionname", true) => self.partition_defaults.extend(&mut pairs),
                ("nodename", false) => {
                    let own = pairs.by_ref().collect_vec();
                    let nodes = entities::nodes(&value, self.node_defaults.iter().chain(&own));
                    let result = nodes.map(|nodes| self.config.nodes.extend(nodes)).map(|()| Standing::Honoured);
                    self.note(place, format!("NodeName={value}"), result);
                    if self.config.nodes.len() > limits::HOSTS {
                        return Err(format!("there are more than {} nodes", limits::HOSTS));
                    }
                }
                ("downnodes", _) => {
                    let own = [("State".into(), "DOWN".into())].into_iter().chain(pairs.by_ref()).collect_vec();
                    let result = entities::take_down(&mut self.config.nodes, &value, &own);
                    self.note(place, format!("DownNodes={value}"), result.map(|()| Standing::Honoured));
                }
                ("switchname", _) => {
                    let mut switch = Switch { name: value.into(), nodes: Vec::new(), switches: Vec::new(), level: 0 };
                    for (key, list) in pairs.by_ref() {
                        let names = hostlist::expand(&list).map_err(|problem| problem.to_string())?;
                        match key.to_ascii_lowercase().as_str() {
                            "nodes" => switch.nodes = names,
                            "switches" => switch.switches = names,
                            "linkspeed" => {}
                            _ => return Err(format!("{key} is unknown")),
                        }
                    }
                    self.switches.push(switch);
                }
                ("nodeset", _) => {
                    let definition = pairs.by_ref().collect_vec();
                    let odd = definition
                        .iter()
                        .find(|(key, _)| !["nodes", "feature"].contains(&key.to_ascii_lowercase().as_str()));
                    self.note(
                        place,
                        format!("NodeSet={value}"),
                        odd.map_or(Ok(Standing::Honoured), |(key, _)| Err(format!("{key} is unknown"))),
                    );
                    self.node_sets.push((value, definition));
                }
                ("partitionname", false) => {
                    let words = self.partition_defaults.iter().cloned().chain(&mut pairs).collect();
                    self.partitions.push((place.into(), value, words));
                }
                _ => {
                    let result = self.setting(&key, value);
                    self.note(place, key, result);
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
        assert_eq!(load(&CLEAN.replace('\n', "\r")).unwrap(), load(CLEAN).unwrap());
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        for (line, named) in [
            ("SuspendProgram=/bin/true", "SuspendProgram"),
            ("KillWait=soon", "soon"),
            ("PrivateData=secrets", "PrivateData"),
            ("NodeName=x Gres=mps:100", "mps"),
            ("PartitionName=q Nodes=zz", "zz"),
            ("PartitionName=q PreemptMode=sometimes", "PreemptMode"),
            ("just words", "just words"),
        ] {
            let message = load(&format!("NodeName=n1\n{line}\n")).unwrap_err().to_string();
            assert!(message.contains(":2: ") && message.contains(named), "{message}");
        }
        assert!(load("Include slurm.conf").unwrap_err().to_string().contains("nested"));
    }
}
