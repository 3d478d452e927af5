//! An allocation that `srun` or `salloc` waits for, uses and gives back.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use muster::{
    failure::{IMMEDIATE, verbatim},
    locate, say,
};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Abandon, Action, AwaitJob, Awaited, Control, Release, Submit, Until},
    },
    ids::JobId,
    job::{Exit, JobState, Stage},
};

use super::{Options, accepted, placing};

/// From then on, all of the command's requests go to the site that has the job.
pub fn submit(client: &mut Client, command: &str, options: &Options, mut submit: Submit) -> Result<JobId> {
    // Nobody should wait at a terminal for what can never happen.
    submit.spec.cancel_if_hopeless = Some(true);
    let job = accepted(command, refusal_opening(command), placing::submit(client, options, submit)?)?;
    client.outlasts_outages = true;
    locate::aim_like(client);
    Ok(job)
}

fn refusal_opening(command: &str) -> &'static str {
    if command == "srun" { "Unable to allocate resources" } else { "Job submit/allocate failed" }
}

pub fn await_start(client: &mut Client, command: &str, options: &Options, job: JobId) -> Result<Awaited> {
    let failed = refusal_opening(command);
    let tell = |text: &str| {
        if !options.quiet {
            say!("{command}: {text}");
        }
    };
    let mut awaited = client.wait(&AwaitJob { job, until: Until::Now })?;
    if awaited.job.0.state == JobState::Pending {
        let deadline = options.immediate.map(|seconds| Instant::now() + Duration::from_secs(seconds));
        if options.immediate != Some(0) {
            options.hold.then(|| tell("Job is in held state, pending scheduler release"));
            (command == "salloc").then(|| tell(&format!("Pending job allocation {job}")));
            tell(&format!("job {job} queued and waiting for resources"));
        }
        awaited = match client.call_until(&AwaitJob { job, until: Until::Started }, deadline) {
            Ok(Some(awaited)) => awaited,
            Ok(None) => {
                client.wait(&Control::of(job, Action::Cancel))?;
                return Err(verbatim(IMMEDIATE, format!("{command}: error: {failed}: {}", Refusal::Busy)));
            }
            Err(problem) => bail!("{failed}: {problem}"),
        };
        (awaited.job.0.state == JobState::Running).then(|| tell(&format!("job {job} has been allocated resources")));
    }
    if awaited.components.0.iter().chain([&awaited.job.0]).any(|job| job.stage != Stage::Work) {
        awaited = client.wait(&AwaitJob { job, until: Until::Started })?;
    }
    if awaited.job.0.outcome.is_some() {
        let revoked = format!("{command}: Job allocation {job} has been revoked.");
        return Err(verbatim(
            1,
            format!(
                "{command}: Job has been cancelled\n{revoked}\n{command}: error: {failed}: {}",
                Refusal::AlreadyEnded
            ),
        ));
    }
    Ok(awaited)
}

/// Returns when the job's end is on disk, so that `sacct` shows it.
pub fn release(client: &mut Client, job: JobId, exit: Exit) -> Result<()> {
    match client.wait(&Release { job, exit }) {
        Ok(()) | Err(CallError::Refused(Refusal::AlreadyEnded)) => client.leave_will(None::<&Abandon>),
        Err(problem) => return Err(problem.into()),
    }
    Ok(())
}
