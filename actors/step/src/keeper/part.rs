//! One step's tasks on this node, from their launch until nobody needs to know of them.

use std::{
    os::fd::RawFd,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use muster_host::cgroups::{Demands, StepGroups};
use muster_schemas::{
    api::{Refusal, node::Piece},
    errand,
    ids::{StepKey, Uid},
    job::Exit,
    local::{Brief, Remains, Watch},
    orders::Reach,
    time::Time,
};
use nix::libc::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM, SIGTSTP};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use super::{
    Tools,
    child::{Complaint, Gate, Identity, Start, notice_line},
    mpi::Rendezvous,
    stdio::Stdio,
    task::{Reaped, Task},
};
use crate::protocol::{Endpoint, FromKeeper, PartPlan, TaskPlan};

/// How long output is kept for a client that has stopped reading it.
const UNREAD_OUTPUT_LIFE: Duration = Duration::from_secs(3600);
const SCRIBE_PATIENCE: Duration = Duration::from_secs(5);

const CHILDREN_POLL: Duration = Duration::from_millis(100);
const EPILOG_PATIENCE: Duration = Duration::from_secs(30);

enum Phase {
    Running,
    /// The tasks have exited. What they left behind is killed, and looked for again after a pause.
    Clearing(Duration),
    Ended(Remains),
    Journaled,
}

pub struct Part {
    key: StepKey,
    phase: Phase,
    /// Unset if nothing was launched.
    brief: Option<Brief>,
    started: Time,
    checkpoint: Option<Bytes>,
    tasks: Vec<Task>,
    groups: Option<StepGroups>,
    pub stdio: Stdio,
    mpi: Option<Box<Rendezvous>>,
    /// For a batch step: the file for Muster's messages, and as whom to open it.
    notice_file: Option<(Identity, String)>,
    /// Kept only if its tasks have epilogs.
    plan: Option<Box<PartPlan>>,
    /// The children that are writing such a message, or running an epilog.
    scribes: Vec<i32>,
    late_warnings: Vec<String>,
    launch_error: Option<String>,
    waits_for_children: bool,
    is_stopping: bool,
    is_frozen: bool,
    /// The samples showed it over its limit.
    over_memory: bool,
    timer: Option<Instant>,
}

impl Part {
    /// A part that ends without having started.
    pub fn stillborn(key: StepKey, problem: Option<String>) -> Self {
        let mut part = Self {
            key,
            phase: Phase::Running,
            brief: None,
            started: Time::now(),
            checkpoint: None,
            tasks: Vec::new(),
            groups: None,
            stdio: Stdio::new(key),
            mpi: None,
            notice_file: None,
            plan: None,
            is_frozen: false,
            scribes: Vec::new(),
            late_warnings: Vec::new(),
            launch_error: None,
            waits_for_children: false,
            is_stopping: false,
            over_memory: false,
            timer: None,
        };
        problem.into_iter().for_each(|problem| part.fail(problem));
        part
    }

    pub fn launch(plan: PartPlan, tools: &mut Tools) -> Self {
        let mut part = Self::stillborn(plan.key, None);
        if let Err(problem) = part.start_tasks(&plan, tools) {
            part.fail(format!("{problem:#}"));
            part.signal(SIGKILL, Reach::All);
        }
        if let Some(Endpoint::File { path, .. }) = &plan.notices {
            part.notice_file = Some((Identity::of(&plan), path.clone()));
        }
        (part.brief, part.waits_for_children) = (Some(plan.brief.clone()), plan.waits_for_children);
        part.plan = (!plan.epilogs.is_empty()).then(|| plan.into());
        part.introduce(tools);
        part
    }

