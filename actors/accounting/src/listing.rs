//! `sacct`'s question, answered from memory and, for what has left that, from the database. Only the columns that are
//! asked for are read, and a long answer is given in parts.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use duckdb::{params_from_iter, types::Value};
use itertools::Itertools;
use muster_schemas::{
    accounting::JobRecord,
    api::{
        Refusal,
        accounting::{ListRecords, Packed, QueryJobs},
    },
    columns::{self, JOBS, KEY, STEPS},
    ids::{JobId, Name, Selector},
    job::JobState,
    sheet::{Cell, Cells},
    text::hostlist,
};

use crate::{
    cells::{Fetched, Row},
    clause::Clause,
    conditions::Conditions,
    recent::{Held, Recent},
    sight::Sight,
    store::Pool,
};

/// The jobs in one part of a long answer, give or take a large array.
const PART_JOBS: usize = 30_000;
/// Parts are made of runs of this many ids.
const RUN_BITS: u32 = 10;
const WHOLE_JOBS: usize = 2_000_000;
/// What orders and sifts the jobs, and the same for steps. They come first in a row.
const JOB_KEYS: [&str; 6] = ["id", "attempt", "origin", "family", "array_id", "state"];
const STEP_KEYS: [&str; 4] = ["id", "attempt", "origin", "step"];
const FAMILY: usize = 3;

pub struct Lister<'a> {
    pub recent: &'a Recent,
    pub pool: &'a Pool,
    pub sight: &'a Sight<'a>,
}

/// Some columns of a table: its keys, and those that the caller wants.
struct Choice {
    names: Vec<&'static str>,
    in_table: Vec<usize>,
    /// Their places among the names.
    wanted: Vec<usize>,
}

impl Choice {
    fn of(table: &[&'static str], keys: &[&'static str], wanted: &[String]) -> Result<Self> {
        let in_table = |name: &str| table.iter().position(|own| *own == name);
        let unknown = |name| Refusal::Malformed(format!("no column is called {name}"));
        let (mut names, mut places) = (keys.to_vec(), Vec::new());
        for name in wanted {
            let name = table[in_table(name).ok_or_else(|| unknown(name))?];
            names.extend((!names.contains(&name)).then_some(name));
            places.extend(names.iter().position(|own| *own == name));
        }
        Ok(Self { in_table: names.iter().filter_map(|name| in_table(name)).collect(), names, wanted: places })
    }
}

struct Found<'a> {
    choice: &'a Choice,
    held: Vec<Held>,
    fetched: Fetched,
}

impl Found<'_> {
    /// Those from memory come first.
    fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.held.iter().map(|row| Row::Held(row, &self.choice.in_table)).chain(self.fetched.rows())
    }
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
        Self { row, key: key_of(row), family: row.cell(FAMILY).count(), task }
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
fn overlaps(from: &str, to: &str, query: &QueryJobs) -> Clause {
    let begun = Clause::AtMost(from.into(), query.until.map_or(i64::MAX, |until| until.0).into());
    let lasting = |since: i64| Clause::Any(vec![Clause::Unset(to.into()), Clause::AtLeast(to.into(), since.into())]);
    Clause::All([begun].into_iter().chain(query.since.map(|since| lasting(since.0))).collect())
}

