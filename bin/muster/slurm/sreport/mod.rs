//! `sreport`: sums of usage, from the records themselves.

mod cluster;
mod sizes;
mod table;
mod usage;

use std::{ffi::OsString, io::Write};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use jiff::{ToSpan, tz::TimeZone};
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, hint, items, put, value},
    sites::{self, Clusters},
    users,
};
use muster_bus::client::Client;
use muster_schemas::{
    SLURM_VERSION,
    api::analytics::{ENERGY, Period, SumUsage, Sums},
    ids::{Name, Selector},
    quota,
    text::{digits, timestamp::Lean},
};
use table::Unit;

use super::{
    fields::report::Presentation,
    values::{self, keyword},
};

#[derive(Default)]
pub(super) struct Options {
    how: Presentation,
    unit: Unit,
    /// Empty: the report's own.
    tres: Vec<String>,
    clusters: Clusters,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    flag("a,all_clusters", "the same as -M all").does(|o, _| o.clusters.add("all")),
    value("M,cluster", "names", "ask these sites, or all").or(&["clusters"]).from(&["SREPORT_CLUSTER"]).does(|o, v| o.clusters.add(v)),
    flag("federation", "the usage of every site").from(&["SREPORT_FEDERATION"]).does(|o, _| put(&mut o.clusters.federation, true)),
    flag("local", "only this site's").from(&["SREPORT_LOCAL"]).does(|o, _| put(&mut o.clusters.local, true)),
    flag("n,noheader", "no header").does(|o, _| put(&mut o.how.no_header, true)),
    flag("p,parsable", "columns that end with |").does(|o, _| put(&mut o.how.parsable, true)),
    flag("P,parsable2", "columns with | between them").does(|o, _| put(&mut o.how.parsable, false)),
    flag("Q,quiet", "a hint, with no effect").does(hint),
    value("t,time", "unit", "Seconds, Minutes, Hours, Percent, SecPer, MinPer or HourPer").does(|o, v| put(&mut o.unit, Unit::parse(v)?)),
    value("T,tres", "names", "these resources instead of CPUs, or ALL").from(&["SREPORT_TRES"]).does(|o, v| put(&mut o.tres, items(&v.to_lowercase()).collect_vec())),
    flag("v,verbose", "a hint, with no effect").does(hint),
];

pub(super) static SREPORT: Command<Options> = Command::new(
    "sreport",
    "[REPORT [KEY=VALUE...]]\n\nWithout a report, they are read from standard input.\n
  cluster Utilization|AccountUtilizationByUser|AccountUtilizationByQOS|UserUtilizationByAccount|
          UserUtilizationByWckey|WCKeyUtilizationByUser [Accounts= Users= Wckeys= Tree]
  user TopUsage [Accounts= Users= Group TopCount=]
  job SizesByAccount|SizesByAccountAndWckey|SizesByWckey [Accounts= AcctAsParent FlatView GID= Grouping= Jobs=
          Nodes= Partitions= PrintJobCount Users= Wckeys=]
  reservation Utilization [Names= Nodes=]
  Each takes Start=, End= and Format=. The period is yesterday by default.",
    TABLE,
    "",
);

const VERBS: &str = "cluster job reservation resv user time parsable parsable2 nonparsable quiet verbose version help";
const COMMON_KEYS: &str = "start end format clusters all_clusters";

/// Its name, the keys that it takes, and what prints it.
type Report = (&'static str, &'static str, fn(&mut Request) -> Result<()>);

/// Each kind with its reports.
#[rustfmt::skip]
const REPORTS: &[(&str, &[Report])] = &[
    ("cluster", &[
        ("AccountUtilizationByUser", "accounts users tree", usage::accounts_by_user),
        ("AccountUtilizationByQOS", "accounts users qos tree", usage::accounts_by_qos),
        ("Utilization", "", cluster::utilization),
        ("UserUtilizationByAccount", "accounts users", usage::users_by_account),
        ("UserUtilizationByWckey", "users wckeys", usage::users_by_wckey),
        ("WCKeyUtilizationByUser", "users wckeys", usage::wckeys_by_user),
    ]),
    ("job", &[
        ("SizesByAccount", sizes::KEYS, sizes::by_account),
        ("SizesByAccountAndWckey", sizes::KEYS, sizes::by_account_and_wckey),
        ("SizesByWckey", sizes::KEYS, sizes::by_wckey),
    ]),
    ("reservation", &[("Utilization", "names nodes", cluster::reservations)]),
    ("user", &[("TopUsage", "accounts users group topcount", usage::top)]),
];

/// One report, as it was asked for.
struct Request<'a> {
    options: &'a Options,
    client: Client,
    zone: TimeZone,
    /// Its resources are set once the cluster has been asked for them.
    call: SumUsage,
    format: Vec<String>,
    names: Vec<String>,
    grouping: Option<String>,
    top_count: usize,
    /// The keys that have no value.
    flags: Vec<&'static str>,
    clusters: Clusters,
    /// An earlier site's rows have had the heading.
    is_continued: bool,
}

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (mut options, words) = SREPORT.read(arguments)?;
    match words.split_first() {
        Some((verb, rest)) => obey(&mut options, verb, rest),
        None => values::converse("sreport", |verb, rest| obey(&mut options, verb, rest)),
    }
}

fn obey(options: &mut Options, verb: &str, words: &[String]) -> Result<u8> {
    match keyword(verb, VERBS).ok_or_else(|| verbatim(1, format!("invalid keyword: {verb}")))? {
        "time" => options.unit = Unit::parse(words.first().context("time needs a unit")?)?,
        "parsable" => options.how.parsable = Some(true),
        "parsable2" => options.how.parsable = Some(false),
        "nonparsable" => options.how.parsable = None,
        "quiet" | "verbose" => {}
        "version" => writeln!(std::io::stdout(), "slurm {SLURM_VERSION}")?,
        "help" => _ = SREPORT.parse(vec!["--help".into()])?,
        kind => report(options, if kind == "resv" { "reservation" } else { kind }, words)?,
    }
    Ok(0)
}

