//! The columns of `sacctmgr show`. One that a row has nothing for is empty.

use std::sync::Arc;

use itertools::Itertools;
use muster_schemas::{
    accounts::{Account, Accounts, Association, Key, Qos, User},
    ids::Name,
    quota::{self, LimitName, Limits, Measure},
    text::duration,
};

use super::settings::find_limit;
use crate::slurm::fields::{Field, Style, column};

#[derive(Clone, Default)]
pub struct Row {
    pub all: Arc<Accounts>,
    /// For an account or a user alone, it has only that name.
    pub key: Key,
    /// With what it inherits.
    pub association: Option<Association>,
    pub depth: usize,
    /// That of a QOS, a wckey or a trackable resource.
    pub name: Name,
    pub qos: Option<Qos>,
    pub id: u32,
}

/// What `limits` has of this kind, for all resources or one.
pub fn limit_text(limits: &Limits, name: &LimitName, only: Option<&str>) -> String {
    let mut own = limits
        .iter()
        .filter(|(limit, _)| name.covers(limit))
        .map(|((_, measure), amount)| (measure, *amount))
        .peekable();
    match own.peek() {
        Some((Measure::WallMinutes, minutes)) => duration::long(minutes * 60),
        Some((Measure::Running | Measure::Submitted, jobs)) => jobs.to_string(),
        _ => {
            let amounts = own.filter_map(|(measure, amount)| Some((&**measure.tres()?, amount)));
            let text = quota::format_tres(
                amounts.filter(|(tres, _)| only.is_none_or(|only| only == *tres)).sorted_by_key(|(tres, _)| {
                    ["node", "mem", "cpu"].iter().position(|first| first == tres).map_or(3, |place| 2 - place)
                }),
            );
            only.map_or(&*text, |_| text.rsplit('=').next().unwrap_or_default()).into()
        }
    }
}

fn text<T>(record: Option<T>, get: impl FnOnce(T) -> String) -> String {
    record.map(get).unwrap_or_default()
}

impl Row {
    pub fn account(&self) -> Option<&Account> {
        self.all.accounts.get(&self.key.account)
    }

    pub fn user(&self) -> Option<&User> {
        self.all.users.get(&self.key.user)
    }

    /// The accounts that a user coordinates, or an account's coordinators.
    pub fn coordination(&self) -> Vec<&Name> {
        match self.user() {
            Some(_) => {
                self.all.accounts.keys().filter(|account| self.all.is_coordinator(&self.key.user, account)).collect()
            }
            None => self
                .all
                .lineage(&self.key.account)
                .flat_map(|(_, account)| &account.coordinators)
                .sorted()
                .dedup()
                .collect(),
        }
    }

    fn limit(&self, word: &str) -> String {
        let limits = self.qos.as_ref().map(|qos| &qos.limits).or(self.association.as_ref().map(|own| &own.limits));
        text(limits.zip(find_limit(word, self.qos.is_some())), |(limits, (name, only))| limit_text(limits, name, only))
    }

    fn of_association(&self, get: impl FnOnce(&Association) -> String) -> String {
        text(self.association.as_ref(), get)
    }

    fn of_qos(&self, get: impl FnOnce(&Qos) -> String) -> String {
        text(self.qos.as_ref(), get)
    }

    fn parent(&self) -> Option<&Name> {
        if self.key.user.is_empty() { Some(&self.account()?.parent) } else { Some(&self.key.account) }
    }
}

const fn titled(name: &'static str, header: &'static str, width: i32, get: fn(&Row, &Style) -> String) -> Field<Row> {
    Field { header, ..column(name, width, get) }
}

macro_rules! limit {
    ($name:literal, $header:literal, $width:literal) => {
        titled($name, $header, $width, |row, _| row.limit($name))
    };
}

fn shares(row: &Row, _: &Style) -> String {
    row.of_association(|own| own.shares.to_string())
}

fn allowed_qos(row: &Row, _: &Style) -> String {
    row.of_association(|own| own.qos.iter().flatten().join(","))
}

