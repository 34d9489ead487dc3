//! Splits, quotes and checks IoTDB's dotted paths.
//!
//! Batches hold devices and measurement names in canonical form: a node is backquoted only where
//! IoTDB would backquote it.

use std::borrow::Cow;

/// The longest path or name accepted from a user, in bytes.
pub const MAX_LEN: usize = 4096;

/// The reason why a path or a pattern is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    #[error("a path starts with `root`")]
    NoRoot,
    #[error("a device is `root` and at least one more node")]
    OnlyRoot,
    #[error("a path has no empty nodes")]
    EmptyNode,
    #[error("a path or name has at most {MAX_LEN} bytes")]
    TooLong,
    #[error("backquotes enclose a whole node, and one inside is doubled: {0}")]
    Backquote(String),
    #[error("this node needs backquotes: write `{0}`")]
    NeedsBackquotes(String),
    #[error("a star stands at the start or the end of a node, and `**` stands alone: {0}")]
    Star(String),
    #[error("a wildcard cannot name a device or measurement: {0}")]
    Wildcard(String),
}

/// Splits at the dots outside backquotes. The nodes keep their backquotes.
pub fn split(path: &str) -> impl Iterator<Item = &str> {
    let mut rest = Some(path);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let mut quoted = false;
        let dot = text.bytes().position(|byte| {
            quoted ^= byte == b'`';
            byte == b'.' && !quoted
        });
        rest = dot.and_then(|dot| text.get(dot + 1..));
        text.get(..dot.unwrap_or(text.len()))
    })
}

/// Returns `root` and the first `depth` nodes after it, or the whole path if it has no more.
pub fn prefix(path: &str, depth: usize) -> &str {
    let len: usize = split(path).take(depth + 1).map(|node| node.len() + 1).sum();
    path.get(..len.saturating_sub(1)).unwrap_or(path)
}

/// Splits a series into its device and its measurement.
pub fn split_last(series: &str) -> (&str, &str) {
    let measurement = split(series).last().unwrap_or_default();
    let device = series.strip_suffix(measurement).and_then(|start| start.strip_suffix('.'));
    (device.unwrap_or_default(), measurement)
}

/// Returns a series' node by its number. `root` is node 0, and negative numbers count from the end, so the
/// measurement is node -1.
pub fn node<'a>(device: &'a str, measurement: &'a str, number: i64) -> Option<&'a str> {
    let nodes = || split(device).chain([measurement]);
    let from_start = if number < 0 { number.saturating_add(nodes().count() as i64) } else { number };
    nodes().nth(from_start.try_into().ok()?)
}

/// Returns the text that a node stands for, without its backquotes.
pub fn unquote(node: &str) -> Cow<'_, str> {
    match inside_backquotes(node) {
        Some(inner) if inner.contains('`') => inner.replace("``", "`").into(),
        Some(inner) => inner.into(),
        None => node.into(),
    }
}

/// Turns any text into one node, with backquotes if it needs them.
pub fn quote(text: &str) -> Cow<'_, str> {
    let reserved = ["time", "timestamp"].iter().any(|word| word.eq_ignore_ascii_case(text));
    if text.is_empty() || reserved || !is_bare(text) || reads_as_number(text) {
        format!("`{}`", text.replace('`', "``")).into()
    } else {
        text.into()
    }
}

/// Builds the path of a table's device: `root.<database>.<table>.<tags…>`. Trailing null tags are dropped,
/// and an inner one becomes `null`.
pub fn of_table<'a>(database: &str, table: &str, tags: impl Iterator<Item = Option<&'a [u8]>>) -> String {
    let mut device = format!("root.{}.{}", quote(database), quote(table));
    let mut end = device.len();
    for tag in tags {
        device.push('.');
        device.push_str(&quote(&String::from_utf8_lossy(tag.unwrap_or(b"null"))));
        if tag.is_some() {
            end = device.len();
        }
    }
    device.truncate(end);
    device
}

/// Returns the canonical form of a device that a user wrote. Missing backquotes are added.
pub fn canonical_device(device: &str) -> Result<Cow<'_, str>, PathError> {
    let mut canonical = Cow::Borrowed(device);
    let mut changed = !device.starts_with("root");
    let mut count = 0;
    for node in nodes_below_root(device)? {
        changed |= canonical_node(node)? != node;
        count += 1;
    }
    if count == 0 {
        return Err(PathError::OnlyRoot);
    }
    if changed {
        let mut rewritten = String::from("root");
        for node in nodes_below_root(device)? {
            rewritten.push('.');
            rewritten.push_str(&canonical_node(node)?);
        }
        canonical = rewritten.into();
    }
    Ok(canonical)
}

