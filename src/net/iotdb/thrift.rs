//! Reads and writes Thrift's strict binary protocol, as far as IoTDB uses it.

use std::borrow::Cow;

use super::IotdbError;
use crate::model::{Reader, put_prefixed};

/// The first bytes of a call and of its reply: the protocol's version, and the kind of message.
const CALL: u32 = 0x8001_0001;
const REPLY: u32 = 0x8001_0002;
const EXCEPTION: u32 = 0x8001_0003;

const STOP: u8 = 0;
const BOOL: u8 = 2;
const BYTE: u8 = 3;
const DOUBLE: u8 = 4;
const I16: u8 = 6;
const I32: u8 = 8;
const I64: u8 = 10;
const BINARY: u8 = 11;
const STRUCT: u8 = 12;
const MAP: u8 = 13;
const SET: u8 = 14;
const LIST: u8 = 15;

const MAX_DEPTH: usize = 16;
/// The most values in one reply. A query's reply has a few for each column, and its data is not among them.
const MAX_VALUES: usize = 1 << 20;

/// A value of the protocol.
#[derive(Debug, Clone, PartialEq)]
pub enum Thrift<'a> {
    Bool(bool),
    Byte(u8),
    I32(i32),
    I64(i64),
    /// A string or binary data.
    Binary(Cow<'a, [u8]>),
    Struct(Vec<(i16, Thrift<'a>)>),
    Map(Vec<(Thrift<'a>, Thrift<'a>)>),
    List(Vec<Thrift<'a>>),
}

impl<'a> From<&'a str> for Thrift<'a> {
    fn from(text: &'a str) -> Self {
        Self::Binary(text.as_bytes().into())
    }
}

impl From<Vec<u8>> for Thrift<'_> {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Binary(bytes.into())
    }
}

impl<'a> Thrift<'a> {
    pub fn list<T: Into<Self>>(items: impl IntoIterator<Item = T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }

    pub fn field(&self, wanted: i16) -> Option<&Self> {
        let Self::Struct(fields) = self else { return None };
        fields.iter().find(|(id, _)| *id == wanted).map(|(_, value)| value)
    }

    /// Returns the items of the list in a field. An absent list has none.
    pub fn items(&self, field: i16) -> &[Self] {
        if let Some(Self::List(items)) = self.field(field) { items } else { &[] }
    }

    /// Returns the entries of the map in a field. An absent map has none.
    pub fn entries(&self, field: i16) -> &[(Self, Self)] {
        if let Some(Self::Map(entries)) = self.field(field) { entries } else { &[] }
    }

    pub fn number(&self) -> Option<i64> {
        match *self {
            Self::I32(number) => Some(number.into()),
            Self::I64(number) => Some(number),
            _ => None,
        }
    }

    /// Returns the bytes of a string or of binary data, and none for another value.
    pub fn bytes(&self) -> &[u8] {
        if let Self::Binary(bytes) = self { bytes } else { &[] }
    }

    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes())
    }

    fn type_code(&self) -> u8 {
        match self {
            Self::Bool(_) => BOOL,
            Self::Byte(_) => BYTE,
            Self::I32(_) => I32,
            Self::I64(_) => I64,
            Self::Binary(_) => BINARY,
            Self::Struct(_) => STRUCT,
            Self::Map(_) => MAP,
            Self::List(_) => LIST,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Bool(truth) => out.push((*truth).into()),
            Self::Byte(byte) => out.push(*byte),
            Self::I32(number) => out.extend(number.to_be_bytes()),
            Self::I64(number) => out.extend(number.to_be_bytes()),
            Self::Binary(bytes) => put_prefixed(out, bytes),
            Self::Struct(fields) => {
                for (id, value) in fields {
                    out.push(value.type_code());
                    out.extend(id.to_be_bytes());
                    value.write(out);
                }
                out.push(STOP);
            }
            Self::Map(entries) => {
                out.push(entries.first().map_or(BINARY, |(key, _)| key.type_code()));
                out.push(entries.first().map_or(BINARY, |(_, value)| value.type_code()));
                out.extend((entries.len() as u32).to_be_bytes());
                for (key, value) in entries {
                    key.write(out);
                    value.write(out);
                }
            }
            Self::List(items) => {
                out.push(items.first().map_or(BINARY, Self::type_code));
                out.extend((items.len() as u32).to_be_bytes());
                for item in items {
                    item.write(out);
                }
            }
        }
    }
}

