//! Compares a case's outputs with those that it expects.

use serde_json::Value as Json;

use crate::trigger::Simulated;

const MAX_LINES: usize = 30;
/// The relative tolerance for floats, so that a case can give an average to ten digits.
const TOLERANCE: f64 = 1e-9;
/// The keys that are shown first.
const KEY_ORDER: [&str; 7] = ["source", "trigger", "sink", "series", "timestamp", "value", "status"];

/// Returns `None` if the outputs are as expected. Otherwise returns lines that start with `-` for a missing
/// output, and with `+` for an unexpected one.
pub fn diff(expected: &[(Simulated, usize)], mut outputs: &[Simulated]) -> Option<String> {
    let mut lines = Vec::new();
    for (wanted, times) in expected {
        let mut found = 0;
        while found < *times
            && let Some(at) = outputs.iter().position(|output| fits(wanted, output))
        {
            let (skipped, from_match) = outputs.split_at(at);
            lines.extend(skipped.iter().map(|output| ('+', output, 1)));
            outputs = from_match.get(1..).unwrap_or_default();
            found += 1;
        }
        if found > 0 {
            lines.push((' ', wanted, found));
        }
        if found < *times {
            lines.push(('-', wanted, times - found));
        }
    }
    lines.extend(outputs.iter().map(|output| ('+', output, 1)));
    // Three lines of context come before the first difference.
    let first = lines.iter().position(|(sign, ..)| *sign != ' ')?.saturating_sub(3);
    let shown = lines
        .iter()
        .skip(first)
        .take(MAX_LINES)
        .map(|(sign, fields, times)| format!("  {sign} {}\n", show(fields, *times)));
    let mut text: String = shown.collect();
    let more = lines.len().saturating_sub(first + MAX_LINES);
    if more > 0 {
        text += &format!("    and {more} more\n");
    }
    Some(text)
}

/// Whether an output matches an expectation. Only the keys that the expectation names count, and a dead
/// letter's reason need only contain the expected text.
fn fits(wanted: &Simulated, output: &Simulated) -> bool {
    let is_same_kind = ["dead_letter", "warning"]
        .into_iter()
        .all(|key| wanted.contains_key(key) == output.contains_key(key));
    is_same_kind
        && wanted.iter().all(|(key, wanted)| match (wanted, output.get(key)) {
            (Json::Object(wanted), Some(Json::Object(got))) => {
                wanted.iter().all(|(name, text)| got.get(name) == Some(text))
            }
            (Json::String(wanted), Some(Json::String(got))) if key == "dead_letter" => got.contains(wanted),
            (Json::String(wanted), Some(Json::String(got))) if key == "body" => {
                matches!([wanted, got].map(|text| text.parse::<Json>()), [Ok(wanted), Ok(got)] if is_same(&wanted, &got))
            }
            (wanted, got) => got.is_some_and(|got| is_same(wanted, got)),
        })
}

/// Whether two values are equal, with the [`TOLERANCE`] for floats.
fn is_same(wanted: &Json, got: &Json) -> bool {
    match (wanted, got) {
        (Json::Number(wanted), Json::Number(got)) if wanted.is_f64() || got.is_f64() => wanted
            .as_f64()
            .zip(got.as_f64())
            .is_some_and(|(wanted, got)| (wanted - got).abs() <= TOLERANCE * wanted.abs()),
        (Json::Array(wanted), Json::Array(got)) => {
            wanted.len() == got.len() && wanted.iter().zip(got).all(|(wanted, got)| is_same(wanted, got))
        }
        (Json::Object(wanted), Json::Object(got)) => {
            wanted.len() == got.len()
                && wanted.iter().all(|(name, wanted)| got.get(name).is_some_and(|got| is_same(wanted, got)))
        }
        _ => wanted == got,
    }
}

/// Formats an output as a TOML table that can be pasted into `expect`.
fn show(fields: &Simulated, times: usize) -> String {
    let mut entries: Vec<_> = fields.iter().filter(|(_, value)| !value.is_null()).collect();
    entries
        .sort_by_key(|(key, _)| KEY_ORDER.iter().position(|known| known == key).unwrap_or(KEY_ORDER.len()));
    let entry = |(key, value): (&String, &Json)| match value {
        Json::Object(inner) => format!("{key} = {}", show(inner, 1)),
        Json::String(json) if key == "body" && !json.contains('\'') => format!("{key} = '{json}'"),
        _ => format!("{key} = {value}"),
    };
    let mut entries: Vec<_> = entries.into_iter().map(entry).collect();
    if times != 1 {
        entries.push(format!("times = {times}"));
    }
    if entries.is_empty() { "{}".into() } else { format!("{{ {} }}", entries.join(", ")) }
}
