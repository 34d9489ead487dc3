//! Streams give a device's own payloads a schema. Pure: bytes in, rows and batches out.
//!
//! `json`, `avro` and `delimited` read a payload as it is, `conform` fits that to the declared fields,
//! and `points` turns the rows into points.

mod avro;
mod conform;
mod datum;
mod delimited;
mod json;
mod points;
#[cfg(test)]
mod tests;
mod time_format;

pub use avro::Schema as AvroSchema;
pub use datum::Datum;
pub use points::stream_path;
pub use time_format::TimeFormat;

use crate::model::{Precision, Value};
use crate::sql::Fields;
use conform::Conformer;

/// How deep a payload's lists and objects may nest.
const MAX_DEPTH: usize = 32;
/// The values in one message, with the lists and objects around them.
const MAX_VALUES: usize = 1_000_000;

#[derive(Debug, Clone, PartialEq)]
pub enum Encoding {
    Json,
    /// For a message that is not a container, which has its own schema.
    Avro(Option<AvroSchema>),
    Delimited(u8),
    Binary,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Stream {
    pub name: String,
    /// Empty if it is schemaless.
    pub fields: Fields,
    pub encoding: Encoding,
    pub key: Option<String>,
    pub timestamp: Option<String>,
    pub time_format: TimeFormat,
    pub precision: Precision,
    pub is_strict: bool,
}

/// What a message holds.
#[derive(Debug)]
pub struct Rows<'a> {
    pub rows: Vec<Datum<'a>>,
    pub misfits: Misfits,
}

/// The values that lenient validation left out.
#[derive(Debug, Default)]
pub struct Misfits {
    pub count: u64,
    pub first: Option<String>,
}

impl Stream {
    /// A message counts whole or not at all.
    pub fn rows<'a>(&'a self, payload: &'a [u8]) -> Result<Rows<'a>, String> {
        let read = match &self.encoding {
            Encoding::Json => json::rows(payload)?,
            Encoding::Avro(schema) => avro::rows(payload, schema.as_ref())?,
            Encoding::Delimited(delimiter) => delimited::rows(payload, *delimiter, &self.fields)?,
            Encoding::Binary => {
                let name = self.fields.all().first().map_or("self", |field| &field.name);
                vec![Datum::Struct(vec![(name.into(), Datum::Scalar(Value::Blob(payload.into())))])]
            }
        };
        let (mut conformer, count) = (Conformer::new(self), read.len());
        let rows = read
            .into_iter()
            .enumerate()
            .map(|(number, row)| conformer.row(row).map_err(|problem| in_row(number, count, problem)));
        Ok(Rows { rows: rows.collect::<Result<_, _>>()?, misfits: conformer.misfits })
    }
}

fn in_row(number: usize, rows: usize, problem: String) -> String {
    if rows == 1 { problem } else { format!("row {}: {problem}", number + 1) }
}

/// What is left of [`MAX_VALUES`].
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

fn deeper(depth: usize) -> Result<usize, String> {
    (depth < MAX_DEPTH)
        .then_some(depth + 1)
        .ok_or_else(|| format!("a message nests at most {MAX_DEPTH} deep"))
}
