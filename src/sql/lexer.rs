//! Cuts text into tokens. As in IoTDB, a quote is doubled to embed it, and a backslash is ordinary.

use super::SqlError;

const MAX_LEN: usize = 256 << 10;
/// Longer ones first.
const SYMBOLS: [&str; 19] =
    ["<=", ">=", "<>", "!=", "==", "||", "<", ">", "=", "+", "-", "*", "/", "%", "(", ")", ",", ".", ";"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Kind<'a> {
    /// A keyword or a name.
    Word(&'a str),
    Backquoted(String),
    Number(&'a str),
    Text(String),
    Symbol(&'static str),
}

#[derive(Debug, Clone)]
pub(super) struct Token<'a> {
    pub at: usize,
    pub kind: Kind<'a>,
}

pub(super) fn tokens(text: &str) -> Result<Vec<Token<'_>>, SqlError> {
    if text.len() > MAX_LEN {
        return Err(SqlError::new(0, format!("the text has more than {} KiB", MAX_LEN >> 10)));
    }
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let at = text.len() - rest.len();
        let (kind, after) = token(rest).map_err(|problem| SqlError::new(at, problem))?;
        tokens.push(Token { at, kind });
        rest = after.trim_start();
    }
    Ok(tokens)
}

fn token(text: &str) -> Result<(Kind<'_>, &str), String> {
    let is_digit = |c: char| c.is_ascii_digit();
    let first = text.chars().next().unwrap_or_default();
    if text.strip_prefix('.').unwrap_or(text).starts_with(is_digit) {
        number(text)
    } else if is_in_word(first) {
        let (word, rest) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
        Ok((Kind::Word(word), rest))
    } else if first == '`' {
        quoted(text, first).map(|(name, rest)| (Kind::Backquoted(name), rest))
    } else if matches!(first, '\'' | '"') {
        quoted(text, first).map(|(text, rest)| (Kind::Text(text), rest))
    } else if text.starts_with("&&") {
        Err("write AND".into())
    } else {
        let symbol =
            SYMBOLS.iter().find_map(|symbol| Some((Kind::Symbol(symbol), text.strip_prefix(symbol)?)));
        symbol.ok_or_else(|| format!("unexpected character {first:?}"))
    }
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn number(text: &str) -> Result<(Kind<'_>, &str), String> {
    let mut last = ' ';
    let ends = |c: char| {
        let is_exponent_sign = matches!((std::mem::replace(&mut last, c), c), ('e' | 'E', '+' | '-'));
        !(is_in_word(c) || c == '.' || is_exponent_sign)
    };
    let (number, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
    match number.parse::<f64>() {
        Ok(value) if value.is_finite() => Ok((Kind::Number(number), rest)),
        _ => Err(format!("{number:.40} is not a number; a name that starts with a digit needs backquotes")),
    }
}

fn quoted(text: &str, quote: char) -> Result<(String, &str), String> {
    let (mut content, mut rest) = (String::new(), text.strip_prefix(quote).unwrap_or(text));
    loop {
        let (piece, after) = rest.split_once(quote).ok_or_else(|| format!("this {quote} is never closed"))?;
        content.push_str(piece);
        let Some(after) = after.strip_prefix(quote) else { return Ok((content, after)) };
        content.push(quote);
        rest = after;
    }
}
