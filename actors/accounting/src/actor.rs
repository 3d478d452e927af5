//! The accounting actor. It reads the journal once a second, and before each query.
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
use tokio::sync::{Mutex, Semaphore};
use tracing::error;

use crate::{
    backup,
    export::Export,
    follower::{Follower, Standing},
    import::Session,
    load, purge,
    query::Reader,
    reports, sandbox,
    sight::{Sight, is_superuser},
    store::Pool,
};

const FOLLOW_INTERVAL: Duration = Duration::from_secs(1);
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
        follower: follower.into(),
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
            loop {
                actix::spawn(office.clone().tidy(office.catch_up().await));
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
        actix::spawn(async move { office.bus.send(office.answer(request).await) });
    }
}

fn refusal(problem: anyhow::Error) -> Refusal {
    problem.downcast().unwrap_or_else(|problem| Refusal::Failed(format!("{problem:#}")))
}

async fn reply<C: Call>(request: Request, work: impl AsyncFnOnce(Uid, C) -> Result<C::Reply>) -> Outgoing {
    let result = async { work(request.responder.uid, request.decode()?).await }.await;
    request.responder.reply::<C>(result.map_err(refusal))
}

impl Office {
    async fn catch_up(&self) -> Standing {
        self.follower.lock().await.catch_up().await.unwrap_or_else(|problem| {
            error!("{problem:#}");
            // The next process starts from what the database really holds.
            std::process::exit(1)
        })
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
        work: fn(&Self, &Standing, Reader, C) -> Result<C::Reply>,
    ) -> Outgoing
    where
        C::Reply: Send + 'static,
    {
        reply(request, async |uid, call| {
            let _turn = line.acquire().await?;
            let standing = self.catch_up().await;
            self.blocking(move |office| {
                let (connection, sight) = (office.pool.lend()?, Sight::of(uid, &standing.known));
                work(
                    office,
                    &standing,
                    Reader { connection: &connection, sight: &sight, has_live: standing.has_live },
                    call,
                )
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
                let work = |office: &Self, _: &_, reader: Reader, call| {
                    Ok(Records { cluster: office.cluster.clone(), jobs: reader.records(call)? })
                };
                self.read::<QueryJobs>(listings, request, work).await
            }
            ListRecords::VERB => {
                let work = |office: &Self, _: &_, reader: Reader, call| {
                    Ok(Packed { cluster: office.cluster.clone(), ..reader.list(&call)? })
                };
                self.read::<ListRecords>(listings, request, work).await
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
        let (exporting, standing) = (self.exporting.lock().await, self.catch_up().await);
        let (own, query) = (directory.path().to_owned(), sql.query.clone());
        let export = self.blocking(move |office| {
            let (sight, shared) = (&Sight::of(uid, &standing.known), &office.dir.state("export"));
            Export {
                connection: &mut office.pool.fresh()?,
                sight,
                accounts: &standing.known.accounts,
                shared,
                own: &own,
            }
            .write(&query)
        });
        let views = export.await?;
        drop(exporting);
        sandbox::run(directory.path(), sql, views).await
    }

    async fn retell(&self, highest_id: JobId, with_jobs: bool) -> Result<Standing> {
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
        let imported = self.blocking(|_| session.commit()).await?;
        (bulk.imported, bulk.purged) = (Some((token, imported)), None);
        Ok(imported)
    }

    async fn restore(self: &Arc<Self>) -> Result<Restored> {
        let (mut bulk, file) = (self.bulk.lock().await, self.dir.state(Restore::FILE));
        if file.exists() {
            let restored = async {
                self.retell(self.blocking(|office| backup::inspect(&office.dir)).await?, true).await?;
                let skipped = self.follower.lock().await.skipped;
                self.blocking(move |office| backup::merge(&mut office.pool.fresh()?, &office.dir, skipped)).await
            };
            (bulk.restored, bulk.purged) = (Some(restored.await.map_err(refusal)), None);
            fs::remove_file(file)?;
        }
        Ok(bulk.restored.clone().context("no backup waits to be restored")??)
    }

    async fn tidy(self: Arc<Self>, standing: Standing) {
        let Ok(mut bulk) = self.bulk.try_lock() else { return };
        bulk.imports.retain(|session| session.heard.elapsed() < IMPORT_PATIENCE);
        let retention = standing.known.policy.clone().unwrap_or_default().retention;
        let is_done =
            bulk.purged.as_ref().is_some_and(|(when, by)| when.elapsed() < PURGE_INTERVAL && *by == retention);
        if !is_done && retention != Retention::default() {
            bulk.purged = Some((Instant::now(), retention.clone()));
            let purged = self.blocking(move |office| purge::run(&mut office.pool.fresh()?, &retention)).await;
            purged.unwrap_or_else(|problem| error!("cannot purge: {problem:#}"));
        }
    }
}

fn kept(_: &Office, standing: &Standing, reader: Reader, call: GetKept) -> Result<Option<bytes::Bytes>> {
    let (found, uid) = (reader.kept(call)?, reader.sight.uid);
    ensure!(
        found.as_ref().is_none_or(|(owner, _)| *owner == uid.0 || standing.known.is_administrator(uid)),
        Refusal::Denied
    );
    Ok(found.map(|(_, bytes)| bytes.into()))
}

fn sums(
    office: &Office,
    standing: &Standing,
    Reader { connection, sight, .. }: Reader,
    call: SumUsage,
) -> Result<Sums> {
    let (groups, accounts) = (reports::usage(connection, sight, &call)?, &standing.known.accounts);
    // Only the accounts above those that the caller sees anyway.
    let place = call.by.iter().position(|dimension| *dimension == Dimension::Account);
    let above = groups.iter().filter_map(|group| group.key.get(place?)).flat_map(|account| accounts.lineage(account));
    let parents = above.map(|(name, account)| (name.clone(), account.parent.clone())).collect();
    Ok(Sums { cluster: office.cluster.clone(), capacity: reports::capacity(connection, call.period)?, parents, groups })
}
