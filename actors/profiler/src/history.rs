//! The short history that every step leaves in accounting, profiled or not.

use muster_schemas::{
    time::Time,
    usage::{HistoryPoint, TaskUsage},
};
use serde::{Deserialize, Serialize};

const MAX_POINTS: usize = 64;
/// Over a shorter time, the kernel's CPU count is too coarse to give a rate.
const SHORTEST_SECONDS: f64 = 0.05;

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    started: Time,
    pub points: Vec<HistoryPoint>,
    /// The counters at the last point.
    counted: TaskUsage,
}

impl History {
    pub fn new(started: Time) -> Self {
        Self { started, ..Self::default() }
    }

    fn start_of(&self, point: usize) -> Time {
        point.checked_sub(1).map_or(self.started, |before| self.points[before].until)
    }

    /// `total` has the counters of all tasks so far, and their memory now. `gpus` has the interval's GPU figures.
    pub fn add(&mut self, until: Time, total: TaskUsage, gpus: HistoryPoint) {
        let seconds = until.since(self.start_of(self.points.len())).as_secs_f64();
        let cpu_us = total.cpu_us.saturating_sub(self.counted.cpu_us);
        self.points.push(HistoryPoint {
            until,
            cpu_us,
            peak_cpus: (cpu_us as f64 / 1e6 / seconds.max(SHORTEST_SECONDS)) as f32,
            peak_rss_bytes: total.rss_bytes,
            read_bytes: total.read_bytes.saturating_sub(self.counted.read_bytes),
            written_bytes: total.written_bytes.saturating_sub(self.counted.written_bytes),
            ..gpus
        });
        self.counted.raise_to(&total);
        if self.points.len() > MAX_POINTS {
            self.thin();
        }
    }

    /// Joins the two neighbours that cover the least time. Sums and peaks survive.
    fn thin(&mut self) {
        let second = (1..self.points.len())
            .min_by_key(|second| self.points[*second].until.since(self.start_of(second - 1)))
            .unwrap_or(1);
        let first = self.points.remove(second - 1);
        let joined = &mut self.points[second - 1];
        joined.cpu_us += first.cpu_us;
        joined.read_bytes += first.read_bytes;
        joined.written_bytes += first.written_bytes;
        joined.gpu_us += first.gpu_us;
        joined.gpu_millijoules += first.gpu_millijoules;
        joined.peak_gpu_bytes = joined.peak_gpu_bytes.max(first.peak_gpu_bytes);
        joined.peak_gpu_mhz = joined.peak_gpu_mhz.max(first.peak_gpu_mhz);
        joined.peak_cpus = joined.peak_cpus.max(first.peak_cpus);
        joined.peak_rss_bytes = joined.peak_rss_bytes.max(first.peak_rss_bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_sums_peaks_and_an_even_grain() {
        let mut history = History::new(Time::default());
        for second in 1..=10_000 {
            let rss_bytes = if second == 1234 { 999 } else { 1 };
            history.add(
                Time::from_seconds(second as i64),
                TaskUsage { cpu_us: second * 7, rss_bytes, ..TaskUsage::default() },
                HistoryPoint::default(),
            );
        }
        let points = &history.points;
        assert_eq!(points.len(), MAX_POINTS);
        assert_eq!(points.iter().map(|point| point.cpu_us).sum::<u64>(), 70_000);
        let peak = points.iter().find(|point| point.peak_rss_bytes == 999).unwrap();
        assert!((1234..1234 + 400).contains(&peak.until.seconds()));
    }
}
