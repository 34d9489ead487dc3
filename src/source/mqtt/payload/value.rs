//! Reads one JSON value of a payload, from its own digits. No number passes through another type.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::model::{DataType, Value};

/// A JSON string, borrowed unless it has escapes.
#[derive(Debug, Deserialize, PartialEq)]
#[serde(transparent)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// A scalar's text, and whether it was in quotes.
fn scalar(raw: &RawValue) -> Result<(Cow<'_, str>, bool), String> {
    match raw.get().as_bytes().first() {
        Some(b'[' | b'{') => Err("expected a number, text, true, false or null, not a list or object".into()),
        Some(b'"') => Ok((Text::deserialize(raw).map_err(|cause| cause.to_string())?.0, true)),
        _ => Ok((raw.get().into(), false)),
    }
}

pub(super) fn timestamp(raw: &RawValue) -> Result<i64, String> {
    let number = scalar(raw).ok().and_then(|(text, _)| text.parse().ok());
    number.ok_or_else(|| "a timestamp is a whole number of 64 bits".into())
}

/// `None` is a null, which makes no point.
pub(super) fn read(raw: &RawValue, declared: Option<DataType>) -> Result<Option<Value<'_>>, String> {
    let (text, quoted) = scalar(raw)?;
    let is_text = matches!(declared, None | Some(DataType::Text | DataType::String | DataType::Blob));
    if text.eq_ignore_ascii_case("null") && !(quoted && is_text) {
        return Ok(None);
    }
    match declared {
        Some(data_type) => {
            let misfit = || format!("does not fit the type {}", format!("{data_type:?}").to_uppercase());
            typed(text, data_type).map(Some).ok_or_else(misfit)
        }
        None if quoted => Ok(Some(Value::Text(text))),
        None => untyped(text).map(Some).ok_or_else(|| "the number is too large for a DOUBLE".into()),
    }
}

fn untyped(text: Cow<'_, str>) -> Option<Value<'_>> {
    match &*text {
        "true" | "false" => typed(text, DataType::Boolean),
        number if number.contains(['.', 'e', 'E']) => typed(text, DataType::Double),
        "-0" => Some(Value::Digits(text)),
        whole => Some(whole.parse().map_or(Value::Digits(text), Value::Whole)),
    }
}

fn typed(text: Cow<'_, str>, data_type: DataType) -> Option<Value<'_>> {
    // Digits that overflow also parse as infinity.
    let is_word = || !text.contains(|c: char| c.is_ascii_digit());
    Some(match data_type {
        DataType::Boolean if text == "1" || text.eq_ignore_ascii_case("true") => Value::Boolean(true),
        DataType::Boolean if text == "0" || text.eq_ignore_ascii_case("false") => Value::Boolean(false),
        DataType::Int32 => Value::Int32(text.parse().ok()?),
        DataType::Int64 => Value::Int64(text.parse().ok()?),
        DataType::Timestamp => Value::Timestamp(text.parse().ok()?),
        DataType::Float => {
            Value::Float(text.parse().ok().filter(|number: &f32| number.is_finite() || is_word())?)
        }
        DataType::Double => {
            Value::Double(text.parse().ok().filter(|number: &f64| number.is_finite() || is_word())?)
        }
        DataType::Text => Value::Text(text),
        DataType::String => Value::String(text),
        DataType::Date => {
            let date = text.parse::<jiff::civil::Date>().ok().filter(|date| date.year() >= 1000)?;
            Value::Date(
                i32::from(date.year()) * 10_000 + i32::from(date.month()) * 100 + i32::from(date.day()),
            )
        }
        DataType::Blob => Value::Blob(match text.strip_prefix("0x") {
            Some(digits) => hex::decode(digits).ok()?.into(),
            None => text.into_owned().into_bytes().into(),
        }),
        DataType::Boolean | DataType::Whole | DataType::Digits => return None,
    })
}
