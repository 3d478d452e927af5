//! Jobs and steps in accounting.

use muster::users;
use muster_schemas::{
    accounting::{JobRecord, Run, StepRecord},
    text::hostlist,
    usage::Metric,
};
use serde_json::{Value, json};

use super::{exit, joined, minutes, number, seconds, time};
use crate::slurm::fields::Style;

const FIRST_GRES_ID: u32 = 1001;

fn tres(amounts: &[(&str, u32, u64)]) -> Value {
    let item = |(name, id, count): &(&str, u32, u64)| {
        let (kind, name) = name.split_once('/').unwrap_or((name, ""));
        json!({"type": kind, "name": name, "id": id, "count": count})
    };
    amounts.iter().map(item).collect()
}

fn given(cpus: u64, memory_mb: u64, nodes: u32, gres: &str) -> Value {
    let basic = [("cpu", 1, cpus), ("mem", 2, memory_mb), ("node", 4, nodes.into())];
    let gres = gres.split(',').filter_map(|item| item.split_once('=')).zip(FIRST_GRES_ID..);
    let gres = gres.map(|((name, count), id)| (name, id, count.parse().unwrap_or_default()));
    tres(&basic.into_iter().chain(gres).filter(|_| nodes > 0).collect::<Vec<_>>())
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
            "allocated": given(run.cpus, run.memory_mb, run.nodes, &run.gres),
            "requested": figures(&read), "consumed": figures(&[("fs/disk", 6, Metric::Written)]),
        },
    })
}

pub fn accounted(job: &JobRecord, with_steps: bool, style: &Style) -> Value {
    let Run { name, state, cancelled_by, started, ended, node_list, nodes, cpus, memory_mb, submit_line, .. } =
        &job.run;
    let offset = job.array_id.split_once('+').and_then(|(_, offset)| offset.parse().ok());
    let tasks = job.array_id.split_once('_').map(|(_, tasks)| tasks);
    let times = json!({
        "elapsed": job.run.elapsed_seconds(style.now), "submission": seconds(job.submitted), "eligible": seconds(job.eligible),
        "start": seconds(*started), "end": seconds(*ended), "limit": job.time_limit.map_or(number::<u64>(None), minutes),
    });
    let steps: Vec<Value> =
        job.steps.iter().filter(|_| with_steps).map(|step| accounted_step(job, step, style)).collect();
    let identity = json!({
        "job_id": job.id, "name": name, "cluster": job.cluster, "account": job.account, "user": job.user, "group": job.group,
        "partition": job.partition, "qos": job.qos, "constraints": job.constraints, "wckey": {"wckey": job.wckey},
        "comment": {"administrator": job.admin_comment, "job": job.comment, "system": job.launch_error}, "submit_line": submit_line,
        "working_directory": job.work_dir, "stdin": job.input, "stdout": job.output, "stderr": job.error,
        "extra": job.extra, "licenses": job.licenses, "reservation": {"name": job.reservation},
        "het": {"job_id": offset.map_or(0, |_| job.family.0), "job_offset": number::<u32>(offset)},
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
        "tres": {"allocated": given(*cpus, *memory_mb, *nodes, &job.run.gres), "requested": given(job.requested_cpus, job.requested_memory_mb, job.requested_nodes, &job.requested_gres)},
    });
    joined([identity, course])
}
