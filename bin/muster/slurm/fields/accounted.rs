//! The columns of `sacct` and `sstat`, whose rows are jobs and their steps.

use std::{fmt::Write, rc::Rc};

use itertools::Itertools;
use muster_schemas::{
    accounting::{JobRecord, LocatedUsage, Run, StepRecord},
    ids::{StepId, sluid},
    job::Exit,
    resources::Resources,
    text::{duration, hostlist, pattern},
    usage::Metric::*,
};

use super::{
    Field, Kind, Style, column, decimal,
    usage::{self, Figure::*, figure, tres_in, tres_out},
};

pub struct Row {
    pub job: Rc<JobRecord>,
    /// An index of the job's steps. Unset: the job's own row.
    pub step: Option<usize>,
    /// Set by `sstat` alone.
    pub pids: Option<String>,
}

impl Row {
    fn step(&self) -> Option<&StepRecord> {
        self.job.steps.get(self.step?)
    }

    fn run(&self) -> &Run {
        self.step().map_or(&self.job.run, |step| &step.run)
    }

    pub(super) fn usage(&self) -> Option<&LocatedUsage> {
        self.step()?.usage.as_deref()
    }

    /// Empty in a step's row.
    fn of_job(&self, get: impl FnOnce(&JobRecord) -> String) -> String {
        if self.step.is_none() { get(&self.job) } else { String::new() }
    }

    fn id(&self, is_raw: bool) -> String {
        let (mut id, mut digits) = (String::with_capacity(24), itoa::Buffer::new());
        id += if is_raw || self.job.array_id.is_empty() { digits.format(self.job.id.0) } else { &self.job.array_id };
        self.step().into_iter().for_each(|step| _ = write!(id, ".{}", step.id));
        id
    }

    fn state(&self) -> String {
        let run = self.run();
        // The steps of a cancelled job do not repeat who did it.
        let by = run.cancelled_by.filter(|_| self.step.is_none() || self.job.run.cancelled_by.is_none());
        let name = run.state.name();
        by.map_or_else(|| name.into(), |uid| [name, " by ", itoa::Buffer::new().format(uid.0)].concat())
    }

    fn allocated(&self, style: &Style) -> String {
        match self.run() {
            Run { nodes: 0, .. } => String::new(),
            run if self.step.is_some() => sorted_tres((run.cpus, run.memory_mb, run.nodes), &[&run.gres], style),
            run => billed(&self.job, self.job.billing, (run.cpus, run.memory_mb, run.nodes), &run.gres, style),
        }
    }

    fn cpu_seconds(&self, style: &Style) -> u64 {
        self.run().cpus * self.run().elapsed_seconds(style.now)
    }

    /// The step, or all the job's.
    fn steps(&self) -> &[StepRecord] {
        self.step().map_or(&self.job.steps[..], std::slice::from_ref)
    }

    fn cpu_us(&self) -> (u64, u64) {
        let (all, system) = StepRecord::cpu_us(self.steps());
        // A job may have been imported without its steps, or have outlived them.
        (self.job.used.cpu_us.filter(|_| self.step.is_none()).unwrap_or(all), system)
    }

    fn joules(&self) -> Option<u64> {
        self.job.used.joules.filter(|_| self.step.is_none()).or_else(|| StepRecord::joules(self.steps()))
    }
}

/// In alphabetical order. `more` are lists of the same kind.
fn sorted_tres((cpus, memory_mb, nodes): (u64, u64, u32), more: &[&str], style: &Style) -> String {
    let basic = style.tres(&Resources::new(cpus, memory_mb), nodes);
    more.iter().chain([&&*basic]).flat_map(|list| list.split_terminator(',')).sorted().join(",")
}

fn billed(job: &JobRecord, billing: u64, size: (u64, u64, u32), gres: &str, style: &Style) -> String {
    let licenses = muster_schemas::quota::parse_licenses(&job.licenses).unwrap_or_default();
    let counted = licenses.named.iter().map(|(name, count)| format!("{name}={count}"));
    let billing = (billing > 0).then(|| format!("billing={billing}"));
    sorted_tres(size, &[gres, &counted.chain(billing).join(",")], style)
}

fn exit(exit: Exit) -> String {
    if exit == Exit::default() { "0:0".into() } else { exit.to_string() }
}

