//! Packs single points into batches, which give them back in the same order.

use foldhash::HashMap;

use super::{BatchWriter, Batches, DataType, Layout, Reader, Value, put_value};

/// A batch is closed at this many cells, since its values wait here until then.
const MAX_CELLS: usize = 4096;
/// A batch is also closed at this many bytes of text and blobs.
const MAX_TEXT_LEN: usize = 64 << 10;
/// The factor by which a batch may exceed those limits before a row is cut in two. Rows are kept whole where
/// possible, since expressions read a row's other columns.
const MAX_ROW_FACTOR: usize = 2;

/// The most cells in a batch of one row. A wide row that is cut would give batches whose lists of
/// measurements never repeat, and what is cached for each list would be of no use.
const MAX_ROW_CELLS: usize = 100_000;

/// The most columns that are searched by comparing their names.
const MAX_UNINDEXED: usize = 32;

/// One value of one series at one time.
#[derive(Debug, Clone, PartialEq)]
pub struct Point<'a> {
    pub device: &'a str,
    pub measurement: &'a str,
    pub timestamp: i64,
    pub value: Value<'a>,
}

impl Point<'_> {
    /// Shows the point to a person, on one line. A long value is cut.
    pub fn describe(&self) -> String {
        let mut value = Vec::new();
        put_value(&mut value, &self.value);
        let value = String::from_utf8_lossy(&value);
        format!("{}.{} @{} = {value:.200}", self.device, self.measurement, self.timestamp)
    }
}

/// Gathers points of one device in an open batch, and closes that batch when it is full or the device
/// changes.
#[derive(Debug, Default)]
pub struct PointWriter {
    /// The batches that are closed.
    done: Batches,
    device: String,
    /// The layout that new batches get: its code, and what [`Layout::write`] gives.
    layout: (u8, Vec<u8>),
    /// The columns of the open batch. The first `width` are in use, and the others are kept for their
    /// allocations.
    columns: Vec<OpenColumn>,
    width: usize,
    /// The numbers of the columns in use after the first [`MAX_UNINDEXED`], by their names.
    index: HashMap<Box<str>, usize>,
    times: Vec<i64>,
    /// The column after the one that took the last point.
    next_column: usize,
    /// The number of points in the open batch.
    points: usize,
    /// The bytes of text and blobs in the open batch.
    text_len: usize,
    /// How many batches have been closed. This is also the open batch's number in a [`Slot`].
    closed_batches: u64,
}

/// A series' column in the batch that is open.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    batch: u64,
    column: usize,
}

/// The values of one column of the open batch.
#[derive(Debug, Default)]
struct OpenColumn {
    name: String,
    encoded: Vec<u8>,
    /// The row and type of each value, and where it ends in `encoded`.
    cells: Vec<(u32, DataType, u32)>,
}

impl OpenColumn {
    /// Writes the column to `batch`, and empties it.
    fn write(&mut self, rows: usize, batch: &mut BatchWriter<'_>) {
        let is_plain = |first: &DataType| {
            first.width().is_some()
                && self.cells.len() == rows
                && self.cells.iter().all(|(_, other, _)| other == first)
        };
        match self.cells.first().map(|(_, data_type, _)| *data_type).filter(is_plain) {
            Some(data_type) => batch.fixed(data_type, std::iter::empty(), &self.encoded),
            None => batch.values(self.values(rows).iter().map(Option::as_ref)),
        }
        self.encoded.clear();
        self.cells.clear();
    }

    /// Decodes the column into one cell for each row, with `None` for the rows that have no value.
    fn values(&self, rows: usize) -> Vec<Option<Value<'_>>> {
        let mut values = Vec::with_capacity(rows);
        let mut start = 0;
        for &(row, data_type, end) in &self.cells {
            values.resize(row as usize, None);
            values.push(
                self.encoded.get(start..end as usize).and_then(|bytes| Value::decode(data_type, bytes)),
            );
            start = end as usize;
        }
        values.resize(rows, None);
        values
    }
}

impl PointWriter {
    /// The bytes of the batches that are complete.
    pub fn len(&self) -> usize {
        self.done.as_bytes().len()
    }

    /// Sets the layout of the devices whose points follow.
    pub fn set_layout(&mut self, layout: Layout<'_>) {
        if stored_layout(&self.layout) != layout {
            self.close_batch();
            self.layout.0 = layout.code();
            self.layout.1.clear();
            layout.write(&mut self.layout.1);
        }
    }

    /// Adds a point, and returns the slot with which to add further points of its series.
    #[inline]
    pub fn push(&mut self, point: &Point<'_>) -> Slot {
        if self.device != point.device || self.is_full_for(point.timestamp) {
            self.close_batch();
            point.device.clone_into(&mut self.device);
        }
        let column = self.column_for(point.measurement);
        self.put(column, point.timestamp, &point.value);
        Slot { batch: self.closed_batches, column }
    }

    /// Adds a further point of a series, without comparing names. Returns false if the point needs
    /// [`Self::push`] instead.
    #[inline(always)]
    pub fn push_again(&mut self, slot: Slot, timestamp: i64, value: &Value<'_>) -> bool {
        let is_open = slot.batch == self.closed_batches && !self.is_full_for(timestamp);
        if is_open {
            self.put(slot.column, timestamp, value);
        }
        is_open
    }