/// Encodes a call as one frame, which begins with its length. No method of IoTDB's has more than one argument.
pub fn encode_call(method: &str, argument: Option<Thrift<'_>>) -> Vec<u8> {
    const SEQUENCE_NUMBER: u32 = 0;
    let mut frame = vec![0; 4];
    frame.extend(CALL.to_be_bytes());
    put_prefixed(&mut frame, method.as_bytes());
    frame.extend(SEQUENCE_NUMBER.to_be_bytes());
    Thrift::Struct(Vec::from_iter(argument.map(|argument| (1, argument)))).write(&mut frame);
    if let Some((len, message)) = frame.split_first_chunk_mut() {
        *len = (message.len() as u32).to_be_bytes();
    }
    frame
}

/// Decodes the message in a reply's frame, and returns the method's result.
pub fn decode_reply(message: &[u8]) -> Result<Thrift<'_>, IotdbError> {
    let mut decoder = Decoder { reader: Reader::new(message), values_left: MAX_VALUES };
    let kind = decoder.reader.u32()?;
    if !matches!(kind, REPLY | EXCEPTION) {
        return Err(IotdbError::malformed("it is not in Thrift's binary protocol"));
    }
    let method = String::from_utf8_lossy(decoder.reader.prefixed()?);
    // The sequence number is skipped, since a session makes one call at a time.
    decoder.reader.u32()?;
    let fields = decoder.fields(0)?;
    match fields.into_iter().next() {
        Some((0, result)) if kind == REPLY => Ok(result),
        first => {
            let words = first.as_ref().map(|(_, words)| words.text()).unwrap_or_default();
            Err(IotdbError::Protocol(format!("the server could not run {method:.100}: {words:.300}")))
        }
    }
}

/// Reads values within the limits on nesting and number.
struct Decoder<'a> {
    reader: Reader<'a>,
    values_left: usize,
}

impl<'a> Decoder<'a> {
    fn value(&mut self, type_code: u8, depth: usize) -> Result<Thrift<'a>, IotdbError> {
        if depth > MAX_DEPTH || self.values_left == 0 {
            return Err(IotdbError::malformed("it is nested too deep, or has too many values"));
        }
        self.values_left -= 1;
        Ok(match type_code {
            BOOL => Thrift::Bool(self.reader.u8()? != 0),
            BYTE => Thrift::Byte(self.reader.u8()?),
            I16 => Thrift::I32(self.reader.i16()?.into()),
            I32 => Thrift::I32(self.reader.i32()?),
            // No double is ever used, so it is kept as its bits.
            I64 | DOUBLE => Thrift::I64(self.reader.i64()?),
            BINARY => Thrift::Binary(self.reader.prefixed()?.into()),
            STRUCT => Thrift::Struct(self.fields(depth)?),
            MAP => {
                let [key_code, value_code] = self.reader.array()?;
                let mut entries = Vec::new();
                for _ in 0..self.reader.u32()? {
                    entries.push((self.value(key_code, depth + 1)?, self.value(value_code, depth + 1)?));
                }
                Thrift::Map(entries)
            }
            SET | LIST => {
                let item_code = self.reader.u8()?;
                let mut items = Vec::new();
                for _ in 0..self.reader.u32()? {
                    items.push(self.value(item_code, depth + 1)?);
                }
                Thrift::List(items)
            }
            _ => return Err(IotdbError::malformed("it has an unknown type")),
        })
    }

    fn fields(&mut self, depth: usize) -> Result<Vec<(i16, Thrift<'a>)>, IotdbError> {
        let mut fields = Vec::new();
        loop {
            let type_code = self.reader.u8()?;
            if type_code == STOP {
                return Ok(fields);
            }
            fields.push((self.reader.i16()?, self.value(type_code, depth + 1)?));
        }
    }
}
