//! `muster status`.

use std::{io::Write, time::Duration};

use anyhow::Result;
use muster_bus::client::{CallError, Client, Transport};
use muster_host::roles;
use muster_schemas::{
    api::{
        accounting::PingAccounting,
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
    /// Empty for a user who does not run the cluster, and so cannot see its locks.
    processes: Vec<Process>,
    nodes: Vec<Node>,
    /// The base URL of metrics and the dashboard. Muster serves neither yet.
    http: Option<String>,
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
    pub fn check(dir: &ClusterDir, patience: Duration) -> Self {
        let mut health = Self { dir: dir.to_string(), ..Self::default() };
        let known = roles::known(dir);
        for role in known.iter().flatten() {
            let name = role.node().map_or(role.kind(), |name| name).to_owned();
            health.processes.extend(roles::holder(dir, role).map(|pid| Process { role: role.kind(), name, pid }));
        }
        if let Err(problem) = health.ask(dir, patience, known.is_ok()) {
            health.problems.push(problem.to_string());
        }
        health.healthy = health.problems.is_empty();
        health
    }

    fn ask(&mut self, dir: &ClusterDir, patience: Duration, sees_locks: bool) -> Result<(), CallError> {
        let mut client = Client::connect(dir, Transport::Gateway, Duration::ZERO)?;
        client.patience = patience;
        self.cluster = Some(client.call(&Ping {})?.cluster);
        if sees_locks && roles::holder(dir, &Role::Supervisor).is_none() {
            self.problems.push("the supervisor is not running".into());
        }
        for node in client.call(&ListNodes::default())?.nodes.into_iter().filter(|node| node.config.host.is_none()) {
            let (name, inventory) = (node.config.name, node.status.inventory);
            // The scheduler takes a while to miss a node, but its daemon's lock tells at once.
            let has_registered =
                roles::holder(dir, &Role::Node(name.clone())) == inventory.as_ref().map(|node| node.daemon_pid);
            let has_keeper = roles::holder(dir, &Role::Keeper(name.clone())).is_some();
            let responding = node.status.responding && (!sees_locks || (has_registered && has_keeper));
            if !responding {
                self.problems.push(format!("node {name} is not responding"));
            }
            self.nodes.push(Node {
                name: name.to_string(),
                responding,
                containment: inventory.map(|node| node.containment.name()),
            });
        }
        client.call(&PingAccounting {})
    }
}

pub fn run(dir: &ClusterDir, json: bool) -> Result<u8> {
    let (health, mut out) = (Health::check(dir, Duration::from_secs(3)), std::io::stdout().lock());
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
        health.problems.iter().try_for_each(|problem| writeln!(out, "  {problem}"))?;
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
