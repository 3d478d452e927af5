//! Who used how much: by account, user, QOS and wckey.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use anyhow::Result;
use itertools::Itertools;
use muster_schemas::{
    accounts::ROOT,
    api::analytics::{Dimension, ENERGY, Sum, Sums},
};
use nix::unistd::User;

use super::{
    Request,
    table::{number, text},
};

#[derive(Clone, Default)]
struct Line {
    account: String,
    /// Of the account in the tree.
    depth: usize,
    user: String,
    /// Its QOS or wckey.
    label: String,
    amounts: Vec<u64>,
}

fn add_to(sums: &mut Vec<u64>, more: &[u64]) {
    sums.resize(more.len(), 0);
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(*more));
}

/// From the root down to the account. One that is no longer there, or was imported, stands under the root.
pub fn lineage<'a>(sums: &'a Sums, account: &'a str) -> Vec<&'a str> {
    let above = |name: &&'a str| (*name != ROOT).then(|| sums.parents.get(*name).map_or(ROOT, |parent| parent));
    let mut names =
        std::iter::successors(Some(if account.is_empty() { ROOT } else { account }), above).take(100).collect_vec();
    names.reverse();
    names
}

/// The groups, each with its account first. `accounts=` takes in the accounts below those that it names.
pub fn ask(request: &mut Request, by: &[Dimension]) -> Result<Sums> {
    let accounts = std::mem::take(&mut request.call.filter.accounts);
    request.call.by = [&[Dimension::Account], by].concat();
    let answer = request.client.call(&request.call);
    request.call.filter.accounts = accounts;
    let (mut sums, accounts) = (answer?, &request.call.filter.accounts);
    let mut groups = std::mem::take(&mut sums.groups);
    groups.retain(|Sum { key, .. }| {
        accounts.is_empty() || lineage(&sums, &key[0]).iter().any(|name| accounts.iter().any(|own| own == name))
    });
    Ok(Sums { groups, ..sums })
}

fn ask_usage(request: &mut Request, by: &[Dimension]) -> Result<Sums> {
    request.choose_tres(&["cpu", ENERGY])?;
    ask(request, by)
}

/// Each account with all that was used in and below it, then its users, then the accounts below.
fn tree(request: &Request, sums: &Sums, is_by_user: bool) -> Vec<Line> {
    let (accounts, filter) = (&request.call.filter.accounts, &request.call.filter);
    let only_users = is_by_user && !(filter.users.is_empty() && request.call.user_names.is_empty());
    let mut lines: BTreeMap<(Vec<&str>, Option<&str>), Vec<u64>> = BTreeMap::new();
    for Sum { key, amounts, .. } in &sums.groups {
        let path = lineage(sums, &key[0]);
        let top = path.iter().position(|name| accounts.iter().any(|own| own == name)).unwrap_or(0);
        for depth in (top..path.len()).filter(|_| !only_users) {
            add_to(lines.entry((path[top..=depth].into(), (!is_by_user).then_some(&*key[1]))).or_default(), amounts);
        }
        if is_by_user {
            add_to(lines.entry((path[top..].into(), Some(&key[1]))).or_default(), amounts);
        }
    }
    let line = |((path, own), amounts): ((Vec<&str>, Option<&str>), _)| {
        let (depth, own) =
            (path.len() - 1 + usize::from(is_by_user && own.is_some()), own.unwrap_or_default().to_owned());
        let line = Line { account: path[path.len() - 1].into(), depth, amounts, ..Line::default() };
        if is_by_user { Line { user: own, ..line } } else { Line { label: own, ..line } }
    };
    lines.into_iter().map(line).collect()
}

/// Sums the groups that `line` makes alike. The largest comes first.
fn ranked(sums: &Sums, line: impl Fn(&[String]) -> Line) -> Vec<Line> {
    let mut lines = BTreeMap::new();
    for Sum { key, amounts, .. } in &sums.groups {
        let new = line(key);
        add_to(
            &mut lines.entry((new.user.clone(), new.account.clone(), new.label.clone())).or_insert(new).amounts,
            amounts,
        );
    }
    lines.into_values().sorted_by_key(|line| Reverse(line.amounts[0])).collect()
}

fn of_user(key: &[String]) -> Line {
    Line { account: key[0].clone(), user: key[1].clone(), ..Line::default() }
}

fn of_wckey(key: &[String]) -> Line {
    Line { user: key[1].clone(), label: key[2].clone(), ..Line::default() }
}

