//! `muster up`, `env`, `down`, `restart`, `status`, `invite`, `join`, `revoke`, `hosts`, `check`, `why` and `simulate`.

mod check;
mod down;
mod events;
mod federate;
mod hosts;
mod manual;
mod restart;
mod status;
mod up;
pub mod wait;
mod why;

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use muster::{configure, locate};
use muster_schemas::directory::ClusterDir;

/// A cluster workload manager that runs Slurm's commands.
///
/// DIR holds a cluster's configuration, queue and accounting. Without one, these commands take the
/// cluster of SLURM_CONF, or else /var/lib/muster for root and ~/.local/state/muster for others.
#[derive(Parser)]
#[command(name = "muster", version)]
struct Arguments {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Create the cluster if it is new, start whatever is not running, and return when jobs can run
    Up {
        dir: Option<PathBuf>,
        #[command(flatten)]
        wishes: configure::Wishes,
        /// Let other hosts join, over TLS, at this address of this host (default port: 7622); it is remembered
        #[arg(long, value_name = "ADDRESS[:PORT]")]
        listen: Option<muster_schemas::hosts::Address>,
    },
    /// Print the command with which other hosts join
    Invite(hosts::Inviting),
    /// Make this host part of a cluster, and start its daemons
    Join(hosts::Joining),
    /// Cut hosts off from the cluster
    Revoke {
        #[arg(required_unless_present = "invitations")]
        names: Option<String>,
        /// Withdraw every open invitation
        #[arg(long)]
        invitations: bool,
    },
    /// List the hosts that have joined
    Hosts,
    /// Link this cluster with others, so that they share jobs
    #[command(subcommand)]
    Federate(federate::Verb),
    /// Restart this host's daemons one at a time, as after an upgrade; jobs run on
    Restart {
        dir: Option<PathBuf>,
        /// Only this one, as `muster status` names it
        #[arg(long, value_name = "ROLE")]
        only: Vec<String>,
    },
    /// Print the shell exports that put the cluster's commands on PATH
    Env { dir: Option<PathBuf> },
    /// Stop the cluster; its queue and data are there at the next `up`
    Down {
        dir: Option<PathBuf>,
        /// End the running jobs, instead of refusing
        #[arg(long)]
        cancel: bool,
    },
    /// Show the cluster's health; exit 1 unless all is well
    Status {
        dir: Option<PathBuf>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// List each key of a slurm.conf as honoured, irrelevant or unsupported; exit 1 if any is unsupported
    Check { file: Option<PathBuf> },
    /// Say what a job waits for, or why it ended
    Why { job: muster_schemas::ids::Selector },
    /// Wait for jobs to end, print how each did, and exit as the worst did
    Wait {
        #[arg(value_name = "JOB", required = true, value_parser = wait::job)]
        jobs: Vec<muster_schemas::ids::Selector>,
    },
    /// Print each change of a job's state as it happens
    Events(events::Arguments),
    #[command(flatten)]
    Analytics(crate::analytics::Verb),
    /// Replay a log of jobs through the scheduler in virtual time, and print waits, slowdown and utilisation
    #[command(disable_help_flag = true)]
    Simulate {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<std::ffi::OsString>,
    },
    /// Write every command's man page, and its completion for bash and zsh, into PREFIX/share
    Manual { prefix: PathBuf },
    /// List the names under which this program is a Slurm or PBS command
    Commands,
}

pub fn run() -> Result<u8> {
    let mut out = std::io::stdout();
    match Arguments::parse().verb {
        Verb::Up { dir, mut wishes, listen } => {
            up::run(&new_or_existing(dir.or_else(|| wishes.take_directory()))?, &wishes, listen)?;
        }
        Verb::Invite(inviting) => hosts::invite(inviting)?,
        Verb::Join(mut joining) => hosts::join(&new_or_existing(joining.dir.take())?, joining)?,
        Verb::Revoke { names, invitations } => hosts::revoke(names, invitations)?,
        Verb::Hosts => hosts::list()?,
        Verb::Federate(verb) => federate::run(verb)?,
        Verb::Restart { dir, only } => restart::run(&existing(dir)?, &only)?,
        Verb::Env { dir } => {
            let dir = existing(dir)?;
            let quote = |path: PathBuf| anyhow::Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned());
            writeln!(
                out,
                "export PATH={}:\"$PATH\"\nexport SLURM_CONF={}",
                quote(dir.commands())?,
                quote(dir.config())?
            )?;
        }
        Verb::Down { dir, cancel } => down::run(&existing(dir)?, cancel)?,
        Verb::Status { dir, json } => return status::run(&existing(dir)?, json),
        Verb::Check { file } => {
            return check::run(
                &file.or(std::env::var_os("SLURM_CONF").map(PathBuf::from)).unwrap_or(locate::cluster().config()),
            );
        }
        Verb::Why { job } => why::run(job)?,
        Verb::Wait { jobs } => return wait::run(&jobs),
        Verb::Events(arguments) => events::run(arguments)?,
        Verb::Analytics(verb) => crate::analytics::run(verb)?,
        Verb::Simulate { arguments } => {
            let mut simulator = std::process::Command::new(muster_host::roles::sibling("muster-simulate")?);
            return Err(std::os::unix::process::CommandExt::exec(simulator.args(arguments)))
                .context("cannot run muster-simulate");
        }
        Verb::Manual { prefix } => manual::run(Arguments::command(), &prefix)?,
        Verb::Commands => crate::commands().try_for_each(|(name, _)| writeln!(out, "{name}"))?,
    }
    Ok(0)
}

fn absolute(dir: ClusterDir) -> Result<ClusterDir> {
    let path = dir
        .0
        .canonicalize()
        .or_else(|_| std::path::absolute(&dir.0))
        .with_context(|| format!("cannot use \"{dir}\""))?;
    let is_plain = path.to_str().is_some_and(|text| !text.contains([':', '\n']));
    ensure!(is_plain, "{dir} goes on PATH, so its name must be UTF-8 without a colon or a line break");
    Ok(ClusterDir(path))
}

fn new_or_existing(dir: Option<PathBuf>) -> Result<ClusterDir> {
    // A site that still has Slurm points SLURM_CONF at a directory that is not ours to fill.
    let known = locate::from_environment().filter(|dir| dir.private_run().exists());
    absolute(dir.map(ClusterDir).or(known).unwrap_or_else(locate::own_default))
}

fn existing(dir: Option<PathBuf>) -> Result<ClusterDir> {
    let dir = absolute(dir.map_or_else(locate::cluster, ClusterDir))?;
    ensure!(dir.config().exists(), "there is no cluster in {dir}; `muster up` creates one");
    Ok(dir)
}
