//! The variables by which a job's processes learn where they are.

use itertools::Itertools;

use crate::{
    directory::{self, ClusterDir},
    ids::StepId,
    job::Job,
    request::{self, Share},
    step::Step,
    text::repeats,
};

/// What an unlimited job is told about its end.
const YEAR_SECONDS: u64 = 365 * 86_400;

/// Variables that describe one job. A job submitted from inside another must not inherit them.
const JOB_PREFIXES: [&str; 5] = ["SLURM_JOB_", "SLURM_ARRAY_", "SLURM_MEM_PER_", "SLURM_NTASKS", "SLURM_STEP"];
const JOB_NAMES: [&str; 16] = [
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
            || JOB_PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes())))
}

/// Variables in the order set; setting one again replaces it.
#[derive(Debug, Default)]
pub struct Variables(pub Vec<(&'static str, String)>);

impl Variables {
    pub fn set(&mut self, name: &'static str, value: impl ToString) {
        self.0.retain(|(known, _)| *known != name);
        self.0.push((name, value.to_string()));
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

    fn set_cpus_per_task(&mut self, cpus: u64) {
        self.set("SLURM_CPUS_PER_TASK", cpus);
        self.set("SLURM_TRES_PER_TASK", format_args!("cpu={cpus}"));
    }

    /// What `salloc` gives its command. Batch scripts and steps get more.
    pub fn of_job(job: &Job, cluster: &str, dir: &ClusterDir) -> Self {
        let spec = &job.spec;
        let nodes = request::node_list(&job.shares);
        let mut all = Self(vec![
            (directory::VARIABLE, dir.to_string()),
            ("SLURM_CONF", dir.config().display().to_string()),
            ("SLURM_CLUSTER_NAME", cluster.into()),
            ("SLURM_JOB_ID", job.id.to_string()),
            ("SLURM_JOBID", job.id.to_string()),
            ("SLURM_JOB_NAME", spec.name.clone()),
            ("SLURM_JOB_PARTITION", job.partition_list()),
            ("SLURM_JOB_QOS", "normal".into()),
            ("SLURM_JOB_NODELIST", nodes.clone()),
            ("SLURM_NODELIST", nodes),
            ("SLURM_JOB_NUM_NODES", job.shares.len().to_string()),
            ("SLURM_NNODES", job.shares.len().to_string()),
            ("SLURM_JOB_CPUS_PER_NODE", repeats(job.shares.iter().map(|share| share.resources.cpus))),
            ("SLURM_TASKS_PER_NODE", tasks_per_node(&job.shares)),
            ("SLURM_SUBMIT_DIR", spec.submit_dir.clone()),
            ("SLURM_SUBMIT_HOST", spec.submit_host.clone()),
        ]);
        all.set_some("SLURM_JOB_ACCOUNT", Some(&spec.account).filter(|account| !account.is_empty()));
        all.set_some("SLURM_RESTART_COUNT", Some(job.attempt).filter(|count| *count > 0));
        if let [chunk] = &spec.request.chunks[..] {
            if chunk.copies.or(chunk.copies_per_node).is_some() {
                all.set_tasks(request::task_count(&job.shares));
            }
            if spec.request.exclusive && chunk.copies.or(chunk.copies_per_node).is_none() {
                all.set(
                    "SLURM_TASKS_PER_NODE",
                    repeats(job.shares.iter().map(|share| share.resources.cpus / chunk.cpus_per_copy())),
                );
            }
            all.set_some("SLURM_NTASKS_PER_NODE", chunk.copies_per_node);
            if spec.cpus_per_task_given {
                all.set_cpus_per_task(chunk.cpus_per_copy());
            }
            match (chunk.per_node.memory_mb, chunk.each.memory_mb) {
                (0, 0) => {}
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
        let (owner, share) = (&job.spec.owner, &step.shares[index]);
        let started = job.started.unwrap_or_default();
        self.0.extend([
            ("SLURM_JOB_UID", owner.uid.to_string()),
            ("SLURM_JOB_GID", owner.gid.to_string()),
            ("SLURM_JOB_USER", owner.user.to_string()),
            ("SLURM_JOB_GROUP", owner.group.to_string()),
            ("SLURM_JOB_START_TIME", started.seconds().to_string()),
            ("SLURM_JOB_END_TIME", job.deadline().unwrap_or(started.plus_seconds(YEAR_SECONDS)).seconds().to_string()),
            ("SLURMD_NODENAME", share.node.to_string()),
            ("SLURM_TOPOLOGY_ADDR", share.node.to_string()),
            ("SLURM_TOPOLOGY_ADDR_PATTERN", "node".into()),
            ("SLURM_NODEID", index.to_string()),
            ("SLURM_CPUS_ON_NODE", share.resources.cpus.to_string()),
            ("SLURM_GTIDS", ranks.iter().join(",")),
        ]);
        let StepId::Number(number) = step.key.step else {
            self.set("ENVIRONMENT", "BATCH");
            self.set("HOSTNAME", &share.node);
            return;
        };
        let tasks = request::task_count(&step.shares);
        if !step.spec.keeps_job_variables {
            self.set_tasks(tasks);
            self.set("SLURM_NNODES", step.shares.len());
            self.set("SLURM_TASKS_PER_NODE", tasks_per_node(&step.shares));
        }
        if let Some(cpus) = step.spec.request.cpus_per_task {
            self.set_cpus_per_task(cpus.into());
        }
        self.0.extend([
            ("SLURM_STEP_ID", number.to_string()),
            ("SLURM_STEPID", number.to_string()),
            ("SLURM_STEP_NODELIST", request::node_list(&step.shares)),
            ("SLURM_STEP_NUM_NODES", step.shares.len().to_string()),
            ("SLURM_STEP_NUM_TASKS", tasks.to_string()),
            ("SLURM_STEP_TASKS_PER_NODE", tasks_per_node(&step.shares)),
            ("SLURM_SRUN_COMM_HOST", "127.0.0.1".into()),
            ("SLURM_LAUNCH_NODE_IPADDR", "127.0.0.1".into()),
        ]);
    }
}

fn tasks_per_node(shares: &[Share]) -> String {
    repeats(shares.iter().map(|share| share.tasks.into()))
}
