//! `sacctmgr show`.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Result, bail};
use itertools::Itertools;
use muster::locate;
use muster_schemas::{
    accounts::{Accounts, Key, ROOT, Shares},
    api::{policy::GetAccounts, scheduler::GetConfig},
    config::keys::{self, TRACKED},
    quota::{Limits, Measure, Scope},
};
use serde_json::{Value, json};

use super::{
    Options,
    clause::{Clause, Entity, is_among},
    columns::{FIELDS, Row},
    print,
};
use crate::slurm::{
    fields::{Style, Units, report::Report},
    json,
    values::keyword,
};

const OF_ASSOCIATION: &str = "Cluster Account User Partition Share Priority GrpJobs GrpTRES GrpSubmit GrpWall GrpTRESMins MaxJobs MaxTRES \
    MaxTRESPerNode MaxSubmit MaxWall MaxTRESMins QOS DefaultQOS GrpTRESRunMins";
const OF_CLUSTER: &str = "Cluster ControlHost ControlPort RPC Share GrpJobs GrpTRES GrpSubmit MaxJobs MaxTRES MaxSubmit MaxWall QOS DefaultQOS";
const OF_QOS: &str = "Name Priority GraceTime Preempt PreemptExemptTime PreemptMode Flags UsageThres UsageFactor GrpTRES GrpTRESMins \
    GrpTRESRunMins GrpJobs GrpSubmit GrpWall MaxTRES MaxTRESPerNode MaxTRESMins MaxWall MaxTRESPU MaxJobsPU MaxSubmitPU MaxTRESPA \
    MaxTRESRunMinsPA MaxTRESRunMinsPU MaxJobsPA MaxSubmitPA MinTRES";
const GROUP_LIMITS: &str = "GrpJobs GrpNodes GrpCPUs GrpMem GrpSubmit GrpWall GrpCPUMins";
const JOB_LIMITS: &str = "MaxJobs MaxNodes MaxCPUs MaxSubmit MaxWall MaxCPUMins QOS DefaultQOS";

fn default_format(clause: &Clause, with_associations: bool) -> String {
    let (own, more) = match clause.entity {
        Entity::Account => (
            "Account Description Organization",
            format!("Cluster ParentName User Share Priority {GROUP_LIMITS} {JOB_LIMITS}"),
        ),
        Entity::User => {
            ("User DefaultAccount AdminLevel", format!("Cluster Account Partition Share Priority {JOB_LIMITS}"))
        }
        Entity::Association if clause.has("wolimits") => return "Cluster Account User Partition".into(),
        Entity::Association => return OF_ASSOCIATION.into(),
        Entity::Cluster => return OF_CLUSTER.into(),
        Entity::Qos => return OF_QOS.into(),
        Entity::Tres => return "Type Name%15 ID".into(),
        _ => return "WCKey Cluster User".into(),
    };
    format!(
        "{own} {} {}",
        if with_associations { &more } else { "" },
        if clause.has("withcoord") { "Coordinators" } else { "" }
    )
}

/// In the order of the tree.
fn associations(all: &Arc<Accounts>, clause: &Clause, cluster: &str) -> Result<Vec<Row>> {
    let wanted: BTreeSet<Key> = clause.associations(all, cluster)?.into_iter().collect();
    let row = |(key, depth): (&Key, usize)| {
        let own = if clause.has("woplimits") { all.associations[key].clone() } else { all.effective(key) };
        let depth = if clause.has("tree") { depth } else { 0 };
        Row { all: all.clone(), key: key.clone(), id: own.id, association: Some(own), depth, ..Row::default() }
    };
    Ok(all.tree().into_iter().filter(|(key, _)| wanted.contains(key)).map(row).collect())
}

