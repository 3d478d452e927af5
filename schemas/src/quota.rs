//! Limits on what jobs may have: a scope, a measure and an amount.

use std::{collections::BTreeMap, fmt};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    ids::Name,
    resources::Resources,
    text::{Invalid, digits, size},
};

pub const NODES: &str = "node";
pub const BILLING: &str = "billing";
pub const LICENSE: &str = "license/";
pub const GRES: &str = "gres/";
pub const GPU: &str = "gres/gpu";

/// Whose jobs are counted together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scope {
    /// All those of a QOS, or at and below an association.
    Group,
    User,
    Account,
    Job,
    /// One job's on one node.
    Node,
    /// One job's, as the least that it may ask for.
    JobAtLeast,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Measure {
    Submitted,
    Running,
    /// A trackable resource: `cpu`, `mem` in megabytes, `node`, `billing`, `license/NAME`.
    Tres(Name),
    /// Used in the past, or for one job what its limit allows.
    TresMinutes(Name),
    /// What the running jobs' limits still allow.
    TresRunMinutes(Name),
    WallMinutes,
}

impl Measure {
    pub fn tres(&self) -> Option<&Name> {
        match self {
            Self::Tres(name) | Self::TresMinutes(name) | Self::TresRunMinutes(name) => Some(name),
            _ => None,
        }
    }

    /// The same for another resource.
    pub fn of(&self, name: Name) -> Self {
        match self {
            Self::Tres(_) => Self::Tres(name),
            Self::TresMinutes(_) => Self::TresMinutes(name),
            Self::TresRunMinutes(_) => Self::TresRunMinutes(name),
            other => other.clone(),
        }
    }
}

pub type Limits = BTreeMap<(Scope, Measure), u64>;

/// A limit's name in `sacctmgr`, with the words for it in a QOS.
pub struct LimitName {
    /// The first is the one that is shown.
    pub of_association: &'static [&'static str],
    pub of_qos: &'static [&'static str],
    pub scope: Scope,
    /// One that takes resources has an empty name here.
    pub measure: fn() -> Measure,
}

macro_rules! limit_names {
    ($($scope:ident $measure:ident $(($tres:literal))?: $of_association:expr, $of_qos:expr;)*) => {
        &[$(LimitName { scope: Scope::$scope, measure: || Measure::$measure $(($tres.into()))?, of_association: &$of_association, of_qos: &$of_qos }),*]
    };
}

pub static LIMIT_NAMES: &[LimitName] = limit_names! {
    Group Running: ["GrpJobs"], ["GrpJobs"];
    Group Submitted: ["GrpSubmitJobs"], ["GrpSubmitJobs"];
    Group Tres(""): ["GrpTRES"], ["GrpTRES"];
    Group TresMinutes(""): ["GrpTRESMins"], ["GrpTRESMins"];
    Group TresRunMinutes(""): ["GrpTRESRunMins"], ["GrpTRESRunMins"];
    Group WallMinutes: ["GrpWall"], ["GrpWall"];
    User Running: ["MaxJobs"], ["MaxJobsPerUser", "MaxJobsPU", "MaxJobs"];
    User Submitted: ["MaxSubmitJobs"], ["MaxSubmitJobsPerUser", "MaxSubmitJobsPU", "MaxSubmitPU", "MaxSubmitJobs"];
    User Tres(""): [], ["MaxTRESPerUser", "MaxTRESPU"];
    User TresRunMinutes(""): [], ["MaxTRESRunMinsPerUser", "MaxTRESRunMinsPU"];
    Account Running: [], ["MaxJobsPerAccount", "MaxJobsPA"];
    Account Submitted: [], ["MaxSubmitJobsPerAccount", "MaxSubmitJobsPA", "MaxSubmitPA"];
    Account Tres(""): [], ["MaxTRESPerAccount", "MaxTRESPA"];
    Account TresRunMinutes(""): [], ["MaxTRESRunMinsPerAccount", "MaxTRESRunMinsPA"];
    Job Tres(""): ["MaxTRESPerJob", "MaxTRES"], ["MaxTRESPerJob", "MaxTRES"];
    Job TresMinutes(""): ["MaxTRESMinsPerJob", "MaxTRESMins"], ["MaxTRESMinsPerJob", "MaxTRESMins"];
    Job WallMinutes: ["MaxWallDurationPerJob", "MaxWall"], ["MaxWallDurationPerJob", "MaxWall"];
    Node Tres(""): ["MaxTRESPerNode"], ["MaxTRESPerNode"];
    JobAtLeast Tres(""): [], ["MinTRESPerJob", "MinTRES"];
};

impl LimitName {
    pub fn words(&self, is_of_qos: bool) -> &'static [&'static str] {
        if is_of_qos { self.of_qos } else { self.of_association }
    }

    pub fn covers(&self, (scope, measure): &(Scope, Measure)) -> bool {
        *scope == self.scope && measure.of("".into()) == (self.measure)()
    }
}

/// One limit, and where it is set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub scope: Scope,
    pub measure: Measure,
    pub amount: u64,
    pub is_of_qos: bool,
    /// The QOS, or the association's account and user.
    pub source: String,
}