impl Lister<'_> {
    fn clause(&self, ListRecords { query, part, .. }: &ListRecords) -> Clause {
        let mut all = Clause::of_filter(&query.filter, &query.user_names);
        all.extend(self.sight.jobs(&["jobs"]));
        let (states, has_window) = (&query.filter.states, query.since.or(query.until).is_some());
        let in_state = |state: &JobState| match state {
            JobState::Pending if has_window => overlaps("submitted", "started ended", query),
            JobState::Running if has_window => overlaps("started", "ended", query),
            _ => Clause::All(vec![Clause::texts("state", [state.name()]), overlaps("ended submitted", "ended", query)]),
        };
        match states.is_empty() {
            // As in Slurm, a job that is held back is not yet in any window.
            true if has_window => all.push(overlaps("eligible ended", "ended", query)),
            true => {}
            false => all.push(Clause::Any(states.iter().unique().map(in_state).collect())),
        }
        if let Some((first, last)) = part {
            all.extend([
                Clause::AtLeast("family".into(), first.0.into()),
                Clause::AtMost("family".into(), last.0.into()),
            ]);
        }
        Clause::All(all)
    }

    /// At most so many, and whether the database may have others.
    fn held_jobs(
        &self,
        ListRecords { query, part, .. }: &ListRecords,
        clause: &Clause,
        most: usize,
    ) -> (Vec<Held>, bool) {
        let (shelf, mut ranges) = (self.recent.jobs.read(), ids_of(query).into_iter().map(|id| id..=id).collect_vec());
        if ranges.is_empty() {
            ranges.push(part.map_or(0..=u64::MAX, |(first, last)| first.0..=last.0.max(first.0)));
        }
        let has_others = shelf.reach.id >= Some(*ranges[0].start())
            && query.since.is_none_or(|since| shelf.reach.ended >= Some(since.0));
        let rows = ranges.into_iter().flat_map(|ids| shelf.with_ids_or_families(ids));
        (rows.filter(|row| clause.holds(row)).take(most).cloned().collect(), has_others)
    }

    /// The window's bounds follow from the clause for a job that has ended, and let DuckDB skip blocks.
    fn ended_jobs(query: &QueryJobs, clause: &Clause) -> (String, Vec<Value>) {
        let since = query.since.map(|since| format!(" AND ended >= {}", since.0));
        let until = query.until.map(|until| format!(" AND submitted <= {}", until.0));
        let Conditions { sql, parameters } = Conditions::of(clause);
        (format!("FROM ended_jobs WHERE {sql}{}", [since, until].into_iter().flatten().format("")), parameters)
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
        let (query, clause) = (&call.query, self.clause(call));
        self.check_users(if call.part.is_none() { &query.user_names } else { &[] })?;
        let more = [(query.latest.is_some(), "ended"), (!query.filter.nodes.is_empty(), "node_list")];
        let keys = JOB_KEYS.into_iter().chain(more.iter().filter(|(is_needed, _)| *is_needed).map(|(_, name)| *name));
        let of_jobs =
            Choice::of(&JOBS.iter().map(|column| column.name).collect_vec(), &keys.collect_vec(), &call.jobs)?;
        let step_table = KEY.into_iter().chain(STEPS.iter().map(|column| column.name)).collect_vec();
        let of_steps = Choice::of(&step_table, &STEP_KEYS, &call.steps)?;
        // A part is no larger than was planned, unless the caller made it up.
        let most = if call.part.is_some() { WHOLE_JOBS } else { most };
        let (held, has_others) = self.held_jobs(call, &clause, query.latest.map_or(most + 1, |_| usize::MAX));
        let (named, mut found) = (ids_of(query), Found { choice: &of_jobs, held, fetched: Fetched::default() });
        let mut guessed = None;
        if has_others {
            let limit = query.latest.map_or(format!("LIMIT {}", most + 1), |count| {
                format!("ORDER BY ended DESC LIMIT {}", most.min(count as usize))
            });
            let (from, parameters) = Self::ended_jobs(query, &clause);
            let sql = format!("SELECT {} {from} {limit}", of_jobs.names.join(", "));
            // Any query takes DuckDB a millisecond, so the steps of the jobs that are named are fetched meanwhile.
            std::thread::scope(|scope| {
                let is_worth_it = !named.is_empty() && !call.steps.is_empty();
                let guess = is_worth_it.then(|| scope.spawn(|| self.steps(&named, &of_steps)));
                found.fetched = Fetched::by(&*self.pool.lend()?, &sql, &parameters)?;
                guessed = guess.and_then(|guess| guess.join().ok()).transpose()?;
                anyhow::Ok(())
            })?;
        }
        let count = found.held.len() + found.fetched.len();
        if count > most && query.latest.is_none() {
            Refusal::check_limit("The number of jobs", call.part.map_or(0, |_| count), most)?;
            return Ok(Packed { parts: self.plan(call, &clause)?, ..Packed::default() });
        }
        let selectors = query.filter.jobs.iter().into_group_map_by(|selector| selector.job.0);
        let naming = |job: &Entry| {
            let by_id = [job.key.0, job.family].into_iter().filter_map(|id| selectors.get(&id)).flatten();
            by_id.filter(|selector| job.is_named_by(selector)).map(|selector| selector.step).collect_vec()
        };
        let mut jobs = sifted(&found, query);
        jobs.retain(|job| selectors.is_empty() || !naming(job).is_empty());
        let ids = jobs.iter().filter(|_| !call.steps.is_empty()).map(|job| job.key.0).sorted().dedup().collect_vec();
        // Steps in memory may have changed since, and must be no older than their job's row.
        let guessed =
            guessed.filter(|steps| steps.held.is_empty() && ids.iter().all(|id| named.binary_search(id).is_ok()));
        let steps = guessed.map_or_else(|| self.steps(&ids, &of_steps), Ok)?;
        let mut steps = steps.rows().map(|row| (key_of(row), row.cell(3).signed(), row)).collect_vec();
        steps.sort_by_key(|(key, step, _)| (*key, *step));
        steps.dedup_by_key(|(key, step, _)| (*key, *step));
        let (mut cells, mut next) = (Vec::with_capacity(64 * (jobs.len() + steps.len())), 0);
        for job in &jobs {
            job.row.write(&of_jobs.wanted, &mut cells);
            // Jobs mostly come in the order of their ids too.
            let is_past = next > 0 && steps[next - 1].0 >= job.key;
            if is_past || steps.get(next).is_some_and(|(key, ..)| *key < job.key) {
                next = steps.partition_point(|(key, ..)| *key < job.key);
            }
            let own = &steps[next..][..steps[next..].iter().take_while(|(key, ..)| *key == job.key).count()];
            next += own.len();
            let named = if selectors.is_empty() { Vec::new() } else { naming(job) };
            let is_whole = named.is_empty() || named.contains(&None);
            let own = own.iter().filter(|(_, step, _)| is_whole || named.contains(&Some(columns::step_of(*step))));
            Cell::Count(own.clone().count() as u64).write(&mut cells);
            own.for_each(|(.., row)| row.write(&of_steps.wanted, &mut cells));
        }
        Ok(Packed { cells: cells.into(), ..Packed::default() })
    }

    fn plan(&self, call: &ListRecords, clause: &Clause) -> Result<Vec<(JobId, JobId)>> {
        let mut runs = BTreeMap::<u64, usize>::new();
        for row in self.held_jobs(call, clause, usize::MAX).0 {
            *runs.entry(row.cell(FAMILY).count() >> RUN_BITS).or_default() += 1;
        }
        let (connection, (from, parameters)) = (self.pool.lend()?, Self::ended_jobs(&call.query, clause));
        let mut stored = connection.prepare(&format!("SELECT family >> {RUN_BITS}, count(*) {from} GROUP BY 1"))?;
        for run in stored.query_map(params_from_iter(&parameters), |row| row.try_into())? {
            let (run, count): (u64, usize) = run?;
            *runs.entry(run).or_default() += count;
        }
        let (mut parts, mut size) = (Vec::<(JobId, JobId)>::new(), usize::MAX);
        for (run, count) in runs {
            let (first, last) = (JobId(run << RUN_BITS), JobId(run << RUN_BITS | ((1 << RUN_BITS) - 1)));
            match parts.last_mut().filter(|_| size.saturating_add(count) <= PART_JOBS) {
                Some(part) => (part.1, size) = (last, size + count),
                None => (size, ()) = (count, parts.push((first, last))),
            }
        }
        Ok(parts)
    }

    /// A name that this host does not know is a mistake, unless jobs have it.
    fn check_users(&self, names: &[String]) -> Result<()> {
        for name in names {
            let clause = Clause::All(
                self.sight.jobs(&["jobs"]).into_iter().chain([Clause::texts("user_name", [name])]).collect(),
            );
            let (call, connection) = (ListRecords::default(), self.pool.lend()?);
            let (from, parameters) = Self::ended_jobs(&call.query, &clause);
            let is_known = !self.held_jobs(&call, &clause, 1).0.is_empty()
                || connection.prepare(&format!("SELECT 1 {from} LIMIT 1"))?.exists(params_from_iter(parameters))?;
            anyhow::ensure!(is_known, Refusal::UnknownUser(name.clone()));
        }
        Ok(())
    }

    /// Those of these jobs, whose ids are in order, and perhaps of some between them.
    fn steps<'a>(&self, ids: &[u64], choice: &'a Choice) -> Result<Found<'a>> {
        let bounds = |ids: &[u64]| Some((*ids.first()?, *ids.last()?));
        let is_dense =
            |ids: &[u64]| bounds(ids).is_some_and(|(first, last)| last - first < 2 * ids.len() as u64 + 1000);
        let shelf = self.recent.steps.read();
        let runs = ids.chunks(if is_dense(ids) { ids.len() } else { 1 }).filter_map(bounds);
        let held = runs.flat_map(|(first, last)| shelf.with_ids(first..=last)).cloned().collect();
        let older = &ids[..ids.partition_point(|id| Some(*id) <= shelf.reach.id)];
        drop(shelf);
        let Some((first, last)) = bounds(older) else { return Ok(Found { choice, held, fetched: Fetched::default() }) };
        let mut sql =
            format!("SELECT {} FROM ended_steps WHERE id BETWEEN {first} AND {last}", choice.names.join(", "));
        let listed = (!is_dense(older)).then(|| Value::Text(older.iter().join(",")));
        sql.extend(listed.as_ref().map(|_| " AND id IN (SELECT unnest(string_split($1, ','))::UBIGINT)"));
        Ok(Found { choice, held, fetched: Fetched::by(&*self.pool.lend()?, &sql, listed.as_slice())? })
    }
}

