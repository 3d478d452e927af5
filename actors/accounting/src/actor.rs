//! The accounting actor. It reads the journal once a second, and before each query.
//!
//! Reading late is safe, since the journal keeps what is not stored yet, and it is much cheaper: one
//! transaction takes in a thousand commits.

use std::{sync::Arc, time::Duration};

use actix::prelude::*;
use anyhow::Result;
use duckdb::Connection;
use muster_bus::{Bus, Request, journal::Journal};
use muster_schemas::{
    api::{
        Call, Refusal,
        accounting::{GetKept, PingAccounting, QueryJobs, Records},
    },
    codec,
    directory::ClusterDir,
    event::{Batch, Ledger},
    ids::Uid,
    subjects::Service,
};
use serde::de::IgnoredAny;
use tokio::sync::{Mutex, Semaphore};
use tracing::error;

use crate::{
    ingest::{Backlog, Writer},
    query, store,
};

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds the memory of catching up after a long absence.
const BACKLOG_RECORDS: usize = 100_000;
const QUERIES_AT_ONCE: usize = 4;

struct Follower {
    bus: Bus,
    journal: Journal,
    writer: Writer,
    sequence: u64,
}

impl Follower {
    /// Stores all that has been committed so far.
    async fn catch_up(&mut self) -> Result<()> {
        let (mut backlog, mut last_commit) = (Backlog::default(), self.sequence);
        let replay = self.journal.replay(self.sequence, |sequence, commit| {
            backlog.add(codec::decode::<Batch<IgnoredAny, Ledger>>(&commit)?.ledger);
            last_commit = sequence;
            if backlog.len() >= BACKLOG_RECORDS {
                self.writer.store(std::mem::take(&mut backlog), sequence)?;
            }
            Ok(())
        });
        replay.await?;
        // The journal may end in the middle of a commit, which is read again next time.
        if last_commit > self.sequence {
            self.writer.store(backlog, last_commit)?;
            self.sequence = last_commit;
            self.bus.publish(self.bus.subjects.stored(), &last_commit);
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Accounting {
    bus: Bus,
    cluster: Arc<str>,
    dir: ClusterDir,
    follower: Arc<Mutex<Follower>>,
    reader: Arc<Mutex<Connection>>,
    queries: Arc<Semaphore>,
}

pub async fn start(bus: Bus, dir: &ClusterDir, cluster: &str) -> Result<()> {
    let connection = store::open(&dir.state("accounting.duckdb"))?;
    let journal = Journal::open(&bus).await?;
    // In a new cluster, the scheduler makes it.
    while !journal.exists().await {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let (reader, sequence) = (Arc::new(Mutex::new(connection.try_clone()?)), store::sequence(&connection)?);
    let follower =
        Arc::new(Mutex::new(Follower { bus: bus.clone(), journal, writer: Writer::new(connection)?, sequence }));
    let requests = bus.serve(Service::Accounting).await?;
    let accounting = Accounting {
        bus,
        cluster: cluster.into(),
        dir: dir.clone(),
        follower,
        reader,
        queries: Arc::new(Semaphore::new(QUERIES_AT_ONCE)),
    };
    // DuckDB blocks, and must not hold up the connection's thread.
    Accounting::start_in_arbiter(&Arbiter::new().handle(), move |context| {
        context.add_stream(requests);
        accounting
    });
    Ok(())
}

impl Actor for Accounting {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        let accounting = self.clone();
        actix::spawn(async move {
            loop {
                accounting.catch_up().await;
                tokio::time::sleep(FOLLOW_INTERVAL).await;
            }
        });
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        System::current().stop_with_code(1);
    }
}

impl Accounting {
    async fn catch_up(&self) {
        if let Err(problem) = self.follower.lock().await.catch_up().await {
            error!("{problem:#}");
            // The next process starts from what the database really holds.
            std::process::exit(1);
        }
    }

    async fn answer(self, request: Request) -> Result<()> {
        let _turn = self.queries.acquire().await?;
        self.catch_up().await;
        let connection = self.reader.lock().await.try_clone()?;
        let (cluster, dir) = (self.cluster.to_string(), self.dir.clone());
        let reply = tokio::task::spawn_blocking(move || match request.verb() {
            PingAccounting::VERB => request.answer(|_, _: PingAccounting| Ok(())),
            QueryJobs::VERB => request.answer(|uid, mut call: QueryJobs| {
                if sees_only_own(uid, &dir) {
                    if !call.filter.users.is_empty() && !call.filter.users.contains(&uid) {
                        return Ok(Records { cluster, jobs: Vec::new() });
                    }
                    call.filter.users = vec![uid];
                }
                let jobs = query::jobs(&connection, &call).map_err(failed)?;
                Ok(Records { cluster, jobs })
            }),
            GetKept::VERB => {
                request.answer(|uid, call: GetKept| match query::kept(&connection, call).map_err(failed)? {
                    Some((owner, _)) if owner != uid.0 && !is_administrator(uid) => Err(Refusal::Denied),
                    found => Ok(found.map(|(_, bytes)| bytes.into())),
                })
            }
            _ => request.refuse_verb(),
        });
        self.bus.send(reply.await?);
        Ok(())
    }
}

fn failed(problem: anyhow::Error) -> Refusal {
    Refusal::Failed(format!("{problem:#}"))
}

fn is_administrator(uid: Uid) -> bool {
    [0, muster_host::machine::own_uid()].contains(&uid.0)
}

/// A configuration that cannot be read may well say so.
fn sees_only_own(uid: Uid, dir: &ClusterDir) -> bool {
    let is_private =
        || muster_host::config::load(dir).ok().is_none_or(|config| config.settings.private.contains("jobs"));
    !is_administrator(uid) && is_private()
}

impl StreamHandler<Request> for Accounting {
    fn handle(&mut self, request: Request, _: &mut Context<Self>) {
        let answer = self.clone().answer(request);
        actix::spawn(async { answer.await.inspect_err(|problem| error!("cannot answer a query: {problem:#}")) });
    }
}
