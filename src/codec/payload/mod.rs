//! Decodes IoTDB's JSON payloads and our own two formats. Pure: bytes in, batches out.

mod decoded;
mod lists;
mod own;
mod row;
mod single;
#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

pub use decoded::{Context, Decoded, WholeMessage};
pub use lists::{MAX_COLUMNS, each_item};
pub use value::MAX_JSON_DEPTH;

use crate::model::{DataType, Text, Value, path, without_bom};
use lists::{List, MAX_ROWS};

/// The most cells in one batch. A larger block of rows is cut into several batches, since its values wait in
/// memory until their batch ends.
const MAX_BATCH_CELLS: usize = 1 << 16;
/// The most single points of one device and time that make one row.
const MAX_ROW_OBJECTS: usize = 8192;
/// The error for an object that fits none of the forms.
const NO_FORM: &str = "expected `timestamp` or `timestamps` with `measurements` and `values`, \
                       or `timestamp` with `measurement` and `value`";

/// One object in any of the forms. Other keys are ignored, as IoTDB ignores them.
#[derive(Deserialize)]
#[serde(expecting = "an object with a device")]
struct PointObject<'a> {
    #[serde(borrow)]
    device: Text<'a>,
    #[serde(borrow)]
    timestamp: Option<&'a RawValue>,
    #[serde(borrow)]
    timestamps: Option<List<&'a RawValue, MAX_ROWS>>,
    // Other names for the time. An object that uses one is refused, and must not get its arrival time.
    time: Option<&'a RawValue>,
    ts: Option<&'a RawValue>,
    #[serde(rename = "Timestamp")]
    capitalised_timestamp: Option<&'a RawValue>,
    #[serde(borrow)]
    measurement: Option<Text<'a>>,
    #[serde(borrow)]
    measurements: Option<List<Text<'a>, MAX_COLUMNS>>,
    #[serde(borrow, default, deserialize_with = "even_null")]
    value: Option<&'a RawValue>,
    #[serde(borrow)]
    values: Option<List<&'a RawValue, MAX_ROWS>>,
    #[serde(borrow, alias = "dataTypes", alias = "data_types")]
    datatypes: Option<List<Text<'a>, MAX_COLUMNS>>,
    // The remaining keys belong to the `changes` format.
    #[serde(borrow)]
    op: Option<&'a RawValue>,
    r#type: Option<&'a RawValue>,
    precision: Option<&'a RawValue>,
    key: Option<&'a RawValue>,
    cql_type: Option<&'a RawValue>,
    write_time: Option<&'a RawValue>,
    ttl: Option<&'a RawValue>,
    expires: Option<&'a RawValue>,
    marks_row: Option<&'a RawValue>,
    element: Option<&'a RawValue>,
    elements: Option<&'a RawValue>,
    range: Option<&'a RawValue>,
    rows: Option<&'a RawValue>,
    not_null: Option<&'a RawValue>,
}

/// Deserializes a key that is present as `Some`, even if its value is `null`.
fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    <&RawValue>::deserialize(deserializer).map(Some)
}

/// Decodes a message, and replaces the content of `out` with it. After an error `out` is meaningless: a
/// message counts whole or not at all.
pub fn decode(payload: &[u8], out: &mut Decoded) -> Result<(), String> {
    decode_with(payload, out, &mut WholeMessage)
}

/// Decodes like [`decode`], but `context` may take parts of the message. A later error makes those parts
/// meaningless too.
pub fn decode_with(payload: &[u8], out: &mut Decoded, context: &mut dyn Context) -> Result<(), String> {
    let json = without_bom(payload).trim_ascii();
    out.clear();
    if own::decode(json, out).is_some() {
        return Ok(());
    }
    let json = str::from_utf8(json).map_err(unreadable)?;
    if row::decode(json, out).is_some() {
        return Ok(());
    }
    decode_any(json, out, context)
}

/// The general decoder, which reads every form and words the errors.
fn decode_any(json: &str, out: &mut Decoded, context: &mut dyn Context) -> Result<(), String> {
    out.clear();
    if json.starts_with('[') {
        return decode_list(json, out, context);
    }
    decode_run(
        &[serde_json::from_str(json).map_err(unreadable)?],
        &mut single::KnownDevice::default(),
        out,
        context,
    )
}

fn unreadable(cause: impl std::fmt::Display) -> String {
    format!("not one of the JSON payloads: {cause}; a stream can read other shapes")
}

/// Decodes a list of objects, and holds only the objects of one row in memory at a time.
fn decode_list(json: &str, out: &mut Decoded, context: &mut dyn Context) -> Result<(), String> {
    let mut run = Vec::new();
    let mut number = 1;
    let mut known = single::KnownDevice::default();
    let mut end_run = |run: &mut Vec<PointObject<'_>>| {
        let decoded = decode_run(run, &mut known, out, context);
        let decoded = decoded.map_err(|problem| format!("element {number}: {problem}"));
        number += run.len();
        run.clear();
        decoded
    };
    // Our own error is kept apart, since serde_json would add a line and a column to it.
    let mut refusal = None;
    let mut reader = serde_json::Deserializer::from_str(json);
    let read = each_item(&mut reader, |object: PointObject<'_>| {
        if run.len() == MAX_ROW_OBJECTS || !object.continues(&run) {
            end_run(&mut run).inspect_err(|problem| refusal = Some(problem.clone()))?;
        }
        run.push(object);
        Ok(())
    });
    read.and_then(|()| reader.end()).map_err(|cause| refusal.unwrap_or_else(|| unreadable(cause)))?;
    end_run(&mut run)
}

