//! `sacct`'s question. Only the columns that are asked for are read, and a long answer is given in parts.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use duckdb::{Connection, OptionalExt, params, params_from_iter, types::Value};
use itertools::Itertools;
use muster_schemas::{
    accounting::JobRecord,
    api::{
        Refusal,
        accounting::{GetHistories, GetKept, ListRecords, Packed, QueryJobs},
    },
    columns::{self, JOBS, STEPS},
    event::PartHistory,
    ids::{JobId, Name, Selector, StepId, StepKey},
    job::JobState,
    sheet::{Cell, Cells},
    text::hostlist,
    time::Time,
    usage::HistoryPoint,
};

use crate::{
    cells::{Fetched, Row},
    conditions::Conditions,
    sight::Sight,
};

/// The jobs in one part of a long answer, give or take a large array.
const PART_JOBS: usize = 30_000;
/// Parts are made of runs of this many ids.
const RUN_BITS: u32 = 10;
const WHOLE_JOBS: usize = 2_000_000;
const HISTORY_POINTS: usize = 2_000_000;
/// What orders and sifts the jobs, and the same for steps. They come first in a row.
const JOB_KEYS: [&str; 6] = ["id", "attempt", "origin", "family", "array_id", "state"];
const STEP_KEYS: [&str; 4] = ["id", "attempt", "origin", "step"];

pub struct Reader<'a> {
    pub connection: &'a Connection,
    pub sight: &'a Sight<'a>,
    /// Unless some job has not ended, the `live_` tables need not be asked.
    pub has_live: bool,
}

struct Entry<'a> {
    row: Row<'a>,
    /// Its id, attempt and origin.
    key: (u64, u64, u64),
    family: u64,
    /// An array's tasks stand together, in order, and the tasks that are still folded come last.
    task: Option<u32>,
}

impl<'a> Entry<'a> {
    fn of(row: Row<'a>) -> Self {
        let task = row.text(4).split_once(['_', '+']).map(|(_, task)| task.parse().unwrap_or(u32::MAX));
        Self { row, key: key_of(row), family: row.cell(3).count(), task }
    }

    /// Whether the selector names this record, or a task that is folded into it.
    fn is_named_by(&self, selector: &Selector) -> bool {
        let array_id = self.row.text(4);
        match &selector.tasks {
            None => selector.offset.is_none_or(|offset| array_id == format!("{}+{offset}", selector.job)),
            Some(tasks) => {
                let held = array_id.parse::<Selector>().ok().and_then(|own| own.tasks);
                self.family == selector.job.0 && held.is_some_and(|held| !held.intersection(tasks).is_empty())
            }
        }
    }

    /// Imported jobs may share an id with others, and all of those are listed unless the id was asked for.
    fn gives_way_to(&self, later: &Self, is_by_id: bool) -> bool {
        let is_own = self.key.2 == 0 && later.key.2 == 0;
        let may_rerun =
            || [JobState::NodeFail, JobState::Preempted].iter().any(|state| state.name() == self.row.text(5));
        self.key.0 == later.key.0 && (is_own || (self.task == later.task && (is_by_id || may_rerun())))
    }
}

fn key_of(row: Row) -> (u64, u64, u64) {
    (row.cell(0).count(), row.cell(1).count(), row.cell(2).count())
}

/// Whether the span between two columns meets the window. An open end is the present.
fn overlaps(from: &str, to: &str, query: &QueryJobs) -> String {
    let (since, until) = (query.since.unwrap_or(Time(i64::MIN + 1)).0, query.until.unwrap_or(Time(i64::MAX)).0);
    format!("{from} <= {until} AND ({to} IS NULL OR {to} >= {since})")
}

/// The columns to fetch, and the place among them of each that is wanted.
fn with_keys<'a>(keys: &[&'a str], wanted: impl Iterator<Item = &'a str>) -> (String, Vec<usize>) {
    let mut all = keys.to_vec();
    let mut place = |name| all.iter().position(|known| *known == name).unwrap_or_else(|| (all.len(), all.push(name)).0);
    let places = wanted.map(&mut place).collect();
    (all.join(", "), places)
}

