//! PBS's commands: parsers and printers over the same requests and records as Slurm's.

mod attributes;
mod control;
mod job_options;
mod pbsdsh;
mod pbsnodes;
mod qmgr;
mod qstat;
mod qsub;
mod tracejob;
mod views;

use anyhow::Result;
use muster::failure::verbatim;
use muster_bus::client::CallError;
use muster_schemas::{api::Refusal, ids::Selector};

use crate::slurm::Run;

pub const COMMANDS: &[(&str, Run)] = &[
    ("pbsdsh", pbsdsh::run),
    ("pbsnodes", pbsnodes::run),
    ("qalter", control::qalter),
    ("qdel", control::qdel),
    ("qhold", control::qhold),
    ("qmgr", qmgr::run),
    ("qmove", control::qmove),
    ("qrerun", control::qrerun),
    ("qrls", control::qrls),
    ("qselect", qstat::qselect),
    ("qsig", control::qsig),
    ("qstat", qstat::run),
    ("qsub", qsub::run),
    ("tracejob", tracejob::run),
];

/// `7`, `7.server`, `7[]`, `7[3].server` or `7[2-8:2]`
pub fn job_id(command: &str, text: &str) -> Result<Selector> {
    let id = text.split(['.', '@']).next().unwrap_or_default();
    let is_plain = id.bytes().all(|byte| byte.is_ascii_digit() || b"[]-:,".contains(&byte));
    let id = Some(id.trim_end_matches("[]").replacen('[', "_[", 1)).filter(|_| is_plain).and_then(|id| id.parse().ok());
    id.ok_or_else(|| verbatim(1, format!("{command}: illegally formed job identifier: {text}")))
}

/// The same, unless it names another server.
fn own_id(command: &str, text: &str, server: &str) -> Result<Selector> {
    match text.split_once(['.', '@']) {
        Some((_, named)) if !is_this_server(named, server) => {
            Err(verbatim(153, format!("{command}: Unknown Job Id {text}")))
        }
        _ => job_id(command, text),
    }
}

fn is_this_server(named: &str, server: &str) -> bool {
    let is = |own: &str| named.split(['.', '@', ':']).next() == own.split('.').next();
    is(server) || is(&muster_host::machine::host_name())
}

/// The queue of `QUEUE`, `QUEUE@SERVER` or `@SERVER`.
fn own_queue(command: &str, destination: &str) -> Result<Vec<muster_schemas::ids::Name>> {
    let (queue, named) = destination.split_once('@').unwrap_or((destination, ""));
    if !named.is_empty() {
        let server = muster::locate::connect()?.call(&muster_schemas::api::scheduler::Ping {})?.cluster;
        if !is_this_server(named, &server) {
            return Err(verbatim(
                1,
                format!("{command}: {named} is not this server, {server}; sbatch -M reaches others"),
            ));
        }
    }
    Ok(Vec::from_iter((!queue.is_empty()).then(|| queue.into())))
}

fn show_id(Selector { job, tasks, .. }: &Selector, server: &str) -> String {
    format!("{job}{}.{server}", tasks.as_ref().map(|tasks| format!("[{tasks}]")).unwrap_or_default())
}

/// PBS's words for it, and its exit code.
fn reword(refusal: &Refusal) -> (String, u8) {
    let (text, code) = match refusal {
        Refusal::UnknownJob => ("Unknown Job Id", 153),
        Refusal::AlreadyEnded => ("Job has finished", 35),
        Refusal::Denied => ("Unauthorized Request ", 159),
        Refusal::UnknownPartition(_) => ("Unknown queue", 170),
        Refusal::NoPartition => ("No default queue specified", 189),
        Refusal::PartitionClosed => ("Queue is not enabled", 175),
        Refusal::Disabled | Refusal::NotBatch => ("Job is not rerunnable", 180),
        Refusal::NotPending | Refusal::NotStarted | Refusal::NotSuspended => ("Request invalid for state of job", 168),
        Refusal::Policy { limit, .. } => {
            return (format!("would exceed {}", limit.replace("GrpSubmitJobs", "max_queued")), 38);
        }
        Refusal::UnknownResource(_) => return (refusal.to_string(), 187),
        Refusal::PastMaximum(_) => return (refusal.to_string(), 188),
        Refusal::ResourceValue(_) | Refusal::Malformed(_) => return (refusal.to_string(), 166),
        _ => return (refusal.to_string(), 1),
    };
    (text.into(), code)
}

fn failure(command: &str, problem: CallError) -> anyhow::Error {
    let CallError::Refused(refusal) = problem else { return problem.into() };
    let (text, code) = reword(&refusal);
    verbatim(code, format!("{command}: {text}"))
}

#[cfg(test)]
pub fn describe() -> Vec<String> {
    use control::*;
    let of_jobs = [&QDEL, &QHOLD, &QRLS, &QSIG, &QRERUN].map(|command| command.describe());
    let of_others = [
        qstat::QSTAT.describe(),
        qstat::QSELECT.describe(),
        qmgr::QMGR.describe(),
        pbsnodes::PBSNODES.describe(),
        pbsdsh::PBSDSH.describe(),
        tracejob::TRACEJOB.describe(),
    ];
    [job_options::QSUB.describe(), job_options::QALTER.describe()].into_iter().chain(of_jobs).chain(of_others).collect()
}
