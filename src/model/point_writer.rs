//! Packs single points into batches, which give them back in the same order.

use super::{Batches, Value};

/// A batch is closed at this many cells, since its values wait here unencoded.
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
    columns: Vec<(String, Vec<Option<Value<'static>>>)>,
    width: usize,
    times: Vec<i64>,
    /// The column after that of the last point.
    next_column: usize,
    points: usize,
    text_len: usize,
}

impl PointWriter {
    /// The bytes of the batches that are complete.
    pub fn len(&self) -> usize {
        self.done.as_bytes().len()
    }

    pub fn push(&mut self, point: &Point<'_>) {
        let (cells, is_same_row) =
            (self.times.len() * self.width, self.times.last() == Some(&point.timestamp));
        let is_sparse = cells > 8 * self.points + 64 && !is_same_row;
        let factor = if is_same_row { MAX_ROW_FACTOR } else { 1 };
        let is_full = cells >= factor * MAX_CELLS || self.text_len >= factor * MAX_TEXT_LEN;
        if self.device != point.device || is_sparse || is_full {
            self.close_batch();
            point.device.clone_into(&mut self.device);
        }
        let column = self.column_for(point.measurement);
        if column < self.next_column || self.times.last() != Some(&point.timestamp) {
            self.times.push(point.timestamp);
        }
        if let Some((_, cells)) = self.columns.get_mut(column) {
            cells.resize(self.times.len() - 1, None);
            cells.push(Some(point.value.owned()));
        }
        self.text_len += point.value.heap_len();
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
        let is_named = |column: &usize| self.columns.get(*column).is_some_and(|(known, _)| known == name);
        if let Some(column) = (self.next_column..self.width).chain(0..self.next_column).find(is_named) {
            return column;
        }
        self.width += 1;
        self.columns.resize_with(self.columns.len().max(self.width), Default::default);
        if let Some((unused, _)) = self.columns.get_mut(self.width - 1) {
            name.clone_into(unused);
        }
        self.width - 1
    }

    fn close_batch(&mut self) {
        let columns = self.columns.get_mut(..self.width).unwrap_or_default();
        if !columns.is_empty() {
            let mut writer = self.done.begin(
                &self.device,
                columns.iter().map(|(name, _)| name),
                self.times.iter().copied(),
            );
            for (_, cells) in columns {
                cells.resize(self.times.len(), None);
                writer.values(cells.iter().map(Option::as_ref));
                cells.clear();
            }
        }
        self.times.clear();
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
            points.iter().for_each(|point| writer.push(point));
            let batches = writer.take();
            prop_assert_eq!(Vec::from_iter(batches.iter().flat_map(|batch| batch.each_point())), points);
        }
    }
}