fn report(options: &Options, kind: &str, words: &[String]) -> Result<()> {
    let reports = REPORTS.iter().filter(|(own, _)| *own == kind).flat_map(|(_, reports)| *reports);
    let (name, conditions) =
        words.split_first().ok_or_else(|| verbatim(1, format!("too few arguments for keyword:{kind}")))?;
    let found = values::among(name, reports.clone().map(|(name, ..)| *name));
    let Some((_, keys, print)) = reports.clone().find(|(name, ..)| Some(*name) == found) else {
        let valid = reports.map(|(name, ..)| format!("\"{name}\"")).join(", ");
        return Err(verbatim(1, format!("Not valid report {name}\nValid {kind} reports are, {valid}")));
    };
    let (now, (format, names, grouping, flags)) = (jiff::ZonedDateTime::now(), Default::default());
    let (zone, clusters) = (now.time_zone().clone(), options.clusters.clone());
    let midnight = |days: i64| anyhow::Ok(zone.to_timestamp(now.date().checked_add(days.days())?.into())?.as_second());
    let call = SumUsage { period: Period(midnight(-1)?, midnight(0)?), ..SumUsage::default() };
    let mut request = Request {
        options,
        client: locate::connect()?,
        zone,
        call,
        format,
        names,
        grouping,
        top_count: 10,
        flags,
        clusters,
        is_continued: false,
    };
    let mut has_end = false;
    for condition in conditions {
        let (key, text) = condition.split_once('=').unwrap_or((condition, ""));
        let key = values::among(key, keys.split(' ').chain(COMMON_KEYS.split(' ')))
            .with_context(|| format!("Unknown condition: {condition}"))?;
        has_end |= key == "end";
        request.set(key, text).with_context(|| condition.clone())?;
    }
    // A start after the default end can only mean "until now".
    let Period(since, until) = &mut request.call.period;
    *until = if !has_end && *since >= *until { now.timestamp().as_second().max(*since) + 1 } else { *until };
    ensure!(since < until, "the start of the period is not before its end");
    let (ways, mut replies) = (request.clusters.ways(&mut request.client)?, Vec::new());
    for way in &ways {
        request.client.site = way.clone();
        request.is_continued |= replies.push_mut(print(&mut request)).is_ok();
    }
    sites::answered(&ways, replies).map(drop)
}

impl Request<'_> {
    fn set(&mut self, key: &'static str, text: &str) -> Result<()> {
        let (call, lower) = (&mut self.call, text.to_lowercase());
        let is_flag = "all_clusters tree group acctasparent flatview printjobcount".split(' ').any(|flag| flag == key);
        ensure!(is_flag == text.is_empty(), if is_flag { "it takes no value" } else { "it needs a value" });
        match key {
            "start" => put(&mut call.period.0, values::time(text, Lean::Today)?.seconds()),
            // `now` has begun, and the end of a day is written 23:59:59.
            "end" => put(
                &mut call.period.1,
                values::time(text, Lean::Today)?.seconds() + i64::from(lower == "now" || text.ends_with(":59:59")),
            ),
            "format" => add(&mut self.format, items(text)),
            "clusters" => self.clusters.add(text),
            "all_clusters" => self.clusters.add("all"),
            "accounts" => add(&mut call.filter.accounts, items(&lower)),
            "users" => users::find_recorded(text, &mut call.filter.users, &mut call.user_names),
            "wckeys" => add(&mut call.filter.wckeys, items(text)),
            "qos" => add(&mut call.filter.qos, items(&lower)),
            "gid" => add(&mut call.gids, users::find_groups(text)?),
            "jobs" => add(&mut call.filter.jobs, Selector::parse_list(text)?),
            "nodes" => add(&mut call.filter.nodes, values::hosts(text)?),
            "partitions" => add(&mut call.filter.partitions, items(text)),
            "names" => add(&mut self.names, items(text)),
            "grouping" => put(&mut self.grouping, lower),
            "topcount" => put(&mut self.top_count, digits::<usize>(text).context("it is not a number")?),
            flag => add(&mut self.flags, [flag]),
        }
    }

    fn has(&self, flag: &str) -> bool {
        self.flags.contains(&flag)
    }

    /// Settles the resources: those of `-T`, or else these. The reply has only what is known of the cluster.
    fn choose_tres(&mut self, usual: &[&str]) -> Result<Sums> {
        let whole = self.client.call(&SumUsage { period: self.call.period, ..SumUsage::default() })?;
        let known = ["cpu", "mem", ENERGY, quota::NODES, quota::BILLING]
            .into_iter()
            .chain(whole.capacity.keys().map(|name| &**name));
        let mut chosen: Vec<Name> =
            usual.iter().filter(|_| self.options.tres.is_empty()).map(|name| (*name).into()).collect();
        for name in &self.options.tres {
            match quota::parse_tres(&format!("{name}=1")).ok().and_then(|mut one| one.pop()) {
                _ if name == "all" => chosen.extend(known.clone().map(Name::from)),
                _ if known.clone().any(|known| known == name) => chosen.push(name[..].into()),
                Some((name, _)) => chosen.push(name),
                None => bail!(verbatim(1, format!("sreport: fatal: No valid TRES given: {name}"))),
            }
        }
        drop(known);
        self.call.tres = chosen.into_iter().unique().collect();
        Ok(whole)
    }
}
