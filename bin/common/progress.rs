//! A bar for work that takes long. It shows only on a terminal.

use indicatif::{ProgressBar, ProgressFinish};

pub fn bar(steps: usize) -> ProgressBar {
    ProgressBar::new(steps as u64).with_finish(ProgressFinish::AndClear)
}

/// For work whose length is not known. It turns when it is ticked.
pub fn spinner(doing: &'static str) -> ProgressBar {
    ProgressBar::new_spinner().with_message(doing).with_finish(ProgressFinish::AndClear)
}
