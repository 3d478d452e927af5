//! The `#PBS` and `#BSUB` lines of a script given to `sbatch`, in `sbatch`'s own words.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use muster_schemas::{pbs, text::digits};

/// `sbatch`'s options for one line, and the words that have none.
#[derive(Default)]
pub struct Translation {
    pub options: Vec<String>,
    pub ignored: Vec<String>,
}

impl Translation {
    fn set(&mut self, option: &str, value: impl std::fmt::Display) {
        self.options.push(format!("--{option}={value}"));
    }

    /// Slurm takes every chunk for a node, and the largest for all.
    fn select(&mut self, select: &str) -> Result<()> {
        let (mut nodes, mut most) = (0u32, [0; 4]);
        for (count, pairs) in pbs::chunks(select) {
            nodes = nodes.saturating_add(count.with_context(|| format!("\"{select}\" has a bad count"))?);
            for (name, value) in pairs {
                let amount = if name == "mem" { pbs::parse_size(value) } else { digits(value) };
                match ["ncpus", "mpiprocs", "mem", pbs::GPUS].iter().position(|known| *known == name) {
                    Some(place) => {
                        most[place] = amount.with_context(|| format!("{name}={value} is no amount"))?.max(most[place])
                    }
                    None => self.ignored.push(format!("{name}={value}")),
                }
            }
        }
        let [cpus, tasks, megabytes, gpus] = most;
        self.set("nodes", nodes);
        let each = cpus.checked_div(tasks).filter(|each| *each > 1).unwrap_or(0);
        let counts = [
            ("mincpus", cpus),
            ("ntasks-per-node", tasks),
            ("cpus-per-task", each),
            ("mem", megabytes),
            ("gpus-per-node", gpus),
        ];
        counts.into_iter().filter(|(_, count)| *count > 0).for_each(|(option, count)| self.set(option, count));
        Ok(())
    }

    fn resource(&mut self, item: &str) -> Result<()> {
        let (name, value) = item.split_once('=').unwrap_or((item, ""));
        let size = || pbs::parse_size(value).with_context(|| format!("{item} is no size"));
        match name {
            "select" => self.select(value)?,
            "nodes" => self.select(&pbs::from_nodes(value))?,
            "walltime" | "cput" | "pcput" => self.set(
                "time",
                format_args!("0:{}", pbs::parse_duration(value).with_context(|| format!("{item} is no time"))?),
            ),
            "mem" => self.set("mem", size()?),
            "pmem" => self.set("mem-per-cpu", size()?),
            "file" => self.set("tmp", size()?),
            "ncpus" => self.set("mincpus", value),
            "mpiprocs" | "mppnppn" => self.set("ntasks-per-node", value),
            "procs" | "mppwidth" => self.set("ntasks", value),
            "mppdepth" => self.set("cpus-per-task", value),
            "mppnodes" => self.set("nodelist", value),
            "ngpus" | "naccelerators" => self.set("gpus-per-node", value),
            "nice" => self.set("nice", value),
            _ => self.ignored.push(item.into()),
        }
        Ok(())
    }

    fn pbs(&mut self, letter: &str, value: &str) -> Result<()> {
        let occasion =
            |letter| [('a', "FAIL"), ('b', "BEGIN"), ('e', "END")].into_iter().find(|(known, _)| *known == letter);
        match (letter, value.split_once('=')) {
            ("l", _) => value.split(',').try_for_each(|item| self.resource(item))?,
            ("h", _) => self.options.push("--hold".into()),
            ("V", _) => self.set("export", "ALL"),
            ("v", _) => self.set("export", format_args!("ALL,{value}")),
            ("m", _) => self.set(
                "mail-type",
                value.chars().filter_map(occasion).map(|(_, word)| word).pad_using(1, |_| "NONE").join(","),
            ),
            ("r", _) => self
                .options
                .push(if pbs::parse_boolean(value) == Some(true) { "--requeue" } else { "--no-requeue" }.into()),
            ("W", Some(("depend", jobs))) => self.set("dependency", jobs),
            // Without -e, both streams go to one file anyway.
            ("j", _) => {}
            _ => {
                let same = "A:account a:begin e:error J:array t:array M:mail-user N:job-name o:output p:nice q:partition P:wckey d:chdir";
                self.rename(same, letter, value)
            }
        }
        Ok(())
    }

