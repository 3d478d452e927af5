//! Turns a launch order into what the keeper needs: variables, files, limits and CPUs.

use std::{
    collections::{HashMap, HashSet},
    ffi::CString,
    os::unix::ffi::OsStringExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use itertools::Itertools;
use muster_host::{errands, gpus::Holders};
use muster_schemas::{
    codec,
    directory::ClusterDir,
    environment::{Variables, describes_a_job},
    gres::Device,
    ids::{Digest, Name, StepId, Uid},
    job::{Job, Owner},
    local::Brief,
    mpi::launcher_variables,
    orders::Launch,
    pbs,
    step::{Context, Stream, Streams},
    text::{pattern, repeats, size::MIB},
};

use nix::unistd;

use crate::{
    binding::{Binder, set_of},
    clocks,
    devices::Grant,
    mpi::{self, Offers},
    protocol::{Endpoint, PartPlan, TaskPlan},
    scripts::Scripts,
};

const GROUPS_CACHE_LIFE: Duration = Duration::from_secs(60);

pub struct Preparer {
    pub dir: ClusterDir,
    pub node: Name,
    pub scripts: Scripts,
    pub holders: Holders,
    pub guards_devices: bool,
    /// The kernel's numbers for the CPUs that the node may use, by socket and core.
    pub machine_cpus: Vec<u32>,
    pub groups: HashMap<(Uid, u32), (Vec<u32>, Instant)>,
    pub mpi: Offers,
}

impl Preparer {
    /// The keeper ignores a repeat, which must then change nothing else.
    pub fn prepare(&mut self, launch: Launch, is_repeat: bool) -> Result<PartPlan> {
        let (job, step, mut spooled) = (&*launch.job.0.on_hosts(), &launch.step, Vec::new());
        let index = step
            .shares
            .iter()
            .position(|share| share.node == self.node)
            .context("the step has no share of this node")?;
        let (share, ranks) = (&step.shares[index], step.ranks().swap_remove(index));
        let (context, mut variables, owner) = match step.key.step {
            site @ (StepId::Prolog | StepId::Epilog) => {
                let mut variables = Variables::for_site_program(job, &format!("{site}_slurmd"));
                variables.add_cluster(&launch.cluster, &self.dir);
                variables.set("SLURMD_NODENAME", &self.node);
                variables.set("PATH", errands::search_path(&self.dir));
                let (uid, gid) = (Uid(unistd::geteuid().as_raw()), unistd::getegid().as_raw());
                (Context::default(), variables, &Owner { uid, gid, ..Owner::default() })
            }
            _ => {
                let context: Context = codec::decode(&launch.context).context("cannot read the job's environment")?;
                let mut variables = Variables::of_job(job, &launch.components.0, &launch.cluster, &self.dir);
                variables.add_step(job, step, index, &ranks);
                let inherited = |name: &str| {
                    let mut entries = context.environment.split(|byte| *byte == 0);
                    let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
                    value.map(|value| String::from_utf8_lossy(value).into_owned())
                };
                if let Some(directory) = step.spec.library_directory.clone() {
                    variables
                        .set("LD_LIBRARY_PATH", [directory].into_iter().chain(inherited("LD_LIBRARY_PATH")).join(":"));
                }
                launcher_variables(inherited).into_iter().for_each(|(name, value)| variables.set(name, value));
                if job.spec.pbs.is_some() {
                    pbs::variables(&launch.job.0, &launch.cluster)
                        .into_iter()
                        .for_each(|(name, value)| variables.set(name, value));
                    let hosts = pbs::node_file(&launch.job.0);
                    if step.key.step == StepId::Batch {
                        // Open MPI takes this for a launch by `srun`, and will not run a program alone.
                        variables.0.retain(|(name, _)| name != "SLURM_STEP_ID");
                    }
                    // Each `mpirun` takes its slots from this, and must find those of the node file.
                    let slots = hosts.lines().counts();
                    let slots = job.shares.iter().map(|share| slots.get(&*share.node).copied().unwrap_or(0) as u64);
                    variables.set("SLURM_TASKS_PER_NODE", repeats(slots));
                    let name = spooled.push_mut(Scripts::name(&job.spec.owner, Digest::of(hosts.as_bytes())));
                    let path = self
                        .scripts
                        .provide(name, &job.spec.owner, hosts.as_bytes())
                        .context("cannot write the node file")?;
                    variables.set("PBS_NODEFILE", path.display());
                    let name = spooled.push_mut(format!("tmp-{}-{}", job.id, job.attempt));
                    variables.set(
                        "TMPDIR",
                        self.scripts.provide_directory(name, &job.spec.owner).context("cannot make TMPDIR")?.display(),
                    );
                }
                context.umask.into_iter().for_each(|mask| variables.set("SLURM_UMASK", format_args!("{mask:04o}")));
                (context, variables, &job.spec.owner)
            }
        };
        if mpi::needs_own_directory(&self.dir, job, step, index) {
            let name = spooled.push_mut(format!("mpi-{}-{}", job.id, job.attempt));
            let path = self.scripts.provide_directory(name, owner).context("cannot make a directory for MPI")?;
            mpi::DIRECTORY_VARIABLES.into_iter().for_each(|name| variables.set(name, path.display()));
        }
        let mpi = self.mpi.make(&self.dir, step, index, &mut variables)?;
        let grant = Grant::new(&launch.devices, step, share, self.guards_devices && launch.limit_devices);
        grant.add_variables(job.shares.iter().find(|share| share.node == self.node), &mut variables);
        let of_pbs = job.spec.pbs.iter().filter(|_| step.key.step.is_users()).flat_map(|own| own.process_limits());
        let is_passed_on = |(limit, _): &(u32, u64)| {
            context.limits_are_chosen || launch.propagated.as_ref().is_none_or(|some| some.contains(limit))
        };

        let (command, work_dir, streams) = match job.spec.batch.as_ref().zip(launch.script) {
            Some((batch, text)) if text.is_empty() => (batch.arguments.clone(), &job.spec.work_dir, &batch.streams),
            Some((batch, text)) => {
                let name = spooled.push_mut(Scripts::name(owner, batch.script));
                let path = self.scripts.provide(name, owner, &text).context("cannot write the script to the spool")?;
                let command =
                    [path.into_os_string().into_vec().into()].into_iter().chain(batch.arguments.iter().cloned());
                (command.collect(), &job.spec.work_dir, &batch.streams)
            }
            None => (step.spec.command.clone(), &step.spec.work_dir, &step.spec.streams),
        };

        // A node that is declared with another size than the machine's has no CPUs of its own.
        let is_real = launch.node_cpus as usize == self.machine_cpus.len();
        let own_cpus: Option<Vec<u32>> =
            share.cpu_ids.iter().map(|id| self.machine_cpus.get(id as usize).copied()).collect();
        let own_cpus = own_cpus.filter(|_| is_real);
        let step_cpus = own_cpus.as_deref().unwrap_or(&self.machine_cpus);
        let binder = Binder::new(&step.spec.binding, step_cpus, step.cpus_per_task() as usize, &self.node);
        let values =
            pattern::Values { node: &self.node, node_index: index as u32, ..job.pattern_values(step.key.step) };
        let mut files = Files { streams, work_dir, values, truncated: HashSet::new() };
        let mut tasks = Vec::new();
        for (local, rank) in ranks.into_iter().enumerate() {
            let (bound, (visibility, gpu_report)) = (binder.bind(rank, local)?, grant.of_task(local));
            let command = step.spec.command_of(rank);
            anyhow::ensure!(
                command.is_some() || step.spec.programs.is_empty(),
                "No executable program specified for task {rank}"
            );
            let numbers = job.spec.pbs.as_ref().map(|_| {
                format!("PBS_NODENUM={rank}\0PBS_TASKNUM={}\0", rank + 1 + u32::from(step.key.step != StepId::Batch))
            });
            tasks.push(TaskPlan {
                rank,
                command,
                environment: format!(
                    "SLURM_PROCID={rank}\0SLURM_LOCALID={local}\0{visibility}{}{}",
                    bound.variables,
                    numbers.unwrap_or_default()
                )
                .into(),
                streams: files.endpoints(rank),
                terminal: streams.terminal.filter(|_| rank == 0),
                cpus: bound.cpus,
                memory_nodes: bound.memory_nodes,
                greeting: bound.report + &gpu_report,
            });
        }

        let limit = |megabytes: u64| (launch.limit_memory && megabytes > 0).then_some(megabytes.saturating_mul(MIB));
        let job_memory_bytes = limit(job_memory_mb(job, &self.node));
        let step_memory_bytes = limit(share.resources.memory_mb).filter(|bytes| Some(*bytes) != job_memory_bytes);
        let notices = (step.key.step == StepId::Batch).then(|| match &tasks[0].streams {
            [_, output, Endpoint::Output] => output.clone(),
            [.., error] => error.clone(),
        });
        let gpus = grant.held();
        if grant.has_gpus() && !is_repeat {
            tasks[0].greeting += &clocks::hold(&self.holders, step.key, &gpus, launch.gpu_frequency.as_ref());
        }
        Ok(PartPlan {
            key: step.key,
            brief: Brief {
                owner: owner.clone(),
                sampling: launch.sampling,
                node_index: index as u32,
                cpus_per_task: step.cpus_per_task(),
                memory_limit_bytes: step_memory_bytes.or(job_memory_bytes),
                spooled,
                gpus,
            },
            command,
            environment: environment(&context.environment, &variables, grant.decides_visibility()),
            denied: grant.denied,
            work_dir: work_dir.clone(),
            umask: context.umask,
            limits: context.limits.iter().copied().filter(is_passed_on).chain(of_pbs).collect(),
            waits_for_children: step.spec.waits_for_children,
            prologs: [&launch.task_prolog, &step.spec.task_prolog].into_iter().flatten().cloned().collect(),
            epilogs: [&step.spec.task_epilog, &launch.task_epilog].into_iter().flatten().cloned().collect(),
            job_memory_bytes,
            is_expendable: launch.limit_memory && job_memory_bytes.is_none(),
            step_memory_bytes,
            cpus: own_cpus.map(set_of),
            groups: self.groups_of(owner),
            notices,
            mpi,
            tasks,
        })
    }

    fn groups_of(&mut self, owner: &Owner) -> Vec<u32> {
        self.groups.retain(|_, (_, since)| since.elapsed() < GROUPS_CACHE_LIFE);
        let look_up = || {
            let name = CString::new(&*owner.user).unwrap_or_default();
            let primary = nix::unistd::User::from_uid(owner.uid.0.into())
                .ok()
                .flatten()
                .map_or(owner.gid.into(), |user| user.gid);
            let groups = nix::unistd::getgrouplist(&name, primary).unwrap_or_default();
            (groups.into_iter().map(u32::from).collect(), Instant::now())
        };
        self.groups.entry((owner.uid, owner.gid)).or_insert_with(look_up).0.clone()
    }
}

fn job_memory_mb(job: &Job, node: &Name) -> u64 {
    job.shares.iter().find(|share| share.node == *node).map_or(0, |share| share.resources.memory_mb)
}

/// The submitter's variables, less those of any other job, and then this one's.
fn environment(inherited: &[u8], variables: &Variables, hides_gpus: bool) -> Bytes {
    let mut all = Vec::with_capacity(inherited.len() + 2048);
    let mut has_tmpdir = variables.0.iter().any(|(name, _)| name == "TMPDIR");
    for entry in inherited.split(|byte| *byte == 0).filter(|entry| !entry.is_empty()) {
        let name = entry.split(|byte| *byte == b'=').next().unwrap_or_default();
        has_tmpdir |= name == b"TMPDIR";
        let is_anothers = describes_a_job(name) || (hides_gpus && Device::is_visibility_variable(name));
        if !is_anothers
            && name != b"PBS_NODENUM"
            && name != b"PBS_TASKNUM"
            && variables.0.iter().all(|(ours, _)| ours.as_bytes() != name)
        {
            all.extend_from_slice(entry);
            all.push(0);
        }
    }
    let tmpdir = (!has_tmpdir).then_some(("TMPDIR", "/tmp"));
    for (name, value) in variables.0.iter().map(|(name, value)| (&**name, value.as_str())).chain(tmpdir) {
        [name, "=", value.split('\0').next().unwrap_or_default(), "\0"]
            .iter()
            .for_each(|part| all.extend_from_slice(part.as_bytes()));
    }
    all.into()
}

struct Files<'a> {
    streams: &'a Streams,
    work_dir: &'a str,
    values: pattern::Values<'a>,
    /// A file that several tasks write is emptied by the first.
    truncated: HashSet<String>,
}

impl Files<'_> {
    fn endpoints(&mut self, rank: u32) -> [Endpoint; 3] {
        let Streams { input, output, error, append, .. } = self.streams;
        let append = *append == Some(true);
        let error = match error.as_ref().unwrap_or(output) {
            same @ Stream::File(_) if same == output => Endpoint::Output,
            other => self.endpoint(other, rank, !append),
        };
        [self.endpoint(input, rank, false), self.endpoint(output, rank, !append), error]
    }

    fn endpoint(&mut self, stream: &Stream, rank: u32, truncate: bool) -> Endpoint {
        match stream {
            Stream::Client => Endpoint::Client,
            Stream::ClientForTask(task) if *task == rank => Endpoint::Client,
            Stream::Null | Stream::ClientForTask(_) => Endpoint::Null,
            Stream::File(name) => {
                let name = pattern::expand(name, pattern::Values { task: rank, ..self.values });
                let path = Path::new(self.work_dir).join(name).to_string_lossy().into_owned();
                Endpoint::File { truncate: truncate && self.truncated.insert(path.clone()), path }
            }
        }
    }
}
