//! Imported records on their way to accounting. One piece travels while the next is read.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use muster::say;
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    accounting::{JobRecord, StepRecord},
    api::analytics::Import,
    columns::{self, Column, JOBS, KEY, STEPS},
    ids::{JobId, Uid},
    sheet::{Cell, Sheet},
    time::Time,
};
use nix::unistd::{Group, User};

use crate::{analytics::patiently, slurm::submit::new_token};

const PIECE_BYTES: usize = 1 << 20;
const ALWAYS: &str = "id attempt origin family array_id state submitted eligible started ended uid gid user_name";
const HIGHEST_ID: u64 = 1 << 40;
/// That of a user or group that this host does not know. Nobody has it.
pub const NOBODY: u32 = u32::MAX;
/// The bits of an origin that hold an array's index.
const TASK_BITS: u32 = 24;

pub struct Outbox {
    client: Client,
    piece: Import,
    is_travelling: bool,
    job_columns: Vec<&'static Column<JobRecord>>,
    step_columns: Vec<&'static Column<StepRecord>>,
    job_cells: Vec<u8>,
    step_cells: Vec<u8>,
    users: HashMap<(String, u32), (String, u32)>,
    groups: HashMap<String, Option<u32>>,
    jobs: u64,
    pub unfinished: u64,
}

/// A job's id, attempt and origin.
pub type Key = (u64, u32, u64);

impl Outbox {
    pub fn new(client: Client, (of_jobs, of_steps): (Vec<&str>, Vec<&str>)) -> Result<Self> {
        let is_sent = |column: &&Column<JobRecord>| {
            ALWAYS.split(' ').chain(of_jobs.iter().copied()).any(|name| name == column.name)
        };
        let job_columns: Vec<_> = JOBS.iter().filter(is_sent).collect();
        let is_sent = |column: &&Column<StepRecord>| {
            ["step", "state", "started", "ended"].iter().chain(&of_steps).any(|name| *name == column.name)
        };
        let step_columns: Vec<_> = STEPS.iter().filter(is_sent).collect();
        let sheet = |names: &mut dyn Iterator<Item = &str>| Sheet {
            columns: names.map(String::from).collect(),
            ..Sheet::default()
        };
        let jobs = sheet(&mut job_columns.iter().map(|column| column.name));
        let steps = sheet(&mut KEY.into_iter().chain(step_columns.iter().map(|column| column.name)));
        columns::select(JOBS, &of_jobs)?;
        let piece = Import { token: new_token()?, jobs, steps, ..Import::default() };
        let (job_cells, step_cells, users, groups) = Default::default();
        Ok(Self {
            client,
            piece,
            is_travelling: false,
            job_columns,
            step_columns,
            job_cells,
            step_cells,
            users,
            groups,
            jobs: 0,
            unfinished: 0,
        })
    }

    /// Checks a job that has ended, and fills in what follows from the rest. `uid` and `gid` are [`NOBODY`] unless the
    /// file has them, and `submitted` is zero.
    pub fn settle(&mut self, job: &mut JobRecord) -> Result<Key> {
        ensure!((1..=HIGHEST_ID).contains(&job.id.0), "a job's id is between 1 and {HIGHEST_ID}, not {}", job.id);
        let run = &mut job.run;
        let Some(ended) = run.ended else { anyhow::bail!("the job has ended, but has no time of its end") };
        ensure!(run.started.is_none_or(|started| started <= ended), "the job ends before it starts");
        let begun = run.started.unwrap_or(ended);
        job.eligible = job.eligible.map(|eligible| eligible.min(begun));
        let latest = job.eligible.unwrap_or(begun);
        job.submitted = if job.submitted == Time(0) && latest > Time::from_seconds(1 << 28) {
            latest
        } else {
            job.submitted.min(latest)
        };
        job.eligible = job.eligible.or(Some(job.submitted));
        if run.started.is_none() {
            (run.nodes, run.cpus, run.memory_mb, run.gpus, job.billing) = Default::default();
            (run.node_list.clear(), run.gres.clear()).0
        }
        job.family = if job.family == JobId(0) { job.id } else { job.family.min(job.id) };
        // It is the same whenever the job is imported, and orders the runs of one id by their time.
        let task = job.array_id.split_once(['_', '+']).and_then(|(_, task)| {
            task.trim_start_matches('[').split(|c: char| !c.is_ascii_digit()).next()?.parse::<u64>().ok()
        });
        job.origin = (run.started.unwrap_or(job.submitted).seconds() as u64 + 1) << TASK_BITS
            | task.map_or(0, |task| (task + 1) % (1 << TASK_BITS));
        self.identify(job);
        Ok((job.id.0, job.attempt, job.origin))
    }

