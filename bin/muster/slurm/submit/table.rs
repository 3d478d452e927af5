//! The one table of the options of `sbatch`, `srun` and `salloc`.

use anyhow::{Context, Result, bail};
use muster::options::{Command, Opt, add, flag, hint, items, optional, put, value};
use muster::users;
use muster_schemas::{
    config::{
        Memory,
        keys::{parse_periods, parse_series},
    },
    constraint::Constraint,
    ids::Name,
    text::{IndexSet, digits, duration, rlimits, size, timestamp::Lean},
};
use nix::libc::SIGTERM;

use super::{
    Interrupt, Options,
    grammar::{self, count, yes_or_no},
    gres,
};
use crate::slurm::{signals, values};

const BATCH: &[&str] = &["sbatch"];
const RUN: &[&str] = &["srun"];
const ALLOC: &[&str] = &["salloc"];
const BATCH_AND_RUN: &[&str] = &["sbatch", "srun"];
const INTERACTIVE: &[&str] = &["srun", "salloc"];

const UNSUPPORTED: &str = "async bb bbf consolidate-segments container \
    container-id container-type cpu-freq mcs-label mem-update network Z,no-allocate \
    reboot resources resv-ports segment spread-segments \
    x11";

const fn command(name: &'static str, prefix: &'static str, operands: &'static str) -> Command<Options> {
    Command {
        name,
        operands,
        runs_program: true,
        prefix,
        table: TABLE,
        unsupported: UNSUPPORTED,
        usage_code: 255,
        is_of_pbs: false,
    }
}

pub static SBATCH: Command<Options> = command("sbatch", "SBATCH", "script [args...]");
pub static SRUN: Command<Options> = command("srun", "SLURM", "executable [args...]");
pub static SALLOC: Command<Options> = command("salloc", "SALLOC", "[command [args...]]");

fn text(text: &str) -> Option<String> {
    Some(text.into())
}

fn seconds(text: &str, default: u64) -> Result<u64> {
    if text.is_empty() {
        Ok(default)
    } else {
        digits::<u32>(text).map(u64::from).with_context(|| format!("\"{text}\" is not a number of seconds"))
    }
}

fn open_mode(options: &mut Options, mode: &str) -> Result<()> {
    match mode {
        "append" | "a" => put(&mut pass_on(options, "SLURM_OPEN_MODE", "a").append, true),
        "truncate" | "t" => put(&mut pass_on(options, "SLURM_OPEN_MODE", "t").append, false),
        _ => bail!("\"{mode}\" is not append or truncate"),
    }
}

fn pass_on<'a>(options: &'a mut Options, variable: &'static str, value: &str) -> &'a mut Options {
    options.for_steps.push((variable, value.into()));
    options
}

fn exclusive(options: &mut Options, kind: &str) -> Result<()> {
    match kind {
        "user" => put(&mut options.resources.owner_only, true),
        "" | "exclusive" | "allocation" => {
            options.exact |= kind != "allocation";
            put(&mut options.resources.exclusive, true)
        }
        _ => bail!("\"{kind}\" is not supported, only user and allocation"),
    }
}

