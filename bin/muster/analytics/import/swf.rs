//! Logs in the Standard Workload Format.

use anyhow::{Context, Result};
use muster::say;
use muster_schemas::{
    accounting::{JobRecord, Run, Totals},
    ids::{JobId, Uid},
    job::{Exit, JobState},
    limits,
    text::swf,
    time::TimeLimit,
};

use super::{
    Place, Reader,
    outbox::{NOBODY, Outbox},
    values::epoch,
};

const COLUMNS: &str = "name group_name account partition_name exit_code nodes cpus memory_mb time_limit requested_nodes \
    requested_cpus requested_memory_mb used_cpu_us used_memory_bytes";

#[derive(Default)]
pub struct Log {
    /// The second from which its times count.
    start: Option<i64>,
}

/// A bad first record is to be named as such, so much less than a good one will do.
pub fn recognises(line: &str) -> bool {
    swf::stated(line, "MaxProcs").or(swf::stated(line, "Version")).is_some()
        || swf::fields(line).take_while(|field| field.parse::<f64>().is_ok()).count() >= 10
}

impl Reader for Log {
    fn columns(&self) -> (Vec<&'static str>, Vec<&'static str>) {
        (COLUMNS.split(' ').collect(), Vec::new())
    }

    fn read(&mut self, line: &str, _: Place, outbox: &mut Outbox) -> Result<()> {
        if line.trim_start().starts_with(';') {
            if let Some(start) = swf::stated(line, "UnixStartTime") {
                self.start = Some(
                    start
                        .parse()
                        .ok()
                        .filter(|start| epoch(*start).is_ok())
                        .context("UnixStartTime is not a time in seconds since 1970")?,
                );
            }
            return Ok(());
        }
        let numbers = swf::numbers(line)?;
        let [
            id,
            submitted,
            waited,
            ran,
            given,
            cpu_seconds,
            used_kb,
            asked,
            limit,
            asked_kb,
            status,
            user,
            group,
            program,
            queue,
            partition,
            ..,
        ] = numbers;
        let state = match status as i64 {
            // These are parts of a job that has a line for its whole too.
            2..=4 => return Ok(()),
            0 => JobState::Failed,
            5 => JobState::Cancelled,
            _ => JobState::Completed,
        };
        let start = *self.start.get_or_insert_with(|| {
            say!(
                "muster: warning: no line \"; UnixStartTime: SECONDS\" says when the log begins, so it begins in 1970"
            );
            0
        });
        anyhow::ensure!(submitted >= 0.0, "the time of submission is negative");
        let at =
            |seconds: &[f64]| epoch(start + seconds.iter().map(|seconds| seconds.max(0.0).ceil() as i64).sum::<i64>());
        let named = |kind: &str, number: f64| if number >= 0.0 { format!("{kind}{number}") } else { String::new() };
        let (cpus, asked_cpus) =
            (if given > 0.0 { given } else { asked }.max(0.0), if asked > 0.0 { asked } else { given }.max(0.0));
        let memory_mb = |cpus: f64| ((asked_kb.max(0.0) * cpus / 1024.0).ceil() as u64).min(limits::AMOUNT);
        let has_run = ran >= 0.0 && (ran > 0.0 || given > 0.0);
        let in_all = |each: f64, unit: f64| (each >= 0.0 && has_run).then(|| (each * cpus * unit).min(4e18) as u64);
        let mut job = JobRecord {
            id: JobId(id as u64),
            run: Run {
                name: named("program", program),
                state,
                exit: Exit::code((state == JobState::Failed).into()),
                started: has_run.then(|| at(&[submitted, waited])).transpose()?,
                ended: Some(at(&[submitted, waited, ran])?),
                nodes: 1,
                cpus: cpus as u64,
                memory_mb: memory_mb(cpus),
                ..Run::default()
            },
            uid: Uid(NOBODY),
            gid: NOBODY,
            user: named("user", user),
            group: named("group", group),
            account: named("group", group),
            partition: if queue >= 0.0 { named("queue", queue) } else { named("partition", partition) },
            submitted: at(&[submitted])?,
            time_limit: (limit > 0.0).then_some(TimeLimit::Seconds(limit as u64)),
            requested_nodes: 1,
            requested_cpus: asked_cpus as u64,
            requested_memory_mb: memory_mb(asked_cpus),
            used: Totals {
                cpu_us: in_all(cpu_seconds, 1e6),
                memory_bytes: in_all(used_kb, 1024.0),
                ..Totals::default()
            },
            ..JobRecord::default()
        };
        outbox.settle(&mut job).map(|_| outbox.put(&job))
    }

    fn finish(&mut self, _: &mut Outbox) -> Vec<(Place, anyhow::Error)> {
        Vec::new()
    }
}
