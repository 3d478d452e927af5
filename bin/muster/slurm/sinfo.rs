//! `sinfo`: partitions and their nodes.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsString,
    io::{BufWriter, Write},
    rc::Rc,
};

use anyhow::{Result, ensure};
use muster::{
    locate,
    options::{Command, Opt, add, flag, hint, items, optional, put, value},
    sites::{self, Clusters},
};
use muster_schemas::{
    api::{
        policy::ListReservations,
        scheduler::{ListNodes, Nodes},
    },
    ids::Name,
    node::{NodeView, Outage},
};

use super::{
    fields::{
        Kind, Style, Units,
        layout::{self, Format, Layout},
        nodes::{self, Condition, FIELDS, Group, OF_PARTITION},
    },
    json::{self, Notation},
    values,
};

/// Slurm's states that no Muster node is ever in.
const ABSENT_STATES: &str = "future planned blocked cloud powering_down powered_down power_down \
                             powering_up power_up inval reboot reboot^ external dynamic_future dynamic_norm";

#[derive(Default)]
pub(super) struct Options {
    partitions: Vec<String>,
    nodes: Vec<Name>,
    states: Vec<String>,
    responding: Option<bool>,
    format: Option<Format>,
    sort: Option<String>,
    all: bool,
    clusters: Clusters,
    notation: Option<Notation>,
    exact: bool,
    long: bool,
    by_node: bool,
    summarize: bool,
    reasons: bool,
    reservations: bool,
    no_header: bool,
    interval: Option<u64>,
    list_fields: bool,
}

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    flag("a,all", "hidden partitions too").from(&["SINFO_ALL"])
        .does(|o, _| put(&mut o.all, true)),
    flag("d,dead", "only nodes that do not respond")
        .does(|o, _| put(&mut o.responding, false)),
    flag("e,exact", "group only nodes that are exactly alike")
        .does(|o, _| put(&mut o.exact, true)),
    value("o,format", "format", "columns by letter, such as \"%P %N\"").from(&["SINFO_FORMAT"])
        .does(|o, v| put(&mut o.format, Format::Letters(v.into()))),
    value("O,Format", "fields", "columns by name, such as Partition,NodeList:30")
        .does(|o, v| put(&mut o.format, Format::Names(v.into()))),
    flag("helpFormat", "list the names of the columns")
        .does(|o, _| put(&mut o.list_fields, true)),
    value("i,iterate", "seconds", "repeat at this interval")
        .does(|o, v| put(&mut o.interval, values::interval(v)?)),
    flag("R,list-reasons", "why nodes are down or drained")
        .does(|o, _| put(&mut o.reasons, true)),
    flag("local", "only this site's").from(&["SINFO_LOCAL"]).does(|o, _| put(&mut o.clusters.local, true)),
    flag("l,long", "more columns")
        .does(|o, _| put(&mut o.long, true)),
    flag("noconvert", "show memory in megabytes, as always")
        .does(hint),
    flag("N,Node", "one line for each node")
        .does(|o, _| put(&mut o.by_node, true)),
    value("n,nodes", "hosts", "only these nodes")
        .does(|o, v| add(&mut o.nodes, values::hosts(v)?)),
    flag("h,noheader", "no header")
        .does(|o, _| put(&mut o.no_header, true)),
    value("p,partition", "partitions", "only these partitions").from(&["SINFO_PARTITION"])
        .does(|o, v| add(&mut o.partitions, items(v))),
    flag("T,reservation", "reservations instead of nodes")
        .does(|o, _| put(&mut o.reservations, true)),
    flag("r,responding", "only nodes that respond")
        .does(|o, _| put(&mut o.responding, true)),
    value("S,sort", "fields", "sort by these letters").from(&["SINFO_SORT"])
        .does(|o, v| put(&mut o.sort, v.to_owned())),
    value("t,states", "states", "only nodes in these states")
        .does(|o, v| add(&mut o.states, items(&v.to_lowercase()))),
    flag("s,summarize", "one line for each partition")
        .does(|o, _| put(&mut o.summarize, true)),
    value("M,clusters", "names", "ask these sites, or all").or(&["cluster"]).from(&["SLURM_CLUSTERS"])
        .does(|o, v| o.clusters.add(v)),
    flag("federation", "the partitions of every site").from(&["SINFO_FEDERATION"]).does(|o, _| put(&mut o.clusters.federation, true)),
    flag("F,future", "future nodes too, of which there are none")
        .does(hint),
    flag("hide", "no hidden partitions, which is the default")
        .does(|o, _| put(&mut o.all, false)),
    optional("json", "parser", "print the groups of nodes as JSON")
        .does(|o, v| put(&mut o.notation, Notation::Json.by(v)?)),
    flag("v,verbose", "a hint, with no effect")
        .does(hint),
    optional("yaml", "parser", "print the groups of nodes as YAML")
        .does(|o, v| put(&mut o.notation, Notation::Yaml.by(v)?)),
];

