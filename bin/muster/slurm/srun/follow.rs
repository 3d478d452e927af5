//! Reads each node's output and exits until the step has ended.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use muster::say;
use muster_bus::client::{Answer, CallError, Client, Ticket};
use muster_schemas::{
    api::{
        Refusal,
        node::{Output, ReadOutput},
        scheduler::{Action, AwaitStep, Control, SignalTarget},
    },
    job::{Exit, JobState},
    step::Step,
};
use nix::libc::SIGTERM;

use super::{exits::Exits, output::Printer};
use crate::slurm::submit::Options;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long tasks get to heed SIGTERM when another has failed.
const FAILURE_GRACE: Duration = Duration::from_secs(5);

enum Awaiting {
    /// From the node at this place in the step.
    Output(usize),
    End,
}

struct Reading {
    piece: u64,
    /// When to ask again, after a node said that it does not have the step.
    retry: Option<Instant>,
    pause: Duration,
    is_done: bool,
}

struct Follower<'a> {
    client: &'a mut Client,
    options: &'a Options,
    step: &'a Step,
    printer: Printer,
    exits: Exits,
    tickets: HashMap<Ticket, Awaiting>,
    nodes: Vec<Reading>,
    unfinished: usize,
    has_asked_for_end: bool,
    /// The scheduler has said that the step is over.
    has_ended: bool,
    is_stopping: bool,
    /// When to kill the tasks that are left.
    cut_off: Option<Instant>,
}

/// Returns the worst exit among the tasks.
pub fn until_ended(client: &mut Client, options: &Options, step: &Step, printer: Printer) -> Result<Exit> {
    let nodes =
        step.shares.iter().map(|_| Reading { piece: 0, retry: None, pause: FIRST_PAUSE, is_done: false }).collect();
    let (exits, unfinished, tickets) = (Exits::default(), step.shares.len(), HashMap::new());
    let mut follower = Follower {
        client,
        options,
        step,
        printer,
        exits,
        tickets,
        nodes,
        unfinished,
        has_asked_for_end: false,
        has_ended: false,
        is_stopping: false,
        cut_off: None,
    };
    (0..unfinished).try_for_each(|place| follower.read(place))?;
    while follower.unfinished > 0 {
        let retries = follower.nodes.iter().filter(|_| follower.has_asked_for_end).filter_map(|node| node.retry);
        let wake = retries.chain(follower.cut_off).chain(follower.exits.report_due()).min();
        match follower.client.next_answer(wake)? {
            Some(answer) => follower.take(answer)?,
            None => follower.wake()?,
        }
    }
    follower.printer.finish()?;
    follower.exits.report(step);
    Ok(follower.exits.worst())
}

impl Follower<'_> {
    fn read(&mut self, place: usize) -> Result<()> {
        let call = ReadOutput {
            node: self.step.shares[place].node.clone(),
            key: self.step.key,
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
            Some(Awaiting::End) => {
                self.has_ended = true;
                if answer.decode::<AwaitStep>().is_ok_and(|step| step.outcome().state == JobState::NodeFail) {
                    say!("srun: error: Node failure ended StepId={}", self.step.key);
                }
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// The launch has not reached the node yet, or the node has lost it or was told not to start it.
    fn miss(&mut self, place: usize) -> Result<()> {
        let node = &mut self.nodes[place];
        if self.has_ended {
            (node.is_done, self.unfinished) = (true, self.unfinished - 1);
            self.exits.note_lost();
            say!("srun: error: {}: the step ended without word from its tasks", self.step.shares[place].node);
            return Ok(());
        }
        (node.retry, node.pause) = (Some(Instant::now() + node.pause), LONGEST_PAUSE.min(node.pause * 2));
        if !std::mem::replace(&mut self.has_asked_for_end, true) {
            self.tickets.insert(self.client.begin(&AwaitStep { key: self.step.key })?, Awaiting::End);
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
        if output.stopping && !std::mem::replace(&mut self.is_stopping, true) && !self.options.quiet {
            say!("srun: Job step aborted: Waiting for job step to finish.");
        }
        self.printer.notice(&output.notices)?;
        for (rank, exit) in output.exits {
            self.exits.note(place, rank, exit);
            if let Some(seconds) = self.options.straggler_seconds.filter(|_| !self.is_stopping) {
                self.cut_off.get_or_insert(Instant::now() + Duration::from_secs(seconds));
            }
            if self.options.kill_on_bad_exit && !exit.is_success() && !std::mem::replace(&mut self.is_stopping, true) {
                self.exits.report(self.step);
                say!("srun: Terminating StepId={}", self.step.key);
                self.client.begin(&Control::of(
                    self.step.key,
                    Action::Signal { signal: SIGTERM, target: SignalTarget::Steps },
                ))?;
                self.cut_off = Some(Instant::now() + FAILURE_GRACE);
            }
        }
        if output.last {
            super::input::note_finished(&self.step.shares[place].node);
            self.exits.expect(place, self.step.shares[place].tasks);
        }
        Ok(())
    }

    fn wake(&mut self) -> Result<()> {
        let now = Instant::now();
        if self.exits.report_due().is_some_and(|due| due <= now) {
            self.exits.report(self.step);
        }
        if self.cut_off.take_if(|due| *due <= now).is_some() {
            if let Some(seconds) = self.options.straggler_seconds {
                say!("srun: First task exited {seconds}s ago\nsrun: Terminating StepId={}", self.step.key);
            }
            self.client.begin(&Control::of(self.step.key, Action::Cancel))?;
        }
        for place in 0..self.nodes.len() {
            if self.nodes[place].retry.take_if(|due| *due <= now).is_some() {
                self.read(place)?;
            }
        }
        Ok(())
    }
}
