//! Cuts text into tokens. As in IoTDB, a quote is doubled to embed it, and a backslash is ordinary.

use super::SqlError;

/// Longer ones first.
const SYMBOLS: [&str; 22] = [
    "<=", ">=", "<>", "!=", "==", "||", "->", "<", ">", "=", "+", "-", "*", "/", "%", "(", ")", "[", "]",
    ",", ".", ";",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Expression,
    /// It also has comments and paths.
    Statement,
    /// After `CREATE STREAM`, where a backslash escapes within double quotes, as in Kuiper.
    Stream,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Kind<'a> {
    /// A keyword or a name.
    Word(&'a str),
    Backquoted(String),
    Number(&'a str),
    Text(String),
    Symbol(&'static str),
    /// Only after `ON` and `FROM`.
    Path(&'a str),
}

impl Kind<'_> {
    /// Whether it is this symbol or keyword.
    pub fn is(&self, wanted: &str) -> bool {
        matches!(self, Self::Word(text) | Self::Symbol(text) if text.eq_ignore_ascii_case(wanted))
    }
}

#[derive(Debug, Clone)]
pub(super) struct Token<'a> {
    pub at: usize,
    pub end: usize,
    pub kind: Kind<'a>,
}

/// Ends after the first error.
pub(super) fn tokens(text: &str, mut dialect: Dialect) -> impl Iterator<Item = Result<Token<'_>, SqlError>> {
    let (mut rest, mut previous) = (text.trim_start_matches('\u{feff}'), Kind::Symbol(""));
    std::iter::from_fn(move || {
        let start = after_blanks(std::mem::take(&mut rest), dialect);
        let at = text.len() - start.len();
        let read = match start {
            "" => return None,
            _ if dialect != Dialect::Expression && start.starts_with("/*") => {
                Err("this /* is never closed".into())
            }
            _ if dialect == Dialect::Stream && start.starts_with('"') => escaped(start),
            _ if dialect == Dialect::Statement && (previous.is("ON") || previous.is("FROM")) => {
                path_or_token(start)
            }
            _ => token(start),
        };
        let (kind, after) = match read {
            Ok(read) => read,
            Err(problem) => return Some(Err(SqlError::new(at, problem))),
        };
        if dialect == Dialect::Statement && previous.is("CREATE") && kind.is("STREAM") {
            dialect = Dialect::Stream;
        }
        (rest, previous) = (after, kind.clone());
        Some(Ok(Token { at, end: text.len() - after.len(), kind }))
    })
}

fn after_blanks(mut text: &str, dialect: Dialect) -> &str {
    loop {
        text = text.trim_start();
        let line = || text.strip_prefix("--").map(|line| line.split_once('\n').map_or("", |(_, rest)| rest));
        let block = || Some(text.strip_prefix("/*")?.split_once("*/")?.1);
        match line().or_else(block).filter(|_| dialect != Dialect::Expression) {
            Some(rest) => text = rest,
            None => return text,
        }
    }
}

fn path_or_token(text: &str) -> Result<(Kind<'_>, &str), String> {
    let (first, rest) = token(text)?;
    if !first.is("root") {
        return Ok((first, rest));
    }
    let mut is_quoted = false;
    let ends = |c: char| {
        is_quoted ^= c == '`';
        !is_quoted && (c.is_whitespace() || c == ';')
    };
    let (path, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
    Ok((Kind::Path(path), rest))
}

fn escaped(text: &str) -> Result<(Kind<'_>, &str), String> {
    let (mut content, mut rest) = (String::new(), text.get(1..).unwrap_or_default().chars());
    loop {
        match rest.next().ok_or("this \" is never closed")? {
            '"' => return Ok((Kind::Text(content), rest.as_str())),
            '\\' => match rest.next() {
                Some('t') => content.push('\t'),
                Some('n') => content.push('\n'),
                Some(plain @ ('"' | '\\')) => content.push(plain),
                other => content.extend(['\\'].into_iter().chain(other)),
            },
            plain => content.push(plain),
        }
    }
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
        _ => Err("this is not a number; a name that starts with a digit needs backquotes".into()),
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
