//! Signals by name and by number.

use std::ffi::CStr;

use anyhow::{Result, anyhow};
use nix::{libc, sys::signal::Signal};

/// `USR1`, `sigusr1` or `10`.
pub fn parse(text: &str) -> Result<i32> {
    let upper = text.to_ascii_uppercase();
    let named = format!("SIG{}", upper.strip_prefix("SIG").unwrap_or(&upper))
        .parse::<Signal>()
        .ok()
        .map(|signal| signal as i32);
    named
        .or(text.parse().ok().filter(|number| (1..=libc::SIGRTMAX()).contains(number)))
        .ok_or_else(|| anyhow!("Unknown job signal: {text}"))
}

/// `Segmentation fault`
pub fn describe(signal: i32) -> String {
    // SAFETY: glibc always returns a string, which lasts until this thread's next call.
    unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy().into_owned()
}
