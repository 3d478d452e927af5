//! `sacctmgr show federation`, and a cluster's features.

use anyhow::{Result, ensure};
use itertools::Itertools;
use muster::{locate, sites};
use muster_schemas::{
    api::federation::{SetFeatures, SiteView},
    ids::Name,
};

use super::{
    Options,
    clause::{Clause, is_among},
    settings::Pair,
};
use crate::slurm::{
    fields::{Field, Style, Units, column, report::Report},
    values::keyword,
};

/// Under `tree`, the federation has a row of its own.
struct Row(String, Option<SiteView>);

impl Row {
    fn of_site(&self, show: fn(&SiteView) -> String) -> String {
        self.1.as_ref().map(show).unwrap_or_default()
    }
}

static FIELDS: &[Field<Row>] = &[
    column("Federation", 10, |r, _| r.0.clone()),
    column("Cluster", 10, |r, _| r.of_site(|site| site.member.name.to_string())),
    column("ID", 2, |r, _| r.of_site(|site| site.member.number.to_string())),
    column("Features", 20, |r, _| r.of_site(|site| site.member.features.join(","))),
    column("FedState", 12, |r, _| r.of_site(|_| "ACTIVE".into())),
];

pub fn show(options: &Options, clause: &Clause) -> Result<u8> {
    ensure!(options.notation.is_none(), "--json and --yaml are not supported for federation");
    let (known, is_tree) = (sites::all(&mut locate::connect()?)?, clause.has("tree"));
    let (name, report) = (known.federation, Some(clause.format.join(",")).filter(|names| !names.is_empty()));
    let is_meant = !name.is_empty() && is_among(&clause.scope.federations, &name);
    let members = known.all.into_iter().filter(|site| is_among(&clause.scope.clusters, &site.member.name));
    let members = members.sorted_by_key(|site| site.member.number);
    let rows = members.map(|site| Row(if is_tree { String::new() } else { name.clone() }, Some(site)));
    let rows = is_tree.then(|| Row(name.clone(), None)).into_iter().chain(rows).filter(|_| is_meant);
    Report::parse(report.as_deref().unwrap_or("all"), FIELDS)?.print(
        rows,
        &options.how,
        &Style::new(Units::Fitting),
    )?;
    Ok(0)
}

pub fn is_about_features(pair: &Pair) -> bool {
    keyword(&pair.key, "Features Fairshare Flags") == Some("Features")
}

pub fn set_features(options: &Options, clause: &Clause) -> Result<u8> {
    ensure!(clause.settings.iter().all(is_about_features), "set Features in a command of their own");
    ensure!(!options.read_only, "Can't run this command in readonly mode.");
    let mut client = locate::connect()?;
    let own = sites::all(&mut client)?.all.swap_remove(0).member;
    let other = clause.scope.clusters.iter().find(|name| **name != own.name);
    other
        .iter()
        .try_for_each(|other| Err(anyhow::anyhow!("this is {}: the features of {other} are set there", own.name)))?;
    let mut features = own.features;
    for pair in &clause.settings {
        let named: Vec<Name> = super::settings::names(&pair.value).collect();
        features.retain(|feature| pair.adds.is_some() && !named.contains(feature));
        features.extend(named.into_iter().filter(|_| pair.adds != Some(false)));
    }
    let lines = features.iter().map(|feature| format!("  Feature       = {feature}\n")).join("");
    let report = format!(" Setting\n{lines} Modified cluster...\n  {}", own.name);
    if !options.immediate && (super::print(&report).is_err() || !super::is_confirmed()?) {
        return super::print(" Changes Discarded").map(|_| 1);
    }
    client.call(&SetFeatures(features))?;
    if options.quiet || !options.immediate { Ok(0) } else { super::print(&report) }
}
