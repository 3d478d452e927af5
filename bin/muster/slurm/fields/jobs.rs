//! The columns of a job in the queue.

use std::path::Path;

use muster_schemas::{
    config::keys::format_series,
    ids::StepId,
    job::{Job, JobState},
    request::{self, Chunk},
    step::{Stream, Streams},
    text::{duration, hostlist, pattern},
    time::Time,
};

use super::{Field, Kind::Uncut, Style, field, or_null};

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

fn or_any(least: u32) -> String {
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
    job.ended.or(job.deadline())
}

pub fn start_time(job: &Job) -> Option<Time> {
    job.started.or(job.ended).or(job.begin)
}

pub fn array_tasks(job: &Job) -> Option<String> {
    let part = job.array.as_ref()?;
    let throttle = job.throttle().filter(|_| part.tasks.len() > 1).map(|most| format!("%{most}"));
    Some(format!("{}{}", part.tasks, throttle.unwrap_or_default()))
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
    let Some(stream) = job.spec.batch.as_ref().and_then(|batch| choose(&batch.streams)) else { return String::new() };
    let name = pattern::expand(stream.file_name(), job.pattern_values(StepId::Batch));
    Path::new(&job.spec.work_dir).join(name).display().to_string()
}

pub fn billed(resources: &muster_schemas::resources::Resources, nodes: u32, style: &Style) -> String {
    format!("{},billing={}", style.tres(resources, nodes), resources.cpus)
}

fn seconds_left(job: &Job, style: &Style) -> Option<u64> {
    Some(job.time_limit.seconds()?.saturating_sub(job.run_seconds(style.now)))
}

