//! Renders each point as a JSON object, in one of the shared formats.

use std::ops::{ControlFlow, Range};

use super::assembly::{self, Assembly, Parts};
use super::names::{NameCache, put_name};
use crate::model::{Batch, Batches, Column, DataType, Kind, Precision, Value, put_value};

/// The JSON forms of a point that several sinks and commands share.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Format {
    /// The fixed template, which shows only plain values.
    #[default]
    Points,
    /// The fixed template with the operation, the type and any details. This format also shows deletes and
    /// parts of collections.
    Changes,
    /// Like `Changes`, but also shows scripts' statements. Dead letters and dry runs use this format.
    Full,
    /// Each value is an alert's JSON object already.
    Alerts,
}

impl Format {
    /// Whether this format renders columns of that kind.
    pub fn shows(self, kind: Kind) -> bool {
        match self {
            Self::Points | Self::Alerts => kind == Kind::Value,
            Self::Changes => kind != Kind::Statement,
            Self::Full => true,
        }
    }
}

/// How points are rendered: the format, and the unit of their timestamps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Style {
    pub format: Format,
    /// The timestamps' unit.
    pub precision: Precision,
    /// The unit to convert the timestamps to, if another is wanted.
    pub rescale: Option<Precision>,
}

/// Renders points. A template owns only scratch space and a cache, and is kept to save work.
#[derive(Debug, Default)]
pub struct Template {
    pub style: Style,
    /// The text that the objects of a batch repeat, besides their measurements.
    parts: Vec<u8>,
    names: NameCache,
    /// An empty list that is kept for its allocation.
    spare_columns: Vec<ChosenColumn<'static>>,
    /// The fast path's buffer, allocated at first use.
    assembly: Option<Box<[u8; assembly::LEN]>>,
}

/// A column to render.
#[derive(Debug)]
struct ChosenColumn<'a> {
    index: u32,
    column: Column<'a>,
    /// Where the text after the value is in [`Template::parts`], if that is the same for every cell.
    ending: Option<Range<usize>>,
}

impl Template {
    /// Makes a template for the `changes` format.
    pub fn of_changes(precision: Precision) -> Self {
        Self { style: Style { format: Format::Changes, precision, rescale: None }, ..Self::default() }
    }

    /// Renders the `chosen` columns row by row, each object followed by `separator`.
    ///
    /// A cell's number is its row times the batch's column count, plus its column. Rendering starts
    /// at `first_cell`. `rendered` gets each point's cell number and byte length, and may stop there.
    #[inline]
    pub fn render(
        &mut self,
        batch: &Batch<'_>,
        chosen: &[u32],
        first_cell: u32,
        separator: u8,
        out: &mut Vec<u8>,
        rendered: impl FnMut(u32, usize) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let mut columns = std::mem::take(&mut self.spare_columns);
        let device = self.write_parts(batch, chosen, separator, &mut columns);
        let flow = self.render_rows(batch, (&device, &columns), first_cell, separator, out, rendered);
        // Collecting in place keeps the allocation, and ends the borrow of the batch.
        self.spare_columns = columns.into_iter().map_while(|_| None).collect();
        flow
    }

