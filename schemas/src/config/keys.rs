//! The table of cluster-wide keys, which feeds both the parser and `scontrol show config`.

use std::{collections::BTreeSet, path::PathBuf};

use itertools::Itertools;

use super::{Memory, Settings};
use crate::{
    limits,
    step::Series,
    subjects,
    text::{Invalid, digits, size},
};

const NULL: &str = "(null)";

pub struct Key {
    pub name: &'static str,
    pub meaning: Meaning,
}

pub enum Meaning {
    /// It takes effect. The second function shows it; `None` leaves it out.
    Setting(fn(&mut Settings, &str) -> Result<(), Invalid>, fn(&Settings) -> Option<String>),
    /// Muster always behaves as these values ask, and refuses others. The first is the one shown.
    Fixed(&'static [&'static str]),
}

const fn setting(
    name: &'static str,
    set: fn(&mut Settings, &str) -> Result<(), Invalid>,
    show: fn(&Settings) -> Option<String>,
) -> Key {
    Key { name, meaning: Meaning::Setting(set, show) }
}

const fn fixed(name: &'static str, values: &'static [&'static str]) -> Key {
    Key { name, meaning: Meaning::Fixed(values) }
}

macro_rules! number {
    ($name:literal, $field:ident, $range:expr, $unit:literal) => {
        setting(
            $name,
            |settings, text| number(text, $range).map(|value| settings.$field = value),
            |settings| Some(format!("{}{}", settings.$field, $unit)),
        )
    };
}

/// Keys that place or tune a part of Slurm that Muster does not have. They are shown back, and do nothing.
pub const HINTS: &str = "AccountingStorageBackupHost AccountingStorageHost AccountingStoragePass AccountingStoragePort \
    AccountingStorageUser AuthInfo AuthType BatchStartTimeout CommunicationParameters CredType DebugFlags EioTimeout \
    GroupUpdateForce GroupUpdateTime LogTimeFormat MaxDBDMsgs MessageTimeout PluginDir SlurmctldAddr SlurmctldDebug \
    SlurmctldHost SlurmctldLogFile SlurmctldPidFile SlurmctldPort SlurmctldSyslogDebug SlurmctldTimeout SlurmdDebug \
    SlurmdLogFile SlurmdPidFile SlurmdPort SlurmdSpoolDir SlurmdSyslogDebug SlurmdUser SlurmSchedLogFile SlurmSchedLogLevel \
    SlurmUser SrunPortRange StateSaveLocation TCPTimeout TreeWidth";

/// Its usual spelling, if the key is a hint.
pub fn hint(name: &str) -> Option<&'static str> {
    HINTS.split(' ').find(|hint| hint.eq_ignore_ascii_case(name))
}

