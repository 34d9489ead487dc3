//! Reads a metric's value by its Sparkplug type.

use super::protobuf::MetricValue;
use crate::codec::stream::{BYTES_PER_VALUE, Budget, Datum};
use crate::model::{Precision, Value};

const INT8: u32 = 1;
const INT16: u32 = 2;
const INT32: u32 = 3;
const INT64: u32 = 4;
const UINT8: u32 = 5;
const UINT16: u32 = 6;
const UINT32: u32 = 7;
const UINT64: u32 = 8;
const FLOAT: u32 = 9;
const DOUBLE: u32 = 10;
pub(super) const BOOLEAN: u32 = 11;
const STRING: u32 = 12;
const DATETIME: u32 = 13;
const TEXT: u32 = 14;
const UUID: u32 = 15;
const DATASET: u32 = 16;
const BYTES: u32 = 17;
const FILE: u32 = 18;
/// An array's code is this much above that of its items, for the types from `INT8` to `DATETIME`.
const ARRAY_OFFSET: u32 = 21;

/// What became of a metric's value.
pub(super) enum Converted {
    Value(Datum<'static>),
    /// The type is a table, which makes no point.
    Unsupported,
    /// The value is not of the type.
    Mismatch,
}

pub(super) fn convert(value: MetricValue, datatype: u32, budget: &mut Budget) -> Result<Converted, String> {
    let scalar = |value| Some(Datum::Scalar(value));
    let datum = match (value, datatype) {
        (_, DATASET) => return Ok(Converted::Unsupported),
        // An Int64 in the narrow field has its sign in bit 31.
        (MetricValue::Int(bits), INT64) => scalar(Value::Int64(bits.cast_signed().into())),
        (MetricValue::Int(bits), _) => whole(bits.into(), datatype),
        (MetricValue::Long(bits), _) => whole(bits, datatype),
        (MetricValue::Float(number), FLOAT) => scalar(Value::Float(number)),
        (MetricValue::Float(number), DOUBLE) => scalar(Value::Double(number.into())),
        (MetricValue::Double(number), FLOAT) => scalar(Value::Float(number as f32)),
        (MetricValue::Double(number), DOUBLE) => scalar(Value::Double(number)),
        (MetricValue::Boolean(truth), BOOLEAN) => scalar(Value::Boolean(truth)),
        (MetricValue::Text(text), STRING | TEXT | UUID) => scalar(Value::Text(text.into())),
        (MetricValue::Bytes(bytes), BYTES | FILE) => scalar(Value::Blob(bytes.to_vec().into())),
        (MetricValue::Bytes(bytes), _) if datatype > ARRAY_OFFSET => {
            array(&bytes, datatype - ARRAY_OFFSET, budget)?
        }
        _ => None,
    };
    Ok(datum.map_or(Converted::Mismatch, Converted::Value))
}

/// Reads the bits of a whole number. Encoders write a negative one in its own width or in the field's, and cutting
/// it to its own width is right for both.
fn whole(bits: u64, datatype: u32) -> Option<Datum<'static>> {
    Some(Datum::Scalar(match datatype {
        INT8 => Value::Int32((bits as i8).into()),
        INT16 => Value::Int32((bits as i16).into()),
        INT32 => Value::Int32(bits as i32),
        INT64 => Value::Int64(bits.cast_signed()),
        UINT8 => Value::Int32((bits as u8).into()),
        UINT16 => Value::Int32((bits as u16).into()),
        UINT32 => Value::Int64((bits as u32).into()),
        UINT64 => Value::from_unsigned(bits),
        DATETIME => return Some(Datum::Instant(Precision::Ms.nanos(bits.cast_signed()))),
        _ => return None,
    }))
}

/// Unpacks an array whose items have the type `item`. Numbers are little-endian, booleans are bits after
/// their count, and each text ends with a zero.
fn array(bytes: &[u8], item: u32, budget: &mut Budget) -> Result<Option<Datum<'static>>, String> {
    let width = match item {
        INT8 | UINT8 => 1,
        INT16 | UINT16 => 2,
        INT32 | UINT32 | FLOAT => 4,
        INT64 | UINT64 | DOUBLE | DATETIME => 8,
        BOOLEAN => return booleans(bytes, budget),
        STRING => {
            budget.spend(bytes.iter().filter(|byte| **byte == 0).count() + bytes.len() / BYTES_PER_VALUE)?;
            let Ok(texts) = str::from_utf8(bytes) else { return Ok(None) };
            let texts =
                texts.split_terminator('\0').map(|text| Datum::Scalar(Value::Text(text.to_owned().into())));
            return Ok(Some(Datum::List(texts.collect())));
        }
        _ => return Ok(None),
    };
    if !bytes.len().is_multiple_of(width) {
        return Ok(None);
    }
    budget.spend(bytes.len() / width)?;
    let items = bytes.chunks(width).map(|bytes| {
        let bits = bytes.iter().rev().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
        match item {
            FLOAT => Some(Datum::Scalar(Value::Float(f32::from_bits(bits as u32)))),
            DOUBLE => Some(Datum::Scalar(Value::Double(f64::from_bits(bits)))),
            _ => whole(bits, item),
        }
    });
    Ok(items.collect::<Option<_>>().map(Datum::List))
}

/// Unpacks an array of booleans, whose first is in the highest bit.
fn booleans(bytes: &[u8], budget: &mut Budget) -> Result<Option<Datum<'static>>, String> {
    let Some((count, bits)) = bytes.split_first_chunk() else { return Ok(None) };
    let count = u32::from_le_bytes(*count) as usize;
    budget.spend(count)?;
    let truth = |number: usize| Some(bits.get(number / 8)? & (0x80 >> (number % 8)) != 0);
    let items = (0..count).map(|number| Some(Datum::Scalar(Value::Boolean(truth(number)?))));
    Ok(items.collect::<Option<_>>().map(Datum::List))
}
