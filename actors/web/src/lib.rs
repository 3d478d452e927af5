//! Metrics and the dashboard. This process keeps nothing: it asks the services, in the name of whoever holds the link.

mod dashboard;
mod listener;
mod metrics;
mod routes;
mod tokens;

use std::{rc::Rc, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use listener::Listener;
use muster_bus::Bus;
use muster_schemas::{
    api::{
        Call, Refusal,
        metrics::{GetLink, Link},
    },
    directory::ClusterDir,
    ids::Uid,
    subjects::Service,
};
use tokens::Tokens;
use tokio::sync::Semaphore;
use tracing::error;

const PATIENCE: Duration = Duration::from_secs(10);

struct Site {
    bus: Bus,
    /// Who runs the cluster.
    owner: Uid,
    tokens: Tokens,
    /// Requests wait at this and the next, so that a flood of them costs the services only a few at a time.
    scrapes: Semaphore,
    pages: Semaphore,
}

impl Site {
    async fn ask<C: Call>(&self, uid: Uid, call: &C) -> Result<C::Reply, Refusal> {
        self.bus.call_as(uid, call, PATIENCE).await
    }
}

/// Needs a local task set, such as actix's.
pub async fn start(bus: Bus, dir: ClusterDir) -> Result<()> {
    let (tokens, owner) = (Tokens::load(&dir)?, Uid(muster_host::machine::own_uid()));
    let site = Rc::new(Site { bus: bus.clone(), owner, tokens, scrapes: Semaphore::new(2), pages: Semaphore::new(2) });
    // A half-made edit of the file must not keep a restarted server from its clients.
    let settings = match muster_host::config::load(&dir) {
        Ok(config) => config.settings.http,
        Err(_) => site.ask(owner, &muster_schemas::api::scheduler::GetConfig {}).await?.settings.http.clone(),
    };
    let mut listener = Listener::open(&site, &dir, settings).await?;
    let mut requests = Box::pin(bus.serve(Service::Web).await?);
    tokio::task::spawn_local(async move {
        while let Some(request) = requests.next().await {
            // `muster up` asks for the link once it has written the settings.
            if request.responder.uid == owner
                && let Ok(config) = muster_host::config::load(&dir)
                && config.settings.http != listener.settings
            {
                listener.close().await;
                listener = Listener::open(&site, &dir, config.settings.http).await.unwrap_or_else(|problem| {
                    error!("{problem:#}");
                    std::process::exit(1)
                });
            }
            bus.send(match request.verb() {
                GetLink::VERB => request
                    .answer(|uid, _: GetLink| Ok(Link { http: listener.url.clone(), token: site.tokens.mint(uid) })),
                _ => request.refuse_verb(),
            });
        }
        std::process::exit(1);
    });
    Ok(())
}