    /// Renders the rows. `columns`, and the place of the `device` part, come from [`Self::write_parts`].
    #[inline(always)]
    fn render_rows(
        &mut self,
        batch: &Batch<'_>,
        (device, columns): (&Range<usize>, &[ChosenColumn<'_>]),
        first_cell: u32,
        separator: u8,
        out: &mut Vec<u8>,
        mut rendered: impl FnMut(u32, usize) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let Some(names) = self.names.get(batch.encoded_names()) else { return ControlFlow::Continue(()) };
        let width = names.places.len() as u32;
        let style = self.style;
        let first_row = first_cell.checked_div(width).unwrap_or(0);
        let mut assembly = Assembly::new(self.assembly.get_or_insert_with(|| [0; assembly::LEN].into()));
        let row_start = self.parts.len();
        for (row, time) in (0u32..).zip(batch.times()).skip(first_row as usize) {
            self.parts.truncate(row_start);
            style.put_time(&mut self.parts, time);
            let time = row_start..self.parts.len();
            self.parts.extend_from_slice(&assembly::SPARE);
            let text = self.parts.as_slice();
            let row_cell = row.saturating_mul(width);
            let row = row as usize;
            for ChosenColumn { index, column, ending } in columns {
                let cell = row_cell.saturating_add(*index);
                if cell < first_cell || column.is_null(row) {
                    continue;
                }
                let Some(name) = names.places.get(*index as usize) else { continue };
                let device = (text, device);
                let name = (names.text.as_slice(), name);
                let time = (text, &time);
                // The fast path takes finite numbers and booleans whose ending is known.
                let assembled_len = ending.as_ref().and_then(|ending| {
                    assembly.put(Parts { device, name, time, ending: (text, ending) }, column, row)
                });
                if assembled_len.is_none() || assembly.is_full() {
                    assembly.empty_into(out);
                }
                // The general path writes any other cell straight to `out`.
                let len = assembled_len.or_else(|| {
                    let start = out.len();
                    let value = column.get(row)?;
                    for (text, part) in [device, name, time] {
                        out.extend_from_slice(text.get(part.clone())?);
                    }
                    style.finish(out, start, batch, column, &value);
                    out.push(separator);
                    Some(out.len() - start)
                });
                if len.is_some_and(|len| rendered(cell, len).is_break()) {
                    assembly.empty_into(out);
                    return ControlFlow::Break(());
                }
            }
        }
        assembly.empty_into(out);
        ControlFlow::Continue(())
    }

    /// Renders all points as one JSON array.
    pub fn message(&mut self, batches: &Batches) -> Vec<u8> {
        let mut out = vec![b'['];
        for batch in batches.iter() {
            let all = batch.all_columns();
            // The callback never stops the rendering.
            let _ = self.render(&batch, &all, 0, b',', &mut out, |_, _| ControlFlow::Continue(()));
        }
        out.pop_if(|last| *last == b',');
        out.push(b']');
        out
    }

    /// Writes the parts for the device and for the chosen columns, and adds those to `columns`. Returns the place of
    /// the device's part.
    fn write_parts<'a>(
        &mut self,
        batch: &Batch<'a>,
        chosen: &[u32],
        separator: u8,
        columns: &mut Vec<ChosenColumn<'a>>,
    ) -> Range<usize> {
        let style = self.style;
        let out = &mut self.parts;
        out.clear();
        out.extend_from_slice(b"{\"device\":");
        put_name(out, batch.device_bytes());
        out.extend_from_slice(b",\"measurement\":");
        let device = 0..out.len();

        let mut upcoming = chosen.iter().peekable();
        // Consecutive columns of one type use the same ending.
        let mut last_type = None;
        let mut last_ending = 0..0;
        let is_plain = batch.details.is_none() && style.format != Format::Alerts;
        for (index, column) in batch.columns().enumerate() {
            let index = index as u32;
            if upcoming.next_if_eq(&&index).is_some() && style.format.shows(column.kind) {
                let uniform = column.data_type.filter(|one| is_plain && one.width().is_some());
                if uniform.is_some() && uniform != last_type {
                    let start = out.len();
                    style.put_ending(out, uniform, Kind::Value, [&[]; 2]);
                    out.push(separator);
                    last_type = uniform;
                    last_ending = start..out.len();
                }
                columns.push(ChosenColumn { index, column, ending: uniform.map(|_| last_ending.clone()) });
            }
        }
        device
    }
}

impl Style {
    /// Converts a timestamp to the unit that is wanted.
    #[inline]
    pub fn rescaled(self, time: i64) -> i64 {
        self.rescale.map_or(time, |to| to.of_nanos(self.precision.nanos(time)))
    }

    /// Writes all that stands between an object's measurement and its value.
    fn put_time(self, out: &mut Vec<u8>, time: i64) {
        out.extend_from_slice(b",\"timestamp\":");
        out.extend_from_slice(itoa::Buffer::new().format(self.rescaled(time)).as_bytes());
        out.extend_from_slice(b",\"value\":");
    }

    /// Writes a value of any type and its ending, for the object that begins at `start`.
    fn finish(
        self,
        out: &mut Vec<u8>,
        start: usize,
        batch: &Batch<'_>,
        column: &Column<'_>,
        value: &Value<'_>,
    ) {
        if self.format == Format::Alerts {
            out.truncate(start);
            out.extend_from_slice(value.text().as_bytes());
            return;
        }
        put_value(out, value);
        let data_type = (column.kind == Kind::Value || *value != Value::NONE).then(|| value.data_type());
        self.put_ending(out, data_type, column.kind, [batch.details.unwrap_or_default(), column.details]);
    }

