//! Decodes objects that stand for one point or change: the fixed template, and the `changes` format.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::{Context, Decoded, PointObject, name_of, value};
use crate::model::{Change, Kind, Point, Precision, Value, WHOLE_ROW, path, put_detail};

impl<'a> PointObject<'a> {
    /// Whether this object stands for one point or change, rather than for rows in IoTDB's forms.
    pub(super) fn is_single(&self) -> bool {
        let is_row = self.measurements.is_some() || self.values.is_some() || self.timestamps.is_some();
        let is_change = self.timestamp.is_some() && self.stated_precision().is_some();
        !is_row && self.measurement.is_some() && (self.value.is_some() || is_change)
    }

    /// Whether this object belongs to the same row as the objects in `row`. Without timestamps, a repeated
    /// measurement begins the next row.
    pub(super) fn continues(&self, row: &[Self]) -> bool {
        let is_repeated = || row.iter().any(|earlier| earlier.measurement == self.measurement);
        row.last().is_none_or(|last| last.is_same_row(self) && (self.timestamp.is_some() || !is_repeated()))
    }

    fn is_same_row(&self, other: &Self) -> bool {
        let row = |object: &Self| {
            [object.timestamp, object.precision, object.key].map(|raw| raw.map(RawValue::get))
        };
        self.is_single() && other.is_single() && self.device == other.device && row(self) == row(other)
    }

    /// Returns the raw `precision` of an object of the `changes` format. Other objects give `None`, and that
    /// format's keys are ignored in them like any unknown key.
    fn stated_precision(&self) -> Option<&'a str> {
        self.op.and(self.precision).map(RawValue::get)
    }

    /// Returns the keys of the `changes` format that are passed on unchanged, each with its value.
    fn details(&self) -> [(&'static str, Option<&'a RawValue>); 10] {
        [
            ("cql_type", self.cql_type),
            ("write_time", self.write_time),
            ("ttl", self.ttl),
            ("expires", self.expires),
            ("marks_row", self.marks_row),
            ("element", self.element),
            ("elements", self.elements),
            ("range", self.range),
            ("rows", self.rows),
            ("not_null", self.not_null),
        ]
    }

    /// Whether this object is an ordinary point, with no `key` and no details.
    fn is_plain(&self) -> bool {
        self.stated_precision().is_none()
            || (self.op.is_some_and(|op| op.get() == "\"insert\"")
                && self.key.is_none()
                && self.details().iter().all(|(_, detail)| detail.is_none()))
    }

    fn read_value(&self) -> Result<Option<Value<'a>>, String> {
        let name = self.measurement.as_ref().map_or("", |name| &name.0);
        let type_name = self.stated_precision().and(self.r#type);
        let value = self.value.map(|raw| value::of_single(raw, type_name)).transpose();
        value.map(Option::flatten).map_err(|problem| format!("the value of {name}: {problem}"))
    }

    /// Reads the object as a change. Returns its measurement, value, kind and details.
    fn read_change(&self) -> Result<(Cow<'_, str>, Value<'a>, Kind, Vec<u8>), String> {
        let value = self.read_value()?;
        let mut details = Vec::new();
        let kind = match self.op.map(RawValue::get) {
            Some("\"delete\"") => Kind::Delete,
            Some("\"insert\"") if value.is_none() || self.element.is_some() => Kind::Part,
            Some("\"insert\"") | None => Kind::Value,
            Some(_) => return Err("`op` must be insert or delete".into()),
        };
        let name = match &self.measurement {
            Some(name) if kind == Kind::Delete => {
                path::canonical_wild_node(&name.0).map_err(|cause| format!("measurement: {cause}"))?
            }
            Some(name) if value.is_some() || name.0 != WHOLE_ROW => name_of(name)?,
            _ => WHOLE_ROW.into(),
        };
        for (name, raw) in self.details() {
            put_raw(&mut details, name, raw)?;
        }
        Ok((name, value.unwrap_or(Value::NONE), kind, details))
    }
}

/// Appends a detail with its JSON value, if the object has that value.
fn put_raw(details: &mut Vec<u8>, name: &str, raw: Option<&RawValue>) -> Result<(), String> {
    if let Some(raw) = raw {
        put_detail(details, name);
        details
            .extend_from_slice(value::json(raw).map_err(|problem| format!("{name}: {problem}"))?.as_bytes());
    }
    Ok(())
}

/// The last device that was found to be canonical as it was written.
#[derive(Default)]
pub(super) struct KnownDevice(String);

/// Decodes the objects that make up one row, as points if all are plain and as changes otherwise.
pub(super) fn decode_row(
    row: &[PointObject<'_>],
    known: &mut KnownDevice,
    out: &mut Decoded,
    context: &mut dyn Context,
) -> Result<(), String> {
    let Some(first) = row.first() else { return Ok(()) };
    let written = &*first.device.0;
    let timestamp = first.timestamp(written, context)?;
    let precision = first.stated_precision().map(serde_json::from_str::<Precision>).transpose();
    out.set_precision(precision.map_err(|_| "`precision` must be ms, us or ns")?);
    let bad_device = |cause| format!("device: {cause}");
    if row.iter().all(PointObject::is_plain) {
        let device = if !written.is_empty() && known.0 == written {
            written.into()
        } else {
            path::canonical_device(written).map_err(bad_device)?
        };
        if device == written {
            written.clone_into(&mut known.0);
        }
        for (object, name) in row.iter().filter_map(|object| Some((object, object.measurement.as_ref()?))) {
            let measurement = &name_of(name)?;
            if let Some(value) = object.read_value()? {
                out.writer.push(&Point { device: &device, measurement, timestamp, value });
            }
        }
        return Ok(());
    }
    let changes = row.iter().map(PointObject::read_change).collect::<Result<Vec<_>, _>>()?;
    let has_only_deletes = changes.iter().all(|(_, _, kind, _)| *kind == Kind::Delete);
    let device = if has_only_deletes {
        path::canonical_wild_device(written).map(Cow::Owned)
    } else {
        path::canonical_device(written)
    };
    let mut shared = Vec::new();
    put_raw(&mut shared, "key", first.key)?;
    let changes = changes.iter().map(|(measurement, value, kind, details)| Change {
        measurement,
        value: value.borrowed(),
        kind: *kind,
        details,
    });
    out.batches().push_changes(&device.map_err(bad_device)?, timestamp, &shared, changes);
    Ok(())
}
