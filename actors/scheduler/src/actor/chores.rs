//! Runs the programs that a commit calls for, a bounded number at a time.

use std::sync::Arc;

use actix::prelude::*;
use muster_host::errands;
use muster_schemas::{ids::JobId, job::Stage, time::Time};
use tokio::sync::Semaphore;
use tracing::warn;

use super::Scheduler;
use crate::core::Chore;

const AT_ONCE: usize = 64;
/// Past this, a program that hangs costs letters and triggers, and not memory.
const WAITING: usize = 100_000;

pub struct Turns {
    /// One at a time, so that letters keep their order.
    mail: Arc<Semaphore>,
    prologs: Arc<Semaphore>,
    others: Arc<Semaphore>,
}

impl Default for Turns {
    fn default() -> Self {
        let [mail, prologs, others] = [1, AT_ONCE, AT_ONCE].map(|turns| Arc::new(Semaphore::new(turns)));
        Self { mail, prologs, others }
    }
}

#[derive(Message)]
#[rtype(result = "()")]
struct Ended((JobId, u32, Stage), bool);

impl Scheduler {
    pub(super) fn run_chore(&self, chore: Chore, context: &Context<Self>) {
        let (errand, turns, awaited_by) = match chore {
            Chore::Mail(errand) => (errand, self.turns.mail.clone(), None),
            Chore::Awaited(errand, by) => (errand, self.turns.prologs.clone(), Some(by)),
            Chore::Other(errand) => (errand, self.turns.others.clone(), None),
        };
        if awaited_by.is_none() && Arc::strong_count(&turns) > WAITING {
            return warn!("did not run {:?}: too many programs are waiting", errand.command);
        }
        let (dir, scheduler) = (self.dir.clone(), context.address());
        actix::spawn(async move {
            let _turn = turns.acquire().await;
            let result = errands::run(errand, &dir).await.inspect_err(|problem| warn!("{problem:#}"));
            awaited_by.into_iter().for_each(|by| scheduler.do_send(Ended(by, result.is_ok())));
        });
    }
}

impl Handler<Ended> for Scheduler {
    type Result = ();

    fn handle(&mut self, Ended(by, has_succeeded): Ended, context: &mut Context<Self>) {
        self.core.now = Time::now();
        self.core.end_controller_program(by, has_succeeded);
        self.flush_soon(context);
    }
}