fn nodes_or_reason(job: &Job, _: &Style) -> String {
    match job.state {
        JobState::Pending | JobState::Failed | JobState::Timeout | JobState::OutOfMemory => format!("({})", job.reason),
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
    field("tres-per-node", 'b', "TRES_PER_NODE", |_, _| "N/A".into()),
    field("MinCPUs", 'c', "MIN_CPUS", |j, _| min_cpus(j).to_string()),
    field("MinTmpDisk", 'd', "MIN_TMP_DISK", |j, s| s.megabytes(chunk(j).shape.tmp_mb)),
    field("EndTime", 'e', "END_TIME", |j: &Job, s| s.time_or(end_time(j), if j.started.is_some() { "NONE" } else { "N/A" })).ranked(|j, _| rank(end_time(j))),
    field("Feature", 'f', "FEATURES", |j, _| or_null(&j.spec.request.constraint())),
    field("GroupName", 'g', "GROUP", |j, _| j.spec.owner.group.to_string()),
    field("OverSubscribe", 'h', "OVER_SUBSCRIBE", |_, _| "NO".into()),
    field("JobArrayId", 'i', "JOBID", |j, _| j.display_id()),
    field("Name", 'j', "NAME", |j, _| j.spec.name.clone()),
    field("Comment", 'k', "COMMENT", |j, _| or_null(&j.spec.comment)),
    field("TimeLimit", 'l', "TIME_LIMIT", |j: &Job, _| duration::limit(j.time_limit, duration::short)).kind(Uncut).ranked(|j, _| j.time_limit.seconds().map_or(i64::MAX, |seconds| seconds as i64)),
    field("MinMemory", 'm', "MIN_MEMORY", |j, s| s.megabytes(min_memory(j).0)).ranked(|j, _| min_memory(j).0 as i64),
    field("ReqNodes", 'n', "REQ_NODES", |j, _| hostlist::sorted(&j.spec.request.required)),
    field("Command", 'o', "COMMAND", |j, _| command(j)),
    field("Priority", 'p', "PRIORITY", |j: &Job, _| format!("{:.14}", f64::from(j.priority()) / f64::from(u32::MAX))).ranked(|j, _| j.priority().into()),
    field("QOS", 'q', "QOS", |_, _| "normal".into()),
    field("Reason", 'r', "REASON", |j, _| j.reason.to_string()),
    field("StateCompact", 't', "ST", |j, _| j.state.abbreviation().into()),
    field("UserName", 'u', "USER", |j, _| j.spec.owner.user.to_string()),
    field("Reservation", 'v', "RESERVATION", |_, _| "(null)".into()),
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
    field("Contiguous", 'O', "CONTIGUOUS", |_, _| "0".into()),
    field("Partition", 'P', "PARTITION", |j, _| j.partition_list()),
    field("PriorityLong", 'Q', "PRIORITY", |j, _| j.priority().to_string()),
    field("ReasonList", 'R', "NODELIST(REASON)", nodes_or_reason),
    field("StartTime", 'S', "START_TIME", |j, s| s.time_or(start_time(j), "N/A")).ranked(|j, _| rank(start_time(j))),
    field("State", 'T', "STATE", |j, _| j.state.name().into()),
    field("UserId", 'U', "UID", |j, _| j.uid().to_string()),
    field("SubmitTime", 'V', "SUBMIT_TIME", |j: &Job, s| s.time(j.submitted)).ranked(|j, _| j.submitted.0),
    field("Licenses", 'W', "LICENSES", |_, _| "(null)".into()),
    field("CoreSpec", 'X', "CORE_SPEC", |_, _| "N/A".into()),
    field("SchedNodes", 'Y', "SCHEDNODES", |_, _| "(null)".into()),
    field("WorkDir", 'Z', "WORK_DIR", |j, _| j.spec.work_dir.clone()),
    field("AllocNodes", ' ', "ALLOC_NODES", |j, _| j.spec.submit_host.clone()),
    field("BatchFlag", ' ', "BATCH_FLAG", |j, _| u8::from(j.spec.batch.is_some()).to_string()),
    field("cpus-per-task", ' ', "CPUS_PER_TASK", |j, _| chunk(j).cpus_per_copy().to_string()),
    field("Deadline", ' ', "DEADLINE", |j, s| s.time_or(j.spec.deadline, "N/A")),
    field("DerivedEC", ' ', "DERIVED_EC", |j, _| j.derived_exit.to_string()),
    field("EligibleTime", ' ', "ELIGIBLE_TIME", |j, s| s.time_or(j.eligible.or(j.begin), "N/A")),
    field("Exclusive", ' ', "EXCLUSIVE", |j, _| if j.spec.request.exclusive { "NODE" } else { "NO" }.into()),
    field("exit_code", ' ', "EXIT_CODE", |j, _| j.exit.to_string()),
    field("NTPerNode", ' ', "NTASKS_PER_NODE", |j, _| chunk(j).copies_per_node.unwrap_or(0).to_string()),
    field("NumTasks", ' ', "TASKS", |j, _| task_count(j).to_string()),
    field("PendingTime", ' ', "PENDING_TIME", |j, s| j.started.or(j.ended).unwrap_or(s.now).seconds_since(j.submitted).to_string()),
    field("Profile", ' ', "PROFILE", |j, _| j.spec.profiling.series.as_ref().map_or("NotSet".into(), format_series)),
    field("Requeue", ' ', "REQUEUE", |j, _| u8::from(!j.spec.no_requeue).to_string()),
    field("RestartCnt", ' ', "RESTART_COUNT", |j, _| j.attempt.to_string()),
    field("StdErr", ' ', "STDERR", |j, _| file(j, |streams| streams.error.as_ref())),
    field("StdIn", ' ', "STDIN", |j, _| file(j, |streams| Some(&streams.input))),
    field("StdOut", ' ', "STDOUT", |j, _| file(j, |streams| Some(&streams.output))),
    field("system_comment", ' ', "SYSTEM_COMMENT", |j, _| or_null(system_comment(j))),
    field("tres-alloc", ' ', "TRES_ALLOC", |j, s| billed(&j.resources(), j.node_count(), s)),
];
