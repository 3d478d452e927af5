//! `muster manual`.

use std::{os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use muster::manual;

#[rustfmt::skip]
const SUMMARIES: &[(&str, &str)] = &[
    ("sacct", "show the record and usage of jobs and steps, past and present"),
    ("sacctmgr", "show and change accounts, users, QOS and their limits"),
    ("salloc", "run a command or shell in a new allocation"),
    ("sattach", "follow the input and output of a running step"),
    ("sbatch", "submit a script as a job"),
    ("sbcast", "copy a file to the nodes of a job"),
    ("scancel", "cancel or signal jobs and steps"),
    ("scontrol", "show and change jobs, nodes, partitions and reservations"),
    ("scrontab", "list and edit recurring jobs"),
    ("sdiag", "show the scheduler's counts and timings"),
    ("seff", "show how much of its CPUs and memory a job used"),
    ("sh5util", "merge a job's HDF5 profiles and extract tables from them"),
    ("sinfo", "list partitions and nodes"),
    ("sprio", "show what makes up the priority of waiting jobs"),
    ("squeue", "list the jobs and steps in the queue"),
    ("sreport", "report usage by cluster, account, user and job size"),
    ("srun", "run a program as the tasks of a step"),
    ("sshare", "show accounts' shares and usage"),
    ("sstat", "show what running steps have used so far"),
    ("strigger", "run a program when something happens to a job or node"),
    ("pbsdsh", "run a program on each of a PBS job's slots"),
    ("pbsnodes", "show nodes as PBS does, and take them offline"),
    ("qalter", "change the attributes of jobs"),
    ("qdel", "delete jobs"),
    ("qhold", "hold jobs"),
    ("qmgr", "show and change the server's queues, nodes, resources and limits"),
    ("qmove", "move jobs to another queue"),
    ("qrerun", "requeue running jobs"),
    ("qrls", "release held jobs"),
    ("qselect", "list the ids of the jobs that match"),
    ("qsig", "signal, suspend or resume jobs"),
    ("qstat", "show jobs, queues and the server as PBS does"),
    ("qsub", "submit a PBS job"),
    ("tracejob", "show what has happened to a job, and when"),
];

/// Each command writes its own, so there is no second list of their tables, and `sh5util`'s can stay in its program.
pub fn run(own: clap::Command, prefix: &Path) -> Result<()> {
    manual::write(own, prefix)?;
    let client = std::env::current_exe()?;
    let commands = crate::commands().map(|(name, _)| (*name, client.clone()));
    for (name, program) in commands.chain([("sh5util", muster_host::roles::sibling("sh5util")?)]) {
        let summary =
            SUMMARIES.iter().find(|(known, _)| *known == name).map_or("a command of Muster", |(_, text)| text);
        let ended = Command::new(program).arg0(name).arg(manual::REQUEST).arg(prefix).arg(summary).status();
        ensure!(ended.with_context(|| format!("cannot run {name}"))?.success(), "cannot write the manual of {name}");
    }
    Ok(())
}
