//! `--json` and `--yaml`, in the shapes of Slurm's data_parser v0.0.45. A key for which Muster has nothing is left out.

use std::io::{BufWriter, Write};

use anyhow::Result;
use muster::{locate, users};
use muster_schemas::{
    SLURM_VERSION,
    accounting::{JobRecord, Run, StepRecord},
    api::scheduler::Ping,
    config::PartitionConfig,
    job::{Exit, Job},
    node::NodeView,
    request,
    text::hostlist,
    time::{Time, TimeLimit},
    usage::Metric,
};
use serde_json::{Value, json};

use super::fields::{Style, jobs, nodes};

#[derive(Clone, Copy)]
pub enum Notation {
    Json,
    Yaml,
}

fn yaml(value: Value) -> Result<String> {
    Ok(serde_saphyr::to_string_with_options(&value, serde_saphyr::ser_options! { quote_all: true })?)
}

/// Writes the records one at a time, so that a long list is never all in memory as JSON.
pub fn print(notation: Notation, key: &str, records: impl Iterator<Item = Value>) -> Result<u8> {
    let version: Vec<&str> = SLURM_VERSION.split('.').collect();
    let meta = json!({
        "plugin": {"data_parser": "data_parser/v0.0.45", "accounting_storage": "accounting_storage/slurmdbd"},
        "client": {"user": users::name_of(users::me())},
        "command": std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect::<Vec<_>>(),
        "slurm": {
            "version": {"major": version[0], "minor": version[1], "micro": version[2]},
            "release": SLURM_VERSION,
            "cluster": locate::connect()?.call(&Ping {})?.cluster,
        },
    });
    let mut out = BufWriter::new(std::io::stdout().lock());
    match notation {
        Notation::Json => {
            write!(out, "{{\n  \"{key}\": [")?;
            for (place, record) in records.enumerate() {
                write!(out, "{}\n    {record}", if place > 0 { "," } else { "" })?;
            }
            writeln!(out, "\n  ],\n  \"meta\": {meta},\n  \"errors\": [],\n  \"warnings\": []\n}}")?;
        }
        Notation::Yaml => {
            let mut records = records.peekable();
            writeln!(out, "{key}:{}", if records.peek().is_none() { " []" } else { "" })?;
            for record in records {
                write!(out, "{}", yaml(Value::Array(vec![record]))?)?;
            }
            write!(out, "{}", yaml(json!({"meta": meta, "errors": [], "warnings": []}))?)?;
        }
    }
    Ok(out.flush().map(|()| 0)?)
}

fn number<N: Into<Value>>(value: impl Into<Option<N>>) -> Value {
    let value = value.into().map(Into::into);
    json!({"set": value.is_some(), "infinite": false, "number": value.unwrap_or(0.into())})
}

fn seconds(time: impl Into<Option<Time>>) -> i64 {
    time.into().map_or(0, Time::seconds)
}

fn time(time: impl Into<Option<Time>>) -> Value {
    number::<i64>(seconds(time))
}

fn minutes(limit: TimeLimit) -> Value {
    limit
        .seconds()
        .map_or(json!({"set": false, "infinite": true, "number": 0}), |seconds| number::<u64>(seconds.div_ceil(60)))
}

fn exit(Exit { signal, code }: Exit) -> Value {
    let name = nix::sys::signal::Signal::try_from(i32::from(signal)).map_or("", |signal| signal.as_str());
    let status = if signal > 0 {
        "SIGNALED"
    } else if code > 0 {
        "ERROR"
    } else {
        "SUCCESS"
    };
    let id = number::<u8>(Some(signal).filter(|signal| *signal > 0));
    json!({"status": [status], "return_code": number::<u8>((signal == 0).then_some(code)), "signal": {"id": id, "name": name}})
}

/// One object from several: a single `json!` of this size is past the compiler's nesting limit.
fn joined<const N: usize>(parts: [Value; N]) -> Value {
    Value::Object(
        parts
            .into_iter()
            .filter_map(|part| if let Value::Object(members) = part { Some(members) } else { None })
            .flatten()
            .collect(),
    )
}