/// Returns the canonical form of one node or measurement name that a user wrote.
pub fn canonical_node(node: &str) -> Result<Cow<'_, str>, PathError> {
    if node.len() > MAX_LEN {
        Err(PathError::TooLong)
    } else if node.is_empty() {
        Err(PathError::EmptyNode)
    } else if node.contains('`') {
        Ok(quote(&checked_unquote(node)?).into_owned().into())
    } else if node.contains('*') {
        Err(PathError::Wildcard(node.into()))
    } else {
        Ok(quote(node))
    }
}

/// Returns the canonical form of one node of a delete's path, which may be a wildcard.
pub fn canonical_wild_node(node: &str) -> Result<Cow<'_, str>, PathError> {
    match canonical_node(node) {
        Err(PathError::Wildcard(_)) if is_bare(&node.replace('*', "")) => Ok(node.into()),
        other => other,
    }
}

/// Returns the canonical form of a delete's device, whose nodes may be wildcards.
pub fn canonical_wild_device(device: &str) -> Result<String, PathError> {
    let mut canonical = String::from("root");
    for node in nodes_below_root(device)? {
        canonical.push('.');
        canonical.push_str(&canonical_wild_node(node)?);
    }
    Ok(canonical)
}

/// Checks a path's length and that it starts with `root`, and returns its other nodes.
pub fn nodes_below_root(path: &str) -> Result<impl Iterator<Item = &str>, PathError> {
    if path.len() > MAX_LEN {
        return Err(PathError::TooLong);
    }
    let mut nodes = split(path);
    match nodes.next() {
        Some(first) if first.eq_ignore_ascii_case("root") => Ok(nodes),
        _ => Err(PathError::NoRoot),
    }
}

/// Unquotes a node, and fails unless backquotes enclose it and every backquote inside is doubled.
pub fn checked_unquote(node: &str) -> Result<Cow<'_, str>, PathError> {
    match inside_backquotes(node) {
        Some(inner) if !inner.replace("``", "").contains('`') => Ok(unquote(node)),
        _ => Err(PathError::Backquote(node.into())),
    }
}

/// Whether a node in canonical form is a wildcard. A star within backquotes is none.
pub fn is_wildcard(node: &str) -> bool {
    node.contains('*') && !node.starts_with('`')
}

/// Whether the text has only characters that need no backquotes.
pub fn is_bare(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '\u{2E80}'..='\u{9FFF}'))
}

fn inside_backquotes(node: &str) -> Option<&str> {
    node.strip_prefix('`')?.strip_suffix('`')
}

/// Whether IoTDB would read the text as a number. That includes Java's literals such as `1f` and `01L`, but
/// not `0f`.
fn reads_as_number(text: &str) -> bool {
    let is_number =
        |text: &str| text.starts_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok();
    let literal = text.trim_start_matches('0');
    is_number(text)
        || literal.strip_suffix(['d', 'D', 'f', 'F']).is_some_and(is_number)
        || literal
            .strip_suffix(['l', 'L'])
            .is_some_and(|digits| is_number(digits) && !digits.contains(['e', 'E']))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_quoted_dot_is_no_separator() {
        let nodes: Vec<_> = split("root.sg.`a.b`.`x``y`").map(unquote).collect();
        assert_eq!(nodes, ["root", "sg", "a.b", "x`y"]);
    }

    #[test]
    fn devices_get_the_backquotes_that_they_need_and_no_others() {
        for (written, canonical) in [
            ("root.sg.d1", "root.sg.d1"),
            ("ROOT.`sg`.温度", "root.sg.温度"),
            ("root.line-1.42.1e3.Time.1st", "root.`line-1`.`42`.`1e3`.`Time`.1st"),
            ("root.`x``y`.`*`", "root.`x``y`.`*`"),
        ] {
            assert_eq!(canonical_device(written).unwrap(), canonical);
        }
    }

    #[test]
    fn a_malformed_device_is_refused() {
        for device in ["", "sg.d", "rootx.d", "root", "root..d", "root.d.", "root.`d", "root.a`b`", "root.*"]
        {
            assert!(canonical_device(device).is_err(), "{device}");
        }
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn any_text_stays_one_node(text in "[a1e.`* é温]{0,6}") {
            let device = format!("root.{}.x", quote(&text));
            prop_assert_eq!(split(&device).map(unquote).collect::<Vec<_>>(), ["root", &text, "x"]);
            prop_assert_eq!(canonical_device(&device).unwrap(), device.as_str());
        }
    }
}