    /// A name decides. Another site's number counts only where it is nobody else's here, since it gives rights.
    fn identify(&mut self, job: &mut JobRecord) {
        let known = self.users.entry((job.user.clone(), job.uid.0)).or_insert_with_key(|(name, uid)| {
            let holder = || User::from_uid((*uid).into()).ok().flatten();
            match User::from_name(name).ok().flatten() {
                Some(user) => (user.name, user.uid.as_raw()),
                None if name.is_empty() && *uid != NOBODY => (holder().map_or(uid.to_string(), |user| user.name), *uid),
                None => (name.clone(), if holder().is_none() { *uid } else { NOBODY }),
            }
        });
        job.user.clone_from(&known.0);
        job.uid = Uid(known.1);
        if !job.group.is_empty() {
            let find = |name: &String| Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
            job.gid = self.groups.entry(job.group.clone()).or_insert_with_key(find).unwrap_or(job.gid);
        }
    }

    /// One that has been settled, with its steps.
    pub fn put(&mut self, job: &JobRecord) {
        self.jobs += 1;
        self.job_columns.iter().for_each(|column| (column.get)(job).write(&mut self.job_cells));
        job.steps.iter().for_each(|step| self.put_step((job.id.0, job.attempt, job.origin), step));
    }

    pub fn put_step(&mut self, (id, attempt, origin): Key, step: &StepRecord) {
        [id, attempt.into(), origin].into_iter().for_each(|number| Cell::Count(number).write(&mut self.step_cells));
        self.step_columns.iter().for_each(|column| (column.get)(step).write(&mut self.step_cells));
    }

    /// Once a line is bad, the rest is only checked.
    pub fn send_if_full(&mut self, is_in_vain: bool) -> Result<()> {
        if is_in_vain {
            (self.job_cells.clear(), self.step_cells.clear()).0
        }
        // What waited for the end of the file may be many pieces' worth.
        while self.job_cells.len() + self.step_cells.len() >= PIECE_BYTES {
            self.fill_piece()?;
            self.client.begin(&self.piece)?;
            (self.is_travelling, self.piece.piece) = (true, self.piece.piece + 1);
        }
        Ok(())
    }

    fn fill_piece(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_travelling) {
            let deadline = std::time::Instant::now() + 10 * self.client.patience;
            self.client
                .next_answer(Some(deadline))?
                .ok_or(CallError::NoAnswer("accounting".into()))?
                .decode::<Import>()?;
        }
        self.piece.jobs.cells = take_rows(&mut self.job_cells, self.piece.jobs.columns.len())?;
        self.piece.steps.cells = take_rows(&mut self.step_cells, self.piece.steps.columns.len())?;
        Ok(())
    }

    pub fn commit(mut self) -> Result<()> {
        self.send_if_full(false)?;
        self.fill_piece()?;
        self.piece.is_last = true;
        let added = patiently(&mut self.client, &self.piece, "storing")?;
        say!("muster: imported {} jobs and {} steps", added.jobs, added.steps);
        (self.jobs > added.jobs).then(|| say!("muster: {} jobs were there already", self.jobs - added.jobs));
        (self.unfinished > 0).then(|| say!("muster: left out {} jobs that had not ended", self.unfinished));
        Ok(())
    }
}

/// Whole rows, of about a piece's size at most.
fn take_rows(bytes: &mut Vec<u8>, columns: usize) -> Result<bytes::Bytes> {
    if bytes.len() < 2 * PIECE_BYTES {
        return Ok(std::mem::take(bytes).into());
    }
    let mut cells = muster_schemas::sheet::Cells(bytes);
    while bytes.len() - cells.0.len() < PIECE_BYTES {
        (0..columns).try_for_each(|_| cells.read().map(drop))?;
    }
    Ok(bytes.drain(..bytes.len() - cells.0.len()).collect())
}

/// The second in which the run began, or was submitted if it never began.
pub fn begun((.., origin): Key) -> i64 {
    (origin >> TASK_BITS) as i64 - 1
}