fn rows(all: &Arc<Accounts>, clause: &Clause, cluster: &str, with_associations: bool) -> Result<Vec<Row>> {
    let (blank, mut rows) = (Row { all: all.clone(), ..Row::default() }, Vec::new());
    if !matches!(clause.entity, Entity::Qos | Entity::Tres) {
        rows = associations(all, clause, cluster)?;
    }
    let alone = |key| Row { key, ..blank.clone() };
    let users =
        || rows.iter().filter(|row| !row.key.user.is_empty()).sorted_by_key(|row| (&row.key.user, &row.key.account));
    let accounts = || rows.iter().sorted_by_key(|row| &row.key.account);
    Ok(match clause.entity {
        Entity::Account if with_associations => accounts().cloned().collect(),
        Entity::Account => {
            accounts().map(|row| &row.key.account).dedup().map(|name| alone(Key::new(name, "", ""))).collect()
        }
        Entity::User if with_associations => users().cloned().collect(),
        Entity::User => users().map(|row| &row.key.user).dedup().map(|name| alone(Key::new("", name, ""))).collect(),
        Entity::Wckey => (users().map(|row| &row.key.user).dedup())
            .flat_map(|user| {
                all.users.get(user).into_iter().flat_map(|own| &own.wckeys).map(move |wckey| (wckey, user))
            })
            .filter(|(wckey, _)| is_among(&clause.scope.wckeys, wckey))
            .map(|(wckey, user)| Row { name: wckey.clone(), ..alone(Key::new("", user, "")) })
            .collect(),
        Entity::Cluster => rows.into_iter().filter(|row| row.key == Key::new(ROOT, "", "")).collect(),
        Entity::Qos => (clause.qos(all)?.into_iter())
            .map(|name| Row { id: all.qos[&name].id, qos: Some(all.qos[&name].clone()), name, ..blank.clone() })
            .sorted_by_key(|row| row.id)
            .collect(),
        Entity::Tres => {
            let settings = locate::connect()?.call(&GetConfig {})?.settings.clone();
            let stated = settings.inert.get("AccountingStorageTRES").map_or(TRACKED, |list| list).split(',');
            let names = stated.chain(settings.scheduling.licenses.named.keys().map(|name| &**name)).unique();
            names.zip((1..=8).chain(1001..)).map(|(name, id)| Row { name: name.into(), id, ..blank.clone() }).collect()
        }
        _ => rows,
    })
}

fn limits_json(limits: &Limits) -> Value {
    let one =
        |scope, measure| limits.get(&(scope, measure)).map_or(json::unlimited(), |amount| json::number::<u64>(*amount));
    let tres = |wanted, kind: fn(_) -> Measure| {
        let own = limits.iter().filter_map(|((scope, measure), count)| {
            Some((measure.tres().filter(|name| *scope == wanted && kind((*name).clone()) == *measure)?, count))
        });
        own.map(|(name, count)| json::joined([tres_json(name), json!({"count": count})])).collect_vec()
    };
    json!({
        "jobs": {"active": one(Scope::User, Measure::Running), "total": one(Scope::User, Measure::Submitted), "per": {
            "count": one(Scope::Group, Measure::Running), "submitted": one(Scope::Group, Measure::Submitted), "wall_clock": one(Scope::Job, Measure::WallMinutes),
        }},
        "tres": {
            "total": tres(Scope::Group, Measure::Tres),
            "per": {"job": tres(Scope::Job, Measure::Tres), "node": tres(Scope::Node, Measure::Tres), "user": tres(Scope::User, Measure::Tres), "account": tres(Scope::Account, Measure::Tres)},
            "minutes": {"total": tres(Scope::Group, Measure::TresMinutes), "per": {"job": tres(Scope::Job, Measure::TresMinutes)}},
        },
        "wall_clock": {"per": {"job": one(Scope::Job, Measure::WallMinutes), "qos": one(Scope::Group, Measure::WallMinutes)}},
    })
}

fn tres_json(name: &str) -> Value {
    let (kind, name) = name.split_once('/').unwrap_or((name, ""));
    json!({"type": kind, "name": name})
}