    fn lsf(&mut self, letter: &str, value: &str) {
        match letter {
            "x" => self.options.push("--exclusive".into()),
            "m" => self.set("nodelist", value.split_whitespace().join(",")),
            "n" => self.set("ntasks", value.rsplit(',').next().unwrap_or(value)),
            "W" => self.set("time", if value.contains(':') { format!("{value}:00") } else { value.into() }),
            _ => self.rename("cwd:chdir e:error J:job-name M:mem-per-cpu o:output q:partition", letter, value),
        }
    }

    fn rename(&mut self, pairs: &str, letter: &str, value: &str) {
        match pairs.split(' ').find_map(|pair| pair.strip_prefix(letter)?.strip_prefix(':')) {
            Some(option) => self.set(option, value),
            None => self.ignored.push(format!("-{letter} {value}").trim_end().into()),
        }
    }
}

/// Nothing, if it is no such line.
pub fn translate(line: &str) -> Option<Result<Translation>> {
    let (mark, rest) = line.split_once([' ', '\t']).filter(|(mark, _)| ["#PBS", "#BSUB"].contains(mark))?;
    let read = || {
        let (mut all, mut words) =
            (Translation::default(), shlex::split(rest).context("a quotation mark is not closed")?.into_iter());
        while let Some(word) = words.next() {
            let option = word.strip_prefix('-').filter(|option| option.starts_with(|c: char| c.is_ascii_alphabetic()));
            let option = option.with_context(|| format!("\"{word}\" is no option"))?;
            let (letter, joined) = option.split_at(if mark == "#PBS" { 1 } else { option.len() });
            let is_flag = if mark == "#PBS" {
                "hVIzXf".contains(letter)
            } else {
                ["x", "B", "N", "H", "I", "K", "r"].contains(&letter)
            };
            let value = if is_flag || !joined.is_empty() { joined.into() } else { words.next().unwrap_or_default() };
            ensure!(is_flag || !value.is_empty(), "{word} needs a value");
            if mark == "#PBS" { all.pbs(letter, &value)? } else { all.lsf(letter, &value) }
        }
        Ok(all)
    };
    Some(read())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_become_options() {
        for (line, options, ignored) in [
            (
                "#PBS -l nodes=2:ppn=3,walltime=1:00:00 -Nfoo",
                "--nodes=2 --mincpus=3 --ntasks-per-node=3 --time=0:3600 --job-name=foo",
                "",
            ),
            (
                "#PBS -l select=2:ncpus=4:mpiprocs=2:mem=1gb:kind=x -k oe",
                "--nodes=2 --mincpus=4 --ntasks-per-node=2 --cpus-per-task=2 --mem=1024",
                "kind=x,-k oe",
            ),
            ("#PBS -m abe -h # held", "--mail-type=FAIL,BEGIN,END --hold", ""),
            ("#BSUB -n 2,8 -W 1:30 -x -cwd /a", "--ntasks=8 --time=1:30:00 --exclusive --chdir=/a", ""),
        ] {
            let read = translate(line).unwrap().unwrap();
            assert_eq!((&*read.options.join(" "), &*read.ignored.join(",")), (options, ignored));
        }
        assert!(
            ["#PBS -l walltime=soon", "#PBS -N", "#PBS é", "#PBS -é"]
                .iter()
                .all(|line| translate(line).unwrap().is_err())
        );
        assert!(translate("#PBSX -N a").is_none());
    }
}
