//! Streams give a device's own payloads a schema. Pure: bytes in, rows and batches out.
//!
//! A module for each format reads a payload as it is, `conform` fits that to the declared fields, `unnest` makes
//! rows of a list, and `points` turns the rows into points.

mod avro;
mod bare_value;
mod compression;
mod conform;
mod datum;
mod delimited;
mod json;
#[cfg(feature = "line-protocol")]
mod line;
mod message;
mod points;
mod row_expression;
pub mod sparkplug;
#[cfg(test)]
mod tests;
mod time;
mod time_format;
mod unnest;

pub use avro::{MAX_SCHEMA_LEN, Schema as AvroSchema, split_framing};
pub use compression::Compression;
pub use datum::Datum;
pub use message::{Message, OwnedMessage, Prepared, Row};
pub use points::stream_path;
pub use row_expression::{RowExpression, within_element};
pub use time::{TimeReader, TimeUnit, parse_zone};
pub use time_format::TimeFormat;

use super::payload::MAX_COLUMNS;
use crate::metrics::{PendingWarnings, Warning};
use crate::model::{Precision, Value, path};
use crate::sql::Fields;
use conform::Conformer;

/// How deep a payload's lists and objects may nest.
const MAX_DEPTH: usize = 32;
/// The most values in one message, counting the lists and objects around them.
const MAX_VALUES: usize = 1_000_000;
/// How many bytes of a text that the message did not bring, or brought only once, count as one value.
const BYTES_PER_VALUE: usize = 32;

/// The format of a stream's payloads.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Encoding {
    #[default]
    Json,
    /// Avro, with the schema for messages that are not containers. A container has its own schema.
    Avro(Option<AvroSchema>),
    /// Avro in Confluent's framing, with the schema for all messages unless a registry gives each its own.
    FramedAvro(Option<AvroSchema>),
    /// Lines of cells, separated by this byte.
    Delimited(u8),
    /// Any bytes, taken whole as one value.
    Binary,
    /// A bare number, boolean or text.
    Value,
    /// InfluxDB's line protocol.
    Line,
    Sparkplug,
}

impl Encoding {
    /// Whether the format itself names each row's device.
    pub fn names_devices(&self) -> bool {
        matches!(self, Self::Line | Self::Sparkplug)
    }
}

/// A stream's definition: how to read its payloads, and how their rows become points.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Stream {
    pub name: String,
    /// The declared fields. A schemaless stream has none.
    pub fields: Fields,
    pub encoding: Encoding,
    /// The character between the levels of a topic.
    pub topic_separator: char,
    /// The steps to the list whose elements are the rows. Empty without `UNNEST`.
    pub unnest: Vec<String>,
    /// The members of `KEY`, each of which gives one node of a row's device.
    pub key: Vec<RowExpression>,
    /// A `KEY` with commas, read as the name of one field. In a row with that field, this replaces `key`.
    pub whole_key: Option<RowExpression>,
    pub measurement: Option<RowExpression>,
    pub value: Option<RowExpression>,
    pub timestamp: Option<RowExpression>,
    /// Whether a null for `TIMESTAMP` asks for the time of the row's arrival, as it does from a script.
    pub null_time_is_arrival: bool,
    pub times: TimeReader,
    pub precision: Precision,
    /// Whether validation is strict, so that a missing or unfit field refuses the message.
    pub is_strict: bool,
}

