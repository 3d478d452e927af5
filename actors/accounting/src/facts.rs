//! Stores what the scheduler tells of the cluster itself.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use duckdb::{Connection, OptionalExt, params};
use itertools::Itertools;
use muster_schemas::{
    accounts::Accounts,
    codec,
    facts::{Fact, NodeOutage, Policy},
    reservation::{Flag, Reservation},
    resources::Resources,
    text::hostlist,
    time::Time,
};
use serde::{Deserialize, Serialize};

/// What queries consult. The database has it too, so that a restart need not ask.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Known {
    /// Unset until the scheduler has told of it.
    pub policy: Option<Policy>,
    pub accounts: Arc<Accounts>,
}

impl Known {
    pub fn load(connection: &Connection, table: &str) -> Result<Self> {
        let bytes: Option<Vec<u8>> = connection.query_row(&format!("FROM {table}"), [], |row| row.get(0))?;
        Ok(bytes.map(|bytes| codec::decode(&bytes)).transpose()?.unwrap_or_default())
    }
}

/// `cpu=4,mem=4000`: plain numbers, which SQL can pick out.
fn amounts<'a, N: std::fmt::Display>(amounts: impl Iterator<Item = (&'a str, N)>) -> String {
    amounts.map(|(name, amount)| format!("{name}={amount}")).join(",")
}

pub fn parse_amounts(list: &str) -> Resources {
    let mut all = Resources::default();
    let pairs = list.split(',').filter_map(|item| item.rsplit_once('='));
    pairs.for_each(|(name, amount)| all.set(&name.into(), amount.parse().unwrap_or(0)));
    all
}

pub fn store(connection: &Connection, facts: Vec<(Time, Fact)>, known: &mut Arc<Known>) -> Result<()> {
    let (before, mut holdings) = (known.clone(), Vec::new());
    for (at, fact) in facts {
        match fact {
            Fact::Capacity(all) => {
                let sql = "INSERT INTO capacities SELECT $1, $2 WHERE $2 IS DISTINCT FROM (SELECT arg_max(tres, since) FROM capacities)";
                connection.execute(sql, params![at.0, amounts(all.by_name())])?;
            }
            Fact::Policy(policy) if known.policy.as_ref() == Some(&policy) => {}
            Fact::Policy(policy) => Arc::make_mut(known).policy = Some(policy),
            Fact::Accounts(accounts) => Arc::make_mut(known).accounts = accounts,
            Fact::AccountsEdited(edits) => Arc::make_mut(&mut Arc::make_mut(known).accounts).apply(&edits),
            Fact::Outages(outages) => store_outages(connection, at, &outages)?,
            Fact::Reserved(reservation, all) => reserve(connection, at, &reservation, &all)?,
            Fact::Unreserved(name) => end_reservation(connection, at, &name)?,
            Fact::Held { job, from, until, held, counted } => {
                let names = held.by_name().chain(counted.by_name()).map(|(name, _)| name).unique();
                let more = amounts(names.map(|name| (name, held.get(name) as i64 - counted.get(name) as i64)));
                holdings.push((job, from, until, more));
            }
            // The backlog has put it into the job's record.
            Fact::Used(..) => {}
        }
    }
    if !holdings.is_empty() {
        let mut appender = connection.appender("holdings")?;
        for ((id, attempt), from, until, more) in holdings {
            appender.append_row(params![id.0, attempt, 0, from.0, until.0, more])?;
        }
        appender.flush()?;
    }
    if !Arc::ptr_eq(&before, known) {
        connection.execute("UPDATE known SET bytes = ?", [&codec::encode(&**known)[..]])?;
    }
    Ok(())
}

fn store_outages(connection: &Connection, at: Time, outages: &[NodeOutage]) -> Result<()> {
    let mut new: HashMap<_, _> =
        outages.iter().map(|own| ((own.node.to_string(), own.state.clone(), own.reason.clone()), own)).collect();
    let mut open = connection.prepare("SELECT node, state, reason FROM node_events WHERE ended IS NULL")?;
    let open: Vec<(String, String, String)> = open.query_map([], |row| row.try_into())?.try_collect()?;
    let over = open.iter().filter(|key| new.remove(*key).is_none()).map(|(node, ..)| node).join(",");
    if !over.is_empty() {
        let sql =
            "UPDATE node_events SET ended = ? WHERE ended IS NULL AND node IN (SELECT unnest(string_split(?, ',')))";
        connection.execute(sql, params![at.0, over])?;
    }
    let mut appender = connection.appender("node_events")?;
    for NodeOutage { node, state, reason, user, resources } in new.into_values() {
        appender.append_row(params![
            &**node,
            state,
            reason,
            &**user,
            at.0,
            None::<i64>,
            amounts(resources.by_name())
        ])?;
    }
    Ok(appender.flush()?)
}

fn reserve(connection: &Connection, at: Time, reservation: &Reservation, all: &Resources) -> Result<()> {
    let Reservation { name, start, users, accounts, groups, .. } = reservation;
    let flags = Flag::NAMES.iter().filter(|(flag, _)| reservation.flags.contains(flag)).map(|(_, name)| name).join(",");
    let admitted = users.iter().chain(accounts).chain(groups).join(",");
    let terms = (reservation.end().0, flags, hostlist::sorted(&reservation.nodes), admitted, amounts(all.by_name()));
    let sql = "SELECT started, ended, flags, nodes, admitted, tres FROM reservations WHERE name = ? ORDER BY started DESC LIMIT 1";
    let latest = connection.query_row(sql, params![&**name], |row| {
        Ok((Time(row.get(0)?), (row.get::<_, i64>(1)?, row.get(2)?, row.get(3)?, row.get(4)?, row.get(5)?)))
    });
    let latest = latest.optional()?;
    if latest.as_ref().is_some_and(|(started, known)| *known == terms && at.max(*started) == at.max(*start)) {
        return Ok(());
    }
    end_reservation(connection, at, name)?;
    // What has passed stays as it was.
    let start =
        latest.filter(|(started, _)| *started < at).map_or(*start, |(_, known)| at.min(Time(known.0)).max(*start));
    let (end, flags, nodes, admitted, tres) = terms;
    let sql = "INSERT INTO reservations SELECT $1, $2, $3, $4, $5, $6, $7 WHERE $2 < $3";
    connection.execute(sql, params![&**name, start.0, end, flags, nodes, admitted, tres])?;
    Ok(())
}

fn end_reservation(connection: &Connection, at: Time, name: &str) -> Result<()> {
    connection.execute("DELETE FROM reservations WHERE name = ? AND started >= ?", params![name, at.0])?;
    connection.execute("UPDATE reservations SET ended = $2 WHERE name = $1 AND ended > $2", params![name, at.0])?;
    Ok(())
}