pub fn job(job: &Job, style: &Style) -> Value {
    let (spec, owner, (memory, is_per_cpu)) = (&job.spec, &job.spec.owner, jobs::min_memory(job));
    let (request, chunk, streams) = (&spec.request, jobs::chunk(job), spec.batch.as_ref().map(|batch| &batch.streams));
    let folded = job.array.as_ref().filter(|part| part.is_folded).and_then(|_| jobs::array_tasks(job));
    let identity = json!({
        "job_id": job.id, "name": spec.name, "account": spec.account, "qos": "normal", "wckey": spec.wckey,
        "user_id": owner.uid, "user_name": owner.user, "group_id": owner.gid, "group_name": owner.group,
        "comment": spec.comment, "system_comment": jobs::system_comment(job), "allocating_node": spec.submit_host,
        "array_job_id": number::<u64>(job.array.as_ref().map_or(0, |part| part.array.0)),
        "array_task_id": number::<u32>(job.array_task().filter(|_| folded.is_none()).map(|(_, task)| task)),
        "array_max_tasks": number::<u32>(job.throttle().unwrap_or(0)), "array_task_string": folded.clone().unwrap_or_default(),
    });
    let state = json!({
        "job_state": [job.state.name()], "state_reason": job.reason, "hold": job.hold.is_some(), "nice": spec.nice,
        "priority": number::<u32>(job.priority()), "requeue": !spec.no_requeue, "restart_cnt": job.attempt,
        "dependency": job.dependency.as_ref().map(ToString::to_string).unwrap_or_default(),
        "exit_code": exit(job.exit), "derived_exit_code": exit(job.derived_exit), "time_limit": minutes(job.time_limit),
        "submit_time": time(job.submitted), "eligible_time": time(job.eligible.or(job.begin)), "deadline": time(spec.deadline),
        "start_time": time(jobs::start_time(job)), "end_time": time(jobs::end_time(job)),
    });
    let resources = json!({
        "partition": job.partition_list(), "nodes": request::node_list(&job.shares), "features": request.constraint(),
        "batch_host": job.shares.first().map_or("", |share| &share.node), "node_count": number::<u32>(job.node_count()),
        "cpus": number::<u64>(job.resources().cpus), "tasks": number::<u32>(jobs::task_count(job)),
        "cpus_per_task": number::<u64>(chunk.cpus_per_copy()), "tasks_per_node": number::<u32>(chunk.copies_per_node.unwrap_or(0)),
        "memory_per_cpu": number::<u64>(is_per_cpu.then_some(memory)), "memory_per_node": number::<u64>((!is_per_cpu).then_some(memory)),
        "required_nodes": hostlist::sorted(&request.required), "excluded_nodes": hostlist::sorted(&request.excluded),
        "tres_req_str": jobs::billed(&request.minimum(), request.min_nodes(), style),
        "tres_alloc_str": job.started.map(|_| jobs::billed(&job.resources(), job.node_count(), style)).unwrap_or_default(),
    });
    let script = json!({
        "batch_flag": spec.batch.is_some(), "command": spec.batch.as_ref().map_or("", |batch| &batch.path),
        "submit_line": spec.submit_line, "current_working_directory": spec.work_dir,
        "standard_input": streams.map_or("", |streams| streams.input.file_name()),
        "standard_output": streams.map_or("", |streams| streams.output.file_name()),
        "standard_error": streams.and_then(|streams| streams.error.as_ref()).map_or("", |error| error.file_name()),
        "stdin_expanded": jobs::file(job, |streams| Some(&streams.input)),
        "stdout_expanded": jobs::file(job, |streams| Some(&streams.output)),
        "stderr_expanded": jobs::file(job, |streams| streams.error.as_ref()),
    });
    joined([identity, state, resources, script])
}

pub fn node(node: &NodeView, partitions: &[PartitionConfig], style: &Style) -> Value {
    let NodeView { config, status, allocated, load } = node;
    let (size, machine, drain) =
        (&config.resources, status.inventory.clone().unwrap_or_default(), status.drain.as_ref());
    let member_of: Vec<_> = partitions
        .iter()
        .filter(|partition| partition.nodes.contains(&config.name))
        .map(|partition| &partition.name)
        .collect();
    let shape = json!({
        "name": config.name, "address": "127.0.0.1", "hostname": machine.host, "architecture": machine.architecture,
        "operating_system": machine.system, "version": SLURM_VERSION, "boards": 1, "sockets": config.sockets,
        "cores": config.cores_per_socket, "threads": config.threads_per_core, "cpus": size.cpus, "effective_cpus": size.cpus,
        "real_memory": size.memory_mb, "temporary_disk": config.tmp_mb, "weight": config.weight, "partitions": member_of,
        "features": config.labels, "active_features": config.labels, "gres": "", "gres_used": "",
        "tres": format!("cpu={0},mem={1},billing={0}", size.cpus, style.megabytes(size.memory_mb)),
    });
    let state = json!({
        "state": nodes::complete_state(node).split('+').collect::<Vec<_>>(), "reason": nodes::reason(node).unwrap_or_default(),
        "reason_changed_at": time(drain.map(|drain| drain.since)), "reason_set_by_user": drain.map_or("", |drain| &drain.user),
        "alloc_cpus": allocated.cpus, "alloc_idle_cpus": size.cpus.saturating_sub(allocated.cpus), "alloc_memory": allocated.memory_mb,
        "cpu_load": load.map_or(0, |load| (load.cpus * 100.0) as u32), "free_mem": number::<u64>(load.map(|load| load.free_memory_mb)),
        "boot_time": time(machine.booted), "slurmd_start_time": time(machine.daemon_started),
        "comment": "", "extra": "", "instance_id": "", "instance_type": "",
    });
    joined([shape, state])
}

fn tres(amounts: &[(&str, u32, u64)]) -> Value {
    let item = |(name, id, count): &(&str, u32, u64)| {
        let (kind, name) = name.split_once('/').unwrap_or((name, ""));
        json!({"type": kind, "name": name, "id": id, "count": count})
    };
    amounts.iter().map(item).collect()
}