impl Reader<'_> {
    fn conditions(&self, query: &QueryJobs) -> Conditions {
        let mut all = Conditions::of(&query.filter, &query.user_names, self.sight.jobs(&["jobs"]));
        let (states, has_window) = (&query.filter.states, query.since.or(query.until).is_some());
        let in_state = |state: &JobState| match state {
            JobState::Pending if has_window => overlaps("submitted", "coalesce(started, ended)", query),
            JobState::Running if has_window => overlaps("started", "ended", query),
            _ => format!("state = '{}' AND {}", state.name(), overlaps("coalesce(ended, submitted)", "ended", query)),
        };
        match states.is_empty() {
            // As in Slurm, a job that is held back is not yet in any window.
            true if has_window => all.clauses.push(overlaps("coalesce(eligible, ended)", "ended", query)),
            true => {}
            false => {
                all.clauses.push(states.iter().unique().map(|state| format!("({})", in_state(state))).join(" OR "))
            }
        }
        all
    }

    /// The rows of both tables. `of_ended` follows from the condition there, and lets DuckDB skip blocks.
    fn select(&self, table: &str, columns: &str, condition: &str, of_ended: &str) -> String {
        let ended = format!("SELECT {columns} FROM ended_{table} WHERE {condition}{of_ended}");
        if self.has_live {
            format!("{ended} UNION ALL SELECT {columns} FROM live_{table} WHERE {condition}")
        } else {
            ended
        }
    }

    fn select_jobs(&self, query: &QueryJobs, columns: &str, conditions: &Conditions) -> String {
        let since = query.since.map(|since| format!(" AND ended >= {}", since.0));
        let until = query.until.map(|until| format!(" AND submitted <= {}", until.0));
        self.select("jobs", columns, &conditions.sql(), &[since, until].into_iter().flatten().join(""))
    }

    /// All of the answer at once, as records.
    pub fn records(&self, query: QueryJobs) -> Result<Vec<JobRecord>> {
        let of_steps = STEPS.iter().take_while(|column| query.with_usage || column.name != "measured_tasks");
        let steps = of_steps.filter(|_| query.with_steps).map(|column| column.name.into()).collect();
        let call = ListRecords { query, jobs: columns::names(JOBS), steps, part: None };
        let packed = self.list_up_to(&call, WHOLE_JOBS)?;
        Refusal::check_limit("The number of jobs", if packed.parts.is_empty() { 0 } else { usize::MAX }, WHOLE_JOBS)?;
        let (mut unpacker, mut cells, mut jobs) = (call.unpacker()?, Cells(&packed.cells), Vec::new());
        while !cells.is_empty() {
            unpacker.read(&mut cells, jobs.push_mut(JobRecord::default()))?;
        }
        Ok(jobs)
    }

    pub fn list(&self, call: &ListRecords) -> Result<Packed> {
        self.list_up_to(call, PART_JOBS)
    }

    fn list_up_to(&self, call: &ListRecords, most: usize) -> Result<Packed> {
        let (query, mut conditions) = (&call.query, self.conditions(&call.query));
        self.check_users(if call.part.is_none() { &query.user_names } else { &[] })?;
        let wanted = columns::select(JOBS, &call.jobs)?.into_iter().map(|column| column.name);
        let more = [(!query.filter.nodes.is_empty(), "node_list"), (query.latest.is_some(), "ended")];
        let keys = JOB_KEYS.into_iter().chain(more.iter().filter(|(is_needed, _)| *is_needed).map(|(_, name)| *name));
        let (columns, places) = with_keys(&keys.collect_vec(), wanted);
        conditions.clauses.extend(call.part.map(|(first, last)| format!("family BETWEEN {first} AND {last}")));
        // A part is no larger than was planned, unless the caller made it up.
        let most = if call.part.is_some() { WHOLE_JOBS } else { most };
        let limit = query.latest.map_or(format!("LIMIT {}", most + 1), |count| {
            format!("ORDER BY ended DESC LIMIT {}", most.min(count as usize))
        });
        let sql = format!("{} {limit}", self.select_jobs(query, &columns, &conditions));
        let fetched = Fetched::by(self.connection, &sql, &conditions.parameters)?;
        if fetched.len() > most {
            Refusal::check_limit("The number of jobs", call.part.map_or(0, |_| fetched.len()), most)?;
            return Ok(Packed { parts: self.plan(query, &conditions)?, ..Packed::default() });
        }
        let selectors = query.filter.jobs.iter().into_group_map_by(|selector| selector.job.0);
        let naming = |job: &Entry| {
            let by_id = [job.key.0, job.family].into_iter().filter_map(|id| selectors.get(&id)).flatten();
            by_id.filter(|selector| job.is_named_by(selector)).map(|selector| selector.step).collect_vec()
        };
        let mut jobs = sifted(&fetched, query);
        jobs.retain(|job| selectors.is_empty() || !naming(job).is_empty());
        let (steps, step_places) = self.steps(&jobs, &call.steps)?;
        let mut steps =
            steps.iter().flat_map(Fetched::rows).map(|row| (key_of(row), row.cell(3).signed(), row)).collect_vec();
        steps.sort_by_key(|(key, step, _)| (*key, *step));
        let (mut cells, mut next) = (Vec::with_capacity(64 * (jobs.len() + steps.len())), 0);
        for job in &jobs {
            places.iter().for_each(|place| job.row.cell(*place).write(&mut cells));
            // Jobs mostly come in the order of their ids too.
            if steps.get(next).is_none_or(|(key, ..)| *key != job.key) {
                next = steps.partition_point(|(key, ..)| *key < job.key);
            }
            let own = &steps[next..][..steps[next..].iter().take_while(|(key, ..)| *key == job.key).count()];
            next += own.len();
            let named = if selectors.is_empty() { Vec::new() } else { naming(job) };
            let is_whole = named.is_empty() || named.contains(&None);
            let own = own.iter().filter(|(_, step, _)| is_whole || named.contains(&Some(columns::step_of(*step))));
            Cell::Count(own.clone().count() as u64).write(&mut cells);
            own.for_each(|(.., row)| step_places.iter().for_each(|place| row.cell(*place).write(&mut cells)));
        }
        Ok(Packed { cells: cells.into(), ..Packed::default() })
    }

    fn plan(&self, query: &QueryJobs, conditions: &Conditions) -> Result<Vec<(JobId, JobId)>> {
        let families = self.select_jobs(query, "family", conditions);
        let mut runs = self
            .connection
            .prepare(&format!("SELECT family >> {RUN_BITS}, count(*) FROM ({families}) GROUP BY 1 ORDER BY 1"))?;
        let (mut parts, mut size) = (Vec::<(JobId, JobId)>::new(), usize::MAX);
        for run in runs.query_map(params_from_iter(&conditions.parameters), |row| row.try_into())? {
            let (run, count): (u64, usize) = run?;
            let (first, last) = (JobId(run << RUN_BITS), JobId(((run + 1) << RUN_BITS) - 1));
            match parts.last_mut().filter(|_| size.saturating_add(count) <= PART_JOBS) {
                Some(part) => (part.1, size) = (last, size + count),
                None => (size, ()) = (count, parts.push((first, last))),
            }
        }
        Ok(parts)
    }

    /// A name that this host does not know is a mistake, unless imported jobs have it.
    fn check_users(&self, names: &[String]) -> Result<()> {
        for name in names {
            let visible = self.sight.jobs(&["jobs"]).unwrap_or("true".into());
            let mut known =
                self.connection.prepare(&format!("SELECT 1 FROM jobs WHERE user_name = ? AND ({visible}) LIMIT 1"))?;
            anyhow::ensure!(known.exists([name])?, Refusal::UnknownUser(name.clone()));
        }
        Ok(())
    }

    fn steps(&self, jobs: &[Entry], wanted: &[String]) -> Result<(Option<Fetched>, Vec<usize>)> {
        let (columns, places) =
            with_keys(&STEP_KEYS, columns::select(STEPS, wanted)?.into_iter().map(|column| column.name));
        let ids = || jobs.iter().map(|job| job.key.0);
        let Some((first, last)) = ids().minmax().into_option().filter(|_| !wanted.is_empty()) else {
            return Ok((None, places));
        };
        let between = format!("id BETWEEN {first} AND {last}");
        let fetched = match last - first < 2 * jobs.len() as u64 + 1000 {
            true => Fetched::by(self.connection, &self.select("steps", &columns, &between, ""), &[]),
            false => {
                let listed = format!("{between} AND id IN (SELECT unnest(string_split($1, ','))::UBIGINT)");
                Fetched::by(
                    self.connection,
                    &self.select("steps", &columns, &listed, ""),
                    &[Value::Text(ids().join(","))],
                )
            }
        };
        Ok((Some(fetched?), places))
    }

    pub fn histories(&self, GetHistories { job, attempt, origin }: GetHistories) -> Result<Vec<PartHistory>> {
        let key = format!("id = {job} AND attempt = {attempt} AND origin = {origin}");
        if let Some(visible) = self.sight.jobs(&["jobs"]) {
            let mut seen = self.connection.prepare(&format!("SELECT 1 FROM jobs WHERE {key} AND ({visible})"))?;
            anyhow::ensure!(seen.exists([])?, Refusal::UnknownJob);
        }
        let mut points = self.connection.prepare(&format!(
            "SELECT step, node, until, cpu_us, peak_cpus, peak_rss_bytes, read_bytes, written_bytes, gpu_us, peak_gpu_bytes, \
             gpu_millijoules, peak_gpu_mhz FROM history WHERE {key} ORDER BY until LIMIT {}",
            HISTORY_POINTS + 1
        ))?;
        let (mut rows, mut count) = (points.query([])?, 0);
        let mut parts: HashMap<(StepId, String), Vec<HistoryPoint>> = HashMap::new();
        while let Some(row) = rows.next()? {
            count += 1;
            parts.entry((columns::step_of(row.get(0)?), row.get(1)?)).or_default().push(HistoryPoint {
                until: Time(row.get(2)?),
                cpu_us: row.get(3)?,
                peak_cpus: row.get(4)?,
                peak_rss_bytes: row.get(5)?,
                read_bytes: row.get(6)?,
                written_bytes: row.get(7)?,
                gpu_us: row.get(8)?,
                peak_gpu_bytes: row.get(9)?,
                gpu_millijoules: row.get(10)?,
                peak_gpu_mhz: row.get(11)?,
            });
        }
        Refusal::check_limit("The number of the job's samples", count, HISTORY_POINTS)?;
        let part = |((step, node), points): ((_, String), _)| PartHistory {
            key: StepKey { job, attempt, step },
            node: node.into(),
            points,
        };
        Ok(parts.into_iter().map(part).collect())
    }

    /// With its owner.
    pub fn kept(&self, GetKept { job, kind }: GetKept) -> Result<Option<(u32, Vec<u8>)>> {
        let sql = "SELECT uid, bytes FROM texts WHERE id = ? AND kind = ?";
        Ok(self.connection.query_row(sql, params![job.0, kind as u8], |row| row.try_into()).optional()?)
    }
}

