//! Reads one JSON value of a payload, from its own digits. No number passes through another type.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::model::{DataType, Text, Value, decimal};

pub const MAX_JSON_DEPTH: usize = 64;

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
    if let (Some((number, [])), None | Some(DataType::Double)) =
        (decimal::read(raw.get().as_bytes()), declared)
    {
        return Ok(Some(Value::Double(number)));
    }
    let (text, quoted) = scalar(raw)?;
    let is_text = matches!(declared, None | Some(DataType::Text | DataType::String | DataType::Blob));
    if text.eq_ignore_ascii_case("null") && !(quoted && is_text) {
        return Ok(None);
    }
    match declared {
        Some(data_type) => {
            let misfit = || format!("does not fit the type {}", data_type.name());
            Value::parse(text, data_type).map(Some).ok_or_else(misfit)
        }
        None if quoted => Ok(Some(Value::Text(text))),
        None if text == "true" || text == "false" => Ok(Value::parse(text, DataType::Boolean)),
        None => Value::from_json(text).map(Some).ok_or_else(|| "the number is too large for a DOUBLE".into()),
    }
}

/// Our own formats also have JSON for a value, and the `changes` format names types that IoTDB lacks.
pub(super) fn of_single<'a>(
    raw: &'a RawValue,
    type_name: Option<&RawValue>,
) -> Result<Option<Value<'a>>, String> {
    match type_name.map(|name| name.get().trim_matches('"')) {
        None | Some("JSON") if raw.get().starts_with(['[', '{']) => {
            json(raw).map(|json| Some(Value::Json(json)))
        }
        None | Some("JSON" | "WHOLE") => read(raw, None),
        Some(name) => read(raw, Some(DataType::from_name(name).ok_or("its `type` is unknown")?)),
    }
}

/// On one line, and within the limit of nesting.
pub(super) fn json(raw: &RawValue) -> Result<Cow<'_, str>, String> {
    let (mut depth, mut is_quoted, mut is_escaped) = (0, false, false);
    for byte in raw.get().bytes() {
        match byte {
            _ if std::mem::take(&mut is_escaped) => {}
            b'\\' => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            b'[' | b'{' if !is_quoted && depth == MAX_JSON_DEPTH => {
                return Err(format!("nests at most {MAX_JSON_DEPTH} deep"));
            }
            b'[' | b'{' if !is_quoted => depth += 1,
            b']' | b'}' if !is_quoted => depth -= 1,
            _ => {}
        }
    }
    let line_ends = ['\r', '\n'];
    Ok(if raw.get().contains(line_ends) { raw.get().replace(line_ends, "").into() } else { raw.get().into() })
}
