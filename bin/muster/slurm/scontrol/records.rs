//! The `Key=Value` lines of each kind of record, in Slurm's order.

use std::collections::HashSet;

use itertools::Itertools;
use muster_schemas::{
    SLURM_VERSION,
    config::{Memory, PartitionConfig},
    job::Job,
    node::NodeView,
    request,
    resources::Resources,
    step::Distribution,
    text::{duration, hostlist},
};

use crate::slurm::fields::{Style, jobs, nodes, or_null, steps::StepRow};

pub fn job(job: &Job, with_details: bool, style: &Style) -> Vec<String> {
    let (spec, owner, request, chunk) = (&job.spec, &job.spec.owner, &job.spec.request, jobs::chunk(job));
    let time = |time| style.time_or(time, "Unknown");
    let throttle = job.throttle().map(|most| format!(" ArrayTaskThrottle={most}")).unwrap_or_default();
    let array =
        jobs::array_tasks(job).map(|tasks| format!(" ArrayJobId={} ArrayTaskId={tasks}{throttle}", job.family()));
    let nodes = match chunk.nodes {
        Some(range) if job.shares.is_empty() => format!("{}-{}", range.min, range.max),
        _ => job.node_count().to_string(),
    };
    let (memory, is_per_cpu) = jobs::min_memory(job);
    let mut lines = vec![
        format!("JobId={}{} JobName={}", job.id, array.unwrap_or_default(), spec.name),
        format!("UserId={}({}) GroupId={}({}) MCS_label=N/A", owner.user, owner.uid, owner.group, owner.gid),
        format!("Priority={} Nice={} Account={} QOS=normal", job.priority(), spec.nice, or_null(&spec.account)),
        format!("JobState={} Reason={} Dependency={}", job.state.name(), job.reason, jobs::dependency(job)),
        format!(
            "Requeue={} Restarts={} BatchFlag={} Reboot=0 ExitCode={}",
            u8::from(!spec.no_requeue),
            job.attempt,
            u8::from(spec.batch.is_some()),
            job.exit
        ),
    ];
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
        "SuspendTime=None SecsPreSuspend=0".into(),
        format!("Partition={} AllocNode:Sid={}:0", job.partition_list(), spec.submit_host),
        format!(
            "ReqNodeList={} ExcNodeList={}",
            or_null(&hostlist::sorted(&request.required)),
            or_null(&hostlist::sorted(&request.excluded))
        ),
        format!("NodeList={}", request::node_list(&job.shares)),
    ]);
    lines.extend(job.shares.first().map(|share| format!("BatchHost={}", share.node)));
    lines.extend([
        format!(
            "NumNodes={nodes} NumCPUs={} NumTasks={} CPUs/Task={} ReqB:S:C:T=0:{}",
            job.resources().cpus,
            jobs::task_count(job),
            chunk.cpus_per_copy(),
            jobs::topology(job).replacen('*', "0", usize::from(chunk.shape.sockets == 0))
        ),
        format!("ReqTRES={}", jobs::billed(&request.minimum(), request.min_nodes(), style)),
        format!(
            "AllocTRES={}",
            or_null(&job.started.map(|_| jobs::billed(&job.resources(), job.node_count(), style)).unwrap_or_default())
        ),
        format!("Socks/Node=* NtasksPerN:B:S:C={}:0:*:* CoreSpec=*", chunk.copies_per_node.unwrap_or(0)),
    ]);
    let shares = job.shares.iter().filter(|_| with_details);
    lines.extend(shares.map(|share| {
        format!("  Nodes={} CPU_IDs={} Mem={} GRES=", share.node, share.cpu_ids, share.resources.memory_mb)
    }));
    lines.extend([
        format!(
            "MinCPUsNode={} MinMemory{}={} MinTmpDiskNode={}",
            jobs::min_cpus(job),
            if is_per_cpu { "CPU" } else { "Node" },
            style.megabytes(memory),
            style.megabytes(chunk.shape.tmp_mb)
        ),
        format!("Features={} DelayBoot=00:00:00", or_null(&request.constraint())),
        format!(
            "OverSubscribe=NO Exclusive={} Contiguous=0 Licenses=(null) LicensesAlloc=(null) Network=(null)",
            if request.exclusive { "NODE" } else { "NO" }
        ),
        format!("Command={}", jobs::command(job)),
        format!("SubmitLine={}", spec.submit_line),
        format!("WorkDir={}", spec.work_dir),
    ]);
    let remarks = [("SystemComment", jobs::system_comment(job)), ("Comment", &spec.comment), ("WCKey", &spec.wckey)];
    lines.extend(remarks.iter().filter(|(_, text)| !text.is_empty()).map(|(key, text)| format!("{key}={text}")));
    if spec.batch.is_some() {
        lines.extend([
            format!("StdErr={}", jobs::file(job, |streams| streams.error.as_ref())),
            format!("StdIn={}", jobs::file(job, |streams| Some(&streams.input))),
            format!("StdOut={}", jobs::file(job, |streams| Some(&streams.output))),
        ]);
    }
    lines.extend(spec.cpus_per_task_given.then(|| format!("TresPerTask=cpu={}", chunk.cpus_per_copy())));
    lines
}

