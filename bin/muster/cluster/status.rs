//! `muster status`.

use std::{io::Write, time::Duration};

use anyhow::Result;
use itertools::Itertools;
use muster_bus::client::{CallError, Client, Transport};
use muster_host::{files, roles};
use muster_schemas::{
    api::{
        accounting::PingAccounting,
        metrics::GetLink,
        scheduler::{ListNodes, Ping},
    },
    directory::{ClusterDir, Role},
    text::hostlist,
};
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Health {
    healthy: bool,
    dir: String,
    cluster: Option<String>,
    /// The host on which the scheduler now runs.
    scheduler: Option<String>,
    /// Whether three controllers hold the journal. Unknown to a user who does not run the cluster.
    replicated: Option<bool>,
    /// Empty for a user who does not run the cluster, and so cannot see its locks.
    processes: Vec<Process>,
    nodes: Vec<Node>,
    /// The base URL of metrics and the dashboard.
    http: Option<String>,
    /// This and the next show whoever has them all that the caller may see.
    dashboard: Option<String>,
    token: Option<String>,
    /// The controllers that are not standing by.
    absent: Vec<String>,
    pub problems: Vec<String>,
}

#[derive(Serialize)]
struct Process {
    role: &'static str,
    name: String,
    pid: i32,
}

#[derive(Serialize)]
struct Node {
    name: String,
    responding: bool,
    containment: Option<&'static str>,
}

impl Health {
    /// What keeps the roles of this host from working. Other hosts may be down.
    pub fn of_host(dir: &ClusterDir, patience: Duration, roles: &[Role]) -> Vec<String> {
        let mut problems = Self::check(dir, patience, |role| roles.contains(role)).problems;
        let absent = roles.iter().filter(|role| roles::holder(dir, role).is_none());
        problems.extend(absent.map(|role| format!("the {role} is not running")));
        problems
    }

    fn check(dir: &ClusterDir, patience: Duration, matters: impl Fn(&Role) -> bool) -> Self {
        let mut health = Self { dir: dir.to_string(), ..Self::default() };
        let known = roles::known(dir);
        for role in known.iter().flatten() {
            let name = role.node().map_or(role.kind(), |name| name).to_owned();
            health.processes.extend(roles::holder(dir, role).map(|pid| Process { role: role.kind(), name, pid }));
        }
        match health.ask(dir, patience, known.is_ok(), matters) {
            Ok(()) => {}
            Err(CallError::NotRunning { .. }) if let Some(failure) = failure(dir) => health.problems.push(failure),
            Err(problem) => health.note(problem),
        }
        health.healthy = health.problems.is_empty();
        health
    }

    fn note(&mut self, problem: CallError) {
        self.problems.push(match problem {
            CallError::NoAnswer(service) => format!("the {service} does not answer"),
            other => muster_schemas::text::without_error_numbers(&other.to_string()),
        });
    }

    fn ask(
        &mut self,
        dir: &ClusterDir,
        patience: Duration,
        sees_locks: bool,
        matters: impl Fn(&Role) -> bool,
    ) -> Result<(), CallError> {
        let mut client = Client::connect(dir, Transport::Gateway, Duration::ZERO)?;
        client.patience = patience;
        let pong = client.call(&Ping {})?;
        (self.cluster, self.scheduler, self.absent) = (Some(pong.cluster), Some(pong.host), pong.absent);
        let seat = muster_bus::seat::Seat::load(dir).ok();
        self.replicated = seat.as_ref().map(|seat| seat.is_replicated());
        let config = muster_host::config::load(dir).ok();
        let here = seat.zip(config).map(|(seat, config)| seat.roles(&config)).unwrap_or_default();
        if sees_locks && roles::holder(dir, &Role::Supervisor).is_none() {
            self.problems.push("the supervisor is not running".into());
        }
        let mut silent = Vec::new();
        for node in client.call(&ListNodes::default())?.nodes.into_iter().filter(|node| node.config.host.is_none()) {
            let (name, inventory) = (node.config.name, node.status.inventory);
            let role = Role::Node(name.clone());
            // The scheduler takes a while to miss a node, but its daemon's lock tells at once.
            let has_registered = roles::holder(dir, &role) == inventory.as_ref().map(|node| node.daemon_pid);
            let has_keeper = roles::holder(dir, &Role::Keeper(name.clone())).is_some();
            let responding = node.status.responding && (!here.contains(&role) || (has_registered && has_keeper));
            if !responding && matters(&role) {
                silent.push(name.clone());
            }
            self.nodes.push(Node {
                name: name.to_string(),
                responding,
                containment: inventory.map(|node| node.containment.name()),
            });
        }
        if !silent.is_empty() {
            self.problems.push(about(&silent, "is not responding", "are not responding"));
        }
        let has_line = |name: &str| self.nodes.iter().any(|node| node.name == name);
        let unknown = here.iter().filter_map(Role::node).find(|name| !has_line(name));
        self.problems
            .extend(unknown.map(|name| format!("the scheduler does not have the node {name} yet: the head adds it")));
        let absent =
            Role::OF_FEDERATION.iter().filter(|role| here.contains(role) && roles::holder(dir, role).is_none());
        self.problems.extend(absent.map(|role| format!("the {role} is not running")));
        if matters(&Role::Web) {
            match client.call(&GetLink {}) {
                Ok(link) => {
                    (self.dashboard, self.http, self.token) =
                        (Some(link.dashboard()), Some(link.http), Some(link.token))
                }
                Err(problem) => self.note(problem),
            }
        }
        if matters(&Role::Accounting) { client.call(&PingAccounting {}) } else { Ok(()) }
    }
}

