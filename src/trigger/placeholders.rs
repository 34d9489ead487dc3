//! Text with `{{.name}}` in it.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a str),
    Name(&'a str),
}

/// Braces around anything else are text.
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

fn placeholder(text: &str) -> Option<(&str, &str)> {
    let inside = text.strip_prefix("{{")?.trim_start().strip_prefix('.')?;
    let (name, after) = inside.split_at(inside.find(|c: char| !c.is_alphanumeric() && c != '_')?);
    Some((name, after.trim_start().strip_prefix("}}")?)).filter(|_| !name.is_empty())
}

pub fn names(text: &str) -> impl Iterator<Item = &str> {
    pieces(text).filter_map(|piece| if let Piece::Name(name) = piece { Some(name) } else { None })
}

/// In one pass, so that what is filled in stays text. A name without a value gives nothing.
pub fn fill<S: AsRef<str>>(text: &str, value_of: impl Fn(&str) -> Option<S>) -> String {
    pieces(text).fold(String::new(), |filled, piece| match piece {
        Piece::Text(text) => filled + text,
        Piece::Name(name) => filled + value_of(name).as_ref().map_or("", S::as_ref),
    })
}

/// The number in a name such as `node2`.
pub fn node_number(name: &str) -> Option<i64> {
    name.strip_prefix("node")?.parse().ok()
}
