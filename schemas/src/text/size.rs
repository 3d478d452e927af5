//! Sizes in powers of 1024.

use super::{Invalid, digits};
use crate::limits;

pub const UNITS: [&str; 6] = ["", "K", "M", "G", "T", "P"];
pub const MIB: u64 = 1 << 20;

/// `N[K|M|G|T]`, with an optional `B` or `iB`, in any case. Megabytes are the default.
pub fn parse_megabytes(text: &str) -> Result<u64, Invalid> {
    let parse = || {
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let number: u64 = digits(number)?;
        match unit.to_ascii_lowercase().as_str() {
            "k" | "kb" | "kib" => Some(number.div_ceil(1024)),
            "" | "m" | "mb" | "mib" => Some(number),
            "g" | "gb" | "gib" => number.checked_mul(1 << 10),
            "t" | "tb" | "tib" => number.checked_mul(1 << 20),
            _ => None,
        }
    };
    parse().filter(|size| *size <= limits::AMOUNT).ok_or_else(|| Invalid::new("size", text))
}

fn with_unit(value: f64, unit: usize) -> String {
    let decimals = if value.fract() == 0.0 { 0 } else { 2 };
    format!("{value:.decimals$}{}", UNITS[unit])
}

/// The largest unit that leaves a whole number or a half: `1000M`, `62.50G`.
pub fn exact(bytes: u64) -> String {
    let (mut value, mut unit) = (bytes as f64, 0);
    while value >= 1024.0 && value % 512.0 == 0.0 && unit + 1 < UNITS.len() {
        value /= 1024.0;
        unit += 1;
    }
    with_unit(value, unit)
}

pub fn megabytes(megabytes: u64) -> String {
    exact(megabytes.saturating_mul(MIB))
}

/// In the unit at this index of [`UNITS`].
pub fn in_unit(bytes: u64, unit: usize) -> String {
    match bytes {
        0 => "0".into(),
        _ => with_unit(bytes as f64 / (1u64 << (10 * unit)) as f64, unit),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_in_any_case() {
        for (text, size) in [("100", 100), ("1GB", 1024), ("2g", 2048), ("1k", 1), ("1T", 1 << 20)] {
            assert_eq!(parse_megabytes(text), Ok(size), "{text}");
        }
        for text in ["", "G", "1x", "1.5G", "-1", "99999999999999999999", "999999999999T"] {
            assert!(parse_megabytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_as_slurm_prints_them() {
        assert_eq!([megabytes(1000), megabytes(1024), megabytes(64_000)], ["1000M", "1G", "62.50G"]);
        assert_eq!([exact(0), exact(6977), exact(115_224_576)], ["0", "6977", "112524K"]);
        assert_eq!(in_unit(13_939_147, 2), "13.29M");
    }
}
