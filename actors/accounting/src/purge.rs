//! Drops what is older than the `Purge*After` settings allow.

use anyhow::Result;
use duckdb::Connection;
use muster_schemas::{accounting::Kept, config::Retention};
use tracing::info;

use crate::store;

pub fn run(connection: &mut Connection, retention: &Retention) -> Result<()> {
    let Retention { jobs, steps, events, reservations, suspensions, usage, scripts, environments } = retention;
    let of_old_jobs = "(id, attempt, origin) IN (SELECT id, attempt, origin FROM ended_jobs WHERE ended < $1)";
    // All the tasks and attempts of a job share its texts.
    let of_old_families = "id IN (SELECT family FROM ended_jobs WHERE ended < $1) \
        AND id NOT IN (SELECT family FROM jobs WHERE ended IS NULL OR ended >= $1)";
    let of_kind = |kind: Kept| format!("kind = {} AND {of_old_families}", kind as u8);
    // What belongs to a job goes with it, and so before it.
    let rules = [
        (scripts, "texts", &*of_kind(Kept::Script)),
        (environments, "texts", &of_kind(Kept::Environment)),
        (usage, "history", "until < $1"),
        (
            steps,
            "history",
            "(id, attempt, origin, step) IN (SELECT id, attempt, origin, step FROM ended_steps WHERE ended < $1)",
        ),
        (steps, "ended_steps", "ended < $1"),
        (suspensions, "holdings", "held_until < $1"),
        (jobs, "texts", of_old_families),
        (jobs, "history", of_old_jobs),
        (jobs, "holdings", of_old_jobs),
        (jobs, "ended_steps", of_old_jobs),
        (jobs, "ended_jobs", "ended < $1"),
        (events, "node_events", "ended < $1"),
        (reservations, "reservations", "ended < $1"),
    ];
    let (transaction, now, mut purged) = (connection.transaction()?, jiff::ZonedDateTime::now(), 0);
    for (age, table, condition) in rules {
        if let Some(horizon) = age.and_then(|age| age.horizon(&now)) {
            purged += transaction.execute(&format!("DELETE FROM {table} WHERE {condition}"), [horizon.0])?;
        }
    }
    if purged > 0 {
        transaction.execute_batch(store::NEW_EDITION)?;
        info!("purged {purged} rows");
    }
    Ok(transaction.commit()?)
}
