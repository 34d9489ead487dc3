//! A broker's message, and the rows that it gives.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

use super::AvroSchema;
use super::datum::{Datum, StructMembers, borrowed_members, position};
use crate::model::{Micros, Precision, Value};

/// One message from a broker.
#[derive(Debug, Clone, Copy, Default)]
pub struct Message<'a> {
    pub topic: &'a str,
    /// The key of a Kafka record.
    pub key: Option<&'a [u8]>,
    /// When the message arrived, or a Kafka record's own time.
    pub arrival: Micros,
    pub payload: &'a [u8],
}

/// A copy of a [`Message`] that can go to another thread.
#[derive(Debug, Clone)]
pub struct OwnedMessage {
    pub topic: String,
    pub key: Option<Vec<u8>>,
    pub arrival: Micros,
    pub payload: Bytes,
}

impl Message<'_> {
    /// Copies the message. `payload` must be its payload, which the caller may be able to share.
    pub fn to_owned_with(self, payload: Bytes) -> OwnedMessage {
        OwnedMessage {
            topic: self.topic.into(),
            key: self.key.map(Vec::from),
            arrival: self.arrival,
            payload,
        }
    }

    /// Returns the record's key as text, or in hexadecimal if it is not UTF-8.
    pub fn key_text(&self) -> Option<Cow<'_, str>> {
        let key = self.key?;
        Some(str::from_utf8(key).map_or_else(|_| format!("0x{}", hex::encode(key)).into(), Cow::from))
    }

    /// Returns the topic's levels from one to another, with the separators between them. They count from 1, or
    /// from the end if negative.
    pub(super) fn topic_levels(&self, separator: char, from: i64, to: i64) -> Option<&str> {
        let levels = || self.topic.split(separator);
        let count = levels().count();
        let index = |level: i64| {
            let index = if level < 0 { level.checked_add(count as i64)? } else { level - 1 };
            usize::try_from(index).ok().filter(|index| *index < count)
        };
        let first = index(from)?;
        let last = index(to)?;
        let start_of = |index: usize| levels().take(index).map(|level| level.len() + 1).sum::<usize>();
        self.topic.get(start_of(first)..start_of(last + 1) - 1).filter(|_| first <= last)
    }
}

impl OwnedMessage {
    pub fn borrowed(&self) -> Message<'_> {
        Message {
            topic: &self.topic,
            key: self.key.as_deref(),
            arrival: self.arrival,
            payload: &self.payload,
        }
    }
}

/// The results of the steps that need state or I/O. Given these, reading a message's rows is pure.
#[derive(Debug, Clone, Default)]
pub struct Prepared {
    /// Stands for the message's payload: its unpacked bytes, or the JSON that the stream's script made of them.
    pub payload: Option<Bytes>,
    /// The Avro schema that the registry has for the message.
    pub schema: Option<Arc<AvroSchema>>,
    /// The rows of a Sparkplug message, whose names and types came with an earlier one.
    pub rows: Vec<Row<'static>>,
}

impl Prepared {
    /// Returns the bytes that the stream's encoding reads.
    pub fn payload_of<'a>(&'a self, message: &Message<'a>) -> &'a [u8] {
        self.payload.as_deref().unwrap_or(message.payload)
    }

    /// Returns about how many bytes the payload and the rows take.
    pub fn size(&self) -> usize {
        let values: usize = self.rows.iter().map(|row| row.tags.len() + row.fields.cost()).sum();
        self.payload.as_ref().map_or(0, Bytes::len) + values * 2 * size_of::<Datum<'_>>()
    }
}

/// One row of a stream.
#[derive(Debug, Clone, PartialEq)]
pub struct Row<'a> {
    /// The texts by which the format itself names the device, one for each node. They make no points.
    pub tags: StructMembers<'a>,
    /// The time that the format itself gives, in nanoseconds since the epoch.
    pub time: Option<i128>,
    pub fields: Datum<'a>,
}

impl<'a> Row<'a> {
    /// Makes a row of a format that has no tags and no time of its own.
    pub(super) fn of(fields: Datum<'a>) -> Self {
        Self { tags: Vec::new(), time: None, fields }
    }

    /// Copies the row, but none of its texts.
    pub(super) fn borrowed(&self) -> Row<'_> {
        Row { tags: borrowed_members(&self.tags), time: self.time, fields: self.fields.borrowed() }
    }

    /// Returns the field to which the steps lead, or else the tag of that name.
    pub fn find(&self, steps: &[String]) -> Option<&Datum<'a>> {
        let tag = || {
            let [name] = steps else { return None };
            self.tags.get(position(&self.tags, name)?).map(|(_, tag)| tag)
        };
        self.fields.find(steps).or_else(tag)
    }

    /// Returns the row as a query sees it: its tags and its `_time` are fields too.
    pub fn flattened(self, precision: Precision) -> Self {
        let Self { tags: mut members, time, fields } = self;
        let Datum::Struct(fields) = fields else { return Self::of(fields) };
        if let Some(nanos) = time {
            members.push(("_time".into(), Datum::Scalar(Value::Timestamp(precision.of_nanos(nanos)))));
        }
        members.extend(fields);
        Self::of(Datum::Struct(members))
    }
}
