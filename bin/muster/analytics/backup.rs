//! `muster backup` and `muster restore`. They run on the head, since the copy passes through its `state` directory.

use std::{
    fs::{self, File},
    io::{self, Read, Seek},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use muster::{locate, progress, say};
use muster_schemas::{
    api::{
        analytics::{Backup, Restore, Restored},
        policy::{EditAccounts, GetAccounts},
    },
    directory::{ClusterDir, Role},
    text::timestamp,
};

use super::{Replacement, patiently};
use crate::slurm::submit::new_token;

fn head() -> Result<ClusterDir> {
    let dir = locate::cluster();
    ensure!(dir.config().exists(), "there is no cluster in {dir}; `muster up` creates one");
    ensure!(
        muster_bus::seat::Seat::load(&dir).is_ok_and(|seat| seat.is_head()),
        "Access/permission denied: this is for the user who runs the cluster, on its head"
    );
    Ok(dir)
}

fn copy(from: File, to: &mut File) -> io::Result<()> {
    let bar = progress::bar(from.metadata()?.len() as usize);
    io::copy(&mut bar.wrap_read(io::BufReader::with_capacity(1 << 20, from)), to).map(drop)
}

pub fn write(path: &Path) -> Result<()> {
    let (dir, file) = (head()?, Replacement::of(path, 0o600)?);
    let is_inside = file.1.path().canonicalize()?.starts_with(dir.state("").canonicalize()?);
    ensure!(!is_inside, "a backup does not belong in the cluster's own state directory");
    let made = patiently(&mut locate::connect()?, &Backup { token: new_token()? }, "copying the database")?;
    let copied = File::open(&made).with_context(|| format!("cannot read {}", made.display()))?;
    fs::remove_file(&made)?;
    file.fill(|file| copy(copied, file))?;
    say!("muster: wrote {}", path.display());
    Ok(())
}

pub fn restore(path: &Path) -> Result<()> {
    let (dir, mut start) = (head()?, [0; 12]);
    let mut backup = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let is_database = backup.read_exact(&mut start).is_ok() && start.ends_with(b"DUCK");
    ensure!(is_database, "{} is not a backup of Muster's; if it is compressed, unpack it first", path.display());
    backup.rewind()?;
    let staged = dir.state(Restore::FILE);
    Replacement::of(&staged, 0o600)?.fill(|file| copy(backup, file))?;
    if muster_host::roles::holder(&dir, &Role::Supervisor).is_none() {
        say!("muster: the cluster is down; `muster up` restores the backup");
        return Ok(());
    }
    let mut client = locate::connect()?;
    let restored = patiently(&mut client, &Restore {}, "restoring").inspect_err(|_| drop(fs::remove_file(&staged)));
    let Restored { added, gap_after, accounts } =
        restored.with_context(|| format!("cannot restore {}", path.display()))?;
    say!("muster: restored {} jobs and {} steps", added.jobs, added.steps);
    let (_, ours) = client.call(&GetAccounts {})?;
    if ours.version == 0 && accounts.version > 0 {
        client.call(&EditAccounts {
            token: new_token()?,
            version: 0,
            edits: ours.edits_to(&accounts),
            resets: Vec::new(),
        })?;
        say!(
            "muster: restored {} accounts and {} users, since this cluster had none",
            accounts.accounts.len(),
            accounts.users.len()
        );
    }
    if let Some(taken) = gap_after {
        let taken = timestamp::format(taken, &jiff::tz::TimeZone::system());
        say!(
            "muster: warning: the journal no longer reaches back to {taken}, so some jobs that ended after that are lost"
        );
    }
    Ok(())
}
