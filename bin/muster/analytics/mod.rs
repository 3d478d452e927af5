//! `muster sql`, `top`, `report`, `import`, `backup` and `restore`.

mod across;
mod backup;
mod import;
pub mod report;
mod sql;
mod top;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use muster_bus::client::Client;
use muster_schemas::api::{Call, accounting::PingAccounting};
use tempfile::NamedTempFile;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Run a SELECT over the views jobs, steps, usage, samples, node_events and associations
    Sql(sql::Arguments),
    /// Show who uses most, who wastes most, and how long each partition waits
    Top(top::Arguments),
    /// Write a page that shows what a job used, and what to ask for next time
    Report(report::Arguments),
    /// Add a site's history to accounting, from the output of `sacct -P`, an SWF log or PBS accounting logs
    Import(import::Arguments),
    /// Write a copy of accounting, while the cluster runs
    Backup { file: PathBuf },
    /// Add to accounting all that it lacks of a backup; nothing is taken away
    Restore { file: PathBuf },
}

pub fn run(verb: Verb) -> Result<()> {
    match verb {
        Verb::Sql(arguments) => sql::run(arguments),
        Verb::Top(arguments) => top::run(arguments),
        Verb::Report(arguments) => report::run(arguments),
        Verb::Import(arguments) => import::run(arguments),
        Verb::Backup { file } => backup::write(&file),
        Verb::Restore { file } => backup::restore(&file),
    }
}

/// For a request to accounting that may take minutes. It waits for as long as accounting is there.
fn patiently<C: Call>(client: &mut Client, call: &C, doing: &'static str) -> Result<C::Reply> {
    let (ticket, spinner) = (client.begin(call)?, muster::progress::spinner(doing));
    let mut asked = Instant::now();
    loop {
        match client.next_answer(Some(Instant::now() + Duration::from_millis(300)))? {
            Some(answer) if answer.ticket == ticket => return Ok(answer.decode::<C>()?),
            _ if asked.elapsed() > Duration::from_secs(20) => {
                let mut other = muster::locate::connect()?;
                other.site = client.site.clone();
                other.call(&PingAccounting {})?;
                asked = Instant::now();
            }
            _ => spinner.tick(),
        }
    }
}

/// A file that takes the place of another only once it is whole.
struct Replacement<'a>(&'a Path, NamedTempFile);

impl<'a> Replacement<'a> {
    fn of(path: &'a Path, mode: u32) -> Result<Self> {
        let begin = || {
            anyhow::ensure!(!path.is_dir(), "it is a directory");
            let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
            directory.metadata()?;
            let permissions = std::os::unix::fs::PermissionsExt::from_mode(mode);
            Ok(tempfile::Builder::new().prefix(".muster-").permissions(permissions).tempfile_in(directory)?)
        };
        Ok(Self(path, begin().with_context(|| format!("cannot write {}", path.display()))?))
    }

    fn fill(mut self, write: impl FnOnce(&mut std::fs::File) -> std::io::Result<()>) -> Result<()> {
        let written = write(self.1.as_file_mut()).and_then(|()| self.1.as_file().sync_all());
        let path = self.0;
        written
            .and_then(|()| Ok(self.1.persist(path).map(drop)?))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// To the file, or to standard output if there is none or it is `-`. A device or a pipe is written in place.
fn deliver(path: Option<&Path>, write: impl FnOnce(&mut dyn std::io::Write) -> std::io::Result<()>) -> Result<()> {
    let buffered = |out: &mut dyn std::io::Write| {
        let mut out = std::io::BufWriter::new(out);
        write(&mut out).and_then(|()| std::io::Write::flush(&mut out))
    };
    match path.filter(|path| *path != Path::new("-")) {
        None => Ok(buffered(&mut std::io::stdout().lock())?),
        Some(path) if path.symlink_metadata().is_ok_and(|file| !file.is_file()) => std::fs::File::create(path)
            .and_then(|mut file| buffered(&mut file))
            .with_context(|| format!("cannot write {}", path.display())),
        Some(path) => Replacement::of(path, 0o666)?.fill(|file| buffered(file)),
    }
}