/// Those that the query names, in order.
fn ids_of(query: &QueryJobs) -> Vec<u64> {
    query.filter.jobs.iter().map(|selector| selector.job.0).sorted().dedup().collect()
}

/// In the order of listing, and without the attempts and nodes that are not wanted.
fn sifted<'a>(found: &'a Found, query: &QueryJobs) -> Vec<Entry<'a>> {
    let mut jobs = found.rows().map(Entry::of).collect_vec();
    // Memory and the database may both have it, and a family and its member may both be asked for.
    jobs.sort_by_key(|job| job.key);
    jobs.dedup_by_key(|job| job.key);
    if let Some(count) = query.latest {
        jobs.sort_by_key(|job| std::cmp::Reverse(job.row.cell(JOB_KEYS.len()).signed()));
        jobs.truncate(count as usize);
    }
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
        // Another site has the job.
        let shows_revoked = query.filter.states.contains(&JobState::Revoked);
        jobs.retain(|job| shows_revoked || job.row.text(5) != JobState::Revoked.name());
    }
    let nodes: HashSet<&Name> = query.filter.nodes.iter().collect();
    let ran_there = |job: &Entry| {
        hostlist::expand(job.row.text(JOB_KEYS.len() + usize::from(query.latest.is_some())))
            .is_ok_and(|used| used.iter().any(|node| nodes.contains(node)))
    };
    jobs.retain(|job| nodes.is_empty() || ran_there(job));
    jobs.sort_by_key(|Entry { key: (id, attempt, origin), family, task, .. }| {
        (*family, *task, *id, origin.wrapping_sub(1), *attempt)
    });
    jobs
}
