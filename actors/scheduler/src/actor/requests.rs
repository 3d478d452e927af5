//! Hands each request to the core, and keeps the reply for after the commit.

use std::time::Instant;

use actix::prelude::*;
use muster_bus::{Outgoing, Request};
use muster_schemas::{
    api::{Call, Refusal, events::AwaitEvents, metrics::*, policy::*, scheduler::*},
    ids::Uid,
    time::Time,
};

use muster_schemas::directory::Role;

use super::Scheduler;
use crate::waiters::Wait;

impl StreamHandler<Request> for Scheduler {
    fn handle(&mut self, request: Request, context: &mut Context<Self>) {
        self.core.now = Time::now();
        let (verb, uid, begun) = (request.verb().to_owned(), request.responder.uid, Instant::now());
        let reply = self.dispatch(request);
        let (counts, span) = (&mut self.core.counts, begun.elapsed());
        counts.by_user.entry(uid).or_default().add(span);
        // A client chooses the verb, and must not make this grow.
        let verb = if counts.by_verb.len() < 100 || counts.by_verb.contains_key(&verb) { verb } else { "other".into() };
        counts.by_verb.entry(verb).or_default().add(span);
        self.replies.extend(reply);
        self.flush_soon(context);
    }
}

impl Scheduler {
    /// Nothing, if the reply has to wait for something to happen.
    fn dispatch(&mut self, request: Request) -> Option<Outgoing> {
        let (core, users) = (&mut self.core, &mut self.users);
        core.caller = users.viewer(request.responder.uid);
        if let Some((host, _)) = core.state.hosts.of_guest(request.responder.uid) {
            core.caller.owner.user = format!("root@{host}").into();
        }
        core.refresh_standing();
        Some(match request.verb() {
            Ping::VERB => request.answer(|_, _: Ping| Ok(core.pong(&self.host, &self.absent))),
            Submit::VERB if let Some(refusal) = super::room::lack(core, &self.journal_dir, &request) => {
                // It does not wait for a commit, which a full disk may be holding up.
                self.bus.send(request.responder.refuse(refusal));
                return None;
            }
            Submit::VERB => request.answer(|uid, call| self.submit(uid, call)),
            Control::VERB => {
                request.answer(|uid, call: Control| Ok(core.control(uid, &core.caller.groups.clone(), call)))
            }
            Top::VERB => request.answer(|uid, call: Top| core.top(uid, call)),
            Triggers::VERB => {
                request.answer(|uid, call: Triggers| core.triggers(users.account(uid, u32::MAX)?.owner, call))
            }
            Crontab::VERB => {
                request.answer(|uid, call: Crontab| core.crontab(uid, &users.account(call.user, u32::MAX)?, call))
            }
            Diagnose::VERB => request.answer(|uid, call: Diagnose| core.diagnose(uid, call)),
            Census::VERB => request.answer(|uid, call: Census| core.census(uid, call)),
            Glance::VERB => request.answer(|uid, call: Glance| Ok(core.glance(uid, call))),
            GetScraping::VERB => request.answer(|uid, _: GetScraping| Ok(core.scraping(uid))),
            Retell::VERB => request.answer(|uid, call: Retell| core.retell(uid, call)),
            ListJobs::VERB => request.answer(|_, call: ListJobs| {
                core.schedule();
                Ok(core.list_jobs(call))
            }),
            GetAccounts::VERB => request
                .answer(|_, _: GetAccounts| Ok((core.state.config.settings.cluster_name.clone(), core.accounts()))),
            EditAccounts::VERB => request.answer(|_, call: EditAccounts| core.edit_accounts(call)),
            ListShares::VERB => {
                request.answer(|_, _: ListShares| Ok((core.state.config.settings.cluster_name.clone(), core.shares())))
            }
            ListPriorities::VERB => request.answer(|_, call: ListPriorities| Ok(core.priorities(call))),
            ListReservations::VERB => request.answer(|_, _: ListReservations| Ok(core.reservations())),
            Reserve::VERB => request.answer(|_, call: Reserve| core.reserve(call)),
            Why::VERB => request.answer(|uid, call: Why| {
                core.schedule();
                core.why(uid, call)
            }),
            GetScript::VERB => request.answer(|uid, call: GetScript| core.script(uid, call.job)),
            ListNodes::VERB => request.answer(|_, call: ListNodes| Ok(core.list_nodes(call))),
            DrainNodes::VERB => request.answer(|_, call: DrainNodes| core.drain(&core.caller.owner.clone(), call)),
            Alter::VERB => request.answer(|uid, Alter(alteration)| core.alter(uid, &alteration)),
            GetConfig::VERB => request.answer(|_, _: GetConfig| {
                let mut config = core.config();
                let profiles = core.state.config.settings.profile_dir.clone().unwrap_or_else(|| self.dir.profiles());
                std::sync::Arc::make_mut(&mut config).settings.profile_dir = Some(profiles);
                Ok(config)
            }),
            Reconfigure::VERB => request.answer(|uid, call| self.reconfigure(uid, call)),
            Abandon::VERB => request.answer(|uid, Abandon { token }| {
                self.waiters.abandon(uid, token);
                core.abandon(uid, token);
                Ok(())
            }),
            AwaitJob::VERB => return self.wait(request, |_, _, call: AwaitJob| Ok(Wait::Job(call))),
            AwaitStep::VERB => return self.wait(request, |_, _, AwaitStep { key }| Ok(Wait::StepEnd(key))),
            StartStep::VERB => {
                return self.wait(request, |core, _, mut call: StartStep| {
                    core.check_step(&mut call).map(|()| Wait::StepStart(call.into()))
                });
            }
            Release::VERB => {
                return self.wait(request, |core, uid, call @ Release { job, .. }| {
                    core.release(uid, call).map(|()| Wait::Released(job))
                });
            }
            AwaitEvents::VERB => match request.decode() {
                Ok(call) => {
                    self.waiters.await_events(core, call, request.responder);
                    return None;
                }
                Err(refusal) => request.responder.refuse(refusal),
            },
            Pause::VERB => {
                match request.decode().and_then(|Pause { cancel }| core.pause(request.responder.uid, cancel)) {
                    Ok(()) => {
                        self.waiters.await_quiet(request.responder);
                        return None;
                    }
                    Err(refusal) => request.responder.refuse(refusal),
                }
            }
            _ => match self.answer_about_sites(request) {
                Ok(reply) => return reply,
                Err(request) => self.answer_about_hosts(*request).unwrap_or_else(|request| request.refuse_verb()),
            },
        })
    }

