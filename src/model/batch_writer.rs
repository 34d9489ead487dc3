//! Builds batches in the layout that `batch` describes.

use serde::{Deserialize, Serialize};

use super::batch::{BATCH_TAG, CHANGES_TAG, HAS_NULLS, LAYOUT_SHIFT, MIXED};
use super::{Batch, Change, DataType, Layout, Value, batches, put_prefixed};

/// Batches, back to back in one buffer.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Batches {
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

impl Batches {
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Removes all batches. Keeps the allocation, unless one unusual input made it large.
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.bytes.shrink_to(1 << 20);
    }

    pub fn iter(&self) -> impl Iterator<Item = Batch<'_>> {
        batches(&self.bytes)
    }

    /// Counts the cells that are not null.
    pub fn points(&self) -> usize {
        self.iter().map(|batch| batch.points()).sum()
    }

    pub fn push(&mut self, batch: &Batch<'_>) {
        self.bytes.extend_from_slice(batch.encoded);
    }

    /// Appends a copy of the batch with only the `chosen` columns, which must ascend. Appends nothing if no
    /// column is chosen.
    pub fn push_columns(&mut self, batch: &Batch<'_>, chosen: &[u32]) {
        if chosen.is_empty() {
            return;
        }
        let columns =
            batch.flagged_columns(chosen).filter_map(|(column, is_chosen)| is_chosen.then_some(column));
        match batch.details.zip(batch.times().next()) {
            Some((shared, time)) => {
                self.push_changes_in(
                    batch.layout,
                    batch.device(),
                    time,
                    shared,
                    columns.map(|one| one.change()),
                );
            }
            None => {
                let writer = self.begin_in(
                    batch.layout,
                    batch.device(),
                    columns.clone().map(|one| one.name()),
                    batch.times(),
                );
                for column in columns {
                    writer.out.extend_from_slice(column.encoded);
                }
            }
        }
    }

    /// Appends one row of changes. `shared` holds the details that apply to all of them.
    pub fn push_changes<'a>(
        &mut self,
        device: &str,
        time: i64,
        shared: &[u8],
        changes: impl Iterator<Item = Change<'a>> + Clone,
    ) {
        self.push_changes_in(Layout::Unknown, device, time, shared, changes);
    }

    /// Does the same as [`Self::push_changes`] for a device whose layout is known.
    pub fn push_changes_in<'a>(
        &mut self,
        layout: Layout<'_>,
        device: &str,
        time: i64,
        shared: &[u8],
        changes: impl Iterator<Item = Change<'a>> + Clone,
    ) {
        let names = changes.clone().map(|change| change.measurement);
        let mut writer =
            self.begin_as(CHANGES_TAG, layout, device, |out| put_names(out, names), [time].into_iter());
        put_prefixed(writer.out, shared);
        for Change { value, kind, details, .. } in changes {
            writer.out.push(kind as u8);
            put_prefixed(writer.out, details);
            writer.values([Some(&value)].into_iter());
        }
    }

    /// Appends one row whose `names` and `columns` are encoded already.
    pub fn push_encoded_row(
        &mut self,
        layout: Layout<'_>,
        device: &str,
        names: &[u8],
        time: i64,
        columns: &[u8],
    ) {
        let put_names = |out: &mut Vec<u8>| out.extend_from_slice(names);
        self.begin_as(BATCH_TAG, layout, device, put_names, [time].into_iter())
            .out
            .extend_from_slice(columns);
    }

    /// Starts a batch. The caller then writes one column for each name, with one cell for each time.
    pub fn begin(
        &mut self,
        device: &str,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        times: impl ExactSizeIterator<Item = i64>,
    ) -> BatchWriter<'_> {
        self.begin_in(Layout::Unknown, device, names, times)
    }

    /// Does the same as [`Self::begin`] for a device whose layout is known.
    pub fn begin_in(
        &mut self,
        layout: Layout<'_>,
        device: &str,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        times: impl ExactSizeIterator<Item = i64>,
    ) -> BatchWriter<'_> {
        self.begin_as(BATCH_TAG, layout, device, |out| put_names(out, names), times)
    }

    fn begin_as(
        &mut self,
        tag: u8,
        layout: Layout<'_>,
        device: &str,
        put_names: impl FnOnce(&mut Vec<u8>),
        times: impl ExactSizeIterator<Item = i64>,
    ) -> BatchWriter<'_> {
        let out = &mut self.bytes;
        let start = out.len();
        // The zeros leave room for the lengths of the batch and of its shape.
        out.extend([0, 0, 0, 0, tag | layout.code() << LAYOUT_SHIFT, 0, 0, 0, 0]);
        put_prefixed(out, device.as_bytes());
        put_names(out);
        close_prefix(out, start + 5);
        layout.write(out);
        let rows = times.len();
        out.extend((rows as u32).to_be_bytes());
        out.reserve(rows * 8);
        for time in times {
            out.extend(time.to_be_bytes());
        }
        BatchWriter { out, start, rows }
    }
}

/// Writes the columns of one batch. Dropping the writer completes the batch.
pub struct BatchWriter<'a> {
    out: &'a mut Vec<u8>,
    /// Where the batch begins in `out`.
    start: usize,
    rows: usize,
}

