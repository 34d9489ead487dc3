//! Walks through the tokens, for each of the grammars.

use std::iter::Peekable;

use super::SqlError;
use super::lexer::{Dialect, Kind, Token, tokens};

const MAX_LEN: usize = 256 << 10;
const MAX_DEPTH: usize = 48;

pub(super) type Parsed<T> = Result<T, SqlError>;

pub(super) struct Parser<'a> {
    pub tokens: Peekable<std::vec::IntoIter<Token<'a>>>,
    end: usize,
    depth: usize,
}

impl<'a> Parser<'a> {
    /// Parses all of the text. `ending` says what else could have come where it goes on.
    pub fn whole<T>(
        text: &'a str,
        dialect: Dialect,
        ending: &str,
        parse: impl FnOnce(&mut Self) -> Parsed<T>,
    ) -> Parsed<T> {
        if text.len() > MAX_LEN {
            return Err(SqlError::new(0, format!("the text has more than {} KiB", MAX_LEN >> 10)));
        }
        let tokens = tokens(text, dialect).collect::<Parsed<Vec<_>>>()?;
        let mut parser = Self { tokens: tokens.into_iter().peekable(), end: text.trim_end().len(), depth: 0 };
        let parsed = parse(&mut parser)?;
        if parser.tokens.peek().is_none() { Ok(parsed) } else { Err(parser.expected(ending)) }
    }

    pub fn at(&mut self) -> usize {
        self.tokens.peek().map_or(self.end, |token| token.at)
    }

    pub fn expected(&mut self, what: &str) -> SqlError {
        SqlError::new(self.at(), format!("expected {what}"))
    }

    /// Takes the next token if it is this symbol or keyword.
    pub fn takes(&mut self, wanted: &str) -> bool {
        self.tokens.next_if(|token| token.kind.is(wanted)).is_some()
    }

    pub fn takes_one_of<T: Clone>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        choices.iter().find(|(text, _)| self.takes(text)).map(|(_, meaning)| meaning.clone())
    }

    pub fn require(&mut self, wanted: &str) -> Parsed<()> {
        if self.takes(wanted) { Ok(()) } else { Err(self.expected(&format!("`{wanted}`"))) }
    }

    /// Takes the next token, which `read` must make something of.
    pub fn next<T>(&mut self, what: &str, read: impl FnOnce(Kind<'a>) -> Option<T>) -> Parsed<T> {
        let error = self.expected(what);
        self.tokens.next().and_then(|token| read(token.kind)).ok_or(error)
    }

    pub fn name(&mut self) -> Parsed<String> {
        self.next("a name", |kind| match kind {
            Kind::Word(word) => Some(word.into()),
            Kind::Backquoted(name) => Some(name),
            _ => None,
        })
    }

    pub fn text(&mut self, what: &str) -> Parsed<String> {
        self.next(what, |kind| if let Kind::Text(text) = kind { Some(text) } else { None })
    }

    pub fn nested<T>(&mut self, parse: fn(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth == MAX_DEPTH {
            return Err(SqlError::new(
                self.at(),
                format!("an expression or a type nests at most {MAX_DEPTH} deep"),
            ));
        }
        self.depth += 1;
        let parsed = parse(self);
        self.depth -= 1;
        parsed
    }

    pub fn separated<T>(&mut self, separator: &str, item: fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.takes(separator) {
            items.push(item(self)?);
        }
        Ok(items)
    }
}
