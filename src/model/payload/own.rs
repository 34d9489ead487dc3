//! A quick way through plain values exactly as our own sinks write them.
//!
//! Objects repeat all but their time and value, so those parts are compared and not parsed again.
//! Anything else is left to the general decoder, which also words the errors.

use super::Decoded;
use crate::model::{DataType, Point, Precision, Value, path};

/// A wider row has its other columns parsed each time.
const MAX_KNOWN: usize = 1024;

#[derive(Clone, Copy)]
struct Opening<'a> {
    /// Up to the timestamp's digits.
    text: &'a str,
    device: &'a str,
    measurement: &'a str,
}

#[derive(Clone, Copy)]
struct Ending<'a> {
    /// From after the value.
    text: &'a str,
    data_type: Option<DataType>,
    precision: Option<Precision>,
}

const BARE_ENDING: Ending<'_> = Ending { text: "}", data_type: None, precision: None };

/// After `None`, what was added to `out` is meaningless.
pub(super) fn decode(json: &str, out: &mut Decoded) -> Option<()> {
    let (mut rest, mut next) = (json.strip_prefix('[')?, 0);
    let mut known = Vec::<Opening<'_>>::new();
    let (mut time_text, mut timestamp, mut ending) = ("", 0, BARE_ENDING);
    loop {
        let opens = |column: &usize| known.get(*column).is_some_and(|one| rest.starts_with(one.text));
        let column = [next, 0].into_iter().find(opens);
        let opening = match column {
            Some(column) => *known.get(column)?,
            None => {
                let opening = read_opening(rest, known.first())?;
                let is_same_device = known.first().is_some_and(|first| first.device == opening.device);
                next = if is_same_device { next.min(MAX_KNOWN) } else { 0 };
                known.truncate(next);
                known.push(opening);
                opening
            }
        };
        next = column.unwrap_or(next) + 1;
        rest = rest.get(opening.text.len()..)?;

        if time_text.is_empty() || !rest.starts_with(time_text) {
            let digits = number(rest)?;
            let after = rest.get(digits.len()..)?.strip_prefix(",\"value\":")?;
            (time_text, timestamp) = (before(rest, after)?, digits.parse().ok()?);
        }
        rest = rest.get(time_text.len()..)?;

        let (text, is_quoted, after) = scalar(rest)?;
        if !after.starts_with(ending.text) {
            ending = read_ending(after)?;
        }
        let value = match ending.data_type {
            None | Some(DataType::Text) if is_quoted => Value::Text(text.into()),
            Some(DataType::String) if is_quoted => Value::String(text.into()),
            _ if is_quoted => return None,
            Some(data_type) => Value::parse(text.into(), data_type)?,
            None if text == "true" || text == "false" => Value::Boolean(text == "true"),
            None => Value::from_json(text.into())?,
        };
        out.set_precision(ending.precision);
        out.writer.push(&Point {
            device: opening.device,
            measurement: opening.measurement,
            timestamp,
            value,
        });
        match after.get(ending.text.len()..)? {
            "]" => return Some(()),
            more => rest = more.strip_prefix(',')?,
        }
    }
}

fn read_opening<'a>(text: &'a str, earlier: Option<&Opening<'_>>) -> Option<Opening<'a>> {
    let (device, rest) = quoted(text.strip_prefix("{\"device\":")?)?;
    let (measurement, rest) = quoted(rest.strip_prefix(",\"measurement\":")?)?;
    let text = before(text, rest.strip_prefix(",\"timestamp\":")?)?;
    let is_device =
        earlier.is_some_and(|one| one.device == device) || path::canonical_device(device).ok()? == device;
    (is_device && path::canonical_node(measurement).ok()? == measurement).then_some(Opening {
        text,
        device,
        measurement,
    })
}

fn read_ending(text: &str) -> Option<Ending<'_>> {
    if text.starts_with('}') {
        return Some(BARE_ENDING);
    }
    let (name, rest) = quoted(text.strip_prefix(",\"op\":\"insert\",\"type\":")?)?;
    let (unit, rest) = quoted(rest.strip_prefix(",\"precision\":")?)?;
    Some(Ending {
        text: before(text, rest.strip_prefix('}')?)?,
        data_type: if name == "WHOLE" { None } else { Some(DataType::from_name(name)?) },
        precision: Some(
            [Precision::Ms, Precision::Us, Precision::Ns].into_iter().find(|one| one.name() == unit)?,
        ),
    })
}

