//! The output of `sacct -P` or `-p`, with its header: any columns in any order, and any delimiter.

use std::{borrow::Cow, cmp::Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use jiff::tz::TimeZone;
use muster::say;
use muster_schemas::{
    accounting::{JobRecord, StepRecord, Totals},
    columns::{JOBS, STEPS},
    ids::{JobId, StepId, Uid},
    job::JobState,
    text::{Invalid, digits},
    time::Time,
    usage::Metric,
};

use super::{
    Place, Reader,
    outbox::{Key, NOBODY, Outbox},
    sacct_fields::{FIELDS, Field, Line},
    values::{self, Moment},
};

/// What follows from other columns where the file lacks it.
const DERIVED: &str = "cpus nodes memory_mb requested_cpus requested_nodes requested_memory_mb measured_tasks tasks";

pub struct Listing {
    header: Header,
    /// Those of the first header, by which accounting's columns were chosen.
    first: Vec<&'static Field>,
    zone: TimeZone,
    /// The latest job, whose steps may follow.
    current: Option<Current>,
    /// The id and the index of each job so far, and its key if it is imported.
    seen: Vec<(Name, Option<Key>)>,
    /// Steps that do not follow their job.
    strays: Vec<(Name, StepRecord, Place)>,
}

/// A job's id, and its place in its array if only that tells it from the others.
type Name = (u64, u32);

enum Current {
    Ended(Name, Box<JobRecord>),
    /// It is bad or has not ended, and so its steps are left out.
    Dropped(Name),
}

struct Header {
    line: String,
    delimiter: String,
    names: Vec<String>,
    fields: Vec<Option<&'static Field>>,
}

fn is_plain(c: char) -> bool {
    c.is_alphanumeric() || c == '"' || c == '_'
}

impl Header {
    fn parse(line: &str) -> Result<Option<Self>> {
        let line = line.trim_start_matches([' ', '#']);
        let is_id = |word: &str| ["JobID", "JobIDRaw"].iter().any(|name| name.eq_ignore_ascii_case(word));
        if !line.split(|c: char| !c.is_alphanumeric()).any(is_id) {
            return Ok(None);
        }
        let gaps = line.trim_end_matches(' ').split(is_plain).filter(|gap| !gap.is_empty());
        let gaps =
            gaps.map(|gap| if gap.trim_matches(' ').is_empty() { gap } else { gap.trim_matches(' ') }).collect_vec();
        // A title may mention JobID too, but has no two names of columns with nothing else between them.
        let counts = gaps.iter().counts();
        let Some(delimiter) = counts
            .iter()
            .max_by_key(|(gap, count)| (**count, std::cmp::Reverse(gap.len()), **gap))
            .map(|(gap, _)| gap.to_string())
        else {
            bail!("the header has no column but the id");
        };
        let mut header = Self { line: line.into(), delimiter, names: Vec::new(), fields: Vec::new() };
        header.names = header.split(line).iter().map(|name| name.trim().into()).collect();
        let find = |name: &String| {
            FIELDS.iter().find(|field| field.names.split(' ').any(|own| own.eq_ignore_ascii_case(name)))
        };
        header.fields = header.names.iter().map(find).collect();
        if header.fields.iter().flatten().count() < 2 || !(header.has("JobID") || header.has("JobIDRaw")) {
            return Ok(None);
        }
        let is_ruled = header.delimiter.trim_matches(' ').is_empty() && (line.contains("  ") || line.ends_with(' '));
        ensure!(!is_ruled, "this is sacct's table for reading, which cuts values short: export with `sacct -P`");
        let has_length = header.has("Elapsed") || header.has("ElapsedRaw");
        ensure!(
            header.has("End") || (header.has("Start") && has_length),
            "the header needs the column End, or Start and Elapsed"
        );
        ensure!(header.has("Start") || has_length, "the header needs the column Start or Elapsed");
        Ok(Some(header))
    }

    fn has(&self, name: &str) -> bool {
        self.fields.iter().flatten().any(|field| field.names == name)
    }

    /// `sacct` quotes nothing, but a spreadsheet that has saved its output does.
    fn may_quote(&self) -> bool {
        [",", ";", "\t"].contains(&&*self.delimiter) || self.line.starts_with('"')
    }

    /// The delimiter, if it is one byte and ends a field wherever this line has it.
    fn lone_byte(&self, line: &str) -> Option<u8> {
        let &[byte] = self.delimiter.as_bytes() else { return None };
        (!self.may_quote() || !line.contains('"')).then_some(byte)
    }

    fn split<'a>(&self, line: &'a str) -> Vec<Cow<'a, str>> {
        let (delimiter, mut fields, mut rest) = (&*self.delimiter, Vec::with_capacity(self.fields.len()), Some(line));
        if let Some(byte) = self.lone_byte(line) {
            let mut start = 0;
            for end in line.bytes().positions(|own| own == byte).chain([line.len()]) {
                fields.push(line[std::mem::replace(&mut start, end + 1)..end].into());
            }
            return fields;
        }
        let may_quote = self.may_quote();
        while let Some(text) = rest {
            let (field, after) = quoted(text, delimiter).filter(|_| may_quote).unwrap_or_else(|| {
                text.split_once(delimiter).map_or((text.into(), None), |(field, after)| (field.into(), Some(after)))
            });
            (rest, ()) = (after, fields.push(field));
        }
        fields
    }

    fn fill(&self, values: &[Cow<str>], zone: &TimeZone) -> Result<Line> {
        let mut line = Line::default();
        (line.job.uid, line.job.gid) = (Uid(NOBODY), NOBODY);
        for ((field, name), value) in self.fields.iter().zip(&self.names).zip(values) {
            if let Some(field) = field {
                let value = if field.is_free && !matches!(field.names, "AllocTRES" | "ReqTRES" | "TRESUsageInTot") {
                    value
                } else {
                    value.trim_ascii()
                };
                (!value.is_empty())
                    .then(|| (field.set)(&mut line, value, zone))
                    .transpose()
                    .with_context(|| name.clone())?;
            }
        }
        Ok(line)
    }

    /// A line with too many fields is taken if there is just one column in which the surplus makes sense.
    fn read(&self, values: &[Cow<str>], zone: &TimeZone) -> Result<Line> {
        let (wanted, mismatch) =
            (self.fields.len(), || anyhow!("it has {} fields, and the header has {}", values.len(), self.fields.len()));
        let Some(surplus) = values.len().checked_sub(wanted) else { return Err(mismatch()) };
        if values[wanted..].iter().all(|value| value.is_empty()) && surplus <= 1 {
            return self.fill(values, zone);
        }
        let joined = |place: usize| {
            let middle = Cow::from(values[place..=place + surplus].join(&self.delimiter));
            self.fill(&[&values[..place], &[middle], &values[place + surplus + 1..]].concat(), zone).ok()
        };
        let free = self.fields.iter().positions(|field| field.is_some_and(|field| field.is_free));
        // No name of a node and no resource has the usual delimiter.
        let free = free
            .filter(|place| self.delimiter == "," || self.fields[*place].is_some_and(|own| own.names != "NodeList"));
        free.filter_map(joined)
            .exactly_one()
            .map_err(|_| mismatch().context("a value may hold the delimiter: export with another --delimiter"))
    }
}

