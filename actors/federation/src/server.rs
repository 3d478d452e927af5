//! The nats-server that holds the links: its configuration, and the daemon's connections to it.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use async_nats::{ConnectOptions, Event};
use muster_bus::certificates;
use muster_host::{files, roles};
use muster_schemas::{
    directory::{ClusterDir, Role},
    limits,
};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::book::{Book, Link};

/// In `state/`. It is made anew whenever the server starts.
const FILES: &str = "links";
const CERTIFICATE: &str = "links/server.pem";
const CONFIG: &str = "links/nats.json";

fn account(link: u64) -> String {
    format!("link{link:x}")
}

fn authority_of(dir: &ClusterDir, link: u64) -> PathBuf {
    dir.state(FILES).join(format!("{}.pem", account(link)))
}

fn config(dir: &ClusterDir, book: &Book) -> String {
    let own = dir.state(CERTIFICATE);
    let tls = json!({"cert_file": own, "key_file": own, "min_version": "1.3", "timeout": 10, "handshake_first": true});
    let user = |(id, link): (&u64, &Link)| json!({"user": account(*id), "password": link.password});
    let accounts = book.links.iter().map(|link| (account(*link.0), json!({"users": [user(link)]})));
    let remotes = book.links.iter().filter_map(|(id, link)| {
        Some(json!({
            "url": format!("tls://{}:{}@{}", account(*id), link.password, link.dial.as_ref()?.0),
            "account": account(*id),
            "compression": "off",
            "tls": {"ca_file": authority_of(dir, *id), "handshake_first": true, "timeout": 10},
        }))
    });
    let mut leaves = json!({"remotes": remotes.collect::<Vec<_>>(), "reconnect": "250ms"});
    let callers = book.links.iter().filter(|(_, link)| link.dial.is_none());
    let callers: Vec<Value> = callers
        .map(|(id, link)| json!({"user": account(*id), "password": link.password, "account": account(*id)}))
        .collect();
    if let Some(address) = book.listen.as_ref().filter(|_| !callers.is_empty()) {
        leaves["listen"] = address.to_string().into();
        (leaves["tls"], leaves["no_advertise"], leaves["compression"]) = (tls.clone(), true.into(), "off".into());
        leaves["authorization"] = json!({"users": callers, "timeout": 10});
    }
    // Only this site's daemon can show its certificate.
    let mut local = tls;
    (local["ca_file"], local["verify"]) = (json!(dir.authority()), true.into());
    let whole = json!({
        "host": "127.0.0.1",
        "port": -1,
        "ports_file_dir": dir.state(FILES),
        "tls": local,
        "max_payload": 2 * limits::MESSAGE_BYTES,
        "max_pending": 32 * limits::MESSAGE_BYTES,
        // A link that a partition has stalled is dropped and made anew, instead of waiting for TCP to try again.
        "ping_interval": "2s",
        "ping_max": 3,
        "accounts": accounts.collect::<serde_json::Map<_, _>>(),
        "leafnodes": leaves,
    });
    format!("{whole:#}")
}

/// Writes all that the server reads, and returns the path of its configuration.
pub fn prepare(dir: &ClusterDir) -> Result<PathBuf> {
    let book = Book::load(dir)?;
    let _ = fs::remove_dir_all(dir.state(FILES));
    files::make_directory(&dir.state(FILES), 0o700)?;
    certificates::certify_server(dir, book.listen.as_ref().map_or("localhost", |address| &address.host), CERTIFICATE)?;
    for (id, (_, authority)) in book.links.iter().filter_map(|(id, link)| Some((id, link.dial.as_ref()?))) {
        fs::write(authority_of(dir, *id), authority)?;
    }
    files::write_durably(&dir.state(CONFIG), &[config(dir, &book).as_bytes()])?;
    Ok(dir.state(CONFIG))
}

/// The server cannot take on other links while it runs. The supervisor starts it again.
pub(crate) async fn stop_if_outdated(dir: &ClusterDir, book: &Book) {
    let (running, wanted) = (roles::Running::find(dir, &Role::Links), config(dir, book));
    if let Some(running) = running.filter(|_| fs::read_to_string(dir.state(CONFIG)).is_ok_and(|text| text != wanted)) {
        let _ = tokio::task::spawn_blocking(|| running.stop()).await;
    }
}

/// The receiver hears when the connection is lost. The server then comes back on another port.
pub(crate) async fn connect(
    dir: &ClusterDir,
    id: u64,
    password: &str,
) -> Result<(async_nats::Client, mpsc::UnboundedReceiver<()>)> {
    let mut paths = fs::read_dir(dir.state(FILES))?.flatten().map(|entry| entry.path());
    let ports = paths.find(|path| path.extension().is_some_and(|end| end == "ports")).context("it has not started")?;
    let ports: Value = serde_json::from_slice(&fs::read(ports)?)?;
    let (lost, losses) = mpsc::unbounded_channel();
    let options = ConnectOptions::with_user_and_password(account(id), password.into())
        .tls_first()
        .add_root_certificates(dir.authority())
        .add_client_certificate(dir.state(CERTIFICATE), dir.state(CERTIFICATE))
        .tls_server_name(certificates::SERVER_NAME)
        .connection_timeout(Duration::from_secs(2))
        .event_callback(move |event| {
            (event == Event::Disconnected).then(|| lost.send(()));
            std::future::ready(())
        });
    Ok((options.connect(ports["nats"][0].as_str().context("it names no port")?).await?, losses))
}
