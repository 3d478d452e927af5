//! Slurm's HDF5 layout: a group for each node, with a table for each task and node-wide series.

use anyhow::Result;
use hdf5_metno::{
    Dataset, Group, H5Type, Location,
    types::{CompoundField, CompoundType, FixedAscii, FloatSize, IntSize, TypeDescriptor},
};
use muster_schemas::step::Series;

pub const TASKS: &str = "Tasks";
/// Slurm's is 10. Fewer chunks make long profiles several times quicker to read.
const CHUNK_ROWS: usize = 64;
const MAX_COLUMNS: usize = 12;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Integer,
    Float,
}

use Kind::{Float, Integer};

/// A row of any table. Every column is eight bytes; a float is held as its bits.
pub type Row = [u64; MAX_COLUMNS];

pub fn row(columns: impl IntoIterator<Item = u64>) -> Row {
    let mut row = Row::default();
    row.iter_mut().zip(columns).for_each(|(column, value)| *column = value);
    row
}

pub fn name(series: Series) -> &'static str {
    match series {
        Series::Task => TASKS,
        Series::Energy => "Energy",
        Series::Network => "Network",
        Series::Filesystem => "Filesystem",
        Series::Gpu => "GPUs",
    }
}

pub fn columns(series: Series) -> Vec<(&'static str, Kind)> {
    let own: &[_] = match series {
        Series::Task => &[
            ("CPUFrequency", Integer),
            ("CPUTime", Float),
            ("CPUUtilization", Float),
            ("GPUMemMB", Integer),
            ("GPUUtilization", Float),
            ("RSS", Integer),
            ("VMSize", Integer),
            ("Pages", Integer),
            ("ReadMB", Float),
            ("WriteMB", Float),
        ],
        Series::Gpu => &[
            ("Utilization", Float),
            ("MemMB", Integer),
            ("Power", Float),
            ("Energy", Float),
            ("GraphicsMHz", Integer),
            ("MemoryMHz", Integer),
        ],
        Series::Energy => &[("Power", Integer), ("CPUFrequency", Integer)],
        Series::Network => &[("PacketsIn", Integer), ("PacketsOut", Integer), ("InMB", Float), ("OutMB", Float)],
        Series::Filesystem => &[("Reads", Integer), ("ReadMB", Float), ("Writes", Integer), ("WriteMB", Float)],
    };
    [&[("ElapsedTime", Integer), ("EpochTime", Integer)], own].concat()
}

fn compound(series: Series, size: Option<usize>) -> TypeDescriptor {
    let field = |(index, (name, kind))| {
        let number =
            if kind == Float { TypeDescriptor::Float(FloatSize::U8) } else { TypeDescriptor::Unsigned(IntSize::U8) };
        CompoundField::new(name, number, index * size_of::<u64>(), index)
    };
    let fields: Vec<_> = columns(series).into_iter().enumerate().map(field).collect();
    TypeDescriptor::Compound(CompoundType { size: size.unwrap_or(fields.len() * size_of::<u64>()), fields })
}

/// A [`Row`] that tells the library the columns of the series with this number.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Typed<const SERIES: usize>(Row);

// SAFETY: the descriptor has the size of a `Row`, and any bits are a valid one.
unsafe impl<const SERIES: usize> H5Type for Typed<SERIES> {
    fn type_descriptor() -> TypeDescriptor {
        compound(Series::ALL[SERIES], Some(size_of::<Row>()))
    }
}

macro_rules! typed {
    ($series:expr, $function:ident($($argument:expr),*)) => {
        match $series {
            Series::Task => $function::<0>($($argument),*),
            Series::Energy => $function::<1>($($argument),*),
            Series::Network => $function::<2>($($argument),*),
            Series::Filesystem => $function::<3>($($argument),*),
            Series::Gpu => $function::<4>($($argument),*),
        }
    };
}

pub fn create_table(parent: &Group, name: &str, series: Series) -> Result<Dataset> {
    Ok(parent.new_dataset_builder().empty_as(compound(series, None)).chunk(CHUNK_ROWS).shape(0..).create(name)?)
}

pub fn append(table: &Dataset, series: Series, rows: &[Row]) -> Result<()> {
    fn write<const SERIES: usize>(table: &Dataset, rows: &[Row]) -> Result<()> {
        let (start, rows): (_, Vec<_>) = (table.size(), rows.iter().copied().map(Typed::<SERIES>).collect());
        table.resize(start + rows.len())?;
        Ok(table.write_slice(&rows, start..)?)
    }
    typed!(series, write(table, rows))
}

pub fn read(table: &Dataset, series: Series) -> Result<Vec<Row>> {
    fn read<const SERIES: usize>(table: &Dataset) -> Result<Vec<Row>> {
        // A damaged file may claim any length, and a compressed one holds no more than this.
        anyhow::ensure!(
            table.size() as u64 <= table.storage_size() * 16,
            "{} claims more rows than it holds",
            table.name()
        );
        Ok(table.read_raw::<Typed<SERIES>>()?.into_iter().map(|row| row.0).collect())
    }
    typed!(series, read(table))
}

pub fn set_number(place: &Location, name: &str, number: usize) -> Result<()> {
    Ok(place.new_attr::<i32>().shape(1).create(name)?.write_raw(&[number as i32])?)
}

/// Exactly as long as the text.
pub fn set_text(place: &Location, name: &str, text: &str) -> Result<()> {
    let attribute = place.new_attr_builder().empty_as(TypeDescriptor::FixedAscii(text.len())).shape(1).create(name)?;
    Ok(attribute.write_raw(&[FixedAscii::<128>::from_ascii(text)?])?)
}

pub fn text(place: &Location, name: &str) -> Result<String> {
    Ok(place.attr(name)?.read_raw::<FixedAscii<128>>()?.iter().map(FixedAscii::as_str).collect())
}
