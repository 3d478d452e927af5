//! Keeps the books of one part: when to sample, and what becomes of each sample.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use muster_host::gpus::Holders;
use muster_schemas::{
    api::node::{LiveUsage, Sampled},
    codec,
    ids::Name,
    local::{Remains, Watch},
    step::Series,
    text::size::MIB,
    time::Time,
    usage::{HistoryPoint, Metric, StepUsage, TaskUsage},
};
use serde::{Deserialize, Serialize};

use crate::{
    gpus::GpuBooks,
    history::History,
    layout::{self, Row},
    sample::{self, Sample},
    sources::{self, Counters, megabytes},
    store::Profile,
};

/// Rows wait at most this long to be written.
const BATCH: Duration = Duration::from_secs(10);
const FIRST_GLANCE: Duration = Duration::from_millis(100);
const SLOWEST_GLANCE: Duration = Duration::from_secs(30);
/// Also the slowest with GPUs, whose utilisation is only that of the last second or less.
const QUICKEST_GLANCE: Duration = Duration::from_secs(1);

/// What must survive a restart of the node daemon. It is saved right after each batch is written,
/// so the rows that follow a restart take up where the file ends.
#[derive(Default, Serialize, Deserialize)]
struct Books {
    tasks: Vec<TaskBook>,
    /// Each node-wide source's counters at its last row.
    sources: BTreeMap<Series, (Time, Counters)>,
    /// The energy counters at the last look, and the microjoules until then.
    energy: Option<(Counters, u64)>,
    gpus: GpuBooks,
    history: History,
    /// Why the profile is short.
    failure: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct TaskBook {
    /// The highest figures of any sample.
    seen: TaskUsage,
    /// Those of the rows alone.
    in_rows: TaskUsage,
    /// The `ElapsedTime` of the last row.
    last_row: Option<u64>,
    /// The clock in kHz, summed over each microsecond of CPU time.
    cycles: f64,
    /// Since the last row: its percentage of GPUs summed over the seconds, and those seconds.
    gpu_load: (f64, f64),
}

impl TaskBook {
    fn note(&mut self, usage: &TaskUsage, khz: impl FnOnce() -> u64) {
        if usage.cpu_us > self.seen.cpu_us {
            self.cycles += (usage.cpu_us - self.seen.cpu_us) as f64 * khz() as f64;
        }
        self.seen.raise_to(usage);
    }

    fn mean_khz(&self) -> u64 {
        if self.seen.cpu_us == 0 {
            *sample::NOMINAL_KHZ
        } else {
            (self.cycles / self.seen.cpu_us as f64).round() as u64
        }
    }

    /// Closes an interval. The sizes are those of this moment.
    fn row(&mut self, started: Time, elapsed: u64, sizes: &TaskUsage) -> Row {
        let (&TaskUsage { rss_bytes, virtual_bytes, gpu_bytes, .. }, (gpu_load, gpu_seconds)) =
            (sizes, std::mem::take(&mut self.gpu_load));
        let (before, now) = (self.in_rows, TaskUsage { rss_bytes, virtual_bytes, ..self.seen });
        let cpu_seconds = (now.cpu_us - before.cpu_us) as f64 / 1e6;
        let interval = elapsed.saturating_sub(self.last_row.unwrap_or(0));
        let utilization = if interval == 0 { 0.0 } else { 100.0 * cpu_seconds / interval as f64 };
        self.in_rows.raise_to(&now);
        self.last_row = Some(elapsed);
        [
            elapsed,
            started.seconds() as u64 + elapsed,
            sample::clock_column(self.mean_khz()),
            cpu_seconds.to_bits(),
            utilization.to_bits(),
            gpu_bytes / MIB,
            (gpu_load / gpu_seconds.max(1e-3)).to_bits(),
            rss_bytes / 1024,
            virtual_bytes / 1024,
            now.major_faults,
            megabytes(now.read_bytes - before.read_bytes),
            megabytes(now.written_bytes - before.written_bytes),
        ]
    }

