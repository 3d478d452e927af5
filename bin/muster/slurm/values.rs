//! Values that several commands take.

use std::io::IsTerminal;

use anyhow::{Result, anyhow};
use itertools::Itertools;
use muster::{failure, options::items};
use muster_schemas::{
    ids::Name,
    job::JobState,
    text::{
        hostlist,
        timestamp::{self, Lean},
    },
    time::Time,
};

/// Slurm's states that no Muster job is ever in. Scripts list them, and they match nothing.
const ABSENT_STATES: &str = "BF BOOT_FAIL CF CONFIGURING RD RESV_DEL_HOLD RF REQUEUE_FED RH \
                             REQUEUE_HOLD RS RESIZING SI SIGNALING SO STAGE_OUT ST STOPPED EXPEDITING";

pub fn states(list: &str) -> Result<Vec<JobState>> {
    let mut states = Vec::new();
    for word in items(list) {
        match JobState::from_name(&word) {
            Some(state) => states.push(state),
            None if word.eq_ignore_ascii_case("all") => {
                states.extend(JobState::NAMES.iter().map(|row| row.0).filter(|state| *state != JobState::Revoked))
            }
            None if ABSENT_STATES.split(' ').any(|absent| absent.eq_ignore_ascii_case(&word)) => {}
            None => {
                let valid = JobState::NAMES.iter().map(|(_, name, _)| name.to_lowercase()).join(",");
                return Err(anyhow!("Invalid job state specified: {word}\nValid job states include: {valid}"));
            }
        }
    }
    Ok(states)
}

/// The one of these words that `typed` is, or is the start of. Where several begin so, the first listed.
pub fn among(typed: &str, words: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    let begins = |word: &&str| {
        !typed.is_empty() && word.get(..typed.len()).is_some_and(|start| start.eq_ignore_ascii_case(typed))
    };
    words.filter(begins).min_by_key(|word| word.len() != typed.len())
}

pub fn keyword(typed: &str, words: &'static str) -> Option<&'static str> {
    among(typed, words.split(' '))
}

pub fn time(text: &str, lean: Lean) -> Result<Time> {
    Ok(timestamp::parse(text, &jiff::ZonedDateTime::now(), lean)?)
}

/// A host list, or with a `/` in it the name of a file that holds one.
pub fn hosts(text: &str) -> Result<Vec<Name>> {
    if text.contains('/') { host_file(text) } else { Ok(hostlist::expand(text)?) }
}

pub fn text_file(path: &str) -> Result<String> {
    let bytes =
        muster_host::config::read_file(path.as_ref()).map_err(|error| anyhow!("cannot read {path}: {error}"))?;
    let is_text = bytes.len() as u64 <= muster_schemas::limits::CONFIG_BYTES && !bytes.contains(&0);
    anyhow::ensure!(is_text, "{path} is too large, or not UTF-8 text");
    Ok(muster_schemas::text::saved_text(&bytes))
}

pub fn host_file(path: &str) -> Result<Vec<Name>> {
    let text = text_file(path)?;
    let mut hosts = Vec::new();
    for word in text.lines().filter_map(|line| line.split('#').next()).flat_map(str::split_whitespace) {
        let (list, times) = word.split_once('*').unwrap_or((word, "1"));
        let (named, times) = (
            hostlist::expand(list)?,
            times.parse::<u16>().map_err(|_| anyhow!("{word} has no count after its *"))?.into(),
        );
        anyhow::ensure!(
            hosts.len() + named.len() * times <= muster_schemas::limits::HOSTS,
            "{path} names too many hosts"
        );
        hosts.extend(named.into_iter().flat_map(|host| std::iter::repeat_n(host, times)));
    }
    anyhow::ensure!(!hosts.is_empty(), "{path} names no host");
    Ok(hosts)
}

pub fn interval(text: &str) -> Result<u64> {
    text.parse().ok().filter(|seconds| *seconds > 0).ok_or_else(|| anyhow!("\"{text}\" is not a number of seconds"))
}

/// Prints once, or with an interval for ever.
pub fn repeatedly(interval: Option<u64>, mut print: impl FnMut() -> Result<()>) -> Result<u8> {
    loop {
        print()?;
        let Some(seconds) = interval else { return Ok(0) };
        std::io::Write::write_all(&mut std::io::stdout(), b"\n")?;
        std::thread::sleep(std::time::Duration::from_secs(seconds));
    }
}

/// Obeys the lines of standard input, until `exit` or its end. Returns the code of the last that failed.
pub fn converse(command: &str, mut obey: impl FnMut(&str, &[String]) -> Result<u8>) -> Result<u8> {
    let (mut code, is_terminal) = (0, std::io::stdin().is_terminal());
    loop {
        let mut line = String::new();
        is_terminal.then(|| eprint!("{command}: "));
        if std::io::stdin().read_line(&mut line)? == 0 {
            return Ok(code);
        }
        let result = match shlex::split(&line).as_deref() {
            None => Err(anyhow!("a quotation mark is not closed")),
            Some([]) => continue,
            Some([verb, ..]) if verb == "exit" || verb == "quit" => return Ok(code),
            Some([verb, rest @ ..]) => obey(verb, rest),
        };
        code = Some(result.unwrap_or_else(|problem| failure::report(command, &problem)))
            .filter(|code| *code > 0)
            .unwrap_or(code);
    }
}