/// `members` are the associations that are listed within an account or a user.
fn to_json(entity: Entity, row: &Row, members: &[Row], cluster: &str) -> Value {
    let short = |Row { key, id, .. }: &Row| json!({"account": key.account, "cluster": cluster, "partition": key.partition, "user": key.user, "id": id});
    let members = members
        .iter()
        .filter(|member| {
            member.key.user == row.key.user && entity == Entity::User || member.key.account == row.key.account
        })
        .map(short)
        .collect_vec();
    let coordinators = || row.coordination().into_iter().map(|name| json!({"name": name})).collect_vec();
    let (account, user) = (row.account().cloned().unwrap_or_default(), row.user().cloned().unwrap_or_default());
    match (entity, &row.association, &row.qos) {
        (Entity::Account, ..) => json!({
            "name": row.key.account, "description": account.description, "organization": account.organization,
            "associations": members, "coordinators": coordinators(), "flags": [],
        }),
        (Entity::User, ..) => json!({
            "name": row.key.user, "administrator_level": [format!("{:?}", user.level)], "associations": members, "coordinators": coordinators(),
            "default": {"account": user.default_account, "wckey": user.default_wckey}, "wckeys": user.wckeys.iter().map(|name| json!({"name": name})).collect_vec(),
        }),
        (Entity::Cluster, ..) => json!({"name": cluster, "associations": {"root": short(row)}}),
        (Entity::Tres, ..) => json::joined([tres_json(&row.name), json!({"id": row.id})]),
        (_, Some(own), _) => json::joined([
            short(row),
            json!({
                "parent_account": if row.key.user.is_empty() { &account.parent } else { "" }, "is_default": user.default_account == row.key.account,
                "shares_raw": if let Shares::Own(shares) = own.shares { shares } else { i32::MAX as u32 }, "priority": json::number::<u32>(own.priority),
                "qos": own.qos, "default": {"qos": own.default_qos.as_deref().unwrap_or_default()}, "comment": own.comment, "max": limits_json(&own.limits),
            }),
        ]),
        (_, _, Some(qos)) => json!({
            "name": row.name, "id": qos.id, "description": qos.description, "priority": json::number::<u32>(qos.priority),
            "flags": qos.flags, "usage_factor": json::number::<f64>(qos.usage_factor.unwrap_or(1.0)),
            "preempt": {"list": qos.preempts, "mode": [qos.preempt_mode.map_or("DISABLED", |mode| mode.name())], "exempt_time": json::number::<u32>(qos.exempt_seconds)},
            "limits": {"grace_time": qos.grace_seconds, "max": limits_json(&qos.limits)},
        }),
        _ => json!({"name": row.name, "user": row.key.user, "cluster": cluster}),
    }
}

fn config(style: &Style) -> Result<u8> {
    let settings = locate::connect()?.call(&GetConfig {})?.settings.clone();
    let own = keys::all()
        .filter(|key| key.name.starts_with("Accounting") || ["PrivateData", "TrackWCKey"].contains(&key.name));
    let lines = own.filter_map(|key| Some(format!("{:<22} = {}", key.name, key.show(&settings)?))).sorted();
    print(&format!("Configuration data as of {}\n{}", style.time(style.now), lines.format("\n")))
}

pub fn run(options: &Options, clause: Clause) -> Result<u8> {
    let (mut style, (cluster, all)) = (Style::new(Units::Fitting), locate::connect()?.call(&GetAccounts {})?);
    let with_associations = options.with_associations || clause.has("withassoc");
    let list = match clause.entity {
        Entity::Config => return config(&style),
        Entity::Federation => return super::federation::show(options, &clause),
        // Accounting is written from the journal, so it has no job that the scheduler has not.
        Entity::Runaways => return print(&format!("Runaway Jobs: No runaway jobs found on cluster {cluster}")),
        Entity::Coordinator => bail!("give `show account withcoord` or `show user withcoord`"),
        Entity::Account => "accounts",
        Entity::Association => "associations",
        Entity::Cluster => "clusters",
        Entity::Qos => "qos",
        Entity::Tres => "TRES",
        Entity::User => "users",
        Entity::Wckey => "wckeys",
    };
    if let Some(notation) = options.notation {
        let members = if with_associations { associations(&all, &clause, &cluster)? } else { Vec::new() };
        let rows = rows(&all, &clause, &cluster, false)?;
        return json::print(
            notation,
            &cluster,
            list,
            rows.iter().map(|row| to_json(clause.entity, row, &members, &cluster)),
        );
    }
    let names =
        if clause.format.is_empty() { default_format(&clause, with_associations) } else { clause.format.join(",") };
    let is_account = |name: &&str| clause.has("tree") && keyword(name, "Account").is_some();
    let names =
        names.split([',', ' ']).map(|name| Some(name).filter(is_account).map_or(name, |_| "Account%-20")).join(",");
    let (report, rows) = (Report::parse(&names, FIELDS)?, rows(&all, &clause, &cluster, with_associations)?);
    style.cluster = cluster;
    Ok(report.print(rows.into_iter(), &options.how, &style).map(|()| 0)?)
}
