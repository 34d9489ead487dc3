//! Encodes a value as the bytes of a CQL type. Values are spelt as the `cassandra` source writes them.

use std::borrow::Cow;
use std::net::IpAddr;

use num_bigint::BigInt;
use scylla::frame::response::result::{CollectionType, ColumnType, NativeType};
use serde::Deserialize;
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::model::{DataType, Members, Text, Value};

/// The most digits in a number, since reading one takes more than linear time.
const MAX_DIGITS: usize = 10_000;

/// Converts a value to the type of a column. `None` is a null. The error never quotes the value.
pub(super) fn encode_value(value: &Value<'_>, wanted: &ColumnType<'_>) -> Result<Option<Vec<u8>>, String> {
    match (value, wanted) {
        (Value::Json(json), _) => encode(json, wanted),
        (_, ColumnType::Native(native)) => {
            scalar(value.text(), native).map(Some).ok_or_else(|| misfit(native))
        }
        // No other value is a collection, and the error says what is expected.
        _ => encode("0", wanted),
    }
}

fn misfit(wanted: &NativeType) -> String {
    format!("it does not fit the type {wanted:?}").to_lowercase()
}

/// Converts JSON, in which collections come, as [`encode_value`] converts a value.
pub(super) fn encode(json: &str, wanted: &ColumnType<'_>) -> Result<Option<Vec<u8>>, String> {
    if json == "null" {
        return Ok(None);
    }
    let mut out = Vec::new();
    match wanted {
        ColumnType::Native(native) => {
            let text = read::<Text<'_>>(json, "").map_or(Cow::Borrowed(json), |text| text.0);
            out = scalar(text, native).ok_or_else(|| misfit(native))?;
        }
        ColumnType::Collection {
            typ: CollectionType::List(element) | CollectionType::Set(element), ..
        } => {
            let items = read::<Vec<&RawValue>>(json, "an array")?;
            out.extend((items.len() as u32).to_be_bytes());
            for item in items {
                put_part(&mut out, item.get(), element)?;
            }
        }
        ColumnType::Collection { typ: CollectionType::Map(key, element), .. } => {
            let Members(members) = read(json, "an object")?;
            out.extend((members.len() as u32).to_be_bytes());
            for (name, member) in members {
                // A member's name is the text of a scalar key, and the JSON of any other key.
                let is_scalar = matches!(**key, ColumnType::Native(_));
                let key_json =
                    if is_scalar { serde_json::Value::from(name).to_string().into() } else { name };
                put_part(&mut out, &key_json, key)?;
                put_part(&mut out, member.get(), element)?;
            }
        }
        ColumnType::Tuple(fields) => {
            let items = array(json, fields.len())?;
            for (item, field) in items.iter().zip(fields) {
                put_part(&mut out, item.get(), field)?;
            }
        }
        ColumnType::UserDefinedType { definition, .. } => {
            let members = read::<Members<'_>>(json, "an object")?;
            let fields = &definition.field_types;
            if members.0.iter().any(|(name, _)| fields.iter().all(|(field, _)| field != name)) {
                return Err(format!("it has a field that the type {} lacks", definition.name));
            }
            for (name, field) in fields {
                put_part(&mut out, members.get(name).map_or("null", RawValue::get), field)?;
            }
        }
        ColumnType::Vector { typ, dimensions } => {
            for item in array(json, usize::from(*dimensions))? {
                let bytes = encode(item.get(), typ)?.ok_or("a vector has no nulls")?;
                if typ.type_size_for_vector().is_none() {
                    put_uvint(&mut out, bytes.len() as u64);
                }
                out.extend(bytes);
            }
        }
        _ => return Err("afterwrite cannot write a column of this type".into()),
    }
    Ok(Some(out))
}

/// Parses JSON. The error says that `expected` was expected.
fn read<'a, T: Deserialize<'a>>(json: &'a str, expected: &str) -> Result<T, String> {
    serde_json::from_str(json).map_err(|_| format!("expected {expected}"))
}

/// Parses a JSON array of exactly `len` elements.
fn array(json: &str, len: usize) -> Result<Vec<&RawValue>, String> {
    let items = read::<Vec<_>>(json, "an array")?;
    if items.len() != len {
        return Err(format!("expected {len} elements"));
    }
    Ok(items)
}

/// Appends an element or a field after its length. A null has the length -1.
fn put_part(out: &mut Vec<u8>, json: &str, wanted: &ColumnType<'_>) -> Result<(), String> {
    let bytes = encode(json, wanted)?;
    out.extend(bytes.as_ref().map_or(-1, |bytes| bytes.len() as i32).to_be_bytes());
    out.extend(bytes.unwrap_or_default());
    Ok(())
}

