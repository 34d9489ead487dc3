//! Reads batches in place. A batch is a device's timestamps and typed columns.
//!
//! Reading a batch allocates nothing. The journal stores these bytes [packed](super::packed).
//! Numbers are big-endian; `prefixed` is a `u32` length and that many bytes.
//!
//! ```text
//! batch   prefixed(tag 1, prefixed shape, u32 rows, rows × i64 time, one column for each name)
//!         The tag's upper four bits are a Layout's code. A table's tags follow the shape, prefixed
//! shape   prefixed device, then each measurement name, prefixed
//! column  u8: a DataType or MIXED, plus HAS_NULLS
//!         with HAS_NULLS, ceil(rows / 8) bytes; a set bit is a null, lowest bit first
//!         fixed width: rows × value
//!         otherwise:   rows × u32 end, then the values; under MIXED each starts with its DataType
//! ```
//!
//! A batch with tag 2 is one row of [`Change`]s. After its time come the details that they share, prefixed,
//! and each column starts with `u8 Kind, prefixed details`.

use super::{Change, DataType, Kind, Layout, Point, Reader, Short, Value};

/// The tag of a batch of plain values.
pub const BATCH_TAG: u8 = 1;
/// The tag of a batch that is one row of changes.
pub const CHANGES_TAG: u8 = 2;
/// The position of the layout's code within the tag's byte.
pub const LAYOUT_SHIFT: u8 = 4;
/// The bit of a column's first byte that says that a bitmap of nulls follows.
pub const HAS_NULLS: u8 = 0x80;
/// The type code of a column whose values have several types.
pub const MIXED: u8 = 0x7f;

/// A view of one encoded batch.
#[derive(Debug, Clone, Copy)]
pub struct Batch<'a> {
    /// All bytes of the batch, including its length.
    pub encoded: &'a [u8],
    shape: &'a [u8],
    pub layout: Layout<'a>,
    times: &'a [[u8; 8]],
    /// The details that all of the changes share, if the batch is a row of changes.
    pub details: Option<&'a [u8]>,
    columns: &'a [u8],
}

/// Iterates over the batches that lie back to back in `bytes`.
pub fn batches(bytes: &[u8]) -> impl Iterator<Item = Batch<'_>> {
    let mut reader = Reader::new(bytes);
    std::iter::from_fn(move || Batch::read(&mut reader).ok())
}

impl<'a> Batch<'a> {
    fn read(outer: &mut Reader<'a>) -> Result<Self, Short> {
        let start = *outer;
        let mut reader = Reader::new(outer.prefixed()?);
        let first_byte = reader.u8()?;
        let tag = first_byte % (1 << LAYOUT_SHIFT);
        if !matches!(tag, BATCH_TAG | CHANGES_TAG) {
            return Err(Short);
        }
        let shape = reader.prefixed()?;
        let layout = Layout::read(first_byte >> LAYOUT_SHIFT, &mut reader)?;
        let rows = reader.u32()? as usize;
        Ok(Self {
            encoded: outer.since(start),
            shape,
            layout,
            times: reader.take_items(rows, 8)?.as_chunks().0,
            details: (tag == CHANGES_TAG).then(|| reader.prefixed()).transpose()?,
            columns: reader.rest(),
        })
    }

    pub fn encoded_len(&self) -> usize {
        self.encoded.len()
    }

    /// The encoded device and measurement names, for use as one key.
    pub fn shape(&self) -> &'a [u8] {
        self.shape
    }

    /// The encoded measurement names, without the device.
    pub fn encoded_names(&self) -> &'a [u8] {
        let mut shape = Reader::new(self.shape);
        // Skips the device.
        let _ = shape.prefixed();
        shape.rest()
    }

    pub fn device(&self) -> &'a str {
        name(self.device_bytes())
    }

    /// The device, for a caller that can do without checking that it is UTF-8.
    pub fn device_bytes(&self) -> &'a [u8] {
        Reader::new(self.shape).prefixed().unwrap_or_default()
    }

    pub fn rows(&self) -> usize {
        self.times.len()
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        let mut names = Reader::new(self.encoded_names());
        std::iter::from_fn(|| names.prefixed().ok()).count()
    }

    pub fn times(&self) -> impl ExactSizeIterator<Item = i64> + use<'a> {
        self.times.iter().map(|time| i64::from_be_bytes(*time))
    }

    pub fn columns(&self) -> impl Iterator<Item = Column<'a>> + Clone + use<'a> {
        Columns {
            names: Reader::new(self.encoded_names()),
            columns: Reader::new(self.columns),
            rows: self.rows(),
            is_change: self.details.is_some(),
        }
    }

    /// Whether every column is of [`Kind::Value`].
    pub fn has_only_values(&self) -> bool {
        self.details.is_none() || self.columns().all(|column| column.kind == Kind::Value)
    }

    /// Returns the numbers of all columns.
    pub fn all_columns(&self) -> Vec<u32> {
        (0..).take(self.width()).collect()
    }

    /// Finds the column of plain values that has this name.
    pub fn column(&self, name: &str) -> Option<Column<'a>> {
        self.columns().find(|column| column.name() == name && column.kind == Kind::Value)
    }

    /// Iterates over all columns, each with whether its number is among the `chosen`, which must ascend.
    pub fn flagged_columns<'b>(
        &self,
        chosen: &'b [u32],
    ) -> impl Iterator<Item = (Column<'a>, bool)> + Clone + use<'a, 'b> {
        let mut upcoming = chosen.iter().peekable();
        let mut count = 0;
        self.columns().map(move |column| {
            count += 1;
            (column, upcoming.next_if(|index| **index + 1 == count).is_some())
        })
    }

    /// Iterates over the points, row by row.
    pub fn each_point(self) -> impl Iterator<Item = Point<'a>> {
        self.each_change().map(|(point, _)| point)
    }

    /// Iterates over the points, row by row, each with its kind.
    pub fn each_change(self) -> impl Iterator<Item = (Point<'a>, Kind)> {
        self.times().enumerate().flat_map(move |(row, timestamp)| {
            let point = move |column: Column<'a>| {
                let point = Point {
                    device: self.device(),
                    measurement: column.name(),
                    timestamp,
                    value: column.get(row)?,
                };
                Some((point, column.kind))
            };
            self.columns().filter_map(point)
        })
    }

    /// Counts the cells that are not null.
    pub fn points(&self) -> usize {
        self.columns().map(|column| column.points()).sum()
    }

    /// Counts the points in the `chosen` columns from `first_cell` on. Cells are numbered as a template
    /// numbers them.
    pub fn points_from(&self, chosen: &[u32], first_cell: u32) -> usize {
        let width = self.width();
        let columns = (0..).zip(self.columns()).filter(|(index, _)| chosen.binary_search(index).is_ok());
        let points = columns.map(|(index, column)| {
            let rows_before = (first_cell.saturating_sub(index) as usize).div_ceil(width).min(self.rows());
            column.points() - (0..rows_before).filter(|row| !column.is_null(*row)).count()
        });
        points.sum()
    }
}