    /// What accounting is told. Virtual size and page faults are what the rows show.
    fn totals(&self) -> TaskUsage {
        TaskUsage { virtual_bytes: self.in_rows.virtual_bytes, major_faults: self.in_rows.major_faults, ..self.seen }
    }
}

pub struct Recorder {
    pub watch: Watch,
    books: Books,
    latest: Vec<Option<Sample>>,
    profile: Option<Profile>,
    /// The rows of each task, and then of each node-wide series, that are not yet written.
    task_rows: Vec<Vec<Row>>,
    source_rows: BTreeMap<Series, Vec<Row>>,
    gpu_rows: BTreeMap<u32, Vec<Row>>,
    holders: Holders,
    /// Everything that was due until then has been done.
    looked: Time,
    saved: Time,
}

/// What the actor must pass on after a look.
#[derive(Default)]
pub struct Findings {
    pub checkpoint: Option<Bytes>,
    pub rss_bytes: u64,
}

impl Recorder {
    pub fn new(mut watch: Watch, node: &Name, holders: Holders) -> Self {
        let count = watch.probes.len();
        let restored = watch.checkpoint.as_ref().and_then(|bytes| codec::decode::<Books>(bytes).ok());
        let mut books = restored.filter(|books| books.tasks.len() == count).unwrap_or_else(|| {
            let written = watch.brief.sampling.written.keys();
            Books {
                tasks: vec![TaskBook::default(); count],
                sources: written
                    .filter_map(|series| Some((*series, (watch.started, sources::read(*series)?))))
                    .collect(),
                energy: sources::read(Series::Energy).map(|counters| (counters, 0)),
                gpus: GpuBooks::open(&watch, node),
                history: History::new(watch.started),
                failure: None,
            }
        });
        let is_wanted = !watch.brief.sampling.written.is_empty() && books.failure.is_none();
        let opened = if is_wanted { Profile::open(&watch, node) } else { Ok(None) };
        let profile = opened.unwrap_or_else(|problem| {
            books.failure = Some(format!("{problem:#}"));
            None
        });
        let looked = if watch.checkpoint.take().is_some() { Time::now() } else { watch.started };
        let (latest, task_rows) = (vec![None; count], vec![Vec::new(); count]);
        Self {
            watch,
            books,
            latest,
            profile,
            task_rows,
            source_rows: BTreeMap::new(),
            gpu_rows: BTreeMap::new(),
            holders,
            looked,
            saved: looked,
        }
    }

    /// The first checkpoint tells a restarted profiler that the file is this part's.
    pub fn first_checkpoint(&self) -> Option<Bytes> {
        self.profile.as_ref().map(|_| codec::encode(&self.books))
    }

    /// The first multiple of `period` after the last look. Counting from the start keeps the rows
    /// from drifting.
    fn next_row(&self, period: u32) -> Option<Time> {
        let rows = self.looked.since(self.watch.started).as_secs().checked_div(period.into())?;
        Some(self.watch.started.plus_seconds((rows + 1) * u64::from(period)))
    }

    fn source_period(&self, series: Series) -> u32 {
        self.watch.brief.sampling.written.get(&series).copied().unwrap_or(0)
    }

    pub fn next_look(&self) -> Time {
        let task_period = self.watch.brief.sampling.task_period;
        let periods = self.books.sources.keys().map(|series| self.source_period(*series)).chain([task_period]);
        let row = periods.filter_map(|period| self.next_row(period)).min();
        // Between the rows come glances for the history, the more often the younger the step.
        let age = self.looked.since(self.watch.started);
        let slowest = if self.books.gpus.is_empty() { SLOWEST_GLANCE } else { QUICKEST_GLANCE };
        let gap = if age.is_zero() { FIRST_GLANCE } else { (age / 2).clamp(QUICKEST_GLANCE, slowest) };
        row.filter(|row| *row < self.looked + gap + gap / 2).unwrap_or(self.looked + gap)
    }

    /// Returns the tasks' counters and memory, summed.
    fn sample_tasks(&mut self) -> TaskUsage {
        for ((probe, latest), book) in self.watch.probes.iter().zip(&mut self.latest).zip(&mut self.books.tasks) {
            *latest = sample::take(probe, latest.as_ref());
            latest.iter().for_each(|sample| book.note(&sample.usage, || sample::clock_khz(sample.cpu)));
        }
        self.sample_gpus(Time::now());
        self.summed(self.latest.iter().flatten().map(|sample| sample.usage.rss_bytes).sum())
    }

    fn sample_gpus(&mut self, now: Time) {
        if self.books.gpus.is_empty() {
            return;
        }
        let pids: Vec<&[i32]> =
            self.latest.iter().map(|latest| latest.as_ref().map_or(&[][..], |sample| &sample.pids)).collect();
        let (tasks, seconds) = self.books.gpus.sample(&self.watch, &self.holders, now, &pids);
        for ((used, latest), book) in tasks.into_iter().zip(&mut self.latest).zip(&mut self.books.tasks) {
            book.gpu_load = (book.gpu_load.0 + used.percent * seconds, book.gpu_load.1 + seconds);
            if let Some(Sample { usage, .. }) = latest {
                (usage.gpu_bytes, usage.gpu_percent) = (used.bytes, used.percent.round() as u64);
                book.seen.raise_to(usage);
            }
        }
    }

