//! `--gpu-bind`: which of a step's GPUs on a node each task sees.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{
    limits,
    quota::GPU,
    text::{Invalid, digits},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Rule {
    None,
    Closest,
    /// For each task in turn, a bit for each of the step's GPUs; and how many tasks in a row get that.
    Masks(Vec<(u64, u32)>),
    GpusPerTask(u32),
    TasksPerGpu(u32),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuBinding {
    pub text: String,
    pub is_verbose: bool,
    rule: Rule,
}

impl std::str::FromStr for GpuBinding {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let rest = text.strip_prefix("verbose,");
        let (word, list) = rest.unwrap_or(text).split_once(':').unwrap_or((rest.unwrap_or(text), ""));
        let count = |text| digits::<u32>(text).filter(|count| (1..=limits::TASKS).contains(count));
        let masks = |mask: fn(&str) -> Option<u64>| {
            let item = |item| {
                let (value, times) = str::split_once(item, '*').unwrap_or((item, "1"));
                mask(value).filter(|mask| *mask > 0).zip(count(times))
            };
            list.split(',').map(item).collect::<Option<_>>().map(Rule::Masks)
        };
        let rule = match (word, list) {
            ("none" | "verbose", "") => Some(Rule::None),
            ("closest", "") => Some(Rule::Closest),
            ("map" | "map_gpu", _) => masks(|index| 1u64.checked_shl(digits(index)?)),
            ("mask" | "mask_gpu", _) => masks(|mask| u64::from_str_radix(mask.trim_start_matches("0x"), 16).ok()),
            ("per_task", _) => count(list).map(Rule::GpusPerTask),
            ("single", _) => count(list).map(Rule::TasksPerGpu),
            _ => None,
        };
        let rule = rule.ok_or_else(|| Invalid::new("GPU binding", text))?;
        Ok(Self { text: text.into(), is_verbose: rest.is_some() || word == "verbose", rule })
    }
}

impl GpuBinding {
    pub fn tres_text(&self) -> String {
        format!("{GPU}:{}", self.text)
    }

    /// For each task, places among the `gpus` of the step. `is_near` says whether a task's CPUs are a GPU's neighbours.
    /// A task may be mapped to none of them.
    pub fn deal(&self, tasks: usize, gpus: usize, is_near: impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
        let (mut users, mut masks) = (vec![0; gpus], None);
        let of_task = |task| {
            let mut least_used = |count, tasks_each| {
                let order = |gpu: &usize| (users[*gpu] / tasks_each, !is_near(task, *gpu), *gpu);
                let chosen = (0..gpus).k_smallest_by_key(count, order).sorted().collect_vec();
                chosen.iter().for_each(|gpu| users[*gpu] += 1);
                chosen
            };
            match &self.rule {
                Rule::Closest if (0..gpus).any(|gpu| is_near(task, gpu)) => {
                    (0..gpus).filter(|gpu| is_near(task, *gpu)).collect()
                }
                Rule::None | Rule::Closest => (0..gpus).collect(),
                Rule::Masks(list) => {
                    let in_turn =
                        || list.iter().cycle().flat_map(|(mask, times)| std::iter::repeat_n(*mask, *times as usize));
                    let mask = masks.get_or_insert_with(in_turn).next().unwrap_or(0);
                    (0..gpus.min(64)).filter(|gpu| mask >> gpu & 1 == 1).collect()
                }
                Rule::GpusPerTask(count) => least_used(*count as usize, 1),
                Rule::TasksPerGpu(count) => least_used(1, (*count).max(1)),
            }
        };
        (0..tasks).map(of_task).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dealt(text: &str, is_near: fn(usize, usize) -> bool) -> String {
        let all = text.parse::<GpuBinding>().unwrap().deal(4, 4, is_near);
        all.iter().map(|gpus| gpus.iter().join("")).join(" ")
    }

    #[test]
    fn each_rule_deals_the_gpus() {
        for (text, expected) in [
            ("none", "0123 0123 0123 0123"),
            ("verbose,map_gpu:3*2,0", "3 3 0 3"),
            ("mask_gpu:0x3,c", "01 23 01 23"),
            ("per_task:2", "01 23 01 23"),
            ("single:2", "0 0 1 1"),
        ] {
            assert_eq!(dealt(text, |_, _| false), expected, "{text}");
        }
        let crossed = |task, gpu| task / 2 != gpu / 2;
        assert_eq!(dealt("closest", crossed), "23 23 01 01");
        assert_eq!(dealt("per_task:1", crossed), "2 3 0 1");
        assert_eq!(dealt("map_gpu:4,1", crossed), " 1  1");
        assert!(
            ["v,none", "map_gpu:", "single:0", "mask_gpu:0", "closest:1"]
                .iter()
                .all(|text| text.parse::<GpuBinding>().is_err())
        );
    }
}
