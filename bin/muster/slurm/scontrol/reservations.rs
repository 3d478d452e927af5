//! Reservations and licenses, for `scontrol` and `sinfo -T`.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use muster::{failure::verbatim, locate, options::items, users};
use muster_schemas::{
    api::policy::{ListReservations, Reservations, Reserve},
    ids::Name,
    quota::{self, LICENSE},
    reservation::{Flag, Reservation},
    text::{duration, hostlist, timestamp::Lean},
    time::{Time, YEAR_SECONDS},
};
use serde_json::{Value, json};

use crate::slurm::{
    fields::{Style, or_null},
    json,
    submit::{grammar::count, new_token},
    values::{self, among, keyword},
};

const KEYS: &str = "StartTime EndTime Duration Nodes NodeCnt NodeCount Users Accounts Groups Flags Features Licenses PartitionName Comment";

fn change(list: &mut Vec<Name>, sign: Option<char>, named: Vec<Name>) {
    match sign {
        Some('+') => *list = list.drain(..).chain(named).unique().collect(),
        Some(_) => list.retain(|name| !named.contains(name)),
        None => *list = named,
    }
}

/// What `create` and `update` have been told so far.
#[derive(Default)]
struct Draft {
    reservation: Reservation,
    end: Option<Time>,
    node_count: Option<u32>,
}

impl Draft {
    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let (own, sign) = (&mut self.reservation, key.chars().last().filter(|last| "+-".contains(*last)));
        let names = |list: &str| items(list).map(Name::from).collect_vec();
        match keyword(key.trim_end_matches(['+', '-']), KEYS)
            .context("this parameter is unknown, or not supported by Muster")?
        {
            "Duration" => {
                let seconds = duration::parse_limit(value)?.seconds().unwrap_or(YEAR_SECONDS);
                own.seconds = match sign {
                    Some('+') => own.seconds + seconds,
                    Some(_) => own.seconds.saturating_sub(seconds),
                    None if value == "0" => 0,
                    None => seconds,
                };
            }
            "Nodes" if value.eq_ignore_ascii_case("all") => {
                own.nodes.clear();
                own.flags.extend([Flag::SpecNodes, Flag::AllNodes]);
            }
            "Nodes" => {
                change(&mut own.nodes, sign, hostlist::expand(value)?);
                own.flags.remove(&Flag::AllNodes);
                own.flags.insert(Flag::SpecNodes);
            }
            "Users" => {
                let name = |item: String| {
                    let (mark, user) = item.split_at(usize::from(item.starts_with('-')));
                    anyhow::Ok(format!("{mark}{}", users::name_of(users::find(user)?)).into())
                };
                change(&mut own.users, sign, items(value).map(name).try_collect()?);
            }
            "Accounts" => change(&mut own.accounts, sign, names(&value.to_lowercase())),
            "Groups" => users::find_groups(value).map(|_| change(&mut own.groups, sign, names(value)))?,
            "Flags" => {
                for item in items(value) {
                    let word = item.trim_start_matches(['+', '-']);
                    let named = among(word, Flag::NAMES.iter().map(|(_, name)| *name));
                    let flag = Flag::NAMES.iter().find(|(_, name)| Some(*name) == named);
                    let (flag, _) =
                        flag.with_context(|| format!("the flag {word} is unknown, or not supported by Muster"))?;
                    _ = if sign == Some('-') || item.starts_with('-') {
                        own.flags.remove(flag)
                    } else {
                        own.flags.insert(*flag)
                    };
                }
            }
            _ if sign.is_some() => bail!("this parameter cannot be added to"),
            "StartTime" => own.start = values::time(value, Lean::Future)?,
            "EndTime" => self.end = Some(values::time(value, Lean::Future)?),
            "Features" => own.features = value.parse()?,
            "Licenses" => own.licenses = quota::parse_licenses(value)?,
            "PartitionName" => own.partition = Some(value.into()).filter(|_| !value.is_empty()),
            "Comment" => own.comment = value.into(),
            _ => self.node_count = Some(count(value)?),
        }
        Ok(())
    }
}

