//! The JSON object that stands for one point.

use std::borrow::Cow;
use std::io::Write;
use std::ops::{ControlFlow, Range};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Batch, Batches, Column, DataType, Kind, Precision, Value};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// The fixed template.
    #[default]
    Points,
    /// The same with the operation, the type and any details. It shows more than plain values.
    Changes,
    /// A row as IoTDB's MQTT service takes it.
    Iotdb,
    /// Each value is an object already.
    Alerts,
    /// The fixed template and `type`, for sinks that read their messages back.
    #[serde(skip)]
    Typed,
    /// Plain values and scripts' statements, written as changes are.
    #[serde(skip)]
    Cql,
}

impl Format {
    fn shows(self, kind: Kind) -> bool {
        kind == Kind::Value || self == if kind == Kind::Statement { Self::Cql } else { Self::Changes }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Style {
    pub format: Format,
    /// The timestamps' unit.
    pub precision: Precision,
    /// Another that is wanted.
    pub rescale: Option<Precision>,
}

/// Renders points. It owns only scratch space, and is kept to save allocations.
#[derive(Debug, Default)]
pub struct Template {
    pub style: Style,
    /// For each chosen column, an object up to the timestamp's digits.
    openings: Vec<u8>,
}

impl Template {
    pub fn of_changes(precision: Precision) -> Self {
        Self { style: Style { format: Format::Changes, precision, rescale: None }, ..Self::default() }
    }

    /// Renders the `chosen` columns row by row, each object followed by `separator`.
    ///
    /// A cell's number is its row times the batch's column count, plus its column. Rendering starts
    /// at `first_cell`. `rendered` gets each point's cell number and byte length, and may stop there.
    pub fn render(
        &mut self,
        batch: &Batch<'_>,
        chosen: &[u32],
        first_cell: u32,
        separator: u8,
        out: &mut Vec<u8>,
        mut rendered: impl FnMut(u32, usize) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        let (columns, width) = self.open(batch, chosen);
        let first_row = first_cell.checked_div(width).unwrap_or(0);
        let mut digits = itoa::Buffer::new();
        for (row, time) in (0u32..).zip(batch.times()).skip(first_row as usize) {
            let time = self.style.rescale.map_or(time, |to| to.of_nanos(self.style.precision.nanos(time)));
            let time = digits.format(time).as_bytes();
            for (index, column, opening) in &columns {
                let cell = row.saturating_mul(width).saturating_add(*index);
                let Some(value) = column.get(row as usize).filter(|_| cell >= first_cell) else {
                    continue;
                };
                let start = out.len();
                let opening = self.openings.get(opening.clone()).unwrap_or_default();
                put_object(out, self.style.format, [opening, time], &value);
                if matches!(self.style.format, Format::Changes | Format::Cql) {
                    put_change(out, batch, column, &value, self.style.precision);
                }
                out.push(separator);
                rendered(cell, out.len() - start)?;
            }
        }
        ControlFlow::Continue(())
    }

    /// All points as one JSON array.
    pub fn message(&mut self, batches: &Batches) -> Vec<u8> {
        let mut out = vec![b'['];
        for batch in batches.iter() {
            let all = batch.all_columns();
            let _never_breaks =
                self.render(&batch, &all, 0, b',', &mut out, |_, _| ControlFlow::Continue(()));
        }
        out.pop_if(|last| *last == b',');
        out.push(b']');
        out
    }

    /// Writes the chosen columns' openings. Also returns how many columns the batch has.
    fn open<'a>(&mut self, batch: &Batch<'a>, chosen: &[u32]) -> (Vec<(u32, Column<'a>, Range<usize>)>, u32) {
        let out = &mut self.openings;
        out.clear();
        out.extend_from_slice(b"{\"device\":");
        put_text(out, batch.device());
        let is_row = self.style.format == Format::Iotdb;
        out.extend_from_slice(if is_row { b",\"measurements\":[" } else { b",\"measurement\":" });
        let shared = 0..out.len();

        let mut columns = Vec::with_capacity(chosen.len());
        let mut width = 0;
        for (column, is_chosen) in batch.flagged_columns(chosen) {
            if is_chosen && self.style.format.shows(column.kind) {
                let start = out.len();
                out.extend_from_within(shared.clone());
                put_text(out, column.name());
                out.extend_from_slice(if is_row { b"],\"timestamp\":" } else { b",\"timestamp\":" });
                columns.push((width, column, start..out.len()));
            }
            width += 1;
        }
        (columns, width)
    }
}

#[inline]
fn put_object(out: &mut Vec<u8>, format: Format, [opening, time]: [&[u8]; 2], value: &Value<'_>) {
    if format == Format::Alerts {
        return out.extend_from_slice(value.text().as_bytes());
    }
    out.extend_from_slice(opening);
    out.extend_from_slice(time);
    if format == Format::Iotdb {
        out.extend_from_slice(b",\"values\":[");
    } else {
        out.extend_from_slice(b",\"value\":");
    }
    // IoTDB has no type for JSON.
    let value = match (format, value) {
        (Format::Iotdb | Format::Typed, Value::Json(json)) => &Value::Text(Cow::Borrowed(json)),
        _ => value,
    };
    put_value(out, value);
    let _infallible = match (format, value.data_type()) {
        (Format::Changes | Format::Cql, _) => return,
        (Format::Points | Format::Alerts, _) => Ok(()),
        (Format::Iotdb, DataType::Whole | DataType::Digits) => write!(out, "]"),
        (Format::Iotdb, data_type) => write!(out, "],\"datatypes\":[\"{}\"]", data_type.name()),
        (Format::Typed, data_type) => write!(out, ",\"type\":\"{}\"", data_type.name()),
    };
    out.push(b'}');
}

/// Ends an object of the `changes` format.
#[inline]
fn put_change(
    out: &mut Vec<u8>,
    batch: &Batch<'_>,
    column: &Column<'_>,
    value: &Value<'_>,
    precision: Precision,
) {
    out.extend_from_slice(b",\"op\":\"");
    out.extend_from_slice(column.kind.op().as_bytes());
    if column.kind != Kind::Value && *value == Value::NONE {
        out.extend_from_slice(b"\",\"type\":null,\"precision\":\"");
    } else {
        out.extend_from_slice(b"\",\"type\":\"");
        out.extend_from_slice(value.data_type().name().as_bytes());
        out.extend_from_slice(b"\",\"precision\":\"");
    }
    out.extend_from_slice(precision.name().as_bytes());
    out.push(b'"');
    if let Some(shared) = batch.details {
        out.extend_from_slice(shared);
        out.extend_from_slice(column.details);
    }
    out.push(b'}');
}

#[inline]
pub fn put_value(out: &mut Vec<u8>, value: &Value<'_>) {
    match value {
        Value::Boolean(true) => out.extend_from_slice(b"true"),
        Value::Boolean(false) => out.extend_from_slice(b"false"),
        Value::Int32(number) => out.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes()),
        Value::Int64(number) | Value::Timestamp(number) | Value::Whole(number) => {
            out.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes());
        }
        Value::Float(number) => put_float(out, *number),
        Value::Double(number) => put_float(out, *number),
        Value::Text(text) | Value::String(text) => put_text(out, text),
        Value::Digits(json) | Value::Json(json) => out.extend_from_slice(json.as_bytes()),
        Value::Date(date) => {
            let (year, rest) = (date / 10_000, date.unsigned_abs() % 10_000);
            let _infallible = write!(out, "\"{year:04}-{:02}-{:02}\"", rest / 100, rest % 100);
        }
        Value::Blob(bytes) => {
            let _infallible = write!(out, "\"0x{}\"", hex::encode(bytes));
        }
    }
}

#[inline]
fn put_float<F: zmij::Float + Into<f64>>(out: &mut Vec<u8>, number: F) {
    let wide: f64 = number.into();
    if wide.is_finite() {
        out.extend_from_slice(zmij::Buffer::new().format_finite(number).as_bytes());
    } else if wide.is_nan() {
        out.extend_from_slice(b"\"NaN\"");
    } else if wide > 0.0 {
        out.extend_from_slice(b"\"Infinity\"");
    } else {
        out.extend_from_slice(b"\"-Infinity\"");
    }
}

pub fn put_text(out: &mut Vec<u8>, text: &str) {
    let _infallible = serde_json::to_writer(out, text);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Batches;
    use crate::testing::lines;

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
