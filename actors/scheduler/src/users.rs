//! The names and groups behind a uid. A subject proves only the number.

use std::{
    collections::HashMap,
    ffi::CString,
    time::{Duration, Instant},
};

use muster_schemas::{api::Refusal, ids::Uid, job::Owner};
use nix::unistd::{self, Gid, Group, User};

const CACHE_LIFE: Duration = Duration::from_secs(60);
const CACHE_SIZE: usize = 10_000;

#[derive(Default)]
pub struct Users(HashMap<(Uid, u32), (Owner, Instant)>);

impl Users {
    /// The job runs in the group `gid` if the user is a member, as after `newgrp`.
    pub fn owner(&mut self, uid: Uid, gid: u32) -> Result<Owner, Refusal> {
        if let Some((owner, _)) = self.0.get(&(uid, gid)).filter(|(_, since)| since.elapsed() < CACHE_LIFE) {
            return Ok(owner.clone());
        }
        if self.0.len() >= CACHE_SIZE {
            self.0.clear();
        }
        let owner = look_up(uid, Gid::from_raw(gid))?;
        self.0.insert((uid, gid), (owner.clone(), Instant::now()));
        Ok(owner)
    }
}

fn look_up(uid: Uid, asked: Gid) -> Result<Owner, Refusal> {
    let (user, gid) = match User::from_uid(uid.0.into()) {
        Ok(Some(user)) => {
            let groups =
                CString::new(user.name.as_str()).ok().and_then(|name| unistd::getgrouplist(&name, user.gid).ok());
            let is_member = groups.is_some_and(|groups| groups.contains(&asked));
            (user.name, if is_member { asked } else { user.gid })
        }
        // In a container, whoever runs the cluster may have no account.
        _ if uid.0 == unistd::geteuid().as_raw() => (uid.to_string(), unistd::getegid()),
        _ => return Err(Refusal::UnknownUser(format!("the controller has no account with the uid {uid}"))),
    };
    let group = Group::from_gid(gid).ok().flatten().map_or_else(|| gid.to_string(), |group| group.name);
    Ok(Owner { uid, gid: gid.as_raw(), user: user.into(), group: group.into() })
}