fn given(cpus: u64, memory_mb: u64, nodes: u32) -> Value {
    if nodes == 0 { json!([]) } else { tres(&[("cpu", 1, cpus), ("mem", 2, memory_mb), ("node", 4, nodes.into())]) }
}

fn cpu_times(steps: &[StepRecord]) -> Value {
    let (total, system) = StepRecord::cpu_us(steps);
    let split =
        |microseconds: u64| json!({"seconds": microseconds / 1_000_000, "microseconds": microseconds % 1_000_000});
    json!({"total": split(total), "system": split(system), "user": split(total.saturating_sub(system))})
}

fn accounted_step(job: &JobRecord, step: &StepRecord, style: &Style) -> Value {
    let run = &step.run;
    let figures = |metrics: &[(&'static str, u32, Metric)]| {
        let each = |pick: &dyn Fn(muster_schemas::usage::Spread, u64) -> u64| {
            let usage = step.usage.iter().flat_map(|located| metrics.iter().map(|metric| (metric, &located.usage)));
            let unit = |metric: &Metric| if *metric == Metric::Cpu { 1000 } else { 1 };
            tres(
                &usage
                    .map(|((name, id, metric), usage)| {
                        (*name, *id, pick(usage.spread(*metric), usage.tasks.max(1).into()) / unit(metric))
                    })
                    .collect::<Vec<_>>(),
            )
        };
        json!({
            "max": each(&|spread, _| spread.max.0), "min": each(&|spread, _| spread.min.0),
            "average": each(&|spread, tasks| spread.total / tasks), "total": each(&|spread, _| spread.total),
        })
    };
    let read = [
        ("cpu", 1, Metric::Cpu),
        ("mem", 2, Metric::Rss),
        ("fs/disk", 6, Metric::Read),
        ("vmem", 7, Metric::Virtual),
        ("pages", 8, Metric::Pages),
    ];
    let times = json!({"elapsed": run.elapsed_seconds(style.now), "start": time(run.started), "end": time(run.ended)});
    json!({
        "step": {"id": format!("{}.{}", job.id, step.id), "name": run.name}, "state": [run.state.name()],
        "exit_code": exit(run.exit), "submit_line": run.submit_line, "tasks": {"count": step.tasks},
        "nodes": {"count": run.nodes, "range": run.node_list, "list": hostlist::expand(&run.node_list).unwrap_or_default()},
        "time": joined([times, cpu_times(std::slice::from_ref(step))]),
        "tres": {
            "allocated": given(run.cpus, run.memory_mb, run.nodes),
            "requested": figures(&read), "consumed": figures(&[("fs/disk", 6, Metric::Written)]),
        },
    })
}

pub fn accounted(job: &JobRecord, with_steps: bool, style: &Style) -> Value {
    let Run { name, state, cancelled_by, started, ended, node_list, nodes, cpus, memory_mb, submit_line, .. } =
        &job.run;
    let tasks = job.array_id.split_once('_').map(|(_, tasks)| tasks);
    let times = json!({
        "elapsed": job.run.elapsed_seconds(style.now), "submission": seconds(job.submitted), "eligible": seconds(job.eligible),
        "start": seconds(*started), "end": seconds(*ended), "limit": job.time_limit.map_or(number::<u64>(None), minutes),
    });
    let steps: Vec<Value> =
        job.steps.iter().filter(|_| with_steps).map(|step| accounted_step(job, step, style)).collect();
    let identity = json!({
        "job_id": job.id, "name": name, "cluster": style.cluster, "account": job.account, "user": job.user, "group": job.group,
        "partition": job.partition, "qos": "normal", "constraints": job.constraints, "wckey": {"wckey": job.wckey},
        "comment": {"administrator": "", "job": job.comment, "system": job.launch_error}, "submit_line": submit_line,
        "working_directory": job.work_dir, "stdin": job.input, "stdout": job.output, "stderr": job.error,
        "array": {
            "job_id": tasks.map_or(0, |_| job.family.0), "task_id": number::<u32>(tasks.and_then(|task| task.parse().ok())),
            "task": tasks.and_then(|tasks| tasks.strip_prefix('[')?.strip_suffix(']')).unwrap_or_default(),
        },
    });
    let course = json!({
        "state": {"current": [state.name()], "reason": "None"}, "kill_request_user": cancelled_by.map(users::name_of).unwrap_or_default(),
        "exit_code": exit(job.run.exit), "derived_exit_code": exit(job.derived_exit), "restart_cnt": job.attempt,
        "priority": number::<u32>(job.priority), "time": joined([times, cpu_times(&job.steps)]), "allocation_nodes": nodes,
        "nodes": if *nodes == 0 { "None assigned" } else { node_list }, "required": {"CPUs": job.requested_cpus}, "steps": steps,
        "tres": {"allocated": given(*cpus, *memory_mb, *nodes), "requested": given(job.requested_cpus, job.requested_memory_mb, job.requested_nodes)},
    });
    joined([identity, course])
}
