//! The columns of a job in the queue.

use std::path::Path;

use muster_schemas::{
    config::keys::format_series,
    ids::sluid,
    job::{Job, JobState, Mail, Occasion},
    request::{self, Chunk},
    step::{Stream, Streams},
    text::{duration, hostlist},
    time::Time,
};

use super::{Field, Kind::Uncut, Style, field, or_null};

/// Of a job, and of an array.
pub const DEFAULT_OUTPUTS: [&str; 2] = ["slurm-%j.out", "slurm-%A_%a.out"];

pub fn chunk(job: &Job) -> Chunk {
    job.spec.request.chunks.first().cloned().unwrap_or_default()
}

pub fn task_count(job: &Job) -> u32 {
    if job.shares.is_empty() { job.spec.request.min_copies() } else { request::task_count(&job.shares) }
}

pub fn min_cpus(job: &Job) -> u64 {
    let chunk = chunk(job);
    let needed = chunk.each.cpus * u64::from(chunk.copies_per_node.unwrap_or(1)) + chunk.per_node.cpus;
    needed.max(chunk.shape.cpus.into())
}

pub fn or_any(least: u32) -> String {
    if least == 0 { "*".into() } else { least.to_string() }
}

/// `sockets:cores:threads`
pub fn topology(job: &Job) -> String {
    let shape = chunk(job).shape;
    [shape.sockets, shape.cores_per_socket, shape.threads_per_core].map(or_any).join(":")
}

/// The megabytes asked for, and whether that is for each CPU or each node.
pub fn min_memory(job: &Job) -> (u64, bool) {
    match chunk(job) {
        chunk if chunk.each.memory_mb > 0 => (chunk.each.memory_mb / chunk.cpus_per_copy(), true),
        chunk => (chunk.per_node.memory_mb, false),
    }
}

/// When it ended, or at the latest will.
pub fn end_time(job: &Job) -> Option<Time> {
    job.ended.or(job.deadline()).or_else(|| Some(job.forecast.as_ref()?.0.plus_seconds(job.time_limit.seconds()?)))
}

pub fn start_time(job: &Job) -> Option<Time> {
    job.started.or(job.ended).or(job.forecast.as_ref().map(|forecast| forecast.0)).or(job.begin)
}

pub fn array_tasks(job: &Job) -> Option<String> {
    let part = job.array.as_ref()?;
    let throttle = job.throttle().filter(|_| part.tasks.len() > 1).map(|most| format!("%{most}"));
    Some(format!("{}{}", part.tasks, throttle.unwrap_or_default()))
}

pub fn component_ids(job: &Job) -> Option<String> {
    job.spec.component.map(|own| format!("{}-{}", own.leader, own.leader.0 + u64::from(own.count) - 1))
}

pub fn mail_types(mail: &Mail) -> String {
    let name = |occasion: &Occasion| match occasion {
        Occasion::TimeLimit => "TIME_LIMIT".into(),
        Occasion::TimeUsed(percent) => format!("TIME_LIMIT_{percent}"),
        Occasion::HopelessDependency => "INVALID_DEPEND".into(),
        plain => format!("{plain:?}").to_uppercase(),
    };
    mail.occasions.iter().map(name).chain(mail.each_task.then(|| "ARRAY_TASKS".into())).collect::<Vec<_>>().join(",")
}

fn or_absent(value: Option<impl ToString>) -> String {
    value.map_or("N/A".into(), |value| value.to_string())
}

/// As it was given, unless patterns are to be filled in.
fn file_column(job: &Job, style: &Style, choose: fn(&Streams) -> Option<&Stream>) -> String {
    match job.spec.batch.as_ref().and_then(|batch| choose(&batch.streams)).map(Stream::file_name) {
        _ if style.expands_patterns => or_null(&file(job, choose)),
        Some(name) if !DEFAULT_OUTPUTS.contains(&name) => {
            Path::new(&job.spec.work_dir).join(name).display().to_string()
        }
        name => or_null(name.unwrap_or_default()),
    }
}

pub fn dependency(job: &Job) -> String {
    or_null(&job.dependency.as_ref().map(ToString::to_string).unwrap_or_default())
}

pub fn command(job: &Job) -> String {
    or_null(job.spec.batch.as_ref().map_or("", |batch| &batch.path))
}

/// Slurm has one field for a comment of the user's and one of the system's.
pub fn system_comment(job: &Job) -> &str {
    job.launch_error.as_deref().unwrap_or_default()
}

