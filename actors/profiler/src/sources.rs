//! Counters of the whole node: energy, network and disks.

use std::{fs, path::PathBuf, sync::LazyLock};

use muster_host::processes::read_small;
use muster_schemas::{step::Series, text::size::MIB};

use crate::sample;

/// As many as the source has: one for each package, or the four of a table's columns.
pub type Counters = Vec<u64>;

const SECTOR_BYTES: u64 = 512;

fn number(path: PathBuf) -> Option<u64> {
    read_small(path)?.trim().parse().ok()
}

fn entries(directory: impl AsRef<std::path::Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The processor packages whose energy can be read, each with the count at which it wraps.
static PACKAGES: LazyLock<Vec<(PathBuf, u64)>> = LazyLock::new(|| {
    let is_package = |zone: &PathBuf| {
        let is_rapl = zone.file_name().is_some_and(|name| name.to_string_lossy().starts_with("intel-rapl:"));
        is_rapl && read_small(zone.join("name")).is_some_and(|name| name.starts_with("package"))
    };
    let readable = |zone: PathBuf| {
        number(zone.join("energy_uj")).and(Some((zone.join("energy_uj"), number(zone.join("max_energy_range_uj"))?)))
    };
    entries("/sys/class/powercap").filter(is_package).filter_map(readable).collect()
});

/// Hardware only: a virtual device counts again what passes through a real one.
fn devices(class: &str) -> impl Iterator<Item = PathBuf> {
    entries(class).filter(|device| device.join("device").exists())
}

/// Nothing, if the node has no such source.
pub fn read(series: Series) -> Option<Counters> {
    let add = |sum: Counters, more: Counters| sum.iter().zip(more).map(|(sum, more)| sum + more).collect();
    match series {
        Series::Task | Series::Gpu => None,
        Series::Energy if PACKAGES.is_empty() => None,
        Series::Energy => PACKAGES.iter().map(|(counter, _)| number(counter.clone())).collect(),
        Series::Network => {
            let counters = |device: PathBuf| {
                ["rx_packets", "tx_packets", "rx_bytes", "tx_bytes"]
                    .iter()
                    .map(|name| number(device.join("statistics").join(name)))
                    .collect()
            };
            devices("/sys/class/net").filter_map(counters).reduce(add)
        }
        Series::Filesystem => {
            let counters = |disk: PathBuf| {
                let fields: Vec<u64> =
                    read_small(disk.join("stat"))?.split_whitespace().filter_map(|field| field.parse().ok()).collect();
                let &[reads, _, read, _, writes, _, written] = fields.first_chunk()?;
                Some(vec![reads, read * SECTOR_BYTES, writes, written * SECTOR_BYTES])
            };
            devices("/sys/block").filter_map(counters).reduce(add)
        }
    }
}

pub fn microjoules(before: &[u64], now: &[u64]) -> u64 {
    let used = |((before, now), (_, range)): ((&u64, &u64), &(PathBuf, u64))| {
        if now >= before { now - before } else { range - before + now }
    };
    before.iter().zip(now).zip(PACKAGES.iter()).map(used).sum()
}

pub fn megabytes(bytes: u64) -> u64 {
    (bytes as f64 / MIB as f64).to_bits()
}

/// The columns after the two times, for an interval of so many seconds.
pub fn columns(series: Series, before: &[u64], now: &[u64], seconds: f64) -> Vec<u64> {
    let moved = |index: usize| now[index].saturating_sub(before[index]);
    match series {
        Series::Task | Series::Gpu => Vec::new(),
        Series::Energy => {
            vec![(microjoules(before, now) as f64 / 1e6 / seconds) as u64, sample::clock_column(sample::clock_khz(0))]
        }
        Series::Network => vec![moved(0), moved(1), megabytes(moved(2)), megabytes(moved(3))],
        Series::Filesystem => vec![moved(0), megabytes(moved(1)), moved(2), megabytes(moved(3))],
    }
}