    fn add_gpu_rows(&mut self, elapsed: u64) {
        for (index, row) in self.books.gpus.rows(self.watch.started, elapsed) {
            self.gpu_rows.entry(index).or_default().push(row);
        }
    }

    fn summed(&self, rss_bytes: u64) -> TaskUsage {
        let sum = |figure: fn(&TaskUsage) -> u64| self.books.tasks.iter().map(|book| figure(&book.seen)).sum();
        let (cpu_us, read_bytes, written_bytes) =
            (sum(|task| task.cpu_us), sum(|task| task.read_bytes), sum(|task| task.written_bytes));
        TaskUsage { cpu_us, rss_bytes, read_bytes, written_bytes, ..TaskUsage::default() }
    }

    pub fn look(&mut self, now: Time) -> Findings {
        let total = self.sample_tasks();
        self.books.history.add(now, total, std::mem::take(&mut self.books.gpus.unreported));
        self.count_energy();
        let (started, elapsed) = (self.watch.started, now.since(self.watch.started).as_secs());
        let is_due = |recorder: &Self, period| recorder.next_row(period).is_some_and(|due| due <= now);
        if is_due(self, self.watch.brief.sampling.task_period) {
            for ((latest, book), rows) in self.latest.iter().zip(&mut self.books.tasks).zip(&mut self.task_rows) {
                rows.extend(latest.as_ref().map(|now| book.row(started, elapsed, &now.usage)));
            }
            self.add_gpu_rows(elapsed);
        }
        let due: Vec<Series> =
            self.books.sources.keys().copied().filter(|series| is_due(self, self.source_period(*series))).collect();
        due.into_iter().for_each(|series| self.add_source_row(series, now, elapsed));
        self.looked = now;
        let checkpoint = (self.next_look().since(self.saved) > BATCH + BATCH / 20).then(|| {
            self.write_rows();
            self.saved = now;
            codec::encode(&self.books)
        });
        Findings { checkpoint, rss_bytes: total.rss_bytes }
    }

    fn count_energy(&mut self) {
        if let Some(((before, total), now)) = self.books.energy.as_mut().zip(sources::read(Series::Energy)) {
            *total += sources::microjoules(before, &now);
            *before = now;
        }
    }

    fn add_source_row(&mut self, series: Series, now: Time, elapsed: u64) {
        let Some(((since, before), counters)) = self.books.sources.get_mut(&series).zip(sources::read(series)) else {
            return;
        };
        let times = [elapsed, self.watch.started.seconds() as u64 + elapsed];
        let values = sources::columns(series, before, &counters, now.since(*since).as_secs_f64().max(1e-3));
        // The table begins when the source first moves: one that never does is as good as missing.
        if counters != *before || *since != self.watch.started {
            self.source_rows.entry(series).or_default().push(layout::row(times.into_iter().chain(values)));
            (*since, *before) = (now, counters);
        }
    }

    fn write_rows(&mut self) {
        let has_tasks = self.watch.brief.sampling.written.contains_key(&Series::Task);
        let task_rows: Vec<Vec<Row>> = self.task_rows.iter_mut().map(std::mem::take).collect();
        let (source_rows, gpu_rows) = (std::mem::take(&mut self.source_rows), std::mem::take(&mut self.gpu_rows));
        let has_gpus = has_tasks || self.watch.brief.sampling.written.contains_key(&Series::Energy);
        let Some(profile) = &self.profile else { return };
        let tasks = self.watch.probes.iter().zip(task_rows).filter(|(_, rows)| has_tasks && !rows.is_empty());
        let tasks = tasks.map(|(probe, rows)| (format!("{}/{}", layout::TASKS, probe.rank), Series::Task, rows));
        let sources = source_rows.into_iter().map(|(series, rows)| (layout::name(series).into(), series, rows));
        let gpus = gpu_rows.into_iter().filter(|_| has_gpus);
        let gpus = gpus.map(|(index, rows)| (format!("{}/{index}", layout::name(Series::Gpu)), Series::Gpu, rows));
        let tables: Vec<_> = tasks.chain(sources).chain(gpus).collect();
        if let Err(problem) = if tables.is_empty() { Ok(()) } else { profile.append(&tables) } {
            self.books.failure = Some(format!("{problem:#}"));
            self.close_profile();
        }
    }