pub fn file(job: &Job, choose: fn(&Streams) -> Option<&Stream>) -> String {
    job.spec.batch.as_ref().and_then(|batch| choose(&batch.streams)).map(|stream| job.file(stream)).unwrap_or_default()
}

fn billed(
    job: &Job,
    resources: &muster_schemas::resources::Resources,
    nodes: u32,
    billing: u64,
    style: &Style,
) -> String {
    let billing = (billing > 0).then(|| format!(",billing={billing}"));
    let licenses = job.spec.request.licenses.named.iter().map(|(name, count)| format!(",{name}={count}"));
    [style.tres(resources, nodes)]
        .into_iter()
        .chain(billing)
        .chain([super::gres::appended(resources)])
        .chain(licenses)
        .collect()
}

pub fn wishes(job: &Job) -> [(&'static str, String); 8] {
    super::gres::wishes(job.spec.gres.as_deref(), job.spec.cpus_per_task_given.then(|| chunk(job).cpus_per_copy()))
}

fn wish(job: &Job, key: &str) -> String {
    or_absent(wishes(job).into_iter().find(|(name, text)| *name == key && !text.is_empty()).map(|(_, text)| text))
}

pub fn requested(job: &Job, style: &Style) -> String {
    billed(job, &job.spec.request.minimum(), job.spec.request.min_nodes(), job.spec.billing, style)
}

pub fn allocated(job: &Job, style: &Style) -> String {
    billed(job, &job.resources(), job.node_count(), job.billed(), style)
}

pub fn licenses(job: &Job) -> String {
    muster_schemas::quota::format_licenses(&job.spec.request.licenses)
}

pub fn planned_nodes(job: &Job) -> &str {
    job.forecast.as_ref().map_or("", |forecast| &forecast.1)
}

/// The site that runs it, or else the one that lists it. `home` is the one that was asked.
pub fn site<'a>(job: &'a Job, home: &'a str) -> &'a str {
    job.granted_to().map_or(lister(job, home), |site| site)
}

fn lister<'a>(job: &'a Job, home: &'a str) -> &'a str {
    job.listed_at.as_deref().map_or(home, |site| site)
}

#[derive(Default)]
pub struct Siblings {
    pub origin: String,
    /// Of another site's job, only this one is known.
    pub viable: String,
    pub active: String,
}

/// Nothing, for a job that names no other site.
pub fn siblings(job: &Job, home: &str) -> Option<Siblings> {
    let here = lister(job, home);
    let Some(choice) = &job.spec.choice else {
        return job.origin().map(|origin| Siblings {
            origin: origin.to_string(),
            viable: here.into(),
            active: here.into(),
        });
    };
    let viable = choice.runs_at_home.then_some(here).into_iter().chain(choice.sites.iter().map(|site| &**site));
    let viable = viable.collect::<Vec<_>>().join(",");
    let active = if job.is_offered() { viable.clone() } else { site(job, home).into() };
    Some(Siblings { origin: here.into(), viable, active })
}

pub fn cluster_features(job: &Job) -> &str {
    job.spec.choice.as_ref().map_or("", |choice| &choice.features)
}

fn sibling_column(job: &Job, style: &Style, choose: fn(Siblings) -> String) -> String {
    siblings(job, &style.cluster).map_or("NA".into(), choose)
}

fn seconds_left(job: &Job, style: &Style) -> Option<u64> {
    Some(job.time_limit.seconds()?.saturating_sub(job.run_seconds(style.now)))
}

fn nodes_or_reason(job: &Job, _: &Style) -> String {
    match job.state {
        JobState::Pending | JobState::SpecialExit | JobState::Failed | JobState::Timeout | JobState::OutOfMemory => {
            format!("({})", job.reason)
        }
        _ => request::node_list(&job.shares),
    }
}

fn rank(time: Option<Time>) -> i64 {
    time.map_or(i64::MAX, |time| time.0)
}

/// The lettered ones are in the order of `%all`.
#[rustfmt::skip]
pub static FIELDS: &[Field<Job>] = &[
    field("Account", 'a', "ACCOUNT", |j, _| or_null(&j.spec.account)),
    field("tres-per-node", 'b', "TRES_PER_NODE", |j, _| wish(j, "TresPerNode")),
    field("MinCPUs", 'c', "MIN_CPUS", |j, _| min_cpus(j).to_string()),
    field("MinTmpDisk", 'd', "MIN_TMP_DISK", |j, s| s.megabytes(chunk(j).shape.tmp_mb)),
    field("EndTime", 'e', "END_TIME", |j: &Job, s| s.time_or(end_time(j), if j.started.is_some() { "NONE" } else { "N/A" })).ranked(|j, _| rank(end_time(j))),
    field("Feature", 'f', "FEATURES", |j, _| or_null(&j.spec.request.constraint.text)),
    field("GroupName", 'g', "GROUP", |j, _| j.spec.owner.group.to_string()),
    field("OverSubscribe", 'h', "OVER_SUBSCRIBE", |j, _| j.oversubscription().into()),
    field("JobArrayId", 'i', "JOBID", |j, _| j.display_id()),
    field("Name", 'j', "NAME", |j, _| j.spec.name.clone()),
    field("Comment", 'k', "COMMENT", |j, _| or_null(&j.spec.comment)),
    field("TimeLimit", 'l', "TIME_LIMIT", |j: &Job, _| duration::limit(j.time_limit, duration::short)).kind(Uncut).ranked(|j, _| j.time_limit.seconds().map_or(i64::MAX, |seconds| seconds as i64)),
    field("MinMemory", 'm', "MIN_MEMORY", |j, s| s.megabytes(min_memory(j).0)).ranked(|j, _| min_memory(j).0 as i64),
    field("ReqNodes", 'n', "REQ_NODES", |j, _| hostlist::sorted(&j.spec.request.required)),
    field("Command", 'o', "COMMAND", |j, _| command(j)),
    field("Priority", 'p', "PRIORITY", |j: &Job, _| format!("{:.14}", f64::from(j.priority) / f64::from(u32::MAX))).ranked(|j, _| j.priority.into()),
    field("QOS", 'q', "QOS", |j, _| j.spec.qos.clone()),
    field("Reason", 'r', "REASON", |j, _| j.reason.to_string()),
    field("StateCompact", 't', "ST", |j, _| j.state.abbreviation().into()),
    field("UserName", 'u', "USER", |j, _| j.spec.owner.user.to_string()),
    field("Reservation", 'v', "RESERVATION", |j, _| j.spec.reservation.as_deref().unwrap_or("(null)").into()),
    field("WCKey", 'w', "WCKEY", |j, _| or_null(&j.spec.wckey)),
    field("ExcNodes", 'x', "EXC_NODES", |j, _| hostlist::sorted(&j.spec.request.excluded)),
    field("Nice", 'y', "NICE", |j: &Job, _| j.spec.nice.to_string()).ranked(|j, _| j.spec.nice.into()),
    field("SCT", 'z', "S:C:T", |j, _| topology(j)),
    field("JobId", 'A', "JOBID", |j, _| j.id.to_string()),
    field("BatchHost", 'B', "EXEC_HOST", |j, _| j.shares.first().filter(|_| j.spec.batch.is_some()).map_or("n/a".into(), |share| share.node.to_string())),
    field("NumCPUs", 'C', "CPUS", |j, _| j.resources().cpus.to_string()),
    field("NumNodes", 'D', "NODES", |j, _| j.node_count().to_string()),
    field("Dependency", 'E', "DEPENDENCY", |j, _| dependency(j)),
    field("ArrayJobId", 'F', "ARRAY_JOB_ID", |j, _| j.family().to_string()),
    field("GroupId", 'G', "GROUP", |j, _| j.spec.owner.gid.to_string()),
    field("Sockets", 'H', "SOCKETS_PER_NODE", |j, _| or_any(chunk(j).shape.sockets)),
    field("Cores", 'I', "CORES_PER_SOCKET", |j, _| or_any(chunk(j).shape.cores_per_socket)),
    field("Threads", 'J', "THREADS_PER_CORE", |j, _| or_any(chunk(j).shape.threads_per_core)),
    field("ArrayTaskId", 'K', "ARRAY_TASK_ID", |j, _| array_tasks(j).unwrap_or("N/A".into())),
    field("TimeLeft", 'L', "TIME_LEFT", |j, s| seconds_left(j, s).map_or("UNLIMITED".into(), duration::short)).kind(Uncut).ranked(|j, s| seconds_left(j, s).map_or(i64::MAX, |seconds| seconds as i64)),
    field("TimeUsed", 'M', "TIME", |j: &Job, s| duration::short(j.run_seconds(s.now))).kind(Uncut).ranked(|j, s| j.run_seconds(s.now) as i64),
    field("NodeList", 'N', "NODELIST", |j, _| request::node_list(&j.shares)),
    field("Contiguous", 'O', "CONTIGUOUS", |j, _| u8::from(j.spec.request.contiguous).to_string()),
    field("Partition", 'P', "PARTITION", |j, _| j.partition_list()),
    field("PriorityLong", 'Q', "PRIORITY", |j, _| j.priority.to_string()),
    field("ReasonList", 'R', "NODELIST(REASON)", nodes_or_reason),
    field("StartTime", 'S', "START_TIME", |j, s| s.time_or(start_time(j), "N/A")).ranked(|j, _| rank(start_time(j))),
    field("State", 'T', "STATE", |j, _| j.state.name().into()),
    field("UserId", 'U', "UID", |j, _| j.uid().to_string()),
    field("SubmitTime", 'V', "SUBMIT_TIME", |j: &Job, s| s.time(j.submitted)).ranked(|j, _| j.submitted.0),
    field("Licenses", 'W', "LICENSES", |j, _| or_null(&licenses(j))),
    field("CoreSpec", 'X', "CORE_SPEC", |_, _| "N/A".into()),
    field("SchedNodes", 'Y', "SCHEDNODES", |j, _| or_null(planned_nodes(j))),
    field("WorkDir", 'Z', "WORK_DIR", |j, _| j.spec.work_dir.clone()),
    field("AllocNodes", ' ', "ALLOC_NODES", |j, _| j.spec.submit_host.clone()),
    field("BatchFlag", ' ', "BATCH_FLAG", |j, _| u8::from(j.spec.batch.is_some()).to_string()),
    field("cpus-per-task", ' ', "CPUS_PER_TASK", |j, _| chunk(j).cpus_per_copy().to_string()),
    field("Deadline", ' ', "DEADLINE", |j, s| s.time_or(j.spec.deadline, "N/A")),
    field("DerivedEC", ' ', "DERIVED_EC", |j, _| j.derived_exit.to_string()),
    field("EligibleTime", ' ', "ELIGIBLE_TIME", |j, s| s.time_or(j.eligible.or(j.begin), "N/A")),
    field("Exclusive", ' ', "EXCLUSIVE", |j, _| j.spec.request.exclusiveness().into()),
    field("exit_code", ' ', "EXIT_CODE", |j, _| j.exit.to_string()),
    field("NTPerNode", ' ', "NTASKS_PER_NODE", |j, _| chunk(j).copies_per_node.unwrap_or(0).to_string()),
    field("NumTasks", ' ', "TASKS", |j, _| task_count(j).to_string()),
    field("PendingTime", ' ', "PENDING_TIME", |j, s| j.started.or(j.ended).unwrap_or(s.now).seconds_since(j.submitted).to_string()),
    field("Profile", ' ', "PROFILE", |j, _| j.spec.profiling.series.as_ref().map_or("NotSet".into(), format_series)),
    field("Requeue", ' ', "REQUEUE", |j, _| u8::from(j.spec.may_requeue()).to_string()),
    field("RestartCnt", ' ', "RESTART_COUNT", |j, _| j.attempt.to_string()),
    field("StdErr", ' ', "STDERR", |j, s| file_column(j, s, |streams| streams.error.as_ref())),
    field("StdIn", ' ', "STDIN", |j, s| file_column(j, s, |streams| Some(&streams.input))),
    field("StdOut", ' ', "STDOUT", |j, s| file_column(j, s, |streams| Some(&streams.output))),
    field("system_comment", ' ', "SYSTEM_COMMENT", |j, _| or_null(system_comment(j))),
    field("tres-alloc", ' ', "TRES_ALLOC", allocated),
    field("AccrueTime", ' ', "ACCRUE_TIME", |j, s| s.time_or(j.eligible, "N/A")),
    field("admin_comment", ' ', "ADMIN_COMMENT", |j, _| or_null(&j.spec.admin_comment)),
    field("AllocSID", ' ', "ALLOC_SID", |j, _| j.spec.submit_session.to_string()),
    field("Cluster", ' ', "CLUSTER", |j, s| site(j, &s.cluster).into()),
    field("CPUsPerTask", ' ', "CPUS_PER_TASK", |j, _| chunk(j).cpus_per_copy().to_string()),
    field("CronJob", ' ', "CRON_JOB", |j, _| if j.spec.recurrence.is_some() { "Yes" } else { "No" }.into()),
    field("HetJobID", ' ', "HET_JOB_ID", |j, _| or_absent(j.spec.component.map(|own| own.leader))),
    field("HetJobIDSet", ' ', "HET_JOB_ID_SET", |j, _| or_absent(component_ids(j))),
    field("HetJobOffset", ' ', "HET_JOB_OFFSET", |j, _| or_absent(j.spec.component.map(|own| own.offset))),
    field("LastSchedEval", ' ', "LAST_SCHED_EVAL", |j, s| s.time(j.started.unwrap_or(j.submitted))),
    field("MaxCPUs", ' ', "MAX_CPUS", |j, _| j.resources().cpus.to_string()),
    field("MaxNodes", ' ', "MAX_NODES", |j, _| chunk(j).nodes.filter(|_| j.started.is_none()).map_or(j.node_count(), |range| range.max).to_string()),
    field("MinTime", ' ', "TIME_MIN", |j, _| j.spec.min_time.map_or("0:00".into(), |least| duration::limit(least, duration::short))),
    field("NTPerCore", ' ', "NTASKS_PER_CORE", |j, _| or_absent(Some(chunk(j).shape.copies_per_core).filter(|most| *most > 0))),
    field("NTPerSocket", ' ', "NTASKS_PER_SOCKET", |j, _| or_absent(Some(chunk(j).shape.copies_per_socket).filter(|most| *most > 0))),
    field("PreemptTime", ' ', "PREEMPT_TIME", |j, s| s.time_or(j.preempted.map(|(since, ..)| since), "N/A")),
    field("ReqSwitch", ' ', "REQ_SWITCH", |j, _| j.spec.request.switches.map_or(0, |(most, _)| most).to_string()),
    field("Wait4Switch", ' ', "WAIT4SWITCH", |j, _| duration::short(j.spec.request.switches.and_then(|(_, wait)| wait).unwrap_or(0).into())),
    field("Prefer", ' ', "PREFER", |j, _| or_null(&j.spec.request.preferred.text)),
    field("SLUID", ' ', "SLUID", |j, _| sluid(j.id, j.attempt)),
    field("tres-per-task", ' ', "TRES_PER_TASK", |j, _| wish(j, "TresPerTask")),
    field("ClusterFeature", ' ', "CLUSTER_FEATURES", |j, _| or_null(cluster_features(j))),
    field("Origin", ' ', "ORIGIN", |j, s| sibling_column(j, s, |siblings| siblings.origin)),
    field("OriginRaw", ' ', "ORIGIN_RAW", |j, s| siblings(j, &s.cluster).map_or("NA".into(), |_| j.id.site().to_string())),
    field("SiblingsActive", ' ', "ACTIVE_SIBLINGS", |j, s| sibling_column(j, s, |siblings| siblings.active)),
    field("SiblingsViable", ' ', "VIABLE_SIBLINGS", |j, s| sibling_column(j, s, |siblings| siblings.viable)),
    // No job here can ask for these, and scripts that list them get what Slurm shows for one that has not.
    field("BoardsPerNode", ' ', "BOARDS_PER_NODE", |_, _| "0".into()),
    field("BurstBuffer", ' ', "BURST_BUFFER", |_, _| "(null)".into()),
    field("BurstBufferState", ' ', "BURST_BUFFER_STATE", |_, _| "(null)".into()),
    field("Container", ' ', "CONTAINER", |_, _| "(null)".into()),
    field("ContainerID", ' ', "CONTAINERID", |_, _| "(null)".into()),
    field("cpus-per-tres", ' ', "CPUS_PER_TRES", |j, _| wish(j, "CpusPerTres")),
    field("DelayBoot", ' ', "DELAY_BOOT", |_, _| "0:00".into()),
    field("MCSLabel", ' ', "MCSLABEL", |_, _| "(null)".into()),
    field("mem-per-tres", ' ', "MEM_PER_TRES", |j, _| wish(j, "MemPerTres")),
    field("Network", ' ', "NETWORK", |_, _| "(null)".into()),
    field("NTPerBoard", ' ', "NTASKS_PER_BOARD", |_, _| "0".into()),
    field("Reboot", ' ', "REBOOT", |_, _| "0".into()),
    field("ResizeTime", ' ', "RESIZE_TIME", |_, _| "N/A".into()),
    field("SPerBoard", ' ', "SOCKETS_PER_BOARD", |_, _| "0".into()),
    field("tres-bind", ' ', "TRES_BIND", |j, _| wish(j, "TresBind")),
    field("tres-freq", ' ', "TRES_FREQ", |j, _| wish(j, "TresFreq")),
    field("tres-per-job", ' ', "TRES_PER_JOB", |j, _| wish(j, "TresPerJob")),
    field("tres-per-socket", ' ', "TRES_PER_SOCKET", |j, _| wish(j, "TresPerSocket")),
];
