//! `pbsdsh`: runs a program for each line of the job's node file, as a step.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster::options::{Command, Opt, flag, put, value};

use crate::slurm::{srun, submit::grammar::count, values};

#[derive(Default)]
pub struct Options {
    copies: Option<u32>,
    node: Option<usize>,
    in_turn: bool,
    verbose: bool,
}

const TABLE: &[Opt<Options>] = &[
    value("c,copies", "n", "so many copies, round the node file").does(|o, v| put(&mut o.copies, count(v)?)),
    value("n,node", "index", "one copy, on this line of it, counted from 0")
        .does(|o, v| put(&mut o.node, v.parse::<usize>()?)),
    flag("s,sequential", "one after the other").does(|o, _| put(&mut o.in_turn, true)),
    flag("v,verbose", "say more").does(|o, _| put(&mut o.verbose, true)),
];

pub static PBSDSH: Command<Options> =
    Command { runs_program: true, ..Command::new("pbsdsh", "[--] PROGRAM [ARGUMENTS]", TABLE, "o,no-wait").of_pbs() };

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let ((given, command), mut options) = (PBSDSH.parse(arguments)?, Options::default());
    PBSDSH.apply_all(&mut options, &given)?;
    ensure!(!command.is_empty(), "give a program");
    let hosts = values::host_file(&std::env::var("PBS_NODEFILE").context("not executing under PBS")?)?;
    let count = options.node.map_or(options.copies.map_or(hosts.len(), |copies| copies as usize), |_| 1);
    ensure!(count <= muster_schemas::limits::HOSTS, "that is too many copies");
    let chosen = hosts.iter().cycle().skip(options.node.unwrap_or(0) % hosts.len()).take(count).collect_vec();
    let home = std::env::var("PBS_JOBDIR").unwrap_or("/".into());
    muster::failure::speak_for_srun("pbsdsh");
    chosen.chunks(if options.in_turn { 1 } else { count }).try_fold(0, |worst, some| {
        let own = [format!("--nodelist={}", some.iter().join(",")), format!("--chdir={home}")];
        let fixed = ["--overlap", "--overcommit", "--distribution=arbitrary", "--input=none"]
            .into_iter()
            .chain(options.verbose.then_some("-v"));
        Ok(srun::run(fixed.map(OsString::from).chain(own.map(OsString::from)).chain(command.clone()).collect())?
            .max(worst))
    })
}