    fn close_profile(&mut self) {
        if let Some(Err(problem)) = self.profile.take().map(|profile| profile.finish(&self.watch)) {
            self.books.failure = Some(format!("{problem:#}"));
        }
    }

    /// Why the profile is missing or short.
    pub fn failure(&self) -> Option<&str> {
        self.books.failure.as_deref()
    }

    fn usage(&self, of_task: impl Fn(&TaskBook) -> TaskUsage) -> StepUsage {
        let mut usage = StepUsage::default();
        for (probe, book) in self.watch.probes.iter().zip(&self.books.tasks) {
            usage.merge(&StepUsage::of_task(probe.rank, &of_task(book), book.mean_khz()));
        }
        let energy_joules = self.books.energy.as_ref().map(|(_, microjoules)| microjoules / 1_000_000);
        StepUsage { energy_joules, gpus: self.books.gpus.totals(), ..usage }
    }

    pub fn history(&self) -> &[HistoryPoint] {
        &self.books.history.points
    }

    pub fn live_usage(&self) -> LiveUsage {
        let mut points = self.history().iter().rev();
        let latest = points.next().copied().unwrap_or_default();
        LiveUsage {
            key: self.watch.key,
            user: self.watch.brief.owner.user.clone(),
            usage: self.usage(|book| book.seen),
            rss_bytes: self.latest.iter().flatten().map(|sample| sample.usage.rss_bytes).sum(),
            seconds: latest.until.since(points.next().map_or(self.watch.started, |before| before.until)).as_secs_f64(),
            latest,
        }
    }

    /// For `sstat`: it adds no row.
    pub fn sample_now(&mut self) -> Sampled {
        let resident = self.sample_tasks().rss_bytes;
        self.count_energy();
        let StepUsage { energy_joules, gpus, .. } = self.usage(TaskBook::totals);
        let mut usage = StepUsage { energy_joules, gpus, ..StepUsage::default() };
        for ((probe, book), latest) in self.watch.probes.iter().zip(&self.books.tasks).zip(&self.latest) {
            let peak = latest.as_ref().map_or(0, |sample| sample::kernel_peak_bytes(&sample.pids));
            let seen = TaskUsage { rss_bytes: book.seen.rss_bytes.max(peak), ..book.seen };
            usage.merge(&StepUsage::of_task(probe.rank, &seen, book.mean_khz()));
        }
        usage.spreads[Metric::Rss as usize].total = resident;
        let leaders = self.watch.probes.iter().zip(&self.latest).filter_map(|(probe, latest)| {
            // Without a cgroup, the probe's process is the shepherd above the task.
            Some((probe.rank, probe.pid.filter(|_| probe.cgroup.is_some()).or(latest.as_ref()?.pids.first().copied())?))
        });
        Sampled {
            usage,
            leaders: leaders.collect(),
            pids: self.latest.iter().flatten().flat_map(|sample| &sample.pids).copied().collect(),
        }
    }

    /// Writes each task's closing row from the kernel's final figures.
    pub fn finish(&mut self, remains: &Remains) -> (StepUsage, Vec<HistoryPoint>) {
        let (started, ended) = (self.watch.started, remains.at.unwrap_or_default().max(self.looked));
        let rounded_up = |time: Time| time.since(started).as_secs_f64().ceil().max(1.0) as u64;
        self.sample_gpus(ended);
        self.add_gpu_rows(rounded_up(ended));
        for (((exited, usage), book), rows) in remains.tasks.iter().zip(&mut self.books.tasks).zip(&mut self.task_rows)
        {
            let khz = book.mean_khz();
            book.note(usage, || khz);
            book.seen.system_us = usage.system_us;
            // Nothing is resident any more; but a task with no other row would seem to have had nothing.
            let sizes = if book.last_row.is_none() { book.seen } else { TaskUsage::default() };
            rows.push(book.row(started, rounded_up(*exited).max(book.last_row.unwrap_or(0)), &sizes));
        }
        self.count_energy();
        let series: Vec<Series> = self.books.sources.keys().copied().collect();
        series.into_iter().for_each(|series| self.add_source_row(series, ended, rounded_up(ended)));
        self.write_rows();
        self.close_profile();

        // A peak that fell between the samples has no time of its own, and is put at the end.
        let usage = self.usage(TaskBook::totals);
        let peak = Some(usage.spread(Metric::Rss).max.0)
            .filter(|peak| self.books.history.points.iter().all(|point| point.peak_rss_bytes < *peak));
        self.books.history.add(ended, self.summed(peak.unwrap_or(0)), self.books.gpus.unreported);
        (usage, std::mem::take(&mut self.books.history.points))
    }
}
