//! Compares what came with what was expected.

use serde_json::Value as Json;

use crate::trigger::Simulated;

const MAX_LINES: usize = 30;
/// For floats, so that a case can give an average to ten digits.
const TOLERANCE: f64 = 1e-9;
const KEY_ORDER: [&str; 6] = ["trigger", "sink", "series", "timestamp", "value", "status"];

/// `None` if they agree. Otherwise lines that start with `-` for what did not come, and `+` for what did instead.
pub fn diff(expected: &[(Simulated, usize)], mut outputs: &[Simulated]) -> Option<String> {
    let mut lines = Vec::new();
    for (wanted, times) in expected {
        let mut found = 0;
        while found < *times
            && let Some((passed, from_here)) =
                outputs.iter().position(|output| fits(wanted, output)).map(|at| outputs.split_at(at))
        {
            lines.extend(passed.iter().map(|output| ('+', output, 1)));
            (outputs, found) = (from_here.get(1..).unwrap_or_default(), found + 1);
        }
        lines.extend(
            [(' ', wanted, found), ('-', wanted, times - found)].into_iter().filter(|(.., times)| *times > 0),
        );
    }
    lines.extend(outputs.iter().map(|output| ('+', output, 1)));
    let first = lines.iter().position(|(sign, ..)| *sign != ' ')?.saturating_sub(3);
    let shown = lines
        .iter()
        .skip(first)
        .take(MAX_LINES)
        .map(|(sign, fields, times)| format!("  {sign} {}\n", show(fields, *times)));
    let more = lines
        .len()
        .checked_sub(first + MAX_LINES)
        .filter(|more| *more > 0)
        .map(|more| format!("    and {more} more\n"));
    Some(shown.chain(more).collect())
}

/// Only the keys that are named count. A dead letter's reason need only contain the text.
fn fits(wanted: &Simulated, output: &Simulated) -> bool {
    let is_same_kind = wanted.contains_key("dead_letter") == output.contains_key("dead_letter");
    is_same_kind
        && wanted.iter().all(|(key, wanted)| match (wanted, output.get(key)) {
            (Json::Object(wanted), Some(Json::Object(got))) => {
                wanted.iter().all(|(name, text)| got.get(name) == Some(text))
            }
            (Json::String(wanted), Some(Json::String(got))) if key == "dead_letter" => got.contains(wanted),
            (Json::Number(wanted), Some(Json::Number(got))) if wanted.is_f64() || got.is_f64() => wanted
                .as_f64()
                .zip(got.as_f64())
                .is_some_and(|(wanted, got)| (wanted - got).abs() <= TOLERANCE * wanted.abs()),
            (wanted, got) => Some(wanted) == got,
        })
}

/// As a TOML table that can be pasted into `expect`.
fn show(fields: &Simulated, times: usize) -> String {
    let mut entries: Vec<_> = fields.iter().filter(|(_, value)| !value.is_null()).collect();
    entries
        .sort_by_key(|(key, _)| KEY_ORDER.iter().position(|known| known == key).unwrap_or(KEY_ORDER.len()));
    let entry = |(key, value): (&String, &Json)| {
        format!("{key} = {}", value.as_object().map_or_else(|| value.to_string(), |inner| show(inner, 1)))
    };
    let entries: Vec<_> =
        entries.into_iter().map(entry).chain((times != 1).then(|| format!("times = {times}"))).collect();
    if entries.is_empty() { "{}".into() } else { format!("{{ {} }}", entries.join(", ")) }
}
