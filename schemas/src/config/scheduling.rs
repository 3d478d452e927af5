//! The settings of policy: priority, backfill, limits, preemption and topology.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{
    Settings,
    keys::{Key, NULL, flag, given, number, or, setting, words},
};
use crate::{
    ids::Name,
    quota,
    resources::Resources,
    text::{Invalid, duration},
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PriorityKind {
    Basic,
    Multifactor,
    /// The same, and short small jobs first.
    Muster,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum PreemptMode {
    #[default]
    Off,
    Suspend,
    Requeue,
    Cancel,
}

impl PreemptMode {
    /// With whether it says `GANG` as well.
    pub fn parse(text: &str) -> Result<(Self, bool), Invalid> {
        let words = words(text, "off suspend requeue cancel gang")?;
        let modes = [Self::Suspend, Self::Requeue, Self::Cancel]
            .into_iter()
            .filter(|mode| words.contains(&mode.name().to_lowercase()));
        let mode = modes.at_most_one().map_err(|_| Invalid::new("pair of modes", text))?;
        Ok((mode.unwrap_or_default(), words.contains("gang")))
    }

    pub fn name(self) -> &'static str {
        ["OFF", "SUSPEND", "REQUEUE", "CANCEL"][self as usize]
    }
}

/// What decides who may displace whom.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PreemptBy {
    Tier,
    Qos,
    /// The levels of [`super::Site`].
    Level,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    pub name: Name,
    /// All those below it.
    pub nodes: Vec<Name>,
    /// Empty for a leaf.
    pub switches: Vec<Name>,
    pub level: u32,
}

pub type Weights = BTreeMap<Name, f64>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scheduling {
    pub priority: PriorityKind,
    /// In the order of [`FACTORS`].
    pub weights: [u32; 6],
    pub tres_weights: Weights,
    pub priority_flags: BTreeSet<String>,
    pub favors_small: bool,
    pub max_age_seconds: u64,
    /// Zero: usage does not decay.
    pub half_life_seconds: u64,
    pub calculation_seconds: u64,
    /// In the words of `PriorityUsageResetPeriod`.
    pub reset_period: String,
    pub backfills: bool,
    /// How many waiting jobs have their start planned. Unset: as suits the kind of priority.
    pub reservation_depth: Option<u32>,
    /// How many kinds of job a pass looks at behind the first that waits.
    pub max_job_test: Option<u32>,
    /// No start is planned further ahead.
    pub window_seconds: Option<u64>,
    pub users_may_top: bool,
    pub least_loaded: bool,
    pub packs_steps: bool,
    /// In the words of `AccountingStorageEnforce`, with what they imply.
    pub enforced: BTreeSet<String>,
    pub preempt_by: Option<PreemptBy>,
    pub preempt_mode: PreemptMode,
    pub exempt_seconds: u64,
    /// Jobs that share CPUs take turns.
    pub gang: bool,
    pub time_slice_seconds: u32,
    pub licenses: Resources,
    pub has_tree: bool,
    /// From the leaves up.
    pub switches: Vec<Switch>,
    pub max_switch_wait_seconds: u32,
}

pub const FACTORS: [&str; 6] = ["Age", "Assoc", "FairShare", "JobSize", "Partition", "QOS"];
const WEEK: u64 = 7 * 86_400;

impl Default for Scheduling {
    fn default() -> Self {
        Self {
            priority: PriorityKind::Multifactor,
            weights: [0; 6],
            tres_weights: Weights::new(),
            priority_flags: BTreeSet::new(),
            favors_small: false,
            max_age_seconds: WEEK,
            half_life_seconds: WEEK,
            calculation_seconds: 300,
            reset_period: "none".into(),
            backfills: true,
            reservation_depth: None,
            max_job_test: None,
            window_seconds: None,
            users_may_top: false,
            least_loaded: false,
            packs_steps: false,
            enforced: BTreeSet::new(),
            preempt_by: None,
            preempt_mode: PreemptMode::Off,
            exempt_seconds: 0,
            gang: false,
            time_slice_seconds: 30,
            licenses: Resources::default(),
            has_tree: false,
            switches: Vec::new(),
            max_switch_wait_seconds: 300,
        }
    }
}

impl Scheduling {
    pub fn enforces(&self, word: &str) -> bool {
        self.enforced.contains(word)
    }

    pub fn has_flag(&self, word: &str) -> bool {
        self.priority_flags.contains(word)
    }
}

/// `CPU=1.0,Mem=0.25G`, with memory by the megabyte.
pub fn parse_weights(list: &str) -> Result<Weights, Invalid> {
    let weight = |item: &str| {
        let (name, weight) = item.split_once('=')?;
        let (name, _) = quota::parse_tres(&format!("{name}=1")).ok()?.pop()?;
        let power = "KMGTP".find(weight.chars().last()?.to_ascii_uppercase());
        let scale = power.map_or(1.0, |power| 1024f64.powi(power as i32 + i32::from(&*name != "mem") * 2 - 1));
        let weight = weight[..weight.len() - usize::from(power.is_some())].parse::<f64>().ok()? / scale;
        (0.0..1e12).contains(&weight).then_some((name, weight))
    };
    list.split(',')
        .filter(|item| !item.is_empty())
        .map(|item| weight(item).ok_or_else(|| Invalid::new("weight", item)))
        .collect()
}