#[rustfmt::skip]
pub static FIELDS: &[Field<Row>] = &[
    column("Account", 10, |r, _| format!("{}{}", " ".repeat(r.depth), r.key.account)),
    titled("Acct", "Account", 10, |r, _| r.key.account.to_string()),
    titled("AdminLevel", "Admin", 9, |r, _| text(r.user(), |user| format!("{:?}", user.level))),
    column("Cluster", 10, |_, s| s.cluster.clone()),
    column("Comment", 20, |r, _| r.of_association(|own| own.comment.clone())),
    column("ControlHost", 15, |_, _| "127.0.0.1".into()),
    column("ControlPort", 12, |_, _| "0".into()),
    titled("Coordinators", "Coord Accounts", 20, |r, _| r.coordination().into_iter().join(",")),
    titled("DefaultAccount", "Def Acct", 10, |r, _| text(r.user(), |user| user.default_account.to_string())),
    titled("DefaultQOS", "Def QOS", 9, |r, _| r.of_association(|own| own.default_qos.as_deref().unwrap_or_default().into())),
    titled("DefaultWCKey", "Def WCKey", 10, |r, _| text(r.user(), |user| user.default_wckey.to_string())),
    titled("Description", "Descr", 20, |r, _| r.of_qos(|qos| qos.description.clone()) + &text(r.account(), |account| account.description.clone())),
    titled("FairShare", "Share", 9, shares),
    column("Flags", 40, |r, _| r.of_qos(|qos| qos.flags.iter().map(|flag| format!("{flag:?}")).join(","))),
    column("GraceTime", 10, |r, _| r.of_qos(|qos| duration::long(qos.grace_seconds.into()))),
    column("ID", 6, |r, _| r.id.to_string()),
    column("Name", 10, |r, _| r.name.rsplit('/').next().filter(|_| r.qos.is_none() && r.name.contains('/')).map_or_else(|| r.of_qos(|_| r.name.to_string()), String::from)),
    titled("Organization", "Org", 20, |r, _| text(r.account(), |account| account.organization.clone())),
    column("ParentName", 10, |r, _| text(r.parent().filter(|_| r.key.user.is_empty()), Name::to_string)),
    column("ParentID", 8, |r, _| r.parent().and_then(|parent| r.all.associations.get(&Key::new(parent, "", ""))).map_or(0, |above| above.id).to_string()),
    column("Partition", 10, |r, _| r.key.partition.to_string()),
    column("Preempt", 10, |r, _| r.of_qos(|qos| qos.preempts.iter().join(","))),
    column("PreemptExemptTime", 19, |r, _| r.of_qos(|qos| text(qos.exempt_seconds, |seconds| duration::long(seconds.into())))),
    column("PreemptMode", 11, |r, _| r.of_qos(|qos| qos.preempt_mode.map_or("cluster".into(), |mode| mode.name().to_lowercase()))),
    column("Priority", 10, |r, _| r.of_qos(|qos| qos.priority.to_string()) + &r.of_association(|own| text(own.priority, |priority| priority.to_string()))),
    column("QOS", 20, allowed_qos),
    titled("QOSLevel", "QOS", 20, allowed_qos),
    column("RPC", 5, |_, _| "0".into()),
    titled("Shares", "Share", 9, shares),
    column("Type", 8, |r, _| r.name.split('/').next().unwrap_or_default().into()),
    column("User", 10, |r, _| r.key.user.to_string()),
    column("UsageFactor", 11, |r, _| r.of_qos(|qos| format!("{:.6}", qos.usage_factor.unwrap_or(1.0)))),
    column("UsageThres", 10, |_, _| String::new()),
    column("WCKey", 10, |r, _| r.name.to_string()),
    limit!("GrpJobs", "GrpJobs", 7), limit!("GrpSubmitJobs", "GrpSubmit", 9), limit!("GrpWall", "GrpWall", 11),
    limit!("GrpTRES", "GrpTRES", 13), limit!("GrpTRESMins", "GrpTRESMins", 13), limit!("GrpTRESRunMins", "GrpTRESRunMins", 13),
    limit!("GrpCPUs", "GrpCPUs", 8), limit!("GrpMemory", "GrpMem", 7), limit!("GrpNodes", "GrpNodes", 8),
    limit!("GrpCPUMins", "GrpCPUMins", 11), limit!("GrpCPURunMins", "GrpCPURunMins", 13),
    limit!("MaxJobs", "MaxJobs", 7), limit!("MaxJobsPerUser", "MaxJobsPU", 9), limit!("MaxJobsPU", "MaxJobsPU", 9),
    limit!("MaxJobsPerAccount", "MaxJobsPA", 9), limit!("MaxJobsPA", "MaxJobsPA", 9),
    limit!("MaxSubmitJobs", "MaxSubmit", 9), limit!("MaxSubmitJobsPerUser", "MaxSubmitPU", 11), limit!("MaxSubmitJobsPU", "MaxSubmitPU", 11),
    limit!("MaxSubmitPU", "MaxSubmitPU", 11), limit!("MaxSubmitJobsPerAccount", "MaxSubmitPA", 11),
    limit!("MaxSubmitJobsPA", "MaxSubmitPA", 11), limit!("MaxSubmitPA", "MaxSubmitPA", 11),
    limit!("MaxTRESPerJob", "MaxTRES", 13), limit!("MaxTRESPerNode", "MaxTRESPerNode", 14), limit!("MaxTRESMinsPerJob", "MaxTRESMins", 13),
    limit!("MaxTRESPerUser", "MaxTRESPU", 13), limit!("MaxTRESPU", "MaxTRESPU", 13),
    limit!("MaxTRESPerAccount", "MaxTRESPA", 13), limit!("MaxTRESPA", "MaxTRESPA", 13),
    limit!("MaxTRESRunMinsPerUser", "MaxTRESRunMinsPU", 22), limit!("MaxTRESRunMinsPU", "MaxTRESRunMinsPU", 22),
    limit!("MaxTRESRunMinsPerAccount", "MaxTRESRunMinsPA", 22), limit!("MaxTRESRunMinsPA", "MaxTRESRunMinsPA", 22),
    limit!("MaxCPUsPerJob", "MaxCPUs", 8), limit!("MaxNodesPerJob", "MaxNodes", 8), limit!("MaxCPUMinsPerJob", "MaxCPUMins", 11),
    limit!("MaxCPUsPerUser", "MaxCPUsPU", 9), limit!("MaxNodesPerUser", "MaxNodesPU", 10),
    limit!("MaxWallDurationPerJob", "MaxWall", 11), limit!("MinTRESPerJob", "MinTRES", 13), limit!("MinCPUsPerJob", "MinCPUs", 8),
];
