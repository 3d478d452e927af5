//! PBS's accounting logs: `01/31/2027 09:00:00;E;7.server;user=ada queue=main …`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use jiff::{civil::DateTime, tz::TimeZone};
use muster_schemas::{
    accounting::{JobRecord, Run},
    ids::{JobId, Uid},
    job::{Exit, JobState},
    pbs,
    quota::GPU,
    text::{Invalid, digits, hostlist, size, unquoted},
    time::{Time, TimeLimit},
};

use super::{
    Place, Reader,
    outbox::{NOBODY, Outbox},
    values::{self, count, epoch},
};

const COLUMNS: &str = "name group_name account partition_name wckey reservation exit_code exit_signal node_list nodes cpus memory_mb \
    gpus gres time_limit requested_nodes requested_cpus requested_memory_mb requested_gres used_cpu_us used_memory_bytes";

pub struct Log {
    zone: TimeZone,
    /// The jobs that have not ended so far.
    open: BTreeMap<String, Open>,
}

#[derive(Default)]
struct Open {
    /// What its `Q` record said, until it starts.
    queued: Option<String>,
    deleted: Option<(Time, Place)>,
}

fn logged(text: &str) -> Option<DateTime> {
    DateTime::strptime("%m/%d/%Y %H:%M:%S", text.trim()).ok()
}

pub fn recognises(line: &str) -> bool {
    matches!(line.splitn(4, ';').collect_vec()[..], [time, kind, _, _] if kind.len() == 1 && logged(time).is_some())
}

/// A value in quotation marks may have spaces.
fn attributes(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut rest = text;
    std::iter::from_fn(move || {
        let (name, after) = rest.split_once('=')?;
        let quote = after.chars().next().filter(|c| "\"'".contains(*c));
        let closed = quote.and_then(|quote| after[1..].find(quote)).map_or(0, |end| end + 2);
        let value;
        (value, rest) = after.split_at(after[closed..].find(' ').map_or(after.len(), |end| closed + end));
        Some((name.rsplit(' ').next().unwrap_or(name), unquoted(value)))
    })
}

fn ending(status: i64, was_deleted: bool) -> (JobState, Exit) {
    match status {
        0 => (JobState::Completed, Exit::default()),
        -29 | -28 => (JobState::Timeout, Exit::default()),
        -27 | -26 => (JobState::OutOfMemory, Exit::OUT_OF_MEMORY),
        ..0 => (JobState::Failed, Exit::code(1)),
        _ => {
            let exit =
                if status > 256 { Exit::signal((status - 256) as i32) } else { Exit::code(status.min(255) as u8) };
            (if was_deleted { JobState::Cancelled } else { JobState::Failed }, exit)
        }
    }
}

