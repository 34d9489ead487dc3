//! Data types and single values.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;

/// The discriminants are stored in the journal. Those below 32 are also IoTDB's codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DataType {
    Boolean = 0,
    Int32 = 1,
    Int64 = 2,
    Float = 3,
    Double = 4,
    Text = 5,
    Timestamp = 8,
    Date = 9,
    Blob = 10,
    String = 11,
    /// A whole number that arrived in JSON with no declared type.
    Whole = 32,
    /// The same, when an `i64` cannot give its digits back.
    Digits = 33,
}

impl DataType {
    pub fn from_code(code: u8) -> Option<Self> {
        Some(match code {
            0 => Self::Boolean,
            1 => Self::Int32,
            2 => Self::Int64,
            3 => Self::Float,
            4 => Self::Double,
            5 => Self::Text,
            8 => Self::Timestamp,
            9 => Self::Date,
            10 => Self::Blob,
            11 => Self::String,
            32 => Self::Whole,
            33 => Self::Digits,
            _ => return None,
        })
    }

    /// Looks up one of IoTDB's type names, in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        [
            ("BOOLEAN", Self::Boolean),
            ("INT32", Self::Int32),
            ("INT64", Self::Int64),
            ("FLOAT", Self::Float),
            ("DOUBLE", Self::Double),
            ("TEXT", Self::Text),
            ("TIMESTAMP", Self::Timestamp),
            ("DATE", Self::Date),
            ("BLOB", Self::Blob),
            ("STRING", Self::String),
        ]
        .into_iter()
        .find_map(|(known, data_type)| known.eq_ignore_ascii_case(name).then_some(data_type))
    }

    /// Bytes in one value, or `None` where that varies.
    pub fn width(self) -> Option<usize> {
        match self {
            Self::Boolean => Some(1),
            Self::Int32 | Self::Float | Self::Date => Some(4),
            Self::Int64 | Self::Double | Self::Timestamp | Self::Whole => Some(8),
            Self::Text | Self::Blob | Self::String | Self::Digits => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Value<'a> {
    Boolean(bool),
    Int32(i32),
    Int64(i64),
    Float(f32),
    Double(f64),
    Text(Cow<'a, str>),
    Timestamp(i64),
    /// Year × 10000 + month × 100 + day.
    Date(i32),
    Blob(Cow<'a, [u8]>),
    String(Cow<'a, str>),
    Whole(i64),
    Digits(Cow<'a, str>),
}

impl<'a> Value<'a> {
    pub fn data_type(&self) -> DataType {
        match self {
            Self::Boolean(_) => DataType::Boolean,
            Self::Int32(_) => DataType::Int32,
            Self::Int64(_) => DataType::Int64,
            Self::Float(_) => DataType::Float,
            Self::Double(_) => DataType::Double,
            Self::Text(_) => DataType::Text,
            Self::Timestamp(_) => DataType::Timestamp,
            Self::Date(_) => DataType::Date,
            Self::Blob(_) => DataType::Blob,
            Self::String(_) => DataType::String,
            Self::Whole(_) => DataType::Whole,
            Self::Digits(_) => DataType::Digits,
        }
    }

    /// Reads the stored form: big-endian numbers, bare bytes for text and blobs.
    #[inline]
    pub fn decode(data_type: DataType, bytes: &'a [u8]) -> Option<Self> {
        Some(match data_type {
            DataType::Boolean => Self::Boolean(*bytes.first()? != 0),
            DataType::Int32 => Self::Int32(i32::from_be_bytes(*bytes.first_chunk()?)),
            DataType::Int64 => Self::Int64(i64::from_be_bytes(*bytes.first_chunk()?)),
            DataType::Float => Self::Float(f32::from_be_bytes(*bytes.first_chunk()?)),
            DataType::Double => Self::Double(f64::from_be_bytes(*bytes.first_chunk()?)),
            DataType::Text => Self::Text(String::from_utf8_lossy(bytes)),
            DataType::Timestamp => Self::Timestamp(i64::from_be_bytes(*bytes.first_chunk()?)),
            DataType::Date => Self::Date(i32::from_be_bytes(*bytes.first_chunk()?)),
            DataType::Blob => Self::Blob(bytes.into()),
            DataType::String => Self::String(String::from_utf8_lossy(bytes)),
            DataType::Whole => Self::Whole(i64::from_be_bytes(*bytes.first_chunk()?)),
            DataType::Digits => Self::Digits(String::from_utf8_lossy(bytes)),
        })
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Boolean(value) => out.push(u8::from(*value)),
            Self::Int32(value) | Self::Date(value) => out.extend(value.to_be_bytes()),
            Self::Int64(value) | Self::Timestamp(value) | Self::Whole(value) => {
                out.extend(value.to_be_bytes());
            }
            Self::Float(value) => out.extend(value.to_be_bytes()),
            Self::Double(value) => out.extend(value.to_be_bytes()),
            Self::Text(text) | Self::String(text) | Self::Digits(text) => {
                out.extend_from_slice(text.as_bytes());
            }
            Self::Blob(bytes) => out.extend_from_slice(bytes),
        }
    }
}

/// The unit of a source's timestamps. The discriminants are stored in the journal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Ms = 3,
    Us = 6,
    Ns = 9,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ms => "ms",
            Self::Us => "us",
            Self::Ns => "ns",
        })
    }
}