    /// Writes all that follows an object's value, up to its closing brace.
    fn put_ending(self, out: &mut Vec<u8>, data_type: Option<DataType>, kind: Kind, details: [&[u8]; 2]) {
        if matches!(self.format, Format::Changes | Format::Full) {
            let (name, quote) = data_type.map_or(("null", ""), |data_type| (data_type.name(), "\""));
            let unit = self.precision.name();
            for part in
                [",\"op\":\"", kind.op(), "\",\"type\":", quote, name, quote, ",\"precision\":\"", unit, "\""]
            {
                out.extend_from_slice(part.as_bytes());
            }
            for members in details {
                out.extend_from_slice(members);
            }
        }
        out.push(b'}');
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{lines, seeded};

    #[test]
    fn values_are_spelt_as_the_manual_says() {
        for (value, expected) in [
            (Value::Double(1.0), "1.0"),
            (Value::Double(-0.0), "-0.0"),
            (Value::Double(1e21), "1e+21"),
            (Value::Float(0.1), "0.1"),
            (Value::Float(f32::NAN), r#""NaN""#),
            (Value::Double(f64::INFINITY), r#""Infinity""#),
            (Value::Float(f32::NEG_INFINITY), r#""-Infinity""#),
            (Value::Int64(i64::MIN), "-9223372036854775808"),
            (Value::Whole(20), "20"),
            (Value::Date(20260131), r#""2026-01-31""#),
            (Value::Blob(vec![0xca, 0xfe].into()), r#""0xcafe""#),
            (Value::Text("a\"\\\n温".into()), r#""a\"\\\n温""#),
        ] {
            let mut batches = Batches::default();
            batches.begin("root.`d\"`", ["s"], [7].into_iter()).values([Some(&value)].into_iter());
            let object =
                format!(r#"{{"device":"root.`d\"`","measurement":"s","timestamp":7,"value":{expected}}}"#);
            assert_eq!(lines(&batches), [object]);
        }
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn objects_of_any_length_and_type_are_those_that_their_values_give(
            device in "root\\.(d{1,80}|d{3900,4200})",
            columns in prop::collection::vec(("s{1,40}|s{600}", 0..7usize), 1..6),
            cells in prop::collection::vec(prop::option::of((any::<i64>(), 0..9i32)), 1..60),
        ) {
            let value = |kind: usize, (bits, places): (i64, i32)| {
                [
                    Value::Double((bits % 10i64.pow(places as u32 + 2)) as f64 / 10f64.powi(places)),
                    Value::Double(if places == 0 { f64::NAN } else { f64::from_bits(bits as u64) }),
                    Value::Float(f32::from_bits(bits as u32)),
                    Value::Int32(bits as i32),
                    Value::Int64(bits),
                    Value::Boolean(bits < 0),
                    Value::Text(bits.to_string().into()),
                ][kind].clone()
            };
            let times = cells.iter().map(|cell| cell.map_or(0, |(bits, _)| bits));
            let mut batches = Batches::default();
            let mut writer = batches.begin(&device, columns.iter().map(|(name, _)| name), times);
            for (_, kind) in &columns {
                let values = Vec::from_iter(cells.iter().map(|cell| cell.map(|cell| value(*kind, cell))));
                writer.values(values.iter().map(Option::as_ref));
            }
            drop(writer);
            let expected = batches.iter().flat_map(Batch::each_point).map(|point| {
                let name = point.measurement;
                let time = point.timestamp;
                let mut value = Vec::new();
                put_value(&mut value, &point.value);
                let value = String::from_utf8(value).unwrap();
                format!(r#"{{"device":"{device}","measurement":"{name}","timestamp":{time},"value":{value}}}"#)
            });
            prop_assert_eq!(lines(&batches), Vec::from_iter(expected));
        }
    }

    #[test]
    fn rendering_resumes_at_a_cell_and_passes_over_nulls_and_other_columns() {
        let one = Value::Int32(1);
        let mut batches = Batches::default();
        let mut writer = batches.begin("root.d", ["a", "b", "c"], [10, 20, 30].into_iter());
        for cells in [[Some(&one); 3], [Some(&one); 3], [Some(&one), Some(&one), None]] {
            writer.values(cells.into_iter());
        }
        drop(writer);
        let mut cells = Vec::new();
        let batch = batches.iter().next().unwrap();
        let _ = Template::default().render(&batch, &[0, 2], 4, b',', &mut Vec::new(), |cell, _| {
            cells.push(cell);
            ControlFlow::Continue(())
        });
        assert_eq!(cells, [5, 6]);
    }
}
