//! What a prompt needs to know of text that may not parse.

use std::ops::Range;

use super::lexer::{Dialect, Kind, Token, tokens};
use super::statement::VERBS;
use super::{Statement, parse_statement};
use crate::setting::{is_secret, secret_start};

/// The statements that have ended, and the rest if it is more than comments.
///
/// One ends at a semicolon or, if it is whole, where a line begins the next.
pub fn split_statements(mut text: &str) -> (Vec<&str>, &str) {
    let mut ended = Vec::new();
    let all = |text| tokens(text, Dialect::Statement);
    loop {
        let end_at = |token: Token<'_>| {
            let before = text.get(..token.at)?;
            let begins_one = || {
                VERBS.iter().any(|verb| token.kind.is(verb))
                    && before.trim_end_matches([' ', '\t']).ends_with('\n')
            };
            if token.kind.is(";") {
                Some(token.end)
            } else {
                (begins_one() && parse_statement(before).is_ok()).then_some(token.at)
            }
        };
        // Each statement is read anew, since its first words choose its dialect.
        let Some(end) = all(text).map_while(Result::ok).find_map(end_at) else {
            return (ended, if all(text).next().is_some() { text } else { "" });
        };
        let (statement, rest) = text.split_at(end);
        ended.extend(all(statement).nth(1).map(|_| statement.trim()));
        text = rest;
    }
}

/// The same text, and of the same length, with stars for what may be secret.
pub fn masked(text: &str) -> String {
    let mut shown = text.to_owned();
    let mut hide = |part: Range<usize>, is_all_secret: bool| {
        let Some(written) = text.get(part.clone()) else { return };
        let Some(start) = is_all_secret.then_some(0).or_else(|| secret_start(written)) else { return };
        let stars = written.bytes().skip(start).map(|byte| if byte == b'\n' { '\n' } else { '*' });
        shown.replace_range(part.start + start..part.end, &String::from_iter(stars));
    };
    // In text that does not parse, nothing tells where a value ends.
    let sound =
        parse_statement(text).ok().into_iter().flat_map(|_| tokens(text, Dialect::Statement).flatten());
    let (mut read_until, mut is_next_secret) = (0, false);
    for Token { at, end, kind } in sound {
        hide(read_until..at, false);
        read_until = end;
        is_next_secret = match &kind {
            Kind::Symbol(symbol) => is_next_secret && *symbol == "=",
            Kind::Text(_) | Kind::Number(_) if is_next_secret => {
                hide(at..end, true);
                false
            }
            Kind::Text(text) if text.contains(['=', ':']) => {
                hide(at..end, false);
                is_secret(text)
            }
            Kind::Text(key) | Kind::Backquoted(key) => is_secret(key),
            Kind::Word(key) => is_secret(key),
            Kind::Number(_) | Kind::Path(_) => false,
        };
    }
    hide(read_until..text.len(), false);
    shown
}

/// Whether typing can end here, though there is no semicolon. After a blank line, it can wherever the text parses.
pub fn is_finished(text: &str, after_blank_line: bool) -> bool {
    match parse_statement(text) {
        Ok(Statement::Select(select)) => after_blank_line || select.limit.is_some(),
        Ok(Statement::CreateTrigger(trigger)) => after_blank_line || !trigger.attributes.is_empty(),
        Ok(_) => true,
        Err(error) => error.at < text.trim_end().len() && !error.problem.contains("is never closed"),
    }
}
