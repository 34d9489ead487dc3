//! Reads a sink's dead letter back into a message. A letter is stored as the JSON that operators are shown.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Encoder, Message, SeriesRun, TypedPoint};
use crate::codec::payload::{self, Decoded};
use crate::model::{
    DataType, Kind, Layout, Members, Precision, Tag, Text, Value, put_detail, put_prefixed, put_tag,
};

/// The members of a stored object that are not details.
#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredPoint<'a> {
    #[serde(borrow)]
    device: Cow<'a, str>,
    #[serde(borrow)]
    measurement: Cow<'a, str>,
    timestamp: i64,
    op: &'a str,
    r#type: Option<&'a str>,
    precision: Precision,
    layout: Option<StoredLayout>,
}

/// A [`Layout`] as a letter has it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredLayout {
    Tree,
    Aligned,
    /// Each tag's name, and whether it is null.
    Table(Vec<(String, bool)>),
}

/// Adds a known layout as the last member of the object at the end of `out`.
pub(super) fn put_layout(layout: Layout<'_>, out: &mut Vec<u8>) {
    let stored = match layout {
        Layout::Unknown => return,
        Layout::Tree => StoredLayout::Tree,
        Layout::Aligned => StoredLayout::Aligned,
        Layout::Table(_) => {
            StoredLayout::Table(layout.tags().map(|tag| (tag.name.into(), tag.is_null)).collect())
        }
    };
    out.pop();
    put_detail(out, "layout");
    // Writing to memory cannot fail.
    let _ = serde_json::to_writer(&mut *out, &stored);
    out.push(b'}');
}

impl Message {
    /// Makes a message for a sink with this encoder. Returns `None` if the letter is damaged.
    pub fn from_dead_letter(letter: &[u8], encoder: Encoder) -> Option<Self> {
        let objects: Vec<&RawValue> = serde_json::from_slice(letter).ok()?;
        let mut bytes = vec![b'['];
        let mut lens = Vec::new();
        let mut series = Vec::new();
        for object in objects {
            let start = bytes.len();
            if encoder.json_format().is_some() {
                bytes.extend_from_slice(object.get().as_bytes());
            } else {
                write_typed(object, encoder, &mut bytes)?;
            }
            bytes.push(b',');
            lens.push((bytes.len() - start) as u32);
            if encoder.keeps_series() {
                series.push(series_of(object)?);
            }
        }
        bytes.pop_if(|last| *last == b',');
        bytes.push(b']');
        let mut message = Self::new(encoder, bytes.into(), lens, series);
        // A receiver that has seen the letter's first send must not take this one for a repeat.
        message.origin = fastrand::u64(..);
        Some(message)
    }
}

/// Returns the series that an object names. An alert names none, and gets an empty one.
fn series_of(object: &RawValue) -> Option<SeriesRun> {
    let stored = StoredPoint::deserialize(object).ok()?;
    let mut shape = Vec::new();
    put_prefixed(&mut shape, stored.device.as_bytes());
    put_prefixed(&mut shape, stored.measurement.as_bytes());
    Some(SeriesRun { shape: shape.into(), cells: vec![0] })
}

