//! Collects the ledgers of many commits and stores them in one transaction, with the journal's
//! sequence, so that each counts exactly once. Listings see their jobs and steps before that.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use anyhow::Result;
use duckdb::{Connection, params};
use muster_schemas::{
    accounting::{JobRecord, KeptText, StepRecord, Totals},
    columns::{JOBS, KEY, STEPS, step_number},
    event::{Ledger, PartHistory},
    facts::Fact,
    ids::{JobId, StepKey},
    job::Job,
    sheet::Cell,
    step::Step,
    time::Time,
};

use crate::{
    cells::{self, Fetched},
    facts::{self, Known},
    recent::{Held, Reach, Recent, RowKey, SharedShelf},
};

/// The latest form of each record. A short job is submitted, run and ended within one of these.
#[derive(Default)]
struct Backlog {
    jobs: BTreeMap<(JobId, u32), Job>,
    steps: BTreeMap<StepKey, Step>,
    histories: Vec<PartHistory>,
    texts: Vec<KeptText>,
    used: HashMap<(JobId, u32), Totals>,
    facts: Vec<(Time, Fact)>,
}

/// A pair of tables, `live_` and `ended_`, and their rows in memory.
struct Tables {
    name: &'static str,
    step_column: &'static str,
    /// The keys of the rows in the first.
    live: HashSet<RowKey>,
    /// Each with its end, if it has ended.
    unstored: BTreeMap<RowKey, (Option<Time>, Held)>,
    shelf: SharedShelf,
}

impl Tables {
    /// `family` and `step_column` are what stands for those in its rows.
    fn load(
        connection: &Connection,
        name: &'static str,
        family: &str,
        step_column: &'static str,
        columns: usize,
    ) -> Result<Self> {
        let sql = format!("SELECT * EXCLUDE (stored), {step_column}, {family} FROM live_{name}");
        let (shelf, mut live) = (SharedShelf::default(), HashSet::new());
        for row in Fetched::by(connection, &sql, &[])?.rows() {
            let key = (row.cell(0).count(), row.cell(1).count() as u32, row.cell(columns).signed());
            let held = Held::of(columns, (0..columns).map(|place| row.cell(place)));
            shelf.write().put(key, row.cell(columns + 1).count(), held);
            live.insert(key);
        }
        let tables = Self { name, step_column, live, unstored: BTreeMap::new(), shelf };
        tables.start_over(connection).map(|()| tables)
    }

    fn start_over(&self, connection: &Connection) -> Result<()> {
        let sql = format!("SELECT max(id), max(ended) FROM ended_{}", self.name);
        let (id, ended) = connection.query_row(&sql, [], |row| row.try_into())?;
        self.shelf.write().start_over(Reach { id, ended });
        Ok(())
    }

    fn show(&mut self, key: RowKey, family: JobId, ended: Option<Time>, row: Held) {
        self.shelf.write().put(key, family.0, row.clone());
        self.unstored.insert(key, (ended, row));
    }

    fn store(&mut self, connection: &Connection, sequence: u64) -> Result<()> {
        let Self { name, step_column, live, unstored, .. } = self;
        let outdated: Vec<&RowKey> = unstored.keys().filter(|key| live.remove(key)).collect();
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
            let mut rows = unstored.values().filter(|(ended, _)| ended.is_some() == wanted).peekable();
            if rows.peek().is_some() {
                let mut appender = connection.appender(&format!("{table}_{name}"))?;
                rows.try_for_each(|(_, row)| cells::append(&mut appender, row.cells().chain([Cell::Count(sequence)])))?;
                appender.flush()?;
            }
        }
        Ok(())
    }

    /// Once the transaction is committed.
    fn settle(&mut self) {
        let mut shelf = self.shelf.write();
        for (key, (ended, _)) in std::mem::take(&mut self.unstored) {
            match ended {
                Some(ended) => shelf.release(key, ended.0),
                None => _ = self.live.insert(key),
            }
        }
    }
}