pub(super) static SINFO: Command<Options> = Command::new("sinfo", "", TABLE, "");

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let options = SINFO.read_options(arguments)?;
    if options.list_fields {
        return layout::list_names(FIELDS);
    }
    for state in options.states.iter().flat_map(|all| all.split(['+', '&'])).map(|state| state.trim_start_matches('~'))
    {
        let known = Condition::NAMES.iter().flat_map(|(long, short)| [*long, *short]).chain(ABSENT_STATES.split(' '));
        ensure!(known.chain(["all", "no_respond"]).any(|name| name == state), "Bad state string: \"{state}\"");
    }
    let default = match options {
        Options { notation: Some(_), .. } => "%P %T %f %E %H %u",
        Options { reasons: true, long: true, .. } => "%20E %12U %19H %6t %N",
        Options { reasons: true, .. } => "%20E %9u %19H %N",
        Options { summarize: true, .. } => "%#P %.5a %.10l %.16F %N",
        Options { by_node: true, long: true, .. } => "%#N %.7D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
        Options { by_node: true, .. } => "%#N %.7D %.#P %6t",
        Options { long: true, .. } => "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %.11i %N",
        _ => "%#P %.5a %.10l %.6D %.6t %N",
    };
    let default = match default.split_once(' ').filter(|_| options.clusters.are_merged()) {
        // The sites' lines follow each other, so no width can depend on one of them.
        Some((first, rest)) => format!("{first} %8V {rest}").replace('#', "9"),
        None => default.into(),
    };
    let format = options.format.clone().filter(|_| options.notation.is_none()).unwrap_or(Format::Letters(default));
    let (layout, mut client) = (Layout::parse(&format, FIELDS)?, locate::connect()?);
    values::repeatedly(options.interval, || {
        let ways = options.clusters.ways(&mut client)?;
        if options.reservations {
            for (place, (_, all)) in sites::ask_all(&mut client, &ways, &ListReservations {})?.iter().enumerate() {
                let (heading, with_header) = options.heading(&all.cluster, place);
                let lines = super::scontrol::reservations::table(all, with_header, &Style::new(Units::Fitting));
                write!(std::io::stdout(), "{heading}")?;
                lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"))?;
            }
            return Ok(());
        }
        let all =
            sites::ask_all(&mut client, &ways, &ListNodes { hide: !options.all && options.partitions.is_empty() })?;
        print(&all.into_iter().map(|(_, nodes)| nodes).collect::<Vec<_>>(), &options, &layout)
    })
}

impl Options {
    /// What comes before a site's lines, and whether the columns' names follow.
    fn heading(&self, site: &str, place: usize) -> (String, bool) {
        let heading = if self.no_header { String::new() } else { self.clusters.heading(site, place) };
        (heading, !self.no_header && (place == 0 || !self.clusters.are_merged()))
    }

