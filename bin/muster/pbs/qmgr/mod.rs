//! `qmgr`: the server, the scheduler, queues, nodes and resources.
//!
//! A directive changes its own copy of the configuration, and the scheduler takes that whole or not at all.

mod describe;
mod directive;
mod edit;

use std::{
    ffi::OsString,
    io::{BufRead, IsTerminal, Write},
};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use muster::{
    failure::{self, verbatim},
    locate,
    options::{Command, Opt, add, flag, put, value},
};
use muster_bus::client::{CallError, Client};
use muster_schemas::{
    api::{
        Refusal,
        scheduler::{Alter, GetConfig},
    },
    config::{Alteration, Config},
};

use self::directive::{Directive, Verb};
pub use self::{describe::objects, directive::Kind};
use super::{attributes::Object, pbsnodes, qstat, views};

#[derive(Default)]
pub struct Options {
    directives: Vec<String>,
    aborts: bool,
    echoes: bool,
    only_checks: bool,
}

const TABLE: &[Opt<Options>] = &[
    flag("a,abort", "stop at the first error").does(|o, _| put(&mut o.aborts, true)),
    value("c,command", "directive", "obey this, instead of standard input")
        .does(|o, v| add(&mut o.directives, [v.into()])),
    flag("e,echo", "print each directive").does(|o, _| put(&mut o.echoes, true)),
    flag("n,check", "only check the syntax").does(|o, _| put(&mut o.only_checks, true)),
];

pub static QMGR: Command<Options> = Command::new(
    "qmgr",
    "\n\nA directive is VERB KIND [NAMES] [ATTRIBUTE[+|-]=VALUE,...]. The verbs are create, delete, set, unset, list and print, \
     and the\nkinds are server, sched, queue, node and resource. Both may be shortened.",
    TABLE,
    "z,no-errors",
)
.of_pbs();

/// How often a change is worked out anew because somebody else's came first.
const ATTEMPTS: usize = 100;

pub fn run(arguments: Vec<OsString>) -> Result<u8> {
    let (options, servers) = QMGR.read(arguments)?;
    ensure!(servers.is_empty(), "it takes no server's name; give a directive with -c");
    let (mut client, mut code, is_terminal) = (locate::connect()?, 0, std::io::stdin().is_terminal());
    let prompt = || (is_terminal && options.directives.is_empty()).then(|| eprint!("Qmgr: "));
    let typed = options.directives.is_empty().then(|| std::io::stdin().lock().lines()).into_iter().flatten();
    let mut joined = String::new();
    prompt();
    for line in options.directives.iter().cloned().map(Ok).chain(typed) {
        joined += line?.trim_start_matches('\u{feff}').trim_end();
        if joined.ends_with('\\') {
            joined.pop();
            continue;
        }
        for text in directive::split(&std::mem::take(&mut joined)) {
            if ["quit", "exit", "q"].contains(&text) {
                return Ok(code);
            } else if options.echoes {
                writeln!(std::io::stdout(), "{text}")?;
            }
            let outcome = Directive::parse(text)
                .and_then(|directive| if options.only_checks { Ok(()) } else { obey(&mut client, &directive) });
            code = outcome.map_or_else(|problem| failure::report("qmgr", &problem), |()| code);
            if code > 0 && options.aborts {
                return Ok(code);
            }
        }
        prompt();
    }
    Ok(code)
}

fn obey(client: &mut Client, directive: &Directive) -> Result<()> {
    let refused = |problem: &dyn std::fmt::Display, code| {
        verbatim(code, format!("qmgr obj={} svr=default: {problem:#}", directive.names.join(",")))
    };
    if let Verb::List | Verb::Print = directive.verb {
        return show(client, directive)
            .map_err(|problem| if problem.is::<std::io::Error>() { problem } else { refused(&problem, 1) });
    }
    for _ in 0..ATTEMPTS {
        let before = client.call(&GetConfig {})?;
        let mut config = Config::clone(&before);
        let offline = edit::apply(&mut config, directive).map_err(|problem| refused(&problem, 1))?;
        let answer = client.call(&Alter(Alteration::Replace(before.digest(), config.into())));
        match answer.and_then(|()| {
            offline.map_or(Ok(()), |(nodes, is_offline)| pbsnodes::set_offline(client, nodes, is_offline, None))
        }) {
            Err(CallError::Refused(Refusal::Busy)) => {}
            Err(CallError::Refused(refusal)) => {
                let (text, code) = super::reword(&refusal);
                return Err(refused(&text, code));
            }
            other => return Ok(other?),
        }
    }
    bail!("others keep changing the configuration; try again")
}