/// After an error this no longer matches the database, and the process must end.
pub struct Writer {
    connection: Connection,
    backlog: Backlog,
    jobs: Tables,
    steps: Tables,
    pub known: Arc<Known>,
}

impl Writer {
    pub fn new(connection: Connection) -> Result<Self> {
        connection.execute_batch("CREATE TEMP TABLE outdated (id UBIGINT, attempt UINTEGER, step BIGINT)")?;
        Ok(Self {
            jobs: Tables::load(&connection, "jobs", "family", "0::BIGINT", JOBS.len())?,
            steps: Tables::load(&connection, "steps", "id", "step", KEY.len() + STEPS.len())?,
            known: Known::load(&connection, "known")?.into(),
            backlog: Backlog::default(),
            connection,
        })
    }

    pub fn recent(&self) -> Recent {
        Recent { jobs: self.jobs.shelf.clone(), steps: self.steps.shelf.clone() }
    }

    /// For when records have come or gone other than from the journal.
    pub fn start_over(&self) -> Result<()> {
        self.jobs.start_over(&self.connection).and(self.steps.start_over(&self.connection))
    }

    pub fn add(&mut self, ledger: Ledger) {
        let backlog = &mut self.backlog;
        backlog.jobs.extend(ledger.jobs.0.into_iter().map(|job| ((job.id, job.attempt), job)));
        backlog.steps.extend(ledger.steps.into_iter().map(|step| (step.key, step)));
        backlog.histories.extend(ledger.histories);
        backlog.texts.extend(ledger.texts);
        for (at, fact) in ledger.facts {
            match fact {
                Fact::Used(job, totals) => _ = backlog.used.insert(job, totals),
                fact => backlog.facts.push((at, fact)),
            }
        }
    }

    /// Roughly, the records that wait to be stored.
    pub fn waiting(&self) -> usize {
        let Backlog { jobs, steps, texts, facts, .. } = &self.backlog;
        jobs.len() + steps.len() + texts.len() * 10 + facts.len() + self.jobs.unstored.len() + self.steps.unstored.len()
    }

    /// They may change who sees what, and count only once they are stored.
    pub fn has_facts(&self) -> bool {
        !self.backlog.facts.is_empty()
    }

    /// Lets listings see what has been added. Steps come first, so that they are never older than their job's row.
    pub fn show(&mut self) {
        for (StepKey { job, attempt, step: id }, step) in std::mem::take(&mut self.backlog.steps) {
            let (key, record) = ([job.0, attempt.into(), 0].map(Cell::Count), StepRecord::of(&step));
            let cells = key.into_iter().chain(STEPS.iter().map(|column| (column.get)(&record)));
            self.steps.show(
                (job.0, attempt, step_number(id)),
                job,
                step.ended,
                Held::of(KEY.len() + STEPS.len(), cells),
            );
        }
        let used = std::mem::take(&mut self.backlog.used);
        for (key @ (id, attempt), job) in std::mem::take(&mut self.backlog.jobs) {
            let record = JobRecord { used: used.get(&key).copied().unwrap_or_default(), ..JobRecord::of(&job) };
            let row = Held::of(JOBS.len(), JOBS.iter().map(|column| (column.get)(&record)));
            let ended = job.state.is_final().then(|| job.ended.unwrap_or(job.submitted));
            self.jobs.show((id.0, attempt, 0), record.family, ended, row);
        }
    }

    pub fn store(&mut self, sequence: u64) -> Result<()> {
        self.show();
        let (transaction, backlog) = (self.connection.transaction()?, std::mem::take(&mut self.backlog));
        self.jobs.store(&transaction, sequence)?;
        self.steps.store(&transaction, sequence)?;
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
        transaction.execute(&format!("UPDATE progress SET sequence = {sequence}"), [])?;
        transaction.commit()?;
        self.jobs.settle();
        self.steps.settle();
        Ok(())
    }
}
