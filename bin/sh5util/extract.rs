//! Writes the tables of a merged file as Slurm's CSV.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use hdf5_metno::Dataset;
use muster::say;
use muster_profiler::layout::{self, Kind, Row};
use muster_schemas::{ids::StepId, step::Series, subjects::is_valid_name};

use muster::progress;

pub struct Selection<'a> {
    pub step: Option<StepId>,
    pub node: Option<&'a str>,
    pub series: Series,
    pub task: Option<u32>,
}

pub struct StepTables {
    name: String,
    pub tables: Vec<Table>,
}

pub struct Table {
    node: String,
    /// A task's rank, or the name of a node-wide series.
    name: String,
    dataset: Dataset,
}

impl Selection<'_> {
    /// In the order of the names as text, which is Slurm's.
    pub fn read(&self, path: &Path) -> Result<Vec<StepTables>> {
        let (file, series) = (hdf5_metno::File::open(path)?, layout::name(self.series));
        let mut steps = Vec::new();
        for name in file
            .group("Steps")?
            .member_names()?
            .into_iter()
            .filter(|name| self.step.is_none_or(|step| step.to_string() == *name))
        {
            let (nodes, mut tables) = (file.group(&format!("Steps/{name}/Nodes"))?, Vec::new());
            for node in nodes.member_names()?.into_iter().filter(|node| self.node.is_none_or(|wanted| wanted == node)) {
                let group = nodes.group(&node)?;
                let (parent, names) = match self.series {
                    _ if !group.link_exists(series) => continue,
                    Series::Task | Series::Gpu => {
                        group.group(series).and_then(|tasks| Ok((tasks.clone(), tasks.member_names()?)))?
                    }
                    _ => (group, vec![series.into()]),
                };
                for table in names.into_iter().filter(|table| self.task.is_none_or(|task| task.to_string() == *table)) {
                    // These go into the CSV as they are.
                    ensure!(
                        [&name, &node, &table].iter().all(|name| is_valid_name(name)),
                        "it has a step, node or task with an odd name"
                    );
                    tables.push(Table { node: node.clone(), dataset: parent.dataset(&table)?, name: table });
                }
            }
            steps.push(StepTables { name, tables });
        }
        Ok(steps)
    }
}

impl Table {
    fn rows(&self, series: Series) -> Result<Vec<Row>> {
        layout::read(&self.dataset, series).with_context(|| format!("the table {} is damaged", self.dataset.name()))
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Value {
    Integer(u64),
    Float(f64),
}

impl Value {
    fn of(bits: u64, kind: Kind) -> Self {
        if kind == Kind::Float { Self::Float(f64::from_bits(bits)) } else { Self::Integer(bits) }
    }

    fn as_float(self) -> f64 {
        match self {
            Self::Integer(number) => number as f64,
            Self::Float(number) => number,
        }
    }

    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => Self::Integer(left.saturating_add(right)),
            _ => Self::Float(self.as_float() + other.as_float()),
        }
    }

    /// Appends `,value`. Floats have six decimals; the standard formatter takes ten times as long.
    fn put(self, line: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        line.push(b',');
        match self {
            Self::Integer(number) => line.extend_from_slice(digits.format(number).as_bytes()),
            Self::Float(number) if (0.0..1e9).contains(&number) => {
                let millionths = (number * 1e6).round_ties_even() as u64;
                line.extend_from_slice(digits.format(millionths / 1_000_000).as_bytes());
                let point = line.len();
                line.extend_from_slice(digits.format(1_000_000 + millionths % 1_000_000).as_bytes());
                line[point] = b'.';
            }
            Self::Float(number) => line.extend_from_slice(format!("{number:.6}").as_bytes()),
        }
    }
}

/// The places of the least and the greatest, the sum and the mean.
fn summarise(values: &[Value]) -> Option<(usize, usize, Value, Value)> {
    let sum = values.iter().copied().reduce(Value::plus)?;
    let first = |is_better: fn(&Value, &Value) -> bool| {
        (0..values.len()).fold(0, |best, next| if is_better(&values[next], &values[best]) { next } else { best })
    };
    Some((first(Value::lt), first(Value::gt), sum, Value::Float(sum.as_float() / values.len() as f64)))
}

/// A failure leaves no half-written file behind.
fn write_csv(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    say!("sh5util: Extracting into {}", path.display());
    let mut out = BufWriter::with_capacity(
        256 << 10,
        File::create(path).with_context(|| format!("cannot write {}", path.display()))?,
    );
    fill(&mut out)
        .and_then(|()| Ok(out.flush()?))
        .inspect_err(|_| _ = path.is_file().then(|| std::fs::remove_file(path)))
}

