//! The columns of `sacct` that are imported, and where each goes.

use anyhow::Result;
use jiff::tz::TimeZone;
use muster_schemas::{
    accounting::{JobRecord, LocatedUsage},
    ids::Uid,
    quota::{BILLING, GPU, GRES, LICENSE, NODES},
    text::{Invalid, duration},
    time::TimeLimit,
    usage::Metric::{self, *},
};

use super::values::{self, Moment, count, megabytes, microseconds, moment, scaled};

/// One line, be it of a job or of a step, whose `run` stands in the job's.
#[derive(Default)]
pub struct Line {
    pub job: JobRecord,
    pub id: String,
    pub raw_id: String,
    pub has_state: bool,
    /// Submit, Eligible, Start and End.
    pub moments: [Option<Moment>; 4],
    pub elapsed_us: Option<u64>,
    pub tasks: u32,
    /// Its totals are means for now, where `is_mean` says so.
    pub usage: LocatedUsage,
    pub is_mean: [bool; Metric::ALL.len()],
    pub is_measured: bool,
    /// `ReqMem` in its older form, for each CPU or each node.
    pub memory_per: Option<char>,
}

pub struct Field {
    /// With its other names.
    pub names: &'static str,
    /// Of accounting, in whichever of the tables has them.
    pub columns: &'static str,
    /// The text is not empty.
    pub set: fn(&mut Line, &str, &TimeZone) -> Result<()>,
    /// It may hold the delimiter, which `sacct` does not escape.
    pub is_free: bool,
}

const fn field(names: &'static str, columns: &'static str, set: fn(&mut Line, &str, &TimeZone) -> Result<()>) -> Field {
    Field { names, columns, set, is_free: false }
}

const fn free(names: &'static str, columns: &'static str, set: fn(&mut Line, &str, &TimeZone) -> Result<()>) -> Field {
    Field { names, columns, set, is_free: true }
}

fn put<T>(place: &mut T, value: T) -> Result<()> {
    *place = value;
    Ok(())
}

fn text(place: &mut String, value: &str) -> Result<()> {
    value.clone_into(place);
    Ok(())
}

/// `billing=2,cpu=2,gres/gpu=1,mem=4G,node=1`
fn tres(job: &mut JobRecord, list: &str, is_given: bool) -> Result<()> {
    let JobRecord { run, licenses, .. } = job;
    let (cpus, memory_mb, nodes, billing, gres) = match is_given {
        true => (&mut run.cpus, &mut run.memory_mb, &mut run.nodes, &mut job.billing, &mut run.gres),
        false => (
            &mut job.requested_cpus,
            &mut job.requested_memory_mb,
            &mut job.requested_nodes,
            &mut job.requested_billing,
            &mut job.requested_gres,
        ),
    };
    let (mut typed_gpus, mut gpus, has_licenses) = (0, None, !licenses.is_empty());
    let add = |list: &mut String, item: String| list.extend([if list.is_empty() { "" } else { "," }, &item]);
    for item in list.split(',') {
        match item.split_once('=').ok_or_else(|| Invalid::new("resource", item))? {
            ("cpu", amount) => *cpus = count(amount)?,
            ("mem", amount) => *memory_mb = megabytes(amount)?,
            (NODES, amount) => *nodes = count(amount)?,
            (BILLING, amount) => *billing = count(amount)?,
            ("energy", amount) if is_given => job.used.joules = job.used.joules.or(count(amount).ok()),
            (name, amount) if name.starts_with(GRES) => {
                let amount: u64 = count(amount)?;
                gpus = gpus.or((name == GPU).then_some(amount));
                typed_gpus += if name.strip_prefix(GPU).is_some_and(|kind| kind.starts_with(':')) { amount } else { 0 };
                add(gres, format!("{name}={amount}"));
            }
            (name, amount) if !has_licenses && let Some(name) = name.strip_prefix(LICENSE) => {
                add(licenses, format!("{name}:{}", count::<u32>(amount)?))
            }
            _ => {}
        }
    }
    run.gpus = if is_given { gpus.unwrap_or(typed_gpus) } else { run.gpus };
    Ok(())
}