pub fn step(row: &StepRow, style: &Style) -> Vec<String> {
    let StepRow { job, step } = row;
    let (resources, limit) = (request::total(&step.shares), duration::limit(step.spec.time_limit, duration::long));
    let distribution = match step.spec.distribution {
        Distribution::Block => "Block",
        Distribution::Plane(1) => "Cyclic",
        Distribution::Plane(_) => "Plane",
    };
    vec![
        format!("StepId={} UserId={} StartTime={} TimeLimit={limit}", row.id(), job.uid(), style.time(step.started)),
        format!("State=RUNNING Partition={} NodeList={}", job.partition_list(), request::node_list(&step.shares)),
        format!(
            "Nodes={} CPUs={} Tasks={} Name={} Network=(null)",
            step.shares.len(),
            resources.cpus,
            request::task_count(&step.shares),
            step.spec.name
        ),
        format!("TRES={}", style.tres(&resources, step.shares.len() as u32)),
        "ResvPorts=(null)".into(),
        format!("CPUFreqReq=Default Dist={distribution}"),
        format!("SrunHost:Pid={}", if step.spec.client.is_empty() { "(null):0" } else { &step.spec.client }),
    ]
}

pub fn node(node: &NodeView, partitions: &[PartitionConfig], style: &Style) -> Vec<String> {
    let NodeView { config, status, allocated, load } = node;
    let (Resources { cpus, memory_mb, .. }, machine) =
        (&config.resources, status.inventory.clone().unwrap_or_default());
    let (cpu_load, free_memory) = load
        .map_or(("N/A".into(), "N/A".into()), |load| (format!("{:.2}", load.cpus), load.free_memory_mb.to_string()));
    let features = or_null(&config.labels.join(","));
    let member_of =
        partitions.iter().filter(|partition| partition.nodes.contains(&config.name)).map(|partition| &partition.name);
    let time = |time| style.time_or(status.inventory.as_ref().and(Some(time)), "None");
    let used =
        (allocated.cpus > 0).then(|| format!("cpu={},mem={}", allocated.cpus, style.megabytes(allocated.memory_mb)));
    let mut lines = vec![
        format!("NodeName={} Arch={} CoresPerSocket={} ", config.name, machine.architecture, config.cores_per_socket),
        format!("CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus} CPULoad={cpu_load}", allocated.cpus),
        format!("AvailableFeatures={features}"),
        format!("ActiveFeatures={features}"),
        "Gres=(null)".into(),
        format!("NodeAddr=127.0.0.1 NodeHostName={} Version={SLURM_VERSION}", machine.host),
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
        format!("CfgTRES=cpu={cpus},mem={},billing={cpus}", style.megabytes(*memory_mb)),
        format!("AllocTRES={}", used.unwrap_or_default()),
    ];
    let signature =
        status.drain.as_ref().map(|drain| format!(" [{}@{}]", drain.user, style.time(drain.since))).unwrap_or_default();
    lines.extend(nodes::reason(node).map(|reason| format!("Reason={reason}{signature}")));
    lines
}

pub fn partition(partition: &PartitionConfig, nodes: &[NodeView], style: &Style) -> Vec<String> {
    let members: HashSet<_> = partition.nodes.iter().collect();
    let total: Resources =
        nodes.iter().filter(|node| members.contains(&node.config.name)).map(|node| &node.config.resources).sum();
    let limit = |limit| duration::limit(limit, duration::long);
    let memory = match partition.default_memory {
        Some(Memory::PerCpu(amount)) => format!("DefMemPerCPU={amount}"),
        Some(Memory::PerNode(amount)) => format!("DefMemPerNode={amount}"),
        None => "DefMemPerNode=UNLIMITED".into(),
    };
    let max_nodes = partition.max_nodes.map_or("UNLIMITED".into(), |most| most.to_string());
    vec![
        format!("PartitionName={}", partition.name),
        format!("AllowGroups={} AllowAccounts=ALL AllowQos=ALL", nodes::groups(partition, "ALL")),
        format!("AllocNodes=ALL Default={} QoS=N/A", if partition.is_default { "YES" } else { "NO" }),
        format!(
            "DefaultTime={} DisableRootJobs=NO Exclusive=NO GraceTime=0 Hidden=NO",
            partition.default_time.map_or("NONE".into(), limit)
        ),
        format!(
            "MaxNodes={max_nodes} MaxTime={} MinNodes={} LLN=NO MaxCPUsPerNode=UNLIMITED MaxCPUsPerSocket=UNLIMITED",
            limit(partition.max_time),
            partition.min_nodes
        ),
        format!("Nodes={}", or_null(&hostlist::sorted(&partition.nodes))),
        format!(
            "PriorityJobFactor=1 PriorityTier=1 RootOnly={} ReqResv=NO OverSubscribe=NO",
            if partition.access.root_only { "YES" } else { "NO" }
        ),
        "OverTimeLimit=NONE PreemptMode=OFF".into(),
        format!(
            "State={} TotalCPUs={} TotalNodes={} SelectTypeParameters=NONE",
            partition.state.name(),
            total.cpus,
            members.len()
        ),
        "JobDefaults=(null)".into(),
        format!("{memory} MaxMemPerNode=UNLIMITED"),
        format!("TRES={}", jobs::billed(&total, members.len() as u32, style)),
    ]
}
