//! Collects the ledgers of many commits and stores them in one transaction, with the journal's
//! sequence, so that each counts exactly once.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use anyhow::Result;
use duckdb::{Connection, params};
use muster_schemas::{
    accounting::{JobRecord, KeptText, StepRecord, Totals},
    columns::{JOBS, STEPS, step_number},
    event::{Ledger, PartHistory},
    facts::Fact,
    ids::{JobId, StepKey},
    job::Job,
    sheet::Cell,
    step::Step,
    time::Time,
};

use crate::{
    cells,
    facts::{self, Known},
};

/// A job's id and attempt, and a step's number.
type RowKey = (u64, u32, i64);

/// The latest form of each record. A short job is submitted, run and ended within one of these.
#[derive(Default)]
pub struct Backlog {
    jobs: BTreeMap<(JobId, u32), Job>,
    steps: BTreeMap<StepKey, Step>,
    histories: Vec<PartHistory>,
    texts: Vec<KeptText>,
    used: HashMap<(JobId, u32), Totals>,
    facts: Vec<(Time, Fact)>,
}

impl Backlog {
    pub fn add(&mut self, ledger: Ledger) {
        self.jobs.extend(ledger.jobs.0.into_iter().map(|job| ((job.id, job.attempt), job)));
        self.steps.extend(ledger.steps.into_iter().map(|step| (step.key, step)));
        self.histories.extend(ledger.histories);
        self.texts.extend(ledger.texts);
        for (at, fact) in ledger.facts {
            match fact {
                Fact::Used(job, totals) => _ = self.used.insert(job, totals),
                fact => self.facts.push((at, fact)),
            }
        }
    }

    pub fn len(&self) -> usize {
        self.jobs.len() + self.steps.len() + self.texts.len() * 10 + self.facts.len()
    }
}

/// A pair of tables, `live_` and `ended_`, and the keys of the rows in the first.
struct Tables {
    name: &'static str,
    step_column: &'static str,
    live: HashSet<RowKey>,
}

impl Tables {
    fn load(connection: &Connection, name: &'static str, step_column: &'static str) -> Result<Self> {
        let mut keys = connection.prepare(&format!("SELECT id, attempt, {step_column} FROM live_{name}"))?;
        let live = keys.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
        Ok(Self { name, step_column, live })
    }

    /// Each record is its key, whether it has ended, and the thing that `append` makes a row of.
    fn replace<T>(
        &mut self,
        connection: &Connection,
        records: Vec<(RowKey, bool, T)>,
        append: impl Fn(&mut duckdb::Appender, &T) -> duckdb::Result<()>,
    ) -> Result<()> {
        let Self { name, step_column, live } = self;
        let outdated: Vec<&RowKey> = records.iter().map(|(key, ..)| key).filter(|key| live.remove(key)).collect();
        if live.is_empty() && !outdated.is_empty() {
            connection.execute_batch(&format!("TRUNCATE live_{name}"))?;
        } else if !outdated.is_empty() {
            let mut keys = connection.appender("outdated")?;
            outdated.iter().try_for_each(|(id, attempt, step)| keys.append_row(params![id, attempt, step]))?;
            keys.flush()?;
            connection.execute_batch(&format!(
                "DELETE FROM live_{name} WHERE (id, attempt, {step_column}) IN (FROM outdated); TRUNCATE outdated"
            ))?;
        }
        for (table, wanted) in [("live", false), ("ended", true)] {
            let mut rows = records.iter().filter(|(_, has_ended, _)| *has_ended == wanted).peekable();
            if rows.peek().is_some() {
                let mut appender = connection.appender(&format!("{table}_{name}"))?;
                rows.try_for_each(|(.., record)| append(&mut appender, record))?;
                appender.flush()?;
            }
        }
        live.extend(records.iter().filter(|(_, has_ended, _)| !has_ended).map(|(key, ..)| key));
        Ok(())
    }
}

/// After an error this no longer matches the database, and the process must end.
pub struct Writer {
    connection: Connection,
    jobs: Tables,
    steps: Tables,
    pub known: Arc<Known>,
}

impl Writer {
    pub fn new(connection: Connection) -> Result<Self> {
        connection.execute_batch("CREATE TEMP TABLE outdated (id UBIGINT, attempt UINTEGER, step BIGINT)")?;
        Ok(Self {
            jobs: Tables::load(&connection, "jobs", "0::BIGINT")?,
            steps: Tables::load(&connection, "steps", "step")?,
            known: Known::load(&connection, "known")?.into(),
            connection,
        })
    }

    pub fn has_live(&self) -> bool {
        !self.jobs.live.is_empty() || !self.steps.live.is_empty()
    }

    pub fn store(&mut self, backlog: Backlog, sequence: u64) -> Result<()> {
        let transaction = self.connection.transaction()?;
        let jobs = backlog.jobs.values().map(|job| ((job.id.0, job.attempt, 0), job.state.is_final(), job));
        self.jobs.replace(&transaction, jobs.collect(), |appender, job| {
            let used = backlog.used.get(&(job.id, job.attempt)).copied().unwrap_or_default();
            let record = JobRecord { used, ..JobRecord::of(job) };
            cells::append(appender, JOBS.iter().map(|column| (column.get)(&record)).chain([Cell::Count(sequence)]))
        })?;
        let steps = backlog
            .steps
            .iter()
            .map(|(key, step)| ((key.job.0, key.attempt, step_number(key.step)), step.ended.is_some(), step));
        self.steps.replace(&transaction, steps.collect(), |appender, step| {
            let (key, record) = ([step.key.job.0, step.key.attempt.into(), 0].map(Cell::Count), StepRecord::of(step));
            let row = key.into_iter().chain(STEPS.iter().map(|column| (column.get)(&record)));
            cells::append(appender, row.chain([Cell::Count(sequence)]))
        })?;
        if !backlog.histories.is_empty() {
            let mut appender = transaction.appender("history")?;
            for PartHistory { key, node, points } in &backlog.histories {
                for point in points {
                    appender.append_row(params![
                        key.job.0,
                        key.attempt,
                        0,
                        step_number(key.step),
                        &**node,
                        point.until.0,
                        point.cpu_us,
                        point.peak_cpus,
                        point.peak_rss_bytes,
                        point.read_bytes,
                        point.written_bytes,
                        point.gpu_us,
                        point.peak_gpu_bytes,
                        point.gpu_millijoules,
                        point.peak_gpu_mhz,
                        sequence
                    ])?;
                }
            }
            appender.flush()?;
        }
        if !backlog.texts.is_empty() {
            let mut appender = transaction.appender("texts")?;
            backlog.texts.iter().try_for_each(|text| {
                appender.append_row(params![text.job.0, text.owner.0, text.kind as u8, &text.bytes[..]])
            })?;
            appender.flush()?;
        }
        facts::store(&transaction, backlog.facts, &mut self.known)?;
        transaction.execute("UPDATE progress SET sequence = ?", [sequence])?;
        Ok(transaction.commit()?)
    }
}