/// In the order of listing, and without the attempts and nodes that are not wanted.
fn sifted<'a>(fetched: &'a Fetched, query: &QueryJobs) -> Vec<Entry<'a>> {
    let mut jobs = fetched.rows().map(Entry::of).collect_vec();
    if !query.all_attempts {
        let shows_requeued = query.filter.states.contains(&JobState::Requeued);
        jobs.retain(|job| shows_requeued || job.row.text(5) != JobState::Requeued.name());
        // The cluster's own jobs count as later than imported ones.
        jobs.sort_by_key(|Entry { key: (id, attempt, origin), task, .. }| {
            (*id, *task, origin.wrapping_sub(1), *attempt)
        });
        jobs.dedup_by(|later, earlier| {
            let gives_way = earlier.gives_way_to(later, !query.filter.jobs.is_empty());
            gives_way.then(|| std::mem::swap(earlier, later)).is_some()
        });
    }
    let nodes: HashSet<&Name> = query.filter.nodes.iter().collect();
    let ran_there = |job: &Entry| {
        hostlist::expand(job.row.text(JOB_KEYS.len())).is_ok_and(|used| used.iter().any(|node| nodes.contains(node)))
    };
    jobs.retain(|job| nodes.is_empty() || ran_there(job));
    jobs.sort_by_key(|Entry { key: (id, attempt, origin), family, task, .. }| {
        (*family, *task, *id, origin.wrapping_sub(1), *attempt)
    });
    jobs
}
