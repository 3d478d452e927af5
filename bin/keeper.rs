//! `muster-keeper keeper-NODE DIR`, which a node daemon starts.

use anyhow::{Result, bail};
use muster_schemas::directory::{ClusterDir, Role};

fn main() -> Result<()> {
    // No argument parser is linked in: every task is a fork of this process.
    match &std::env::args().collect::<Vec<_>>()[..] {
        [_, role, dir] if let Ok(Role::Keeper(node)) = role.parse() => {
            muster_step::keeper::run(&ClusterDir(dir.into()), &node)
        }
        _ => bail!("a node daemon starts this program; `muster up` starts the node daemons"),
    }
}