    fn start_tasks(&mut self, plan: &PartPlan, tools: &mut Tools) -> Result<()> {
        let demands = Demands {
            job: plan.key.job,
            job_memory_bytes: plan.job_memory_bytes,
            step_memory_bytes: plan.step_memory_bytes,
            cpus: plan.cpus.clone(),
            denied: plan.denied.clone(),
            tasks: plan.tasks.len(),
        };
        self.groups = tools.cgroups.as_mut().map(|cgroups| cgroups.take(&demands)).transpose()?;
        self.mpi = plan.mpi.as_ref().map(|offer| Rendezvous::open(plan, offer, tools).map(Box::new)).transpose()?;
        let gate = Gate::if_needed(plan)?;
        for (place, task) in plan.tasks.iter().enumerate() {
            let groups = tools.cgroups.as_ref().zip(self.groups.as_ref());
            let doors = groups.map(|(cgroups, groups)| cgroups.doors(groups, place));
            let cgroup = groups.map(|(cgroups, groups)| cgroups.task_group(groups, place));
            let ends = self.stdio.connect(task, &plan.brief.owner, tools)?;
            let mpi = self.mpi.as_mut().map(|mpi| mpi.admit(task.rank, tools)).transpose()?.unwrap_or_default();
            let pid = tools.forker.start(Start {
                plan,
                task,
                doors,
                ends,
                mpi,
                gate: gate.as_ref(),
                is_first: place == 0,
                epilog_patience: None,
            })?;
            tools.pids.insert(pid, self.key);
            self.tasks.push(Task::new(task.rank, pid, cgroup));
        }
        Ok(())
    }

    fn fail(&mut self, problem: String) {
        self.stdio.notify(notice_line("error", &problem));
        self.launch_error.get_or_insert(problem);
    }

    /// Tells the actor how things stand.
    pub fn introduce(&self, tools: &mut Tools) {
        match (&self.brief, &self.phase) {
            (Some(brief), Phase::Journaled) => tools.tell(&FromKeeper::Draining(self.key, brief.owner.uid)),
            (Some(brief), _) => tools.tell(&FromKeeper::Started(Box::new(Watch {
                key: self.key,
                brief: brief.clone(),
                started: self.started,
                probes: self.tasks.iter().map(|task| task.probe.clone()).collect(),
                checkpoint: self.checkpoint.clone(),
            }))),
            (None, _) => {}
        }
        if let Phase::Ended(remains) = &self.phase {
            tools.tell(&FromKeeper::Ended(self.key, remains.clone()));
        }
    }

    pub fn note_ready(&mut self, fd: RawFd, tools: &mut Tools) {
        self.stdio.note_ready(fd);
        if let Some(Err(problem)) = self.mpi.as_mut().map(|mpi| mpi.note_ready(fd, &mut self.stdio, tools)) {
            self.fail(format!("{problem:#}"));
        }
    }

    pub fn post(&mut self, uid: Uid, piece: Piece, tools: &mut Tools) -> Result<(), Refusal> {
        if self.brief.as_ref().is_some_and(|brief| brief.owner.uid != uid) {
            return Err(Refusal::Denied);
        }
        let mpi = self.mpi.as_mut().filter(|_| matches!(self.phase, Phase::Running)).ok_or(Refusal::AlreadyEnded)?;
        mpi.start(&mut self.stdio, tools).map_err(|problem| Refusal::Failed(format!("{problem:#}")))?;
        mpi.deliver(piece)
    }

    pub fn checkpoint(&mut self, bytes: Bytes) {
        self.checkpoint = Some(bytes);
    }

    /// Once it has ended, its cgroups may be another job's.
    pub fn signal(&self, signal: i32, reach: Reach) -> bool {
        let is_live = matches!(self.phase, Phase::Running | Phase::Clearing(_));
        self.tasks.iter().filter(|task| is_live && task.signal(signal, reach)).count() > 0
    }

    pub fn stop(&mut self, tools: &mut Tools, grace_seconds: Option<u32>, notice: &str) {
        if !matches!(self.phase, Phase::Running) {
            return;
        }
        if !std::mem::replace(&mut self.is_stopping, true) {
            self.stdio.note_stopping();
            // Each node of a wide step would say the same.
            if self.brief.as_ref().is_some_and(|brief| brief.node_index == 0) {
                self.notify("error", notice, tools);
            }
            if let Some(seconds) = grace_seconds {
                self.signal(SIGCONT, Reach::All);
                self.signal(SIGTERM, Reach::All);
                self.set_timer(tools, Some(Duration::from_secs(seconds.into())));
            }
        }
        if grace_seconds.is_none() {
            self.signal(SIGKILL, Reach::All);
        }
    }