/// An iterator over a batch's columns. It is a named type, since only then is `next` sure to be inlined.
#[derive(Clone)]
struct Columns<'a> {
    names: Reader<'a>,
    columns: Reader<'a>,
    rows: usize,
    is_change: bool,
}

impl<'a> Iterator for Columns<'a> {
    type Item = Column<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Column<'a>> {
        Column::read(self.names.prefixed().ok()?, self.rows, self.is_change, &mut self.columns).ok()
    }
}

/// Reads a name as text. A name that is not UTF-8 reads as empty.
fn name(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

/// A view of one column of a batch.
#[derive(Debug, Clone, Copy)]
pub struct Column<'a> {
    /// The column's bytes from its type code on.
    pub encoded: &'a [u8],
    pub name: &'a [u8],
    pub kind: Kind,
    /// The details of the change. They are empty outside a row of changes.
    pub details: &'a [u8],
    rows: usize,
    /// The type of all values, or `None` in a mixed column.
    pub data_type: Option<DataType>,
    /// The bitmap of nulls. It is empty if the column has none.
    nulls: &'a [u8],
    /// Where each value ends in `values`, if the values vary in width.
    ends: &'a [[u8; 4]],
    values: &'a [u8],
}

impl<'a> Column<'a> {
    #[inline(always)]
    fn read(name: &'a [u8], rows: usize, is_change: bool, reader: &mut Reader<'a>) -> Result<Self, Short> {
        let (kind, details) = if is_change {
            (Kind::from_code(reader.u8()?).ok_or(Short)?, reader.prefixed()?)
        } else {
            (Kind::Value, &[][..])
        };
        let start = *reader;
        let code = reader.u8()?;
        let data_type = DataType::from_code(code & !HAS_NULLS);
        let nulls = reader.take(if code & HAS_NULLS == 0 { 0 } else { rows.div_ceil(8) })?;
        let (ends, values) = match data_type.and_then(DataType::width) {
            Some(width) => (&[][..], reader.take_items(rows, width)?),
            None => {
                let ends = reader.take_items(rows, 4)?.as_chunks().0;
                let len = ends.last().map_or(0, |end| u32::from_be_bytes(*end));
                (ends, reader.take(len as usize)?)
            }
        };
        Ok(Self { encoded: reader.since(start), name, kind, details, rows, data_type, nulls, ends, values })
    }

    pub fn name(&self) -> &'a str {
        name(self.name)
    }

    /// Returns the change that this column holds. The column must be from a row of changes.
    pub fn change(&self) -> Change<'a> {
        let value = self.get(0).unwrap_or(Value::NONE);
        Change { measurement: self.name(), value, kind: self.kind, details: self.details }
    }

    /// Counts the cells that are not null.
    #[inline]
    pub fn points(&self) -> usize {
        if self.nulls.is_empty() {
            return self.rows;
        }
        // The shift drops the bits past the last row.
        let in_rows =
            |(at, byte): (usize, &u8)| (byte << (8 * at + 8).saturating_sub(self.rows)).count_ones();
        self.rows - self.nulls.iter().enumerate().map(in_rows).sum::<u32>() as usize
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.get(row / 8).is_some_and(|byte| byte >> (row % 8) & 1 == 1)
    }

    /// Returns the value in a row, or `None` for a null.
    #[inline(always)]
    pub fn get(&self, row: usize) -> Option<Value<'a>> {
        if self.is_null(row) {
            return None;
        }
        let Some(data_type) = self.data_type else {
            let (code, bytes) = self.varying(row)?.split_first()?;
            return Value::decode(DataType::from_code(*code)?, bytes);
        };
        let bytes = match data_type.width() {
            Some(width) => self.values.get(row * width..)?,
            None => self.varying(row)?,
        };
        Value::decode(data_type, bytes)
    }

    /// Returns the bytes in a row of a column whose values are `WIDTH` bytes wide, even if the cell is null.
    #[inline(always)]
    pub fn fixed<const WIDTH: usize>(&self, row: usize) -> Option<[u8; WIDTH]> {
        self.values.as_chunks().0.get(row).copied()
    }

    /// Returns the bytes in a row of a column whose values vary in width.
    fn varying(&self, row: usize) -> Option<&'a [u8]> {
        let end = |row: usize| Some(u32::from_be_bytes(*self.ends.get(row)?) as usize);
        let start = if row == 0 { 0 } else { end(row - 1)? };
        self.values.get(start..end(row)?)
    }
}