impl BatchWriter<'_> {
    /// Writes a column of a fixed-width type whose values, nulls included, are already encoded.
    #[inline]
    pub fn fixed(&mut self, data_type: DataType, nulls: impl Iterator<Item = bool>, values: &[u8]) {
        self.head(data_type as u8, nulls);
        self.out.extend_from_slice(values);
    }

    /// Writes a column of a type whose width varies.
    pub fn varying<'b>(
        &mut self,
        data_type: DataType,
        cells: impl Iterator<Item = Option<&'b [u8]>> + Clone,
    ) {
        self.head(data_type as u8, cells.clone().map(|cell| cell.is_none()));
        self.with_ends(cells, |out, bytes| out.extend_from_slice(bytes));
    }

    /// Writes a column of any values, even of several types.
    pub fn values<'b, 'v: 'b>(&mut self, cells: impl Iterator<Item = Option<&'b Value<'v>>> + Clone) {
        let mut types = cells.clone().flatten().map(Value::data_type);
        let data_type = types.next().unwrap_or(DataType::Boolean);
        let nulls = cells.clone().map(|cell| cell.is_none());
        if types.any(|other| other != data_type) {
            self.head(MIXED, nulls);
            self.with_ends(cells, |out, value| {
                out.push(value.data_type() as u8);
                value.encode(out);
            });
            return;
        }
        self.head(data_type as u8, nulls);
        let Some(width) = data_type.width() else {
            self.with_ends(cells, |out, value| value.encode(out));
            return;
        };
        for cell in cells {
            match cell {
                Some(value) => value.encode(self.out),
                None => self.out.resize(self.out.len() + width, 0),
            }
        }
    }

    /// Writes a column's type code, and its bitmap of nulls if it has any.
    fn head(&mut self, type_code: u8, nulls: impl Iterator<Item = bool>) {
        let start = self.out.len();
        self.out.push(type_code);
        for (row, _) in nulls.enumerate().filter(|(_, null)| *null) {
            self.out.resize(start + 1 + self.rows.div_ceil(8), 0);
            self.set_bits(start, HAS_NULLS);
            self.set_bits(start + 1 + row / 8, 1 << (row % 8));
        }
    }

    fn set_bits(&mut self, at: usize, bits: u8) {
        if let Some(byte) = self.out.get_mut(at) {
            *byte |= bits;
        }
    }

    /// Writes values that vary in width: first where each ends, then the values as `put` encodes them.
    fn with_ends<T>(&mut self, cells: impl Iterator<Item = Option<T>>, put: impl Fn(&mut Vec<u8>, T)) {
        let ends = self.out.len();
        let values = ends + self.rows * 4;
        self.out.resize(values, 0);
        for (row, cell) in cells.enumerate() {
            if let Some(cell) = cell {
                put(self.out, cell);
            }
            let end = self.out.len() - values;
            set_u32(self.out, ends + row * 4, end);
        }
    }
}

impl Drop for BatchWriter<'_> {
    fn drop(&mut self) {
        close_prefix(self.out, self.start);
    }
}

/// Appends measurement names as a batch has them.
pub fn put_names(out: &mut Vec<u8>, names: impl IntoIterator<Item = impl AsRef<str>>) {
    for name in names {
        put_prefixed(out, name.as_ref().as_bytes());
    }
}

/// Fills in the length prefix at `at` with the number of bytes that follow it.
fn close_prefix(out: &mut [u8], at: usize) {
    set_u32(out, at, out.len() - at - 4);
}

fn set_u32(out: &mut [u8], at: usize, value: usize) {
    if let Some(place) = out.get_mut(at..).and_then(<[u8]>::first_chunk_mut) {
        *place = (value as u32).to_be_bytes();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn cell() -> impl Strategy<Value = Option<Value<'static>>> {
        proptest::option::of(prop_oneof![
            any::<bool>().prop_map(Value::Boolean),
            any::<i32>().prop_map(Value::Date),
            any::<i64>().prop_map(Value::Whole),
            (-1e9..1e9f64).prop_map(Value::Double),
            ".{0,5}".prop_map(|text| Value::Text(text.into())),
            any::<Vec<u8>>().prop_map(|bytes| Value::Blob(bytes.into())),
        ])
    }

    #[test]
    fn bits_past_the_last_row_are_no_nulls() {
        let mut written = Batches::default();
        written
            .begin("root.d", ["a"], [1, 2].into_iter())
            .values([None, Some(&Value::Boolean(true))].into_iter());
        let bitmap = written.bytes.len() - 3;
        written.bytes[bitmap] |= 0xfc;
        assert_eq!(written.iter().next().unwrap().points(), 1);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn cells_come_back_as_written(mixed in proptest::collection::vec(cell(), 1..20)) {
            let first_type = mixed.iter().flatten().next().map(Value::data_type);
            let uniform: Vec<_> = mixed
                .iter()
                .map(|cell| cell.clone().filter(|value| Some(value.data_type()) == first_type))
                .collect();
            let mut written = Batches::default();
            let mut writer = written.begin("root.d", ["a", "b"], (0..mixed.len()).map(|row| row as i64));
            writer.values(mixed.iter().map(Option::as_ref));
            writer.values(uniform.iter().map(Option::as_ref));
            drop(writer);

            let batch = written.iter().next().unwrap();
            let read: Vec<Vec<_>> = batch
                .columns()
                .map(|column| (0..batch.rows()).map(|row| column.get(row)).collect())
                .collect();
            prop_assert_eq!(batch.points(), mixed.iter().chain(&uniform).flatten().count());
            prop_assert_eq!(read, vec![mixed, uniform]);
        }
    }
}