/// A callback that takes a message's rows one at a time, so that only one is in memory.
type TakeRow<'a> = &'a mut dyn FnMut(Row<'_>) -> Result<(), String>;

impl Stream {
    /// Whether the stream's series lie below devices, and not directly below its own path.
    pub fn has_devices(&self) -> bool {
        !self.key.is_empty() || self.encoding.names_devices()
    }

    /// Fits each row of a message to the fields, and passes it to `take`. After an error the earlier rows are
    /// meaningless: a message counts whole or not at all.
    pub fn each_row(
        &self,
        message: &Message<'_>,
        prepared: &Prepared,
        mut take: impl FnMut(Row<'_>, &mut PendingWarnings) -> Result<(), String>,
    ) -> Result<PendingWarnings, String> {
        // Each row may be named after the topic, so its length counts once for each.
        if message.topic.len() > path::MAX_LEN {
            return Err(format!(
                "the topic has {} bytes, and may have {}",
                message.topic.len(),
                path::MAX_LEN
            ));
        }
        let mut budget = Budget::new();
        let mut warnings = PendingWarnings::default();
        let mut rows = 0;
        let mut refusal = None;
        let mut conform = |row: Row<'_>| {
            rows += 1;
            // One more row is read after a refusal, which names its row only if there are several.
            if refusal.is_some() {
                return Err(String::new());
            }
            let Row { tags, time, fields } = row;
            let fields = Conformer::new(self, message.arrival, &mut budget, &mut warnings).row(fields);
            let taken = fields.and_then(|fields| {
                let row = Row { tags, time, fields };
                if self.unnest.is_empty() {
                    return take(row, &mut warnings);
                }
                unnest::each_element(row, &self.unnest, &mut budget, |row| take(row, &mut warnings))
            });
            if let Err(problem) = taken {
                refusal = Some((rows, problem));
            }
            Ok(())
        };
        let read = self.read(message, prepared, &mut conform);
        let problem = match (refusal, read) {
            (None, Ok(left_out)) => {
                warnings.add(Warning::BareNotANumber, left_out, || "a bare NaN or Infinity".into());
                return Ok(warnings);
            }
            (None, Err(problem)) => problem,
            (Some((_, problem)), _) if rows == 1 => problem,
            (Some((number, problem)), _) => format!("row {number}: {problem}"),
        };
        Err(problem + &self.advice(prepared.payload_of(message)).unwrap_or_default())
    }

    /// Passes each row to `take` as the encoding gives it. Returns how many values were left out.
    fn read(&self, message: &Message<'_>, prepared: &Prepared, take: TakeRow<'_>) -> Result<u64, String> {
        let payload = prepared.payload_of(message);
        match &self.encoding {
            Encoding::Json => return json::rows(payload, self.is_strict, take),
            Encoding::Avro(schema) => avro::rows(payload, schema.as_ref(), take)?,
            Encoding::FramedAvro(schema) => {
                avro::framed_row(payload, prepared.schema.as_deref().or(schema.as_ref()), take)?;
            }
            Encoding::Delimited(delimiter) => delimited::rows(payload, *delimiter, &self.fields, take)?,
            Encoding::Binary => {
                let name = self.fields.all().first().map_or("self", |field| &field.name);
                take(Row::of(Datum::Struct(vec![(
                    name.into(),
                    Datum::Scalar(Value::Blob(payload.into())),
                )])))?;
            }
            Encoding::Value => match bare_value::row(payload, &self.fields)? {
                Some(fields) => take(Row::of(fields))?,
                None => return Ok(1),
            },
            #[cfg(feature = "line-protocol")]
            Encoding::Line => line::rows(payload, self.times.unit, take)?,
            #[cfg(not(feature = "line-protocol"))]
            Encoding::Line => return Err(crate::setting::Invalid::needs_feature("", "line-protocol").problem),
            Encoding::Sparkplug => {
                for row in &prepared.rows {
                    take(row.borrowed())?;
                }
            }
        }
        Ok(0)
    }

    /// Returns advice to append to a refused payload's error, if an option might make the payload readable.
    fn advice(&self, payload: &[u8]) -> Option<String> {
        if let Some(compression) = Compression::by_header(payload) {
            return Some(format!("; if it is compressed, set DECOMPRESSION = \"{}\"", compression.name()));
        }
        let is_short_text = payload.len() < 100 && str::from_utf8(payload).is_ok();
        let advice = match (&self.encoding, payload.trim_ascii_start()) {
            (Encoding::Avro(_) | Encoding::Json, [0, 0, _, _, _, ..]) => {
                "; if it is Avro in Confluent's framing, the format avro takes SCHEMA_REGISTRY or FRAMING = \"confluent\""
            }
            (Encoding::Json, [first, ..]) if is_short_text && !b"{[\xef".contains(first) => {
                "; FORMAT = \"value\" takes a bare value"
            }
            _ => return None,
        };
        Some(advice.into())
    }
}

/// Fails if one object or line has too many members.
fn check_width(members: usize) -> Result<(), String> {
    if members > MAX_COLUMNS {
        Err(format!("a row or an object has at most {MAX_COLUMNS} fields"))
    } else {
        Ok(())
    }
}

/// How many more values a message may hold, out of [`MAX_VALUES`].
struct Budget(usize);

impl Budget {
    fn new() -> Self {
        Self(MAX_VALUES)
    }

    fn spend(&mut self, values: usize) -> Result<(), String> {
        self.0 =
            self.0.checked_sub(values).ok_or_else(|| format!("a message has at most {MAX_VALUES} values"))?;
        Ok(())
    }
}

/// Returns the depth one level further in, and fails past [`MAX_DEPTH`].
fn deeper(depth: usize) -> Result<usize, String> {
    if depth >= MAX_DEPTH {
        return Err(format!("a message nests at most {MAX_DEPTH} deep"));
    }
    Ok(depth + 1)
}