/// Its text, whether that was in quotes, and what follows.
#[inline]
fn scalar(text: &str) -> Option<(&str, bool, &str)> {
    let bare = match text.as_bytes().first()? {
        b'"' => return quoted(text).map(|(inner, rest)| (inner, true, rest)),
        b't' => "true",
        b'f' => "false",
        _ => return number(text).and_then(|digits| Some((digits, false, text.get(digits.len()..)?))),
    };
    Some((bare, false, text.strip_prefix(bare)?))
}

/// A string without escapes, and what follows.
fn quoted(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('"')?;
    let len = text.bytes().position(|byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
    let (inner, rest) = text.split_at_checked(len)?;
    Some((inner, rest.strip_prefix('"')?))
}

/// The JSON number that `text` starts with.
#[inline]
fn number(text: &str) -> Option<&str> {
    let bytes = text.as_bytes();
    let after_digits = |start: usize| {
        let count = bytes.get(start..)?.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then_some(start + count)
    };
    let start = usize::from(bytes.first() == Some(&b'-'));
    let mut end = if bytes.get(start) == Some(&b'0') { start + 1 } else { after_digits(start)? };
    if bytes.get(end) == Some(&b'.') {
        end = after_digits(end + 1)?;
    }
    if let Some(b'e' | b'E') = bytes.get(end) {
        end = after_digits(end + 1 + usize::from(matches!(bytes.get(end + 1), Some(b'+' | b'-'))))?;
    }
    text.get(..end)
}

fn before<'a>(whole: &'a str, rest: &str) -> Option<&'a str> {
    whole.get(..whole.len().checked_sub(rest.len())?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::payload::decode_any;
    use crate::testing::seeded;

    fn points(mut decoded: Decoded) -> Vec<String> {
        let each = decoded.each(Precision::Ms).flat_map(|(batch, precision)| {
            Vec::from_iter(batch.each_point().map(|point| format!("{point:?} {precision}")))
        });
        each.collect()
    }

    fn object() -> impl Strategy<Value = String> {
        let names = r#"\{"device":"root\.(a|a|a|b|`1`)","measurement":"(s|t|u|温)","timestamp":(1|12|-3),"#;
        let ending = |types| format!(r#","op":"insert","type":"({types})","precision":"(ms|ns)"\}}"#);
        let values = [
            ("-?(0|7|15)(\\.5)?(e[+-]?2)?", "DOUBLE|FLOAT|WHOLE|TEXT"),
            ("-?(0|21|2000000000)", "INT32|INT64|TIMESTAMP|WHOLE"),
            ("true|false", "BOOLEAN"),
            ("\"(a|null|温|)\"", "TEXT|STRING"),
        ];
        let forms = values.map(|(value, types)| format!(r#""value":({value})(\}}|{})"#, ending(types)));
        proptest::string::string_regex(&format!("{names}({})", forms.join("|"))).unwrap()
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn it_reads_what_the_general_decoder_reads_or_gives_way(
            objects in prop::collection::vec(object(), 1..12),
            (at, removed, put) in (any::<prop::sample::Index>(), 0..2usize, r#"[-0-9.e+",:}\]\\ *`\n]?"#),
        ) {
            let whole = format!("[{}]", objects.join(","));
            let mut damaged = Vec::from_iter(whole.chars());
            let at = at.index(damaged.len());
            damaged.splice(at..at + removed, put.chars());
            for (json, is_own) in [(whole, true), (String::from_iter(damaged), false)] {
                let (mut quick, mut general) = Default::default();
                if decode(&json, &mut quick).is_some() {
                    prop_assert_eq!(decode_any(&json, &mut general), Ok(()), "{}", json);
                    prop_assert_eq!(points(quick), points(general), "{}", json);
                } else {
                    prop_assert!(!is_own, "{}", json);
                }
            }
        }
    }
}
