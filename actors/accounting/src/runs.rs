//! What jobs held, and when, as the rows that every report sums. There are no roll-ups.

use itertools::Itertools;
use muster_schemas::{
    api::analytics::{ENERGY, Period},
    ids::Name,
    quota::{BILLING, GPU, LICENSE, NODES},
    time::Time,
};

use crate::conditions::Conditions;

/// The number after a name in a list such as `a=1,b=2`.
fn picked(list: &str, start: String, conditions: &mut Conditions) -> String {
    let start = conditions.bind(format!(",{start}"));
    format!(
        "if({list} = '', 0, coalesce(try_cast(split_part(split_part(',' || {list}, {start}, 2), ',', 1) AS BIGINT), 0))"
    )
}

/// What a job was given of a resource.
fn given(tres: &str, conditions: &mut Conditions) -> String {
    match tres {
        "cpu" => "cpus::BIGINT".into(),
        "mem" => "memory_mb::BIGINT".into(),
        NODES => "nodes::BIGINT".into(),
        BILLING => "billing::BIGINT".into(),
        GPU => "gpus::BIGINT".into(),
        _ if let Some(license) = tres.strip_prefix(LICENSE) => picked("licenses", format!("{license}:"), conditions),
        _ => picked("gres", format!("{tres}="), conditions),
    }
}

pub fn requested(tres: &str, conditions: &mut Conditions) -> String {
    match tres {
        "cpu" => "requested_cpus::BIGINT".into(),
        "mem" => "requested_memory_mb::BIGINT".into(),
        NODES => "requested_nodes::BIGINT".into(),
        BILLING => "requested_billing::BIGINT".into(),
        _ if tres.starts_with(LICENSE) => given(tres, conditions),
        _ => picked("requested_gres", format!("{tres}="), conditions),
    }
}

/// A time as a second of the period.
pub fn clipped(time: &str, Period(since, until): Period) -> String {
    format!("least(greatest({time} // 1000000, {since}), {until})")
}

/// A query whose rows each hold `amount0`, `amount1` and so on from the second `since` to the second `until`, both within the
/// period. They have these further `columns` of the job, `size`, and `jobs`, which is 1 in one row of each.
///
/// A job's own row has the size that it ended with. Rows from `holdings`, which may be negative, correct that for the
/// times when it was suspended or larger. Energy is no amount that is held, so its column is the joules of the period.
pub fn query(
    period: Period,
    tres: &[Name],
    columns: &[&str],
    conditions: &mut Conditions,
    with_holdings: bool,
) -> String {
    let (first, last, now) = (Time::from_seconds(period.0).0, Time::from_seconds(period.1).0, Time::now().0);
    let size = tres.first().map_or("0".into(), |tres| given(tres, conditions));
    let columns = columns.iter().map(|column| format!("{column}, ")).join("") + &format!("{size} AS size");
    let (mut own, mut corrected) = (String::new(), String::new());
    for (place, tres) in tres.iter().enumerate() {
        let (of_job, of_holding) = match &**tres {
            // A job's energy is known only in all, so it is spread evenly over its time.
            ENERGY => {
                let share =
                    format!("(least(ended, {last}) - greatest(started, {first})) / greatest(ended - started, 1)");
                (format!("if(used_joules > 0, (used_joules * ({share}))::BIGINT, 0)"), "0".into())
            }
            tres => (
                given(tres, conditions),
                if with_holdings { picked("more", format!("{tres}="), conditions) } else { String::new() },
            ),
        };
        own += &format!(", {of_job} AS amount{place}");
        corrected += &format!(", {of_holding}");
    }
    let (start, condition) = (clipped("started", period), &conditions.sql);
    let (end, end_so_far) =
        (clipped("ended", period), clipped(&format!("greatest(coalesce(suspended_since, {now}), started)"), period));
    let ended = format!("FROM ended_jobs WHERE started < {last} AND ended >= {first} AND {condition}");
    let live = format!("FROM live_jobs WHERE started < {last} AND {condition}");
    let jobs = format!(
        "SELECT {columns}, 1 AS jobs, {start} AS since, {end} AS until{own} {ended} \
         UNION ALL SELECT {columns}, 1, {start}, {end_so_far}{own} {live}"
    );
    if !with_holdings {
        return jobs;
    }
    let (from, to) = (clipped("held_from", period), clipped("held_until", period));
    format!(
        "{jobs} UNION ALL SELECT {columns}, 0, {from}, {to}{corrected} FROM ({ended} UNION ALL {live}) \
         JOIN holdings USING (id, attempt, origin) WHERE held_from < {last} AND held_until >= {first}"
    )
}

/// Whether [`query`] needs the holdings, whose join costs a further pass.
pub fn has_holdings(connection: &duckdb::Connection, period: Period) -> duckdb::Result<bool> {
    let mut any = connection.prepare("SELECT 1 FROM holdings WHERE held_from < ? AND held_until >= ? LIMIT 1")?;
    any.exists([Time::from_seconds(period.1).0, Time::from_seconds(period.0).0])
}
