//! The cluster's time, hour by hour: allocated, down, idle, and waited for.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use duckdb::{
    Connection,
    arrow::{
        array::AsArray,
        datatypes::{DataType, Field, Int64Type, Schema},
    },
    params_from_iter,
};
use itertools::Itertools;
use muster_schemas::{
    api::{
        Refusal,
        analytics::{GetLoad, Load, Period, ReservationUse},
    },
    ids::Name,
    text::hostlist,
    time::Time,
};

use crate::{clause::Clause, conditions::Conditions, facts::parse_amounts, reports, runs, sight::Sight};

const HOUR: i64 = 3600;
/// Of hours, times resources.
const MAX_FIGURES: usize = 10_000_000;

/// An amount that changes over the period. Each change costs the same, however long it lasts.
#[derive(Clone)]
struct Curve {
    period: Period,
    /// For each hour, the sum of its changes, and of each change times its seconds into the hour.
    changes: Vec<(i128, i128)>,
}

impl Curve {
    fn new(period: Period) -> Self {
        Self { period, changes: vec![(0, 0); ((period.1 - period.0) / HOUR + 1) as usize] }
    }

    fn hold(&mut self, from: i64, until: i64, amount: i128) {
        for (second, amount) in [(from, amount), (until.max(from), -amount)] {
            let offset = second.clamp(self.period.0, self.period.1) - self.period.0;
            let sums = &mut self.changes[(offset / HOUR) as usize];
            *sums = (sums.0 + amount, sums.1 + amount * i128::from(offset % HOUR));
        }
    }

    /// Its integral over each hour.
    fn hours(&self) -> Vec<u64> {
        let (starts, mut level) = ((self.period.0..self.period.1).step_by(HOUR as usize), 0);
        let hour = |(start, (amount, moment)): (i64, &(i128, i128))| {
            level += amount;
            (level * i128::from(HOUR.min(self.period.1 - start)) - moment).clamp(0, u64::MAX.into()) as u64
        };
        starts.zip(&self.changes).map(hour).collect()
    }
}

/// `rows` has `since`, `until` and an amount for each of the curves.
fn integrate(
    connection: &Connection,
    rows: &str,
    conditions: &Conditions,
    period: Period,
    count: usize,
) -> Result<Vec<Curve>> {
    // Adding each row up here as it comes takes a third of the time that grouping by the hour takes DuckDB.
    let names = ["since".into(), "until".into()].into_iter().chain((0..count).map(|place| format!("amount{place}")));
    let schema = Schema::new(names.map(|name| Field::new(name, DataType::Int64, true)).collect_vec());
    let columns = schema.fields().iter().map(|field| format!("{}::BIGINT", field.name())).join(", ");
    // A stream that fails just ends, so a last row says that it is whole.
    let sql = format!("SELECT {columns} FROM ({rows}) UNION ALL SELECT NULL, NULL{}", ", 0".repeat(count));
    let (mut statement, mut curves, mut is_whole) = (connection.prepare(&sql)?, vec![Curve::new(period); count], false);
    for batch in statement.stream_arrow(params_from_iter(&conditions.parameters), schema.into())? {
        let column = |place: usize| batch.column(place).as_primitive::<Int64Type>().values();
        for (curve, place) in curves.iter_mut().zip(2..) {
            itertools::izip!(column(0), column(1), column(place))
                .for_each(|(since, until, amount)| curve.hold(*since, *until, (*amount).into()));
        }
        is_whole |= batch.column(0).null_count() > 0;
    }
    ensure!(is_whole, "the database could not read all of the period's jobs");
    Ok(curves)
}

/// What jobs held: all of them, or those in these reservations.
fn held(
    connection: &Connection,
    period: Period,
    tres: &[Name],
    within: Option<&[&ReservationUse]>,
) -> Result<Vec<Curve>> {
    let mut conditions = Conditions::of(&match within {
        Some([]) => return Ok(vec![Curve::new(period); tres.len()]),
        Some(some) => Clause::texts("reservation", some.iter().map(|own| &own.name)),
        None => Clause::All(Vec::new()),
    });
    let rows = runs::query(period, tres, &[], &mut conditions, runs::has_holdings(connection, period)?);
    integrate(connection, &rows, &conditions, period, tres.len())
}

/// What eligible jobs asked for while they waited.
fn awaited(connection: &Connection, period: Period, tres: &[Name]) -> Result<Vec<Curve>> {
    let (mut conditions, now) = (Conditions::of(&Clause::All(Vec::new())), Time::now().0);
    let amounts = tres
        .iter()
        .enumerate()
        .map(|(place, tres)| format!("{} AS amount{place}", runs::requested(tres, &mut conditions)))
        .join(", ");
    let (since, until) = (
        runs::clipped("eligible", period),
        runs::clipped(&format!("greatest(coalesce(started, ended, {now}), eligible)"), period),
    );
    let (first, last) = (Time::from_seconds(period.0).0, Time::from_seconds(period.1).0);
    let select = format!("SELECT {since} AS since, {until} AS until, {amounts}");
    let rows = format!(
        "{select} FROM ended_jobs WHERE eligible < {last} AND ended >= {first} UNION ALL {select} FROM live_jobs WHERE eligible < {last}"
    );
    integrate(connection, &rows, &conditions, period, tres.len())
}

