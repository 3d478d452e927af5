//! The table of cluster-wide keys, which feeds both the parser and `scontrol show config`.

use std::{collections::BTreeSet, path::PathBuf};

use itertools::Itertools;

use super::{Memory, Settings, Unit};
use crate::{
    limits,
    step::Series,
    subjects,
    text::{Invalid, digits, rlimits, size},
    time::TimeLimit,
};

pub(super) const NULL: &str = "(null)";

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

pub(super) const fn setting(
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
    ($name:literal, $($field:ident).+, $range:expr, $unit:literal) => {
        setting(
            $name,
            |settings, text| number(text, $range).map(|value| settings.$($field).+ = value),
            |settings| Some(format!("{}{}", settings.$($field).+, $unit)),
        )
    };
}

macro_rules! switch {
    ($name:literal, $($field:ident).+, $words:expr) => {
        setting(
            $name,
            |settings, text| flag(text).map(|value| settings.$($field).+ = value),
            |settings| Some($words[usize::from(settings.$($field).+)].into()),
        )
    };
}

/// Where the field is a list, each line adds a program.
macro_rules! program {
    ($name:literal, $($field:ident).+) => {
        setting(
            $name,
            |settings, text| absolute(text).map(|_| settings.$($field).+.add(text.into())),
            |settings| Some(or(settings.$($field).+.iter().join(","), NULL)),
        )
    };
}

/// Of the two keys that set one field, only the one that is in force is shown.
macro_rules! memory {
    ($name:literal, $field:ident, $kind:ident) => {
        setting(
            $name,
            |settings, text| default_memory(text, Memory::$kind).map(|memory| settings.$field = memory),
            |settings| match settings.$field {
                Some(Memory::$kind(megabytes)) => Some(megabytes.to_string()),
                None if $name.ends_with("Node") => Some("UNLIMITED".into()),
                _ => None,
            },
        )
    };
}

trait Programs {
    fn add(&mut self, path: String);
}

impl Programs for Vec<String> {
    fn add(&mut self, path: String) {
        self.push(path);
    }
}

impl Programs for Option<String> {
    fn add(&mut self, path: String) {
        *self = Some(path);
    }
}

/// Keys that place or tune a part of Slurm that Muster does not have. They are shown back, and do nothing.
pub const HINTS: &str = "AccountingStorageBackupHost AccountingStorageHost AccountingStoragePass AccountingStoragePort \
    AccountingStorageUser AuthInfo AuthType BatchStartTimeout CommunicationParameters CredType DebugFlags EioTimeout \
    GroupUpdateForce GroupUpdateTime LogTimeFormat MaxDBDMsgs MessageTimeout PluginDir SlurmctldAddr SlurmctldDebug \
    SlurmctldHost SlurmctldLogFile SlurmctldPidFile SlurmctldPort SlurmctldSyslogDebug SlurmctldTimeout SlurmdDebug \
    SlurmdLogFile SlurmdPidFile SlurmdPort SlurmdSpoolDir SlurmdSyslogDebug SlurmdUser SlurmSchedLogFile SlurmSchedLogLevel \
    SlurmUser SrunPortRange StateSaveLocation TCPTimeout TreeWidth \
    AccountingStorageParameters AcctGatherNodeFreq BackupAddr BackupController CompleteWait ControlAddr ControlMachine \
    CryptoType EpilogMsgTime FastSchedule GetEnvTimeout HashPlugin InactiveLimit KeepAliveTime MaxJobId MaxNodeCount \
    CgroupAutomount CgroupMountpoint CgroupPlugin ConstrainSwapSpace EnableControllers IgnoreSystemd \
    IgnoreSystemdOnFailure MaxRAMPercent MemorySwappiness MaxSwapPercent MinRAMSpace SystemdTimeout JobCompLoc MaxBatchRequeue MpiParams SlurmdParameters TmpFS UnkillableStepTimeout";

/// Its usual spelling, if the key is a hint.
pub fn hint(name: &str) -> Option<&'static str> {
    HINTS.split(' ').find(|hint| hint.eq_ignore_ascii_case(name))
}

pub fn all() -> impl Iterator<Item = &'static Key> {
    KEYS.iter().chain(super::scheduling::KEYS).chain(super::analytics::KEYS)
}

pub const TRACKED: &str = "cpu,mem,energy,node,billing,fs/disk,vmem,pages";