impl Limit {
    /// Slurm's word for a job that waits because of it.
    pub fn reason(&self) -> String {
        use {Measure::*, Scope::*};
        let (source, tres) =
            (if self.is_of_qos { "QOS" } else { "Assoc" }, self.measure.tres().map_or("", |name| name));
        let resource = match (tres, self.scope, &self.measure) {
            ("cpu", Group, TresMinutes(_) | TresRunMinutes(_)) => "CPU",
            ("cpu", ..) => "Cpu",
            ("mem", Group, Tres(_)) => "Mem",
            ("mem", ..) if self.is_of_qos => "Memory",
            ("mem", ..) => "Mem",
            (NODES, ..) => "Node",
            (BILLING, ..) => "Billing",
            _ if tres.starts_with(LICENSE) => "License",
            _ => "GRES",
        };
        let has_suffix = match (self.scope, &self.measure) {
            (Group, Tres(_)) => ["cpu", "mem", NODES].contains(&tres),
            (Job | User, Tres(_)) => ["cpu", NODES].contains(&tres),
            (Group | Job, _) => tres == "cpu",
            _ => false,
        };
        let (per, suffix) = (format!("Per{:?}", self.scope), if has_suffix { "Limit" } else { "" });
        let source = if self.scope == Account { "" } else { source };
        let span = match self.measure {
            TresMinutes(_) => "Minutes",
            TresRunMinutes(_) if self.scope != Group => "RunMins",
            TresRunMinutes(_) => "RunMinutes",
            _ => "",
        };
        match (self.scope, &self.measure) {
            (Group, Running) => format!("{source}GrpJobsLimit"),
            (Group, Submitted) => format!("{source}GrpSubmitJobsLimit"),
            (Group, WallMinutes) => format!("{source}GrpWallLimit"),
            (Group, _) => format!("{source}Grp{resource}{span}{suffix}"),
            (Account, Running) => "MaxJobsPerAccount".into(),
            (Account, Submitted) => "MaxSubmitJobsPerAccount".into(),
            (_, Running) => format!("{source}MaxJobs{}Limit", if self.is_of_qos { &per } else { "" }),
            (_, Submitted) => format!("{source}MaxSubmitJob{}Limit", if self.is_of_qos { &per } else { "" }),
            (_, WallMinutes) => format!("{source}MaxWallDurationPerJobLimit"),
            (JobAtLeast, _) => format!("QOSMin{resource}{}", if tres == "cpu" { "NotSatisfied" } else { "" }),
            _ => format!("{source}Max{resource}{span}{per}{suffix}"),
        }
    }
}

/// `GrpTRES=cpu=8 of account lab`
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = LIMIT_NAMES.iter().find(|name| name.covers(&(self.scope, self.measure.clone())));
        let amount = self.measure.tres().map_or(self.amount.to_string(), |tres| format_tres([(&**tres, self.amount)]));
        write!(
            f,
            "{}={amount} of {}",
            name.and_then(|name| name.words(self.is_of_qos).first()).unwrap_or(&""),
            self.source
        )
    }
}

impl Resources {
    /// By its name as a trackable resource.
    pub fn get(&self, name: &str) -> u64 {
        match name {
            "cpu" => self.cpus,
            "mem" => self.memory_mb,
            _ => self.named.get(name).copied().unwrap_or(0),
        }
    }

    pub fn set(&mut self, name: &Name, amount: u64) {
        match &**name {
            "cpu" => self.cpus = amount,
            "mem" => self.memory_mb = amount,
            _ if amount == 0 => _ = self.named.remove(name),
            _ => _ = self.named.insert(name.clone(), amount),
        }
    }

    /// `gres/gpu=2,gres/gpu:a100=2`
    pub fn gres_list(&self) -> String {
        format_tres(self.by_name().filter(|(name, _)| name.starts_with(GRES)))
    }

    pub fn by_name(&self) -> impl Iterator<Item = (&str, u64)> {
        [("cpu", self.cpus), ("mem", self.memory_mb)]
            .into_iter()
            .chain(self.named.iter().map(|(name, amount)| (&**name, *amount)))
    }
}

/// `cpu=8,mem=2G`. An amount of -1 is none.
pub fn parse_tres(list: &str) -> Result<Vec<(Name, Option<u64>)>, Invalid> {
    let item = |item: &str| {
        let (name, amount) = item.trim().split_once('=')?;
        let name = name.to_lowercase().replace("memory", "mem").replace("nodes", NODES).replace("cpus", "cpu");
        (["cpu", "mem", NODES, BILLING].contains(&&*name) || [LICENSE, GRES].iter().any(|kind| name.starts_with(kind)))
            .then_some(())?;
        let amount = match amount {
            "-1" => None,
            _ if name == "mem" => Some(size::parse_megabytes(amount).ok()?),
            _ => Some(digits(amount)?),
        };
        Some((name.into(), amount))
    };
    list.split(',').map(|text| item(text).ok_or_else(|| Invalid::new("or untracked resource", text))).collect()
}

pub fn format_tres<'a>(amounts: impl IntoIterator<Item = (&'a str, u64)>) -> String {
    let item = |(name, amount): (&str, u64)| match name {
        "mem" => format!("mem={}", size::exact(amount.saturating_mul(size::MIB))),
        _ => format!("{name}={amount}"),
    };
    amounts.into_iter().map(item).join(",")
}

/// `name:2,other`, as the trackable resources `license/name` and so on.
pub fn parse_licenses(list: &str) -> Result<Resources, Invalid> {
    let mut licenses = Resources::default();
    for item in list.split([',', ';']).filter(|item| !item.is_empty()) {
        let (name, count) = item.split_once([':', '*', '=']).unwrap_or((item, "1"));
        let count = digits::<u32>(count).filter(|_| !name.is_empty() && !name.contains('|'));
        let count = count.ok_or_else(|| Invalid::new("or unsupported license", item))?;
        licenses +=
            &Resources { named: [(format!("{LICENSE}{name}").into(), count.into())].into(), ..Resources::default() };
    }
    Ok(licenses)
}

pub fn format_licenses(licenses: &Resources) -> String {
    licenses.named.iter().map(|(name, count)| format!("{}:{count}", name.trim_start_matches(LICENSE))).join(",")
}