pub fn format_weights(weights: &Weights) -> String {
    let item = |(name, weight): (&Name, &f64)| match &**name {
        "mem" if weight.fract() != 0.0 => format!("Mem={}G", weight * 1024.0),
        "mem" => format!("Mem={weight}"),
        "cpu" => format!("CPU={weight}"),
        _ => format!("{name}={weight}"),
    };
    weights.iter().map(item).join(",")
}

/// These pace Slurm's passes. Muster's follow events.
pub const TUNING_HINTS: &str = "batch_sched_delay bf_busy_nodes bf_continue bf_interval bf_licenses bf_max_time bf_node_space_size \
    bf_resolution bf_running_job_reserve bf_yield_interval bf_yield_sleep default_queue_depth defer defer_batch max_rpc_cnt \
    max_sched_time partition_job_depth sched_interval sched_max_job_start sched_min_interval";

fn set_parameters(settings: &mut Settings, text: &str) -> Result<(), Invalid> {
    let scheduling = &mut settings.scheduling;
    for item in text.to_ascii_lowercase().split(',') {
        let (name, value) = item.split_once('=').unwrap_or((item, ""));
        match name {
            "bf_reservation_depth" => scheduling.reservation_depth = Some(number(value, 0..=1_000_000)?),
            "bf_max_job_test" => scheduling.max_job_test = Some(number(value, 1..=1_000_000)?),
            "bf_window" => scheduling.window_seconds = Some(60 * number(value, 1..=1 << 32)?),
            "max_switch_wait" => scheduling.max_switch_wait_seconds = number(value, 0..=u32::MAX)?,
            "enable_user_top" => scheduling.users_may_top = true,
            _ => _ = words(name, TUNING_HINTS)?,
        }
    }
    settings.inert.insert("SchedulerParameters".into(), text.into());
    Ok(())
}

fn set_enforced(settings: &mut Settings, text: &str) -> Result<(), Invalid> {
    let mut enforced = words(text, "none associations limits qos safe wckeys all")?;
    enforced.remove("none");
    for (word, implied) in [("all", "qos safe wckeys"), ("safe", "limits")] {
        let is_given = enforced.contains(word);
        enforced.extend(implied.split(' ').filter(|_| is_given).map(String::from));
    }
    enforced.remove("all");
    enforced.extend((!enforced.is_empty()).then(|| "associations".into()));
    settings.scheduling.enforced = enforced;
    Ok(())
}

/// The place of `text` among these words.
fn choice(text: &str, choices: &[&str]) -> Result<usize, Invalid> {
    choices
        .iter()
        .position(|word| word.eq_ignore_ascii_case(text))
        .ok_or_else(|| Invalid::new("or unsupported value", text))
}

macro_rules! weight {
    ($name:literal, $place:literal) => {
        setting(
            $name,
            |settings, text| number(text, 0..=u32::MAX).map(|weight| settings.scheduling.weights[$place] = weight),
            |settings| Some(settings.scheduling.weights[$place].to_string()),
        )
    };
}

macro_rules! span {
    ($name:literal, $field:ident) => {
        setting(
            $name,
            |settings, text| duration::parse_seconds(text).map(|seconds| settings.scheduling.$field = seconds),
            |settings| Some(duration::long(settings.scheduling.$field)),
        )
    };
}

const PRIORITY_TYPES: [&str; 3] = ["priority/basic", "priority/multifactor", "priority/muster"];
const PREEMPT_TYPES: [&str; 3] = ["preempt/partition_prio", "preempt/qos", "preempt/none"];
const PRIORITY_FLAGS: &str = "accrue_always fair_tree max_tres no_normal_all no_normal_assoc no_normal_part no_normal_qos no_normal_tres small_relative_to_time";

