//! Reports the tasks that fail, several to a line.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, Instant},
};

use muster::say;
use muster_schemas::{ids::StepKey, job::Exit, request::Share, text::IndexSet};

use crate::slurm::signals;

/// Tasks that fail within this time of each other share a line.
const GATHERING: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Exits {
    /// The ranks, by their node's place in the step and how they ended.
    unreported: BTreeMap<(usize, Exit), BTreeSet<u32>>,
    due: Option<Instant>,
    counts: HashMap<usize, u32>,
    worst: Exit,
    pub is_silent: bool,
}

impl Exits {
    pub fn note(&mut self, node: usize, rank: u32, exit: Exit) {
        self.worst = self.worst.max(exit);
        *self.counts.entry(node).or_default() += 1;
        if !exit.is_success() && !self.is_silent {
            self.unreported.entry((node, exit)).or_default().insert(rank);
            self.due.get_or_insert(Instant::now() + GATHERING);
        }
    }

    /// Some tasks' exits will never be known.
    pub fn note_lost(&mut self) {
        self.worst = self.worst.max(Exit::code(1));
    }

    /// The node has said all. Fewer exits than tasks mean that some could not be launched.
    pub fn expect(&mut self, node: usize, tasks: u32) {
        if self.counts.get(&node) != Some(&tasks) {
            self.note_lost();
        }
    }

    pub fn worst(&self) -> Exit {
        self.worst
    }

    pub fn report_due(&self) -> Option<Instant> {
        self.due
    }

    pub fn report(&mut self, parts: &[(StepKey, &Share)]) {
        self.due = None;
        for ((node, exit), ranks) in std::mem::take(&mut self.unreported) {
            let how = match exit {
                Exit::OUT_OF_MEMORY => "Out Of Memory".into(),
                Exit { signal: 0, code } => format!("Exited with exit code {code}"),
                Exit { signal, .. } => signals::describe(signal.into()),
            };
            let noun = if ranks.len() == 1 { "task" } else { "tasks" };
            say!("srun: error: {}: {noun} {}: {how}", parts[node].1.node, ranks.into_iter().collect::<IndexSet>());
        }
    }
}
