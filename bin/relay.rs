//! `muster-relay`, which a command starts for `MUSTER_TRANSPORT=nats`, with a socket as its standard input.

use std::os::fd::AsFd;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    muster_bus::direct::relay(std::io::stdin().as_fd().try_clone_to_owned()?.into()).await
}
