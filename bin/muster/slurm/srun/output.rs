//! Writes the tasks' output here, so that no two tasks' lines are mixed.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    path::Path,
};

use anyhow::{Context, Result};
use muster_host::files::open_output;
use muster_schemas::{
    api::node::OutputChunk,
    job::Job,
    request,
    step::{Step, Stream},
    text::pattern,
};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::slurm::submit::Options;

/// A longer line is written in pieces.
const LONGEST_LINE: usize = 1 << 20;

pub struct Printer {
    /// Standard output and standard error, or the files that stand for them, by the first rank that has them.
    sinks: BTreeMap<u32, [File; 2]>,
    /// The width of the labels, if there are any.
    label: Option<usize>,
    by_lines: bool,
    /// The start of a line, for each rank and stream that is in the middle of one.
    partial: BTreeMap<(u32, bool), Vec<u8>>,
}

fn own_streams() -> io::Result<[File; 2]> {
    Ok([io::stdout().as_fd().try_clone_to_owned()?.into(), io::stderr().as_fd().try_clone_to_owned()?.into()])
}

impl Printer {
    /// `job` is asked for only if a file name needs it.
    /// Each step has its own options.
    pub fn open(all: &[&Options], steps: &[Step], job: impl FnOnce() -> Result<Job>) -> Result<Self> {
        let shared = |name: &Option<String>| {
            name.clone()
                .filter(|name| !name.eq_ignore_ascii_case("all") && super::stream(Some(name), false) == Stream::Client)
        };
        let job = all.iter().any(|own| shared(&own.output).or(shared(&own.error)).is_some()).then(job).transpose()?;
        let (tasks, last) = (steps.iter().map(|step| request::task_count(&step.shares)).sum(), all[all.len() - 1]);
        let has_terminal = steps[0].spec.streams.terminal.is_some();
        let mut printer = Self::plain(
            (last.label && !has_terminal).then_some(tasks),
            tasks > 1 && !last.unbuffered && !has_terminal,
        )?;
        let (Some(job), mut opened) = (job, BTreeMap::new()) else { return Ok(printer) };
        for (options, step) in all.iter().zip(steps) {
            let mut open = |name: String| {
                let path =
                    Path::new(&step.spec.work_dir).join(pattern::expand(&name, job.pattern_values(step.key.step)));
                if !opened.contains_key(&path) {
                    let file = open_output(&path, step.spec.streams.append != Some(true));
                    opened.insert(
                        path.clone(),
                        file.with_context(|| format!("Could not open the output file {}", path.display()))?,
                    );
                }
                anyhow::Ok(opened[&path].try_clone()?)
            };
            let names = [shared(&options.output), shared(&options.error.clone().or(options.output.clone()))];
            let mut sinks = own_streams()?;
            for (sink, name) in sinks.iter_mut().zip(names) {
                name.map(&mut open).transpose()?.into_iter().for_each(|file| *sink = file);
            }
            printer.sinks.insert(step.spec.world.as_ref().map_or(0, |world| world.first_rank), sinks);
        }
        Ok(printer)
    }

    /// To this process's own streams, with labels if the number of tasks is given.
    pub fn plain(labelled_tasks: Option<u32>, by_lines: bool) -> Result<Self> {
        let sinks = [(0, own_streams()?)].into();
        let label = labelled_tasks.map(|tasks| tasks.saturating_sub(1).to_string().len());
        Ok(Self { sinks, label, by_lines: by_lines || label.is_some(), partial: BTreeMap::new() })
    }

    pub fn print(&mut self, chunks: Vec<OutputChunk>) -> io::Result<()> {
        for OutputChunk { rank, is_error, bytes } in chunks {
            if !self.by_lines {
                self.write(rank, is_error, &bytes)?;
                continue;
            }
            let mut text = self.partial.remove(&(rank, is_error)).unwrap_or_default();
            let searched = text.len();
            text.extend_from_slice(&bytes);
            let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| searched + last + 1);
            let rest = text.split_off(if text.len() - whole > LONGEST_LINE { text.len() } else { whole });
            self.write_lines(rank, is_error, &text)?;
            if !rest.is_empty() {
                self.partial.insert((rank, is_error), rest);
            }
        }
        Ok(())
    }

    pub fn notice(&self, text: &str) -> io::Result<()> {
        self.write(0, true, text.as_bytes())
    }

    /// Writes the last lines that had no end.
    pub fn finish(&mut self) -> io::Result<()> {
        std::mem::take(&mut self.partial)
            .iter()
            .try_for_each(|((rank, is_error), text)| self.write_lines(*rank, *is_error, text))
    }

    fn write_lines(&self, rank: u32, is_error: bool, text: &[u8]) -> io::Result<()> {
        let Some(width) = self.label else { return self.write(rank, is_error, text) };
        let (label, mut labelled) = (format!("{rank:width$}: "), Vec::new());
        for line in text.split_inclusive(|byte| *byte == b'\n') {
            [label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"]
                .iter()
                .for_each(|part| labelled.extend_from_slice(part));
        }
        self.write(rank, is_error, &labelled)
    }

    fn write(&self, rank: u32, is_error: bool, mut bytes: &[u8]) -> io::Result<()> {
        let Some(mut sink) = self.sinks.range(..=rank).next_back().map(|(_, sinks)| &sinks[usize::from(is_error)])
        else {
            return Ok(());
        };
        while !bytes.is_empty() {
            match sink.write(bytes) {
                Ok(count) => bytes = &bytes[count..],
                // Whoever shares the descriptor may have made it non-blocking.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    _ = poll(&mut [PollFd::new(sink.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
