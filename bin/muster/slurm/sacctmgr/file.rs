//! `dump` and `load`: all the records as a text file.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{locate, options::items, say};
use muster_schemas::{
    accounts::{Accounts, AdminLevel, Association, Key, Qos, ROOT},
    api::policy::GetAccounts,
    ids::Name,
    quota::{LIMIT_NAMES, Limits, Measure},
    text::duration,
};

use super::{
    change::Draft,
    columns::limit_text,
    settings::{self, Pair},
};
use crate::slurm::values::{self, keyword};

type Settings = Vec<(&'static str, String)>;

/// The cluster and the file that the words name, and whether they say `clean`. A bare word is the one called `bare`.
fn arguments(words: &[String], bare: &str) -> Result<(Option<Name>, Option<String>, bool)> {
    let (mut cluster, mut file, mut is_clean) = (None, None, false);
    for word in words {
        let Pair { key, value, .. } = Pair::parse(word).unwrap_or_else(|| Pair::new(bare, word));
        match keyword(&key, "Cluster File") {
            _ if word.eq_ignore_ascii_case("clean") => is_clean = true,
            Some("Cluster") => cluster = settings::names(&value).next(),
            Some(_) => file = Some(value),
            None => bail!("Unknown option: {word}"),
        }
    }
    Ok((cluster, file, is_clean))
}

fn of_limits(limits: &Limits, is_of_qos: bool) -> impl Iterator<Item = (&'static str, String)> {
    LIMIT_NAMES.iter().filter_map(move |name| {
        let minutes =
            limits.get(&(name.scope, Measure::WallMinutes)).filter(|_| (name.measure)() == Measure::WallMinutes);
        Some((*name.words(is_of_qos).first()?, minutes.map_or_else(|| limit_text(limits, name, None), u64::to_string)))
    })
}

fn quoted(text: impl ToString) -> String {
    let text = text.to_string().replace(char::is_control, " ");
    match text.contains('\'') {
        _ if text.is_empty() => text,
        true => format!("\"{}\"", text.replace('"', "'")),
        false => format!("'{text}'"),
    }
}

fn of_association(own: &Association) -> Settings {
    let changes = own.qos_changes.iter().map(|(name, adds)| format!("{}{name}", if *adds { '+' } else { '-' }));
    let mut settings = vec![
        ("Comment", quoted(&own.comment)),
        ("DefaultQOS", quoted(own.default_qos.as_deref().unwrap_or_default())),
        ("Fairshare", own.shares.to_string()),
    ];
    settings.extend(of_limits(&own.limits, false));
    settings.push(("Priority", own.priority.iter().join("")));
    settings.push(("QOS", quoted(own.qos.iter().flatten().map(Name::to_string).chain(changes).join(","))));
    settings
}

fn of_qos(qos: &Qos) -> Settings {
    let positive = |number: u32| Some(number).filter(|number| *number > 0).iter().join("");
    let mut settings = vec![
        ("Description", quoted(&qos.description)),
        ("Flags", quoted(qos.flags.iter().map(|flag| format!("{flag:?}")).join(","))),
        ("GraceTime", positive(qos.grace_seconds)),
    ];
    settings.extend(of_limits(&qos.limits, true));
    settings.extend([
        ("Preempt", quoted(qos.preempts.iter().join(","))),
        ("PreemptMode", quoted(qos.preempt_mode.map_or("", |mode| mode.name()))),
        (
            "PreemptExemptTime",
            quoted(qos.exempt_seconds.map(|seconds| duration::long(seconds.into())).unwrap_or_default()),
        ),
        ("Priority", positive(qos.priority)),
        ("UsageFactor", qos.usage_factor.iter().join("")),
    ]);
    settings
}

fn line(kind: &str, name: &str, settings: impl IntoIterator<Item = (&'static str, String)>) -> String {
    let settings =
        settings.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| format!(":{key}={value}"));
    format!("{kind} - '{name}'{}\n", settings.format(""))
}

fn text(cluster: &str, all: &Accounts) -> String {
    let mut text = String::from(
        "# Read this back with `sacctmgr load FILE`. An account or user belongs to the Parent above it.\n",
    );
    text.extend(all.qos.iter().sorted_by_key(|(_, qos)| qos.id).map(|(name, qos)| line("QOS", name, of_qos(qos))));
    let mut parent = None;
    for (key, _) in all.tree() {
        let (account, own) = (&all.accounts[&key.account], of_association(&all.associations[key]));
        let above = if key.user.is_empty() { &account.parent } else { &key.account };
        if !above.is_empty() && parent.replace(above) != Some(above) {
            text += &line("Parent", above, []);
        }
        text += &match all.users.get(&key.user) {
            None if above.is_empty() => line("Cluster", cluster, own),
            None => {
                let described =
                    [("Description", quoted(&account.description)), ("Organization", quoted(&account.organization))];
                line("Account", &key.account, described.into_iter().chain(own))
            }
            Some(user) => {
                let mut coordinated = all
                    .accounts
                    .iter()
                    .filter(|(_, account)| account.coordinators.contains(&key.user))
                    .map(|(name, _)| name);
                let level =
                    Some(user.level).filter(|level| *level != AdminLevel::None).map(|level| format!("{level:?}"));
                let described = [
                    ("Partition", quoted(&key.partition)),
                    ("DefaultAccount", quoted(&user.default_account)),
                    ("DefaultWCKey", quoted(&user.default_wckey)),
                    ("AdminLevel", quoted(level.unwrap_or_default())),
                    ("Coordinator", quoted(coordinated.join(","))),
                    ("WCKeys", quoted(user.wckeys.iter().join(","))),
                ];
                line("User", &key.user, described.into_iter().chain(own))
            }
        };
    }
    text
}

pub fn dump(words: &[String]) -> Result<u8> {
    let ((named, file, _), (cluster, all)) = (arguments(words, "Cluster")?, locate::connect()?.call(&GetAccounts {})?);
    ensure!(named.is_none_or(|named| *named == *cluster), "this is the cluster {cluster}, which knows no other");
    let path = file.unwrap_or_else(|| {
        say!("sacctmgr: No filename given, using ./{cluster}.cfg.");
        format!("./{cluster}.cfg")
    });
    std::fs::write(&path, text(&cluster, &all)).with_context(|| format!("cannot write {path}")).map(|()| 0)
}

/// Splits at the colons that are neither quoted nor part of a time.
fn parts(text: &str) -> Result<Vec<&str>> {
    let (mut parts, mut start, mut mark) = (Vec::new(), 0, None);
    for (place, letter) in text.char_indices() {
        match letter {
            '\'' | '"' if mark.is_none_or(|mark| mark == letter) => mark = mark.xor(Some(letter)),
            ':' if mark.is_none() && !text[place + 1..].starts_with(|next: char| next.is_ascii_digit()) => {
                parts.push(text[std::mem::replace(&mut start, place + 1)..place].trim())
            }
            _ => {}
        }
    }
    ensure!(mark.is_none(), "a quotation mark is not closed");
    Ok(parts.into_iter().chain([text[start..].trim()]).filter(|part| !part.is_empty()).collect())
}

#[derive(Default)]
struct Loader {
    parent: Option<Name>,
    /// The user and the account, which may come later in the file.
    coordinators: Vec<(Name, Name)>,
    /// The file is taken for this cluster's, whichever it names.
    is_any_cluster: bool,
}

impl Loader {
    fn read(&mut self, draft: &mut Draft, line: &str) -> Result<()> {
        let misformatted = "a line is KIND - NAME, and then :KEY=VALUE for each setting";
        let (kind, rest) = line.split_once('-').context(misformatted)?;
        let parts = parts(rest)?;
        let (name, rest) = parts.split_first().context(misformatted)?;
        let mut pairs: Vec<Pair> =
            rest.iter().map(|part| Pair::parse(part)).collect::<Option<_>>().context(misformatted)?;
        let (name, parent) = (Pair::new("", name).value, self.parent.as_deref().unwrap_or(ROOT));
        let mut take = |key| {
            pairs
                .extract_if(.., |pair| keyword(&pair.key, key).is_some())
                .flat_map(|pair| items(&pair.value).map(Name::from).collect_vec())
                .collect_vec()
        };
        let lower = Name::from(name.to_lowercase());
        match keyword(kind.trim(), "Cluster Machine Parent Account Project User QOS").context(misformatted)? {
            "Cluster" | "Machine" if self.is_any_cluster => draft.put_cluster(&pairs),
            "Cluster" | "Machine" => {
                draft
                    .check_cluster(&[lower])
                    .with_context(|| format!("to load it here, add cluster={}", draft.cluster))?;
                draft.put_cluster(&pairs)
            }
            "Parent" => {
                ensure!(
                    draft.all.accounts.contains_key(&lower),
                    "You need to add this parent ({lower}) as a child before you can add children to it"
                );
                self.parent = Some(lower);
                Ok(())
            }
            "QOS" => draft.put_qos(&lower, &pairs),
            "User" => {
                let (partitions, wckeys) = (take("Partition"), take("WCKeys"));
                self.coordinators.extend(
                    take("Coordinator").iter().map(|account| (name.as_str().into(), account.to_lowercase().into())),
                );
                draft.put_user(&Key::new(parent, &name, partitions.first().map_or("", |name| name)), &wckeys, &pairs)
            }
            _ => draft.put_account(&lower, &[vec![Pair::new("Parent", parent)], pairs].concat()),
        }
    }
}

pub fn load(draft: &mut Draft, words: &[String]) -> Result<()> {
    let (cluster, path, is_clean) = arguments(words, "File")?;
    let (path, mut loader) =
        (path.context("give the file")?, Loader { is_any_cluster: cluster.is_some(), ..Loader::default() });
    draft.check_cluster(cluster.as_slice())?;
    if is_clean {
        draft.all = Accounts { qos: std::mem::take(&mut draft.all.qos), ..Accounts::default() };
    }
    let text = values::text_file(&path)?;
    for (line, number) in
        text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
    {
        loader.read(draft, line).with_context(|| format!("{path}, line {number}"))?;
    }
    loader.coordinators.iter().try_for_each(|(user, account)| draft.set_coordinator(user, account, true))
}
