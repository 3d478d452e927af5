//! The profiler actor. It has a thread of its own, since HDF5 and procfs block.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    time::Duration,
};

use actix::prelude::*;
use anyhow::Result;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender};
use muster_bus::{Bus, Request};
use muster_schemas::{
    api::{Call, Refusal, node::*},
    directory::ClusterDir,
    event::{PartEnd, PartHistory},
    ids::{Name, StepKey, Uid},
    local::{Remains, ToNode, ToProfiler, ToSteps},
    orders::EndedPart,
    subjects::Service,
    time::Time,
};
use tracing::{info_span, warn};

use crate::{recorder::Recorder, store::Folder};

const READ_BYTES: usize = 1 << 20;

pub struct Wiring {
    pub orders: UnboundedReceiver<ToProfiler>,
    pub to_steps: UnboundedSender<ToSteps>,
    pub to_node: UnboundedSender<ToNode>,
    /// No cgroup holds the tasks to their memory, so the samples must.
    pub enforces_memory: bool,
}

struct Profiler {
    bus: Bus,
    dir: ClusterDir,
    node: Name,
    to_steps: UnboundedSender<ToSteps>,
    to_node: UnboundedSender<ToNode>,
    enforces_memory: bool,
    recorders: HashMap<StepKey, Recorder>,
    schedule: BTreeSet<(Time, StepKey)>,
    alarm: Option<(Time, SpawnHandle)>,
}

pub async fn start(bus: Bus, dir: ClusterDir, node: Name, wiring: Wiring) -> Result<()> {
    let requests = bus.serve(Service::Profiler(node.clone())).await?;
    let Wiring { orders, to_steps, to_node, enforces_memory } = wiring;
    Profiler::start_in_arbiter(&Arbiter::new().handle(), move |context| {
        context.add_stream(orders);
        context.add_stream(requests);
        let (recorders, schedule) = Default::default();
        Profiler { bus, dir, node, to_steps, to_node, enforces_memory, recorders, schedule, alarm: None }
    });
    Ok(())
}

impl Actor for Profiler {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        System::current().stop_with_code(1);
    }
}

impl Profiler {
    fn tell_steps(&self, message: ToSteps) {
        // It fails only while the process is ending.
        let _ = self.to_steps.unbounded_send(message);
    }

    fn set_alarm(&mut self, context: &mut Context<Self>) {
        let Some(&(due, _)) = self.schedule.first().filter(|(due, _)| self.alarm.is_none_or(|(set, _)| *due < set))
        else {
            return;
        };
        // The wall clock may be set back meanwhile.
        let handle = context.run_later(due.since(Time::now()).min(Duration::from_secs(30)), Self::look);
        if let Some((_, replaced)) = self.alarm.replace((due, handle)) {
            context.cancel_future(replaced);
        }
    }

    fn look(&mut self, context: &mut Context<Self>) {
        self.alarm = None;
        let woken = Time::now();
        while let Some(&(due, key)) = self.schedule.first().filter(|(due, _)| *due <= woken) {
            self.schedule.remove(&(due, key));
            let Some(recorder) = self.recorders.get_mut(&key) else { continue };
            let had_failed = recorder.failure().is_some();
            let findings = recorder.look(Time::now().max(woken));
            let recorder = &self.recorders[&key];
            self.schedule.insert((recorder.next_look(), key));
            self.report_failure(recorder, had_failed);
            if self.enforces_memory
                && recorder.watch.brief.memory_limit_bytes.is_some_and(|limit| findings.rss_bytes > limit)
            {
                self.tell_steps(ToSteps::OverMemory(key));
            }
            findings.checkpoint.into_iter().for_each(|bytes| self.tell_steps(ToSteps::Checkpoint(key, bytes)));
        }
        self.set_alarm(context);
    }

    fn finish(&mut self, key: StepKey, remains: Remains) -> EndedPart {
        let (mut usage, mut history) = (None, Vec::new());
        if let Some(mut recorder) = self.recorders.remove(&key) {
            self.schedule.remove(&(recorder.next_look(), key));
            let had_failed = recorder.failure().is_some();
            let (totals, points) = recorder.finish(&remains);
            (usage, history) = (Some(Box::new(totals)), points);
            self.report_failure(&recorder, had_failed);
        }
        EndedPart {
            key,
            end: PartEnd { at: remains.at, exit: remains.exit, usage, launch_error: remains.launch_error },
            history,
        }
    }

    /// A profile that fails costs the job nothing but a warning.
    fn report_failure(&self, recorder: &Recorder, was_known: bool) {
        if let Some(failure) = recorder.failure().filter(|_| !was_known) {
            let (key, directory) = (recorder.watch.key, recorder.watch.brief.sampling.directory.display());
            let text = format!("cannot write the profile of step {key} in {directory} on {}: {failure}", self.node);
            info_span!("job", id = %key.job).in_scope(|| warn!("{text}"));
            self.tell_steps(ToSteps::Warn(key, text));
        }
    }

