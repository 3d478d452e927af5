//! Where things are in a cluster's directory.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use crate::ids::Name;

/// Set in every job, for tools that remove the `SLURM_*` variables.
pub const VARIABLE: &str = "MUSTER_DIR";

/// One of a cluster's processes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    Supervisor,
    Nats,
    Gateway,
    Scheduler,
    Accounting,
    Web,
    /// A second nats-server, which holds the links to other sites and nothing else.
    Links,
    Federation,
    Node(Name),
    Keeper(Name),
}

impl Role {
    const SINGLE: [Self; 6] =
        [Self::Supervisor, Self::Nats, Self::Gateway, Self::Scheduler, Self::Accounting, Self::Web];
    /// The head runs these once it has invited or joined another site.
    pub const OF_FEDERATION: [Self; 2] = [Self::Links, Self::Federation];

    /// What the head's supervisor keeps running. Each node daemon starts its own keeper.
    pub fn supervised(nodes: impl Iterator<Item = Name>) -> Vec<Self> {
        Self::SINGLE.into_iter().skip(1).chain(nodes.map(Self::Node)).collect()
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Supervisor => "supervisor",
            Self::Nats => "nats",
            Self::Gateway => "gateway",
            Self::Scheduler => "scheduler",
            Self::Accounting => "accounting",
            Self::Web => "web",
            Self::Links => "links",
            Self::Federation => "federation",
            Self::Node(_) => "node",
            Self::Keeper(_) => "keeper",
        }
    }

    pub fn node(&self) -> Option<&Name> {
        match self {
            Self::Node(name) | Self::Keeper(name) => Some(name),
            _ => None,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind())?;
        self.node().map_or(Ok(()), |name| write!(f, "-{name}"))
    }
}

impl std::str::FromStr for Role {
    type Err = crate::text::Invalid;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('-') {
            Some(("node", name)) => Some(Self::Node(name.into())),
            Some(("keeper", name)) => Some(Self::Keeper(name.into())),
            _ => Self::SINGLE.into_iter().chain(Self::OF_FEDERATION).find(|role| role.kind() == text),
        }
        .ok_or_else(|| Self::Err::new("role", text))
    }
}

#[derive(Clone, Debug)]
pub struct ClusterDir(pub PathBuf);

impl ClusterDir {
    /// The directories that every user may enter.
    pub const PUBLIC: [&str; 6] = ["", "etc", "bin", "run", "spool", "profile"];
    pub const PRIVATE: [&str; 3] = ["state", "log", "run/private"];
    pub const GATEWAY_SOCKET: &str = "gateway.sock";
    /// In `state/`: the links to other sites.
    pub const FEDERATION: &str = "federation";

    /// The cluster whose configuration this is.
    pub fn of_config(path: &Path) -> Option<Self> {
        Some(Self(path.parent()?.parent()?.into()))
    }

    pub fn config(&self) -> PathBuf {
        self.0.join("etc/slurm.conf")
    }

    /// The certificate that the controllers' are checked against.
    pub fn authority(&self) -> PathBuf {
        self.0.join("etc/authority.pem")
    }

    pub fn commands(&self) -> PathBuf {
        self.0.join("bin")
    }

    pub fn run(&self) -> PathBuf {
        self.0.join("run")
    }

    /// Locks, and the keepers' sockets.
    pub fn private_run(&self) -> PathBuf {
        self.0.join("run/private")
    }

    pub fn lock(&self, role: &Role) -> PathBuf {
        self.private_run().join(format!("{role}.lock"))
    }

    /// Exists while the role's process fails as soon as it starts.
    pub fn failure_mark(&self, role: &Role) -> PathBuf {
        self.private_run().join(format!("{role}.failing"))
    }

    pub fn log(&self, role: &Role) -> PathBuf {
        self.0.join(format!("log/{role}.log"))
    }

    pub fn state(&self, name: &str) -> PathBuf {
        self.0.join("state").join(name)
    }

    pub fn spool(&self, node: &str) -> PathBuf {
        self.0.join("spool").join(node)
    }

    pub fn profiles(&self) -> PathBuf {
        self.0.join("profile")
    }
}

impl fmt::Display for ClusterDir {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
