//! The accounting actor. It reads the journal before each query, and stores what is new once a second.
//!
//! Reading late is safe, since the journal keeps what is not stored yet, and it is much cheaper: one
//! transaction takes in a thousand commits. Queries run on threads and connections of their own, and heavy ones wait in
//! lines of their own, so that neither holds up the journal or `sacct`.

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::prelude::*;
use anyhow::{Context as _, Result, ensure};
use muster_bus::{Bus, Outgoing, Request};
use muster_schemas::{
    api::{Call, Refusal, accounting::*, analytics::*, scheduler::Retell},
    config::Retention,
    directory::ClusterDir,
    ids::{JobId, Token, Uid},
    subjects::Service,
};
use tokio::sync::{Mutex, Notify, Semaphore};
use tracing::error;

use crate::{
    backup,
    export::Export,
    facts::Known,
    follower::{Depth, Follower},
    import::Session,
    listing::Lister,
    load, purge,
    query::Reader,
    recent::Recent,
    reports, sandbox,
    sight::{Sight, is_superuser},
    store::Pool,
};

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
/// Further, once there was nothing new, unless a query comes.
const IDLE_INTERVAL: Duration = Duration::from_secs(4);
const PURGE_INTERVAL: Duration = Duration::from_secs(3600);
/// An import whose client has said nothing for this long is dropped.
const IMPORT_PATIENCE: Duration = Duration::from_secs(600);
const SCHEDULER_PATIENCE: Duration = Duration::from_secs(60);
const QUERY_BYTES: usize = 1 << 20;

struct Office {
    bus: Bus,
    cluster: String,
    dir: ClusterDir,
    follower: Mutex<Follower>,
    queried: Notify,
    recent: Recent,
    pool: Pool,
    listings: Semaphore,
    reports: Semaphore,
    sandboxes: Semaphore,
    exporting: Mutex<()>,
    bulk: Mutex<Bulk>,
}

/// Imports, backups, restores and purges take turns.
#[derive(Default)]
struct Bulk {
    imports: Vec<Session>,
    /// This and the next are for a request that comes again.
    imported: Option<(Token, Imported)>,
    restored: Option<Result<Restored, Refusal>>,
    purged: Option<(Instant, Retention)>,
}

struct Accounting(Arc<Office>);

pub async fn start(bus: Bus, dir: &ClusterDir, cluster: &str) -> Result<()> {
    let (follower, pool) = Follower::open(bus.clone(), dir).await?;
    let _ = fs::remove_dir_all(dir.state("queries"));
    let requests = bus.serve(Service::Accounting).await?;
    let office = Office {
        bus,
        cluster: cluster.into(),
        dir: dir.clone(),
        recent: follower.recent(),
        follower: follower.into(),
        queried: Notify::new(),
        pool,
        listings: Semaphore::new(4),
        reports: Semaphore::new(2),
        sandboxes: Semaphore::new(2),
        exporting: Mutex::default(),
        bulk: Mutex::default(),
    };
    // DuckDB blocks, and must not hold up the connection's thread.
    Accounting::start_in_arbiter(&Arbiter::new().handle(), move |context| {
        context.add_stream(requests);
        Accounting(office.into())
    });
    Ok(())
}

impl Actor for Accounting {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        let office = self.0.clone();
        actix::spawn(async move {
            if office.dir.state(Restore::FILE).exists() {
                let _ = office.restore().await.inspect_err(|problem| error!("cannot restore: {problem:#}"));
            }
            let mut last = 0;
            loop {
                actix::spawn(office.clone().tidy(office.catch_up().await));
                let sequence = office.follower.lock().await.sequence;
                if std::mem::replace(&mut last, sequence) == sequence {
                    let _ = tokio::time::timeout(IDLE_INTERVAL, office.queried.notified()).await;
                }
                tokio::time::sleep(FOLLOW_INTERVAL).await;
            }
        });
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        System::current().stop_with_code(1);
    }
}

impl StreamHandler<Request> for Accounting {
    fn handle(&mut self, request: Request, _: &mut Context<Self>) {
        let office = self.0.clone();
        office.queried.notify_waiters();
        actix::spawn(async move { office.bus.send(office.answer(request).await) });
    }
}

/// The next process starts from what the database really holds.
fn or_exit<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|problem| {
        error!("{problem:#}");
        std::process::exit(1)
    })
}

fn refusal(problem: anyhow::Error) -> Refusal {
    problem.downcast().unwrap_or_else(|problem| Refusal::Failed(format!("{problem:#}")))
}

