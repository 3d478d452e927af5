//! The options of `qsub`, of which `qalter` has those that are a job's attributes.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::options::{Command, Opt, add, flag, hint, put, value};
use muster_schemas::{
    config::ResourceList,
    dependency::Dependency,
    job::{ArraySpec, Mail, Occasion},
    pbs,
    text::{digits, split_outside_quotes, unquoted},
    time::Time,
};

use crate::slurm::submit::grammar;

#[derive(Clone, Default)]
pub struct Options {
    pub name: Option<String>,
    pub queue: Option<String>,
    pub account: Option<String>,
    pub project: Option<String>,
    pub resources: ResourceList,
    pub output: Option<String>,
    pub error: Option<String>,
    /// `oe`, `eo` or `n`.
    pub join: String,
    pub begin: Option<Time>,
    pub priority: Option<i32>,
    pub rerunnable: Option<bool>,
    pub mail: Option<Mail>,
    pub mail_address: Option<String>,
    pub dependency: Option<(Dependency, String)>,
    pub array: Option<ArraySpec>,
    pub most_subjobs: Option<u32>,
    pub hold: bool,
    pub shell: Option<String>,
    pub prefix: Option<String>,
    pub variables: Vec<String>,
    pub exports_all: bool,
    pub umask: Option<u32>,
    pub blocks: bool,
    pub interactive: bool,
    pub quiet: bool,
}

/// At the commas that are outside quotation marks.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    split_outside_quotes(list).map(str::trim).filter(|item| !item.is_empty())
}

fn resources(options: &mut Options, list: &str) -> Result<()> {
    for item in split(list) {
        let (name, value) = item.split_once('=').with_context(|| format!("\"{item}\" is not RESOURCE=VALUE"))?;
        options.resources.insert(name.trim().into(), unquoted(value.trim()).into());
    }
    Ok(())
}

fn boolean(text: &str) -> Result<bool> {
    pbs::parse_boolean(text).with_context(|| format!("\"{text}\" is not true or false"))
}

fn dependency(text: &str) -> Result<(Dependency, String)> {
    let condition = |written: &str| {
        let (kind, jobs) = written.split_once(':').with_context(|| format!("{written} names no job"))?;
        ensure!(
            ["after", "afterok", "afternotok", "afterany"].contains(&kind),
            "the dependency {kind} is not supported by Muster"
        );
        let ids: Vec<String> =
            jobs.split(':').map(|id| super::job_id("qsub", id).map(|id| id.to_string())).try_collect()?;
        Ok(format!("{kind}:{}", ids.join(":")))
    };
    let ours = split(text).map(condition).collect::<Result<Vec<_>>>()?.join(",");
    Ok((ours.parse()?, ours))
}

fn attributes(options: &mut Options, list: &str) -> Result<()> {
    // A list of dependencies has commas of its own.
    let items = split(list)
        .map(String::from)
        .coalesce(|left, right| if right.contains('=') { Err((left, right)) } else { Ok(format!("{left},{right}")) });
    for item in items {
        let (name, value) = item
            .split_once('=')
            .map(|(name, value)| (name, unquoted(value)))
            .with_context(|| format!("\"{item}\" is not ATTRIBUTE=VALUE"))?;
        match name {
            "depend" => options.dependency = Some(dependency(value)?),
            "block" => options.blocks = boolean(value)?,
            "umask" => {
                options.umask = Some(
                    u32::from_str_radix(value, 8)
                        .ok()
                        .filter(|mask| *mask <= 0o777)
                        .context("umask is up to three octal digits")?,
                )
            }
            "max_run_subjobs" => options.most_subjobs = Some(grammar::count(value)?),
            _ => bail!("the attribute {name} is unknown, or not supported by Muster"),
        }
    }
    Ok(())
}

/// `[[[[CC]YY]MM]DD]hhmm[.SS]`. What is left out is the next that suits.
fn date_time(text: &str) -> Result<Time> {
    let (figures, seconds) = text.split_once('.').unwrap_or((text, "00"));
    let now = jiff::ZonedDateTime::now();
    ensure!(
        [4, 6, 8, 10, 12].contains(&figures.len()) && digits::<u64>(figures).is_some(),
        "it is [[[[CC]YY]MM]DD]hhmm[.SS]"
    );
    let whole = format!("{}{figures}{seconds}", &now.strftime("%Y%m%d").to_string()[..12 - figures.len()]);
    let mut time = jiff::civil::DateTime::strptime("%Y%m%d%H%M%S", whole)?;
    if time < now.datetime() {
        let span = jiff::Span::new();
        time = time.checked_add([span.days(1), span.months(1), span.years(1), span, span][figures.len() / 2 - 2])?;
    }
    Ok(Time::from_seconds(now.time_zone().to_timestamp(time)?.as_second()))
}

fn mail(letters: &str) -> Result<Mail> {
    let mut mail = Mail::default();
    for letter in letters.chars().filter(|letter| *letter != 'n') {
        match letter {
            'a' => mail.occasions.push(Occasion::Fail),
            'b' => mail.occasions.push(Occasion::Begin),
            'e' => mail.occasions.push(Occasion::End),
            'j' => mail.each_task = true,
            _ => bail!("it takes the letters a, b, e and j, or n"),
        }
    }
    Ok(mail)
}