pub static KEYS: &[Key] = &[
    fixed("AccountingStorageEnforce", &["none"]),
    fixed("AccountingStorageTRES", &["cpu,mem,energy,node,billing,fs/disk,vmem,pages"]),
    fixed("AccountingStorageType", &["accounting_storage/slurmdbd"]),
    fixed("AcctGatherEnergyType", &["acct_gather_energy/rapl"]),
    fixed("AcctGatherProfileType", &["acct_gather_profile/hdf5"]),
    setting(
        "ClusterName",
        |settings, text| {
            settings.cluster_name = text.to_ascii_lowercase();
            subjects::is_valid_name(text).then_some(()).ok_or_else(|| Invalid::new("name", text))
        },
        |settings| Some(settings.cluster_name.clone()),
    ),
    setting(
        "DefMemPerCPU",
        |settings, text| default_memory(text, Memory::PerCpu).map(|memory| settings.default_memory = memory),
        |settings| match settings.default_memory {
            Some(Memory::PerCpu(megabytes)) => Some(megabytes.to_string()),
            _ => None,
        },
    ),
    setting(
        "DefMemPerNode",
        |settings, text| default_memory(text, Memory::PerNode).map(|memory| settings.default_memory = memory),
        |settings| match settings.default_memory {
            Some(Memory::PerNode(megabytes)) => Some(megabytes.to_string()),
            Some(Memory::PerCpu(_)) => None,
            None => Some("UNLIMITED".into()),
        },
    ),
    setting(
        "EnforcePartLimits",
        |settings, text| {
            let enforce = if text.eq_ignore_ascii_case("all") { Ok(true) } else { flag(text) };
            enforce.map(|enforce| settings.enforce_partition_limits = enforce)
        },
        |settings| Some(if settings.enforce_partition_limits { "ALL" } else { "NO" }.into()),
    ),
    number!("FirstJobId", first_job_id, 1..=1 << 40, ""),
    setting(
        "JobAcctGatherFrequency",
        |settings, text| parse_periods(text).map(|periods| settings.periods = periods.into_iter().collect()),
        |settings| {
            Some(match settings.periods.keys().all(|series| *series == Series::Task) {
                true => settings.task_period().to_string(),
                false => format_periods(settings.periods.iter().map(|(series, period)| (*series, *period))),
            })
        },
    ),
    fixed("JobAcctGatherType", &["jobacct_gather/cgroup", "jobacct_gather/linux"]),
    setting(
        "JobRequeue",
        |settings, text| flag(text).map(|requeue| settings.job_requeue = requeue),
        |settings| Some(u8::from(settings.job_requeue).to_string()),
    ),
    fixed("KillOnBadExit", &["0"]),
    number!("KillWait", kill_wait_seconds, 0..=65_533, " sec"),
    setting(
        "MailDomain",
        |settings, text| {
            settings.mail_domain = Some(text.into());
            subjects::is_valid_name(text).then_some(()).ok_or_else(|| Invalid::new("domain", text))
        },
        |settings| Some(settings.mail_domain.clone().unwrap_or(NULL.into())),
    ),
    setting(
        "MailProg",
        |settings, text| absolute(text).map(|path| settings.mail_program = path),
        |settings| Some(settings.mail_program.display().to_string()),
    ),
    number!("MaxArraySize", max_array_size, 0..=limits::ARRAY_INDEX + 1, ""),
    number!("MaxJobCount", max_job_count, 1..=u32::MAX, ""),
    fixed("MaxMemPerNode", &["UNLIMITED", "0"]),
    number!("MaxStepCount", max_step_count, 1..=u32::MAX, ""),
    number!("MinJobAge", min_job_age_seconds, 0..=u32::MAX, " sec"),
    fixed("MpiDefault", &["none"]),
    fixed("PreemptMode", &["OFF"]),
    fixed("PriorityType", &["priority/basic"]),
    fixed("PrivateData", &["none"]),
    fixed("ProctrackType", &["proctrack/cgroup", "proctrack/linuxproc"]),
    setting(
        "ProfileHDF5Default",
        |settings, text| parse_series(text).map(|series| settings.profile_default = series),
        |settings| Some(format_series(&settings.profile_default)),
    ),
    setting(
        "ProfileHDF5Dir",
        |settings, text| absolute(text).map(|path| settings.profile_dir = Some(path)),
        |settings| settings.profile_dir.as_ref().map(|dir| dir.display().to_string()),
    ),
    fixed("PropagateResourceLimits", &["ALL"]),
    fixed("ReturnToService", &["2"]),
    fixed("SchedulerType", &["sched/builtin"]),
    fixed("SelectType", &["select/cons_tres"]),
    setting(
        "SelectTypeParameters",
        |settings, text| {
            let unit = text.to_ascii_uppercase();
            (settings.whole_cores, settings.count_memory) = (unit.starts_with("CR_CORE"), unit.ends_with("_MEMORY"));
            let is_known = ["CR_CPU", "CR_CORE"].contains(&unit.trim_end_matches("_MEMORY"));
            is_known.then_some(()).ok_or_else(|| Invalid::new("or unsupported value", text))
        },
        |settings| {
            let (unit, memory) =
                (if settings.whole_cores { "CORE" } else { "CPU" }, if settings.count_memory { "_MEMORY" } else { "" });
            Some(format!("CR_{unit}{memory}"))
        },
    ),
    number!("SlurmdTimeout", node_timeout_seconds, 15..=65_533, " sec"),
    fixed("TaskPlugin", &["task/cgroup,task/affinity", "task/affinity,task/cgroup", "task/cgroup", "task/affinity"]),
    fixed("TopologyPlugin", &["topology/flat"]),
    fixed("AllowSpecResourcesUsage", &["no"]),
    fixed("BurstBufferType", &[NULL]),
    fixed("DependencyParameters", &[NULL]),
    fixed("GresTypes", &[NULL]),
    fixed("InactiveLimit", &["0 sec", "0"]),
    fixed("JobCompType", &["jobcomp/none"]),
    fixed("JobSubmitPlugins", &[NULL]),
    fixed("LaunchParameters", &[NULL]),
    fixed("Licenses", &[NULL]),
    fixed("MaxTasksPerNode", &["4096"]),
    fixed("NodeFeaturesPlugins", &[NULL]),
    fixed("OverTimeLimit", &["0 min", "0"]),
    fixed("PreemptType", &[NULL, "preempt/none"]),
    fixed("PrologFlags", &[NULL]),
    fixed("SchedulerParameters", &[NULL]),
    fixed("SlurmctldParameters", &[NULL]),
    fixed("SwitchType", &[NULL, "switch/none"]),
    fixed("TmpFS", &["/tmp"]),
    fixed("TrackWCKey", &["no"]),
    fixed("WaitTime", &["0 sec", "0"]),
];