/// A field in double quotation marks, and what follows its delimiter.
fn quoted<'a>(text: &'a str, delimiter: &str) -> Option<(Cow<'a, str>, Option<&'a str>)> {
    let (mut field, mut rest) = (String::new(), text.strip_prefix('"')?);
    loop {
        let (piece, after) = rest.split_once('"')?;
        field += piece;
        match after.strip_prefix('"') {
            Some(more) => (rest, ()) = (more, field.push('"')),
            None if after.is_empty() => return Some((field.into(), None)),
            None => return Some((field.into(), Some(after.strip_prefix(delimiter)?))),
        }
    }
}

impl Line {
    /// Reads `7`, `7_3`, `7_[4-9]` or `7+1`, and any step after it.
    fn identify(&mut self) -> Result<(Name, Option<StepId>)> {
        let shown = if self.id.is_empty() { &self.raw_id } else { &self.id };
        let invalid = || Invalid::new("job id", shown);
        let (job, step) = shown.split_once('.').map_or((&**shown, None), |(job, step)| (job, Some(step)));
        let step = step
            .map(|step| step.split('+').next().unwrap_or(step).to_ascii_lowercase().parse().map_err(|_| invalid()))
            .transpose()?;
        let (family, part) = job.split_at(job.find(['_', '+']).unwrap_or(job.len()));
        let family: u64 = digits(family).ok_or_else(invalid)?;
        let index: Option<u32> = part.get(1..).and_then(digits);
        // `sacct` cuts a long list of tasks short.
        ensure!(part.is_empty() || index.is_some() || part.starts_with("_["), invalid());
        let raw = self.raw_id.split('.').next().filter(|raw| !raw.is_empty());
        let raw = raw.map(|raw| digits::<u64>(raw).ok_or_else(|| Invalid::new("job id", &self.raw_id))).transpose()?;
        let offset = index.filter(|_| part.starts_with('+'));
        let id = raw.unwrap_or(family.saturating_add(offset.unwrap_or(0).into()));
        (self.job.id, self.job.family) = (JobId(id), JobId(family));
        self.job.array_id = if part.is_empty() { String::new() } else { job.into() };
        Ok(((id, index.filter(|_| raw.is_none() && offset.is_none()).unwrap_or(u32::MAX)), step))
    }

