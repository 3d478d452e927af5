//! `muster import`: reads files line by line, and sends their jobs to accounting, which keeps all of them or none.

mod outbox;
mod pbs;
mod sacct;
mod sacct_fields;
mod swf;
mod values;

use std::{
    cmp::Ordering,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use jiff::tz::TimeZone;
use muster::{locate, progress, say};
use muster_schemas::text::without_bom;
use outbox::Outbox;

use crate::slurm::fields::printable;

const LINE_BYTES: u64 = 4 << 20;
/// The lines in which a header or a first record is looked for.
const PREAMBLE_LINES: usize = 1000;
/// Of one record, as when its submit line has a whole script.
const RECORD_LINES: usize = 1000;
const NAMED_FAULTS: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Files of one kind; `-` is standard input
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The zone of the times that name none, such as Europe/Berlin (default: this host's)
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
}

trait Reader {
    /// The columns of jobs and of steps that it fills, besides those that all do.
    fn columns(&self) -> (Vec<&'static str>, Vec<&'static str>);
    /// The line is not blank. An error is the line's fault.
    fn read(&mut self, line: &str, place: Place, outbox: &mut Outbox) -> Result<()>;
    /// How the text compares with a whole record, if one may have line breaks in it.
    fn measure(&self, _text: &str) -> Ordering {
        Ordering::Equal
    }
    /// Returns the lines that turn out to be bad only now.
    fn finish(&mut self, outbox: &mut Outbox) -> Vec<(Place, anyhow::Error)>;
}

/// Which of the files, and the line there.
type Place = (usize, u64);

struct Importer<'a> {
    files: &'a [PathBuf],
    zone: TimeZone,
    reading: Option<(Box<dyn Reader>, Outbox)>,
    /// The lines before the kind of the files was known.
    preamble: Vec<(String, Place)>,
    /// The lines that may be the beginning of a record.
    begun: Vec<(String, Place)>,
    faults: usize,
}

pub fn run(Arguments { files, timezone }: Arguments) -> Result<()> {
    let zone = timezone
        .map(|name| TimeZone::get(&name).ok().with_context(|| format!("no time zone is called {name}")))
        .transpose()?;
    let bytes = files.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len() as usize).sum();
    let bar = if bytes > 0 { progress::bar(bytes) } else { progress::spinner("reading") };
    let zone = zone.unwrap_or_else(TimeZone::system);
    let mut importer =
        Importer { files: &files, zone, reading: None, preamble: Vec::new(), begun: Vec::new(), faults: 0 };
    for (number, path) in files.iter().enumerate() {
        let unreadable = || format!("cannot import {}", path.display());
        let file: Box<dyn Read> = if path == Path::new("-") {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path).with_context(unreadable)?)
        };
        importer.read_file(number, BufReader::with_capacity(1 << 20, bar.wrap_read(file))).with_context(unreadable)?;
    }
    drop(bar);
    let Some((mut reader, mut outbox)) = importer.reading.take() else { bail!(importer.unknown_kind()) };
    reader.finish(&mut outbox).into_iter().for_each(|(place, fault)| importer.complain(place, &fault));
    let faults = importer.faults;
    ensure!(faults == 0, "{faults} {} bad, so nothing was imported", if faults == 1 { "line is" } else { "lines are" });
    outbox.commit()
}

impl Importer<'_> {
    fn read_file(&mut self, file: usize, mut source: impl BufRead) -> Result<()> {
        let start = source.fill_buf()?;
        ensure!(
            !start[..start.len().min(512)].contains(&0),
            "it is not UTF-8 text: if it is compressed, unpack it first"
        );
        let (mut bytes, mut number) = (Vec::new(), 0);
        while (&mut source).take(LINE_BYTES).read_until(b'\n', &mut bytes)? > 0 {
            ensure!((bytes.len() as u64) < LINE_BYTES, "line {} is longer than {} MiB", number + 1, LINE_BYTES >> 20);
            let line = without_bom(&bytes);
            // The strict reading is several times as fast.
            let text = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Into::into);
            for line in text.trim_end_matches(['\n', '\r']).split('\r') {
                number += 1;
                if !line.trim_start().is_empty() {
                    self.read_line(line, (file, number))?;
                }
            }
            bytes.clear();
        }
        while !self.begun.is_empty() {
            self.give_up_joining()?;
        }
        Ok(())
    }

    fn read_record(&mut self, text: &str, place: Place) -> Result<()> {
        let Some((reader, outbox)) = &mut self.reading else { return Ok(()) };
        match reader.read(text, place, outbox) {
            Ok(()) => return outbox.send_if_full(self.faults > 0),
            Err(fault) => self.complain(place, &fault),
        }
        Ok(())
    }

    /// The first of the lines stands alone, and the others get another chance.
    fn give_up_joining(&mut self) -> Result<()> {
        let mut lines = std::mem::take(&mut self.begun).into_iter();
        lines.next().map_or(Ok(()), |(line, place)| self.read_record(&line, place))?;
        lines.try_for_each(|(line, place)| self.read_line(&line, place))
    }

    fn read_line(&mut self, line: &str, place: Place) -> Result<()> {
        if let Some((reader, _)) = &self.reading {
            if self.begun.is_empty() && reader.measure(line) != Ordering::Less {
                return self.read_record(line, place);
            }
            self.begun.push((line.into(), place));
            let (mut joined, first) = self.begun[0].clone();
            for ((_, before), (line, own)) in self.begun.iter().tuple_windows() {
                joined.extend(std::iter::repeat_n("\n", (own.1 - before.1) as usize).chain([&**line]));
            }
            return match reader.measure(&joined) {
                Ordering::Less if self.begun.len() < RECORD_LINES => Ok(()),
                Ordering::Equal => (self.begun.clear(), self.read_record(&joined, first)).1,
                _ => self.give_up_joining(),
            };
        }
        ensure!(self.preamble.len() < PREAMBLE_LINES, self.unknown_kind());
        self.preamble.push((line.into(), place));
        let reader: Box<dyn Reader> = if pbs::recognises(line) {
            Box::new(pbs::Log::new(self.zone.clone()))
        } else if swf::recognises(line) {
            Box::new(swf::Log::default())
        } else if let Some(listing) =
            sacct::Listing::with_header(line, &self.zone).with_context(|| format!("line {}", place.1))?
        {
            // What stands above a header is a title.
            self.preamble.clear();
            Box::new(listing)
        } else {
            return Ok(());
        };
        let outbox = Outbox::new(locate::connect()?, reader.columns())?;
        self.reading = Some((reader, outbox));
        std::mem::take(&mut self.preamble).into_iter().try_for_each(|(line, place)| self.read_line(&line, place))
    }

    fn unknown_kind(&self) -> String {
        match self.preamble.first() {
            None => "there is nothing to import: the input is empty".into(),
            Some((line, (_, number))) => format!(
                "this is neither the output of `sacct -P` with a header that has JobID, nor SWF, nor a PBS accounting log; line {number} is: {}",
                printable(line).chars().take(100).join("")
            ),
        }
    }

    fn complain(&mut self, (file, line): Place, fault: &anyhow::Error) {
        self.faults += 1;
        if self.faults <= NAMED_FAULTS {
            say!("muster: error: {}, line {line}: {}", self.files[file].display(), printable(&format!("{fault:#}")));
        }
    }
}
