//! Runs `MailProg`, one letter at a time, as the job's user.

use std::{
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
    sync::mpsc::{self, SyncSender},
};

use tracing::warn;

use crate::core::Letter;

/// Past this, a mail program that hangs costs letters and not memory.
const WAITING_LETTERS: usize = 100_000;

#[derive(Default)]
pub struct Mailer(Option<SyncSender<(PathBuf, Letter)>>);

impl Mailer {
    pub fn send(&mut self, program: PathBuf, letter: Letter) {
        let outbox = self.0.get_or_insert_with(|| {
            let (outbox, letters) = mpsc::sync_channel(WAITING_LETTERS);
            std::thread::spawn(move || letters.into_iter().for_each(|(program, letter)| deliver(&program, &letter)));
            outbox
        });
        if outbox.try_send((program, letter)).is_err() {
            warn!("dropped a letter: too many are waiting");
        }
    }
}

fn deliver(program: &PathBuf, Letter { owner, address, subject }: &Letter) {
    let mut command = Command::new(program);
    command.args(["-s", subject, address]).env_clear().env("PATH", "/usr/sbin:/usr/bin:/bin").stdin(Stdio::null());
    if nix::unistd::geteuid().is_root() {
        command.uid(owner.uid.0).gid(owner.gid);
    }
    match command.status() {
        Ok(status) if status.success() => {}
        Ok(status) => warn!("{} could not send \"{subject}\": {status}", program.display()),
        Err(problem) => warn!("cannot run {}: {problem}", program.display()),
    }
}