fn record(id: &str, text: &str, at: Time, was_deleted: bool) -> Result<JobRecord> {
    let number = id.split('.').next().unwrap_or(id);
    let (family, task) =
        number.split_once('[').map_or((number, None), |(family, task)| (family, Some(task.trim_end_matches(']'))));
    let family = digits(family)
        .filter(|_| task.is_none_or(|task| digits::<u32>(task).is_some()))
        .ok_or_else(|| Invalid::new("job id", id))?;
    let array_id = task.map(|task| format!("{family}_{task}")).unwrap_or_default();
    let run = Run { ended: Some(at), state: JobState::Cancelled, ..Run::default() };
    let mut job = JobRecord { id: JobId(family), array_id, run, uid: Uid(NOBODY), gid: NOBODY, ..JobRecord::default() };
    let (mut slots, mut status) = (0, None);
    for (name, value) in attributes(text) {
        let time = || anyhow::Ok(Some(epoch(count(value)?)?).filter(|time| *time > Time(0)));
        let megabytes = || pbs::parse_size(value).ok_or_else(|| Invalid::new("size", value));
        let seconds = || pbs::parse_duration(value).ok_or_else(|| Invalid::new("length of time", value));
        let mut set = || {
            match &*name.to_ascii_lowercase() {
                "user" => job.user = value.into(),
                "group" => job.group = value.into(),
                "account" => job.account = value.into(),
                "project" if value != "_pbs_project_default" => job.wckey = value.into(),
                "jobname" => job.run.name = value.into(),
                "queue" => job.partition = value.into(),
                "resvname" => job.reservation = value.into(),
                "ctime" => job.submitted = time()?.unwrap_or_default(),
                "etime" => job.eligible = time()?,
                "start" => job.run.started = time()?,
                "end" => job.run.ended = time()?.or(Some(at)),
                "run_count" => job.attempt = count::<u32>(value)?.saturating_sub(1),
                "exit_status" => status = Some(value.parse().map_err(|_| Invalid::new("number", value))?),
                "exec_host" => {
                    let hosts =
                        value.split('+').filter_map(|slot| slot.split(['/', '.']).next()).unique().collect_vec();
                    (job.run.nodes, job.run.node_list) = (hosts.len() as u32, hostlist::compress(hosts));
                    slots = value
                        .split('+')
                        .map(|slot| slot.split_once('*').and_then(|(_, cpus)| digits::<u32>(cpus)).map_or(1, u64::from))
                        .sum();
                }
                "resource_list.ncpus" => job.requested_cpus = count(value)?,
                "resource_list.nodect" => job.requested_nodes = count(value)?,
                "resource_list.mem" => job.requested_memory_mb = megabytes()?,
                "resource_list.ngpus" => job.run.gpus = count(value)?,
                "resource_list.walltime" => job.time_limit = Some(TimeLimit::Seconds(seconds()?)),
                "resources_used.cput" => job.used.cpu_us = Some(seconds()?.saturating_mul(1_000_000)),
                "resources_used.mem" => job.used.memory_bytes = Some(megabytes()?.saturating_mul(size::MIB)),
                _ => {}
            }
            anyhow::Ok(())
        };
        set().with_context(|| name.to_owned())?;
    }
    let run = &mut job.run;
    (run.cpus, run.memory_mb) =
        (if job.requested_cpus > 0 { job.requested_cpus } else { slots }, job.requested_memory_mb);
    (job.requested_cpus, job.requested_nodes) = (run.cpus, job.requested_nodes.max(1));
    run.nodes = if run.nodes > 0 { run.nodes } else { job.requested_nodes };
    run.gres = if run.gpus > 0 { format!("{GPU}={}", run.gpus) } else { String::new() };
    job.requested_gres.clone_from(&run.gres);
    (run.state, run.exit) = status.map_or((run.state, run.exit), |status| ending(status, was_deleted));
    Ok(job)
}

impl Log {
    pub fn new(zone: TimeZone) -> Self {
        Self { zone, open: BTreeMap::new() }
    }
}

impl Reader for Log {
    fn columns(&self) -> (Vec<&'static str>, Vec<&'static str>) {
        (COLUMNS.split(' ').collect(), Vec::new())
    }

    fn read(&mut self, line: &str, place: Place, outbox: &mut Outbox) -> Result<()> {
        let (time, kind, id, text) =
            line.splitn(4, ';').collect_tuple().context("a record has four fields, with ; between them")?;
        let at = values::local(logged(time).ok_or_else(|| Invalid::new("time", time))?, &self.zone)?.0;
        ensure!(kind.len() == 1, Invalid::new("kind of record", kind));
        // An array as a whole has records too, which would count its tasks twice.
        match kind {
            _ if id.contains("[]") => {}
            "Q" => self.open.entry(id.into()).or_default().queued = Some(text.into()),
            "S" => self.open.entry(id.into()).or_default().queued = None,
            "D" | "A" => self.open.entry(id.into()).or_default().deleted = Some((at, place)),
            "E" | "R" => {
                let was_deleted = self.open.remove(id).is_some_and(|open| open.deleted.is_some());
                ensure!(text.contains("user="), "the record of a job's end names no user");
                let mut job = record(id, text, at, was_deleted)?;
                job.run.state = if kind == "R" { JobState::Requeued } else { job.run.state };
                outbox.settle(&mut job).map(|_| outbox.put(&job))?;
            }
            _ => {}
        }
        Ok(())
    }

    /// A job that is deleted while it waits has no record of its end.
    fn finish(&mut self, outbox: &mut Outbox) -> Vec<(Place, anyhow::Error)> {
        let mut faults = Vec::new();
        for (id, Open { queued, deleted }) in std::mem::take(&mut self.open) {
            let Some((text, (at, place))) = queued.zip(deleted) else {
                outbox.unfinished += 1;
                continue;
            };
            let put =
                record(&id, &text, at, true).and_then(|mut job| outbox.settle(&mut job).map(|_| outbox.put(&job)));
            faults.extend(put.err().map(|fault| (place, fault)));
        }
        faults
    }
}
