//! Rows in bulk: MessagePack values one after another, with the names of their columns given once.

use std::borrow::Cow;

use bytes::Bytes;
use rmp::{Marker, encode};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    Null,
    Count(u64),
    Signed(i64),
    Text(Cow<'a, str>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sheet {
    pub columns: Vec<String>,
    /// Row after row.
    pub cells: Bytes,
}

#[derive(Debug, thiserror::Error)]
#[error("a sheet of rows is damaged")]
pub struct Damaged;

impl Cell<'_> {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>) {
        // Writing to memory does not fail. Most cells are small, and skip the encoder.
        match self {
            Self::Count(count @ ..128) => out.push(*count as u8),
            Self::Text(text) if text.len() < 32 => {
                out.push(Marker::FixStr(text.len() as u8).to_u8());
                out.extend_from_slice(text.as_bytes());
            }
            Self::Null => out.push(Marker::Null.to_u8()),
            Self::Count(count) => _ = encode::write_uint(out, *count),
            Self::Signed(number) => _ = encode::write_sint(out, *number),
            Self::Text(text) => _ = encode::write_str(out, text),
        }
    }

    pub fn count(&self) -> u64 {
        self.signed() as u64
    }

    pub fn signed(&self) -> i64 {
        match self {
            Self::Count(count) => *count as i64,
            Self::Signed(number) => *number,
            _ => 0,
        }
    }

    pub fn text(&self) -> &str {
        if let Self::Text(text) = self { text } else { "" }
    }
}

/// The cells that have not been read yet.
pub struct Cells<'a>(pub &'a [u8]);

impl<'a> Cells<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn take<const N: usize>(&mut self) -> Result<[u8; N], Damaged> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(Damaged)?;
        self.0 = rest;
        Ok(*taken)
    }

    #[inline(always)]
    pub fn read(&mut self) -> Result<Cell<'a>, Damaged> {
        let length = match Marker::from_u8(self.take::<1>()?[0]) {
            Marker::Null => return Ok(Cell::Null),
            Marker::FixPos(count) => return Ok(Cell::Count(count.into())),
            Marker::U8 => return Ok(Cell::Count(u8::from_be_bytes(self.take()?).into())),
            Marker::U16 => return Ok(Cell::Count(u16::from_be_bytes(self.take()?).into())),
            Marker::U32 => return Ok(Cell::Count(u32::from_be_bytes(self.take()?).into())),
            Marker::U64 => return Ok(Cell::Count(u64::from_be_bytes(self.take()?))),
            Marker::FixNeg(number) => return Ok(Cell::Signed(number.into())),
            Marker::I8 => return Ok(Cell::Signed(i8::from_be_bytes(self.take()?).into())),
            Marker::I16 => return Ok(Cell::Signed(i16::from_be_bytes(self.take()?).into())),
            Marker::I32 => return Ok(Cell::Signed(i32::from_be_bytes(self.take()?).into())),
            Marker::I64 => return Ok(Cell::Signed(i64::from_be_bytes(self.take()?))),
            Marker::FixStr(length) => length.into(),
            Marker::Str8 => u8::from_be_bytes(self.take()?).into(),
            Marker::Str16 => u16::from_be_bytes(self.take()?).into(),
            Marker::Str32 => u32::from_be_bytes(self.take()?) as usize,
            _ => return Err(Damaged),
        };
        if length == 0 {
            return Ok(Cell::Text("".into()));
        }
        let text = self.0.split_off(..length).ok_or(Damaged)?;
        Ok(Cell::Text(str::from_utf8(text).map_err(|_| Damaged)?.into()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(9), ..ProptestConfig::default() })]

        #[test]
        fn cells_come_back_as_they_were_written(count: u64, shift in 0..64, text in ".{0,300}") {
            let written = [Cell::Count(count >> shift), Cell::Null, Cell::Signed(!((count >> 1 >> shift) as i64)), Cell::Text(text.into())];
            let mut bytes = Vec::new();
            written.iter().for_each(|cell| cell.write(&mut bytes));
            let mut cells = Cells(&bytes);
            prop_assert_eq!([(); 4].map(|()| cells.read().unwrap()), written);
            let mut cut = Cells(&bytes[..bytes.len() - 1]);
            prop_assert!((0..4).any(|_| cut.read().is_err()));
        }
    }
}
