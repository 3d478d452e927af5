//! `sprio`: what the priorities of pending jobs are made of.

use std::{
    ffi::OsString,
    io::{BufWriter, Write},
    sync::Arc,
};

use anyhow::Result;
use itertools::Itertools;
use muster::{
    failure::verbatim,
    locate,
    options::{Command, Opt, add, flag, hint, items, optional, put, value},
    sites::{self, Clusters},
    users,
};
use muster_schemas::{
    api::{
        policy::{Factors, ListPriorities, Priorities},
        scheduler::Filter,
    },
    config::{PriorityKind, Scheduling, format_weights},
    ids::Selector,
    job::Job,
};

use super::fields::{
    Field, Style, Units, field,
    layout::{self, Format, Layout},
};

#[derive(Default)]
pub(super) struct Options {
    filter: Filter,
    format: Option<String>,
    sort: Option<String>,
    clusters: Clusters,
    long: bool,
    normalized: bool,
    weights: bool,
    no_header: bool,
    list_fields: bool,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("M,clusters", "name", "ask this site").or(&["cluster"]).from(&["SLURM_CLUSTERS"]).does(|o, v| o.clusters.add(v)),
    flag("federation", "the jobs of every site").from(&["SPRIO_FEDERATION"]).does(|o, _| put(&mut o.clusters.federation, true)),
    value("o,format", "format", "columns by letter, such as \"%i %Y\"").from(&["SPRIO_FORMAT"]).does(|o, v| put(&mut o.format, v.to_owned())),
    flag("helpformat", "list the names of the columns").does(|o, _| put(&mut o.list_fields, true)),
    optional("j,jobs", "ids", "only these jobs").does(|o, v| add(&mut o.filter.jobs, Selector::parse_list(v)?)),
    flag("local", "only this site's").from(&["SPRIO_LOCAL"]).does(|o, _| put(&mut o.clusters.local, true)),
    flag("l,long", "all the columns").does(|o, _| put(&mut o.long, true)),
    flag("h,noheader", "no header").does(|o, _| put(&mut o.no_header, true)),
    flag("n,norm", "the factors before they are weighted").does(|o, _| put(&mut o.normalized, true)),
    value("p,partition", "partitions", "only jobs in these partitions").does(|o, v| add(&mut o.filter.partitions, items(v))),
    value("S,sort", "fields", "sort by these letters, such as -Y").does(|o, v| put(&mut o.sort, v.to_owned())),
    value("u,user", "users", "only these users' jobs").or(&["users"]).does(|o, v| add(&mut o.filter.users, users::find_all(v)?)),
    flag("v,verbose", "a hint, with no effect").does(hint),
    flag("w,weights", "the weight of each factor").does(|o, _| put(&mut o.weights, true)),
];

pub(super) static SPRIO: Command<Options> = Command::new("sprio", "", TABLE, "sibling");

/// Without a job, the row of weights.
pub(super) struct Row {
    settings: Arc<Scheduling>,
    job: Option<(Job, Factors)>,
}

impl Row {
    fn of_job(&self, get: impl Fn(&Job) -> String) -> String {
        self.job.as_ref().map(|(job, _)| get(job)).unwrap_or_default()
    }

    fn factor(&self, place: usize, is_weighted: bool) -> String {
        let weight = self.settings.weights[place];
        match &self.job {
            None => weight.to_string(),
            Some((_, factors)) if is_weighted => format!("{:.0}", factors.plain[place] * f64::from(weight)),
            Some((_, factors)) => format!("{:.7}", factors.plain[place]),
        }
    }

    fn tres(&self, is_weighted: bool) -> String {
        let Some((_, factors)) = &self.job else { return format_weights(&self.settings.tres_weights) };
        let item = |(name, part): (&muster_schemas::ids::Name, &f64)| match self.settings.tres_weights.get(name) {
            Some(weight) if is_weighted => format!("{name}={:.0}", part * weight),
            _ => format!("{name}={part:.2}"),
        };
        factors.tres.iter().filter(|(_, part)| **part > 0.0).map(item).join(",")
    }
}

