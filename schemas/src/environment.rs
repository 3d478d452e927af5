//! The variables by which a job's processes learn where they are.

use std::borrow::Cow;

use itertools::Itertools;

use crate::{
    directory::{self, ClusterDir},
    gres::Asked,
    ids::{StepId, sluid},
    job::{Exit, Job},
    request::{self, Share},
    step::Step,
    text::repeats,
    time::YEAR_SECONDS,
};

/// In a heterogeneous job, this and an offset follow the name of each component's variables.
pub const HET_GROUP: &str = "_HET_GROUP_";

/// Variables that describe one job. A job submitted from inside another must not inherit them.
const JOB_PREFIXES: [&str; 8] = [
    "SLURM_GPU",
    "SLURM_CPU_BIND_",
    "SLURM_MEM_BIND_",
    "SLURM_JOB_",
    "SLURM_ARRAY_",
    "SLURM_MEM_PER_",
    "SLURM_NTASKS",
    "SLURM_STEP",
];
/// `salloc` sets this when its allocation is at another site, and the commands in its shell go there.
pub const WORKING_CLUSTER: &str = "SLURM_WORKING_CLUSTER";
const JOB_NAMES: [&str; 22] = [
    WORKING_CLUSTER,
    "SLURM_CPUS_PER_GPU",
    "SLURM_SHARDS_ON_NODE",
    "SLURM_TRES_BIND",
    "SLURM_THREADS_PER_CORE",
    "SLURM_HET_SIZE",
    "SLURM_JOBID",
    "SLURM_NPROCS",
    "SLURM_NNODES",
    "SLURM_NODELIST",
    "SLURM_TASKS_PER_NODE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_RESTART_COUNT",
    "SLURM_OVERCOMMIT",
    "SLURM_CPUS_ON_NODE",
    "SLURM_GTIDS",
    "SLURM_NODEID",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_TASK_PID",
    "SLURMD_NODENAME",
];

pub fn describes_a_job(name: &[u8]) -> bool {
    name.starts_with(b"SLURM")
        && (JOB_NAMES.iter().any(|known| name == known.as_bytes())
            || name.windows(HET_GROUP.len()).any(|part| part == HET_GROUP.as_bytes())
            || JOB_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes())))
        || crate::mpi::names_a_server(name)
}