/// Decodes a run of objects: either one object in IoTDB's forms, or the single points of one row.
fn decode_run(
    run: &[PointObject<'_>],
    known: &mut single::KnownDevice,
    out: &mut Decoded,
    context: &mut dyn Context,
) -> Result<(), String> {
    match run {
        [rows] if !rows.is_single() => decode_rows(rows, out, context)?,
        _ => single::decode_row(run, known, out, context)?,
    }
    out.offer_part(context)
}

/// Decodes an object in one of IoTDB's two forms: one row with `timestamp`, or several with `timestamps`.
fn decode_rows(object: &PointObject<'_>, out: &mut Decoded, context: &mut dyn Context) -> Result<(), String> {
    let device = path::canonical_device(&object.device.0).map_err(|cause| format!("device: {cause}"))?;
    let (Some(written), Some(values)) = (&object.measurements, &object.values) else {
        return Err(NO_FORM.into());
    };
    let names = names_of(written)?;
    let types = object.types(written.len())?;
    let mut cells = Vec::new();
    let Some(times) = &object.timestamps else {
        let timestamp = object.timestamp(&device, context)?;
        read_row(&device, written, &types, values, &mut cells, context)?;
        write_rows(&device, &names, &[timestamp], &cells, out);
        return Ok(());
    };
    if object.timestamp.is_some() {
        return Err(NO_FORM.into());
    }
    same_count("timestamps", times.len(), "rows of values", values.len())?;
    let rows_in_a_batch = (MAX_BATCH_CELLS / names.len().max(1)).max(1);
    for (times, rows) in times.chunks(rows_in_a_batch).zip(values.chunks(rows_in_a_batch)) {
        let times = times.iter().copied().map(value::timestamp).collect::<Result<Vec<_>, _>>()?;
        cells.clear();
        for row in rows {
            let row = List::<_, MAX_COLUMNS>::deserialize(*row).map_err(|_| {
                format!("with `timestamps`, `values` is a list of rows, each of at most {MAX_COLUMNS} values")
            })?;
            read_row(&device, written, &types, &row, &mut cells, context)?;
        }
        write_rows(&device, &names, &times, &cells, out);
        out.offer_part(context)?;
    }
    Ok(())
}

/// Reads one row's values, and appends them to `cells`.
fn read_row<'a>(
    device: &str,
    names: &[Text<'_>],
    types: &[DataType],
    row: &[&'a RawValue],
    cells: &mut Vec<Option<Value<'a>>>,
    context: &mut dyn Context,
) -> Result<(), String> {
    same_count("measurements", names.len(), "values in a row", row.len())?;
    for (column, (name, raw)) in names.iter().zip(row).enumerate() {
        let on_change = || context.note_changed_text(device, &name.0);
        let cell = value::as_iotdb_reads(raw, types.get(column).copied(), on_change);
        cells.push(cell.map_err(|problem| format!("the value of {}: {problem}", name.0))?);
    }
    Ok(())
}

/// Writes rows as one batch. `cells` has their values, one row after the other.
fn write_rows(
    device: &str,
    names: &[Cow<'_, str>],
    times: &[i64],
    cells: &[Option<Value<'_>>],
    out: &mut Decoded,
) {
    out.set_precision(None);
    let mut batch = out.batches().begin(device, names, times.iter().copied());
    for column in 0..names.len() {
        batch.values(cells.iter().skip(column).step_by(names.len()).map(Option::as_ref));
    }
}

impl PointObject<'_> {
    /// Returns the object's own timestamp, or else its arrival time.
    fn timestamp(&self, device: &str, context: &mut dyn Context) -> Result<i64, String> {
        match self.timestamp {
            Some(written) => value::timestamp(written),
            None if self.time.or(self.ts).or(self.capitalised_timestamp).is_some() => {
                Err("the object has its time under another key; the key for the time is `timestamp`".into())
            }
            None => context.arrival_time(device).ok_or_else(|| NO_FORM.into()),
        }
    }

    /// Returns the declared type of each measurement, or an empty list if the object declares none.
    fn types(&self, measurements: usize) -> Result<Vec<DataType>, String> {
        let Some(names) = &self.datatypes else { return Ok(Vec::new()) };
        let types =
            names.iter().map(|name| DataType::from_name(&name.0).ok_or("`datatypes` has an unknown type"));
        let types = types.collect::<Result<Vec<_>, _>>()?;
        same_count("measurements", measurements, "datatypes", types.len())?;
        Ok(types)
    }
}

fn names_of<'a>(names: &'a [Text<'_>]) -> Result<Vec<Cow<'a, str>>, String> {
    names.iter().map(name_of).collect()
}

/// Returns a measurement's name in canonical form.
fn name_of<'a>(name: &'a Text<'_>) -> Result<Cow<'a, str>, String> {
    path::canonical_node(&name.0).map_err(|cause| format!("measurement: {cause}"))
}

/// Fails unless the two counts are equal. `what` and `other` name them in the error.
fn same_count(what: &str, count: usize, other: &str, other_count: usize) -> Result<(), String> {
    if count != other_count {
        return Err(format!("{count} {what}, but {other_count} {other}"));
    }
    Ok(())
}