/// A node that is down during its maintenance counts as planned down, and not here.
fn down(connection: &Connection, period: Period, tres: &[Name], maintenance: &[&ReservationUse]) -> Result<Vec<Curve>> {
    let nodes =
        |own: &ReservationUse| -> HashSet<Name> { hostlist::expand(&own.nodes).into_iter().flatten().collect() };
    let maintenance =
        maintenance.iter().map(|own| (own.started.seconds(), own.ended.seconds(), nodes(own))).collect_vec();
    let mut curves = vec![Curve::new(period); tres.len()];
    let mut events = connection.prepare("SELECT node, started, coalesce(ended, $3), tres FROM node_events WHERE started < $2 AND coalesce(ended, $3) > $1")?;
    let bounds = [Time::from_seconds(period.0).0, Time::from_seconds(period.1).0, Time::now().0];
    for event in events.query_map(bounds, |row| row.try_into())? {
        let (node, started, ended, all): (String, i64, i64, String) = event?;
        let (mut from, until, all) = (Time(started).seconds(), Time(ended).seconds(), parse_amounts(&all));
        let planned =
            maintenance.iter().filter(|(.., nodes)| nodes.contains(&*node)).map(|(start, end, _)| (*start, *end));
        for (start, end) in planned.chain([(until, until)]) {
            curves
                .iter_mut()
                .zip(tres)
                .for_each(|(curve, tres)| curve.hold(from, start.min(until), all.get(tres).into()));
            from = from.max(end);
        }
    }
    Ok(curves)
}

pub fn load(connection: &Connection, sight: &Sight, GetLoad { period, tres }: GetLoad) -> Result<Vec<Vec<Load>>> {
    reports::check(period, &tres)?;
    ensure!(!sight.lacks(&["usage"]), Refusal::Denied);
    let period = Period(period.0, period.1.min(Time::now().seconds()).max(period.0));
    Refusal::check_limit(
        "The period's hours, times the resources,",
        ((period.1 - period.0) / HOUR) as usize * tres.len(),
        MAX_FIGURES,
    )?;
    if tres.is_empty() {
        return Ok(Vec::new());
    }
    let reservations = reports::reservations_during(connection, period)?;
    // As in Slurm, one that ignores jobs may overlap them, and so does not count.
    let counted = reservations.iter().filter(|own| !own.flags.contains("IGNORE_JOBS"));
    let (maintenance, others): (Vec<_>, Vec<_>) = counted.partition(|own| own.flags.contains("MAINT"));
    let (capacities, all_held) = (reports::capacities(connection)?, held(connection, period, &tres, None)?);
    let (in_maintenance, in_others) =
        (held(connection, period, &tres, Some(&maintenance))?, held(connection, period, &tres, Some(&others))?);
    let (awaited, down) = (awaited(connection, period, &tres)?, down(connection, period, &tres, &maintenance)?);
    let of_tres = |(place, tres): (usize, &Name)| {
        let mut capacity = Curve::new(period);
        reports::spans(&capacities).for_each(|(from, until, all)| capacity.hold(from, until, all.get(tres).into()));
        let unused = |reservations: &[&ReservationUse], held: &Curve| {
            let mut curve = Curve::new(period);
            for own in reservations {
                curve.hold(
                    own.started.seconds(),
                    own.ended.seconds(),
                    own.tres.get(tres).map_or(0, |(amount, _)| *amount).into(),
                );
            }
            curve.hours().into_iter().zip(held.hours()).map(|(reserved, held)| reserved.saturating_sub(held))
        };
        let (kept, maintained) = (unused(&others, &in_others[place]), unused(&maintenance, &in_maintenance[place]));
        let hours = itertools::izip!(
            capacity.hours(),
            all_held[place].hours(),
            maintained,
            down[place].hours(),
            kept,
            awaited[place].hours()
        );
        let hour = |(capacity, held, maintained, down, kept, awaited): (u64, u64, u64, u64, u64, u64)| {
            let mut idle = capacity.saturating_sub(held);
            let [planned_down, down, kept, planned] = [maintained, down, kept, awaited].map(|wanted| {
                let taken = wanted.min(idle);
                idle -= taken;
                taken
            });
            let (reported, overcommitted) = (capacity.max(held), awaited - planned);
            Load { allocated: held + kept, down, planned_down, idle, planned, reported, overcommitted }
        };
        hours.map(hour).collect()
    };
    Ok(tres.iter().enumerate().map(of_tres).collect())
}