fn print(request: &Request, title: &str, usual: &str, sums: &Sums, mut lines: Vec<Line>) -> Result<()> {
    let (unit, tres, is_plain) = (request.options.unit, &request.call.tres, request.options.tres.is_empty());
    lines.retain(|line| line.amounts.iter().any(|amount| *amount > 0));
    let rows = lines.iter().cartesian_product(0..if is_plain { 1 } else { tres.len() }).collect_vec();
    let proper =
        |name: &String| Some(User::from_name(name).ok()??.gecos.to_string_lossy().split(',').next()?.to_owned());
    let names: HashMap<_, _> =
        lines.iter().map(|line| &line.user).unique().map(|name| (name, proper(name).unwrap_or_default())).collect();
    let capacity = |place: usize| sums.capacity.get(&tres[place]).copied().unwrap_or_default();
    type Row<'a> = (&'a Line, usize);
    let (is_tree, energy) = (request.has("tree"), tres.iter().position(|tres| **tres == *ENERGY));
    let columns = [
        text("Cluster", "Cluster", 9, |_| sums.cluster.clone()),
        text("Accounts", "Account", if is_tree { -20 } else { 15 }, |(line, _): &Row| {
            " ".repeat(if is_tree { line.depth } else { 0 }) + &line.account
        }),
        text("Login", "Login", 9, |(line, _): &Row| line.user.clone()),
        text("Proper", "Proper Name", 15, |(line, _): &Row| names[&line.user].clone()),
        text("QOS", "QOS", 12, |(line, _): &Row| line.label.clone()),
        text("Wckey", "WCKey", 15, |(line, _): &Row| line.label.clone()),
        text("TresName", "TRES Name", 14, |(_, place): &Row| tres[*place].to_string()),
        number("TresCount CPUCount", "TRES Count", 10, |(_, place): &Row| capacity(*place).0.to_string()),
        number("Used", "Used", unit.width(), |(line, place): &Row| {
            unit.show(&tres[*place], line.amounts[*place], capacity(*place).1)
        }),
        number("Energy", "Energy", 8, |(line, _): &Row| {
            energy.map(|place| line.amounts[place].to_string()).unwrap_or_default()
        }),
    ];
    let last = if !is_plain {
        "TresName Used"
    } else if usual.contains("Wckey") {
        "Used"
    } else {
        "Used Energy"
    };
    request.print(
        &request.heading(title, true, &request.usage_line()),
        &columns,
        &format!("Cluster {usual} {last}"),
        &[],
        &rows,
    )
}

pub fn accounts_by_user(request: &mut Request) -> Result<()> {
    let sums = ask_usage(request, &[Dimension::User])?;
    print(request, "Cluster/Account/User Utilization", "Account Login Proper", &sums, tree(request, &sums, true))
}

pub fn accounts_by_qos(request: &mut Request) -> Result<()> {
    let sums = ask_usage(request, &[Dimension::Qos])?;
    print(request, "Cluster/Account/QOS Utilization", "Account QOS", &sums, tree(request, &sums, false))
}

pub fn users_by_account(request: &mut Request) -> Result<()> {
    let sums = ask_usage(request, &[Dimension::User])?;
    print(request, "Cluster/User/Account Utilization", "Login Proper Account", &sums, ranked(&sums, of_user))
}

pub fn users_by_wckey(request: &mut Request) -> Result<()> {
    let sums = ask_usage(request, &[Dimension::User, Dimension::Wckey])?;
    let lines = ranked(&sums, of_wckey).into_iter().filter(|line| !line.label.is_empty()).collect();
    print(request, "Cluster/User/WCKey Utilization", "Login Proper Wckey", &sums, lines)
}

pub fn wckeys_by_user(request: &mut Request) -> Result<()> {
    let sums = ask_usage(request, &[Dimension::User, Dimension::Wckey])?;
    let wholes = ranked(&sums, |key| Line { user: String::new(), ..of_wckey(key) });
    let lines = wholes.into_iter().chain(ranked(&sums, of_wckey)).filter(|line| !line.label.is_empty());
    let lines = lines.sorted_by_key(|line| (line.label.clone(), line.user.clone())).collect();
    print(request, "Cluster/WCKey/User Utilization", "Wckey Login Proper", &sums, lines)
}

pub fn top(request: &mut Request) -> Result<()> {
    let sums = ask_usage(request, &[Dimension::User])?;
    let mut lines = ranked(&sums, of_user);
    if request.has("group") {
        let accounts = lines.iter().map(|line| (line.user.clone(), line.account.clone())).into_group_map();
        lines = ranked(&sums, |key| Line { account: accounts[&key[1]].join(", "), ..of_user(key) });
    }
    lines.truncate(request.top_count);
    print(request, &format!("Top {} Users", request.top_count), "Login Proper Account", &sums, lines)
}
