//! The keys of metrics, the dashboard and the purging of accounting.

use std::{collections::BTreeSet, net::SocketAddr, path::PathBuf};

use itertools::Itertools;
use jiff::{Span, ZonedDateTime};
use serde::{Deserialize, Serialize};

use super::keys::{Key, Meaning, NULL, absolute, or, setting};
use crate::{
    text::{Invalid, digits},
    time::Time,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Http {
    /// Unset: a port on loopback that the cluster chooses once.
    pub address: Option<SocketAddr>,
    /// The names by which it is reached, besides its address.
    pub hosts: Vec<String>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub metrics_users: BTreeSet<String>,
}

/// How long each kind of record is kept after its end. Unset: for ever.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retention {
    pub jobs: Option<Age>,
    pub steps: Option<Age>,
    pub events: Option<Age>,
    pub reservations: Option<Age>,
    pub suspensions: Option<Age>,
    pub usage: Option<Age>,
    pub scripts: Option<Age>,
    pub environments: Option<Age>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Age {
    Hours(u16),
    Days(u16),
    Months(u16),
}

impl Age {
    /// What ended before this is older. As in Slurm, it is the start of an hour, a day or a month.
    pub fn horizon(self, now: &ZonedDateTime) -> Option<Time> {
        let start = match self {
            Self::Hours(hours) => {
                let hour = now.timestamp().as_second() - i64::from(now.minute()) * 60 - i64::from(now.second());
                return Some(Time::from_seconds(hour - i64::from(hours) * 3600));
            }
            Self::Days(days) => now.date().checked_sub(Span::new().days(days)),
            Self::Months(months) => now.date().first_of_month().checked_sub(Span::new().months(months)),
        };
        Some(Time::from_seconds(now.time_zone().to_timestamp(start.ok()?.into()).ok()?.as_second()))
    }

    /// `12`, `12months`, `30days`, `48hours` or `none`.
    fn parse(text: &str) -> Result<Option<Self>, Invalid> {
        let lower = text.to_ascii_lowercase();
        let unit = lower.trim_start_matches(|c: char| c.is_ascii_digit());
        let count = digits(&lower[..lower.len() - unit.len()]).filter(|count| *count > 0);
        let kinds = [("months", Self::Months as fn(u16) -> Self), ("days", Self::Days), ("hours", Self::Hours)];
        match (count, kinds.iter().find(|(name, _)| name.starts_with(unit.trim()))) {
            (Some(count), Some((_, kind))) => Ok(Some(kind(count))),
            _ if lower == "none" => Ok(None),
            _ => Err(Invalid::new("number of months, days or hours", text)),
        }
    }

    fn show(age: Option<Self>) -> String {
        match age {
            None => "NONE".into(),
            Some(Self::Hours(hours)) => format!("{hours} hours"),
            Some(Self::Days(days)) => format!("{days} days"),
            Some(Self::Months(months)) => format!("{months} months"),
        }
    }
}

macro_rules! purge {
    ($name:literal, $field:ident) => {
        setting(
            $name,
            |settings, text| Age::parse(text).map(|age| settings.retention.$field = age),
            |settings| Some(Age::show(settings.retention.$field)),
        )
    };
}

macro_rules! file {
    ($name:literal, $field:ident) => {
        setting(
            $name,
            |settings, text| absolute(text).map(|path| settings.http.$field = Some(path)),
            |settings| Some(settings.http.$field.as_ref().map_or(NULL.into(), |path| path.display().to_string())),
        )
    };
}

fn list<T: FromIterator<String>>(text: &str) -> T {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}

pub(super) static KEYS: &[Key] = &[
    setting(
        "HttpAddress",
        |settings, text| {
            let address = text.parse().map_err(|_| Invalid::new("ADDRESS:PORT", text));
            address.map(|address| settings.http.address = Some(address))
        },
        |settings| Some(settings.http.address.map_or(NULL.into(), |address| address.to_string())),
    ),
    file!("HttpCertificate", certificate),
    setting(
        "HttpHosts",
        |settings, text| {
            settings.http.hosts = list(&text.to_ascii_lowercase());
            let is_valid = settings.http.hosts.iter().all(|host| crate::subjects::is_valid_name(host));
            is_valid.then_some(()).ok_or_else(|| Invalid::new("list of host names", text))
        },
        |settings| Some(or(settings.http.hosts.join(","), NULL)),
    ),
    file!("HttpKey", key),
    setting(
        "MetricsAuthUsers",
        |settings, text| {
            settings.http.metrics_users = list(text);
            Ok(())
        },
        |settings| Some(or(settings.http.metrics_users.iter().join(","), NULL)),
    ),
    Key { name: "MetricsType", meaning: Meaning::Fixed(&["metrics/openmetrics"]) },
    purge!("PurgeEventAfter", events),
    purge!("PurgeJobAfter", jobs),
    purge!("PurgeJobEnvAfter", environments),
    purge!("PurgeJobScriptAfter", scripts),
    purge!("PurgeResvAfter", reservations),
    purge!("PurgeStepAfter", steps),
    purge!("PurgeSuspendAfter", suspensions),
    purge!("PurgeUsageAfter", usage),
];

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;
    use crate::text::timestamp;

    #[test]
    fn an_age_reaches_back_to_the_start_of_its_unit() {
        let now = jiff::civil::date(2027, 3, 31).at(10, 20, 30, 0).to_zoned_datetime(TimeZone::UTC).unwrap();
        let horizon =
            |text| timestamp::format(Age::parse(text).unwrap().unwrap().horizon(&now).unwrap(), &TimeZone::UTC);
        assert_eq!(horizon("1"), "2027-02-01T00:00:00");
        assert_eq!(horizon("30Days"), "2027-03-01T00:00:00");
        assert_eq!(horizon("12hour"), "2027-03-30T22:00:00");
        assert!(["0", "days", "1year", "-1", "1.5days"].iter().all(|text| Age::parse(text).is_err()));
    }
}