    pub fn freeze(&mut self, is_frozen: bool) {
        if std::mem::replace(&mut self.is_frozen, is_frozen) != is_frozen && !self.is_stopping {
            // The second round stops what was forked during the first.
            let signals: &[i32] = if is_frozen { &[SIGTSTP, SIGSTOP, SIGSTOP] } else { &[SIGCONT] };
            signals.iter().for_each(|signal| _ = self.signal(*signal, Reach::All));
        }
    }

    pub fn kill_for_memory(&mut self, _: &mut Tools) {
        self.over_memory = true;
        self.signal(SIGKILL, Reach::All);
    }

    pub fn warn(&mut self, text: String, tools: &mut Tools) {
        // A script that has only just been launched may not have made its output file yet.
        match self.phase {
            Phase::Running if self.notice_file.is_some() => self.late_warnings.push(text),
            _ => self.notify("warning", &text, tools),
        }
    }

    pub fn notify(&mut self, level: &str, text: &str, tools: &mut Tools) {
        let line = notice_line(level, text);
        let Some((identity, path)) = &self.notice_file else { return self.stdio.notify(line) };
        if let Ok(pid) = tools.forker.append(identity, path, &line, SCRIBE_PATIENCE) {
            tools.pids.insert(pid, self.key);
            self.scribes.push(pid);
        }
    }

    pub fn note_complaint(&mut self, complaint: Complaint) {
        match complaint.was_shown {
            true => drop(self.launch_error.get_or_insert(complaint.text)),
            false => self.fail(complaint.text),
        }
    }

    pub fn note_exit(&mut self, reaped: &Reaped, tools: &mut Tools) {
        if self.scribes.contains(&reaped.pid) {
            self.scribes.retain(|pid| *pid != reaped.pid);
            tools.pids.remove(&reaped.pid);
            // An epilog leads a group, and must leave nothing behind.
            let _ = killpg(Pid::from_raw(reaped.pid), Signal::SIGKILL);
        }
        self.mpi.iter_mut().for_each(|mpi| mpi.note_exit(reaped.pid, tools));
        let Some(task) = self.tasks.iter_mut().find(|task| task.session == reaped.kin) else { return };
        if let Some(exit) = task.note_exit(reaped, self.over_memory) {
            let rank = task.probe.rank;
            self.stdio.note_exit(rank, exit, tools);
            // Once the step is being ended, its tasks have their grace however the others exit.
            self.mpi.iter_mut().filter(|_| !self.is_stopping).for_each(|mpi| mpi.note_task_exit(rank, exit));
            self.run_epilogs(rank, reaped.pid, tools);
        }
    }

    fn run_epilogs(&mut self, rank: u32, task_pid: i32, tools: &mut Tools) {
        let Some(plan) = &self.plan else { return };
        let Some(task) = plan.tasks.iter().find(|task| task.rank == rank) else { return };
        let task = &TaskPlan {
            command: Some(errand::in_turn(&plan.epilogs).into_iter().map(Into::into).collect()),
            environment: [
                &task.environment,
                format!("SLURM_TASK_PID={task_pid}\0SLURM_SCRIPT_CONTEXT=epilog_task\0").as_bytes(),
            ]
            .concat()
            .into(),
            streams: [Endpoint::Null, Endpoint::Null, Endpoint::Null],
            terminal: None,
            cpus: None,
            memory_nodes: None,
            greeting: String::new(),
            rank,
        };
        let start = Start {
            plan,
            task,
            doors: Some(Vec::new()),
            ends: Default::default(),
            mpi: Default::default(),
            gate: None,
            is_first: true,
            epilog_patience: Some(EPILOG_PATIENCE),
        };
        if let Ok(pid) = tools.forker.start(start) {
            tools.pids.insert(pid, self.key);
            self.scribes.push(pid);
        }
    }

