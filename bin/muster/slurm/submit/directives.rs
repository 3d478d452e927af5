//! A batch script as people save it, and the `#SBATCH` lines in it.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use muster_schemas::{limits, text::without_bom};

const MARK: &str = "#SBATCH";

/// The script as it will run. If its `#!` line ends in CRLF, so were all its lines saved, and they
/// lose the CR; otherwise no byte after a byte order mark changes.
pub fn clean(saved: &[u8]) -> Result<Vec<u8>> {
    ensure!(
        saved.len() <= limits::SCRIPT_BYTES,
        "the script is larger than the limit of {} bytes",
        limits::SCRIPT_BYTES
    );
    let script = without_bom(saved);
    ensure!(!script.trim_ascii().is_empty(), "Batch script is empty!");
    ensure!(
        !script.starts_with(b"\xff\xfe") && !script.starts_with(b"\xfe\xff"),
        "the script is saved as UTF-16: save it as UTF-8"
    );
    ensure!(
        script.starts_with(b"#!"),
        "This does not look like a batch script.  The first\nline must start with #! followed by the path to an interpreter.\nFor instance: #!/bin/sh"
    );
    let lines = || script.split_inclusive(|byte| *byte == b'\n');
    match lines().next().unwrap_or_default() {
        [.., b'\r', b'\n'] => Ok(lines()
            .flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |text| [text, b"\n"]))
            .flatten()
            .copied()
            .collect()),
        first if first.contains(&b'\r') => {
            bail!("the script's lines end in a bare CR: save it with LF or CRLF line ends")
        }
        _ => Ok(script.into()),
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Directives {
    /// Those of each component.
    pub words: Vec<Vec<OsString>>,
    pub warnings: Vec<String>,
    /// The other comments before the first command, with their numbers.
    comments: Vec<(usize, String)>,
}

impl Directives {
    /// What the `#PBS` and `#BSUB` lines ask for. What has no counterpart gets a warning.
    pub fn foreign(&mut self) -> Result<Vec<OsString>> {
        let mut words = Vec::new();
        for (number, read) in
            self.comments.iter().filter_map(|(number, line)| Some((number, super::foreign::translate(line)?)))
        {
            let read = read.with_context(|| format!("line {number} of the script (--ignore-pbs passes over it)"))?;
            self.warnings.extend(
                read.ignored
                    .iter()
                    .map(|word| format!("line {number} of the script: {word} is ignored; qsub reads it")),
            );
            words.extend(read.options.into_iter().map(OsString::from));
        }
        Ok(words)
    }
}

pub fn read(script: &[u8]) -> Result<Directives> {
    let mut directives = Directives { words: vec![Vec::new()], ..Directives::default() };
    let (mut has_begun, mut has_warned) = (false, false);
    for (line, number) in String::from_utf8_lossy(script).lines().zip(1..) {
        let rest = line
            .strip_prefix(MARK)
            .filter(|rest| rest.is_empty() || rest.starts_with(|c: char| c.is_whitespace() || c == '-'));
        match rest {
            Some(rest) if !has_begun => {
                check_typography(rest).with_context(|| format!("line {number} of the script"))?;
                let words = shlex::split(rest)
                    .with_context(|| format!("line {number} of the script has an unmatched quotation mark"))?;
                if words.iter().any(|word| word.contains('$') || word.starts_with('~') || word.contains("=~")) {
                    directives
                        .warnings
                        .push(format!("line {number} of the script: $ and ~ are not expanded in {MARK} lines"));
                }
                match (&words[..], directives.words.last_mut()) {
                    ([word], _) if ["hetjob", "packjob"].contains(&&*word.to_lowercase()) => {
                        directives.words.push(Vec::new())
                    }
                    (_, component) => {
                        component.into_iter().for_each(|own| own.extend(words.iter().map(OsString::from)))
                    }
                }
            }
            Some(_) if !std::mem::replace(&mut has_warned, true) => {
                directives
                    .warnings
                    .push(format!("line {number} of the script: {MARK} lines after the first command are ignored"));
            }
            None if line.starts_with('#') && !has_begun => directives.comments.push((number, line.into())),
            _ => has_begun |= !line.trim().is_empty() && !line.trim_start().starts_with('#'),
        }
    }
    Ok(directives)
}

/// Word processors and web pages turn hyphens, quotes and spaces into look-alikes.
pub fn check_typography(options: &str) -> Result<()> {
    let options = options.split(" #").next().unwrap_or_default();
    let is_plain = |c: char| c.is_ascii();
    for word in shlex::split(options).unwrap_or_default().iter().filter(|word| !word.chars().all(is_plain)) {
        let value = word.split_once('=').map_or(&**word, |(_, value)| value);
        let name = word.split('=').next().unwrap_or_default();
        if word.trim_start_matches('-').starts_with(['–', '—', '−', '‑']) {
            bail!("\"{word}\" has a typographic dash where an option needs a plain hyphen");
        } else if value.starts_with(['“', '”', '‘', '’']) {
            bail!("\"{word}\" has a curly quotation mark where a plain one is needed");
        } else if name.contains('\u{a0}') {
            bail!("\"{word}\" has a no-break space where a plain one is needed");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRIPT: &str =
        "#!/bin/sh\n\n# note\n#SBATCH -J 'two words' # why\n#SBATCH --time   5\n##SBATCH -N9\ntrue\n#SBATCH -N2\n";

    #[test]
    fn directives_end_at_the_first_command() {
        let directives = read(SCRIPT.as_bytes()).unwrap();
        assert_eq!(directives.words, [["-J", "two words", "--time", "5"]]);
        assert!(matches!(&directives.warnings[..], [warning] if warning.contains("line 8")));
    }

    #[test]
    fn a_script_from_windows_is_the_clean_one() {
        let saved = format!("\u{feff}{}", SCRIPT.replace('\n', "\r\n"));
        assert_eq!(clean(saved.as_bytes()).unwrap(), SCRIPT.as_bytes());
        let with_payload = b"#!/bin/sh\nexit\n\r\n\0";
        assert_eq!(clean(with_payload).unwrap(), with_payload);
    }

    #[test]
    fn look_alikes_are_named() {
        for (line, named) in [("–J x", "dash"), ("--job-name=“x”", "curly"), ("-t\u{a0}5", "no-break")] {
            let problem = read(format!("#!/bin/sh\n#SBATCH {line}\n").as_bytes()).unwrap_err();
            assert!(format!("{problem:#}").contains(named), "{problem:#}");
        }
        assert!(read("#!/bin/sh\n#SBATCH -J 'l’été – 2' # “fine”\n".as_bytes()).is_ok());
    }
}