fn limit(line: &mut Line, text: &str) -> Result<()> {
    let is_open = text.eq_ignore_ascii_case("Partition_Limit") || values::is_absent(text);
    let exact =
        |limit: TimeLimit| limit.seconds().and(duration::parse_seconds(text).ok()).map_or(limit, TimeLimit::Seconds);
    put(&mut line.job.time_limit, if is_open { None } else { Some(exact(duration::parse_limit(text)?)) })
}

fn requested_memory(line: &mut Line, text: &str) -> Result<()> {
    let amount = text.trim_end_matches(['c', 'n', '?']);
    line.memory_per = text[amount.len()..].chars().next();
    put(&mut line.job.requested_memory_mb, megabytes(amount)?)
}

fn measured(line: &mut Line, metric: Metric) -> &mut muster_schemas::usage::Spread {
    line.is_measured = true;
    &mut line.usage.usage.spreads[metric as usize]
}

fn maximum(line: &mut Line, metric: Metric, text: &str) -> Result<()> {
    put(&mut measured(line, metric).max.0, scaled(text, 0)?.round() as u64)
}

fn mean(line: &mut Line, metric: Metric, text: &str) -> Result<()> {
    line.is_mean[metric as usize] = true;
    put(&mut measured(line, metric).total, scaled(text, 0)?.round() as u64)
}

/// `cpu=00:01:00,gres/gpumem=4G,gres/gpuutil=80,mem=1G`, of which other columns have the rest.
fn usage_of_gpus(line: &mut Line, list: &str) -> Result<()> {
    let percent = list.split(',').find_map(|item| item.strip_prefix("gres/gpuutil="));
    percent.map_or(Ok(()), |percent| put(&mut measured(line, GpuUtilization).total, count(percent)?))
}

const TRES: &str = "cpus memory_mb nodes billing gres gpus licenses used_joules";

