//! The sums behind `sreport`: by user, account or size, and by reservation.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, ensure};
use duckdb::{Connection, params_from_iter};
use itertools::Itertools;
use muster_schemas::{
    api::{
        Refusal,
        analytics::{Dimension, ENERGY, Period, ReservationUse, Sum, SumUsage},
    },
    ids::Name,
    resources::Resources,
    text::hostlist,
    time::Time,
};

use crate::{clause::Clause, conditions::Conditions, facts::parse_amounts, runs, sight::Sight};

const MAX_TRES: usize = 256;
/// The year 9999.
const LAST_SECOND: i64 = 253_402_300_800;

pub fn check(Period(since, until): Period, tres: &[Name]) -> Result<(), Refusal> {
    Refusal::check_limit("The number of resources", tres.len(), MAX_TRES)?;
    let is_valid = -LAST_SECOND < since && since <= until && until < LAST_SECOND;
    is_valid.then_some(()).ok_or(Refusal::Malformed("the period ends before it begins, or is out of range".into()))
}

fn seconds_of(tres: &[Name], span: &str) -> String {
    let sum = |(place, tres): (usize, &Name)| match &**tres {
        ENERGY => format!(", greatest(sum(amount{place}), 0)::UBIGINT"),
        _ => format!(", greatest(sum(amount{place} * ({span})), 0)::UBIGINT"),
    };
    tres.iter().enumerate().map(sum).join("")
}

pub fn usage(connection: &Connection, sight: &Sight, call: &SumUsage) -> Result<Vec<Sum>> {
    check(call.period, &call.tres)?;
    Refusal::check_limit("The number of dimensions", call.by.len(), 5)?;
    if call.tres.is_empty() {
        return Ok(Vec::new());
    }
    let mut clauses = Clause::of_filter(&call.filter, &call.user_names);
    clauses.extend(sight.jobs(&["usage"]));
    // A filter for single jobs would show what they held.
    let is_about_jobs =
        !call.filter.jobs.is_empty() || !call.filter.names.is_empty() || call.by.contains(&Dimension::Size);
    clauses.extend(sight.jobs(&["jobs"]).filter(|_| is_about_jobs));
    let gids = call.gids.iter().map(|gid| u64::from(*gid));
    clauses.extend((!call.gids.is_empty()).then(|| Clause::Numbers("gid".into(), gids.collect())));
    let mut conditions = Conditions::of(&Clause::All(clauses));
    let column = |dimension: &Dimension| ["user_name", "account", "qos", "wckey", "size"][*dimension as usize];
    let nodes: HashSet<&Name> = call.filter.nodes.iter().collect();
    // SQL cannot read a host list, so the groups are sifted afterwards.
    let keys = call.by.iter().map(column).chain((!nodes.is_empty()).then_some("node_list")).collect_vec();
    let columns = keys.iter().copied().filter(|key| *key != "size").unique().collect_vec();
    let runs =
        runs::query(call.period, &call.tres, &columns, &mut conditions, runs::has_holdings(connection, call.period)?);
    let sql = format!(
        "SELECT {}sum(jobs)::UBIGINT{} FROM ({runs}) {} HAVING count(*) > 0",
        keys.iter().map(|key| format!("{key}::VARCHAR, ")).join(""),
        seconds_of(&call.tres, "until - since"),
        if keys.is_empty() { String::new() } else { format!("GROUP BY {}", keys.join(", ")) },
    );
    let mut statement = connection.prepare(&sql)?;
    let (mut rows, mut groups) = (statement.query(params_from_iter(&conditions.parameters))?, HashMap::new());
    while let Some(row) = rows.next()? {
        let mut key: Vec<String> = (0..keys.len()).map(|place| row.get(place)).try_collect()?;
        let used = if nodes.is_empty() { None } else { key.pop() };
        if used
            .is_none_or(|used| hostlist::expand(&used).is_ok_and(|used| used.iter().any(|node| nodes.contains(node))))
        {
            let sums = groups.entry(key).or_insert_with(|| vec![0u64; 1 + call.tres.len()]);
            sums.iter_mut()
                .zip(keys.len()..)
                .try_for_each(|(sum, place)| row.get(place).map(|more| *sum = sum.saturating_add(more)))?;
        }
    }
    Ok(groups.into_iter().map(|(key, sums)| Sum { key, jobs: sums[0], amounts: sums[1..].into() }).collect())
}