fn program(path: &str) -> Option<String> {
    text(path).filter(|path| !path.eq_ignore_ascii_case("none"))
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("A,account", "name", "charge the job to this account").from(&["*_ACCOUNT"])
        .does(|o, v| put(&mut o.account, v.to_lowercase())),
    value("acctg-freq", "type=seconds", "how often to sample usage").from(&["*_ACCTG_FREQ"])
        .does(|o, v| put(&mut o.profiling.periods, parse_periods(v)?)),
    value("a,array", "indexes", "job array index values, such as 1-9:2%3").only(BATCH).from(&["*_ARRAY_INX"]).failing_with(1)
        .does(|o, v| put(&mut o.array, grammar::array(v)?)),
    value("batch", "features", "run the script on a node that has these, if the job gets one").only(BATCH).from(&["*_BATCH"])
        .does(|o, v| put(&mut o.resources.leading, v.parse::<Constraint>()?)),
    value("bcast-exclude", "directories", "with --send-libs, leave out the libraries here; or NONE").only(RUN).from(&["*_BCAST_EXCLUDE"])
        .does(|o, v| put(&mut o.libraries.excluded, text(v))),
    optional("bcast", "path", "copy the program to the nodes first").only(RUN).from(&["*_BCAST"])
        .does(|o, v| put(&mut o.broadcast, text(v))),
    value("b,begin", "time", "defer the job until this time")
        .does(|o, v| put(&mut o.begin, values::time(v, Lean::Future)?)),
    flag("bell", "ring the terminal's bell when the job starts").only(ALLOC).from(&["*_BELL"])
        .does(|o, _| put(&mut o.bell, true)),
    value("D,chdir", "directory", "the tasks' working directory").from(&["SLURM_REMOTE_CWD", "SLURM_WORKING_DIR"])
        .does(|o, v| put(&mut o.work_dir, text(v))),
    value("M,clusters", "names", "run at whichever of these sites can start it first, or of all").or(&["cluster"]).from(&["*_CLUSTERS", "SLURM_CLUSTERS"])
        .does(|o, v| put(&mut o.clusters.names, items(&v.to_lowercase()).collect::<Vec<_>>())),
    value("cluster-constraint", "[!]features", "the same, among the sites that have one of these, or none")
        .does(|o, v| put(&mut o.cluster_features, v.to_owned())),
    value("comment", "text", "an arbitrary comment")
        .does(|o, v| put(&mut o.comment, v)),
    optional("compress", "library", "a hint, with no effect").only(RUN)
        .does(hint),
    value("C,constraint", "features", "features that the nodes must have, such as a&(b|c), a*2 or [a|b]").from(&["*_CONSTRAINT"])
        .does(|o, v| put(&mut o.resources.constraint, v.parse::<Constraint>()?)),
    flag("contiguous", "nodes that are neighbours in the configuration")
        .does(|o, _| put(&mut o.resources.contiguous, true)),
    value("S,core-spec", "n", "ignored with a message, as in Slurm without AllowSpecResourcesUsage")
        .does(|o, _| add(&mut o.disallowed, ["-S"])),
    value("cores-per-socket", "n", "nodes with at least this many cores in a socket")
        .does(|o, v| put(&mut o.resources.shape.cores_per_socket, count(v)?)),
    value("cpu-bind", "type", "none, threads, cores, sockets, ldoms, map_cpu:LIST or mask_cpu:LIST; verbose").only(RUN).or(&["cpu_bind"]).from(&["*_CPU_BIND"])
        .does(|o, v| grammar::cpu_binding(&mut o.binding, v)),
    value("cpus-per-gpu", "n", "number of CPUs for each GPU").from(&["*_CPUS_PER_GPU"])
        .does(|o, v| o.set_cpus(None, count(v)?)),
    value("c,cpus-per-task", "ncpus", "number of CPUs for each task").from(&["SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_TASK"]).failing_with(1)
        .does(|o, v| o.set_cpus(Some(count(v)?), 0)),
    value("deadline", "time", "remove the job if it cannot end by then")
        .does(|o, v| put(&mut o.deadline, values::time(v, Lean::Future)?)),
    value("delay-boot", "minutes", "a hint, with no effect")
        .does(hint),
    value("d,dependency", "type:jobid", "defer the job until this holds").from(&["SLURM_DEPENDENCY"]).failing_with(1)
        .does(|o, v| put(&mut o.dependency, (v.parse()?, v.into()))),
    flag("X,disable-status", "pass Ctrl-C on to the tasks").only(RUN).from(&["*_DISABLE_STATUS"])
        .does(|o, _| put(&mut o.interrupt, Interrupt::Forward)),
    value("m,distribution", "type", "order of ranks: block, cyclic, plane=SIZE or arbitrary; then :SOCKETS and ,Pack").from(&["*_DISTRIBUTION"])
        .does(|o, v| grammar::distribution(pass_on(o, "SLURM_DISTRIBUTION", v.split('=').next().unwrap_or(v)), v)),
    value("epilog", "program", "run this here after the step").only(RUN).from(&["*_EPILOG"])
        .does(|o, v| put(&mut o.epilog, text(v))),
    value("e,error", "file", "where standard error goes").only(BATCH_AND_RUN).from(&["SBATCH_ERROR", "SRUN_ERROR"])
        .does(|o, v| put(&mut o.error, text(v))),
    flag("exact", "use only the CPUs that the step's tasks need").only(RUN).from(&["*_EXACT"])
        .does(|o, _| put(&mut o.exact, true)),
    value("x,exclude", "hosts", "do not use these nodes")
        .does(|o, v| put(&mut o.resources.excluded, values::hosts(v)?)),
    optional("exclusive", "user", "share the nodes with no other job, or no other user").from(&["*_EXCLUSIVE"])
        .does(exclusive),
    value("export", "variables", "ALL, NONE, or the variables to pass on").only(BATCH_AND_RUN).from(&["SBATCH_EXPORT", "SRUN_EXPORT_ENV", "SLURM_EXPORT_ENV"])
        .does(|o, v| { pass_on(o, "SLURM_EXPORT_ENV", v).export.set(v); Ok(()) }),
    value("export-file", "file", "pass on the NUL-separated variables in this file").only(BATCH)
        .does(|o, v| o.export.add_file(v)),
    flag("external-launcher", "see all of the job's resources, and use none up").only(RUN)
        .does(|o, _| { (o.resources.overcommit, o.is_launcher) = (true, true); put(&mut o.overlap, true) }),
    value("extra", "text", "an arbitrary string")
        .does(|o, v| put(&mut o.extra, v)),
    value("B,extra-node-info", "S[:C[:T]]", "sockets, cores and threads that nodes must have")
        .does(|o, v| grammar::topology(&mut o.resources.shape, v)),
    flag("get-user-env", "start from the variables of a login shell").only(BATCH).from(&["*_GET_USER_ENV"])
        .does(|o, _| put(&mut o.export.from_login, true)),
    value("gid", "group", "run in this group, of which the user is a member").only(BATCH)
        .does(|o, v| put(&mut o.group, users::find_groups(v)?.pop())),
    value("gpu-bind", "type", "[verbose,] closest, map_gpu:LIST, mask_gpu:LIST, per_task:N, single:N or none").from(&["*_GPU_BIND"])
        .does(|o, v| put(&mut o.resources.gres.binding, Some(v.parse()?))),
    value("gpu-freq", "clocks", "[memory=]low, medium, highm1, high or MHz; verbose").from(&["*_GPU_FREQ"])
        .does(|o, v| put(&mut o.resources.gres.frequency, gres::frequency(v)?)),
    value("G,gpus", "[type:]n", "number of GPUs in all").from(&["*_GPUS"]).failing_with(1)
        .does(|o, v| put(&mut o.resources.gres.gpus, gres::gpus(v)?)),
    value("gpus-per-node", "[type:]n", "number of GPUs on each node").from(&["*_GPUS_PER_NODE"]).failing_with(1)
        .does(|o, v| put(&mut o.resources.gres.gpus_per_node, gres::gpus(v)?)),
    value("gpus-per-socket", "[type:]n", "number of GPUs for each of --sockets-per-node").from(&["*_GPUS_PER_SOCKET"]).failing_with(1)
        .does(|o, v| put(&mut o.resources.gres.gpus_per_socket, gres::gpus(v)?)),
    value("gpus-per-task", "[type:]n", "number of GPUs for each task").from(&["*_GPUS_PER_TASK"]).failing_with(1)
        .does(|o, v| put(&mut o.resources.gres.per_task, gres::gpus(v)?)),
    value("gres", "name[:type][:n],...", "generic resources on each node; none; help").from(&["SLURM_STEP_GRES", "*_GRES"]).failing_with(1)
        .does(|o, v| gres::list(&mut o.resources, v)),
    value("gres-flags", "flags", "disable-binding, allow-task-sharing or multiple-tasks-per-sharing, as is always so").from(&["*_GRES_FLAGS"])
        .does(|_, v| gres::flags(v)),
    value("het-group", "offsets", "run in these components of the job").only(RUN).or(&["pack-group"])
        .does(|o, v| put(&mut o.resources.groups, v.parse::<IndexSet>()?)),
    value("hint", "type", "multithread; or nomultithread, compute_bound or memory_bound for one thread in a core").from(&["SBATCH_HINT", "SALLOC_HINT", "SLURM_HINT"]).failing_with(1)
        .does(grammar::hint),
    flag("H,hold", "submit the job in a held state")
        .does(|o, _| put(&mut o.hold, true)),
    flag("ignore-pbs", "ignore #PBS and #BSUB lines").only(BATCH)
        .does(hint),
    value("ignore-signals", "signals", "take no notice of these").only(RUN)
        .does(|o, v| put(&mut o.ignored_signals, items(v).map(|name| signals::parse(&name)).collect::<Result<Vec<_>>>()?)),
    optional("I,immediate", "seconds", "exit if resources are not available in time").only(INTERACTIVE).from(&["*_IMMEDIATE"])
        .does(|o, v| put(&mut o.immediate, seconds(v, 0)?)),
    value("i,input", "file", "where standard input comes from").only(BATCH_AND_RUN).from(&["SBATCH_INPUT", "SRUN_INPUT"])
        .does(|o, v| put(&mut o.input, text(v))),
    value("J,job-name", "name", "name of the job or step").from(&["SBATCH_JOB_NAME", "SLURM_JOB_NAME"])
        .does(|o, v| put(&mut o.name, text(v))),
    value("jobid", "id", "run in this job's allocation").only(RUN).from(&["SLURM_JOB_ID", "SLURM_JOBID"])
        .does(|o, v| put(&mut o.job, digits::<muster_schemas::ids::JobId>(v).with_context(|| format!("\"{v}\" is not a job id"))?)),
    optional("K,kill-command", "signal", "signal the command when the job is ended").only(ALLOC).from(&["*_KILL_CMD"])
        .does(|o, v| put(&mut o.kill_command, if v.is_empty() { SIGTERM } else { signals::parse(v)? })),
    optional("K,kill-on-bad-exit", "0|1", "end the step when any task fails").only(RUN).from(&["*_KILL_BAD_EXIT"])
        .does(|o, v| put(&mut o.kill_on_bad_exit, yes_or_no(v)?)),
    value("kill-on-invalid-dep", "yes|no", "cancel the job if its dependency cannot be met").only(BATCH)
        .does(|o, v| put(&mut o.cancel_if_hopeless, yes_or_no(v)?)),
    flag("l,label", "put the task's rank before each line").only(RUN).from(&["*_LABELIO"])
        .does(|o, _| put(&mut pass_on(o, "SLURM_LABELIO", "1").label, true)),
    value("mail-type", "types", "BEGIN, END, FAIL, REQUEUE, TIME_LIMIT[_50|_80|_90], INVALID_DEPEND, ALL, ARRAY_TASKS or NONE")
        .does(|o, v| grammar::mail_types(&mut o.mail, v)),
    value("mail-user", "address", "whom to notify")
        .does(|o, v| put(&mut o.mail.address, v)),
    value("mem", "size", "memory on each node; 0 is all of it").from(&["*_MEM_PER_NODE"])
        .does(|o, v| o.set_memory(Some(Memory::PerNode(size::parse_megabytes(v)?)), 0)),
    value("mem-bind", "type", "none, local, rank, map_mem:LIST or mask_mem:LIST; prefer; verbose").or(&["mem_bind"]).from(&["*_MEM_BIND"])
        .does(|o, v| grammar::memory_binding(&mut pass_on(o, "SLURM_MEM_BIND", v).binding, v)),
    value("mem-per-cpu", "size", "memory for each CPU").from(&["*_MEM_PER_CPU"])
        .does(|o, v| o.set_memory(Some(Memory::PerCpu(size::parse_megabytes(v)?)), 0)),
    value("mem-per-gpu", "size", "memory for each GPU").from(&["*_MEM_PER_GPU"])
        .does(|o, v| o.set_memory(None, size::parse_megabytes(v)?)),
    value("mincpus", "n", "at least this many CPUs on each node")
        .does(|o, v| put(&mut o.resources.shape.cpus, count(v)?)),
    value("mpi", "type", "how tasks find each other: auto, none, pmi2 or pmix; list shows them").only(RUN).from(&["*_MPI_TYPE"])
        .does(|o, v| put(&mut o.mpi, crate::slurm::srun::mpi::parse(v)?)),
    value("msg-timeout", "seconds", "a hint, with no effect").only(RUN)
        .does(hint),
    flag("multi-prog", "the executable is a file that gives each rank's program").only(RUN)
        .does(|o, _| put(&mut o.multi_prog, true)),
    optional("nice", "adjustment", "let this many later jobs go first")
        .does(|o, v| put(&mut o.nice, if v.is_empty() { 100 } else { v.parse::<i32>()? })),
    flag("no-bell", "do not ring the bell, which is the default").only(ALLOC).from(&["*_NO_BELL"])
        .does(|o, _| put(&mut o.bell, false)),
    optional("k,no-kill", "off", "go on when a node other than the first fails").from(&["*_NO_KILL"])
        .does(|o, v| put(&mut o.survives_nodes, !["off", "no"].contains(&v))),
    flag("no-requeue", "do not let the job be requeued").only(BATCH).from(&["*_NO_REQUEUE"])
        .does(|o, _| put(&mut o.requeue, false)),
    flag("no-shell", "exit, and leave the allocation in place").only(ALLOC)
        .does(|o, _| put(&mut o.no_shell, true)),
    value("F,nodefile", "file", "use the nodes named in this file")
        .does(|o, v| put(&mut o.resources.required, values::host_file(v)?)),
    value("w,nodelist", "hosts", "use these nodes")
        .does(|o, v| put(&mut o.resources.required, values::hosts(v)?)),
    value("N,nodes", "min[-max]", "number of nodes, or a list of numbers").from(&["SLURM_JOB_NUM_NODES"])
        .does(|o, v| grammar::node_counts(v).map(|(range, counts)| (o.resources.nodes, o.resources.node_counts) = (Some(range), counts))),
    value("n,ntasks", "ntasks", "number of tasks").from(&["SLURM_NTASKS", "SLURM_NPROCS"]).failing_with(1)
        .does(|o, v| put(&mut o.resources.tasks, count(v)?)),
    value("ntasks-per-core", "n", "at most this many tasks on a core").from(&["SLURM_NTASKS_PER_CORE"]).failing_with(1)
        .does(|o, v| put(&mut o.resources.shape.copies_per_core, count(v)?)),
    value("ntasks-per-gpu", "n", "number of tasks for each GPU").from(&["SLURM_NTASKS_PER_GPU"]).failing_with(1)
        .does(|o, v| put(&mut o.resources.gres.tasks_per_gpu, count(v)?)),
    value("ntasks-per-node", "n", "number of tasks on each node").or(&["tasks-per-node"]).from(&["SLURM_NTASKS_PER_NODE"]).failing_with(1)
        .does(|o, v| put(&mut o.resources.tasks_per_node, count(v)?)),
    value("ntasks-per-socket", "n", "at most this many tasks on a socket").failing_with(1)
        .does(|o, v| put(&mut o.resources.shape.copies_per_socket, count(v)?)),
    optional("oom-kill-step", "0|1", "end the step when any task runs out of memory").from(&["SLURM_OOM_KILL_STEP", "SLURM_OOMKILLSTEP"])
        .does(|o, v| put(&mut pass_on(o, "SLURM_OOM_KILL_STEP", v).kill_on_oom, yes_or_no(v)?)),
    value("open-mode", "append|truncate", "what becomes of output files that exist").only(BATCH_AND_RUN).from(&["*_OPEN_MODE"])
        .does(open_mode),
    value("o,output", "file", "where standard output goes").only(BATCH_AND_RUN).from(&["SBATCH_OUTPUT", "SRUN_OUTPUT"])
        .does(|o, v| put(&mut o.output, text(v))),
    flag("O,overcommit", "allow more tasks than CPUs").from(&["*_OVERCOMMIT"])
        .does(|o, _| put(&mut o.resources.overcommit, true)),
    flag("overlap", "run beside the job's other steps").only(RUN).from(&["*_OVERLAP"])
        .does(|o, _| put(&mut o.overlap, true)),
    flag("s,oversubscribe", "share CPUs with other jobs, where the partition allows it")
        .does(|o, _| put(&mut o.resources.oversubscribe, true)),
    flag("parsable", "print only the job's id").only(BATCH)
        .does(|o, _| put(&mut o.parsable, true)),
    value("p,partition", "names", "the partition, or several to choose from").from(&["*_PARTITION"])
        .does(|o, v| put(&mut o.resources.partitions, items(v).map(Name::from).collect::<Vec<_>>())),
    value("prefer", "features", "a constraint to try first")
        .does(|o, v| put(&mut o.resources.preferred, v.parse::<Constraint>()?)),
    flag("E,preserve-env", "keep the job's SLURM_NNODES and SLURM_NTASKS").only(RUN)
        .does(|o, _| put(&mut o.keeps_job_variables, true)),
    value("priority", "value|TOP", "for administrators: a fixed priority")
        .does(|o, v| put(&mut o.priority, if v.eq_ignore_ascii_case("top") { u32::MAX - 1 } else { v.parse::<std::num::NonZeroU32>()?.get() })),
    value("profile", "series", "all, none, or some of task,energy,network,filesystem").from(&["*_PROFILE"])
        .does(|o, v| put(&mut o.profiling.series, parse_series(v).ok().with_context(|| format!("invalid --profile={v} option"))?)),
    value("prolog", "program", "run this here before the step").only(RUN).from(&["*_PROLOG"])
        .does(|o, v| put(&mut o.prolog, text(v))),
    optional("propagate", "rlimits", "the resource limits to pass on").only(BATCH_AND_RUN)
        .does(|o, v| put(&mut o.propagate, rlimits::parse(v)?)),
    flag("pty", "run task 0 in a terminal").only(RUN)
        .does(|o, _| put(&mut o.pty, true)),
    value("q,qos", "name", "quality of service").from(&["*_QOS"])
        .does(|o, v| put(&mut o.qos, v.to_lowercase())),
    value("reservation", "name", "run in this reservation").from(&["*_RESERVATION"])
        .does(|o, v| put(&mut o.reservation, Some(v.into()).filter(|_| !v.is_empty()))),
    value("L,licenses", "name[:count],...", "licenses to hold")
        .does(|o, v| put(&mut o.resources.licenses, muster_schemas::quota::parse_licenses(v)?)),
    value("switches", "count[@time]", "wait this long for nodes under so few leaf switches").from(&["*_REQ_SWITCH"])
        .does(|o, v| put(&mut o.resources.switches, super::grammar::switches(v)?)),
    flag("Q,quiet", "print no informational messages")
        .does(|o, _| put(&mut o.quiet, true)),
    flag("quit-on-interrupt", "end the step on the first Ctrl-C").only(RUN)
        .does(|o, _| put(&mut o.interrupt, Interrupt::Quit)),
    value("r,relative", "n", "leave out the job's first n nodes").only(RUN)
        .does(|o, v| put(&mut o.resources.skipped_nodes, v.parse::<u32>()?)),
    flag("requeue", "let the job be requeued").only(BATCH).from(&["*_REQUEUE"])
        .does(|o, _| put(&mut o.requeue, true)),
    optional("send-libs", "yes|no", "with --bcast, copy the program's shared libraries too").only(RUN).from(&["*_SEND_LIBS"])
        .does(|o, v| put(&mut o.libraries.are_sent, yes_or_no(v)?)),
    value("signal", "[B:]sig[@secs]", "send a signal before the time limit").from(&["*_SIGNAL"])
        .does(|o, v| put(&mut o.warning_signal, grammar::warning_signal(v)?)),
    value("slurmd-debug", "level", "a hint, with no effect").only(RUN)
        .does(hint),
    value("sockets-per-node", "n", "nodes with at least this many sockets")
        .does(|o, v| put(&mut o.resources.shape.sockets, count(v)?)),
    flag("spread-job", "use as many nodes as can be had, evenly").from(&["*_SPREAD_JOB"])
        .does(|o, _| put(&mut o.resources.spread, true)),
    flag("stepmgr", "a hint, with no effect")
        .does(hint),
    value("task-epilog", "program", "run this on the node after each task").only(RUN).from(&["*_TASK_EPILOG"])
        .does(|o, v| put(&mut o.task_epilog, program(v))),
    value("task-prolog", "program", "run this on the node before each task").only(RUN).from(&["*_TASK_PROLOG"])
        .does(|o, v| put(&mut o.task_prolog, program(v))),
    flag("test-only", "say when and where the job would start, and submit nothing").only(BATCH_AND_RUN)
        .does(|o, _| put(&mut o.test_only, true)),
    value("thread-spec", "n", "ignored with a message, as in Slurm without AllowSpecResourcesUsage")
        .does(|o, _| add(&mut o.disallowed, ["--thread-spec"])),
    value("T,threads", "n", "a hint, with no effect").only(RUN)
        .does(hint),
    value("threads-per-core", "n", "nodes with this many threads in a core").from(&["*_THREADS_PER_CORE"])
        .does(|o, v| put(&mut o.resources.shape.threads_per_core, count(v)?)),
    value("t,time", "minutes", "time limit, also as [days-]hours:minutes:seconds").from(&["*_TIMELIMIT"])
        .does(|o, v| put(&mut o.time_limit, duration::parse_limit(v)?)),
    value("time-min", "minutes", "lower the time limit as far as this, to fit the partition or deadline")
        .does(|o, v| put(&mut o.min_time, duration::parse_limit(v)?)),
    value("tmp", "size", "nodes with at least this much TmpDisk")
        .does(|o, v| put(&mut o.resources.shape.tmp_mb, size::parse_megabytes(v)?)),
    value("treewidth", "n", "a hint, with no effect").only(RUN)
        .does(hint),
    value("tres-bind", "gres/gpu:type", "the same as --gpu-bind").from(&["*_TRES_BIND"])
        .does(|o, v| gres::tres_binding(&mut o.resources, v)),
    value("tres-per-task", "list", "such as cpu=4,gres/gpu=1").from(&["SBATCH_TRES_PER_TASK", "SALLOC_TRES_PER_TASK", "SRUN_TRES_PER_TASK"])
        .does(|o, v| gres::per_task(&mut o.resources, v)),
    value("uid", "user", "for administrators: run as this user").only(BATCH)
        .does(|o, v| put(&mut o.for_user, users::find(v)?)),
    flag("u,unbuffered", "do not wait for whole lines").only(RUN).from(&["*_UNBUFFEREDIO"])
        .does(|o, _| put(&mut o.unbuffered, true)),
    flag("use-min-nodes", "take the least of a range of nodes").from(&["*_USE_MIN_NODES"])
        .does(|o, _| put(&mut o.resources.fewest_nodes, true)),
    flag("v,verbose", "say more").from(&["SBATCH_DEBUG", "SALLOC_DEBUG", "SRUN_DEBUG"])
        .does(|o, _| put(&mut o.verbose, true)),
    flag("W,wait", "wait for the job to end, and exit as it did").only(BATCH).from(&["*_WAIT"])
        .does(|o, _| put(&mut o.wait, true)),
    value("W,wait", "seconds", "end the step this long after its first task exits").only(RUN).from(&["*_WAIT"])
        .does(|o, v| put(&mut o.straggler_seconds, seconds(v, 0)?)),
    value("wait-all-nodes", "0|1", "wait for all nodes, as is always done").only(&["sbatch", "salloc"]).from(&["*_WAIT_ALL_NODES"])
        .does(|_, v| yes_or_no(v).map(drop)),
    flag("wait-for-children", "end the step only when all its processes have ended").only(RUN)
        .does(|o, _| put(&mut o.waits_for_children, true)),
    value("wckey", "key", "a label for accounting").from(&["*_WCKEY"])
        .does(|o, v| put(&mut o.wckey, v)),
    value("wrap", "command", "run this command in a sh script").only(BATCH)
        .does(|o, v| put(&mut o.wrap, text(v))),
];