    /// Of a time that came twice when the clocks went back, the one is taken that fits the others.
    fn settle_times(&mut self, header: &Header) -> Result<()> {
        let ([submit, eligible, start, end], run) = (self.moments, &mut self.job.run);
        let length =
            self.elapsed_us.map(|elapsed| (elapsed / 1_000_000).saturating_add(run.pauses.total_us / 1_000_000) as i64);
        let shifted = |Moment(time, _), seconds: i64| values::epoch(time.seconds() + seconds);
        (run.started, run.ended) = match (start, end, length) {
            (Some(start), Some(end), _) if start.0 == start.1 && end.0 == end.1 => (Some(start.0), Some(end.0)),
            (Some(start), Some(end), _) => {
                let pairs = [start.0, start.1].into_iter().cartesian_product([end.0, end.1]);
                let misfit = |(start, end): &(Time, Time)| {
                    (end < start, length.map(|length| (end.seconds() - start.seconds() - length).abs()))
                };
                pairs.min_by_key(misfit).unzip()
            }
            (Some(start), None, Some(length)) if !header.has("End") => (Some(start.0), Some(shifted(start, length)?)),
            (None, Some(end), Some(length)) if !header.has("Start") => (Some(shifted(end, -length)?), Some(end.0)),
            _ => (start.map(|start| start.0), end.or(submit.filter(|_| !header.has("End"))).map(|end| end.0)),
        };
        (self.job.submitted, self.job.eligible) =
            (submit.map(|time| time.0).unwrap_or_default(), eligible.map(|time| time.0));
        if !self.has_state {
            run.state = if run.ended.is_some() { run.exit.job_state() } else { JobState::Running };
        }
        Ok(())
    }

    fn into_step(mut self, id: StepId) -> StepRecord {
        let (tasks, usage) = (self.tasks.max(1), &mut self.usage.usage);
        for (spread, is_mean) in usage.spreads.iter_mut().zip(self.is_mean).skip(1) {
            // Where the file has only the hungriest task's figure, all are taken to be like it.
            let each =
                if is_mean || spread.total == 0 { if is_mean { spread.total } else { spread.max.0 } } else { continue };
            spread.total = each.saturating_mul(tasks.into()).min(1 << 62);
        }
        (usage.tasks, usage.energy_joules) = (tasks, self.job.used.joules);
        let is_measured = self.is_measured || self.job.used.joules.is_some();
        StepRecord { id, tasks: self.tasks, usage: is_measured.then(|| self.usage.into()), run: self.job.run }
    }