/// Appends an unsigned number of variable length. The leading ones of the first byte count the bytes that
/// follow.
fn put_uvint(out: &mut Vec<u8>, number: u64) {
    let more = (number.checked_ilog2().unwrap_or(0) / 7).min(8) as usize;
    let marked = u128::from(number) | u128::from(!(0xffu16 >> more) as u8) << (8 * more);
    out.extend(marked.to_be_bytes().into_iter().skip(15 - more));
}

/// Encodes a value's text as a native type. Returns `None` if the value does not fit.
fn scalar(text: Cow<'_, str>, wanted: &NativeType) -> Option<Vec<u8>> {
    // An average of 20 and 22 is written 21.0.
    let digits = text.strip_suffix(".0").unwrap_or(&text);
    let typed = |data_type| {
        let value = Value::parse(Cow::Borrowed(&text), data_type)?;
        let mut bytes = Vec::new();
        value.encode(&mut bytes);
        Some(bytes)
    };
    Some(match wanted {
        NativeType::Text => text.as_bytes().into(),
        NativeType::Ascii if text.is_ascii() => text.as_bytes().into(),
        NativeType::Boolean => typed(DataType::Boolean)?,
        NativeType::Float => typed(DataType::Float)?,
        NativeType::Double => typed(DataType::Double)?,
        NativeType::Blob => typed(DataType::Blob)?,
        NativeType::TinyInt => digits.parse::<i8>().ok()?.to_be_bytes().into(),
        NativeType::SmallInt => digits.parse::<i16>().ok()?.to_be_bytes().into(),
        NativeType::Int => digits.parse::<i32>().ok()?.to_be_bytes().into(),
        NativeType::BigInt | NativeType::Counter => digits.parse::<i64>().ok()?.to_be_bytes().into(),
        NativeType::Varint => varint(digits)?,
        NativeType::Decimal => {
            let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((&text, "0"));
            let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
            let scale = i32::try_from((fraction.len() as i64).checked_sub(exponent.parse().ok()?)?).ok()?;
            [scale.to_be_bytes().into(), varint(&format!("{whole}{fraction}"))?].concat()
        }
        NativeType::Uuid | NativeType::Timeuuid => Uuid::try_parse(&text).ok()?.into(),
        NativeType::Inet => match text.parse().ok()? {
            IpAddr::V4(address) => address.octets().into(),
            IpAddr::V6(address) => address.octets().into(),
        },
        NativeType::Timestamp => {
            let written = || Some(text.parse::<jiff::Timestamp>().ok()?.as_millisecond());
            digits.parse().ok().or_else(written)?.to_be_bytes().into()
        }
        NativeType::Date => date(&text)?.to_be_bytes().into(),
        NativeType::Time => {
            let time = text.parse::<jiff::civil::Time>().ok()?;
            (time.duration_since(jiff::civil::Time::midnight()).as_nanos() as i64).to_be_bytes().into()
        }
        NativeType::Duration => duration(&text.to_ascii_lowercase())?,
        _ => return None,
    })
}

/// Reads a date, or Cassandra's own number for one: a count of days with 1970 in the middle of 32 bits.
fn date(text: &str) -> Option<u32> {
    if let Ok(number) = text.parse() {
        return Some(number);
    }
    let date: jiff::civil::Date = text.parse().ok()?;
    let days = date.since(jiff::civil::date(1970, 1, 1)).ok()?.get_days();
    (1u32 << 31).checked_add_signed(days)
}

/// Encodes a whole number of any size.
fn varint(digits: &str) -> Option<Vec<u8>> {
    if digits.len() > MAX_DIGITS || digits.contains('_') {
        return None;
    }
    Some(digits.parse::<BigInt>().ok()?.to_signed_bytes_be())
}

/// Encodes a duration such as `1y2mo` or `-90s`.
fn duration(text: &str) -> Option<Vec<u8>> {
    let (sign, mut rest) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let mut months = 0i64;
    let mut days = 0i64;
    let mut nanos = 0i64;
    loop {
        let (count, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
        let unit_len = after.find(|c: char| c.is_ascii_digit()).unwrap_or(after.len());
        let (unit, after_unit) = after.split_at(unit_len);
        rest = after_unit;
        let (sum, factor) = match unit {
            "y" => (&mut months, 12),
            "mo" => (&mut months, 1),
            "w" => (&mut days, 7),
            "d" => (&mut days, 1),
            "h" => (&mut nanos, 3_600_000_000_000),
            "m" => (&mut nanos, 60_000_000_000),
            "s" => (&mut nanos, 1_000_000_000),
            "ms" => (&mut nanos, 1_000_000),
            "us" => (&mut nanos, 1000),
            "ns" => (&mut nanos, 1),
            _ => return None,
        };
        *sum = sum.checked_add(count.parse::<i64>().ok()?.checked_mul(sign * factor)?)?;
        if rest.is_empty() {
            let mut out = Vec::new();
            for part in [months, days, nanos] {
                // Zigzag encoding puts the sign in the lowest bit.
                put_uvint(&mut out, (part << 1 ^ part >> 63) as u64);
            }
            return Some(out);
        }
    }
}
