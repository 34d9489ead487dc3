//! Packs single points into batches, which give them back in the same order.

use super::{BatchWriter, Batches, DataType, Value};

/// A batch is closed at this many cells, since its values wait here until then.
const MAX_CELLS: usize = 4096;
const MAX_TEXT_LEN: usize = 64 << 10;
/// Only a row that is this many times as large is cut in two, since expressions read its other columns.
const MAX_ROW_FACTOR: usize = 2;

#[derive(Debug, Clone, PartialEq)]
pub struct Point<'a> {
    pub device: &'a str,
    pub measurement: &'a str,
    pub timestamp: i64,
    pub value: Value<'a>,
}

#[derive(Debug, Default)]
pub struct PointWriter {
    done: Batches,
    device: String,
    /// The first `width` are in use. The others are kept for their allocations.
    columns: Vec<OpenColumn>,
    width: usize,
    times: Vec<i64>,
    /// The column after that of the last point.
    next_column: usize,
    points: usize,
    text_len: usize,
    closed_batches: u64,
}

/// A series' column in the batch that is open.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    batch: u64,
    column: usize,
}

#[derive(Debug, Default)]
struct OpenColumn {
    name: String,
    encoded: Vec<u8>,
    /// The row and type of each value, and where it ends in `encoded`.
    cells: Vec<(u32, DataType, u32)>,
}

impl OpenColumn {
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

    fn values(&self, rows: usize) -> Vec<Option<Value<'_>>> {
        let (mut values, mut start) = (Vec::with_capacity(rows), 0);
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

    /// A further point of a series, without comparing names. Returns false if it needs [`Self::push`].
    #[inline(always)]
    pub fn push_again(&mut self, slot: Slot, timestamp: i64, value: &Value<'_>) -> bool {
        let is_open = slot.batch == self.closed_batches && !self.is_full_for(timestamp);
        if is_open {
            self.put(slot.column, timestamp, value);
        }
        is_open
    }

    /// The same at the time of the last point, which takes fewer checks still.
    #[inline(always)]
    pub fn continue_row(&mut self, slot: Slot, number: f64) -> bool {
        let is_later_column = slot.batch == self.closed_batches && slot.column >= self.next_column;
        let Some(OpenColumn { encoded, cells, .. }) =
            self.columns.get_mut(slot.column).filter(|_| is_later_column)
        else {
            return false;
        };
        encoded.extend_from_slice(&number.to_be_bytes());
        cells.push((self.times.len() as u32 - 1, DataType::Double, encoded.len() as u32));
        (self.next_column, self.points) = (slot.column + 1, self.points + 1);
        true
    }

    #[inline(always)]
    fn is_full_for(&self, timestamp: i64) -> bool {
        let (cells, is_same_row) = (self.times.len() * self.width, self.times.last() == Some(&timestamp));
        let is_sparse = cells > 8 * self.points + 64 && !is_same_row;
        let factor = if is_same_row { MAX_ROW_FACTOR } else { 1 };
        is_sparse || cells >= factor * MAX_CELLS || self.text_len >= factor * MAX_TEXT_LEN
    }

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
        (self.next_column, self.points) = (column + 1, self.points + 1);
    }

    pub fn take(&mut self) -> Batches {
        std::mem::take(self.batches())
    }

    /// All points so far. Batches that are added here keep their place in the order.
    pub fn batches(&mut self) -> &mut Batches {
        self.close_batch();
        &mut self.done
    }

    #[inline]
    fn column_for(&mut self, name: &str) -> usize {
        let is_named = |column: &usize| self.columns.get(*column).is_some_and(|known| known.name == name);
        if self.next_column < self.width && is_named(&self.next_column) {
            return self.next_column;
        } else if let Some(column) = (self.next_column..self.width).chain(0..self.next_column).find(is_named)
        {
            return column;
        }
        self.width += 1;
        self.columns.resize_with(self.columns.len().max(self.width), Default::default);
        if let Some(unused) = self.columns.get_mut(self.width - 1) {
            name.clone_into(&mut unused.name);
        }
        self.width - 1
    }

    fn close_batch(&mut self) {
        let columns = self.columns.get_mut(..self.width).unwrap_or_default();
        if !columns.is_empty() {
            let mut writer = self.done.begin(
                &self.device,
                columns.iter().map(|column| &column.name),
                self.times.iter().copied(),
            );
            columns.iter_mut().for_each(|column| column.write(self.times.len(), &mut writer));
        }
        self.times.clear();
        self.closed_batches += 1;
        (self.width, self.next_column, self.points, self.text_len) = (0, 0, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn points_come_back_in_their_order(picks in prop::collection::vec((0..20usize, 0..30usize, 0..3i64), 0..300)) {
            let names: Vec<_> = (0..30).map(|number| format!("s{number}")).collect();
            let points = picks.iter().zip(0..).map(|((device, name, timestamp), number)| Point {
                device: if *device == 0 { "root.a" } else { "root.b" },
                measurement: names.get(*name).unwrap(),
                timestamp: *timestamp,
                value: if number % 7 == 0 { Value::Text(number.to_string().into()) } else { Value::Int32(number) },
            });
            let (points, mut writer) = (Vec::from_iter(points), PointWriter::default());
            points.iter().for_each(|point| _ = writer.push(point));
            let batches = writer.take();
            prop_assert_eq!(Vec::from_iter(batches.iter().flat_map(|batch| batch.each_point())), points);
        }
    }
}
