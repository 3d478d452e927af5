//! `sshare`: each association's share of the cluster, and what it has used.

use std::ffi::OsString;

use anyhow::Result;
use itertools::Itertools;
use muster::{
    locate,
    options::{Command, Opt, add, flag, hint, items, optional, put, value},
    sites::Clusters,
    users,
};
use muster_schemas::{
    accounts::Shares,
    api::policy::{ListShares, ShareRow},
    config::keys::TRACKED,
};
use serde_json::{Value, json};

use super::{
    fields::{
        Field, Style, Units, column, layout,
        report::{Presentation, Report},
    },
    json::{self, Notation},
};

#[derive(Default)]
pub(super) struct Options {
    accounts: Vec<String>,
    users: Vec<String>,
    all: bool,
    only_users: bool,
    long: bool,
    with_partition: bool,
    clusters: Clusters,
    notation: Option<Notation>,
    how: Presentation,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("A,accounts", "accounts", "only these accounts").does(|o, v| add(&mut o.accounts, items(&v.to_lowercase()))),
    flag("a,all", "every user").does(|o, _| put(&mut o.all, true)),
    value("M,clusters", "name", "ask this site").or(&["cluster"]).does(|o, v| o.clusters.add(v)),
    value("o,format", "fields", "columns by name, such as Account,FairShare%12").does(|o, v| add(&mut o.how.fields, items(v))),
    flag("e,helpformat", "list the names of the columns").does(|o, _| put(&mut o.how.list_fields, true)),
    optional("json", "parser", "print the shares as JSON").does(|o, v| put(&mut o.notation, Notation::Json.by(v)?)),
    flag("l,long", "more columns").does(|o, _| put(&mut o.long, true)),
    flag("n,noheader", "no header").does(|o, _| put(&mut o.how.no_header, true)),
    flag("p,parsable", "columns that end with |").does(|o, _| put(&mut o.how.parsable, true)),
    flag("P,parsable2", "columns with | between them").does(|o, _| put(&mut o.how.parsable, false)),
    flag("m,partition", "the partition of each association").does(|o, _| put(&mut o.with_partition, true)),
    value("u,users", "users", "these users, instead of you").does(|o, v| add(&mut o.users, items(v))),
    flag("U,Users", "no rows of accounts").does(|o, _| put(&mut o.only_users, true)),
    flag("v,verbose", "a hint, with no effect").does(hint),
    optional("yaml", "parser", "print the shares as YAML").does(|o, v| put(&mut o.notation, Notation::Yaml.by(v)?)),
];

pub(super) static SSHARE: Command<Options> = Command::new("sshare", "", TABLE, "");

/// Every resource that is always tracked, and any other that has an amount.
fn amounts<'a>(given: impl Iterator<Item = (&'a str, u64)>) -> String {
    let given = given.collect_vec();
    let amount = |name| given.iter().find(|(known, _)| *known == name).map_or(0, |(_, amount)| *amount);
    let names = TRACKED.split(',').chain(given.iter().map(|(name, _)| *name)).unique();
    names.map(|name| format!("{name}={}", amount(name))).join(",")
}

fn below_root(row: &ShareRow, text: String) -> String {
    if row.is_root() { String::new() } else { text }
}

#[rustfmt::skip]
pub(super) static FIELDS: &[Field<ShareRow>] = &[
    column("Account", -20, |r, _| format!("{}{}", " ".repeat(r.depth), r.key.account)),
    column("Cluster", 10, |_, s| s.cluster.clone()),
    column("EffectvUsage", 13, |r, _| format!("{:.6}", r.effective_usage)),
    column("FairShare", 10, |r, _| r.fair_share.map(|factor| format!("{factor:.6}")).unwrap_or_default()),
    column("GrpTRESMins", 30, |r, _| r.minutes_limit.iter().map(|(name, minutes)| format!("{name}={minutes}")).join(",")),
    column("GrpTRESRaw", 30, |r, _| amounts(r.minutes_used.iter().map(|(name, minutes)| (&**name, *minutes as u64)))),
    column("ID", 6, |r, _| r.id.to_string()),
    column("LevelFS", 10, |r, _| if r.shares == Shares::Parent { String::new() } else { below_root(r, format!("{:.6}", r.level)) }),
    column("NormShares", 11, |r, _| format!("{:.6}", r.normal_shares)),
    column("NormUsage", 11, |r, _| below_root(r, format!("{:.6}", r.normal_usage))),
    column("Partition", 12, |r, _| r.key.partition.to_string()),
    column("RawShares", 10, |r, _| below_root(r, r.shares.to_string())),
    column("RawUsage", 11, |r, _| (r.raw_usage as u64).to_string()),
    column("TRESRunMins", 30, |r, _| amounts(r.minutes_running.by_name())),
    column("User", 10, |r, _| r.key.user.to_string()),
];

fn to_json(row: &ShareRow, cluster: &str) -> Value {
    let (is_user, number) = (!row.key.user.is_empty(), json::number::<f64>);
    let shares = if let Shares::Own(shares) = row.shares { Some(shares) } else { None };
    json!({
        "id": row.id, "cluster": cluster, "name": if is_user { &row.key.user } else { &row.key.account },
        "parent": row.parent, "partition": row.key.partition, "type": [if is_user { "USER" } else { "ASSOCIATION" }],
        "shares": json::number::<u32>(shares), "shares_normalized": number(Some(row.normal_shares)), "usage": row.raw_usage as u64,
        "usage_normalized": number(Some(row.normal_usage)), "effective_usage": number(Some(row.effective_usage)),
        "fairshare": {"factor": number(row.fair_share), "level": if row.level.is_finite() { number(Some(row.level)) } else { json::unlimited() }},
    })
}

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let mut options = SSHARE.read_options(arguments)?;
    if options.how.list_fields {
        return layout::list_names(FIELDS);
    }
    let partition = if options.with_partition { "Partition" } else { "" };
    let names = match options.long {
        _ if !options.how.fields.is_empty() => options.how.fields.join(","),
        true => format!(
            "Account User {partition} RawShares NormShares RawUsage NormUsage EffectvUsage FairShare LevelFS GrpTRESMins TRESRunMins"
        ),
        false => format!("Account User {partition} RawShares NormShares RawUsage EffectvUsage FairShare"),
    };
    let (report, mut style) = (Report::parse(&names, FIELDS)?, Style::new(Units::Fitting));
    options.clusters.aim()?;
    let (cluster, mut rows) = locate::connect()?.call(&ListShares {})?;
    if options.users.is_empty() && !options.all {
        options.users.push(users::name_of(users::me()));
    }
    let is_among = |list: &[String], name: &str| list.is_empty() || list.iter().any(|item| item == name);
    // For each level above a row, whether it is shown.
    let mut above = Vec::new();
    rows.retain_mut(|row| {
        let is_shown = is_among(&options.accounts, &row.key.account)
            && if row.key.user.is_empty() { !options.only_users } else { is_among(&options.users, &row.key.user) };
        above.truncate(row.depth);
        row.depth = above.iter().filter(|is_shown| **is_shown).count();
        above.push(is_shown);
        is_shown
    });
    if let Some(notation) = options.notation {
        let shares = rows.iter().map(|row| to_json(row, &cluster)).collect_vec();
        return json::print_object(notation, &cluster, "shares", json!({"shares": shares}));
    }
    style.cluster = cluster;
    Ok(report.print(rows.into_iter(), &options.how, &style).map(|()| 0)?)
}
