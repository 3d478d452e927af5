//! Cells into DuckDB and out of it.

use std::borrow::Cow;

use anyhow::{Result, bail};
use duckdb::{
    Appender, Connection, appender_params_from_iter,
    arrow::{
        array::{Array, ArrayRef, AsArray, Int64Array, StringArray, UInt8Array, UInt32Array, UInt64Array},
        datatypes::DataType,
    },
    params_from_iter,
    types::{ToSqlOutput, Value, ValueRef},
};
use itertools::Itertools;
use muster_schemas::sheet::Cell;

use crate::recent::Held;

pub fn append<'a>(appender: &mut Appender, cells: impl Iterator<Item = Cell<'a>>) -> duckdb::Result<()> {
    appender.append_row(appender_params_from_iter(cells.map(|cell| match cell {
        Cell::Null => ToSqlOutput::Borrowed(ValueRef::Null),
        Cell::Count(count) => ToSqlOutput::Borrowed(ValueRef::UBigInt(count)),
        Cell::Signed(number) => ToSqlOutput::Borrowed(ValueRef::BigInt(number)),
        Cell::Text(Cow::Borrowed(text)) => ToSqlOutput::Borrowed(ValueRef::Text(text.as_bytes())),
        Cell::Text(Cow::Owned(text)) => ToSqlOutput::Owned(Value::Text(text)),
    })))
}

/// Text as SQL, for the statements that take no parameters.
pub fn quoted(text: impl std::fmt::Display) -> String {
    format!("'{}'", text.to_string().replace('\'', "''"))
}

/// One column of up to 2048 rows.
pub enum Vector {
    Tiny(UInt8Array),
    Small(UInt32Array),
    Count(UInt64Array),
    Signed(Int64Array),
    Text(StringArray),
}

impl Vector {
    fn of(array: &ArrayRef) -> Result<Self> {
        Ok(match array.data_type() {
            DataType::UInt8 => Self::Tiny(array.as_primitive().clone()),
            DataType::UInt32 => Self::Small(array.as_primitive().clone()),
            DataType::UInt64 => Self::Count(array.as_primitive().clone()),
            DataType::Int64 => Self::Signed(array.as_primitive().clone()),
            DataType::Utf8 => Self::Text(array.as_string().clone()),
            other => bail!("no cell holds a {other}"),
        })
    }

    #[inline]
    pub fn cell(&self, row: usize) -> Cell<'_> {
        match self {
            Self::Tiny(array) if array.is_valid(row) => Cell::Count(array.value(row).into()),
            Self::Small(array) if array.is_valid(row) => Cell::Count(array.value(row).into()),
            Self::Count(array) if array.is_valid(row) => Cell::Count(array.value(row)),
            Self::Signed(array) if array.is_valid(row) => Cell::Signed(array.value(row)),
            Self::Text(array) if array.is_valid(row) => Cell::Text(array.value(row).into()),
            _ => Cell::Null,
        }
    }
}

/// A query's result, as DuckDB hands it over.
#[derive(Default)]
pub struct Fetched(Vec<(usize, Vec<Vector>)>);

#[derive(Clone, Copy)]
pub enum Row<'a> {
    Fetched(&'a [Vector], usize),
    /// With the place there of each column.
    Held(&'a Held, &'a [usize]),
}

impl Fetched {
    pub fn by(connection: &Connection, sql: &str, parameters: &[Value]) -> Result<Self> {
        let mut statement = connection.prepare(sql)?;
        let batches = statement.query_arrow(params_from_iter(parameters))?;
        let batches =
            batches.map(|batch| anyhow::Ok((batch.num_rows(), batch.columns().iter().map(Vector::of).try_collect()?)));
        Ok(Self(batches.try_collect()?))
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|(rows, _)| rows).sum()
    }

    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.0.iter().flat_map(|(rows, vectors)| (0..*rows).map(|row| Row::Fetched(vectors, row)))
    }
}

impl<'a> Row<'a> {
    #[inline]
    pub fn cell(self, column: usize) -> Cell<'a> {
        match self {
            Self::Fetched(vectors, row) => vectors[column].cell(row),
            Self::Held(row, places) => row.cell(places[column]),
        }
    }

    pub fn text(self, column: usize) -> &'a str {
        if let Cell::Text(Cow::Borrowed(text)) = self.cell(column) { text } else { "" }
    }

    pub fn write(self, columns: &[usize], out: &mut Vec<u8>) {
        match self {
            Self::Fetched(vectors, row) => columns.iter().for_each(|column| vectors[*column].cell(row).write(out)),
            Self::Held(row, places) => columns.iter().for_each(|column| out.extend(row.written(places[*column]))),
        }
    }
}
