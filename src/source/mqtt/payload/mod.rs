//! Decodes IoTDB's JSON payloads and our own template. Pure: bytes in, batches out.

#[cfg(test)]
mod tests;
mod value;

use std::borrow::Cow;
use std::iter::once;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::model::{Batches, DataType, Point, PointWriter, Text, Typed, Value, path, without_bom};

/// One object in any of the three forms. Other keys are ignored, as IoTDB ignores them.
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
}

fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    <&RawValue>::deserialize(deserializer).map(Some)
}

/// After an error, what was added to `out` is meaningless: a message counts whole or not at all.
pub fn decode(payload: &[u8], out: &mut Batches) -> Result<(), String> {
    let json = without_bom(payload).trim_ascii();
    let unreadable = |cause: serde_json::Error| format!("not one of the JSON payloads: {cause}");
    if !json.starts_with(b"[") {
        return decode_run(&[serde_json::from_slice(json).map_err(unreadable)?], out);
    }
    let objects: Vec<Object<'_>> = serde_json::from_slice(json).map_err(unreadable)?;
    let mut number = 1;
    for run in objects.chunk_by(Object::is_same_row) {
        decode_run(run, out).map_err(|problem| format!("element {number}: {problem}"))?;
        number += run.len();
    }
    Ok(())
}

/// Reads a message whose points have their `type`.
pub fn decode_typed(payload: &[u8]) -> Result<Batches, String> {
    let mut writer = PointWriter::default();
    for typed in serde_json::from_slice::<Vec<Typed<'_>>>(payload).map_err(|cause| cause.to_string())? {
        let Typed { device, measurement, timestamp, .. } = &typed;
        let value = value::read(typed.value, DataType::from_name(typed.type_name))?;
        value
            .into_iter()
            .for_each(|value| writer.push(&Point { device, measurement, timestamp: *timestamp, value }));
    }
    Ok(writer.take())
}

/// Takes one object, or several template objects that make up a row.
fn decode_run(run: &[Object<'_>], out: &mut Batches) -> Result<(), String> {
    let Some(first) = run.first() else { return Ok(()) };
    let device = path::canonical_device(&first.device.0).map_err(|cause| format!("device: {cause}"))?;
    let (names, times, cells) = match first {
        Object {
            measurements: Some(names),
            values: Some(values),
            timestamp: Some(time),
            timestamps: None,
            ..
        } => (names_of(names)?, vec![value::timestamp(time)?], first.cells(names, once(Ok(values.clone())))?),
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
                first.cells(names, rows)?,
            )
        }
        Object { timestamp: Some(time), .. } if first.point().is_some() => {
            let points = run
                .iter()
                .filter_map(Object::point)
                .map(|(name, raw)| Ok((name_of(name)?, cell(name, raw, None)?)));
            let (names, cells) = points.collect::<Result<_, String>>()?;
            (names, vec![value::timestamp(time)?], cells)
        }
        _ => {
            return Err("expected `timestamp` or `timestamps` with `measurements` and `values`, \
                        or `timestamp` with `measurement` and `value`"
                .into());
        }
    };
    let mut batch = out.begin(&device, &names, times.into_iter());
    for column in 0..names.len() {
        batch.values(cells.iter().skip(column).step_by(names.len()).map(Option::as_ref));
    }
    Ok(())
}

impl<'a> Object<'a> {
    /// The measurement and value, if this is a template object.
    fn point(&self) -> Option<(&Text<'a>, &'a RawValue)> {
        let is_template = self.measurements.is_none() && self.values.is_none() && self.timestamps.is_none();
        self.measurement.as_ref().zip(self.value).filter(|_| is_template)
    }

    fn is_same_row(&self, other: &Self) -> bool {
        let same_time = self.timestamp.map(RawValue::get) == other.timestamp.map(RawValue::get);
        same_time && self.device == other.device && self.point().is_some() && other.point().is_some()
    }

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
                cells.push(cell(name, raw, types.get(column).copied())?);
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

fn cell<'a>(
    name: &Text<'_>,
    raw: &'a RawValue,
    declared: Option<DataType>,
) -> Result<Option<Value<'a>>, String> {
    value::read(raw, declared).map_err(|problem| format!("the value of {}: {problem}", name.0))
}

fn same_count(what: &str, count: usize, other: &str, other_count: usize) -> Result<(), String> {
    if count != other_count {
        return Err(format!("{count} {what}, but {other_count} {other}"));
    }
    Ok(())
}
