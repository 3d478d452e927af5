//! The requests that are answered when something happens. They are not journaled: after a restart,
//! their clients send them again.

use std::collections::{BTreeSet, HashMap};

use muster_bus::{Outgoing, Responder};
use muster_schemas::{
    api::{
        Refusal,
        events::AwaitEvents,
        scheduler::{AwaitJob, AwaitStep, Pause, Release, StartStep, Until},
    },
    ids::{JobId, StepKey, Token, Uid},
    step::{Distribution, StepRequest},
    time::Time,
};

use crate::core::{Core, Reader};

/// Then a reader of events is answered with none, so that those of dead clients do not pile up.
const READER_PATIENCE_SECONDS: u64 = 25;

pub enum Wait {
    Job(AwaitJob),
    /// For the end of a job that its client has given back.
    Released(JobId),
    StepStart(Box<StartStep>),
    StepEnd(StepKey),
}

#[derive(Default)]
pub struct Waiters {
    /// In order of arrival, which is the order in which waiting steps start.
    by_job: HashMap<JobId, Vec<(Wait, Responder)>>,
    for_quiet: Vec<Responder>,
    /// Each with when it is answered at the latest.
    for_events: Vec<(Reader, Time, Responder)>,
}

impl Wait {
    fn job(&self) -> JobId {
        match self {
            Self::Job(AwaitJob { job, .. }) | Self::Released(job) | Self::StepEnd(StepKey { job, .. }) => *job,
            Self::StepStart(call) => call.job,
        }
    }

    /// The reply, or the responder back. `busy` is a request for a step that has just not fitted.
    fn answer(
        &self,
        core: &mut Core,
        responder: Responder,
        busy: &mut Option<Vec<StepRequest>>,
    ) -> Result<Outgoing, Responder> {
        match self {
            Self::Job(call) => match core.awaited(responder.uid, call).transpose() {
                Some(result) => Ok(responder.reply::<AwaitJob>(result)),
                None => Err(responder),
            },
            Self::Released(job) => match core.awaited(responder.uid, &AwaitJob { job: *job, until: Until::Ended }) {
                Ok(None) => Err(responder),
                _ => Ok(responder.reply::<Release>(Ok(()))),
            },
            Self::StepEnd(key) => match core.state.steps.get(key) {
                Some(step) if step.ended.is_none() => Err(responder),
                step => {
                    let allowed = core.awaited(responder.uid, &AwaitJob { job: key.job, until: Until::Now });
                    Ok(responder
                        .reply::<AwaitStep>(allowed.and(step.map(Core::without_token).ok_or(Refusal::AlreadyEnded))))
                }
            },
            Self::StepStart(call)
                if is_plain(call) && busy.as_ref().is_some_and(|busy| busy.iter().eq(requests(call))) =>
            {
                Err(responder)
            }
            Self::StepStart(call) => match core.start_step(responder.uid, call) {
                Err(Refusal::NotReady) => Err(responder),
                Err(Refusal::Busy) if !call.immediate => {
                    *busy = Some(requests(call).cloned().collect()).filter(|_| is_plain(call));
                    Err(responder)
                }
                result => Ok(responder.reply::<StartStep>(result)),
            },
        }
    }
}

fn requests(call: &StartStep) -> impl Iterator<Item = &StepRequest> {
    call.specs.iter().map(|(_, spec)| &spec.request)
}

/// Its requests alone decide whether it fits.
fn is_plain(call: &StartStep) -> bool {
    matches!(&call.specs[..], [(0, spec)] if !matches!(spec.distribution, Distribution::Arbitrary(_)))
}

impl Waiters {
    /// The reply, if it need not wait.
    pub fn add(&mut self, core: &mut Core, wait: Wait, responder: Responder) -> Option<Outgoing> {
        match wait.answer(core, responder, &mut None) {
            Ok(reply) => return Some(reply),
            Err(responder) => self.by_job.entry(wait.job()).or_default().push((wait, responder)),
        }
        None
    }

    pub fn await_quiet(&mut self, responder: Responder) {
        self.for_quiet.push(responder);
    }

    pub fn await_events(&mut self, core: &Core, call: AwaitEvents, responder: Responder) {
        self.for_events.push((core.reader(call), core.now.plus_seconds(READER_PATIENCE_SECONDS), responder));
    }

    /// Withdraws the step that a dead client was waiting to start.
    pub fn abandon(&mut self, uid: Uid, token: Token) {
        for waiting in self.by_job.values_mut() {
            waiting.retain(|(wait, responder)| !matches!(wait, Wait::StepStart(call) if call.token == token && responder.uid == uid));
        }
    }

    /// Answers those whose jobs have changed since the last batch.
    pub fn review(&mut self, core: &mut Core, replies: &mut Vec<Outgoing>) {
        if core.state.index.holding_resources.is_empty() {
            replies.extend(self.for_quiet.drain(..).map(|responder| responder.reply::<Pause>(Ok(()))));
        }
        for (mut reader, until, responder) in std::mem::take(&mut self.for_events) {
            match core.events(&mut reader, core.now < until) {
                Some(events) => replies.push(responder.reply::<AwaitEvents>(Ok(events))),
                None => self.for_events.push((reader, until, responder)),
            }
        }
        if self.by_job.is_empty() {
            return;
        }
        let (touched, jobs) = (&core.state.touched, &core.state.jobs);
        let changed = touched.jobs.iter().chain(touched.steps.iter().map(|key| &key.job)).filter_map(|id| jobs.get(id));
        let changed: BTreeSet<JobId> = changed.flat_map(|job| [job.id, job.family(), job.leader()]).collect();
        for id in changed {
            let (mut busy, mut still_waiting) = (None, Vec::new());
            for (wait, responder) in self.by_job.remove(&id).unwrap_or_default() {
                match wait.answer(core, responder, &mut busy) {
                    Ok(reply) => replies.push(reply),
                    Err(responder) => still_waiting.push((wait, responder)),
                }
            }
            if !still_waiting.is_empty() {
                self.by_job.insert(id, still_waiting);
            }
        }
    }
}
