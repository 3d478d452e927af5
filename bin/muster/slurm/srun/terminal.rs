//! The user's terminal, for `--pty`.

use std::{io::stdin, sync::Mutex};

use anyhow::Result;
use muster_schemas::step::WindowSize;
use nix::{
    libc,
    sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr},
};

static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

/// Nothing, if standard input is no terminal.
pub fn size() -> Option<WindowSize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request fills in one `winsize`.
    (unsafe { libc::ioctl(0, libc::TIOCGWINSZ, &mut size) } == 0)
        .then_some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

/// While this lives, every key goes to the task's terminal, Ctrl-C and Ctrl-Z included.
pub struct RawMode;

impl RawMode {
    pub fn enter() -> Result<Self> {
        let settings = tcgetattr(stdin())?;
        SAVED.lock().into_iter().for_each(|mut saved| *saved = Some(settings.clone()));
        take_back().map(|()| Self)
    }
}

fn set(change: fn(&mut Termios)) -> nix::Result<()> {
    let saved = SAVED.lock().ok().and_then(|saved| saved.clone());
    saved.into_iter().try_for_each(|mut settings| {
        change(&mut settings);
        tcsetattr(stdin(), SetArg::TCSADRAIN, &settings)
    })
}

/// Puts the terminal as it was, for as long as this process is stopped.
pub fn lend() {
    let _ = set(|_| {});
}

pub fn take_back() -> Result<()> {
    Ok(set(cfmakeraw)?)
}

pub fn restore() {
    lend();
    SAVED.lock().into_iter().for_each(|mut saved| *saved = None);
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}
