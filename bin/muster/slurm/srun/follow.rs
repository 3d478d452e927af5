//! Reads each node's output and exits until the step has ended.

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    time::{Duration, Instant},
};

use anyhow::Result;
use muster::say;
use muster_bus::client::{Answer, CallError, Client, Ticket};
use muster_schemas::{
    api::{
        Refusal,
        node::{Output, ReadOutput},
        scheduler::{Action, AwaitStep, SignalTarget},
    },
    ids::StepKey,
    job::{Exit, JobState},
    request::Share,
    step::Step,
};
use nix::libc::SIGTERM;

use super::{exits::Exits, output::Printer};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long tasks get to heed SIGTERM when another has failed.
const FAILURE_GRACE: Duration = Duration::from_secs(5);

enum Awaiting {
    /// From the node at this place in the step.
    Output(usize),
    End(StepKey),
}

struct Reading {
    piece: u64,
    pause: Duration,
    is_done: bool,
}

#[derive(Default)]
pub struct Conduct {
    pub quiet: bool,
    pub hides_exits: bool,
    pub kill_on_bad_exit: bool,
    pub kill_on_oom: bool,
    /// How long the other tasks get after the first has exited.
    pub straggler_seconds: Option<u64>,
}

struct Follower<'a> {
    client: &'a mut Client,
    conduct: Conduct,
    steps: &'a [Step],
    /// Those of every step, with `nodes` beside them.
    parts: Vec<(StepKey, &'a Share)>,
    printer: Printer,
    exits: Exits,
    tickets: HashMap<Ticket, Awaiting>,
    nodes: Vec<Reading>,
    /// When to ask again, for each place whose node said that it does not have the step.
    retries: BTreeSet<(Instant, usize)>,
    unfinished: usize,
    /// For each step whose end has been asked for, whether the scheduler has said that it is over.
    ends: HashMap<StepKey, bool>,
    is_stopping: bool,
    /// When to kill the tasks that are left.
    cut_off: Option<Instant>,
}

/// Returns the worst exit among the tasks.
pub fn until_ended(client: &mut Client, conduct: Conduct, steps: &[Step], printer: Printer) -> Result<Exit> {
    let parts: Vec<_> = steps.iter().flat_map(|step| step.shares.iter().map(|share| (step.key, share))).collect();
    let nodes = parts.iter().map(|_| Reading { piece: 0, pause: FIRST_PAUSE, is_done: false }).collect();
    let (mut exits, unfinished, tickets) = (Exits::default(), parts.len(), HashMap::new());
    exits.is_silent = conduct.hides_exits;
    let mut follower = Follower {
        client,
        conduct,
        steps,
        parts,
        printer,
        exits,
        tickets,
        nodes,
        retries: BTreeSet::new(),
        unfinished,
        ends: HashMap::new(),
        is_stopping: false,
        cut_off: None,
    };
    (0..unfinished).try_for_each(|place| follower.read(place))?;
    while follower.unfinished > 0 {
        let retry = follower.retries.first().map(|(due, _)| *due);
        let wake = retry.into_iter().chain(follower.cut_off).chain(follower.exits.report_due()).min();
        match follower.client.next_answer(wake)? {
            Some(answer) => follower.take(answer)?,
            None => follower.wake()?,
        }
    }
    follower.printer.finish()?;
    follower.exits.report(&follower.parts);
    Ok(follower.exits.worst())
}