    fn wants(&self, node: &NodeView) -> bool {
        let is_in = |state: &str| {
            let names =
                [Condition::of(node), Condition::of_load(node)].map(|condition| Condition::NAMES[condition as usize]);
            match state {
                "all" => true,
                "drain" => node.outage() == Some(Outage::Drain),
                "no_respond" => !node.status.responding,
                "alloc" | "allocated" => node.allocated.cpus > 0,
                _ => names.iter().any(|(long, short)| *long == state || *short == state),
            }
        };
        let holds = |all: &String| {
            all.split(['+', '&']).all(|state| is_in(state.trim_start_matches('~')) != state.starts_with('~'))
        };
        (self.states.is_empty() || self.states.iter().any(holds))
            && self.responding.is_none_or(|wanted| wanted == node.status.responding)
            && (!self.reasons || nodes::reason(node).is_some())
    }
}

fn print(all: &[Nodes], options: &Options, layout: &Layout<Group>) -> Result<()> {
    let mut style = Style::new(Units::Unconverted);
    if let Some(notation) = options.notation {
        let fitting = &Style::new(Units::Fitting);
        let records = all.iter().flat_map(|site| {
            group(site, options, layout, &style).into_iter().filter_map(|row| json::group(&row, &site.nodes, fitting))
        });
        return json::print(notation, &all[0].cluster, "sinfo", records).map(drop);
    }
    let mut out = BufWriter::new(std::io::stdout().lock());
    if !options.no_header && (options.long || options.interval.is_some()) {
        writeln!(out, "{}", style.in_words(style.now))?;
    }
    for (place, site) in all.iter().enumerate() {
        let is_named = options.clusters.are_merged() || !options.clusters.names.is_empty();
        style.cluster = if is_named { site.cluster.clone() } else { "N/A".into() };
        let (mut rows, (heading, with_header)) =
            (group(site, options, layout, &style), options.heading(&site.cluster, place));
        if let Some(keys) = options.sort.as_deref().or(options.by_node.then_some("N")) {
            layout::sort(&mut rows, keys, FIELDS, &style)?;
        }
        write!(out, "{heading}")?;
        layout.print(&mut out, &rows, &style, with_header)?;
    }
    Ok(out.flush()?)
}

/// Nodes share a line if they agree in every column that is shown.
fn group(cluster: &Nodes, options: &Options, layout: &Layout<Group>, style: &Style) -> Vec<Group> {
    let named: HashSet<&Name> = options.nodes.iter().collect();
    let wanted = cluster
        .nodes
        .iter()
        .filter(|node| options.wants(node) && (named.is_empty() || named.contains(&node.config.name)));
    let wanted: HashMap<&Name, &NodeView> = wanted.map(|node| (&node.config.name, node)).collect();
    let fields = || layout.columns.iter().map(|column| column.field);
    let shows_partitions = fields().any(|field| field.letter.is_some_and(|letter| OF_PARTITION.contains(letter)));
    let (mut groups, mut places, mut seen) = (Vec::<Group>::new(), HashMap::new(), HashSet::new());
    let partitions = cluster.partitions.iter().filter(|partition| {
        options.partitions.is_empty() || options.partitions.iter().any(|name| **name == *partition.name)
    });
    for partition in partitions.cloned().map(Rc::new) {
        let mut members: Vec<&NodeView> = partition.nodes.iter().filter_map(|name| wanted.get(name).copied()).collect();
        members.sort_by_key(|node| Condition::of(node) as u8);
        if members.is_empty() && shows_partitions && !options.by_node && !options.reasons {
            groups.push(Group { partition: partition.clone(), nodes: Vec::new() });
        }
        for node in members {
            let alone = Group { partition: partition.clone(), nodes: vec![node.clone()] };
            let telling =
                fields().filter(|field| field.kind != Kind::Summary && (options.exact || field.kind != Kind::Amount));
            let own = options.by_node.then(|| [node.config.name.to_string(), partition.name.to_string()]);
            let key: Vec<String> =
                telling.map(|field| (field.get)(&alone, style)).chain(own.into_iter().flatten()).collect();
            let place = *places.entry(key).or_insert(groups.len());
            match groups.get_mut(place) {
                _ if !seen.insert((place, &node.config.name)) => {}
                Some(group) => group.nodes.extend(alone.nodes),
                None => groups.push(alone),
            }
        }
    }
    groups
}