async fn reply<C: Call>(request: Request, work: impl AsyncFnOnce(Uid, C) -> Result<C::Reply>) -> Outgoing {
    let result = async { work(request.responder.uid, request.decode()?).await }.await;
    request.responder.reply::<C>(result.map_err(refusal))
}

impl Office {
    async fn catch_up_to(&self, depth: Depth) -> Arc<Known> {
        let asked = Instant::now();
        or_exit(self.follower.lock().await.catch_up(asked, depth).await)
    }

    async fn catch_up(&self) -> Arc<Known> {
        self.catch_up_to(Depth::Database).await
    }

    /// Runs work that adds records or drops some, after which memory no longer has all the latest.
    async fn revising<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let result = self.blocking(work).await;
        or_exit(self.follower.lock().await.start_over());
        result
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let office = self.clone();
        tokio::task::spawn_blocking(move || work(&office)).await?
    }

    async fn read<C: Call + Send + 'static>(
        self: &Arc<Self>,
        line: &Semaphore,
        request: Request,
        work: fn(&Self, &Known, Reader, C) -> Result<C::Reply>,
    ) -> Outgoing
    where
        C::Reply: Send + 'static,
    {
        reply(request, async |uid, call| {
            let _turn = line.acquire().await?;
            let known = self.catch_up().await;
            self.blocking(move |office| {
                let (connection, sight) = (office.pool.lend()?, Sight::of(uid, &known));
                work(office, &known, Reader { connection: &connection, sight: &sight }, call)
            })
            .await
        })
        .await
    }

    async fn list<C: Call + Send + 'static>(
        self: &Arc<Self>,
        request: Request,
        work: fn(Lister, String, C) -> Result<C::Reply>,
    ) -> Outgoing
    where
        C::Reply: Send + 'static,
    {
        reply(request, async |uid, call| {
            let _turn = self.listings.acquire().await?;
            let known = self.catch_up_to(Depth::Memory).await;
            self.blocking(move |Self { recent, pool, cluster, .. }| {
                work(Lister { recent, pool, sight: &Sight::of(uid, &known) }, cluster.clone(), call)
            })
            .await
        })
        .await
    }

    async fn answer(self: &Arc<Self>, request: Request) -> Outgoing {
        let (listings, reports) = (&self.listings, &self.reports);
        match request.verb() {
            PingAccounting::VERB => {
                reply(request, async |_, _: PingAccounting| {
                    self.catch_up().await;
                    Ok(())
                })
                .await
            }
            QueryJobs::VERB => {
                self.list::<QueryJobs>(request, |lister, cluster, call| {
                    Ok(Records { cluster, jobs: lister.records(call)? })
                })
                .await
            }
            ListRecords::VERB => {
                self.list::<ListRecords>(request, |lister, cluster, call| Ok(Packed { cluster, ..lister.list(&call)? }))
                    .await
            }
            GetHistories::VERB => {
                self.read::<GetHistories>(listings, request, |_, _, reader, call| reader.histories(call)).await
            }
            GetKept::VERB => self.read(listings, request, kept).await,
            SumUsage::VERB => self.read(reports, request, sums).await,
            GetLoad::VERB => {
                self.read::<GetLoad>(reports, request, |_, _, reader, call| {
                    load::load(reader.connection, reader.sight, call)
                })
                .await
            }
            SumReservations::VERB => {
                let work = |_: &_, _: &_, reader: Reader, call: SumReservations| {
                    reports::reservations(reader.connection, reader.sight, call.period)
                };
                self.read(reports, request, work).await
            }
            Sql::VERB => reply::<Sql>(request, async |uid, call| self.sql(uid, call).await).await,
            Import::VERB => reply::<Import>(request, async |uid, call| self.import(uid, call).await).await,
            Backup::VERB => {
                reply(request, async |uid, Backup { token }| {
                    ensure!(is_superuser(uid), Refusal::Denied);
                    let (_turn, _) = (self.bulk.lock().await, self.catch_up().await);
                    self.blocking(move |office| backup::write(&mut office.pool.fresh()?, &office.dir, token)).await
                })
                .await
            }
            Restore::VERB => {
                reply(request, async |uid, _: Restore| {
                    ensure!(is_superuser(uid), Refusal::Denied);
                    self.restore().await
                })
                .await
            }
            _ => request.refuse_verb(),
        }
    }

    async fn sql(self: &Arc<Self>, uid: Uid, sql: Sql) -> Result<Table> {
        Refusal::check_limit("The query's size in bytes", sql.query.len(), QUERY_BYTES)?;
        let _turn = self.sandboxes.acquire().await?;
        fs::create_dir_all(self.dir.state("queries"))?;
        let directory = tempfile::tempdir_in(self.dir.state("queries"))?;
        let (exporting, known) = (self.exporting.lock().await, self.catch_up().await);
        let (own, query) = (directory.path().to_owned(), sql.query.clone());
        let export = self.blocking(move |office| {
            let (sight, shared) = (&Sight::of(uid, &known), &office.dir.state("export"));
            Export { connection: &mut office.pool.fresh()?, sight, accounts: &known.accounts, shared, own: &own }
                .write(&query)
        });
        let views = export.await?;
        drop(exporting);
        sandbox::run(directory.path(), sql, views).await
    }

    async fn retell(&self, highest_id: JobId, with_jobs: bool) -> Result<Arc<Known>> {
        let own = Uid(muster_host::machine::own_uid());
        self.bus.call_as(own, &Retell { highest_id, with_jobs }, SCHEDULER_PATIENCE).await?;
        Ok(self.catch_up().await)
    }

    async fn import(self: &Arc<Self>, uid: Uid, call: Import) -> Result<Imported> {
        ensure!(is_superuser(uid), Refusal::Denied);
        let (mut bulk, token, is_last) = (self.bulk.lock().await, call.token, call.is_last);
        if let Some((_, imported)) = bulk.imported.filter(|(done, _)| *done == token) {
            return Ok(imported);
        }
        let session = bulk.imports.extract_if(.., |session| session.token == token).next();
        ensure!(
            session.is_some() || call.piece == 0,
            "accounting has dropped the import, and kept nothing of it: try again"
        );
        let taken = self.blocking(move |office| {
            let mut session = session.map_or_else(|| Session::begin(office.pool.fresh()?, &call), Ok)?;
            session.take(&call)?;
            Ok((if is_last { session.highest_id()? } else { JobId(0) }, session))
        });
        let (highest, session) = taken.await?;
        if !is_last {
            bulk.imports.push(session);
            return Ok(Imported::default());
        }
        self.retell(highest, false).await?;
        let imported = self.revising(|_| session.commit()).await?;
        (bulk.imported, bulk.purged) = (Some((token, imported)), None);
        Ok(imported)
    }

    async fn restore(self: &Arc<Self>) -> Result<Restored> {
        let (mut bulk, file) = (self.bulk.lock().await, self.dir.state(Restore::FILE));
        if file.exists() {
            let restored = async {
                self.retell(self.blocking(|office| backup::inspect(&office.dir)).await?, true).await?;
                let skipped = self.follower.lock().await.skipped;
                self.revising(move |office| backup::merge(&mut office.pool.fresh()?, &office.dir, skipped)).await
            };
            (bulk.restored, bulk.purged) = (Some(restored.await.map_err(refusal)), None);
            fs::remove_file(file)?;
        }
        Ok(bulk.restored.clone().context("no backup waits to be restored")??)
    }

    async fn tidy(self: Arc<Self>, known: Arc<Known>) {
        let Ok(mut bulk) = self.bulk.try_lock() else { return };
        bulk.imports.retain(|session| session.heard.elapsed() < IMPORT_PATIENCE);
        let retention = known.policy.clone().unwrap_or_default().retention;
        let is_done =
            bulk.purged.as_ref().is_some_and(|(when, by)| when.elapsed() < PURGE_INTERVAL && *by == retention);
        if !is_done && retention != Retention::default() {
            bulk.purged = Some((Instant::now(), retention.clone()));
            let purged = self.revising(move |office| purge::run(&mut office.pool.fresh()?, &retention)).await;
            purged.unwrap_or_else(|problem| error!("cannot purge: {problem:#}"));
        }
    }
}

fn kept(_: &Office, known: &Known, reader: Reader, call: GetKept) -> Result<Option<bytes::Bytes>> {
    let (found, uid) = (reader.kept(call)?, reader.sight.uid);
    ensure!(found.as_ref().is_none_or(|(owner, _)| *owner == uid.0 || known.is_administrator(uid)), Refusal::Denied);
    Ok(found.map(|(_, bytes)| bytes.into()))
}

fn sums(office: &Office, known: &Known, Reader { connection, sight }: Reader, call: SumUsage) -> Result<Sums> {
    let (groups, accounts) = (reports::usage(connection, sight, &call)?, &known.accounts);
    // Only the accounts above those that the caller sees anyway.
    let place = call.by.iter().position(|dimension| *dimension == Dimension::Account);
    let above = groups.iter().filter_map(|group| group.key.get(place?)).flat_map(|account| accounts.lineage(account));
    let parents = above.map(|(name, account)| (name.clone(), account.parent.clone())).collect();
    Ok(Sums { cluster: office.cluster.clone(), capacity: reports::capacity(connection, call.period)?, parents, groups })
}