impl Follower<'_> {
    fn read(&mut self, place: usize) -> Result<()> {
        let call = ReadOutput {
            node: self.parts[place].1.node.clone(),
            key: self.parts[place].0,
            piece: self.nodes[place].piece,
        };
        if self.nodes[place].is_done {
            // This only lets the node drop the last piece.
            self.client.send_once(&call);
        } else {
            self.tickets.insert(self.client.begin(&call)?, Awaiting::Output(place));
        }
        Ok(())
    }

    fn take(&mut self, answer: Answer) -> Result<()> {
        match self.tickets.remove(&answer.ticket) {
            Some(Awaiting::Output(place)) => match answer.decode::<ReadOutput>() {
                Err(CallError::Refused(Refusal::UnknownStep)) => self.miss(place),
                output => self.show(place, output?),
            },
            Some(Awaiting::End(key)) => {
                self.ends.insert(key, true);
                if answer.decode::<AwaitStep>().is_ok_and(|step| step.outcome().state == JobState::NodeFail) {
                    say!("srun: error: Node failure ended StepId={key}");
                }
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// The launch has not reached the node yet, or the node has lost it or was told not to start it.
    fn miss(&mut self, place: usize) -> Result<()> {
        let node = &mut self.nodes[place];
        if self.ends.get(&self.parts[place].0) == Some(&true) {
            (node.is_done, self.unfinished) = (true, self.unfinished - 1);
            self.exits.note_lost();
            say!("srun: error: {}: the step ended without word from its tasks", self.parts[place].1.node);
            return Ok(());
        }
        self.retries.insert((Instant::now() + node.pause, place));
        node.pause = LONGEST_PAUSE.min(node.pause * 2);
        if let Entry::Vacant(end) = self.ends.entry(self.parts[place].0) {
            end.insert(false);
            self.tickets.insert(
                self.client.begin(&AwaitStep { key: self.parts[place].0 })?,
                Awaiting::End(self.parts[place].0),
            );
        }
        Ok(())
    }

    fn show(&mut self, place: usize, output: Output) -> Result<()> {
        // The next piece is on its way while this one is written.
        self.nodes[place].piece += 1;
        self.nodes[place].is_done = output.last;
        self.unfinished -= usize::from(output.last);
        self.read(place)?;
        self.printer.print(output.chunks)?;
        if output.stopping && !std::mem::replace(&mut self.is_stopping, true) && !self.conduct.quiet {
            say!("srun: Job step aborted: Waiting for job step to finish.");
        }
        self.printer.notice(&output.notices)?;
        for (rank, exit) in output.exits {
            self.exits.note(place, rank, exit);
            if let Some(seconds) = self.conduct.straggler_seconds.filter(|_| !self.is_stopping) {
                self.cut_off.get_or_insert(Instant::now() + Duration::from_secs(seconds));
            }
            let is_fatal = (self.conduct.kill_on_bad_exit && !exit.is_success())
                || (self.conduct.kill_on_oom && exit == Exit::OUT_OF_MEMORY);
            if is_fatal && !std::mem::replace(&mut self.is_stopping, true) {
                self.exits.report(&self.parts);
                say!("srun: Terminating StepId={}", self.steps[0].key);
                self.client.begin(&super::control(
                    self.steps,
                    Action::Signal { signal: SIGTERM, target: SignalTarget::Steps },
                ))?;
                self.cut_off = Some(Instant::now() + FAILURE_GRACE);
            }
        }
        if output.last {
            super::input::note_finished(self.parts[place].0, &self.parts[place].1.node);
            self.exits.expect(place, self.parts[place].1.tasks);
        }
        Ok(())
    }

    fn wake(&mut self) -> Result<()> {
        let now = Instant::now();
        if self.exits.report_due().is_some_and(|due| due <= now) {
            self.exits.report(&self.parts);
        }
        if self.cut_off.take_if(|due| *due <= now).is_some() {
            if let Some(seconds) = self.conduct.straggler_seconds {
                say!("srun: First task exited {seconds}s ago\nsrun: Terminating StepId={}", self.steps[0].key);
            }
            self.client.begin(&super::control(self.steps, Action::Cancel))?;
        }
        let later = self.retries.split_off(&(now, usize::MAX));
        std::mem::replace(&mut self.retries, later).into_iter().try_for_each(|(_, place)| self.read(place))
    }
}
