//! How a command ends when it fails.

use std::{
    io::{self, Write},
    process::ExitCode,
    sync::{Mutex, OnceLock, PoisonError},
};

/// A failure whose wording and exit code are Slurm's. Any other is printed as `NAME: error: …`.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct Verbatim {
    text: String,
    code: u8,
}

pub fn verbatim(code: u8, text: impl Into<String>) -> anyhow::Error {
    Verbatim { text: text.into(), code }.into()
}

static SPEAKER: OnceLock<&str> = OnceLock::new();

/// For a command that does its work by `srun`'s code: the messages bear its own name.
pub fn speak_for_srun(command: &'static str) {
    SPEAKER.get_or_init(|| command);
}

/// Writes a line to standard error in one piece, and does not mind if nobody is there.
pub fn say(text: String) {
    let renamed = SPEAKER.get().zip(text.strip_prefix("srun:")).map(|(speaker, rest)| format!("{speaker}:{rest}"));
    let _ = io::stderr().write_all((renamed.unwrap_or(text) + "\n").as_bytes());
}

#[macro_export]
macro_rules! say {
    ($($text:tt)*) => { $crate::failure::say(format!($($text)*)) };
}

static GAPS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The answer lacks a part. The command goes on, and will not end well.
pub fn warn_of_gap(text: String) {
    let called = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    say!("{}: warning: {text}", called.file_name().unwrap_or_default().display());
    let mut gaps = GAPS.lock().unwrap_or_else(PoisonError::into_inner);
    if !gaps.contains(&text) {
        gaps.push(text);
    }
}

pub fn gaps() -> Vec<String> {
    GAPS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

const BROKEN_PIPE: u8 = 141;
/// Stands for the code of a command that gave up because of `--immediate`.
pub const IMMEDIATE: u8 = 254;

/// Says what went wrong, and returns the exit code for it.
pub fn report(command: &str, problem: &anyhow::Error) -> u8 {
    match (problem.downcast_ref(), problem.downcast_ref::<io::Error>()) {
        (Some(Verbatim { text, code }), _) => {
            text.lines().for_each(|line| say!("{line}"));
            *code
        }
        (_, Some(error)) if error.kind() == io::ErrorKind::BrokenPipe => BROKEN_PIPE,
        _ => {
            let text = muster_schemas::text::without_error_numbers(&format!("{problem:#}"));
            text.lines().for_each(|line| say!("{command}: error: {line}"));
            1
        }
    }
}

pub fn exit_code(command: &str, result: anyhow::Result<u8>) -> ExitCode {
    let chosen = |variable| std::env::var(variable).ok()?.parse().ok();
    ExitCode::from(result.map(|code| code.max(u8::from(!gaps().is_empty()))).unwrap_or_else(|problem| {
        match report(command, &problem) {
            IMMEDIATE => chosen("SLURM_EXIT_IMMEDIATE").unwrap_or(1),
            code @ (1 | 255) if ["sbatch", "srun", "salloc"].contains(&command) => {
                chosen("SLURM_EXIT_ERROR").unwrap_or(code)
            }
            code => code,
        }
    }))
}
