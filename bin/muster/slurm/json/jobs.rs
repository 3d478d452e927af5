//! Jobs and steps in the queue.

use muster_schemas::{ids::sluid, job::Job, request, text::hostlist};
use serde_json::{Value, json};

use super::{exit, joined, minutes, number, time};
use crate::slurm::fields::{Style, gres, jobs, steps::StepRow};

pub fn job(job: &Job, cluster: &str, style: &Style) -> Value {
    let [cpus_per_tres, memory_per_tres, bind, frequency, per_job, per_node, per_socket, per_task] =
        jobs::wishes(job).map(|(_, text)| text);
    let (spec, owner, (memory, is_per_cpu)) = (&job.spec, &job.spec.owner, jobs::min_memory(job));
    let (request, chunk, streams) = (&spec.request, jobs::chunk(job), spec.batch.as_ref().map(|batch| &batch.streams));
    let folded = job.array.as_ref().filter(|part| part.is_folded).and_then(|_| jobs::array_tasks(job));
    let identity = json!({
        "job_id": job.id, "name": spec.name, "account": spec.account, "qos": spec.qos, "wckey": spec.wckey,
        "user_id": owner.uid, "user_name": owner.user, "group_id": owner.gid, "group_name": owner.group,
        "comment": spec.comment, "system_comment": jobs::system_comment(job), "allocating_node": spec.submit_host,
        "array_job_id": number::<u64>(job.array.as_ref().map_or(0, |part| part.array.0)),
        "array_task_id": number::<u32>(job.array_task().filter(|_| folded.is_none()).map(|(_, task)| task)),
        "array_max_tasks": number::<u32>(job.throttle().unwrap_or(0)), "array_task_string": folded.clone().unwrap_or_default(),
    });
    let state = json!({
        "job_state": [job.state.name()], "state_reason": job.reason, "hold": job.hold.is_some(), "nice": spec.nice,
        "priority": number::<u32>(job.priority), "requeue": spec.may_requeue(), "restart_cnt": job.attempt,
        "dependency": job.dependency.as_ref().map(ToString::to_string).unwrap_or_default(),
        "exit_code": exit(job.exit), "derived_exit_code": exit(job.derived_exit), "time_limit": minutes(job.time_limit),
        "submit_time": time(job.submitted), "eligible_time": time(job.eligible.or(job.begin)), "deadline": time(spec.deadline),
        "start_time": time(jobs::start_time(job)), "end_time": time(jobs::end_time(job)),
    });
    let resources = json!({
        "partition": job.partition_list(), "nodes": request::node_list(&job.shares), "features": request.constraint.text, "prefer": request.preferred.text, "contiguous": request.contiguous,
        "batch_host": job.shares.first().map_or("", |share| &share.node), "node_count": number::<u32>(job.node_count()),
        "cpus": number::<u64>(job.resources().cpus), "tasks": number::<u32>(jobs::task_count(job)),
        "cpus_per_task": number::<u64>(chunk.cpus_per_copy()), "tasks_per_node": number::<u32>(chunk.copies_per_node.unwrap_or(0)),
        "memory_per_cpu": number::<u64>(is_per_cpu.then_some(memory)), "memory_per_node": number::<u64>((!is_per_cpu).then_some(memory)),
        "required_nodes": hostlist::sorted(&request.required), "excluded_nodes": hostlist::sorted(&request.excluded),
        "cpus_per_tres": cpus_per_tres, "memory_per_tres": memory_per_tres, "tres_bind": bind, "tres_freq": frequency,
        "tres_per_job": per_job, "tres_per_node": per_node, "tres_per_socket": per_socket, "tres_per_task": per_task,
        "gres_detail": job.shares.iter().map(|share| gres::of_share(share, None)).filter(|held| !held.is_empty()).collect::<Vec<_>>(),
        "tres_req_str": jobs::requested(job, style),
        "tres_alloc_str": job.started.map(|_| jobs::allocated(job, style)).unwrap_or_default(),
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
    let (component, mail) = (spec.component, spec.mail.clone().unwrap_or_default());
    let siblings = jobs::siblings(job, cluster).unwrap_or_default();
    let rest = json!({
        "federation_origin": siblings.origin, "federation_siblings_active": siblings.active,
        "federation_siblings_viable": siblings.viable, "cluster_features": jobs::cluster_features(job),
        "cluster": jobs::site(job, cluster), "admin_comment": spec.admin_comment, "extra": spec.extra, "sluid": sluid(job.id, job.attempt),
        "het_job_id": number::<u64>(component.map_or(0, |own| own.leader.0)),
        "het_job_offset": number::<u32>(component.map_or(0, |own| own.offset)),
        "het_job_id_set": jobs::component_ids(job).unwrap_or_default(),
        "licenses": jobs::licenses(job), "resv_name": spec.reservation.as_deref().unwrap_or_default(), "scheduled_nodes": jobs::planned_nodes(job),
        "suspend_time": time(job.pauses.since), "accrue_time": time(job.eligible),
        "time_minimum": spec.min_time.map_or(number::<u64>(0), minutes),
        "minimum_cpus_per_node": number::<u64>(jobs::min_cpus(job)), "minimum_tmp_disk_per_node": number::<u64>(chunk.shape.tmp_mb),
        "mail_user": mail.address, "mail_type": jobs::mail_types(&mail).split_terminator(',').collect::<Vec<_>>(),
        "cron": spec.recurrence.as_ref().map_or("", |recurrence| &recurrence.text),
        "job_resources": job.started.map_or(json!({}), |_| allocation(job)),
    });
    joined([rest, identity, state, resources, script])
}

fn allocation(job: &Job) -> Value {
    let node = |(index, share): (usize, &request::Share)| {
        json!({
            "index": index, "name": share.node, "cpus": {"count": share.resources.cpus}, "memory": {"allocated": share.resources.memory_mb},
        })
    };
    let nodes: Vec<Value> = job.shares.iter().enumerate().map(node).collect();
    json!({"cpus": job.resources().cpus, "nodes": {"count": nodes.len(), "list": request::node_list(&job.shares), "allocation": nodes}})
}

pub fn step(row @ StepRow { job, step }: &StepRow, cluster: &str, style: &Style) -> Value {
    let (host, pid) = step.spec.client.split_once(':').unwrap_or_default();
    let (total, running) = (request::total(&step.shares), step.pauses.seconds_run(Some(step.started), style.now));
    let (array, task) = job.array_task().map_or((0, u32::MAX - 1), |(array, task)| (array.0, task));
    json!({
        "id": step.key.to_string(), "name": step.spec.name, "cluster": jobs::site(job, cluster), "user": job.spec.owner.user,
        "array": {"job_id": array, "task_id": task}, "sluid": sluid(job.id, job.attempt), "state": [row.state()],
        "partition": job.partition_list(), "nodes": request::node_list(&step.shares), "number_cpus": total.cpus,
        "number_tasks": request::task_count(&step.shares), "tres": {"allocation": style.tres(&total, step.shares.len() as u32)},
        "time": {"running": number::<u64>(running), "start": time(step.started), "limit": minutes(step.spec.time_limit)},
        "srun": {"host": host, "pid": pid.parse().unwrap_or(0)}, "submit_line": step.spec.submit_line,
        "task": {"distribution": row.distribution()},
    })
}