pub(super) static KEYS: &[Key] = &[
    setting("AccountingStorageEnforce", set_enforced, |settings| {
        Some(or(settings.scheduling.enforced.iter().join(","), "none"))
    }),
    setting(
        "Licenses",
        |settings, text| quota::parse_licenses(text).map(|all| settings.scheduling.licenses = all),
        |settings| Some(or(quota::format_licenses(&settings.scheduling.licenses), NULL)),
    ),
    span!("PreemptExemptTime", exempt_seconds),
    setting(
        "PreemptMode",
        |settings, text| {
            PreemptMode::parse(text).map(|pair| (settings.scheduling.preempt_mode, settings.scheduling.gang) = pair)
        },
        |settings| Some(settings.scheduling.preemption(settings.scheduling.preempt_mode)),
    ),
    setting(
        "PreemptType",
        |settings, text| {
            choice(text, &PREEMPT_TYPES)
                .map(|place| settings.scheduling.preempt_by = [PreemptBy::Tier, PreemptBy::Qos].get(place).copied())
        },
        |settings| Some(settings.scheduling.preempt_by.map_or(NULL, |by| PREEMPT_TYPES[by as usize]).into()),
    ),
    span!("PriorityCalcPeriod", calculation_seconds),
    span!("PriorityDecayHalfLife", half_life_seconds),
    setting(
        "PriorityFavorSmall",
        |settings, text| flag(text).map(|favors| settings.scheduling.favors_small = favors),
        |settings| Some(if settings.scheduling.favors_small { "yes" } else { "no" }.into()),
    ),
    setting(
        "PriorityFlags",
        |settings, text| words(text, PRIORITY_FLAGS).map(|flags| settings.scheduling.priority_flags = flags),
        |settings| Some(settings.scheduling.priority_flags.iter().join(",").to_uppercase()),
    ),
    span!("PriorityMaxAge", max_age_seconds),
    setting(
        "PriorityType",
        |settings, text| {
            choice(text, &PRIORITY_TYPES).map(|place| {
                settings.scheduling.priority =
                    [PriorityKind::Basic, PriorityKind::Multifactor, PriorityKind::Muster][place]
            })
        },
        |settings| Some(PRIORITY_TYPES[settings.scheduling.priority as usize].into()),
    ),
    setting(
        "PriorityUsageResetPeriod",
        |settings, text| {
            choice(text, &["none", "daily", "weekly", "monthly", "quarterly", "yearly"])
                .map(|_| settings.scheduling.reset_period = text.to_lowercase())
        },
        |settings| Some(settings.scheduling.reset_period.to_uppercase()),
    ),
    weight!("PriorityWeightAge", 0),
    weight!("PriorityWeightAssoc", 1),
    weight!("PriorityWeightFairShare", 2),
    weight!("PriorityWeightJobSize", 3),
    weight!("PriorityWeightPartition", 4),
    weight!("PriorityWeightQOS", 5),
    setting(
        "PriorityWeightTRES",
        |settings, text| parse_weights(text).map(|weights| settings.scheduling.tres_weights = weights),
        |settings| Some(or(format_weights(&settings.scheduling.tres_weights), NULL)),
    ),
    setting("SchedulerParameters", set_parameters, |settings| given(settings, "SchedulerParameters")),
    setting(
        "SchedulerTimeSlice",
        |settings, text| number(text, 1..=65_533).map(|seconds| settings.scheduling.time_slice_seconds = seconds),
        |settings| Some(format!("{} sec", settings.scheduling.time_slice_seconds)),
    ),
    setting(
        "SchedulerType",
        |settings, text| {
            choice(text, &["sched/builtin", "sched/backfill"]).map(|place| settings.scheduling.backfills = place == 1)
        },
        |settings| Some(if settings.scheduling.backfills { "sched/backfill" } else { "sched/builtin" }.into()),
    ),
    setting(
        "TopologyPlugin",
        |settings, text| {
            choice(text, &["topology/tree", "topology/flat", "topology/default", "topology/none"])
                .map(|place| settings.scheduling.has_tree = place == 0)
        },
        |settings| Some(if settings.scheduling.has_tree { "topology/tree" } else { "topology/flat" }.into()),
    ),
];

impl Scheduling {
    /// As `PreemptMode` is shown.
    pub fn preemption(&self, mode: PreemptMode) -> String {
        match (self.gang, mode) {
            (true, PreemptMode::Off) => "GANG".into(),
            (true, _) => format!("GANG,{}", mode.name()),
            (false, _) => mode.name().into(),
        }
    }
}

/// The tree of `topology.conf`'s lines, each of which has its own nodes or its switches.
pub(super) fn tree(mut written: Vec<Switch>) -> Result<Vec<Switch>, String> {
    let (mut tree, mut places): (Vec<Switch>, BTreeMap<Name, usize>) = Default::default();
    while let Some(first) = written.first().map(|switch| switch.name.clone()) {
        let ready = written
            .extract_if(.., |switch| switch.switches.iter().all(|below| places.contains_key(below)))
            .collect_vec();
        if ready.is_empty() {
            return Err(format!("the switch {first} is above one that is not defined, or above itself"));
        }
        for mut switch in ready {
            let below = switch.switches.iter().map(|name| &tree[places[name]]);
            switch.level = below.clone().map(|below| below.level + 1).max().unwrap_or(0);
            switch.nodes = switch.nodes.iter().chain(below.flat_map(|below| &below.nodes)).unique().cloned().collect();
            if places.insert(switch.name.clone(), tree.len()).is_some() {
                return Err(format!("the switch {} is defined twice", switch.name));
            }
            tree.push(switch);
        }
    }
    Ok(tree)
}
