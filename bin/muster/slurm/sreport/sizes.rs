//! Usage by the size of jobs.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster_schemas::{
    api::analytics::{Dimension, ENERGY, Sum},
    text::digits,
};

use super::{
    Request,
    table::{number, text},
    usage::{ask, lineage},
};

pub const KEYS: &str = "accounts acctasparent flatview grouping gid jobs nodes partitions printjobcount users wckeys";
const USUAL_GROUPING: &str = "50,250,500,1000";

pub fn by_account(request: &mut Request) -> Result<()> {
    print(request, "Job Sizes", "Account", |account, _| account.into())
}

pub fn by_account_and_wckey(request: &mut Request) -> Result<()> {
    print(request, "Job Sizes", "Account", |account, wckey| format!("{account}:{wckey}"))
}

pub fn by_wckey(request: &mut Request) -> Result<()> {
    print(request, "Job Sizes by Wckey", "Wckey", |_, wckey| wckey.into())
}

fn print(request: &mut Request, title: &str, header: &str, name: fn(&str, &str) -> String) -> Result<()> {
    request.choose_tres(&["cpu"])?;
    ensure!(
        request.call.tres.len() == 1 && *request.call.tres[0] != *ENERGY,
        "a job report takes one TRES that jobs hold"
    );
    let sums = ask(request, &[Dimension::Wckey, Dimension::Size])?;
    let (tres, unit, counts_jobs) = (&request.call.tres[0], request.options.unit, request.has("printjobcount"));
    let size = |sum: &Sum| sum.key[2].parse::<u64>().unwrap_or(0);
    let word = if **tres == *"cpu" { "CPUs" } else { "TRES" };
    // Each class with the least size in it.
    let classes: Vec<(u64, String)> = match request.grouping.as_deref().unwrap_or(USUAL_GROUPING) {
        grouping if grouping.len() > 1 && "individual".starts_with(grouping) => {
            sums.groups.iter().map(size).sorted().dedup().map(|size| (size, format!("{size} {word}"))).collect()
        }
        grouping => {
            let bounds: Option<Vec<u64>> = grouping.split(',').map(digits).collect();
            let bounds = [0]
                .into_iter()
                .chain(bounds.context("grouping is a list of sizes, or individual")?)
                .sorted()
                .dedup()
                .collect_vec();
            let last = bounds.last().map(|least| (*least, format!(">= {least} {word}")));
            bounds
                .iter()
                .tuple_windows()
                .map(|(least, next)| (*least, format!("{least}-{} {word}", next - 1)))
                .chain(last)
                .collect()
        }
    };
    let (accounts, mut rows) = (&request.call.filter.accounts, BTreeMap::new());
    for sum in &sums.groups {
        let path = lineage(&sums, &sum.key[0]);
        let named = path.iter().rposition(|name| accounts.iter().any(|own| own == name)).unwrap_or(0);
        let depth = if request.has("flatview") { usize::MAX } else { named + usize::from(request.has("acctasparent")) };
        let row =
            rows.entry(name(path[depth.min(path.len() - 1)], &sum.key[1])).or_insert_with(|| vec![0u64; classes.len()]);
        let class = &mut row[classes.partition_point(|(least, _)| *least <= size(sum)) - 1];
        *class = class.saturating_add(if counts_jobs { sum.jobs } else { sum.amounts[0] });
    }
    type Row = (String, Vec<u64>);
    let total = |(_, amounts): &Row| amounts.iter().copied().fold(0, u64::saturating_add);
    let rows = rows.into_iter().collect_vec();
    let all = rows.iter().map(total).fold(0, u64::saturating_add);
    let show = |amount: u64, whole| if counts_jobs { amount.to_string() } else { unit.show(tres, amount, whole) };
    let columns = [
        text("Cluster", "Cluster", 9, |_| sums.cluster.clone()),
        text("Accounts Wckey", header, 9, |row: &Row| row.0.clone()),
    ];
    let (show, total) = (&show, &total);
    let class = |(place, (_, header)): (usize, &(u64, String))| {
        number("", header, 13.max(header.len() as i32), move |row: &Row| show(row.1[place], total(row)))
    };
    let more = classes.iter().enumerate().map(class).chain([
        number("", "Total Count", 11, |row| show(total(row), all)),
        number("", "% of cluster", 12, |row| format!("{:.2}%", 100.0 * total(row) as f64 / all.max(1) as f64)),
    ]);
    let kind = if word == "TRES" { format!("TRES type is {tres}\n") } else { String::new() };
    let units = if counts_jobs {
        "Units are in number of jobs ran".into()
    } else {
        format!("Time reported in {}", unit.name())
    };
    request.print(
        &request.heading(title, true, &(kind + &units)),
        &columns,
        "Cluster Accounts",
        &more.collect_vec(),
        &rows,
    )
}
