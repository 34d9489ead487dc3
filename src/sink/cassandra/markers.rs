//! What a marker of the sink's `statement` stands for.

use std::borrow::Cow;

use scylla::frame::response::result::{ColumnType, NativeType};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::model::{Members, Precision, path};
use crate::setting::suggest;

const NAMES: [&str; 10] = [
    "device",
    "measurement",
    "series",
    "timestamp",
    "value",
    "type",
    "write_time",
    "ttl",
    "node_2",
    "key_id",
];

/// One object of a message.
#[derive(Deserialize)]
pub(super) struct Object<'a> {
    #[serde(borrow)]
    device: Cow<'a, str>,
    #[serde(borrow)]
    measurement: Cow<'a, str>,
    timestamp: i64,
    pub value: &'a RawValue,
    pub op: &'a str,
    r#type: &'a RawValue,
    precision: Precision,
    key: Option<&'a RawValue>,
    write_time: Option<&'a RawValue>,
    ttl: Option<&'a RawValue>,
}

#[derive(Debug, Clone)]
pub(super) enum Marker {
    Device,
    Measurement,
    Series,
    Timestamp,
    Value,
    Type,
    WriteTime,
    Ttl,
    Node(i64),
    Key(String),
}

impl Marker {
    pub fn named(name: &str) -> Result<Self, String> {
        Ok(match name {
            "device" => Self::Device,
            "measurement" => Self::Measurement,
            "series" => Self::Series,
            "timestamp" => Self::Timestamp,
            "value" => Self::Value,
            "type" => Self::Type,
            "write_time" | "[timestamp]" => Self::WriteTime,
            "ttl" | "[ttl]" => Self::Ttl,
            _ if let Some(column) = name.strip_prefix("key_") => Self::Key(column.into()),
            _ if let Some(Ok(number)) = name.strip_prefix("node_").map(str::parse) => Self::Node(number),
            _ => {
                return Err(format!(
                    "the statement has the unknown marker :{name}{}",
                    suggest(name, NAMES.into_iter())
                ));
            }
        })
    }

    /// As JSON. `None` leaves the marker unset.
    pub fn of<'a>(
        &self,
        point: &Object<'a>,
        wanted: &ColumnType<'_>,
    ) -> Result<Option<Cow<'a, str>>, String> {
        let Object { device, measurement, timestamp, precision, .. } = point;
        let (text, raw) = (
            |text: &str| serde_json::Value::from(text).to_string().into(),
            |raw: &'a RawValue| raw.get().into(),
        );
        let millis = Precision::Ms.of_nanos(precision.nanos(*timestamp));
        Ok(Some(match self {
            Self::Device => text(device),
            Self::Measurement => text(measurement),
            Self::Series => text(&format!("{device}.{measurement}")),
            Self::Timestamp => match wanted {
                ColumnType::Native(NativeType::Timestamp) => millis.to_string().into(),
                ColumnType::Native(NativeType::Date) => {
                    (millis.div_euclid(86_400_000) + (1 << 31)).to_string().into()
                }
                _ => timestamp.to_string().into(),
            },
            Self::Value => raw(point.value),
            Self::Type => raw(point.r#type),
            Self::WriteTime => return Ok(point.write_time.map(raw)),
            Self::Ttl => return Ok(point.ttl.map(raw)),
            Self::Node(number) => text(&path::unquote(
                path::node(device, measurement, *number).ok_or("the series has no such node")?,
            )),
            Self::Key(column) => {
                let key = point.key.and_then(|key| Members::deserialize(key).ok()?.get(column));
                raw(key.ok_or("the point has no such key column")?)
            }
        }))
    }
}
