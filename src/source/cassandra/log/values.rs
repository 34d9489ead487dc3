//! A value's bytes as one of our values. What IoTDB has no type for becomes text that CQL reads back.

use std::net::IpAddr;

use jiff::civil::{Date, date};
use num_bigint::BigInt;
use uuid::Uuid;

use super::types::Type;
use super::{Fault, invalid, uvint, vbytes};
use crate::model::{DataType, Reader, Value, put_text, put_value};

/// Writing out a number takes more than linear time, so a longer one stays bytes.
const MAX_NUMBER_LEN: usize = 4096;
const MAX_JSON_LEN: usize = 256 << 20;

pub fn value<'a>(kind: &Type, bytes: &'a [u8]) -> Result<Value<'a>, Fault> {
    let mut reader = Reader::new(bytes);
    let text = |text: String| Value::Text(text.into());
    let value = match kind {
        Type::Text => return Ok(Value::Text(String::from_utf8_lossy(bytes))),
        Type::Varint | Type::Decimal if bytes.len() > MAX_NUMBER_LEN => return Ok(Value::Blob(bytes.into())),
        Type::Blob => return Ok(Value::Blob(bytes.into())),
        // Any type can have a value of no bytes, which is not null.
        _ if bytes.is_empty() => Value::Text("".into()),
        Type::Empty => Value::Text("".into()),
        Type::Boolean => Value::Boolean(reader.u8()? != 0),
        Type::Tinyint => Value::Int32((reader.u8()? as i8).into()),
        Type::Smallint => Value::Int32(reader.i16()?.into()),
        Type::Int => Value::Int32(reader.i32()?),
        Type::Bigint => Value::Int64(reader.i64()?),
        Type::Timestamp => Value::Timestamp(reader.i64()?),
        Type::Float => Value::Float(f32::from_be_bytes(reader.array()?)),
        Type::Double => Value::Double(f64::from_be_bytes(reader.array()?)),
        Type::Counter => Value::Int64(counter(&mut reader)?),
        Type::Uuid | Type::Timeuuid => text(Uuid::from_bytes(reader.array()?).to_string()),
        Type::Inet if bytes.len() == 4 => text(IpAddr::from(reader.array::<4>()?).to_string()),
        Type::Inet => text(IpAddr::from(reader.array::<16>()?).to_string()),
        Type::Date => day(reader.u32()?),
        Type::Time => {
            let nanos = reader.i64()?;
            let (seconds, fraction) = (nanos / 1_000_000_000, nanos % 1_000_000_000);
            text(format!("{:02}:{:02}:{:02}.{fraction:09}", seconds / 3600, seconds / 60 % 60, seconds % 60))
        }
        Type::Duration => {
            let mut signed =
                || uvint(&mut reader).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            let parts = [signed()?, signed()?, signed()?];
            let (sign, [months, days, nanos]) =
                (if parts.iter().any(|part| *part < 0) { "-" } else { "" }, parts.map(i64::unsigned_abs));
            text(format!("{sign}{months}mo{days}d{nanos}ns"))
        }
        Type::Varint => {
            let digits = BigInt::from_signed_bytes_be(bytes).to_string();
            return Ok(digits.parse().map_or(Value::Digits(digits.into()), Value::Whole));
        }
        Type::Decimal => {
            return Ok(text(decimal(reader.i32()?, &BigInt::from_signed_bytes_be(reader.rest()))));
        }
        Type::List(element) | Type::Set(element) => {
            let items = (0..reader.u32()?).map(|_| part(element, &mut reader));
            list(items)?
        }
        Type::Map(key, element) => {
            object((0..reader.u32()?).map(|_| Ok((part(key, &mut reader)?, part(element, &mut reader)?))))?
        }
        Type::Tuple(fields) => list(fields.iter().map(|field| optional_part(field, &mut reader)))?,
        Type::User(fields) => object(
            fields
                .iter()
                .map(|(name, field)| Ok((Value::Text(name.into()), optional_part(field, &mut reader)?))),
        )?,
        Type::Vector(element, len) => list((0..*len).map(|_| value(element, framed(element, &mut reader)?)))?,
    };
    // That is also how a user type shows that it has gained a field.
    reader.rest().is_empty().then_some(value).ok_or_else(|| invalid("a value is longer than its type"))
}

