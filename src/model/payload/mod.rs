//! Decodes IoTDB's JSON payloads and our own two formats. Pure: bytes in, batches out.

mod decoded;
mod own;
mod single;
#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;
use std::iter::once;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

pub use decoded::Decoded;
pub use value::MAX_JSON_DEPTH;

use super::{DataType, Text, Value, path, without_bom};

/// One object in any of the forms. Other keys are ignored, as IoTDB ignores them.
#[derive(Deserialize)]
#[serde(expecting = "an object with a device")]
struct Object<'a> {
    #[serde(borrow)]
    device: Text<'a>,
    #[serde(borrow)]
    timestamp: Option<&'a RawValue>,
    #[serde(borrow)]
    timestamps: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    measurement: Option<Text<'a>>,
    #[serde(borrow)]
    measurements: Option<Vec<Text<'a>>>,
    #[serde(borrow, default, deserialize_with = "even_null")]
    value: Option<&'a RawValue>,
    #[serde(borrow)]
    values: Option<Vec<&'a RawValue>>,
    #[serde(borrow, alias = "dataTypes", alias = "data_types")]
    datatypes: Option<Vec<Text<'a>>>,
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

fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    <&RawValue>::deserialize(deserializer).map(Some)
}

/// Replaces what `out` holds. After an error that is meaningless: a message counts whole or not at all.
pub fn decode(payload: &[u8], out: &mut Decoded) -> Result<(), String> {
    let json = without_bom(payload).trim_ascii();
    out.clear();
    own::decode(json, out).map_or_else(|| decode_any(str::from_utf8(json).map_err(unreadable)?, out), Ok)
}

fn unreadable(cause: impl std::fmt::Display) -> String {
    format!("not one of the JSON payloads: {cause}")
}

fn decode_any(json: &str, out: &mut Decoded) -> Result<(), String> {
    out.clear();
    let is_list = json.starts_with('[');
    let objects: Vec<Object<'_>> = match is_list {
        true => serde_json::from_str(json),
        false => serde_json::from_str(json).map(|object| vec![object]),
    }
    .map_err(unreadable)?;
    let (mut number, mut known) = (1, Default::default());
    for run in objects.chunk_by(Object::is_same_row) {
        match run {
            [rows] if !rows.is_single() => decode_rows(rows, out),
            _ => single::decode_row(run, &mut known, out),
        }
        .map_err(|problem| if is_list { format!("element {number}: {problem}") } else { problem })?;
        number += run.len();
    }
    Ok(())
}

/// IoTDB's two forms.
fn decode_rows(object: &Object<'_>, out: &mut Decoded) -> Result<(), String> {
    let device = path::canonical_device(&object.device.0).map_err(|cause| format!("device: {cause}"))?;
    let (names, times, cells) = match object {
        Object {
            measurements: Some(names),
            values: Some(values),
            timestamp: Some(time),
            timestamps: None,
            ..
        } => {
            (names_of(names)?, vec![value::timestamp(time)?], object.cells(names, once(Ok(values.clone())))?)
        }
        Object {
            measurements: Some(names),
            values: Some(rows),
            timestamp: None,
            timestamps: Some(times),
            ..
        } => {
            same_count("timestamps", times.len(), "rows of values", rows.len())?;
            let rows = rows.iter().map(|row| {
                Vec::deserialize(*row).map_err(|_| "with `timestamps`, `values` is a list of rows".into())
            });
            (
                names_of(names)?,
                times.iter().copied().map(value::timestamp).collect::<Result<_, _>>()?,
                object.cells(names, rows)?,
            )
        }
        _ => {
            return Err("expected `timestamp` or `timestamps` with `measurements` and `values`, \
                        or `timestamp` with `measurement` and `value`"
                .into());
        }
    };
    out.set_precision(None);
    let mut batch = out.batches().begin(&device, &names, times.into_iter());
    for column in 0..names.len() {
        batch.values(cells.iter().skip(column).step_by(names.len()).map(Option::as_ref));
    }
    Ok(())
}

impl<'a> Object<'a> {
    /// The rows' values, one row after the other.
    fn cells(
        &self,
        names: &[Text<'_>],
        rows: impl Iterator<Item = Result<Vec<&'a RawValue>, String>>,
    ) -> Result<Vec<Option<Value<'a>>>, String> {
        let types = self
            .datatypes
            .iter()
            .flatten()
            .map(|name| DataType::from_name(&name.0).ok_or("`datatypes` has an unknown type"));
        let types = types.collect::<Result<Vec<_>, _>>()?;
        if self.datatypes.is_some() {
            same_count("measurements", names.len(), "datatypes", types.len())?;
        }
        let mut cells = Vec::new();
        for row in rows {
            let row = row?;
            same_count("measurements", names.len(), "values in a row", row.len())?;
            for (column, (name, raw)) in names.iter().zip(row).enumerate() {
                let cell = value::read(raw, types.get(column).copied());
                cells.push(cell.map_err(|problem| format!("the value of {}: {problem}", name.0))?);
            }
        }
        Ok(cells)
    }
}

fn names_of<'a>(names: &'a [Text<'_>]) -> Result<Vec<Cow<'a, str>>, String> {
    names.iter().map(name_of).collect()
}

fn name_of<'a>(name: &'a Text<'_>) -> Result<Cow<'a, str>, String> {
    path::canonical_node(&name.0).map_err(|cause| format!("measurement: {cause}"))
}

fn same_count(what: &str, count: usize, other: &str, other_count: usize) -> Result<(), String> {
    if count != other_count {
        return Err(format!("{count} {what}, but {other_count} {other}"));
    }
    Ok(())
}