fn one_of(text: &str, words: &[&str]) -> Result<String> {
    words.contains(&text).then(|| text.into()).with_context(|| format!("it is {}", words.join(" or ")))
}

const SUBMIT: &[&str] = &["qsub"];

#[rustfmt::skip]
const TABLE: &[Opt<Options>] = &[
    value("a,at", "[[[YY]MM]DD]hhmm", "start no sooner than this").does(|o, v| put(&mut o.begin, date_time(v)?)),
    value("A,account", "name", "the account to charge").does(|o, v| put(&mut o.account, v.to_lowercase())),
    value("C,prefix", "text", "how directives begin, in place of #PBS").only(SUBMIT).does(|o, v| put(&mut o.prefix, v.to_owned())),
    value("e,error", "path", "the file or directory for standard error").does(|o, v| put(&mut o.error, v.to_owned())),
    flag("f,foreground", "a hint, with no effect").only(SUBMIT).does(hint),
    flag("h,hold", "submit it held").only(SUBMIT).does(|o, _| put(&mut o.hold, true)),
    flag("I,interactive", "a shell in the job, on this terminal").only(SUBMIT).does(|o, _| put(&mut o.interactive, true)),
    value("j,join", "oe|eo|n", "both streams in the file of the first").only(SUBMIT).does(|o, v| put(&mut o.join, one_of(v, &["oe", "eo", "n"])?)),
    value("J,array", "first-last[:step][%most]", "an array of subjobs").only(SUBMIT).does(|o, v| put(&mut o.array, grammar::array(v)?)),
    value("k,keep", "streams", "a hint: output always goes straight to its files").does(hint),
    value("l,resources", "name=value,...", "select, place, walltime and other resources").does(resources),
    value("m,mail-points", "abejn", "when to send mail").does(|o, v| put(&mut o.mail, mail(v)?)),
    value("M,mail-users", "addresses", "to whom").does(|o, v| put(&mut o.mail_address, v.to_owned())),
    value("N,name", "name", "the job's name").does(|o, v| put(&mut o.name, v.to_owned())),
    value("o,output", "path", "the file or directory for standard output").does(|o, v| put(&mut o.output, v.to_owned())),
    value("p,priority", "n", "a hint, from -1024 to 1023, that is shown back")
        .does(|o, v| put(&mut o.priority, v.parse::<i32>().ok().filter(|own| (-1024..1024).contains(own)).context("it is from -1024 to 1023")?)),
    value("P,project", "name", "the project, which Slurm's commands call the wckey").does(|o, v| put(&mut o.project, v.to_owned())),
    value("q,queue", "name", "the queue").only(SUBMIT).does(|o, v| put(&mut o.queue, v.to_owned())),
    value("r,rerunnable", "y|n", "whether it may be requeued").does(|o, v| put(&mut o.rerunnable, boolean(v)?)),
    value("S,shell", "path", "the shell for a script without a #! line").only(SUBMIT).does(|o, v| put(&mut o.shell, v.split(['@', ',']).next().map(String::from))),
    value("v,variables", "name[=value],...", "pass on these variables").only(SUBMIT).does(|o, v| add(&mut o.variables, split(v).map(String::from))),
    flag("V,export", "pass on the whole environment").only(SUBMIT).does(|o, _| put(&mut o.exports_all, true)),
    value("W,attributes", "name=value", "depend, block, umask or max_run_subjobs").does(attributes),
    flag("z,quiet", "do not print the id").only(SUBMIT).does(|o, _| put(&mut o.quiet, true)),
];

const UNSUPPORTED: &str = "c,checkpoint G,gui R,remove u,users X,x11";
pub static QSUB: Command<Options> =
    Command::new("qsub", "[SCRIPT | - | -- COMMAND [ARGUMENTS]]", TABLE, UNSUPPORTED).of_pbs();
pub static QALTER: Command<Options> = Command::new("qalter", "JOB...", TABLE, UNSUPPORTED).of_pbs();

/// The pattern for one of a job's files, whose default name has this letter.
pub fn file_name(given: Option<&str>, letter: char, is_array: bool) -> Result<String> {
    let given = given.unwrap_or("./");
    let given = given.split_once(':').filter(|(host, _)| !host.contains('/')).map_or(given, |(_, path)| path);
    let path = std::path::absolute(given).with_context(|| format!("cannot use \"{given}\""))?;
    let text = path
        .to_str()
        .filter(|text| !text.contains('\\'))
        .context("the name of an output file is not UTF-8, or has a backslash")?;
    let text = text.replace('%', "%%").replace("^array_index^", "%a");
    let is_directory = given.ends_with('/') || path.is_dir();
    Ok(if is_directory {
        format!("{}/%x.{letter}%A{}", text.trim_end_matches('/'), if is_array { ".%a" } else { "" })
    } else {
        text
    })
}
