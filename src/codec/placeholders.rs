//! Finds and fills `{{.name}}` placeholders in text.

/// A part of a template: literal text, or the name in a placeholder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a str),
    Name(&'a str),
}

/// Splits a template into pieces. Braces that do not form a placeholder are literal text.
pub fn pieces(mut text: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || {
        let mut openings = text.match_indices('{').map(|(at, _)| text.split_at(at));
        let next = openings.find_map(|(before, from)| Some((before, from, placeholder(from)?)));
        let (piece, rest) = match next {
            Some(("", _, (name, after))) => (Piece::Name(name), after),
            Some((before, from, _)) => (Piece::Text(before), from),
            None if text.is_empty() => return None,
            None => (Piece::Text(text), ""),
        };
        text = rest;
        Some(piece)
    })
}

/// Parses a placeholder at the start of `text`, and returns its name and the text after it.
fn placeholder(text: &str) -> Option<(&str, &str)> {
    let inside = text.strip_prefix("{{")?.trim_start().strip_prefix('.')?;
    let (name, after) = inside.split_at(inside.find(|c: char| !c.is_alphanumeric() && c != '_')?);
    if name.is_empty() {
        return None;
    }
    Some((name, after.trim_start().strip_prefix("}}")?))
}

/// Whether literal text has what was probably meant as a placeholder, such as `{{device}}` or `{{.a.b}}`.
/// Capitals are left alone, since Adaptive Cards have functions such as `{{DATE(…)}}`.
pub fn has_misspelt(text: &str) -> bool {
    let starts_a_name = |c: char| c.is_lowercase() || c == '.' || c == '$';
    text.split("{{").skip(1).any(|rest| rest.trim_start().starts_with(starts_a_name))
}

/// Returns the names in a template's placeholders.
pub fn names(text: &str) -> impl Iterator<Item = &str> {
    pieces(text).filter_map(|piece| if let Piece::Name(name) = piece { Some(name) } else { None })
}

/// Replaces each placeholder with its value, or with nothing if it has none. The values are not searched for
/// further placeholders.
pub fn fill<S: AsRef<str>>(text: &str, value_of: impl Fn(&str) -> Option<S>) -> String {
    let mut filled = String::new();
    for piece in pieces(text) {
        match piece {
            Piece::Text(text) => filled.push_str(text),
            Piece::Name(name) => {
                if let Some(value) = value_of(name) {
                    filled.push_str(value.as_ref());
                }
            }
        }
    }
    filled
}

/// Returns the number in a name such as `node2`.
pub fn node_number(name: &str) -> Option<i64> {
    name.strip_prefix("node")?.parse().ok()
}