fn show(client: &mut Client, Directive { verb, kind, names, settings }: &Directive) -> Result<()> {
    let (config, mut out) = (client.call(&GetConfig {})?, std::io::BufWriter::new(std::io::stdout().lock()));
    let mut chosen = objects(&config, *kind);
    if kind.has_names() {
        names.iter().try_for_each(|name| {
            chosen.iter().find(|object| object.name == *name).map(drop).ok_or_else(|| kind.unknown())
        })?;
        chosen.retain(|object| names.is_empty() || names.contains(&object.name));
    }
    match (verb, kind) {
        (Verb::List, Kind::Node) => pbsnodes::add_states(client, &config, &mut chosen)?,
        (_, Kind::Node) => {
            let views = client.call(&muster_schemas::api::scheduler::ListNodes::default())?.nodes;
            let is_offline = |node: &&mut Object| {
                views.iter().any(|view| view.status.drain.is_some() && *view.config.name == node.name)
            };
            chosen.iter_mut().filter(is_offline).for_each(|node| node.put("state", "offline"));
        }
        (Verb::List, Kind::Queue | Kind::Server) => {
            qstat::count_jobs(client, &config, &mut chosen, *kind == Kind::Queue)?
        }
        _ => {}
    }
    let is_wanted = |name: &str| {
        settings.is_empty()
            || settings.iter().any(|wanted| {
                [name, name.split('.').next().unwrap_or(name)].iter().any(|own| own.eq_ignore_ascii_case(&wanted.name))
            })
    };
    chosen.iter_mut().for_each(|object| object.attributes.retain(|(name, _)| is_wanted(name)));
    if *verb == Verb::List {
        views::full(&mut out, &format!("{kind:?} "), &chosen, 4, false)?;
        return Ok(out.flush()?);
    }
    let before = [Kind::Resource, Kind::Queue].into_iter().filter(|_| *kind == Kind::Server && settings.is_empty());
    for (kind, objects) in before.map(|kind| (kind, objects(&config, kind))).chain([(*kind, chosen)]) {
        objects.iter().try_for_each(|object| write!(out, "{}", directives_for(kind, object, settings.is_empty())))?;
    }
    Ok(out.flush()?)
}

fn directives_for(kind: Kind, Object { name, attributes }: &Object, is_whole: bool) -> String {
    let word = format!("{kind:?}").to_lowercase();
    let subject = if kind.has_names() { format!("{word} {name}") } else { word };
    let quoted = |value: &str| match value.contains('"') {
        true => format!("'{}'", value.replace('\'', " ")),
        false if value.contains(|c: char| " ,;#='".contains(c)) => format!("\"{value}\""),
        false => value.into(),
    };
    let settable = attributes.iter().filter(|(name, _)| !describe::READ_ONLY.contains(&&**name));
    let (first, rest): (Vec<_>, Vec<_>) = settable.partition(|(name, _)| name == "Mom" || name == "type");
    let creation = (kind.has_names() && is_whole).then(|| {
        format!("create {subject}{}\n", first.iter().map(|(name, value)| format!(" {name}={value}")).join(""))
    });
    let settings = rest
        .iter()
        .map(|(name, value)| format!("set {subject} {name} = {}\n", quoted(&crate::slurm::fields::printable(value))));
    format!("#\n# Define {subject}\n#\n{}{}", creation.unwrap_or_default(), settings.format(""))
}
