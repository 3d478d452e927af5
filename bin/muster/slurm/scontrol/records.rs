//! The `Key=Value` lines of each kind of record, in Slurm's order.

use itertools::Itertools;
use muster_schemas::{
    SLURM_VERSION,
    config::{Memory, PartitionConfig},
    ids::{Name, sluid},
    job::Job,
    node::NodeView,
    request,
    resources::Resources,
    text::{duration, hostlist},
};

use crate::slurm::fields::{Style, gres, jobs, nodes, or_null, steps::StepRow};

fn set_only(pairs: impl IntoIterator<Item = (&'static str, impl AsRef<str>)>) -> impl Iterator<Item = String> {
    pairs
        .into_iter()
        .filter(|(_, text)| !text.as_ref().is_empty())
        .map(|(key, text)| format!("{key}={}", text.as_ref()))
}

/// With `nodes`, it has the details.
pub fn job(job: &Job, nodes: Option<&[NodeView]>, style: &Style) -> Vec<String> {
    let (with_details, config_of) =
        (nodes.is_some(), |name| Some(&nodes?.iter().find(|node| node.config.name == name)?.config));
    let (spec, owner, request, chunk) = (&job.spec, &job.spec.owner, &job.spec.request, jobs::chunk(job));
    let time = |time| style.time_or(time, "Unknown");
    let throttle = job.throttle().map(|most| format!(" ArrayTaskThrottle={most}")).unwrap_or_default();
    let array =
        jobs::array_tasks(job).map(|tasks| format!(" ArrayJobId={} ArrayTaskId={tasks}{throttle}", job.family()));
    let component = spec.component.map(|own| format!(" HetJobId={} HetJobOffset={}", own.leader, own.offset));
    let nodes = match chunk.nodes {
        Some(range) if job.shares.is_empty() => format!("{}-{}", range.min, range.max),
        _ => job.node_count().to_string(),
    };
    let (memory, is_per_cpu) = jobs::min_memory(job);
    let mut lines = vec![
        format!("JobId={}{} JobName={}", job.id, array.or(component).unwrap_or_default(), spec.name),
        format!("UserId={}({}) GroupId={}({}) MCS_label=N/A", owner.user, owner.uid, owner.group, owner.gid),
        format!("Priority={} Nice={} Account={} QOS={}", job.priority, spec.nice, or_null(&spec.account), spec.qos),
        format!("JobState={} Reason={} Dependency={}", job.state.name(), job.reason, jobs::dependency(job)),
        format!(
            "Requeue={} Restarts={} BatchFlag={} Reboot=0 ExitCode={}",
            u8::from(spec.may_requeue()),
            job.attempt,
            u8::from(spec.batch.is_some()),
            job.exit
        ),
    ];
    lines.splice(1..1, jobs::component_ids(job).map(|ids| format!("HetJobIdSet={ids}")));
    lines.extend(with_details.then(|| format!("DerivedExitCode={}", job.derived_exit)));
    lines.extend([
        format!(
            "RunTime={} TimeLimit={} TimeMin={}",
            duration::long(job.run_seconds(style.now)),
            duration::limit(job.time_limit, duration::long),
            spec.min_time.map_or("N/A".into(), |least| duration::limit(least, duration::long))
        ),
        format!("SubmitTime={} EligibleTime={}", style.time(job.submitted), time(job.eligible.or(job.begin))),
        format!("AccrueTime={}", time(job.eligible)),
        format!(
            "StartTime={} EndTime={} Deadline={}",
            time(jobs::start_time(job)),
            time(jobs::end_time(job)),
            style.time_or(spec.deadline, "N/A")
        ),
        format!(
            "SuspendTime={} SecsPreSuspend={} LastSchedEval={} Scheduler=Main",
            style.time_or(job.pauses.since, "None"),
            job.pauses.since.map_or(0, |since| job.run_seconds(since)),
            style.time(job.started.unwrap_or(job.submitted))
        ),
        format!("Partition={} AllocNode:Sid={}:{}", job.partition_list(), spec.submit_host, spec.submit_session),
        format!(
            "ReqNodeList={} ExcNodeList={}",
            or_null(&hostlist::sorted(&request.required)),
            or_null(&hostlist::sorted(&request.excluded))
        ),
        format!(
            "NodeList={}{}",
            request::node_list(&job.shares),
            Some(jobs::planned_nodes(job))
                .filter(|nodes| !nodes.is_empty())
                .map(|nodes| format!(" SchedNodeList={nodes}"))
                .unwrap_or_default()
        ),
    ]);
    lines.extend(job.shares.first().map(|share| format!("BatchHost={}", share.node)));
    lines.extend(jobs::siblings(job, &style.cluster).map(|jobs::Siblings { origin, viable, active }| {
        format!("FedOrigin={origin} FedViableSiblings={viable} FedActiveSiblings={active}")
    }));
    lines.extend(set_only([("ClusterFeatures", jobs::cluster_features(job).to_owned())]));
    lines.extend([
        format!(
            "NumNodes={nodes} NumCPUs={} NumTasks={} CPUs/Task={} ReqB:S:C:T=0:{}",
            job.resources().cpus,
            jobs::task_count(job),
            chunk.cpus_per_copy(),
            jobs::topology(job).replacen('*', "0", usize::from(chunk.shape.sockets == 0))
        ),
        format!("ReqTRES={}", jobs::requested(job, style)),
        format!("AllocTRES={}", or_null(&job.started.map(|_| jobs::allocated(job, style)).unwrap_or_default())),
        format!(
            "Socks/Node={} NtasksPerN:B:S:C={}:0:{}:{} CoreSpec=*",
            jobs::or_any(chunk.shape.sockets),
            chunk.copies_per_node.unwrap_or(0),
            jobs::or_any(chunk.shape.copies_per_socket),
            jobs::or_any(chunk.shape.copies_per_core)
        ),
    ]);
    let (shares, held) =
        (job.shares.iter().filter(|_| with_details), muster_schemas::gres::items(&request::total(&job.shares)));
    let held = held.iter().map(|item| format!("{}:{}", item.label(), item.count)).join(",");
    lines.extend(set_only([("JOB_GRES", held)]).filter(|_| with_details));
    lines.extend(shares.map(|share| {
        let held = gres::of_share(share, config_of(share.node.clone()));
        format!("  Nodes={} CPU_IDs={} Mem={} GRES={held}", share.node, share.cpu_ids, share.resources.memory_mb)
    }));
    lines.extend([
        format!(
            "MinCPUsNode={} MinMemory{}={} MinTmpDiskNode={}",
            jobs::min_cpus(job),
            if is_per_cpu { "CPU" } else { "Node" },
            style.megabytes(memory),
            style.megabytes(chunk.shape.tmp_mb)
        ),
        format!("Features={} DelayBoot=00:00:00", or_null(&request.constraint.text)),
    ]);
    lines.extend(spec.reservation.iter().map(|name| format!("Reservation={name}")));
    lines.extend(job.preempted.map(|(since, ..)| format!("PreemptTime={}", style.time(since))));
    lines.extend(
        request.switches.map(|(most, wait)| format!("Switches={most}@{}", duration::long(wait.unwrap_or(0).into()))),
    );
    lines.extend(Some(&request.preferred.text).filter(|text| !text.is_empty()).map(|text| format!("Prefer={text}")));
    lines.extend([
        format!(
            "OverSubscribe={} Exclusive={} Contiguous={} Licenses={} LicensesAlloc={} Network=(null)",
            job.oversubscription(),
            request.exclusiveness(),
            u8::from(request.contiguous),
            or_null(&jobs::licenses(job)),
            or_null(&job.started.map(|_| jobs::licenses(job)).unwrap_or_default())
        ),
        format!("Command={}", jobs::command(job)),
        format!("SubmitLine={}", spec.submit_line),
        format!("WorkDir={}", spec.work_dir),
    ]);
    let remarks = [
        ("AdminComment", &*spec.admin_comment),
        ("SystemComment", jobs::system_comment(job)),
        ("Comment", &spec.comment),
        ("Extra", &spec.extra),
        ("WCKey", &spec.wckey),
    ];
    lines.extend(set_only(remarks));
    if spec.batch.is_some() {
        lines.extend([
            format!("StdErr={}", jobs::file(job, |streams| streams.error.as_ref())),
            format!("StdIn={}", jobs::file(job, |streams| Some(&streams.input))),
            format!("StdOut={}", jobs::file(job, |streams| Some(&streams.output))),
        ]);
    }
    lines.extend(set_only(jobs::wishes(job)));
    lines.extend(spec.mail.iter().map(|mail| {
        format!(
            "MailUser={} MailType={}",
            if mail.address.is_empty() { &*owner.user } else { &mail.address },
            jobs::mail_types(mail)
        )
    }));
    lines.extend(spec.recurrence.iter().map(|recurrence| format!("CronJob=Yes CrontabSpec=\"{}\"", recurrence.text)));
    lines.extend(with_details.then(|| format!("SLUID={}", sluid(job.id, job.attempt))));
    lines
}

pub fn step(row: &StepRow, style: &Style) -> Vec<String> {
    let StepRow { job, step } = row;
    let (resources, limit) = (request::total(&step.shares), duration::limit(step.spec.time_limit, duration::long));
    let distribution = row.distribution();
    let wishes = step.spec.request.gres.as_deref().into_iter().flat_map(|asked| gres::wishes(Some(asked), None));
    [
        format!("StepId={} UserId={} StartTime={} TimeLimit={limit}", row.id(), job.uid(), style.time(step.started)),
        format!(
            "State={} Partition={} NodeList={}",
            row.state(),
            job.partition_list(),
            request::node_list(&step.shares)
        ),
        format!(
            "Nodes={} CPUs={} Tasks={} Name={} Network=(null)",
            step.shares.len(),
            resources.cpus,
            request::task_count(&step.shares),
            step.spec.name
        ),
        format!("TRES={}{}", style.tres(&resources, step.shares.len() as u32), gres::appended(&resources)),
        "ResvPorts=(null)".into(),
        format!("CPUFreqReq=Default Dist={distribution}"),
        format!("SrunHost:Pid={}", if step.spec.client.is_empty() { "(null):0" } else { &step.spec.client }),
    ]
    .into_iter()
    .chain(set_only(wishes.map(|(key, text)| (if key == "TresPerJob" { "TresPerStep" } else { key }, text))))
    .collect()
}

pub fn node(node: &NodeView, partitions: &[PartitionConfig], with_details: bool, style: &Style) -> Vec<String> {
    let NodeView { config, status, allocated, load, .. } = node;
    let (Resources { cpus, memory_mb, .. }, machine) = (config.size(), status.inventory.clone().unwrap_or_default());
    let (cpu_load, free_memory) = load
        .map_or(("N/A".into(), "N/A".into()), |load| (format!("{:.2}", load.cpus), load.free_memory_mb.to_string()));
    let features = or_null(&config.labels.join(","));
    let member_of =
        partitions.iter().filter(|partition| partition.nodes.contains(&config.name)).map(|partition| &partition.name);
    let time = |time| style.time_or(status.inventory.as_ref().and(Some(time)), "None");
    let mut lines = vec![
        format!("NodeName={} Arch={} CoresPerSocket={} ", config.name, machine.architecture, config.cores_per_socket),
        format!("CPUAlloc={} CPUEfctv={} CPUTot={cpus} CPULoad={cpu_load}", allocated.cpus, config.resources.cpus),
        format!("AvailableFeatures={features}"),
        format!("ActiveFeatures={features}"),
        format!("Gres={}", or_null(&gres::configured(config))),
        format!(
            "NodeAddr={} NodeHostName={} Version={SLURM_VERSION}",
            config.shown_address(&machine.host),
            machine.host
        ),
        format!("OS={} ", machine.system),
        format!(
            "RealMemory={memory_mb} AllocMem={} FreeMem={free_memory} Sockets={} Boards=1",
            allocated.memory_mb, config.sockets
        ),
        format!(
            "State={} ThreadsPerCore={} TmpDisk={} Weight={} Owner=N/A MCS_label=N/A",
            nodes::complete_state(node),
            config.threads_per_core,
            config.tmp_mb,
            config.weight
        ),
        format!("Partitions={} ", member_of.format(",")),
        format!("BootTime={} SlurmdStartTime={}", time(machine.booted), time(machine.daemon_started)),
        format!("CfgTRES={}", nodes::configured_tres(&config.resources, style)),
        format!("AllocTRES={}", nodes::allocated_tres(allocated, style)),
    ];
    if with_details {
        let found = config.devices.iter().zip(0..).filter_map(|(gpu, index)| {
            let (uuid, files) = (gpu.uuid.as_ref()?, gpu.files.join(","));
            Some(format!(
                "  GPU={index} Type={} Memory={}M UUID={uuid} File={files} CPU_IDs={}",
                gpu.kind, gpu.memory_mb, gpu.cpus
            ))
        });
        let used = ["GresDrain=N/A".into(), format!("GresUsed={}", or_null(&gres::used(node)))];
        lines.splice(5..5, used.into_iter().chain(found));
    }
    let signature =
        status.drain.as_ref().map(|drain| format!(" [{}@{}]", drain.user, style.time(drain.since))).unwrap_or_default();
    lines.extend(nodes::reason(node).map(|reason| format!("Reason={reason}{signature}")));
    lines.extend(
        status
            .drain
            .as_ref()
            .and_then(|drain| drain.until)
            .map(|until| format!("ResumeAfterTime={}", style.time(until))),
    );
    let reserved = [
        ("CoreSpecCount", config.reserved.cpus / config.cpus_in(muster_schemas::config::Unit::Core)),
        ("MemSpecLimit", config.reserved.memory_mb),
    ];
    lines.extend(reserved.iter().filter(|(_, amount)| *amount > 0).map(|(key, amount)| format!("{key}={amount}")));
    lines.extend(node.reservation.iter().map(|(name, _)| format!("ReservationName={name}")));
    let remarks = [("Comment", &config.comment), ("Extra", &config.extra)];
    lines.extend(set_only(remarks));
    lines
}

pub fn partition(partition: &PartitionConfig, nodes: &[NodeView], style: &Style) -> Vec<String> {
    let (total, access, count) = (nodes::total(partition, nodes), &partition.access, partition.nodes.len());
    let (limit, yes) = (|limit| duration::limit(limit, duration::long), |holds| if holds { "YES" } else { "NO" });
    let most = |most: Option<u32>| most.map_or("UNLIMITED".into(), |most| most.to_string());
    let memory = |key, memory| match memory {
        Some(Memory::PerCpu(amount)) => format!("{key}MemPerCPU={amount}"),
        Some(Memory::PerNode(amount)) => format!("{key}MemPerNode={amount}"),
        None => format!("{key}MemPerNode=UNLIMITED"),
    };
    let admitted = |what, allowed: &[Name], denied: &[Name]| match allowed.is_empty() && !denied.is_empty() {
        true => format!("Deny{what}={}", denied.join(",")),
        false => format!("Allow{what}={}", nodes::listed(allowed, "ALL")),
    };
    let (accounts, qos) = (
        admitted("Accounts", &access.accounts, &access.denied_accounts),
        admitted("Qos", &access.qos, &access.denied_qos),
    );
    let (policy, per_gpu) = (&partition.policy, partition.per_gpu);
    let defaults = [("DefCpuPerGPU", per_gpu.cpus.into()), ("DefMemPerGPU", per_gpu.memory_mb)];
    let defaults =
        defaults.into_iter().filter(|(_, amount)| *amount > 0).map(|(key, amount)| (key, amount.to_string()));
    let alternate = partition.alternate.as_ref().map(|name| format!(" Alternate={name}")).unwrap_or_default();
    let overtime =
        partition.overtime.map_or("NONE".into(), |more| duration::limit(more, |seconds| (seconds / 60).to_string()));
    [
        format!("PartitionName={}", partition.name),
        format!("AllowGroups={} {accounts} {qos}", nodes::listed(&access.groups, "ALL")),
        format!(
            "AllocNodes={}{alternate} Default={} QoS={}",
            nodes::listed(&access.hosts, "ALL"),
            yes(partition.is_default),
            policy.qos.as_deref().unwrap_or("N/A")
        ),
        format!(
            "DefaultTime={} DisableRootJobs={} Exclusive={} GraceTime={} Hidden={}",
            partition.default_time.map_or("NONE".into(), limit),
            yes(access.no_root_jobs),
            nodes::exclusiveness(partition),
            policy.grace_seconds,
            yes(partition.is_hidden)
        ),
        format!(
            "MaxNodes={} MaxTime={} MinNodes={} LLN={} MaxCPUsPerNode={} MaxCPUsPerSocket=UNLIMITED",
            most(partition.max_nodes),
            limit(partition.max_time),
            partition.min_nodes,
            yes(policy.least_loaded),
            most(partition.max_cpus_per_node)
        ),
        format!("Nodes={}", or_null(&hostlist::sorted(&partition.nodes))),
        format!(
            "PriorityJobFactor={} PriorityTier={} RootOnly={} ReqResv={} OverSubscribe={}",
            policy.job_factor,
            policy.tier,
            yes(access.root_only),
            yes(policy.needs_reservation),
            partition.sharing
        ),
        format!("OverTimeLimit={overtime} PreemptMode={}", policy.shown_mode),
        format!(
            "State={} TotalCPUs={} TotalNodes={count} SelectTypeParameters=NONE",
            partition.state.name(),
            total.cpus
        ),
        format!("JobDefaults={}", or_null(&set_only(defaults).join(","))),
        format!("{} {}", memory("Def", partition.default_memory), memory("Max", partition.max_memory)),
        format!("TRES={}", nodes::partition_tres(&total, count, style)),
    ]
    .into_iter()
    .chain(
        (!policy.billing.is_empty())
            .then(|| format!("TRESBillingWeights={}", muster_schemas::config::format_weights(&policy.billing))),
    )
    .collect()
}