    fn may_see(uid: Uid, owner: Uid) -> Result<(), Refusal> {
        [owner, Uid::ROOT].contains(&uid).then_some(()).ok_or(Refusal::Denied)
    }

    fn seen_by(&self, uid: Uid) -> impl Iterator<Item = &Recorder> {
        let is_seen = move |own: &&Recorder| Self::may_see(uid, own.watch.brief.owner.uid).is_ok();
        self.recorders.values().filter(|own| own.watch.key.step.is_users()).filter(is_seen)
    }

    fn with_folder<T>(
        &self,
        uid: Uid,
        of: &ProfilesOf,
        action: impl FnOnce(Folder) -> io::Result<T>,
    ) -> Result<Option<T>, Refusal> {
        let configured = muster_host::config::load(&self.dir).ok().and_then(|config| config.settings.profile_dir);
        let failed = |error: io::Error| Refusal::Failed(format!("on {}: {error}", self.node));
        let folder = match Folder::open(&configured.unwrap_or_else(|| self.dir.profiles()), &of.user) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            folder => folder.map_err(failed)?,
        };
        Self::may_see(uid, folder.owner().map_err(failed)?)?;
        action(folder).map(Some).map_err(failed)
    }
}

impl StreamHandler<ToProfiler> for Profiler {
    fn handle(&mut self, order: ToProfiler, context: &mut Context<Self>) {
        match order {
            ToProfiler::Watch(mut watch) => {
                if watch.brief.sampling.directory.as_os_str().is_empty() {
                    watch.brief.sampling.directory = self.dir.profiles();
                }
                let (key, recorder) = (
                    watch.key,
                    Recorder::new(*watch, &self.node, muster_host::gpus::Holders::new(&self.dir, &self.node)),
                );
                recorder
                    .first_checkpoint()
                    .into_iter()
                    .for_each(|bytes| self.tell_steps(ToSteps::Checkpoint(key, bytes)));
                self.report_failure(&recorder, false);
                self.schedule.insert((recorder.next_look(), key));
                self.recorders.insert(key, recorder);
                self.set_alarm(context);
            }
            ToProfiler::Finish(key, remains) => {
                let ended = self.finish(key, remains);
                let _ = self.to_node.unbounded_send(ToNode::Ended(ended));
            }
            ToProfiler::Adopted => _ = self.to_node.unbounded_send(ToNode::Adopted),
        }
    }
}

impl StreamHandler<Request> for Profiler {
    fn handle(&mut self, request: Request, _: &mut Context<Self>) {
        let reply =
            match request.verb() {
                SampleStep::VERB => request.answer(|uid, SampleStep { key, .. }| {
                    let recorder = self.recorders.get_mut(&key).ok_or(Refusal::UnknownStep)?;
                    Self::may_see(uid, recorder.watch.brief.owner.uid).map(|()| recorder.sample_now())
                }),
                ListUsage::VERB => {
                    request.answer(|uid, _: ListUsage| Ok(self.seen_by(uid).map(Recorder::live_usage).collect()))
                }
                GetHistory::VERB => request.answer(|uid, GetHistory { job, node }| {
                    let part = |own: &Recorder| PartHistory {
                        key: own.watch.key,
                        node: node.clone(),
                        points: own.history().into(),
                    };
                    Ok(self.seen_by(uid).filter(|own| own.watch.key.job == job).map(part).collect())
                }),
                ListProfiles::VERB => request.answer(|uid, ListProfiles { of, .. }| {
                    self.with_folder(uid, &of, |folder| folder.steps(of.job, &self.node)).map(Option::unwrap_or_default)
                }),
                ReadProfile::VERB => request.answer(|uid, ReadProfile { of, step, offset, .. }| {
                    let mut buffer = vec![0; READ_BYTES];
                    let length = self
                        .with_folder(uid, &of, |folder| folder.read(of.job, step, &self.node, offset, &mut buffer))?;
                    buffer.truncate(length.ok_or(Refusal::UnknownStep)?);
                    Ok(buffer.into())
                }),
                RemoveProfile::VERB => request.answer(|uid, RemoveProfile { of, step, .. }| {
                    let is_running = self.recorders.keys().any(|key| (key.job, key.step) == (of.job, step));
                    self.with_folder(uid, &of, |folder| {
                        if is_running { Ok(()) } else { folder.remove(of.job, step, &self.node) }
                    })
                    .map(drop)
                }),
                _ => request.refuse_verb(),
            };
        self.bus.send(reply);
    }
}