/// Appends an object's point as a [`TypedPoint`]. Returns `None` if the encoder does not take its kind.
fn write_typed(object: &RawValue, encoder: Encoder, out: &mut Vec<u8>) -> Option<()> {
    let stored = StoredPoint::deserialize(object).ok()?;
    // A delete can be left from when the sink had another type, and must not be written as a value.
    let op = if stored.op.is_empty() { Kind::Value.op() } else { stored.op };
    let mut kinds = [Kind::Value, Kind::Statement, Kind::Delete].into_iter();
    let kind = kinds.find(|kind| kind.op() == op && encoder.takes(*kind))?;
    // The value is looked up among the members, since serde would take a `null` for a missing value.
    let members = Members::deserialize(object).ok()?;
    let type_name = if kind == Kind::Delete { Some(DataType::Json.name()) } else { stored.r#type };
    let (Some(raw), Some(type_name)) = (members.get("value"), type_name) else {
        return write_untyped(object, out);
    };
    let text = || Text::deserialize(raw).map_or(Cow::Borrowed(raw.get()), |text| text.0);
    let value = match DataType::from_name(type_name) {
        Some(data_type) => Value::parse(text(), data_type)?,
        None if type_name == DataType::Whole.name() => Value::from_json(raw.get().into())?,
        None => Value::Json(raw.get().into()),
    };
    let mut details = Vec::new();
    for name in ["key", "write_time", "ttl", "range", "not_null", "rows", "element"] {
        if let Some(member) = members.get(name) {
            put_detail(&mut details, name);
            details.extend_from_slice(member.get().as_bytes());
        }
    }
    let mut tags = Vec::new();
    let layout = match &stored.layout {
        None => Layout::Unknown,
        Some(StoredLayout::Tree) => Layout::Tree,
        Some(StoredLayout::Aligned) => Layout::Aligned,
        Some(StoredLayout::Table(stored_tags)) => {
            for (name, is_null) in stored_tags {
                put_tag(&mut tags, Tag { name, is_null: *is_null });
            }
            Layout::Table(&tags)
        }
    };
    let point = TypedPoint {
        device: &stored.device,
        layout,
        measurement: &stored.measurement,
        timestamp: stored.timestamp,
        precision: stored.precision,
        value,
        kind,
        details: [&details, b""],
    };
    point.write(out);
    Some(())
}

/// Appends the point of an object without `type`, such as a row for IoTDB's MQTT service. The object is read
/// as a source would read it.
fn write_untyped(object: &RawValue, out: &mut Vec<u8>) -> Option<()> {
    let mut decoded = Decoded::default();
    payload::decode(object.get().as_bytes(), &mut decoded).ok()?;
    let point = decoded.batches().iter().next()?.each_point().next()?;
    let typed = TypedPoint {
        device: point.device,
        measurement: point.measurement,
        timestamp: point.timestamp,
        precision: Precision::default(),
        value: point.value,
        kind: Kind::Value,
        layout: Layout::Unknown,
        details: [b"", b""],
    };
    typed.write(out);
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::Format;

    #[test]
    fn a_typed_letter_is_read_back_and_spelt_as_it_was() {
        let cells = [
            r#"1.5,"op":"insert","type":"FLOAT""#,
            r#""NaN","op":"insert","type":"DOUBLE""#,
            r#""0xcafe","op":"insert","type":"BLOB""#,
            r#""2026-01-31","op":"insert","type":"DATE""#,
            r#""a,\"b","op":"insert","type":"TEXT""#,
            r#"123456789012345678901234567890,"op":"insert","type":"WHOLE""#,
            r#"{"a":[1]},"op":"insert","type":"JSON""#,
            r#"null,"op":"insert","type":"JSON""#,
            r#"["DELETE",[1]],"op":"execute","type":"JSON""#,
        ];
        let object = |cell| {
            format!(
                r#"{{"device":"root.d","measurement":"s","timestamp":7,"value":{cell},"precision":"us","key":{{"id":1}},"ttl":5}}"#
            )
        };
        let letter = format!("[{}]", cells.map(object).join(","));
        let message = Message::from_dead_letter(letter.as_bytes(), Encoder::TypedWithStatements).unwrap();
        assert_eq!(message.json(), letter);
    }

    #[test]
    fn a_letter_for_a_mirror_keeps_its_layout_and_a_delete_its_range() {
        let letter = concat!(
            r#"[{"device":"root.db.t.null.b","measurement":"s","timestamp":7,"value":1,"op":"insert","type":"INT32","precision":"ms","layout":{"table":[["x",true],["y",false]]}},"#,
            r#"{"device":"root.d","measurement":"*","timestamp":7,"value":null,"op":"delete","type":null,"precision":"ms","range":{"from":7,"to":9},"layout":"tree"}]"#
        );
        let message = Message::from_dead_letter(letter.as_bytes(), Encoder::TypedWithDeletes).unwrap();
        assert_eq!(message.json(), letter);
    }

    #[test]
    fn a_delete_is_not_read_back_as_a_value() {
        let letter =
            r#"[{"device":"root.d","measurement":"s","timestamp":7,"value":null,"op":"delete","type":null}]"#;
        assert!(Message::from_dead_letter(letter.as_bytes(), Encoder::Typed).is_none());
    }

    #[test]
    fn a_json_letter_keeps_its_bytes_and_regains_its_series() {
        let letter =
            r#"[{"device":"root.d","measurement":"s","timestamp":7,"value":null,"op":"delete","type":null}]"#;
        let message =
            Message::from_dead_letter(letter.as_bytes(), Encoder::JsonWithSeries(Format::Changes)).unwrap();
        assert_eq!(message.json(), letter);
        assert_eq!(
            Vec::from_iter(message.objects().map(|one| (one.device, one.measurement))),
            [("root.d", "s")]
        );
    }
}
