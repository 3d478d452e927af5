//! A bar for work that takes long. It shows only on a terminal.

use indicatif::{ProgressBar, ProgressFinish};

pub fn bar(steps: usize) -> ProgressBar {
    ProgressBar::new(steps as u64).with_finish(ProgressFinish::AndClear)
}
