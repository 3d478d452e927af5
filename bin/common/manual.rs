//! Man pages and shell completion, from the same descriptions that parse the options.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use clap_complete::{Generator, Shell};

/// As a command's first argument, and followed by a prefix and the command's summary, it has the command write its own.
pub const REQUEST: &str = "--write-manual";

fn save(prefix: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let path = prefix.join("share").join(name);
    let saved = path.parent().into_iter().try_for_each(fs::create_dir_all).and_then(|()| fs::write(&path, bytes));
    saved.with_context(|| format!("cannot write {}", path.display()))
}

fn write_pages(command: &clap::Command, prefix: &Path) -> Result<()> {
    let page =
        clap_mangen::Man::new(command.clone()).manual("Muster").source(concat!("Muster ", env!("CARGO_PKG_VERSION")));
    let mut text = Vec::new();
    page.render(&mut text)?;
    save(prefix, &format!("man/man1/{}", page.get_filename()), &text)?;
    command.get_subcommands().try_for_each(|verb| write_pages(verb, prefix))
}

/// Into the places beneath `prefix` where `man`, bash and zsh look.
pub fn write(command: clap::Command, prefix: &Path) -> Result<()> {
    let name = command.get_name().to_owned();
    let mut command = command.bin_name(&name).disable_help_subcommand(true);
    command.build();
    for (shell, file) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
    ] {
        let mut script = Vec::new();
        shell.try_generate(&command, &mut script)?;
        save(prefix, &file, &script)?;
    }
    write_pages(&command, prefix)
}
