//! `sacct`'s question as SQL. Users' text reaches it only as bound parameters.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use duckdb::{Connection, OptionalExt, params, params_from_iter, types::Value};
use itertools::Itertools;
use muster_schemas::{
    accounting::JobRecord,
    api::{
        accounting::{GetKept, QueryJobs},
        scheduler::Filter,
    },
    ids::{JobId, Name, Selector},
    job::JobState,
    text::hostlist,
    time::Time,
};

use crate::columns::Reader;

const STEP_COLUMNS: &str = "id, attempt, step, tasks, name, state, cancelled_by, exit_code, exit_signal, started, ended, \
                            node_list, nodes, cpus, memory_mb, gpus, gres, submit_line, suspended_since, suspended_us";
/// Past this many ids, their span is asked for, and the rows are sifted afterwards.
const LISTED_IDS: usize = 64;

#[derive(Default)]
struct Conditions {
    clauses: Vec<String>,
    parameters: Vec<Value>,
}

impl Conditions {
    fn one_of<T: Clone + Into<Value>>(&mut self, column: &str, values: &[T]) {
        if !values.is_empty() {
            self.clauses.push(format!("{column} IN ({})", values.iter().map(|_| "?").join(", ")));
            self.parameters.extend(values.iter().cloned().map(Into::into));
        }
    }

    fn sql(&self) -> String {
        self.clauses.iter().map(|clause| format!("({clause})")).chain(["true".into()]).join(" AND ")
    }
}

fn among(column: &str, ids: &BTreeSet<JobId>) -> String {
    match ids.first().zip(ids.last()) {
        Some((first, last)) if ids.len() > LISTED_IDS => format!("{column} BETWEEN {first} AND {last}"),
        _ => format!("{column} IN ({})", ids.iter().join(", ")),
    }
}

/// Whether the span between two columns meets the window. An open end is the present.
fn overlaps(from: &str, to: &str, query: &QueryJobs) -> String {
    let (since, until) = (query.since.unwrap_or(Time(i64::MIN + 1)).0, query.until.unwrap_or(Time(i64::MAX)).0);
    format!("{from} <= {until} AND ({to} IS NULL OR {to} >= {since})")
}

fn conditions(query: &QueryJobs) -> Conditions {
    let Filter { jobs, users, names, states, partitions, accounts, wckeys, qos, reservations, nodes: _ } =
        &query.filter;
    let mut all = Conditions::default();
    all.one_of("uid", &users.iter().map(|uid| uid.0).collect_vec());
    all.one_of("name", names);
    all.one_of("partition_name", partitions);
    all.one_of("account", accounts);
    all.one_of("wckey", wckeys);
    all.one_of("qos", qos);
    all.one_of("reservation", reservations);
    let ids: BTreeSet<JobId> = jobs.iter().map(|selector| selector.job).collect();
    if !ids.is_empty() {
        all.clauses.push(format!("{} OR {}", among("id", &ids), among("family", &ids)));
    }
    let has_window = query.since.or(query.until).is_some();
    let in_state = |state: &JobState| match state {
        JobState::Pending if has_window => overlaps("submitted", "coalesce(started, ended)", query),
        JobState::Running if has_window => overlaps("started", "ended", query),
        _ => format!("state = '{}' AND {}", state.name(), overlaps("coalesce(ended, submitted)", "ended", query)),
    };
    match states.is_empty() {
        // As in Slurm, a job that is held back is not yet in any window.
        true if has_window => all.clauses.push(overlaps("coalesce(eligible, ended)", "ended", query)),
        true => {}
        false => all.clauses.push(states.iter().unique().map(|state| format!("({})", in_state(state))).join(" OR ")),
    }
    if !query.all_attempts && !states.contains(&JobState::Requeued) {
        all.clauses.push("state <> 'REQUEUED' OR ended IS NULL".into());
    }
    all
}

/// Whether the selector names this record, or a task that is folded into it.
fn names(selector: &Selector, job: &JobRecord) -> bool {
    match &selector.tasks {
        None => selector.offset.is_none_or(|offset| job.array_id == format!("{}+{offset}", selector.job)),
        Some(tasks) => {
            job.family == selector.job && job.array_tasks().is_some_and(|held| !held.intersection(tasks).is_empty())
        }
    }
}

pub fn jobs(connection: &Connection, query: &QueryJobs) -> Result<Vec<JobRecord>> {
    let conditions = conditions(query);
    let mut statement = connection.prepare(&format!("FROM jobs WHERE {}", conditions.sql()))?;
    let mut jobs: Vec<JobRecord> =
        statement.query_map(params_from_iter(&conditions.parameters), |row| Reader(row, 0).job())?.try_collect()?;
    jobs.sort_unstable_by_key(|job| (job.id, job.attempt));
    if !query.all_attempts {
        jobs.reverse();
        jobs.dedup_by_key(|job| job.id);
        jobs.reverse();
    }
    let selectors = query.filter.jobs.iter().into_group_map_by(|selector| selector.job);
    let naming = |job: &JobRecord| {
        let by_id = [job.id, job.family].into_iter().filter_map(|id| selectors.get(&id)).flatten();
        by_id.filter(|selector| names(selector, job)).map(|selector| selector.step).collect_vec()
    };
    let nodes: HashSet<&Name> = query.filter.nodes.iter().collect();
    let ran_there = |job: &JobRecord| {
        hostlist::expand(&job.run.node_list).is_ok_and(|used| used.iter().any(|node| nodes.contains(node)))
    };
    jobs.retain(|job| (selectors.is_empty() || !naming(job).is_empty()) && (nodes.is_empty() || ran_there(job)));
    if query.with_steps {
        add_steps(connection, &mut jobs, query.with_usage)?;
    }
    for job in jobs.iter_mut().filter(|_| !selectors.is_empty()) {
        let wanted = naming(job);
        job.steps.retain(|step| wanted.contains(&None) || wanted.contains(&Some(step.id)));
    }
    // An array's tasks stand together, in order, and the tasks that are still folded come last.
    let task = |job: &JobRecord| job.array_id.split_once('_').map(|(_, task)| task.parse().unwrap_or(u32::MAX));
    jobs.sort_by_cached_key(|job| (job.family, task(job)));
    Ok(jobs)
}

fn add_steps(connection: &Connection, jobs: &mut [JobRecord], with_usage: bool) -> Result<()> {
    let started = jobs.iter().enumerate().filter(|(_, job)| job.run.started.is_some());
    let places: HashMap<(JobId, u32), usize> = started.map(|(place, job)| ((job.id, job.attempt), place)).collect();
    if places.is_empty() {
        return Ok(());
    }
    let (columns, ids) = (if with_usage { "*" } else { STEP_COLUMNS }, places.keys().map(|(id, _)| *id).collect());
    let mut statement = connection.prepare(&format!("SELECT {columns} FROM steps WHERE {}", among("id", &ids)))?;
    for row in statement.query_map([], |row| Reader(row, 0).step(with_usage))? {
        let (job, step) = row?;
        places.get(&job).into_iter().zip([step]).for_each(|(place, step)| jobs[*place].steps.push(step));
    }
    jobs.iter_mut().for_each(|job| job.steps.sort_unstable_by_key(|step| step.id));
    Ok(())
}

/// With its owner.
pub fn kept(connection: &Connection, GetKept { job, kind }: GetKept) -> Result<Option<(u32, Vec<u8>)>> {
    let sql = "SELECT uid, bytes FROM texts WHERE id = ? AND kind = ?";
    Ok(connection.query_row(sql, params![job.0, kind as u8], |row| row.try_into()).optional()?)
}