    fn into_job(self, header: &Header) -> JobRecord {
        let (mut job, cpu) = (self.job, self.usage.usage.spread(Metric::Cpu).total);
        let run = &mut job.run;
        // Slurm gives a job that never ran the time of its end as its start.
        if run.started == run.ended
            && run.state == JobState::Cancelled
            && header.has("NodeList")
            && run.node_list.is_empty()
        {
            run.started = None;
        }
        run.cpus = if run.cpus == 0 { job.requested_cpus } else { run.cpus };
        run.nodes = if run.nodes == 0 { job.requested_nodes.max(1) } else { run.nodes };
        job.requested_cpus = if job.requested_cpus == 0 { run.cpus } else { job.requested_cpus };
        job.requested_nodes = if job.requested_nodes == 0 { run.nodes } else { job.requested_nodes };
        let times = self.memory_per.map_or(1, |per| if per == 'c' { run.cpus } else { run.nodes.into() });
        job.requested_memory_mb = job.requested_memory_mb.saturating_mul(times).min(muster_schemas::limits::AMOUNT);
        run.memory_mb = if run.memory_mb == 0 { job.requested_memory_mb } else { run.memory_mb };
        job.requested_memory_mb = if job.requested_memory_mb == 0 { run.memory_mb } else { job.requested_memory_mb };
        // `sacct -X` prints zero for the CPU time of every job.
        job.used.cpu_us = Some(cpu).filter(|cpu| *cpu > 0);
        job.used.memory_bytes = Some(self.usage.usage.spread(Metric::Rss).max.0).filter(|bytes| *bytes > 0);
        job
    }
}

impl Listing {
    pub fn with_header(line: &str, zone: &TimeZone) -> Result<Option<Self>> {
        let Some(header) = Header::parse(line)? else { return Ok(None) };
        let unused =
            header.names.iter().zip(&header.fields).filter(|(name, field)| field.is_none() && !name.is_empty());
        let unused = unused.map(|(name, _)| crate::slurm::fields::printable(name)).join(", ");
        (!unused.is_empty()).then(|| say!("muster: these columns follow from others, or are not kept: {unused}"));
        let first = header.fields.iter().flatten().copied().collect();
        Ok(Some(Self { header, first, zone: zone.clone(), current: None, seen: Vec::new(), strays: Vec::new() }))
    }

    fn close_job(&mut self, outbox: &mut Outbox) {
        if let Some(Current::Ended(_, mut job)) = self.current.take() {
            let busy = |step: &StepRecord| {
                Some(
                    step.usage
                        .as_ref()?
                        .usage
                        .spread(Metric::GpuUtilization)
                        .total
                        .saturating_mul(step.run.elapsed_seconds(Time(0)))
                        .saturating_mul(10_000),
                )
            };
            let gpu_us = job
                .steps
                .iter()
                .filter_map(busy)
                .reduce(u64::saturating_add)
                .filter(|busy| *busy > 0 && job.run.gpus > 0);
            let of_steps = Totals::of(&job.steps);
            // Zero stands for a column that the file does not have.
            let [cpu_us, memory_bytes] =
                [of_steps.cpu_us, of_steps.memory_bytes].map(|figure| figure.filter(|figure| *figure > 0));
            job.used = job.used.or(Totals { cpu_us, memory_bytes, gpu_us, ..of_steps });
            outbox.put(&job);
        }
    }

    /// Files may be joined or given together, each with its header.
    fn take_header(&mut self, header: Header) -> Result<()> {
        let new = header
            .fields
            .iter()
            .flatten()
            .find(|field| !field.columns.is_empty() && !self.first.iter().any(|own| std::ptr::eq(*own, **field)));
        ensure!(new.is_none(), "this header has columns that the first has not: import the files one at a time");
        self.header = header;
        Ok(())
    }
}