/// What the cluster had from which second on. Imported jobs are taken to have run on the cluster as it first was.
pub fn capacities(connection: &Connection) -> Result<Vec<(i64, Resources)>> {
    let mut statement = connection.prepare("SELECT since, tres FROM capacities ORDER BY since")?;
    let rows =
        statement.query_map([], |row| Ok((Time(row.get(0)?).seconds(), parse_amounts(&row.get::<_, String>(1)?))))?;
    let mut all: Vec<(i64, Resources)> = rows.try_collect()?;
    let earliest: Option<i64> = connection.query_row("SELECT min(started) FROM ended_jobs", [], |row| row.get(0))?;
    all.first_mut()
        .zip(earliest)
        .into_iter()
        .for_each(|((since, _), earliest)| *since = Time(earliest).seconds().min(*since));
    Ok(all)
}

/// Each with the seconds from and until which it held, up to now.
pub fn spans(capacities: &[(i64, Resources)]) -> impl Iterator<Item = (i64, i64, &Resources)> {
    let ends = capacities.iter().skip(1).map(|(since, _)| *since).chain([Time::now().seconds()]);
    capacities.iter().zip(ends).map(|((since, all), until)| (*since, until, all))
}

pub fn capacity(connection: &Connection, Period(since, until): Period) -> Result<BTreeMap<Name, (u64, u64)>> {
    let (capacities, mut sums) = (capacities(connection)?, BTreeMap::<Name, (u64, u64)>::new());
    for (from, to, all) in spans(&capacities) {
        for (name, amount) in all.by_name() {
            let (latest, seconds) = sums.entry(name.into()).or_default();
            *latest = if from < until { amount } else { *latest };
            *seconds = seconds.saturating_add(amount.saturating_mul((to.min(until) - from.max(since)).max(0) as u64));
        }
    }
    Ok(sums)
}

/// Without what jobs held in them.
pub fn reservations_during(connection: &Connection, Period(since, until): Period) -> Result<Vec<ReservationUse>> {
    let until = until.min(Time::now().seconds());
    let sql = "SELECT name, started, ended, flags, nodes, admitted, tres FROM reservations WHERE started < ? AND ended > ? ORDER BY started, name";
    let mut statement = connection.prepare(sql)?;
    let rows = statement.query_map([Time::from_seconds(until).0, Time::from_seconds(since).0], |row| {
        let (started, ended) = (Time(row.get(1)?), Time(row.get(2)?));
        let all = parse_amounts(&row.get::<_, String>(6)?);
        Ok(ReservationUse {
            name: row.get(0)?,
            started,
            ended,
            flags: row.get(3)?,
            nodes: row.get(4)?,
            admitted: row.get(5)?,
            seconds: (ended.seconds().min(until) - started.seconds().max(since)).max(0) as u64,
            tres: all.by_name().map(|(name, amount)| (name.into(), (amount, 0))).collect(),
        })
    })?;
    Ok(rows.try_collect()?)
}

pub fn reservations(connection: &Connection, sight: &Sight, period: Period) -> Result<Vec<ReservationUse>> {
    check(period, &[])?;
    ensure!(!sight.lacks(&["usage", "reservations"]), Refusal::Denied);
    let mut all = reservations_during(connection, period)?;
    let tres = all.iter().flat_map(|own| own.tres.keys().cloned()).unique().collect_vec();
    let mut conditions = Conditions { sql: "reservation <> ''".into(), parameters: Vec::new() };
    let runs = runs::query(period, &tres, &["reservation"], &mut conditions, runs::has_holdings(connection, period)?);
    let mut statement = connection.prepare(&format!(
        "SELECT name, started{} FROM ({runs}) JOIN reservations ON reservation = name GROUP BY name, started",
        seconds_of(&tres, "greatest(least(until, ended // 1000000) - greatest(since, started // 1000000), 0)")
    ))?;
    let mut rows = statement.query(params_from_iter(&conditions.parameters))?;
    let mut places: HashMap<_, _> =
        all.iter_mut().map(|own| ((own.name.clone(), own.started.0), &mut own.tres)).collect();
    while let Some(row) = rows.next()? {
        let Some(own) = places.get_mut(&(row.get(0)?, row.get(1)?)) else { continue };
        for (place, name) in tres.iter().enumerate() {
            own.get_mut(name)
                .into_iter()
                .try_for_each(|(_, held)| row.get(2 + place).map(|seconds| *held = seconds))?;
        }
    }
    Ok(all)
}
