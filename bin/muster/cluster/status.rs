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
        if let Err(problem) = health.ask(dir, patience, known.is_ok(), matters) {
            health.problems.push(problem.to_string());
        }
        health.healthy = health.problems.is_empty();
        health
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
        (self.cluster, self.scheduler) = (Some(pong.cluster), Some(pong.host));
        let seat = muster_bus::seat::Seat::load(dir).ok();
        self.replicated = seat.as_ref().map(|seat| seat.is_replicated());
        let config = muster_host::config::load(dir).ok();
        let here = seat.zip(config).map(|(seat, config)| seat.roles(&config)).unwrap_or_default();
        if sees_locks && roles::holder(dir, &Role::Supervisor).is_none() {
            self.problems.push("the supervisor is not running".into());
        }
        for node in client.call(&ListNodes::default())?.nodes.into_iter().filter(|node| node.config.host.is_none()) {
            let (name, inventory) = (node.config.name, node.status.inventory);
            let role = Role::Node(name.clone());
            // The scheduler takes a while to miss a node, but its daemon's lock tells at once.
            let has_registered = roles::holder(dir, &role) == inventory.as_ref().map(|node| node.daemon_pid);
            let has_keeper = roles::holder(dir, &Role::Keeper(name.clone())).is_some();
            let responding = node.status.responding && (!here.contains(&role) || (has_registered && has_keeper));
            if !responding && matters(&role) {
                self.problems.push(format!("node {name} is not responding"));
            }
            self.nodes.push(Node {
                name: name.to_string(),
                responding,
                containment: inventory.map(|node| node.containment.name()),
            });
        }
        let has_line = |name: &str| self.nodes.iter().any(|node| node.name == name);
        let unknown = here.iter().filter_map(Role::node).find(|name| !has_line(name));
        self.problems
            .extend(unknown.map(|name| format!("the scheduler does not have the node {name} yet: the head adds it")));
        if matters(&Role::Web) {
            let link = client.call(&GetLink {})?;
            (self.dashboard, self.http, self.token) = (Some(link.dashboard()), Some(link.http), Some(link.token));
        }
        if matters(&Role::Accounting) { client.call(&PingAccounting {}) } else { Ok(()) }
    }
}

pub fn run(dir: &ClusterDir, json: bool) -> Result<u8> {
    let (mut health, mut out) = (Health::check(dir, Duration::from_secs(3), |_| true), std::io::stdout().lock());
    for path in [dir.state(""), dir.spool("")].into_iter().dedup_by(|a, b| files::room(a).ok() == files::room(b).ok()) {
        if let Some(room) = files::room(&path).ok().filter(|room| *room < files::SPARE_DISK_BYTES) {
            health.problems.push(format!("the disk of {} has only {}M free", path.display(), room >> 20));
            health.healthy = false;
        }
    }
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
            writeln!(out, "Three controllers hold its journal, and its scheduler is on {host}.")?;
        }
        health.problems.iter().try_for_each(|problem| writeln!(out, "  {problem}"))?;
        if let Some((dashboard, http)) = health.dashboard.as_ref().zip(health.http.as_ref()) {
            writeln!(out, "\nYour dashboard: {dashboard}\nMetrics: {http}/metrics")?;
        }
        for (place, Process { role, name, pid }) in health.processes.iter().enumerate() {
            writeln!(out, "{}{role:<11} {name:<16} pid {pid}", if place == 0 { "\n" } else { "" })?;
        }
        for (place, node) in health.nodes.iter().enumerate() {
            let containment = node.containment.unwrap_or("not known yet");
            writeln!(
                out,
                "{}node {} contains its jobs with {containment}",
                if place == 0 { "\n" } else { "" },
                node.name
            )?;
        }
    }
    Ok((!health.healthy).into())
}