impl Key {
    pub fn find(name: &str) -> Option<&'static Self> {
        KEYS.iter().find(|key| key.name.eq_ignore_ascii_case(name))
    }

    pub(super) fn set(&self, settings: &mut Settings, text: &str) -> Result<(), String> {
        match self.meaning {
            Meaning::Setting(set, _) => return set(settings, text).map_err(|error| error.to_string()),
            Meaning::Fixed(values) if !values.iter().any(|value| value.eq_ignore_ascii_case(text)) => {
                let choices =
                    values.iter().map(|value| if *value == NULL { "leaving it out" } else { value }).join(" or ");
                return Err(format!("\"{text}\" is not supported, only {choices}"));
            }
            Meaning::Fixed(_) => settings.inert.insert(self.name.into(), text.into()),
        };
        Ok(())
    }

    pub fn show(&self, settings: &Settings) -> Option<String> {
        let given = settings.inert.get(self.name).cloned();
        match self.meaning {
            Meaning::Setting(_, show) => show(settings),
            Meaning::Fixed(values) => given.or_else(|| Some(values[0].into())),
        }
    }
}

pub(super) fn number<T: std::str::FromStr + PartialOrd>(
    text: &str,
    range: std::ops::RangeInclusive<T>,
) -> Result<T, Invalid> {
    digits(text).filter(|value| range.contains(value)).ok_or_else(|| Invalid::new("or out-of-range number", text))
}

fn absolute(text: &str) -> Result<PathBuf, Invalid> {
    text.starts_with('/').then(|| text.into()).ok_or_else(|| Invalid::new("absolute path", text))
}

pub(super) fn flag(text: &str) -> Result<bool, Invalid> {
    match text.to_ascii_lowercase().as_str() {
        "yes" | "true" | "1" => Ok(true),
        "no" | "false" | "0" => Ok(false),
        _ => Err(Invalid::new("yes or no", text)),
    }
}

pub(super) fn default_memory(text: &str, kind: fn(u64) -> Memory) -> Result<Option<Memory>, Invalid> {
    let megabytes = if text.eq_ignore_ascii_case("unlimited") { 0 } else { size::parse_megabytes(text)? };
    Ok((megabytes > 0).then(|| kind(megabytes)))
}

const SERIES: [(Series, &str); 5] = [
    (Series::Task, "Task"),
    (Series::Energy, "Energy"),
    (Series::Network, "Network"),
    (Series::Filesystem, "Filesystem"),
    (Series::Filesystem, "Lustre"),
];

fn series_named(word: &str) -> Option<Series> {
    SERIES.iter().find(|(_, name)| name.eq_ignore_ascii_case(word)).map(|(series, _)| *series)
}

/// `none`, `all`, or a list such as `task,energy`.
pub fn parse_series(text: &str) -> Result<BTreeSet<Series>, Invalid> {
    match text.to_ascii_lowercase().as_str() {
        "none" => Some(BTreeSet::new()),
        "all" => Some(SERIES.iter().map(|(series, _)| *series).collect()),
        list => list.split(',').map(series_named).collect(),
    }
    .ok_or_else(|| Invalid::new("profile", text))
}

pub fn format_series(series: &BTreeSet<Series>) -> String {
    match series.is_empty() {
        true => "None".into(),
        false => series.iter().map(|series| SERIES[*series as usize].1).join(","),
    }
}

/// `30`, or a list such as `task=30,energy=10`.
pub fn parse_periods(text: &str) -> Result<Vec<(Series, u32)>, Invalid> {
    let period = |item: &str| {
        let (series, seconds) = item.split_once('=').unwrap_or(("task", item));
        series_named(series).zip(digits(seconds))
    };
    text.split(',').map(period).collect::<Option<_>>().ok_or_else(|| Invalid::new("frequency", text))
}

fn format_periods(periods: impl Iterator<Item = (Series, u32)>) -> String {
    periods.map(|(series, seconds)| format!("{}={seconds}", SERIES[series as usize].1.to_lowercase())).join(",")
}
