//! The site's own programs: prologs, epilogs and health checks.

use muster_schemas::{
    environment::Variables,
    errand::{self, Errand},
    event::Change,
    ids::{JobId, Name, StepId, StepKey},
    job::{Exit, Hold, Job, JobState, Stage},
    node::Outage,
    orders::Order,
    time::Time,
};

use super::{Chore, Core};

impl Core {
    pub(super) fn errand_about(&self, job: &Job, command: Vec<String>, context: &str) -> Errand {
        let settings = &self.state.config.settings;
        let mut variables = Variables::for_site_program(job, context);
        variables.set("SLURM_CLUSTER_NAME", &settings.cluster_name);
        let variables = variables.0.into_iter().map(|(name, value)| (name.into(), value)).collect();
        let timeout_seconds =
            if job.outcome.is_some() { settings.programs.epilog_seconds } else { settings.programs.prolog_seconds };
        Errand { command, variables, user: None, timeout_seconds }
    }

    /// The `PrologSlurmctld` or `EpilogSlurmctld` that the job waits for, if any.
    pub(super) fn run_controller_program(&mut self, id: JobId) {
        let (job, programs) = (&self.state.jobs[&id], &self.state.config.settings.programs);
        let (programs, context) = match job.stage {
            Stage::ControllerProlog if job.outcome.is_none() => (&programs.controller_prolog, "prolog_slurmctld"),
            Stage::ControllerEpilog => (&programs.controller_epilog, "epilog_slurmctld"),
            _ => return,
        };
        self.chores.push(Chore::Awaited(
            self.errand_about(job, errand::in_turn(programs), context),
            (id, job.attempt, job.stage),
        ));
    }

    pub fn end_controller_program(&mut self, (id, attempt, stage): (JobId, u32, Stage), has_succeeded: bool) {
        let job = self.state.jobs.get(&id).filter(|job| (job.attempt, job.stage) == (attempt, stage));
        match job.filter(|job| stage == Stage::ControllerEpilog || job.outcome.is_none()) {
            Some(_) if has_succeeded || stage == Stage::ControllerEpilog => {
                self.record(Change::ControllerProgramEnded { job: id })
            }
            Some(_) => self.fail_launch(id),
            None => {}
        }
    }

    /// Call it before the end is recorded, which would let the job go on.
    pub(super) fn note_site_failure(&mut self, key: StepKey, node: &Name) {
        let reason = if key.step == StepId::Prolog { "Prolog error" } else { "Epilog error" };
        self.take_out(node, Outage::Drain, reason);
        if self.state.jobs[&key.job].outcome.is_none() {
            self.fail_launch(key.job);
        }
    }

    fn fail_launch(&mut self, id: JobId) {
        let leader = self.state.jobs[&id].leader();
        if self.requeue(leader, Some(Hold::LaunchFailure)).is_err() {
            self.end_job(leader, JobState::Failed.into(), Exit::code(1), false);
        }
    }

    pub(super) fn next_health_check(&self) -> Option<Time> {
        let health = &self.state.config.settings.health;
        let is_periodic =
            health.program.is_some() && health.interval_seconds > 0 && !health.states.contains("start_only");
        is_periodic.then(|| self.health_checked.plus_seconds(health.interval_seconds.into()))
    }

    pub(super) fn check_health_if_due(&mut self) {
        if self.next_health_check().is_none_or(|due| due > self.now) {
            return;
        }
        self.health_checked = self.now;
        let (config, index) = (self.state.config.clone(), &self.state.index);
        let states = &config.settings.health.states;
        let is_any = states.iter().all(|state| state == "cycle") || states.contains("any");
        let nodes = config.nodes.iter().zip(&index.nodes).filter(|(_, node)| {
            let state = match node.room.allocated.cpus {
                0 if node.usable && states.contains("nondrained_idle") => "nondrained_idle",
                0 => "idle",
                cpus if cpus < node.room.capacity.cpus => "mixed",
                _ => "alloc",
            };
            is_any || states.contains(state)
        });
        self.check_health(nodes.map(|(node, _)| &node.name).collect());
    }

    pub(super) fn check_health(&mut self, nodes: Vec<&Name>) {
        let health = &self.state.config.settings.health;
        if let Some(program) = health.program.clone() {
            let errand =
                Errand { command: vec![program], timeout_seconds: health.timeout_seconds, ..Errand::default() };
            self.order(nodes, &Order::CheckHealth(errand));
        }
    }
}
