//! Cuts text into tokens. As in IoTDB, a quote is doubled to embed it, and a backslash is ordinary.

use super::SqlError;

/// The operators and punctuation. Longer ones come first, so that `<=` is not read as `<`.
const SYMBOLS: [&str; 22] = [
    "<=", ">=", "<>", "!=", "==", "||", "->", "<", ">", "=", "+", "-", "*", "/", "%", "(", ")", "[", "]",
    ",", ".", ";",
];

/// The set of rules by which a text is cut into tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// An expression on its own, as in a trigger's settings.
    Expression,
    /// A statement, which can also have comments and paths.
    Statement,
    /// The text after `CREATE STREAM`, where a backslash escapes within double quotes, as in Kuiper.
    Stream,
}

/// The kind of a token, with its content.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum TokenKind<'a> {
    /// A keyword or a name.
    Word(&'a str),
    /// A name in backquotes, without them.
    Backquoted(String),
    Number(&'a str),
    /// A string in single or double quotes, without them.
    Text(String),
    Symbol(&'static str),
    /// A path that starts with `root`, or several with commas between them. Paths are recognised only after `ON`,
    /// `EXCLUDE` and `FROM`.
    Path(&'a str),
}

impl TokenKind<'_> {
    /// Whether the token is this symbol or keyword, in any letter case.
    pub fn is(&self, wanted: &str) -> bool {
        matches!(self, Self::Word(text) | Self::Symbol(text) if text.eq_ignore_ascii_case(wanted))
    }
}

/// A token, which spans the bytes `at..end` of the text.
#[derive(Debug, Clone)]
pub(super) struct Token<'a> {
    pub at: usize,
    pub end: usize,
    pub kind: TokenKind<'a>,
}

/// Returns the tokens of a text. The iterator ends after the first error.
pub(super) fn tokens(text: &str, mut dialect: Dialect) -> impl Iterator<Item = Result<Token<'_>, SqlError>> {
    let mut rest = text.trim_start_matches('\u{feff}');
    let mut previous = TokenKind::Symbol("");
    std::iter::from_fn(move || {
        let start = after_blanks(rest, dialect);
        // Nothing is left to read, unless this token turns out to be valid.
        rest = "";
        let at = text.len() - start.len();
        let read = match start {
            "" => return None,
            _ if dialect != Dialect::Expression && start.starts_with("/*") => {
                Err("this /* is never closed".into())
            }
            _ if dialect == Dialect::Stream && start.starts_with('"') => escaped(start),
            _ if dialect == Dialect::Statement
                && ["ON", "FROM", "EXCLUDE"].iter().any(|word| previous.is(word)) =>
            {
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
        rest = after;
        previous = kind.clone();
        Some(Ok(Token { at, end: text.len() - after.len(), kind }))
    })
}

/// Skips whitespace and, where the dialect has them, comments.
fn after_blanks(mut text: &str, dialect: Dialect) -> &str {
    loop {
        text = text.trim_start();
        if dialect == Dialect::Expression {
            return text;
        }
        if let Some(comment) = text.strip_prefix("--") {
            text = comment.split_once('\n').map_or("", |(_, rest)| rest);
        } else if let Some(comment) = text.strip_prefix("/*")
            && let Some((_, rest)) = comment.split_once("*/")
        {
            text = rest;
        } else {
            return text;
        }
    }
}

/// Reads a path if the text starts with `root`, and otherwise an ordinary token. Returns the rest of the text
/// too.
fn path_or_token(text: &str) -> Result<(TokenKind<'_>, &str), String> {
    let (first, rest) = token(text)?;
    if !first.is("root") {
        return Ok((first, rest));
    }
    let mut follows_comma = false;
    let mut is_quoted = false;
    let ends = |c: char| {
        if c == '`' {
            is_quoted = !is_quoted;
        }
        follows_comma = c == ',' || (follows_comma && c.is_whitespace());
        !is_quoted && !follows_comma && (c.is_whitespace() || c == ';')
    };
    let (path, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
    Ok((TokenKind::Path(path), rest))
}

/// Reads a string in double quotes with backslash escapes. Returns the rest of the text too.
fn escaped(text: &str) -> Result<(TokenKind<'_>, &str), String> {
    let mut content = String::new();
    let mut rest = text.get(1..).unwrap_or_default().chars();
    loop {
        match rest.next().ok_or("this \" is never closed")? {
            '"' => return Ok((TokenKind::Text(content), rest.as_str())),
            '\\' => match rest.next() {
                Some('t') => content.push('\t'),
                Some('n') => content.push('\n'),
                Some(plain @ ('"' | '\\')) => content.push(plain),
                // Any other backslash stands for itself.
                Some(other) => {
                    content.push('\\');
                    content.push(other);
                }
                None => content.push('\\'),
            },
            plain => content.push(plain),
        }
    }
}

/// Reads the token at the start of the text, and returns it with the rest.
fn token(text: &str) -> Result<(TokenKind<'_>, &str), String> {
    let is_digit = |c: char| c.is_ascii_digit();
    let first = text.chars().next().unwrap_or_default();
    if text.strip_prefix('.').unwrap_or(text).starts_with(is_digit) {
        number(text)
    } else if is_in_word(first) {
        let (word, rest) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
        Ok((TokenKind::Word(word), rest))
    } else if first == '`' {
        quoted(text, first).map(|(name, rest)| (TokenKind::Backquoted(name), rest))
    } else if matches!(first, '\'' | '"') {
        quoted(text, first).map(|(text, rest)| (TokenKind::Text(text), rest))
    } else if text.starts_with("&&") {
        Err("write AND in place of &&".into())
    } else {
        let symbol =
            SYMBOLS.iter().find_map(|symbol| Some((TokenKind::Symbol(symbol), text.strip_prefix(symbol)?)));
        symbol.ok_or_else(|| format!("unexpected character {first:?}"))
    }
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Reads the number at the start of the text, and returns it with the rest.
fn number(text: &str) -> Result<(TokenKind<'_>, &str), String> {
    let mut last = ' ';
    let ends = |c: char| {
        let is_exponent_sign = matches!(last, 'e' | 'E') && matches!(c, '+' | '-');
        last = c;
        !(is_in_word(c) || c == '.' || is_exponent_sign)
    };
    let (number, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
    match number.parse::<f64>() {
        Ok(value) if value.is_finite() => Ok((TokenKind::Number(number), rest)),
        _ => Err("this is not a number; a name that starts with a digit needs backquotes".into()),
    }
}

/// Reads the text between two quotes, where a doubled quote stands for itself. Returns the rest of the text
/// too.
fn quoted(text: &str, quote: char) -> Result<(String, &str), String> {
    let mut content = String::new();
    let mut rest = text.strip_prefix(quote).unwrap_or(text);
    loop {
        let (piece, after) = rest.split_once(quote).ok_or_else(|| format!("this {quote} is never closed"))?;
        content.push_str(piece);
        let Some(after) = after.strip_prefix(quote) else { return Ok((content, after)) };
        content.push(quote);
        rest = after;
    }
}
