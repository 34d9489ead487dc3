//! Reads a payload that is one bare number, boolean or text.

use super::Datum;
use super::json::{is_non_number, without_closing_zeros};
use crate::model::{Text, Value, without_bom};
use crate::sql::Fields;

/// Returns the row of a payload, whose one field is the declared one or else `value`. Returns `None` for a NaN
/// or an infinity, which is no reading.
pub(super) fn row<'a>(payload: &'a [u8], fields: &'a Fields) -> Result<Option<Datum<'a>>, String> {
    let text = str::from_utf8(without_closing_zeros(without_bom(payload)));
    let text = text.map_err(|_| "the value is not UTF-8; the format binary takes any bytes")?.trim();
    let unquoted = if text.starts_with('"') { serde_json::from_str::<Text<'_>>(text).ok() } else { None };
    let member = match (fields.all().first(), unquoted) {
        (Some(field), unquoted) => {
            (field.name.as_str().into(), Datum::Cell(unquoted.map_or(text.into(), |text| text.0.into())))
        }
        (None, Some(Text(text))) => ("value".into(), Datum::Scalar(Value::Text(text))),
        (None, None) if is_non_number(text.as_bytes()) => return Ok(None),
        (None, None) => ("value".into(), infer_type(text)),
    };
    Ok(Some(Datum::Struct(vec![member])))
}

/// Gives a text the type that it suggests.
fn infer_type(text: &str) -> Datum<'_> {
    if text.is_empty() || text == "null" {
        return Datum::Null;
    }
    Datum::Scalar(
        number(text).or_else(|| truth(text).map(Value::Boolean)).unwrap_or(Value::Text(text.into())),
    )
}

/// Reads a number as `printf` writes it. Digits with a leading zero, such as `007`, are a code and no number.
fn number(text: &str) -> Option<Value<'_>> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let digits = text.strip_prefix('-').unwrap_or(text);
    let is_code = digits.len() > 1 && digits.starts_with('0') && !digits.contains('.');
    let is_number =
        digits.starts_with(|c: char| c.is_ascii_digit() || c == '.') && digits.parse::<f64>().is_ok();
    if is_number && !is_code { Value::from_json(text.into()) } else { None }
}

/// Reads the words by which devices say true and false, in any letter case.
pub(super) fn truth(text: &str) -> Option<bool> {
    let is_among = |words: [&str; 3]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_among(["true", "on", "yes"]) {
        Some(true)
    } else if is_among(["false", "off", "no"]) {
        Some(false)
    } else {
        None
    }
}