fn planned_seconds(job: &JobRecord, style: &Style) -> u64 {
    job.eligible.map_or(0, |eligible| job.run.started.or(job.run.ended).unwrap_or(style.now).seconds_since(eligible))
}

fn file(job: &JobRecord, name: &str, style: &Style) -> String {
    let whole = |name: &str| std::path::Path::new(&job.work_dir).join(name).display().to_string();
    if !style.expands_patterns || name.is_empty() {
        return if name.is_empty() { String::new() } else { whole(name) };
    }
    let task = job.array_tasks().and_then(|tasks| tasks.first());
    let nodes = hostlist::expand(&job.run.node_list).unwrap_or_default();
    let values = pattern::Values {
        job: job.id,
        array: task.map(|task| (job.family, task)),
        step: StepId::Batch,
        name: &job.run.name,
        user: &job.user,
        node: nodes.first().map_or("%N", |node| node),
        node_index: 0,
        task: 0,
        restarts: job.attempt,
    };
    whole(&pattern::expand(name, values))
}

fn time_limit(job: &JobRecord, format: fn(u64) -> String) -> String {
    job.time_limit.map_or("Partition_Limit".into(), |limit| duration::limit(limit, format))
}

const fn measured(name: &'static str, width: i32, get: fn(&Row, &Style) -> String) -> Field<Row> {
    column(name, width, get).kind(Kind::Usage)
}

/// All but the last, which only `sstat` has.
pub fn of_sacct() -> &'static [Field<Row>] {
    &FIELDS[..FIELDS.len() - 1]
}

