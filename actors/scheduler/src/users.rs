//! The names and groups behind a uid. A subject proves only the number.

use std::{
    collections::HashMap,
    ffi::CString,
    time::{Duration, Instant},
};

use muster_schemas::{
    api::Refusal,
    ids::{Name, Uid},
    job::Owner,
};
use nix::unistd::{self, Gid, Group, User};

use crate::core::Account;

const CACHE_LIFE: Duration = Duration::from_secs(60);
const CACHE_SIZE: usize = 10_000;

#[derive(Default)]
pub struct Users {
    accounts: HashMap<(Uid, u32), (Account, Instant)>,
    uids: HashMap<String, (Uid, Instant)>,
}

impl Users {
    /// One who has no account may still look, and is in no group.
    pub fn viewer(&mut self, uid: Uid) -> Account {
        self.account(uid, u32::MAX)
            .unwrap_or_else(|_| Account { owner: Owner { uid, ..Owner::default() }, groups: [].into() })
    }

    /// Another site's users come by their names.
    pub fn named(&mut self, name: &str) -> Option<Account> {
        if let Some(&(uid, _)) = self.uids.get(name).filter(|(_, since)| since.elapsed() < CACHE_LIFE) {
            return self.account(uid, u32::MAX).ok();
        }
        if self.uids.len() >= CACHE_SIZE {
            self.uids.clear();
        }
        let uid = Uid(User::from_name(name).ok()??.uid.as_raw());
        self.uids.insert(name.into(), (uid, Instant::now()));
        self.account(uid, u32::MAX).ok()
    }

    /// The job runs in the group `gid` if the user is a member, as after `newgrp`.
    pub fn account(&mut self, uid: Uid, gid: u32) -> Result<Account, Refusal> {
        if let Some((account, _)) = self.accounts.get(&(uid, gid)).filter(|(_, since)| since.elapsed() < CACHE_LIFE) {
            return Ok(account.clone());
        }
        if self.accounts.len() >= CACHE_SIZE {
            self.accounts.clear();
        }
        let account = look_up(uid, Gid::from_raw(gid))?;
        self.accounts.insert((uid, gid), (account.clone(), Instant::now()));
        Ok(account)
    }
}

fn look_up(uid: Uid, asked: Gid) -> Result<Account, Refusal> {
    let (user, primary) = match User::from_uid(uid.0.into()) {
        Ok(Some(user)) => (user.name, user.gid),
        _ if uid.is_guest() => {
            return Err(Refusal::Host("Access/permission denied: root can do this only on a controller".into()));
        }
        // In a container, whoever runs the cluster may have no account.
        _ if uid.0 == unistd::geteuid().as_raw() => (uid.to_string(), unistd::getegid()),
        _ => return Err(Refusal::UnknownUser(format!("the controller has no account with the uid {uid}"))),
    };
    let groups =
        CString::new(user.as_str()).ok().and_then(|name| unistd::getgrouplist(&name, primary).ok()).unwrap_or_default();
    let gid = if groups.contains(&asked) { asked } else { primary };
    let name =
        |gid| Name::from(Group::from_gid(gid).ok().flatten().map_or_else(|| gid.to_string(), |group| group.name));
    Ok(Account {
        owner: Owner { uid, gid: gid.as_raw(), user: user.into(), group: name(gid) },
        groups: groups.into_iter().map(name).collect(),
    })
}
