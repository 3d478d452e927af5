//! `--gpu-freq` and `GpuFreqDef`.

use serde::{Deserialize, Serialize};

use crate::text::{Invalid, digits};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Level {
    Low,
    Medium,
    NextToHigh,
    High,
    Mhz(u32),
}

impl Level {
    fn parse(text: &str) -> Option<Self> {
        Some(match text {
            "low" => Self::Low,
            "medium" => Self::Medium,
            "highm1" => Self::NextToHigh,
            "high" => Self::High,
            _ => Self::Mhz(digits(text).filter(|mhz| *mhz > 0)?),
        })
    }

    /// A number is rounded up to one that is supported, or else down to the highest.
    pub fn choose(self, mut supported: Vec<u32>) -> Option<u32> {
        supported.sort_unstable_by(|left, right| right.cmp(left));
        supported.dedup();
        let last = supported.len().checked_sub(1)?;
        let place = match self {
            Self::Low => last,
            Self::Medium => last / 2,
            Self::NextToHigh => last.min(1),
            Self::High => 0,
            Self::Mhz(asked) => supported.iter().rposition(|mhz| *mhz >= asked).unwrap_or(0),
        };
        Some(supported[place])
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Frequency {
    pub text: String,
    pub graphics: Option<Level>,
    pub memory: Option<Level>,
    pub is_verbose: bool,
}

impl std::str::FromStr for Frequency {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut frequency = Self { text: text.into(), ..Self::default() };
        let level = |word| Level::parse(word).map(Some).ok_or_else(|| Invalid::new("GPU frequency", text));
        for item in text.split(',') {
            match item.split_once('=') {
                None if item == "verbose" => frequency.is_verbose = true,
                Some(("memory", word)) => frequency.memory = level(word)?,
                Some(("graphics", word)) => frequency.graphics = level(word)?,
                _ => frequency.graphics = level(item)?,
            }
        }
        Ok(frequency)
    }
}

impl Frequency {
    pub fn sets_any(&self) -> bool {
        self.graphics.or(self.memory).is_some()
    }

    pub fn or(self, default: Self) -> Self {
        Self {
            graphics: self.graphics.or(default.graphics),
            memory: self.memory.or(default.memory),
            is_verbose: self.is_verbose || default.is_verbose,
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_and_numbers_become_supported_clocks() {
        let chosen =
            |text: &str| text.parse::<Frequency>().unwrap().graphics.unwrap().choose(vec![300, 900, 600, 1200]);
        let all = ["low", "medium", "highm1", "high", "1", "601", "900", "verbose,9999,memory=low"].map(chosen);
        assert_eq!(all, [300, 900, 900, 1200, 300, 900, 900, 1200].map(Some));
        assert_eq!((Level::NextToHigh.choose(vec![5]), Level::Low.choose(Vec::new())), (Some(5), None));
        assert!(
            ["", "LOW", "0", "-5", "1.5", "memory=", "memory", "low,", "core=low"]
                .iter()
                .all(|text| text.parse::<Frequency>().is_err())
        );
    }
}