#[rustfmt::skip]
pub(super) static FIELDS: &[Field<Row>] = &[
    field("NormalizedAge", 'a', "AGE", |r, _| r.factor(0, false)),
    field("Age", 'A', "AGE", |r, _| r.factor(0, true)),
    field("NormalizedAssoc", 'b', "ASSOC", |r, _| r.factor(1, false)),
    field("Assoc", 'B', "ASSOC", |r, _| r.factor(1, true)),
    field("Cluster", 'c', "CLUSTER", |r, s| r.of_job(|_| s.cluster.clone())),
    field("NormalizedFairShare", 'f', "FAIRSHARE", |r, _| r.factor(2, false)),
    field("FairShare", 'F', "FAIRSHARE", |r, _| r.factor(2, true)),
    field("JobId", 'i', "JOBID", |r, _| r.job.as_ref().map_or("Weights".into(), |(job, _)| job.id.to_string())),
    field("NormalizedJobSize", 'j', "JOBSIZE", |r, _| r.factor(3, false)),
    field("JobSize", 'J', "JOBSIZE", |r, _| r.factor(3, true)),
    field("QOSName", 'n', "QOSNAME", |r, _| r.of_job(|j| j.spec.qos.clone())),
    field("Nice", 'N', "NICE", |r: &Row, _| r.of_job(|j| j.spec.nice.to_string())).ranked(|r, _| r.job.as_ref().map_or(0, |(job, _)| job.spec.nice.into())),
    field("Account", 'o', "ACCOUNT", |r, _| r.of_job(|j| j.spec.account.clone())),
    field("NormalizedPartition", 'p', "PARTITION", |r, _| r.factor(4, false)),
    field("Partition", 'P', "PARTITION", |r, _| r.factor(4, true)),
    field("NormalizedQOS", 'q', "QOS", |r, _| r.factor(5, false)),
    field("QOS", 'Q', "QOS", |r, _| r.factor(5, true)),
    field("PartitionName", 'r', "PARTITION", |r, _| r.of_job(Job::partition_list)),
    field("Site", 'S', "SITE", |r, _| u8::from(r.job.is_none()).to_string()),
    field("NormalizedTRES", 't', "TRES", |r, _| r.tres(false)),
    field("TRES", 'T', "TRES", |r, _| r.tres(true)),
    field("User", 'u', "USER", |r, _| r.of_job(|j| j.spec.owner.user.to_string())),
    field("Urgency", 'U', "URGENCY", |r, _| r.job.as_ref().map_or("1".into(), |(_, factors)| (factors.urgency as u64).to_string())),
    field("NormalizedPriority", 'y', "PRIORITY", |r, _| r.of_job(|j| format!("{:.14}", f64::from(j.priority) / f64::from(u32::MAX)))),
    field("Priority", 'Y', "PRIORITY", |r, _| r.of_job(|j| j.priority.to_string())),
];

/// Unless it is long, it leaves out what has no weight.
fn default_format(options: &Options, settings: &Scheduling) -> String {
    let weighs = |place: usize| settings.weights[place] > 0;
    let columns = [
        (true, "%.15i %9r", "%.15i %9r"),
        (!options.filter.users.is_empty(), "%.8u", "%.8u"),
        (false, "%.8o", "%.8o"),
        (true, "%.10Y %.10S", "%10y"),
        (weighs(0), "%.10A", "%10a"),
        (weighs(1), "%.10B", "%10b"),
        (weighs(2), "%.10F", "%10f"),
        (weighs(3), "%.10J", "%10j"),
        (weighs(4), "%.10P", "%10p"),
        (false, "%.10n", "%10n"),
        (weighs(5), "%.10Q", "%10q"),
        (false, "%.11N", ""),
        (!settings.tres_weights.is_empty(), "%.20T", "%20t"),
    ];
    let shown = columns.into_iter().filter(|(is_shown, ..)| *is_shown || options.long);
    let shown = shown.map(|(_, weighted, plain)| if options.normalized { plain } else { weighted });
    shown
        .chain((settings.priority == PriorityKind::Muster).then_some("%.10U"))
        .filter(|text| !text.is_empty())
        .join(" ")
}

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (mut options, operands) = SPRIO.read(arguments)?;
    if options.list_fields {
        return layout::list_names(FIELDS);
    }
    operands.iter().try_for_each(|list| add(&mut options.filter.jobs, Selector::parse_list(list)?))?;
    let mut client = locate::connect()?;
    let ways = options.clusters.ways(&mut client)?;
    let all = sites::ask_all(&mut client, &ways, &ListPriorities { filter: options.filter.clone() })?;
    for (place, (_, priorities)) in all.into_iter().enumerate() {
        print(&options, priorities, place == 0 && !options.no_header)?;
    }
    Ok(0)
}

fn print(
    options: &Options,
    Priorities { cluster, settings, jobs, factors }: Priorities,
    with_header: bool,
) -> Result<()> {
    if settings.priority == PriorityKind::Basic {
        return Err(verbatim(
            1,
            "You are not running a supported priority plugin\n(priority/basic).\nOnly 'priority/multifactor' and 'priority/muster' are supported.",
        ));
    }
    let format = options.format.clone().unwrap_or_else(|| default_format(options, &settings));
    let (layout, settings) = (Layout::parse(&Format::Letters(format), FIELDS)?, Arc::new(settings));
    let (mut style, mut out) = (Style::new(Units::Fitting), BufWriter::new(std::io::stdout().lock()));
    style.cluster = cluster;
    let row = |job| Row { settings: settings.clone(), job };
    let mut rows =
        if options.weights { vec![row(None)] } else { jobs.0.into_iter().zip(factors).map(Some).map(row).collect() };
    layout::sort(&mut rows, options.sort.as_deref().unwrap_or("i"), FIELDS, &style)?;
    if rows.is_empty() && !(options.filter.jobs.is_empty() && options.filter.users.is_empty()) {
        writeln!(out, "Unable to find jobs matching user/id(s) specified")?;
    } else {
        layout.print(&mut out, &rows, &style, with_header)?;
    }
    Ok(out.flush()?)
}