#[rustfmt::skip]
pub static FIELDS: &[Field<Row>] = &[
    column("Account", 10, |r, _| r.job.account.clone()),
    column("AdminComment", 15, |r, _| r.of_job(|j| j.admin_comment.clone())),
    column("AllocCPUS", 10, |r, _| decimal(r.run().cpus)),
    column("AllocNodes", 10, |r, _| r.run().nodes.to_string()),
    column("AllocTRES", 10, |r, s| r.allocated(s)),
    measured("AveCPU", 10, |r, s| figure(r, s, Cpu, Ave)),
    measured("AveCPUFreq", 10, usage::clock),
    measured("AveDiskRead", 14, |r, s| figure(r, s, Read, Ave)),
    measured("AveDiskWrite", 14, |r, s| figure(r, s, Written, Ave)),
    measured("AvePages", 10, |r, s| figure(r, s, Pages, Ave)),
    measured("AveRSS", 10, |r, s| figure(r, s, Rss, Ave)),
    measured("AveVMSize", 10, |r, s| figure(r, s, Virtual, Ave)),
    column("Cluster", 10, |r, _| r.job.cluster.clone()),
    column("Comment", 14, |r, _| r.of_job(|j| j.comment.clone())),
    column("Constraints", 19, |r, _| r.of_job(|j| j.constraints.clone())),
    measured("ConsumedEnergy", 14, |r, s| usage::energy(r.joules(), s)),
    measured("ConsumedEnergyRaw", 17, |r, _| r.joules().map(|joules| joules.to_string()).unwrap_or_default()),
    column("CPUTime", 10, |r, s| duration::long(r.cpu_seconds(s))),
    column("CPUTimeRAW", 10, |r, s| r.cpu_seconds(s).to_string()),
    column("DerivedExitCode", 15, |r, _| r.of_job(|j| j.derived_exit.to_string())),
    column("Elapsed", 10, |r, s| duration::long(r.run().elapsed_seconds(s.now))),
    column("ElapsedRaw", 10, |r, s| r.run().elapsed_seconds(s.now).to_string()),
    column("Eligible", 19, |r, s| s.time_or(r.step().map_or(r.job.eligible, |step| step.run.started), "Unknown")),
    column("End", 19, |r, s| s.time_or(r.run().ended, "Unknown")),
    column("Exclusive", 14, |r, _| r.of_job(|j| j.exclusive.clone())),
    column("ExitCode", 8, |r, _| exit(r.run().exit)),
    column("Extra", 14, |r, _| r.of_job(|j| j.extra.clone())),
    column("GID", 6, |r, _| r.of_job(|j| j.gid.to_string())),
    column("Group", 9, |r, _| r.of_job(|j| j.group.clone())),
    column("JobID", -12, |r, _| r.id(false)),
    column("JobIDRaw", -12, |r, _| r.id(true)),
    column("JobName", 10, |r, _| r.run().name.clone()),
    measured("MaxDiskRead", 12, |r, s| figure(r, s, Read, Max)),
    measured("MaxDiskReadNode", 15, |r, s| figure(r, s, Read, MaxNode)),
    measured("MaxDiskReadTask", 15, |r, s| figure(r, s, Read, MaxTask)),
    measured("MaxDiskWrite", 12, |r, s| figure(r, s, Written, Max)),
    measured("MaxDiskWriteNode", 16, |r, s| figure(r, s, Written, MaxNode)),
    measured("MaxDiskWriteTask", 16, |r, s| figure(r, s, Written, MaxTask)),
    measured("MaxPages", 8, |r, s| figure(r, s, Pages, Max)),
    measured("MaxPagesNode", 12, |r, s| figure(r, s, Pages, MaxNode)),
    measured("MaxPagesTask", 14, |r, s| figure(r, s, Pages, MaxTask)),
    measured("MaxRSS", 10, |r, s| figure(r, s, Rss, Max)),
    measured("MaxRSSNode", 10, |r, s| figure(r, s, Rss, MaxNode)),
    measured("MaxRSSTask", 10, |r, s| figure(r, s, Rss, MaxTask)),
    measured("MaxVMSize", 10, |r, s| figure(r, s, Virtual, Max)),
    measured("MaxVMSizeNode", 14, |r, s| figure(r, s, Virtual, MaxNode)),
    measured("MaxVMSizeTask", 14, |r, s| figure(r, s, Virtual, MaxTask)),
    measured("MinCPU", 10, |r, s| figure(r, s, Cpu, Min)),
    measured("MinCPUNode", 10, |r, s| figure(r, s, Cpu, MinNode)),
    measured("MinCPUTask", 10, |r, s| figure(r, s, Cpu, MinTask)),
    column("NCPUS", 10, |r, _| decimal(r.run().cpus)),
    column("NNodes", 8, |r, _| if r.run().nodes > 0 { r.run().nodes } else { r.job.requested_nodes }.to_string()),
    column("NodeList", 15, |r, _| if r.run().nodes > 0 { r.run().node_list.clone() } else { "None assigned".into() }),
    column("Licenses", 20, |r, _| r.of_job(|j| j.licenses.clone())),
    column("NTasks", 8, |r, _| r.step().map(|step| step.tasks.to_string()).unwrap_or_default()),
    column("Partition", 10, |r, _| r.of_job(|j| j.partition.clone())),
    column("Planned", 10, |r, s| r.of_job(|j| duration::long(planned_seconds(j, s)))),
    column("PlannedCPU", 10, |r, s| r.of_job(|j| duration::long(planned_seconds(j, s) * j.requested_cpus))),
    column("PlannedCPURAW", 13, |r, s| r.of_job(|j| (planned_seconds(j, s) * j.requested_cpus).to_string())),
    column("Priority", 10, |r, _| r.of_job(|j| j.priority.to_string())),
    column("QOS", 10, |r, _| r.of_job(|j| j.qos.clone())),
    column("Reason", 22, |r, _| r.of_job(|_| "None".into())),
    column("ReqCPUFreq", 10, |_, _| "Unknown".into()),
    column("ReqCPUFreqGov", 13, |_, _| "Unknown".into()),
    column("ReqCPUFreqMax", 13, |_, _| "Unknown".into()),
    column("ReqCPUFreqMin", 13, |_, _| "Unknown".into()),
    column("ReqCPUS", 8, |r, _| r.step().map_or(r.job.requested_cpus, |step| step.run.cpus).to_string()),
    column("ReqMem", 10, |r, s| r.of_job(|j| s.megabytes(j.requested_memory_mb))),
    column("ReqNodes", 8, |r, _| r.step().map_or(r.job.requested_nodes, |step| step.run.nodes).to_string()),
    column("ReqTRES", 10, |r, s| r.of_job(|j| billed(j, j.requested_billing, (j.requested_cpus, j.requested_memory_mb, j.requested_nodes), &j.requested_gres, s))),
    column("Reservation", 20, |r, _| r.of_job(|j| j.reservation.clone())),
    column("Restarts", 8, |r, _| r.of_job(|j| j.attempt.to_string())),
    column("SLUID", 14, |r, _| sluid(r.job.id, r.job.attempt)),
    column("Start", 19, |r, s| s.time_or(r.run().started, if r.run().ended.is_some() { "None" } else { "Unknown" })),
    column("State", 10, |r, _| r.state()),
    column("StdErr", 20, |r, s| r.of_job(|j| file(j, &j.error, s))),
    column("StdIn", 20, |r, s| r.of_job(|j| file(j, &j.input, s))),
    column("StdOut", 20, |r, s| r.of_job(|j| file(j, &j.output, s))),
    column("Submit", 19, |r, s| s.time(r.step().and_then(|step| step.run.started).unwrap_or(r.job.submitted))),
    column("SubmitLine", 20, |r, _| r.run().submit_line.clone()),
    column("Suspended", 10, |r, s| duration::long(r.run().pauses.seconds(r.run().ended.unwrap_or(s.now)))),
    column("SystemComment", 15, |r, _| r.of_job(|j| j.launch_error.clone())),
    measured("SystemCPU", 10, |r, _| duration::precise(r.cpu_us().1)),
    column("Timelimit", 10, |r, _| r.of_job(|j| time_limit(j, duration::long))),
    column("TimelimitRaw", 10, |r, _| r.of_job(|j| time_limit(j, |seconds| (seconds / 60).to_string()))),
    measured("TotalCPU", 10, |r, _| duration::precise(r.cpu_us().0)),
    measured("TRESUsageInAve", 14, |r, s| tres_in(r, s, Ave)),
    measured("TRESUsageInMax", 14, |r, s| tres_in(r, s, Max)),
    measured("TRESUsageInMaxNode", 18, |r, s| tres_in(r, s, MaxNode)),
    measured("TRESUsageInMaxTask", 18, |r, s| tres_in(r, s, MaxTask)),
    measured("TRESUsageInMin", 14, |r, s| tres_in(r, s, Min)),
    measured("TRESUsageInMinNode", 18, |r, s| tres_in(r, s, MinNode)),
    measured("TRESUsageInMinTask", 18, |r, s| tres_in(r, s, MinTask)),
    measured("TRESUsageInTot", 14, |r, s| tres_in(r, s, Tot)),
    measured("TRESUsageOutAve", 15, |r, s| tres_out(r, s, Ave)),
    measured("TRESUsageOutMax", 15, |r, s| tres_out(r, s, Max)),
    measured("TRESUsageOutMaxNode", 19, |r, s| tres_out(r, s, MaxNode)),
    measured("TRESUsageOutMaxTask", 19, |r, s| tres_out(r, s, MaxTask)),
    measured("TRESUsageOutMin", 15, |r, s| tres_out(r, s, Min)),
    measured("TRESUsageOutMinNode", 19, |r, s| tres_out(r, s, MinNode)),
    measured("TRESUsageOutMinTask", 19, |r, s| tres_out(r, s, MinTask)),
    measured("TRESUsageOutTot", 15, |r, s| tres_out(r, s, Tot)),
    column("UID", 6, |r, _| r.of_job(|j| j.uid.to_string())),
    column("User", 9, |r, _| r.of_job(|j| j.user.clone())),
    measured("UserCPU", 10, |r, _| duration::precise(r.cpu_us().0.saturating_sub(r.cpu_us().1))),
    column("WCKey", 10, |r, _| r.of_job(|j| j.wckey.clone())),
    column("WorkDir", 20, |r, _| r.of_job(|j| j.work_dir.clone())),
    // Muster keeps nothing for these, and scripts that list them get an empty value.
    column("BlockID", 16, |_, _| String::new()),
    column("Container", 19, |_, _| String::new()),
    column("DBIndex", -21, |_, _| String::new()),
    column("FailedNode", 8, |_, _| String::new()),
    column("Flags", 19, |_, _| String::new()),
    column("Layout", 9, |_, _| String::new()),
    column("McsLabel", 12, |_, _| String::new()),
    column("SegmentSize", 11, |_, _| String::new()),
    column("Pids", 20, |r, _| r.pids.clone().unwrap_or_default()),
];
