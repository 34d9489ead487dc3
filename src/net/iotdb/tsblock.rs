//! Decodes a TsBlock, the columnar form in which IoTDB sends a query's rows. Pure: bytes in, cells out.
//!
//! ```text
//! i32 c, c × u8 type, i32 rows, (c + 1) × u8 encoding, the time column, c columns
//! ```

use super::IotdbError;
use crate::model::Reader;

const BITS: u8 = 0;
const FOUR_BYTES: u8 = 1;
const EIGHT_BYTES: u8 = 2;
const BINARY: u8 = 3;
/// One value that stands for every row.
const REPEATED: u8 = 4;
/// A column of distinct values, and each row's index into it.
const DICTIONARY: u8 = 5;

/// The most cells in one block. IoTDB ends a block at 1,000 rows by default.
const MAX_CELLS: usize = 1 << 22;
const MAX_DEPTH: usize = 4;

/// A column's cells, each in the big-endian form that batches use too. `None` is null.
pub type Cells<'a> = Vec<Option<&'a [u8]>>;

/// The columns of one block, which all have as many cells as there are times.
pub struct TsBlock<'a> {
    pub times: Cells<'a>,
    pub columns: Vec<Cells<'a>>,
}

pub fn decode(bytes: &[u8]) -> Result<TsBlock<'_>, IotdbError> {
    let mut decoder = Decoder { reader: Reader::new(bytes), cells_left: MAX_CELLS };
    let width = decoder.reader.u32()? as usize;
    // The columns' types are skipped, since the query's reply names them.
    decoder.reader.take(width)?;
    let rows = decoder.reader.u32()? as usize;
    let time_encoding = decoder.reader.u8()?;
    let encodings = decoder.reader.take(width)?;
    let times = decoder.column(time_encoding, rows, 0)?;
    let mut columns = Vec::new();
    for encoding in encodings {
        columns.push(decoder.column(*encoding, rows, 0)?);
    }
    Ok(TsBlock { times, columns })
}

/// Reads columns within the limits on nesting and cells.
struct Decoder<'a> {
    reader: Reader<'a>,
    cells_left: usize,
}

impl<'a> Decoder<'a> {
    fn column(&mut self, encoding: u8, rows: usize, depth: usize) -> Result<Cells<'a>, IotdbError> {
        // A column without rows counts too, since it takes memory.
        if depth > MAX_DEPTH || rows >= self.cells_left {
            return Err(IotdbError::malformed("a block is nested too deep, or has too many cells"));
        }
        self.cells_left -= rows + 1;
        match encoding {
            BITS | FOUR_BYTES | EIGHT_BYTES | BINARY => self.plain(encoding, rows),
            REPEATED => {
                let inner_encoding = self.reader.u8()?;
                let value = self.column(inner_encoding, 1, depth + 1)?.pop().flatten();
                Ok(vec![value; rows])
            }
            DICTIONARY => self.dictionary(rows, depth),
            _ => Err(IotdbError::malformed("a block has an unknown encoding")),
        }
    }

    /// Reads a bitmap of nulls, and the values. Booleans have a bit for every row, and other types a value for
    /// each row that is not null.
    fn plain(&mut self, encoding: u8, rows: usize) -> Result<Cells<'a>, IotdbError> {
        let has_nulls = self.reader.u8()? != 0;
        let nulls = self.reader.take(if has_nulls { rows.div_ceil(8) } else { 0 })?;
        let truths = self.reader.take(if encoding == BITS { rows.div_ceil(8) } else { 0 })?;
        let mut cells = Vec::with_capacity(rows);
        for row in 0..rows {
            cells.push(match encoding {
                _ if bit(nulls, row) => None,
                BITS if bit(truths, row) => Some(&[1][..]),
                BITS => Some(&[0][..]),
                FOUR_BYTES => Some(self.reader.take(4)?),
                EIGHT_BYTES => Some(self.reader.take(8)?),
                _ => Some(self.reader.prefixed()?),
            });
        }
        Ok(cells)
    }

    fn dictionary(&mut self, rows: usize, depth: usize) -> Result<Cells<'a>, IotdbError> {
        let inner_encoding = self.reader.u8()?;
        let size = self.reader.u32()? as usize;
        let values = self.column(inner_encoding, size, depth + 1)?;
        let count = self.reader.u32()? as usize;
        let indexes: &[[u8; 4]] = self.reader.take_items(count, 4)?.as_chunks().0;
        let cell = |row: usize| values.get(u32::from_be_bytes(*indexes.get(row)?) as usize).copied();
        let cells: Option<Cells<'a>> = (0..rows).map(cell).collect();
        cells.ok_or_else(|| IotdbError::malformed("a block's dictionary lacks a value"))
    }
}

/// Reads a bitmap whose first row is the highest bit.
fn bit(bitmap: &[u8], row: usize) -> bool {
    bitmap.get(row / 8).is_some_and(|byte| byte << (row % 8) & 0x80 != 0)
}
