//! Compares a topic filter with what a stream reads of its topics.

use crate::codec::stream::{Encoding, Stream};
use crate::expression::RowInput;

/// Warns of a `*` in place of a wildcard, of a level that the stream reads though no topic has it, and of wildcards
/// whose devices would merge.
pub(super) fn warning(filter: &str, stream: &Stream) -> Option<String> {
    let levels = Vec::from_iter(filter.split('/'));
    if levels.contains(&"*") {
        return Some(format!(
            "the `*` in {filter} matches only itself; MQTT's wildcard for one level is `+`"
        ));
    }
    let count = levels.len() as i64;
    let is_open = levels.last() == Some(&"#");
    let inputs = || stream.key.iter().chain(&stream.measurement).flat_map(|expression| expression.inputs());
    let mut ranges = Vec::new();
    for input in inputs() {
        let RowInput::TopicLevels { from, to } = *input else { continue };
        if !is_open && let Some(level) = [from, to].into_iter().find(|level| level.abs() > count) {
            return Some(format!("topic({level}) is never there, as {filter} has {count} levels"));
        }
        // After `#`, a level that is counted from the end is taken to lie within it.
        let number = |level: i64| {
            if level > 0 {
                level
            } else if is_open {
                count
            } else {
                count + 1 + level
            }
        };
        ranges.push(number(from).min(count)..=number(to));
    }
    let reads_fields =
        stream.key.iter().flat_map(|key| key.inputs()).any(|input| matches!(input, RowInput::Field(_)));
    if reads_fields || stream.encoding.names_devices() {
        return None;
    }
    let is_unread = |(level, number): &(&&str, i64)| {
        matches!(**level, "+" | "#") && !ranges.iter().any(|range| range.contains(number))
    };
    let (_, number) = levels.iter().zip(1..).find(is_unread)?;
    let option = if stream.encoding == Encoding::Value { "KEY or MEASUREMENT" } else { "KEY" };
    Some(if stream.key.is_empty() && stream.encoding != Encoding::Value {
        format!(
            "it has no KEY, so the devices on all topics that it matches share their series; try topic({number})"
        )
    } else {
        format!(
            "topics of {filter} that differ only in level {number} share their series; add topic({number}) to {option}"
        )
    })
}