    fn set_timer(&mut self, tools: &mut Tools, after: Option<Duration>) {
        let timer = after.map(|after| Instant::now() + after);
        std::mem::replace(&mut self.timer, timer).map(|old| tools.timers.remove(&(old, self.key)));
        tools.timers.extend(timer.map(|due| (due, self.key)));
    }

    pub fn wake(&mut self, tools: &mut Tools) {
        self.set_timer(tools, None);
        match self.phase {
            Phase::Running if self.is_stopping => _ = self.signal(SIGKILL, Reach::All),
            Phase::Journaled if self.stdio.unread_for() >= UNREAD_OUTPUT_LIFE => self.stdio.abandon(tools),
            _ => {}
        }
    }

    pub fn journaled(&mut self, _: &mut Tools) {
        if matches!(self.phase, Phase::Ended(_)) {
            self.phase = Phase::Journaled;
        }
    }

    /// Moves on as far as it can. Says whether it is still needed.
    pub fn advance(&mut self, tools: &mut Tools) -> bool {
        let have_exited = matches!(self.phase, Phase::Running) && self.tasks.iter().all(Task::has_exited);
        if have_exited && self.waits_for_children && !self.is_stopping && self.signal(0, Reach::All) {
            // One that has left its session is not known when it exits.
            self.set_timer(tools, Some(CHILDREN_POLL));
        } else if have_exited {
            self.phase = Phase::Clearing(Duration::from_millis(1));
            self.report_memory_kills(tools);
            std::mem::take(&mut self.late_warnings).into_iter().for_each(|text| self.warn(text, tools));
        }
        let has_server = self.mpi.as_mut().is_some_and(|mpi| mpi.advance(matches!(self.phase, Phase::Running), tools));
        if let Phase::Clearing(pause) = self.phase {
            if self.signal(SIGKILL, Reach::All) || has_server || !self.scribes.is_empty() {
                self.phase = Phase::Clearing((pause * 2).min(Duration::from_secs(1)));
                self.set_timer(tools, Some(pause));
            } else {
                self.end(tools);
            }
        }
        // The client's last piece waits for the journal, so that what it does next finds the step ended.
        self.stdio.pump(matches!(self.phase, Phase::Journaled), tools);
        if !matches!(self.phase, Phase::Journaled) || !self.scribes.is_empty() {
            return true;
        }
        let is_needed = self.stdio.has_unread();
        self.set_timer(tools, is_needed.then_some(UNREAD_OUTPUT_LIFE));
        is_needed
    }

    fn report_memory_kills(&mut self, tools: &mut Tools) {
        let kills: u64 = self.tasks.iter().map(|task| task.oom_kills).sum();
        if kills > 0 {
            let (events, key) = (if kills == 1 { "event" } else { "events" }, self.key);
            let text = format!(
                "Detected {kills} oom_kill {events} in StepId={key}. Some of the step tasks have been OOM Killed."
            );
            self.notify("error", &text, tools);
        }
    }

    fn end(&mut self, tools: &mut Tools) {
        self.set_timer(tools, None);
        let counted: Vec<u64> = self.tasks.iter_mut().map(Task::close_books).collect();
        if let Some((cgroups, groups)) = tools.cgroups.as_mut().zip(self.groups.take()) {
            cgroups.give_back(groups, counted.into_iter(), self.tasks.iter().any(|task| task.oom_kills > 0));
        }
        for task in &self.tasks {
            // The number of a task that exited long ago may be another's by now.
            if tools.pids.get(&task.session) == Some(&self.key) {
                tools.pids.remove(&task.session);
            }
        }
        let unlaunched = if self.launch_error.is_some() { Exit::code(1) } else { Exit::signal(SIGTERM) };
        let remains = Remains {
            at: self.brief.is_some().then(Time::now),
            exit: self.tasks.iter().map(|task| task.exit).max().unwrap_or(unlaunched),
            launch_error: self.launch_error.take(),
            tasks: self.tasks.iter().map(|task| (task.exited, task.usage)).collect(),
        };
        tools.tell(&FromKeeper::Ended(self.key, remains.clone()));
        self.phase = Phase::Ended(remains);
    }
}