fn each_table(
    steps: &[StepTables],
    series: Series,
    mut write: impl FnMut(&str, Vec<Row>) -> io::Result<()>,
) -> Result<()> {
    let bar = progress::bar(steps.iter().map(|step| step.tables.len()).sum());
    for (step, table) in steps.iter().flat_map(|step| step.tables.iter().map(move |table| (step, table))) {
        write(&format!("{},{},{}", step.name, table.node, table.name), table.rows(series)?)?;
        bar.inc(1);
    }
    Ok(())
}

pub fn time_series(steps: &[StepTables], series: Series, path: &Path) -> Result<()> {
    let columns = layout::columns(series);
    write_csv(path, |out| {
        writeln!(out, "Step,Node,Series,{}", columns.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(","))?;
        let mut line = Vec::new();
        each_table(steps, series, |label, rows| {
            rows.iter().try_for_each(|row| {
                line.clear();
                line.extend_from_slice(label.as_bytes());
                row.iter().zip(&columns).for_each(|(bits, (_, kind))| Value::of(*bits, *kind).put(&mut line));
                line.push(b'\n');
                out.write_all(&line)
            })
        })
    })
}

pub fn totals(steps: &[StepTables], series: Series, path: &Path) -> Result<()> {
    let columns = layout::columns(series);
    write_csv(path, |out| {
        let headers: Vec<String> =
            columns[1..].iter().map(|(name, _)| format!("Min_{name},Max_{name},Sum_{name},Avg_{name}")).collect();
        writeln!(out, "Step,Node,Series,ElapsedTime,{}", headers.join(","))?;
        each_table(steps, series, |label, rows| {
            let Some(last) = rows.last() else { return Ok(()) };
            let mut line = format!("{label},{}", last[0]).into_bytes();
            for (place, (_, kind)) in columns.iter().enumerate().skip(1) {
                let values: Vec<Value> = rows.iter().map(|row| Value::of(row[place], *kind)).collect();
                let figures =
                    summarise(&values).map(|(least, most, sum, mean)| [values[least], values[most], sum, mean]);
                figures.into_iter().flatten().for_each(|figure| figure.put(&mut line));
            }
            line.push(b'\n');
            out.write_all(&line)
        })
    })
}

/// Row k compares the k-th samples of all a step's tasks. The misspelling is Slurm's.
pub fn item(steps: &[StepTables], series: Series, column: usize, path: &Path) -> Result<()> {
    let (name, kind) = layout::columns(series)[column];
    write_csv(path, |out| {
        let widest =
            steps.iter().map(|step| &step.tables).rev().max_by_key(|tables| tables.len()).into_iter().flatten();
        writeln!(
            out,
            "Step,ElaspedTime,MinNode,MinValue,MaxNode,MaxValue,Sum,Avg,NumNodes{}",
            widest.fold(String::new(), |all, table| all + "," + &table.node)
        )?;
        for step in steps {
            let read = |table: &Table| {
                Ok(table.rows(series)?.iter().map(|row| (row[0], Value::of(row[column], kind))).collect())
            };
            let samples: Vec<Vec<(u64, Value)>> = step.tables.iter().map(read).collect::<Result<_>>()?;
            let mut peak: Option<(Value, u64, Value)> = None;
            for index in 0..samples.iter().map(Vec::len).max().unwrap_or(0) {
                let present: Vec<_> = step
                    .tables
                    .iter()
                    .zip(&samples)
                    .filter_map(|(table, samples)| Some((table, *samples.get(index)?)))
                    .collect();
                let values: Vec<Value> = present.iter().map(|(_, (_, value))| *value).collect();
                let Some((least, most, sum, mean)) = summarise(&values) else { continue };
                let time = present.iter().map(|(_, (time, _))| *time).max().unwrap_or(0);
                let mut line = format!("{},{time}", step.name).into_bytes();
                for (table, (_, value)) in [present[least], present[most]] {
                    write!(line, ",{} {}", table.name, table.node)?;
                    value.put(&mut line);
                }
                let nodes = present.chunk_by(|left, right| left.0.node == right.0.node).count();
                [sum, mean, Value::Integer(nodes as u64)].into_iter().for_each(|figure| figure.put(&mut line));
                samples.iter().for_each(|samples| {
                    samples.get(index).map_or(Value::of(0, kind), |(_, value)| *value).put(&mut line)
                });
                line.push(b'\n');
                out.write_all(&line)?;
                peak = peak.filter(|(highest, ..)| *highest >= sum).or(Some((sum, time, mean)));
            }
            if let Some((sum, time, mean)) = peak {
                let mut text = Vec::new();
                sum.put(&mut text);
                let (sum, mean) = (String::from_utf8_lossy(&text[1..]), mean.as_float());
                writeln!(
                    io::stdout(),
                    "    Step {} Maximum accumulated {name} Value ({sum}) occurred at Time={time}, Ave Node {mean:.6}",
                    step.name
                )?;
            }
        }
        Ok(())
    })
}