pub fn run(verb: &str, name: &str, settings: &[(String, String)]) -> Result<u8> {
    let mut client = locate::connect()?;
    let failed = |problem| verbatim(1, format!("Error {}ing the reservation: {problem}", verb.trim_end_matches('e')));
    if verb == "delete" {
        return client.call(&Reserve::Delete(name.into())).map(|_| 0).map_err(failed);
    }
    let (mut draft, is_new) = (Draft::default(), verb == "create");
    if !is_new {
        let known = client.call(&ListReservations {})?.reservations.into_iter().find(|(known, _)| *known.name == *name);
        draft.reservation = known.map(|(known, _)| known).unwrap_or_default();
        let is_resized = settings.iter().any(|(key, _)| matches!(keyword(key, KEYS), Some("NodeCnt" | "NodeCount")));
        draft.reservation.flags.retain(|flag| !is_resized || ![Flag::SpecNodes, Flag::AllNodes].contains(flag));
    }
    settings.iter().try_for_each(|(key, value)| draft.set(key, value).with_context(|| format!("{key}={value}")))?;
    let Draft { mut reservation, end, node_count } = draft;
    reservation.name = name.into();
    ensure!(!is_new || reservation.start != Time::default(), "A start time must be given.  No reservation created.");
    ensure!(
        !is_new || end.is_some() || reservation.seconds > 0,
        "An end time or duration must be given.  No reservation created."
    );
    reservation.seconds = end.map_or(reservation.seconds, |end| end.seconds_since(reservation.start));
    let name = client
        .call(&Reserve::Put { token: new_token()?, reservation: reservation.into(), is_new, node_count })
        .map_err(failed)?;
    let line = if is_new { format!("Reservation created: {name}") } else { "Reservation updated.".into() };
    Ok(writeln!(std::io::stdout(), "{line}").map(|()| 0)?)
}

fn flags(reservation: &Reservation) -> Vec<&'static str> {
    Flag::NAMES.iter().filter(|(flag, _)| reservation.flags.contains(flag)).map(|(_, name)| *name).collect()
}

fn state(reservation: &Reservation, style: &Style) -> &'static str {
    if reservation.is_active(style.now) { "ACTIVE" } else { "INACTIVE" }
}

fn tres(reservation: &Reservation, cpus: u64) -> String {
    quota::format_tres(
        [("cpu", cpus)].into_iter().chain(reservation.licenses.by_name()).filter(|(_, amount)| *amount > 0),
    )
}

pub fn record((own, cpus): &(Reservation, u64), style: &Style) -> Vec<String> {
    let list = |names: &[Name]| or_null(&names.join(","));
    let mut lines = vec![
        format!(
            "ReservationName={} StartTime={} EndTime={} Duration={}",
            own.name,
            style.time(own.start),
            style.time(own.end()),
            duration::long(own.seconds)
        ),
        format!(
            "Nodes={} NodeCnt={} CoreCnt={cpus} Features={} PartitionName={} Flags={}",
            or_null(&hostlist::sorted(&own.nodes)),
            own.nodes.len(),
            or_null(&own.features.text),
            list(own.partition.as_slice()),
            flags(own).join(",")
        ),
        format!("TRES={}", or_null(&tres(own, *cpus))),
        "AllowedPartitions=(null) QOS=(null)".into(),
        format!(
            "Users={} Groups={} Accounts={} Licenses={} State={} BurstBuffer=(null)",
            list(&own.users),
            list(&own.groups),
            list(&own.accounts),
            or_null(&quota::format_licenses(&own.licenses)),
            state(own, style)
        ),
        "MaxStartDelay=(null)".into(),
    ];
    lines.extend((!own.comment.is_empty()).then(|| format!("Comment={}", own.comment)));
    lines
}

pub fn to_json((own, cpus): &(Reservation, u64)) -> Value {
    json!({
        "name": own.name, "start_time": json::time(own.start), "end_time": json::time(own.end()), "flags": flags(own),
        "node_list": hostlist::sorted(&own.nodes), "node_count": own.nodes.len(), "core_count": cpus, "tres": tres(own, *cpus),
        "users": own.users.join(","), "groups": own.groups.join(","), "accounts": own.accounts.join(","), "features": own.features.text,
        "licenses": quota::format_licenses(&own.licenses), "partition": own.partition.as_deref().unwrap_or_default(),
    })
}

/// The table of `sinfo -T`.
pub fn table(all: &Reservations, with_header: bool, style: &Style) -> Vec<String> {
    let width = all.reservations.iter().map(|(own, _)| own.name.len()).fold(9, usize::max);
    let line = |[name, state, start, end, length, nodes]: [&str; 6]| {
        format!("{name:<width$}  {state:>8}  {start:>19}  {end:>19}  {length:>11}  {nodes}")
    };
    let header = line(["RESV_NAME", "STATE", "START_TIME", "END_TIME", "DURATION", "NODELIST"]);
    let rows = all.reservations.iter().map(|(own, _)| {
        line([
            &own.name,
            state(own, style),
            &style.time(own.start),
            &style.time(own.end()),
            &duration::long(own.seconds),
            &hostlist::sorted(&own.nodes),
        ])
    });
    (with_header && !all.reservations.is_empty()).then_some(header).into_iter().chain(rows).collect()
}

/// Each with how many there are, are in use, and are reserved now.
pub fn licenses(all: &Reservations, now: Time) -> Vec<(&str, [u64; 3])> {
    let reserved = |name| {
        all.reservations.iter().filter(|(own, _)| own.is_active(now)).map(|(own, _)| own.licenses.get(name)).sum()
    };
    let named = all.licenses.named.iter();
    named
        .map(|(name, total)| {
            (name.trim_start_matches(LICENSE), [*total, all.licenses_in_use.get(name), reserved(name)])
        })
        .collect()
}
