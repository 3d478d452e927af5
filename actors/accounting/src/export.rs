//! Writes what a caller may see as Parquet files, for the process that runs their SQL.
//!
//! Ended records never change, so those of callers who see everything are written once, in segments that later queries
//! share. Each query writes only what has come since.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use duckdb::{Connection, params};
use itertools::Itertools;
use muster_schemas::{
    accounts::{Accounts, Shares},
    time::Time,
};

use crate::{cells::quoted, sight::Sight, store};

/// Fewer new rows than this are written again by the next query.
const SEGMENT_ROWS: usize = 100_000;

struct View {
    name: &'static str,
    /// Those that a query may call it by.
    mentions: &'static [&'static str],
    select: &'static str,
    ended: &'static str,
    live: Option<&'static str>,
}

const VIEWS: [View; 3] = [
    View {
        name: "jobs",
        mentions: &["jobs", "usage"],
        select: include_str!("../views/jobs.sql"),
        // A job that ran at another site counts there.
        ended: "(FROM ended_jobs WHERE state <> 'REVOKED')",
        live: Some("live_jobs"),
    },
    View {
        name: "steps",
        mentions: &["steps"],
        select: include_str!("../views/steps.sql"),
        ended: "ended_steps",
        live: Some("live_steps"),
    },
    View {
        name: "samples",
        mentions: &["samples"],
        select: include_str!("../views/samples.sql"),
        ended: "history",
        live: None,
    },
];
/// A query with one of these may look at the catalogue, or make up a view's name.
const MENTIONS_OF_ALL: [&str; 5] = ["table", "column", "view", "query", "show"];

pub struct Export<'a> {
    pub connection: &'a mut Connection,
    pub sight: &'a Sight<'a>,
    pub accounts: &'a Accounts,
    /// Where the segments stay.
    pub shared: &'a Path,
    /// The query's own directory.
    pub own: &'a Path,
}

fn copy(connection: &Connection, select: &str, path: &Path) -> Result<usize> {
    Ok(connection.execute(&format!("COPY ({select}) TO {} (FORMAT parquet)", quoted(path.display())), [])?)
}

impl Export<'_> {
    /// Returns each view that the query may need, with the names of its files. One export runs at a time.
    pub fn write(self, query: &str) -> Result<Vec<(String, Vec<String>)>> {
        let (query, transaction) = (query.to_ascii_lowercase(), self.connection.transaction()?);
        let is_wanted = |names: &[&str]| names.iter().chain(&MENTIONS_OF_ALL).any(|name| query.contains(name));
        transaction.execute_batch(&format!(
            "{}; CREATE TEMP MACRO moment() AS {}",
            include_str!("../views/macros.sql"),
            Time::now().0
        ))?;
        let visible = self.sight.jobs(&["jobs", "usage"]).map(|clause| clause.literally());
        let sequence = store::sequence(&transaction)?;
        let shared = edition(&transaction, self.shared)?;
        let mut views = Vec::new();
        for View { name, select, ended, live, .. } in VIEWS.iter().filter(|view| is_wanted(view.mentions)) {
            let (mut files, latest) = (Vec::new(), format!("{name}.latest.parquet"));
            let condition = match &visible {
                Some(visible) if *name == "jobs" => visible.clone(),
                Some(visible) => {
                    format!("(id, attempt, origin) IN (SELECT id, attempt, origin FROM jobs WHERE {visible})")
                }
                None => {
                    let mut covered = None;
                    for (file, up_to) in segments(&shared, name)? {
                        fs::hard_link(shared.join(&file), self.own.join(&file))?;
                        (covered, ()) = (Some(up_to), files.push(file));
                    }
                    covered.map_or("true".into(), |covered| format!("stored > {covered}"))
                }
            };
            let rows =
                copy(&transaction, &format!("{select} FROM {ended} WHERE {condition}"), &self.own.join(&latest))?;
            if visible.is_none() && rows >= SEGMENT_ROWS {
                fs::File::open(self.own.join(&latest))?.sync_all()?;
                fs::hard_link(self.own.join(&latest), shared.join(format!("{name}.{sequence}.parquet")))?;
            }
            files.push(latest);
            if let Some(live) = live {
                let (file, condition) =
                    (format!("{name}.live.parquet"), if visible.is_some() { &condition } else { "true" });
                copy(&transaction, &format!("{select} FROM {live} WHERE {condition}"), &self.own.join(&file))?;
                files.push(file);
            }
            views.push((name.to_string(), files));
        }
        let mut whole = |name: &str, select: &str| {
            views.push((name.into(), vec![format!("{name}.parquet")]));
            copy(&transaction, select, &self.own.join(format!("{name}.parquet")))
        };
        if is_wanted(&["node_events"]) {
            whole(
                "node_events",
                &format!(
                    "{} FROM node_events WHERE {}",
                    include_str!("../views/node_events.sql"),
                    !self.sight.lacks(&["events"])
                ),
            )?;
        }
        if is_wanted(&["associations"]) {
            list_associations(&transaction, self.accounts, self.sight)?;
            whole("associations", "FROM associations")?;
        }
        Ok(views)
    }
}

/// The directory of the segments that are still true. An import, a restore or a purge outdates them all.
fn edition(connection: &Connection, shared: &Path) -> Result<PathBuf> {
    let current = shared.join(connection.query_row("FROM edition", [], |row| row.get::<_, String>(0))?);
    if !current.exists() {
        let _ = fs::remove_dir_all(shared);
        fs::create_dir_all(&current)?;
    }
    Ok(current)
}

/// Each with the commit up to which it reaches, in order.
fn segments(shared: &Path, view: &str) -> Result<Vec<(String, u64)>> {
    let names = fs::read_dir(shared)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let up_to = |name: &str| name.strip_prefix(view)?.strip_prefix('.')?.strip_suffix(".parquet")?.parse().ok();
    Ok(names.filter_map(|name| up_to(&name).map(|up_to| (name, up_to))).sorted_by_key(|(_, up_to)| *up_to).collect())
}

fn list_associations(connection: &Connection, accounts: &Accounts, sight: &Sight) -> Result<()> {
    connection.execute_batch(include_str!("../views/associations.sql"))?;
    let (mut appender, is_private) = (connection.appender("associations")?, sight.lacks(&["accounts", "users"]));
    let some = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
    for (key, own) in &accounts.associations {
        if is_private && (key.user.is_empty() || !sight.is_called(&key.user)) && !sight.coordinates(&key.account) {
            continue;
        }
        let parent = accounts.accounts.get(&key.account).and_then(|account| some(&account.parent));
        let shares = if let Shares::Own(shares) = own.shares { Some(shares) } else { None };
        let is_default = accounts.users.get(&key.user).is_some_and(|user| user.default_account == key.account);
        let (effective, qos) = (accounts.effective(key), accounts.allowed_qos(key).iter().join(","));
        let default_qos = effective.default_qos.as_deref();
        let (user, partition) = (some(&key.user), some(&key.partition));
        appender.append_row(params![
            own.id,
            &*key.account,
            parent,
            user,
            partition,
            shares,
            effective.priority,
            qos,
            default_qos,
            is_default
        ])?;
    }
    Ok(appender.flush()?)
}