    /// Adds a DOUBLE to the row of the last point, with fewer checks than [`Self::push_again`]. Returns false
    /// unless the slot is a later column of the open batch.
    #[inline(always)]
    pub fn continue_row(&mut self, slot: Slot, number: f64) -> bool {
        let is_later_column = slot.batch == self.closed_batches && slot.column >= self.next_column;
        if !is_later_column {
            return false;
        }
        let Some(OpenColumn { encoded, cells, .. }) = self.columns.get_mut(slot.column) else { return false };
        encoded.extend_from_slice(&number.to_be_bytes());
        cells.push((self.times.len() as u32 - 1, DataType::Double, encoded.len() as u32));
        self.next_column = slot.column + 1;
        self.points += 1;
        true
    }

    /// Whether the open batch is too large or too sparse to take a point with this timestamp.
    #[inline(always)]
    fn is_full_for(&self, timestamp: i64) -> bool {
        let cells = self.times.len() * self.width;
        let is_same_row = self.times.last() == Some(&timestamp);
        let is_sparse = cells > 8 * self.points + 64 && !is_same_row;
        let factor = if is_same_row { MAX_ROW_FACTOR } else { 1 };
        let max_cells = if is_same_row && self.times.len() == 1 { MAX_ROW_CELLS } else { factor * MAX_CELLS };
        is_sparse || cells >= max_cells || self.text_len >= factor * MAX_TEXT_LEN
    }

    /// Adds a value to a column. Starts a new row unless the value follows the last point within its row.
    #[inline(always)]
    fn put(&mut self, column: usize, timestamp: i64, value: &Value<'_>) {
        if column < self.next_column || self.times.last() != Some(&timestamp) {
            self.times.push(timestamp);
        }
        if let Some(OpenColumn { encoded, cells, .. }) = self.columns.get_mut(column) {
            value.encode(encoded);
            cells.push((self.times.len() as u32 - 1, value.data_type(), encoded.len() as u32));
        }
        self.text_len += value.heap_len();
        self.next_column = column + 1;
        self.points += 1;
    }

    /// Closes the open batch, and takes all batches out.
    pub fn take(&mut self) -> Batches {
        std::mem::take(self.batches())
    }

    /// Closes the open batch, and returns all batches so far. Batches that the caller adds to them keep their
    /// place in the order.
    pub fn batches(&mut self) -> &mut Batches {
        self.close_batch();
        &mut self.done
    }

    /// Returns the number of the column with this name, and adds the column if it is missing.
    #[inline]
    fn column_for(&mut self, name: &str) -> usize {
        let is_named = |column: &usize| self.columns.get(*column).is_some_and(|known| known.name == name);
        if self.next_column < self.width && is_named(&self.next_column) {
            return self.next_column;
        }
        let found =
            (0..self.width.min(MAX_UNINDEXED)).find(is_named).or_else(|| self.index.get(name).copied());
        if let Some(column) = found {
            return column;
        }
        if self.width >= MAX_UNINDEXED {
            self.index.insert(name.into(), self.width);
        }
        self.width += 1;
        self.columns.resize_with(self.columns.len().max(self.width), OpenColumn::default);
        if let Some(unused) = self.columns.get_mut(self.width - 1) {
            name.clone_into(&mut unused.name);
        }
        self.width - 1
    }

    fn close_batch(&mut self) {
        let columns = self.columns.get_mut(..self.width).unwrap_or_default();
        if !columns.is_empty() {
            let mut writer = self.done.begin_in(
                stored_layout(&self.layout),
                &self.device,
                columns.iter().map(|column| &column.name),
                self.times.iter().copied(),
            );
            for column in columns {
                column.write(self.times.len(), &mut writer);
            }
        }
        self.times.clear();
        self.index.clear();
        self.closed_batches += 1;
        self.width = 0;
        self.next_column = 0;
        self.points = 0;
        self.text_len = 0;
    }
}

/// Decodes a layout from its code and its bytes.
fn stored_layout((code, bytes): &(u8, Vec<u8>)) -> Layout<'_> {
    Layout::read(*code, &mut Reader::new(bytes)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn points_come_back_in_their_order(picks in prop::collection::vec((0..60usize, 0..60usize, 0..3i64), 0..300)) {
            let names: Vec<_> = (0..60).map(|number| format!("s{number}")).collect();
            let points = picks.iter().zip(0..).map(|((device, name, timestamp), number)| Point {
                device: if *device == 0 { "root.a" } else { "root.b" },
                measurement: names.get(*name).unwrap(),
                timestamp: *timestamp,
                value: if number % 7 == 0 { Value::Text(number.to_string().into()) } else { Value::Int32(number) },
            });
            let points = Vec::from_iter(points);
            let mut writer = PointWriter::default();
            for point in &points {
                writer.push(point);
            }
            let batches = writer.take();
            prop_assert_eq!(Vec::from_iter(batches.iter().flat_map(|batch| batch.each_point())), points);
        }
    }
}
