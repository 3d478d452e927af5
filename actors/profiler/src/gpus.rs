//! The books of a part's GPUs. One that its job has alone is measured as a device, and a shared one by process.

use muster_host::gpus::{self, Holders, ProcessUse};
use muster_schemas::{
    ids::Name,
    local::{HeldGpu, Watch},
    text::size::MIB,
    time::Time,
    usage::{GpuUsage, HistoryPoint},
};
use serde::{Deserialize, Serialize};

use crate::layout::Row;

#[derive(Default, Serialize, Deserialize)]
struct GpuBook {
    total: GpuUsage,
    since_row: GpuUsage,
    /// The device's energy counter at the last sample.
    counter: Option<u64>,
    /// Of its memory and graphics, when a task was last there. After that they are reset.
    clocks_mhz: Option<[u32; 2]>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct GpuBooks {
    all: Vec<GpuBook>,
    sampled: Time,
    rowed: Time,
    /// What the history has yet to hear of.
    pub unreported: HistoryPoint,
}

impl GpuBook {
    /// Adds what each task has of it to `tasks`, and returns the interval's figures.
    fn sample(
        &mut self,
        held: &HeldGpu,
        is_shared: bool,
        (since, now): (Time, Time),
        pids: &[&[i32]],
        tasks: &mut [ProcessUse],
    ) -> Option<GpuUsage> {
        let gpu = gpus::find(&held.uuid)?;
        let (reading, us) = (gpu.read(), now.since(since).as_micros() as f64);
        self.clocks_mhz.take_if(|_| pids.iter().any(|own| !own.is_empty()));
        let [memory_mhz, graphics_mhz] = *self.clocks_mhz.get_or_insert_with(|| gpu.clocks_mhz());
        let (whole, mut own) = (f64::from(reading.percent.unwrap_or(0)), ProcessUse::default());
        if is_shared {
            let processes = gpu.processes(since);
            for (task, pid) in pids.iter().enumerate().flat_map(|(task, pids)| pids.iter().map(move |pid| (task, pid)))
            {
                let used = processes.get(pid).copied().unwrap_or_default();
                [&mut tasks[task], &mut own].into_iter().for_each(|sum| add(sum, used, 1));
            }
        } else {
            own = ProcessUse { percent: whole, bytes: reading.used_bytes };
            held.tasks.iter().for_each(|task| add(&mut tasks[*task], own, held.tasks.len()));
        }
        let before = std::mem::replace(&mut self.counter, reading.millijoules);
        let counted = reading.millijoules.zip(before).map(|(now, before)| now.saturating_sub(before) as f64);
        let millijoules = counted.or(reading.milliwatts.map(|milliwatts| f64::from(milliwatts) * us / 1e6));
        // A shared GPU's energy is divided as its work is.
        let part = if is_shared { (own.percent / whole.max(1.0)).min(1.0) } else { 1.0 };
        Some(GpuUsage {
            watched_us: reading.percent.map_or(0, |_| us as u64),
            busy_us: (us * own.percent.min(100.0) / 100.0) as u64,
            peak_bytes: own.bytes,
            size_bytes: gpu.gpu.memory_mb * MIB,
            millijoules: millijoules.map(|all| (all * part).round() as u64),
            graphics_mhz: graphics_mhz as f32,
            memory_mhz: memory_mhz as f32,
            is_shared,
            ..GpuUsage::default()
        })
    }
}

fn add(sum: &mut ProcessUse, used: ProcessUse, sharers: usize) {
    (sum.percent, sum.bytes) = (sum.percent + used.percent / sharers as f64, sum.bytes + used.bytes / sharers as u64);
}

impl GpuBooks {
    pub fn open(watch: &Watch, node: &Name) -> Self {
        let book = |held: &HeldGpu| GpuBook {
            total: GpuUsage { node: node.clone(), index: held.index, ..GpuUsage::default() },
            counter: gpus::find(&held.uuid).and_then(|gpu| gpu.read().millijoules),
            ..GpuBook::default()
        };
        Self {
            all: watch.brief.gpus.iter().map(book).collect(),
            sampled: watch.started,
            rowed: watch.started,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// `pids` are each task's. Returns each one's use, and the seconds that it stands for.
    pub fn sample(&mut self, watch: &Watch, holders: &Holders, now: Time, pids: &[&[i32]]) -> (Vec<ProcessUse>, f64) {
        let now = now.max(self.sampled);
        let (since, mut tasks, mut bytes) =
            (std::mem::replace(&mut self.sampled, now), vec![ProcessUse::default(); pids.len()], 0);
        for (book, held) in self.all.iter_mut().zip(&watch.brief.gpus) {
            let is_shared =
                held.is_in_shards || gpus::find(&held.uuid).is_some_and(|gpu| holders.is_shared(gpu, watch.key));
            let Some(interval) = book.sample(held, is_shared, (since, now), pids, &mut tasks) else { continue };
            [&mut book.total, &mut book.since_row].into_iter().for_each(|sum| sum.add(&interval, true));
            let point = &mut self.unreported;
            bytes += interval.peak_bytes;
            point.gpu_us += interval.busy_us;
            point.gpu_millijoules += interval.millijoules.unwrap_or(0);
            point.peak_gpu_bytes = point.peak_gpu_bytes.max(bytes);
            point.peak_gpu_mhz = point.peak_gpu_mhz.max(interval.graphics_mhz as u32);
        }
        (tasks, now.since(since).as_secs_f64())
    }

    /// Closes an interval: a row for each GPU, with its index.
    pub fn rows(&mut self, started: Time, elapsed: u64) -> Vec<(u32, Row)> {
        let seconds = self.sampled.since(std::mem::replace(&mut self.rowed, self.sampled)).as_secs_f64().max(1e-3);
        let row = |book: &mut GpuBook| {
            let used = std::mem::take(&mut book.since_row);
            let joules = used.millijoules.unwrap_or(0) as f64 / 1e3;
            let percent = (1e4 * used.busy_us as f64 / used.watched_us.max(1) as f64).round() / 100.0;
            let [graphics, memory] = [used.graphics_mhz, used.memory_mhz].map(|mhz| mhz.round() as u64);
            let times = [elapsed, started.seconds() as u64 + elapsed];
            let figures = [
                percent.to_bits(),
                used.peak_bytes / MIB,
                (joules / seconds).to_bits(),
                joules.to_bits(),
                graphics,
                memory,
            ];
            (book.total.index, crate::layout::row(times.into_iter().chain(figures)))
        };
        self.all.iter_mut().map(row).collect()
    }

    pub fn totals(&self) -> Vec<GpuUsage> {
        self.all.iter().map(|book| book.total.clone()).collect()
    }
}