/// The bytes of a simple cell, a clustering value or a vector's element.
pub fn framed<'a>(kind: &Type, reader: &mut Reader<'a>) -> Result<&'a [u8], Fault> {
    Ok(match kind.width() {
        Some(width) => reader.take(width)?,
        None => vbytes(reader)?,
    })
}

fn part<'a>(kind: &Type, reader: &mut Reader<'a>) -> Result<Value<'a>, Fault> {
    match usize::try_from(reader.i32()?) {
        Ok(len) => value(kind, reader.take(len)?),
        Err(_) => Ok(Value::NONE),
    }
}

/// The last fields may be missing.
fn optional_part<'a>(kind: &Type, reader: &mut Reader<'a>) -> Result<Value<'a>, Fault> {
    if reader.rest().is_empty() { Ok(Value::NONE) } else { part(kind, reader) }
}

pub fn list<'a>(items: impl Iterator<Item = Result<Value<'a>, Fault>>) -> Result<Value<'static>, Fault> {
    enclosed(*b"[]", items, |json, item| put_value(json, &item))
}

/// A key that is not text becomes its JSON.
pub fn object<'a>(
    members: impl Iterator<Item = Result<(Value<'a>, Value<'a>), Fault>>,
) -> Result<Value<'static>, Fault> {
    enclosed(*b"{}", members, |json, (key, value)| {
        put_text(json, &key.text());
        json.push(b':');
        put_value(json, &value);
    })
}

fn enclosed<T>(
    [open, close]: [u8; 2],
    items: impl Iterator<Item = Result<T, Fault>>,
    put: impl Fn(&mut Vec<u8>, T),
) -> Result<Value<'static>, Fault> {
    let mut json = vec![open];
    for item in items {
        put(&mut json, item?);
        json.push(b',');
        if json.len() > MAX_JSON_LEN {
            return Err(invalid(format!("a value has more than {} MiB as JSON", MAX_JSON_LEN >> 20)));
        }
    }
    json.pop_if(|last| *last == b',');
    json.push(close);
    Ok(Value::Json(String::from_utf8(json).unwrap_or_default().into()))
}

/// The sum of the shards that this write knows of.
fn counter(reader: &mut Reader<'_>) -> Result<i64, Fault> {
    let header_len = reader.i16()?.unsigned_abs();
    reader.take_items(header_len.into(), 2)?;
    let mut sum = 0i64;
    while !reader.rest().is_empty() {
        let _id_and_clock = reader.take(24)?;
        sum = sum.wrapping_add(reader.i64()?);
    }
    Ok(sum)
}

/// Outside the years of a DATE it is text, and beyond the year 9999 Cassandra's own number.
fn day(number: u32) -> Value<'static> {
    let span = jiff::Span::new().try_days(i64::from(number) - (1 << 31));
    let day =
        span.and_then(|span| date(1970, 1, 1).checked_add(span)).ok().filter(|day: &Date| day.year() >= 0);
    let text = day.map_or_else(|| number.to_string(), |day| day.to_string());
    day.and_then(|_| Value::parse(text.clone().into(), DataType::Date)).unwrap_or(Value::Text(text.into()))
}

fn decimal(scale: i32, unscaled: &BigInt) -> String {
    let (sign, digits) = (if *unscaled < BigInt::ZERO { "-" } else { "" }, unscaled.magnitude().to_string());
    match usize::try_from(scale) {
        Ok(0) => format!("{sign}{digits}"),
        Ok(scale) if scale <= digits.len() + 20 => {
            let padded = format!("{digits:0>len$}", len = scale + 1);
            let (whole, fraction) = padded.split_at(padded.len() - scale);
            format!("{sign}{whole}.{fraction}")
        }
        _ => format!("{sign}{digits}E{}", -i64::from(scale)),
    }
}