#[rustfmt::skip]
pub static FIELDS: &[Field] = &[
    field("JobID", "", |l, v, _| text(&mut l.id, v)),
    field("JobIDRaw", "", |l, v, _| text(&mut l.raw_id, v)),
    free("JobName Name", "name", |l, v, _| text(&mut l.job.run.name, v)),
    field("User", "", |l, v, _| text(&mut l.job.user, v)),
    field("UID", "", |l, v, _| put(&mut l.job.uid, Uid(count(v)?))),
    field("Group", "group_name", |l, v, _| text(&mut l.job.group, v)),
    field("GID", "", |l, v, _| put(&mut l.job.gid, count(v)?)),
    field("Account", "account", |l, v, _| text(&mut l.job.account, v)),
    field("Partition", "partition_name", |l, v, _| text(&mut l.job.partition, v)),
    field("QOS", "qos", |l, v, _| text(&mut l.job.qos, v)),
    field("WCKey", "wckey", |l, v, _| text(&mut l.job.wckey, v)),
    field("Reservation", "reservation", |l, v, _| text(&mut l.job.reservation, v)),
    field("State", "cancelled_by", |l, v, _| values::state(v).map(|(state, by)| (l.has_state, l.job.run.state, l.job.run.cancelled_by) = (true, state, by.map(Uid)))),
    field("ExitCode", "exit_code exit_signal", |l, v, _| put(&mut l.job.run.exit, values::exit(v)?)),
    field("DerivedExitCode", "derived_exit_code derived_exit_signal", |l, v, _| put(&mut l.job.derived_exit, values::exit(v)?)),
    field("Submit", "", |l, v, zone| put(&mut l.moments[0], moment(v, zone)?)),
    field("Eligible", "", |l, v, zone| put(&mut l.moments[1], moment(v, zone)?)),
    field("Start", "", |l, v, zone| put(&mut l.moments[2], moment(v, zone)?)),
    field("End", "", |l, v, zone| put(&mut l.moments[3], moment(v, zone)?)),
    field("Elapsed", "", |l, v, _| put(&mut l.elapsed_us, if values::is_absent(v) { None } else { Some(microseconds(v)?) })),
    field("ElapsedRaw", "", |l, v, _| put(&mut l.elapsed_us, Some(u64::from(count::<u32>(v)?) * 1_000_000))),
    field("Suspended", "suspended_us", |l, v, _| put(&mut l.job.run.pauses.total_us, microseconds(v)?)),
    field("Timelimit TimelimitRaw", "time_limit", |l, v, _| limit(l, v)),
    field("Priority", "priority", |l, v, _| put(&mut l.job.priority, count(v)?)),
    field("Restarts", "", |l, v, _| put(&mut l.job.attempt, count(v)?)),
    field("AllocCPUS NCPUS", "cpus", |l, v, _| put(&mut l.job.run.cpus, count(v)?)),
    field("AllocNodes NNodes", "nodes", |l, v, _| put(&mut l.job.run.nodes, count(v)?)),
    field("NTasks", "tasks", |l, v, _| put(&mut l.tasks, count(v)?)),
    free("NodeList", "node_list", |l, v, _| text(&mut l.job.run.node_list, if v == "None assigned" { "" } else { v })),
    free("AllocTRES", TRES, |l, v, _| tres(&mut l.job, v, true)),
    free("ReqTRES", "requested_billing requested_gres licenses", |l, v, _| tres(&mut l.job, v, false)),
    field("ReqCPUS", "", |l, v, _| put(&mut l.job.requested_cpus, count(v)?)),
    field("ReqNodes", "", |l, v, _| put(&mut l.job.requested_nodes, count(v)?)),
    field("ReqMem", "", |l, v, _| requested_memory(l, v)),
    free("Constraints", "constraints", |l, v, _| text(&mut l.job.constraints, v)),
    free("Comment", "comment", |l, v, _| text(&mut l.job.comment, v)),
    free("AdminComment", "admin_comment", |l, v, _| text(&mut l.job.admin_comment, v)),
    free("Extra", "extra", |l, v, _| text(&mut l.job.extra, v)),
    free("SubmitLine", "submit_line", |l, v, _| text(&mut l.job.run.submit_line, v)),
    field("Exclusive", "exclusive", |l, v, _| text(&mut l.job.exclusive, v)),
    field("WorkDir", "work_dir", |l, v, _| text(&mut l.job.work_dir, v)),
    field("StdIn", "input", |l, v, _| text(&mut l.job.input, v)),
    field("StdOut", "output", |l, v, _| text(&mut l.job.output, v)),
    field("StdErr", "error", |l, v, _| text(&mut l.job.error, v)),
    field("TotalCPU", "cpu_us_total used_cpu_us", |l, v, _| put(&mut measured(l, Cpu).total, microseconds(v)?)),
    field("SystemCPU", "system_us", |l, v, _| put(&mut l.usage.usage.system_us, microseconds(v)?)),
    field("MinCPU", "extremes", |l, v, _| put(&mut measured(l, Cpu).min.0, microseconds(v)?)),
    field("MaxRSS", "rss_bytes_max rss_bytes_total used_memory_bytes", |l, v, _| maximum(l, Rss, v)),
    field("AveRSS", "rss_bytes_total used_memory_bytes", |l, v, _| mean(l, Rss, v)),
    field("MaxRSSNode", "extremes", |l, v, _| text(&mut l.usage.nodes[Rss as usize].0, v)),
    field("MaxRSSTask", "extremes", |l, v, _| put(&mut measured(l, Rss).max.1, count(v)?)),
    field("MaxVMSize", "extremes virtual_bytes_total", |l, v, _| maximum(l, Virtual, v)),
    field("AveVMSize", "virtual_bytes_total", |l, v, _| mean(l, Virtual, v)),
    field("MaxPages", "extremes pages_total", |l, v, _| maximum(l, Pages, v)),
    field("AvePages", "pages_total", |l, v, _| mean(l, Pages, v)),
    field("MaxDiskRead", "extremes read_bytes_total", |l, v, _| maximum(l, Read, v)),
    field("AveDiskRead", "read_bytes_total", |l, v, _| mean(l, Read, v)),
    field("MaxDiskWrite", "extremes written_bytes_total", |l, v, _| maximum(l, Written, v)),
    field("AveDiskWrite", "written_bytes_total", |l, v, _| mean(l, Written, v)),
    // Slurm prints a number near 2^64 where it has none.
    field("ConsumedEnergyRaw", "energy_joules used_joules", |l, v, _| put(&mut l.job.used.joules, count(v).ok().filter(|joules| *joules > 0))),
    free("TRESUsageInTot", "gpu_percent_total used_gpu_us", |l, v, _| usage_of_gpus(l, v)),
];