    fn wait<C: Call>(
        &mut self,
        request: Request,
        begin: impl FnOnce(&mut crate::core::Core, Uid, C) -> Result<Wait, Refusal>,
    ) -> Option<Outgoing> {
        match request.decode().and_then(|call| begin(&mut self.core, request.responder.uid, call)) {
            Ok(wait) => self.waiters.add(&mut self.core, wait, request.responder),
            Err(refusal) => Some(request.responder.refuse(refusal)),
        }
    }

    fn submit(&mut self, uid: Uid, call: Submit) -> Result<Submitted, Refusal> {
        let (wants_mail, names_sites) = (call.spec.mail.is_some(), call.clusters.len() > 1);
        if call.for_user.is_some_and(|user| user != uid) {
            self.core.check_superuser(uid)?;
        }
        let account = self.users.account(call.for_user.unwrap_or(uid), call.spec.owner.gid)?;
        let mut submitted = self.core.submit(&account, call)?;
        if names_sites && account.owner.uid == Uid::ROOT {
            submitted
                .warnings
                .push("another site takes root's job only if its FederationUserMap makes root somebody else".into());
        }
        let program = &self.core.state.config.settings.mail_program;
        if wants_mail && !program.exists() {
            submitted.warnings.push(format!("no mail will be sent: MailProg, {}, does not exist", program.display()));
        }
        Ok(submitted)
    }

    fn reconfigure(&mut self, uid: Uid, Reconfigure { config }: Reconfigure) -> Result<(), Refusal> {
        self.core.check_administrator(uid)?;
        let config = match config {
            Some(config) => self.core.check_superuser(uid).map(|()| std::sync::Arc::unwrap_or_clone(config))?,
            None if self.seat.is_head() => {
                muster_host::config::load(&self.dir).map_err(|problem| Refusal::Config(format!("{problem:#}")))?
            }
            None => {
                return Err(Refusal::Host(
                    "a standby is scheduling, and slurm.conf is on the head: run this there, as root".into(),
                ));
            }
        };
        if config.settings.cluster_name != self.core.state.config.settings.cluster_name {
            return Err(Refusal::Config("ClusterName can change only while the cluster is down".into()));
        }
        self.core.configure(uid, config)?;
        // It starts and stops the daemons of the nodes that have come and gone.
        muster_host::roles::reload(&self.dir, &Role::Supervisor);
        Ok(())
    }
}
