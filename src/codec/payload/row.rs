//! A fast decoder for the message that most devices send: one row of numbers in IoTDB's form.
//!
//! A device repeats its list of measurements, so the list is looked up by its text and not parsed again.
//! Anything else is left to the general decoder, which also words the errors.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::lists::List;
use super::{Decoded, MAX_COLUMNS, names_of};
use crate::bounded_cache::BoundedCache;
use crate::model::{DataType, Layout, Text, Value, decimal, path, put_names};

/// The longest message that is tried. A longer one may need to be decoded in parts.
const MAX_LEN: usize = 64 << 10;
/// The size past which all lists are forgotten.
const MAX_KNOWN_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Row<'a> {
    device: &'a str,
    timestamp: i64,
    measurements: &'a RawValue,
    values: &'a RawValue,
}

/// What the decoder keeps from one message to the next.
#[derive(Debug, Default)]
pub(super) struct RowMemory {
    /// Maps the JSON of a list of measurements to its encoded form and its number of names.
    lists: BoundedCache<(Vec<u8>, usize), MAX_KNOWN_BYTES>,
    /// A buffer for the row's columns.
    columns: Vec<u8>,
}

/// Decodes a message, or returns `None` and adds nothing if it needs the general decoder.
pub(super) fn decode(json: &str, out: &mut Decoded) -> Option<()> {
    if json.len() > MAX_LEN || !json.starts_with('{') {
        return None;
    }
    let row: Row<'_> = serde_json::from_str(json).ok()?;
    let device = path::canonical_device(row.device).ok()?;
    let memory = &mut out.rows;
    let count = encode_numbers(row.values, &mut memory.columns)?;
    let parse_list = || {
        let written = List::<Text<'_>, MAX_COLUMNS>::deserialize(row.measurements).ok()?;
        let mut encoded = Vec::new();
        put_names(&mut encoded, names_of(&written).ok()?);
        let size = encoded.len();
        Some(((encoded, written.len()), size))
    };
    let (names, _) = memory
        .lists
        .get(row.measurements.get().as_bytes(), parse_list)
        .filter(|(_, width)| *width == count)?;
    out.writer.batches().push_encoded_row(Layout::Unknown, &device, names, row.timestamp, &memory.columns);
    Some(())
}

/// Writes a list of numbers and booleans as the columns of one row, and returns how many it has.
fn encode_numbers(list: &RawValue, columns: &mut Vec<u8>) -> Option<usize> {
    columns.clear();
    let mut rest = list.get().as_bytes().strip_prefix(b"[")?;
    let mut count = 0;
    loop {
        let (value, after) = read_number(rest.trim_ascii_start())?;
        columns.push(value.data_type() as u8);
        value.encode(columns);
        count += 1;
        match after.trim_ascii_start().split_first()? {
            (b',', more) => rest = more,
            _ => return Some(count),
        }
    }
}

/// Reads a number or a boolean from valid JSON. Returns it and the bytes that follow.
#[inline(always)]
fn read_number(json: &[u8]) -> Option<(Value<'_>, &[u8])> {
    if let Some((number, after @ [b',' | b']', ..])) = decimal::read(json) {
        return Some((Value::Double(number), after));
    }
    let (written, after) = json.split_at(json.iter().position(|byte| matches!(byte, b',' | b']'))?);
    let value = match str::from_utf8(written.trim_ascii_end()).ok()? {
        "true" => Value::Boolean(true),
        "false" => Value::Boolean(false),
        digits if digits.starts_with(|first: char| first == '-' || first.is_ascii_digit()) => {
            Value::from_json(digits.into()).filter(|value| value.data_type() != DataType::Digits)?
        }
        _ => return None,
    };
    Some((value, after))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::codec::payload::{WholeMessage, decode_any};
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn the_fast_decoder_agrees_with_the_general_one_or_declines(
            cells in prop::collection::vec(
                (r#" ?"(s|t|a-b|温|1)" ?"#, r" ?(-?(1|15|12345678)(\.[0-9]{1,9})?(e-?2)?|0|true|false) ?"),
                1..5,
            ),
            device in "(root|ROOT)\\.(a|b-1)",
            (at, removed, put) in (any::<prop::sample::Index>(), 0..3usize, r#"[-0-9.e+",:}\[\]\\ *`]?|null|"x",|,1"#),
        ) {
            let (names, values): (Vec<_>, Vec<_>) = cells.into_iter().unzip();
            let whole = format!(
                r#"{{"device":"{device}", "values":[{}],"timestamp":17,"measurements":[{}]}}"#,
                values.join(","),
                names.join(",")
            );
            let mut damaged = Vec::from_iter(whole.chars());
            let at = at.index(damaged.len() - 2);
            damaged.splice(at..at + removed, put.chars());
            let mut quick = Decoded::default();
            for (json, is_plain) in [(whole, true), (String::from_iter(damaged), false)] {
                let mut general = Decoded::default();
                quick.clear();
                if decode(&json, &mut quick).is_some() {
                    prop_assert_eq!(decode_any(&json, &mut general, &mut WholeMessage), Ok(()), "{}", json);
                    prop_assert_eq!(quick.batches().as_bytes(), general.batches().as_bytes(), "{}", json);
                } else {
                    prop_assert!(!is_plain && quick.batches().is_empty(), "{}", json);
                }
            }
        }
    }
}