fn about(nodes: &[impl AsRef<str>], of_one: &str, of_several: &str) -> String {
    match nodes {
        [node] => format!("node {} {of_one}", node.as_ref()),
        _ => format!("nodes {} {of_several}", hostlist::compress(nodes)),
    }
}

/// Why the supervisor keeps failing to start a daemon, as it does on a host that was revoked.
fn failure(dir: &ClusterDir) -> Option<String> {
    roles::holder(dir, &Role::Supervisor)?;
    let failed = roles::known(dir).ok()?.into_iter().find(|role| dir.failure_mark(role).exists())?;
    Some(super::up::failure_of(dir, &failed).replace('\n', "; "))
}

pub fn run(dir: &ClusterDir, json: bool) -> Result<u8> {
    let (mut health, mut out) = (Health::check(dir, Duration::from_secs(3), |_| true), std::io::stdout().lock());
    health.problems.extend(health.absent.iter().map(|controller| format!("{controller} is not standing by")));
    for path in [dir.state(""), dir.spool("")].into_iter().dedup_by(|a, b| files::room(a).ok() == files::room(b).ok()) {
        if let Some(room) = files::room(&path).ok().filter(|room| *room < files::SPARE_DISK_BYTES) {
            health.problems.push(format!("the disk of {} has only {}M free", path.display(), room >> 20));
        }
    }
    health.healthy = health.problems.is_empty();
    if json {
        writeln!(out, "{}", serde_json::to_string_pretty(&health)?)?;
    } else {
        let verdict = if health.healthy {
            "healthy"
        } else if health.processes.is_empty() && health.cluster.is_none() {
            "down"
        } else {
            "not healthy"
        };
        writeln!(out, "The cluster in {dir} is {verdict}.")?;
        if let Some(host) = health.scheduler.as_ref().filter(|_| health.replicated == Some(true)) {
            writeln!(out, "It has three controllers, and its scheduler is on {host}.")?;
        } else if muster_bus::seat::Seat::load(dir).is_ok_and(|seat| seat.roster.standbys.len() == 1) {
            writeln!(out, "It has one standby, which can take over only once a second has joined.")?;
        }
        health.problems.iter().try_for_each(|problem| writeln!(out, "  {problem}"))?;
        if let Some((dashboard, http)) = health.dashboard.as_ref().zip(health.http.as_ref()) {
            writeln!(out, "\nYour dashboard: {dashboard}\nMetrics: {http}/metrics")?;
            if muster_bus::seat::own_address(dir).is_some() && http.contains("//127.0.0.1:") {
                writeln!(out, "These are on the head's loopback: use `ssh -L`, or set HttpAddress.")?;
            }
        }
        for (place, Process { role, name, pid }) in health.processes.iter().enumerate() {
            writeln!(out, "{}{role:<11} {name:<16} pid {pid}", if place == 0 { "\n" } else { "" })?;
        }
        let kinds = health.nodes.iter().map(|node| node.containment).unique();
        for (place, kind) in kinds.enumerate() {
            let nodes =
                health.nodes.iter().filter(|node| node.containment == kind).map(|node| &node.name).collect_vec();
            let line = match kind {
                Some(kind) => about(&nodes, "contains its jobs with ", "contain their jobs with ") + kind,
                None => about(&nodes, "has not started yet", "have not started yet"),
            };
            writeln!(out, "{}{line}", if place == 0 { "\n" } else { "" })?;
        }
    }
    Ok((!health.healthy).into())
}
