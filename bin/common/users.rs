//! Users and groups, as command lines name them.

use anyhow::{Result, anyhow};
use muster_schemas::ids::Uid;
use nix::unistd::{self, Group, User};

use crate::options::items;

pub fn me() -> Uid {
    Uid(unistd::geteuid().as_raw())
}

pub fn name_of(uid: Uid) -> String {
    User::from_uid(uid.0.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

/// By name or by number.
pub fn find(text: &str) -> Result<Uid> {
    let named = User::from_name(text).ok().flatten().map(|user| Uid(user.uid.as_raw()));
    named.or_else(|| text.parse().ok()).ok_or_else(|| anyhow!("Invalid user: {text}"))
}

pub fn find_all(list: &str) -> Result<Vec<Uid>> {
    items(list).map(|name| find(&name)).collect()
}

/// Accounting may have imported jobs of users whom this host does not know, and those go by their names.
pub fn find_recorded(list: &str, uids: &mut Vec<Uid>, names: &mut Vec<String>) -> Result<()> {
    items(list).for_each(|name| find(&name).map_or_else(|_| names.push(name.clone()), |uid| uids.push(uid)));
    Ok(())
}

/// By name or by number.
pub fn find_groups(list: &str) -> Result<Vec<u32>> {
    let find = |text: &str| {
        let named = Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw());
        named.or_else(|| text.parse().ok()).ok_or_else(|| anyhow!("Invalid group id: {text}"))
    };
    items(list).map(|name| find(&name)).collect()
}

/// The scheduler would run the job in the user's own group instead.
pub fn check_member(uid: Uid, gid: u32) -> Result<()> {
    let Some(user) = User::from_uid(uid.0.into())? else { return Ok(()) };
    let groups = unistd::getgrouplist(&std::ffi::CString::new(user.name.as_str())?, user.gid)?;
    anyhow::ensure!(
        groups.contains(&gid.into()),
        "Invalid --gid specification: {} is not in the group {gid}",
        user.name
    );
    Ok(())
}