/// Variables in the order set; setting one again replaces it.
#[derive(Debug, Default)]
pub struct Variables(pub Vec<(Cow<'static, str>, String)>);

impl Variables {
    pub fn set(&mut self, name: &'static str, value: impl ToString) {
        self.0.retain(|(known, _)| *known != name);
        self.0.push((name.into(), value.to_string()));
    }

    fn add<const N: usize>(&mut self, new: [(&'static str, String); N]) {
        self.0.extend(new.map(|(name, value)| (name.into(), value)));
    }

    fn set_some(&mut self, name: &'static str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.set(name, value);
        }
    }

    fn set_tasks(&mut self, tasks: u32) {
        self.set("SLURM_NTASKS", tasks);
        self.set("SLURM_NPROCS", tasks);
    }

    /// Those that repeat what a job or step has asked for.
    fn set_wishes(&mut self, cpus_per_task: Option<u64>, gres: Option<&Asked>) {
        self.set_some("SLURM_CPUS_PER_TASK", cpus_per_task);
        let per_task = gres.unwrap_or(&Asked::default()).per_task_text(cpus_per_task);
        self.set_some("SLURM_TRES_PER_TASK", Some(per_task).filter(|text| !text.is_empty()));
        gres.into_iter().flat_map(Asked::variables).for_each(|(name, value)| self.set(name, value));
    }

    /// What `salloc` gives its command. Batch scripts and steps get more.
    pub fn of_job(job: &Job, components: &[Job], cluster: &str, dir: &ClusterDir) -> Self {
        let mut all = Self::of_component(job);
        all.set("SLURM_JOB_ID", job.leader());
        all.add([
            ("SLURM_JOBID", job.leader().to_string()),
            ("SLURM_NODELIST", request::node_list(&job.shares)),
            ("SLURM_NNODES", job.shares.len().to_string()),
            ("SLURM_JOB_SLUID", sluid(job.id, job.attempt)),
            ("SLURM_SUBMIT_DIR", job.spec.submit_dir.clone()),
            ("SLURM_SUBMIT_HOST", job.spec.submit_host.clone()),
        ]);
        all.add_cluster(cluster, dir);
        all.set("SLURM_JOB_EXCLUSIVE", job.spec.request.exclusiveness());
        all.set("SLURM_JOB_OVERSUBSCRIBE", job.oversubscription());
        all.set_some("SLURM_PROFILE", job.spec.profiling.series.as_ref().map(crate::config::keys::format_series));
        all.set_some("SLURM_HET_SIZE", job.spec.component.map(|component| component.count));
        for (offset, component) in components.iter().enumerate() {
            let own = Self::of_component(component).0.into_iter();
            all.0.extend(own.map(|(name, value)| (format!("{name}{HET_GROUP}{offset}").into(), value)));
        }
        all
    }

    pub fn add_cluster(&mut self, cluster: &str, dir: &ClusterDir) {
        self.add([
            (directory::VARIABLE, dir.to_string()),
            ("SLURM_CONF", dir.config().display().to_string()),
            ("SLURM_CLUSTER_NAME", cluster.into()),
        ]);
    }

    /// What the site's prolog or epilog is told. `context` names it, as `prolog_slurmd` does.
    pub fn for_site_program(job: &Job, context: &str) -> Self {
        let (spec, mut all) = (&job.spec, Self::of_component(job));
        let wait_status = |exit: Exit| (u32::from(exit.code) << 8 | u32::from(exit.signal)).to_string();
        all.add_owner(job);
        all.set("SLURM_JOB_RESTART_COUNT", job.attempt);
        all.add([
            ("SLURM_SCRIPT_CONTEXT", context.into()),
            ("SLURM_JOBID", job.id.to_string()),
            ("SLURM_NODELIST", request::node_list(&job.shares)),
            ("SLURM_JOB_WORK_DIR", spec.work_dir.clone()),
            ("SLURM_JOB_COMMENT", spec.comment.clone()),
            ("SLURM_JOB_EXTRA", spec.extra.clone()),
            ("SLURM_JOB_CONSTRAINTS", spec.request.constraint.text.clone()),
            ("SLURM_WCKEY", spec.wckey.clone()),
            ("SLURM_UID", job.uid().to_string()),
            ("SLURM_JOB_EXCLUSIVE", spec.request.exclusiveness().into()),
            ("SLURM_JOB_OVERSUBSCRIBE", job.oversubscription().into()),
        ]);
        all.set_some("SLURM_HET_JOB_ID", spec.component.map(|own| own.leader));
        all.set_some("SLURM_HET_JOB_OFFSET", spec.component.map(|own| own.offset));
        if let Some(streams) = spec.batch.as_ref().map(|batch| &batch.streams) {
            all.set("SLURM_JOB_STDIN", job.file(&streams.input));
            all.set("SLURM_JOB_STDOUT", job.file(&streams.output));
            all.set("SLURM_JOB_STDERR", job.file(streams.error.as_ref().unwrap_or(&streams.output)));
        }
        if job.outcome.is_some() {
            all.add([
                ("SLURM_JOB_EXIT_CODE", wait_status(job.exit)),
                ("SLURM_JOB_EXIT_CODE2", job.exit.to_string()),
                ("SLURM_JOB_DERIVED_EC", wait_status(job.derived_exit)),
            ]);
        }
        all
    }

    fn add_owner(&mut self, job: &Job) {
        let (owner, started) = (&job.spec.owner, job.started.unwrap_or_default());
        self.add([
            ("SLURM_JOB_UID", owner.uid.to_string()),
            ("SLURM_JOB_GID", owner.gid.to_string()),
            ("SLURM_JOB_USER", owner.user.to_string()),
            ("SLURM_JOB_GROUP", owner.group.to_string()),
            ("SLURM_JOB_START_TIME", started.seconds().to_string()),
            ("SLURM_JOB_END_TIME", job.deadline().unwrap_or(started.plus_seconds(YEAR_SECONDS)).seconds().to_string()),
        ]);
    }

    fn of_component(job: &Job) -> Self {
        let spec = &job.spec;
        let mut all = Self::default();
        all.add([
            ("SLURM_JOB_ID", job.id.to_string()),
            ("SLURM_JOB_NAME", spec.name.clone()),
            ("SLURM_JOB_PARTITION", job.partition_list()),
            ("SLURM_JOB_QOS", spec.qos.clone()),
            ("SLURM_JOB_NODELIST", request::node_list(&job.shares)),
            ("SLURM_JOB_NUM_NODES", job.shares.len().to_string()),
            ("SLURM_JOB_CPUS_PER_NODE", repeats(job.shares.iter().map(|share| share.usable().resources.cpus))),
            ("SLURM_TASKS_PER_NODE", tasks_per_node(&job.shares)),
        ]);
        all.set_some("SLURM_JOB_RESERVATION", spec.reservation.as_ref());
        all.set_some(
            "SLURM_JOB_LICENSES",
            Some(crate::quota::format_licenses(&spec.request.licenses)).filter(|text| !text.is_empty()),
        );
        all.set_some("SLURM_JOB_DEPENDENCY", Some(&spec.dependency).filter(|text| !text.is_empty()));
        all.set_some("SLURM_JOB_ACCOUNT", Some(&spec.account).filter(|account| !account.is_empty()));
        all.set_some("SLURM_RESTART_COUNT", Some(job.attempt).filter(|count| *count > 0));
        if let [chunk] = &spec.request.chunks[..] {
            if chunk.copies.or(chunk.copies_per_node).is_some() {
                all.set_tasks(request::task_count(&job.shares));
            }
            if spec.request.exclusive && chunk.copies.or(chunk.copies_per_node).is_none() {
                all.set(
                    "SLURM_TASKS_PER_NODE",
                    repeats(job.shares.iter().map(|share| share.usable().resources.cpus / chunk.cpus_per_copy())),
                );
            }
            all.set_some("SLURM_THREADS_PER_CORE", Some(chunk.shape.threads_per_core).filter(|most| *most > 0));
            all.set_some("SLURM_NTASKS_PER_NODE", chunk.copies_per_node);
            all.set_some("SLURM_NTASKS_PER_SOCKET", Some(chunk.shape.copies_per_socket).filter(|most| *most > 0));
            all.set_some("SLURM_NTASKS_PER_CORE", Some(chunk.shape.copies_per_core).filter(|most| *most > 0));
            all.set_wishes(spec.cpus_per_task_given.then(|| chunk.cpus_per_copy()), spec.gres.as_deref());
            match (chunk.per_node.memory_mb, chunk.each.memory_mb) {
                (0, 0) => {}
                _ if spec.gres.as_ref().is_some_and(|asked| asked.memory_per_gpu_mb > 0) => {}
                (0, each) => all.set("SLURM_MEM_PER_CPU", each / chunk.cpus_per_copy()),
                (per_node, _) => all.set("SLURM_MEM_PER_NODE", per_node),
            }
            all.set_some("SLURM_OVERCOMMIT", (chunk.each.cpus == 0).then_some(1));
        }
        if let Some(((array, task), whole)) = job.array_task().zip(spec.array.as_ref()) {
            all.set("SLURM_ARRAY_JOB_ID", array);
            all.set("SLURM_ARRAY_TASK_ID", task);
            all.set("SLURM_ARRAY_TASK_COUNT", whole.tasks.len());
            all.set_some("SLURM_ARRAY_TASK_MIN", whole.tasks.first());
            all.set_some("SLURM_ARRAY_TASK_MAX", whole.tasks.last());
            all.set("SLURM_ARRAY_TASK_STEP", whole.tasks.stride());
        }
        all
    }

    /// Adds what the tasks of `step` on its `index`-th node share.
    pub fn add_step(&mut self, job: &Job, step: &Step, index: usize, ranks: &[u32]) {
        let (share, world) = (&step.shares[index], step.spec.world.as_ref());
        let shares = world.map_or(&step.shares, |world| &world.shares);
        self.add_owner(job);
        self.add([
            ("SLURMD_NODENAME", share.node.to_string()),
            ("SLURM_TOPOLOGY_ADDR", share.node.to_string()),
            ("SLURM_TOPOLOGY_ADDR_PATTERN", "node".into()),
            ("SLURM_NODEID", (world.map_or(0, |world| world.first_node) + index as u32).to_string()),
            ("SLURM_CPUS_ON_NODE", share.usable().resources.cpus.to_string()),
            ("SLURM_GTIDS", ranks.iter().join(",")),
        ]);
        let StepId::Number(number) = step.key.step else {
            self.add(
                [("ENVIRONMENT", "BATCH"), ("SLURM_STEP_ID", "-5"), ("SLURM_STEPID", "-5")]
                    .map(|(name, value)| (name, value.into())),
            );
            self.set("HOSTNAME", &share.node);
            return;
        };
        let tasks = request::task_count(shares);
        if !step.spec.keeps_job_variables {
            self.set_tasks(tasks);
            self.set("SLURM_NNODES", shares.len());
            self.set("SLURM_TASKS_PER_NODE", tasks_per_node(shares));
        }
        if world.is_some() {
            self.set("SLURM_JOB_NUM_NODES", shares.len());
            self.set("SLURM_JOB_NODELIST", request::node_list(shares));
            self.set("SLURM_NODELIST", request::node_list(shares));
        }
        self.set_wishes(step.spec.request.cpus_per_task.map(u64::from), step.spec.request.gres.as_deref());
        let launcher = step.spec.launch_address.unwrap_or(std::net::Ipv4Addr::LOCALHOST.into());
        self.add([
            ("SLURM_STEP_ID", number.to_string()),
            ("SLURM_STEPID", number.to_string()),
            ("SLURM_STEP_NODELIST", request::node_list(shares)),
            ("SLURM_STEP_NUM_NODES", shares.len().to_string()),
            ("SLURM_STEP_NUM_TASKS", tasks.to_string()),
            ("SLURM_STEP_TASKS_PER_NODE", tasks_per_node(shares)),
            ("SLURM_SRUN_COMM_HOST", launcher.to_string()),
            ("SLURM_LAUNCH_NODE_IPADDR", launcher.to_string()),
        ]);
    }
}

fn tasks_per_node(shares: &[Share]) -> String {
    repeats(shares.iter().map(|share| share.tasks.into()))
}