impl Reader for Listing {
    fn columns(&self) -> (Vec<&'static str>, Vec<&'static str>) {
        let all = self.first.iter().flat_map(|field| field.columns.split(' ')).chain(DERIVED.split(' '));
        let of_jobs = all.clone().filter(|name| JOBS.iter().any(|column| column.name == *name));
        (of_jobs.collect(), all.filter(|name| STEPS.iter().any(|column| column.name == *name)).collect())
    }

    fn read(&mut self, text: &str, place: Place, outbox: &mut Outbox) -> Result<()> {
        let values = self.header.split(text);
        if values.iter().all(|value| value.trim_ascii().is_empty()) {
            return Ok(());
        }
        let read = self.header.read(&values, &self.zone).and_then(|mut line| Ok((line.identify()?, line)));
        let ((name, step), mut line) = match read {
            Err(_) if let Ok(Some(header)) = Header::parse(text) => return self.take_header(header),
            Err(fault) => {
                // Its steps are not at fault, whichever they are.
                self.seen.push(((0, 0), None));
                return Err(fault);
            }
            Ok(read) => read,
        };
        let timed = line.settle_times(&self.header);
        let Some(step) = step else {
            self.close_job(outbox);
            self.current = Some(Current::Dropped(name));
            self.seen.push((name, None));
            timed?;
            if !line.job.run.state.is_final() {
                outbox.unfinished += 1;
                return Ok(());
            }
            let mut job = Box::new(line.into_job(&self.header));
            let key = outbox.settle(&mut job)?;
            self.seen.last_mut().into_iter().for_each(|(_, known)| *known = Some(key));
            self.current = Some(Current::Ended(name, job));
            return Ok(());
        };
        timed?;
        let mut step = line.into_step(step);
        ensure!(
            step.run.started.zip(step.run.ended).is_none_or(|(start, end)| start <= end),
            "the step ends before it starts"
        );
        if !step.run.state.is_final() || step.run.ended.is_none() {
            // Slurm never heard of its end. It has ended with its job at the latest.
            let of_job = if let Some(Current::Ended(_, job)) = &self.current { job.run.ended } else { None };
            (step.run.state, step.run.ended) = (JobState::Cancelled, of_job.max(step.run.started).or(Some(Time(0))));
        }
        match &mut self.current {
            Some(Current::Ended(own, job)) if *own == name => job.steps.push(step),
            Some(Current::Dropped(own)) if *own == name => {}
            _ => self.strays.push((name, step, place)),
        }
        Ok(())
    }

    /// `sacct` prints a line break in a name or a submit line as it is. A line with no delimiter begins no record.
    fn measure(&self, text: &str) -> Ordering {
        let count = match self.header.lone_byte(text) {
            Some(delimiter) => 1 + text.bytes().filter(|byte| *byte == delimiter).count(),
            None => self.header.split(text).len(),
        };
        if count == 1 { Ordering::Equal } else { count.cmp(&self.header.fields.len()) }
    }

    fn finish(&mut self, outbox: &mut Outbox) -> Vec<(Place, anyhow::Error)> {
        self.close_job(outbox);
        let mut orphans = Vec::new();
        if !self.strays.is_empty() {
            self.seen.sort_unstable_by_key(|(name, key)| (*name, key.map(|key| key.2)));
        }
        let has_bad_lines = self.seen.first().is_some_and(|(name, _)| *name == (0, 0));
        for (name, step, place) in self.strays.drain(..) {
            let runs = &self.seen
                [self.seen.partition_point(|(own, _)| *own < name)..self.seen.partition_point(|(own, _)| *own <= name)];
            // Of a job that ran more than once, the last run that had begun.
            let had_begun =
                |key: &Key| step.run.started.is_none_or(|started| super::outbox::begun(*key) <= started.seconds());
            match runs.iter().filter_map(|(_, key)| *key).rev().find_or_last(had_begun) {
                Some(key) => outbox.put_step(key, &step),
                None if runs.is_empty() && !has_bad_lines => {
                    orphans.push((place, anyhow!("no line has the job of this step")))
                }
                None => {}
            }
        }
        orphans
    }
}
