//! The settings that commands make and `slurm.conf` has no words for.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::PreemptMode;
use crate::{ids::Name, job::JobSpec, quota::Measure, resources::Resources};

/// Amounts as they were written, by the resource's name.
pub type ResourceList = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    pub resources: BTreeMap<Name, CustomResource>,
    /// Counted for the whole cluster, as licenses are.
    pub counted: Resources,
    /// Off: no job starts, is preempted or resumes.
    pub schedules: bool,
    pub shows_history: bool,
    pub rules: Rules,
    pub preempts: bool,
    /// Highest first. A job is at the first of which it has every trait; the empty one is for a job that is at no other.
    pub levels: Vec<BTreeSet<Trait>>,
    pub express_from: i32,
    /// The ways to preempt, in the order in which they are tried.
    pub methods: Vec<PreemptMode>,
    pub suspension_frees_only_cpus: bool,
    /// The attributes that were given and change nothing.
    pub inert: BTreeMap<String, String>,
}

impl Default for Site {
    fn default() -> Self {
        Self {
            resources: BTreeMap::new(),
            counted: Resources::default(),
            schedules: true,
            shows_history: true,
            rules: Rules::default(),
            preempts: true,
            levels: vec![[Trait::Express].into(), BTreeSet::new()],
            express_from: 150,
            methods: vec![PreemptMode::Suspend, PreemptMode::Requeue],
            suspension_frees_only_cpus: false,
            inert: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Trait {
    Express,
    OverPartitionQuota,
    OverClusterQuota,
}

/// What the cluster and each partition have of their own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rules {
    pub quotas: Vec<Quota>,
    pub defaults: ResourceList,
    pub maximums: ResourceList,
    pub minimums: ResourceList,
    pub comment: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Whom {
    User,
    Group,
    Project,
    Everybody,
}

impl Whom {
    pub fn of(self, spec: &JobSpec) -> &str {
        match self {
            Self::User => &spec.owner.user,
            Self::Group => &spec.owner.group,
            Self::Project => &spec.wckey,
            Self::Everybody => "",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quota {
    pub whom: Whom,
    /// Unset: each that has none of its own.
    pub name: Option<Name>,
    pub measure: Measure,
    pub amount: u64,
    /// It holds nothing back. The jobs of whoever is past it drop a level.
    pub is_soft: bool,
}

impl Rules {
    pub fn quotas_for<'a>(&'a self, spec: &JobSpec) -> impl Iterator<Item = &'a Quota> {
        let is_named = |quota: &Quota| quota.name.as_deref() == Some(quota.whom.of(spec));
        self.quotas.iter().filter(move |quota| {
            let replaces = |other: &Quota| {
                (other.whom, &other.measure, other.is_soft) == (quota.whom, &quota.measure, quota.is_soft)
                    && is_named(other)
            };
            is_named(quota) || (quota.name.is_none() && !self.quotas.iter().any(replaces))
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ValueKind {
    Long,
    Size,
    Boolean,
    Text,
    Texts,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CustomResource {
    pub kind: ValueKind,
    /// `h`: asked of a node. `n`: used up there. `q`: used up in the cluster.
    pub flags: String,
}
