//! What `srun` does about signals. They have a thread of their own, so that they are heeded even
//! while standard output is blocked.

use std::{
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use muster::{locate, say};
use muster_schemas::{
    api::{
        node::Resize,
        scheduler::{Action, Control, SignalTarget},
    },
    request,
    step::Step,
};
use nix::sys::signal::{SigSet, Signal, Signal::*};

use super::terminal;
use crate::slurm::submit::{Interrupt, Options};

/// How long after ending its step `srun` goes on waiting for it, or for its own output to be read.
const PATIENCE: Duration = Duration::from_secs(32);

pub struct Watcher(Arc<OnceLock<Vec<Step>>>);

impl Watcher {
    pub fn aim_at(&self, steps: &[Step]) {
        self.0.get_or_init(|| steps.into());
    }
}

struct Handler {
    interrupt: Interrupt,
    /// The job is this command's own, and ends with it.
    owns_job: bool,
    last_interrupt: Option<Instant>,
}

pub fn watch(options: &Options) -> Result<Watcher> {
    let handled: SigSet = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH].into_iter().collect();
    let handled = if options.pty { handled | SIGTSTP | SIGCONT } else { handled };
    // With SIGTTIN blocked, reading the terminal in the background fails instead of stopping us.
    (handled | SIGTTIN).thread_block()?;
    let (step, ignored) = (Arc::new(OnceLock::<Vec<Step>>::new()), options.ignored_signals.clone());
    let (target, mut handler) =
        (step.clone(), Handler { interrupt: options.interrupt, owns_job: options.job.is_none(), last_interrupt: None });
    thread::spawn(move || {
        while let Ok(signal) = handled.wait() {
            match target.get() {
                _ if ignored.contains(&(signal as i32)) => {}
                _ if signal == SIGTSTP => {
                    terminal::lend();
                    let _ = nix::sys::signal::raise(SIGSTOP);
                }
                Some(step) => {
                    drop(handler.handle(signal, step).inspect_err(|problem| say!("srun: error: {problem:#}")))
                }
                // The gateway withdraws the step.
                None if matches!(signal, SIGINT | SIGTERM | SIGHUP | SIGQUIT) => give_up(signal),
                None => {}
            }
        }
    });
    Ok(Watcher(step))
}

fn give_up(signal: Signal) -> ! {
    terminal::restore();
    std::process::exit(128 + signal as i32)
}

impl Handler {
    fn handle(&mut self, signal: Signal, steps: &[Step]) -> Result<()> {
        let step = &steps[0];
        let pass_on = |signal: Signal| Action::Signal { signal: signal as i32, target: SignalTarget::Steps };
        let control = match (signal, self.interrupt) {
            (SIGWINCH, _) => return resize(step),
            // The shell that had the terminal meanwhile has set it its own way.
            (SIGCONT, _) => return terminal::take_back().and_then(|()| resize(step)),
            (SIGINT, Interrupt::AskTwice)
                if self.last_interrupt.replace(Instant::now()).is_none_or(|last| last.elapsed().as_secs() >= 1) =>
            {
                let tasks = match steps.iter().map(|step| request::task_count(&step.shares)).sum::<u32>() {
                    1 => "task 0".into(),
                    count => format!("tasks 0-{}", count - 1),
                };
                say!("srun: interrupt (one more within 1 sec to abort)\nsrun: StepId={} {tasks}: running", step.key);
                return Ok(());
            }
            (SIGINT, Interrupt::AskTwice | Interrupt::Quit) => {
                say!("srun: sending Ctrl-C to StepId={}\nsrun: forcing job termination", step.key);
                if self.owns_job {
                    Control::of(step.key.job, pass_on(SIGKILL))
                } else {
                    super::control(steps, pass_on(SIGKILL))
                }
            }
            (SIGTERM | SIGHUP, _) => {
                say!("srun: forcing job termination");
                super::control(steps, Action::Cancel)
            }
            _ => return Ok(locate::connect()?.call(&super::control(steps, pass_on(signal))).map(drop)?),
        };
        thread::spawn(move || {
            thread::sleep(PATIENCE);
            give_up(signal)
        });
        locate::connect().and_then(|mut client| Ok(client.call(&control)?)).unwrap_or_else(|_| give_up(signal));
        Ok(())
    }
}

fn resize(step: &Step) -> Result<()> {
    if let Some(size) = step.spec.streams.terminal.and_then(|_| terminal::size()) {
        locate::connect()?.call(&Resize { node: step.shares[0].node.clone(), key: step.key, size })?;
    }
    Ok(())
}