static KEYS: &[Key] = &[
    fixed("TrackWCKey", &["no", "yes"]),
    setting(
        "FederationUserMap",
        |settings, text| {
            let rules = text.split(',').filter(|rule| !rule.trim().is_empty()).map(str::parse).try_collect();
            rules.map(|rules| settings.user_map = rules)
        },
        |settings| Some(or(settings.user_map.iter().join(","), NULL)),
    ),
    // Whatever is counted can be limited, whether or not it is named here.
    setting(
        "AccountingStorageTRES",
        |settings, text| {
            let more = text
                .to_lowercase()
                .split(',')
                .filter(|name| !TRACKED.split(',').any(|known| known == *name))
                .flat_map(|name| {
                    [name, "gres/gpumem", "gres/gpuutil"].into_iter().take(if name == "gres/gpu" { 3 } else { 1 })
                })
                .unique()
                .map(|name| format!(",{name}"))
                .join("");
            more.split(',').skip(1).try_for_each(|name| crate::quota::parse_tres(&format!("{name}=1")).map(drop))?;
            settings.inert.insert("AccountingStorageTRES".into(), TRACKED.to_owned() + &more);
            Ok(())
        },
        |settings| Some(settings.inert.get("AccountingStorageTRES").map_or(TRACKED, |text| text).into()),
    ),
    fixed("AccountingStorageType", &["accounting_storage/slurmdbd", "accounting_storage/none"]),
    fixed("AcctGatherEnergyType", &["acct_gather_energy/rapl", "acct_gather_energy/none"]),
    fixed("AcctGatherProfileType", &["acct_gather_profile/hdf5"]),
    setting(
        "ClusterName",
        |settings, text| {
            settings.cluster_name = text.to_ascii_lowercase();
            subjects::is_valid_name(text).then_some(()).ok_or_else(|| Invalid::new("name", text))
        },
        |settings| Some(settings.cluster_name.clone()),
    ),
    memory!("DefMemPerCPU", default_memory, PerCpu),
    memory!("DefMemPerNode", default_memory, PerNode),
    setting(
        "EnforcePartLimits",
        |settings, text| {
            let enforce = if words(text, "all any").is_ok() { Ok(true) } else { flag(text) };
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
    fixed("JobAcctGatherType", &["jobacct_gather/cgroup", "jobacct_gather/linux", "jobacct_gather/none"]),
    switch!("JobRequeue", job_requeue, ["0", "1"]),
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
    number!("MaxStepCount", max_step_count, 1..=u32::MAX, ""),
    number!("MinJobAge", min_job_age_seconds, 0..=u32::MAX, " sec"),
    setting(
        "MpiDefault",
        |settings, text| text.parse().map(|mpi| settings.client.mpi = mpi),
        |settings| Some(settings.client.mpi.name().into()),
    ),
    fixed("ProctrackType", &["proctrack/cgroup", "proctrack/linuxproc", "proctrack/pgid"]),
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
    setting(
        "SelectType",
        |settings, text| {
            words(text, "select/cons_tres select/linear").map(|words| {
                if words.contains("select/linear") {
                    settings.allocation_unit = Unit::Node
                }
            })
        },
        |settings| {
            Some(if settings.allocation_unit == Unit::Node { "select/linear" } else { "select/cons_tres" }.into())
        },
    ),
    setting("SelectTypeParameters", set_selection, |settings| {
        let unit = ["_CPU", "_CORE", "_SOCKET", ""][settings.allocation_unit as usize];
        let more = [
            (settings.count_memory, "_MEMORY"),
            (settings.one_task_per_core, ",CR_ONE_TASK_PER_CORE"),
            (settings.scheduling.least_loaded, ",CR_LLN"),
            (settings.scheduling.packs_steps, ",CR_PACK_NODES"),
        ];
        Some(format!("CR{unit}{}", more.iter().filter(|word| word.0).map(|word| word.1).join("")))
    }),
    program!("Prolog", programs.prolog),
    program!("Epilog", programs.epilog),
    program!("PrologSlurmctld", programs.controller_prolog),
    program!("EpilogSlurmctld", programs.controller_epilog),
    program!("TaskProlog", programs.task_prolog),
    program!("TaskEpilog", programs.task_epilog),
    program!("SrunProlog", client.prolog),
    program!("SrunEpilog", client.epilog),
    program!("HealthCheckProgram", health.program),
    setting(
        "PrologEpilogTimeout",
        |settings, text| {
            number(text, 0..=65_534)
                .map(|seconds| [settings.programs.prolog_seconds, settings.programs.epilog_seconds] = [seconds; 2])
        },
        |_| None,
    ),
    number!("PrologTimeout", programs.prolog_seconds, 0..=65_534, ""),
    number!("EpilogTimeout", programs.epilog_seconds, 0..=65_534, ""),
    number!("HealthCheckInterval", health.interval_seconds, 0..=65_535, " sec"),
    number!("HealthCheckTimeout", health.timeout_seconds, 1..=65_535, " sec"),
    setting(
        "HealthCheckNodeState",
        |settings, text| {
            words(text, "alloc any cycle idle nondrained_idle mixed start_only")
                .map(|states| settings.health.states = states)
        },
        |settings| Some(or(settings.health.states.iter().join(",").to_uppercase(), "ANY")),
    ),
    setting(
        "PrologFlags",
        |settings, text| shown_back(settings, "PrologFlags", text, "alloc contain nohold"),
        |settings| given(settings, "PrologFlags"),
    ),
    setting(
        "AccountingStoreFlags",
        |settings, text| words(text, "job_comment job_extra job_env job_script").map(|kinds| settings.stored = kinds),
        |settings| Some(or(settings.stored.iter().join(","), NULL)),
    ),
    switch!("KillOnBadExit", client.kill_on_bad_exit, ["0", "1"]),
    switch!("JobFileAppend", append_output, ["0", "1"]),
    switch!("DisableRootJobs", no_root_jobs, ["no", "yes"]),
    number!("WaitTime", client.straggler_seconds, 0..=65_533, " sec"),
    number!("ReturnToService", return_to_service, 0..=2, ""),
    number!("MaxTasksPerNode", max_tasks_per_node, 1..=limits::TASKS_PER_NODE, ""),
    memory!("MaxMemPerCPU", max_memory, PerCpu),
    memory!("MaxMemPerNode", max_memory, PerNode),
    setting(
        "OverTimeLimit",
        |settings, text| overtime(text).map(|more| settings.overtime = Some(more)),
        |settings| {
            Some(
                settings
                    .overtime
                    .map_or(Some(0), TimeLimit::seconds)
                    .map_or("UNLIMITED".into(), |seconds| format!("{} min", seconds / 60)),
            )
        },
    ),
    setting(
        "RequeueExit",
        |settings, text| text.parse().map(|codes| settings.requeue_exits = codes),
        |settings| Some(or(settings.requeue_exits.to_string(), NULL)),
    ),
    setting(
        "RequeueExitHold",
        |settings, text| text.parse().map(|codes| settings.hold_exits = codes),
        |settings| Some(or(settings.hold_exits.to_string(), NULL)),
    ),
    setting(
        "PropagateResourceLimits",
        |settings, text| rlimits::parse(text).map(|some| settings.propagated = some),
        |settings| Some(settings.propagated.as_deref().map_or("ALL".into(), rlimits::format)),
    ),
    setting(
        "PropagateResourceLimitsExcept",
        |settings, text| rlimits::parse(text).map(|some| settings.propagated = Some(rlimits::others(some))),
        |_| None,
    ),
    setting(
        "DependencyParameters",
        |settings, text| {
            words(text, "kill_invalid_depend disable_remote_singleton")
                .map(|words| settings.cancel_if_hopeless = words.contains("kill_invalid_depend"))
        },
        |settings| Some(if settings.cancel_if_hopeless { "kill_invalid_depend" } else { NULL }.into()),
    ),
    setting(
        "ScronParameters",
        |settings, text| words(text, "enable").map(|_| settings.has_cron = true),
        |settings| Some(if settings.has_cron { "enable" } else { NULL }.into()),
    ),
    setting(
        "PrivateData",
        |settings, text| {
            words(text, "none accounts events jobs reservations usage users").map(|kinds| settings.private = kinds)
        },
        |settings| Some(or(settings.private.iter().join(","), "none")),
    ),
    number!("SlurmdTimeout", node_timeout_seconds, 15..=65_533, " sec"),
    fixed(
        "TaskPlugin",
        &[
            "task/cgroup,task/affinity",
            "task/affinity,task/cgroup",
            "task/cgroup",
            "task/affinity",
            "affinity,cgroup",
            "task/none",
        ],
    ),
    fixed("AllowSpecResourcesUsage", &["no"]),
    fixed("BurstBufferType", &[NULL]),
    fixed("CliFilterPlugins", &[NULL]),
    fixed("JobAcctGatherParams", &[NULL]),
    fixed("JobContainerType", &[NULL, "job_container/none"]),
    fixed("PropagatePrioProcess", &["0"]),
    fixed("SuspendTime", &["INFINITE", "-1", "NONE"]),
    fixed("UnkillableStepProgram", &[NULL]),
    fixed("UsePAM", &["no", "0"]),
    fixed("VSizeFactor", &["0"]),
    // Whatever a node declares can be asked for, whether or not it is named here.
    setting(
        "GresTypes",
        |settings, text| {
            super::gres::declared(text).map(|_| _ = settings.inert.insert("GresTypes".into(), text.into()))
        },
        |settings| given(settings, "GresTypes"),
    ),
    setting(
        "GpuFreqDef",
        |settings, text| text.parse().map(|frequency| settings.gpu_frequency = Some(frequency)),
        |settings| Some(settings.gpu_frequency.as_ref().map_or(NULL, |frequency| &frequency.text).into()),
    ),
    number!("DefCpuPerGPU", per_gpu.cpus, 0..=limits::NODE_CPUS, ""),
    number!("DefMemPerGPU", per_gpu.memory_mb, 0..=limits::AMOUNT, ""),
    switch!("ConstrainCores", constrains.cores, ["no", "yes"]),
    switch!("ConstrainRAMSpace", constrains.memory, ["no", "yes"]),
    switch!("ConstrainDevices", constrains.devices, ["no", "yes"]),
    fixed("AllowedRAMSpace", &["100", "100.0"]),
    fixed("AllowedSwapSpace", &["0", "0.0"]),
    fixed("JobCompType", &["jobcomp/none"]),
    fixed("JobSubmitPlugins", &[NULL]),
    fixed("LaunchParameters", &[NULL]),
    fixed("NodeFeaturesPlugins", &[NULL]),
    fixed("SlurmctldParameters", &[NULL]),
    fixed("SwitchType", &[NULL, "switch/none"]),
];

impl Key {
    pub fn find(name: &str) -> Option<&'static Self> {
        all().find(|key| key.name.eq_ignore_ascii_case(name))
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

pub(super) fn or(text: String, if_empty: &str) -> String {
    if text.is_empty() { if_empty.into() } else { text }
}

/// The items of a list in lower case, each of which must be among `known`.
pub(super) fn words(text: &str, known: &str) -> Result<BTreeSet<String>, Invalid> {
    let word = |item: &str| {
        let found = known.split(' ').find(|word| word.eq_ignore_ascii_case(item));
        found.map(String::from).ok_or_else(|| Invalid::new("or unsupported value", item))
    };
    text.split(',').map(word).collect()
}

/// For flags that ask for what Muster always does.
fn shown_back(settings: &mut Settings, key: &str, text: &str, known: &str) -> Result<(), Invalid> {
    words(text, known).map(|_| _ = settings.inert.insert(key.into(), text.into()))
}

pub(super) fn given(settings: &Settings, key: &str) -> Option<String> {
    Some(settings.inert.get(key).map_or(NULL, |text| text).into())
}

fn set_selection(settings: &mut Settings, text: &str) -> Result<(), Invalid> {
    let known = "cr_cpu cr_cpu_memory cr_core cr_core_memory cr_socket cr_socket_memory cr_memory cr_core_default_dist_block cr_lln cr_pack_nodes cr_one_task_per_core";
    let words = words(text, known)?;
    let has = |start: &str| words.iter().any(|word| word.starts_with(start) && !word.ends_with("_block"));
    (settings.scheduling.least_loaded, settings.scheduling.packs_steps) = (has("cr_lln"), has("cr_pack"));
    settings.one_task_per_core = has("cr_one_task");
    settings.count_memory = words.iter().any(|word| word.ends_with("_memory"));
    settings.allocation_unit = match settings.allocation_unit {
        Unit::Node => Unit::Node,
        _ if has("cr_core") => Unit::Core,
        _ if has("cr_socket") => Unit::Socket,
        _ => Unit::Cpu,
    };
    Ok(())
}

/// In minutes.
pub(super) fn overtime(text: &str) -> Result<TimeLimit, Invalid> {
    match text.to_ascii_lowercase().as_str() {
        "unlimited" | "infinite" => Ok(TimeLimit::Unlimited),
        minutes => number(minutes, 0..=65_533).map(|minutes| TimeLimit::Seconds(60 * minutes)),
    }
}

pub(super) fn number<T: std::str::FromStr + PartialOrd>(
    text: &str,
    range: std::ops::RangeInclusive<T>,
) -> Result<T, Invalid> {
    digits(text).filter(|value| range.contains(value)).ok_or_else(|| Invalid::new("or out-of-range number", text))
}

pub(super) fn absolute(text: &str) -> Result<PathBuf, Invalid> {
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
